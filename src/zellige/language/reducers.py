"""Reducers: tiles whose slots many parallel iterations may feed. `passes.reducers` orders the updates."""

from __future__ import annotations

from typing import Any

from zellige import dtypes
from zellige.errors import DTypeError, ProgramError
from zellige.ir import Buffer, Call, Expr, Parallel, Store, arith, build
from zellige.language import arrays, boxes, copies, tracer, values
from zellige.language.arrays import Array, Tile
from zellige.language.values import Number, Value
from zellige.passes import races

_OPS = {"sum": "add", "max": "max", "min": "min", "bitand": "bit_and", "bitor": "bit_or", "bitxor": "bit_xor"}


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
