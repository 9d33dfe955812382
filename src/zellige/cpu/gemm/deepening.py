"""Joins the trips of a loop that only fills two tiles and multiplies them.

A patch of C is loaded and stored once for each `gemm`. With AMX that takes longer than the products
of a tile as shallow as a GPU likes them, so several trips fill one deeper pair of tiles.
"""

from dataclasses import replace

from zellige.cpu.gemm.plan import GemmPlan
from zellige.cpu.target import Cpu
from zellige.cpu.tiles import staging_store
from zellige.ir import Block, Buffer, Const, For, Parallel, Stmt, Store, Var, arith, build, walk


def deepen_products(body: Block, target: Cpu) -> Block:
    uses = walk.root_uses(body)

    def rule(loop: For) -> Block | None:
        if not isinstance(loop.extent, Const) or len(loop.body) != 3:
            return None
        *fills, gemm = loop.body
        if not walk.is_call(gemm, "gemm") or gemm.scalar(3).buffers:
            return None
        plan, trips = GemmPlan(gemm, target), loop.extent.hi
        most = min(plan.best_depth // max(plan.k, 1), trips)
        joined = next((count for count in range(most, 1, -1) if trips % count == 0), None)
        if not joined or any(loop.var in start.vars or start.buffers for start in plan.c.starts):
            return None
        filled = {store.buffer: fill for fill in fills if (store := staging_store(fill))}
        for box in (plan.a, plan.b):
            is_matrix = box.buffer in filled and len(box.extents) == len(box.tile_shape) == 2
            if not is_matrix or uses[box.buffer] != 2 or box != build.whole(box.buffer):
                return None
        trip = arith.counter(loop.var.name, trips // joined)
        old_trips = (arith.mul_add(trip, joined, within) for within in range(joined))
        clear, *later = (walk.substitute(gemm.scalar(3), {loop.var: old}) for old in old_trips)
        if set(later) != {build.FALSE}:
            return None
        operands = (plan.a.buffer, int(not plan.transpose_a)), (plan.b.buffer, int(plan.transpose_b))
        deep = [_deepened(filled[tile], axis, loop.var, trip, joined) for tile, axis in operands]
        product = replace(gemm, args=(plan.c, *(build.whole(tile) for _, tile in deep), clear))
        inner = (*(fill for fill, _ in deep), product)
        return (replace(loop, var=trip, extent=arith.lift(trips // joined), body=inner),)

    return walk.rewrite_statements(body, walk.only(For, rule))


def _deepened(fill: Stmt, axis: int, old_trip: Var, trip: Var, joined: int) -> tuple[Parallel, Buffer]:
    """A loop that fills a new tile, which holds the tiles of `joined` trips side by side along `axis`."""
    store = staging_store(fill)
    assert store and isinstance(fill, Parallel)
    counters, depth = list(fill.vars), store.buffer.static_shape[axis]
    counters[axis] = arith.counter("k", joined * depth)
    within, k = arith.unravel(counters[axis], (joined, depth))
    value = walk.substitute(store.value, {old_trip: arith.mul_add(trip, joined, within), fill.vars[axis]: k})
    tile = build.buffer(store.buffer.name, store.buffer.dtype, [var.hi + 1 for var in counters], "shared")
    body = (Store(tile, tuple(counters), value, span=store.span),)
    return replace(fill, vars=tuple(counters), extents=tile.shape, body=body), tile
