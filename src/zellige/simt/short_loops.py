"""A thread's own short loops, such as `T.vectorized` and `T.atomic_addx4`, as the lanes of vectors."""

import math
from dataclasses import replace

from zellige import ir
from zellige.ir import arith, walk
from zellige.simt.loops import MOST_LANES, Share, is_sum
from zellige.simt.state import State


def _never_meet(a: walk.Access, b: walk.Access, lane: ir.Var, unknown: set[ir.Var]) -> bool:
    """Whether no two lanes reach one element, one by each access."""

    def are_apart(i: ir.Expr, j: ir.Expr) -> bool:
        stride, gap = arith.stride_along(i, lane), arith.sub(i, j)
        if not stride or i.buffers or not unknown.isdisjoint(i.vars) or not isinstance(gap, ir.Const):
            return False
        return gap.lo % stride != 0 or not 0 < abs(gap.lo // stride) <= lane.hi

    return a.buffer is b.buffer and any(map(are_apart, a.indices, b.indices))


def as_share(s: State, loop: ir.For) -> Share | None:
    """A thread's own short loop over memory or packed registers, if its iterations are independent."""
    if loop.kind not in ("vectorized", "unroll") or not isinstance(loop.extent, ir.Const):
        return None
    lanes = math.gcd(loop.extent.lo, MOST_LANES)
    if lanes == 1 or loop.extent.lo != loop.var.hi + 1:
        return None
    body = tuple(stmt for stmt in loop.body if not walk.spec(stmt).is_hint)
    if not all(isinstance(stmt, ir.Let | ir.Store | ir.If) or is_sum(stmt) for stmt in walk.statements(body)):
        return None
    accesses, inner = walk.accesses(body), walk.all_bound_vars(body)
    if not any(access.buffer.in_memory or access.buffer.dtype.bits <= 16 for access in accesses):
        return None
    pairs = [(write, other) for write in accesses if write.is_write for other in accesses]
    if not all(_never_meet(a, b, loop.var, inner) for a, b in pairs if a.buffer.root is b.buffer.root):
        return None
    tensors = ((a.buffer, b.buffer) for a, b in pairs if a.buffer.scope == b.buffer.scope == "global")
    if any(a.root is not b.root and s.assumptions.may_overlap(a, b) for a, b in tensors):
        return None
    return Share((loop.var,), (loop.extent,), body, lanes=lanes, span=loop.span)


def join_short_loops(s: State) -> ir.Block:
    """A short loop over memory that is all of a `Parallel`'s body becomes its last axis."""

    def rule(loop: ir.Parallel) -> ir.Block | None:
        match loop.body:
            case (*lets, ir.For() as inner) if all(isinstance(stmt, ir.Let) for stmt in lets):
                is_in_memory = all(buffer.in_memory for buffer in walk.buffers(loop.body))
                if is_in_memory and (lanes := as_share(s, replace(inner, body=(*lets, *inner.body)))):
                    axes, extents = loop.vars + lanes.vars, loop.extents + lanes.extents
                    return (replace(loop, vars=axes, extents=extents, body=lanes.body),)
        return None

    return walk.rewrite_outside_parallel(s.body, walk.only(ir.Parallel, rule))
