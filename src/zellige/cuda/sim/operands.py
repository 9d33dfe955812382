"""What instructions are made of: actions, waits and compiled operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from zellige.cuda.isa import WARP
from zellige.cuda.sim import findings
from zellige.cuda.sim.expressions import Evaluate, Expressions
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.ordering import Actors
from zellige.interpreter.scalars import Array
from zellige.ir import Call, Region

Action = Callable[[Group], None]


class Wait(NamedTuple):
    """`is_over` says which lanes may go on, and is asked again of the others."""

    is_over: Callable[[Group], Array]
    awaited: Callable[[Group], str]


Instruction = Callable[[Expressions, Call], list[Action | Wait]]

CONVERGENCE = Wait(
    lambda group: group.machine.barriers.converged(group), lambda group: "the rest of their warp"
)
WARPGROUP_CONVERGENCE = Wait(
    lambda group: group.machine.barriers.warpgroups_converged(group),
    lambda group: "the rest of their warpgroup",
)


def defined(evaluate: Evaluate, use: str) -> Evaluate:
    def checked(group: Group) -> Array:
        value = evaluate(group)
        if group.undefined is not None:
            findings.require_defined(group.machine, group.take_undefined(), group.lanes, use)
        return value

    return checked


def scalar_operand(expressions: Expressions, call: Call, position: int) -> Evaluate:
    return defined(expressions.compile(call.scalar(position)), f"is an operand of {call.op}")


def own_threads(group: Group) -> Actors:
    return Actors(group.lanes, group.threads)


def require_whole_warps(group: Group, op: str) -> None:
    if not group.has_whole_warps:
        lane = group.lanes[np.argmax(np.bincount(group.warps)[group.warps] != WARP)]
        raise group.machine.fault(f"{op} needs all {WARP} threads of a warp", lane)


class CompiledRegion:
    """A region of thread IR: an address, or a run of registers."""

    def __init__(self, expressions: Expressions, box: Region) -> None:
        (start,), (self.count,) = box.starts, box.extents
        self.buffer, self.dtype = box.buffer, box.dtype
        self.bits = self.count * box.dtype.bits
        self.start = defined(expressions.compile(start), f"chooses an element of {box.buffer.name}")

    def offsets_bits(self, group: Group) -> Array:
        memory = group.machine.memories[self.buffer.root]
        return memory.offsets_bits(self.buffer, group.spread(self.start(group)))

    def read_memory(
        self, group: Group, offsets_bits: Array, bits: int, actors: Actors
    ) -> tuple[Array, Array]:
        machine = group.machine
        return machine.memories[self.buffer.root].read(machine, self.buffer, offsets_bits, bits, actors)

    def write_memory(
        self,
        group: Group,
        offsets_bits: Array,
        bits: int,
        actors: Actors,
        words: Array,
        undefined: Array = None,
    ) -> None:
        memory = group.machine.memories[self.buffer.root]
        memory.write(group.machine, self.buffer, offsets_bits, bits, actors, words, undefined)

    def read_registers(self, group: Group, by_wgmma: bool = False) -> tuple[Array, Array]:
        file = group.machine.registers[self.buffer.root]
        return file.read(group, self.buffer, self.start(group), self.count, by_wgmma)

    def write_registers(self, group: Group, data: Array, undefined: Array, by_wgmma: bool = False) -> None:
        file = group.machine.registers[self.buffer.root]
        file.write(group, self.buffer, self.start(group), data, undefined, by_wgmma)
