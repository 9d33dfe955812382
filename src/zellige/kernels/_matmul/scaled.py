"""`fp8_gemm`: the product of two block-scaled e4m3 matrices, as the quantisation functions give them."""

import functools
import math
from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, pair, reject, shape_of
from zellige.kernels._dispatch import empty, only_allocates, operator, program
from zellige.kernels._macros import strided
from zellige.kernels._matmul.dense import bias_and_activation, check_epilogue
from zellige.kernels.quant._formats import E4M3, ScaleLayout, block_of, layout_of
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import ceil_div
from zellige.templates import matmul_schedules as schedules
from zellige.templates.machines import Machine, machine_of
from zellige.templates.matmul import first_row, store_tile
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
    most_stages = 12 if machine.has_warpgroups else 3
    return [tiles for shape in shapes if (tiles := schedules.fitted(machine, problem, shape, most_stages))]


@functools.lru_cache(maxsize=4096)
def choose_scaled(machine: Machine, m: int, n: int, k: int, out_bytes: int, group: int) -> Tiles:
    """`group` neighbours along K share their scales, so a step along K must divide it."""
    problem, depth = Problem(max(m, 1), max(n, 1), k, 1, out_bytes, True), math.gcd(group, ROW_BYTES)
    if not machine.is_gpu:
        return Tiles((cube_tiles if machine.ascend else cpu_tiles)(machine, problem).rows, _PANEL_COLS, depth)
    return min(
        scaled_candidates(machine, problem, depth), key=functools.partial(estimate_us, machine, problem)
    )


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
    m, rows, depth, width = T.dynamic("m"), tiles.rows, tiles.depth, min(tiles.cols, _PANEL_COLS)
    offsets = list(range(0, tiles.cols, width))
    panel_shares_scale = b_scales.block[0] % width == 0
    steps, by_rows = ceil_div(k, depth), T.GemmWarpPolicy.FullRow

    def ordered(of_rows: Any, of_columns: Any) -> tuple[Any, Any]:
        return (of_columns, of_rows) if tiles.swapped else (of_rows, of_columns)

    @T.macro
    def fetch_scales(
        a_sf: Any, b_sf: Any, row0: Any, col0: Any, inner: Any, of_rows: Any, of_panels: Any
    ) -> None:
        for i in T.Parallel(rows):
            of_rows[i] = a_scales.read(a_sf, row0 + i, inner)
        for panel, offset in enumerate(offsets):
            of_panels[panel] = b_scales.read(b_sf, col0 + offset, inner)

    @T.prim_func
    def fp8_gemm(
        a: strided("a", (m, k), E4M3),
        a_sf: a_scales.declare("a_sf", m, k),
        b: strided("b", (n, k), E4M3),
        b_sf: b_scales.declare("b_sf", n, k),
        bias: T.Tensor((n,), T.dtype(bias_dtype or out_dtype)),
        out: T.Tensor((m, n), T.dtype(out_dtype)),
    ) -> None:
        with T.Kernel(T.ceildiv(n, tiles.cols), T.ceildiv(m, rows), threads=tiles.threads) as (col, row):
            row0, col0 = first_row(row, m, tiles), col * tiles.cols
            a_tile = T.alloc_shared((rows, depth), a.dtype)
            b_tile = T.alloc_shared((tiles.cols, depth), b.dtype)
            totals = [T.alloc_fragment(ordered(rows, width), T.float32) for _ in offsets]
            unscaled = T.alloc_fragment(ordered(rows, width), T.float32)
            a_scale, next_a_scale = (T.alloc_fragment((rows,), T.float32) for _ in range(2))
            b_scale, next_b_scale = (T.alloc_local((len(offsets),), T.float32) for _ in range(2))
            T.use_swizzle(8, enable=rows > 64)
            for total in totals:
                T.clear(total)
            fetch_scales(a_sf, b_sf, row0, col0, 0, next_a_scale, next_b_scale)
            for step in T.Pipelined(steps, num_stages=tiles.stages):
                inner = step * depth
                T.copy(a[row0, inner], a_tile)
                T.copy(b[col0, inner], b_tile)
                for panel, (offset, total) in enumerate(zip(offsets, totals, strict=True)):
                    factors = ordered(a_tile, b_tile[offset : offset + width, :])
                    # Tensor cores add fp8 products with too few bits to carry a sum across steps.
                    T.gemm(*factors, unscaled, transpose_B=True, policy=by_rows, clear_accum=True)
                    if panel == 0:
                        # Scales are fetched a step early, while the product runs.
                        T.copy(next_a_scale, a_scale)
                        for each in T.unroll(len(offsets)):
                            b_scale[each] = next_b_scale[each]
                        ahead = T.min(step + 1, steps - 1) * depth
                        fetch_scales(a_sf, b_sf, row0, col0, ahead, next_a_scale, next_b_scale)
                    shared_scale, first = b_scale[panel], col0 + offset
                    for major, minor in T.Parallel(*total.shape):
                        i, j = ordered(major, minor)
                        scale = shared_scale if panel_shares_scale else b_scales.read(b_sf, first + j, inner)
                        total[major, minor] += unscaled[major, minor] * (a_scale[i] * scale)
            epilogue = bias_and_activation(bias if bias_dtype else None, activation)
            store_tile(totals, out, (), row, col0, tiles, epilogue)

    return fp8_gemm


@program
def _fp8_gemm_program(tiler: object, *constants: Any) -> Any:
    return trace_fp8_gemm(*constants)


def _open(x: Any, name: str, block_size: Any) -> tuple[torch.Tensor, torch.Tensor, ScaleLayout]:
    data, sf = pair(x, name)
    shape_of(data, name, 2)
    dtype_among(data.dtype, name, (E4M3,))
    block = block_of(block_size, f"{name}_block_size")
    if block[1] % _LEAST_GROUP:
        reject(f"{name}_block_size", f"a multiple of {_LEAST_GROUP} channels", block)
    return data, sf, layout_of(sf, f"{name}_sf", block)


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
    epilogue = None if bias is None else bias.dtype, activation, out_dtype
    _fp8_gemm_program(out, tiles, n, k, a_scales, b_scales, *epilogue)(a_data, a_sf, b_data, b_sf, bias, out)
    return out
