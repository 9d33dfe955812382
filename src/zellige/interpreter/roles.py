"""Looks for races between roles, and between the blocks of a cluster, in a kernel as it was written.

Backends run roles in one order that the barriers allow, which hides a missing wait. Here each warp
follows the program by itself, on copies of the tensors. The warps that share a statement meet to run it,
but that alone orders no access: `clocks` says what does.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zellige.errors import ExecutionError
from zellige.interpreter import scalars
from zellige.interpreter.clocks import Accesses, Barrier, Found, Warp, join
from zellige.interpreter.execution import Loop, Program
from zellige.interpreter.lanes import Lanes, Mask, Place, Value, both, compress, either
from zellige.interpreter.memory import Storage
from zellige.ir import Block, Buffer, Call, Expr, For, If, Kernel, Let, Role, Stmt, Var, While, walk
from zellige.ir.ops import WARP
from zellige.ir.synchronisation import Cluster, Mbarriers

_Steps = Generator[Callable[[], object], None, Any]
"""A warp's work, which yields the test for going on whenever it may have to wait."""

_IGNORED = "print", "print_tile", "cluster_uniform", "await_gemms", "commit_gemms", "set_registers"
_MOST_IDLE_TRIPS = 256
"""After so many trips of a `while` that change no memory, it is taken to be endless."""


def _involves_roles(stmt: Stmt) -> bool:
    is_signal = walk.spec(stmt).orders in ("phase", "named", "block", "cluster", "grid")
    return is_signal or isinstance(stmt, Role) or walk.is_call(stmt, "bulk_copy")


class RaceSearch:
    def __init__(self, kernel: Kernel) -> None:
        self.cluster = cluster = Cluster(kernel.blocks, kernel.cluster)

        def simplified(stmt: Stmt) -> Block | None:
            match stmt:
                case Call("async_gemm"):
                    return (replace(stmt, op="gemm"),)
                case Call("multicast", (dst, _, *mbarrier)):
                    _, starts = cluster.multicast_source(stmt.region(1).starts, stmt.attrs["mask"])
                    args = dst, replace(stmt.region(1), starts=starts), *mbarrier
                    return (Call("bulk_copy" if mbarrier else "copy", args, span=stmt.span),)
            return () if walk.is_call(stmt, *_IGNORED, "lagging_copy", "expect_copies") else None

        self.program = Program(replace(kernel, body=walk.rewrite_statements(kernel.body, simplified)))
        body = self.program.kernel.body
        self.written = walk.written_roots(body)
        self.followed = {s for s in walk.statements(body) if any(map(_involves_roles, walk.statements((s,))))}
        """What each warp goes through by itself."""

    def run(self, arguments: Mapping[Buffer | Var, Any]) -> None:
        """Raises at the first race. Any other fault ends the search: the run that follows will report it."""
        # The emulation's launch may lack a count of bytes, or a tensor that only an empty role uses.
        given = {node: 0 for node in self.program.arguments if isinstance(node, Var)} | dict(arguments)
        try:
            with scalars.quietly():
                host = self.program.host_lanes(given)
                for root in self.written.intersection(host.places):
                    storage, origin_bits = host.places[root]
                    copy = Storage(storage.data.copy(), None, self.program.unit_bits[root])
                    host.places[root] = Place(copy, origin_bits)
                grid = host.sizes(self.program.kernel.grid)
                firsts = itertools.product(*map(range, itertools.repeat(0), grid, self.cluster.dims))
                runs: Iterable[_ClusterRun] = (_ClusterRun(self, host, first) for first in firsts)
                while runs:
                    runs = [run for run in runs if run.runs_to_a_grid_barrier()]
        except Found as found:
            raise found.args[0] from None
        except ExecutionError:
            return


class _ClusterRun:
    def __init__(self, search: RaceSearch, host: Lanes, first: tuple[int, ...]) -> None:
        self.search, self.program, kernel = search, search.program, search.program.kernel
        self.barriers: dict[object, Barrier] = {}
        self.meetings: dict[tuple[Warp, ...], list[Any]] = {}
        self.cluster_phases: dict[Warp, int] = {}
        on_chip = [self.program.on_chip(1) for _ in range(search.cluster.size)]
        for place in (place for places in on_chip for place in places.values()):
            place.storage.taint = None  # A read that comes too early must live to meet its write.
        shared = (place for places in on_chip for root, place in places.items() if root.scope == "shared")
        tensors = (place for root, place in host.places.items() if root in search.written)
        self.accesses = Accesses(place.storage for place in (*shared, *tensors))
        self.warps: list[list[Warp]] = []
        for rank, places in enumerate(on_chip):
            at = np.add(first, np.unravel_index(rank, search.cluster.dims, order="F"))
            lanes = self.program.threads(host, at[None], places)
            lanes.blocks.touch, lanes.blocks.peers = self.accesses.touch, on_chip
            self.warps.append([Warp(lanes, rank, start) for start in range(0, kernel.threads, WARP)])
        starts = (self._block(warp, kernel.body, True, Loop()) for warps in self.warps for warp in warps)
        self.waiting: dict[_Steps, Callable[[], object]] = dict.fromkeys(starts, lambda: True)

    def runs_to_a_grid_barrier(self) -> bool:
        waiting, self.at_grid_barrier = self.waiting, list[Warp]()
        while ready := self._ready() or self._forgive():
            for steps in ready:
                del waiting[steps]
                with contextlib.suppress(StopIteration):
                    waiting[steps] = next(steps)
        if self.at_grid_barrier:
            join(self.at_grid_barrier)
        return bool(self.at_grid_barrier)

    def _ready(self) -> list[_Steps]:
        return [steps for steps, may_go_on in self.waiting.items() if may_go_on()]

    def _forgive(self) -> list[_Steps]:
        """Bytes that were expected of a copy which names no mbarrier have come with the arrivals."""
        for barrier in self.barriers.values():
            for number in range(barrier.ended(), barrier.filling):
                barrier.phases[number].owed_bytes = 0
        return self._ready()

    def _group(self, warp: Warp, mask: Mask) -> tuple[Warp, ...]:
        return tuple(other for other in self.warps[warp.rank] if both(mask, other.own) is not False)

    def _together(self, warp: Warp, mask: Mask, work: Callable[[], Any]) -> _Steps:
        """The last warp of `mask` to get here does the work for all, and each gets its result."""
        group = self._group(warp, mask)
        meeting = self.meetings.setdefault(group, [])
        meeting.append(warp)
        if len(meeting) == len(group):
            del self.meetings[group]
            self.accesses.group = group
            meeting.append(work())
            self.accesses.group, self.accesses.signalled = (), None
        yield lambda: len(meeting) > len(group)
        return meeting[-1]

    def _value(self, warp: Warp, stmt: Stmt, expr: Expr, mask: Mask) -> _Steps:
        def evaluate() -> Value:
            warp.lanes.blocks.span = stmt.span
            return warp.lanes.evaluate(expr, mask)

        if self.search.written.isdisjoint(buffer.root for buffer in expr.buffers):
            return evaluate()
        return (yield from self._together(warp, mask, evaluate))

    def _block(self, warp: Warp, block: Block, mask: Mask, loop: Loop) -> _Steps:
        """As `Program.run`. `mask` has the other warps that come this way too."""
        for stmt in block:
            if both(mask, warp.own) is False:
                break
            if isinstance(stmt, Let):
                warp.lanes.values[stmt.var] = yield from self._value(warp, stmt, stmt.value, mask)
            elif stmt not in self.search.followed:
                mask = yield from self._statement(warp, stmt, mask, loop, None)
            elif isinstance(stmt, If):
                holds, _ = yield from self._value(warp, stmt, stmt.condition, mask)
                after_then = yield from self._block(warp, stmt.then, both(mask, holds), loop)
                after_otherwise = yield from self._block(warp, stmt.otherwise, both(mask, ~holds), loop)
                mask = either(after_then, after_otherwise)
            elif isinstance(stmt, For | While):
                mask = yield from self._repeat(warp, stmt, mask)
            elif isinstance(stmt, Call):
                yield from self._signal(warp, stmt, mask)
        return mask

    def _statement(self, warp: Warp, stmt: Stmt, mask: Mask, loop: Loop, signalled: Barrier | None) -> _Steps:
        def work() -> tuple[Mask, Loop, dict[Var, Value]]:
            self.accesses.signalled, jumps = signalled, Loop()
            after = self.program.run(warp.lanes, (stmt,), mask, jumps)
            if signalled and isinstance(stmt, Call):
                size_bytes = math.prod(stmt.region(0).extents) * stmt.region(0).dtype.bits // 8
                signalled.phases[signalled.ended()].owed_bytes -= size_bytes
            return after, jumps, {var: warp.lanes.values[var] for var in getattr(stmt, "results", ())}

        after, jumps, results = yield from self._together(warp, mask, work)
        loop.left, loop.continued = either(loop.left, jumps.left), either(loop.continued, jumps.continued)
        warp.lanes.values.update(results)
        return after

    def _repeat(self, warp: Warp, stmt: For | While, entered: Mask) -> _Steps:
        loop, mask, blocks = Loop(), entered, warp.lanes.blocks
        if isinstance(stmt, For):
            extent, _ = yield from self._value(warp, stmt, stmt.extent, mask)
        for trip in itertools.count():
            if isinstance(stmt, For):
                warp.lanes.values[stmt.var], goes_on = Value(np.int64(trip)), extent > trip
            else:
                goes_on, _ = yield from self._value(warp, stmt, stmt.condition, mask)
                if trip % _MOST_IDLE_TRIPS == 0 and warp is self._group(warp, mask)[0]:
                    if trip and blocks.is_idle:
                        raise ExecutionError("this loop never ends", stmt.span)
                    blocks.is_idle = True
            loop.left = either(loop.left, both(mask, ~goes_on))
            mask = yield from self._block(warp, stmt.body, both(mask, goes_on), loop)
            mask, loop.continued = either(mask, loop.continued), False
            if both(mask, warp.own) is False:
                return both(loop.left, warp.own) is not False and entered

    def _barrier(self, key: object, count: int) -> Barrier:
        return self.barriers.get(key) or self.barriers.setdefault(key, Barrier(count))

    def _mbarrier(self, barriers: Buffer, position: int, rank: int) -> Barrier:
        assert isinstance(barriers, Mbarriers)
        if not 0 <= position < barriers.size:
            raise ExecutionError("an mbarrier is out of range")
        return self._barrier((barriers, position, rank), barriers.counts[position])

    def _await(self, warp: Warp, barrier: Barrier, phases: int) -> _Steps:
        yield lambda: barrier.ended() >= phases
        if phases:
            warp.known |= barrier.phases[phases - 1].known

    def _signal(self, warp: Warp, call: Call, mask: Mask) -> _Steps:
        lanes, own = warp.lanes, warp.lanes.spread(both(mask, warp.own))
        if walk.spec(call).orders == "phase":
            yield from self._at_mbarrier(warp, call, mask, own)
        elif call.op == "bulk_copy":
            mbarrier = call.region(2)
            position = compress(own, lanes.evaluate(mbarrier.starts[0], own).data)[0][0]
            signalled = self._mbarrier(mbarrier.buffer, position, warp.rank)
            yield from self._statement(warp, call, mask, Loop(), signalled)
        elif call.op == "grid_barrier":
            self.at_grid_barrier.append(warp)
            yield lambda: warp not in self.at_grid_barrier
        elif call.op.startswith("cluster"):
            barrier = self._barrier("cluster", self.search.cluster.size * lanes.shape[1])
            if call.op == "cluster_wait":
                yield from self._await(warp, barrier, self.cluster_phases.get(warp, 0))
            else:
                self.cluster_phases[warp] = barrier.filling + 1
                barrier.arrive(warp, own.sum())
        elif call.op == "named_arrive" or call.attrs.get("count", 0) > lanes.spread(mask).sum():
            barrier = self._barrier((*call.attrs.values(), warp.rank), call.attrs["count"])
            phases = barrier.filling + 1
            barrier.arrive(warp, own.sum())
            if call.op == "barrier":
                yield from self._await(warp, barrier, phases)
        else:
            yield from self._together(warp, mask, lambda: join(self.accesses.group))
            yield from self._statement(warp, call, mask, Loop(), None)

    def _at_mbarrier(self, warp: Warp, call: Call, mask: Mask, own: Mask) -> _Steps:
        operands = compress(own, *(warp.lanes.evaluate(expr, own).data for expr in walk.exprs_of(call)))
        rows, counts = np.unique(np.stack(operands, axis=1), axis=0, return_counts=True)
        if once := call.attrs.get("arrivals") or call.attrs.get("once"):
            counts = np.array([int(once)] if warp is self._group(warp, mask)[0] else [])
        for (position, *operand), threads in zip(rows.tolist(), counts, strict=False):
            rank = operand[0] if call.op == "remote_arrive" else warp.rank
            barrier = self._mbarrier(call.region(0).buffer, position, rank)
            if call.op == "await_phase":
                yield from self._await(warp, barrier, barrier.phases_to_await(warp, operand[0]))
            elif call.op == "expect_bytes":
                barrier.phases[barrier.filling].owed_bytes += operand[0] * threads
            elif call.op == "deliver_bytes":
                phase = barrier.phases[barrier.ended()]
                phase.known |= warp.known
                phase.owed_bytes -= operand[0] * threads
            else:
                barrier.arrive(warp, threads)
