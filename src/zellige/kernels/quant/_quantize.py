"""Quantisation by token and by block, which share one program, and by channel, where blocks run down."""

import math
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import TOKENS, Form, tile_function, tiler
from zellige.kernels._checks import one_of, pair, positive
from zellige.kernels._macros import copy_of, fill, like, zeros
from zellige.kernels._tile_sizes import VECTOR
from zellige.kernels.quant import _formats as formats
from zellige.kernels.quant._formats import Format, block_side, format_of
from zellige.kernels.quant._rounding import QUAD, choose_scales, grouped, of_block, round_stochastically
from zellige.kernels.quant.types import QuantTensor


@T.macro
def _quantize(
    x: Any, form: Format, out: Any, out_sf: Any, x_sf: Any = None, sf: Any = None, stochastic: bool = False
) -> None:
    """Write the data and the scales, if there is a tensor for them. If `out` is `x`, the data is scaled back.

    `x_sf` are the scales of a quantised `x`. `sf` are given ones to quantise by.
    """
    (_, hidden), (block_rows, group) = x.shape, form.block
    tile = tiler().blocks(hidden, form.block, 32 if x_sf or out is None or group < 128 else 16)
    shape = grouped(tile, group)
    # A power of two loses nothing there, but a given scale is rounded, as TileKernels rounds it.
    product_type = T.bfloat16 if sf and form.round_sf and x.dtype == T.bfloat16 else T.float32
    with T.Kernel(tile.count(TOKENS), threads=tile.threads) as block:
        row0, col0 = tile.origin(block)
        data = T.alloc_fragment(shape, T.float32 if x_sf else x.dtype)
        values = T.alloc_fragment(shape, T.float32) if x_sf else data
        for i, g, j in T.Parallel(*shape):
            data[i, g, j] = x[row0 + i, col0 + g * group + j]
            if x_sf:
                values[i, g, j] = data[i, g, j] * x_sf.read(row0 + i, col0 + g * group + j)

        if sf:
            inverses = T.alloc_fragment((tile.rows // block_rows, shape[1]), product_type)
            fill(inverses, lambda i, g: 1 / sf.read(row0 + i, col0 + g * group))
        else:
            scales, inverses = choose_scales(values, form)
        if out_sf:
            out_sf.write(scales, row0, col0, hidden)

        def scaled(i: Any, g: Any, j: Any) -> Any:
            inverse = of_block(inverses, i, g)
            if x_sf:
                return data[i, g, j] * (x_sf.read(row0 + i, col0 + g * group + j) * inverse)
            return T.cast(values[i, g, j], product_type) * inverse

        if stochastic:
            rounded = T.alloc_fragment(shape, T.float32)
            for i, g, j in T.Parallel(*shape):
                rounded[i, g, j] = scaled(i, g, j)
            quads = T.reshape(rounded, (tile.rows, tile.cols // QUAD, QUAD))
            round_stochastically(quads, form.element, col0 // QUAD)
        if out is not None:
            for i, g, j in T.Parallel(*shape):
                row, col = row0 + i, col0 + g * group + j
                if out is x:
                    x[row, col] = T.float32(T.cast(scaled(i, g, j), form.element)) * scales[i, g]
                else:
                    out[row, col] = rounded[i, g, j] if stochastic else scaled(i, g, j)


def _open(x: Any, form: Format, x_block: tuple[int, int] | None = None) -> tuple[Any, Any]:
    data, x_sf = formats.open_input(x, x_block)
    form.check_width(data.shape[1])
    return data, x_sf


def _cast(x: Any, x_block: tuple[int, int] | None, form: Format, out: Any, stochastic: bool = False) -> Any:
    x, x_sf = _open(x, form, x_block)
    data, scales = form.results(x.shape, out)
    _quantize(x, form, data, scales, x_sf, stochastic=stochastic)
    return data, scales.sf


def _scales_only(x: Any, form: Format, out_sf: Any) -> Any:
    x, _ = _open(x, form)
    _quantize(x, form, None, scales := form.scales(x.shape, out_sf))
    return scales.sf


def _data_only(x: Any, form: Format, sf: Any, out: Any) -> Any:
    x, _ = _open(x, form)
    _quantize(x, form, data := form.data(x.shape, out), None, sf=formats.open_scales(sf, form.block, x.shape))
    return data


def _by_token(num_per_channels: int) -> tuple[int, int]:
    return 1, block_side(num_per_channels, "num_per_channels")


def _by_block(block_size: tuple[int, int]) -> tuple[int, int]:
    rows, cols = pair(block_size, "block_size")
    return block_side(rows, "block_size"), block_side(cols, "block_size")


@tile_function("out")
def per_token_cast(
    x: torch.Tensor | QuantTensor,
    fmt: str,
    num_per_channels: int,
    x_block_size: tuple[int, int] | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    use_e4m3_sf: bool = False,
    stochastic_cast: bool = False,
    out: QuantTensor | None = None,
) -> QuantTensor:
    """Quantise with blocks of `(1, num_per_channels)`. A quantised `x` has blocks of `x_block_size`."""
    block = _by_token(num_per_channels)
    form = format_of(fmt, block, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, use_e4m3_sf)
    if x_block_size is not None or type(calls.example(x)) is tuple:
        x_block_size = formats.block_of(x_block_size, "x_block_size")
    return _cast(x, x_block_size, form, out, stochastic_cast)


@tile_function("out_sf")
def per_token_cast_with_sf_only(
    x: torch.Tensor,
    fmt: str,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    use_e4m3_sf: bool = False,
    out_sf: torch.Tensor | None = None,
) -> torch.Tensor:
    """The scales that `per_token_cast` would give."""
    block = _by_token(num_per_channels)
    form = format_of(fmt, block, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, use_e4m3_sf)
    return _scales_only(x, form, out_sf)


@tile_function("out")
def per_token_cast_with_precomputed_sf(
    x: torch.Tensor,
    fmt: str,
    num_per_channels: int,
    sf: torch.Tensor,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    use_e4m3_sf: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The data for given scales, whose layout is read from their dtype and strides."""
    block = _by_token(num_per_channels)
    form = format_of(fmt, block, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, use_e4m3_sf)
    return _data_only(x, form, sf, out)


@tile_function("x")
def per_token_cast_and_cast_back(
    x: torch.Tensor, fmt: str, num_per_channels: int, round_sf: bool = False, use_e4m3_sf: bool = False
) -> None:
    """Replace `x` with what is left of it after `per_token_cast`."""
    form = format_of(fmt, _by_token(num_per_channels), False, round_sf, False, use_e4m3_sf)
    x, _ = _open(x, form)
    _quantize(x, form, x, None)


@tile_function("out")
def per_block_cast(
    x: torch.Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out: QuantTensor | None = None,
) -> QuantTensor:
    """Quantise with one scale for each block of `block_size`."""
    form = format_of(fmt, _by_block(block_size), use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    return _cast(x, None, form, out)


@tile_function("out_sf")
def per_block_cast_with_sf_only(
    x: torch.Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out_sf: torch.Tensor | None = None,
) -> torch.Tensor:
    """The scales that `per_block_cast` would give."""
    form = format_of(fmt, _by_block(block_size), use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    return _scales_only(x, form, out_sf)


@tile_function("out")
def per_block_cast_with_precomputed_sf(
    x: torch.Tensor,
    fmt: str,
    block_size: tuple[int, int],
    sf: torch.Tensor,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The data for given scales, whose layout is read from their dtype and strides."""
    form = format_of(fmt, _by_block(block_size), use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    return _data_only(x, form, sf, out)


@tile_function()
def per_channel_cast(
    x: torch.Tensor | QuantTensor,
    fmt: str,
    num_per_tokens: int,
    round_sf: bool = False,
    num_per_channels: int | None = None,
    use_packed_ue8m0: bool = False,
) -> QuantTensor:
    """Quantise with blocks of `(num_per_tokens, 1)`. A quantised `x` has `(1, num_per_channels)`."""
    one_of(fmt, "fmt", ("e4m3",))
    block = block_side(num_per_tokens, "num_per_tokens"), 1
    form = format_of(fmt, block, False, round_sf, use_packed_ue8m0)
    if num_per_channels is not None or type(calls.example(x)) is tuple:
        positive(num_per_channels, "num_per_channels")
    x, given = formats.open_input(x, None if num_per_channels is None else (1, num_per_channels))
    hidden, out, out_sf = x.shape[1], like(Form(x.shape, form.element)), form.scales(x.shape)
    tile = tiler().blocks(hidden, form.block, 0)
    group = math.gcd(given.block[1], tile.cols) if given else tile.cols
    # Decoded, a quantised tile would fill the registers with few bytes in flight. So it waits in shared
    # memory, both passes take a slab of rows at a time, and `held` has only the largest magnitudes.
    slab = math.gcd(tile.rows, max(tile.threads * VECTOR // tile.cols, 1)) if given else tile.rows
    with T.Kernel(tile.count(TOKENS), threads=tile.threads) as block:
        row0, col0 = tile.origin(block)
        if given:
            data = T.alloc_shared(tile.shape, x.dtype)
            data_scales = T.alloc_shared((tile.rows, tile.cols // group), T.float32)
            T.async_copy(x[row0, col0], data)
            fill(data_scales, lambda i, g: given.read(row0 + i, col0 + g * group))
            T.ptx_wait_group(0)
        held = zeros(slab, tile.cols, 1) if given else T.alloc_fragment((*tile.shape, 1), x.dtype)

        def value(i: Any, j: Any) -> Any:
            stored = T.float32(data[i, j] if given else held[i, j, 0])
            return stored * data_scales[i, j // group] if given else stored

        for step in T.serial(tile.rows // slab):
            for i, j, k in T.Parallel(*held.shape, coalesced_width=VECTOR):
                if given:
                    held[i, j, k] = T.max(held[i, j, k], T.abs(value(step * slab + i, j)))
                else:
                    held[i, j, k] = x[row0 + i, col0 + j]
        scales, shared_inverses = choose_scales(held, form)
        out_sf.write(scales, row0, col0, hidden)
        inverses = copy_of(shared_inverses)
        for step in T.serial(tile.rows // slab):
            for i, j in T.Parallel(slab, tile.cols, coalesced_width=VECTOR):
                out[row0 + step * slab + i, col0 + j] = value(step * slab + i, j) * inverses[0, j]
    return out, out_sf.sf
