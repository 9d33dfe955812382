"""A crew's waits, barriers and signals, as instructions."""

import itertools
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.crews import loads, ordering
from zellige.cuda.gemm import waits
from zellige.cuda.isa import MOST_AWAITED_OPERANDS
from zellige.ir import Block, Buffer, Call, For, Region, Stmt, While, arith, walk
from zellige.ir.passes import Declined
from zellige.passes.lockstep import converge
from zellige.passes.uniformity import Uniformity
from zellige.simt import barriers, loops

_RENAMED = {
    "arrive": "mbarrier_arrive",
    "await_phase": "mbarrier_wait",
    "commit_gemms": "wgmma_commit",
    "expect_bytes": "mbarrier_expect",
    "expect_copies": "cp_async_arrive",
}


def await_gemms(s: Lowering) -> Block:
    """The program's own waits hold if each gemm that they count is one group of wgmmas, on its own tiles."""
    written = [gemm for gemm in walk.calls(s.kernel.body, "gemm") if gemm.attrs.get("async")]
    flying = [gemm for gemm in walk.calls(s.body, "gemm") if waits.is_wgmma(gemm) and gemm.attrs.get("async")]
    operands = _operands(flying)
    is_as_written = len(flying) == len(written) and operands == _operands(written)
    if not (flying and is_as_written and len(operands) <= MOST_AWAITED_OPERANDS):
        return waits.place_waits(walk.expand_calls(s.body, lambda _: (), "await_gemms", "commit_gemms"))

    def wait(pending: int, buffers: list[Buffer], stmt: Stmt) -> Call:
        boxes = tuple(map(waits.origin, dict.fromkeys(buffers)))
        return Call("wgmma_wait", boxes, {"pending": pending}, span=stmt.span)

    def rule(stmt: Stmt) -> Block | None:
        if walk.is_call(stmt, "await_gemms"):
            return (wait(max(stmt.scalar(0).lo, 0), operands, stmt),)
        if waits.is_wgmma(stmt) and stmt not in flying:
            return stmt, wait(0, _operands([stmt]), stmt)
        if isinstance(stmt, For | While) and _refills_in_flight(stmt.body):
            return (replace(stmt, body=(*stmt.body, wait(0, operands, stmt))),)
        return None

    return walk.rewrite_statements(s.body, rule)


def _refills_in_flight(body: Block) -> bool:
    """ptxas (13.0 to 13.5) refills a left operand's registers before the wait in the next trip."""
    steps, written = walk.calls(body, "gemm", "wgmma_wait"), walk.written_roots(body)
    tail = itertools.takewhile(lambda step: step.attrs.get("pending") != 0, reversed(steps))
    lefts = (step.region(1).buffer for step in tail if waits.is_wgmma(step))
    return any(left.scope == "fragment" and left in written for left in lefts)


def _operands(gemms: list[Call]) -> list[Buffer]:
    return list(dict.fromkeys(box.buffer for gemm in gemms for box in gemm.args if isinstance(box, Region)))


def let_copies_lag(s: Lowering) -> Block:
    """Only where the program awaits them. The waits that `load_all_at_once` adds do not count."""
    counts_copies = s.crew.counts_copies if s.crew else walk.calls(s.kernel.body, "async_wait")
    is_awaited = walk.calls(s.body, "expect_copies") or counts_copies
    return loads.let_copies_lag(s.body, bool(is_awaited))


def order_accesses(s: Lowering) -> Block:
    assert s.crew
    whole = s.crew.whole
    placer = ordering.Placer(s.current, whole.body, whole.arena, s.ledger.assumptions)
    kernel = replace(s.kernel, body=placer.block(s.body, ())[0])
    kernel = converge(kernel, barriers.is_barrier) if placer.placed_under_divergence else kernel
    for vote in walk.calls(kernel.body, "block_any"):
        raise Declined("the threads of a role may get to tile work or a barrier apart", vote.span)
    s.uniformity = Uniformity(kernel)
    return kernel.body


def fence_proxies(whole: Lowering) -> None:
    everything = whole.everything
    read = [root for root in walk.roots(walk.accesses(walk.calls(everything, "wgmma"))) if root.in_memory]
    filled = [copy.region(0).buffer for copy in walk.calls(everything, "bulk_copy")]
    # A copy that arrives by itself is unfinished at any fence of its own thread, so those who wait fence it.
    unfenced = {
        call.region(0).buffer
        for crew in whole.crews
        if not walk.written_roots(loops.async_loads(crew.body)).isdisjoint((*read, *filled))
        for call in walk.calls(crew.body, "expect_copies")
    }

    def rule(stmt: Stmt) -> Block | None:
        is_owed = walk.is_call(stmt, "await_phase") and stmt.region(0).buffer in unfenced
        return (stmt, Call("fence_proxy_async", span=stmt.span)) if is_owed else None

    for crew in whole.crews:
        crew.body = walk.rewrite_statements(ordering.fence_proxies(crew.body, read, filled), rule)


def issue_signals(s: Lowering) -> Block:
    def rule(stmt: Stmt) -> Block | None:
        assert s.crew
        match stmt:
            case Call("bulk_copy"):
                return tuple(loads.tma_loads(s, stmt))
            case Call("barrier") if barriers.is_barrier(stmt):
                return (replace(stmt, attrs=s.crew.barrier),)
            case Call("named_arrive", _, attrs):
                number = arith.lift(attrs["id"])
                return (Call("barrier_arrive", (number,), {"count": attrs["count"]}, span=stmt.span),)
            case Call(op) if op in _RENAMED:
                return (replace(stmt, op=_RENAMED[op]),)
        return None

    return walk.rewrite_statements(s.body, rule)
