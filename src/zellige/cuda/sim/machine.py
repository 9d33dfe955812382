"""The state of a batch of blocks."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from zellige.cuda.isa import WARPGROUP
from zellige.cuda.sim.barriers import Barriers
from zellige.cuda.sim.groups import Group
from zellige.cuda.sim.mbarriers import MBarrier
from zellige.cuda.sim.memory import Memory, shared_memory
from zellige.cuda.sim.ordering import Actors, Clocks
from zellige.cuda.sim.registers import RegisterFile
from zellige.errors import ExecutionError
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer, Stmt

if TYPE_CHECKING:
    from zellige.cuda.sim.dispatch import Dispatcher
_DEPTH = 16
"""The commits remembered. A wait that leaves this many pending is taken to wait for none."""


class Machine:
    def __init__(
        self, launch: Dispatcher, numbers: Array, tensors: Mapping[Buffer, Memory], start: int
    ) -> None:
        """`numbers` are those of its blocks, and `start` is the time at which the last batch ended."""
        plan, rivals, program = launch.plan, launch.rivals, launch.plan.program
        self.plan, self.rivals, self.numbers, self.traffic = plan, rivals, numbers, launch.traffic
        self.block_count, self.ranks = len(numbers), program.cluster_size
        self.width = program.threads if self.ranks == 1 else -(-program.threads // WARPGROUP) * WARPGROUP
        """The lanes of a rank. Those past its threads never run."""
        self.stmt = Stmt()
        """The statement that is running."""
        self.clocks = clocks = Clocks(self.block_count, self.ranks * self.width, plan.has_async_proxy, start)
        count = len(clocks.thread_of)
        self.home_of, self.index_of = np.divmod(np.arange(count), self.width)
        """For each lane, its own block among all in the batch, and its thread index there."""
        self.coordinates = np.repeat(rivals.coordinates(numbers) * (self.ranks, 1, 1), self.ranks, 0)
        self.coordinates[: self.ranks, 0] += np.arange(self.ranks)
        self.shared = shared_memory(self)
        self.tensors = tensors
        self.memories = {**tensors, **dict.fromkeys(program.shared_offsets, self.shared)}
        for memory in (*tensors.values(), self.shared):
            memory.attach(self)
        self.registers = {root: RegisterFile(root, count, root in plan.wgmma_roots) for root in plan.locals}
        self.barriers: Barriers = Barriers(self)
        self.mbarriers: dict[tuple[int, int], MBarrier] = {}
        self.arriving_queues: set[int] = set()
        """The agents whose cp.asyncs have arrived at an mbarrier."""
        self.cp_asyncs: CommitGroups = CommitGroups(count)
        self.wgmmas: CommitGroups = CommitGroups(count)
        self.tma_stores: CommitGroups = CommitGroups(count)
        self.undefined_reads: dict[Buffer, Stmt] = {}

        self.everyone = Group(self, np.arange(count), None, None)
        self.everyone.update(launch.values)
        slots = plan.expressions.slots
        self.everyone[slots[program.thread]] = self.index_of
        for var, axis in zip(program.blocks, self.coordinates.T, strict=False):
            self.everyone[slots[var]] = int(axis[0]) if (axis == axis[0]).all() else axis[self.home_of]

    @cached_property
    def heard(self) -> Array:
        """For each of its blocks, up to what time of `rivals` it knows each block's accesses to be over."""
        return np.zeros((self.block_count, self.rivals.count), np.int32)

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
        return f"block ({', '.join(map(str, self.coordinates[self.home_of[lane]]))})"

    def describe(self, lane: int) -> str:
        return f"{self.describe_block(lane)}, thread {self.index_of[lane]}"

    def fault(self, message: str, lane: int, hint: str | None = None) -> ExecutionError:
        return ExecutionError(message, self.stmt.span, notes=[f"in {self.describe(lane)}"], hint=hint)

    def note_undefined(self, buffer: Buffer) -> None:
        self.undefined_reads.setdefault(buffer.root, self.stmt)


class CommitGroups:
    """The groups that cp.async, wgmma or TMA stores complete in.

    For each lane it has the times of its latest commits, and of its last TMA store that is not awaited.
    """

    def __init__(self, lanes: int) -> None:
        self.commits = np.zeros((_DEPTH, lanes), np.int32)
        self.last_issue = np.zeros(lanes, np.int32)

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
