"""What a matrix instruction must provide, and what it is given while gemms are planned and issued."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from zellige import dtypes
from zellige.cuda.attempts import Lowering
from zellige.cuda.gemm.layouts import DEPTH_BYTES, WarpGrid, depth
from zellige.cuda.gemm.operands import Matrix, matrices
from zellige.cuda.isa import WARPGROUP
from zellige.cuda.pipeline.occupancy import registers_at_launch
from zellige.dtypes import DType
from zellige.errors import Span
from zellige.ir import Block, Buffer, Call, Expr, Region, Stmt, Store, Var, arith, blocks, build, walk
from zellige.ir.synchronisation import TENSOR_CORE_FAMILIES
from zellige.layout.spread import Layout
from zellige.simt.addresses import WORD_BITS

MOST_UNROLLED_GEMMS = 16
"""ptxas takes quadratic time over a straight run of gemms, so in a longer kernel each loops over K."""
ACCUMULATORS_PER_TILE = 4
FP8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)


class Instruction(NamedTuple):
    """One way to multiply tiles. `name` is the feature that a target must have.

    `why_not` gives the first obstacle to using it for a "gemm". `layouts` pins the layouts of the
    fragments, and brings the operands to where it reads them. Any "gemm" that this leaves has the
    attribute "instruction", and `issue` writes it out once fragments are registers.
    """

    name: str
    title: str
    why_not: Callable[[Planning, Call], str | None]
    layouts: Callable[[Planning, Call], Block]
    issue: Callable[[Lowering, Call], Block] | None = None


class Planning:
    """What the gemms of one kernel share."""

    def __init__(self, s: Lowering) -> None:
        self.s, self.target, self.threads, self.pinned = s, s.target, s.kernel.threads, s.pinned
        # With room for a producer, or for the blocks that the program wants on each multiprocessor.
        self.registers = registers_at_launch(s.whole.kernel.threads, s.kernel.hints.get("min_blocks") or 1)
        if not s.crew:
            self.registers = min(self.registers, registers_at_launch(self.threads + WARPGROUP, 1))
        self.viewed = s.viewed | {buffer.root for buffer in walk.buffers(s.body) if buffer.base}
        self.grids: dict[Buffer, WarpGrid] = {}
        # To avoid exchanges, a result that may become a left operand keeps each row within one warp.
        lefts = [matrices(gemm)[1] for gemm in walk.calls(s.body, "gemm", "sparse_gemm")]
        self.unsplit = {a.shape for a in lefts if a.buffer.scope == "fragment" and s.attempt.avoids_exchanges}
        s.has_many_gemms = len(lefts) > MOST_UNROLLED_GEMMS
        # A sparse wgmma reads twice as far along B's rows, and cannot step from one panel to the next there.
        rights = (matrices(call)[2] for call in walk.calls(s.whole.kernel.body, "sparse_gemm"))
        self.least_panel_bytes = {b.buffer: 2 * DEPTH_BYTES for b in rights if not b.is_transposed}

    def why_no_tensor_cores(self, call: Call) -> str | None:
        c, a, b = matrices(call)
        if self.threads % self.target.lanes:
            return f"{self.threads} threads are no whole number of warps"
        if a.dtype == b.dtype == dtypes.float32:
            return "float32 keeps its accuracy; declare the tiles T.tfloat32 for tensor cores"
        is_family = any(a.dtype in family and b.dtype in family for family in TENSOR_CORE_FAMILIES)
        if not is_family or sum_dtype(c.dtype) != (dtypes.float32 if a.dtype.is_float else dtypes.int32):
            return f"tensor cores do not multiply {a.dtype} by {b.dtype} into {c.dtype}"
        return None

    def column_counts(self, m: int, n: int, most: int) -> range:
        return range(1, 2 if (m, n) in self.unsplit else most + 1)

    def pin_accumulator(self, c: Matrix, grid: WarpGrid) -> None:
        self.grids[c.buffer], self.pinned[c.buffer] = grid, grid.accumulator(*c.shape)

    def in_registers(
        self, operand: Matrix, start: Expr, layout: Layout, dtype: DType, span: Span | None
    ) -> tuple[Block, Buffer]:
        """A fragment pinned to `layout`, with the steps of K from `start` on, zero past the operand's end."""
        (rows, k), count = operand.shape, layout.shape[1]
        is_usable = operand.is_whole_fragment and (k, operand.dtype) == (count, dtype)
        if is_usable and self.pinned.setdefault(operand.buffer, layout) == layout:
            return (), operand.buffer
        held = build.buffer(operand.buffer.name, dtype, (rows, count), "fragment", span=span)
        self.pinned[held] = layout

        def element(row: Var, column: Var) -> Expr:
            at = arith.add(start, column)
            value = build.cast(operand.at(row, at), dtype)
            return build.select(build.compare("lt", at, k), value, build.const(0, dtype))

        return (fill(held, element, span),), held


def held_tile(s: Lowering, operand: Matrix, words: int, tile: Expr, step: Expr, length: int = 1) -> Region:
    """The registers of `length` steps along K, from `step` on. That counts from the operand's start."""
    size, count = depth(operand.dtype), words * WORD_BITS // operand.dtype.bits
    steps = operand.buffer.static_shape[1] // size
    number = arith.add(arith.mul(tile, steps), arith.floordiv(operand.region.starts[1], size), step)
    return build.region(s.registers(operand.buffer), (arith.mul(number, count),), (count * length,))


def sum_dtype(dtype: DType) -> DType:
    if dtype.bits == 64:
        return dtype
    return dtypes.float32 if dtype.is_float else dtypes.int32


def fill(fragment: Buffer, element: Callable[..., Expr], span: Span | None) -> Stmt:
    def store(at: tuple[Var, ...]) -> Stmt:
        return Store(fragment, at, build.cast(element(*at), fragment.dtype), span=span)

    return blocks.parallel(fragment.static_shape, store, span)


def clear(call: Call) -> Block:
    c = call.region(0).buffer
    return blocks.when(call.scalar(3), (fill(c, lambda *_: build.const(0, c.dtype), call.span),))
