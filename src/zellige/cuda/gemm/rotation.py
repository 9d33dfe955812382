"""Lets the work between a loop's gemms overlap the last of them, by moving that into the next trip.

    for k in range(n):          first(0); between(0)
        first(k)                for k in range(1, n):
        between(k)                  first(k); last(k - 1); between(k)
        last(k)                 last(n - 1)

In attention, the softmax of one tile then runs while the tensor cores weigh the values of the one before.
"""

from collections.abc import Iterator
from dataclasses import replace

from zellige.cuda.gemm.waits import is_wgmma
from zellige.cuda.pipeline.ring import is_bookkeeping
from zellige.ir import Block, Expr, For, Let, Stmt, Var, arith, blocks, build, walk
from zellige.simt.state import State


def rotate_loops(s: State) -> Block:
    return walk.rewrite_outside_parallel(s.body, walk.only(For, _rotate))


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
    if any(walk.written_roots(a) & walk.root_uses(b).keys() for a, b in ((first, last), (last, first))):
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


def _copy(block: Block, values: dict[Var, Expr]) -> Iterator[Stmt]:
    """`block` with new names for what it binds, which are added to `values`."""
    for original in block:
        (stmt,) = walk.substituted((original,), values)
        if isinstance(stmt, Let):
            values[stmt.var] = renamed = build.var_like(stmt.var, stmt.var.name)
            stmt = replace(stmt, var=renamed)
        yield stmt
