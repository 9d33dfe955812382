"""Operators that go through an axis in order: running sums and products, sorting and top-k."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zellige.graph import dims, types
from zellige.graph.nodes import Call, Expr
from zellige.graph.ops import composing as c
from zellige.graph.ops import rules
from zellige.graph.ops.composing import composite, dtype_of, shape_of
from zellige.graph.ops.deferred import row_kernels, sorting, t
from zellige.graph.ops.registry import typed


def _as_rows(x: Expr, axis: int) -> tuple[Expr, Callable[[Expr], Expr]]:
    """A matrix with `axis` along its rows, and the function that undoes this."""
    x = c.swap(x, c.axis_in(x, axis), -1)
    *outer, length = shape_of(x)
    rows = c.reshape(x, (dims.product(outer), length))
    return rows, lambda y: c.swap(c.reshape(y, (*outer, shape_of(y)[1])), axis, -1)


def _lower_scan(call: Call, x: Any) -> Any:
    program = row_kernels.scan(x.dtype, call.attrs.is_product, dims.bounds(x.shape[1])[1])
    return t.call_kernel(program, (x, None), [(x.shape, x.dtype)])[0]


def _numpy_scan(x: np.ndarray, is_product: bool) -> np.ndarray:
    return (np.cumprod if is_product else np.cumsum)(x, 1, np.float64 if x.dtype.kind == "f" else x.dtype)


@typed("scan_rows", _numpy_scan, _lower_scan)
def _scan_rows(x: rules.Tensor, is_product: bool) -> types.StructInfo:
    return x


def _declare_scan(name: str, is_product: bool) -> Callable[..., Call]:
    @composite(name)
    def scan(data: Any, axis: int | None = None, dtype: Any = None, exclusive: bool = False) -> Expr:
        dtype = types.dtype_name(dtype) or dtype_of(data)
        x = c.cast(c.cast(data, dtype), types.widened(dtype) if types.is_float(dtype) else "int64")
        rows, restore = _as_rows(c.flattened(x) if axis is None else x, axis or 0)
        rows = c.padded(c.padded(rows, 1, 1, 0, int(is_product)), 1, 0, -1, 0) if exclusive else rows
        return c.cast(restore(_scan_rows(rows, is_product)), dtype)

    return scan


cumsum, cumprod = _declare_scan("cumsum", False), _declare_scan("cumprod", True)


@composite("prod", spell=lambda attrs: {**attrs, "axis": rules.integers(attrs["axis"])})
def prod(x: Any, axis: Any = None, keepdims: bool = False) -> Expr:
    axes, y = rules.axes_of(axis, len(shape_of(x))), c.wide(x)
    for each in axes:
        y = c.window(cumprod(c.padded(y, each, 1, 0, 1), each), each, shape_of(x)[each], 1)
    return c.like(c.reshape(y, [n for a, n in enumerate(shape_of(y)) if keepdims or a not in axes]), x)


def _numpy_sort(x: np.ndarray, descending: bool, most: int | None) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(x[:, ::-1] if descending else x, kind="stable")
    order = (x.shape[1] - 1 - order[:, ::-1] if descending else order)[:, :most]
    return np.take_along_axis(x, order, 1), order


def _lower_sort(call: Call, x: Any) -> Any:
    length, shape = x.shape[1], call.struct_info.fields[0].dims
    constants = x.dtype, call.attrs.descending, dims.bounds(length)[1], call.attrs.most
    results = (shape, x.dtype), (shape, "int64", (0, length - 1))
    return t.call_kernel(t.Tailored(sorting.sort_rows, 0, constants), (x, None, None), results)


@typed("sort_rows", _numpy_sort, _lower_sort)
def _sort_rows(x: rules.Value, descending: bool, most: int | None) -> types.StructInfo:
    """The first `most` of each sorted row, and where they were. It is stable, and NaN is greatest."""
    rows, length = rules.number(x).dims or ()
    shape = rows, length if most is None else dims.minimum(length, most)
    return types.TupleStructInfo([rules.shaped(shape, dtype) for dtype in (x.dtype, "int64")])


def _first_in_order(x: Expr, axis: int, descending: bool, count: Any, dtype: str) -> tuple[Expr, Expr]:
    rows, restore = _as_rows(c.wide(x), axis)
    found = _sort_rows(rows, descending, count if isinstance(count, int) else None)
    count = shape_of(rows)[1] if count is None else count
    values, order = (restore(c.window(y, 1, 0, count)) for y in found)
    return c.like(values, x), c.cast(order, dtype)


@composite("sort")
def sort(x: Any, axis: int = -1, descending: bool = False) -> Expr:
    return _first_in_order(x, axis, descending, None, "int64")[0]


@composite("argsort")
def argsort(data: Any, axis: int = -1, descending: bool = False, dtype: Any = "int32") -> Expr:
    return _first_in_order(data, axis, descending, None, dtype)[1]


@composite("topk")
def topk(
    data: Any, k: Any = 1, axis: int = -1, ret_type: str = "both", largest: bool = True, dtype: Any = "int32"
) -> Any:
    """The `k` first in order, or all for a negative `k`. `ret_type` is "values", "indices" or "both"."""
    values, order = _first_in_order(data, axis, largest, None if dims.bounds(k)[1] < 0 else k, dtype)
    rules.demand(ret_type in ("values", "indices", "both"), f"there is no ret_type {ret_type!r}")
    return {"values": values, "indices": order, "both": (values, order)}[ret_type]
