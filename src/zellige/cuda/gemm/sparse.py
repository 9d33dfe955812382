"""The metadata of a "sparse_gemm", as wgmma.sp and mma.sp take it: one register for each 16 rows and step.

Such an instruction has a dense one's registers of A, and twice its K. A row's metadata is cut into
pieces of 16 bits here. Of the four lanes that hold rows `g` and `g + 8`,

    with 8-bit factors, lane t has pieces `2 * (t // 2)` and the next, of row `g + 8 * (t % 2)`;
    with wider ones, lane t has piece `t % 2` of row `g`, and above it that of row `g + 8`.
"""

import functools
from dataclasses import replace

from zellige import dtypes
from zellige.cuda.attempts import Lowering
from zellige.cuda.gemm.instruction import Planning, fill
from zellige.cuda.gemm.layouts import TILE_ROWS, WarpGrid, depth
from zellige.cuda.gemm.operands import Matrix, matrices
from zellige.ir import Block, Call, Expr, Region, Var, arith, build
from zellige.ir.ops import WARP
from zellige.layout.spread import Digit, Layout

_PIECE = dtypes.uint16
_FIRST_HALVES = 0x4444
"""Stands in for zeros, which a tile has beyond its tensor's edge, and for which the hardware is undefined."""


def with_metadata(gemms: Planning, call: Call, grid: WarpGrid) -> tuple[Block, Call]:
    """What brings the metadata into a fragment, and the call on that. A dense gemm stays as it is."""
    if call.op != "sparse_gemm":
        return (), call
    a, given = matrices(call)[1], Matrix(call.region(4), call.attrs["transpose_e"])
    tiles, steps = grid.row_tiles(a.shape[0]), -(-a.shape[1] // depth(a.dtype))
    half, odd_lane, lane_pair = Digit(2, "slot", 1), Digit(2, "thread", 1), Digit(2, "thread", 2)
    lower, *pieces = (odd_lane, lane_pair, half) if a.dtype.bits == 8 else (half, odd_lane)
    rows = Digit(tiles, "slot", 2 * steps), Digit(grid.rows, "thread", WARP), lower, Digit(8, "thread", 4)
    shape = tiles * grid.rows * TILE_ROWS, 2 * len(pieces) * steps
    held = build.buffer(given.buffer.name, _PIECE, shape, "fragment", span=call.span)
    gemms.pinned[held] = Layout.of(shape, (rows, (Digit(steps, "slot", 2), *pieces)))
    fetch = fill(held, functools.partial(_piece, given), call.span)
    return (fetch,), replace(call, args=(*call.args[:4], build.whole(held)))


def _piece(given: Matrix, row: Var, column: Var) -> Expr:
    bits, parts = min(given.dtype.bits, _PIECE.bits), []
    word, zero = dtypes.unsigned(given.dtype.bits), build.const(0, _PIECE)
    for shift in range(0, _PIECE.bits, bits):
        first_bit = arith.mul_add(column, _PIECE.bits, shift)
        at, within = arith.floordiv(first_bit, word.bits), arith.floormod(first_bit, word.bits)
        stored = build.cast(given.at(row, at), word)
        stored = stored if within == arith.ZERO else build.op("shr", stored, build.cast(within, word))
        is_inside = build.all_of(map(build.compare, ("lt", "lt"), (row, at), given.shape))
        part = build.select(is_inside, build.cast(stored, _PIECE), zero)
        is_blank = build.compare("eq", part, zero)
        filler = build.select(is_blank, build.const(_FIRST_HALVES % 2**bits, _PIECE), zero)
        part = build.op("bit_or", part, filler)
        parts.append(build.op("shl", part, build.const(shift, _PIECE)) if shift else part)
    return build.op("bit_or", *parts) if len(parts) > 1 else parts[0]


def metadata_operands(s: Lowering, call: Call, row: Var, step: Expr) -> tuple[Region, ...]:
    """The register for the instruction at one tile of rows and one step along K, if the gemm is sparse."""
    if call.op != "sparse_gemm":
        return ()
    registers = s.registers(call.region(4).buffer)
    first = arith.combine(((row, registers.size // (row.hi + 1)), (step, 2)))
    return (build.region(registers, (first,), (2,)),)
