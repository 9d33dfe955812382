"""Operators that join tensors, or pick parts of one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np

from zellige.errors import ArgumentError
from zellige.graph import dims
from zellige.graph.dims import Dim
from zellige.graph.errors import GraphTypeError
from zellige.graph.nodes import Call, Expr, PrimValue, Tuple, const
from zellige.graph.ops import checks, rules, shapes
from zellige.graph.ops.deferred import indices, t
from zellige.graph.ops.registry import call, operator, typed, with_attrs
from zellige.graph.ops.rules import Mismatch, demand, shaped, spell_axes, tensor
from zellige.graph.types import Dims, StructInfo, TupleStructInfo

_MOST_SECTIONS = 65536
_spell_result = spell_axes(of_result=True)


def _concat_type(tensors: StructInfo, axis: int = 0) -> StructInfo:
    if not isinstance(tensors, TupleStructInfo) or not tensors.fields:
        raise Mismatch("expected a tuple of one or more tensors")
    parts = [tensor(field) for field in tensors.fields]
    dtype, ranks = rules.common_dtype(*parts), {part.ndim for part in parts} - {-1}
    demand(len(ranks) <= 1, "the ranks differ")
    shapes = [part.dims for part in parts if part.dims is not None]
    if len(shapes) < len(parts):
        return shaped(None, dtype, max(ranks, default=-1))
    axis = rules.axis_of(axis, len(shapes[0]))
    for shape in shapes[1:]:
        for position, (a, b) in enumerate(zip(shapes[0], shape, strict=True)):
            if position != axis and a != b:
                rules.require_equal(a, b, f"the lengths of axis {position}")
    return shaped(rules.with_axis(shapes[0], axis, sum(shape[axis] for shape in shapes)), dtype)


def joined(parts: Sequence[t.Tensor], axis: int) -> t.Tensor:
    axis %= parts[0].rank
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    left, right = joined(parts[: len(parts) // 2], axis), joined(parts[len(parts) // 2 :], axis)
    cut = left.shape[axis]
    length = cut + right.shape[axis]
    # Each side is stretched over the whole result, and read only where it lies.
    sides = t.window(left, {axis: (0, length, 1)}), t.window(right, {axis: (-cut, length, 1)})
    return t.apply("choose", t.before(sides[0].shape, {axis: 1}, cut), *sides)


@operator("concat", _concat_type, np.concatenate, with_attrs(joined), spell_out=_spell_result, is_exact=True)
def concat(tensors: Any, axis: int | None = 0) -> Call:
    if axis is None:
        tensors, axis = [shapes.flatten(x) for x in tensors], 0
    return call("concat", tensors, axis=rules.integer(axis))


def _clip_bound(bound: Dim, length: Dim, low: int, high: Dim) -> Dim:
    """A slice's bound as a position: negative ones count from the end, then all are clipped."""
    if isinstance(bound, int) and isinstance(length, int):
        return min(max(bound + length * (bound < 0), low), high)
    is_negative = -dims.minimum(dims.maximum(bound, -1), 0)
    return dims.minimum(dims.maximum(bound + length * is_negative, low), high)


def _slice_range(begin: Dim, end: Dim, step: int, length: Dim) -> tuple[Dim, Dim]:
    """The first position and the length of `begin:end:step` on an axis, by Python's rules."""
    if isinstance(begin, int) and isinstance(end, int) and isinstance(length, int):
        positions = range(length)[begin:end:step]
        return positions.start, len(positions)
    low, high = (0, length) if step > 0 else (-1, length - 1)
    first, last = (_clip_bound(bound, length, low, high) for bound in (begin, end))
    return first, rules.count(first, last, step)


def _split_bounds(sections: Any, length: Dim) -> list[tuple[Dim, Dim]]:
    """The first position and the length of each part of a split."""
    if isinstance(sections, int):
        if length % sections == 0:
            return [(length // sections * part, length // sections) for part in range(sections)]
        sections = [dims.ceildiv(length, sections) * part for part in range(1, sections)]
    return [_slice_range(a, b, 1, length) for a, b in itertools.pairwise([0, *sections, length])]


def _numpy_split(x: np.ndarray, indices_or_sections: Any, axis: int) -> Any:
    parts = _split_bounds(indices_or_sections, x.shape[axis])
    pieces = tuple(x[(*[slice(None)] * (axis % x.ndim), slice(first, first + n))] for first, n in parts)
    return pieces if pieces[1:] else x


def _lower_split(x: t.Tensor, indices_or_sections: Any, axis: int) -> Any:
    parts = _split_bounds(indices_or_sections, x.shape[axis])
    windows = tuple(t.window(x, {axis % x.rank: (first, length, 1)}) for first, length in parts)
    return windows if windows[1:] else x


def _sections(given: Any) -> Any:
    is_listed = isinstance(given, Iterable) and not isinstance(given, PrimValue)
    return tuple(map(dims.as_dim, given)) if is_listed else rules.integer(given)


@typed("split", _numpy_split, with_attrs(_lower_split), spell_out=spell_axes(), is_exact=True)
def split(x: rules.Tensor, indices_or_sections: Annotated[Any, rules.Form(_sections)], axis: int = 0) -> Any:
    count = indices_or_sections if isinstance(indices_or_sections, int) else len(indices_or_sections) + 1
    demand(0 < count <= _MOST_SECTIONS, f"a split has from 1 to {_MOST_SECTIONS} parts")
    fields = [x] * count
    if x.dims is not None:
        parts = _split_bounds(indices_or_sections, x.dims[axis := rules.axis_of(axis, x.ndim)])
        fields = [shaped(rules.with_axis(x.dims, axis, n), x.dtype) for _, n in parts]
    return x if count == 1 else TupleStructInfo(fields)


def _slice_plan(shape: Dims, *lists: StructInfo, assume_inbound: bool) -> dict[int, Any] | None:
    """The first position, the length and the step for each sliced axis; None if a bound is unknown."""
    fields = [each.fields if isinstance(each, TupleStructInfo) else None for each in lists]
    if any(each is None or len(each) != len(fields[0] or ()) for each in fields):
        raise Mismatch("axes, begin, end and strides must be tuples of one length")
    axes, begins, ends = ([rules.prim_dim(field) for field in each or ()] for each in fields[:3])
    steps = [rules.step(field) for field in fields[3] or ()] if len(fields) > 3 else [1] * len(axes)
    if any(bound is None for bound in (*axes, *begins, *ends)):
        return None
    resolved = rules.axes_of(map(rules.integer, axes), len(shape))
    return {
        axis: (begin, rules.count(begin, end, step), step)
        if assume_inbound and step > 0 and dims.bounds(begin)[0] >= 0 and dims.bounds(end)[0] >= 0
        else (*_slice_range(begin, end, step, shape[axis]), step)
        for axis, begin, end, step in zip(resolved, begins, ends, steps, strict=True)
    }


def _slice_type(
    x: StructInfo, axes: Any, begin: Any, end: Any, strides: Any = None, /, assume_inbound: bool = False
) -> StructInfo:
    source, lists = tensor(x), (axes, begin, end, *[strides] * (strides is not None))
    plan = None if source.dims is None else _slice_plan(source.dims, *lists, assume_inbound=assume_inbound)
    if source.dims is None or plan is None:
        return shaped(None, source.dtype, source.ndim)
    for axis, (first, count, step) in plan.items() if assume_inbound else ():
        overhang = first + (count - 1) * step + 1 - source.dims[axis]
        if step > 0 and not dims.may_equal(dims.maximum(dims.minimum(overhang, count), 0), 0):
            raise Mismatch(f"assume_inbound is set, but the slice passes the end of axis {axis}")
    return shaped([plan[a][1] if a in plan else dim for a, dim in enumerate(source.dims)], source.dtype)


def _numpy_slice(
    x: np.ndarray, axes: Any, begin: Any, end: Any, strides: Any = None, *, assume_inbound: bool
) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, begin, end, strides or [1] * len(axes), strict=True):
        index[axis], positions = slice(*bounds), range(*bounds)
        if assume_inbound and min(bounds) >= 0 and positions and positions[-1] >= x.shape[axis]:
            raise ArgumentError(f"assume_inbound is set, but the slice passes the end of axis {axis}")
    return x[tuple(index)]


def _lower_slice(call: Call, x: t.Tensor, *lists: Any) -> t.Tensor:
    return t.window(x, _slice_plan(x.shape, *(arg.struct_info for arg in call.args[1:]), **call.attrs) or {})


@operator("strided_slice", _slice_type, reference=_numpy_slice, lower=_lower_slice, is_exact=True)
def strided_slice(
    x: Any, axes: Any, begin: Any, end: Any, strides: Any = None, assume_inbound: bool = False
) -> Call:
    lists = [axes, begin, end] + [strides] * (strides is not None)
    if not all(isinstance(each, Iterable) for each in lists):
        raise GraphTypeError("R.strided_slice: axes, begin, end and strides are lists")
    tuples = [each if isinstance(each, Expr) else Tuple(each) for each in lists]
    return call("strided_slice", x, *tuples, assume_inbound=bool(assume_inbound))


def _take_type(x: StructInfo, indices: StructInfo, axis: int | None = None) -> StructInfo:
    source, index = tensor(x), rules.index(indices)
    demand(axis is not None or source.ndim in (1, -1), "a tensor of several axes needs `axis`")
    if source.dims is None or index.dims is None:
        ndim = -1 if min(source.ndim, index.ndim) < 0 else source.ndim + index.ndim - 1
        return shaped(None, source.dtype, ndim)
    axis = rules.axis_of(axis or 0, source.ndim)
    return shaped(rules.with_axis(source.dims, axis, *index.dims), source.dtype)


def _numpy_take(x: np.ndarray, indices: np.ndarray, axis: int | None) -> np.ndarray:
    return np.take(x, checks.numpy_checked(indices, x.shape[axis or 0], True), axis or 0)


def _lower_take(call: Call, x: t.Tensor, places: t.Tensor) -> t.Tensor:
    return indices.taken(x, places, (call.attrs.axis or 0) % x.rank, checks.OUT_OF_RANGE)


@operator("take", _take_type, _numpy_take, _lower_take, spell_out=spell_axes(), is_exact=True)
def take(x: Any, indices: Any, axis: int | None = None, mode: str = "fast") -> Call:
    if mode != "fast":
        raise GraphTypeError(f'R.take has only mode="fast", not {mode!r}', hint="use R.clip first")
    indices = const(indices, "int64") if isinstance(indices, int) else indices
    return call("take", x, indices, axis=rules.integer_or_none(axis))
