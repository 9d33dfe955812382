"""Reductions: along one axis of a tile, or into a *reducer*, whose slots many parallel iterations may feed.

`passes.reducers` orders the updates of those.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zellige import dtypes
from zellige.errors import DTypeError, ProgramError, ShapeError
from zellige.ir import Buffer, Call, Expr, Stmt, Store, build, folds
from zellige.language import arrays, boxes, copies, loops, tracer, values
from zellige.language.arrays import Array, Tile
from zellige.language.boxes import Box
from zellige.language.values import Number, Value, named
from zellige.passes import races

_OPS = {"sum": "add", "max": "max", "min": "min", "bitand": "bit_and", "bitor": "bit_or", "bitxor": "bit_xor"}
_KINDS = {**_OPS, "abssum": "add", "absmax": "max"}


def axis_of(box: Box, dim: int, what: str) -> int:
    """`dim` counts the axes of the buffer. A row or a column has only one that it can mean."""
    rank, notes = len(box.extents), [arrays.describe(box.buffer)]
    if not -rank <= values.to_constant(dim, "dim") < rank:
        raise ShapeError(f"{what} has dim={dim}, but {box} has {rank} axes", notes=notes)
    if (axis := int(dim) % rank) in box.open_axes:
        return axis
    if len(box.open_axes) != 1:
        message = f"{what} has dim={dim}, which is an axis that the slice {box} has indexed away"
        hint = f"dim counts the axes of the whole buffer; use one of {list(box.open_axes)}"
        raise ShapeError(message, notes=notes, hint=hint)
    return box.open_axes[0]


def reduce(
    buffer: Tile,
    out: Tile,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """Fold `buffer` along `dim` into `out`, by "sum", "max", "absmax" or another `T.reduce_*` name."""
    if reduce_type not in _KINDS:
        raise ProgramError(f"{reduce_type!r} is no reduction", hint=f"use one of {', '.join(_KINDS)}")
    what = f"T.reduce_{reduce_type}"
    tracer.in_kernel(what)
    source, target = boxes.box_of(buffer, f"the source of {what}"), boxes.box_of(out, f"the result of {what}")
    source.region(what), target.region(what)
    notes = [arrays.describe(source.buffer), arrays.describe(target.buffer)]
    axis, op = axis_of(source, dim, what), _KINDS[reduce_type]
    kept = tuple(source.extents[other] for other in source.axes if other != axis)
    if kept != target.tile_shape:
        expected = arrays.shape_text(source.extents[:axis] + source.extents[axis + 1 :])
        message = f"{what} of {source} along axis {axis} gives {expected}, not {target}"
        hint = f"dim names the axis that goes away; change it, or allocate the result as {expected}"
        raise ShapeError(message, notes=notes, hint=hint)
    if op.startswith("bit") and (source.buffer.dtype.is_float or target.buffer.dtype.is_float):
        raise DTypeError(f"{what} takes integers, got {source.buffer.dtype} and {target.buffer.dtype}")
    if nan_propagate and target.buffer.dtype.is_float:
        op += "_nan"
    is_absolute = reduce_type.startswith("abs") and source.buffer.dtype.is_signed

    def emit(alone: bool) -> None:
        terms, result = source, target
        if (not alone and source.buffer.scope == "global") or source.buffer.root is target.buffer.root:
            shape, scope = [e.lo for e in source.extents], "local" if alone else "fragment"
            terms = boxes.box_of(arrays.on_chip("staged", shape, source.buffer.dtype, scope), what)
            copies.move(source, terms, per_thread=alone)
        dtype = folding_dtype(source.buffer.dtype, target.buffer.dtype, op)
        # Others may fold into the same element, so the old value joins in an update of its own.
        updates = not clear and target.buffer.scope in (("global", "shared") if alone else ("global",))
        dtype = dtypes.float32 if updates and dtype.is_narrow_float else dtype
        if updates or dtype != target.buffer.dtype or (not alone and target.buffer.scope == "global"):
            result = copies.temporary(target, dtype, "local" if alone else "fragment")
            if not clear and not updates:
                copies.move(target, result, per_thread=alone)
        attrs: dict[str, Any] = {"op": op, "axis": axis, "abs": is_absolute, "clear": bool(clear) or updates}
        if alone:
            _reduce_on_each_thread(terms, result, **attrs)
        else:
            tracer.current().emit_call("reduce", result.region(what), terms.region(what), **attrs)
        if updates:
            target.fill(lambda at: build.op(op, build.cast(target.load(at), dtype), result.load(at)), alone)
        elif result is not target:
            copies.move(result, target, per_thread=alone)

    boxes.operate(what, target, [source], emit)


def folding_dtype(source: dtypes.DType, result: dtypes.DType, op: str) -> dtypes.DType:
    """The result's, unless converting each element to it first would give another answer."""
    if result.is_float:
        return result
    if source.is_float:
        return dtypes.float64 if result.bits > 16 or source.bits > 32 else dtypes.float32
    holds_all = result.lowest <= source.lowest and source.highest <= result.highest
    return dtypes.int64 if op in ("min", "max") and not holds_all and source != dtypes.uint64 else result


def working_dtype(box: Box) -> dtypes.DType:
    return dtypes.float32 if box.buffer.dtype.is_narrow_float else box.buffer.dtype


def _reduce_on_each_thread(source: Box, target: Box, axis: int, op: str, abs: bool, clear: bool) -> None:
    now, dtype = tracer.current(), working_dtype(target)
    for position in loops.grid(*(extent.lo for extent in target.tile_shape), 1):
        kept = [values.to_index(i) for i in position[:-1]] if isinstance(position, tuple) else []
        first = build.reduction_identity(op, dtype) if clear else target.load(kept)
        total = arrays.new_cell("total", dtype, values.from_expr(first))
        for step in loops.serial(source.extents[axis].lo):
            at = list(kept)
            if axis in source.axes:
                at.insert(source.axes.index(axis), values.to_index(step))
            term = folds.magnitude(source.load(at)) if abs else source.load(at)
            total.write(values.from_expr(build.op(op, total.scalar.expr, build.cast(term, dtype))))
        now.emit(target.store(kept, total.scalar.expr))


def _total(name: str, doc: str) -> Callable[..., None]:
    def function(
        buffer: Tile, out: Tile, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Any = None
    ) -> None:
        reduce(buffer, out, name.removeprefix("reduce_"), dim, clear)

    return named(name, doc, function)


def _extreme(name: str, which: str) -> Callable[..., None]:
    def function(
        buffer: Tile,
        out: Tile,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Any = None,
    ) -> None:
        reduce(buffer, out, name.removeprefix("reduce_"), dim, clear, nan_propagate=nan_propagate)

    return named(name, f"The {which} along `dim`. NaN is ignored, unless `nan_propagate`.", function)


reduce_sum = _total("reduce_sum", "Sum along `dim`. With `clear=False`, the old `out` is added once.")
reduce_bitand = _total("reduce_bitand", "The bits that every integer along `dim` has.")
reduce_bitor = _total("reduce_bitor", "The bits that any integer along `dim` has.")
reduce_bitxor = _total("reduce_bitxor", "The bits that an odd number of the integers along `dim` have.")
reduce_max = _extreme("reduce_max", "greatest")
reduce_min = _extreme("reduce_min", "least")
reduce_absmax = _extreme("reduce_absmax", "greatest magnitude")


def reduce_abssum(buffer: Tile, out: Tile, dim: int = -1, batch: int = 1, annotations: Any = None) -> None:
    """Sum the magnitudes along `dim`."""
    reduce(buffer, out, "abssum", dim)


def _quantify(is_all: bool, operands: Sequence[Any], what: str) -> Any:
    connect = build.all_of if is_all else build.any_of
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = operands[0]
    if len(operands) != 1 or not isinstance(operands[0], Array | arrays.Slice):
        return values.from_expr(connect(map(values.to_condition, operands)))
    tracer.in_kernel(what)
    box = boxes.box_of(operands[0], f"the operand of {what}").checked()
    found = arrays.new_cell("all" if is_all else "any", dtypes.bool_, is_all)
    whole = boxes.box_of(found, what)

    def visit(at: Sequence[Expr]) -> Stmt:
        return whole.store((), connect((whole.load(()), build.cast(box.load(at), dtypes.bool_))))

    boxes.for_each(box.tile_shape, visit, per_thread=True)
    return found.read()


def all_of(*conditions: Any) -> Value:
    """Whether every one of several conditions holds, or every element of one buffer or slice is non-zero."""
    return _quantify(True, conditions, "T.all_of")


def any_of(*conditions: Any) -> Value:
    """Whether any of several conditions holds, or any element of one buffer or slice is non-zero."""
    return _quantify(False, conditions, "T.any_of")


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
        if update is None or update.op != self.op or not update.keeps_to(self.buffer.dtype):
            hint = "use T.reducer_update"
            raise ProgramError(f"{self.name} is a reducer, so it cannot be assigned to", hint=hint)
        self.feed(indices, update.term)

    def feed(self, indices: tuple[Expr, ...], term: Expr) -> None:
        now = tracer.in_kernel("T.reducer_update")
        call = Call("atomic", (build.region(self.buffer, indices), term), {"op": self.op}, span=now.span())
        update = self.in_window(indices, call)
        if now.in_parallel:
            now.emit(update)
        elif now.launch is not None and now.launch.thread in term.vars.union(*(i.vars for i in indices)):
            message = "a reducer counts each logical contribution once, but this one differs between threads"
            raise ProgramError(message, hint="put the update in a T.Parallel loop")
        else:
            boxes.for_each((), lambda at: update, per_thread=False)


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
    if (element := getattr(target, "element", None)) is None:
        raise DTypeError(f"T.reducer_update needs one slot of {_reducer(target, 'T.reducer_update').name}")
    reducer = _reducer(element.array, "T.reducer_update")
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
