"""Mbarriers: their phases, what a wait at one orders, and the races on the mbarrier itself."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zellige.cuda.sim.groups import Group, varies
from zellige.cuda.sim.operands import CompiledRegion, Instruction, Operands, Wait
from zellige.cuda.sim.ordering import Actors
from zellige.errors import RaceError, Span
from zellige.interpreter.scalars import Array

_MOST_COUNT = 2**20 - 1


_Address = tuple[int, int]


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

    def race(self, group: Group, cause: str, lane: int) -> RaceError:
        notes = [f"in {group.machine.describe(lane)}", str(self)]
        return RaceError(f"a race on the mbarrier {self.name}: {cause}", group.machine.stmt.span, notes=notes)

    def require_current_phase(self, group: Group, lanes: Array) -> None:
        """An arrival that does not know of the last phase's end might have counted for that phase."""
        clocks = group.machine.clocks
        if (early := clocks.known[clocks.warp_of[lanes], self.agent] < self.completed_at).any():
            raise self.race(group, "nothing makes this wait for the end of its last phase", lanes[early][0])

    def advance(self, group: Group, more_bytes: int) -> None:
        """Await that many more bytes, and end the phase if it lacks nothing."""
        self.awaited_bytes += more_bytes
        if not self.pending and not self.awaited_bytes:
            self.phase, self.pending, self.published = self.phase + 1, self.count, self.gathered.copy()
            self.published[self.agent] = self.completed_at = group.machine.clocks.tick()
            group.machine.barriers.changes += 1


def _places(operand: CompiledRegion, group: Group, ranks: Array) -> Iterator[tuple[_Address, str, Array]]:
    """The rank and offset of each mbarrier that lanes name, its name, and which lanes those are."""
    starts, machine = operand.start(group), group.machine
    ranks = machine.home_of[group.rows] if ranks is None else group.spread(ranks)
    for start in np.unique(starts).tolist() if varies(starts) else (starts,):
        offset = np.array([machine.shared.offsets_bits(operand.buffer, start)])
        machine.shared.access(operand.buffer, offset, 64, Actors(group.lanes[:1], None), "use")
        for rank in range(machine.ranks):
            if (chosen := (starts == start) & (ranks == rank)).any():
                name = f"{operand.buffer.name}[{start}]" + f" of rank {rank}" * (machine.ranks > 1)
                yield (rank, int(offset[0])), name, chosen


def named_by(op: Operands, group: Group, ranks: Array = None) -> Iterator[tuple[MBarrier, Array]]:
    """The mbarriers of the call's last region, each with its users, who must know of its initialisation."""
    clocks, by_tma = group.machine.clocks, op.call.op == "tma_load"
    for place, name, chosen in _places(op.regions[-1], group, ranks):
        lanes = group.lanes[chosen]
        if (barrier := group.machine.mbarriers.get(place)) is None:
            raise group.machine.fault(f"the mbarrier {name} is used before it is initialised", lanes[0])
        author, time = barrier.born
        early = clocks.known[clocks.warp_of[lanes], author + by_tma * clocks.first_fenced] < time
        if (early := early if by_tma else early & (lanes != author)).any():
            cause = f"no {'proxy fence' if by_tma else 'barrier'} lies between its initialisation and its use"
            raise barrier.race(group, cause, lanes[early][0])
        yield barrier, chosen


def _initialise(op: Operands, group: Group) -> None:
    (operand,), machine, count = op.regions, group.machine, op.attrs["count"]
    operand.write_memory(group, group.actors, np.uint64(0))
    for place, name, chosen in _places(operand, group, None):
        lane, old = int(group.lanes[chosen][0]), machine.mbarriers.get(place)
        if not 1 <= count <= _MOST_COUNT:
            raise machine.fault(f"the mbarrier {name} cannot expect {count} arrivals", lane)
        agent = old.agent if old else machine.clocks.first_mbarrier + len(machine.mbarriers)
        assert agent < machine.clocks.first_fenced, "too many mbarriers to simulate"
        machine.mbarriers[place] = MBarrier(name, agent, count, count, (lane, machine.clocks.now))


def _arrive(op: Operands, group: Group) -> None:
    machine = group.machine
    for barrier, chosen in named_by(op, group, op.scalar(group, 1) if op.values else None):
        lanes, home = group.lanes[chosen], barrier.born[0] // machine.width
        # Blocks that release a stage to each other cannot know more than that the other is done with it.
        barrier.require_current_phase(group, lanes[machine.home_of[lanes] == home])
        if len(lanes) > barrier.pending:
            raise barrier.race(group, f"{len(lanes)} threads arrive, more than the phase expects", lanes[0])
        barrier.pending, barrier.last_arrival = barrier.pending - len(lanes), machine.stmt.span
        barrier.gathered = np.maximum(barrier.gathered, machine.clocks.released_by(lanes))
        barrier.advance(group, op.attrs.get("expect_bytes", 0) * len(lanes))


def _expect_bytes(op: Operands, group: Group) -> None:
    for barrier, chosen in named_by(op, group):
        barrier.require_current_phase(group, group.lanes[chosen])
        barrier.advance(group, int(group.spread(op.scalar(group, 1))[chosen].sum()))


def _expect_copies(op: Operands, group: Group) -> None:
    clocks = group.machine.clocks
    for barrier, chosen in named_by(op, group):
        barrier.require_current_phase(group, group.lanes[chosen])
        finished, queues = np.zeros_like(clocks.known[0]), clocks.first_cp_async + group.threads[chosen]
        finished[queues] = clocks.now
        group.machine.arriving_queues.update(queues.tolist())
        barrier.gathered = np.maximum(barrier.gathered, finished)
        barrier.advance(group, 0)


def _phase_is_over(op: Operands, group: Group) -> Array:
    over, parities = np.zeros(group.size, bool), op.scalar(group, 1)
    if np.any(bad := (parities < 0) | (parities > 1)):
        raise group.machine.fault("a phase parity must be 0 or 1", group.lanes[np.argmax(bad)])
    for barrier, chosen in named_by(op, group):
        if (passing := chosen & (parities != barrier.phase % 2)).any():
            warps = group.distinct_warps if passing.all() else np.unique(group.warps[passing])
            group.machine.clocks.acquire(warps, barrier.published)
            over |= passing
    return over


INSTRUCTIONS: dict[str, Instruction] = {
    "mbarrier_init": [_initialise],
    "mbarrier_arrive": [_arrive],
    "mbarrier_expect": [_expect_bytes],
    "cp_async_arrive": [_expect_copies],
    "mbarrier_wait": [Wait(_phase_is_over, lambda op, group: f"an mbarrier: {next(named_by(op, group))[0]}")],
}
