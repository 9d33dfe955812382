"""Chooses an instruction for each "gemm", and brings its operands to where that instruction reads them.

Afterwards every "gemm" has the attrs "instruction" ("wgmma" or "mma") and "warps", a wgmma its "columns"
too, and its fragments have pinned layouts. Products that tensor cores cannot do have become loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TypeGuard

from zellige import dtypes
from zellige.cuda.gemm.fma import multiply_add_layout, multiply_add_loops
from zellige.cuda.gemm.layouts import DEPTH_BYTES, TILE_COLUMNS, TILE_ROWS, WARPS_PER_GROUP, WarpGrid, depth
from zellige.cuda.gemm.operands import Matrix, matrices
from zellige.cuda.isa import WARP, WARPGROUP
from zellige.dtypes import DType
from zellige.errors import Span
from zellige.ir import Block, Buffer, Call, Expr, For, Stmt, Store, Var, arith, build, walk
from zellige.ir.blocks import parallel, unrolled, when
from zellige.ir.target import Target
from zellige.layout.spread import Layout
from zellige.layout.swizzle import BANK_ROW_BYTES, PATTERN_ROWS, Swizzle
from zellige.runtime.backend import Options
from zellige.simt.ledger import Notes
from zellige.simt.loops import rewrite_outside_parallel

GROUP_ROWS = TILE_ROWS * WARPS_PER_GROUP
MOST_UNROLLED_GEMMS = 16
"""ptxas takes quadratic time over a straight run of gemms, so in a longer kernel each loops over K."""
_MOST_WGMMA_COLUMNS = 256
_REGISTERS_BESIDE_WGMMA = 32
_FP8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)
_TENSOR_CORE_FAMILIES = (
    (dtypes.float16,),
    (dtypes.bfloat16,),
    (dtypes.tfloat32,),
    _FP8,
    (dtypes.int8, dtypes.uint8),
)


class GemmPlanner:
    """`registers` is what a thread has at the launch. `viewed` are the shared roots that cannot be
    swizzled. `panel_limits` collects the widest panels, in bytes, that wgmma can read each shared
    operand through."""

    def __init__(
        self,
        threads: int,
        registers: int,
        target: Target,
        options: Options,
        notes: Notes,
        pinned: dict[Buffer, Layout],
        viewed: Collection[Buffer],
    ) -> None:
        self._threads, self._target, self._options, self._notes = threads, target, options, notes
        self._registers, self._pinned, self._viewed = registers, pinned, viewed
        self._grids: dict[Buffer, WarpGrid] = {}
        self._unsplit: set[tuple[int, int]] = set()
        self._is_long = False
        self.panel_limits: dict[Buffer, int] = {}

    def run(self, body: Block, avoids_exchanges: bool = False) -> Block:
        """To avoid exchanges, a result that may become a left operand keeps each row within one warp."""
        self._is_long = sum(map(is_gemm, walk.statements(body))) > MOST_UNROLLED_GEMMS
        if avoids_exchanges:
            lefts = (matrices(s)[1] for s in walk.statements(body) if is_gemm(s))
            self._unsplit = {left.shape for left in lefts if left.buffer.scope == "fragment"}
        return rewrite_outside_parallel(body, lambda s: self._plan(s) if is_gemm(s) else None)

    def _plan(self, call: Call) -> Block:
        c, a, b = matrices(call)
        sum_dtype, obstacle = _sum_dtype(c.dtype), self._why_no_tensor_cores(c, a, b)
        is_taken = c.buffer in self._pinned and c.buffer not in self._grids and not obstacle
        if not c.is_whole_fragment or c.dtype != sum_dtype or is_taken:
            return self._through_own_accumulator(call, c, sum_dtype)
        name = f"the gemm into {c.buffer.name}"
        if obstacle:
            self._notes.add(f"{name} uses multiply-adds: {obstacle}", call.span)
            self._pinned.setdefault(c.buffer, multiply_add_layout(c, a, b, self._threads))
            return (*_clear(call), *multiply_add_loops(c, a, b, call.span))
        grid = self._grids.get(c.buffer) or self._group_grid(*c.shape)
        obstacle = self._why_no_wgmma(grid, a, b)
        self._notes.add(
            f"{name} uses {f'mma.sync, not wgmma: {obstacle}' if obstacle else 'wgmma'}", call.span
        )
        if obstacle:
            grid = self._grids.get(c.buffer) or self._warp_grid(*c.shape, call.attrs.get("policy"))
        self._grids[c.buffer], self._pinned[c.buffer] = grid, grid.accumulator(*c.shape)
        return self._mma(call, grid) if obstacle else self._wgmma(call, grid)

    def _through_own_accumulator(self, call: Call, c: Matrix, dtype: DType) -> Block:
        own = build.buffer(c.buffer.name, dtype, c.shape, "fragment", span=call.span)

        def store_back(at: tuple[Var, ...]) -> Stmt:
            value = build.cast(build.load(own, *at), c.dtype)
            return Store(c.buffer, c.at(*at).indices, value, span=call.span)

        fetch = when(build.not_(call.scalar(3)), (_fill(own, c.at, call.span),))
        product = self._plan(replace(call, args=(build.whole(own), *call.args[1:])))
        return (*fetch, *product, parallel(c.shape, store_back, call.span))

    def _why_no_tensor_cores(self, c: Matrix, a: Matrix, b: Matrix) -> str | None:
        if self._threads % WARP:
            return f"{self._threads} threads are no whole number of warps"
        if a.dtype == b.dtype == dtypes.float32:
            return "float32 keeps its accuracy; declare the tiles T.tfloat32 for tensor cores"
        is_family = any(a.dtype in family and b.dtype in family for family in _TENSOR_CORE_FAMILIES)
        if not is_family or _sum_dtype(c.dtype) != (dtypes.float32 if a.dtype.is_float else dtypes.int32):
            return f"tensor cores do not multiply {a.dtype} by {b.dtype} into {c.dtype}"
        return None

    def _column_counts(self, m: int, n: int, most: int) -> range:
        return range(1, 2 if (m, n) in self._unsplit else most + 1)

    def _group_grid(self, m: int, n: int) -> WarpGrid:
        """As many warpgroups as possible, sharing the rows first: a row then stays within one warp."""
        groups = max(self._threads // WARPGROUP, 1)
        splits = [
            (rows, columns)
            for rows in range(1, groups + 1)
            for columns in self._column_counts(m, n, groups // rows)
            if m % (GROUP_ROWS * rows) == 0 and n % (TILE_COLUMNS * columns) == 0
        ]
        rows, columns = max(splits, key=lambda split: (math.prod(split), split[0]), default=(1, 1))
        return WarpGrid(rows * WARPS_PER_GROUP, columns)

    def _warp_grid(self, m: int, n: int, policy: str | None) -> WarpGrid:
        warps = self._threads // WARP

        def cost(grid: WarpGrid) -> tuple[int, int, int, int]:
            rows, columns = grid.row_tiles(m), grid.column_tiles(n)
            against_policy = {"rows": grid.columns, "columns": grid.rows}.get(policy or "", 0)
            return rows * columns, against_policy, 2 * rows + columns, math.prod(grid)

        grids = (WarpGrid(r, c) for r in range(warps, 0, -1) for c in self._column_counts(m, n, warps // r))
        return min(grids, key=cost)

    def _why_no_wgmma(self, grid: WarpGrid, a: Matrix, b: Matrix) -> str | None:
        (m, k), n = a.shape, b.shape[0]
        if "wgmma" not in self._target.features or not self._options.wgmma:
            return (
                "it is switched off" if "wgmma" in self._target.features else f"{self._target.arch} has none"
            )
        if self._threads % WARPGROUP or grid.rows % WARPS_PER_GROUP:
            return f"it needs groups of {WARPGROUP} threads"
        column_unit = TILE_COLUMNS * grid.columns * (1 if a.dtype.is_float else 2)
        if m % (TILE_ROWS * grid.rows) or n % column_unit or k % depth(a.dtype):
            return f"{m}x{n}x{k} is no multiple of {TILE_ROWS * grid.rows}x{column_unit}x{depth(a.dtype)}"
        if not self._panel_limit(b, self._columns(n // grid.columns)):
            return f"it cannot read {b.buffer.name} as that is stored"
        return None

    def _columns(self, n: int) -> int:
        """The N of each wgmma, when a warpgroup has `n` columns."""
        unit = 2 * TILE_COLUMNS if n % (2 * TILE_COLUMNS) == 0 else TILE_COLUMNS
        most = min(2 * (self._registers - _REGISTERS_BESIDE_WGMMA), _MOST_WGMMA_COLUMNS)
        return max(width for width in range(unit, max(most, unit) + 1, unit) if n % width == 0)

    def _panel_limit(self, operand: Matrix, rows_per_instruction: int) -> int:
        """The widest panels that a matrix descriptor can step through, in bytes, or 0."""
        box, size = operand.region, operand.dtype.bytes
        if box.buffer.scope != "shared" or box.buffer.root in self._viewed or box.steps[-2:] != (1, 1):
            return 0
        if not Swizzle.widest_for(box.buffer) or arith.known_factor(box.starts[-2]) % PATTERN_ROWS:
            return 0
        start_bytes = arith.known_factor(box.starts[-1]) * size
        if not operand.is_transposed:
            return 0 if start_bytes % DEPTH_BYTES else BANK_ROW_BYTES
        limit = math.gcd(BANK_ROW_BYTES, start_bytes, rows_per_instruction * size)
        return limit if size == 2 and limit >= DEPTH_BYTES else 0

    def _wgmma(self, call: Call, grid: WarpGrid) -> Block:
        _, a, b = matrices(call)
        attrs = {**call.attrs, "instruction": "wgmma", "warps": grid}
        attrs["columns"] = self._columns(b.shape[0] // grid.columns)
        for operand, rows in ((a, GROUP_ROWS), (b, attrs["columns"])):
            if limit := self._panel_limit(operand, rows):
                self.panel_limits[operand.buffer] = min(limit, self.panel_limits.get(operand.buffer, limit))
        if self._panel_limit(a, GROUP_ROWS):
            return (replace(call, attrs=attrs),)
        fetch, left = self._in_registers(a, grid.left, a.dtype, arith.ZERO, a.shape[1], call.span)
        args = call.args[0], build.whole(left), *call.args[2:]
        return (*fetch, replace(call, args=args, attrs={**attrs, "transpose_a": False}))

    def _mma(self, call: Call, grid: WarpGrid) -> Block:
        _, a, b = matrices(call)
        widens = a.dtype in _FP8 and not self._multiplies_fp8(a, b)
        size = depth(dtypes.float16 if widens else a.dtype)
        step = arith.counter("k", -(-a.shape[1] // size))
        start = arith.mul(step, size)
        before: list[Stmt] = []
        inside: list[Stmt] = []
        boxes = []
        for operand, layout in ((a, grid.left), (b, grid.right)):
            dtype = dtypes.float16 if widens else operand.dtype
            if operand.buffer.scope == "fragment":
                fetch, held = self._in_registers(
                    operand, layout, dtype, arith.ZERO, (step.hi + 1) * size, call.span
                )
                before += fetch
            else:
                fetch, held = self._in_registers(operand, layout, dtype, start, size, call.span)
                inside += fetch
            first = start if operand.buffer.scope == "fragment" else arith.ZERO
            boxes.append(build.region(held, (0, first), (operand.shape[0], size)))
        attrs = {"instruction": "mma", "warps": grid, "transpose_b": True}
        inside.append(Call("gemm", (call.args[0], *boxes, build.FALSE), attrs, span=call.span))
        if self._is_long and "fragment" not in (a.buffer.scope, b.buffer.scope):
            return *_clear(call), For(step, arith.lift(step.hi + 1), tuple(inside), "pipelined")
        return (*_clear(call), *before, *unrolled((step,), inside))

    def _multiplies_fp8(self, a: Matrix, b: Matrix) -> bool:
        """Where ptxas emulates the instruction, it miscompiles a constant operand, such as K's padding."""
        is_all_loaded = a.buffer.scope == b.buffer.scope == "shared" and a.shape[1] % depth(a.dtype) == 0
        return "fp8" in self._target.features and (is_all_loaded or "fp8_mma" in self._target.features)

    def _in_registers(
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
        if is_usable and self._pinned.setdefault(operand.buffer, layout) == layout:
            return (), operand.buffer
        held = build.buffer(operand.buffer.name, dtype, (rows, count), "fragment", span=span)
        self._pinned[held] = layout

        def element(row: Var, column: Var) -> Expr:
            at = arith.add(start, column)
            value = build.cast(operand.at(row, at), dtype)
            return build.select(build.compare("lt", at, k), value, build.const(0, dtype))

        return (_fill(held, element, span),), held


def is_gemm(stmt: Stmt) -> TypeGuard[Call]:
    return walk.is_call(stmt, "gemm")


def registers_for_wgmma(body: Block) -> int:
    """ptxas refuses a wgmma that does not fit the registers of the launch, whatever setmaxnreg adds."""
    widths = (stmt.attrs.get("columns", 0) for stmt in walk.statements(body) if isinstance(stmt, Call))
    return max(widths, default=0) // 2 + _REGISTERS_BESIDE_WGMMA


def _sum_dtype(dtype: DType) -> DType:
    if dtype.bits == 64:
        return dtype
    return dtypes.float32 if dtype.is_float else dtypes.int32


def _fill(fragment: Buffer, element: Callable[..., Expr], span: Span | None) -> Stmt:
    def store(at: tuple[Var, ...]) -> Stmt:
        return Store(fragment, at, build.cast(element(*at), fragment.dtype), span=span)

    return parallel(fragment.static_shape, store, span)


def _clear(call: Call) -> Block:
    c = call.region(0).buffer
    return when(call.scalar(3), (_fill(c, lambda *_: build.const(0, c.dtype), call.span),))
