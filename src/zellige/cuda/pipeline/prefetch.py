"""Software pipelining with cp.async: the loads of later trips are issued ahead, into a ring of stages.

    for s in range(stages - 1): load(s); commit
    for k in range(trips):
        wait for load k; barrier
        load(k + stages - 1); commit
        the rest of trip k

A group is committed on every trip, even an empty one, so that the count to wait for is constant.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from zellige.cuda.pipeline.stages import in_stage, staged
from zellige.ir import Block, Buffer, Call, Expr, For, Let, Parallel, Stmt, Store, Var, arith, build, walk
from zellige.ir.blocks import unrolled, when
from zellige.simt.ledger import Ledger
from zellige.simt.loops import AsyncLoad, Reduction, covers, rewrite_outside_parallel


def prefetch_loads(body: Block, written: Sequence[Buffer], least_stages: int, ledger: Ledger) -> Block:
    """`written` are the buffers that the kernel writes. A pipeline gets at least `least_stages` stages."""
    everything = list(walk.statements(body))
    if not any(isinstance(s, For) and s.stages for s in everything):
        return body
    if any(walk.spec(s).orders == "copies" for s in everything):
        return body  # The program counts groups itself.
    uses = walk.root_uses(body)

    def rule(stmt: Stmt) -> Block | None:
        if (
            not isinstance(stmt, For)
            or not stmt.stages
            or max(stmt.stages, least_stages) < 2
            or stmt.extent.hi < 2
            or stmt.extent.buffers
        ):
            return None
        is_nested = any(isinstance(inner, AsyncLoad) for inner in walk.statements(stmt.body))
        if is_nested or any(map(walk.escaping_jumps, stmt.body)):
            return None
        return _pipeline(replace(stmt, stages=max(stmt.stages, least_stages)), uses, written, ledger)

    return rewrite_outside_parallel(body, rule)


def _pipeline(loop: For, uses: Counter[Buffer], written: Sequence[Buffer], ledger: Ledger) -> Block | None:
    lets: list[Let] = []
    late: set[Var] = set()
    loads: dict[Stmt, Buffer] = {}

    def is_early(stmt: Stmt) -> bool:
        """Whether the statement gives the same, however many trips ahead it runs."""
        read = (access.buffer for access in walk.accesses((stmt,)) if not access.is_write)
        return late.isdisjoint(walk.free_vars((stmt,))) and all(
            ledger.assumptions.is_constant(b, written) for b in read
        )

    for position, stmt in enumerate(loop.body):
        if isinstance(stmt, Let) and is_early(stmt):
            lets.append(stmt)
        elif not isinstance(stmt, Parallel):
            late.update(walk.bound_vars(stmt))
        elif tile := _filled_tile(stmt):
            later = [a for a in walk.accesses(loop.body[position + 1 :]) if a.buffer.root is tile]
            if len(later) + 1 == uses[tile] and all(a.buffer is tile for a in later) and is_early(stmt):
                loads[stmt] = tile
            else:
                ledger.notes.add(
                    f"{tile.name} is not prefetched: its load or its other uses depend on the loop's order",
                    stmt.span,
                )
    if not loads:
        return None
    stages = min(loop.stages, loop.extent.hi + 1)
    copies = {tile: staged(tile, stages, ledger.addresses) for tile in loads.values()}
    ledger.notes.add(
        f"{', '.join(tile.name for tile in copies)}: prefetched through {stages} stages", loop.span
    )

    def issue(trip: Expr) -> Block:
        values = {loop.var: trip}
        for let in lets:
            values[let.var] = walk.substitute(let.value, values)
        ahead = (AsyncLoad(s.vars, s.extents, s.body, span=s.span) for s in loads if isinstance(s, Parallel))
        moved = in_stage(walk.substituted(ahead, values), copies, arith.floormod(trip, stages))
        return (*when(build.compare("lt", trip, loop.extent), moved), Call("async_commit", span=loop.span))

    first = arith.counter("ahead", stages - 1)
    rest = tuple(stmt for stmt in loop.body if stmt not in loads)
    body = (
        Call("async_wait", attrs={"pending": stages - 2}, span=loop.span),
        Call("barrier", span=loop.span),
        *issue(arith.add(loop.var, stages - 1)),
        *in_stage(rest, copies, arith.floormod(loop.var, stages)),
    )
    return (*unrolled((first,), issue(first)), replace(loop, body=body))


def _filled_tile(loop: Parallel) -> Buffer | None:
    """The shared tile that the loop fills from global memory, if it does nothing else."""
    *lets, store = loop.body or (None,)
    if (
        isinstance(loop, Reduction)
        or not isinstance(store, Store)
        or not all(isinstance(s, Let) for s in lets)
    ):
        return None
    tile = store.buffer
    is_from_global = any(access.buffer.scope == "global" for access in walk.accesses(loop.body))
    return (
        tile
        if tile.scope == "shared" and tile.base is None and is_from_global and covers(store, loop)
        else None
    )
