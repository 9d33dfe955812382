"""Puts the producer and the consumers of a warp-specialised kernel into one block."""

from dataclasses import replace

from zellige import dtypes
from zellige.cuda.attempts import Lowering
from zellige.cuda.early_start import await_earlier
from zellige.cuda.isa import WARP, WARPGROUP
from zellige.cuda.pipeline.ring import ALL_LANES
from zellige.ir import Block, Call, Expr, If, Let, Stmt, Var, arith, build, walk
from zellige.simt import barriers, grid

_CONSUMER_BARRIER = 1
"""The named barrier 0 is the whole block's."""


def bind_uniformly(var: Var, value: Expr) -> Block:
    """For a value that each warp agrees on. The shuffle lets ptxas keep it in a uniform register."""
    shuffled = Var(var.name, dtypes.int32, (var.lo, var.hi))
    arguments = build.cast(value, dtypes.int32), build.const(0, dtypes.int32), ALL_LANES
    shuffle = Call("shuffle", arguments, {"mode": "idx", "width": WARP}, (shuffled,))
    return shuffle, Let(var, build.cast(shuffled, dtypes.index))


def with_warpgroup(body: Block, warpgroup: Var, thread: Var) -> Block:
    if warpgroup not in walk.free_vars(body):
        return body
    return (*bind_uniformly(warpgroup, arith.floordiv(thread, WARPGROUP)), *body)


def join_roles(s: Lowering) -> Block:
    """`thread` becomes the hardware's index. The consumers come first, so theirs is also the user's."""
    assert s.roles and s.occupancy
    rings, occupancy, consumers = s.roles.rings, s.occupancy, s.kernel.threads
    s.thread = thread = arith.counter("thread", consumers + occupancy.producer_threads)
    s.own_vars.append(thread)
    producer, consumer = (grid.bind_blocks(s.kernel, s.grid, s.blocks, b) for b in (s.roles.producer, s.body))
    consumer = with_warpgroup((*s.before, *consumer, *s.after), s.warpgroup, s.kernel.thread)
    s.before = s.after = ()

    def among_consumers(stmt: Stmt) -> Block | None:
        attrs = {"id": _CONSUMER_BARRIER, "count": consumers}
        return (replace(stmt, attrs=attrs),) if isinstance(stmt, Call) and barriers.is_barrier(stmt) else None

    def budget(count: int, increase: bool) -> Block:
        return (Call("set_max_registers", attrs={"count": count, "increase": increase}),) if count else ()

    def cursors(is_producer: bool) -> Block:
        return tuple(stmt for ring in rings for stmt in ring.start(is_producer))

    setup = tuple(stmt for ring in rings for stmt in ring.initialise_barriers(consumers // WARP))
    calls = [stmt for stmt in walk.statements((*producer, *consumer)) if isinstance(stmt, Call)]
    maps = dict.fromkeys(call.attrs["map"] for call in calls if "map" in call.attrs)
    prefetches = [Call("prefetch_tensor_map", attrs={"map": number}) for number in maps]
    is_producer = build.compare("eq", thread, consumers)
    warp = arith.counter("warp", (thread.hi + 1) // WARP)
    consume = (
        *budget(occupancy.consumer_registers, True),
        Let(s.kernel.thread, thread),
        *cursors(False),
        *walk.rewrite_statements(consumer, among_consumers),
    )
    issue: Block = (If(is_producer, (*cursors(True), *producer)),)
    if walk.calls(producer, "cluster_wait"):  # The idle threads come along to the cluster's barrier.
        by_one = walk.only(
            Call, lambda c: None if walk.spec(c).orders == "cluster" else (If(is_producer, (c,)),)
        )
        issue = (*cursors(True), *walk.rewrite_statements(producer, by_one))
    produce = (*budget(occupancy.producer_registers, False), *issue)
    return (
        If(is_producer, (*prefetches, *setup, Call("fence_proxy_async"))),
        Call("barrier"),
        await_earlier(s, s.target.multiprocessors),
        *bind_uniformly(warp, arith.floordiv(thread, WARP)),
        If(build.compare("lt", warp, consumers // WARP), consume, produce),
    )
