"""The scale rule and stochastic rounding, on a tile of shape (rows, groups, columns of a group).

A tile is one row of blocks if blocks are taller than a row. Its scales then have the shape
(1, groups), and otherwise (rows, groups).
"""

from typing import Any

import zellige.language as T
from zellige.kernels._macros import Expression, scramble
from zellige.kernels._tile_sizes import Tile
from zellige.kernels.quant._formats import E4M3, Format, Scales, power_of_two

QUAD = 4
"""Neighbours that share one hash."""
_LEAST_NORMAL = {"float8_e4m3fn": 2.0**-6, "float4_e2m1fn": 1.0}


def grouped(tile: Tile, group: int) -> tuple[int, int, int]:
    return tile.rows, tile.cols // group, group


def of_block(scales: Any, i: Any, g: Any) -> Any:
    return scales[i if scales.shape[0] > 1 else 0, g]


@T.macro
def fold_blocks(reduce: Expression, values: Any, block_rows: int, dtype: Any) -> Any:
    """A fragment with one result of `reduce` for each block."""
    rows, groups, _ = values.shape
    along_rows = T.alloc_fragment((rows, groups), dtype)
    reduce(values, along_rows, dim=2)
    if block_rows == 1:
        return along_rows
    whole = T.alloc_fragment((1, groups), dtype)
    reduce(along_rows, whole, dim=0)
    return whole


@T.macro
def choose_scales(values: Any, form: Format) -> tuple[Any, Any]:
    """Fragments of each block's scale, and of the factor that quantises it."""
    largest = fold_blocks(T.reduce_absmax, values, form.block[0], T.float32)
    # Many threads hold each column, and through shared memory only one of them divides for it.
    allocate = T.alloc_shared if form.block[1] == 1 < form.block[0] else T.alloc_fragment
    scales, inverses = allocate(largest.shape, T.float32), allocate(largest.shape, T.float32)
    T.copy(largest, scales)
    limit = form.element.highest
    for i, g in T.Parallel(*largest.shape):
        amax = T.max(scales[i, g], form.floor)
        if form.round_sf:
            exponent = ((T.reinterpret(amax * (1 / limit), T.int32) - 1) >> 23) + 1
            scales[i, g] = power_of_two(exponent)
            inverses[i, g] = power_of_two(254 - exponent)
        elif form.scale_dtype is E4M3:
            scales[i, g] = T.float32(T.cast(amax / limit, T.float8_e4m3fn))
            inverses[i, g] = 1 / scales[i, g]
        else:
            scales[i, g] = amax / limit
            inverses[i, g] = limit / amax
    return scales, inverses


@T.macro
def quantize(
    values: Any, form: Format, out: Any, sf: Scales, row0: Any, col0: Any, *at: Any, live_rows: Any = None
) -> Any:
    """Store a tile's data and scales, and return the scales. They are zero from row `live_rows` on."""
    scales, inverses = choose_scales(values, form)
    if live_rows is not None:
        for i, g in T.Parallel(*scales.shape):
            scales[i, g] = T.Select(i < live_rows, scales[i, g], 0.0)
            inverses[i, g] = T.Select(i < live_rows, inverses[i, g], 0.0)
    sf.write(scales, row0, col0, out.shape[-1], *at)
    for i, g, j in T.Parallel(*values.shape):
        out[*at, row0 + i, col0 + g * values.shape[2] + j] = T.float32(values[i, g, j]) * inverses[i, g]
    return scales


@T.macro
def _round_with(x: Any, random: Any, dtype: Any) -> Any:
    """Add random bits below the last place of `dtype`, and cut there. The result is still float32."""
    dropped = 23 - dtype.mantissa_bits
    magnitude = T.abs(x)
    # Adding the least normal number moves subnormals to where they have the same spacing.
    least = _LEAST_NORMAL.get(dtype)
    shift = T.Select(magnitude < least, least, 0.0) if least else 0.0
    bits = T.reinterpret(magnitude + shift if least else magnitude, T.uint32) + (random >> (32 - dropped))
    rounded = T.reinterpret(bits >> dropped << dropped, T.float32)
    return T.Select(x == x, T.copysign(rounded - shift if least else rounded, x), x)


@T.macro
def round_stochastically(quads: Any, dtype: Any, first_quad: Any) -> None:
    """Move each float32 of a fragment (rows, n, 4) to one of its two neighbours in `dtype`.

    The random bits are a hash of the four values and of their position, `first_quad` onwards.
    """
    terms = T.alloc_fragment(quads.shape, T.uint32)
    sums = T.alloc_fragment(quads.shape[:2], T.uint32)
    for i, q, j in T.Parallel(*quads.shape):
        low = T.Select(j == 0, T.uint32(0x5671D42B), T.uint32(0x9995E499))
        high = T.Select(j == 2, T.uint32(0xACE1B8A5), T.uint32(0xE153538D))
        terms[i, q, j] = T.reinterpret(quads[i, q, j], T.uint32) * T.Select(j < 2, low, high)
    T.reduce_sum(terms, sums, dim=2)
    for i, q, j in T.Parallel(*quads.shape):
        word = sums[i, q] + T.uint32(first_quad + q)
        if dtype == T.bfloat16:
            random = T.Select(j < 2, scramble(word), scramble(word, 0xD35A2D97)) << T.uint32(j % 2 * 16)
        else:
            # A rotation, so that each value is decided mostly by a byte of its own.
            shared = scramble(word)
            random = (shared << T.uint32(8 * j)) | (shared >> T.uint32(32 - 8 * j))
        quads[i, q, j] = _round_with(quads[i, q, j], random, dtype)
