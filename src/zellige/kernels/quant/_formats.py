"""What a quantised tensor is made of: its element type, its scale rule and the layout of its scales.

Layouts and formats are interned and compare by identity, which makes them cheap keys for programs.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import config
from zellige.kernels._checks import dtype_among, one_of, pair, positive, reject, shape_of
from zellige.kernels._dispatch import empty
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import align, ceil_div, str_to_dtype

SCALES_PER_WORD = 4
TMA_ALIGN_BYTES = 16
LARGEST_GROUP = 8192
E4M3 = torch.float8_e4m3fn
PACKED_E2M1 = (torch.int8, torch.uint8)


def element_type(stored: torch.dtype) -> Any:
    """The type of one value in a tensor of `stored`, whose bytes are pairs of e2m1."""
    return T.float4_e2m1fn if stored in PACKED_E2M1 else T.dtype(stored)


@dataclass(frozen=True, eq=False)
class ScaleLayout:
    """One scale for each `block` of elements. int32 words hold four exponent bytes each."""

    block: tuple[int, int]
    dtype: torch.dtype
    col_major: bool

    @property
    def packed_axis(self) -> int | None:
        return None if self.dtype != torch.int32 else 0 if self.block[1] == 1 else 1

    def shape(self, tokens: Any, hidden: int) -> tuple[Any, int]:
        rows, cols = self.block
        if self.dtype == torch.int32:
            rows, cols = (rows * SCALES_PER_WORD, 1) if cols == 1 else (rows, cols * SCALES_PER_WORD)
        return (tokens + (rows - 1)) // rows, (hidden + (cols - 1)) // cols

    def allocate(self, like: torch.Tensor, tokens: int, hidden: int, *batch: int) -> torch.Tensor:
        rows, cols = self.shape(tokens, hidden)
        if not self.col_major:
            return empty(like, (*batch, rows, cols), self.dtype)
        pitch = align(rows, TMA_ALIGN_BYTES // self.dtype.itemsize)
        return empty(like, (*batch, rows, cols), self.dtype, (*[pitch * cols for _ in batch], 1, pitch))

    def declare(self, name: str, tokens: Any, hidden: int, *batch: Any) -> Any:
        """The annotation of such a parameter."""
        pitch = T.dynamic(f"{name}_pitch", "int64")
        outer = [T.dynamic(f"{name}_batch_stride", "int64") for _ in batch]
        strides = (*outer, 1, pitch) if self.col_major else (*outer, pitch, 1)
        return T.StridedTensor((*batch, *self.shape(tokens, hidden)), strides, T.dtype(self.dtype))

    def place(self, m: Any, k: Any) -> tuple[Any, Any, Any]:
        """The word and the byte of a packed scale."""
        if self.packed_axis == 0:
            return m // SCALES_PER_WORD, k, m % SCALES_PER_WORD
        return m, k // SCALES_PER_WORD, k % SCALES_PER_WORD

    def read(self, sf: Any, row: Any, col: Any, *batch: Any) -> Any:
        """The float32 scale of the element at `row` and `col`."""
        m, k = row // self.block[0], col // self.block[1]
        if self.packed_axis is None:
            return T.float32(sf[*batch, m, k])
        return power_of_two(bytes_of(sf)[*batch, *self.place(m, k)])


scale_layout = functools.cache(ScaleLayout)


def bytes_of(words: Any) -> Any:
    return T.view(words, (*words.shape, SCALES_PER_WORD), T.uint8)


def power_of_two(biased_exponent: Any) -> Any:
    return T.reinterpret(T.int32(biased_exponent) << 23, T.float32)


def exponent_of(scale: Any) -> Any:
    """The biased exponent of a float32 that is not negative."""
    return T.reinterpret(scale, T.int32) >> 23


@T.macro
def write_scale(
    layout: ScaleLayout, sf: Any, at: Sequence[Any], m: Any, k: Any, hidden: int, scale: Any
) -> None:
    """Store scale `[m, k]`. The last one of a row also clears the spare bytes of its word."""
    count = ceil_div(hidden, layout.block[1])
    if layout.packed_axis is None:
        sf[*at, m, k] = scale
    else:
        bytes_of(sf)[*at, *layout.place(m, k)] = exponent_of(scale) if k < count else 0
    if layout.packed_axis == 1 and count % SCALES_PER_WORD and k == count - 1:
        for spare in T.unroll(count % SCALES_PER_WORD, SCALES_PER_WORD):
            bytes_of(sf)[*at, m, count // SCALES_PER_WORD, spare] = 0


def layout_of(sf: Any, name: str, block: tuple[int, int], rank: int = 2) -> ScaleLayout:
    """The layout that a given tensor of scales has."""
    shape_of(sf, name, rank)
    dtype_among(sf.dtype, name, (torch.float32, E4M3, torch.int32))
    down, across = sf.stride()[-2:]
    return scale_layout(block, sf.dtype, bool(down == 1 and across != 1))


def block_of(block_size: Any, name: str) -> tuple[int, int]:
    rows, cols = pair(block_size, name)
    positive(rows, name)
    positive(cols, name)
    return rows, cols


def block_side(length: Any, name: str) -> int:
    if type(length) is not int or length not in (16, 32, 64, 128):
        reject(name, "a block length of 16, 32, 64 or 128", length)
    return length


def open_quantized(x: Any, block: tuple[int, int]) -> tuple[torch.Tensor, Any, ScaleLayout, int, int]:
    """The data, scales, scale layout, token count and hidden size of the argument `x`."""
    data, sf = pair(x, "x")
    tokens, width = shape_of(data, "x", 2)
    dtype_among(data.dtype, "x", (E4M3, *PACKED_E2M1))
    return data, sf, layout_of(sf, "x_sf", block), tokens, width if data.dtype is E4M3 else 2 * width


def open_input(
    x: Any, block: tuple[int, int] | None
) -> tuple[torch.Tensor, Any, ScaleLayout | None, int, int]:
    """`open_quantized`; or without a block, the same for a plain matrix."""
    if block is not None:
        return open_quantized(x, block)
    tokens, hidden = shape_of(x, "x", 2)
    return x, None, None, tokens, hidden


@dataclass(frozen=True, eq=False)
class Format:
    """How to quantise. `floor` is the least magnitude that a scale is computed from."""

    stored: torch.dtype
    scales: ScaleLayout
    round_sf: bool
    floor: float

    @property
    def element(self) -> Any:
        return element_type(self.stored)

    def allocate(self, like: torch.Tensor, tokens: int, hidden: int, *batch: int) -> torch.Tensor:
        """A tensor for the data."""
        return empty(like, (*batch, tokens, hidden if self.stored is E4M3 else hidden // 2), self.stored)

    def results(
        self, like: torch.Tensor, tokens: int, hidden: int, *batch: int, out: Any = None
    ) -> QuantTensor:
        """The pair `out`, with new tensors for the data and scales that it lacks."""
        data, sf = (None, None) if out is None else pair(out, "out")
        data = self.allocate(like, tokens, hidden, *batch) if data is None else data
        return data, self.scales.allocate(like, tokens, hidden, *batch) if sf is None else sf

    def check_width(self, hidden: int) -> None:
        if self.stored is not E4M3 and hidden % 2:
            reject("x", "an even hidden size, since a byte holds two e2m1 values", hidden)


@functools.cache
def _format(fmt: str, block: tuple[int, int], floor: float, *options: bool) -> Format:
    col_major, round_sf, packed, e4m3_scales = map(bool, options)
    if packed and not round_sf:
        reject("round_sf", "True, since use_packed_ue8m0 stores only exponents", round_sf)
    if round_sf and e4m3_scales:
        reject("use_e4m3_sf", "False, since round_sf is set", e4m3_scales)
    dtype = torch.int32 if packed else E4M3 if e4m3_scales else torch.float32
    return Format(str_to_dtype(fmt), scale_layout(block, dtype, col_major), round_sf, floor)


def format_of(
    fmt: str, block: tuple[int, int], col_major: bool, round_sf: bool, packed: bool, e4m3_scales: bool = False
) -> Format:
    floor = config.get_amax_clamp_for_quant(fmt, e4m3_scales)
    return _format(fmt, block, floor, col_major, round_sf, packed, e4m3_scales)


def fused_format(fmt: str, num_per_channels: int, *options: bool) -> Format:
    """The format of a quantisation that follows another operation."""
    one_of(fmt, "fmt", ("e4m3",))
    positive(num_per_channels, "num_per_channels", LARGEST_GROUP)
    return format_of(fmt, (1, num_per_channels), *options)
