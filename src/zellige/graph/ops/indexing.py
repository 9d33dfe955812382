"""Operators that pick elements by index, put them there, or repeat and reorder them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from zellige.errors import ArgumentError
from zellige.graph import dims
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Expr, Tuple
from zellige.graph.ops import checks, creation, rules, shapes
from zellige.graph.ops import composing as c
from zellige.graph.ops import elementwise as e
from zellige.graph.ops.composing import composite, dtype_of, shape_of
from zellige.graph.ops.deferred import indices as proofs
from zellige.graph.ops.deferred import row_kernels, sorting, t
from zellige.graph.ops.registry import typed
from zellige.graph.ops.rules import demand
from zellige.graph.ops.slices import concat, take

OUTSIDE = "that R.update stays within its tensor"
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
    return take(c.flattened(data), _element_places(data, indices, axis), 0)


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


def slacks(size: Dim, offset: Dim, strides: Sequence[Dim], extents: Sequence[Dim]) -> list[Dim]:
    """None is negative if the places of an update lie among `size` elements."""
    last = sum((extent - 1) * stride for extent, stride in zip(extents, strides, strict=True))
    # An empty update may start anywhere.
    any_placed = 1 if all(dims.bounds(n)[0] > 0 for n in extents) else dims.minimum(dims.product(extents), 1)
    return [dims.as_dim(each * any_placed) for each in (offset, *strides, size - 1 - offset - last)]


def _numpy_update(x: Any, values: Any, offset: int, strides: Any, indices: Any, lengths: Any) -> np.ndarray:
    if min(slacks(x.size, offset, strides, (*values.shape, *lengths))) < 0:
        raise ArgumentError(f"the graph requires {OUTSIDE}")
    chosen = (checks.numpy_checked(*each, False) for each in zip(indices, lengths, strict=True))
    terms = zip((*np.indices(values.shape), *chosen), strides, strict=True)
    result = x.copy()
    result.reshape(-1)[offset + sum(index * stride for index, stride in terms)] = values
    return result


def _checked(places: Any, length: Dim) -> Any:
    return proofs.checked(places, length, False, checks.OUT_OF_RANGE)


def _lower_update(call: Call, x: Any, new: Any, offset: Dim, strides: Any, indices: Any, lengths: Any) -> Any:
    inputs = [x, new, *(t.broadcast(each, new.shape) for each in map(_checked, indices, lengths))]
    return x if new.size == 0 else t.Update(inputs, x.shape, x.dtype, offset, strides, lengths)


_IndexTuple = Annotated[Any, rules.Form(Tuple, lambda given: [*map(rules.index, given.fields)])]


@typed("update", _numpy_update, _lower_update, is_exact=True)
def update(
    x: rules.Tensor,
    values: rules.Tensor,
    offset: rules.Size,
    strides: rules.Shape,
    indices: _IndexTuple = (),
    lengths: rules.Shape = (),  # type: ignore[assignment]
) -> Any:
    """`x` with `values[i]` at the flat position `offset + strides · (*i, *(each[i] for each in indices))`.

    Each tensor of indices broadcasts to the values, and is from 0 to below its length. Of values that
    indices send to one position, any may stay. The strides alone must not do that, and none is negative.
    """
    demand(all(n >= 0 for n in strides.dims or () if isinstance(n, int)), "a stride cannot be negative")
    rules.common_dtype(x, values)
    demand(lengths.ndim == len(indices), "expected a length for each tensor of indices")
    has_strides = values.ndim < 0 or strides.ndim == values.ndim + lengths.ndim
    demand(has_strides, "expected a stride for each axis of the values, and for each tensor of indices")
    for each in (each.dims for each in indices if each.dims is not None):
        fits = values.dims is None or rules.broadcast(each, values.dims) in (None, values.dims)
        demand(fits, "the indices must broadcast to the shape of the values")
    return x


def _numpy_combine_rows(x: Any, places: Any, rows: Any, function: str = "add", **order: bool) -> np.ndarray:
    getattr(np, function).at(result := x.copy(), checks.numpy_checked(places, len(x), False), rows)
    return result


def _lower_combine_rows(call: Call, x: Any, places: Any, rows: Any) -> Any:
    function, in_order = call.attrs.function, call.attrs.in_order
    is_atomic = not in_order and function == "add" and x.dtype in ("float32", "float64", "int32", "int64")
    program = row_kernels.combine_rows(x.dtype, None if is_atomic else e.SCALARS[function].compute)
    places = t.cast(_checked(places, x.shape[0]), "int64")
    return t.call_kernel(program, (x, places, rows), [(x.shape, x.dtype, None, 0)])[0]


@typed("combine_rows", _numpy_combine_rows, _lower_combine_rows)
def combine_rows(
    x: rules.Value, places: rules.Value, rows: rules.Value, function: str, in_order: bool = True
) -> Any:
    """A matrix after `x[places[i]] = function(x[places[i]], rows[i])` for each `i`, in turn if `in_order`."""
    return x


def _lower_add_rows(call: Call, x: Any, places: Any, rows: Any) -> Any:
    shape, places = (1, places.size), _checked(places, x.shape[0])
    sort = t.Tailored(sorting.sort_rows, 0, ("int32", False, dims.bounds(places.size)[1], None))
    keys, program = t.reshape(t.cast(places, "int32"), shape), row_kernels.add_rows(x.dtype, x.shape[1])
    found = t.call_kernel(sort, (keys, None, None), [(shape, "int32"), (shape, "int64")])
    arguments = x, *(t.reshape(each, places.shape) for each in found), rows
    return t.call_kernel(program, arguments, [(x.shape, x.dtype, None, 0)])[0]


@typed("add_rows", _numpy_combine_rows, _lower_add_rows)
def add_rows(x: rules.Tensor, places: rules.Tensor, rows: rules.Floats) -> Any:
    """A matrix after `x[places[i]] += rows[i]` for each `i`. It sorts, so its sums never vary."""
    (length, width), (count,) = x.dims or (), places.dims or ()
    demand(rows.dims == (count, width) and rules.common_dtype(x, rows), "the rows do not fit")
    demand(type(width) is int and width and dims.bounds(length)[1] < 2**31, "its width varies, or it is huge")
    return x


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
    places = _element_places(data, indices, axis)
    return c.reshape(_scattered(c.flattened(data), places, updates, reduction), shape_of(data))


@composite("scatter_nd", 3)
def scatter_nd(data: Any, indices: Any, updates: Any, reduction: str = "update") -> Expr:
    return c.reshape(_scattered(*_slice_places(data, indices), updates, reduction), shape_of(data))
