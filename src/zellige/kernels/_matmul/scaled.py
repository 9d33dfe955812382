"""`fp8_gemm`: the product of two block-scaled e4m3 matrices, as the quantisation functions give them."""

import functools
import math
from typing import Any, NamedTuple

import torch

import zellige.language as T
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, pair, reject, shape_of
from zellige.kernels._dispatch import compiled, empty, only_allocates, operator
from zellige.kernels._macros import strided
from zellige.kernels._matmul.dense import bias_and_activation, check_epilogue
from zellige.kernels._matmul.grouped import routing_of
from zellige.kernels.quant._formats import E4M3, ScaleLayout, block_of, layout_of
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import ceil_div
from zellige.templates import matmul_schedules as schedules
from zellige.templates.grids import launch
from zellige.templates.grouped import Routing, expert_bands, typical_share
from zellige.templates.machines import Machine, machine_of
from zellige.templates.matmul import Bands, Epilogue, even_bands, store_tile, unchanged
from zellige.templates.matmul_schedules import ROW_BYTES, Problem, Tiles, cpu_tiles, cube_tiles, estimate_us

_PANEL_COLS = 128
"""A block's columns are multiplied this many at a time, so that the unscaled sums take few registers."""
_LEAST_GROUP = 16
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
    data: Any
    sf: Any
    layout: ScaleLayout
    is_transposed: bool = False

    def scale(self, row: Any, inner: Any, *batch: Any) -> Any:
        if self.is_transposed:
            return self.sf[inner // self.layout.block[1], row]
        return self.layout.read(self.sf, row, inner, *batch)


def _passes_transposed(tiles: Tiles, layout: ScaleLayout) -> bool:
    """Bulk copies take runs along a tensor's last axis, so column-major scales are given with that last."""
    is_plain = (layout.block[0], layout.dtype) == (1, torch.float32)
    return tiles.scaled_together > 1 and layout.col_major and is_plain


def _row_scales(tiles: Tiles, layout: ScaleLayout, m: Any, k: int) -> Any:
    if _passes_transposed(tiles, layout):
        return strided("a_sf", layout.shape(m, k)[::-1], T.float32)
    return layout.declare("a_sf", m, k)


def _in_scaled_tiles(
    a: _Scaled, b: _Scaled, out: Any, tiles: Tiles, epilogue: Epilogue, bands: Bands
) -> None:
    a = a._replace(is_transposed=_passes_transposed(tiles, a.layout))
    rows, depth, together, (n, k) = tiles.rows, tiles.depth, tiles.scaled_together, b.data.shape[-2:]
    width, steps = min(tiles.cols, _PANEL_COLS), ceil_div(k, depth)
    offsets = list(range(0, tiles.cols, width))
    is_listed = b.layout.block[0] % width == 0 and steps <= schedules.MOST_LISTED_STEPS

    def ordered(of_rows: Any, of_columns: Any) -> tuple[Any, Any]:
        return (of_columns, of_rows) if tiles.swapped else (of_rows, of_columns)

    def as_stored(row: Any, step: Any) -> tuple[Any, Any]:
        return (step, row) if a.layout.col_major else (row, step)

    @T.macro
    def body(col: Any, row: Any) -> None:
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
                T.gemm(
                    *factors, unscaled, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True
                )
                listed = b_scale[panel] if is_listed else None
                for major, minor in T.Parallel(*total.shape):
                    i, j = ordered(major, minor)
                    scale = listed if is_listed else b.scale(col0 + offset + j, step * depth, *band.batch)
                    total[major, minor] += unscaled[major, minor] * (a_scale[i] * scale)

        for panel, offset in enumerate(offsets):
            T.clear(totals[panel])
            if is_listed:
                for step in T.Parallel(steps):
                    b_scales[panel, step] = b.scale(col0 + offset, step * depth, *band.batch)
        for trip in T.Pipelined(T.ceildiv(band.depth, depth * together), num_stages=tiles.stages):
            for major, minor in T.Parallel(*a_scales.shape):
                i, part = as_stored(major, minor)
                a_scales[major, minor] = a.scale(row0 + i, (trip * together + part) * depth)
            for part in T.unroll(together) if together > 1 else [0]:
                if steps % together == 0 or trip * together + part < steps:
                    add(trip * together + part, part)
        store_tile(totals, out, (), row, band, col0, tiles, epilogue)

    with T.Kernel(ceil_div(n, tiles.cols), bands.count, threads=tiles.threads):
        body(*T.get_block_bindings())


def trace_fp8_gemm(
    tiles: Tiles,
    n: int,
    k: int,
    a_scales: ScaleLayout,
    b_scales: ScaleLayout,
    bias_dtype: torch.dtype | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Any:
    check_epilogue(bias_dtype, activation, out_dtype)
    m = T.dynamic("m")

    @T.prim_func
    def fp8_gemm(
        a: strided("a", (m, k), E4M3),
        a_sf: _row_scales(tiles, a_scales, m, k),
        b: strided("b", (n, k), E4M3),
        b_sf: b_scales.declare("b_sf", n, k),
        bias: T.Tensor((n,), T.dtype(bias_dtype or out_dtype)),
        out: T.Tensor((m, n), T.dtype(out_dtype)),
    ) -> None:
        epilogue = bias_and_activation(bias if bias_dtype else None, activation)
        factors = _Scaled(a, a_sf, a_scales), _Scaled(b, b_sf, b_scales)
        _in_scaled_tiles(*factors, out, tiles, epilogue, even_bands(m, k, tiles))

    return fp8_gemm


def trace_fp8_grouped_gemm(
    tiles: Tiles, shape: Any, a_scales: ScaleLayout, b_scales: ScaleLayout, alignment: int, out_dtype: Any
) -> Any:
    m, (experts, n, k) = T.dynamic("m"), shape

    @T.prim_func
    def fp8_grouped_gemm(
        a: strided("a", (m, k), E4M3),
        a_sf: _row_scales(tiles, a_scales, m, k),
        b: strided("b", shape, E4M3),
        b_sf: b_scales.declare("b_sf", n, k, experts),
        psum_num_tokens_per_expert: T.Tensor((experts,), T.int32),
        out: T.Tensor((m, n), T.dtype(out_dtype)),
    ) -> None:
        plan, bands = expert_bands(Routing(psum_num_tokens_per_expert, alignment, m), tiles.rows, k)
        launch(plan)
        _in_scaled_tiles(_Scaled(a, a_sf, a_scales), _Scaled(b, b_sf, b_scales), out, tiles, unchanged, bands)

    return fp8_grouped_gemm


def _open(
    x: Any, name: str, block_size: Any, rank: int = 2
) -> tuple[torch.Tensor, torch.Tensor, ScaleLayout]:
    data, sf = pair(x, name)
    shape_of(data, name, rank)
    dtype_among(data.dtype, name, (E4M3,))
    block = block_of(block_size, f"{name}_block_size")
    if block[1] % _LEAST_GROUP:
        reject(f"{name}_block_size", f"a multiple of {_LEAST_GROUP} channels", block)
    return data, sf, layout_of(sf, f"{name}_sf", block, rank)


@operator()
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
    (a_data, a_sf, a_scales) = _open(a, "a", a_block_size)
    (b_data, b_sf, b_scales) = _open(b, "b", b_block_size)
    (m, k), (n, depth) = a_data.shape, b_data.shape
    if depth != k:
        reject("b", f"{k} columns, one for each column of a", b_data)
    if bias is not None:
        shape_of(bias, "bias", 1)
    dtype_among(out_dtype, "out_dtype", MATRIX_FLOATS)
    out = empty(a_data, (m, n), out_dtype)
    if only_allocates():
        return out
    group = math.gcd(a_scales.block[1], b_scales.block[1])
    tiles = choose_scaled(machine_of(out), m, n, k, out_dtype.itemsize, group)
    a_sf = a_sf.T if _passes_transposed(tiles, a_scales) else a_sf
    epilogue = None if bias is None else bias.dtype, activation, out_dtype
    kernel = compiled(out, trace_fp8_gemm, tiles, n, k, a_scales, b_scales, *epilogue)
    kernel(a_data, a_sf, b_data, b_sf, bias, out)
    return out


@operator()
def fp8_grouped_gemm(
    a: QuantTensor,
    b: QuantTensor,
    psum_num_tokens_per_expert: torch.Tensor,
    token_alignment: int | None = None,
    a_block_size: tuple[int, int] = (1, 128),
    b_block_size: tuple[int, int] = (128, 128),
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`grouped_gemm` for quantised rows `(M, K)` and weights `(experts, N, K)`, as `fp8_gemm` takes them."""
    (a_data, a_sf, a_scales) = _open(a, "a", a_block_size)
    (b_data, b_sf, b_scales) = _open(b, "b", b_block_size, 3)
    (m, _), (experts, n, k) = a_data.shape, b_data.shape
    alignment = routing_of(psum_num_tokens_per_expert, token_alignment)[1]
    dtype_among(out_dtype, "out_dtype", MATRIX_FLOATS)
    out = empty(a_data, (m, n), out_dtype)
    if only_allocates():
        return out
    group = math.gcd(a_scales.block[1], b_scales.block[1])
    machine, (rows, busy) = machine_of(out), typical_share(m, experts, alignment)
    tiles = choose_scaled(machine, rows, n, k, out_dtype.itemsize, group, busy)._replace(shifted=False)
    a_sf = a_sf.T if _passes_transposed(tiles, a_scales) else a_sf
    constants = tiles, (experts, n, k), a_scales, b_scales, alignment, out_dtype
    kernel = compiled(out, trace_fp8_grouped_gemm, *constants)
    kernel(a_data, a_sf, b_data, b_sf, psum_num_tokens_per_expert, out)
    return out
