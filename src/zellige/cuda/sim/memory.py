"""Shared and global memory: bounds, alignment, order and definedness of each access.

An access moves one word of 4 to 128 bits. Shared memory has a second array of the same layout, in
which the bits that hold no defined value are set.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from zellige.cuda.sim.ordering import Access, Actors, Shadow, is_stale
from zellige.errors import ExecutionError
from zellige.interpreter import collectives
from zellige.interpreter.memory import WORDS, gather, host_bytes, scatter
from zellige.interpreter.scalars import Array, numpy_type
from zellige.ir import Buffer, Call

if TYPE_CHECKING:
    from zellige.cuda.sim.machine import Machine

WIDEST_ACCESS_BYTES = 16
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


class Memory:
    """The shared memory of a batch of blocks, or one tensor."""

    def __init__(self, data: Array, unit_bits: int | None, block_bytes: int = 0) -> None:
        """`unit_bits` is the width of the narrowest access, or None if nothing writes."""
        self.data, self.block_bytes = data, block_bytes
        self.unit_bits = unit_bits or 8
        self.shadow = Shadow(8 * len(data) // unit_bits, not block_bytes) if unit_bits else None
        self.undefined = data.copy() if block_bytes else None
        self.places: dict[Buffer, tuple[int, int, int]] = {}
        """For each root, the bit at which its element 0 lies, its first bit and its end."""

    def attach(self, machine: Machine) -> None:
        """A tensor serves one batch after another."""
        self.machine = machine
        if self.shadow is not None:
            self.shadow.attach(machine.clocks)

    def offsets_bits(self, buffer: Buffer, indices: Array) -> Array:
        return indices * buffer.dtype.bits + self.places[buffer.root][0]

    def access(self, buffer: Buffer, offsets: Array, bits: int, actors: Actors, verb: str) -> Access:
        """Words at offsets in bits, which must be in range and aligned."""
        machine, lanes = self.machine, actors.lanes
        origin, first, end = self.places[buffer.root]
        extent = int(offsets.min()), int(offsets.max()) + bits
        if extent[0] < first or extent[1] > end:
            bad = (offsets < first) | (offsets + bits > end)
            capacity = (end - origin) // buffer.dtype.bits
            cause = f"is out of range: the {buffer.scope} buffer has {capacity} elements"
        elif np.bitwise_or.reduce(offsets, None) % bits:
            bad, cause = offsets % bits != 0, f"is not aligned to its {bits // 8} bytes"
        else:
            is_counted = verb in ("read", "write") and offsets.ndim == 1 and not actors.needs_proxy_fence
            if is_counted and machine.traffic is not None:
                warps, threads = machine.clocks.warp_of[lanes], machine.clocks.thread_of[lanes]
                machine.traffic.count(machine.stmt.span, buffer, offsets // 8, -(-bits // 8), warps, threads)
            if self.block_bytes and len(machine.coordinates) > 1:
                own = machine.home_of[lanes[(0,) * (lanes.ndim - offsets.ndim)]]  # Warps that read alike.
                block = own if actors.ranks is None else own - own % machine.ranks + actors.ranks
                offsets = offsets + block * (8 * self.block_bytes)
            rows, number = offsets >> bits.bit_length() - 1, machine.plan.numbers.get(buffer.root, 0)
            time = machine.clocks.tick((machine.stmt, buffer)) if self.shadow and verb != "use" else 0
            return Access(buffer, number, actors, rows, bits // self.unit_bits, extent, time)
        bad, offsets, lanes = np.broadcast_arrays(bad, offsets, lanes)
        position = np.argmax(bad)
        element = (offsets.flat[position] - origin) // buffer.dtype.bits
        raise machine.fault(f"the {verb} of {buffer.name}[{element}] {cause}", lanes.flat[position])

    def read(self, buffer: Buffer, offsets: Array, bits: int, actors: Actors) -> Marked:
        access = self.access(buffer, offsets, bits, actors, "read")
        words = gather(self.data, access.rows, bits)
        if self.shadow is None:
            return words, None
        stamps = self.shadow.read(access)
        if self.undefined is None:
            self.machine.rivals.touch(self, access, "reads")
            return words, None
        undefined = gather(self.undefined, access.rows, bits)
        if (stale := is_stale(stamps, access)).any():
            self.machine.note_undefined(buffer)
            stale = np.broadcast_to(stale, (*access.rows.shape, access.width))
            marks = np.packbits(np.repeat(stale, self.unit_bits, -1), -1, bitorder="little")
            undefined = as_words(as_bytes(undefined) | marks)
        return words, undefined if as_bytes(undefined).any() else None

    def write(
        self, buffer: Buffer, offsets: Array, bits: int, actors: Actors, words: Array, undefined: Array = None
    ) -> None:
        assert self.shadow is not None
        access = self.access(buffer, offsets, bits, actors, "write")
        is_undefined = np.False_ if undefined is None else as_bytes(undefined).any(-1)
        if self.undefined is None:
            self.machine.require_defined(is_undefined, actors.lanes, f"is written to {buffer.name}")
        else:
            marks = np.zeros((), WORDS[bits]) if undefined is None else undefined
            scatter(self.undefined, access.rows, bits, marks)

        def unchanged() -> Array:
            return gather(self.data, access.rows, bits) == words

        self.shadow.write(access, unchanged)
        was_there = self.undefined is None and unchanged()
        scatter(self.data, access.rows, bits, words)
        survived = unchanged()
        if self.undefined is None:
            self.machine.rivals.touch(self, access, "writes", (was_there, survived))
        if not survived.all():
            self.shadow.require_agreement(access, ~(survived | is_undefined))

    def update(self, buffer: Buffer, offsets: Array, actors: Actors, call: Call, *values: Array) -> Marked:
        """An atomic operation. Returns the old values, and the lanes on which they are undefined, if any."""
        assert self.shadow is not None
        dtype, bits, op = buffer.dtype, buffer.dtype.bits, call.attrs["op"]
        access, undefined = self.access(buffer, offsets, bits, actors, "atomic update"), np.False_
        if self.undefined is None:
            self.machine.rivals.update(self, access, call)
        stamps = self.shadow.write(access, None)
        if self.undefined is not None:
            undefined = is_stale(stamps, access).any(-1) | (gather(self.undefined, access.rows, bits) != 0)
            scatter(self.undefined, access.rows, bits, filled(undefined & (op != "exchange"), bits))
            if undefined.any():
                self.machine.note_undefined(buffer)
        old = collectives.apply_atomic(op, dtype, self.data.view(numpy_type(dtype)), access.rows, *values)
        return old, undefined if undefined.any() else None


def tensor_memory(root: Buffer, address: int, reach: tuple[int, int], unit_bits: int | None) -> Memory:
    """`reach` has the offsets of the tensor's lowest byte and of its end."""
    lowest, end = reach
    # Starting at an aligned address makes offsets as aligned as the addresses that they stand for.
    base = (address + lowest) // WIDEST_ACCESS_BYTES * WIDEST_ACCESS_BYTES
    memory = Memory(host_bytes(base, round_up(address + end - base) if end else 0), unit_bits)
    origin = address - base
    memory.places[root] = 8 * origin, 8 * (origin + lowest), 8 * (origin + end)
    return memory


def shared_memory(machine: Machine) -> Memory:
    plan, program = machine.plan, machine.plan.program
    block_bytes = round_up(max(program.shared_bytes, 1))
    data = np.full(block_bytes * len(machine.coordinates), GARBAGE, np.uint8)
    memory = Memory(data, plan.shared_unit_bits, block_bytes)
    for root, offset in program.shared_offsets.items():
        if offset + root.size_bytes > program.shared_bytes:
            raise ExecutionError(f"{root.name} ends outside the block's shared memory", root.span)
        memory.places[root] = 8 * offset, 8 * offset, 8 * (offset + root.size_bytes)
    return memory
