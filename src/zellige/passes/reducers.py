"""The updates of reducers, which are traced as atomics on a fragment.

Each update in a parallel loop gets a fragment with a place for every iteration, which is reduced after
the loop; if it is small, only after the serial loops round that. So the sum is taken in a fixed order,
by the same code as `T.reduce_sum`.
"""

import functools
import math
from dataclasses import replace

from zellige import dtypes
from zellige.errors import ProgramError, Span
from zellige.ir import Block, Buffer, Call, For, Load, Parallel, Stmt, Store, Var, arith, blocks, build, walk
from zellige.passes.declarations import Declarations
from zellige.passes.groups import is_on_thread_index

_MOST_PARTIAL_ELEMS = 1 << 14
_MOST_LASTING_REGISTERS = 32


def expand_reducers(body: Block, launch: Declarations) -> Block:
    body, reducers = walk.remove_dead_lets(body), launch.reducers
    for read in walk.reads(body):
        if read.extents is None and reducers.get(read.buffer) is False:
            message = f"{read.buffer.name} is a reducer, so it cannot be read"
            hint = "read the fragment that T.finalize_reducer writes"
            raise ProgramError(message, read.stmt.span, hint=hint)
    return _expand(body, launch, {})


_Around = tuple[list[Stmt], list[Stmt]]
"""The statements to put before a loop, and after it."""


def _expand(block: Block, launch: Declarations, outer: dict[Buffer, _Around]) -> Block:
    """`outer` has, for a reducer, the outermost serial loop round `block` that only updates it."""
    result: list[Stmt] = []
    for stmt in block:
        around: _Around = [], []
        inner = {} if isinstance(stmt, Parallel) or is_on_thread_index(stmt, launch.thread) else outer
        if isinstance(stmt, For):
            read = walk.roots(a for a in walk.accesses((stmt,)) if not walk.is_call(a.stmt, "atomic"))
            inner = {reducer: around for reducer in launch.reducers if reducer not in read} | outer
        stmt = walk.map_blocks(stmt, functools.partial(_expand, launch=launch, outer=inner))
        if isinstance(stmt, Parallel) and stmt.is_static:
            stmt = _expand_loop(stmt, launch, around, outer)
        result += (*around[0], stmt, *around[1])
    return tuple(result)


def _expand_loop(loop: Parallel, launch: Declarations, own: _Around, outer: dict[Buffer, _Around]) -> Stmt:
    def rule(stmt: Call) -> Block:
        reducer, indices, op = stmt.region(0).buffer, stmt.region(0).starts, stmt.attrs["op"]
        # An index that is neither a counter nor a constant gets a leading axis of its own.
        extra = [axis for axis, i in enumerate(indices) if i.lo != i.hi and i not in loop.vars]
        at = (*(indices[axis] for axis in extra), *loop.vars)
        shape = (*(reducer.shape[axis].lo for axis in extra), *(extent.lo for extent in loop.extents))
        if extra and math.prod(shape) > _MOST_PARTIAL_ELEMS:
            return (stmt,)
        span = stmt.span
        dtype = dtypes.float32 if reducer.dtype.is_narrow_float else reducer.dtype
        partial = build.buffer(f"{reducer.name}_terms", dtype, shape, "fragment", span=span)
        term = build.cast(stmt.scalar(1), dtype)
        is_small = partial.size <= _MOST_LASTING_REGISTERS * (launch.thread.hi + 1)
        lasts = reducer in outer and (is_small or bool(extra))
        before, after = outer[reducer] if lasts else own
        if extra or lasts or stmt not in loop.body:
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

    updates = (call for call in walk.calls(loop.body, "atomic") if call.region(0).buffer in launch.reducers)
    return replace(loop, body=walk.replaced(loop.body, {update: rule(update) for update in updates}))


def _fold(tile: Buffer, kept: list[int], op: str, into: list[Stmt], span: Span | None) -> Buffer:
    """Reduce away every axis of `tile` but `kept`."""
    for axis in reversed([axis for axis in range(len(tile.shape)) if axis not in kept]):
        shape = tile.shape[:axis] + tile.shape[axis + 1 :] or (arith.ONE,)
        smaller = build.buffer(tile.name, tile.dtype, shape, "fragment", span=span)
        attrs = {"op": op, "axis": axis, "abs": False, "clear": True}
        into.append(Call("reduce", (build.whole(smaller), build.whole(tile)), attrs, span=span))
        tile = smaller
    return tile
