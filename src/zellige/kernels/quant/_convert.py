"""Conversions that compute no scale: plain casts, and dequantisation."""

import math
from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import dtype_among, not_empty, one_of, positive, reject, shape_of
from zellige.kernels._dispatch import empty, operator, program
from zellige.kernels._macros import by_token, fill, leading_axes, strided
from zellige.kernels._tile_sizes import Tiler
from zellige.kernels.quant import _formats as formats
from zellige.kernels.quant._formats import E4M3, PACKED_E2M1, ScaleLayout
from zellige.kernels.quant._rounding import QUAD, grouped, round_stochastically
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import str_to_dtype

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, E4M3, torch.float8_e5m2)
_CASTABLE = (
    *(*_FLOATS, torch.float8_e8m0fnu, torch.bool),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
)
_STOCHASTIC = ((torch.float32, torch.bfloat16), (torch.float32, E4M3), (torch.bfloat16, E4M3))


@program
def _cast_program(tiler: Tiler, rank: int, source: Any, result: torch.dtype, stochastic: bool) -> Any:
    shape, source, target = leading_axes(rank), T.dtype(source), T.dtype(result)
    tile = tiler.flat(16 if source.bits > 16 else 32)

    @T.prim_func
    def cast(x: T.Tensor(shape, source), out: T.Tensor(shape, target)) -> None:
        values, results = by_token(x, shape), by_token(out, shape)
        with T.Kernel(T.ceildiv(values.shape[0], tile.cols), threads=tile.threads) as block:
            start = T.int64(block) * tile.cols
            if stochastic:
                quads = T.alloc_fragment((1, tile.cols // QUAD, QUAD), T.float32)
                for i, q, j in T.Parallel(*quads.shape):
                    quads[i, q, j] = values[start + q * QUAD + j]
                round_stochastically(quads, target, start // QUAD)
                for i, q, j in T.Parallel(*quads.shape):
                    results[start + q * QUAD + j] = quads[i, q, j]
            else:
                for j in T.Parallel(tile.cols):
                    results[start + j] = values[start + j]

    return cast


@operator()
def cast(x: torch.Tensor, dtype: torch.dtype, stochastic_rounding: bool = False) -> torch.Tensor:
    """Convert a contiguous tensor of any shape, without scales."""
    shape = shape_of(x, "x")
    dtype_among(x.dtype, "x", _CASTABLE)
    one_of(dtype, "dtype", _CASTABLE)
    if stochastic_rounding and (x.dtype, dtype) not in _STOCHASTIC:
        pairs = ", ".join(f"{source} to {target}" for source, target in _STOCHASTIC)
        reject("stochastic_rounding", f"one of the conversions {pairs}", (x.dtype, dtype))
    out = empty(x, shape, dtype)
    _cast_program(x, len(shape), x.dtype, dtype, bool(stochastic_rounding))(x, out)
    return out


@operator()
def unpack_from_e2m1fn_x2(x: torch.Tensor, out_dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Decode bytes `(..., K)` to values `(..., 2K)`, the low nibble first."""
    shape = shape_of(x, "x")
    if not shape:
        reject("x", "at least one axis, since the last is doubled", x)
    dtype_among(x.dtype, "x", PACKED_E2M1)
    one_of(out_dtype, "out_dtype", _FLOATS)
    out = empty(x, (*shape[:-1], 2 * shape[-1]), out_dtype)
    _cast_program(x, 1, T.float4_e2m1fn, out_dtype, False)(x.contiguous().view(-1), out.view(-1))
    return out


@program
def _cast_back_program(
    tiler: Tiler, hidden: int, stored: torch.dtype, layout: ScaleLayout, result: torch.dtype
) -> Any:
    not_empty("x", hidden)
    tokens = T.dynamic("tokens")
    group = math.gcd(layout.block[1], 128)
    tile = tiler.stream(hidden, 16, group)

    @T.prim_func
    def cast_back(
        x: strided("x", (tokens, hidden), formats.element_type(stored)),
        x_sf: layout.declare("x_sf", tokens, hidden),
        out: T.Tensor((tokens, hidden), result),
    ) -> None:
        with T.Kernel(tile.count(tokens), threads=tile.threads) as block:
            row0, col0 = tile.origin(block)
            scales = T.alloc_fragment(grouped(tile, group)[:2], T.float32)
            fill(scales, lambda i, g: layout.read(x_sf, row0 + i, col0 + g * group))
            for i, g, j in T.Parallel(*grouped(tile, group)):
                row, col = row0 + i, col0 + g * group + j
                out[row, col] = T.float32(x[row, col]) * scales[i, g]

    return cast_back


def _cast_back(x: QuantTensor, fmt: str, block: tuple[int, int], x_special_fmt: None) -> torch.Tensor:
    one_of(fmt, "fmt", ("bf16", "fp32"))
    one_of(x_special_fmt, "x_special_fmt", (None,))
    data, sf, layout, tokens, hidden = formats.open_quantized(x, block)
    dtype = str_to_dtype(fmt)
    out = empty(data, (tokens, hidden), dtype)
    _cast_back_program(data, hidden, data.dtype, layout, dtype)(data, sf, out)
    return out


@operator()
def cast_back(
    x: QuantTensor, fmt: str, x_block_size: tuple[int, int], x_special_fmt: None = None
) -> torch.Tensor:
    """Multiply each datum by the scale of its block, into 'bf16' or 'fp32'."""
    return _cast_back(x, fmt, formats.block_of(x_block_size, "x_block_size"), x_special_fmt)


@operator()
def per_token_cast_back(
    x: QuantTensor, fmt: str, num_per_channels: int, x_special_fmt: None = None
) -> torch.Tensor:
    """`cast_back` for blocks of `(1, num_per_channels)`."""
    positive(num_per_channels, "num_per_channels")
    return _cast_back(x, fmt, (1, num_per_channels), x_special_fmt)
