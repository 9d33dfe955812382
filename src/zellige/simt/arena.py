"""Places shared buffers in the block's one arena, reusing space where their lives do not meet."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from zellige.ir import Block, Buffer, Const, For, Jump, Parallel, Scope, Stmt, While, walk
from zellige.ir.synchronisation import Mbarriers
from zellige.simt.addresses import VECTOR_BITS, Addresses
from zellige.simt.loops import async_loads, covered, direct_accesses
from zellige.simt.state import State

_FOREVER = 1 << 60
_Roots = Collection[Buffer]
_Lives = dict[Buffer, tuple[int, int]]
"""The first and the last moment of each root, counted in statements."""


class Arena(NamedTuple):
    offsets: Mapping[Buffer, int]

    @property
    def size_bytes(self) -> int:
        return max((offset + buffer.size_bytes for buffer, offset in self.offsets.items()), default=0)

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        start_a, start_b = self.offsets[a], self.offsets[b]
        return start_a < start_b + b.size_bytes and start_b < start_a + a.size_bytes

    def reuses(self, root: Buffer) -> bool:
        return root in self.offsets and any(self.overlap(root, b) for b in self.offsets if b is not root)


def find_renewed_tiles(s: State) -> None:
    """The shared tiles that one loop wholly overwrites, and that only the rest of its block uses."""
    uses = walk.root_uses(s.body)
    for block in (inner for stmt in walk.statements(s.body) for inner in walk.blocks_of(stmt)):
        later_uses: Counter[Buffer] = Counter()
        for stmt in reversed(block):
            own = walk.accesses((stmt,))
            later_uses.update(access.buffer.root for access in own)
            if type(stmt) is Parallel and not walk.holds(stmt.body, Jump):
                filled = covered(stmt).difference(walk.roots(a for a in own if not a.is_write))
                s.renewed |= {t for t in filled if t.scope == "shared" and 0 < later_uses[t] == uses[t]}


def apart(body: Block, addresses: Addresses) -> Arena:
    """No two buffers share space."""
    return _pack({root: (0, 0) for root in walk.root_uses(body) if root.scope == "shared"}, addresses)


def reusing(s: State, renews: bool = False, early: _Roots = (), lasting: _Roots = ()) -> Arena:
    """`early` buffers are in use from the kernel's start, and `lasting` ones to its end as well.

    If it `renews`, the state's renewed tiles lend their space between trips.
    """
    lives = _lives(s.body, "shared", s.transient, s.renewed if renews else ())
    for root in (*early, *lasting):
        lives[root] = 0, _FOREVER if root in lasting else lives.get(root, (0, 0))[1]
    return _pack(lives, s.addresses)


def peak_bytes(body: Block, scope: Scope, copies: Mapping[Buffer, int] | None = None) -> int:
    """The most of `scope` that is in use at once. `copies` has the buffers that count several times."""
    lives = _lives(body, scope, (), ())
    sizes = {root: root.size_bytes * (copies or {}).get(root, 1) for root in lives}
    live = (sum(sizes[r] for r, (a, b) in lives.items() if a <= now <= b) for now, _ in lives.values())
    return max(live, default=0)


def without_clears(body: Block) -> Block:
    """A constant takes no registers until its first use."""

    def clears(stmt: Stmt) -> bool:
        store = walk.sole_store(stmt.body) if isinstance(stmt, Parallel) else None
        return bool(store and isinstance(store.value, Const))

    return tuple(itertools.filterfalse(clears, body))


def _lives(body: Block, scope: Scope, transient: _Roots, renewed: _Roots) -> _Lives:
    lives: _Lives = {}
    clock = itertools.count(1)

    def extend(roots: Iterable[Buffer], first: int, last: int) -> None:
        for root in roots:
            old = lives.get(root, (first, last))
            lives[root] = min(old[0], first), max(old[1], last)

    def visit(stmt: Stmt) -> set[Buffer]:
        start, own = next(clock), [root for root in walk.roots(direct_accesses(stmt)) if root.scope == scope]
        extend(own, start, start)
        roots = set(own).union(*(visit(inner) for block in walk.serial_blocks_of(stmt) for inner in block))
        if isinstance(stmt, For | While):
            carried = [r for r in roots if r not in transient and not (r in renewed and lives[r][0] > start)]
            extend(carried, start, next(clock))
        return roots

    unread: set[Buffer] = set()
    for stmt in body:
        visit(stmt)
        if unread := unread | walk.written_roots(async_loads((stmt,))):
            unread.difference_update(walk.roots(walk.reads((stmt,))))
    # Nothing says when an asynchronous load that no read follows has landed.
    extend(unread.intersection(lives), _FOREVER, _FOREVER)
    sent = walk.written_roots(walk.calls(body, "remote_store"))  # Other blocks keep their own pace.
    extend([root for root in lives if root in sent or isinstance(root, Mbarriers)], 0, _FOREVER)
    return lives


def _pack(lives: _Lives, addresses: Addresses) -> Arena:
    def alignment(root: Buffer) -> int:
        swizzle = addresses.swizzles.get(root)
        return swizzle.align_bytes if swizzle else addresses.shared_alignments.get(root, VECTOR_BITS // 8)

    offsets: dict[Buffer, int] = {}
    for root in sorted(lives, key=lambda root: (-alignment(root), -root.size_bytes)):
        first, last = lives[root]
        neighbours = [b for b in offsets if lives[b][0] <= last and first <= lives[b][1]]
        offset = 0
        for start, size in sorted((offsets[b], b.size_bytes) for b in neighbours):
            if start < offset + root.size_bytes:
                offset = max(offset, -(-(start + size) // alignment(root)) * alignment(root))
        offsets[root] = offset
    return Arena(offsets)
