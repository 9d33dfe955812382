"""Conversions that compute no scale: plain casts, and dequantisation."""

import math
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import TOKENS, Form, tile_function, tiler
from zellige.kernels._checks import dtype_among, one_of, positive, reject, shape_of
from zellige.kernels._dispatch import empty, operator
from zellige.kernels._macros import by_token, fill, leading_axes, like
from zellige.kernels.quant._formats import E4M3, PACKED_E2M1, block_of, open_input
from zellige.kernels.quant._rounding import QUAD, grouped, round_stochastically
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import str_to_dtype

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, E4M3, torch.float8_e5m2)
_CASTABLE = (
    *(*_FLOATS, torch.float8_e8m0fnu, torch.bool),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
)
_FLAT = leading_axes(1)
_STOCHASTIC = ((torch.float32, torch.bfloat16), (torch.float32, E4M3), (torch.bfloat16, E4M3))


@T.macro
def _convert(values: Any, results: Any, stochastic: bool) -> None:
    tile = tiler().flat(16 if values.dtype.bits > 16 else 32)
    with T.Kernel(T.ceildiv(values.shape[0], tile.cols), threads=tile.threads) as block:
        start = T.int64(block) * tile.cols
        if stochastic:
            quads = T.alloc_fragment((1, tile.cols // QUAD, QUAD), T.float32)
            for i, q, j in T.Parallel(*quads.shape):
                quads[i, q, j] = values[start + q * QUAD + j]
            round_stochastically(quads, results.dtype, start // QUAD)
            for i, q, j in T.Parallel(*quads.shape):
                results[start + q * QUAD + j] = quads[i, q, j]
        else:
            for j in T.Parallel(tile.cols):
                results[start + j] = values[start + j]


@tile_function()
def cast(x: torch.Tensor, dtype: torch.dtype, stochastic_rounding: bool = False) -> torch.Tensor:
    """Convert a contiguous tensor of any shape, without scales."""
    shape, source = leading_axes(calls.rank_of(x)), calls.dtype_of(x, _CASTABLE)
    one_of(dtype, "dtype", _CASTABLE)
    if stochastic_rounding and (source, dtype) not in _STOCHASTIC:
        pairs = ", ".join(f"{source} to {target}" for source, target in _STOCHASTIC)
        reject("stochastic_rounding", f"one of the conversions {pairs}", (source, dtype))
    x, out = calls.declare(x, Form(shape, source)), like(Form(shape, dtype))
    _convert(by_token(x, shape), by_token(out, shape), stochastic_rounding)
    return out


@calls.Program
def _unpack(x: Form(_FLAT, T.float4_e2m1fn), out: Form(_FLAT, _FLOATS)) -> None:
    _convert(x, out, False)


@operator()
def unpack_from_e2m1fn_x2(x: torch.Tensor, out_dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Decode bytes `(..., K)` to values `(..., 2K)`, the low nibble first."""
    shape = shape_of(x, "x")
    if not shape:
        reject("x", "at least one axis, since the last is doubled", x)
    dtype_among(x.dtype, "x", PACKED_E2M1)
    one_of(out_dtype, "out_dtype", _FLOATS)
    out = empty(x, (*shape[:-1], 2 * shape[-1]), out_dtype)
    _unpack(x.contiguous().view(-1), out.view(-1))
    return out


@T.macro
def _cast_back(given: Any, fmt: str, block_size: tuple[int, int], x_special_fmt: None) -> Any:
    one_of(fmt, "fmt", ("bf16", "fp32"))
    one_of(x_special_fmt, "x_special_fmt", (None,))
    (x, x_sf), group = open_input(given, block_size), math.gcd(block_size[1], 128)
    tile, out = tiler().stream(x.shape[1], 16, group), like(Form(x.shape, str_to_dtype(fmt)))
    with T.Kernel(tile.count(TOKENS), threads=tile.threads) as block:
        row0, col0 = tile.origin(block)
        scales = T.alloc_fragment(grouped(tile, group)[:2], T.float32)
        fill(scales, lambda i, g: x_sf.read(row0 + i, col0 + g * group))
        for i, g, j in T.Parallel(*grouped(tile, group)):
            row, col = row0 + i, col0 + g * group + j
            out[row, col] = T.float32(x[row, col]) * scales[i, g]
    return out


@tile_function()
def cast_back(
    x: QuantTensor, fmt: str, x_block_size: tuple[int, int], x_special_fmt: None = None
) -> torch.Tensor:
    """Multiply each datum by the scale of its block, into 'bf16' or 'fp32'."""
    return _cast_back(x, fmt, block_of(x_block_size, "x_block_size"), x_special_fmt)


@tile_function()
def per_token_cast_back(
    x: QuantTensor, fmt: str, num_per_channels: int, x_special_fmt: None = None
) -> torch.Tensor:
    """`cast_back` for blocks of `(1, num_per_channels)`."""
    positive(num_per_channels, "num_per_channels")
    return _cast_back(x, fmt, (1, num_per_channels), x_special_fmt)
