"""The state of a batch of blocks, and the wording of what goes wrong in it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from zellige.cuda.sim.barriers import Barriers
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.memory import Memory, shared_memory
from zellige.cuda.sim.ordering import Actors, Clocks, Conflict, Event
from zellige.cuda.sim.queues import CommitGroups
from zellige.cuda.sim.registers import RegisterFile
from zellige.cuda.sim.traffic import Traffic
from zellige.errors import ExecutionError, RaceError
from zellige.interpreter.scalars import Array
from zellige.ir import Block, Buffer, Stmt, Var, walk

if TYPE_CHECKING:
    from zellige.cuda.sim.plan import Plan

_MOST_NAMED_SOURCES = 3


def _origins(body: Block, user: Stmt) -> set[Buffer | Var]:
    """The buffers and variables from which values can flow into a statement."""

    def inputs(stmt: Stmt) -> set[Buffer | Var]:
        read = (access.buffer.root for access in walk.own_accesses(stmt) if not access.is_write)
        return {*read, *(var for expr in walk.exprs_of(stmt) for var in expr.vars)}

    flows: dict[Buffer | Var, set[Buffer | Var]] = {}
    for stmt in walk.statements(body):
        written = (access.buffer.root for access in walk.own_accesses(stmt) if access.is_write)
        outputs: list[Buffer | Var] = [*written, *walk.bound_vars(stmt)]
        for output in outputs:
            flows.setdefault(output, set()).update(inputs(stmt))
    found, fresh = set[Buffer | Var](), inputs(user)
    while fresh:
        found |= fresh
        fresh = {source for node in fresh for source in flows.get(node, ())} - found
    return found


class Machine:
    def __init__(
        self,
        plan: Plan,
        coordinates: Array,
        values: Mapping[int, Array],
        tensors: Mapping[Buffer, Memory],
        start: int,
        traffic: Traffic | None,
    ) -> None:
        """`coordinates` has a row for each block, and `start` is the time at which the last batch ended."""
        program = plan.program
        self.plan, self.coordinates, self.traffic = plan, coordinates, traffic
        self.block_count = len(coordinates)
        self.stmt = Stmt()
        """The statement that is running."""
        self.clocks = clocks = Clocks(self.block_count, program.threads, plan.has_async_proxy, start)
        count = self.block_count * program.threads
        self.shared = shared_memory(self)
        self.memories = {**tensors, **dict.fromkeys(program.shared_offsets, self.shared)}
        for memory in (*tensors.values(), self.shared):
            if memory.shadow is not None:
                memory.shadow.attach(clocks)
        self.registers = {root: RegisterFile(root, count, root in plan.wgmma_roots) for root in plan.locals}
        self.barriers: Barriers = Barriers(self)
        self.cp_asyncs: CommitGroups = CommitGroups(count)
        self.wgmmas: CommitGroups = CommitGroups(count)
        self.tma_stores: CommitGroups = CommitGroups(count)
        self._undefined_reads: dict[Buffer, Stmt] = {}

        self.everyone = Group(self, np.arange(count), None, None)
        self.everyone.update(values)
        slots = plan.expressions.slots
        self.everyone[slots[program.thread]] = clocks.thread_of
        for var, axis in zip(program.blocks, coordinates.T, strict=False):
            self.everyone[slots[var]] = int(axis[0]) if (axis == axis[0]).all() else axis[clocks.block_of]

    def task_group(self, lanes: Array) -> Group:
        group = Group(self, lanes, self.everyone, None)
        group.positions = group.rows
        return group

    def count_traffic(self, buffer: Buffer, offsets_bits: Array, bits: int, actors: Actors) -> None:
        if self.traffic is not None and offsets_bits.ndim == 1 and not actors.needs_proxy_fence:
            lanes = actors.lanes
            warps, threads = self.clocks.warp_of[lanes], self.clocks.thread_of[lanes]
            self.traffic.count(self.stmt.span, buffer, offsets_bits // 8, -(-bits // 8), warps, threads)

    def describe_block(self, lane: int) -> str:
        return f"block ({', '.join(map(str, self.coordinates[self.clocks.block_of[lane]]))})"

    def describe(self, lane: int) -> str:
        return f"{self.describe_block(lane)}, thread {self.clocks.thread_of[lane]}"

    def fault(self, message: str, lane: int, hint: str | None = None) -> ExecutionError:
        return ExecutionError(message, self.stmt.span, notes=[f"in {self.describe(lane)}"], hint=hint)

    def note_undefined(self, buffer: Buffer) -> None:
        self._undefined_reads.setdefault(buffer.root, self.stmt)

    def require_defined(self, undefined: Array, lanes: Array, use: str) -> None:
        if undefined is None or not undefined.any():
            return
        lane = np.broadcast_to(lanes, undefined.shape).flat[np.argmax(undefined)]
        origins = _origins(self.plan.program.body, self.stmt)
        reads = [(root, stmt) for root, stmt in self._undefined_reads.items() if root in origins]
        sources = [
            f"an uninitialised element of {root.name} was read" + (f" at {stmt.span}" if stmt.span else "")
            for root, stmt in reads[:_MOST_NAMED_SOURCES]
        ]
        raise ExecutionError(
            f"an undefined value {use}",
            self.stmt.span,
            notes=[f"in {self.describe(lane)}", *sources],
            hint="give it a value first (T.clear and T.fill set whole buffers), or mask it out",
        )

    def _happening(self, time: int) -> tuple[Stmt, Buffer]:
        stmt, buffer = self.clocks.history[time - self.clocks.start]
        return stmt, buffer

    def _describe_event(self, event: Event) -> str:
        stmt, buffer = self._happening(event.time)
        who = f"{self.clocks.describe_agent(event.agent)}thread {self.clocks.thread_of[event.lane]}"
        where = f" at {stmt.span}: {stmt.span.text}".rstrip(": ") if stmt.span else ""
        return f"{who} {event.verb.replace(' it', f' {buffer.name}', 1)}{where}"

    def race(self, conflict: Conflict) -> RaceError:
        events = conflict.earlier, conflict.later
        (_, first), (stmt, second) = (self._happening(event.time) for event in events)
        subject = first.name
        if first.root is not second.root:
            subject = f"{first.name} and {second.name}, which share memory"
        cause = "no barrier or wait lies between two accesses"
        hint = "put a barrier between them, after a wait if the first is asynchronous"
        if conflict.lacks_fence:
            cause = "no proxy fence lies between an ordinary access and an asynchronous one"
            hint = "each thread needs fence_proxy_async between its access and the barrier"
        notes = [f"in {self.describe_block(conflict.later.lane)}", *map(self._describe_event, events)]
        return RaceError(f"a race on {subject}: {cause}", stmt.span, notes=notes, hint=hint)

    def in_flight(self, root: Buffer, lane: int, time: int) -> RaceError:
        issuer, _ = self._happening(time)
        return RaceError(
            f"a race on {root.name}: a wgmma that uses it is still in flight",
            self.stmt.span,
            notes=[
                f"in {self.describe(lane)}",
                *([f"it was issued at {issuer.span}"] if issuer.span else []),
            ],
            hint="a wgmma_wait must cover it first",
        )

    def abandoned(self, time: int) -> RaceError:
        issuer, buffer = self._happening(time)
        return RaceError(
            f"a race on {buffer.name}: the block ends while a TMA copy may still use it",
            issuer.span,
            notes=[f"in {self.describe_block(0)}"],
            hint="wait for the copy first",
        )
