"""Everything that threads wait at: the block's barrier, named barriers, mbarriers and the register pool."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from zellige.cuda.isa import NAMED_BARRIERS, WARP, WARPGROUP
from zellige.cuda.sim.groups import Group
from zellige.cuda.target import REGISTERS_PER_MULTIPROCESSOR
from zellige.errors import RaceError, Span
from zellige.interpreter.scalars import Array

if TYPE_CHECKING:
    from zellige.cuda.sim.machine import Machine

_MOST_MBARRIER_COUNT = 2**20 - 1
_REGISTER_COUNTS = range(24, 257, 8)


@dataclass
class _Named:
    count: int
    sleepers: dict[int, Array] = field(default_factory=dict)
    """For each warp that has arrived, its lanes that wait."""
    clock: Array = 0


@dataclass
class MBarrier:
    name: str
    agent: int
    count: int
    pending: int
    born: tuple[int, int]
    """The thread that initialised it, and when."""
    awaited_bytes: int = 0
    phase: int = 0
    completed_at: int = 0
    gathered: Array = 0
    """The clock of the arrivals so far."""
    published: Array = 0
    """The clock of the last complete phase."""
    last_load: int = 0
    last_arrival: Span | None = None

    def __str__(self) -> str:
        lack = f"{self.pending} arrivals and {self.awaited_bytes} bytes"
        last = f"; the last arrival was at {self.last_arrival}" if self.last_arrival else ""
        return f"{self.name} is in phase {self.phase} and lacks {lack}{last}"


class Barriers:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.clocks = machine, machine.clocks
        program, shape = machine.plan.program, (len(machine.coordinates), machine.width)
        self.changes = 0
        """Grows with whatever may end a wait."""
        self.live: Array = machine.index_of.reshape(shape) < program.threads
        self.at_block_barrier = np.zeros(shape, bool)
        self.votes, self.verdicts = np.zeros(shape, bool), np.zeros(shape, bool)
        self.at_named_barrier = np.zeros(self.live.size, bool)
        self.named: dict[tuple[int, int], _Named] = {}
        self.mbarriers: dict[tuple[int, int], MBarrier] = {}
        self.arriving_queues: set[int] = set()
        start = REGISTERS_PER_MULTIPROCESSOR // (max(program.min_blocks, 1) * program.threads) // 8 * 8
        self.registers = np.full(self.clocks.warps, min(start, _REGISTER_COUNTS[-1]))
        self.free_registers = [0] * machine.ranks
        self.cluster_steps = np.zeros(self.live.size, int)
        """For each lane, how many arrivals and waits at the cluster's barrier it has begun."""
        self.cluster_clocks: dict[int, Array] = {}

    def retire(self, group: Group) -> None:
        self.live.flat[group.lanes] = False
        self._open_block_barriers()

    def converged(self, group: Group, members: Array = None) -> Array:
        """Whether the group holds the live lanes of each lane's warp, or those in its mask `members`."""
        if group.has_whole_warps:
            return True
        clocks, absent = self.clocks, self.live.flatten()
        absent[group.rows] = False
        bits = np.bincount(clocks.warp_of, absent << clocks.thread_of % WARP).astype(np.uint32)[group.warps]
        return (bits if members is None else bits & members) == 0

    def warpgroups_converged(self, group: Group) -> Array:
        warpgroups = group.threads // WARPGROUP
        return np.bincount(warpgroups)[warpgroups] == WARPGROUP

    def arrive_at_block(self, group: Group, votes: Array = False) -> None:
        self.at_block_barrier.reshape(-1)[group.rows] = True
        self.votes.reshape(-1)[group.rows] = votes
        self._open_block_barriers()

    def _open_block_barriers(self) -> None:
        self.changes += 1
        waiting = self.at_block_barrier
        if (complete := (waiting == self.live).all(1) & waiting.any(1)).any():
            self.verdicts[complete] = (self.votes & waiting)[complete].any(1, keepdims=True)
            waiting[complete] = False
            if self.machine.ranks == 1:
                return self.clocks.join_blocks(complete)
            for lanes in np.arange(waiting.size).reshape(waiting.shape)[complete]:
                self.clocks.acquire(np.unique(self.clocks.warp_of[lanes]), self.clocks.released_by(lanes))

    def step_at_cluster(self, group: Group, waits: bool) -> None:
        steps = self.cluster_steps[group.lanes]
        if (bad := steps % 2 != waits).any():
            raise self.machine.fault(
                "arrivals and waits at a cluster's barrier must alternate", group.lanes[bad][0]
            )
        self.cluster_steps[group.lanes] += 1
        self.changes += 1
        for step in () if waits else np.unique(steps):
            released = self.clocks.released_by(group.lanes[steps == step])
            self.cluster_clocks[step // 2] = np.maximum(self.cluster_clocks.get(step // 2, 0), released)

    def passed_cluster(self, group: Group) -> Array:
        phases = (self.cluster_steps[self.live.ravel()].min() + 1) // 2
        if (passed := self.cluster_steps[group.lanes] <= 2 * phases).any():
            self.clocks.acquire(np.unique(group.warps[passed]), self.cluster_clocks[phases - 1])
        return passed

    def passed_block(self, group: Group) -> Array:
        return ~self.at_block_barrier.reshape(-1)[group.rows]

    def arrive_at_named(self, group: Group, ids: Array, count: int, waits: bool) -> None:
        """Hardware counts a whole warp for each that arrives."""
        ids, self.at_named_barrier[group.rows] = group.spread(ids), waits
        self.changes += 1
        for warp in group.distinct_warps:
            inside = group.warps == warp
            lanes, number = group.lanes[inside], int(ids[inside][0])
            if not 0 <= number < NAMED_BARRIERS or count % WARP or (ids[inside] != number).any():
                raise self.machine.fault(f"there is no named barrier {number} of {count} threads", lanes[0])
            barrier = self.named.setdefault(key := (self.machine.home_of[lanes[0]], number), _Named(count))
            if barrier.count != count:
                message = f"barrier {number} is used for {barrier.count} and for {count} threads at once"
                raise self.machine.fault(message, lanes[0])
            if warp in barrier.sleepers:
                raise self.machine.fault(f"a warp arrives twice in one round of barrier {number}", lanes[0])
            barrier.sleepers[warp] = lanes if waits else lanes[:0]
            barrier.clock = np.maximum(barrier.clock, self.clocks.released_by(lanes))
            if WARP * len(barrier.sleepers) == count:
                woken = np.concatenate(list(barrier.sleepers.values()))
                self.clocks.acquire(np.unique(self.clocks.warp_of[woken]), barrier.clock)
                self.at_named_barrier[woken] = False
                del self.named[key]

    def passed_named(self, group: Group) -> Array:
        return ~self.at_named_barrier[group.rows]

    def initialise(self, place: tuple[int, int], name: str, count: int, lane: int) -> None:
        if not 1 <= count <= _MOST_MBARRIER_COUNT:
            raise self.machine.fault(f"the mbarrier {name} cannot expect {count} arrivals", lane)
        old = self.mbarriers.get(place)
        agent = old.agent if old else self.clocks.first_mbarrier + len(self.mbarriers)
        assert agent < self.clocks.first_fenced, "too many mbarriers to simulate"
        self.mbarriers[place] = MBarrier(name, agent, count, count, (lane, self.clocks.now))

    def mbarrier(self, place: tuple[int, int], name: str, lanes: Array, by_tma: bool = False) -> MBarrier:
        """The one at a rank and an offset. Lanes that are about to use it must know of its initialisation."""
        if (barrier := self.mbarriers.get(place)) is None:
            raise self.machine.fault(f"the mbarrier {name} is used before it is initialised", lanes[0])
        clocks, (author, time) = self.clocks, barrier.born
        early = clocks.known[clocks.warp_of[lanes], author + by_tma * clocks.first_fenced] < time
        if (early := early if by_tma else early & (lanes != author)).any():
            lack = "proxy fence" if by_tma else "barrier"
            cause = f"no {lack} lies between its initialisation and its use"
            raise self._race(cause, barrier, lanes[early][0])
        return barrier

    def _race(self, cause: str, barrier: MBarrier, lane: int) -> RaceError:
        notes = [f"in {self.machine.describe(lane)}", str(barrier)]
        message = f"a race on the mbarrier {barrier.name}: {cause}"
        return RaceError(message, self.machine.stmt.span, notes=notes)

    def arrive(self, barrier: MBarrier, lanes: Array, expect_bytes: int) -> None:
        # Blocks that release a stage to each other cannot know more than that the other is done with it.
        self._require_current_phase(
            barrier, lanes[self.machine.home_of[lanes] == barrier.born[0] // self.machine.width]
        )
        if len(lanes) > barrier.pending:
            raise self._race(f"{len(lanes)} threads arrive, more than the phase expects", barrier, lanes[0])
        barrier.pending, barrier.last_arrival = barrier.pending - len(lanes), self.machine.stmt.span
        barrier.awaited_bytes += expect_bytes * len(lanes)
        barrier.gathered = np.maximum(barrier.gathered, self.clocks.released_by(lanes))
        self._advance(barrier)

    def expect(self, barrier: MBarrier, lanes: Array, size_bytes: int, copies: bool) -> None:
        """The phase awaits more bytes, or the lanes' `copies` by cp.async."""
        self._require_current_phase(barrier, lanes)
        barrier.awaited_bytes += size_bytes
        if copies:
            finished = np.zeros_like(self.clocks.known[0])
            finished[queues := self.clocks.first_cp_async + self.clocks.thread_of[lanes]] = self.clocks.now
            self.arriving_queues.update(queues.tolist())
            barrier.gathered = np.maximum(barrier.gathered, finished)
        self._advance(barrier)

    def complete_bytes(self, barrier: MBarrier, lane: int, size_bytes: int) -> None:
        self._require_current_phase(barrier, np.array([lane]))
        barrier.awaited_bytes -= size_bytes
        barrier.last_load = self.clocks.now
        self._advance(barrier)

    def _require_current_phase(self, barrier: MBarrier, lanes: Array) -> None:
        """An arrival that does not know of the last phase's end might have counted for that phase."""
        early = self.clocks.known[self.clocks.warp_of[lanes], barrier.agent] < barrier.completed_at
        if early.any():
            cause = "nothing makes this wait for the end of its last phase"
            raise self._race(cause, barrier, lanes[early][0])

    def _advance(self, barrier: MBarrier) -> None:
        if not barrier.pending and not barrier.awaited_bytes:
            barrier.phase, barrier.pending = barrier.phase + 1, barrier.count
            barrier.published = barrier.gathered.copy()
            barrier.published[barrier.agent] = barrier.completed_at = self.clocks.tick()
            self.changes += 1

    def set_registers(self, group: Group, count: int, increase: bool) -> Array:
        """Returns which lanes got their registers."""
        granted = np.zeros(group.size, bool)
        if count not in _REGISTER_COUNTS or not self.machine.plan.program.min_blocks:
            raise self.machine.fault(f"setmaxnreg cannot set {count} registers here", group.lanes[0])
        for warpgroup in np.unique(group.threads // WARPGROUP):
            inside = group.threads // WARPGROUP == warpgroup
            warps = np.unique(group.warps[inside])
            held, rank = int(self.registers[warps[0]]), warpgroup * WARPGROUP // self.machine.width
            if count != held and (count > held) != increase:
                name = "setmaxnreg.inc" if increase else "setmaxnreg.dec"
                message = f"{name} cannot go from {held} to {count} registers"
                raise self.machine.fault(message, group.lanes[inside][0])
            if count - held <= self.free_registers[rank]:
                self.free_registers[rank] -= count - held
                self.registers[warps], granted[inside] = count, True
                self.changes += 1
        return granted
