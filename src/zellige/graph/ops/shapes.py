"""Operators that give a tensor's elements another shape or order, or repeat them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from zellige.graph import dims, types
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, ShapeExpr, Tuple, known_type
from zellige.graph.ops import rules
from zellige.graph.ops.deferred import t
from zellige.graph.ops.registry import call, operator
from zellige.graph.ops.rules import Mismatch, demand, shaped, tensor
from zellige.graph.types import ShapeStructInfo, StructInfo, TensorStructInfo

_view = functools.partial(operator, lower=lambda call, x, *shape: x, is_exact=True, is_view=True)
"""Unless a view reorders the elements, its result's type says all that a build needs."""


def _fill_in_unknown(known: types.Dims | None, shape: list[Dim]) -> list[Dim]:
    """Resolve a -1 now if the operand's shape is known, so that patterns see the whole shape."""
    if known is None or shape.count(-1) != 1 or 0 in shape:
        return shape
    rest, total = dims.product(dim for dim in shape if dim != -1), dims.product(known)
    is_uneven = isinstance(total % rest, int) and total % rest
    return shape if is_uneven else [total // rest if dim == -1 else dim for dim in shape]


def _reshape_type(x: StructInfo, shape: StructInfo) -> StructInfo:
    source, target = tensor(x), rules.shape(shape).dims
    if target is None or (-1 in target and source.dims is None):
        return shaped(None, source.dtype, rules.shape(shape).ndim)
    if source.dims is not None:
        total = dims.product(source.dims)
        if -1 in target:
            demand(target.count(-1) == 1 and 0 not in target, "a -1 cannot stand beside another -1 or a 0")
            rest = dims.product(dim for dim in target if dim != -1)
            target = tuple(total // rest if dim == -1 else dim for dim in target)
        rules.require_equal(total, dims.product(target), "the numbers of elements")
    return shaped(target, source.dtype)


@_view("reshape", _reshape_type, reference=np.reshape)
def reshape(x: Any, shape: Any) -> Call:
    """A 0 in a plain list stands for that dimension of `x`, unless `x` is empty."""
    target: Any = rules.as_shape(shape)
    if isinstance(target, ShapeExpr) and (0 in target.dims or -1 in target.dims):
        known = getattr(known_type(x), "dims", None)
        if target is not shape and known and 0 not in known:
            extents = (known[a] if n == 0 and a < len(known) else n for a, n in enumerate(target.dims))
            target = ShapeExpr(extents)
        target = ShapeExpr(_fill_in_unknown(known, list(target.dims))) if -1 in target.dims else target
    return call("reshape", x, target)


def _flatten_type(x: StructInfo) -> StructInfo:
    source = tensor(x)
    return shaped(None if source.dims is None else [dims.product(source.dims)], source.dtype, 1)


@_view("flatten", _flatten_type, reference=np.ravel)
def flatten(x: Any) -> Call:
    return call("flatten", x)


def _expand_dims_type(x: StructInfo, axis: tuple[int, ...]) -> StructInfo:
    source = tensor(x)
    rank = source.ndim + len(axis)
    if source.dims is None:
        return shaped(None, source.dtype, -1 if source.ndim < 0 else rank)
    new, old = rules.axes_of(axis, rank), iter(source.dims)
    return shaped([1 if position in new else next(old) for position in range(rank)], source.dtype)


@_view("expand_dims", _expand_dims_type, reference=np.expand_dims, spell_out=rules.spell_axes(of_result=True))
def expand_dims(x: Any, axis: int | Iterable[int]) -> Call:
    return call("expand_dims", x, axis=rules.integers(axis))


def _squeeze_type(x: StructInfo, axis: tuple[int, ...] | None = None) -> StructInfo:
    source = tensor(x)
    if source.dims is None:
        return shaped(None, source.dtype, -1 if axis is None or source.ndim < 0 else source.ndim - len(axis))
    if axis is None:
        is_known = all(isinstance(dim, int) for dim in source.dims)
        return shaped([dim for dim in source.dims if dim != 1] if is_known else None, source.dtype)
    dropped = rules.axes_of(axis, source.ndim)
    for position in dropped:
        if not dims.may_equal(source.dims[position], 1):
            raise Mismatch(f"axis {position} has length {source.dims[position]}, not 1")
    return shaped([dim for position, dim in enumerate(source.dims) if position not in dropped], source.dtype)


def _unit_axes(x: TensorStructInfo) -> list[int] | None:
    return None if x.dims is None else [axis for axis, dim in enumerate(x.dims) if dim == 1]


@_view("squeeze", _squeeze_type, reference=np.squeeze, spell_out=rules.spell_axes(_unit_axes))
def squeeze(x: Any, axis: int | Iterable[int] | None = None) -> Call:
    return call("squeeze", x, axis=rules.integers(axis))


def permutation(axes: Iterable[int] | None, ndim: int) -> list[int]:
    return list(reversed(range(ndim))) if axes is None else rules.axes_of(axes, ndim)


def _permute_dims_type(x: StructInfo, axes: tuple[int, ...] | None = None) -> StructInfo:
    source = tensor(x)
    if axes is not None and source.ndim not in (-1, len(axes)):
        raise Mismatch(f"{len(axes)} axes cannot order a tensor of rank {source.ndim}")
    if source.dims is None:
        return shaped(None, source.dtype, source.ndim if axes is None else len(axes))
    return shaped([source.dims[axis] for axis in permutation(axes, source.ndim)], source.dtype)


@_view(
    "permute_dims",
    _permute_dims_type,
    reference=np.transpose,
    lower=lambda call, x: t.permute(x, permutation(call.attrs.axes, x.rank)),
    spell_out=rules.spell_axes(lambda x: permutation(None, x.ndim), is_ordered=True),
)
def permute_dims(x: Any, axes: Iterable[int] | None = None) -> Call:
    return call("permute_dims", x, axes=rules.integers(axes))


def _broadcast_to_type(x: StructInfo, shape: StructInfo) -> StructInfo:
    source, target = tensor(x), rules.shape(shape)
    demand(not 0 <= target.ndim < source.ndim, "the shape has fewer axes than the tensor")
    if pair := rules.misfit(source.dims, target.dims):
        raise Mismatch(f"a dimension of {pair[0]} does not broadcast to {pair[1]}")
    return shaped(target.dims, source.dtype, target.ndim)


@operator("broadcast_to", _broadcast_to_type, np.broadcast_to, lambda call, x, shape: t.broadcast(x, shape))
def broadcast_to(x: Any, shape: Any) -> Call:
    return call("broadcast_to", x, rules.as_shape(shape))


def _repeat_type(x: StructInfo, repeats: int, axis: int | None = None) -> StructInfo:
    source = tensor(x)
    demand(repeats >= 0, "repeats cannot be negative")
    if source.dims is None:
        return shaped(None, source.dtype, 1 if axis is None else source.ndim)
    if axis is None:
        return shaped([dims.product(source.dims) * repeats], source.dtype)
    axis = rules.axis_of(axis, source.ndim)
    return shaped(rules.with_axis(source.dims, axis, source.dims[axis] * repeats), source.dtype)


def repeated(x: t.Tensor, repeats: int, axis: int | None) -> t.Tensor:
    if axis is None:
        x, axis = t.reshape(x, [x.size]), 0
    axis %= x.rank
    head, tail = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = t.broadcast(t.reshape(x, (*head, 1, *tail)), (*head, repeats, *tail))
    return t.reshape(spread, (*head[:-1], head[-1] * repeats, *tail))


@operator(
    "repeat",
    _repeat_type,
    reference=np.repeat,
    lower=lambda call, x: repeated(x, **call.attrs),
    spell_out=rules.spell_axes(rules.only_axis),
    is_exact=True,
)
def repeat(data: Any, repeats: int, axis: int | None = None) -> Call:
    return call("repeat", data, repeats=rules.integer(repeats), axis=rules.integer_or_none(axis))


def _memory_view_type(
    data: StructInfo, shape: StructInfo, offset: StructInfo, dtype: str = "void"
) -> StructInfo:
    like = shape if isinstance(shape, ShapeStructInfo) else tensor(data)
    return shaped(like.dims, types.dtype_name(dtype) or tensor(data).dtype, like.ndim)


@operator("memory.view", _memory_view_type)
def view(data: Any, shape: Any = None, relative_byte_offset: Any = 0, dtype: Any = None) -> Call:
    """`R.memory.view`: it has a type, so that rules can produce it, but cannot be built."""
    target = Tuple(()) if shape is None else rules.as_shape(shape)
    return call("memory.view", data, target, relative_byte_offset, dtype=types.dtype_name(dtype) or "void")
