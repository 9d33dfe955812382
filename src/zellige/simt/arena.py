"""Places shared buffers in the block's one arena, reusing space where their lives do not meet."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from zellige.ir import Block, Buffer, For, Jump, Parallel, Scope, While, walk
from zellige.ir.synchronisation import Mbarriers
from zellige.simt.addresses import VECTOR_BITS, Addresses
from zellige.simt.loops import async_loads, covered

_FOREVER = 1 << 60


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[Buffer, int]

    @property
    def size_bytes(self) -> int:
        return max((offset + buffer.size_bytes for buffer, offset in self.offsets.items()), default=0)

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        start_a, start_b = self.offsets[a], self.offsets[b]
        return start_a < start_b + b.size_bytes and start_b < start_a + a.size_bytes

    def reuses(self, root: Buffer) -> bool:
        return root in self.offsets and any(self.overlap(root, b) for b in self.offsets if b is not root)


@dataclass(frozen=True)
class Lives:
    """What the statements alone do not tell of the buffers' lives.

    `transient` ones carry nothing from one trip of a loop to the next. `early` ones are in use from
    the kernel's start, and `permanent` ones to its end as well. `renewed` ones carry nothing between the
    trips of a loop that holds their first use.
    """

    transient: Collection[Buffer] = ()
    early: Collection[Buffer] = ()
    permanent: Collection[Buffer] = ()
    renewed: Collection[Buffer] = ()


def renewed_tiles(body: Block) -> set[Buffer]:
    """The shared tiles that one loop wholly overwrites, and that only the rest of its block uses."""
    uses = walk.root_uses(body)
    found: set[Buffer] = set()
    for block in (inner for stmt in walk.statements(body) for inner in walk.blocks_of(stmt)):
        later_uses: Counter[Buffer] = Counter()
        for stmt in reversed(block):
            own = walk.accesses((stmt,))
            later_uses.update(access.buffer.root for access in own)
            if type(stmt) is Parallel and not walk.holds(stmt.body, Jump):
                filled = covered(stmt).difference(walk.roots(a for a in own if not a.is_write))
                found |= {t for t in filled if t.scope == "shared" and 0 < later_uses[t] == uses[t]}
    return found


def allocate(body: Block, lives: Lives, addresses: Addresses, ample_bytes: int) -> Arena:
    """Reuse costs barriers, so buffers share space only if they would exceed `ample_bytes` otherwise."""
    ranges = live_ranges(body, lives, "shared")
    apart = _pack(dict.fromkeys(ranges, (0, _FOREVER)), addresses)
    return apart if apart.size_bytes <= ample_bytes else _pack(ranges, addresses)


def live_ranges(body: Block, lives: Lives, scope: Scope) -> dict[Buffer, tuple[int, int]]:
    """The first and the last moment of each root in `scope`, counted in statements."""
    ranges: dict[Buffer, tuple[int, int]] = {}
    clock = itertools.count(1)

    def extend(root: Buffer, first: int, last: int) -> None:
        old = ranges.get(root, (first, last))
        ranges[root] = min(old[0], first), max(old[1], last)

    def visit(block: Block) -> list[Buffer]:
        touched = []
        for stmt in block:
            start = next(clock)
            accesses = walk.accesses((stmt,)) if isinstance(stmt, Parallel) else walk.own_accesses(stmt)
            roots = [access.buffer.root for access in accesses if access.buffer.scope == scope]
            for root in roots:
                extend(root, start, start)
            roots += [root for inner in walk.serial_blocks_of(stmt) for root in visit(inner)]
            if isinstance(stmt, For | While):
                end = next(clock)
                for root in roots:
                    is_renewed = root in lives.renewed and ranges[root][0] > start
                    if root not in lives.transient and not is_renewed:
                        extend(root, start, end)
            touched += roots
        return list(dict.fromkeys(touched))

    visit(body)
    for root in lives.early:
        extend(root, 0, 0)
    sent = walk.written_roots(walk.calls(body, "remote_store"))  # Other blocks keep their own pace.
    for root in (*lives.permanent, *(b for b in ranges if b in sent or isinstance(b, Mbarriers))):
        extend(root, 0, _FOREVER)
    for root in _loaded_and_left(body).intersection(ranges):
        extend(root, _FOREVER, _FOREVER)
    return ranges


def peak_bytes(body: Block, scope: Scope, copies: Mapping[Buffer, int] | None = None) -> int:
    """The most of `scope` that is in use at once. `copies` has the buffers that count several times."""
    ranges = live_ranges(body, Lives(), scope)
    sizes = {root: root.size_bytes * (copies or {}).get(root, 1) for root in ranges}
    live = (sum(sizes[r] for r, (a, b) in ranges.items() if a <= now <= b) for now, _ in ranges.values())
    return max(live, default=0)


def _loaded_and_left(body: Block) -> set[Buffer]:
    """The targets of asynchronous loads that no read follows, so nothing says when those have landed."""
    left: set[Buffer] = set()
    for stmt in body:
        left |= walk.written_roots(async_loads((stmt,)))
        if left:
            left.difference_update(walk.roots(walk.reads((stmt,))))
    return left


def _pack(ranges: Mapping[Buffer, tuple[int, int]], addresses: Addresses) -> Arena:
    def alignment(root: Buffer) -> int:
        swizzle = addresses.swizzles.get(root)
        return swizzle.align_bytes if swizzle else addresses.shared_alignments.get(root, VECTOR_BITS // 8)

    offsets: dict[Buffer, int] = {}
    for root in sorted(ranges, key=lambda root: (-alignment(root), -root.size_bytes)):
        first, last = ranges[root]
        neighbours = [b for b in offsets if ranges[b][0] <= last and first <= ranges[b][1]]
        offset = 0
        for start, size in sorted((offsets[b], b.size_bytes) for b in neighbours):
            if start < offset + root.size_bytes:
                offset = max(offset, -(-(start + size) // alignment(root)) * alignment(root))
        offsets[root] = offset
    return Arena(offsets)
