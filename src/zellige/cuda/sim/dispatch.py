"""Gives the blocks of a grid their turns.

They start in order, a batch at a time. A batch that waits for other blocks, at the grid's barrier or in a
loop on a flag, stays while later ones start, up to as many as an H100 could hold.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zellige.cuda.sim import copies
from zellige.cuda.sim.machine import Machine
from zellige.cuda.sim.memory import Memory, tensor_memory
from zellige.cuda.sim.ordering import Conflict
from zellige.cuda.sim.plan import Script
from zellige.cuda.sim.rivals import Rivals
from zellige.cuda.sim.scheduler import Scheduler
from zellige.cuda.sim.traffic import Traffic
from zellige.cuda.target import SHARED_BYTES_RESERVED_PER_BLOCK, gpu
from zellige.dtypes import index
from zellige.interpreter import scalars
from zellige.interpreter.memory import byte_range
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer, Var, arith, static, walk
from zellige.runtime.backend import GridTooLarge

_GPU, _MOST_BLOCKS, _MOST_THREADS = gpu("sm_90a"), 32, 2048
"""The last two are a multiprocessor's."""
_OLD = 1 << 22
"""Records start afresh at this time, a quarter of what a stamp can hold."""


class Dispatcher:
    def __init__(
        self, plan: Script, grid: Sequence[int], arguments: Sequence[Any], traffic: Traffic | None
    ) -> None:
        self.plan, self.traffic, program = plan, traffic, plan.program
        self.rivals = Rivals(program.grid.hardware_extents(*(*grid, 1, 1)[:3]), program.cluster_size)
        self.bound = list(zip(program.arguments, arguments, strict=True))
        sizes = {var: int(x) for var, x in self.bound if isinstance(var, Var) and var.dtype == index}
        numbers = {var: scalars.argument(x, var.dtype) for var, x in self.bound if isinstance(var, Var)}
        self.values = {plan.expressions.slots[var]: value for var, value in (numbers | sizes).items()}
        self._fold = walk.substitution({var: arith.lift(size) for var, size in sizes.items()})
        self._ended: Machine | None = None

    def _memory(self, root: Buffer, address: int) -> Memory:
        shape, strides = ([static(self._fold(e)) for e in each] for each in (root.shape, root.strides))
        reach = byte_range(root.dtype, shape, strides)
        return tensor_memory(root, address, reach, self.plan.tensor_unit_bits.get(root))

    def run(self, seed: int | None) -> None:
        program, batch, count = self.plan.program, self.plan.batch, self.rivals.count
        fit = _GPU.shared_bytes_per_multiprocessor // (program.shared_bytes + SHARED_BYTES_RESERVED_PER_BLOCK)
        each = min(fit, _MOST_BLOCKS, _MOST_THREADS // program.threads)
        resident = _GPU.multiprocessors * each // program.cluster_size
        if count > resident and walk.calls(program.body, "grid_meeting"):
            raise GridTooLarge("a GPU cannot hold all the blocks that meet at T.sync_grid")
        waiting: list[Scheduler] = []
        for first in range(0, count, batch):
            machine = self._start(np.arange(first, min(first + batch, count)))
            waiting.append(Scheduler(machine, None if seed is None else seed + first))
            self._resume(waiting[-1], waiting)
            while len(waiting) > (0 if first + batch >= count else (resident - 1) // batch):
                if not sum(self._resume(scheduler, waiting) for scheduler in list(waiting)):
                    raise waiting[0].deadlock()

    def _start(self, numbers: Array) -> Machine:
        ended, self._ended = self._ended, None
        if ended and ended.clocks.now < _OLD:
            return Machine(self, numbers, ended.tensors, ended.clocks.now)
        # Batches that run side by side need their own records of accesses.
        tensors = {root: self._memory(root, at) for root, at in self.bound if isinstance(root, Buffer)}
        return Machine(self, numbers, tensors, 0)

    def _resume(self, scheduler: Scheduler, waiting: list[Scheduler]) -> bool:
        machine = scheduler.machine
        try:
            with scalars.quietly():
                went_on = scheduler.run()
            machine.clocks.settle()
        except Conflict as conflict:
            raise machine.race(conflict) from None
        if not scheduler.tasks:
            copies.require_copies_finished(machine)
            waiting.remove(scheduler)
            self._ended = machine
        return went_on
