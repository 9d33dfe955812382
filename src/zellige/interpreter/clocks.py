"""What happens before what among roles, by a vector clock for each warp.

Every access gets a tick, and belongs to an *agent*: the group of warps that runs its statement, or the
mbarrier that its asynchronous copy signals. A warp knows the latest tick of each agent that is behind it.
"""

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from zellige.errors import RaceError, Span
from zellige.interpreter.lanes import Lanes, Mask, both, compress
from zellige.interpreter.memory import Storage
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer
from zellige.ir.ops import WARP

_HARMLESS = {("reads", "reads"), ("updates", "updates"), ("writes", "rewrites")}
"""Pairs of an earlier and a later access. An update is atomic, and a rewrite changes no value."""


class Found(Exception):
    """Carries a race between roles past the handler of the interpreter's other errors."""


class Warp:
    def __init__(self, block: Lanes, rank: int, first: int) -> None:
        self.lanes = replace(block, values=dict(block.values))
        """The whole block's, with variables of its own."""
        self.rank, self.threads = rank, range(block.shape[1])[first : first + WARP]
        self.own = both(True, block.labels["thread"] // WARP == first // WARP)
        self.known = Counter[Any]()


def join(warps: Iterable[Warp], *others: Counter[Any]) -> None:
    clocks = [*(warp.known for warp in warps), *others]
    union = functools.reduce(operator.or_, clocks)
    for clock in clocks:
        clock |= union


@dataclass
class Phase:
    arrivals: int = 0
    owed_bytes: int = 0
    known: Counter[Any] = field(default_factory=Counter)


class Barrier:
    """An mbarrier, a named barrier or that of a cluster, with all its phases."""

    def __init__(self, count: int) -> None:
        self.count, self.phases = count, defaultdict[int, Phase](Phase)
        self.filling = 0
        """The phase that an arrival would join."""
        self._ended, self._seen = 0, Counter[Warp]()

    def ended(self) -> int:
        while self._ended < self.filling and self.phases[self._ended].owed_bytes <= 0:
            self._ended += 1
        return self._ended

    def arrive(self, warp: Warp, arrivals: int) -> None:
        warp.known[warp] += 1
        while arrivals:
            phase = self.phases[self.filling]
            taken = min(arrivals, self.count - phase.arrivals)
            phase.arrivals, arrivals = phase.arrivals + taken, arrivals - taken
            phase.known |= warp.known
            self.filling += phase.arrivals == self.count

    def phases_to_await(self, warp: Warp, parity: int) -> int:
        """The fewest that must end for a wait to pass. More may have ended, but only in this one run."""
        while self._seen[warp] < self.ended() and self.phases[self._seen[warp]].known <= warp.known:
            self._seen[warp] += 1
        return self._seen[warp] + (self._seen[warp] % 2 == parity)


class Accesses:
    """The latest access of each agent to each element of the storage that is watched."""

    def __init__(self, watched: Iterable[Storage]) -> None:
        self.ticks: dict[Storage, dict[tuple[Any, str], Array]] = {storage: {} for storage in watched}
        self.events: list[tuple[tuple[Warp, ...], str, Buffer, Span | None]] = []
        self.released = defaultdict[Storage, Counter[Any]](Counter)
        self.group: tuple[Warp, ...] = ()
        self.signalled: Barrier | None = None

    def touch(self, lanes: Lanes, buffer: Buffer, offsets: Array, mask: Mask, verb: str) -> None:
        storage, group, agent = lanes.places[buffer.root].storage, self.group, self.signalled or self.group
        if not group or mask is False or storage not in self.ticks:
            return
        if verb == "orders":
            return join(group, self.released[storage])
        width = buffer.dtype.bits // storage.unit_bits
        units = np.add.outer(compress(mask, offsets)[0] * width, np.arange(width))
        self.events.append((group, "writes" if verb == "rewrites" else verb, buffer, lanes.blocks.span))
        history = self.ticks[storage]
        for (other, earlier), ticks in history.items():
            if other != agent and (earlier, verb) not in _HARMLESS:
                tick, known = ticks[units].max(), [warp.known[other] for warp in group]
                if tick > max(known):
                    raise Found(self._race(tick))
                if tick > min(known):  # Among those who run one statement, barriers are automatic.
                    join(group)
        if (key := (agent, self.events[-1][1])) not in history:
            history[key] = np.zeros(len(storage.data) * 8 // storage.unit_bits, np.int32)
        history[key][units] = len(self.events)
        informed = [self.signalled.phases[self.signalled.ended()]] if self.signalled else group
        for holder in informed:
            holder.known[agent] = len(self.events)

    def _race(self, tick: int) -> RaceError:
        notes = []
        for group, verb, buffer, span in self.events[tick - 1], self.events[-1]:
            runs = itertools.groupby(enumerate(group), lambda pair: pair[1].threads.start - WARP * pair[0])
            ranges = ([warp.threads for _, warp in run] for _, run in runs)
            threads = ", ".join(f"{run[0][0]}..{run[-1][-1]}" for run in ranges)
            block = ", ".join(map(str, group[0].lanes.blocks.coordinates[0]))
            where = f" at {span}: {span.text}".rstrip(": ") if span else ""
            notes.append(f"the role of threads {threads} in block ({block}) {verb} {buffer.name}{where}")
        message = f"a race on {buffer.name}: no wait orders two accesses, of two roles or of a copy in flight"
        hint = "arrive at a barrier after the one, and wait for that phase before the other"
        return RaceError(message, span, notes=notes, hint=hint)
