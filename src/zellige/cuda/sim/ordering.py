"""Happens-before, and the search for accesses that it leaves unordered.

Every access is made by an agent at a time. An agent is a thread, or something that works for one:
its cp.async queue; its warp's wgmma queue or TMA stores; the TMA loads of an mbarrier.
Each warp has a vector clock, which says up to what time it knows each agent's accesses to be over.
A wait advances the entry of an asynchronous agent, so a missing wait is a race like any other.
A second entry for each ordinary agent says how far a proxy fence has covered its accesses.
A cluster counts as one block here, whose ranks have their threads one after another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from zellige.cuda.isa import WARP
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer, Stmt

# A stamp is the time, buffer, atomicity, lane and agent of a write, packed in that order.
_LANE_SHIFT, _ATOMIC_SHIFT, _BUFFER_SHIFT, _TIME_SHIFT = 16, 30, 31, 39
MOST_LANES = 1 << _ATOMIC_SHIFT - _LANE_SHIFT
_AGENT_MASK, _BUFFER_MASK = (1 << _LANE_SHIFT) - 1, (1 << _TIME_SHIFT - _BUFFER_SHIFT) - 1
_LEAST_MBARRIERS = 128


_Excuse = Callable[[Array], Array]
"""From the stamps of earlier writes, where they need no order with an access."""


class Actors(NamedTuple):
    """Who makes some accesses: the issuing lanes and the agents. Both broadcast against the addresses."""

    lanes: Array
    agents: Array
    is_async: bool = False
    needs_proxy_fence: bool = False
    ranks: Array = None
    """Whose shared memory they reach, if not their own."""


class Access(NamedTuple):
    """One instruction's accesses. Each covers a row of the memory's units, taken `width` at a time."""

    buffer: Buffer
    number: int
    """That of the buffer in a stamp."""
    actors: Actors
    rows: Array
    width: int
    extent: tuple[int, int]
    """Loose bounds on the offsets."""
    time: int


class Event(NamedTuple):
    lane: int
    agent: int
    time: int
    verb: str


class Conflict(Exception):
    """Two unordered accesses; the machine puts it in the user's terms."""

    def __init__(self, earlier: Event, later: Event, lacks_fence: bool = False) -> None:
        self.earlier, self.later, self.lacks_fence = earlier, later, lacks_fence


class Clocks:
    def __init__(self, blocks: int, threads: int, has_async_proxy: bool, start: int) -> None:
        self.threads, self.warps = threads, -(-threads // WARP)
        self.block_of, self.thread_of = np.divmod(np.arange(blocks * threads), threads)
        self.warp_of = self.block_of * self.warps + self.thread_of // WARP
        self.first_cp_async = threads
        self.first_wgmma = 2 * threads
        self.first_tma_store = self.first_wgmma + self.warps
        self.first_mbarrier = self.first_tma_store + self.warps
        self.first_fenced = self.first_mbarrier + max(_LEAST_MBARRIERS, threads // 4)
        agents = self.first_fenced + self.first_wgmma if has_async_proxy else self.first_wgmma
        self.known = np.zeros((blocks * self.warps, agents), np.int32)
        self.has_async_proxy = has_async_proxy
        self.start = self.now = start
        self.history: list[Any] = [None]
        """What happened at each time since `start`."""
        self.shadows: list[Shadow] = []

    def tick(self, what: object = None) -> int:
        self.history.append(what)
        self.now += 1
        return self.now

    def happening(self, time: int) -> tuple[Stmt, Buffer]:
        return self.history[time - self.start]

    def settle(self) -> None:
        """Check recent writes against earlier reads. It must precede any growth of what warps know."""
        for shadow in self.shadows:
            if shadow.written:
                shadow.check_reads()

    def released_by(self, lanes: Array) -> Array:
        """The clock that lanes of one block hand over when they arrive somewhere."""
        clock = self.known[np.unique(self.warp_of[lanes])].max(0)
        clock[self.thread_of[lanes]] = self.now
        return clock

    def acquire(self, warps: Array, clock: Array) -> None:
        self.settle()
        self.known[warps] = np.maximum(self.known[warps], clock)

    def learn(self, warps: Array, agents: Array, time: Array) -> None:
        self.settle()
        self.known[warps, agents] = np.maximum(self.known[warps, agents], time)

    def join_blocks(self, blocks: Array) -> None:
        """A barrier in the blocks of a mask."""
        self.settle()
        known = self.known.reshape(len(blocks), self.warps, -1)
        joined = known[blocks].max(1, keepdims=True)
        joined[..., : self.threads] = self.now
        known[blocks] = joined
        if blocks.all() and not self.has_async_proxy:
            for shadow in self.shadows:
                shadow.reads = [read for read in shadow.reads if read.actors.is_async]

    def describe_agent(self, agent: int) -> str:
        firsts = {
            "a TMA load of ": self.first_mbarrier,
            "a TMA store of ": self.first_tma_store,
            "a wgmma of the warp of ": self.first_wgmma,
            "a cp.async of ": self.first_cp_async,
        }
        return next((text for text, first in firsts.items() if agent >= first), "")


def _first(bad: Array, *arrays: Array) -> list[int]:
    position = np.unravel_index(np.argmax(bad), bad.shape)
    return [int(np.broadcast_to(array, bad.shape)[position]) for array in arrays]


def _lanes_in(stamps: Array) -> Array:
    return stamps >> _LANE_SHIFT & MOST_LANES - 1


def is_stale(stamps: Array, access: Access) -> Array:
    """Which units were last written through another buffer than that of the access."""
    return stamps >> _BUFFER_SHIFT & _BUFFER_MASK != access.number & _BUFFER_MASK


def _write_event(stamp: int) -> Event:
    verb = "updates it atomically" if stamp >> _ATOMIC_SHIFT & 1 else "writes it"
    return Event(_lanes_in(stamp), stamp & _AGENT_MASK, stamp >> _TIME_SHIFT, verb)


def _column(array: Array) -> Array:
    return np.asarray(array)[..., None]


class Shadow:
    """The last write of each unit of a memory, and the reads that a later write may yet conflict with."""

    def __init__(self, units: int, spans_blocks: bool) -> None:
        self.stamps: Array = np.zeros(units, np.int64)
        self.spans_blocks = spans_blocks

    def attach(self, clocks: Clocks) -> None:
        self.clocks, self.reads, self.written = clocks, list[Access](), list[tuple[int, int]]()
        clocks.shadows.append(self)

    def _stamps_at(self, access: Access) -> Array:
        stamps = self.stamps.reshape(-1, access.width).take(access.rows, 0)
        return stamps[..., :1] if access.width > 1 and (stamps == stamps[..., :1]).all() else stamps

    def _require_order(self, stamps: Array, actors: Actors, verb: str, excuse: _Excuse) -> None:
        clocks = self.clocks
        if (latest := stamps.max()) >> _TIME_SHIFT <= clocks.start:
            return
        is_uniform = actors.is_async and stamps.min() == latest
        prior = latest.reshape((1,) * stamps.ndim) if is_uniform else stamps
        lanes, agents, times = _column(actors.lanes), prior & _AGENT_MASK, prior >> _TIME_SHIFT
        warps = clocks.warp_of[lanes]
        unordered = (clocks.known[warps, agents] < times) & (agents != clocks.thread_of[lanes])
        bad = unordered
        if actors.needs_proxy_fence:
            entries = np.where(agents < clocks.first_wgmma, agents + clocks.first_fenced, agents)
            bad = unordered | (clocks.known[warps, entries] < times)
        if not bad.any():
            return
        bad = bad & (times > clocks.start) & ~excuse(prior)
        if self.spans_blocks:
            bad = bad & (_lanes_in(prior) // clocks.threads == clocks.block_of[lanes])
        if bad.any():
            stamp, lane, agent, is_race = _first(bad, prior, lanes, _column(actors.agents), unordered)
            raise Conflict(_write_event(stamp), Event(lane, agent, clocks.now, verb), not is_race)

    def read(self, access: Access) -> Array:
        """Record a read, and return the stamps that it meets."""
        stamps = self._stamps_at(access)
        self._require_order(stamps, access.actors, "reads it", lambda prior: np.False_)
        self.reads.append(access)
        return stamps

    def write(self, access: Access, unchanged: Callable[[], Array] | None) -> Array:
        """As `read`. It is atomic unless `unchanged` can say where it leaves the bits as they are."""
        stamps, actors = self._stamps_at(access), access.actors

        def excuse(prior: Array) -> Array:
            if unchanged is None:
                return prior >> _ATOMIC_SHIFT & 1 == 1
            if actors.is_async:
                return np.False_
            return _column(unchanged()) & (prior & _AGENT_MASK < self.clocks.threads)

        self._require_order(stamps, actors, "writes it", excuse)
        head = access.time << _TIME_SHIFT | (access.number & _BUFFER_MASK) << _BUFFER_SHIFT
        own = actors.lanes << _LANE_SHIFT | actors.agents | (head | (unchanged is None) << _ATOMIC_SHIFT)
        self.stamps.reshape(-1, access.width)[access.rows] = _column(own)
        if self.reads:
            self.written.append(access.extent)
        return stamps

    def require_agreement(self, write: Access, overwritten: Array) -> None:
        """Refuse lanes of the last write whose value lost to that of another lane of their block."""
        block_of, actors, winners = self.clocks.block_of, write.actors, self.stamps[write.rows * write.width]
        if (bad := overwritten & (block_of[_lanes_in(winners)] == block_of[actors.lanes])).any():
            stamp, lane, agent = _first(bad, winners, actors.lanes, actors.agents)
            raise Conflict(Event(lane, agent, write.time, "writes it"), _write_event(stamp))

    def adopt_reads(self, lane: int, agent: int, until: int) -> None:
        """Count the reads that an agent made for a lane, up to a time, as ones that the lane makes now."""
        clocks, own = self.clocks, Actors(lane, self.clocks.thread_of[lane], needs_proxy_fence=True)
        for position, read in enumerate(self.reads):
            by = read.actors
            if by.is_async and np.all((by.agents == agent) & (by.lanes == lane)) and read.time <= until:
                now = clocks.tick(clocks.happening(read.time))
                self.reads[position] = read._replace(actors=own, time=now)

    def check_reads(self) -> None:
        lowest, highest = min(low for low, _ in self.written), max(high for _, high in self.written)
        self.written = []
        self.reads = [read for read in self.reads if self._outlives_writes(read, lowest, highest)]

    def _outlives_writes(self, read: Access, lowest: int, highest: int) -> bool:
        if read.extent[1] <= lowest or highest <= read.extent[0]:
            return True
        clocks, stamps = self.clocks, self._stamps_at(read)
        if (latest := stamps.max()) >> _TIME_SHIFT <= read.time:
            return True
        if stamps.min() == latest:
            stamps = latest.reshape((1,) * stamps.ndim)
        later = stamps >> _TIME_SHIFT > read.time
        writers = np.where(later, _lanes_in(stamps), 0)
        lanes, agents = _column(read.actors.lanes), _column(read.actors.agents)
        later_here = later & (clocks.block_of[writers] == clocks.block_of[lanes])
        warps = clocks.warp_of[writers]
        bad = unordered = (agents != clocks.thread_of[writers]) & (clocks.known[warps, agents] < read.time)
        by_tma = stamps & _AGENT_MASK >= clocks.first_mbarrier
        if not read.actors.needs_proxy_fence and by_tma.any():
            bad = unordered | (by_tma & (clocks.known[warps, agents + clocks.first_fenced] < read.time))
        if (bad := bad & later_here).any():
            stamp, lane, agent, is_race = _first(bad, stamps, lanes, agents, unordered)
            raise Conflict(Event(lane, agent, read.time, "reads it"), _write_event(stamp), not is_race)
        return not later.all()
