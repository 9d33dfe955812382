"""Software pipelining with cp.async: the loads of later trips are issued ahead, into a ring of stages.

    for s in range(stages - 1): load(s); commit
    for k in range(trips):
        wait for load k; barrier
        load(k + stages - 1); commit
        the rest of trip k

A group is committed on every trip, even an empty one, so that the count to wait for is constant.
Given a stage more than it loads ahead, a trip leaves the last one's alone, so that a wgmma may still read it.
A loop without products mostly waits for memory, so it refills a stage right after its last use.
"""

from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.gemm.waits import Lookahead, is_wgmma
from zellige.cuda.pipeline import ring, transfers
from zellige.ir import Block, Buffer, Call, Expr, For, Let, Parallel, Stmt, Var, arith, build, walk
from zellige.ir.blocks import unrolled, when
from zellige.simt.lookahead import can_read_ahead


def prefetch_loads(s: Lowering, spare_bytes: int) -> Block:
    if any(walk.spec(stmt).orders == "copies" for stmt in walk.statements(s.body)):
        return s.body  # The program counts groups itself.

    def rule(loop: For) -> Block | None:
        stages = loop.stages and max(loop.stages, s.least_stages)
        if stages < 2 or loop.extent.hi < 2 or loop.extent.buffers:
            return None
        is_fed = any(isinstance(stmt, Parallel) and stmt.is_async for stmt in walk.statements(loop.body))
        is_barred = is_fed or any(map(walk.escaping_jumps, loop.body))
        return None if is_barred else _pipeline(s, replace(loop, stages=stages), spare_bytes)

    return walk.rewrite_outside_parallel(s.body, walk.only(For, rule))


def _pipeline(s: Lowering, loop: For, spare_bytes: int) -> Block | None:
    lets, loads = list[Let](), dict[Parallel, Buffer]()
    late, changed, uses = set[Var](), walk.written_roots(loop.body), walk.root_uses(s.body)

    def is_early(stmt: Stmt) -> bool:
        """Whether the statement gives the same, however many trips ahead it runs."""
        reads = (a for a in walk.reads((stmt,)) if a.buffer.scope != "local" or a.buffer.root in changed)
        constant = (s.is_constant(a.buffer) or can_read_ahead(s, a, a.stmt, loop) for a in reads)
        return late.isdisjoint(walk.free_vars((stmt,))) and all(constant)

    for position, stmt in enumerate(loop.body):
        if isinstance(stmt, Let) and is_early(stmt):
            lets.append(stmt)
        elif not isinstance(stmt, Parallel):
            late.update(walk.bound_vars(stmt))
        elif store := transfers.filling(stmt):
            tile = store.buffer
            later = [a for a in walk.accesses(loop.body[position + 1 :]) if a.buffer.root is tile]
            if len(later) + 1 == uses[tile] and all(a.buffer is tile for a in later) and is_early(stmt):
                loads[stmt] = tile
            else:
                cause = "its load or its other uses depend on the loop's order"
                s.note(f"{tile.name} is not prefetched: {cause}", stmt.span)
    if not loads:
        return None
    rest = tuple(stmt for stmt in loop.body if stmt not in loads)
    last = next((stmt for stmt in reversed(rest) if not ring.is_bookkeeping(stmt)), None)
    operands = [last.region(side).buffer for side in (1, 2)] if last and is_wgmma(last) else []
    can_overlap = bool(operands) and walk.written_roots(rest).isdisjoint(operands)
    overlaps = can_overlap and sum(tile.size_bytes for tile in loads.values()) <= spare_bytes
    refills = not walk.calls(rest, "gemm", "sparse_gemm", "mma")
    lead = min(loop.stages - 1 + refills, loop.extent.hi)
    stages = lead + 1 - refills + overlaps
    copies = {tile: ring.staged(s, tile, stages) for tile in loads.values()}
    names = ", ".join(tile.name for tile in copies)
    s.note(f"{names}: prefetched through {stages} stages", loop.span)

    def issue(trip: Expr) -> Block:
        values = {loop.var: trip}
        for let in lets:
            values[let.var] = walk.substitute(let.value, values)
        ahead = walk.substituted((replace(load, vector_width=None, is_async=True) for load in loads), values)
        moved = ring.in_stage(ahead, copies, arith.floormod(trip, stages))
        return (*when(build.compare("lt", trip, loop.extent), moved), Call("async_commit", span=loop.span))

    first = arith.counter("ahead", lead)
    wait = Call("async_wait", attrs={"pending": lead - 1}, span=loop.span)
    fetch = Call("barrier", span=loop.span), *issue(arith.add(loop.var, lead))
    work = ring.in_stage(rest, copies, arith.floormod(loop.var, stages))
    if refills:
        end = max((i + 1 for i, x in enumerate(rest) if copies.keys() & walk.buffers((x,))), default=0)
        body = wait, Call("barrier", span=loop.span), *work[:end], *fetch, *work[end:]
    elif overlaps:
        body = Lookahead(build.TRUE, (wait, *fetch)), *work
    else:  # Loads would hold up the threads that unpack a wgmma's shared operand, but not the wgmma.
        is_alone = not s.roles and len(walk.calls(rest, "gemm")) == 1
        unpacks = is_alone and any(tile.in_memory for tile in walk.written_roots(rest).intersection(operands))
        at = rest.index(last) if unpacks else 0
        body = wait, fetch[0], *work[:at], *fetch[1:], *work[at:]
    return (*unrolled((first,), issue(first)), replace(loop, body=body))
