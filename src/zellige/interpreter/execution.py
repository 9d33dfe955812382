"""Statements, run on a batch of blocks in masked lockstep."""

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zellige.errors import DeadlockError
from zellige.interpreter import calls, scalars, stops
from zellige.interpreter.lanes import Blocks, Lanes, Mask, Place, Value, both, either
from zellige.interpreter.memory import Storage, byte_range, host_bytes
from zellige.interpreter.scalars import Array
from zellige.ir import Block, Buffer, Call, For, If, Jump, Kernel, Let, Parallel, Store, Var, While, walk
from zellige.runtime.backend import kernel_arguments

_LANES_PER_BATCH = 1 << 17
_ON_CHIP_BYTES_PER_BATCH = 1 << 24
_TRIPS_BETWEEN_PROGRESS_CHECKS = 256
_SLOT_ALIGN_BYTES = 8


class _ParallelPlan:
    def __init__(self, loop: Parallel, uses: collections.Counter[Buffer]) -> None:
        inner_uses = walk.root_uses(loop.body)
        written = {root for root in walk.written_roots(loop.body) if root.scope == "local"}
        self.outer_vars, self.roots = walk.free_vars((loop,)), list(inner_uses)
        self.private_locals = {root for root in written if inner_uses[root] == uses[root]}
        exchanges = any(walk.spec(stmt).level != "thread" for stmt in walk.statements(loop.body))
        self.in_rounds = exchanges or self.private_locals != written
        """Whether iterations take turns on the threads, because they share state or exchange values."""


@dataclass
class Loop:
    left: Mask = False
    continued: Mask = False


def may_spin(body: Block) -> bool:
    """Whether a block may wait in a loop for what another block writes."""
    written = {root for root in walk.written_roots(body) if root.scope == "global"}
    loops = (stmt for stmt in walk.statements(body) if isinstance(stmt, While))
    return not written.isdisjoint(walk.roots(walk.reads(loops)))


class Program:
    """A kernel, with what is worked out once for all its launches."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.arguments = kernel_arguments(kernel)
        accesses = walk.accesses(kernel.body)
        self.buffers = list(dict.fromkeys(b for a in accesses for b in (a.buffer.root, a.buffer)))
        self.unit_bits: dict[Buffer, int] = {}
        for buffer in (access.buffer for access in accesses):
            self.unit_bits[buffer.root] = min(buffer.dtype.bits, self.unit_bits.get(buffer.root, 64))
        self.sources = ["", "it was shuffled from a lane that did not take part"]
        self.marks: dict[Buffer, int] = {}
        """For each on-chip buffer, the taint of what was never written."""
        for root in (root for root in self.unit_bits if root.scope != "global"):
            self.marks[root] = len(self.sources)
            origin = f", allocated at {root.span}," if root.span else ""
            self.sources.append(f"it comes from an uninitialised element of {root.name}{origin}".rstrip(","))
        uses, loops = walk.root_uses(kernel.body), walk.statements(kernel.body)
        self.plans = {loop: _ParallelPlan(loop, uses) for loop in loops if isinstance(loop, Parallel)}
        self.batch = self._batch_size(accesses)

    def _batch_size(self, accesses: list[walk.Access]) -> int:
        # Output should come block by block.
        if may_spin(self.kernel.body) or walk.calls(self.kernel.body, "print", "print_tile"):
            return 1
        tiles = (math.prod(access.extents or ()) for access in accesses)
        loops = (math.prod(min(extent.hi, 4096) for extent in loop.extents) for loop in self.plans)
        lanes = max(self.kernel.threads, *tiles, *loops, 1)
        on_chip = sum(root.size_bytes * (lanes if root.scope == "local" else 1) for root in self.marks)
        return max(1, min(_LANES_PER_BATCH // lanes, _ON_CHIP_BYTES_PER_BATCH // max(on_chip, 1)))

    def allocate(self, root: Buffer, copies: tuple[int, ...]) -> Place:
        slot_bytes = -(-root.size_bytes // _SLOT_ALIGN_BYTES) * _SLOT_ALIGN_BYTES
        count = math.prod(copies)
        marks = np.full(8 * slot_bytes * count // self.unit_bits[root], self.marks[root], np.uint16)
        storage = Storage(np.zeros(slot_bytes * count, np.uint8), marks, self.unit_bits[root])
        return Place(storage, np.arange(count).reshape(copies) * (8 * slot_bytes))

    def on_chip(self, blocks: int) -> dict[Buffer, Place]:
        """Fresh memory for that many blocks."""
        threads = self.kernel.threads
        return {b: self.allocate(b, (blocks, threads if b.scope == "local" else 1)) for b in self.marks}

    def host_lanes(self, arguments: Mapping[Buffer | Var, Any]) -> Lanes:
        """One lane, which has the scalars and the tensors of a launch."""
        values = {v: Value(scalars.argument(x, v.dtype)) for v, x in arguments.items() if isinstance(v, Var)}
        host = Lanes(Blocks(np.zeros((1, 0)), self.sources), (1, 1), values, {})
        for root in (node for node in arguments if isinstance(node, Buffer)):
            lowest, end = byte_range(root.dtype, host.sizes(root.shape), host.sizes(root.strides))
            storage = Storage(host_bytes(arguments[root] + lowest, end - lowest))
            host.places[root] = Place(storage, np.int64(-8 * lowest))
        return host

    def threads(self, host: Lanes, coordinates: Array, on_chip: dict[Buffer, Place]) -> Lanes:
        """Those of the blocks whose indices are the rows of `coordinates`."""
        kernel, thread = self.kernel, np.arange(self.kernel.threads)[None]
        values = host.values | {kernel.thread: Value(thread)}
        values.update(zip(kernel.blocks, map(Value, coordinates.T[..., None]), strict=True))
        blocks, places = Blocks(coordinates, self.sources, buffers=self.buffers), host.places | on_chip
        return Lanes(blocks, (len(coordinates), kernel.threads), values, places, {"thread": thread})

    def launch(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        with scalars.quietly():
            host = self.host_lanes(dict(zip(self.arguments, arguments, strict=True)))
            batch = 1 if stops.breakpoints.get() else self.batch
            for first in range(0, math.prod(grid), batch):
                numbers = np.arange(first, min(first + batch, math.prod(grid)))
                axes = np.unravel_index(numbers, tuple(grid), order="F")[: len(self.kernel.blocks)]
                threads = self.threads(host, np.stack(axes, axis=1), self.on_chip(len(numbers)))
                if stops.breakpoints.get():
                    threads.blocks.watch = functools.partial(stops.visit, threads)
                self.run(threads, self.kernel.body, True, Loop())

    def run(self, lanes: Lanes, block: Block, mask: Mask, loop: Loop) -> Mask:
        """Run `block` on the lanes of `mask`, and return those that reach its end."""
        for stmt in block:
            if mask is False:
                break
            if lanes.blocks.watch:
                lanes.blocks.watch(stmt.span, lanes, mask)
            lanes.blocks.span = stmt.span
            match stmt:
                case Let():
                    lanes.values[stmt.var] = lanes.evaluate(stmt.value, mask)
                case Store():
                    known: dict[Any, Value] = {}
                    indices = [lanes.evaluate(index, mask, known) for index in stmt.indices]
                    lanes.store(stmt.buffer, indices, lanes.evaluate(stmt.value, mask, known), mask)
                case If():
                    holds = lanes.defined(stmt.condition, mask, "decides a branch")
                    after_then = self.run(lanes, stmt.then, both(mask, holds), loop)
                    mask = either(after_then, self.run(lanes, stmt.otherwise, both(mask, ~holds), loop))
                case For() | While():
                    mask = self._repeat(lanes, stmt, mask)
                case Jump():
                    if stmt.kind == "break":
                        loop.left = either(loop.left, mask)
                    elif stmt.kind == "continue":
                        loop.continued = either(loop.continued, mask)
                    mask = False
                case Parallel():
                    self._parallel(lanes, stmt, mask)
                case Call():
                    calls.run_call(lanes, stmt, mask)
                case _:
                    raise AssertionError(f"a kernel cannot hold a {type(stmt).__name__}")
        return mask

    def _repeat(self, lanes: Lanes, stmt: For | While, mask: Mask) -> Mask:
        loop, watched, blocks, use = Loop(), False, lanes.blocks, "decides how often a loop runs"
        extent: Array = lanes.defined(stmt.extent, mask, use) if isinstance(stmt, For) else None
        for trip in itertools.count():
            blocks.span = stmt.span
            if isinstance(stmt, For):
                lanes.values[stmt.var], goes_on = Value(np.int64(trip)), extent > trip
            else:
                goes_on = lanes.defined(stmt.condition, mask, use)
                trips_to_check = -(trip + 1) % _TRIPS_BETWEEN_PROGRESS_CHECKS
                if trips_to_check == 0 and blocks.is_idle and np.array_equal(watched, mask):
                    raise _endless(lanes, stmt, mask)
                if trips_to_check < 2:
                    blocks.is_idle, watched = trips_to_check == 1, mask
            loop.left, loop.continued = either(loop.left, both(mask, ~goes_on)), False
            mask = either(self.run(lanes, stmt.body, both(mask, goes_on), loop), loop.continued)
            if mask is False:
                return loop.left

    def _parallel(self, threads: Lanes, stmt: Parallel, mask: Mask) -> None:
        plan, rank = self.plans[stmt], len(stmt.vars)
        extents = [np.maximum(calls.block_value(threads, extent, mask, 1), 0) for extent in stmt.extents]
        extents = [extent * calls.blocks_reaching(threads, mask, 1) for extent in extents]
        if not np.any(math.prod(extents)):
            return
        active = np.atleast_2d(mask) & np.ones(threads.shape[1], bool)
        workers = np.maximum(active.sum(axis=1, keepdims=True), 1)
        if plan.in_rounds:
            total, turn = math.prod(extents), np.cumsum(active, axis=1) - 1
            for round_number in range(int(np.max(-(-total // workers)))):
                self._round(threads, stmt, mask, extents, round_number * workers + turn)
            return
        extents = [calls.with_rank(extent, rank) for extent in extents]
        shape = (threads.shape[0], *(int(extent.max()) for extent in extents))
        counters = calls.counters(shape[1:])
        inside: Mask = True
        number: Array = np.int64(0)
        for counter, extent in zip(counters, extents, strict=True):
            inside, number = both(inside, counter < extent), number * extent + counter

        def on_iterations(array: Array) -> Array:
            if not array.ndim or array.shape[1] == 1:
                return calls.with_rank(array, rank)
            turn = number.reshape(len(number), -1) % workers
            thread = np.take_along_axis(np.argsort(~active, axis=1, kind="stable"), turn, axis=1)
            return np.take_along_axis(array, thread, axis=1).reshape(-1, *shape[1:])

        values = {var: threads.values[var].moved(on_iterations) for var in plan.outer_vars}
        values.update(zip(stmt.vars, map(Value, counters), strict=True))
        places = {
            root: self.allocate(root, shape)
            if root in plan.private_locals
            else Place(threads.places[root].storage, on_iterations(threads.places[root].origin_bits))
            for root in plan.roots
        }
        labels = {var.name: counter for var, counter in zip(stmt.vars, counters, strict=True)}
        iterations = Lanes(threads.blocks, shape, values, places, labels, writes={})
        self.run(iterations, stmt.body, inside, Loop())
        for writes in (iterations.writes or {}).values():
            if len(writes) > 1:
                iterations.report_conflict(writes)

    def _round(self, threads: Lanes, stmt: Parallel, mask: Mask, extents: list[Array], number: Array) -> None:
        """Each thread runs the iteration with its `number`, if there is one."""
        rest, labels = number, dict[str, Array]()
        for var, extent in zip(stmt.vars[::-1], extents[::-1], strict=True):
            rest, counter = np.divmod(rest, extent)
            threads.values[var], labels = Value(counter), {var.name: counter} | labels
        private = {root: self.allocate(root, threads.shape) for root in self.plans[stmt].private_locals}
        lanes = replace(threads, labels=labels, places=threads.places | private)
        self.run(lanes, stmt.body, both(mask, number < math.prod(extents)), Loop())


def _endless(lanes: Lanes, stmt: While, mask: Mask) -> DeadlockError:
    message = "this loop never ends: a whole trip through it changed nothing"
    hint = "the interpreter runs threads in lockstep and blocks in order, so none can wait for a later one"
    return DeadlockError(message, stmt.span, notes=[f"in {lanes.describe(lanes.first(mask))}"], hint=hint)
