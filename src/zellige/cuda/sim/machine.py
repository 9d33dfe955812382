"""The state of a batch of blocks, and the wording of its faults in terms of the user's buffers and lines."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from zellige.cuda.isa import WARPGROUP
from zellige.cuda.sim.barriers import Barriers
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.mbarriers import MBarrier
from zellige.cuda.sim.memory import Memory, shared_memory
from zellige.cuda.sim.ordering import Clocks, Conflict
from zellige.cuda.sim.registers import RegisterFile
from zellige.errors import ExecutionError, RaceError
from zellige.interpreter.lanes import undefined_value
from zellige.interpreter.scalars import Array
from zellige.ir import Block, Buffer, Stmt, Var, walk

if TYPE_CHECKING:
    from zellige.cuda.sim.dispatch import Dispatcher
_DEPTH = 16
"""The commits remembered. A wait that leaves this many pending is taken to wait for none."""
_MOST_NAMED_SOURCES = 3


class Machine:
    def __init__(self, launch: Dispatcher, numbers: Array, tensors: dict[Buffer, Memory], start: int) -> None:
        """`numbers` are those of its blocks, and `start` is the time at which the last batch ended."""
        plan, rivals, program = launch.plan, launch.rivals, launch.plan.program
        self.plan, self.rivals, self.numbers, self.traffic = plan, rivals, numbers, launch.traffic
        self.ranks = program.cluster_size
        self.width = program.threads if self.ranks == 1 else -(-program.threads // WARPGROUP) * WARPGROUP
        """The lanes of a rank. Those past its threads never run."""
        self.stmt = Stmt()
        """The statement that is running."""
        self.clocks = Clocks(len(numbers), self.ranks * self.width, plan.has_async_proxy, start)
        count = len(self.clocks.thread_of)
        self.home_of, self.index_of = np.divmod(np.arange(count), self.width)
        """For each lane, its own block among all in the batch, and its thread index there."""
        self.coordinates = np.repeat(rivals.coordinates(numbers) * (self.ranks, 1, 1), self.ranks, 0)
        self.coordinates[: self.ranks, 0] += np.arange(self.ranks)
        self.tensors, self.shared = tensors, shared_memory(self)
        self.memories = {**tensors, **dict.fromkeys(program.shared_offsets, self.shared)}
        for memory in (*tensors.values(), self.shared):
            memory.attach(self)
        self.registers = {root: RegisterFile(root, count, root in plan.wgmma_roots) for root in plan.locals}
        self.barriers: Barriers = Barriers(program, self.clocks, self.index_of.reshape(-1, self.width))
        self.mbarriers: dict[tuple[int, int], MBarrier] = {}
        self.arriving_queues: set[int] = set()
        """The agents whose cp.asyncs have arrived at an mbarrier."""
        self.cp_asyncs: CommitGroups = CommitGroups(count)
        self.wgmmas: CommitGroups = CommitGroups(count)
        self.tma_stores: CommitGroups = CommitGroups(count)
        self.last_tma_store = np.zeros(count, np.int32)
        """For each lane, the time of its latest TMA store, until it has waited for that."""
        self.undefined_reads: dict[Buffer, Stmt] = {}

        self.everyone = Group(self, np.arange(count), None)
        self.everyone.update(launch.values)
        slots = plan.expressions.slots
        self.everyone[slots[program.thread]] = self.index_of
        for var, axis in zip(program.blocks, self.coordinates.T, strict=False):
            self.everyone[slots[var]] = int(axis[0]) if (axis == axis[0]).all() else axis[self.home_of]

    @cached_property
    def heard(self) -> Array:
        """For each of its blocks, up to what time of `rivals` it knows each block's accesses to be over."""
        return np.zeros((len(self.numbers), self.rivals.count), np.int32)

    def describe_block(self, lane: int) -> str:
        return f"block ({', '.join(map(str, self.coordinates[self.home_of[lane]]))})"

    def describe(self, lane: int) -> str:
        return f"{self.describe_block(lane)}, thread {self.index_of[lane]}"

    def fault(self, message: str, lane: int) -> ExecutionError:
        return ExecutionError(message, self.stmt.span, notes=[f"in {self.describe(lane)}"])

    def note_undefined(self, buffer: Buffer) -> None:
        self.undefined_reads.setdefault(buffer.root, self.stmt)

    def require_defined(self, undefined: Array, lanes: Array, use: str) -> None:
        if undefined is None or not undefined.any():
            return
        lane = np.broadcast_to(lanes, undefined.shape).flat[np.argmax(undefined)]
        origins = _origins(self.plan.program.body, self.stmt)
        sources = [
            f"an uninitialised element of {root.name} was read" + (f" at {stmt.span}" if stmt.span else "")
            for root, stmt in self.undefined_reads.items()
            if root in origins
        ]
        raise undefined_value(use, self.stmt.span, self.describe(lane), *sources[:_MOST_NAMED_SOURCES])

    def race(self, conflict: Conflict) -> RaceError:
        buffers, notes = [], [f"in {self.describe_block(conflict.later.lane)}"]
        for lane, agent, time, verb in conflict.earlier, conflict.later:
            stmt, buffer = self.clocks.happening(time)
            who = f"{self.clocks.describe_agent(agent)}thread {self.index_of[lane]}"
            who += f" of {self.describe_block(lane)}" * (self.ranks > 1)
            where = f" at {stmt.span}: {stmt.span.text}".rstrip(": ") if stmt.span else ""
            notes.append(f"{who} {verb.replace(' it', f' {buffer.name}', 1)}{where}")
            buffers.append(buffer)
        first, second = buffers
        subject = first.name + f" and {second.name}, which share memory" * (first.root is not second.root)
        cause = "no barrier or wait lies between two accesses"
        hint = "put a barrier between them, after a wait if the first is asynchronous"
        hint += "; between blocks, one of the cluster or an arrival from the other" * (self.ranks > 1)
        if conflict.lacks_fence:
            cause = "no proxy fence lies between an ordinary access and an asynchronous one"
            hint = "each thread needs fence_proxy_async between its access and the barrier"
        return RaceError(f"a race on {subject}: {cause}", stmt.span, notes=notes, hint=hint)


def _origins(body: Block, user: Stmt) -> set[Buffer | Var]:
    """The buffers and variables from which values can flow into a statement."""
    flows: dict[Buffer | Var, set[Buffer | Var]] = {}
    for stmt in walk.statements(body):
        for output in walk.outputs(stmt):
            flows.setdefault(output, set()).update(walk.inputs(stmt))
    return set(walk.reached(walk.inputs(user), lambda node: flows.get(node, ())))


class CommitGroups:
    """The groups that cp.async, wgmma or TMA stores complete in: the times of each lane's latest commits."""

    def __init__(self, lanes: int) -> None:
        self.commits = np.zeros((_DEPTH, lanes), np.int32)

    def commit(self, group: Group) -> None:
        self.commits[1:, group.rows] = self.commits[:-1, group.rows]
        self.commits[0, group.rows] = group.machine.clocks.now

    def wait(self, group: Group, pending: int, agents: Array) -> None:
        """Let the lanes know that all but their latest `pending` groups are complete."""
        if pending < _DEPTH:
            times = self.commits[pending, group.rows]
            # Lanes of a warp may share an agent, and the last of them to be assigned wins.
            order = np.argsort(times, kind="stable")
            group.machine.clocks.learn(group.warps[order], agents[order], times[order])
