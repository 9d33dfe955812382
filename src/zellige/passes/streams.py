"""Which random stream each draw takes from, so that no number depends on who runs an iteration.

Outside `T.Parallel`, each thread has a stream. Parallel loops share one for the block, which has the
first thread's arguments, and each iteration takes the next position of it in row-major order. An
iteration may draw any number of times: it stays at its position, and leaps to another key.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from zellige.dtypes import float32, uint64
from zellige.ir import Block, Buffer, Expr, If, Let, Parallel, Stmt, Store, Var, arith, build, walk
from zellige.passes import thread_values
from zellige.passes.declarations import Declarations
from zellige.passes.groups import Group, Groups, mentions, private_state

_KEY_LEAP = 0xD1B54A32D192ED03
"""Odd, so that keys never recur, and unlike the distance between any two seeds that people choose."""


class Stream(NamedTuple):
    """Local buffers of one element."""

    seed: Buffer
    sequence: Buffer
    position: Buffer
    leap: Buffer
    """What a draw adds to the seed. If it is zero, a draw moves to the next position instead."""
    spare: Buffer
    """The second normal value of the last pair, or NaN."""


def _cell(name: str) -> Buffer:
    return build.buffer(f"rng_{name}", float32 if name == "spare" else uint64, (1,), "local")


class Streams:
    """The random state of one kernel."""

    def __init__(self, launch: Declarations) -> None:
        self.of_thread, self.of_iteration = (Stream(*map(_cell, Stream._fields)) for _ in range(2))
        self.of_block = build.buffer("rng_block", uint64, (3,), "local")
        """A seed, a sequence and a position."""
        self.own_sequence = _cell("own_sequence")
        """The default of an iteration that starts a stream for itself."""
        self.block = arith.dot(launch.blocks[::-1], arith.dense_strides(launch.grid[::-1]))


def share_out_streams(body: Block, launch: Declarations) -> Block:
    """Start the stream of each parallel iteration that draws, and drop the streams that nothing reads."""
    streams: Streams = launch.random
    body = walk.rewrite_statements(body, lambda stmt: _on_the_threads_stream(stmt, streams))
    read = {access.buffer for access in walk.reads(body)}
    threads_draw = streams.of_thread.seed in read
    unused = set(() if threads_draw else streams.of_thread)
    if streams.of_iteration.seed not in read:
        unused.add(streams.of_block)
    has_block_stream = streams.of_block in walk.written_roots(body)
    groups = Groups(launch.thread)

    def keeping(state: Buffer, private: set[Var | Buffer]) -> Block:
        def written_once(store: Store, first: int) -> Stmt:
            if state.scope == "local":
                return store
            if mentions([store.value], private):
                return If(build.compare("eq", launch.thread, first), (store,), span=store.span)
            return Parallel((arith.counter("once", 1),), (arith.ONE,), (store,), span=store.span)

        def rule(stmt: Stmt, group: Group) -> Block:
            first = min(group.threads)
            if isinstance(stmt, Store) and stmt.buffer in unused:
                return ()
            if isinstance(stmt, Store) and stmt.buffer is streams.of_block:
                value = walk.substitute(stmt.value, {launch.thread: arith.lift(first)})
                return (written_once(Store(state, stmt.indices, value, span=stmt.span), first),)
            if not isinstance(stmt, Parallel) or streams.of_iteration.seed not in walk.buffers(stmt.body):
                return (stmt,)
            if not has_block_stream:
                return (_starting_streams(stmt, streams, None, threads_draw),)
            start = [Var(f"rng_{name}", uint64) for name in Stream._fields[:3]]
            trips = arith.product(arith.maximum(extent, 0) for extent in stmt.extents)
            end = build.op("add", start[2], build.cast(trips, uint64))
            return (
                *(Let(var, build.load(state, n), span=stmt.span) for n, var in enumerate(start)),
                written_once(Store(state, (arith.lift(2),), end, span=stmt.span), first),
                _starting_streams(stmt, streams, start, threads_draw),
            )

        return groups.rewrite(body, groups.everyone, rule)

    in_registers = keeping(streams.of_block, set())
    if streams.of_block not in private_state(in_registers, launch.thread):
        return in_registers
    # Threads give it values of their own, or only some of them run a loop.
    return keeping(build.buffer("rng_block", uint64, (3,), "shared"), private_state(body, launch.thread))


def _on_the_threads_stream(loop: Stmt, streams: Streams) -> Block | None:
    """A loop that each thread runs whole, to fill its local arrays, gives each numbers of its own."""
    if not isinstance(loop, Parallel) or streams.of_iteration.leap in walk.written_roots(loop.body):
        return None  # Only T.rng_init sets the leap.
    own = dict(zip(streams.of_iteration, (build.load(cell, 0) for cell in streams.of_thread), strict=True))
    serial = thread_values.on_every_thread(loop)
    return serial and walk.redirect(serial, lambda at: own.get(at.buffer))


def _starting_streams(loop: Parallel, streams: Streams, start: list[Var] | None, threads_draw: bool) -> Stmt:
    number, stream = arith.dot(loop.vars, arith.dense_strides(loop.extents)), streams.of_iteration
    cells: dict[Buffer, Expr] = {}
    if streams.own_sequence in walk.buffers(loop.body):
        cells[streams.own_sequence] = build.cast(arith.add(arith.mul(streams.block, 1 << 32), number), uint64)
    if start is not None:
        seed, sequence, position = start
        leap = build.const(_KEY_LEAP, uint64)
        # If threads draw too, the seed itself is theirs.
        cells[stream.seed] = build.op("add", seed, leap) if threads_draw else seed
        cells[stream.position] = _further(position, number)
        cells |= {stream.sequence: sequence, stream.leap: leap, stream.spare: build.const(math.nan, float32)}
    stores = (Store(cell, (arith.ZERO,), value, span=loop.span) for cell, value in cells.items())
    # With cells of its own, the loop plainly carries nothing in or out.
    own = {cell: build.load(cell.twin(cell.name, None), 0) for cell in (*stream, streams.own_sequence)}
    return replace(loop, body=walk.redirect((*stores, *loop.body), lambda at: own.get(at.buffer)))


def _further(position: Expr, steps: Expr) -> Expr:
    """Their sum, spelt so that a compiler sees which four neighbours share one run of the generator."""
    fours, rest = (build.cast(part(steps, 4), uint64) for part in (arith.floordiv, arith.floormod))
    near, two = build.op("add", position, rest), build.const(2, uint64)
    run = build.op("add", build.op("shr", near, two), fours)
    return build.op("bit_or", build.op("shl", run, two), build.op("bit_and", near, build.const(3, uint64)))
