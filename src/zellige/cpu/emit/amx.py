"""Intel's matrix tiles. All eight have one shape: four hold C, two A and two B."""

import itertools
from typing import NamedTuple

from zellige.cpu.emit.function import I8, I64, VOID, Function, Value, constant, constants, zero
from zellige.cpu.gemm.plan import MATRIX_TILE
from zellige.ir import Region

_TILES, _FIRST_A, _FIRST_B = 8, 4, 6
_WORD_BYTES = 4


class TileOperand(NamedTuple):
    box: Region
    corner: Value

    def tile(self, f: Function, row: Value | int, column: Value | int) -> tuple[Value, Value]:
        """The address of a tile, and the bytes from one of its rows to the next."""
        pitch = self.box.buffer.strides[-2].lo
        start = f.advance(self.corner, f"[{MATRIX_TILE * pitch} x i32]", row)
        return f.advance(start, f"[{MATRIX_TILE} x i32]", column), constant(I64, pitch * _WORD_BYTES)


def configure(f: Function) -> None:
    """Once on each thread, before `multiply`."""
    palette = [1, *[0] * 15]
    row_bytes, rows = [MATRIX_TILE * _WORD_BYTES, 0] * _TILES, [MATRIX_TILE] * _TILES
    slot = f.slot(64)
    f.store(constants("i8", [*palette, *row_bytes, *[0] * 16, *rows, *[0] * 8]), slot)
    f.call("llvm.x86.ldtilecfg", VOID, slot)


def release(f: Function) -> None:
    f.call("llvm.x86.tilerelease", VOID)


def multiply(f: Function, c: TileOperand, a: TileOperand, b: TileOperand, clear: Value) -> None:
    rows, columns = (range(extent // MATRIX_TILE) for extent in c.box.extents[-2:])
    sums = list(itertools.product(rows, columns))

    def instruction(name: str, *operands: Value | int) -> None:
        f.call(f"llvm.x86.{name}", VOID, *(constant(I8, x) if isinstance(x, int) else x for x in operands))

    def start_at_zero() -> None:
        for i, j in sums:
            instruction("tilezero", 2 * i + j)

    def move_sums(name: str) -> None:
        for i, j in sums:
            instruction(name, 2 * i + j, *c.tile(f, i, j))

    f.choose(clear, start_at_zero, lambda: move_sums("tileloadd64"))
    product = "tdpbf16ps" if c.box.dtype.is_float else "tdpbssd"
    with f.counting(zero(I64), a.box.extents[-1] // MATRIX_TILE) as step:
        for i, j in sums:
            if j == 0:
                instruction("tileloadd64", _FIRST_A + i, *a.tile(f, i, step))
            if i == 0:
                instruction("tileloadd64", _FIRST_B + j, *b.tile(f, step, j))
            instruction(product, 2 * i + j, _FIRST_A + i, _FIRST_B + j)
    move_sums("tilestored64")
