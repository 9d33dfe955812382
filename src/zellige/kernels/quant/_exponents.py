"""Transforms of scales that are powers of two, which need only their exponents."""

from collections.abc import Sequence
from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import dtype_among, not_empty, one_of, pair, reject, shape_of
from zellige.kernels._dispatch import empty, operator, program
from zellige.kernels._macros import fill, strided, total
from zellige.kernels._tile_sizes import Tiler
from zellige.kernels.quant import _formats as formats
from zellige.kernels.quant._formats import SCALES_PER_WORD, Format, ScaleLayout, block_of, power_of_two
from zellige.kernels.quant._rounding import fold_blocks, grouped, of_block, write_scales
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import ceil_div

_HEADROOM = 6
"""6 * 2**6 is the largest e2m1 value times a power of two that e4m3 holds."""
_LEGROOM = 5
"""0.5 * 2**-5 is the least normal e4m3 value."""
_LARGEST_BLOCK = 256 * 256
_ALL_BUT_EXPONENT = ~(0xFF << 23)
_BYTES = tuple(range(SCALES_PER_WORD))


@program
def _lossless_program(tiler: Tiler, hidden: int, given: ScaleLayout, form: Format) -> Any:
    not_empty("x", hidden)
    block_rows, group = form.scales.block
    if block_rows % given.block[0] or group % given.block[1] or block_rows * group > _LARGEST_BLOCK:
        expected = f"a multiple of x_block_size {given.block}, of at most {_LARGEST_BLOCK} elements"
        reject("out_block_size", expected, form.scales.block)
    tokens = T.dynamic("tokens")
    tile = tiler.blocks(hidden, form.scales.block, 32)
    shape = grouped(tile, given.block[1])
    by_block = tile.rows, tile.cols // group, group // given.block[1]

    @T.prim_func
    def cast_lossless(
        x: strided("x", (tokens, hidden), T.float4_e2m1fn),
        x_sf: given.declare("x_sf", tokens, hidden),
        out: T.Tensor((tokens, hidden), form.element),
        out_sf: form.scales.declare("out_sf", tokens, hidden),
    ) -> None:
        with T.Kernel(tile.count(tokens), threads=tile.threads) as block:
            row0, col0 = tile.origin(block)
            data, exponents = T.alloc_fragment(shape, T.float32), T.alloc_fragment(by_block, T.int32)
            for i, g, j in T.Parallel(*shape):
                data[i, g, j] = x[row0 + i, col0 + g * shape[2] + j]
            for i, g, k in T.Parallel(*by_block):
                row, col = row0 + i, col0 + g * group + k * shape[2]
                scale = given.read(x_sf, row, col)
                exponent = formats.exponent_of(scale)
                if given.packed_axis is None:
                    stray = T.reinterpret(scale, T.int32) & _ALL_BUT_EXPONENT
                    T.device_assert(stray == 0, msg="a scale of x is not a power of two")
                exponents[i, g, k] = T.Select(row < tokens and col < hidden, exponent, -1)
            highest = fold_blocks(T.reduce_max, exponents, block_rows, T.int32)
            scales, factors = (T.alloc_fragment(of, T.float32) for of in (highest.shape, by_block))
            fill(highest, lambda i, g: T.max(highest[i, g] - _HEADROOM, 0))
            fill(scales, lambda i, g: power_of_two(highest[i, g]))
            for i, g, k in T.Parallel(*by_block):
                shift = exponents[i, g, k] - of_block(highest, i, g)
                is_exact = shift >= -_LEGROOM or exponents[i, g, k] < 0
                T.device_assert(is_exact, msg="the scales of a block are too far apart for an exact cast")
                factors[i, g, k] = power_of_two(shift + 127)
            write_scales(form, out_sf, (), row0, col0, hidden, scales)
            for i, g, j in T.Parallel(*shape):
                out[row0 + i, col0 + g * shape[2] + j] = data[i, g, j] * T.reshape(factors, shape[:2])[i, g]

    return cast_lossless


@operator()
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
    data, sf, given, tokens, hidden = formats.open_quantized(x, block_of(x_block_size, "x_block_size"))
    dtype_among(data.dtype, "x", formats.PACKED_E2M1)
    block = block_of(out_block_size, "out_block_size")
    form = formats.format_of(fmt, block, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    out = form.results(data, tokens, hidden)
    _lossless_program(data, hidden, given, form)(data, sf, *out)
    return out


@T.macro
def _pack(scales: Sequence[Any]) -> Any:
    """The exponents of four scales in one word."""
    bits = [T.reinterpret(scale, T.int32) for scale in scales]
    stray = (bits[0] | bits[1] | bits[2] | bits[3]) & _ALL_BUT_EXPONENT
    T.device_assert(stray == 0, msg="a weight's scale is not a power of two")
    return total([bits[byte] >> 23 << 8 * byte for byte in _BYTES])


@program
def _transpose_program(tiler: Tiler, is_grouped: bool, side: int, transposes: bool) -> Any:
    lead = (T.dynamic("groups"),) * is_grouped
    down, across = T.dynamic("scale_rows"), T.dynamic("scale_cols")
    tile = tiler.tokens(side, 16)
    per_block = tile.rows

    def declare(count: Any, other: Any, transposed: bool) -> Any:
        shape, strides = _weight_layout(lead, count * side, other, transposed)
        return T.StridedTensor(shape, strides, T.int32)

    @T.macro
    def spread(out: Any, at: Any, first: Any, w: Any, scale: Any, transposed: bool) -> None:
        """Write word `w` for some rows of scales, each `side` times over."""
        words = T.alloc_fragment((per_block,), T.int32)
        for i in T.Parallel(per_block):
            words[i] = _pack([scale(first + i, w * SCALES_PER_WORD + byte) for byte in _BYTES])
        for i, j in T.Parallel(per_block, side):
            row = (first + i) * side + j
            out[*at, *((w, row) if transposed else (row, w))] = words[i]

    @T.prim_func
    def transpose_weight_sf(
        sf: T.Tensor((*lead, down, across), T.float32),
        sf0: declare(down, across, False),
        sf1: declare(across, down, transposes),
    ) -> None:
        longest = T.max(down, across)
        grid = ceil_div(longest, per_block), ceil_div(longest, SCALES_PER_WORD), lead[0] if lead else 1
        with T.Kernel(*grid, threads=tile.threads) as (span, w, group):
            first, at = span * per_block, (group,) * is_grouped
            if first < down and w * SCALES_PER_WORD < across:
                spread(sf0, at, first, w, lambda r, c: sf[*at, r, c], False)
            if first < across and w * SCALES_PER_WORD < down:
                spread(sf1, at, first, w, lambda c, r: sf[*at, r, c], transposes)

    return transpose_weight_sf


def _weight_layout(lead: Sequence[Any], rows: Any, scales: Any, transposed: bool) -> tuple[Any, Any]:
    """The shape and strides of the packed scales for `rows` rows of a weight."""
    words = ceil_div(scales, SCALES_PER_WORD)
    shape, strides = ((words, rows), (rows, 1)) if transposed else ((rows, words), (1, rows))
    return (*lead, *shape), (*[rows * words for _ in lead], *strides)


def _check_layout(tensor: Any, name: str, like: torch.Tensor, shape: Any, strides: Any) -> None:
    found = shape_of(tensor, name), tensor.dtype, tensor.device
    if found != (shape, torch.int32, like.device) or any(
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
        layouts = (
            _weight_layout(lead, down * block_size, across, False),
            _weight_layout(lead, across * block_size, down, transposes),
        )
        if out is None:
            first, second = (empty(scales, shape, torch.int32, strides) for shape, strides in layouts)
            out = first, second
        else:
            for tensor, layout in zip(pair(out, f"outs[{index}]"), layouts, strict=True):
                _check_layout(tensor, f"outs[{index}]", scales, *layout)
        results.append(out)
    for scales, transposes, out in zip(sf, transpose_sf1s, results, strict=True):
        _transpose_program(scales, scales.dim() == 3, block_size, bool(transposes))(scales, *out)
    return results
