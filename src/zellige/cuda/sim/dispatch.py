"""Gives the blocks of a grid their turns.

They start in order, a batch at a time. A batch that waits for other blocks, at the grid's barrier or in a
loop on a flag, stays while later ones start, up to as many as an H100 could hold.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zellige.cuda.sim import copies, findings
from zellige.cuda.sim.machine import Machine
from zellige.cuda.sim.memory import Memory
from zellige.cuda.sim.ordering import Conflict
from zellige.cuda.sim.plan import Script
from zellige.cuda.sim.rivals import Rivals
from zellige.cuda.sim.scheduler import Scheduler
from zellige.cuda.sim.traffic import Traffic
from zellige.cuda.target import SHARED_BYTES_RESERVED_PER_BLOCK, gpu
from zellige.dtypes import index
from zellige.interpreter import scalars
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer, Var, arith, static, walk
from zellige.runtime.backend import GridTooLarge

_GPU, _MOST_BLOCKS, _MOST_THREADS = gpu("sm_90a"), 32, 2048
"""The last two are a multiprocessor's."""
_OLD = 1 << 22
"""Records start afresh at this time, a quarter of what a stamp can hold."""


class Dispatcher:
    def __init__(
        self,
        plan: Script,
        grid: Sequence[int],
        arguments: Sequence[Any],
        traffic: Traffic | None,
        seed: int | None,
    ) -> None:
        self.plan, self.traffic, self.seed, program = plan, traffic, seed, plan.program
        self.rivals = Rivals(program.grid.hardware_extents(*(*grid, 1, 1)[:3]), program.cluster_size)
        self.bound = list(zip(program.arguments, arguments, strict=True))
        sizes = {var: int(x) for var, x in self.bound if isinstance(var, Var) and var.dtype == index}
        numbers = {var: scalars.argument(x, var.dtype) for var, x in self.bound if isinstance(var, Var)}
        self.values = {plan.expressions.slots[var]: value for var, value in (numbers | sizes).items()}
        self._fold = walk.substitution({var: arith.lift(size) for var, size in sizes.items()})
        self._ended: Machine | None = None

    def _memory(self, root: Buffer, address: int) -> Memory:
        shape, strides = ([static(self._fold(e)) for e in each] for each in (root.shape, root.strides))
        return Memory.of_tensor(root, address, shape, strides, self.plan.tensor_unit_bits.get(root))

    def run(self) -> None:
        program, batch, count = self.plan.program, self.plan.batch, self.rivals.count
        fit = _GPU.shared_bytes_per_multiprocessor // (program.shared_bytes + SHARED_BYTES_RESERVED_PER_BLOCK)
        each = min(fit, _MOST_BLOCKS, _MOST_THREADS // program.threads)
        resident = _GPU.multiprocessors * each // program.cluster_size
        if count > resident and walk.calls(program.body, "grid_meeting"):
            raise GridTooLarge("a GPU cannot hold all the blocks that meet at T.sync_grid")
        waiting: list[Scheduler] = []
        for first in range(0, count, batch):
            waiting.append(self._start(np.arange(first, min(first + batch, count))))
            self._resume(waiting[-1], waiting)
            while len(waiting) > (0 if first + batch >= count else (resident - 1) // batch):
                if not sum(self._resume(scheduler, waiting) for scheduler in list(waiting)):
                    raise waiting[0].deadlock()

    def _start(self, numbers: Array) -> Scheduler:
        ended, self._ended = self._ended, None
        if ended and ended.clocks.now < _OLD:
            tensors, time = ended.tensors, ended.clocks.now
        else:  # Batches that run side by side need their own records of accesses.
            tensors, time = {b: self._memory(b, at) for b, at in self.bound if isinstance(b, Buffer)}, 0
        seed = None if self.seed is None else self.seed + int(numbers[0])
        return Scheduler(Machine(self, numbers, tensors, time), seed)

    def _resume(self, scheduler: Scheduler, waiting: list[Scheduler]) -> bool:
        machine = scheduler.machine
        try:
            with scalars.quietly():
                went_on = scheduler.run()
            machine.clocks.settle()
        except Conflict as conflict:
            raise findings.race(machine, conflict) from None
        if not scheduler.tasks:
            copies.require_copies_finished(machine)
            waiting.remove(scheduler)
            self._ended = machine
        return went_on
