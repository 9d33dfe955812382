"""Runs the steps of a plan.

A task is a group at a step. It splits when its lanes branch apart or only some of them may pass a
wait, and merges with any other at the same step and loop counters. The task that is furthest behind
runs first, which brings diverged lanes together again.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from zellige.cuda.isa import WARPGROUP
from zellige.cuda.sim.groups import Group, merge
from zellige.cuda.sim.machine import Machine
from zellige.errors import DeadlockError
from zellige.interpreter.scalars import Array
from zellige.ir import Stmt, walk

EXIT = 1 << 30
_TRIPS_BETWEEN_PROGRESS_CHECKS = 256


@dataclass(slots=True)
class Step:
    """Lanes for which `action` gives False go to step `otherwise`; if that is this step, they wait."""

    stmt: Stmt
    action: Callable[[Group], Array]
    slots: tuple[int, ...]
    counters: tuple[int, ...]
    otherwise: int | None = None
    awaited: Callable[[Group], str] | None = None
    may_spin: bool = False


@dataclass(slots=True, eq=False)
class _Task:
    group: Group
    position: int
    blocked_at: int = -1
    """The value of `Barriers.changes` when it last failed to go on."""
    trips: int = 0
    snapshot: bytes = b""


def _ranges(numbers: Array) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts if len(texts) <= 6 else [*texts[:6], "..."])


class Scheduler:
    def __init__(self, machine: Machine, seed: int | None) -> None:
        """With a seed, warpgroups are never merged and run in a random order."""
        self.machine, self.steps = machine, machine.plan.steps
        self.random = None if seed is None else np.random.default_rng(seed)
        self.crews = machine.clocks.thread_of // WARPGROUP * (seed is not None)
        live = machine.barriers.live.ravel()
        crews = (np.flatnonzero((self.crews == crew) & live) for crew in np.unique(self.crews))
        self.tasks = [_Task(Group(machine, lanes, machine.everyone), 0) for lanes in crews]
        self._state: object = None

    def run(self) -> bool:
        """Until all lanes have ended, or wait for what another block may do. Returns whether any went on."""
        barriers = self.machine.barriers
        barriers.changes += 1
        while self.tasks:
            self._merge()
            ready = [task for task in self.tasks if task.blocked_at != barriers.changes]
            if not ready:
                steps = [self.steps[task.position] for task in self.tasks]
                if any(not step.awaited or walk.spec(step.stmt).orders == "grid" for step in steps):
                    break
                raise self.deadlock()
            if self.random is not None:
                crew = self.random.choice([self.crews[task.group.lanes[0]] for task in ready])
                ready = [task for task in ready if self.crews[task.group.lanes[0]] == crew]
            task = min(ready, key=lambda task: task.position)
            ahead = [other.position for other in ready if other.position > task.position]
            self._advance(task, min(ahead, default=len(self.steps)))
            for finished in [task for task in self.tasks if task.position >= len(self.steps)]:
                self.tasks.remove(finished)
                barriers.retire(finished.group)
        meetings = self.machine.rivals.meetings[self.machine.numbers].sum()
        before, self._state = self._state, (meetings, *((t.position, t.snapshot) for t in self.tasks))
        return before != self._state

    def _merge(self) -> None:
        if len({task.position for task in self.tasks}) == len(self.tasks):
            return
        places: dict[tuple[int, ...], list[_Task]] = {}
        for task in self.tasks:
            counters = (task.group[slot] for slot in self.steps[task.position].counters)
            places.setdefault((task.position, self.crews[task.group.lanes[0]], *counters), []).append(task)
        self.tasks = [
            _Task(merge([task.group for task in same], self.steps[position].slots), position)
            if len(same) > 1
            else same[0]
            for (position, *_), same in places.items()
        ]

    def _advance(self, task: _Task, limit: int) -> None:
        machine, group = self.machine, task.group
        while task.position < limit:
            step = self.steps[task.position]
            machine.stmt = step.stmt
            goes_on = step.action(group)
            if step.otherwise is None or (count := group.count(goes_on)) == group.size:
                task.position += 1
                continue
            if count:
                self.tasks.append(_Task(group.split_off(~goes_on, step.slots), step.otherwise))
                task.group, task.position = group.split_off(goes_on, step.slots), task.position + 1
                return
            waits, task.position = step.otherwise == task.position, step.otherwise
            if waits or (step.may_spin and self._is_stuck(task)):
                task.blocked_at = machine.barriers.changes
                return

    def _is_stuck(self, task: _Task) -> bool:
        """Whether a whole trip through a while loop changed nothing. It is looked at now and then."""
        task.trips += 1
        phase = task.trips % _TRIPS_BETWEEN_PROGRESS_CHECKS
        if task.trips < _TRIPS_BETWEEN_PROGRESS_CHECKS or phase > 1:
            return False
        machine, digest = self.machine, hashlib.sha1(usedforsecurity=False)
        for memory in dict.fromkeys(machine.memories.values()):
            digest.update(memory.data if memory.shadow else b"")
        for file in machine.registers.values():
            digest.update(file.data.tobytes())
        before, task.snapshot = task.snapshot, digest.digest()
        if before != task.snapshot:
            machine.barriers.changes += 1
        return phase == 1 and before == task.snapshot

    def deadlock(self) -> DeadlockError:
        machine = self.machine
        block = min(task.group.blocks[0] for task in self.tasks)
        stuck = sorted((t for t in self.tasks if t.group.blocks[0] == block), key=lambda t: t.group.lanes[0])
        notes = [f"in {machine.describe_block(stuck[0].group.lanes[0])}"]
        for task in stuck:
            step, group = self.steps[task.position], task.group
            awaited = step.awaited(group) if step.awaited else "the end of a loop that changes nothing"
            where = f" at {step.stmt.span}" if step.stmt.span else ""
            for home in np.unique(machine.home_of[group.lanes[group.blocks == block]]):
                threads = _ranges(machine.index_of[group.lanes[machine.home_of[group.lanes] == home]])
                rank = f" of rank {home}" * (machine.ranks > 1)
                notes.append(f"threads {threads}{rank} wait{where} for {awaited}")
        span = self.steps[stuck[0].position].stmt.span
        return DeadlockError("no thread of the block can go on", span, notes=notes)
