"""Quantisation by token and by block, which share one program, and by channel, where blocks run down."""

import math
from typing import Any, Literal

import torch

import zellige.language as T
from zellige.kernels._checks import dtype_among, not_empty, one_of, pair, positive, shape_of
from zellige.kernels._dispatch import operator, program
from zellige.kernels._macros import copy_of, fill, strided, zeros
from zellige.kernels._tile_sizes import VECTOR, Tiler
from zellige.kernels.quant import _formats as formats
from zellige.kernels.quant import _rounding as rounding
from zellige.kernels.quant._formats import Format, ScaleLayout, block_side, format_of
from zellige.kernels.quant._rounding import QUAD, choose_scales, grouped, of_block, write_scales
from zellige.kernels.quant.types import QuantTensor

Job = Literal["both", "both, stochastic", "scales", "data", "round trip"]


@program
def _quantize_program(
    tiler: Tiler, hidden: int, source: torch.dtype, given: ScaleLayout | None, form: Format, job: Job
) -> Any:
    """`given` is the layout of `x_sf`: the scales of `x`, or for the job "data", those to quantise by."""
    is_requantized, layout = given is not None and job != "data", given or form.scales
    if not is_requantized:
        dtype_among(source, "x")
    not_empty("x", hidden)
    form.check_width(hidden)
    tokens = T.dynamic("tokens")
    block_rows, group = form.scales.block
    per_thread = 32 if is_requantized or job == "scales" or group < 128 else 16
    tile = tiler.blocks(hidden, form.scales.block, per_thread)
    shape, element = grouped(tile, group), formats.element_type(source)
    # A power of two loses nothing there, but a given scale is rounded, as TileKernels rounds it.
    product_type = T.bfloat16 if job == "data" and form.round_sf and source is torch.bfloat16 else T.float32

    @T.prim_func
    def quantize(
        x: strided("x", (tokens, hidden), element),
        x_sf: layout.declare("x_sf", tokens, hidden),
        sf: layout.declare("sf", tokens, hidden),
        out: strided("out", (tokens, hidden), form.element),
        out_sf: form.scales.declare("out_sf", tokens, hidden),
    ) -> None:
        with T.Kernel(tile.count(tokens), threads=tile.threads) as block:
            row0, col0 = tile.origin(block)
            data = T.alloc_fragment(shape, T.float32 if is_requantized else element)
            values = T.alloc_fragment(shape, T.float32) if is_requantized else data
            for i, g, j in T.Parallel(*shape):
                data[i, g, j] = x[row0 + i, col0 + g * group + j]
                if is_requantized:
                    values[i, g, j] = data[i, g, j] * layout.read(x_sf, row0 + i, col0 + g * group + j)

            if job == "data":
                inverses = T.alloc_fragment((tile.rows // block_rows, shape[1]), product_type)
                fill(inverses, lambda i, g: 1 / layout.read(sf, row0 + i, col0 + g * group))
            else:
                scales, inverses = choose_scales(values, form)
            if job not in ("data", "round trip"):
                write_scales(form, out_sf, (), row0, col0, hidden, scales)

            def scaled(i: Any, g: Any, j: Any) -> Any:
                inverse = of_block(inverses, i, g)
                if is_requantized:
                    return data[i, g, j] * (layout.read(x_sf, row0 + i, col0 + g * group + j) * inverse)
                return T.cast(values[i, g, j], product_type) * inverse

            if job == "both, stochastic":
                rounded = T.alloc_fragment(shape, T.float32)
                for i, g, j in T.Parallel(*shape):
                    rounded[i, g, j] = scaled(i, g, j)
                quads = T.reshape(rounded, (tile.rows, tile.cols // QUAD, QUAD))
                rounding.round_stochastically(quads, form.element, col0 // QUAD)
            if job != "scales":
                for i, g, j in T.Parallel(*shape):
                    row, col = row0 + i, col0 + g * group + j
                    if job == "round trip":
                        x[row, col] = T.float32(T.cast(scaled(i, g, j), form.element)) * scales[i, g]
                    else:
                        out[row, col] = rounded[i, g, j] if job == "both, stochastic" else scaled(i, g, j)

    return quantize


def _cast(
    x: Any, x_block: tuple[int, int] | None, form: Format, out: QuantTensor | None, job: Job = "both"
) -> QuantTensor:
    x, x_sf, given, tokens, hidden = formats.open_input(x, x_block)
    data, sf = form.results(x, tokens, hidden, out=out)
    _quantize_program(x, hidden, x.dtype, given, form, job)(x, x_sf, None, data, sf)
    return data, sf


def _scales_only(x: torch.Tensor, form: Format, out_sf: torch.Tensor | None) -> torch.Tensor:
    tokens, hidden = shape_of(x, "x", 2)
    if out_sf is None:
        out_sf = form.scales.allocate(x, tokens, hidden)
    _quantize_program(x, hidden, x.dtype, None, form, "scales")(x, None, None, None, out_sf)
    return out_sf


def _data_only(x: torch.Tensor, form: Format, sf: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    tokens, hidden = shape_of(x, "x", 2)
    given = formats.layout_of(sf, "sf", form.scales.block)
    if out is None:
        out = form.allocate(x, tokens, hidden)
    _quantize_program(x, hidden, x.dtype, given, form, "data")(x, None, sf, out, None)
    return out


def _by_token(num_per_channels: int) -> tuple[int, int]:
    return 1, block_side(num_per_channels, "num_per_channels")


def _by_block(block_size: tuple[int, int]) -> tuple[int, int]:
    rows, cols = pair(block_size, "block_size")
    return block_side(rows, "block_size"), block_side(cols, "block_size")


@operator("out")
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
    if x_block_size is not None or type(x) is tuple:
        x_block_size = formats.block_of(x_block_size, "x_block_size")
    return _cast(x, x_block_size, form, out, "both, stochastic" if stochastic_cast else "both")


@operator("out_sf")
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


@operator("out")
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


@operator("x")
def per_token_cast_and_cast_back(
    x: torch.Tensor, fmt: str, num_per_channels: int, round_sf: bool = False, use_e4m3_sf: bool = False
) -> None:
    """Replace `x` with what is left of it after `per_token_cast`."""
    form = format_of(fmt, _by_token(num_per_channels), False, round_sf, False, use_e4m3_sf)
    _, hidden = shape_of(x, "x", 2)
    _quantize_program(x, hidden, x.dtype, None, form, "round trip")(x, None, None, None, None)


@operator("out")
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


@operator("out_sf")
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


@operator("out")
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


@program
def _channel_program(
    tiler: Tiler, hidden: int, source: torch.dtype, given: ScaleLayout | None, form: Format
) -> Any:
    if given is None:
        dtype_among(source, "x")
    not_empty("x", hidden)
    tokens, element = T.dynamic("tokens"), formats.element_type(source)
    tile = tiler.blocks(hidden, form.scales.block, 0)
    group = math.gcd(given.block[1], tile.cols) if given else tile.cols
    # Decoded, a quantised tile would fill the registers with few bytes in flight. So it waits in shared
    # memory, both passes take a slab of rows at a time, and `held` has only the largest magnitudes.
    slab = math.gcd(tile.rows, max(tile.threads * VECTOR // tile.cols, 1)) if given else tile.rows

    @T.prim_func
    def quantize_by_channel(
        x: strided("x", (tokens, hidden), element),
        x_sf: (given or form.scales).declare("x_sf", tokens, hidden),
        out: T.Tensor((tokens, hidden), form.element),
        out_sf: form.scales.declare("out_sf", tokens, hidden),
    ) -> None:
        with T.Kernel(tile.count(tokens), threads=tile.threads) as block:
            row0, col0 = tile.origin(block)
            if given:
                data = T.alloc_shared(tile.shape, element)
                data_scales = T.alloc_shared((tile.rows, tile.cols // group), T.float32)
                T.async_copy(x[row0, col0], data)
                fill(data_scales, lambda i, g: given.read(x_sf, row0 + i, col0 + g * group))
                T.ptx_wait_group(0)
            held = zeros(slab, tile.cols, 1) if given else T.alloc_fragment((*tile.shape, 1), element)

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
            write_scales(form, out_sf, (), row0, col0, hidden, scales)
            inverses = copy_of(shared_inverses)
            for step in T.serial(tile.rows // slab):
                for i, j in T.Parallel(slab, tile.cols, coalesced_width=VECTOR):
                    out[row0 + step * slab + i, col0 + j] = value(step * slab + i, j) * inverses[0, j]

    return quantize_by_channel


@operator()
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
    if num_per_channels is not None or type(x) is tuple:
        positive(num_per_channels, "num_per_channels")
    x_block = None if num_per_channels is None else (1, num_per_channels)
    data, sf, given, tokens, hidden = formats.open_input(x, x_block)
    out = form.results(data, tokens, hidden)
    _channel_program(data, hidden, data.dtype, given, form)(data, sf, *out)
    return out
