"""Warnings about kernels that are well-formed but are sure to compute nonsense."""

from __future__ import annotations

from zellige.ir import Block, Buffer, Call, Expr, For, If, Load, Op, Parallel, Stmt, Store, While, build, walk
from zellige.language import tracer


def warn_about(body: Block) -> None:
    _visit(body, set(), in_loop=False, may_wait=False)


def _visit(block: Block, seen: set[Buffer], in_loop: bool, may_wait: bool) -> None:
    """`may_wait` says that a branch in a loop could put these statements off until a later trip."""
    for stmt in block:
        loads = [] if may_wait else _certain_loads(stmt)
        for root in [] if may_wait else [*(load.buffer.root for load in loads), *_tiles_read(stmt)]:
            if root.scope != "global" and root not in seen:
                seen.add(root)
                remedy = (
                    "T.clear it, or pass clear_accum=True" if walk.is_call(stmt, "gemm") else "fill it first"
                )
                tracer.warn(f"{root.name} is read before anything is written to it; {remedy}", stmt.span)
        accesses: list[Load | Store] = (
            [*loads, stmt] if isinstance(stmt, Store) and not may_wait else [*loads]
        )
        for access in accesses:
            if access.buffer.scope == "global" and any(position.hi < 0 for position in access.indices):
                effect = "is always dropped" if access is stmt else "always gives zero"
                problem = "negative indices do not count from the end"
                tracer.warn(f"this access to {access.buffer.name} {effect}: {problem}", stmt.span)
        if isinstance(stmt, Store):
            seen.add(stmt.buffer.root)
        elif isinstance(stmt, Call):
            seen.update(access.buffer.root for access in walk.own_accesses(stmt) if access.is_write)
        elif isinstance(stmt, Parallel):
            _check_independence(stmt)
        for inner in walk.blocks_of(stmt):
            repeats = in_loop or isinstance(stmt, For | While)
            is_optional = isinstance(stmt, If | While) or (isinstance(stmt, For) and stmt.extent.lo <= 0)
            _visit(inner, seen, repeats, may_wait or (in_loop and is_optional))


def _certain_loads(stmt: Stmt) -> list[Load]:
    found: dict[Expr, None] = {}

    def collect(expr: Expr) -> None:
        if expr.buffers and expr not in found:
            found[expr] = None
            is_lazy = isinstance(expr, Op) and expr.op in ("select", "and", "or")
            for arg in expr.args[:1] if is_lazy else expr.args:
                collect(arg)

    for expr in walk.exprs_of(stmt):
        collect(expr)
    return [expr for expr in found if isinstance(expr, Load)]


def _tiles_read(stmt: Stmt) -> list[Buffer]:
    if not isinstance(stmt, Call) or stmt.op not in ("copy", "reduce", "gemm"):
        return []
    keeps_old = stmt.args[3] == build.FALSE if stmt.op == "gemm" else not stmt.attrs.get("clear", True)
    return [stmt.region(position).buffer.root for position in range(not keeps_old, min(len(stmt.args), 3))]


def _check_independence(loop: Parallel) -> None:
    derived = {var for stmt in loop.body for var in walk.bound_vars(stmt)}
    for stmt in loop.body:
        if isinstance(stmt, Store) and stmt.buffer.scope != "local" and stmt.buffer in stmt.value.buffers:
            used = frozenset().union(*(position.vars for position in stmt.indices))
            unused = [var for var in loop.vars if var.hi and var not in used]
            if unused and not used & derived and Load(stmt.buffer, stmt.indices) in walk.loads(stmt.value):
                tracer.warn(
                    f"iterations that differ in {unused[0].name} update the same element of "
                    f"{stmt.buffer.name} at once; use a T.reduce_* operation, T.atomic_add or T.serial",
                    stmt.span,
                )
