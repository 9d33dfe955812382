"""RMSNorm, forward and backward, with an optional residual and an optional quantised result."""

import math
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import config
from zellige.kernels._checks import dtype_among, not_empty, positive, reject, shape_of
from zellige.kernels._dispatch import empty, operator, program
from zellige.kernels._macros import PartialSums, add_row_sums, column_sums, copy_of, fill, strided, zeros
from zellige.kernels._tile_sizes import Tiler
from zellige.kernels.quant._formats import SCALES_PER_WORD, Format, bytes_of, exponent_of, fused_format
from zellige.kernels.quant._rounding import grouped, quantize
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import align, ceil_div

_MEGA_TILE_ROWS, _MEGA_LANES = 128, 32


def _mega_row(token: Any, block_m: int) -> Any:
    """The storage row of a token's scales in `mega_moe_sf`."""
    i = token % block_m
    within = i % _MEGA_LANES * (_MEGA_TILE_ROWS // _MEGA_LANES) + i % _MEGA_TILE_ROWS // _MEGA_LANES
    tile_start = i // _MEGA_TILE_ROWS * _MEGA_TILE_ROWS
    return token // block_m * align(block_m, _MEGA_TILE_ROWS) + tile_start + within


@program
def _forward_program(
    tiler: Tiler, hidden: int, dtype: torch.dtype, form: Format | None, mega_block_m: int, *present: bool
) -> Any:
    dtype_among(dtype, "x")
    not_empty("x", hidden)
    has_batch, has_weight, has_residual, has_out_bf16, has_rstd = present
    tokens, batch = T.dynamic("tokens"), (T.dynamic("batch"),) * has_batch
    shape = (*batch, tokens, hidden)
    group = form.scales.block[1] if form else 1
    tile = tiler.whole_rows(hidden, 32 if form and dtype is torch.bfloat16 else 16, group)

    @T.prim_func
    def norm_forward(
        x: strided("x", shape, dtype),
        weight: T.Tensor((hidden,), dtype),
        eps: T.float32,
        residual: strided("residual", shape, dtype),
        out_scale: T.float32,
        out: strided("out", shape, form.element if form else dtype),
        out_sf: form.scales.declare("out_sf", tokens, hidden, *batch) if form else T.Tensor((1,)),
        out_bf16: strided("out_bf16", shape, T.bfloat16),
        residual_out: strided("residual_out", shape, dtype),
        rstd: T.Tensor(shape[:-1], T.float32),
        mega_moe_sf: strided("mega_moe_sf", (T.dynamic("mega_words"), T.dynamic("mega_rows")), T.int32),
    ) -> None:
        with T.Kernel(tile.down(tokens), *(batch or (1,)), threads=tile.threads) as (block, sequence):
            row0, at = block * tile.rows, (sequence,) * has_batch
            z = T.alloc_fragment(tile.shape, dtype)
            squares = zeros(tile.rows)
            for chunk in T.serial(tile.chunks):
                for i, j in T.Parallel(*tile.shape):
                    place = (*at, row0 + i, chunk * tile.cols + j)
                    if has_residual:
                        z[i, j] = T.float32(x[place]) + T.float32(residual[place])
                        residual_out[place] = z[i, j]
                    else:
                        z[i, j] = x[place]
                add_row_sums(squares, tile.cols, lambda i, j: T.float32(z[i, j]) * T.float32(z[i, j]))
            factors = T.alloc_fragment((tile.rows,), T.float32)
            for i in T.Parallel(tile.rows):
                factors[i] = T.rsqrt(squares[i] / hidden + eps)
                if has_rstd:
                    rstd[*at, row0 + i] = factors[i]
            for chunk in T.serial(tile.chunks):
                col0 = chunk * tile.cols
                if tile.chunks > 1:
                    fill(z, lambda i, j: (residual_out if has_residual else x)[*at, row0 + i, col0 + j])
                y = T.alloc_fragment(tile.shape, dtype)
                for i, j in T.Parallel(*tile.shape):
                    gain = T.float32(weight[col0 + j]) * out_scale if has_weight else out_scale
                    y[i, j] = T.float32(z[i, j]) * factors[i] * gain
                    if has_out_bf16 or not form:
                        (out_bf16 if form else out)[*at, row0 + i, col0 + j] = y[i, j]
                if form:
                    scales = quantize(T.reshape(y, grouped(tile, group)), form, out, out_sf, at, row0, col0)
                if mega_block_m:
                    for i, g in T.Parallel(*scales.shape):
                        word, byte = divmod(col0 // group + g, SCALES_PER_WORD)
                        if row0 + i < tokens:
                            row = _mega_row(row0 + i, mega_block_m)
                            bytes_of(mega_moe_sf)[word, row, byte] = exponent_of(scales[i, g])

    return norm_forward


def _forward(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    residual: torch.Tensor | None,
    out_scale: float,
    residual_out: torch.Tensor | None,
    with_rstd: bool,
    outs: tuple[Any, Any, Any],
    form: Format | None = None,
    mega_rows: torch.Tensor | None = None,
    mega_block_m: int = 0,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Write `outs`, which are the result, its scales and a bfloat16 copy. Returns `rstd` and `z`."""
    shape = x.shape
    if residual is None and residual_out is not None:
        reject("residual", "a tensor, since 'residual_out' is given", None)
    if residual is not None and residual_out is None:
        strides = None if x.is_contiguous() else torch.empty_like(x, device="meta").stride()
        residual_out = empty(x, shape, x.dtype, strides)
    rstd = empty(x, shape[:-1], torch.float32) if with_rstd else None
    present = len(shape) == 3, weight is not None, residual is not None, outs[2] is not None, rstd is not None
    kernel = _forward_program(x, shape[-1], x.dtype, form, mega_block_m, *present)
    kernel(x, weight, eps, residual, out_scale, *outs, residual_out, rstd, mega_rows)
    return rstd, x if residual is None or residual_out is None else residual_out


@operator("out", "residual_out")
def norm_forward(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    residual: torch.Tensor | None = None,
    out_scale: float = 1.0,
    out: torch.Tensor | None = None,
    residual_out: torch.Tensor | None = None,
    with_rstd: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """RMSNorm of `z = x + residual`. Returns `(out, rstd or None, z)`."""
    shape = shape_of(x, "x", 2, 3)
    if out is None:
        out = empty(x, shape, x.dtype)
    return out, *_forward(x, weight, eps, residual, out_scale, residual_out, with_rstd, (out, None, None))


def _mega_storage(sf: Any, block_m: int, shape: torch.Size, form: Format) -> torch.Tensor:
    """All the storage rows behind `mega_moe_sf`, as (words, rows)."""
    positive(block_m, "mega_moe_block_m")
    words, rest = divmod(shape[-1], form.scales.block[1] * SCALES_PER_WORD)
    if len(shape) != 2 or rest or not form.round_sf:
        expected = "None, unless x has rank 2, its scales fill whole words and round_sf is set"
        reject("mega_moe_sf", expected, sf)
    rows = ceil_div(shape[0], block_m) * align(block_m, _MEGA_TILE_ROWS)
    wanted = shape[0], words
    expected = f"shape {wanted} and strides (1, R), with R >= {rows} rows of storage in each column"
    if shape_of(sf, "mega_moe_sf") != wanted or sf.stride(0) != 1 or sf.stride(1) < rows:
        reject("mega_moe_sf", expected, sf)
    try:
        return sf.as_strided((words, rows), (sf.stride(1), 1))
    except RuntimeError:
        reject("mega_moe_sf", expected, sf)


@operator("out", "out_bf16", "residual_out", "mega_moe_sf")
def norm_forward_and_per_token_cast(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    fmt: str,
    num_per_channels: int,
    residual: torch.Tensor | None = None,
    out_scale: float = 1.0,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    with_out_bf16: bool = False,
    out: QuantTensor | None = None,
    out_bf16: torch.Tensor | None = None,
    residual_out: torch.Tensor | None = None,
    mega_moe_sf: torch.Tensor | None = None,
    mega_moe_block_m: int = 0,
    with_rstd: bool = False,
) -> tuple[QuantTensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    """`norm_forward`, then `per_token_cast`. Returns `((data, sf), out_bf16 or None, rstd or None, z)`."""
    *batch, tokens, hidden = shape = shape_of(x, "x", 2, 3)
    form = fused_format(fmt, num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    data, sf = form.results(x, tokens, hidden, *batch, out=out)
    if out_bf16 is not None and not with_out_bf16:
        reject("with_out_bf16", "True, since 'out_bf16' is given", with_out_bf16)
    if with_out_bf16 and out_bf16 is None:
        out_bf16 = empty(x, shape, torch.bfloat16)
    if mega_moe_sf is not None or mega_moe_block_m:
        mega_moe_sf = _mega_storage(mega_moe_sf, mega_moe_block_m, shape, form)
    outs, mega = (data, sf, out_bf16), (mega_moe_sf, mega_moe_block_m)
    rstd, z = _forward(x, weight, eps, residual, out_scale, residual_out, with_rstd, outs, form, *mega)
    return (data, sf), out_bf16, rstd, z


@program
def _backward_program(
    tiler: Tiler,
    hidden: int,
    dtype: torch.dtype,
    weight_grad_dtype: torch.dtype | None,
    accumulates: bool,
    has_residual: bool,
) -> Any:
    dtype_among(dtype, "x")
    dtype_among(weight_grad_dtype or dtype, "weight_grad")
    not_empty("x", hidden)
    tokens, workers = T.dynamic("tokens"), T.dynamic("workers")
    has_weight = weight_grad_dtype is not None
    tile, strip = tiler.whole_rows(hidden, 16, threads=512), tiler.columns(hidden, config.get_num_sms())
    prefetches = tiler.prefetches and has_weight and tile.chunks == 1

    @T.prim_func
    def norm_backward(
        x: strided("x", (tokens, hidden), dtype),
        out_grad: strided("out_grad", (tokens, hidden), dtype),
        weight: T.Tensor((hidden,), dtype),
        rstd: T.Tensor((tokens,), T.float32),
        residual_out_grad: strided("residual_out_grad", (tokens, hidden), dtype),
        out_scale: T.float32,
        x_grad: T.Tensor((tokens, hidden), dtype),
        partial: T.Tensor((workers, hidden), T.float32),
        weight_grad: T.Tensor((hidden,), weight_grad_dtype or dtype),
    ) -> None:
        busy = T.min(workers, tile.down(tokens)) if has_weight else tile.down(tokens)
        sources = [x, out_grad] + [residual_out_grad] * has_residual

        @T.macro
        def load(row0: Any, col0: Any, into: list[Any] | None = None) -> list[Any]:
            """Fragments of the rows' `rstd`, and of a chunk of each source."""
            into = into or [zeros(tile.rows), *(T.alloc_fragment(tile.shape, dtype) for _ in sources)]
            for source, fragment in zip(sources, into[1:], strict=True):
                T.copy(source[row0, col0], fragment)
            T.copy(rstd[row0], into[0])
            return into

        def terms(held: list[Any], i: Any, j: Any, col0: Any) -> tuple[Any, Any, Any]:
            n, d = T.float32(held[1][i, j]) * held[0][i], T.float32(held[2][i, j]) * out_scale
            return n, d, d * T.float32(weight[col0 + j]) if has_weight else d

        with T.Kernel(busy, threads=tile.threads) as worker:
            column: Any = PartialSums(tile, partial, worker) if has_weight else None
            coming = load(worker * tile.rows, 0) if prefetches else []
            for step in T.serial(tile.steps(tokens, worker, busy) if has_weight else 1):
                row0, means = tile.first_row(step, worker, busy), zeros(tile.rows)
                if prefetches:
                    whole_rows = [copy_of(fragment) for fragment in coming]
                    load(row0 + busy * tile.rows, 0, coming)
                elif tile.chunks == 1:
                    whole_rows = load(row0, 0)
                for chunk in T.serial(tile.chunks):
                    col0 = chunk * tile.cols
                    held = whole_rows if tile.chunks == 1 else load(row0, col0)
                    add_row_sums(means, tile.cols, lambda i, j: math.prod(terms(held, i, j, col0)[::2]))
                for i in T.Parallel(tile.rows):
                    means[i] = means[i] / hidden
                for chunk in T.serial(tile.chunks):
                    col0 = chunk * tile.cols
                    held = whole_rows if tile.chunks == 1 else load(row0, col0)
                    for i, j in T.Parallel(*tile.shape):
                        n, d, v = terms(held, i, j, col0)
                        grad = (v - n * means[i]) * held[0][i]
                        x_grad[row0 + i, col0 + j] = grad + T.float32(held[3][i, j]) if has_residual else grad
                        if has_weight:
                            column.terms[i, j] += n * d
                    if has_weight:
                        column.end_chunk(col0)
            if has_weight:
                column.finish()
        if has_weight:
            with T.Kernel(strip.chunks, threads=strip.threads) as block:
                col0 = block * strip.cols
                sums = column_sums(
                    strip, busy, lambda w, j: T.if_then_else(w < busy, partial[w, col0 + j], 0.0)
                )
                for j in T.Parallel(strip.cols):
                    weight_grad[col0 + j] = (
                        sums[j] + T.float32(weight_grad[col0 + j]) if accumulates else sums[j]
                    )

    return norm_backward


@operator("weight_grad")
def norm_backward(
    out_grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    rstd: torch.Tensor,
    residual_out_grad: torch.Tensor | None = None,
    out_scale: float = 1.0,
    weight_grad: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`(x_grad, weight_grad or None)`, where `x` is the forward's `z`. A given `weight_grad` is added to."""
    _, hidden = shape = shape_of(x, "x", 2)
    accumulates = weight_grad is not None
    x_grad, partial = empty(x, shape, x.dtype), None
    if accumulates:
        shape_of(weight_grad, "weight_grad")
        shape_of(weight, "weight")
    if weight is not None:
        partial = empty(x, (config.get_num_sms(), hidden), torch.float32)
        if weight_grad is None:
            weight_grad = empty(x, (hidden,), x.dtype)
    grad_dtype = None if weight_grad is None else weight_grad.dtype
    kernel = _backward_program(x, hidden, x.dtype, grad_dtype, accumulates, residual_out_grad is not None)
    kernel(x, out_grad, weight, rstd, residual_out_grad, out_scale, x_grad, partial, weight_grad)
    return x_grad, weight_grad
