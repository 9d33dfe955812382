"""Rewrites the loads of a pipelined loop into those that can run ahead: whole tiles, moved unchanged.

Copies that each fill a band of a tile become one loop. Work that converts or unpacks what it loads gets
a landing tile, which the pipeline fills, and reads that instead of the tensor.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from zellige import ir
from zellige.cuda.pipeline.tma import ALIGN_BYTES
from zellige.cuda.pipeline.transfers import as_copy, filling, without_lets
from zellige.ir import arith, blocks, build, folds, walk
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.passes.expand import expand_copy
from zellige.simt.addresses import WORD_BITS
from zellige.simt.loops import covered, covers, moving_part, stored_at
from zellige.simt.state import State


def prepare_fills(s: State, body: ir.Block, lands: list[str]) -> ir.Block:
    """Landing tiles take shared memory. `lands` has the scopes whose tiles may get them."""

    def rule(loop: ir.For) -> ir.Block | None:
        if not loop.stages:
            return None
        operands = {g.region(side).buffer for g in walk.calls(loop.body, "gemm") for side in (1, 2)}
        streams = not operands and any(map(as_copy, loop.body))  # Any other load would hold the rest up.
        inner = (stmt for stmt in walk.statements((loop,)) if not isinstance(stmt, ir.Parallel))
        changing = {var for stmt in inner for var in walk.bound_vars(stmt)}

        def can_run_ahead(load: ir.Load) -> bool:
            is_tensor = load.dtype.bits >= 8 and load.buffer.root is not ADDRESS_SPACE
            is_new = is_tensor and not changing.isdisjoint(load.vars)
            read = (b for b in load.buffers if b.scope != "local" or b.root in walk.written_roots(loop.body))
            return is_new and all(map(s.is_constant, read))

        def visit(stmt: ir.Stmt) -> ir.Block:
            work = expand_copy(stmt) if walk.is_call(stmt, "copy") and not stmt.attrs.get("async") else stmt
            if not isinstance(work, ir.Parallel):
                return (walk.map_blocks(stmt, in_block) if isinstance(stmt, ir.If) else stmt,)
            is_awaited = any(
                b.scope in lands and (b.in_memory or b in operands or streams) for b in covered(work)
            )
            may_land = is_awaited and work.is_static and not filling(work)
            return (may_land and _with_landings(s, work, can_run_ahead)) or (stmt,)

        def in_block(block: ir.Block) -> ir.Block:
            return tuple(piece for stmt in _join_bands(block) for piece in visit(stmt))

        # A trip count is evaluated once, but the passes that move work between trips use it again.
        trips = build.var_like(loop.extent, "trips") if loop.extent.buffers else None
        bind = (ir.Let(trips, loop.extent, span=loop.span),) if trips else ()
        return *bind, replace(loop, extent=trips or loop.extent, body=in_block(loop.body))

    return walk.rewrite_outside_parallel(body, walk.only(ir.For, rule))


def _as_one_copy(stmt: ir.Stmt) -> ir.Stmt:
    """A branch that only chooses where in a tensor a tile comes from."""
    match without_lets((stmt,)) if isinstance(stmt, ir.If) else ():
        case (ir.If(test, (ir.Call("copy") as first,), (ir.Call("copy") as second,)),) if as_copy(first):
            (tile, a), (same, b) = (map(copy.region, (0, 1)) for copy in (first, second))
            is_safe = all(access.buffer.scope != "shared" for access in walk.reads((stmt,)))
            if is_safe and (tile, a) == (same, replace(b, starts=a.starts)):
                starts = tuple(folds.chosen(test, a.starts, b.starts))
                return replace(first, args=(tile, replace(a, starts=starts)))
    return stmt


def _is_band(stmt: ir.Stmt) -> bool:
    if not (walk.is_call(stmt, "copy") and as_copy(stmt)):
        return False
    part, reads = stmt.region(0), walk.loads(*walk.exprs_of(stmt))
    is_wide = part.extents[1:] == part.buffer.static_shape[1:] and part.steps == (1, 1)
    is_part = not part.buffer.base and part != build.whole(part.buffer)
    return is_wide and is_part and all(read.buffer.scope != "shared" for read in reads)


def _join_bands(block: ir.Block) -> ir.Block:
    result: list[ir.Stmt] = []
    pending: dict[ir.Buffer, list[ir.Call]] = {}
    for stmt in map(_as_one_copy, block):
        if isinstance(stmt, ir.Call) and _is_band(stmt):
            result.append(stmt)
            copies = pending.setdefault(stmt.region(0).buffer, [])
            copies.append(stmt)
            if joined := _from_list(copies):
                result = [*(other for other in result if other not in copies), joined]
                copies.clear()
            continue
        if not isinstance(stmt, ir.Let) or any(b.scope == "shared" for b in stmt.value.buffers):
            pending.clear()
        result += (isinstance(stmt, ir.For) and _from_loop(stmt)) or (stmt,)
    return tuple(result)


def _from_loop(loop: ir.For) -> ir.Block:
    if not isinstance(loop.extent, ir.Const) or not all(isinstance(s, ir.Let | ir.Call) for s in loop.body):
        return ()
    steps = without_lets(loop.body)
    copies = [stmt for stmt in steps if isinstance(stmt, ir.Call) and _is_band(stmt)]
    if len({copy.region(0).buffer.root for copy in copies}) < len(steps):
        return ()
    fills = [_gather(copy, loop.var, loop.extent.lo) for copy in copies]
    return tuple(filter(None, fills)) if all(fills) else ()


def _from_list(copies: list[ir.Call]) -> ir.Stmt | None:
    first, band = copies[0], arith.counter("band", len(copies))
    (part, source), height = map(first.region, (0, 1)), first.region(0).extents[0]
    starts = source.starts
    for number, copy in enumerate(copies):
        own = copy.region(1)
        in_turn = build.region(part.buffer, (number * height, 0), part.extents)
        if copy.region(0) != in_turn or replace(own, starts=source.starts) != source:
            return None
        starts = tuple(folds.chosen(build.compare("lt", band, number), starts, own.starts))
    regions = replace(part, starts=(arith.mul(band, height), arith.ZERO)), replace(source, starts=starts)
    return _gather(replace(first, args=regions), band, len(copies))


def _gather(copy: ir.Call, band: ir.Var, count: int) -> ir.Stmt | None:
    """One loop for the `count` copies that `band` tells apart, if they fill the tile from the top down."""
    part, source = copy.region(0), copy.region(1)
    tile, height = part.buffer, part.extents[0]
    if part.starts != (arith.mul(band, height), arith.ZERO) or height * count != tile.static_shape[0]:
        return None

    def store(at: tuple[ir.Var, ...]) -> ir.Stmt:
        indices = build.element_indices(source, (arith.floormod(at[0], height), at[1])[height == 1 :])
        value = walk.substitute(ir.Load(source.buffer, indices), {band: arith.floordiv(at[0], height)})
        return ir.Store(tile, at, build.cast(value, tile.dtype), span=copy.span)

    return blocks.parallel(tile.static_shape, store, copy.span)


def _with_landings(s: State, loop: ir.Parallel, can_land: Callable[[ir.Load], bool]) -> ir.Block:
    """Nothing if no load can land. A tensor reads as zero out of range, so loading too much is harmless."""
    if not (store := walk.sole_store(without_lets(loop.body))):
        return ()
    addresses = {inner for load in walk.loads(store.value) for inner in walk.loads(*load.indices)}
    fills: dict[object, tuple[ir.Buffer, ir.Stmt]] = {}

    def land(load: ir.Expr) -> ir.Load | None:
        if not isinstance(load, ir.Load) or load in addresses or not can_land(load):
            return None
        if not (at := tuple(var for var in loop.vars if var in load.vars)):
            return None
        if found := _enclosing_box(s, load, loop):
            box, place = found
            tile = build.buffer(load.buffer.name, load.dtype, box.tile_shape, "shared", span=loop.span)
            copy = ir.Call("copy", (build.whole(tile), box), span=loop.span)
            return build.load(fills.setdefault(box, (tile, copy))[0], *place)
        if load.dtype.bits < WORD_BITS and arith.stride_along(walk.offset(load), at[-1]) != 1:
            return None
        tile = build.buffer(load.buffer.name, load.dtype, [v.hi + 1 for v in at], "shared", span=loop.span)

        def fetch(own: tuple[ir.Var, ...]) -> ir.Stmt:
            return ir.Store(tile, own, walk.substitute(load, dict(zip(at, own, strict=True))), span=loop.span)

        fills[load] = tile, blocks.parallel(tile.static_shape, fetch, loop.span)
        return ir.Load(tile, at)

    body = (walk.map_exprs(store, walk.rewriter(land)),)
    return (*(fill for _, fill in fills.values()), replace(loop, body=body)) if fills else ()


def _enclosing_box(s: State, load: ir.Load, loop: ir.Parallel) -> tuple[ir.Region, list[ir.Expr]] | None:
    """A box with aligned rows around all that the loop loads, and the element's place in it."""
    moving = [moving_part(index, loop.vars) for index in load.indices]
    at = [arith.sub(part, part.lo) for part in moving]
    starts = list(map(arith.sub, load.indices, at))
    is_sparse = math.prod(place.hi + 1 for place in at) > math.prod(var.hi + 1 for var in loop.vars)
    if is_sparse or any(part.buffers for part in moving):
        return None
    elems = ALIGN_BYTES // load.dtype.bytes
    excess = arith.floormod(starts[-1], elems)
    starts[-1], at[-1] = arith.mul(arith.floordiv(starts[-1], elems), elems), arith.add(at[-1], excess)
    extents = [*(place.hi + 1 for place in at[:-1]), (at[-1].hi // elems + 1) * elems]
    anywhere = (*load.indices[:-1], starts[-1])
    if load.buffer.strides[-1] != arith.ONE or not s.assumptions.can_align(load.buffer, anywhere, elems):
        return None
    place = [index for index, extent in zip(at, extents, strict=True) if extent > 1]
    return build.region(load.buffer, starts, extents), place


def read_through(s: State) -> ir.Block:
    """Lets a pipeline read page tables, masks and row numbers from their tensors, not from a copy on chip.

    The block makes that copy together and in its own time, so loads that depend on it could not run ahead.
    """
    writers = [access.buffer.root for access in walk.writes(s.body)]
    copies: dict[ir.Stmt, ir.Buffer] = {}

    def visit(known: dict[ir.Buffer, ir.Store], is_pipelined: bool, block: ir.Block) -> ir.Block:
        def entry(load: ir.Expr) -> ir.Expr | None:
            store = known.get(load.buffer) if isinstance(load, ir.Load) else None
            return stored_at(store, load.args) if store else None

        result: list[ir.Stmt] = []
        for stmt in block:
            work = expand_copy(stmt) if walk.is_call(stmt, "copy") else stmt
            if not isinstance(work, ir.Parallel):
                is_inside = is_pipelined or (isinstance(stmt, ir.For) and stmt.stages > 0)
                stmt = walk.map_blocks(stmt, functools.partial(visit, dict(known), is_inside))
                stmt = walk.map_exprs(stmt, walk.rewriter(entry)) if is_pipelined else stmt
            elif store := walk.sole_store(without_lets(work.body)):
                table, sources = store.buffer, store.value.buffers
                if is_pipelined and table.scope == "shared" and any(map(s.is_constant, sources)):
                    (stmt,) = walk.map_all_exprs((stmt,), walk.rewriter(entry))
                is_fixed = writers.count(table) == 1 and sources and all(map(s.is_constant, sources))
                is_list = table.scope != "global" and len(work.vars) == 1 and work.vars[0] in store.indices
                if is_fixed and is_list and covers(store, work) and not table.dtype.is_float:
                    known[table], copies[stmt] = store, table
            result.append(stmt)
        return tuple(result)

    body = visit({}, False, s.body)
    read = {None, *walk.roots(walk.reads(body))}
    return walk.rewrite_outside_parallel(body, lambda stmt: None if copies.get(stmt) in read else ())
