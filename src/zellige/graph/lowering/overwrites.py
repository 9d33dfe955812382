"""Values never change, but memory may. This decides which tensors take the memory of another, and when.

An `Update` or a `Kernel` overwrites some of its inputs with their next versions. Where a chain of versions
leads from an input to the result that is to replace it, they all lie in that input. Any other chain
starts from a copy. Whatever reads a version is then ordered before what overwrites it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.tensors import Tensor


def _versions(x: Tensor) -> list[Tensor]:
    """The stored tensors that lie where `x` does, from itself back to the first."""
    found = [t.storage_of(x)]
    while (older := found[-1].older) is not None:
        found.append(t.storage_of(older))
    return found


def home(x: Tensor) -> Tensor:
    """The tensor in whose memory `x` lies."""
    return _versions(x)[-1]


def overwriters(tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """What overwrites each version."""
    return {t.storage_of(x.inputs[slot]): x for x in tensors for slot in x.overwrites}


def _replace_with_copy(reader: Tensor, slot: int) -> Tensor:
    copy = t.apply("copy", reader.inputs[slot])
    reader.inputs = [*reader.inputs[:slot], copy, *reader.inputs[slot + 1 :]]
    return copy


def _readers_first(pending: list[Tensor]) -> list[Tensor]:
    """Another topological order. What cannot run before an overwrite reads a copy, which can."""
    overwriter, readers, done = overwriters(pending), defaultdict(list), dict[Tensor, None]()
    for x in pending:
        for slot, source in enumerate(x.inputs):
            if slot not in x.overwrites and not isinstance(x, t.View) and t.base_of(source) in overwriter:
                readers[overwriter[t.base_of(source)]].append((x, slot))
    while pending:
        before = len(done)
        for x in pending:
            if all(each in done for each in (*x.inputs, *(reader for reader, _ in readers[x]))):
                done[x] = None
        pending = [x for x in pending if x not in done]
        if len(done) == before:
            late = [(reader, slot) for reader, slot in readers.pop(pending[0]) if reader not in done]
            done.update((_replace_with_copy(*each), None) for each in late)
    return list(done)


def _in_input(result: Tensor, position: int, tensors: Sequence[Tensor]) -> Tensor:
    """`result` as a version of the input at `position`."""
    if isinstance(first := home(result), t.Input) and first.position == position:
        return result
    read = (x for x in tensors if isinstance(x, t.Input) and x.position == position)
    old = next(read, None) or t.Input((), result.shape, result.dtype, position)
    return t.Update([old, result], result.shape, result.dtype, 0, t.dense_strides(result.shape), ())


def arrange(
    results: Sequence[Tensor], checks: Sequence[Tensor], writes: Mapping[int, int]
) -> tuple[list[Tensor], list[Tensor]]:
    """The results, in memory of their own or in the inputs that `writes` names, and all tensors in order."""
    tensors = t.reachable([*results, *checks]) if writes else []
    owned = [_in_input(x, writes[n], tensors) if n in writes else x for n, x in enumerate(results)]
    in_inputs, taken = {version for n in writes for version in _versions(owned[n])}, set[Tensor]()
    for n, x in enumerate(owned):
        is_shared = isinstance(stored := t.storage_of(x), t.Input | t.Data) or stored in taken
        if n not in writes and (is_shared or t.base_of(x) in in_inputs):
            owned[n] = t.apply("copy", x)
        taken.add(t.storage_of(owned[n]))
    tensors, kept = [], in_inputs | set(map(t.base_of, owned))
    for x in t.reachable([*owned, *checks]):
        for slot, version in x.overwrites.items():
            older = t.storage_of(x.inputs[slot])
            # Filling a tensor part by part must not copy it for each part.
            continues = isinstance(x, t.Update) and isinstance(older, t.Update) and older not in kept
            if version not in in_inputs and (not continues or older in map(t.base_of, x.inputs[1:])):
                tensors.append(_replace_with_copy(x, slot))
            kept.add(older)
        tensors.append(x)
    if any(x.overwrites for x in tensors):
        tensors = _readers_first(tensors)
        for order, x in enumerate(tensors):
            x.order = order
    return owned, tensors
