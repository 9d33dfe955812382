"""The updates of reducers, which are traced as atomics on a fragment.

Each update in a parallel loop gets a fragment with a place for every iteration, which is reduced after
the loop. So the sum is taken in a fixed order, by the same code as `T.reduce_sum`.
"""

from __future__ import annotations

import math
from dataclasses import replace

from zellige import dtypes
from zellige.errors import ProgramError, Span
from zellige.ir import Block, Buffer, Call, Load, Parallel, Stmt, Store, Var, arith, blocks, build, walk
from zellige.passes.declarations import Declarations

_MOST_PARTIAL_ELEMS = 1 << 14


def expand_reducers(body: Block, launch: Declarations) -> Block:
    body, reducers = walk.remove_dead_lets(body), launch.reducers
    for stmt in walk.statements(body):
        for load in walk.loads(*walk.exprs_of(stmt)):
            if reducers.get(load.buffer) is False:
                raise ProgramError(
                    f"{load.buffer.name} is a reducer, so it cannot be read",
                    stmt.span,
                    hint="read the fragment that T.finalize_reducer writes",
                )

    def rule(stmt: Stmt) -> Block | None:
        return _expand_loop(stmt, reducers) if isinstance(stmt, Parallel) and stmt.is_static else None

    return walk.rewrite_statements(body, rule)


def _expand_loop(loop: Parallel, reducers: dict[Buffer, bool]) -> Block:
    before: list[Stmt] = []
    after: list[Stmt] = []

    def rule(stmt: Stmt) -> Block | None:
        if not (walk.is_call(stmt, "atomic") and stmt.region(0).buffer in reducers):
            return None
        reducer, indices, op = stmt.region(0).buffer, stmt.region(0).starts, stmt.attrs["op"]
        # An index that is neither a counter nor a constant gets a leading axis of its own.
        extra = [axis for axis, i in enumerate(indices) if i.lo != i.hi and i not in loop.vars]
        at = (*(indices[axis] for axis in extra), *loop.vars)
        shape = (*(reducer.shape[axis].lo for axis in extra), *(extent.lo for extent in loop.extents))
        if extra and math.prod(shape) > _MOST_PARTIAL_ELEMS:
            return None
        span = stmt.span
        dtype = dtypes.float32 if reducer.dtype.is_narrow_float else reducer.dtype
        partial = build.buffer(f"{reducer.name}_terms", dtype, shape, "fragment", span=span)
        term = build.cast(stmt.scalar(1), dtype)
        if extra or stmt not in loop.body:
            identity = build.reduction_identity(op, dtype)
            before.append(blocks.parallel(shape, lambda c: Store(partial, c, identity, span=span), span))
            term = build.op(op, Load(partial, at), term)
        kept = [axis for axis, i in enumerate(at) if axis < len(extra) or (i in indices and i.hi)]
        totals = _fold(partial, kept, op, after, span)

        def merge(counters: tuple[Var, ...]) -> Stmt:
            slot = {at[axis]: counter for axis, counter in zip(kept, counters, strict=False)}
            slot_indices = [slot.get(i, arith.lift(i.lo)) for i in indices]
            for axis, counter in zip(extra, counters, strict=False):
                slot_indices[axis] = counter
            old = Load(reducer, tuple(slot_indices))
            new = build.op(op, build.cast(old, dtype), Load(totals, counters))
            return Store(reducer, old.indices, build.cast(new, reducer.dtype), span=span)

        after.append(blocks.parallel(totals.static_shape, merge, span))
        return (Store(partial, at, term, span=span),)

    def visit(block: Block) -> Block:
        return tuple(made for stmt in block for made in rule(stmt) or (walk.map_blocks(stmt, visit),))

    expanded = replace(loop, body=visit(loop.body))
    return (*before, expanded, *after)


def _fold(tile: Buffer, kept: list[int], op: str, into: list[Stmt], span: Span | None) -> Buffer:
    """Reduce away every axis of `tile` but `kept`."""
    for axis in reversed([axis for axis in range(len(tile.shape)) if axis not in kept]):
        shape = tile.shape[:axis] + tile.shape[axis + 1 :] or (arith.ONE,)
        smaller = build.buffer(tile.name, tile.dtype, shape, "fragment", span=span)
        attrs = {"op": op, "axis": axis, "abs": False, "clear": True}
        into.append(Call("reduce", (build.whole(smaller), build.whole(tile)), attrs, span=span))
        tile = smaller
    return tile
