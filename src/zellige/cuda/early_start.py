"""Lets a kernel with the hint "settled" run beside those before it, until it needs what they may write."""

from __future__ import annotations

from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.ir import Block, Call, If, Jump, Stmt, walk


def start_early(s: Lowering) -> Block:
    """The next kernel is released at once, and the wait moves down past the loads of settled tensors."""
    at = next(n for n, stmt in enumerate(s.body) if walk.is_call(stmt, "await_earlier_kernels"))

    def must_wait(stmt: Stmt) -> bool:
        touched = (access.buffer.root for access in walk.own_accesses(stmt))
        is_unsettled = any(b.scope == "global" and b.name not in s.kernel.hints["settled"] for b in touched)
        return is_unsettled or (isinstance(stmt, Call | Jump) and not walk.is_call(stmt, "move"))

    def with_wait(block: Block) -> Block:
        for n, stmt in enumerate(block):
            if any(map(must_wait, walk.statements((stmt,)))):
                is_inside = isinstance(stmt, If) and not must_wait(stmt)
                waiting = (walk.map_blocks(stmt, with_wait),) if is_inside else (s.body[at], stmt)
                return *block[:n], *waiting, *block[n + 1 :]
        return *block, s.body[at]

    return Call("release_next_kernel"), *s.body[:at], *with_wait(s.body[at + 1 :])


def mark_streams(s: Lowering) -> Block:
    """Weights that are read once should not push code, small tensors and a cache of keys out of L2."""

    def rule(call: Call) -> Block | None:
        is_streamed = call.op == "move" and call.region(1).buffer.root.name in s.kernel.hints["streamed"]
        return (replace(call, attrs={"is_last_use": True}),) if is_streamed else None

    return walk.rewrite_statements(s.body, walk.only(Call, rule))
