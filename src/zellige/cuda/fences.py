"""Orders ordinary accesses to shared memory before the wgmmas and TMA copies, which use another proxy."""

from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.ir import Block, Call, For, If, Jump, Parallel, Stmt, Store, While, walk
from zellige.simt.loops import async_loads, direct_accesses

_ARRIVALS = "arrive", "cluster_arrive"


def _fence(beside: Stmt) -> Call:
    return Call("fence_proxy_async", span=beside.span)


def fence_asynchronous_reads(s: Lowering) -> Block:
    """In a block without crews, a fence follows each write."""
    readers = filter(_is_asynchronous, walk.statements(s.body))
    read = {root for root in walk.root_uses(readers) if root.scope == "shared"}
    in_flight = walk.written_roots(async_loads(s.body))

    def rule(stmt: Stmt) -> Block | None:
        if isinstance(stmt, For) and _ends_in_its_only_fence(stmt):
            return replace(stmt, body=stmt.body[:-1]), stmt.body[-1]
        written = in_flight if walk.is_call(stmt, "async_wait") else set()
        if isinstance(stmt, Parallel | Store) or walk.is_call(stmt, "atomic", "remote_store"):
            written = set() if async_loads((stmt,)) else walk.written_roots((stmt,))
        return None if read.isdisjoint(written) else (stmt, _fence(stmt))

    return walk.rewrite_outside_parallel(s.body, rule) if read else s.body


def _is_asynchronous(stmt: Stmt) -> bool:
    return walk.spec(stmt).proxy == "async"


def _ends_in_its_only_fence(loop: For) -> bool:
    """Then one fence after the loop serves all its trips, and a thread's stores can still become a vector."""
    is_plain = not any(isinstance(s, Jump) or _is_asynchronous(s) for s in walk.statements(loop.body))
    fences = walk.calls(loop.body, "fence_proxy_async")
    return is_plain and len(fences) == 1 and fences[0] is loop.body[-1]


def fence_proxies(whole: Lowering) -> None:
    """A crew fences its accesses before its next signal or barrier, if wgmma reads or TMA fills the tile."""
    filled = {copy.region(0).buffer for copy in walk.calls(whole.everything, "bulk_copy")}
    watched = filled | {b for b in walk.root_uses(walk.calls(whole.everything, "wgmma")) if b.in_memory}
    lagging = [x for c in whole.crews if walk.written_roots(async_loads(c.body)) & watched for x in c.body]
    late_waits = set(walk.calls(lagging, "async_wait"))
    # A copy that arrives by itself is unfinished at any fence of its own thread, so those who wait fence it.
    unfenced = {call.region(0).buffer for call in walk.calls(lagging, "expect_copies")}

    def needs_a_fence(stmt: Stmt) -> bool:
        if _is_asynchronous(stmt) or walk.is_call(stmt, "wgmma_wait") or getattr(stmt, "is_async", False):
            return False
        touches = (a.buffer.root in (watched if a.is_write else filled) for a in direct_accesses(stmt))
        return stmt in late_waits or any(touches)

    def visit(block: Block, is_owed: bool) -> tuple[Block, bool]:
        result: list[Stmt] = []
        for stmt in block:
            hands_over = walk.spec(stmt).orders in ("block", "named") or walk.is_call(stmt, *_ARRIVALS)
            if is_owed and (hands_over or isinstance(stmt, Jump)):
                result.append(_fence(stmt))
                is_owed = False
            is_owed = is_owed or needs_a_fence(stmt)
            if isinstance(stmt, If):
                (then, first), (otherwise, second) = (visit(arm, is_owed) for arm in walk.blocks_of(stmt))
                stmt, is_owed = replace(stmt, then=then, otherwise=otherwise), first or second
            elif isinstance(stmt, For | While):
                inner, at_end = visit(stmt.body, is_owed)
                inner = visit(stmt.body, True)[0] if at_end and not is_owed else inner
                stmt, is_owed = replace(stmt, body=inner), is_owed or at_end
            result.append(stmt)
        return tuple(result), is_owed

    def after_wait(wait: Call) -> Block:
        return (wait, _fence(wait)) if wait.region(0).buffer in unfenced else (wait,)

    for crew in whole.crews:
        crew.body = walk.expand_calls(visit(crew.body, False)[0], after_wait, "await_phase")
