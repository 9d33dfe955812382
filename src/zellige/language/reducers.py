"""Reducers: tiles whose slots many parallel iterations may feed.

An update is first traced as an atomic on a fragment. When the kernel is complete, each update in a
parallel loop gets a fragment with a place for every iteration, which is reduced after the loop. So
the sum is taken in a fixed order, by the same code as `T.reduce_sum`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from zellige import dtypes
from zellige.errors import DTypeError, ProgramError, Span
from zellige.ir import Block, Buffer, Call, Const, Expr, Load, Parallel, Stmt, Store, Var, arith, build, walk
from zellige.language import arrays, boxes, copies, tracer, values
from zellige.language.arrays import Array, Tile
from zellige.language.values import Number, Value
from zellige.passes import races

_OPS = {"sum": "add", "max": "max", "min": "min", "bitand": "bit_and", "bitor": "bit_or", "bitxor": "bit_xor"}
_MOST_PARTIAL_ELEMS = 1 << 14


class Reducer(Array):
    def __init__(self, buffer: Buffer, op: str) -> None:
        super().__init__(buffer)
        self.op, self.is_open = op, True

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.is_open:
            super().__setitem__(key, value)
            return
        indices = self.indices_of(self._parts(key))
        update = races.self_update(Store(self.buffer, indices, values.to_expr(value, self.buffer.dtype)))
        if update is None or update[0] != self.op:
            raise ProgramError(
                f"{self.name} is a reducer, so it cannot be assigned to", hint="use T.reducer_update"
            )
        self.feed(indices, update[1])

    def feed(self, indices: tuple[Expr, ...], term: Expr) -> None:
        now = tracer.in_kernel("T.reducer_update")
        call = Call("atomic", (build.region(self.buffer, indices), term), {"op": self.op}, span=now.span())
        update = self.in_window(indices, call)
        if now.in_parallel:
            now.emit(update)
        elif now.launch is not None and now.launch.thread in term.vars.union(*(i.vars for i in indices)):
            raise ProgramError(
                "a reducer counts each logical contribution once, but this one differs between threads",
                hint="put the update in a T.Parallel loop",
            )
        else:
            now.emit_parallel(Parallel((arith.counter("i", 1),), (arith.ONE,), (update,), span=update.span))


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Array:
    """A tile of totals: start it with `T.reducer_init`, feed it, and read it through `T.finalize_reducer`.

    It may also be cleared, updated by `+=` and finalised in place. `replication` is a hint.
    """
    launch = tracer.open_launch("T.alloc_reducer")
    if op not in _OPS:
        raise ProgramError(f"{op!r} is no operation of a reducer", hint=f"use one of {', '.join(_OPS)}")
    if op.startswith("bit") and dtypes.parse(dtype).is_float:
        raise DTypeError(f"a reducer with op={op!r} takes integers, got {dtype}")
    buffer = arrays.on_chip("reducer", shape, dtype, "fragment").buffer
    launch.reducers[buffer] = False
    return Reducer(buffer, _OPS[op])


def _reducer(array: Any, what: str) -> Reducer:
    if not isinstance(array, Reducer):
        raise DTypeError(f"{what} needs a T.alloc_reducer, got {array!r}")
    return array


def reducer_init(reducer: Array, init: Number | None = None) -> None:
    """Start a reducer. `init` counts once in each slot."""
    target = _reducer(reducer, "T.reducer_init")
    op = target.op + "_nan" * (target.op in ("min", "max"))
    nothing = values.from_expr(build.reduction_identity(op, target.buffer.dtype))
    copies.fill(target, nothing if init is None else init)


def reducer_update(target: Value, value: Number) -> None:
    """Combine `value` into the slot `reducer[i]`, once for each iteration of the parallel loop."""
    element = getattr(target, "element", None)
    reducer = _reducer(element.array if element else target, "T.reducer_update")
    if element is None:
        raise DTypeError(f"T.reducer_update needs one slot of {reducer.name}")
    reducer.feed(reducer.indices_of(element.indices), values.to_expr(value, reducer.buffer.dtype))


def finalize_reducer(
    reducer: Array, dst: Tile | None = None, batch: int = 1, annotations: Any = None
) -> None:
    """Write the totals to `dst`. Without `dst`, the reducer itself can be read from now on."""
    source = _reducer(reducer, "T.finalize_reducer")
    if dst is None:
        source.is_open = False
        tracer.open_launch("T.finalize_reducer").reducers[source.buffer] = True
    else:
        copies.move(*boxes.pair(source, dst, "T.finalize_reducer"))


def expand_updates(body: Block, reducers: dict[Buffer, bool]) -> Block:
    """`reducers` says of each reducer whether it may be read like any fragment."""
    for stmt in walk.statements(body):
        for load in walk.loads(*walk.exprs_of(stmt)):
            if reducers.get(load.buffer) is False:
                raise ProgramError(
                    f"{load.buffer.name} is a reducer, so it cannot be read",
                    stmt.span,
                    hint="read the fragment that T.finalize_reducer writes",
                )

    def rule(stmt: Stmt) -> Block | None:
        is_static = isinstance(stmt, Parallel) and all(isinstance(e, Const) for e in stmt.extents)
        return _expand_loop(stmt, reducers) if is_static and isinstance(stmt, Parallel) else None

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
        dtype = dtypes.float32 if reducer.dtype.is_narrow_float else reducer.dtype
        partial = build.buffer(f"{reducer.name}_terms", dtype, shape, "fragment", span=stmt.span)
        term = build.cast(stmt.scalar(1), dtype)
        if extra or stmt not in loop.body:
            before.append(
                _each(shape, lambda c: Store(partial, c, build.reduction_identity(op, dtype)), stmt.span)
            )
            term = build.op(op, Load(partial, at), term)
        kept = [axis for axis, i in enumerate(at) if axis < len(extra) or (i in indices and i.hi)]
        totals = _fold(partial, kept, op, after, stmt.span)

        def merge(counters: tuple[Var, ...]) -> Stmt:
            slot = {at[axis]: counter for axis, counter in zip(kept, counters, strict=False)}
            slot_indices = [slot.get(i, arith.lift(i.lo)) for i in indices]
            for axis, counter in zip(extra, counters, strict=False):
                slot_indices[axis] = counter
            old = Load(reducer, tuple(slot_indices))
            new = build.op(op, build.cast(old, dtype), Load(totals, counters))
            return Store(reducer, old.indices, build.cast(new, reducer.dtype))

        after.append(_each(totals.static_shape, merge, stmt.span))
        return (Store(partial, at, term, span=stmt.span),)

    def visit(block: Block) -> Block:
        return tuple(made for stmt in block for made in rule(stmt) or (walk.map_blocks(stmt, visit),))

    expanded = replace(loop, body=visit(loop.body))
    return (*before, expanded, *after)


def _each(shape: tuple[int, ...], body: Any, span: Span | None) -> Parallel:
    counters = tuple(arith.counter("i", extent) for extent in shape)
    return Parallel(counters, tuple(map(arith.lift, shape)), (replace(body(counters), span=span),), span=span)


def _fold(tile: Buffer, kept: list[int], op: str, into: list[Stmt], span: Span | None) -> Buffer:
    """Reduce away every axis of `tile` but `kept`."""
    for axis in reversed([axis for axis in range(len(tile.shape)) if axis not in kept]):
        shape = tile.shape[:axis] + tile.shape[axis + 1 :] or (arith.ONE,)
        smaller = build.buffer(tile.name, tile.dtype, shape, "fragment", span=span)
        attrs = {"op": op, "axis": axis, "abs": False, "clear": True}
        into.append(Call("reduce", (build.whole(smaller), build.whole(tile)), attrs, span=span))
        tile = smaller
    return tile
