"""Orders ordinary writes to shared memory before the wgmmas and TMA stores that read it."""

from dataclasses import replace

from zellige.ir import Block, Call, For, Jump, Parallel, Stmt, Store, walk
from zellige.simt.loops import Share, async_loads


def fence_asynchronous_reads(body: Block) -> Block:
    readers = [s for s in walk.statements(body) if _is_asynchronous(s)]
    read = {access.buffer.root for access in walk.accesses(readers) if access.buffer.scope == "shared"}
    if not read:
        return body
    in_flight = walk.written_roots(async_loads(body))

    def rule(stmt: Stmt) -> Block | None:
        if walk.is_call(stmt, "async_wait"):
            written = in_flight
        elif isinstance(stmt, For) and _ends_in_its_only_fence(stmt):
            return replace(stmt, body=stmt.body[:-1]), stmt.body[-1]
        elif isinstance(stmt, Share) and stmt.is_async:
            return None
        elif isinstance(stmt, Parallel | Store) or walk.is_call(stmt, "atomic", "remote_store"):
            written = walk.written_roots((stmt,))
        else:
            return None
        return None if read.isdisjoint(written) else (stmt, Call("fence_proxy_async", span=stmt.span))

    return walk.rewrite_outside_parallel(body, rule)


def _is_asynchronous(stmt: Stmt) -> bool:
    return walk.spec(stmt).proxy == "async"


def _ends_in_its_only_fence(loop: For) -> bool:
    """Then one fence after the loop serves all its trips, and a thread's stores can still become a vector."""
    is_plain = not any(isinstance(s, Jump) or _is_asynchronous(s) for s in walk.statements(loop.body))
    fences = walk.calls(loop.body, "fence_proxy_async")
    return is_plain and len(fences) == 1 and fences[0] is loop.body[-1]
