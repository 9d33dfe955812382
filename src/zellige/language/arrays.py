"""Buffers as programs see them: whole arrays, slices of them, and mutable scalars."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zellige import dtypes
from zellige.errors import DTypeError, ProgramError, ShapeError
from zellige.ir import Buffer, Const, Expr, If, Load, Op, Stmt, Store, arith, build, walk
from zellige.language import scalars, tracer, types, values
from zellige.language.scalars import Scalar
from zellige.language.unknown import Traced
from zellige.language.values import Element, Value

Exprs = tuple[Expr, ...]


class Axis(NamedTuple):
    """One axis of a slice. Without an `extent` it is a single position."""

    start: Any
    extent: Any = None
    step: int = 1
    shift: Any = 0
    """What was added to a negative start whose tile may yet turn out to reach across index 0."""


class Window(NamedTuple):
    """What a slice leaves of one axis: `extent` elements from `start`, or the one at `start`."""

    start: Expr
    extent: Expr | None
    step: int = 1


@dataclass
class SignedRamp:
    """A `T.Ramp` that may start below 0. As in TileLang, each negative lane counts from the end."""

    indices: list[Expr]


def describe(buffer: Buffer) -> str:
    where = f", declared at line {buffer.span.line}" if buffer.span else ""
    shape = shape_text(buffer.shape)
    return f"{buffer.name} is a {buffer.scope} {buffer.dtype} buffer of shape {shape}{where}"


def shape_text(shape: Sequence[object]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


class _NoScalar(Traced):
    """Turns arithmetic on a whole tile into a diagnostic."""

    def _refuse(self, *others: Any) -> Any:
        return values.operand(self)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class Array(_NoScalar):
    """A tensor or an on-chip buffer. Subscripts give an element or, with a colon, a slice."""

    is_variable = False
    origin: Expr = arith.ZERO
    """How many elements into its buffer it starts."""
    windows: tuple[Window, ...] = ()
    """If it was reached through a slice, that slice. Outside it, reads give zero and writes are dropped."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.extents, self.steps = buffer, buffer.shape, buffer.strides

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(values.from_index, self.extents))

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(map(values.from_index, self.steps))

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def dtype(self) -> types.dtype:
        return types.public(self.buffer.dtype)

    @property
    def data(self) -> Array:
        return self

    def scope(self) -> str:
        return self.buffer.scope

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{shape_text(self.extents)}"

    def __getitem__(self, key: Any) -> Any:
        parts = self._parts(key)
        if lanes := self._lanes(parts):
            from zellige.language.vectors import Vector

            return Vector([self[lane] for lane in lanes])
        if any(isinstance(part, slice) for part in parts):
            return Slice(self, self.axes_of(parts))
        return Value(scalars.typed(self.load(self.indices_of(parts))), Element(self, parts))

    def __setitem__(self, key: Any, value: Any) -> None:
        parts = self._parts(key)
        if lanes := self._lanes(parts):
            from zellige.language.vectors import Vector, lanes_of

            for lane, each in zip(lanes, Vector(lanes_of(value, len(lanes))).lanes, strict=True):
                self[lane] = each
        elif any(isinstance(part, slice) for part in parts):
            self[parts].assign(value)
        else:
            now, indices = tracer.in_kernel(f"the store to {self.name}"), self.indices_of(parts)
            check_fits(self.buffer, indices)
            now.emit(self.store(indices, value))

    def _lanes(self, parts: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        """The indices of each lane, if a part is a `SignedRamp`."""
        for axis, part in enumerate(parts):
            if isinstance(part, SignedRamp):
                # The subscript sees to a lane that is certainly negative, and the end must count only once.
                places = (i if i.hi < 0 else _as_in_python(i, self.extents[axis]) for i in part.indices)
                return [(*parts[:axis], values.from_index(place), *parts[axis + 1 :]) for place in places]
        return []

    def store(self, indices: Exprs, value: Any) -> Stmt:
        stored, span = self.to_stored(value), tracer.current().span()
        element = Load(self.buffer, self.place(indices))
        if (guarded := self._guarded(element, indices)) is not element:
            # Where the store happens its element is inside, and only a bare read of that shows an update.
            stored = walk.rewriter(lambda part: element if part == guarded else None)(stored)
        return self.in_window(indices, Store(self.buffer, element.indices, stored, span=span))

    def is_in_window(self, indices: Sequence[Expr]) -> Expr:
        return build.all_of(
            build.all_of(build.in_range(arith.sub(index, start), arith.mul(extent or 1, step)))
            for index, (start, extent, step), size in zip(indices, self.windows, self.extents, strict=False)
            if (start, extent) != (arith.ZERO, size)
        )

    def in_window(self, indices: Sequence[Expr], write: Stmt) -> Stmt:
        is_inside = self.is_in_window(indices)
        return write if is_inside == build.TRUE else If(is_inside, (write,), span=write.span)

    def to_stored(self, value: Any) -> Expr:
        """A number, or an expression of the IR, as the buffer holds it."""
        dtype = self.buffer.dtype
        return build.cast(value, dtype) if isinstance(value, Expr) else values.to_expr(value, dtype)

    @property
    def placement(self) -> Callable[[Exprs], Exprs] | None:
        """Where each element is stored, if not at its own indices."""
        launch = tracer.current(f"the buffer {self.name}").launch
        return launch.placements.get(self.buffer) if launch else None

    def place(self, indices: Exprs) -> Exprs:
        return self.placement(indices) if self.placement else indices

    def load(self, indices: Exprs) -> Expr:
        check_fits(self.buffer, indices)
        loaded = self._guarded(Load(self.buffer, self.place(indices)), indices)
        return build.cast(loaded, dtypes.float32) if loaded.dtype == dtypes.tfloat32 else loaded

    def _guarded(self, element: Load, indices: Exprs) -> Expr:
        is_inside, fallback = self.is_in_window(indices), self.safe_value
        if fallback is not None:
            is_inside = build.all_of((is_inside, _is_inside(self.extents, indices)))
        if is_inside == build.TRUE:
            return element
        return build.select(is_inside, element, fallback or build.const(0, element.dtype))

    @property
    def safe_value(self) -> Expr | None:
        launch = tracer.current(f"the buffer {self.name}").launch
        return launch.safe_values.get(self.buffer) if launch else None

    def indices_of(self, parts: tuple[Any, ...]) -> Exprs:
        indices = tuple(values.to_index(part, f"an index of {self.name}") for part in parts)
        return indices if self.windows else tuple(map(from_the_end, indices, self.extents))

    def axes_of(self, parts: tuple[Any, ...]) -> tuple[Axis, ...]:
        if self.windows:
            return tuple(Axis(part, None, w.step) for part, w in zip(parts, self.windows, strict=True))
        return tuple(slice_axis(part, size, self.name) for part, size in zip(parts, self.shape, strict=True))

    def _parts(self, key: Any) -> tuple[Any, ...]:
        parts = tuple(key) if isinstance(key, tuple | list) else (key,)
        if (gap := next((n for n, part in enumerate(parts) if part is Ellipsis), None)) is not None:
            parts = (*parts[:gap], *(slice(None),) * (self.ndim - len(parts) + 1), *parts[gap + 1 :])
        if len(parts) != self.ndim:
            message = f"{self.name} has {self.ndim} axes, but {len(parts)} indices were given"
            hint = "write : for an axis that is taken whole" if len(parts) < self.ndim else None
            raise ShapeError(message, notes=[describe(self.buffer)], hint=hint)
        return tuple(map(present, parts))


class Int4Array(Array):
    """A buffer of int4. The IR keeps its bits as float4_e2m1fn, which is packed in the same way."""

    @property
    def dtype(self) -> Any:
        return types.int4

    def load(self, indices: Exprs) -> Expr:
        bits = values.from_expr(build.reinterpret(super().load(indices), dtypes.uint8))
        return values.to_expr((bits ^ 8).astype(dtypes.int32) - 8, dtypes.int8)

    def to_stored(self, value: Any) -> Expr:
        whole = Value(values.scalar(values.from_expr(value) if isinstance(value, Expr) else value))
        bits = whole.astype(dtypes.int64) & 15
        return build.reinterpret(values.to_expr(bits, dtypes.uint8), self.buffer.dtype)


def kind_for(dtype: Any) -> tuple[type[Array], dtypes.DType]:
    """The class of an array of `dtype`, and the dtype of its buffer."""
    return (Int4Array, dtypes.float4_e2m1fn) if types.is_int4(dtype) else (Array, dtypes.parse(dtype))


def new_array(
    name: str, dtype: Any, shape: Exprs, scope: Any, base: Buffer | None = None, strides: Exprs | None = None
) -> Array:
    """It is dense unless `strides` are given, and takes the first name that it is assigned to."""
    now, (kind, stored) = tracer.current(), kind_for(dtype)
    steps = arith.dense_strides(shape) if strides is None else strides
    now.unnamed.add(buffer := Buffer(name, stored, shape, steps, scope, base, now.span()))
    return kind(buffer)


def alias(base: Buffer, dtype: Any, shape: Exprs, strides: Exprs | None = None) -> Array:
    """The memory of `base` from its first byte on."""
    return new_array(f"{base.name}_view", dtype, shape, base.scope, base, strides)


def from_the_end(index: Expr, size: Expr) -> Expr:
    """An index that is certainly negative counts from the end. One that only may be is out of range."""
    return arith.add(index, size) if index.hi < 0 else index


def slice_axis(part: Any, size: Any, name: str) -> Axis:
    if not isinstance(part, slice):
        is_negative = values.to_index(part, f"an index of {name}").hi < 0
        return Axis(_shifted(part, size), shift=size) if is_negative else Axis(part)
    step = 1 if part.step is None else values.to_constant(part.step, f"the step of a slice of {name}")
    if step <= 0:
        raise ShapeError(f"the step of a slice of {name} must be positive, got {step}")
    start = 0 if part.start is None else +part.start
    stop = size if part.stop is None else part.stop
    first, last, end = (values.to_index(x, f"a bound of a slice of {name}") for x in (start, stop, size))
    # Bounds in a type that wraps, such as uint32, still mean a count from the end, or a constant length.
    if _is_minus_a_count(exact := _unwrapped(first), False) and exact != first:
        start, first = values.from_index(exact), exact
    if _is_minus_a_count(exact := _unwrapped(last), False):
        last = exact
    elif isinstance(length := arith.sub(exact, _unwrapped(first)), Const):
        last = arith.add(first, length)
    # As in Python, [-n:] and [:-n] for a count n. Ahead of any other stop, -n is the start of a halo.
    stops_short = part.stop is not None and _is_minus_a_count(last, part.start is None)
    may_start_late = part.stop is None or stops_short or last.hi < 0
    starts_late = may_start_late and _is_minus_a_count(first, part.stop is None)
    if starts_late or stops_short:
        length = arith.sub(last, first)
        first = _as_in_python(first, end) if starts_late or first.hi < 0 else first
        if part.stop is None or not isinstance(length, Const):
            length = arith.sub(end if part.stop is None else _as_in_python(last, end), first)
        return Axis(values.from_index(first), values.from_index(arith.ceildiv(length, step)), step)
    # The tile of a halo, such as -1:size + 1, does not make sense as counted from the end.
    is_halo = last.lo > 0 and (arith.sub(last, end).lo > 0 or arith.sub(last, arith.add(first, end)).hi <= 0)
    shift = 0
    follows_start = last.hi == 0 or (last.lo <= 0 and isinstance(arith.sub(last, first), Const))
    if part.stop is not None and (last.hi < 0 or (first.hi < 0 and follows_start)):
        last = arith.add(last, end)
    elif part.stop is not None and first.hi < 0 and not is_halo:
        shift = size
    if first.hi < 0 and not is_halo:
        start, first = _shifted(start, size), arith.add(first, end)
    extent = arith.ceildiv(arith.sub(last, first), step)
    if extent.hi < 0:
        raise ShapeError(f"the slice {part.start!r}:{stop!r} of {name} ends before it starts")
    return Axis(start, values.from_index(extent), step, shift)


def _unwrapped(bound: Expr) -> Expr:
    """An index whose sums and products are those of whole numbers, and not of their own type."""
    match bound:
        case Op("cast", (Op("add" | "sub" | "mul" as name, terms) as whole,)) if whole.dtype.is_integer:
            signed = dtypes.parse(f"int{whole.dtype.bits}")
            typed = (build.cast(term, signed) if isinstance(term, Const) else term for term in terms)
            return build.op(name, *(_unwrapped(build.cast(term, dtypes.index)) for term in typed))
    return bound


def _is_minus_a_count(bound: Expr, is_the_only_one: bool) -> bool:
    """Whether a bound of unknown sign is like `-n` or `-(n - 1)`, and unlike a remainder, `100 - 32 * i`."""
    terms, offset = arith.linear(bound)
    is_negated = all(weight == -1 or (weight < 0 and offset <= 0) for _, weight in terms) and offset <= 1
    return bound.lo < 0 <= bound.hi and (is_negated or (is_the_only_one and bound.hi == 0))


def _as_in_python(bound: Expr, size: Expr) -> Expr:
    return build.select(build.compare("lt", bound, 0), arith.add(bound, size), bound)


def _shifted(start: Any, offset: Any, step: int = 1) -> Any:
    return values.from_index(arith.combine(((values.to_index(start), 1), (values.to_index(offset), step))))


def fixed(value: Any, name: str) -> Expr:
    """An index with its loads done here and now."""
    expr = values.to_index(value)
    return values.to_index(values.pin(value, name)) if expr.buffers else expr


def _is_inside(shape: Sequence[Expr], indices: Sequence[Expr]) -> Expr:
    return build.all_of(test for axis in zip(indices, shape, strict=True) for test in build.in_range(*axis))


def dropped_unless_inside(shape: Sequence[Expr], indices: Sequence[Expr], stored: Exprs) -> Exprs:
    """`stored`, or indices that are out of range if `indices` are outside `shape`."""
    return (build.select(_is_inside(shape, indices), stored[0], arith.lift(-1)), *stored[1:])


def check_fits(buffer: Buffer, first: Sequence[Expr], last: Sequence[Expr] | None = None) -> None:
    """Refuse an access that is sure to leave an on-chip buffer whenever the kernel gets this far."""
    if buffer.scope == "global" or tracer.current().scope.may_not_run:
        return
    for axis, (low, high, size) in enumerate(zip(first, last or first, buffer.shape, strict=True)):
        if low.hi < 0 or high.lo >= size.hi:
            reach = low if low.hi < 0 else high
            message = f"index {reach} is outside axis {axis} of {buffer.name}, which has {size} elements"
            raise ShapeError(message, notes=[describe(buffer)], hint="only global tensors are guarded")


class Slice(_NoScalar):
    """A box in an array, for tile operations. Subscripts count from its own corner."""

    def __init__(self, array: Array, axes: tuple[Axis, ...]) -> None:
        self.array, self.axes = array, axes

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(axis.extent for axis in self.axes if axis.extent is not None)

    @property
    def dtype(self) -> types.dtype:
        return self.array.dtype

    def __repr__(self) -> str:
        return f"a slice of {self.array.name} with shape {shape_text(self.shape)}"

    def __getitem__(self, key: Any) -> Any:
        part = self._part(key)
        return part if part.shape else part.array[tuple(axis.start for axis in part.axes)]

    def __setitem__(self, key: Any, value: Any) -> None:
        if (part := self._part(key)).shape:
            part.assign(value)
        else:
            part.array[tuple(axis.start for axis in part.axes)] = value

    def assign(self, value: Any) -> None:
        from zellige.language.vectors import assign

        assign(self, value)

    def windows(self) -> tuple[Window, ...]:
        return tuple(
            Window(fixed(start, "start"), None if extent is None else fixed(extent, "extent"), step)
            for start, extent, step, _ in self.axes
        )

    def _part(self, key: Any) -> Slice:
        parts = list(key) if isinstance(key, tuple) else [key]
        every_axis = len(parts) == len(self.axes)
        if not every_axis and len(parts) != len(self.shape):
            raise ShapeError(f"{self!r} cannot take {len(parts)} indices")
        windows, axes = self.windows(), []
        for start, extent, step in windows:
            part = parts.pop(0) if every_axis or extent is not None else 0
            inner = slice_axis(part, values.from_index(extent or arith.ONE), self.array.name)
            offset = values.to_index(inner.start)
            is_outside = offset.hi < 0 or offset.lo >= (extent or arith.ONE).hi
            if is_outside and inner.extent is None and not tracer.current().scope.may_not_run:
                raise ShapeError(f"index {part!r} is outside {self!r}")
            first = _shifted(values.from_index(start), inner.start, step)
            axes.append(Axis(first, inner.extent, inner.step * step))
        return Slice(self.narrowed(windows), tuple(axes))

    def narrowed(self, windows: tuple[Window, ...] = ()) -> Array:
        """The array, cut down to this slice and to any that this is a slice of."""
        common = list(windows or self.windows())
        for axis, outer in enumerate(self.array.windows):
            start, extent, step = common[axis]
            skipped = arith.maximum(arith.ceildiv(arith.sub(outer.start, start), step), 0)
            end = arith.add(outer.start, arith.mul(outer.extent or 1, outer.step))
            room = arith.minimum(extent or 1, arith.ceildiv(arith.sub(end, start), step))
            if (skipped, room) != (arith.ZERO, extent or arith.ONE):
                first = arith.add(start, arith.mul(skipped, step))
                common[axis] = Window(first, arith.sub(room, skipped), step)
        array = copy.copy(self.array)
        array.windows = tuple(common)
        return array


Tile = Array | Slice | Value


def scalars_of(buffer: Any) -> Any:
    """For a buffer of vectors, the array that has their lanes as its last axis. Anything else, unchanged."""
    return getattr(buffer, "scalars", buffer) if isinstance(buffer, Traced) else buffer


def as_slice(tile: Any, what: str) -> Slice:
    """A buffer, a slice or an element, as a slice."""
    if isinstance(tile, Slice):
        return tile
    tile = scalars_of(tile)
    if isinstance(tile, Array):
        return Slice(tile, tuple(Axis(0, extent) for extent in tile.shape))
    if isinstance(tile, Value) and tile.element is not None:
        return Slice(tile.element.array, tile.element.array.axes_of(tile.element.indices))
    got = f"the scalar {tile!r}" if values.is_scalar(tile) else type(tile).__name__
    raise DTypeError(f"{what} must be a buffer, a slice or an element of one, got {got}")


def _updating(name: str) -> Any:
    def method(self: Cell, other: Any) -> Cell:
        self.write(Value(scalars.binary(name, self.scalar, values.operand(other))))
        return self

    return method


class Cell(Value):
    """A mutable scalar: a `T.alloc_var`, or the element behind a `T.Ref`. Each use reads it anew."""

    __slots__ = ("is_named", "promotion")
    element: Element

    def __init__(self, element: Element) -> None:
        self.element, self._site = element, None
        self._scalar = self.scalar
        self.is_named = False
        self.promotion: Any = None
        """For a plain name that `+=` turned into a cell, its key in `Tracer.promoted`."""

    @property
    def scalar(self) -> Scalar:
        return self.read().scalar

    def read(self) -> Value:
        return self.element.array[self.element.indices]

    def write(self, value: Any) -> None:
        self.element.array[self.element.indices] = value

    __iadd__, __isub__, __imul__, __itruediv__ = map(_updating, ("add", "sub", "mul", "div"))
    __ifloordiv__, __imod__, __ilshift__, __irshift__ = map(_updating, ("floordiv", "floormod", "shl", "shr"))
    __iand__, __ior__, __ixor__ = map(_updating, ("bit_and", "bit_or", "bit_xor"))


def present(value: Any) -> Any:
    """What reading a name, an item or an attribute gives: for a cell, the value that it has now."""
    return value.read() if isinstance(value, Cell) else value


_STAND_IN_SIZE = 128
"""For a dynamic size in a shared tile's shape, until a call has the program traced for its own."""


def on_chip(name: str, shape: Any, dtype: Any, scope: Any) -> Array:
    """A new shared, fragment or local buffer."""
    now = tracer.current(f"T.alloc_{scope}")
    extents = shape_of(shape)
    if scope == "shared":
        symbols = [var for extent in extents for var in extent.vars if values.is_symbol(var)]
        sizes = {var: arith.lift(now.lessons.sizes.setdefault(var, _STAND_IN_SIZE)) for var in symbols}
        extents = tuple(map(walk.substitution(sizes), extents)) if sizes else extents
    for extent in extents:
        if not isinstance(extent, Const):
            raise ShapeError(
                f"the shape of a {scope} buffer must be known at compile time, got {shape_text(extents)}",
                hint="allocate a tile of fixed size and loop over the dynamic extent",
            )
        if extent.value <= 0:
            raise ShapeError(f"a {scope} buffer needs at least one element, got {shape_text(extents)}")
    return new_array(name, dtype, extents, scope)


def new_cell(name: str, dtype: Any, initial: Any) -> Cell:
    array = on_chip(name, 1, dtype, "local")
    array.is_variable = True
    cell = Cell(Element(array, (0,)))
    if initial is not None:
        cell.write(initial)
    return cell


def shape_of(shape: Any) -> Exprs:
    extents = shape if isinstance(shape, Sequence) and not isinstance(shape, str) else (shape,)
    exprs = tuple(values.to_index(extent, "an extent") for extent in extents)
    if any(extent.hi < 0 for extent in exprs):
        raise ShapeError(f"extents cannot be negative, got {shape_text(exprs)}")
    if any(extent.buffers for extent in exprs):
        raise ProgramError(f"the shape {shape_text(exprs)} depends on the contents of a buffer")
    return exprs
