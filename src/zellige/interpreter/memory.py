"""Storage for the interpreter: the caller's memory, and on-chip buffers that know what was never written."""

from __future__ import annotations

from collections.abc import Sequence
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


class Storage:
    """Bytes that any number of views share. Offsets count elements of the view's type from byte 0."""

    def __init__(self, data: Array, taint: Array | None = None, unit_bits: int = 8) -> None:
        self.data = data
        self.taint, self.unit_bits = taint, unit_bits
        """One mark for each `unit_bits`, the width of the narrowest view."""

    @classmethod
    def uninitialised(cls, size_bytes: int, unit_bits: int, mark: int) -> Storage:
        marks = np.full(size_bytes * 8 // unit_bits, mark, np.uint16)
        return cls(np.zeros(size_bytes, np.uint8), marks, unit_bits)

    def capacity(self, dtype: DType) -> int:
        return len(self.data) * 8 // dtype.bits

    def elements(self, dtype: DType) -> Array:
        return self.data[: len(self.data) // dtype.bytes * dtype.bytes].view(scalars.numpy_type(dtype))

    def read(self, dtype: DType, offsets: Array) -> Array:
        if dtype.bits == 4:
            return scalars.from_bits(self.data[offsets >> 1] >> (offsets % 2 * 4).astype(np.uint8), dtype)
        return self.elements(dtype).take(offsets)

    def write(self, dtype: DType, offsets: Array, values: Array) -> None:
        if dtype.bits > 4:
            self.elements(dtype)[offsets] = values
            return
        for half in (0, 1):
            chosen = offsets % 2 == half
            targets = offsets[chosen] >> 1
            kept = self.data[targets] & (0x0F if half else 0xF0)
            self.data[targets] = kept | scalars.bits_of(values[chosen]) << 4 * half

    def read_taint(self, dtype: DType, offsets: Array) -> Taint:
        if self.taint is None:
            return None
        units = dtype.bits // self.unit_bits
        marks = self.taint.take(offsets) if units == 1 else self.taint.reshape(-1, units)[offsets].max(-1)
        return marks if marks.any() else None

    def write_taint(self, dtype: DType, offsets: Array, taint: Taint) -> None:
        if self.taint is None:
            return
        units = dtype.bits // self.unit_bits
        if units == 1:
            self.taint[offsets] = 0 if taint is None else taint
        else:
            self.taint.reshape(-1, units)[offsets] = 0 if taint is None else taint[..., None]
