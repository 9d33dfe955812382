"""`gemm` as loops that pack its operands, and a microkernel that keeps a patch of C in registers.

Operands are packed into words: one value in the type of the sums, or the two or four neighbours along
K that a dot instruction takes. B is laid out in panels as wide as the patch, so the microkernel reads
it as one stream. The packing loops are ordinary `Parallel` loops, and fuse with whatever fills the tiles.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from zellige import dtypes
from zellige.cpu import isa
from zellige.cpu.target import Target
from zellige.cpu.tiles import counters_for, drop_unit_axes, element_at, parallel
from zellige.dtypes import DType, int32, uint32
from zellige.errors import Located
from zellige.ir import (
    Block,
    Buffer,
    Call,
    Expr,
    For,
    If,
    Let,
    Load,
    Region,
    Stmt,
    Store,
    Var,
    arith,
    build,
    walk,
)
from zellige.ir.arith import Index

Matrix = Callable[[Index, Index], Expr]


@dataclass(frozen=True)
class _Product:
    """How words are multiplied. `dot` is one of `isa.DOT_PRODUCTS`, or None for a plain multiply and add."""

    total: DType
    part: DType
    dot: str | None = None

    @property
    def parts(self) -> int:
        return self.total.bits // self.part.bits

    @property
    def word(self) -> DType:
        return int32 if self.dot else self.total

    def added_to(self, total: Expr, a: Expr, b: Expr) -> Expr:
        return isa.dot(self.dot, total, a, b) if self.dot else build.op("add", total, build.op("mul", a, b))


def _choose_product(a: DType, b: DType, c: DType, target: Target) -> _Product:
    features = target.features
    if c.is_float or a.is_float or b.is_float:
        total = dtypes.float64 if c.bits == 64 or not c.is_float else dtypes.float32
        has_dot = "bf16" in features or (target.has_avx512 and "avx512bf16" in features)
        if a == b == dtypes.bfloat16 and total.bits == 32 and has_dot:
            return _Product(total, a, "dot_bfloat16")
        return _Product(total, total)
    if c.bits == 64:
        return _Product(dtypes.int64, dtypes.int64)
    if a == b == dtypes.int8 and "dotprod" in features:
        return _Product(int32, a, "dot_int8")
    if a == b == dtypes.int8 and ("avx512vnni" if target.has_avx512 else "avxvnni") in features:
        return _Product(int32, a, "dot_uint8_int8")
    if target.is_x86 and all(
        dtypes.int16.lowest <= t.lowest and t.highest <= dtypes.int16.highest for t in (a, b)
    ):
        return _Product(int32, dtypes.int16, "dot_int16")
    return _Product(int32, int32)


def expand_gemms(body: Block, target: Target, notes: list[str]) -> Block:
    packing: set[Stmt] = set()

    def rule(stmt: Stmt) -> Block | None:
        if isinstance(stmt, For):
            return _hoist_packing(stmt, packing)
        if not isinstance(stmt, Call) or stmt.op != "gemm":
            return None
        if 0 in stmt.region(0).extents:
            return ()
        gemm = _Gemm(stmt, target)
        product = gemm.multiply()
        packs = [loop for pack in gemm.packs for loop in drop_unit_axes(pack) or (pack,)]
        packing.update(packs)
        notes.append(
            Located(
                f"gemm {gemm.m} x {gemm.n} x {gemm.k}: {gemm.product.dot or gemm.product.total} microkernel "
                f"of {gemm.rows} rows by {gemm.panel} columns",
                stmt.span,
            )
        )
        return (*packs, *product)

    def visit(block: Block) -> Iterator[Stmt]:
        for original in block:
            stmt = walk.map_blocks(original, visit)
            expanded = rule(stmt)
            yield from (stmt,) if expanded is None else expanded

    return tuple(visit(body))


def _hoist_packing(loop: For, packing: set[Stmt]) -> Block:
    """An operand that a loop does not change, such as attention's queries, is packed once."""
    hoisted: list[Stmt] = []
    for stmt in filter(packing.__contains__, loop.body):
        others = [other for other in loop.body if other is not stmt and other not in hoisted]
        sources = {access.buffer.root for access in walk.accesses((stmt,))}
        is_safe_anywhere = all(root.scope != "global" for root in sources) and not walk.free_vars((stmt,))
        if is_safe_anywhere and sources.isdisjoint(walk.written_roots(others)):
            hoisted.append(stmt)
    return (*hoisted, replace(loop, body=tuple(stmt for stmt in loop.body if stmt not in hoisted)))


def _matrix(box: Region) -> Matrix:
    leading = [arith.ZERO] * (len(box.extents) - 2)
    return lambda row, column: element_at(box, (*leading, arith.lift(row), arith.lift(column)))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _padded(source: Matrix, shape: tuple[int, ...], dtype: DType) -> Matrix:
    def element(row: Index, column: Index) -> Expr:
        inside = build.all_of((build.compare("lt", row, shape[-2]), build.compare("lt", column, shape[-1])))
        return build.select(inside, build.cast(source(row, column), dtype), build.const(0, dtype))

    return element


def _runs(extent: int, most: int) -> Iterator[tuple[int, int, int]]:
    """`(first, size, count)` for at most two sizes, nearly equal, that cover `extent`."""
    count = -(-extent // most)
    size, larger = divmod(extent, count)
    if larger:
        yield 0, size + 1, larger
    yield larger * (size + 1), size, count - larger


class _Gemm:
    def __init__(self, call: Call, target: Target) -> None:
        self.call = call
        self.c, self.a, self.b = map(call.region, range(3))
        self.m, self.n = self.c.extents[-2:]
        self.k = self.a.extents[-2 if call.attrs.get("transpose_a") else -1]
        self.product = _choose_product(self.a.dtype, self.b.dtype, self.c.dtype, target)
        self.words = -(-self.k // self.product.parts)
        self.lanes = target.lanes * 32 // self.product.total.bits
        # Beside the patch, registers hold a row of B and a value of A, and sometimes a product.
        spare = 2 if self.product.dot in (None, "dot_int16") and not self.product.total.is_float else 1
        vectors = min(-(-self.n // self.lanes), target.registers // 8)
        self.panel = vectors * self.lanes
        self.rows = min((target.registers - vectors - spare) // vectors, 12, self.m)
        self.packs: list[Stmt] = []

    def _buffer(self, name: str, dtype: DType, *shape: int) -> Buffer:
        return build.buffer(f"{name}_packed", dtype, [max(extent, 1) for extent in shape], "shared")

    def _pack_rows(self, box: Region, first: Expr, packed: Buffer, flip: bool = False) -> Block:
        """Rows of an operand that is stored with K along them, as words in the same order."""
        product, (rows, words) = self.product, packed.static_shape
        parts = build.buffer(packed.name, product.part, (rows, words * product.parts), "shared", packed)
        if not self.k:
            return ()
        row, part = at = counters_for((rows, self.words * product.parts))
        value = _padded(_matrix(box), box.extents, product.part)(arith.add(first, row), part)
        value = build.op("bit_xor", value, build.const(0x80, product.part)) if flip else value
        return (parallel(at, Store(parts if product.dot else packed, at, value)),)

    def _column_words(self, box: Region, flip: bool = False) -> Matrix:
        """The words of an operand stored with K down its columns."""
        product = self.product
        source = _padded(_matrix(box), box.extents, product.part)

        def word(number: Index, column: Index) -> Expr:
            if not product.dot:
                return source(number, column)
            fields = []
            for part in range(product.parts):
                value = source(arith.add(arith.mul(number, product.parts), part), column)
                bits = build.cast(build.reinterpret(value, dtypes.unsigned(product.part.bits)), uint32)
                fields.append(build.op("shl", bits, build.const(part * product.part.bits, uint32)))
            joined = functools.reduce(lambda x, y: build.op("bit_or", x, y), fields)
            return build.cast(build.op("bit_xor", joined, build.const(0x80808080 * flip, uint32)), int32)

        return word

    def _pack_a(self) -> Matrix:
        """From a row and the number of a word to that word."""
        flip = self.product.dot == "dot_uint8_int8"
        in_place = self.a.dtype == self.product.word and not self.product.dot
        in_place &= self.a.buffer.scope != "global"
        if not self.call.attrs.get("transpose_a"):
            if in_place:
                return _matrix(self.a)
            packed = self._buffer(self.a.buffer.name, self.product.word, self.m, self.words)
            self.packs += self._pack_rows(self.a, arith.ZERO, packed, flip)
            return _matrix(build.whole(packed))
        source = self.a
        if not in_place and self.k:
            source = build.whole(self._buffer(self.a.buffer.name, self.product.word, self.words, self.m))
            at = counters_for((self.words, self.m))
            self.packs.append(parallel(at, Store(source.buffer, at, self._column_words(self.a, flip)(*at))))
        return lambda row, number: _matrix(source)(number, row)

    def _pack_b(self) -> Buffer:
        """All the panels of a B that is stored with K down its columns, by panel, word and column."""
        columns, panel = _round_up(self.n, self.lanes), self.panel
        packed = self._buffer(self.b.buffer.name, self.product.word, -(-columns // panel), self.words, panel)
        if self.k:
            number, column = at = counters_for((self.words, columns))
            place = arith.floordiv(column, panel), number, arith.floormod(column, panel)
            self.packs.append(parallel(at, Store(packed, place, self._column_words(self.b)(*at))))
        return packed

    def _transpose_panel(self, panel: Expr, columns: int) -> tuple[Block, Buffer]:
        """One panel of a B that is stored with K along its rows. It is used at once, from the nearest cache."""
        lanes, name, word = self.lanes, self.b.buffer.name, self.product.word
        columns, depth = _round_up(columns, lanes), _round_up(self.words, lanes)
        staged, packed = self._buffer(name, word, columns, depth), self._buffer(name, word, 1, depth, columns)
        rows = self._pack_rows(self.b, arith.mul(panel, self.panel), staged)
        if not rows:
            return (), packed
        if word.bits != 32:
            at = counters_for((self.words, columns))
            return (*rows, parallel(at, Store(packed, (arith.ZERO, *at), Load(staged, at[::-1])))), packed
        across, down = counters_for((depth // lanes, columns // lanes))
        first_word, first_column = arith.mul(across, lanes), arith.mul(down, lanes)
        dst = build.region(packed, (0, first_word, first_column), (1, lanes, lanes))
        src = build.region(staged, (first_column, first_word), (lanes, lanes))
        squares = For(down, arith.lift(down.hi + 1), (Call("transpose_words", (dst, src)),))
        return (*rows, For(across, arith.lift(across.hi + 1), (squares,))), packed

    def multiply(self) -> Block:
        a = self._pack_a()
        whole_b = None if self.call.attrs.get("transpose_b") else self._pack_b()
        clear = self.call.scalar(3)
        stmts: list[Stmt] = []
        if clear.buffers:
            stmts.append(Let(flag := Var("clear", dtypes.bool_), clear))
            clear = flag
        whole_panels, rest = divmod(self.n, self.panel)
        for first, count, columns in ((0, whole_panels, self.panel), (whole_panels, 1, rest)):
            if count and columns:
                step = arith.counter("panel", count)
                panel = arith.add(step, first)
                packing, packed = ((), whole_b) if whole_b else self._transpose_panel(panel, columns)
                b = functools.partial(build.load, packed, panel if whole_b else 0)
                products = isa.vector(self.lanes, self._panel(a, b, panel, columns, clear))
                stmts.append(For(step, arith.lift(count), (*packing, products)))
        return tuple(stmts)

    def _panel(self, a: Matrix, b: Matrix, panel: Expr, columns: int, clear: Expr) -> Block:
        product, lane = self.product, isa.lane_of(self.lanes)
        offsets = [arith.add(lane, first) for first in range(0, columns, self.lanes)]
        stmts: list[Stmt] = []
        biases: list[Load] = []
        if product.dot == "dot_uint8_int8":
            # A was made unsigned by adding 128, which adds 128 times each column's sum to the product.
            cells = build.buffer("bias", int32, (len(offsets),), "local")
            biases = [build.load(cells, position) for position in range(len(offsets))]
            number, excess = arith.counter("k", self.words), build.const(0x80808080, int32)
            sums = (
                Store(cells, bias.indices, product.added_to(bias, excess, b(number, offset)))
                for bias, offset in zip(biases, offsets, strict=True)
            )
            stmts += [Store(cells, bias.indices, build.const(0, int32)) for bias in biases]
            stmts.append(For(number, arith.lift(self.words), tuple(sums)))
        for first, rows, count in _runs(self.m, self.rows):
            step = arith.counter("patch", count)
            top = arith.add(arith.mul(step, rows), first)
            patch = self._patch(a, b, [arith.add(top, r) for r in range(rows)], panel, offsets, clear, biases)
            stmts.append(For(step, arith.lift(count), patch))
        return tuple(stmts)

    def _patch(
        self,
        a: Matrix,
        b: Matrix,
        rows: list[Expr],
        panel: Expr,
        offsets: list[Expr],
        clear: Expr,
        biases: list[Load],
    ) -> Block:
        product, c = self.product, _matrix(self.c)
        totals = build.buffer("totals", product.total, (len(rows), len(offsets)), "local")
        number = arith.counter("k", self.words)
        b_words = [Let(Var("b", product.word), b(number, offset)) for offset in offsets]
        start: list[Stmt] = []
        step: list[Stmt] = list(b_words)
        finish: list[Stmt] = []
        for i, row in enumerate(rows):
            step.append(a_word := Let(Var("a", product.word), a(row, number)))
            for j, offset in enumerate(offsets):
                total, column = build.load(totals, i, j), arith.add(arith.mul(panel, self.panel), offset)
                element, inside = c(row, column), build.compare("lt", column, self.n)
                assert isinstance(element, Load)
                keeps = build.all_of((inside, build.not_(clear)))
                old = build.select(keeps, build.cast(element, product.total), build.const(0, product.total))
                start.append(Store(totals, total.indices, build.op("sub", old, biases[j]) if biases else old))
                step.append(Store(totals, total.indices, product.added_to(total, a_word.var, b_words[j].var)))
                result = Store(element.buffer, element.indices, build.cast(total, element.dtype))
                finish.append(result if inside == build.TRUE else If(inside, (result,)))
        return (*start, isa.Products(number, arith.lift(self.words), tuple(step)), *finish)
