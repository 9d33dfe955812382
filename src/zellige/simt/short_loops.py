"""A thread's own short loops, such as `T.vectorized` and `T.atomic_addx4`, as the lanes of vectors."""

import math
from dataclasses import replace

from zellige import ir
from zellige.ir import arith, walk
from zellige.simt.ledger import Ledger
from zellige.simt.loops import MOST_LANES, Share


def _has_lanes(stmt: ir.Stmt) -> bool:
    if walk.is_call(stmt, "atomic"):
        return stmt.attrs == {"op": "add"} and not stmt.results
    return isinstance(stmt, ir.Let | ir.Store | ir.If)


def _never_meet(a: walk.Access, b: walk.Access, lane: ir.Var, unknown: set[ir.Var]) -> bool:
    """Whether no two lanes reach one element, one by each access."""

    def are_apart(i: ir.Expr, j: ir.Expr) -> bool:
        stride, gap = arith.stride_along(i, lane), arith.sub(i, j)
        if not stride or i.buffers or not unknown.isdisjoint(i.vars) or not isinstance(gap, ir.Const):
            return False
        return gap.lo % stride != 0 or not 0 < abs(gap.lo // stride) <= lane.hi

    return a.buffer is b.buffer and any(map(are_apart, a.indices, b.indices))


def as_share(loop: ir.For, ledger: Ledger) -> Share | None:
    """A thread's own short loop over memory or packed registers, if its iterations are independent."""
    if loop.kind not in ("vectorized", "unroll") or not isinstance(loop.extent, ir.Const):
        return None
    lanes = math.gcd(loop.extent.lo, MOST_LANES)
    if lanes == 1 or loop.extent.lo != loop.var.hi + 1:
        return None
    loop = replace(loop, body=tuple(stmt for stmt in loop.body if not walk.spec(stmt).is_hint))
    if not all(map(_has_lanes, walk.statements(loop.body))):
        return None
    accesses = walk.accesses(loop.body)
    if not any(access.buffer.in_memory or access.buffer.dtype.bits <= 16 for access in accesses):
        return None
    inner = {stmt.var for stmt in walk.statements(loop.body) if isinstance(stmt, ir.Let)}
    writes = [access for access in accesses if access.is_write]
    for write in writes:
        others = (other for other in accesses if other.buffer.root is write.buffer.root)
        if not all(_never_meet(write, other, loop.var, inner) for other in others):
            return None
    in_global = [access.buffer for access in accesses if access.buffer.scope == "global"]
    for written in (write.buffer for write in writes if write.buffer.scope == "global"):
        strangers = (other for other in in_global if other.root is not written.root)
        if any(ledger.assumptions.may_overlap(written, other) for other in strangers):
            return None
    return Share((loop.var,), (loop.extent,), loop.body, lanes=lanes, span=loop.span)


def join_short_loops(block: ir.Block, ledger: Ledger) -> ir.Block:
    """A short loop over memory that is all of a `Parallel`'s body becomes its last axis."""

    def rule(loop: ir.Parallel) -> ir.Block | None:
        match loop.body:
            case (*lets, ir.For() as inner) if all(isinstance(stmt, ir.Let) for stmt in lets):
                is_in_memory = all(buffer.in_memory for buffer in walk.buffers(loop.body))
                if is_in_memory and (lanes := as_share(replace(inner, body=(*lets, *inner.body)), ledger)):
                    axes, extents = loop.vars + lanes.vars, loop.extents + lanes.extents
                    return (replace(loop, vars=axes, extents=extents, body=lanes.body),)
        return None

    return walk.rewrite_outside_parallel(block, walk.only(ir.Parallel, rule))
