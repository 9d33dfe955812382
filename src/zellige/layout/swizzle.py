"""The shared-memory layout that TMA, wgmma and ldmatrix agree on.

A tile's last axis is cut into panels of 32, 64 or 128 bytes. A panel's rows lie one after another,
and within a row the 16-byte chunks are permuted by an XOR with the row's number, so that the same
chunk of eight neighbouring rows falls into eight different groups of banks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from zellige.ir import Buffer, Expr, arith

CHUNK_BYTES = 16
BANK_ROW_BYTES = 128
PATTERN_ROWS = 8


@dataclass(frozen=True)
class Swizzle:
    panel_bytes: int
    rows_per_thread: int = 0
    """If set, the number of such a run of rows joins the XOR. TMA and wgmma cannot follow that."""

    @staticmethod
    def widest_for(buffer: Buffer, limit_bytes: int = BANK_ROW_BYTES) -> Swizzle | None:
        """The widest panels that tile the buffer's rows and divide `limit_bytes`."""
        shape = buffer.static_shape
        if len(shape) < 2 or shape[-2] % PATTERN_ROWS or buffer.dtype.bits < 8:
            return None
        row_bytes = shape[-1] * buffer.dtype.bytes
        fitting = (width for width in (128, 64, 32) if row_bytes % width == 0 and limit_bytes % width == 0)
        return next(map(Swizzle, fitting), None)

    @property
    def align_bytes(self) -> int:
        return self.panel_bytes * PATTERN_ROWS

    def panel_elems(self, buffer: Buffer) -> int:
        return self.panel_bytes // buffer.dtype.bytes

    def row_start(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        """The offset of the panel row that holds the element."""
        panel = self.panel_elems(buffer)
        outer, number = arith.dot(indices[:-2], buffer.strides[:-2]), arith.floordiv(indices[-1], panel)
        return arith.combine(((outer, 1), (number, buffer.static_shape[-2] * panel), (indices[-2], panel)))

    def unpermuted_offset(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        """What an instruction that applies the XOR itself takes as the element's offset."""
        within = arith.floormod(indices[-1], self.panel_elems(buffer))
        return arith.add(self.row_start(buffer, indices), within)

    def offset(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        chunk, chunks = CHUNK_BYTES // buffer.dtype.bytes, self.panel_bytes // CHUNK_BYTES
        bank_row = arith.floordiv(indices[-2], BANK_ROW_BYTES // self.panel_bytes)
        number, within = arith.floordiv(indices[-1], chunk), arith.floormod(indices[-1], chunk)
        if self.rows_per_thread:
            bank_row = arith.xor(bank_row, arith.floordiv(indices[-2], self.rows_per_thread))
        permuted = arith.xor(arith.floormod(number, chunks), arith.floormod(bank_row, chunks))
        return arith.combine(((self.row_start(buffer, indices), 1), (permuted, chunk), (within, 1)))
