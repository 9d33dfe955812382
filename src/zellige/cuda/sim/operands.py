"""What instructions are made of: actions, waits and compiled operands."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from zellige.cuda.sim.expressions import Evaluate, Expressions
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.memory import Marked, Memory
from zellige.cuda.sim.ordering import Actors
from zellige.interpreter.scalars import Array
from zellige.ir import Call, Expr, Region

Action = Callable[[Group], None]


def defined(evaluate: Evaluate, use: str) -> Evaluate:
    def checked(group: Group) -> Array:
        value = evaluate(group)
        if group.undefined is not None:
            group.machine.require_defined(group.take_undefined(), group.lanes, use)
        return value

    return checked


class CompiledRegion:
    """A region of thread IR: an address, or a run of registers."""

    def __init__(self, expressions: Expressions, box: Region) -> None:
        (start,), (self.count,) = box.starts, box.extents
        self.buffer, self.dtype = box.buffer, box.dtype
        self.bits = self.count * box.dtype.bits
        self.start = defined(expressions.compile(start), f"chooses an element of {box.buffer.name}")

    def memory(self, group: Group) -> Memory:
        return group.machine.memories[self.buffer.root]

    def offsets_bits(self, group: Group) -> Array:
        return self.memory(group).offsets_bits(self.buffer, group.spread(self.start(group)))

    def read_memory(self, group: Group, actors: Actors) -> Marked:
        """The region as one word for each lane."""
        return self.memory(group).read(self.buffer, self.offsets_bits(group), self.bits, actors)

    def write_memory(self, group: Group, actors: Actors, words: Array, undefined: Array = None) -> None:
        self.memory(group).write(self.buffer, self.offsets_bits(group), self.bits, actors, words, undefined)

    def read_registers(self, group: Group, by_wgmma: bool = False) -> Marked:
        file = group.machine.registers[self.buffer.root]
        return file.read(group, self.buffer, self.start(group), self.count, by_wgmma)

    def write_registers(self, group: Group, data: Marked, by_wgmma: bool = False) -> None:
        group.machine.registers[self.buffer.root].write(group, self.buffer, self.start(group), data, by_wgmma)


class Operands:
    """A call, with its operands compiled and its results bound."""

    def __init__(self, expressions: Expressions, call: Call) -> None:
        self.call, self.attrs = call, call.attrs
        self.regions = [CompiledRegion(expressions, arg) for arg in call.args if isinstance(arg, Region)]
        self.values = {n: expressions.compile(x) for n, x in enumerate(call.args) if isinstance(x, Expr)}
        """The scalar operands by position, which may be undefined."""
        self._defined = {n: defined(value, f"is an operand of {call.op}") for n, value in self.values.items()}
        reads_shared = any(box.buffer.scope == "shared" for box in self.regions)
        is_suspect = reads_shared or call.op in ("shuffle", "warp_reduce")
        self._results = [slot for var in call.results for slot in expressions.bind(var, is_suspect)]

    def scalar(self, group: Group, position: int) -> Array:
        """An operand that must be defined."""
        return self._defined[position](group)

    def give(self, group: Group, value: Array, undefined: Array = None) -> None:
        """Set the call's result, if it has one."""
        group.update(zip(self._results, (value, undefined), strict=False))


class Wait(NamedTuple):
    """`is_over` says which lanes may go on, and is asked again of the others. `awaited` words a deadlock."""

    is_over: Callable[[Operands, Group], Array]
    awaited: Callable[[Operands, Group], str]


Instruction = Sequence[Callable[[Operands, Group], None] | Wait]
"""What the threads that issue it do and wait for, in order."""
