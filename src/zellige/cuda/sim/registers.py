"""Local buffers: a row of bytes for each lane, with a record of which bits are undefined."""

import numpy as np

from zellige.cuda.isa import WARP
from zellige.cuda.sim import findings
from zellige.cuda.sim.groups import Group, varies
from zellige.cuda.sim.memory import GARBAGE, WORDS, Marked, filled, round_up
from zellige.interpreter.scalars import Array, bits_of, from_bits, numpy_type
from zellige.ir import Buffer

_UNFENCED = -1


class RegisterFile:
    def __init__(self, root: Buffer, lanes: int, feeds_wgmma: bool) -> None:
        self.root, self.size_bytes = root, root.size_bytes
        self.data = np.full((lanes, round_up(self.size_bytes)), GARBAGE, np.uint8)
        self.undefined = self.data.copy()
        self.claims = np.full((lanes, self.data.shape[1] // 4), _UNFENCED, np.int32) if feeds_wgmma else None
        """For each register, the time of the wgmma that last used it; or whether it needs a wgmma_fence."""
        self._typed: dict[Buffer, Array] = {}

    def _elements(self, buffer: Buffer) -> Array:
        if (elements := self._typed.get(buffer)) is None:
            elements = self._typed[buffer] = self.data.view(numpy_type(buffer.dtype))
        return elements

    def _is_plain(self, group: Group, index: Array, bits: int) -> bool:
        return type(index) is int and (index, bits) in group.plain_registers.get(self, ())

    def _set_plain(self, group: Group, index: Array, bits: int) -> None:
        if type(index) is int and group.is_task and bits > 4:
            group.plain_registers.setdefault(self, set()).add((index, bits))

    def _require_inside(self, group: Group, buffer: Buffer, first: Array, count: int) -> None:
        capacity = 8 * self.size_bytes // buffer.dtype.bits
        bad = (first < 0) | (first + count > capacity)
        if bad.any() if varies(bad) else bad:
            position = np.argmax(bad)
            element = f"{buffer.name}[{group.spread(first)[position]}]"
            message = f"{element} is out of range: a thread has {capacity} elements of it"
            raise group.machine.fault(message, group.lanes[position])

    def _touch(self, group: Group, rows: Array, registers: Array) -> None:
        """An ordinary access to 32-bit registers that wgmma also uses."""
        assert self.claims is not None
        machine, claims = group.machine, self.claims[rows, registers].reshape(group.size, -1)
        if claims.max() > 0:
            clocks = machine.clocks
            finished = clocks.known[group.warps, clocks.first_wgmma + group.threads // WARP]
            if (in_flight := claims.max(1) > finished).any():
                position = np.argmax(in_flight)
                time = int(claims[position].max())
                raise findings.in_flight(machine, self.root, group.lanes[position], time)
        self.claims[rows, registers] = _UNFENCED

    def _element(self, group: Group, buffer: Buffer, index: Array) -> tuple[Array, Array]:
        """Where an element lies among the words of its width, or among the bytes for float4."""
        self._require_inside(group, buffer, index, 1)
        rows, bits = group.lanes if varies(index) else group.rows, buffer.dtype.bits
        if self.claims is not None:
            self._touch(group, rows, index * bits // 32)
        return rows, index >> 1 if bits == 4 else index

    def load(self, group: Group, buffer: Buffer, index: Array) -> Array:
        bits = buffer.dtype.bits
        if self._is_plain(group, index, bits):
            return self._elements(buffer)[group.rows, index].copy()
        key = self._element(group, buffer, index)
        words, undefined = (array.view(WORDS[bits])[key] for array in (self.data, self.undefined))
        if bits == 4:
            shift = np.asarray(index % 2 * 4, np.uint8)
            words, undefined = words >> shift, undefined >> shift & 0xF
        if undefined.any():
            group.add_undefined(undefined != 0)
            group.machine.note_undefined(buffer)
            if buffer.dtype.kind == "bool":
                return words != 0
        else:
            self._set_plain(group, index, bits)
        return from_bits(words.copy(), buffer.dtype)

    def store(self, group: Group, buffer: Buffer, index: Array, value: Array, undefined: Array) -> None:
        bits = buffer.dtype.bits
        if undefined is None and self._is_plain(group, index, bits):
            self._elements(buffer)[group.rows, index] = value
            return
        key = self._element(group, buffer, index)
        marks = np.uint8(0) if undefined is None else filled(undefined, bits)
        for array, words in ((self.data, bits_of(np.asarray(value))), (self.undefined, marks)):
            if bits == 4:
                shift = np.asarray(index % 2 * 4, np.uint8)
                array[key] = array[key] & (0xF0 >> shift) | (words & 0xF) << shift
            else:
                array.view(WORDS[bits])[key] = words
        if undefined is None:
            self._set_plain(group, index, bits)
        else:
            group.plain_registers.pop(self, None)

    def _span(
        self, group: Group, buffer: Buffer, first: Array, count: int, by_wgmma: bool
    ) -> tuple[Array, Array]:
        self._require_inside(group, buffer, first, count)
        bits = buffer.dtype.bits
        start, size = first * bits // 8, count * bits // 8
        if varies(misaligned := first * bits % min(count * bits, 32)) or misaligned:
            if varies(first) and (first == first[0]).all():
                return self._span(group, buffer, int(first[0]), count, by_wgmma)
            if np.any(misaligned):
                message = f"a vector of {buffer.name} starts inside a register"
                raise group.machine.fault(message, group.lanes[0])
        if varies(first):
            rows, columns = group.lanes[:, None], start[:, None] + np.arange(size)
            registers = columns // 4
        else:
            rows, columns = group.rows, slice(start, start + size)
            registers = slice(start // 4, -(-(start + size) // 4))
        if self.claims is None:
            return rows, columns
        if not by_wgmma:
            self._touch(group, rows, registers)
            return rows, columns
        if (unfenced := self.claims[rows, registers] == _UNFENCED).any():
            message = f"a wgmma uses {buffer.name} with no wgmma_fence since its last ordinary access"
            raise group.machine.fault(message, group.lanes[np.argmax(unfenced.any(1))])
        group.plain_registers.pop(self, None)
        return rows, columns

    def read(self, group: Group, buffer: Buffer, first: Array, count: int, by_wgmma: bool) -> Marked:
        """The bytes of `count` elements on each lane, and their undefined bits if there are any."""
        key = self._span(group, buffer, first, count, by_wgmma)
        undefined = self.undefined[key]
        if not undefined.any():
            return self.data[key].copy(), None
        if not by_wgmma:
            group.machine.note_undefined(buffer)
        return self.data[key].copy(), undefined.copy()

    def write(
        self, group: Group, buffer: Buffer, first: Array, data: Array, undefined: Array, by_wgmma: bool
    ) -> None:
        bits = buffer.dtype.bits
        count = 8 * data.shape[1] // bits
        key = self._span(group, buffer, first, count, by_wgmma)
        self.data[key], self.undefined[key] = data, 0 if undefined is None else undefined
        if undefined is not None:
            group.plain_registers.pop(self, None)
        elif type(first) is int and group.is_task and bits > 4 and not by_wgmma:
            group.plain_registers.setdefault(self, set()).update((first + i, bits) for i in range(count))

    def claim(self, group: Group, buffer: Buffer, first: int, count: int, time: int) -> None:
        """Hand registers to the wgmma of that time."""
        assert self.claims is not None
        bits = buffer.dtype.bits
        self.claims[group.rows, first * bits // 32 : (first + count) * bits // 32] = time

    def fence(self, group: Group) -> None:
        if self.claims is not None:
            self.claims[group.rows] = np.maximum(self.claims[group.rows], 0)
            group.plain_registers.pop(self, None)
