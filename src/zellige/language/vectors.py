"""Short vectors, such as `T.float16x2`, and the wide loads and stores that move them.

A vector exists only while tracing. It is a row of scalars, and a buffer of vectors has one more axis.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from zellige import dtypes
from zellige.errors import DTypeError, ShapeError
from zellige.ir import arith
from zellige.language import arrays, boxes, copies, maths, tracer, types, values
from zellige.language.arrays import Array, Slice, Tile
from zellige.language.types import VectorType
from zellige.language.unknown import Traced
from zellige.language.values import Integer, Number, Value


def lanes_of(given: Any, count: int | None = None) -> Sequence[Any]:
    """The lanes of a vector or of a slice along one axis. A scalar stands for `count` equal ones."""
    if isinstance(given, Slice) and len(given.shape) == 1:
        length = values.to_constant(given.shape[0], "the length of a slice that is used as a vector")
        lanes: Sequence[Any] = [given[lane] for lane in range(length)]
    else:
        lanes = given.lanes if isinstance(given, Vector) else [Value(values.scalar(given))] * (count or 1)
    if count not in (None, len(lanes)):
        raise ShapeError(f"expected a vector of {count} lanes, got {len(lanes)}")
    return lanes


def lanewise(function: Callable[..., Any], *operands: Any) -> Vector:
    count = max(len(lanes_of(operand)) for operand in operands)
    columns = ([x] * count if values.is_scalar(x) else lanes_of(x, count) for x in operands)
    return Vector(tuple(map(function, *columns)))


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda a, b: lanewise(function, a, b), lambda b, a: lanewise(function, a, b)


class Vector(Traced):
    """A few scalars of one dtype. Operators work on each lane, and a constant subscript picks one."""

    def __init__(self, lanes: Sequence[Value]) -> None:
        self.lanes = tuple(Value(values.scalar(values.pin(+lane, "lane"))) for lane in lanes)

    @property
    def dtype(self) -> VectorType:
        return VectorType(self.lanes[0].dtype, len(self.lanes))

    def astype(self, dtype: Any) -> Vector:
        if (found := types.vector_type(dtype)) is None:
            raise DTypeError(f"a vector cannot be converted to the scalar type {dtype}")
        return pack(found, self)

    def __getitem__(self, lane: Integer) -> Value:
        return extract_lane(self, lane)

    def __repr__(self) -> str:
        return f"a {self.dtype}"

    def __bool__(self) -> bool:
        raise DTypeError(f"{self!r} is neither true nor false", hint="test its lanes, from T.extract_lane")

    def __neg__(self) -> Vector:
        return lanewise(operator.neg, self)

    __hash__ = object.__hash__
    __eq__ = __ne__ = lambda self, other: bool(self)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)


class VectorArray(Traced):
    """A buffer of vectors. `scalars` is the same memory, with the lanes as its last axis."""

    def __init__(self, scalars: Array) -> None:
        self.scalars, self.shape = scalars, scalars.shape[:-1]
        self.dtype = VectorType(scalars.dtype, scalars.shape[-1])

    def _lanes(self, key: Any) -> tuple[Any, ...]:
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) != len(self.shape) or not all(map(values.is_scalar, parts)):
            raise ShapeError(f"{self!r} takes one index for each axis, and no slice")
        return (*parts, slice(None))

    def __getitem__(self, key: Any) -> Vector:
        return Vector(lanes_of(self.scalars[self._lanes(key)]))

    def __setitem__(self, key: Any, value: Any) -> None:
        assign(self.scalars[self._lanes(key)], pack(self.dtype, value))

    def __repr__(self) -> str:
        return f"{self.scalars.name}: {self.dtype}{arrays.shape_text(self.shape)}"


class VectorCell(Vector):
    """A `T.alloc_var` of a vector type. Each use reads it anew, and assigning to its name stores."""

    def __init__(self, dtype: VectorType, initial: Any) -> None:
        self.scalars = arrays.on_chip("var", dtype.lanes, dtype.element, "local")
        self.is_named = False
        self.write(initial)

    @property
    def lanes(self) -> tuple[Value, ...]:  # type: ignore[override]
        return tuple(lanes_of(self.scalars[:]))

    def write(self, value: Any) -> None:
        assign(self.scalars[:], pack(self.dtype, value))


def pack(dtype: VectorType, *parts: Any) -> Vector:
    """A vector from a scalar for each lane, from one for all, or from another vector."""
    lanes = lanes_of(parts[0], dtype.lanes) if len(parts) == 1 else parts
    if len(lanes) != dtype.lanes:
        raise DTypeError(f"T.{dtype} takes one value or {dtype.lanes}, got {len(parts)}")
    return Vector([maths.cast(lane, dtype.element) for lane in lanes])


def assign(destination: Slice, value: Any) -> None:
    """`a[i:j] = value`. Like any other assignment, it happens on every thread."""
    what = "an assignment to a slice"
    if isinstance(value, Vector):
        if destination.shape != (len(lanes := value.lanes),):
            raise ShapeError(f"{value!r} cannot be assigned to {destination!r}")
        for position, lane in enumerate(lanes):
            destination[position] = lane
    elif values.is_scalar(value):
        copies.fill_tile(destination, value, what, per_thread=True)
    else:
        tracer.in_kernel(what)
        source, target = (boxes.box_of(x, f"a side of {what}", takes_int4=True) for x in (value, destination))
        if source.tile_shape != target.tile_shape:
            raise ShapeError(f"{source} cannot be assigned to {target}")
        copies.move(source.checked(), target.checked(), per_thread=True)


def reinterpret(given: Any, spelling: Any) -> Any:
    """`T.reinterpret` where either side has lanes. The first lane holds the lowest bits."""
    lanes, dtype = lanes_of(given), types.vector_type(spelling) or types.dtype(spelling)
    element = dtype.element if isinstance(dtype, VectorType) else dtype
    old, new = lanes[0].dtype.bits, element.bits
    if old * len(lanes) != dtype.bits:
        raise DTypeError(f"T.reinterpret cannot read {old * len(lanes)} bits as {dtype}")
    words, word = [maths.reinterpret(lane, dtypes.unsigned(old)) for lane in lanes], dtypes.unsigned(new)
    if old >= new:
        words = [maths.cast(bits >> shift, word) for bits in words for shift in range(0, old, new)]
    else:
        shifted = [maths.cast(bits, word) << position * old % new for position, bits in enumerate(words)]
        runs = (shifted[first : first + new // old] for first in range(0, len(words), new // old))
        words = [functools.reduce(operator.or_, run) for run in runs]
    results = [maths.reinterpret(bits, element) for bits in words]
    return Vector(results) if isinstance(dtype, VectorType) else results[0]


def extract_lane(vector: Vector, lane: Integer) -> Value:
    """One scalar of a vector."""
    lanes, position = lanes_of(vector), values.to_index(lane, "a lane")
    position = arrays.from_the_end(position, arith.lift(len(lanes)))
    if position.hi < 0 or position.lo >= len(lanes):
        raise ShapeError(f"{vector!r} has no lane {lane!r}")
    chosen = lanes[-1]
    for number, other in enumerate(lanes[:-1]):
        chosen = maths.if_then_else(values.from_index(position) == number, other, chosen)
    return chosen


def Broadcast(value: Number, lanes: int) -> Vector:
    """A vector with `value` in every lane."""
    return Vector(lanes_of(value, values.to_constant(lanes, "the number of lanes")))


def Ramp(base: Integer, stride: int, lanes: int) -> Any:
    """As a subscript, `lanes` elements from `base`. Each that is negative counts from the end."""
    if (first := arrays.fixed(base, "base")).lo < 0:
        return arrays.SignedRamp([arith.add(first, lane * stride) for lane in range(lanes)])
    return slice(base, base + stride * lanes, stride)


def _on_lanes(function: Callable[..., Any], meaning: str) -> Callable[..., Vector]:
    def apply(*operands: Any) -> Vector:
        return lanewise(function, *operands)

    apply.__doc__ = f"{meaning} in each lane, for vectors or slices."
    return apply


add2 = _on_lanes(operator.add, "`x + y`")
sub2 = _on_lanes(operator.sub, "`x - y`")
mul2 = _on_lanes(operator.mul, "`x * y`")
fma2 = _on_lanes(maths.ieee_fmaf, "`x * y + z`, rounded once,")
max2 = _on_lanes(maths.max, "`T.max`")
min2 = _on_lanes(maths.min, "`T.min`")
abs2 = _on_lanes(maths.abs, "`T.abs`")


def _move_bits(place: Tile, words: Array, is_load: bool, condition: Any, what: str) -> None:
    """Between `words` and the memory from `place` on, which may run past the end of a row."""
    now, box = tracer.in_kernel(what), boxes.box_of(place, f"the operand of {what}")
    buffer = box.buffer
    if buffer.scope == "fragment" or words.buffer.size_bytes % buffer.dtype.bytes:
        raise DTypeError(f"{what} cannot move this buffer's elements", notes=[arrays.describe(buffer)])
    count = words.buffer.size_bytes * 8 // buffer.dtype.bits
    is_cut = isinstance(place, Slice) or box.array.windows
    if buffer.strides == arith.dense_strides(buffer.shape) and not (box.array.placement or is_cut):
        flat = arrays.alias(buffer, buffer.dtype, (arith.product(buffer.shape),))
        place = flat[values.from_index(arith.dot(box.starts, buffer.strides))]
    far = boxes.run_from(place, count, what)
    near = boxes.box_of(arrays.alias(words.buffer, buffer.dtype, (arith.lift(count),)), what)
    with now.only_if(values.to_condition(True if condition is None else condition)):
        copies.move(*((far, near) if is_load else (near, far)), per_thread=True)


def wide_load(bits: int) -> Callable[..., Any]:
    def load(src: Tile, pred: Any = None) -> Any:
        """The bits from an element on, as a uint32 or a vector of them. Zero unless `pred` holds."""
        words = arrays.on_chip("words", bits // 32, dtypes.uint32, "local")
        if pred is not None:
            copies.clear(words)
        _move_bits(src, words, True, pred, f"a load of {bits} bits")
        return Vector(lanes_of(words[:])) if bits > 32 else +words[0]

    return load


def wide_store(bits: int) -> Callable[..., None]:
    dtype = f"uint32x{bits // 32}" if bits > 32 else "uint32"

    def store(dst: Tile, value: Any, pred: Any = None) -> None:
        """Write the bits of `value` from an element on, if `pred` holds."""
        words = arrays.on_chip("words", bits // 32, dtypes.uint32, "local")
        assign(words[:], Vector(lanes_of(reinterpret(value, dtype))))
        _move_bits(dst, words, False, pred, f"a store of {bits} bits")

    return store
