"""Orders ordinary writes to shared memory before the wgmmas and TMA stores that read it."""

from __future__ import annotations

from zellige.ir import Block, Call, Parallel, Stmt, Store, walk
from zellige.simt.loops import Share, async_loads


def fence_asynchronous_reads(body: Block) -> Block:
    readers = [s for s in walk.statements(body) if walk.spec(s).proxy == "async"]
    read = {access.buffer.root for access in walk.accesses(readers) if access.buffer.scope == "shared"}
    if not read:
        return body
    in_flight = walk.written_roots(async_loads(body))

    def rule(stmt: Stmt) -> Block | None:
        if walk.is_call(stmt, "async_wait"):
            written = in_flight
        elif isinstance(stmt, Share) and stmt.is_async:
            return None
        elif isinstance(stmt, Parallel | Store) or walk.is_call(stmt, "atomic", "remote_store"):
            written = walk.written_roots((stmt,))
        else:
            return None
        return None if read.isdisjoint(written) else (stmt, Call("fence_proxy_async", span=stmt.span))

    return walk.rewrite_outside_parallel(body, rule)
