"""Operators that pick elements by index, put them there, or repeat and reorder them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from zellige.graph import dims
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Expr
from zellige.graph.ops import checks, creation, rules, shapes
from zellige.graph.ops import composing as c
from zellige.graph.ops import elementwise as e
from zellige.graph.ops.composing import composite, dtype_of, shape_of
from zellige.graph.ops.deferred import indices as proofs
from zellige.graph.ops.deferred import row_kernels, sorting, t
from zellige.graph.ops.registry import call, operator
from zellige.graph.ops.rules import demand
from zellige.graph.ops.slices import concat, take
from zellige.graph.ops.updates import update

_COMBINED = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@composite("flip")
def flip(data: Any, axis: int) -> Expr:
    return take(data, creation.arange(shape_of(data)[c.axis_in(data, axis)] - 1, -1, -1), axis)


@composite("tile")
def tile(data: Any, repeats: Any) -> Expr:
    counts = repeats if isinstance(repeats, Sequence) else [repeats]
    pairs = list(itertools.zip_longest(counts[::-1], shape_of(data)[::-1], fillvalue=1))[::-1]
    spaced = c.reshape(data, [n for _, extent in pairs for n in (1, extent)])
    return c.reshape(c.broadcast(spaced, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


@composite("stack")
def stack(tensors: Any, axis: int = 0) -> Expr:
    return concat([shapes.expand_dims(x, axis) for x in tensors], axis)


def linear_index(indices: Sequence[Expr], extents: Sequence[Dim]) -> Expr:
    terms = [i * c.cast(dims.product(extents[axis + 1 :]), "int64") for axis, i in enumerate(indices[:-1])]
    return functools.reduce(e.add, [*terms, indices[-1]])


def _element_places(data: Expr, indices: Expr, axis: int) -> Expr:
    shape, own, axis = shape_of(data), shape_of(indices), c.axis_in(data, axis)
    demand(len(own) == len(shape), "the indices must have the rank of the data")
    along = [c.positions(own, a) if a != axis else indices for a in range(len(own))]
    return linear_index([checks.check_indices(i, shape[a], a == axis) for a, i in enumerate(along)], shape)


@composite("gather_elements", 2)
def gather_elements(data: Any, indices: Any, axis: int = 0) -> Expr:
    return take(c.reshape(data, [dims.product(shape_of(data))]), _element_places(data, indices, axis), 0)


def _slice_places(data: Expr, indices: Expr, batch_dims: int = 0) -> tuple[Expr, Expr]:
    """`data` with the axes that the indices address as one, and the places on that."""
    shape, (*own, depth) = shape_of(data), shape_of(indices) or (0,)
    used = batch_dims + rules.integer(depth)
    demand(0 <= batch_dims < used <= len(shape) and batch_dims <= len(own), "the indices do not fit the data")
    for axis in range(batch_dims):
        rules.require_equal(shape[axis], own[axis], "the batch sizes")
    parts = [c.reshape(c.window(indices, -1, n, 1), own) for n in range(depth)]
    chosen = [checks.check_indices(part, n, True) for part, n in zip(parts, shape[batch_dims:], strict=False)]
    places = linear_index([*(c.positions(own, axis) for axis in range(batch_dims)), *chosen], shape[:used])
    return c.reshape(data, (dims.product(shape[:used]), *shape[used:])), places


@composite("gather_nd", 2)
def gather_nd(data: Any, indices: Any, batch_dims: int = 0) -> Expr:
    return take(*_slice_places(data, indices, batch_dims), 0)


def _numpy_combine_rows(x: Any, places: Any, rows: Any, function: str = "add", **order: bool) -> np.ndarray:
    getattr(np, function).at(result := x.copy(), checks.numpy_check_indices(places, len(x), False), rows)
    return result


def _lower_combine_rows(call: Call, x: Any, places: Any, rows: Any) -> Any:
    function, in_order = call.attrs.function, call.attrs.in_order
    is_atomic = not in_order and function == "add" and x.dtype in ("float32", "float64", "int32", "int64")
    program = row_kernels.combine_rows(x.dtype, None if is_atomic else e.SCALARS[function].compute)
    places = t.cast(proofs.checked(places, x.shape[0], False, "an index is out of range"), "int64")
    return t.call_kernel(program, (x, places, rows), [(x.shape, x.dtype, None, 0)])[0]


@operator("combine_rows", lambda x, *_, **how: x, reference=_numpy_combine_rows, lower=_lower_combine_rows)
def combine_rows(x: Any, places: Any, rows: Any, function: str, in_order: bool = True) -> Call:
    """A matrix after `x[places[i]] = function(x[places[i]], rows[i])` for each `i`, in turn if `in_order`."""
    return call("combine_rows", x, places, rows, function=function, in_order=in_order)


def _add_rows_type(x: Any, places: Any, rows: Any) -> Any:
    (length, width), (count,), given = (rules.tensor(each).dims or () for each in (x, places, rows))
    demand(given == (count, width) and rules.common_dtype(x, rules.floating(rows)), "the rows do not fit")
    demand(type(width) is int and width and dims.bounds(length)[1] < 2**31, "its width varies, or it is huge")
    return x


def _lower_add_rows(call: Call, x: Any, places: Any, rows: Any) -> Any:
    shape, places = (1, places.size), proofs.checked(places, x.shape[0], False, "an index is out of range")
    sort = t.Tailored(sorting.sort_rows, 0, ("int32", False, dims.bounds(places.size)[1], None))
    keys = t.reshape(t.cast(places, "int32"), shape)
    found = t.call_kernel(sort, (keys, None, None), [(shape, "int32"), (shape, "int64")])
    arguments = x, *(t.reshape(each, places.shape) for each in found), rows
    return t.call_kernel(row_kernels.add_rows(x.dtype, x.shape[1]), arguments, [(x.shape, x.dtype, None, 0)])[
        0
    ]


@operator("add_rows", _add_rows_type, _numpy_combine_rows, _lower_add_rows)
def add_rows(x: Any, places: Any, rows: Any) -> Call:
    """A matrix after `x[places[i]] += rows[i]` for each `i`. It sorts, so its sums never vary."""
    return call("add_rows", x, places, rows)


def _scattered(table: Expr, places: Expr, updates: Expr, reduction: str) -> Expr:
    (length, *rest), count = shape_of(table), dims.product(shape_of(places))
    wanted, width = (*shape_of(places), *rest), dims.product(rest)
    demand(len(shape_of(updates)) == len(wanted), f"the updates must have the shape {wanted}")
    for pair in zip(shape_of(updates), wanted, strict=True):
        rules.require_equal(*pair, "the shapes of the indices and the updates")
    rules.common_dtype(table.struct_info, updates.struct_info)
    rows = c.reshape(updates, (count, width))
    if reduction == "update":
        return update(table, rows, 0, (0, 1, width), [c.reshape(places, (count, 1))], [length])
    demand(reduction in _COMBINED and dtype_of(table) != "bool", f"it cannot reduce by {reduction!r}")
    matrix, places = c.wide(c.reshape(table, (length, width))), c.reshape(places, [count])
    return c.like(combine_rows(matrix, places, c.wide(rows), _COMBINED[reduction]), table)


@composite("scatter_elements", 3)
def scatter_elements(data: Any, indices: Any, updates: Any, axis: int = 0, reduction: str = "update") -> Expr:
    flat, places = c.reshape(data, [dims.product(shape_of(data))]), _element_places(data, indices, axis)
    return c.reshape(_scattered(flat, places, updates, reduction), shape_of(data))


@composite("scatter_nd", 3)
def scatter_nd(data: Any, indices: Any, updates: Any, reduction: str = "update") -> Expr:
    return c.reshape(_scattered(*_slice_places(data, indices), updates, reduction), shape_of(data))
