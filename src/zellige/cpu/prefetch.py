"""Requests for memory ahead of its use, where the processor's own guesses come too late.

While a microkernel computes, it fetches the tiles that the next trip of the enclosing loop will pack:
this is what `T.Pipelined` means on a CPU. The last trip fetches the memory of the epilogue. In a kernel with
no such products, each loop fetches a fixed distance ahead of its loads.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from zellige.cpu import isa
from zellige.ir import Block, Call, Const, Expr, For, If, Load, Parallel, Stmt, Store, Var, arith, build, walk

LINE_BYTES = 64
_AHEAD_BYTES = 2048
"""About what a core streams in the time that one request to memory takes."""
_LONE_AHEAD_BYTES = 8192
"""For a serial loop that does nothing with memory but follow one stream, and so follows it faster."""
_LONGEST_ROW_BYTES = 8192
"""Up to this length, a row is fetched while an earlier one is read."""
_LEAST_TENSOR_BYTES = 1 << 18
"""A smaller tensor is likely to be in a cache already."""
_MOST_LINES_AT_ONCE = 8
_LINES_TOGETHER = 4
_FEW_ROWS = 8
_LEAST_STEPS_BETWEEN_REQUESTS = 8


def _request(element: Load, level: int, ahead_bytes: int = 0) -> Call:
    attrs = {"level": level, "ahead_bytes": ahead_bytes}
    return Call("prefetch", (build.region(element.buffer, element.indices),), attrs)


def _streamed_loads(loop: Parallel, unknown: set[Var], with_stores: bool = False) -> list[Load]:
    """The loads of large tensors that walk along memory with the loop's last axis."""
    exprs = [expr for stmt in loop.body for expr in walk.exprs_of(stmt)]
    exprs += [Load(s.buffer, s.indices) for s in loop.body if with_stores and isinstance(s, Store)]
    return [
        load
        for load in (walk.loads(*exprs) if loop.vars else ())
        if load.buffer.scope == "global"
        and arith.product(load.buffer.shape).hi * load.dtype.bytes >= _LEAST_TENSOR_BYTES
        and unknown.isdisjoint(load.vars)
        and all(loop.vars[-1] not in inner.vars for inner in walk.loads(*load.indices))
        and all(inner.buffer.scope == "global" for inner in walk.loads(*load.indices))
        and isa.stride(load, loop.vars[-1]) == 1
    ]


def ahead_of_vector(loop: Parallel, width: int, enclosing: tuple[For, ...]) -> Block:
    """The requests to make for each vector of a loop, whose last variable stands for the first lane."""
    counters = [(outer.var, outer.extent) for outer in enclosing]
    counters += zip(loop.vars, loop.extents, strict=True)
    requests: list[Stmt] = []
    streams = _streamed_loads(loop, walk.all_bound_vars(loop.body))
    is_lone = len(streams) == 1 and all(root.scope != "global" for root in walk.written_roots(loop.body))
    for load in streams:
        offset, run = walk.offset(load), 1
        axes = [(var, extent.hi) for var, extent in counters if var in load.vars]
        while axes and arith.stride_along(offset, axes[-1][0]) == run:
            run *= axes.pop()[1]
        run_bytes, ahead_bytes = -(-run * load.dtype.bits // 8), _AHEAD_BYTES
        if is_lone and run > loop.extents[-1].hi == width:
            ahead_bytes = _LONE_AHEAD_BYTES
        later: Expr = load
        if axes and 0 < run_bytes <= _LONGEST_ROW_BYTES:
            row, rows = axes[-1]
            later = walk.substitute(load, {row: arith.add(row, min(-(-_AHEAD_BYTES // run_bytes), rows))})
            ahead_bytes = 0
        assert isinstance(later, Load)
        lines = range(0, width * load.dtype.bits // 8, LINE_BYTES)
        requests += [_request(later, 1, ahead_bytes + line) for line in lines]
    return tuple(requests)


class _Tile(NamedTuple):
    """The cache lines of a load in a loop, in which `variables` run over `shape` in steps of a line."""

    load: Load
    variables: tuple[Var, ...]
    shape: tuple[int, ...]
    is_needed: Expr = build.TRUE

    def requests(self, turn: Expr, turns: int) -> Stmt:
        """This turn's share. Neighbouring lines go together, so that they need one address."""
        together = next(count for count in range(_LINES_TOGETHER, 0, -1) if self.shape[-1] % count == 0)
        shape = *self.shape[:-1], self.shape[-1] // together
        share = -(-math.prod(shape) // turns)
        step = arith.counter("group", share)
        group = arith.mul_add(turn, share, step)
        *outer, last = arith.unravel(group, shape)
        at = (*outer, arith.mul(last, together * 8 * LINE_BYTES // self.load.dtype.bits))
        element = walk.substitute(self.load, dict(zip(self.variables, at, strict=True)))
        assert isinstance(element, Load)
        requests = tuple(_request(element, 2, line * LINE_BYTES) for line in range(together))
        is_due = build.all_of((self.is_needed, build.compare("lt", group, math.prod(shape))))
        return For(step, arith.lift(share), (If(is_due, requests),))


def is_streaming(body: Block) -> bool:
    """Whether a kernel has no gemm that takes long enough to hide the loads of its operands."""
    return all(gemm.region(0).extents[-2] <= _FEW_ROWS for gemm in walk.calls(body, "gemm"))


def during_products(block: Block, outer: For | None = None) -> Block:
    result: list[Stmt] = []
    for position, stmt in enumerate(block):
        if isinstance(stmt, For):
            tiles = [*_next_tiles(stmt, outer), *_epilogue_tiles(stmt, block[position + 1 :])]
            body = during_products(stmt.body, stmt)
            # AMX is done with a patch too soon to hide the requests, which then only hold it up.
            if tiles and not walk.calls(body, "multiply_tiles"):
                body = tuple(_spread(body, tiles, arith.ZERO, _patches(body)))
            result.append(replace(stmt, body=body))
        else:
            result.append(walk.map_serial_blocks(stmt, during_products))
    return tuple(result)


def _next_tiles(loop: For, outer: For | None) -> Iterator[_Tile]:
    following = {loop.var: arith.add(loop.var, 1)}
    if outer is not None and isinstance(loop.extent, Const) and loop.extent.hi > 0:
        carry, following[loop.var] = arith.unravel(following[loop.var], (2, loop.extent))
        following[outer.var] = arith.add(outer.var, carry)
    loaded = walk.all_bound_vars(loop.body)
    for stmt in loop.body:
        copy: Stmt = stmt
        is_needed: Expr = build.TRUE
        if isinstance(stmt, isa.Refill):
            # Slots go stale together, so this trip's says whether the next will need its source.
            copy, is_needed = stmt.then[0], stmt.condition
            (start,), (size_bytes,) = stmt.following.starts, stmt.following.extents
            byte = arith.counter("byte", size_bytes)
            kept = build.load(stmt.following.buffer, arith.add(start, byte))
            yield _Tile(kept, (byte,), (-(-size_bytes // LINE_BYTES),))
        for tile in _tiles_of(copy, loaded, is_needed):
            later = walk.substitute(tile.load, following)
            if later != tile.load and isinstance(later, Load):
                yield tile._replace(load=later)


def _epilogue_tiles(loop: For, later: Block) -> Iterator[_Tile]:
    """What the statement after `loop` reads and writes is fetched during its last trip."""
    is_last = build.compare("eq", arith.add(loop.var, 1), loop.extent)
    return (tile for stmt in later[:1] for tile in _tiles_of(stmt, walk.all_bound_vars(later), is_last, True))


def _tiles_of(loop: Stmt, bound: set[Var], is_needed: Expr, with_stores: bool = False) -> Iterator[_Tile]:
    if not isinstance(loop, Parallel) or not all(isinstance(extent, Const) for extent in loop.extents):
        return
    for load in _streamed_loads(loop, bound.difference(loop.vars), with_stores):
        axes = {var: n.hi for var, n in zip(loop.vars, loop.extents, strict=True) if var in load.vars}
        axes[loop.vars[-1]] = -(-axes[loop.vars[-1]] * load.dtype.bits // (8 * LINE_BYTES))
        if all(axes.values()) and len(load.buffers) == 1:
            yield _Tile(load, tuple(axes), tuple(axes.values()), is_needed)


def _patches(block: Block) -> int:
    """How many microkernels a block runs in loops of constant extents."""
    count = 0
    for stmt in block:
        if isinstance(stmt, For) and isinstance(stmt.extent, Const):
            count += 1 if isinstance(stmt, isa.Products) else stmt.extent.hi * _patches(stmt.body)
        elif isinstance(stmt, Parallel) and isa.is_vector(stmt):
            count += _patches(stmt.body)
    return count


def _spread(block: Block, tiles: list[_Tile], first: Expr, patches: int) -> Iterator[Stmt]:
    """Share the requests out evenly among the `patches` of one trip. The block's are from `first` on."""
    for stmt in block:
        count = _patches((stmt,))
        if isinstance(stmt, isa.Products):
            yield from _with_requests(stmt, tiles, first, patches)
        elif count and isinstance(stmt, For | Parallel):
            inner = arith.mul_add(stmt.var, _patches(stmt.body), first) if isinstance(stmt, For) else first
            yield replace(stmt, body=tuple(_spread(stmt.body, tiles, inner, patches)))
        else:
            yield stmt
        first = arith.add(first, count)


def _with_requests(products: For, tiles: list[_Tile], patch: Expr, patches: int) -> Block:
    """Too many requests at once would stall the products, so a long loop is cut into pieces."""
    steps = products.extent.hi
    wanted = sum(math.prod(tile.shape) for tile in tiles) // (patches * _MOST_LINES_AT_ONCE)
    most = max(min(wanted, steps // _LEAST_STEPS_BETWEEN_REQUESTS), 1)
    pieces = next(count for count in range(most, 0, -1) if steps % count == 0)
    piece, step = arith.counter("piece", pieces), arith.counter("k", steps // pieces)
    requests = tuple(tile.requests(arith.mul_add(patch, pieces, piece), patches * pieces) for tile in tiles)
    if pieces == 1:
        return (*requests, products)
    shift = walk.substitution({products.var: arith.mul_add(piece, steps // pieces, step)})
    inner = isa.Products(step, arith.lift(steps // pieces), walk.map_all_exprs(products.body, shift))
    return (For(piece, arith.lift(pieces), (*requests, inner)),)
