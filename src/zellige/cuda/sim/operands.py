"""What instructions are made of: actions, waits and compiled operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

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


Parts = list[Action | Wait]
Instruction = Callable[[Expressions, Call], Parts]


def defined(evaluate: Evaluate, use: str) -> Evaluate:
    def checked(group: Group) -> Array:
        value = evaluate(group)
        if group.undefined is not None:
            findings.require_defined(group.machine, group.take_undefined(), group.lanes, use)
        return value

    return checked


def scalar_operand(expressions: Expressions, call: Call, position: int) -> Evaluate:
    return defined(expressions.compile(call.scalar(position)), f"is an operand of {call.op}")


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

    def read_memory(self, group: Group, offsets: Array, bits: int, actors: Actors) -> tuple[Array, Array]:
        return group.machine.memories[self.buffer.root].read(self.buffer, offsets, bits, actors)

    def write_memory(
        self, group: Group, offsets: Array, bits: int, actors: Actors, words: Array, undefined: Array = None
    ) -> None:
        group.machine.memories[self.buffer.root].write(self.buffer, offsets, bits, actors, words, undefined)

    def read_registers(self, group: Group, by_wgmma: bool = False) -> tuple[Array, Array]:
        file = group.machine.registers[self.buffer.root]
        return file.read(group, self.buffer, self.start(group), self.count, by_wgmma)

    def write_registers(self, group: Group, data: Array, undefined: Array, by_wgmma: bool = False) -> None:
        file = group.machine.registers[self.buffer.root]
        file.write(group, self.buffer, self.start(group), data, undefined, by_wgmma)


def region_operands(expressions: Expressions, call: Call) -> list[CompiledRegion]:
    return [CompiledRegion(expressions, arg) for arg in call.args if isinstance(arg, Region)]
