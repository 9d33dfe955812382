"""Where threads meet: a warp's votes and exchanges, barriers of every reach, and the register pool."""

from dataclasses import dataclass, field

import numpy as np

from zellige.cuda.isa import NAMED_BARRIERS, WARP, WARPGROUP, CudaProgram
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.operands import Instruction, Operands, Wait
from zellige.cuda.sim.ordering import Clocks
from zellige.cuda.target import REGISTERS_PER_MULTIPROCESSOR
from zellige.interpreter.collectives import RUNNING, shuffle_source
from zellige.interpreter.scalars import Array
from zellige.ir import walk

_REGISTER_COUNTS = range(24, 257, 8)


@dataclass
class _Named:
    count: int
    sleepers: dict[int, Array] = field(default_factory=dict)
    """For each warp that has arrived, its lanes that wait."""
    clock: Array = 0


class Barriers:
    def __init__(self, program: CudaProgram, clocks: Clocks, threads: Array) -> None:
        """`threads` has a row of thread indices for each block."""
        self.clocks, self.ranks, shape = clocks, program.cluster_size, threads.shape
        self.changes = 0
        """Grows with whatever may end a wait."""
        self.live: Array = threads < program.threads
        self.at_block_barrier = np.zeros(shape, bool)
        self.votes, self.verdicts = np.zeros(shape, bool), np.zeros(shape, bool)
        self.at_named_barrier: Array = np.zeros(self.live.size, bool)
        self.named: dict[tuple[int, int], _Named] = {}
        start = REGISTERS_PER_MULTIPROCESSOR // (max(program.min_blocks, 1) * program.threads) // 8 * 8
        self.registers = np.full(self.clocks.warps, min(start, _REGISTER_COUNTS[-1]))
        self.free_registers = [0] * self.ranks
        self.cluster_steps = np.zeros(self.live.size, int)
        """For each lane, how many arrivals and waits at the cluster's barrier it has begun."""
        self.cluster_clocks: dict[int, Array] = {}

    def retire(self, group: Group) -> None:
        self.live.flat[group.lanes] = False
        self.open_block_barriers()

    def open_block_barriers(self) -> None:
        self.changes += 1
        waiting = self.at_block_barrier
        if (complete := (waiting == self.live).all(1) & waiting.any(1)).any():
            self.verdicts[complete] = (self.votes & waiting)[complete].any(1, keepdims=True)
            waiting[complete] = False
            if self.ranks == 1:
                return self.clocks.join_blocks(complete)
            for lanes in np.arange(waiting.size).reshape(waiting.shape)[complete]:
                self.clocks.acquire(np.unique(self.clocks.warp_of[lanes]), self.clocks.released_by(lanes))


def converged(op: Operands, group: Group, members: Array = None) -> Array:
    """Whether the group holds the live lanes of each lane's warp, or those in its mask `members`."""
    if group.has_whole_warps:
        return True
    clocks, absent = group.machine.clocks, group.machine.barriers.live.flatten()
    absent[group.rows] = False
    bits = np.bincount(clocks.warp_of, absent << clocks.thread_of % WARP).astype(np.uint32)[group.warps]
    return (bits if members is None else bits & members) == 0


def _warpgroups_converged(op: Operands, group: Group) -> Array:
    warpgroups = group.threads // WARPGROUP
    return np.bincount(warpgroups)[warpgroups] == WARPGROUP


CONVERGENCE = Wait(converged, lambda *_: "the rest of their warp")
WARPGROUP_CONVERGENCE = Wait(_warpgroups_converged, lambda *_: "the rest of their warpgroup")


def _arrive_at_block(op: Operands, group: Group) -> None:
    barriers = group.machine.barriers
    barriers.votes.reshape(-1)[group.rows] = op.scalar(group, 0) if op.values else False
    barriers.at_block_barrier.reshape(-1)[group.rows] = True
    barriers.open_block_barriers()


def _passed_block(op: Operands, group: Group) -> Array:
    return ~group.machine.barriers.at_block_barrier.reshape(-1)[group.rows]


def _collect_verdict(op: Operands, group: Group) -> None:
    op.give(group, group.machine.barriers.verdicts.flat[group.lanes])


def _step_at_cluster(op: Operands, group: Group) -> None:
    machine, barriers, waits = group.machine, group.machine.barriers, op.call.op == "cluster_wait"
    steps = barriers.cluster_steps[group.lanes]
    if (bad := steps % 2 != waits).any():
        raise machine.fault("arrivals and waits at a cluster's barrier must alternate", group.lanes[bad][0])
    barriers.cluster_steps[group.lanes] += 1
    barriers.changes += 1
    for step in () if waits else np.unique(steps):
        released = machine.clocks.released_by(group.lanes[steps == step])
        barriers.cluster_clocks[step // 2] = np.maximum(barriers.cluster_clocks.get(step // 2, 0), released)


def _passed_cluster(op: Operands, group: Group) -> Array:
    barriers = group.machine.barriers
    phases = (barriers.cluster_steps[barriers.live.ravel()].min() + 1) // 2
    if (passed := barriers.cluster_steps[group.lanes] <= 2 * phases).any():
        barriers.clocks.acquire(np.unique(group.warps[passed]), barriers.cluster_clocks[phases - 1])
    return passed


def _arrive_at_grid(op: Operands, group: Group) -> None:
    group.machine.barriers.changes += 1
    group.machine.rivals.arrive(group.machine.numbers[group.blocks])


def _passed_grid(op: Operands, group: Group) -> Array:
    return group.machine.rivals.have_met(group.machine.numbers[group.blocks])


def _names(op: Operands, group: Group) -> Array:
    return group.spread(op.scalar(group, 0) if op.values else op.attrs["id"])


def _arrive_at_named(op: Operands, group: Group) -> None:
    """Hardware counts a whole warp for each that arrives."""
    machine, barriers, clocks = group.machine, group.machine.barriers, group.machine.clocks
    ids, count, waits = _names(op, group), op.attrs["count"], walk.spec(op.call).blocks
    barriers.at_named_barrier[group.rows] = waits
    barriers.changes += 1
    for warp in group.distinct_warps:
        inside = group.warps == warp
        lanes, number = group.lanes[inside], int(ids[inside][0])
        if not 0 <= number < NAMED_BARRIERS or count % WARP or (ids[inside] != number).any():
            raise machine.fault(f"there is no named barrier {number} of {count} threads", lanes[0])
        barrier = barriers.named.setdefault(key := (machine.home_of[lanes[0]], number), _Named(count))
        if barrier.count != count:
            message = f"barrier {number} is used for {barrier.count} and for {count} threads at once"
            raise machine.fault(message, lanes[0])
        if warp in barrier.sleepers:
            raise machine.fault(f"a warp arrives twice in one round of barrier {number}", lanes[0])
        barrier.sleepers[warp] = lanes if waits else lanes[:0]
        barrier.clock = np.maximum(barrier.clock, clocks.released_by(lanes))
        if WARP * len(barrier.sleepers) == count:
            woken = np.concatenate(list(barrier.sleepers.values()))
            clocks.acquire(np.unique(clocks.warp_of[woken]), barrier.clock)
            barriers.at_named_barrier[woken] = False
            del barriers.named[key]


def _set_registers(op: Operands, group: Group) -> Array:
    """Returns which lanes got their registers."""
    machine, barriers, granted = group.machine, group.machine.barriers, np.zeros(group.size, bool)
    count, increase = op.attrs["count"], op.attrs["increase"]
    if count not in _REGISTER_COUNTS or not machine.plan.program.min_blocks:
        raise machine.fault(f"setmaxnreg cannot set {count} registers here", group.lanes[0])
    for warpgroup in np.unique(group.threads // WARPGROUP):
        inside = group.threads // WARPGROUP == warpgroup
        warps = np.unique(group.warps[inside])
        held, rank = int(barriers.registers[warps[0]]), warpgroup * WARPGROUP // machine.width
        if count != held and (count > held) != increase:
            name = "setmaxnreg.inc" if increase else "setmaxnreg.dec"
            raise machine.fault(f"{name} cannot go from {held} to {count} registers", group.lanes[inside][0])
        if count - held <= barriers.free_registers[rank]:
            barriers.free_registers[rank] -= count - held
            barriers.registers[warps], granted[inside] = count, True
            barriers.changes += 1
    return granted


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
    folded = RUNNING[op.attrs["op"]].reduce(values.reshape(-1, WARP), axis=1, dtype=values.dtype)
    op.give(group, folded.repeat(WARP), undefined)


def _ballot(op: Operands, group: Group) -> None:
    bits = group.spread(op.scalar(group, 0)).astype(np.int64) << group.threads % WARP
    op.give(group, np.bincount(group.warps, bits).astype(np.uint32)[group.warps] & op.scalar(group, 1))


_MEMBERS = Wait(_members_arrived, CONVERGENCE.awaited)
_BLOCK = Wait(_passed_block, lambda *_: "the whole block")
_NAMED = Wait(
    lambda op, group: ~group.machine.barriers.at_named_barrier[group.rows],
    lambda op, group: f"{op.attrs['count']} threads at barrier {_names(op, group)[0]}",
)
_POOL = Wait(
    _set_registers, lambda op, _: f"{op.attrs['count']} registers each, which the block's pool does not hold"
)
INSTRUCTIONS: dict[str, Instruction] = {
    "barrier": [CONVERGENCE, _arrive_at_block, _BLOCK],
    "block_any": [CONVERGENCE, _arrive_at_block, _BLOCK, _collect_verdict],
    "barrier_arrive": [CONVERGENCE, _arrive_at_named],
    "barrier_wait": [CONVERGENCE, _arrive_at_named, _NAMED],
    "cluster_arrive": [CONVERGENCE, _step_at_cluster],
    "cluster_wait": [CONVERGENCE, _step_at_cluster, Wait(_passed_cluster, lambda *_: "the whole cluster")],
    "grid_meeting": [_arrive_at_grid, Wait(_passed_grid, lambda *_: "the other blocks")],
    "set_max_registers": [WARPGROUP_CONVERGENCE, _POOL],
    "warp_barrier": [_MEMBERS, _warp_barrier],
    "shuffle": [_MEMBERS, _shuffle],
    "warp_reduce": [_MEMBERS, _warp_reduce],
    "ballot": [_MEMBERS, _ballot],
}
