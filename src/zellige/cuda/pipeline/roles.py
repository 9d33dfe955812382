"""Paces the consumers of a warp-specialised kernel, and puts them into one block with the producer."""

from dataclasses import replace

from zellige import dtypes
from zellige.cuda.attempts import Lowering
from zellige.cuda.early_start import await_earlier
from zellige.cuda.isa import WARP, WARPGROUP
from zellige.cuda.pipeline.ring import ALL_LANES, is_bookkeeping
from zellige.ir import Block, Call, Expr, For, If, Let, Parallel, Stmt, Var, arith, blocks, build, walk
from zellige.simt import barriers, grid

_CONSUMER_BARRIER, _FIRST_TURN_BARRIER = 1, 2
"""Named barriers: 0 is the whole block's, and each warpgroup's turn has one after the consumers'."""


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
    producer, consumer = (grid.bind_blocks(s, body) for body in (s.roles.producer, s.body))
    consumer = with_warpgroup((*s.before, *consumer, *s.after), s.warpgroup, s.kernel.thread)
    s.before = s.after = ()

    def among_consumers(call: Call) -> Block | None:
        attrs = {"id": _CONSUMER_BARRIER, "count": consumers}
        return (replace(call, attrs=attrs),) if barriers.is_barrier(call) else None

    def by_one(call: Call) -> Block | None:
        return None if walk.spec(call).orders == "cluster" else (If(is_producer, (call,)),)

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
    consumer = walk.rewrite_statements(consumer, walk.only(Call, among_consumers))
    consume = *budget(occupancy.consumer_registers, True), Let(s.kernel.thread, thread), *cursors(False)
    issue: Block = (If(is_producer, (*cursors(True), *producer)),)
    if walk.calls(producer, "cluster_wait"):  # The idle threads come along to the cluster's barrier.
        issue = *cursors(True), *walk.rewrite_statements(producer, walk.only(Call, by_one))
    produce = *budget(occupancy.producer_registers, False), *issue
    return (
        If(is_producer, (*prefetches, *setup, Call("fence_proxy_async"))),
        Call("barrier"),
        await_earlier(s, s.target.multiprocessors),
        *bind_uniformly(warp, arith.floordiv(thread, WARP)),
        If(build.compare("lt", warp, consumers // WARP), consume + consumer, produce),
    )


def take_turns(s: Lowering) -> Block:
    """Makes the warpgroups take turns at the tensor cores.

    Left alone they fall into step: all multiply at once, then all do their other work while the tensor
    cores idle. So a token goes round them, and a warpgroup holds it while it issues a trip's gemms.
    It starts before the body's first run, and is taken in after its last.
    """
    warpgroup, groups = s.warpgroup, s.warpgroup.hi + 1

    def token(op: str, holder: Expr) -> Stmt:
        return Call(op, (arith.add(holder, _FIRST_TURN_BARRIER),), {"count": 2 * WARPGROUP})

    take = token("barrier_wait", warpgroup)
    hand_on = token("barrier_arrive", arith.floormod(arith.add(warpgroup, 1), groups))

    def rule(loop: For) -> Block | None:
        if not (issue := _issuing_part(loop.body)):
            return None
        (start, stop), block = issue, loop.body
        return (replace(loop, body=(*block[:start], take, *block[start:stop], hand_on, *block[stop:])),)

    turning = walk.rewrite_outside_parallel(s.body, walk.only(For, rule))
    if groups == 1 or take not in walk.statements(turning):
        return s.body
    s.before = blocks.when(build.compare("eq", warpgroup, groups - 1), (token("barrier_arrive", arith.ZERO),))
    s.after = *blocks.when(build.compare("eq", warpgroup, 0), (token("barrier_wait", arith.ZERO),)), *s.after
    return turning


def _issuing_part(body: Block) -> tuple[int, int] | None:
    """Where a trip issues all its gemms, if they stand together and other work follows them."""
    ops = [stmt.op if isinstance(stmt, Call) else None for stmt in body]
    may_stall = any(map(walk.escaping_jumps, body)) or any(map(barriers.is_barrier, walk.statements(body)))
    if may_stall or walk.calls(body, "cluster_wait") or "wgmma_fence" not in ops:
        return None
    start, stop = ops.index("wgmma_fence"), len(ops) - ops[::-1].index("wgmma_commit")
    inside = (stmt for stmt in body[start:stop] if not is_bookkeeping(stmt))
    if walk.holds(inside, Parallel):
        return None
    return (start, stop) if any(isinstance(stmt, Parallel) for stmt in body[stop:]) else None
