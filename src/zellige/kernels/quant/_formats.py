"""What a quantised tensor is made of: its element type, its scale rule and the layout of its scales."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels import config
from zellige.kernels._calls import TOKENS, Form
from zellige.kernels._checks import PLAIN_FLOATS, not_empty, one_of, pair, positive, reject
from zellige.kernels._macros import strided
from zellige.kernels.utils import align, ceil_div

SCALES_PER_WORD = 4
TMA_ALIGN_BYTES = 16
LARGEST_GROUP = 8192
E4M3 = torch.float8_e4m3fn
PACKED_E2M1 = (torch.int8, torch.uint8)


def bytes_of(words: Any) -> Any:
    return T.view(words, (*words.shape, SCALES_PER_WORD), T.uint8)


def power_of_two(biased_exponent: Any) -> Any:
    return T.reinterpret(T.int32(biased_exponent) << 23, T.float32)


def exponent_of(scale: Any) -> Any:
    """The biased exponent of a float32 that is not negative."""
    return T.reinterpret(scale, T.int32) >> 23


class Scales(NamedTuple):
    """A tensor with one scale for each `block` of elements. int32 words hold four exponent bytes each."""

    sf: Any
    block: tuple[int, int]

    @property
    def packed_axis(self) -> int | None:
        return None if self.sf.dtype != T.int32 else 0 if self.block[1] == 1 else 1

    def place(self, m: Any, k: Any) -> tuple[Any, Any, Any]:
        """The word and the byte of a packed scale."""
        if self.packed_axis == 0:
            return m // SCALES_PER_WORD, k, m % SCALES_PER_WORD
        return m, k // SCALES_PER_WORD, k % SCALES_PER_WORD

    def read(self, row: Any, col: Any, *batch: Any) -> Any:
        """The float32 scale of the element at `row` and `col`."""
        m, k = row // self.block[0], col // self.block[1]
        if self.packed_axis is None:
            return T.float32(self.sf[*batch, m, k])
        return power_of_two(bytes_of(self.sf)[*batch, *self.place(m, k)])

    @T.macro
    def write(self, scales: Any, row0: Any, col0: Any, hidden: int, *batch: Any) -> None:
        """Store those of a tile. The last one of a row also clears the spare bytes of its word."""
        sf, count = self.sf, ceil_div(hidden, self.block[1])
        for i, g in T.Parallel(*scales.shape):
            m, k, scale = row0 // self.block[0] + i, col0 // self.block[1] + g, scales[i, g]
            if self.packed_axis is None:
                sf[*batch, m, k] = scale
            else:
                bytes_of(sf)[*batch, *self.place(m, k)] = exponent_of(scale) if k < count else 0
            if self.packed_axis == 1 and count % SCALES_PER_WORD and k == count - 1:
                for spare in T.unroll(count % SCALES_PER_WORD, SCALES_PER_WORD):
                    bytes_of(sf)[*batch, m, count // SCALES_PER_WORD, spare] = 0


def scales_form(name: str, shape: Sequence[Any], block: tuple[int, int], dtype: Any, col_major: bool) -> Form:
    """For data of that `shape`."""
    (*batch, tokens, hidden), (rows, cols) = shape, block
    if dtype == torch.int32:
        rows, cols = (rows * SCALES_PER_WORD, 1) if cols == 1 else (rows, cols * SCALES_PER_WORD)
    pitch, between = T.dynamic(f"{name}_pitch, {name}_batch_stride", "int64")
    strides = *[between] * len(batch), *((1, pitch) if col_major else (pitch, 1))
    return Form((*batch, ceil_div(tokens, rows), ceil_div(hidden, cols)), dtype, strides)


def _is_col_major(sf: torch.Tensor) -> bool:
    strides = sf.stride()
    return bool(strides[-2] == 1 and strides[-1] != 1)


def layout_of(sf: Any, rank: int) -> tuple[torch.dtype, bool]:
    """The dtype of an argument that holds scales, and whether it is column-major."""
    calls.rank_of(sf, rank)
    return calls.dtype_of(sf, (torch.float32, E4M3, torch.int32)), calls.decided(_is_col_major, sf)


def open_scales(sf: Any, block: tuple[int, int], shape: Sequence[Any]) -> Scales:
    return Scales(calls.declare(sf, scales_form(sf.name, shape, block, *layout_of(sf, len(shape)))), block)


def open_input(x: Any, block: tuple[int, int] | None, dtypes: Any = (E4M3, *PACKED_E2M1)) -> tuple[Any, Any]:
    """The data of the argument `x`, and its `Scales`. Without a block it is a plain matrix, with none."""
    if block is None:
        return calls.declare(x, strided((TOKENS, calls.HIDDEN), PLAIN_FLOATS)), None
    data, sf = calls.items_of(x, "x", "x_sf")
    not_empty("x", width := calls.extent_of(data, 1, 2))
    is_packed = calls.dtype_of(data, dtypes) in PACKED_E2M1
    form = strided((TOKENS, 2 * width), T.float4_e2m1fn) if is_packed else strided((TOKENS, width), E4M3)
    return calls.declare(data, form), open_scales(sf, block, form.shape)


def block_of(block_size: Any, name: str) -> tuple[int, int]:
    rows, cols = pair(block_size, name)
    positive(rows, name)
    positive(cols, name)
    return rows, cols


def block_side(length: Any, name: str) -> int:
    if type(length) is not int or length not in (16, 32, 64, 128):
        reject(name, "a block length of 16, 32, 64 or 128", length)
    return length


class Format(NamedTuple):
    """How to quantise. `floor` is the least magnitude that a scale is computed from."""

    element: Any
    block: tuple[int, int]
    scale_dtype: torch.dtype
    col_major: bool
    round_sf: bool
    floor: float

    def check_width(self, hidden: int) -> None:
        if self.element.bits == 4 and hidden % 2:
            reject("x", "an even hidden size, since a byte holds two e2m1 values", hidden)

    def data(self, shape: Sequence[Any], given: Any = None) -> Any:
        """The result's data, whose rows may lie apart."""
        packed = ((*shape[:-1], shape[-1] // 2), torch.int8) if self.element.bits == 4 else None
        return calls.result("out", strided(shape, self.element), given, packed)

    def scales(self, shape: Sequence[Any], given: Any = None) -> Scales:
        """The result's scales, for data of that `shape`."""
        form, layout = scales_form("out_sf", shape, self.block, self.scale_dtype, self.col_major), None
        if self.col_major:
            *batch, rows, cols = form.shape
            pitch = align(rows, TMA_ALIGN_BYTES // self.scale_dtype.itemsize)
            layout = form.shape, self.scale_dtype, (*[pitch * cols for _ in batch], 1, pitch)
        return Scales(calls.result("out_sf", form, given, layout), self.block)

    def results(self, shape: Sequence[Any], out: Any) -> tuple[Any, Scales]:
        """The pair `out`, with new tensors for the data and scales that it lacks."""
        data, sf = (None, None) if out is None else map(calls.optional, calls.items_of(out, "out", "out_sf"))
        return self.data(shape, data), self.scales(shape, sf)


def _floors() -> tuple[float, ...]:
    return (*config.settings.floors.values(),)


def format_of(
    fmt: str, block: tuple[int, int], col_major: bool, round_sf: bool, packed: bool, e4m3_scales: bool = False
) -> Format:
    calls.decided(_floors)  # One fact for all formats, so that a call looks up one key.
    floor = config.get_amax_clamp_for_quant(fmt, e4m3_scales)
    if packed and not round_sf:
        reject("round_sf", "True, since use_packed_ue8m0 stores only exponents", round_sf)
    if round_sf and e4m3_scales:
        reject("use_e4m3_sf", "False, since round_sf is set", e4m3_scales)
    dtype = torch.int32 if packed else E4M3 if e4m3_scales else torch.float32
    element = T.float8_e4m3fn if fmt == "e4m3" else T.float4_e2m1fn
    return Format(element, block, dtype, col_major, round_sf, floor)


def fused_format(fmt: str, num_per_channels: int, *options: bool) -> Format:
    """The format of a quantisation that follows another operation."""
    one_of(fmt, "fmt", ("e4m3",))
    positive(num_per_channels, "num_per_channels", LARGEST_GROUP)
    return format_of(fmt, (1, num_per_channels), *options)
