"""Lets the work between a loop's gemms overlap the last of them, by moving that into the next trip.

    for k in range(n):          first(0); between(0)
        first(k)                for k in range(1, n):
        between(k)                  first(k); last(k - 1); between(k)
        last(k)                 last(n - 1)

In attention, the softmax of one tile then runs while the tensor cores weigh the values of the one before.
"""

from dataclasses import replace

from zellige.cuda.gemm.waits import is_wgmma
from zellige.cuda.pipeline.ring import is_bookkeeping
from zellige.ir import Block, Expr, For, Let, Stmt, Var, arith, blocks, build, walk


def rotate_loops(body: Block) -> Block:
    return walk.rewrite_outside_parallel(body, walk.only(For, _rotate))


def _rotate(loop: For) -> Block | None:
    body = loop.body
    gemms = [position for position, stmt in enumerate(body) if is_wgmma(stmt)]
    if len(gemms) < 2 or loop.extent.hi < 2 or loop.extent.buffers or any(map(walk.escaping_jumps, body)):
        return None
    work = [p for p in range(gemms[0], len(body)) if p not in gemms and not is_bookkeeping(body[p])]
    if not work or work[-1] > gemms[-1]:
        return None
    first, between, last = body[: work[0]], body[work[0] : work[-1] + 1], body[work[-1] + 1 :]
    bound = {var for stmt in (*first, *between) for var in walk.bound_vars(stmt)}
    if any(map(is_wgmma, walk.statements(between))) or not bound.isdisjoint(walk.free_vars(last)):
        return None
    if not _commute(first, last):
        return None
    trips = arith.sub(loop.extent, 1)
    trip = arith.counter(loop.var.name, trips)
    now = {loop.var: arith.add(trip, 1)}
    steady = (*_copy(first, now), *_copy(last, {loop.var: trip}), *_copy(between, now))
    whole = (
        *_copy((*first, *between), {loop.var: arith.ZERO}),
        replace(loop, var=trip, extent=trips, body=steady),
        *_copy(last, {loop.var: trips}),
    )
    return blocks.when(build.compare("lt", 0, loop.extent), whole)


def _commute(a: Block, b: Block) -> bool:
    touched_a, touched_b = ({buffer.root for buffer in walk.buffers(block)} for block in (a, b))
    return touched_a.isdisjoint(walk.written_roots(b)) and touched_b.isdisjoint(walk.written_roots(a))


def _copy(block: Block, values: dict[Var, Expr]) -> Block:
    """`block` with new names for what it binds, which are added to `values`."""
    result: list[Stmt] = []
    for original in block:
        (stmt,) = walk.substituted((original,), values)
        if isinstance(stmt, Let):
            values[stmt.var] = renamed = build.var_like(stmt.var, stmt.var.name)
            stmt = replace(stmt, var=renamed)
        result.append(stmt)
    return tuple(result)
