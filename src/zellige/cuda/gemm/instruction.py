"""What a matrix instruction must provide, and what it is given while gemms are planned and issued."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from zellige import dtypes
from zellige.cuda.gemm.layouts import WarpGrid, depth
from zellige.cuda.gemm.operands import Matrix, matrices
from zellige.dtypes import DType
from zellige.errors import Span
from zellige.ir import Block, Buffer, Call, Expr, Region, Stmt, Store, Var, arith, blocks, build
from zellige.ir.synchronisation import TENSOR_CORE_FAMILIES
from zellige.ir.target import Target
from zellige.layout.spread import Layout
from zellige.simt.addresses import WORD_BITS, Addresses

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
    issue: Callable[[Issuing, Call], Block] | None = None


@dataclass
class Planning:
    """What the gemms of one kernel share. `registers` is what a thread has at the launch.

    `viewed` are the shared roots that cannot be swizzled. A result of a shape in `unsplit` keeps each row
    within one warp. `panel_limits` collects the widest panels, in bytes, that each shared operand may have,
    and `least_panels` has the narrowest.
    """

    target: Target
    threads: int
    registers: int
    pinned: dict[Buffer, Layout]
    viewed: Collection[Buffer]
    switched_off: Collection[str]
    is_long: bool = False
    unsplit: Collection[tuple[int, int]] = ()
    grids: dict[Buffer, WarpGrid] = field(default_factory=dict)
    panel_limits: dict[Buffer, int] = field(default_factory=dict)
    least_panels: dict[Buffer, int] = field(default_factory=dict)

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
        self,
        operand: Matrix,
        layout_of: Callable[[int, int, DType], Layout],
        dtype: DType,
        start: Expr,
        count: int,
        span: Span | None,
    ) -> tuple[Block, Buffer]:
        """A pinned fragment with `count` steps of K from `start` on, zero past the operand's end."""
        rows, k = operand.shape
        layout = layout_of(rows, count, dtype)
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


class Issuing(NamedTuple):
    """`registers` gives the array in which a thread holds its part of a fragment."""

    registers: Callable[[Buffer], Buffer]
    warpgroup: Expr
    addresses: Addresses
    is_long: bool

    def tile(self, operand: Matrix, words: int, tile: Expr, step: Expr, length: int = 1) -> Region:
        """The registers of `length` steps along K, from `step` on. That counts from the operand's start."""
        size, count = depth(operand.dtype), words * WORD_BITS // operand.dtype.bits
        steps = operand.buffer.static_shape[1] // size
        number = arith.add(arith.mul(tile, steps), arith.floordiv(operand.region.starts[1], size), step)
        return build.region(self.registers(operand.buffer), (arith.mul(number, count),), (count * length,))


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
