"""Intel's matrix tiles. All eight have one shape: four hold C, two A and two B."""

import itertools

from zellige.cpu.emit.function import I8, I64, VOID, Function, Value, constant, constants, zero
from zellige.cpu.gemm.plan import MATRIX_TILE
from zellige.ir import Region

_TILES, _FIRST_A, _FIRST_B = 8, 4, 6
_WORD_BYTES = 4


def configure(f: Function) -> None:
    """Once on each thread, before `multiply`."""
    palette = [1, *[0] * 15]
    row_bytes, rows = [MATRIX_TILE * _WORD_BYTES, 0] * _TILES, [MATRIX_TILE] * _TILES
    settings = constants("i8", [*palette, *row_bytes, *[0] * 16, *rows, *[0] * 8])
    f.call("llvm.x86.ldtilecfg", VOID, f.spill(settings))


def multiply(f: Function, boxes: list[Region], corners: list[Value], clear: Value) -> None:
    """The call "multiply_tiles", given the address at which each of its operands starts."""
    c, a, b = range(3)
    sums = list(itertools.product(*(range(extent // MATRIX_TILE) for extent in boxes[c].extents[-2:])))

    def tile(operand: int, row: Value | int, column: Value | int) -> tuple[Value, Value]:
        """Its address, and the bytes from one of its rows to the next."""
        pitch = boxes[operand].buffer.strides[-2].lo
        start = f.advance(corners[operand], f"[{MATRIX_TILE * pitch} x i32]", row)
        return f.advance(start, f"[{MATRIX_TILE} x i32]", column), constant(I64, pitch * _WORD_BYTES)

    def instruction(name: str, *operands: Value | int) -> None:
        f.call(f"llvm.x86.{name}", VOID, *(constant(I8, x) if isinstance(x, int) else x for x in operands))

    def start_at_zero() -> None:
        for i, j in sums:
            instruction("tilezero", 2 * i + j)

    def move_sums(name: str) -> None:
        for i, j in sums:
            instruction(name, 2 * i + j, *tile(c, i, j))

    f.choose(clear, start_at_zero, lambda: move_sums("tileloadd64"))
    product = "tdpbf16ps" if boxes[c].dtype.is_float else "tdpbssd"
    with f.counting(zero(I64), boxes[a].extents[-1] // MATRIX_TILE) as step:
        for i, j in sums:
            if j == 0:
                instruction("tileloadd64", _FIRST_A + i, *tile(a, i, step))
            if i == 0:
                instruction("tileloadd64", _FIRST_B + j, *tile(b, step, j))
            instruction(product, 2 * i + j, _FIRST_A + i, _FIRST_B + j)
    move_sums("tilestored64")
