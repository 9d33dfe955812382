"""Races between the blocks of a launch, on its tensors.

Each block, or cluster, counts as one actor. The grid's barrier orders all that came before it. An atomic with
a memory order passes on what its block has done and heard of, to those that read that element likewise.

For each kind of access, a unit of a tensor remembers the first and the last block that made one, and when. Of
those two, one is another than whoever comes next. So where only flags order blocks, and three or more touch
a unit, a race can go unseen; but whatever is reported is one.
"""

import math
from collections import defaultdict

import numpy as np

from zellige.cuda.sim.memory import Memory
from zellige.cuda.sim.ordering import Access
from zellige.errors import RaceError
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer, Call, Stmt

_LOADS, _UPDATES = "atomically reads", "atomically updates"
_CLASHES = {
    "writes": ("writes", "reads", _UPDATES, _LOADS),
    "reads": ("writes", _UPDATES),
    _UPDATES: ("writes", "reads"),
    _LOADS: ("writes",),
}
_TIME_BITS, _LAST_BLOCK = 32, 2**31 - 1


class Rivals:
    def __init__(self, extents: tuple[int, ...], cluster_size: int) -> None:
        self.extents = (extents[0] // cluster_size, *extents[1:])
        self._noun = "cluster" if cluster_size > 1 else "block"
        self.count = math.prod(self.extents)
        self._history = [Stmt()]
        self._records: dict[tuple[Buffer, str], Array] = {}
        """Two rows of a block's number above a time. In the second the number counts down from the last."""
        self._agreed: dict[Buffer, Array] = {}
        """The units to which several blocks gave one value, so that it does not matter whose is read."""
        self._released = defaultdict[tuple[Buffer, int], Array](lambda: np.zeros(self.count, np.int32))
        self.meetings = np.zeros(self.count, np.int32)

    def coordinates(self, numbers: Array) -> Array:
        return np.stack(np.unravel_index(numbers, self.extents, order="F"), axis=-1)

    def arrive(self, numbers: Array) -> None:
        self.meetings[numbers] += 1
        if self.meetings.min() == self.meetings.max():
            self._records, self._agreed = {}, {}

    def have_met(self, numbers: Array) -> Array:
        return self.meetings[numbers] == self.meetings.min()

    def update(self, memory: Memory, access: Access, call: Call) -> None:
        """An atomic operation. With a result, it comes after the earlier ones on its element in any case."""
        machine, root, rows = memory.machine, access.buffer.root, access.rows
        blocks, is_load = machine.clocks.block_of[access.actors.lanes], call.attrs["op"] == "load"
        for block, row in dict.fromkeys(zip(blocks, rows, strict=True)) if call.attrs.get("ordered") else ():
            released, heard = self._released[root, row], machine.heard[block]
            if call.results:
                np.maximum(heard, released, out=heard)
            if not is_load:
                heard[machine.numbers[block]] = len(self._history)
                np.maximum(released, heard, out=released)
        self.touch(memory, access, _LOADS if is_load else _UPDATES)
        if call.results and (updates := self._records.get((root, _UPDATES))) is not None:
            units = rows[:, None] * access.width + np.arange(access.width)
            own = machine.numbers[blocks, None] << _TIME_BITS | len(self._history) - 1
            updates[0, units], updates[1, units] = 0 if is_load else own, 0

    def touch(self, memory: Memory, access: Access, verb: str, kept: Array = None) -> None:
        """For a write, `kept` says where its value was in memory before it, and where after it."""
        machine, buffer, root, now = memory.machine, access.buffer, access.buffer.root, len(self._history)
        if self.count == 1:
            return
        self._history.append(machine.stmt)
        units = access.rows[..., None] * access.width + np.arange(access.width)
        blocks = machine.numbers[machine.clocks.block_of[access.actors.lanes]]
        blocks = np.broadcast_to(blocks[..., None], units.shape)
        if (root, verb) not in self._records:
            self._records[root, verb] = np.zeros((2, 8 * len(memory.data) // memory.unit_bits), np.int64)
        for row, numbers in zip(self._records[root, verb], (blocks, _LAST_BLOCK - blocks), strict=True):
            np.maximum.at(row, units.ravel(), (numbers << _TIME_BITS | now).ravel())
        for earlier in (kind for kind in _CLASHES[verb] if (root, kind) in self._records):
            others, times = np.divmod(self._records[root, earlier][:, units], 1 << _TIME_BITS)
            others[1] = _LAST_BLOCK - others[1]
            if not (bad := (others != blocks) & (times > 0)).any():
                continue
            bad &= machine.heard[blocks - machine.numbers[0], others * bad] < times
            if earlier == verb:
                was_there, is_there = (where[..., None] for where in kept)
                agrees = bad & is_there & (was_there | (times == now))
                self._agreed.setdefault(root, np.zeros(self._records[root, verb].shape[1], bool))
                self._agreed[root][units[agrees.any(0)]] = True
                bad &= ~agrees
            elif root in self._agreed and {earlier, verb} == {"reads", "writes"}:
                # A write that changes the value comes too late for those who have read it.
                bad &= ~(self._agreed[root][units] & (kept[0][..., None] if kept else True))
            if bad.any():
                at = np.unravel_index(np.argmax(bad), bad.shape)
                raise self._race(buffer, (others[at], earlier, times[at]), (blocks[at[1:]], verb, now))

    def _race(self, buffer: Buffer, *accesses: tuple[int, str, int]) -> RaceError:
        notes = []
        for number, verb, time in accesses:
            span = self._history[time].span
            where = f" at {span}: {span.text}".rstrip(": ") if span else ""
            place = ", ".join(map(str, self.coordinates(number)))
            notes.append(f"{self._noun} ({place}) {verb} {buffer.name}{where}")
        message = f"a race on {buffer.name}: two blocks touch one element, and nothing orders them"
        hint = "make both atomic, or put T.sync_grid or an atomic flag with a memory_order between them"
        return RaceError(message, span, notes=notes, hint=hint)
