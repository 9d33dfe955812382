"""Threads that run one statement together.

The threads of a batch of blocks are numbered as lanes, block by block. A value is a scalar if it is
the same on all of a group's lanes, else an array with one entry for each, in order.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from zellige.cuda.isa import WARP
from zellige.cuda.sim.ordering import Actors
from zellige.interpreter.scalars import Array

if TYPE_CHECKING:
    from zellige.cuda.sim.machine import Machine


def varies(value: Array) -> bool:
    return type(value) is np.ndarray and value.ndim > 0


class Group(dict[int, Any]):
    """Some lanes, and their variables by slot. What it lacks it takes from `parent`, at `positions`."""

    def __init__(self, machine: Machine, lanes: Array, parent: Group | None, positions: Array = None) -> None:
        """Without `positions` it is a task of the scheduler, and `parent` has all lanes."""
        self.machine, self.lanes, self.parent, self.size = machine, lanes, parent, len(lanes)
        first, last = int(lanes[0]), int(lanes[-1])
        self.rows: Array = slice(first, last + 1) if last - first + 1 == self.size else lanes
        """`lanes` as the fastest index into an array of all lanes."""
        self.is_task = positions is None
        self.positions = self.rows if self.is_task else positions
        self.undefined: Array = None
        """The lanes on which the expression being evaluated has used an undefined value, if any."""
        self.common: dict[int, Any] = {}
        self.plain_registers: dict[object, set[tuple[int, int]]] = {}
        """For each register file, the ranges that need no check on any lane of the enclosing task."""

    def __missing__(self, slot: int) -> Any:
        if self.parent is None:
            value = self.machine.plan.expressions.invariants[slot](self)
        elif varies(value := self.parent[slot]):
            value = value[self.positions]
        self[slot] = value
        return value

    def where(self, condition: Array) -> Group:
        """The lanes that enter a branch, for as long as this group's variables stay as they are."""
        positions = condition.nonzero()[0]
        inner = Group(self.machine, self.lanes[positions], self, positions)
        inner.plain_registers = self.plain_registers
        return inner

    def split_off(self, condition: Array, slots: Iterable[int]) -> Group:
        """Lanes that go their own way, with copies of the variables in `slots`."""
        part = Group(self.machine, self.lanes[condition], self.machine.everyone)
        part.update((slot, v[condition] if varies(v := self[slot]) else v) for slot in slots)
        return part

    def count(self, holds: Array) -> int:
        """On how many lanes a condition holds."""
        return int(np.count_nonzero(holds)) if varies(holds) else self.size * bool(holds)

    def spread(self, value: Array) -> Array:
        return value if varies(value) else np.full(self.size, value)

    def add_undefined(self, lanes: Array) -> None:
        self.undefined = lanes if self.undefined is None else self.undefined | lanes

    def take_undefined(self) -> Array:
        lanes, self.undefined = self.undefined, None
        return lanes if lanes is not None and lanes.any() else None

    @cached_property
    def blocks(self) -> Array:
        return self.machine.clocks.block_of[self.rows]

    @cached_property
    def threads(self) -> Array:
        return self.machine.clocks.thread_of[self.rows]

    @cached_property
    def actors(self) -> Actors:
        """The threads themselves, as makers of accesses."""
        return Actors(self.lanes, self.threads)

    @cached_property
    def warps(self) -> Array:
        """For each lane, the number of its warp in the batch."""
        return self.machine.clocks.warp_of[self.rows]

    @cached_property
    def distinct_warps(self) -> Array:
        return np.unique(self.warps)

    @cached_property
    def has_whole_warps(self) -> bool:
        return self.size == WARP * len(self.distinct_warps)


def merge(groups: Sequence[Group], slots: Iterable[int]) -> Group:
    lanes = np.concatenate([group.lanes for group in groups])
    order = np.argsort(lanes, kind="stable")
    merged = Group(groups[0].machine, lanes[order], groups[0].machine.everyone)
    for slot in slots:
        values = [group[slot] for group in groups]
        first = values[0]
        if all(value is first or (type(value) is type(first) is int and value == first) for value in values):
            merged[slot] = first
        else:
            # Only a record of undefined lanes can be None.
            parts = (g.spread(False if v is None else v) for g, v in zip(groups, values, strict=True))
            merged[slot] = np.concatenate(list(parts))[order]
    return merged
