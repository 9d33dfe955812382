"""Lets a pipeline read page tables, masks and row numbers from their tensors, not from a copy on the chip.

The block makes that copy together and in its own time, so loads that depend on it could not run ahead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from zellige import ir
from zellige.cuda.pipeline.transfers import without_lets
from zellige.ir import walk
from zellige.passes.expand import expand_copy
from zellige.simt.loops import covers


def read_through(body: ir.Block, is_constant: Callable[[ir.Buffer], bool]) -> ir.Block:
    writers = [access.buffer.root for access in walk.writes(body)]
    copies: dict[ir.Stmt, ir.Buffer] = {}

    def visit(known: dict[ir.Buffer, ir.Store], is_pipelined: bool, block: ir.Block) -> ir.Block:
        def entry(load: ir.Expr) -> ir.Expr | None:
            if not isinstance(load, ir.Load) or not (store := known.get(load.buffer)):
                return None
            places = zip(store.indices, load.indices, strict=True)
            return walk.substitute(store.value, {var: at for var, at in places if isinstance(var, ir.Var)})

        result: list[ir.Stmt] = []
        for stmt in block:
            work = expand_copy(stmt) if walk.is_call(stmt, "copy") else stmt
            if not isinstance(work, ir.Parallel):
                is_inside = is_pipelined or (isinstance(stmt, ir.For) and stmt.stages > 0)
                stmt = walk.map_blocks(stmt, functools.partial(visit, dict(known), is_inside))
                stmt = walk.map_exprs(stmt, walk.rewriter(entry)) if is_pipelined else stmt
            elif store := walk.sole_store(without_lets(work.body)):
                table, sources = store.buffer, store.value.buffers
                if is_pipelined and table.scope == "shared" and any(map(is_constant, sources)):
                    (stmt,) = walk.map_all_exprs((stmt,), walk.rewriter(entry))
                is_fixed = writers.count(table) == 1 and sources and all(map(is_constant, sources))
                is_list = table.scope != "global" and len(work.vars) == 1 and work.vars[0] in store.indices
                if is_fixed and is_list and covers(store, work) and not table.dtype.is_float:
                    known[table], copies[stmt] = store, table
            result.append(stmt)
        return tuple(result)

    body = visit({}, False, body)
    read = {None, *walk.roots(walk.reads(body))}
    return walk.rewrite_outside_parallel(body, lambda stmt: None if copies.get(stmt) in read else ())
