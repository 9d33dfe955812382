"""What a thread does by itself: loads, stores, moves, atomics, printing and assertions."""

from __future__ import annotations

import numpy as np

from zellige import dtypes
from zellige.cuda.sim import operands
from zellige.cuda.sim.expressions import Evaluate, Expressions
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.memory import WORDS, as_bytes, as_words, filled
from zellige.cuda.sim.operands import Action, CompiledRegion, Instruction, Parts, Wait
from zellige.interpreter import scalars
from zellige.interpreter.calls import interleave
from zellige.interpreter.scalars import Array
from zellige.ir import Call, Let, Load, Op, Store, arith, build


def loader(node: Load, index: Evaluate) -> Evaluate:
    buffer, root, dtype = node.buffer, node.buffer.root, node.dtype
    if buffer.scope == "local":
        return lambda group: group.machine.registers[root].load(group, buffer, index(group))

    def load(group: Group) -> Array:
        memory = group.machine.memories[root]
        offsets = memory.offsets_bits(buffer, group.spread(index(group)))
        words, undefined = memory.read(buffer, offsets, dtype.bits, group.actors)
        if undefined is not None:
            group.add_undefined(undefined != 0)
        return words != 0 if dtype.kind == "bool" else scalars.from_bits(words, dtype)

    return load


def let(expressions: Expressions, stmt: Let) -> Action | None:
    var, value = stmt.var, expressions.compile(stmt.value)
    narrows = not var.dtype.is_float and (var.lo > stmt.value.lo or var.hi < stmt.value.hi)
    if expressions.is_invariant(stmt.value):
        expressions.bind_invariant(var, stmt.value)
        if not narrows:
            return None
        slot, is_suspect = expressions.slots[var], False
    else:
        is_suspect = expressions.may_be_undefined(stmt.value)
        slot = expressions.bind(var, is_suspect)[0]

    def run(group: Group) -> None:
        group[slot] = result = value(group)
        if is_suspect:
            group[~slot] = group.take_undefined()
        # Index algebra and 32-bit arithmetic rest on these bounds.
        if narrows and np.any(bad := (result < var.lo) | (result > var.hi)):
            position = np.argmax(bad)
            found = group.spread(result)[position]
            message = f"{var.name} is {found}, but was taken to lie in [{var.lo}, {var.hi}]"
            raise group.machine.fault(message, group.lanes[position])

    return run


def _unpacked(expressions: Expressions, stmt: Store, packing: Op) -> Action:
    dtype = dtypes.parse(packing.attr)
    view = build.buffer(stmt.buffer.name, dtype, (1,), "local", stmt.buffer)
    first = expressions.compile(arith.mul(stmt.indices[0], len(packing.args)))
    values = [expressions.compile(Op("cast", (arg,), dtype)) for arg in packing.args]

    def run(group: Group) -> None:
        results = [(value(group), group.take_undefined()) for value in values]
        start, file = first(group), group.machine.registers[view.root]
        for position, (result, undefined) in enumerate(results):
            file.store(group, view, start + position, result, undefined)

    return run


def _part_by_part(expressions: Expressions, stmt: Store) -> Action | None:
    """A store of a packed word to registers, in which padding in one part leaves the others defined."""
    bits = stmt.buffer.dtype.bits
    match stmt.value:
        case (Op("pack") as packing) | Op("cast", (Op("pack") as packing,)) if stmt.value.dtype.is_integer:
            if len(packing.args) * dtypes.parse(packing.attr).bits == bits:
                return _unpacked(expressions, stmt, packing)
        case Load(source, indices) if source.scope == "local" and source.root.dtype.bits < bits:
            dst = CompiledRegion(expressions, build.region(stmt.buffer, stmt.indices))
            src = CompiledRegion(expressions, build.region(source, indices))
            return lambda group: dst.write_registers(group, *src.read_registers(group))
    return None


def store(expressions: Expressions, stmt: Store) -> Action:
    buffer, root, bits = stmt.buffer, stmt.buffer.root, stmt.buffer.dtype.bits
    assert stmt.value.dtype == buffer.dtype, f"a {stmt.value.dtype} is stored in {buffer}"
    if buffer.scope == "local" and (action := _part_by_part(expressions, stmt)):
        return action
    (position,), value = stmt.indices, expressions.compile(stmt.value)
    index = expressions.compile(position)
    if expressions.may_be_undefined(position):
        index = operands.defined(index, f"chooses which element of {buffer.name} is written")

    def to_registers(group: Group) -> None:
        group.machine.registers[root].store(group, buffer, index(group), value(group), group.take_undefined())

    def to_memory(group: Group) -> None:
        memory = group.machine.memories[root]
        offsets = memory.offsets_bits(buffer, group.spread(index(group)))
        words, undefined = scalars.bits_of(np.asarray(value(group))), group.take_undefined()
        marks = None if undefined is None else filled(undefined, bits)
        memory.write(buffer, offsets, bits, group.actors, words, marks)

    return to_registers if buffer.scope == "local" else to_memory


def _move(expressions: Expressions, call: Call) -> Parts:
    dst, src = operands.region_operands(expressions, call)
    bits, is_load = dst.bits, dst.buffer.scope == "local"
    assert bits == src.bits and bits in WORDS and bits >= 8, f"{call} is not one access"
    assert is_load != (src.buffer.scope == "local"), f"{call} needs registers on one side"

    def load(group: Group) -> None:
        words, undefined = src.read_memory(group, src.offsets_bits(group), bits, group.actors)
        dst.write_registers(group, as_bytes(words), None if undefined is None else as_bytes(undefined))

    def store(group: Group) -> None:
        data, undefined = src.read_registers(group)
        marks = None if undefined is None else as_words(undefined)
        dst.write_memory(group, dst.offsets_bits(group), bits, group.actors, as_words(data), marks)

    return [load if is_load else store]


def _remote_store(expressions: Expressions, call: Call) -> Parts:
    (dst, *src), rank = (
        operands.region_operands(expressions, call),
        operands.scalar_operand(expressions, call, 2),
    )
    value = None if src else expressions.compile(call.scalar(1))

    def run(group: Group) -> None:
        if value:
            words, undefined = scalars.bits_of(np.asarray(value(group))), group.take_undefined()
            marks = None if undefined is None else filled(undefined, dst.bits)
        else:
            words, marks = src[0].read_memory(group, src[0].offsets_bits(group), dst.bits, group.actors)
        actors = group.actors._replace(ranks=rank(group))
        dst.write_memory(group, dst.offsets_bits(group), dst.bits, actors, words, marks)

    return [run]


def _atomic(expressions: Expressions, call: Call) -> Parts:
    (element,) = operands.region_operands(expressions, call)
    given = [operands.scalar_operand(expressions, call, n) for n in range(1, len(call.args))]
    is_shared = element.buffer.scope == "shared"
    results = [expressions.bind(var, is_shared) for var in call.results]

    def run(group: Group) -> None:
        offsets, values = element.offsets_bits(group), [group.spread(value(group)) for value in given]
        memory = group.machine.memories[element.buffer.root]
        outcome = memory.update(element.buffer, offsets, group.actors, call, *values)
        for slots in results:
            group.update(zip(slots, outcome, strict=False))

    return [run]


def _atomic_add_run(expressions: Expressions, call: Call) -> Parts:
    target, registers = call.region(0), call.region(1)
    run = CompiledRegion(expressions, target)

    actions = []
    for element in range(target.extents[0]):
        place = build.region(target.buffer, (arith.add(target.starts[0], element),))
        value = build.load(registers.buffer, arith.add(registers.starts[0], element))
        actions += _atomic(expressions, Call("atomic", (place, value), {"op": "add"}, span=call.span))

    def add_all(group: Group) -> None:
        misaligned = run.offsets_bits(group) % run.bits != 0
        if misaligned.any():
            raise group.machine.fault("a vector atomic is misaligned", group.lanes[np.argmax(misaligned)])
        for action in actions:
            assert not isinstance(action, Wait)
            action(group)

    return [add_all]


def _print(expressions: Expressions, call: Call) -> Parts:
    values = [expressions.compile(call.scalar(position)) for position in range(len(call.args))]

    def run(group: Group) -> None:
        columns = [(group.spread(value(group)), group.take_undefined()) for value in values]
        for lane in range(group.size):
            texts = [
                "undefined" if marks is not None and marks[lane] else scalars.format_value(column[lane])
                for column, marks in columns
            ]
            print(interleave(call.attrs["texts"], texts))

    return [run]


def _check(expressions: Expressions, call: Call) -> Parts:
    condition = operands.scalar_operand(expressions, call, 0)
    message = "an assertion failed" if call.op == "assert" else "a condition given to T.assume is false"
    message += f": {text}" if (text := call.attrs.get("message")) else ""

    def run(group: Group) -> None:
        if not np.all(holds := condition(group)):
            raise group.machine.fault(message, group.lanes[np.argmin(holds)])

    return [run]


def _nothing(expressions: Expressions, call: Call) -> Parts:
    return [lambda group: None]


INSTRUCTIONS: dict[str, Instruction] = {
    "move": _move,
    "remote_store": _remote_store,
    "atomic": _atomic,
    "atomic_add_run": _atomic_add_run,
    "print": _print,
    "assert": _check,
    "assume": _check,
    "await_earlier_kernels": _nothing,  # Launches run one after another here.
    "release_next_kernel": _nothing,
    "prefetch_tensor_map": _nothing,
    "keep_alive": _nothing,
    "fix_arena": _nothing,
}
