"""Planned gemms as the instructions that each warp issues."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from zellige.cuda.gemm.layouts import TILE_COLUMNS, TILE_ROWS, WARPS_PER_GROUP, WarpGrid, depth
from zellige.cuda.gemm.operands import Matrix, matrices
from zellige.cuda.gemm.plan import GROUP_ROWS, MOST_UNROLLED_GEMMS
from zellige.cuda.gemm.waits import is_wgmma
from zellige.cuda.pipeline.ring import Release, is_bookkeeping
from zellige.ir import Block, Buffer, Call, Expr, For, Let, Parallel, Region, Stmt, arith, build, walk
from zellige.ir.blocks import unrolled
from zellige.layout.swizzle import CHUNK_BYTES, PATTERN_ROWS
from zellige.simt.addresses import WORD_BITS, Addresses
from zellige.simt.loops import rewrite_outside_parallel

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_ACCUMULATORS_PER_TILE = 4


def issue_gemms(
    body: Block, registers: Callable[[Buffer], Buffer], warpgroup: Expr, addresses: Addresses
) -> Block:
    is_long = sum(map(is_wgmma, walk.statements(body))) > MOST_UNROLLED_GEMMS

    def rule(stmt: Stmt) -> Block | None:
        if walk.is_call(stmt, "gemm"):
            if stmt.attrs["instruction"] == "mma":
                return _mma(stmt, registers)
            return _wgmma(stmt, registers, warpgroup, addresses, is_long)
        if walk.is_call(stmt, "wgmma_wait", "keep_alive"):
            boxes = (stmt.region(position) for position in range(len(stmt.args)))
            args = (build.whole(registers(b.buffer)) if b.buffer.scope == "fragment" else b for b in boxes)
            return (replace(stmt, args=tuple(args)),)
        return None

    return _with_shared_fences(rewrite_outside_parallel(body, rule))


def _with_shared_fences(block: Block) -> Block:
    """One fence serves two gemms if nothing that could touch their registers stands between them."""
    result: list[Stmt] = []
    open_fence: int | None = None
    for stmt in block:
        op = stmt.op if isinstance(stmt, Call) else None
        if (
            op == "wgmma_fence"
            and open_fence is not None
            and (parts := _waits_first(result[open_fence + 1 :]))
        ):
            first = result[open_fence]
            assert isinstance(first, Call) and isinstance(stmt, Call)
            fence = replace(first, args=tuple(dict.fromkeys((*first.args, *stmt.args))))
            result[open_fence:] = *parts[0], fence, *parts[1]
            open_fence = None
            continue
        is_issue = all(isinstance(s, For) or walk.is_call(s, "wgmma") for s in walk.statements((stmt,)))
        if op == "wgmma_fence":
            open_fence = len(result)
        elif not (op == "wgmma_commit" or is_issue or is_bookkeeping(stmt)):
            open_fence = None
        result.append(stmt if isinstance(stmt, Parallel) else walk.map_blocks(stmt, _with_shared_fences))
    return tuple(result)


def _waits_first(between: list[Stmt]) -> tuple[list[Stmt], list[Stmt]] | None:
    """What must move before a shared fence, and what stays behind it. None if that cannot be.

    An mbarrier wait is a loop, and after a loop ptxas 13.0 wants a new fence.
    """
    if not any(map(_is_mbarrier_wait, between)):
        return [], between
    moved = [stmt for stmt in between if isinstance(stmt, Let) or _is_mbarrier_wait(stmt)]
    rest = [stmt for stmt in between if stmt not in moved]
    hands_back = any(isinstance(stmt, Release) for stmt in rest)
    return (
        None if hands_back or not walk.written_roots(rest).isdisjoint(walk.buffers(moved)) else (moved, rest)
    )


def _is_mbarrier_wait(stmt: Stmt) -> bool:
    return walk.is_call(stmt, "mbarrier_wait")


def _tile(operand: Matrix, registers: Buffer, words: int, tile: Expr, step: Expr) -> Region:
    """The registers of one instruction's operand. `step` counts along K from the operand's start."""
    size, count = depth(operand.dtype), words * WORD_BITS // operand.dtype.bits
    steps = operand.buffer.static_shape[1] // size
    number = arith.add(arith.mul(tile, steps), arith.floordiv(operand.region.starts[1], size), step)
    return build.region(registers, (arith.mul(number, count),), (count,))


def _mma(call: Call, registers: Callable[[Buffer], Buffer]) -> Block:
    c, a, b = matrices(call)
    grid: WarpGrid = call.attrs["warps"]
    row, column = (
        arith.counter("m", grid.row_tiles(c.shape[0])),
        arith.counter("n", grid.column_tiles(c.shape[1])),
    )
    first = arith.mul(arith.add(arith.mul(row, column.hi + 1), column), _ACCUMULATORS_PER_TILE)
    operands = (
        build.region(registers(c.buffer), (first,), (_ACCUMULATORS_PER_TILE,)),
        _tile(a, registers(a.buffer), 4, row, arith.ZERO),
        _tile(b, registers(b.buffer), 2, column, arith.ZERO),
    )
    return unrolled((row, column), (Call("mma", operands, span=call.span),))


def _wgmma(
    call: Call, registers: Callable[[Buffer], Buffer], warpgroup: Expr, addresses: Addresses, loops: bool
) -> Block:
    c, a, b = matrices(call)
    grid: WarpGrid = call.attrs["warps"]
    (m, n), size = c.shape, depth(a.dtype)
    group_rows, group_columns = grid.rows // WARPS_PER_GROUP, n // grid.columns
    width = call.attrs["columns"]
    step, row = arith.counter("k", a.shape[1] // size), arith.counter("m", grid.row_tiles(m))
    piece = arith.counter("n", group_columns // width)

    count = width // TILE_COLUMNS * _ACCUMULATORS_PER_TILE
    sums = build.region(
        registers(c.buffer), (arith.combine(((row, count * (piece.hi + 1)), (piece, count))),), (count,)
    )
    group_column = arith.floormod(arith.floordiv(warpgroup, group_rows), grid.columns)
    first_column = arith.combine(((group_column, group_columns), (piece, width)))
    attrs = {"b_descriptor": _descriptor(b, addresses), "transpose_b": b.is_transposed}
    right = _address(b, first_column, arith.mul(step, size), addresses)
    pins = [build.whole(registers(c.buffer))]
    if a.buffer.scope == "shared":
        first_row = arith.combine(
            ((row, TILE_ROWS * grid.rows), (arith.floormod(warpgroup, group_rows), GROUP_ROWS))
        )
        attrs |= {"a_descriptor": _descriptor(a, addresses), "transpose_a": a.is_transposed}
        left = _address(a, first_row, arith.mul(step, size), addresses)
    else:
        left = _tile(a, registers(a.buffer), 4, row, step)
        pins.append(build.whole(registers(a.buffer)))
    accumulate = build.any_of((build.compare("lt", 0, step), build.not_(call.scalar(3))))
    one_step = unrolled(
        (row, piece), (Call("wgmma", (sums, left, right, accumulate), attrs, span=call.span),)
    )
    if loops and step.hi and a.buffer.scope == "shared":
        steps: Block = (For(step, arith.lift(step.hi + 1), one_step, "pipelined"),)
    else:
        steps = unrolled((step,), one_step)
    return Call("wgmma_fence", tuple(pins), span=call.span), *steps, Call("wgmma_commit", span=call.span)


def _address(operand: Matrix, row: Expr, k: Expr, addresses: Addresses) -> Region:
    buffer = operand.buffer
    offset = addresses.swizzles[buffer].unpermuted_offset(buffer, operand.at(row, k).indices)
    return build.region(addresses.flat(buffer), (offset,))


def _descriptor(operand: Matrix, addresses: Addresses) -> int:
    """A matrix descriptor without its address."""
    panel_bytes = addresses.swizzles[operand.buffer].panel_bytes
    between_row_groups = PATTERN_ROWS * panel_bytes
    # Only an operand whose rows run along the panels reaches a second panel in one instruction.
    between_panels = operand.buffer.static_shape[-2] * panel_bytes if operand.is_transposed else CHUNK_BYTES
    leading, stride = between_panels // CHUNK_BYTES, between_row_groups // CHUNK_BYTES
    return leading << 16 | stride << 32 | _SWIZZLE_CODES[panel_bytes] << 62
