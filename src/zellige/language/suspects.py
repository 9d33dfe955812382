"""Refuses a read of an on-chip buffer to which nothing can have been written, if a result depends on it."""

from __future__ import annotations

import functools

from zellige.errors import ProgramError
from zellige.ir import Block, Buffer, Call, For, If, Stmt, Var, While, build, walk


def refuse_unwritten_reads(body: Block) -> None:
    seen: set[Buffer] = set()
    matters = functools.cache(lambda: _reaching_a_tensor(body))

    def visit(block: Block, in_loop: bool, may_wait: bool) -> None:
        """`may_wait` says that a branch in a loop could put these statements off until a later trip."""
        for stmt in block:
            read = [*(load.buffer.root for load in walk.certain_loads(stmt)), *_tiles_read(stmt)]
            for root in () if may_wait else read:
                if root.scope != "global" and root not in seen and stmt in matters():
                    is_gemm = walk.is_call(stmt, "gemm")
                    raise ProgramError(
                        f"{root.name} is read before anything is written to it",
                        stmt.span,
                        hint="T.clear it, or pass clear_accum=True" if is_gemm else "fill it first",
                    )
            seen.update(access.buffer.root for access in walk.own_accesses(stmt) if access.is_write)
            for inner in walk.blocks_of(stmt):
                repeats = in_loop or isinstance(stmt, For | While)
                is_optional = isinstance(stmt, If | While) or (isinstance(stmt, For) and stmt.extent.lo <= 0)
                visit(inner, repeats, may_wait or (in_loop and is_optional))

    visit(body, in_loop=False, may_wait=False)


def _reaching_a_tensor(body: Block) -> set[Stmt]:
    """The statements on which what the kernel writes to tensors may depend."""
    needed: set[Buffer | Var] = {b.root for b in walk.buffers(body) if b.scope == "global"}
    found: set[Stmt] = set()
    known = -1
    while known < len(found):
        known = len(found)
        for stmt in reversed(list(walk.statements(body))):
            accesses = walk.own_accesses(stmt)
            gives = (*walk.bound_vars(stmt), *(a.buffer.root for a in accesses if a.is_write))
            if not needed.isdisjoint(gives) or any(not found.isdisjoint(b) for b in walk.blocks_of(stmt)):
                found.add(stmt)
                needed.update((a.buffer.root for a in accesses), *(e.vars for e in walk.exprs_of(stmt)))
    return found


def _tiles_read(stmt: Stmt) -> list[Buffer]:
    if not isinstance(stmt, Call) or stmt.op not in ("copy", "reduce", "gemm"):
        return []
    keeps_old = stmt.args[3] == build.FALSE if stmt.op == "gemm" else not stmt.attrs.get("clear", True)
    return [stmt.region(position).buffer.root for position in range(not keeps_old, min(len(stmt.args), 3))]
