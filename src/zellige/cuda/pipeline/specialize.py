"""Warp specialisation: one extra thread runs ahead and issues a kernel's tile loads by TMA.

A tile is handed over through a ring if whole copies from global memory are its only writes, and
every read follows such a copy in the same block of statements. The consumers wait for a stage just
before their first read of it and give it back after the last.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zellige.cuda.attempts import Lowering
from zellige.cuda.gemm.operands import is_gemm
from zellige.cuda.pipeline.ring import Ring, in_stage
from zellige.cuda.pipeline.tma import why_not_tma
from zellige.cuda.pipeline.transfers import as_copy, filling, limits_of, sources_of
from zellige.ir import Block, Buffer, Call, For, Jump, Let, Parallel, Stmt, Store, Var, While, walk

_MOST_USEFUL_STAGES = 6
"""Spare memory deepens a ring only so far: by then the loads' latency is hidden."""


class Roles(NamedTuple):
    """`copies` is the producer while its loads are still tile copies.

    If it `is_even`, blocks that take tiles in turn will finish together. Work that tensors decide may not.
    """

    producer: Block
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

    @property
    def feeds_gemm(self) -> bool:
        return self.loop is not None and any(map(is_gemm, walk.statements(self.loop.body)))

    def reads(self) -> list[walk.Access]:
        found = walk.accesses(self.block[position] for position in self.readers)
        return [access for access in found if access.buffer is self.tile and not access.is_write]


_RingUse = tuple[Ring, list[_Site]]


def _sites(block: Block, loop: For | None) -> Iterator[_Site]:
    touched = functools.cache(lambda n: {(a.buffer.root, a.is_write) for a in walk.accesses((block[n],))})
    for position, stmt in enumerate(block):
        if copy := as_copy(stmt):
            tile, later = copy.region(0).buffer, range(position + 1, len(block))
            end = next((n for n in later if (tile, True) in touched(n)), len(block))
            readers = tuple(n for n in range(position + 1, end) if (tile, False) in touched(n))
            yield _Site(copy, block, position, readers, loop)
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
    return any(site.feeds_gemm for site in _sites(body, None))


def specialize(s: Lowering, body: Block, spare_bytes: int) -> Block | None:
    """The consumers' part, if a pipelined loop with a gemm gains. `spare_bytes` may go to extra stages."""
    uses, by_tile = walk.root_uses(body), defaultdict[Buffer, list[_Site]](list)
    for site in _sites(body, None):
        by_tile[site.tile].append(site)
    spelt = {site.block[site.position]: (site.copy,) for sites in by_tile.values() for site in sites}
    with_copies = walk.rewrite_outside_parallel(body, spelt.get)

    def obstacle(tile: Buffer, sites: list[_Site]) -> str | None:
        if sum(1 + len(site.reads()) for site in sites) != uses[tile] or not all(x.readers for x in sites):
            return "it is also used away from its copies"
        for site in sites:
            for source in sources_of(site.copy):
                if reason := why_not_tma(s, source, site.copy.region(0), bool(limits_of(site.copy))):
                    return reason
            if any(map(walk.escaping_jumps, site.block[site.position : site.readers[-1] + 1])):
                return "a jump can leave before its last use"
            if not s.is_constant(site.copy.region(1).buffer):
                return "the kernel may write its source"
        return None if _slice_for(s, with_copies, sites) else "its copy depends on what the block computes"

    chosen: dict[Buffer, list[_Site]] = {}
    for tile, sites in by_tile.items():
        if reason := obstacle(tile, sites):
            s.note(f"{tile.name} is not loaded by TMA: {reason}", sites[0].copy.span)
        else:
            chosen[tile] = sites
    every_site = [site for sites in chosen.values() for site in sites]
    if not (streamed := {site.tile for site in every_site if site.feeds_gemm}):
        return None

    producer = _slice_for(s, with_copies, every_site)
    stage_bytes = sum(tile.size_bytes for tile in streamed | pipelined_tiles(body).keys() - chosen.keys())
    read = (expr.buffers for stmt in walk.statements(producer) for expr in walk.exprs_of(stmt))
    is_even = s.kernel.hints.get("even_blocks", all(b.scope != "global" for each in read for b in each))
    # With a second stage for what a block loads once, the producer starts the next turn before this one ends.
    once = sum(tile.size_bytes for tile, sites in chosen.items() if not any(site.loop for site in sites))
    is_doubled = is_even and once <= spare_bytes
    ring_uses = list(_rings(s, chosen.values(), (spare_bytes - once * is_doubled) // stage_bytes, is_doubled))
    fills: dict[Stmt, Block] = {site.copy: () for site in every_site}
    fills |= {sites[-1].copy: ring.fill([each.copy for each in sites]) for ring, sites in ring_uses}
    rings = tuple(dict.fromkeys(ring for ring, _ in ring_uses))
    for ring in rings:
        names, span = ", ".join(tile.name for tile in ring.copies), next(iter(ring.copies)).span
        depth = f"{ring.stages} stage{'s' * (ring.stages > 1)}"
        s.note(f"{names}: loaded by TMA from a producer warp, in {depth}", span)
    s.roles = Roles(walk.rewrite_statements(producer, fills.get), rings, producer, is_even)
    return _consume(body, ring_uses)


def _rings(s: Lowering, chosen: Iterable[list[_Site]], spare: int, is_doubled: bool) -> Iterator[_RingUse]:
    """Each use of a ring, with the copies that fill it. Tiles that come and go together share one."""

    def depth(site: _Site) -> int:
        extra = spare if site.feeds_gemm else is_doubled and not site.loop
        return max(site.stages, min(site.stages + extra, _MOST_USEFUL_STAGES))

    groups: list[list[_Site]] = []
    for sites in chosen:
        if len(sites) > 1:
            ring = Ring(s, [sites[0].tile], max(map(depth, sites)), False)
            yield from ((ring, [site]) for site in sites)
        elif groups and _go_together(groups[-1][-1], sites[0]):
            groups[-1].append(sites[0])
        else:
            groups.append(list(sites))
    for group in groups:
        yield Ring(s, [site.tile for site in group], depth(group[0]), True), group


def _go_together(first: _Site, second: _Site) -> bool:
    """So do tiles that are unpacked for a gemm and its other operand: their fence then runs beside it."""
    between = first.block[first.position + 1 : second.position]
    if first.block is not second.block or not all(isinstance(stmt, Let) for stmt in between):
        return False
    spans = {(site.readers[0], site.readers[-1]) for site in (first, second)}
    before_the_last = first.block[min(spans)[0] : max(first.readers + second.readers)]
    return len(spans) == 1 or (bool(first.loop) and not any(map(is_gemm, walk.statements(before_the_last))))


def _consume(block: Block, uses: list[_RingUse]) -> Block:
    pieces: list[Block] = [(walk.map_serial_blocks(stmt, lambda b: _consume(b, uses)),) for stmt in block]
    for ring, sites in (use for use in uses if use[1][0].block is block):
        alone = not all(is_gemm(access.stmt) for site in sites for access in site.reads())
        acquire, stage, release = ring.consume(alone, sites[0].copy.span)
        for site in sites:
            pieces[site.position] = ()
        readers = sorted({position for site in sites for position in site.readers})
        for position in readers:
            pieces[position] = in_stage(pieces[position], ring.copies, stage)
        pieces[readers[0]] = acquire + pieces[readers[0]]
        pieces[readers[-1]] += release
    return tuple(stmt for piece in pieces for stmt in piece)


def _slice_for(s: Lowering, body: Block, sites: list[_Site]) -> Block:
    """The part of `body` that a lone thread must run to reach these copies with their operands.

    Nothing if getting there takes the thread index, or anything that the block computes together.
    """
    meetings = walk.calls(body, "cluster_arrive", "cluster_wait")  # Every thread counts there.
    targets = {*meetings, *(site.copy for site in sites)}
    needed, variables, sources = set[Stmt](), set[Var](), dict[Buffer, None]()

    def mark(stmt: Stmt, in_needed_loop: bool) -> bool:
        is_inside = stmt in needed if isinstance(stmt, For | While) else in_needed_loop
        holds_needed = [mark(inner, is_inside) for block in walk.blocks_of(stmt) for inner in block]
        sets_cell = isinstance(stmt, Store) and stmt.buffer.scope == "local" and stmt.buffer.root in sources
        is_source = sets_cell or not variables.isdisjoint(walk.bound_vars(stmt))
        if any(holds_needed) or stmt in targets or is_source or (isinstance(stmt, Jump) and in_needed_loop):
            needed.add(stmt)
            variables.update(*(expr.vars for expr in walk.exprs_of(stmt)))
            sources.update(dict.fromkeys(load.buffer.root for load in walk.loads(*walk.exprs_of(stmt))))
        return stmt in needed

    def keep(block: Block) -> Block:
        return tuple(walk.map_blocks(stmt, keep) for stmt in block if stmt in needed)

    known = -1
    while known != len(needed):
        known = len(needed)
        for stmt in body:
            mark(stmt, False)
    is_joint = s.thread in variables or any(isinstance(stmt, Parallel | Call) for stmt in needed - targets)
    return () if is_joint or not all(b.scope == "local" or s.is_constant(b) for b in sources) else keep(body)
