"""What threads do together: barriers, votes, exchanges within a warp, and trading registers."""

from __future__ import annotations

import numpy as np

from zellige.cuda.isa import WARP
from zellige.cuda.sim.expressions import Evaluate, Expressions
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.operands import Instruction, Parts, Wait, scalar_operand
from zellige.interpreter import collectives
from zellige.interpreter.scalars import Array
from zellige.ir import Call, walk

CONVERGENCE = Wait(lambda group: group.machine.barriers.converged(group), lambda _: "the rest of their warp")
WARPGROUP_CONVERGENCE = Wait(
    lambda group: group.machine.barriers.warpgroups_converged(group), lambda _: "the rest of their warpgroup"
)

_BLOCK_BARRIER = Wait(lambda group: group.machine.barriers.passed_block(group), lambda _: "the whole block")


def require_whole_warps(group: Group, op: str) -> None:
    if not group.has_whole_warps:
        lane = group.lanes[np.argmax(np.bincount(group.warps)[group.warps] != WARP)]
        raise group.machine.fault(f"{op} needs all {WARP} threads of a warp", lane)


def _named_barrier(number: Evaluate, count: int, waits: bool) -> Parts:
    def arrive(group: Group) -> None:
        group.machine.barriers.arrive_at_named(group, number(group), count, waits)

    def awaited(group: Group) -> str:
        return f"{count} threads at barrier {group.spread(number(group))[0]}"

    wait = Wait(lambda group: group.machine.barriers.passed_named(group), awaited)
    return [CONVERGENCE, arrive, wait] if waits else [CONVERGENCE, arrive]


def _barrier(expressions: Expressions, call: Call) -> Parts:
    if "id" in call.attrs:
        return _named_barrier(lambda group: call.attrs["id"], call.attrs["count"], True)
    return [CONVERGENCE, lambda group: group.machine.barriers.arrive_at_block(group), _BLOCK_BARRIER]


def _barrier_by_operand(expressions: Expressions, call: Call) -> Parts:
    number = scalar_operand(expressions, call, 0)
    return _named_barrier(number, call.attrs["count"], waits=walk.spec(call).blocks)


def _block_any(expressions: Expressions, call: Call) -> Parts:
    vote, (result,) = scalar_operand(expressions, call, 0), expressions.bind(call.results[0])

    def arrive(group: Group) -> None:
        group.machine.barriers.arrive_at_block(group, vote(group))

    def collect(group: Group) -> None:
        group[result] = group.machine.barriers.verdicts.flat[group.lanes]

    return [CONVERGENCE, arrive, _BLOCK_BARRIER, collect]


def _members(expressions: Expressions, call: Call) -> tuple[Evaluate, Wait]:
    """The mask that ends a warp operation's operands, and the wait for its lanes."""
    members = scalar_operand(expressions, call, len(call.args) - 1)
    wait = Wait(lambda group: group.machine.barriers.converged(group, members(group)), CONVERGENCE.awaited)
    return members, wait


def _warp_barrier(expressions: Expressions, call: Call) -> Parts:
    def run(group: Group) -> None:
        clocks = group.machine.clocks
        clocks.learn(group.warps, group.threads, clocks.now)

    return [_members(expressions, call)[1], run]


_FOLDS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}


def _shuffle(expressions: Expressions, call: Call) -> Parts:
    value, operand = (expressions.compile(call.scalar(position)) for position in (0, 1))
    wait, (result, _) = _members(expressions, call)[1], expressions.bind(call.results[0], True)
    mode, width = call.attrs["mode"], call.attrs["width"]

    def run(group: Group) -> None:
        values, undefined = group.spread(value(group)), group.take_undefined()
        step = collectives.shuffle_source(mode, width, group.threads, operand(group)) - group.threads
        if group.has_whole_warps:
            source = np.arange(group.size) + step
        else:
            source = np.minimum(np.searchsorted(group.lanes, group.lanes + step), group.size - 1)
            group.add_undefined(group.threads[source] != group.threads + step)
        if undefined is not None:
            group.add_undefined(undefined[source])
        group[result], group[~result] = values[source], group.take_undefined()

    return [wait, run]


def _warp_reduce(expressions: Expressions, call: Call) -> Parts:
    value, fold = expressions.compile(call.scalar(0)), _FOLDS[call.attrs["op"]]
    wait, (result, _) = _members(expressions, call)[1], expressions.bind(call.results[0], True)

    def run(group: Group) -> None:
        values, undefined = group.spread(value(group)), group.take_undefined()
        if undefined is not None:
            group.add_undefined(undefined.reshape(-1, WARP).any(axis=1).repeat(WARP))
        folded = fold.reduce(values.reshape(-1, WARP), axis=1, dtype=values.dtype)
        group[result], group[~result] = folded.repeat(WARP), group.take_undefined()

    return [wait, run]


def _ballot(expressions: Expressions, call: Call) -> Parts:
    vote, (members, wait) = scalar_operand(expressions, call, 0), _members(expressions, call)
    (result,) = expressions.bind(call.results[0])

    def run(group: Group) -> None:
        bits = group.spread(vote(group)).astype(np.int64) << group.threads % WARP
        group[result] = np.bincount(group.warps, bits).astype(np.uint32)[group.warps] & members(group)

    return [run] if call.attrs.get("present") else [wait, run]


def _set_max_registers(expressions: Expressions, call: Call) -> Parts:
    count, increase = call.attrs["count"], call.attrs["increase"]
    wait = Wait(
        lambda group: group.machine.barriers.set_registers(group, count, increase),
        lambda group: f"{count} registers each, which the block's pool does not hold",
    )
    return [WARPGROUP_CONVERGENCE, wait]


def _cluster_barrier(expressions: Expressions, call: Call) -> Parts:
    waits = call.op == "cluster_wait"
    wait = Wait(lambda group: group.machine.barriers.passed_cluster(group), lambda _: "the whole cluster")
    return [CONVERGENCE, lambda group: group.machine.barriers.step_at_cluster(group, waits), *[wait] * waits]


def _grid_meeting(expressions: Expressions, call: Call) -> Parts:
    def arrive(group: Group) -> None:
        group.machine.barriers.changes += 1
        group.machine.rivals.arrive(group.machine.numbers[group.blocks])

    def is_over(group: Group) -> Array:
        return group.machine.rivals.have_met(group.machine.numbers[group.blocks])

    return [arrive, Wait(is_over, lambda group: "the other blocks")]


INSTRUCTIONS: dict[str, Instruction] = {
    "barrier": _barrier,
    "barrier_arrive": _barrier_by_operand,
    "barrier_wait": _barrier_by_operand,
    **dict.fromkeys(("cluster_arrive", "cluster_wait"), _cluster_barrier),
    "grid_meeting": _grid_meeting,
    "block_any": _block_any,
    "warp_barrier": _warp_barrier,
    "shuffle": _shuffle,
    "warp_reduce": _warp_reduce,
    "ballot": _ballot,
    "set_max_registers": _set_max_registers,
}
