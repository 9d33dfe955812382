"""Loops that lay operands out as a microkernel reads them.

Operands are packed into words: one value in the type of the sums, or the two or four neighbours along
K that a dot instruction takes. B is cut into panels as wide as a patch, each of which is one stream.
The loops are ordinary `Parallel` loops, so they fuse with whatever fills the tiles.
"""

import functools
from collections.abc import Callable

from zellige import dtypes
from zellige.cpu.gemm.plan import GemmPlan, round_up
from zellige.cpu.tiles import parallel
from zellige.dtypes import DType, int32, uint32
from zellige.ir import Block, Buffer, Call, Expr, Load, Region, Stmt, Store, arith, blocks, build
from zellige.ir.arith import Index
from zellige.passes.expand import element_at

Matrix = Callable[[Index, Index], Load]
_LINE_WORDS = 16


def _padded(box: Region, row: Index, column: Index, dtype: DType) -> Expr:
    limits = build.compare("lt", row, box.extents[-2]), build.compare("lt", column, box.extents[-1])
    value = build.cast(element_at(box, row, column), dtype)
    return build.select(build.all_of(limits), value, build.const(0, dtype))


def _words_for(box: Region, plan: GemmPlan, *shape: int) -> Buffer:
    extents = [max(size, 1) for size in shape]
    return build.buffer(f"{box.buffer.name}_packed", plan.product.word, extents, "shared")


def _pack_rows(box: Region, first: Expr, packed: Buffer, plan: GemmPlan, flip: bool = False) -> Block:
    """Rows of an operand that is stored with K along them. `flip` adds 128 to each byte."""
    product, (rows, words) = plan.product, packed.static_shape
    parts = build.buffer(packed.name, product.part, (rows, words * product.parts), "shared", packed)
    row, part = at = blocks.counters((rows, plan.words * product.parts))
    value = _padded(box, arith.add(first, row), part, product.part)
    value = build.op("bit_xor", value, build.const(0x80, product.part)) if flip else value
    return (parallel(at, Store(parts if product.dot else packed, at, value)),) if plan.k else ()


def _word_of_column(box: Region, number: Index, column: Index, plan: GemmPlan, flip: bool = False) -> Expr:
    """For an operand that is stored with K down its columns."""
    product = plan.product
    if not product.dot:
        return _padded(box, number, column, product.part)
    fields = []
    for part in range(product.parts):
        value = _padded(box, arith.mul_add(number, product.parts, part), column, product.part)
        bits = build.cast(build.reinterpret(value, dtypes.unsigned(product.part.bits)), uint32)
        fields.append(build.op("shl", bits, build.const(part * product.part.bits, uint32)))
    joined = functools.reduce(lambda x, y: build.op("bit_or", x, y), fields)
    return build.cast(build.op("bit_xor", joined, build.const(0x80808080 * flip, uint32)), int32)


def _transpose(source: Buffer, result: Buffer, lanes: int) -> Stmt:
    rows, columns = source.static_shape
    if source.dtype.bits != 32:
        at = blocks.counters((columns, rows))
        return parallel(at, Store(result, at, Load(source, at[::-1])))
    across, down = blocks.counters((columns // lanes, rows // lanes))
    corner = arith.mul(down, lanes), arith.mul(across, lanes)
    squares = build.region(result, corner[::-1], (lanes, lanes)), build.region(source, corner, (lanes, lanes))
    return blocks.serial((across, down), (Call("transpose_words", squares),))[0]


def pack_a(plan: GemmPlan) -> tuple[Block, Matrix]:
    """The loops, and a function from a row and the number of a word to that word."""
    a, flip = plan.a, plan.product.dot == "dot_uint8_int8"
    # Lines that lie a power of two apart would evict each other, so those of a transposed A are padded.
    is_crowded = plan.transpose_a and not plan.uses_matrix_tiles and plan.m % (4 * _LINE_WORDS) == 0
    is_ready = a.dtype == plan.product.word and not plan.product.dot and a.buffer.scope != "global"
    if plan.k and is_ready and not is_crowded:
        return (), lambda *at: element_at(a, *at, transposed=plan.transpose_a)
    if not plan.transpose_a or not plan.k:
        packed = _words_for(a, plan, plan.m, plan.words)
        return _pack_rows(a, arith.ZERO, packed, plan, flip), functools.partial(build.load, packed)
    packed = _words_for(a, plan, plan.words, plan.m + _LINE_WORDS * is_crowded)
    at = blocks.counters((plan.words, plan.m))
    loop = parallel(at, Store(packed, at, _word_of_column(a, at[0], at[1], plan, flip)))
    if plan.uses_matrix_tiles:
        rows = _words_for(a, plan, plan.m, plan.words)
        return (loop, _transpose(packed, rows, plan.lanes)), functools.partial(build.load, rows)
    return (loop,), lambda row, number: build.load(packed, number, row)


def pack_b(plan: GemmPlan) -> tuple[Block, Buffer]:
    """All the panels of a B that is stored with K down its columns, by panel, word and column."""
    columns, panel = round_up(plan.n, plan.lanes), plan.panel
    packed = _words_for(plan.b, plan, -(-columns // panel), plan.words, panel)
    number, column = at = blocks.counters((plan.words, columns))
    place = arith.floordiv(column, panel), number, arith.floormod(column, panel)
    loop = parallel(at, Store(packed, place, _word_of_column(plan.b, number, column, plan)))
    return (loop,) if plan.k else (), packed


def transpose_panel(plan: GemmPlan, panel: Expr, columns: int) -> tuple[Block, Buffer]:
    """One panel of a B that is stored with K along its rows, by word and column."""
    columns, depth = round_up(columns, plan.lanes), round_up(plan.words, plan.lanes)
    staged, packed = _words_for(plan.b, plan, columns, depth), _words_for(plan.b, plan, depth, columns)
    rows = _pack_rows(plan.b, arith.mul(panel, plan.panel), staged, plan)
    return rows and (*rows, _transpose(staged, packed, plan.lanes)), packed
