"""Converters of the operators that put or add elements where indices say, and of histograms."""

import functools
import math
from typing import Any

import torch

from zellige.graph import dims, types
from zellige.graph import ops as R
from zellige.graph.aten import conversions as C
from zellige.graph.aten.conversions import Output, cast, converts, dtype_of, require, reshape, shape_of
from zellige.graph.aten.movement import around, checked
from zellige.graph.dims import Dim
from zellige.graph.lowering.tensors import dense_strides
from zellige.graph.nodes import Expr
from zellige.graph.ops.composing import positions, wide
from zellige.graph.ops.indexing import add_rows, combine_rows, linear_index

_MOST_COMPARISONS = 2**16
"""Up to here a histogram is one kernel, which compares every element with every bin."""


def require_any_order() -> None:
    require(not torch.are_deterministic_algorithms_enabled(), "equal indices must give one result")


def _spread(shared: Any, shape: Any, given: dict[int, Expr], values: Expr, is_put: bool) -> tuple[Any, ...]:
    """The checked indices in one shape, the axes that stand before and after theirs, and all the values."""
    # The layers of a model write at the same positions, which are then checked once.
    chosen = [
        shared.setdefault(("checked", id(index), shape[axis], is_put), checked(index, shape[axis], is_put))
        for axis, index in given.items()
    ]
    spread, (before, after) = shape_of(functools.reduce(R.add, chosen)), around(list(given), len(shape))
    extents = (*(shape[a] for a in before), *spread, *(shape[a] for a in after))
    require(is_put or shape_of(values) == extents, "its source has another shape")
    return [C.broadcast(each, spread) for each in chosen], before, after, C.broadcast(values, extents)


def placed(shared: Any, shape: Any, strides: Any, given: dict[int, Expr], values: Expr, is_put: bool) -> Any:
    """The values, strides, indices and lengths of `R.update` for indices along some axes.

    `is_put` lets values broadcast, and indices count from the end.
    """
    chosen, before, after, values = _spread(shared, shape, given, values, is_put)
    spread = shape_of(chosen[0])
    steps = [*(strides[a] for a in before), *[0] * len(spread), *(strides[a] for a in (*after, *given))]
    indices = [reshape(each, (*spread, *[1] * len(after))) for each in chosen]
    return values, steps, indices, [shape[a] for a in given]


def _added(target: Output, table: Expr, places: Expr, rows: Expr, may_vary: bool = True) -> Expr:
    """As in torch, a CPU adds in order. A GPU adds atomically if the sums `may_vary`, and else sorts."""
    in_order, width = target.node.results[0].example.is_cpu, shape_of(table)[1]
    require(dtype_of(table) != "bool", "it adds truths")
    count = dims.product(shape_of(places))
    places, rows = reshape(places, [count]), reshape(rows, (count, width))
    if not in_order and not may_vary and types.is_float(dtype_of(table)):
        return add_rows(table, places, rows)
    if not in_order:
        require_any_order()
        require(dtype_of(table) not in ("uint8", "int8", "int16"), "it adds narrow integers")
    return combine_rows(wide(table), places, wide(rows), "add", in_order)


@converts("embedding_dense_backward")
def _embedding_gradient(
    target: Output, rows: Expr, indices: Expr, length: Dim, padding: Dim, scales: bool
) -> Expr:
    require(not scales and 0 not in target.shape, "it divides by counts, or is empty")
    places = checked(indices, length)
    if padding != -1:
        is_padding = R.expand_dims(R.equal(places, cast(padding, "int64")), -1)
        rows = R.where(is_padding, cast(0, target.dtype), rows)

    def added_to(table: Expr) -> Expr:
        return cast(_added(target, table, places, rows, False), target.dtype)

    # A tied weight has another gradient, to which `add` puts these rows, and no table of zeros is made.
    gradient = added_to(C.filled(target.shape, 0, target.dtype))
    target.shared["added to", id(gradient)] = gradient, added_to
    return gradient


def _put(target: Output, x: Expr, given: dict[int, Expr], values: Expr, is_put: bool, adds: bool) -> Expr:
    shape, values = target.shape, cast(values, target.dtype)
    require(0 not in shape, "it is empty")
    if not adds:
        require_any_order()
        values, *places = placed(target.shared, shape, dense_strides(shape), given, values, is_put)
        return R.update(x, values, 0, *places)
    chosen, before, after, values = _spread(target.shared, shape, given, values, is_put)
    order, rank, lengths = [*given, *before, *after], len(shape_of(values)), [shape[a] for a in given]
    end = rank - len(after)
    rows = C.permute(values, [*range(len(before), end), *range(len(before)), *range(end, rank)])
    width = dims.product([shape[a] for a in (*before, *after)])
    table = reshape(C.permute(x, order), (dims.product(lengths), width))
    sums = _added(target, table, linear_index(chosen, lengths), rows, not is_put)
    return C.permute(reshape(sums, [shape[a] for a in order]), [order.index(a) for a in range(len(shape))])


@converts("index_put", "_unsafe_index_put")
def _index_put(target: Output, x: Expr, indices: Any, values: Expr, accumulate: bool = False) -> Expr:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    (axis, mask), *others = given.items()
    if dtype_of(mask) == "bool" and not (others or accumulate or shape_of(values)):
        end = axis + len(shape_of(mask))
        require(shape_of(mask) == target.shape[axis:end], "its mask has another shape")
        return R.where(reshape(mask, (*shape_of(mask), *[1] * len(target.shape[end:]))), values, x)
    return _put(target, x, given, values, True, accumulate)


@converts("index_copy")
def _index_copy(target: Output, x: Expr, dim: int, index: Expr, source: Expr) -> Expr:
    return _put(target, x, {dim % len(target.shape): index}, source, False, False)


@converts("index_add")
def _index_add(target: Output, x: Expr, dim: int, index: Expr, source: Expr, alpha: Any = 1) -> Expr:
    source = source if alpha == 1 else source * cast(alpha, target.dtype)
    return _put(target, x, {dim % len(target.shape): index}, source, False, True)


@converts("index_fill.int_Scalar")
def _index_fill(target: Output, x: Expr, dim: int, index: Expr, value: Any) -> Expr:
    return _put(target, x, {dim % len(target.shape): index}, cast(value, target.dtype), True, False)


@converts("scatter.src", "scatter.value", "scatter_add")
def _scatter(target: Output, x: Expr, dim: int, index: Expr, source: Any) -> Expr:
    shape, own, dim = target.shape, shape_of(index), dim % len(target.shape)
    require(len(own) == len(shape) and 0 not in shape, "it is empty, or its indices have another rank")
    chosen, values, strides = checked(index, shape[dim]), cast(source, target.dtype), dense_strides(shape)
    for axis, extent in enumerate(own):
        limits = (*shape_of(values)[axis : axis + 1], *[shape[axis]] * (axis != dim))
        require(all(dims.bounds(n - extent)[0] >= 0 for n in limits), "it may have too many indices")
        values = C.window(values, axis, 0, extent) if shape_of(values) else values
    adds = target.node.op is torch.ops.aten.scatter_add.default
    if own == (*shape[:dim], 1, *shape[dim + 1 :]):  # This form fuses.
        return R.where(R.equal(positions(shape, dim), chosen), x + values if adds else values, x)
    if adds:
        places = linear_index([chosen if a == dim else positions(own, a) for a in range(len(own))], shape)
        return _added(target, reshape(x, (dims.product(shape), 1)), places, values)
    if isinstance(source, Expr):
        require_any_order()
    steps = [*strides[:dim], 0, *strides[dim + 1 :], strides[dim]]
    return R.update(x, C.broadcast(values, own), 0, steps, [chosen], [shape[dim]])


@converts("histc")
def _histogram(target: Output, x: Expr, bins: int = 100, min: Any = 0, max: Any = 0) -> Expr:
    require(all(isinstance(n, int | float) and math.isfinite(n) for n in (min, max)), "its range may change")
    require(min < max, "its range comes from the data")
    require(types.widened(target.dtype) == target.dtype, "it counts in a narrow float")
    dtype, count = target.dtype if types.is_float(target.dtype) else "int64", dims.product(shape_of(x))
    require(types.is_float(dtype) or type(min) is type(max) is int, "its range is not of integers")
    x, low, high = cast(reshape(x, [count]), dtype), cast(min, dtype), cast(max, dtype)
    found = cast(R.floor_divide((x - low) * cast(bins, dtype), high - low), "int64")
    places = R.maximum(R.minimum(found, cast(bins - 1, "int64")), cast(0, "int64"))
    counts = R.logical_and(x >= low, x <= high)
    if dims.bounds(count * bins)[1] <= _MOST_COMPARISONS:
        return R.sum(cast(R.logical_and(R.equal(positions((bins, 1), 0), places), counts), "int32"), 1)
    return _added(target, C.filled((bins, 1), 0, "int64"), places, cast(counts, "int64"))
