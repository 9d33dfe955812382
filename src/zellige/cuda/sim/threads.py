"""What a thread does by itself: loads, stores, moves, atomics, printing and assertions."""

import numpy as np

from zellige import dtypes
from zellige.cuda.sim.expressions import Evaluate, Expressions
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.memory import ATOMIC_ADD, Marked, arranged, as_bytes, as_words, filled
from zellige.cuda.sim.operands import Action, CompiledRegion, Instruction, Operands, defined
from zellige.interpreter import calls, scalars
from zellige.interpreter.memory import WORDS
from zellige.interpreter.scalars import Array
from zellige.ir import Let, Load, Op, Store, arith, build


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
    is_invariant, is_suspect = expressions.is_invariant(stmt.value), expressions.may_be_undefined(stmt.value)
    slot = expressions.bind_invariant(var, value) if is_invariant else expressions.bind(var, is_suspect)[0]

    def run(group: Group) -> None:
        group[slot] = result = value(group)
        if is_suspect:
            group[~slot] = group.take_undefined()
        # Index algebra and 32-bit arithmetic rest on these bounds.
        if narrows and np.any(bad := (result < var.lo) | (result > var.hi)):
            found, lane = group.spread(result)[np.argmax(bad)], group.lanes[np.argmax(bad)]
            message = f"{var.name} is {found}, but was taken to lie in [{var.lo}, {var.hi}]"
            raise group.machine.fault(message, lane)

    return run if narrows or not is_invariant else None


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
            return lambda group: dst.write_registers(group, src.read_registers(group))
    return None


def store(expressions: Expressions, stmt: Store) -> Action:
    buffer, root, bits = stmt.buffer, stmt.buffer.root, stmt.buffer.dtype.bits
    assert stmt.value.dtype == buffer.dtype, f"a {stmt.value.dtype} is stored in {buffer}"
    if buffer.scope == "local" and (action := _part_by_part(expressions, stmt)):
        return action
    (position,), value = stmt.indices, expressions.compile(stmt.value)
    index = expressions.compile(position)
    if expressions.may_be_undefined(position):
        index = defined(index, f"chooses which element of {buffer.name} is written")

    def to_registers(group: Group) -> None:
        group.machine.registers[root].store(group, buffer, index(group), value(group), group.take_undefined())

    def to_memory(group: Group) -> None:
        memory = group.machine.memories[root]
        offsets = memory.offsets_bits(buffer, group.spread(index(group)))
        memory.write(buffer, offsets, bits, group.actors, *_words(value, group, bits))

    return to_registers if buffer.scope == "local" else to_memory


def _words(value: Evaluate, group: Group, bits: int) -> Marked:
    """A value as memory holds it, and its undefined bits if there are any."""
    words, undefined = scalars.bits_of(np.asarray(value(group))), group.take_undefined()
    return words, None if undefined is None else filled(undefined, bits)


def _move(op: Operands, group: Group) -> None:
    dst, src = op.regions
    bits, is_load = dst.bits, dst.buffer.scope == "local"
    assert bits == src.bits and bits in WORDS and bits >= 8, f"{op.call} is not one access"
    assert is_load != (src.buffer.scope == "local"), f"{op.call} needs registers on one side"
    if is_load:
        dst.write_registers(group, arranged(as_bytes, src.read_memory(group, group.actors)))
    else:
        dst.write_memory(group, group.actors, *arranged(as_words, src.read_registers(group)))


def _remote_store(op: Operands, group: Group) -> None:
    dst, *src = op.regions
    words = src[0].read_memory(group, group.actors) if src else _words(op.values[1], group, dst.bits)
    dst.write_memory(group, group.actors._replace(ranks=op.scalar(group, 2)), *words)


def _atomic(op: Operands, group: Group) -> None:
    (element,) = op.regions
    offsets, values = element.offsets_bits(group), [group.spread(op.scalar(group, n)) for n in op.values]
    op.give(group, *element.memory(group).update(element.buffer, offsets, group.actors, op.call, *values))


def _atomic_add_run(op: Operands, group: Group) -> None:
    (run, terms), machine = op.regions, group.machine
    offsets, memory = run.offsets_bits(group), run.memory(group)
    if (misaligned := offsets % run.bits != 0).any():
        raise machine.fault("a vector atomic is misaligned", group.lanes[np.argmax(misaligned)])
    for element in range(run.count):
        term = machine.registers[terms.buffer.root].load(group, terms.buffer, terms.start(group) + element)
        machine.require_defined(group.take_undefined(), group.lanes, "is an operand of atomic")
        memory.update(run.buffer, offsets + element * run.dtype.bits, group.actors, ATOMIC_ADD, term)


def _print(op: Operands, group: Group) -> None:
    columns = [(group.spread(value(group)), group.take_undefined()) for value in op.values.values()]
    for lane in range(group.size):
        texts = [
            "undefined" if marks is not None and marks[lane] else scalars.format_value(column[lane])
            for column, marks in columns
        ]
        print(calls.interleave(op.attrs["texts"], texts))


def _check(op: Operands, group: Group) -> None:
    if not np.all(holds := op.scalar(group, 0)):
        raise group.machine.fault(calls.failure(op.call), group.lanes[np.argmin(holds)])


INSTRUCTIONS: dict[str, Instruction] = {
    "move": [_move],
    "remote_store": [_remote_store],
    "atomic": [_atomic],
    "atomic_add_run": [_atomic_add_run],
    "print": [_print],
    **dict.fromkeys(("assert", "assume"), (_check,)),
    # Launches run one after another here.
    **dict.fromkeys(("await_earlier_kernels", "release_next_kernel"), ()),
    **dict.fromkeys(("prefetch_to_l2", "prefetch_tensor_map", "keep_alive", "fix_arena"), ()),
}
