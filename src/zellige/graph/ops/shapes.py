"""Operators that make tensors, or rearrange their elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

from zellige.graph import dims, types
from zellige.graph.dims import Dim
from zellige.graph.errors import GraphTypeError, user_span
from zellige.graph.nodes import Call, Expr, PrimValue, ShapeExpr, Tuple, const
from zellige.graph.ops.registry import (
    Mismatch,
    axes_of,
    axis_of,
    call,
    common_dtype,
    integer,
    integers,
    prim_dim,
    require_equal,
    rule,
    shaped,
    tensor,
)
from zellige.graph.types import Dims, ShapeStructInfo, StructInfo, TupleStructInfo

__all__ = [
    "arange", "broadcast_to", "concat", "expand_dims", "flatten", "full", "ones", "permute_dims", "repeat",
    "reshape", "shape_of", "split", "squeeze", "strided_slice", "take", "tril", "triu", "zeros",
]  # fmt: skip

_MOST_SECTIONS = 65536


def as_shape(shape: Any) -> Expr:
    if isinstance(shape, Expr):
        return shape
    return ShapeExpr(shape if isinstance(shape, Iterable) else [shape])


def _shape_type(type_: StructInfo) -> ShapeStructInfo:
    if not isinstance(type_, ShapeStructInfo):
        raise Mismatch(f"expected a shape, got {type_}")
    return type_


def shape_of(x: Any) -> Call:
    return call("shape_of", x)


@rule("shape_of")
def _shape_of(x: StructInfo) -> StructInfo:
    return ShapeStructInfo(tensor(x).dims, tensor(x).ndim)


def zeros(shape: Any, dtype: Any) -> Call:
    return call("zeros", as_shape(shape), dtype=types.dtype_name(dtype))


def ones(shape: Any, dtype: Any) -> Call:
    return call("ones", as_shape(shape), dtype=types.dtype_name(dtype))


@rule("zeros", "ones")
def _filled(shape: StructInfo, dtype: str) -> StructInfo:
    return shaped(_shape_type(shape).dims, dtype, _shape_type(shape).ndim)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Call:
    value = fill_value if isinstance(fill_value, Expr) else const(fill_value, dtype)
    return call("full", as_shape(shape), value, dtype=types.dtype_name(dtype) or "void")


@rule("full")
def _full(shape: StructInfo, value: StructInfo, dtype: str = "void") -> StructInfo:
    if tensor(value).ndim > 0:
        raise Mismatch("the fill value must be a tensor of rank 0")
    return _filled(shape, types.dtype_name(dtype) or tensor(value).dtype)


def arange(start: Any, end: Any = None, step: Any = 1, dtype: Any = None) -> Call:
    limits: list[Any] = [
        x.value if isinstance(x, PrimValue) else x for x in ((0, start) if end is None else (start, end))
    ]
    limits.append(step.value if isinstance(step, PrimValue) else step)
    if any(isinstance(limit, float) for limit in limits):
        # The length is no function of the operands' types, so count with integers and scale.
        name, (first, last, stride) = types.dtype_name(dtype) or "float32", limits
        counted = arange(0, max(math.ceil((last - first) / stride), 0), 1, "float64")
        return (counted * const(stride, "float64") + const(first, "float64")).astype(name)
    return call("arange", *limits, dtype=types.dtype_name(dtype) or "int64")


def _count(start: Dim, stop: Dim, step: int) -> Dim:
    return dims.maximum(dims.ceildiv(stop - start if step > 0 else start - stop, abs(step)), 0)


def _step(type_: StructInfo) -> int:
    step = prim_dim(type_)
    if not isinstance(step, int) or step == 0:
        raise Mismatch(f"a step must be a constant other than 0, not {step}")
    return step


@rule("arange")
def _arange(start: StructInfo, end: StructInfo, step: StructInfo, dtype: str = "int64") -> StructInfo:
    first, last = prim_dim(start), prim_dim(end)
    return shaped(None if first is None or last is None else [_count(first, last, _step(step))], dtype, 1)


def tril(x: Any, k: Any = 0) -> Call:
    return call("tril", x, k)


def triu(x: Any, k: Any = 0) -> Call:
    return call("triu", x, k)


@rule("tril", "triu")
def _triangle(x: StructInfo, k: StructInfo) -> StructInfo:
    prim_dim(k)
    if tensor(x).ndim in (0, 1):
        raise Mismatch("expected at least two axes")
    return x


def _fill_in_unknown(x: Any, shape: list[Dim]) -> list[Dim]:
    """Resolve a -1 now if the operand's shape is known, so that patterns see the whole shape."""
    try:
        known = getattr(getattr(x, "struct_info", None), "dims", None)
    except GraphTypeError:
        return shape
    if known is None or shape.count(-1) != 1 or 0 in shape:
        return shape
    rest = dims.product(dim for dim in shape if dim != -1)
    total = dims.product(known)
    return (
        shape
        if isinstance(total % rest, int) and total % rest
        else [total // rest if d == -1 else d for d in shape]
    )


def reshape(x: Any, shape: Any) -> Call:
    target = as_shape(shape)
    if isinstance(target, ShapeExpr) and -1 in target.dims:
        target = ShapeExpr(_fill_in_unknown(x, list(target.dims)))
    return call("reshape", x, target)


@rule("reshape")
def _reshape(x: StructInfo, shape: StructInfo) -> StructInfo:
    source, target = tensor(x), _shape_type(shape).dims
    if target is None or (-1 in target and source.dims is None):
        return shaped(None, source.dtype, _shape_type(shape).ndim)
    if source.dims is not None:
        total = dims.product(source.dims)
        if -1 in target:
            if target.count(-1) > 1 or 0 in target:
                raise Mismatch("a -1 cannot stand beside another -1 or a 0")
            rest = dims.product(dim for dim in target if dim != -1)
            target = tuple(total // rest if dim == -1 else dim for dim in target)
        require_equal(total, dims.product(target), "the numbers of elements")
    return shaped(target, source.dtype)


def flatten(x: Any) -> Call:
    return call("flatten", x)


@rule("flatten")
def _flatten(x: StructInfo) -> StructInfo:
    source = tensor(x)
    return shaped(None if source.dims is None else [dims.product(source.dims)], source.dtype, 1)


def permute_dims(x: Any, axes: Iterable[int] | None = None) -> Call:
    return call("permute_dims", x, axes=integers(axes))


def permutation(axes: Iterable[int] | None, ndim: int) -> list[int]:
    return list(reversed(range(ndim))) if axes is None else axes_of(axes, ndim)


@rule("permute_dims")
def _permute_dims(x: StructInfo, axes: tuple[int, ...] | None = None) -> StructInfo:
    source = tensor(x)
    if axes is not None and source.ndim not in (-1, len(axes)):
        raise Mismatch(f"{len(axes)} axes cannot order a tensor of rank {source.ndim}")
    if source.dims is None:
        return shaped(None, source.dtype, source.ndim if axes is None else len(axes))
    return shaped([source.dims[axis] for axis in permutation(axes, source.ndim)], source.dtype)


def expand_dims(x: Any, axis: int | Iterable[int]) -> Call:
    return call("expand_dims", x, axis=integers(axis))


@rule("expand_dims")
def _expand_dims(x: StructInfo, axis: tuple[int, ...]) -> StructInfo:
    source = tensor(x)
    rank = source.ndim + len(axis)
    if source.dims is None:
        return shaped(None, source.dtype, -1 if source.ndim < 0 else rank)
    new, old = axes_of(axis, rank), iter(source.dims)
    return shaped([1 if position in new else next(old) for position in range(rank)], source.dtype)


def squeeze(x: Any, axis: int | Iterable[int] | None = None) -> Call:
    return call("squeeze", x, axis=integers(axis))


@rule("squeeze")
def _squeeze(x: StructInfo, axis: tuple[int, ...] | None = None) -> StructInfo:
    source = tensor(x)
    if source.dims is None:
        return shaped(None, source.dtype, -1 if axis is None or source.ndim < 0 else source.ndim - len(axis))
    if axis is None:
        is_known = all(isinstance(dim, int) for dim in source.dims)
        return shaped([dim for dim in source.dims if dim != 1] if is_known else None, source.dtype)
    dropped = axes_of(axis, source.ndim)
    for position in dropped:
        if not dims.may_equal(source.dims[position], 1):
            raise Mismatch(f"axis {position} has length {source.dims[position]}, not 1")
    return shaped([dim for position, dim in enumerate(source.dims) if position not in dropped], source.dtype)


def broadcast_to(x: Any, shape: Any) -> Call:
    return call("broadcast_to", x, as_shape(shape))


@rule("broadcast_to")
def _broadcast_to(x: StructInfo, shape: StructInfo) -> StructInfo:
    source, target = tensor(x), _shape_type(shape)
    if 0 <= target.ndim < source.ndim:
        raise Mismatch("the shape has fewer axes than the tensor")
    for have, want in zip(reversed(source.dims or ()), reversed(target.dims or ()), strict=False):
        if have != 1 and not dims.may_equal(have, want):
            raise Mismatch(f"a dimension of {have} does not broadcast to {want}")
    return shaped(target.dims, source.dtype, target.ndim)


def _with_axis(shape: Dims, axis: int, *new: Dim) -> Dims:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def repeat(data: Any, repeats: int, axis: int | None = None) -> Call:
    return call("repeat", data, repeats=integer(repeats), axis=None if axis is None else integer(axis))


@rule("repeat")
def _repeat(x: StructInfo, repeats: int, axis: int | None = None) -> StructInfo:
    source = tensor(x)
    if repeats < 0:
        raise Mismatch("repeats cannot be negative")
    if source.dims is None:
        return shaped(None, source.dtype, 1 if axis is None else source.ndim)
    if axis is None:
        return shaped([dims.product(source.dims) * repeats], source.dtype)
    axis = axis_of(axis, source.ndim)
    return shaped(_with_axis(source.dims, axis, source.dims[axis] * repeats), source.dtype)


def concat(tensors: Any, axis: int | None = 0) -> Call:
    if axis is None:
        tensors, axis = [flatten(x) for x in tensors], 0
    return call("concat", tensors, axis=integer(axis))


@rule("concat")
def _concat(tensors: StructInfo, axis: int = 0) -> StructInfo:
    if not isinstance(tensors, TupleStructInfo) or not tensors.fields:
        raise Mismatch("expected a tuple of one or more tensors")
    parts = [tensor(field) for field in tensors.fields]
    dtype, ranks = common_dtype(*parts), {part.ndim for part in parts} - {-1}
    if len(ranks) > 1:
        raise Mismatch("the ranks differ")
    shapes = [part.dims for part in parts if part.dims is not None]
    if len(shapes) < len(parts):
        return shaped(None, dtype, max(ranks, default=-1))
    axis = axis_of(axis, len(shapes[0]))
    for shape in shapes[1:]:
        for position, (a, b) in enumerate(zip(shapes[0], shape, strict=True)):
            if position != axis and a != b:
                require_equal(a, b, f"the lengths of axis {position}")
    return shaped(_with_axis(shapes[0], axis, sum(shape[axis] for shape in shapes)), dtype)


def _clip_bound(bound: Dim, length: Dim, low: int, high: Dim) -> Dim:
    """A slice's bound as a position: negative ones count from the end, then all are clipped."""
    if isinstance(bound, int) and isinstance(length, int):
        return min(max(bound + length * (bound < 0), low), high)
    is_negative = -dims.minimum(dims.maximum(bound, -1), 0)
    return dims.minimum(dims.maximum(bound + length * is_negative, low), high)


def slice_range(begin: Dim, end: Dim, step: int, length: Dim) -> tuple[Dim, Dim]:
    """The first position and the length of `begin:end:step` on an axis, by Python's rules."""
    if isinstance(begin, int) and isinstance(end, int) and isinstance(length, int):
        positions = range(length)[begin:end:step]
        return positions.start, len(positions)
    low, high = (0, length) if step > 0 else (-1, length - 1)
    first, last = (_clip_bound(bound, length, low, high) for bound in (begin, end))
    return first, _count(first, last, step)


def split_bounds(sections: Any, length: Dim) -> list[tuple[Dim, Dim]]:
    """The first position and the length of each part of a split."""
    if isinstance(sections, int):
        if length % sections == 0:
            return [(length // sections * part, length // sections) for part in range(sections)]
        sections = [dims.ceildiv(length, sections) * part for part in range(1, sections)]
    return [slice_range(a, b, 1, length) for a, b in itertools.pairwise([0, *sections, length])]


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> Call:
    if isinstance(indices_or_sections, Iterable) and not isinstance(indices_or_sections, PrimValue):
        sections: Any = tuple(map(dims.as_dim, indices_or_sections))
    else:
        sections = integer(indices_or_sections)
    return call("split", x, indices_or_sections=sections, axis=integer(axis))


@rule("split")
def _split(x: StructInfo, indices_or_sections: Any, axis: int = 0) -> StructInfo:
    source = tensor(x)
    count = indices_or_sections if isinstance(indices_or_sections, int) else len(indices_or_sections) + 1
    if not 0 < count <= _MOST_SECTIONS:
        raise Mismatch(f"a split has from 1 to {_MOST_SECTIONS} parts")
    fields = [source] * count
    if source.dims is not None:
        axis = axis_of(axis, source.ndim)
        parts = split_bounds(indices_or_sections, source.dims[axis])
        fields = [shaped(_with_axis(source.dims, axis, n), source.dtype) for _, n in parts]
    return source if count == 1 else TupleStructInfo(fields)


def strided_slice(
    x: Any, axes: Any, begin: Any, end: Any, strides: Any = None, assume_inbound: bool = False
) -> Call:
    lists = [axes, begin, end] + [strides] * (strides is not None)
    if not all(isinstance(each, Iterable) for each in lists):
        raise GraphTypeError("R.strided_slice: axes, begin, end and strides are lists", user_span())
    tuples = [each if isinstance(each, Expr) else Tuple(each) for each in lists]
    return call("strided_slice", x, *tuples, assume_inbound=bool(assume_inbound))


def slice_plan(
    shape: Dims, *lists: StructInfo, assume_inbound: bool = False
) -> dict[int, tuple[Dim, Dim, int]] | None:
    """The first position, the length and the step for each sliced axis; None if a bound is unknown."""
    fields = [each.fields if isinstance(each, TupleStructInfo) else None for each in lists]
    if any(each is None or len(each) != len(fields[0] or ()) for each in fields):
        raise Mismatch("axes, begin, end and strides must be tuples of one length")
    axes, begins, ends = ([prim_dim(field) for field in each or ()] for each in fields[:3])
    steps = [_step(field) for field in fields[3] or ()] if len(fields) > 3 else [1] * len(axes)
    if any(bound is None for bound in (*axes, *begins, *ends)):
        return None
    resolved = axes_of(map(integer, axes), len(shape))
    return {
        axis: (begin, _count(begin, end, step), step)
        if assume_inbound and step > 0 and dims.bounds(begin)[0] >= 0 and dims.bounds(end)[0] >= 0
        else (*slice_range(begin, end, step, shape[axis]), step)
        for axis, begin, end, step in zip(resolved, begins, ends, steps, strict=True)
    }


@rule("strided_slice")
def _strided_slice(
    x: StructInfo,
    axes: StructInfo,
    begin: StructInfo,
    end: StructInfo,
    *strides: Any,
    assume_inbound: bool = False,
) -> StructInfo:
    source = tensor(x)
    plan = (
        None
        if source.dims is None
        else slice_plan(source.dims, axes, begin, end, *strides, assume_inbound=assume_inbound)
    )
    if plan is None or source.dims is None:
        return shaped(None, source.dtype, source.ndim)
    for axis, (first, count, step) in plan.items() if assume_inbound else ():
        overhang = first + (count - 1) * step + 1 - source.dims[axis]
        if step > 0 and not dims.may_equal(dims.maximum(dims.minimum(overhang, count), 0), 0):
            raise Mismatch(f"assume_inbound is set, but the slice passes the end of axis {axis}")
    return shaped([plan[a][1] if a in plan else dim for a, dim in enumerate(source.dims)], source.dtype)


def take(x: Any, indices: Any, axis: int | None = None, mode: str = "fast") -> Call:
    if mode != "fast":
        raise GraphTypeError(
            f'R.take has only mode="fast", not {mode!r}', user_span(), hint="use R.clip first"
        )
    if isinstance(indices, int):
        indices = const(indices, "int64")
    return call("take", x, indices, axis=None if axis is None else integer(axis))


@rule("take")
def _take(x: StructInfo, indices: StructInfo, axis: int | None = None) -> StructInfo:
    source, index = tensor(x), tensor(indices)
    if index.dtype and "int" not in index.dtype:
        raise Mismatch(f"the indices must be integers, not {index.dtype}")
    if axis is None and source.ndim not in (1, -1):
        raise Mismatch("a tensor of several axes needs `axis`")
    if source.dims is None or index.dims is None:
        return shaped(
            None, source.dtype, -1 if min(source.ndim, index.ndim) < 0 else source.ndim + index.ndim - 1
        )
    return shaped(_with_axis(source.dims, axis_of(axis or 0, source.ndim), *index.dims), source.dtype)
