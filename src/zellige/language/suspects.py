"""Refuses a read of an on-chip buffer to which nothing can have been written."""

from __future__ import annotations

from zellige.errors import ProgramError
from zellige.ir import Block, Buffer, Call, For, If, Stmt, While, build, walk


def refuse_unwritten_reads(body: Block) -> None:
    _visit(body, set(), in_loop=False, may_wait=False)


def _visit(block: Block, seen: set[Buffer], in_loop: bool, may_wait: bool) -> None:
    """`may_wait` says that a branch in a loop could put these statements off until a later trip."""
    for stmt in block:
        loads = [] if may_wait else walk.certain_loads(stmt)
        for root in [] if may_wait else [*(load.buffer.root for load in loads), *_tiles_read(stmt)]:
            if root.scope != "global" and root not in seen:
                hint = (
                    "T.clear it, or pass clear_accum=True" if walk.is_call(stmt, "gemm") else "fill it first"
                )
                raise ProgramError(
                    f"{root.name} is read before anything is written to it", stmt.span, hint=hint
                )
        seen.update(access.buffer.root for access in walk.own_accesses(stmt) if access.is_write)
        for inner in walk.blocks_of(stmt):
            repeats = in_loop or isinstance(stmt, For | While)
            is_optional = isinstance(stmt, If | While) or (isinstance(stmt, For) and stmt.extent.lo <= 0)
            _visit(inner, seen, repeats, may_wait or (in_loop and is_optional))


def _tiles_read(stmt: Stmt) -> list[Buffer]:
    if not isinstance(stmt, Call) or stmt.op not in ("copy", "reduce", "gemm"):
        return []
    keeps_old = stmt.args[3] == build.FALSE if stmt.op == "gemm" else not stmt.attrs.get("clear", True)
    return [stmt.region(position).buffer.root for position in range(not keeps_old, min(len(stmt.args), 3))]
