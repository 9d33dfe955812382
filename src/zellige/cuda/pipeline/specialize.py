"""Warp specialisation: one extra thread runs ahead and issues a kernel's tile loads by TMA.

A tile is handed over through a ring if whole copies from global memory are its only writes, and
every read follows such a copy in the same block of statements. The consumers wait for a stage just
before their first read of it and give it back after the last.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from zellige.cuda.gemm.operands import is_gemm
from zellige.cuda.pipeline.ring import Ring
from zellige.cuda.pipeline.stages import in_stage
from zellige.cuda.pipeline.tma import why_not_tma
from zellige.cuda.pipeline.transfers import as_copy, filling, limits_of, sources_of
from zellige.ir import Block, Buffer, Call, For, Jump, Let, Parallel, Stmt, Store, Var, While, walk
from zellige.simt.ledger import Ledger

if TYPE_CHECKING:
    from zellige.cuda.attempts import Lowering

_MOST_USEFUL_STAGES = 6
"""Spare memory deepens a ring only so far: by then the loads' latency is hidden."""


@dataclass(frozen=True)
class Roles:
    """`copies` is the producer while its loads are still tile copies.

    If it `is_even`, blocks that take tiles in turn will finish together. Work that tensors decide may not.
    """

    producer: Block
    consumer: Block
    rings: tuple[Ring, ...]
    copies: Block
    is_even: bool


@dataclass(frozen=True, eq=False)
class _Site:
    """The statement at `position` of `block` as a copy, and the positions of those that read its tile."""

    copy: Call
    block: Block
    position: int
    readers: tuple[int, ...]
    loop: For | None

    @property
    def tile(self) -> Buffer:
        return self.copy.region(0).buffer

    @property
    def stages(self) -> int:
        return self.loop.stages if self.loop else 1

    def reads(self) -> list[walk.Access]:
        found = walk.accesses(self.block[position] for position in self.readers)
        return [access for access in found if access.buffer is self.tile and not access.is_write]


_RingUse = tuple[Ring, list[_Site]]


def _sites(block: Block, loop: For | None) -> Iterator[_Site]:
    touched = functools.cache(lambda n: {(a.buffer.root, a.is_write) for a in walk.accesses((block[n],))})
    for position, stmt in enumerate(block):
        if copy := as_copy(stmt):
            tile, readers = copy.region(0).buffer, []
            for later in range(position + 1, len(block)):
                if (tile, True) in touched(later):
                    break
                if (tile, False) in touched(later):
                    readers.append(later)
            yield _Site(copy, block, position, tuple(readers), loop)
        elif not isinstance(stmt, Parallel):
            innermost = stmt if isinstance(stmt, For) and stmt.stages > 0 else loop
            for inner in walk.blocks_of(stmt):
                yield from _sites(inner, innermost)


def pipelined_tiles(body: Block) -> dict[Buffer, int]:
    """With the stages that the program asks for, whether TMA or cp.async will fill them."""
    loops = (stmt for stmt in walk.statements(body) if isinstance(stmt, For) and stmt.stages)
    stages = {store.buffer: loop.stages for loop in loops for store in map(filling, loop.body) if store}
    return stages | {site.tile: site.stages for site in _sites(body, None) if site.loop}


def shared_bytes_as_written(body: Block, least_stages: int = 1) -> int:
    """With those stages, and no two buffers sharing space."""
    stages = {tile: max(count, least_stages) for tile, count in pipelined_tiles(body).items()}
    roots = {buffer.root for buffer in walk.buffers(body) if buffer.scope == "shared"}
    return sum(root.size_bytes * stages.get(root, 1) for root in roots)


def feeds_a_gemm(body: Block) -> bool:
    """Whether a pipelined loop with a gemm loads a tile."""
    return any(map(_feeds_gemm, _sites(body, None)))


def specialize(s: Lowering, body: Block, spare_bytes: int) -> Roles | None:
    """None unless a pipelined loop with a gemm gains from it. `spare_bytes` may go to extra stages."""
    uses, ledger = walk.root_uses(body), s.ledger
    by_tile: dict[Buffer, list[_Site]] = defaultdict(list)
    for site in _sites(body, None):
        by_tile[site.tile].append(site)
    spelt = {site.block[site.position]: (site.copy,) for sites in by_tile.values() for site in sites}
    with_copies = walk.rewrite_outside_parallel(body, spelt.get)

    def obstacle(sites: list[_Site]) -> str | None:
        own_uses = sum(1 + len(site.reads()) for site in sites)
        if own_uses != uses[sites[0].tile] or not all(site.readers for site in sites):
            return "it is also used away from its copies"
        for site in sites:
            for source in sources_of(site.copy):
                if reason := why_not_tma(source, site.copy.region(0), ledger, bool(limits_of(site.copy))):
                    return reason
            if any(map(walk.escaping_jumps, site.block[site.position : site.readers[-1] + 1])):
                return "a jump can leave before its last use"
            if not ledger.assumptions.is_constant(site.copy.region(1).buffer, s.written):
                return "the kernel may write its source"
        if _slice_for(with_copies, {site.copy for site in sites}, s) is None:
            return "its copy depends on what the block computes"
        return None

    chosen = []
    for tile, sites in by_tile.items():
        if reason := obstacle(sites):
            ledger.notes.add(f"{tile.name} is not loaded by TMA: {reason}", sites[0].copy.span)
        else:
            chosen.append(sites)
    if not any(_feeds_gemm(site) for sites in chosen for site in sites):
        return None

    copies = [site.copy for sites in chosen for site in sites]
    producer = _slice_for(with_copies, set(copies), s)
    assert producer is not None
    streamed = sum(sites[0].tile.size_bytes for sites in chosen if any(map(_feeds_gemm, sites)))
    streamed += sum(t.size_bytes for t in pipelined_tiles(body) if by_tile.get(t) not in chosen)
    read = (expr.buffers for stmt in walk.statements(producer) for expr in walk.exprs_of(stmt))
    is_even = s.kernel.hints.get("even_blocks", all(b.scope != "global" for each in read for b in each))
    # With a second stage for what a block loads once, the producer starts the next turn before this one ends.
    once = sum(sites[0].tile.size_bytes for sites in chosen if not any(site.loop for site in sites))
    is_doubled = is_even and once <= spare_bytes
    ring_uses = list(_rings(chosen, (spare_bytes - once * is_doubled) // streamed, is_doubled, ledger))
    fills: dict[Stmt, Block] = dict.fromkeys(copies, ())
    fills |= {sites[-1].copy: ring.fill([each.copy for each in sites], s.maps) for ring, sites in ring_uses}
    rings = tuple(dict.fromkeys(ring for ring, _ in ring_uses))
    for ring in rings:
        names = ", ".join(tile.name for tile in ring.copies)
        depth = f"{ring.stages} stage{'s' * (ring.stages > 1)}"
        span = next(iter(ring.copies)).span
        ledger.notes.add(f"{names}: loaded by TMA from a producer warp, in {depth}", span)
    consumer = _consume(body, ring_uses, s.kernel.thread)
    return Roles(walk.rewrite_statements(producer, fills.get), consumer, rings, producer, is_even)


def _feeds_gemm(site: _Site) -> bool:
    return site.loop is not None and any(map(is_gemm, walk.statements(site.loop.body)))


def _rings(
    chosen: list[list[_Site]], extra_stages: int, is_doubled: bool, ledger: Ledger
) -> Iterator[_RingUse]:
    """Each use of a ring, with the copies that fill it. Tiles that come and go together share one."""

    def depth(site: _Site) -> int:
        extra = extra_stages if _feeds_gemm(site) else is_doubled and not site.loop
        return max(site.stages, min(site.stages + extra, _MOST_USEFUL_STAGES))

    groups: list[list[_Site]] = []
    for sites in chosen:
        if len(sites) > 1:
            ring = Ring([sites[0].tile], max(map(depth, sites)), False, ledger.addresses)
            yield from ((ring, [site]) for site in sites)
        elif groups and _go_together(groups[-1][-1], sites[0]):
            groups[-1].append(sites[0])
        else:
            groups.append(list(sites))
    for group in groups:
        yield Ring([site.tile for site in group], depth(group[0]), True, ledger.addresses), group


def _go_together(first: _Site, second: _Site) -> bool:
    """So do tiles that are unpacked for a gemm and its other operand: their fence then runs beside it."""
    between = first.block[first.position + 1 : second.position]
    if first.block is not second.block or not all(isinstance(stmt, Let) for stmt in between):
        return False
    spans = {(site.readers[0], site.readers[-1]) for site in (first, second)}
    before_the_last = first.block[min(spans)[0] : max(first.readers + second.readers)]
    return len(spans) == 1 or (bool(first.loop) and not any(map(is_gemm, walk.statements(before_the_last))))


def _consume(block: Block, uses: list[_RingUse], thread: Var) -> Block:
    pieces: list[Block] = [(walk.map_serial_blocks(s, lambda b: _consume(b, uses, thread)),) for s in block]
    for ring, sites in uses:
        if sites[0].block is not block:
            continue
        bind, stage = ring.current_stage()
        for site in sites:
            pieces[site.position] = ()
        readers = sorted({position for site in sites for position in site.readers})
        for position in readers:
            pieces[position] = in_stage(pieces[position], ring.copies, stage)
        span = sites[0].copy.span
        alone = not all(is_gemm(access.stmt) for site in sites for access in site.reads())
        pieces[readers[0]] = (*bind, ring.acquire(stage, span), *pieces[readers[0]])
        pieces[readers[-1]] += ring.release(thread, alone, span)
    return tuple(stmt for piece in pieces for stmt in piece)


def _slice_for(body: Block, targets: Collection[Stmt], s: Lowering) -> Block | None:
    """The part of `body` that a lone thread must run to reach `targets` with their operands.

    None if getting there takes the thread index, or anything that the block computes together.
    """
    targets = {*targets, *walk.calls(body, "cluster_arrive", "cluster_wait")}  # Every thread counts there.
    needed: set[Stmt] = set()
    variables: set[Var] = set()
    sources: dict[Buffer, None] = {}

    def mark(block: Block, in_needed_loop: bool) -> bool:
        found = False
        for stmt in block:
            is_loop = isinstance(stmt, For | While)
            inside = [mark(b, stmt in needed if is_loop else in_needed_loop) for b in walk.blocks_of(stmt)]
            if (
                any(inside)
                or stmt in targets
                or not variables.isdisjoint(walk.bound_vars(stmt))
                or (isinstance(stmt, Store) and stmt.buffer.scope == "local" and stmt.buffer.root in sources)
                or (isinstance(stmt, Jump) and in_needed_loop)
            ):
                found = True
                needed.add(stmt)
                for expr in walk.exprs_of(stmt):
                    variables.update(expr.vars)
                    sources.update(dict.fromkeys(load.buffer.root for load in walk.loads(expr)))
        return found

    known = -1
    while known != len(needed):
        known = len(needed)
        mark(body, False)
    if s.kernel.thread in variables or any(isinstance(x, Parallel | Call) for x in needed - {*targets}):
        return None
    if not all(b.scope == "local" or s.ledger.assumptions.is_constant(b, s.written) for b in sources):
        return None

    def keep(block: Block) -> Block:
        return tuple(walk.map_blocks(stmt, keep) for stmt in block if stmt in needed)

    return keep(body)
