"""Matrix products and reductions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zellige.graph import dims, types
from zellige.graph.nodes import Call
from zellige.graph.ops.registry import (
    Mismatch,
    axes_of,
    broadcast,
    call,
    common_dtype,
    floating,
    integer,
    integers,
    require_equal,
    rule,
    shaped,
    tensor,
)
from zellige.graph.types import StructInfo

__all__ = ["argmax", "linear", "matmul", "max", "mean", "min", "sum", "variance"]

Axis = int | Iterable[int] | None


def matmul(x1: Any, x2: Any, out_dtype: Any = None) -> Call:
    return call("matmul", x1, x2, out_dtype=types.dtype_name(out_dtype) or "void")


@rule("matmul")
def _matmul(x1: StructInfo, x2: StructInfo, out_dtype: str = "void") -> StructInfo:
    a, b = tensor(x1), tensor(x2)
    dtype = types.dtype_name(out_dtype) or common_dtype(a, b)
    if 0 in (a.ndim, b.ndim) or dtype == "bool":
        raise Mismatch("expected numeric tensors of at least one axis")
    if -1 in (a.ndim, b.ndim):
        return shaped(None, dtype)
    ndim = sorted((a.ndim, b.ndim, 2))[-1] - (a.ndim == 1) - (b.ndim == 1)
    if a.dims is None or b.dims is None:
        return shaped(None, dtype, ndim)
    require_equal(a.dims[-1], b.dims[-2 if b.ndim > 1 else 0], "the contracted dimensions")
    batch = broadcast(a.dims[:-2], b.dims[:-2]) if b.ndim > 2 else a.dims[:-2]
    shape = None if batch is None else batch + a.dims[-2:-1] + (b.dims[-1:] if b.ndim > 1 else ())
    return shaped(shape, dtype, ndim)


def linear(data: Any, weight: Any, bias: Any = None, out_dtype: Any = None) -> Call:
    """`data @ weight.T + bias`."""
    product = matmul(data, call("permute_dims", weight, axes=None), out_dtype)
    return product if bias is None else product + bias


def sum(x: Any, axis: Axis = None, keepdims: bool = False) -> Call:
    return call("sum", x, axis=integers(axis), keepdims=bool(keepdims))


def mean(x: Any, axis: Axis = None, keepdims: bool = False) -> Call:
    return call("mean", x, axis=integers(axis), keepdims=bool(keepdims))


def variance(x: Any, axis: Axis = None, keepdims: bool = False) -> Call:
    return call("variance", x, axis=integers(axis), keepdims=bool(keepdims))


def max(x: Any, axis: Axis = None, keepdims: bool = False) -> Call:
    return call("max", x, axis=integers(axis), keepdims=bool(keepdims))


def min(x: Any, axis: Axis = None, keepdims: bool = False) -> Call:
    return call("min", x, axis=integers(axis), keepdims=bool(keepdims))


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Call:
    return call("argmax", x, axis=None if axis is None else integer(axis), keepdims=bool(keepdims))


@rule("max", "min")
def _reduce(
    x: StructInfo, axis: tuple[int, ...] | None = None, keepdims: bool = False
) -> types.TensorStructInfo:
    source = tensor(x)
    if source.ndim < 0:
        return shaped(() if axis is None and not keepdims else None, source.dtype)
    reduced = axes_of(axis, source.ndim)
    if source.dims is None and len(reduced) < source.ndim:
        return shaped(None, source.dtype, source.ndim - len(reduced) * (not keepdims))
    shape = source.dims or (1,) * source.ndim
    return shaped(
        [1 if a in reduced else d for a, d in enumerate(shape) if keepdims or a not in reduced], source.dtype
    )


@rule("sum")
def _sum(x: StructInfo, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> StructInfo:
    if tensor(x).dtype == "bool":
        raise Mismatch("expected numbers, got bool; convert it with R.astype")
    return _reduce(x, axis, keepdims)


@rule("mean", "variance")
def _mean(x: StructInfo, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> StructInfo:
    return _reduce(floating(x), axis, keepdims)


@rule("argmax")
def _argmax(x: StructInfo, axis: int | None = None, keepdims: bool = False) -> StructInfo:
    shape = tensor(x).dims
    for position in () if shape is None else axes_of(integers(axis), len(shape)):
        if not dims.may_equal(dims.minimum(shape[position], 1), 1):  # type: ignore[index]
            raise Mismatch(f"axis {position} is empty, so no element is the greatest")
    return _reduce(x, integers(axis), keepdims).with_dtype("int64")
