"""`fp8_gemm`: the product of two block-scaled e4m3 matrices, as the quantisation functions give them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import Form, fixed, tile_function
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, reject
from zellige.kernels._macros import like, strided
from zellige.kernels._matmul.dense import ROWS, bias_and_activation
from zellige.kernels._matmul.grouped import ENDS, EXPERTS, alignment_of
from zellige.kernels.quant._formats import E4M3, Scales, block_of, layout_of, scales_form
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import ceil_div
from zellige.templates import matmul_schedules as schedules
from zellige.templates.grids import launch
from zellige.templates.grouped import Routing, expert_bands, typical_share
from zellige.templates.machines import Machine
from zellige.templates.matmul import Bands, Epilogue, even_bands, store_tile, unchanged
from zellige.templates.matmul_schedules import ROW_BYTES, Problem, Tiles, cpu_tiles, cube_tiles, estimate_us

_COLUMNS, _DEPTH = fixed("columns", least=0), fixed("depth", least=0)
_PANEL_COLS = 128
"""A block's columns are multiplied this many at a time, so that the unscaled sums take few registers."""
_LEAST_GROUP, _FULL_ROWS = 16, T.GemmWarpPolicy.FullRow
_MOST_SWAPPED_ROWS = 16
"""In the transposed product a thread needs the scales of a quarter of the rows."""


def scaled_candidates(machine: Machine, problem: Problem, depth: int) -> list[Tiles]:
    sizes = [(128, 128), (128, 64), (64, 128), (64, 64), (64, 32)] + [(128, 256)] * machine.has_warpgroups
    shapes = [Tiles(rows, cols, depth, threads=2 * rows, staged=True) for rows, cols in sizes]
    if problem.m <= _MOST_SWAPPED_ROWS:
        shapes += [tiles._replace(threads=2 * tiles.cols) for tiles in schedules.few_rows(problem.m, depth)]
    shapes = schedules.with_shifts(machine, problem.m, shapes)
    # Reading a stage with ordinary loads costs a fence, so with a producer four steps share one of scales.
    most_stages, together = (8, 4) if machine.has_warpgroups else (3, 1)
    shapes = [shape._replace(scaled_together=together) for shape in shapes]
    return [tiles for shape in shapes if (tiles := schedules.fitted(machine, problem, shape, most_stages))]


@functools.lru_cache(maxsize=4096)
def choose_scaled(
    machine: Machine, m: int, n: int, k: int, out_bytes: int, group: int, batches: int = 1
) -> Tiles:
    """`group` neighbours along K share their scales, so a step along K must divide it."""
    problem, depth = Problem(max(m, 1), max(n, 1), k, 1, out_bytes, True, batches), math.gcd(group, ROW_BYTES)
    if not machine.is_gpu:
        rows = (cube_tiles if machine.ascend else cpu_tiles)(machine, problem).rows
        return Tiles(rows, _PANEL_COLS, depth, scaled_together=1)
    return min(scaled_candidates(machine, problem, depth), key=lambda t: estimate_us(machine, problem, t))


class _Scaled(NamedTuple):
    """The declared data of an argument, and what is known of its scales."""

    data: Any
    sf: Any
    block: tuple[int, int]
    dtype: torch.dtype
    col_major: bool

    def scales(self, tiles: Tiles | None = None) -> Callable[..., Any]:
        """Declares them, and gives the function of a row, a column and a batch that reads one."""
        form = scales_form(self.sf.name, self.data.shape, self.block, self.dtype, self.col_major)
        is_plain = (self.block[0], self.dtype) == (1, torch.float32)
        if not (tiles and tiles.scaled_together > 1 and self.col_major and is_plain):
            return Scales(calls.declare(self.sf, form), self.block).read
        # Bulk copies take runs along a tensor's last axis, so column-major scales are given with that last.
        transposed = calls.derived(self.sf.name, torch.t, self.sf)
        sf = calls.declare(transposed, strided(form.shape[::-1], T.float32))
        return lambda row, inner: sf[inner // self.block[1], row]


def _open(x: Any, block_size: Any, *outer: Any) -> _Scaled:
    data, sf = calls.items_of(x, x.name, f"{x.name}_sf")
    calls.dtype_of(data, (E4M3,))
    if (block := block_of(block_size, f"{x.name}_block_size"))[1] % _LEAST_GROUP:
        reject(f"{x.name}_block_size", f"a multiple of {_LEAST_GROUP} channels", block)
    data = calls.declare(data, strided((*outer, _DEPTH), E4M3))
    return _Scaled(data, sf, block, *layout_of(sf, len(data.shape)))


@T.macro
def _in_scaled_tiles(
    a: _Scaled, b: _Scaled, out: Any, tiles: Tiles, epilogue: Epilogue, bands: Bands
) -> None:
    scale_of_a, scale_of_b = a.scales(tiles), b.scales()
    rows, depth, together, (n, k) = tiles.rows, tiles.depth, tiles.scaled_together, b.data.shape[-2:]
    width, steps = min(tiles.cols, _PANEL_COLS), ceil_div(k, depth)
    offsets = list(range(0, tiles.cols, width))
    is_listed = b.block[0] % width == 0 and steps <= schedules.MOST_LISTED_STEPS

    def ordered(of_rows: Any, of_columns: Any) -> tuple[Any, Any]:
        return (of_columns, of_rows) if tiles.swapped else (of_rows, of_columns)

    def as_stored(row: Any, step: Any) -> tuple[Any, Any]:
        return (step, row) if a.col_major else (row, step)

    with T.Kernel(ceil_div(n, tiles.cols), bands.count, threads=tiles.threads) as (col, row):
        band = bands.find(row, ())
        row0, col0 = band.first, col * tiles.cols
        a_tile = T.alloc_shared((rows, depth), a.data.dtype)
        b_tile = T.alloc_shared((tiles.cols, depth), b.data.dtype)
        a_scales = T.alloc_shared(as_stored(rows, together), T.float32)
        b_scales = T.alloc_shared((len(offsets), steps), T.float32)
        totals = [T.alloc_fragment(ordered(rows, width), T.float32) for _ in offsets]
        unscaled = T.alloc_fragment(ordered(rows, width), T.float32)
        a_scale, b_scale = T.alloc_fragment(rows, T.float32), T.alloc_local((len(offsets),), T.float32)
        T.use_swizzle(8, enable=rows > 64)

        @T.macro
        def add(step: Any, part: Any) -> None:
            for i in T.Parallel(rows):
                a_scale[i] = a_scales[as_stored(i, part)]
            for panel in range(len(offsets) * is_listed):
                b_scale[panel] = b_scales[panel, step]
            T.copy(a.data[row0, step * depth], a_tile)
            T.copy(b.data[*band.batch, col0, step * depth], b_tile)
            for panel, (offset, total) in enumerate(zip(offsets, totals, strict=True)):
                factors = ordered(a_tile, b_tile[offset : offset + width, :])
                # Tensor cores add fp8 products with too few bits to carry a sum across steps.
                T.gemm(*factors, unscaled, transpose_B=True, policy=_FULL_ROWS, clear_accum=True)
                listed = b_scale[panel] if is_listed else None
                for major, minor in T.Parallel(*total.shape):
                    i, j = ordered(major, minor)
                    scale = listed if is_listed else scale_of_b(col0 + offset + j, step * depth, *band.batch)
                    total[major, minor] += unscaled[major, minor] * (a_scale[i] * scale)

        for panel, offset in enumerate(offsets):
            T.clear(totals[panel])
            if is_listed:
                for step in T.Parallel(steps):
                    b_scales[panel, step] = scale_of_b(col0 + offset, step * depth, *band.batch)
        for trip in T.Pipelined(T.ceildiv(band.depth, depth * together), num_stages=tiles.stages):
            for major, minor in T.Parallel(*a_scales.shape):
                i, part = as_stored(major, minor)
                a_scales[major, minor] = scale_of_a(row0 + i, (trip * together + part) * depth)
            for part in T.unroll(together) if together > 1 else [0]:
                if steps % together == 0 or trip * together + part < steps:
                    add(trip * together + part, part)
        store_tile(totals, out, (), row, band, col0, tiles, epilogue)


def _schedule(
    machine: Machine, m: int, sizes: tuple[int, ...], experts: int = 0, alignment: int = 0
) -> Tiles:
    if not experts:
        return choose_scaled(machine, m, *sizes)
    rows, busy = typical_share(m, experts, alignment)
    return choose_scaled(machine, rows, *sizes, busy)._replace(shifted=False)


def _result_and_tiles(a: _Scaled, b: _Scaled, dtype: torch.dtype, *routing: int) -> tuple[Any, Any]:
    """There are no tiles if the call only allocates."""
    dtype_among(dtype, "out_dtype", MATRIX_FLOATS)
    n, k = b.data.shape[-2:]
    out, sizes = like(Form((ROWS, n), dtype)), (n, k, dtype.itemsize, math.gcd(a.block[1], b.block[1]))
    return out, calls.launches() and calls.scheduled(_schedule, calls.machine(), ROWS, sizes, *routing)


@tile_function()
def fp8_gemm(
    a: QuantTensor,
    b: QuantTensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    a_block_size: tuple[int, int] = (1, 128),
    b_block_size: tuple[int, int] = (128, 128),
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`activation(a @ b.T + bias)` for quantised activations `(M, K)` and a quantised weight `(N, K)`.

    Each is a pair of e4m3 data and scales in any layout that `per_token_cast` or `per_block_cast` gives.
    """
    left, right = _open(a, a_block_size, ROWS), _open(b, b_block_size, _COLUMNS)
    if calls.extent_of(weight := calls.items_of(b)[0], 1) != (k := left.data.shape[1]):
        reject("b", f"{k} columns, one for each column of a", calls.example(weight))
    epilogue = bias_and_activation(calls.declare(bias, Form((_COLUMNS,), MATRIX_FLOATS)), activation)
    out, tiles = _result_and_tiles(left, right, out_dtype)
    if tiles:
        _in_scaled_tiles(left, right, out, tiles, epilogue, even_bands(ROWS, k, tiles))
    return out


@tile_function()
def fp8_grouped_gemm(
    a: QuantTensor,
    b: QuantTensor,
    psum_num_tokens_per_expert: ENDS,
    token_alignment: int | None = None,
    a_block_size: tuple[int, int] = (1, 128),
    b_block_size: tuple[int, int] = (128, 128),
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`grouped_gemm` for quantised rows `(M, K)` and weights `(experts, N, K)`, as `fp8_gemm` takes them."""
    left, right = _open(a, a_block_size, ROWS), _open(b, b_block_size, EXPERTS, _COLUMNS)
    routing = Routing(psum_num_tokens_per_expert, calls.decided(alignment_of, token_alignment), ROWS)
    out, tiles = _result_and_tiles(left, right, out_dtype, calls.known(EXPERTS), routing.alignment)
    if tiles:
        plan, bands = expert_bands(routing, tiles.rows, left.data.shape[1])
        launch(plan)
        _in_scaled_tiles(left, right, out, tiles, unchanged, bands)
    return out
