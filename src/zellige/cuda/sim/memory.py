"""Shared and global memory: bounds, alignment, order and definedness of each access.

An access moves one word of 4 to 128 bits. Shared memory has a second array of the same layout, in
which the bits that hold no defined value are set.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from zellige.cuda.sim import findings
from zellige.cuda.sim.ordering import Actors, Extent, Shadow
from zellige.errors import ExecutionError
from zellige.interpreter import collectives
from zellige.interpreter.memory import byte_range, host_bytes
from zellige.interpreter.scalars import Array, numpy_type
from zellige.ir import Buffer, Call

if TYPE_CHECKING:
    from zellige.cuda.sim.machine import Machine

WIDEST_ACCESS_BYTES = 16
WORDS = {4: np.dtype("u1"), 128: np.dtype("V16"), **{8 * n: np.dtype(f"u{n}") for n in (1, 2, 4, 8)}}
GARBAGE = 0xFF
"""The bytes of memory that was never written: NaN as a float, and -1 as an index."""
ATOMIC_ADD = Call("atomic", (), {"op": "add"})
Marked = tuple[Array, Array]
"""Words or bytes, and their undefined bits or None."""


def arranged(arrange: Callable[[Array], Array], pair: Marked) -> Marked:
    return arrange(pair[0]), None if pair[1] is None else arrange(pair[1])


def round_up(size_bytes: int) -> int:
    return -(-size_bytes // WIDEST_ACCESS_BYTES) * WIDEST_ACCESS_BYTES


def as_bytes(words: Array) -> Array:
    """Words with an axis added for their bytes."""
    return words[..., None].view(np.uint8)


def as_words(data: Array) -> Array:
    return data.view(WORDS[8 * data.shape[-1]])[..., 0]


def filled(where: Array, bits: int) -> Array:
    """Words that have every bit set `where` and none elsewhere."""
    return np.where(where, WORDS[bits].type((1 << bits) - 1), WORDS[bits].type(0))


def _gather(data: Array, rows: Array, bits: int) -> Array:
    if bits == 4:
        return data[rows >> 1] >> ((rows & 1) * 4).astype(np.uint8) & 0xF
    return data.view(WORDS[bits]).take(rows)


def _scatter(data: Array, rows: Array, bits: int, words: Array) -> None:
    if bits > 4:
        data.view(WORDS[bits])[rows] = words
        return
    for half in (0, 1):
        chosen = rows & 1 == half
        targets = rows[chosen] >> 1
        nibbles = np.broadcast_to(words, rows.shape)[chosen] & 0xF
        data[targets] = data[targets] & (0x0F if half else 0xF0) | nibbles << 4 * half


class Memory:
    """The shared memory of a batch of blocks, or one tensor."""

    def __init__(self, data: Array, unit_bits: int | None, block_bytes: int = 0) -> None:
        """`unit_bits` is the width of the narrowest access, or None if nothing writes."""
        self.data, self.block_bytes = data, block_bytes
        self.unit_bits = unit_bits or 8
        self.shadow = Shadow(8 * len(data) // unit_bits, not block_bytes) if unit_bits else None
        self.undefined = np.zeros_like(data) if block_bytes else None
        self.places: dict[Buffer, tuple[int, int, int]] = {}
        """For each root, the bit at which its element 0 lies, its first bit and its end."""

    @classmethod
    def of_tensor(
        cls, root: Buffer, address: int, shape: list[int], strides: list[int], unit_bits: int | None
    ) -> Memory:
        lowest, end = byte_range(root.dtype, shape, strides)
        # Starting at an aligned address makes offsets as aligned as the addresses that they stand for.
        base = (address + lowest) // WIDEST_ACCESS_BYTES * WIDEST_ACCESS_BYTES
        memory = cls(host_bytes(base, round_up(address + end - base) if end else 0), unit_bits)
        origin = address - base
        memory.places[root] = 8 * origin, 8 * (origin + lowest), 8 * (origin + end)
        return memory

    def attach(self, machine: Machine) -> None:
        """A tensor serves one batch after another."""
        self.machine = machine
        if self.shadow is not None:
            self.shadow.attach(machine.clocks)

    def offsets_bits(self, buffer: Buffer, indices: Array) -> Array:
        return indices * buffer.dtype.bits + self.places[buffer.root][0]

    def locate(
        self, buffer: Buffer, offsets: Array, bits: int, lanes: Array, verb: str, ranks: Array = None
    ) -> tuple[Array, Extent]:
        """The rows of words at offsets in bits, and their extent."""
        machine = self.machine
        origin, first, end = self.places[buffer.root]
        extent = int(offsets.min()), int(offsets.max()) + bits
        if extent[0] < first or extent[1] > end:
            bad = (offsets < first) | (offsets + bits > end)
            capacity = (end - origin) // buffer.dtype.bits
            cause = f"is out of range: the {buffer.scope} buffer has {capacity} elements"
        elif np.bitwise_or.reduce(offsets, None) % bits:
            bad, cause = offsets % bits != 0, f"is not aligned to its {bits // 8} bytes"
        else:
            if self.block_bytes and len(machine.coordinates) > 1:
                own = machine.home_of[lanes[(0,) * (lanes.ndim - offsets.ndim)]]  # Warps that read alike.
                block = own if ranks is None else own - own % machine.ranks + ranks
                offsets = offsets + block * (8 * self.block_bytes)
            return offsets >> bits.bit_length() - 1, extent
        bad, offsets, lanes = np.broadcast_arrays(bad, offsets, lanes)
        position = np.argmax(bad)
        element = (offsets.flat[position] - origin) // buffer.dtype.bits
        raise machine.fault(f"the {verb} of {buffer.name}[{element}] {cause}", lanes.flat[position])

    def read(self, buffer: Buffer, offsets: Array, bits: int, actors: Actors) -> Marked:
        """The words at offsets in bits, and their undefined bits if there are any."""
        machine = self.machine
        rows, extent = self.locate(buffer, offsets, bits, actors.lanes, "read")
        machine.count_traffic(buffer, offsets, bits, actors)
        words = _gather(self.data, rows, bits)
        if self.shadow is None:
            return words, None
        machine.clocks.tick((machine.stmt, buffer))
        width = bits // self.unit_bits
        stale = self.shadow.read(rows, width, actors, extent, machine.plan.numbers[buffer.root])
        if self.undefined is None:
            machine.rivals.touch(self, buffer, rows, width, actors.lanes, "reads")
            return words, None
        undefined = _gather(self.undefined, rows, bits)
        if stale.any():
            machine.note_undefined(buffer)
            stale = np.broadcast_to(stale, (*rows.shape, width))
            undefined = as_words(as_bytes(undefined) | self._bits_of_units(stale))
        return words, undefined if as_bytes(undefined).any() else None

    def _bits_of_units(self, units: Array) -> Array:
        if self.unit_bits > 4:
            return np.repeat(filled(units, 8), self.unit_bits // 8, -1)
        nibbles = filled(units, 4)
        return nibbles if units.shape[-1] == 1 else nibbles[..., ::2] | nibbles[..., 1::2] << 4

    def write(
        self, buffer: Buffer, offsets: Array, bits: int, actors: Actors, words: Array, undefined: Array
    ) -> None:
        assert self.shadow is not None
        machine = self.machine
        rows, extent = self.locate(buffer, offsets, bits, actors.lanes, "write", actors.ranks)
        machine.count_traffic(buffer, offsets, bits, actors)
        if self.undefined is not None:
            marks = np.zeros((), WORDS[bits]) if undefined is None else undefined
            _scatter(self.undefined, rows, bits, marks)
        elif undefined is not None:
            use = f"is written to {buffer.name}"
            findings.require_defined(machine, as_bytes(undefined).any(-1), actors.lanes, use)
        machine.clocks.tick((machine.stmt, buffer))
        width, number = bits // self.unit_bits, machine.plan.numbers[buffer.root]

        def unchanged() -> Array:
            return _gather(self.data, rows, bits) == words

        self.shadow.write(rows, width, actors, extent, number, unchanged)
        was_there = self.undefined is None and unchanged()
        _scatter(self.data, rows, bits, words)
        survived = unchanged()
        if self.undefined is None:
            machine.rivals.touch(self, buffer, rows, width, actors.lanes, "writes", (was_there, survived))
        if not survived.all():
            if undefined is not None:
                survived |= as_bytes(undefined).any(-1)
            self.shadow.require_agreement(rows, width, actors, ~survived)

    def update(self, buffer: Buffer, offsets: Array, actors: Actors, call: Call, *values: Array) -> Marked:
        """An atomic operation. Returns the old values, and the lanes on which they are undefined, if any."""
        assert self.shadow is not None
        machine, dtype, op = self.machine, buffer.dtype, call.attrs["op"]
        rows, extent = self.locate(buffer, offsets, dtype.bits, actors.lanes, "atomic update")
        width, number = dtype.bits // self.unit_bits, machine.plan.numbers[buffer.root]
        machine.clocks.tick((machine.stmt, buffer))
        undefined = None
        if self.undefined is not None:
            stale = self.shadow.written_through_others(rows, width, number).any(-1)
            undefined = stale | (_gather(self.undefined, rows, dtype.bits) != 0)
            _scatter(self.undefined, rows, dtype.bits, filled(undefined & (op != "exchange"), dtype.bits))
            if undefined.any():
                machine.note_undefined(buffer)
        else:
            machine.rivals.update(self, buffer, rows, width, actors.lanes, call)
        self.shadow.write(rows, width, actors, extent, number, None)
        old = collectives.apply_atomic(op, dtype, self.data.view(numpy_type(dtype)), rows, *values)
        return old, undefined if undefined is not None and undefined.any() else None


def shared_memory(machine: Machine) -> Memory:
    plan, program = machine.plan, machine.plan.program
    block_bytes = round_up(max(program.shared_bytes, 1))
    data = np.full(block_bytes * len(machine.coordinates), GARBAGE, np.uint8)
    memory = Memory(data, plan.shared_unit_bits, block_bytes)
    assert memory.undefined is not None
    memory.undefined[:] = GARBAGE
    for root, offset in program.shared_offsets.items():
        if offset + root.size_bytes > program.shared_bytes:
            raise ExecutionError(f"{root.name} ends outside the block's shared memory", root.span)
        memory.places[root] = 8 * offset, 8 * offset, 8 * (offset + root.size_bytes)
    return memory
