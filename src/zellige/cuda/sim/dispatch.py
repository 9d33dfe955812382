"""Gives the blocks of a grid their turns.

They start in order, a batch at a time. A batch that waits for other blocks, at the grid's barrier or in a
loop on a flag, stays while later ones start, up to as many as an H100 could hold.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from zellige.cuda.sim import findings
from zellige.cuda.sim.copies import require_copies_finished
from zellige.cuda.sim.machine import Machine
from zellige.cuda.sim.memory import Memory
from zellige.cuda.sim.ordering import Conflict
from zellige.cuda.sim.plan import Script
from zellige.cuda.sim.rivals import Rivals
from zellige.cuda.sim.scheduler import Scheduler
from zellige.cuda.sim.traffic import Traffic
from zellige.cuda.target import SHARED_BYTES_RESERVED_PER_BLOCK, gpu
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer, walk
from zellige.runtime.backend import GridTooLarge

_GPU, _MOST_BLOCKS, _MOST_THREADS = gpu("sm_90a"), 32, 2048
"""The last two are a multiprocessor's."""
_OLD = 1 << 22
"""Records start afresh at this time, a quarter of what a stamp can hold."""


@dataclass
class Dispatcher:
    plan: Script
    extents: tuple[int, int, int]
    values: Mapping[int, Array]
    tensors: Callable[[], Mapping[Buffer, Memory]]
    """Batches that run side by side need their own records of accesses."""
    traffic: Traffic | None
    seed: int | None
    _ended: Machine | None = None

    def run(self) -> None:
        program, batch, rivals = (
            self.plan.program,
            self.plan.batch,
            Rivals(self.extents, self.plan.program.cluster_size),
        )
        fit = _GPU.shared_bytes_per_multiprocessor // (program.shared_bytes + SHARED_BYTES_RESERVED_PER_BLOCK)
        resident = (
            _GPU.multiprocessors
            * min(fit, _MOST_BLOCKS, _MOST_THREADS // program.threads)
            // program.cluster_size
        )
        if rivals.count > resident and walk.calls(program.body, "grid_meeting"):
            raise GridTooLarge("a GPU cannot hold all the blocks that meet at T.sync_grid")
        waiting: list[Scheduler] = []
        for first in range(0, rivals.count, batch):
            waiting.append(self._start(rivals, np.arange(first, min(first + batch, rivals.count))))
            self._resume(waiting[-1], waiting)
            while len(waiting) > (0 if first + batch >= rivals.count else (resident - 1) // batch):
                if not sum(self._resume(scheduler, waiting) for scheduler in list(waiting)):
                    raise waiting[0].deadlock()

    def _start(self, rivals: Rivals, numbers: Array) -> Scheduler:
        ended, self._ended = self._ended, None
        tensors, time = (
            (ended.tensors, ended.clocks.now) if ended and ended.clocks.now < _OLD else (self.tensors(), 0)
        )
        machine = Machine(self.plan, rivals, numbers, self.values, tensors, time, self.traffic)
        return Scheduler(machine, None if self.seed is None else self.seed + int(numbers[0]))

    def _resume(self, scheduler: Scheduler, waiting: list[Scheduler]) -> bool:
        machine = scheduler.machine
        try:
            went_on = scheduler.run()
            machine.clocks.settle()
        except Conflict as conflict:
            raise findings.race(machine, conflict) from None
        if not scheduler.tasks:
            require_copies_finished(machine)
            waiting.remove(scheduler)
            self._ended = machine
        return went_on
