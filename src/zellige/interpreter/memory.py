"""Storage for the interpreter: the caller's memory, and on-chip buffers that know what was never written."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from zellige.dtypes import DType
from zellige.interpreter import scalars
from zellige.interpreter.scalars import Array

Taint = Any
"""None, or integers that name the uninitialised source of each value, with 0 where there is none."""


def host_bytes(address: int, size_bytes: int) -> Array:
    """The caller's memory as an array, without a copy."""
    if not size_bytes:
        return np.zeros(0, np.uint8)
    interface = {"version": 3, "typestr": "|u1", "shape": (size_bytes,), "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def byte_range(dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The offsets of a tensor's lowest byte and of the byte after its highest."""
    if any(extent <= 0 for extent in shape):
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    lowest, highest = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return lowest * dtype.bits // 8, -(-(highest + 1) * dtype.bits // 8)


WORDS = {4: np.dtype("u1"), 128: np.dtype("V16"), **{8 * n: np.dtype(f"u{n}") for n in (1, 2, 4, 8)}}
"""For each width in bits, the type that holds a word of it."""


def gather(data: Array, rows: Array, bits: int) -> Array:
    """The words at `rows`, where the bytes `data` are taken `bits` at a time."""
    if bits == 4:
        return data.take(rows >> 1) >> ((rows & 1) * 4).astype(np.uint8) & 0xF
    return data.view(WORDS[bits]).take(rows)


def scatter(data: Array, rows: Array, bits: int, words: Array) -> None:
    if bits > 4:
        data.view(WORDS[bits])[rows] = words
        return
    for half in (0, 1):
        chosen = rows & 1 == half
        targets = rows[chosen] >> 1
        nibbles = np.broadcast_to(words, rows.shape)[chosen] & 0xF
        data[targets] = data[targets] & (0x0F if half else 0xF0) | nibbles << 4 * half


@dataclass(eq=False)
class Storage:
    """Bytes that any number of views share. Offsets count elements of the view's type from byte 0."""

    data: Array
    taint: Taint = None
    """One mark for each `unit_bits`, the width of the narrowest view."""
    unit_bits: int = 8

    def _whole(self, dtype: DType) -> Array:
        return self.data[: len(self.data) // dtype.bytes * dtype.bytes]

    def elements(self, dtype: DType) -> Array:
        return self._whole(dtype).view(scalars.numpy_type(dtype))

    def read(self, dtype: DType, offsets: Array) -> Array:
        return scalars.from_bits(gather(self._whole(dtype), offsets, dtype.bits), dtype)

    def write(self, dtype: DType, offsets: Array, values: Array) -> None:
        scatter(self._whole(dtype), offsets, dtype.bits, scalars.bits_of(values))

    def read_taint(self, dtype: DType, offsets: Array) -> Taint:
        if self.taint is None:
            return None
        marks = self.taint.reshape(-1, dtype.bits // self.unit_bits).take(offsets, 0)
        return marks.max(-1) if marks.any() else None

    def write_taint(self, dtype: DType, offsets: Array, taint: Taint) -> None:
        if self.taint is not None:
            marks = 0 if taint is None else taint[..., None]
            self.taint.reshape(-1, dtype.bits // self.unit_bits)[offsets] = marks
