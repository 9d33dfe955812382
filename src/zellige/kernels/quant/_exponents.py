"""Transforms of scales that are powers of two, which need only their exponents."""

from collections.abc import Sequence
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import TOKENS, Form, tile_function, tiler
from zellige.kernels._checks import one_of, pair, reject, shape_of
from zellige.kernels._dispatch import empty, operator
from zellige.kernels._macros import fill, floats, like, total
from zellige.kernels.quant import _formats as formats
from zellige.kernels.quant._formats import SCALES_PER_WORD, block_of, power_of_two
from zellige.kernels.quant._rounding import fold_blocks, grouped, of_block
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import ceil_div

_HEADROOM = 6
"""6 * 2**6 is the largest e2m1 value times a power of two that e4m3 holds."""
_LEGROOM = 5
"""0.5 * 2**-5 is the least normal e4m3 value."""
_LARGEST_BLOCK = 256 * 256
_ALL_BUT_EXPONENT = ~(0xFF << 23)
_BYTES = tuple(range(SCALES_PER_WORD))


@tile_function()
def per_block_cast_lossless(
    x: QuantTensor,
    fmt: str,
    x_block_size: tuple[int, int],
    out_block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> QuantTensor:
    """Turn e2m1 data with power-of-two scales into e4m3 with larger blocks, exactly."""
    one_of(fmt, "fmt", ("e4m3",))
    x, given = formats.open_input(x, block_of(x_block_size, "x_block_size"), formats.PACKED_E2M1)
    block_rows, group = out_block = block_of(out_block_size, "out_block_size")
    form = formats.format_of(fmt, out_block, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    if block_rows % given.block[0] or group % given.block[1] or block_rows * group > _LARGEST_BLOCK:
        expected = f"a multiple of x_block_size {given.block}, of at most {_LARGEST_BLOCK} elements"
        reject("out_block_size", expected, out_block)
    hidden, out, out_sf = x.shape[1], like(Form(x.shape, form.element)), form.scales(x.shape)
    tile = tiler().blocks(hidden, out_block, 32)
    shape, by_block = grouped(tile, given.block[1]), (tile.rows, tile.cols // group, group // given.block[1])
    with T.Kernel(tile.count(TOKENS), threads=tile.threads) as block:
        row0, col0 = tile.origin(block)
        data, exponents = T.alloc_fragment(shape, T.float32), T.alloc_fragment(by_block, T.int32)
        for i, g, j in T.Parallel(*shape):
            data[i, g, j] = x[row0 + i, col0 + g * shape[2] + j]
        for i, g, k in T.Parallel(*by_block):
            row, col = row0 + i, col0 + g * group + k * shape[2]
            scale = given.read(row, col)
            exponent = formats.exponent_of(scale)
            if given.packed_axis is None:
                stray = T.reinterpret(scale, T.int32) & _ALL_BUT_EXPONENT
                T.device_assert(stray == 0, msg="a scale of x is not a power of two")
            exponents[i, g, k] = T.Select(row < TOKENS and col < hidden, exponent, -1)
        highest = fold_blocks(T.reduce_max, exponents, block_rows, T.int32)
        scales, factors = (T.alloc_fragment(of, T.float32) for of in (highest.shape, by_block))
        fill(highest, lambda i, g: T.max(highest[i, g] - _HEADROOM, 0))
        fill(scales, lambda i, g: power_of_two(highest[i, g]))
        for i, g, k in T.Parallel(*by_block):
            shift = exponents[i, g, k] - of_block(highest, i, g)
            is_exact = shift >= -_LEGROOM or exponents[i, g, k] < 0
            T.device_assert(is_exact, msg="the scales of a block are too far apart for an exact cast")
            factors[i, g, k] = power_of_two(shift + 127)
        out_sf.write(scales, row0, col0, hidden)
        for i, g, j in T.Parallel(*shape):
            out[row0 + i, col0 + g * shape[2] + j] = data[i, g, j] * T.reshape(factors, shape[:2])[i, g]
    return out, out_sf.sf


@T.macro
def _pack(scales: Sequence[Any]) -> Any:
    """The exponents of four scales in one word."""
    bits = [T.reinterpret(scale, T.int32) for scale in scales]
    stray = (bits[0] | bits[1] | bits[2] | bits[3]) & _ALL_BUT_EXPONENT
    T.device_assert(stray == 0, msg="a weight's scale is not a power of two")
    return total([bits[byte] >> 23 << 8 * byte for byte in _BYTES])


@calls.Program
def _transpose_weight_sf(
    sf: torch.Tensor, sf0: torch.Tensor, sf1: torch.Tensor, side: int, transposes: bool
) -> None:
    lead = (T.dynamic("groups"),) * (calls.rank_of(sf) - 2)
    (down, across), tile = T.dynamic("scale_rows, scale_cols"), tiler().tokens(side, 16)
    sf, per_block = calls.declare(sf, floats(*lead, down, across)), tile.rows
    sf0 = calls.declare(sf0, Form(*_weight_layout(lead, down * side, across, False)))
    sf1 = calls.declare(sf1, Form(*_weight_layout(lead, across * side, down, transposes)))

    @T.macro
    def spread(out: Any, at: Any, first: Any, w: Any, scale: Any, transposed: bool) -> None:
        """Write word `w` for some rows of scales, each `side` times over."""
        words = T.alloc_fragment((per_block,), T.int32)
        for i in T.Parallel(per_block):
            words[i] = _pack([scale(first + i, w * SCALES_PER_WORD + byte) for byte in _BYTES])
        for i, j in T.Parallel(per_block, side):
            row = (first + i) * side + j
            out[*at, *((w, row) if transposed else (row, w))] = words[i]

    longest = T.max(down, across)
    grid = ceil_div(longest, per_block), ceil_div(longest, SCALES_PER_WORD), lead[0] if lead else 1
    with T.Kernel(*grid, threads=tile.threads) as (span, w, group):
        first, at = span * per_block, (group,) * len(lead)
        if first < down and w * SCALES_PER_WORD < across:
            spread(sf0, at, first, w, lambda r, c: sf[*at, r, c], False)
        if first < across and w * SCALES_PER_WORD < down:
            spread(sf1, at, first, w, lambda c, r: sf[*at, r, c], transposes)


def _weight_layout(lead: Sequence[Any], rows: Any, scales: Any, transposed: bool) -> tuple[Any, Any, Any]:
    """The shape, dtype and strides of the packed scales for `rows` rows of a weight."""
    words = ceil_div(scales, SCALES_PER_WORD)
    shape, strides = ((words, rows), (rows, 1)) if transposed else ((rows, words), (1, rows))
    return (*lead, *shape), torch.int32, (*[rows * words] * len(lead), *strides)


def _check_layout(tensor: Any, name: str, like: torch.Tensor, shape: Any, dtype: Any, strides: Any) -> None:
    found = shape_of(tensor, name), tensor.dtype, tensor.device
    if found != (shape, dtype, like.device) or any(
        a != b and extent > 1 for extent, a, b in zip(shape, tensor.stride(), strides, strict=True)
    ):
        reject(name, f"int32 of shape {shape} and strides {strides} on {like.device}", tensor)


@operator("outs")
def batched_transpose_weight_sf(
    sf: Sequence[torch.Tensor],
    block_size: int,
    transpose_sf1s: Sequence[bool],
    outs: Sequence[tuple[torch.Tensor, torch.Tensor] | None],
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Pack the block scales of each weight once for each row, and once for each column."""
    one_of(block_size, "block_size", (32, 128))
    for name, entries in (("sf", sf), ("transpose_sf1s", transpose_sf1s), ("outs", outs)):
        if not isinstance(entries, tuple | list) or len(entries) != len(sf):
            reject(name, "a list with one entry for each weight", entries)
    # Each weight is one launch, so all are checked before the first.
    results = []
    for index, (scales, transposes, out) in enumerate(zip(sf, transpose_sf1s, outs, strict=True)):
        *lead, down, across = shape_of(scales, f"sf[{index}]", 2, 3)
        if scales.dtype is not torch.float32 or not scales.is_contiguous() or scales.device != sf[0].device:
            reject(f"sf[{index}]", f"contiguous float32 on {sf[0].device}", scales)
        by_row = _weight_layout(lead, down * block_size, across, False)
        by_column = _weight_layout(lead, across * block_size, down, transposes)
        if out is None:
            out = empty(scales, *by_row), empty(scales, *by_column)
        else:
            for tensor, form in zip(pair(out, f"outs[{index}]"), (by_row, by_column), strict=True):
                _check_layout(tensor, f"outs[{index}]", scales, *form)
        results.append(out)
    for scales, transposes, out in zip(sf, transpose_sf1s, results, strict=True):
        _transpose_weight_sf(scales, *out, block_size, transposes)
    return results
