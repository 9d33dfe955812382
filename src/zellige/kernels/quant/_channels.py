"""Quantisation by channel, where a block runs down a column."""

import math
from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import dtype_among, not_empty, one_of, positive
from zellige.kernels._dispatch import operator, program
from zellige.kernels._macros import copy_of, fill, strided, zeros
from zellige.kernels._tile_sizes import VECTOR, Tiler
from zellige.kernels.quant import _formats as formats
from zellige.kernels.quant._formats import Format, ScaleLayout
from zellige.kernels.quant._rounding import choose_scales, write_scales
from zellige.kernels.quant.types import QuantTensor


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
                return (
                    T.float32(data[i, j]) * data_scales[i, j // group] if given else T.float32(held[i, j, 0])
                )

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
    block = formats.block_side(num_per_tokens, "num_per_tokens"), 1
    form = formats.format_of(fmt, block, False, round_sf, use_packed_ue8m0)
    if num_per_channels is not None or type(x) is tuple:
        positive(num_per_channels, "num_per_channels")
    x_block = None if num_per_channels is None else (1, num_per_channels)
    data, sf, given, tokens, hidden = formats.open_input(x, x_block)
    out = form.results(data, tokens, hidden)
    _channel_program(data, hidden, data.dtype, given, form)(data, sf, *out)
    return out
