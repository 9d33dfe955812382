"""Parallel loops inside parallel loops, which programs may write and tile IR does not have."""

from __future__ import annotations

from dataclasses import replace

from zellige.ir import Block, If, Let, Parallel, Stmt, walk
from zellige.passes.expand import nest


def flattened(loop: Parallel) -> Parallel:
    """`loop`, merged with a parallel loop directly inside it. Any others inside become serial."""
    if not any(isinstance(stmt, Parallel) for stmt in walk.statements(loop.body)):
        return loop
    return _merged(loop) or replace(loop, body=walk.rewrite_statements(loop.body, _serialised))


def _serialised(stmt: Stmt) -> Block | None:
    return nest(stmt.vars, stmt.extents, stmt.body, stmt) if isinstance(stmt, Parallel) else None


def _merged(outer: Parallel) -> Parallel | None:
    """One loop over both, if only bindings and conditions that its body cannot change stand between."""
    between: list[Stmt] = []

    def sink(block: Block) -> tuple[Parallel, Block] | None:
        *lets, last = block or (outer,)
        if last is outer or not all(isinstance(stmt, Let) for stmt in lets):
            return None
        between.extend(lets)
        if isinstance(last, Parallel):
            return last, (*lets, *last.body)
        if isinstance(last, If) and not last.otherwise and (found := sink(last.then)):
            between.append(last)
            return found[0], (*lets, replace(last, then=found[1]))
        return None

    if (found := sink(outer.body)) is None:
        return None
    inner, body = found
    read = {buffer.root for stmt in between for expr in walk.exprs_of(stmt) for buffer in expr.buffers}
    varying = {*outer.vars, *(var for stmt in between for var in walk.bound_vars(stmt))}
    if read & walk.written_roots(inner.body) or any(extent.vars & varying for extent in inner.extents):
        return None
    if any(walk.spec(s).level != "thread" for s in walk.statements(inner.body)):
        return None
    width = inner.vector_width or outer.vector_width
    return Parallel(outer.vars + inner.vars, outer.extents + inner.extents, body, width, span=outer.span)
