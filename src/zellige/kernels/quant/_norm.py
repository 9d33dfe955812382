"""RMSNorm, forward and backward, with an optional residual and an optional quantised result."""

import math
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels import _macros as macros
from zellige.kernels import config
from zellige.kernels._calls import HIDDEN, TOKENS, Form, tile_function, tiler
from zellige.kernels._checks import PLAIN_FLOATS, positive, reject, shape_of
from zellige.kernels._dispatch import empty
from zellige.kernels._macros import add_row_sums, column_sums, fill, floats, like, strided, zeros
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


def _open(x: Any) -> Any:
    batch = (T.dynamic("batch"),) * (calls.rank_of(x, 2, 3) - 2)
    return calls.declare(x, strided((*batch, TOKENS, HIDDEN), PLAIN_FLOATS))


def _laid_out_like(x: torch.Tensor) -> torch.Tensor:
    strides = None if x.is_contiguous() else torch.empty_like(x, device="meta").stride()
    return empty(x, x.shape, x.dtype, strides)


@T.macro
def _forward(x: Any, operands: Any, out: Any, with_rstd: bool, group: int = 1, cast: Any = None) -> Any:
    """Write `out` if there is one, and `cast(tile in groups, row0, col0, *batch)`. Returns `rstd` and `z`."""
    (weight, eps, residual, out_scale, residual_out), (*batch, _, hidden), dtype = operands, x.shape, x.dtype
    if residual is None and residual_out is not None:
        reject("residual", "a tensor, since 'residual_out' is given", None)
    weight = calls.declare(weight, Form((hidden,), dtype))
    residual = calls.declare(residual, strided(x.shape, dtype))
    residual_out = residual_out or calls.derived("residual_out", _laid_out_like, x)
    residual_out = x if residual is None else calls.declare(residual_out, strided(x.shape, dtype))
    rstd = like(floats(*batch, TOKENS)) if with_rstd else None
    tile = tiler().whole_rows(hidden, 32 if cast and dtype == T.bfloat16 else 16, group)
    with T.Kernel(tile.down(TOKENS), *(batch or (1,)), threads=tile.threads) as (block, sequence):
        row0, at = block * tile.rows, (sequence,) * len(batch)
        z = T.alloc_fragment(tile.shape, dtype)
        squares = zeros(tile.rows)
        for chunk in T.serial(tile.chunks):
            for i, j in T.Parallel(*tile.shape):
                place = (*at, row0 + i, chunk * tile.cols + j)
                if residual is not None:
                    z[i, j] = T.float32(x[place]) + T.float32(residual[place])
                    residual_out[place] = z[i, j]
                else:
                    z[i, j] = x[place]
            add_row_sums(squares, tile.cols, lambda i, j: T.float32(z[i, j]) * T.float32(z[i, j]))
        factors = T.alloc_fragment((tile.rows,), T.float32)
        for i in T.Parallel(tile.rows):
            factors[i] = T.rsqrt(squares[i] / hidden + eps)
            if rstd is not None:
                rstd[*at, row0 + i] = factors[i]
        for chunk in T.serial(tile.chunks):
            col0 = chunk * tile.cols
            if tile.chunks > 1:
                fill(z, lambda i, j: residual_out[*at, row0 + i, col0 + j])
            y = T.alloc_fragment(tile.shape, dtype)
            for i, j in T.Parallel(*tile.shape):
                gain = out_scale if weight is None else T.float32(weight[col0 + j]) * out_scale
                y[i, j] = T.float32(z[i, j]) * factors[i] * gain
                if out is not None:
                    out[*at, row0 + i, col0 + j] = y[i, j]
            if cast:
                cast(T.reshape(y, grouped(tile, group)), row0, col0, *at)
    return rstd, residual_out


@tile_function("out", "residual_out")
def norm_forward(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: T.float32,
    residual: torch.Tensor | None = None,
    out_scale: T.float32 = 1.0,
    out: torch.Tensor | None = None,
    residual_out: torch.Tensor | None = None,
    with_rstd: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """RMSNorm of `z = x + residual`. Returns `(out, rstd or None, z)`."""
    x = _open(x)
    out = calls.result("out", strided(x.shape, x.dtype), out)
    return out, *_forward(x, (weight, eps, residual, out_scale, residual_out), out, with_rstd)


def _mega_storage(sf: Any, block_m: int, x: torch.Tensor, form: Format) -> torch.Tensor:
    """All the storage rows behind `mega_moe_sf`, as (words, rows)."""
    positive(block_m, "mega_moe_block_m")
    words, rest = divmod((shape := x.shape)[-1], form.block[1] * SCALES_PER_WORD)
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


@tile_function("out", "out_bf16", "residual_out", "mega_moe_sf")
def norm_forward_and_per_token_cast(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: T.float32,
    fmt: str,
    num_per_channels: int,
    residual: torch.Tensor | None = None,
    out_scale: T.float32 = 1.0,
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
    x, group = _open(x), num_per_channels
    form = fused_format(fmt, group, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    data, sf = form.results(x.shape, out)
    if out_bf16 is not None and not with_out_bf16:
        reject("with_out_bf16", "True, since 'out_bf16' is given", with_out_bf16)
    out_bf16 = calls.result("out_bf16", strided(x.shape, T.bfloat16), out_bf16) if with_out_bf16 else None
    if mega_moe_sf or mega_moe_block_m:
        storage = calls.derived("mega_moe_sf", _mega_storage, mega_moe_sf, mega_moe_block_m, x, form)
        calls.example(storage)  # The kernel must not be traced for what that rejects.
        words = calls.declare(storage, strided(T.dynamic("mega_words, mega_rows"), T.int32))

    @T.macro
    def cast(y: Any, row0: Any, col0: Any, *at: Any) -> None:
        scales = quantize(y, form, data, sf, row0, col0, *at)
        if mega_moe_block_m:
            for i, g in T.Parallel(*scales.shape):
                word, byte = divmod(col0 // group + g, SCALES_PER_WORD)
                if row0 + i < TOKENS:
                    row = _mega_row(row0 + i, mega_moe_block_m)
                    bytes_of(words)[word, row, byte] = exponent_of(scales[i, g])

    operands = weight, eps, residual, out_scale, residual_out
    rstd, z = _forward(x, operands, out_bf16, with_rstd, group, cast)
    return (data, sf.sf), out_bf16, rstd, z


@tile_function("weight_grad")
def norm_backward(
    out_grad: torch.Tensor,
    x: strided((TOKENS, HIDDEN), PLAIN_FLOATS),
    weight: torch.Tensor | None,
    rstd: floats(TOKENS),
    residual_out_grad: torch.Tensor | None = None,
    out_scale: T.float32 = 1.0,
    weight_grad: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`(x_grad, weight_grad or None)`, where `x` is the forward's `z`. A given `weight_grad` is added to."""
    has_weight, accumulates, has_residual = map(bool, (weight, weight_grad, residual_out_grad))
    if accumulates and not has_weight:
        reject("weight", "a tensor", None)
    (_, hidden), dtype, x_grad = x.shape, x.dtype, like(x)
    sources = [x, *(calls.declare(g, strided(x.shape, dtype)) for g in (out_grad, residual_out_grad) if g)]
    gains = calls.declare(weight, Form((hidden,), dtype))
    gain_grad = calls.declare(weight_grad, Form((hidden,), PLAIN_FLOATS))
    if has_weight:
        gain_grad = gain_grad if accumulates else like(gains)
        workers = calls.declare(calls.derived("workers", config.get_num_sms), T.dynamic("workers"))
        partial = T.alloc_global((workers, hidden), T.float32)
    tile, strip = tiler().whole_rows(hidden, 16, threads=512), tiler().columns(hidden, calls.num_sms())
    prefetches = tiler().prefetches and has_weight and tile.chunks == 1
    busy = T.min(workers, tile.down(TOKENS)) if has_weight else tile.down(TOKENS)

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
        return n, d, d * T.float32(gains[col0 + j]) if has_weight else d

    with T.Kernel(busy, threads=tile.threads) as worker:
        column: Any = macros.PartialSums(tile, partial, worker) if has_weight else None
        coming = load(worker * tile.rows, 0) if prefetches else []
        for step in T.serial(tile.steps(TOKENS, worker, busy) if has_weight else 1):
            row0, means = tile.first_row(step, worker, busy), zeros(tile.rows)
            if prefetches:
                whole_rows = [macros.copy_of(fragment) for fragment in coming]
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
            sums = column_sums(strip, busy, lambda w, j: T.if_then_else(w < busy, partial[w, col0 + j], 0.0))
            for j in T.Parallel(strip.cols):
                gain_grad[col0 + j] = sums[j] + T.float32(gain_grad[col0 + j]) if accumulates else sums[j]
    return x_grad, gain_grad
