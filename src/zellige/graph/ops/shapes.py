"""Operators that give a tensor's elements another shape or order, or repeat them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from zellige.graph import dims, types
from zellige.graph.nodes import Call, ShapeExpr, known_type
from zellige.graph.ops import rules
from zellige.graph.ops.deferred import t
from zellige.graph.ops.registry import call, operator, typed, with_attrs
from zellige.graph.ops.rules import Mismatch, demand, shaped, spell_axes
from zellige.graph.types import StructInfo

_VIEW: dict[str, Any] = {"lower": lambda call, x, *shape: x, "is_exact": True, "is_view": True}
"""Unless a view reorders the elements, its result's type says all that a build needs."""


def _filled_in(shape: types.Dims, total: dims.Dim) -> types.Dims:
    """With its one -1 replaced, so that it holds `total` elements if it can."""
    rest = dims.product(dim for dim in shape if dim != -1)
    return tuple(total // rest if dim == -1 else dim for dim in shape)


def _reshape_type(x: StructInfo, shape: StructInfo) -> StructInfo:
    source, target = rules.tensor(x), rules.shape(shape).dims
    if target is None or (-1 in target and source.dims is None):
        return shaped(None, source.dtype, rules.shape(shape).ndim)
    if source.dims is not None:
        total = dims.product(source.dims)
        if -1 in target:
            demand(target.count(-1) == 1 and 0 not in target, "a -1 cannot stand beside another -1 or a 0")
            target = _filled_in(target, total)
        rules.require_equal(total, dims.product(target), "the numbers of elements")
    return shaped(target, source.dtype)


@operator("reshape", _reshape_type, np.reshape, **_VIEW)
def reshape(x: Any, shape: Any) -> Call:
    """A 0 in a plain list stands for that dimension of `x`, unless `x` is empty."""
    target: Any = rules.as_shape(shape)
    if isinstance(target, ShapeExpr) and (0 in target.dims or -1 in target.dims):
        known = getattr(known_type(x), "dims", None)
        if target is not shape and known and 0 not in known:
            extents = (known[a] if n == 0 and a < len(known) else n for a, n in enumerate(target.dims))
            target = ShapeExpr(extents)
        # Resolve a -1 now if the operand's shape is known, so that patterns see the whole shape.
        if known is not None and target.dims.count(-1) == 1 and 0 not in target.dims:
            left_over = dims.product(known) % dims.product(n for n in target.dims if n != -1)
            if not isinstance(left_over, int) or not left_over:
                target = ShapeExpr(_filled_in(target.dims, dims.product(known)))
    return call("reshape", x, target)


@typed("flatten", np.ravel, **_VIEW)
def flatten(x: rules.Tensor) -> StructInfo:
    return shaped(None if x.dims is None else [dims.product(x.dims)], x.dtype, 1)


@typed("expand_dims", np.expand_dims, spell_out=spell_axes(of_result=True), **_VIEW)
def expand_dims(x: rules.Tensor, axis: rules.Axes) -> StructInfo:
    rank = x.ndim + len(axis)
    if x.dims is None:
        return shaped(None, x.dtype, -1 if x.ndim < 0 else rank)
    new, old = rules.axes_of(axis, rank), iter(x.dims)
    return shaped([1 if position in new else next(old) for position in range(rank)], x.dtype)


def _unit_axes(x: rules.Tensor) -> list[int] | None:
    return None if x.dims is None else [axis for axis, dim in enumerate(x.dims) if dim == 1]


@typed("squeeze", np.squeeze, spell_out=spell_axes(_unit_axes), **_VIEW)
def squeeze(x: rules.Tensor, axis: rules.Axes = None) -> StructInfo:
    if x.dims is None or (axis is None and not all(isinstance(dim, int) for dim in x.dims)):
        return shaped(None, x.dtype, -1 if axis is None or x.ndim < 0 else x.ndim - len(axis))
    dropped = rules.axes_of(_unit_axes(x) if axis is None else axis, x.ndim)
    for position in dropped:
        if not dims.may_equal(x.dims[position], 1):
            raise Mismatch(f"axis {position} has length {x.dims[position]}, not 1")
    return shaped([dim for position, dim in enumerate(x.dims) if position not in dropped], x.dtype)


def permutation(axes: Iterable[int] | None, ndim: int) -> list[int]:
    return list(reversed(range(ndim))) if axes is None else rules.axes_of(axes, ndim)


_PERMUTING = _VIEW | {"lower": lambda call, x: t.permute(x, permutation(call.attrs.axes, x.rank))}
_spell_order = spell_axes(lambda x: permutation(None, x.ndim), is_ordered=True)


@typed("permute_dims", np.transpose, spell_out=_spell_order, **_PERMUTING)
def permute_dims(x: rules.Tensor, axes: rules.Axes = None) -> StructInfo:
    if axes is not None and x.ndim not in (-1, len(axes)):
        raise Mismatch(f"{len(axes)} axes cannot order a tensor of rank {x.ndim}")
    if x.dims is None:
        return shaped(None, x.dtype, x.ndim if axes is None else len(axes))
    return shaped([x.dims[axis] for axis in permutation(axes, x.ndim)], x.dtype)


@typed("broadcast_to", np.broadcast_to, lambda call, x, shape: t.broadcast(x, shape))
def broadcast_to(x: rules.Tensor, shape: rules.Shape) -> StructInfo:
    demand(not 0 <= shape.ndim < x.ndim, "the shape has fewer axes than the tensor")
    if pair := rules.misfit(x.dims, shape.dims):
        raise Mismatch(f"a dimension of {pair[0]} does not broadcast to {pair[1]}")
    return shaped(shape.dims, x.dtype, shape.ndim)


def repeated(x: t.Tensor, repeats: int, axis: int | None) -> t.Tensor:
    x, axis = (t.reshape(x, [x.size]), 0) if axis is None else (x, axis % x.rank)
    head, tail = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = t.broadcast(t.reshape(x, (*head, 1, *tail)), (*head, repeats, *tail))
    return t.reshape(spread, (*head[:-1], head[-1] * repeats, *tail))


@typed("repeat", np.repeat, with_attrs(repeated), spell_out=spell_axes(rules.only_axis), is_exact=True)
def repeat(data: rules.Tensor, repeats: int, axis: int | None = None) -> StructInfo:
    demand(repeats >= 0, "repeats cannot be negative")
    if data.dims is None:
        return shaped(None, data.dtype, 1 if axis is None else data.ndim)
    if axis is None:
        return shaped([dims.product(data.dims) * repeats], data.dtype)
    axis = rules.axis_of(axis, data.ndim)
    return shaped(rules.with_axis(data.dims, axis, data.dims[axis] * repeats), data.dtype)


def _spell_view(given: dict[str, Any]) -> dict[str, Any]:
    if "shape" in given:  # The defaults of the attributes pass through here too.
        given["shape"] = () if given["shape"] is None else rules.as_shape(given["shape"])
    return given


@typed("memory.view", spell=_spell_view)
def view(
    data: rules.Value, shape: rules.Value = None, relative_byte_offset: rules.Value = 0, dtype: Any = None
) -> StructInfo:
    """`R.memory.view`: it has a type, so that rules can produce it, but cannot be built."""
    like = shape if isinstance(shape, types.ShapeStructInfo) else rules.tensor(data)
    return shaped(like.dims, types.dtype_name(dtype) or rules.tensor(data).dtype, like.ndim)
