"""The part of a kernel that a lone thread must run to reach some statements with their operands."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from zellige.ir import Block, Buffer, Call, For, Jump, Parallel, Stmt, Store, Var, While, walk
from zellige.simt.assumptions import Assumptions


def slice_for(
    body: Block, targets: Collection[Stmt], thread: Var, written: Sequence[Buffer], assumptions: Assumptions
) -> Block | None:
    """None if getting there takes the thread index, or anything that the block computes together."""
    targets = {*targets, *walk.calls(body, "cluster_arrive", "cluster_wait")}  # Every thread counts there.
    needed: set[Stmt] = set()
    variables: set[Var] = set()
    sources: dict[Buffer, None] = {}

    def mark(block: Block, in_needed_loop: bool) -> bool:
        found = False
        for stmt in block:
            is_loop = isinstance(stmt, For | While)
            inside = [mark(b, stmt in needed if is_loop else in_needed_loop) for b in walk.blocks_of(stmt)]
            if (
                any(inside)
                or stmt in targets
                or not variables.isdisjoint(walk.bound_vars(stmt))
                or (isinstance(stmt, Store) and stmt.buffer.scope == "local" and stmt.buffer.root in sources)
                or (isinstance(stmt, Jump) and in_needed_loop)
            ):
                found = True
                needed.add(stmt)
                for expr in walk.exprs_of(stmt):
                    variables.update(expr.vars)
                    sources.update(dict.fromkeys(load.buffer.root for load in walk.loads(expr)))
        return found

    known = -1
    while known != len(needed):
        known = len(needed)
        mark(body, False)
    if thread in variables or any(isinstance(s, Parallel | Call) and s not in targets for s in needed):
        return None
    if not all(source.scope == "local" or assumptions.is_constant(source, written) for source in sources):
        return None

    def keep(block: Block) -> Block:
        return tuple(walk.map_blocks(stmt, keep) for stmt in block if stmt in needed)

    return keep(body)
