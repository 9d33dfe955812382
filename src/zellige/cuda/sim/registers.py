"""Local buffers: a row of bytes for each lane, with a record of which bits are undefined."""

import functools

import numpy as np

from zellige.cuda.isa import WARP
from zellige.cuda.sim.groups import Group, varies
from zellige.cuda.sim.memory import GARBAGE, Marked, filled, round_up
from zellige.errors import RaceError
from zellige.interpreter.memory import gather, scatter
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
        self._typed = functools.cache(self.data.view)

    def _is_plain(self, group: Group, index: Array, bits: int) -> bool:
        return type(index) is int and (index, bits) in group.plain_registers.get(self, ())

    def _note(self, group: Group, first: Array, count: int, bits: int, undefined: Array) -> None:
        """Elements that are defined need no check from now on."""
        if undefined is not None:
            group.plain_registers.pop(self, None)
        elif type(first) is int and group.is_task and bits > 4:
            group.plain_registers.setdefault(self, set()).update((first + i, bits) for i in range(count))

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
                issued = clocks.happening(claims[position].max())[0].span
                notes = [f"in {machine.describe(group.lanes[position])}", f"it was issued at {issued}"]
                message = f"a race on {self.root.name}: a wgmma that uses it is still in flight"
                hint = "a wgmma_wait must cover it first"
                raise RaceError(message, machine.stmt.span, notes=notes[: 2 if issued else 1], hint=hint)
        self.claims[rows, registers] = _UNFENCED

    def _element(self, group: Group, buffer: Buffer, index: Array) -> Array:
        """Where each lane's element lies among all the words of its width."""
        self._require_inside(group, buffer, index, 1)
        if self.claims is not None:
            self._touch(group, group.lanes if varies(index) else group.rows, index * buffer.dtype.bits // 32)
        return group.lanes * (8 * self.data.shape[1] // buffer.dtype.bits) + index

    def load(self, group: Group, buffer: Buffer, index: Array) -> Array:
        bits = buffer.dtype.bits
        if self._is_plain(group, index, bits):
            return self._typed(numpy_type(buffer.dtype))[group.rows, index].copy()
        rows = self._element(group, buffer, index)
        if (undefined := gather(self.undefined, rows, bits)).any():
            group.add_undefined(undefined != 0)
            group.machine.note_undefined(buffer)
        else:
            self._note(group, index, 1, bits, None)
        words = gather(self.data, rows, bits)
        return words != 0 if buffer.dtype.kind == "bool" else from_bits(words, buffer.dtype)

    def store(self, group: Group, buffer: Buffer, index: Array, value: Array, undefined: Array) -> None:
        bits = buffer.dtype.bits
        if undefined is None and self._is_plain(group, index, bits):
            self._typed(numpy_type(buffer.dtype))[group.rows, index] = value
            return
        rows, marks = self._element(group, buffer, index), 0 if undefined is None else filled(undefined, bits)
        scatter(self.data.ravel(), rows, bits, bits_of(np.asarray(value)))
        scatter(self.undefined.ravel(), rows, bits, marks)
        self._note(group, index, 1, bits, undefined)

    def _span(self, group: Group, buffer: Buffer, first: Array, count: int, by_wgmma: bool) -> Array:
        """Where the bytes of `count` elements lie on each lane."""
        self._require_inside(group, buffer, first, count)
        bits = buffer.dtype.bits
        if varies(first) and (first == first[0]).all():
            first = int(first[0])
        misaligned = first * bits % min(count * bits, 32)
        if misaligned.any() if varies(first) else misaligned:
            raise group.machine.fault(f"a vector of {buffer.name} starts inside a register", group.lanes[0])
        start, size = first * bits // 8, count * bits // 8
        if varies(first):
            rows, columns = group.lanes[:, None], start[:, None] + np.arange(size)
            registers = columns // 4
        else:
            rows, columns = group.rows, slice(start, start + size)
            registers = slice(start // 4, -(-(start + size) // 4))
        if self.claims is not None and not by_wgmma:
            self._touch(group, rows, registers)
        elif self.claims is not None and (unfenced := self.claims[rows, registers] == _UNFENCED).any():
            message = f"a wgmma uses {buffer.name} with no wgmma_fence since its last ordinary access"
            raise group.machine.fault(message, group.lanes[np.argmax(unfenced.any(1))])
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

    def write(self, group: Group, buffer: Buffer, first: Array, marked: Marked, by_wgmma: bool) -> None:
        (data, undefined), bits = marked, buffer.dtype.bits
        count = 8 * data.shape[1] // bits
        key = self._span(group, buffer, first, count, by_wgmma)
        self.data[key], self.undefined[key] = data, 0 if undefined is None else undefined
        if not by_wgmma:
            self._note(group, first, count, bits, undefined)

    def claim(self, group: Group, buffer: Buffer, first: int, count: int) -> None:
        """Hand registers to the wgmma that has just been issued."""
        assert self.claims is not None
        start, end = (element * buffer.dtype.bits // 32 for element in (first, first + count))
        self.claims[group.rows, start:end] = group.machine.clocks.now
        group.plain_registers.pop(self, None)

    def fence(self, group: Group) -> None:
        if self.claims is not None:
            self.claims[group.rows] = np.maximum(self.claims[group.rows], 0)
            group.plain_registers.pop(self, None)
