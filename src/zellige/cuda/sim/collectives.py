"""What the lanes of a warp do together: their barrier, votes and exchanges."""

import numpy as np

from zellige.cuda.isa import WARP
from zellige.cuda.sim.barriers import CONVERGENCE, converged
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.operands import Instruction, Operands, Wait
from zellige.interpreter.collectives import shuffle_source
from zellige.interpreter.scalars import Array

_FOLDS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}


def _members_arrived(op: Operands, group: Group) -> Array:
    """Their mask is the last operand."""
    return op.attrs.get("present") or converged(op, group, op.scalar(group, max(op.values)))


def _warp_barrier(op: Operands, group: Group) -> None:
    group.machine.clocks.learn(group.warps, group.threads, group.machine.clocks.now)


def _shuffle(op: Operands, group: Group) -> None:
    values, undefined = group.spread(op.values[0](group)), group.take_undefined()
    mode, width = op.attrs["mode"], op.attrs["width"]
    step = shuffle_source(mode, width, group.threads, op.values[1](group)) - group.threads
    if group.has_whole_warps:
        source = np.arange(group.size) + step
    else:
        source = np.minimum(np.searchsorted(group.lanes, group.lanes + step), group.size - 1)
        group.add_undefined(group.threads[source] != group.threads + step)
    if undefined is not None:
        group.add_undefined(undefined[source])
    op.give(group, values[source], group.take_undefined())


def _warp_reduce(op: Operands, group: Group) -> None:
    values, undefined = group.spread(op.values[0](group)), group.take_undefined()
    if undefined is not None:
        undefined = undefined.reshape(-1, WARP).any(axis=1).repeat(WARP)
    folded = _FOLDS[op.attrs["op"]].reduce(values.reshape(-1, WARP), axis=1, dtype=values.dtype)
    op.give(group, folded.repeat(WARP), undefined)


def _ballot(op: Operands, group: Group) -> None:
    bits = group.spread(op.scalar(group, 0)).astype(np.int64) << group.threads % WARP
    op.give(group, np.bincount(group.warps, bits).astype(np.uint32)[group.warps] & op.scalar(group, 1))


_MEMBERS = Wait(_members_arrived, CONVERGENCE.awaited)
INSTRUCTIONS: dict[str, Instruction] = {
    "warp_barrier": [_MEMBERS, _warp_barrier],
    "shuffle": [_MEMBERS, _shuffle],
    "warp_reduce": [_MEMBERS, _warp_reduce],
    "ballot": [_MEMBERS, _ballot],
}
