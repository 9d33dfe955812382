"""Warp exchanges, and the `Parallel` loops that depend on threads, as plain thread-level code."""

import collections
import functools
from collections.abc import Iterator
from dataclasses import replace

from zellige import dtypes, ir
from zellige.cpu.hazards import holds_collective
from zellige.dtypes import index, int32, uint32
from zellige.ir import arith, blocks, build, walk
from zellige.ir.ops import WARP
from zellige.passes.uniformity import Uniformity


def is_written_first(root: ir.Buffer, block: ir.Block) -> bool:
    """Whether `block` never sees the value that a one-element buffer had before it."""
    for stmt in block:
        own = [access for access in walk.accesses((stmt,)) if access.buffer.root is root]
        if own:
            return root.size == 1 and isinstance(stmt, ir.Store) and len(own) == 1 and stmt.buffer is root
    return True


def privatise_temporaries(body: ir.Block) -> ir.Block:
    """Give each `Parallel` its own copy of a variable that is only ever read after the loop has set it."""
    loops = [stmt for stmt in walk.statements(body) if isinstance(stmt, ir.Parallel)]
    reads = collections.Counter(access.buffer.root for access in walk.reads(body))
    shared_by = collections.defaultdict(list)
    for loop in loops:
        own = [access for access in walk.accesses(loop.body) if access.buffer.scope == "local"]
        for root in dict.fromkeys(access.buffer.root for access in own if access.is_write):
            uses = [access for access in own if access.buffer.root is root]
            if is_written_first(root, loop.body) and all(access.buffer is root for access in uses):
                reads[root] -= sum(not access.is_write for access in uses)
                shared_by[loop].append(root)

    def rule(loop: ir.Parallel) -> ir.Block:
        roots = (root for root in shared_by[loop] if not reads[root])
        own = {root: build.buffer(root.name, root.dtype, root.shape, "local") for root in roots}
        return walk.with_buffers((loop,), own)

    return walk.rewrite_outside_parallel(body, walk.only(ir.Parallel, rule)) if shared_by else body


def spread_over_threads(kernel: ir.Kernel) -> ir.Block:
    """Deal the iterations of a `Parallel` out to the threads, if it uses their values or their warps."""
    uniformity = Uniformity(kernel)
    uses = walk.root_uses(kernel.body)

    def depends_on_threads(loop: ir.Parallel) -> bool:
        inside = walk.root_uses(loop.body)
        written = walk.written_roots(loop.body)
        for root, count in inside.items():
            is_private = root in written and count == uses[root]
            if root.scope == "local" and not is_private and uniformity.varies(ir.Load(root, ())):
                return True
        return holds_collective(loop.body) or any(map(uniformity.varies, walk.free_vars((loop,))))

    def visit(block: ir.Block, everyone: bool) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.Parallel):
                result += _in_rounds(stmt, kernel, everyone) if depends_on_threads(stmt) else (stmt,)
                continue
            inside = everyone and not uniformity.diverges(stmt) and not walk.escaping_jumps(stmt)
            result.append(walk.map_blocks(stmt, functools.partial(visit, everyone=inside)))
            everyone = everyone and not walk.escaping_jumps(stmt)
        return tuple(result)

    return visit(kernel.body, True)


def _in_rounds(loop: ir.Parallel, kernel: ir.Kernel, everyone: bool) -> ir.Block:
    setup: ir.Block = ()
    turn: ir.Expr = kernel.thread
    workers = arith.lift(kernel.threads)
    if not everyone:
        count = build.cell("workers", int32, "shared")
        ticket, total = (ir.Var(name, int32, (0, kernel.threads)) for name in ("turn", "workers"))
        counting = build.region(count.buffer, (0,)), build.const(1, int32)
        take_ticket = ir.Call("atomic", counting, {"op": "add"}, (ticket,))
        setup = (blocks.assign(count, build.const(0, int32)), take_ticket, ir.Let(total, count))
        turn, workers = build.cast(ticket, index), arith.maximum(build.cast(total, index), 1)
    extents = [arith.maximum(extent, 0) for extent in loop.extents]
    iterations = arith.product(extents)
    rounds = arith.ceildiv(iterations, workers)
    current = arith.counter("round", rounds)
    number = arith.mul_add(current, workers, turn)
    counters = dict(zip(loop.vars, arith.unravel(number, extents), strict=True))
    iteration = ir.If(build.compare("lt", number, iterations), walk.substituted(loop.body, counters))
    return *setup, ir.For(current, rounds, (iteration,), span=loop.span)


def exchange_through_memory(kernel: ir.Kernel) -> ir.Block:
    """Shuffles and ballots as stores and loads of shared memory."""
    thread, warps = kernel.thread, -(-kernel.threads // WARP)

    def shuffle(call: ir.Call) -> ir.Block:
        (result,), value = call.results, call.scalar(0)
        dtype = dtypes.int64 if value.dtype == index else value.dtype
        slots = build.buffer("exchanged", dtype, (warps * WARP,), "shared")
        operand = arith.floormod(build.cast(call.scalar(1), index), WARP)
        source = _source_thread(call.attrs["mode"], call.attrs["width"], thread, operand)
        fetched = build.cast(build.load(slots, source), value.dtype)
        return ir.Store(slots, (thread,), build.cast(value, dtype)), ir.Let(result, fetched)

    def ballot(call: ir.Call) -> ir.Block:
        words = build.buffer("votes", uint32, (warps,), "shared")
        warp, lane = arith.floordiv(thread, WARP), arith.floormod(thread, WARP)
        bit = build.op("shl", build.cast(call.scalar(0), uint32), build.cast(lane, uint32))
        return (
            ir.Store(words, (warp,), build.const(0, uint32)),
            ir.Call("atomic", (build.region(words, (warp,)), bit), {"op": "bit_or"}),
            ir.Let(call.results[0], build.op("bit_and", build.load(words, warp), call.scalar(1))),
        )

    def exchange(call: ir.Call) -> Iterator[ir.Stmt]:
        return (replace(stmt, span=call.span) for stmt in (shuffle if call.op == "shuffle" else ballot)(call))

    return walk.expand_calls(kernel.body, exchange, "shuffle", "ballot")


def _source_thread(mode: str, width: int, thread: ir.Var, operand: ir.Expr) -> ir.Expr:
    position = arith.floormod(thread, width)
    first = arith.sub(thread, position)
    if mode == "idx":
        return arith.add(first, arith.floormod(operand, width))
    if mode == "up":
        return build.select(build.compare("le", operand, position), arith.sub(thread, operand), thread)
    if mode == "xor" and operand.hi < width:
        return arith.add(first, arith.xor(position, operand))
    source = arith.add(thread, operand) if mode == "down" else arith.xor(thread, operand)
    return build.select(build.compare("lt", source, arith.add(first, width)), source, thread)
