"""Tensors that are known while a model is imported: constants, and the sizes that its nodes compute.

ONNX has no symbols, so a model asks for a `Shape` and does arithmetic on that tensor. Here such a tensor is
an array of dimensions, and the operators' own references move its elements.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from zellige.graph import dims, reference, types
from zellige.graph import ops as R
from zellige.graph.dims import Dim
from zellige.graph.module import IRModule
from zellige.graph.nodes import Call, Constant, Expr, ShapeExpr, Var
from zellige.graph.ops import composing as c
from zellige.graph.ops.registry import op_name

_MOST_NEW_ELEMENTS, _MOST_SIZES = 1024, 64


class _Unknown(Exception):
    """The value depends on the data, or is not worth computing now."""


def _decided(holds: Callable[[int, int], bool]) -> Callable[[Dim, Dim], bool]:
    def decide(a: Dim, b: Dim) -> bool:
        low, high = dims.bounds(a - b)
        if len({holds(n, 0) for n in (low, min(max(low, 0), high), high)}) > 1:
            raise _Unknown
        return holds(low, 0)

    return decide


def _quotient(a: Dim, b: Dim) -> Dim:
    """Towards zero."""
    if dims.bounds(b)[0] < 0:
        raise _Unknown
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **dict(add=operator.add, subtract=operator.sub, multiply=operator.mul, negative=operator.neg),
    **dict(divide=_quotient, floor_mod=operator.mod, mod=lambda a, b: a - _quotient(a, b) * b),
    "floor_divide": operator.floordiv,
    **dict(maximum=dims.maximum, minimum=dims.minimum, abs=lambda a: dims.maximum(a, -a)),
    **dict.fromkeys(("astype", "floor", "ceil"), lambda a: a),
    **dict(equal=_decided(operator.eq), less=_decided(operator.lt), less_equal=_decided(operator.le)),
    **dict(greater=_decided(operator.gt), greater_equal=_decided(operator.ge)),
    "where": lambda condition, a, b: a if condition else b,
}
_MOVES = "broadcast_to concat expand_dims permute_dims reshape split squeeze strided_slice take".split()  # noqa: SIM905


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _has_symbols(value: Any) -> bool:
    return any(isinstance(x, dims.Symbolic) or getattr(x, "dtype", "") == object for x in _leaves(value))  # noqa: E721


def _whole(number: Any) -> Dim:
    if isinstance(number, float) and not number.is_integer():
        raise _Unknown
    return int(number) if isinstance(number, float) else number


def _settled(result: Any, dtype: str) -> Any:
    """Numbers again, if no symbol is left."""
    if isinstance(result, tuple):
        return tuple(_settled(item, dtype) for item in result)
    array = np.asarray(result, object)
    if not _has_symbols(tuple(array.flat)):
        return array.astype(dtype)
    if dtype not in ("int32", "int64", "float32", "float64") or array.size > _MOST_SIZES:
        raise _Unknown
    return array


class _Folder(reference.Reference):
    def value(self, expr: Any, environment: Any) -> Any:
        if isinstance(expr, Var):
            raise _Unknown
        if expr not in environment:
            environment[expr] = expr.dims if isinstance(expr, ShapeExpr) else super().value(expr, environment)
        return environment[expr]

    def operator(self, call: Call, environment: Any) -> Any:
        args, name = tuple(self.value(arg, environment) for arg in call.args), op_name(call)
        results = getattr(call.struct_info, "fields", [call.struct_info])
        if _has_symbols((*(each.dims for each in results), *call.attrs.values())):
            raise _Unknown
        size, dtype = sum(math.prod(each.dims) for each in results), results[0].dtype
        if size > _MOST_NEW_ELEMENTS + sum(map(np.size, _leaves(args))):
            raise _Unknown
        if name == "shape_to_tensor":
            return _settled(list(args[0]), dtype)
        if not _has_symbols(args):
            return super().operator(call, environment)
        if name == "arange":
            return _settled([args[0] + n * args[2] for n in range(results[0].dims[0])], dtype)
        if name == "prod" or name == "sum":
            return _settled(getattr(np, name)(args[0], **call.attrs), dtype)
        if name in _MOVES and not _has_symbols(args[1:]):
            return _settled(call.op.reference(*args, **call.attrs), dtype)
        if name not in _ON_SIZES or (name == "divide" and types.is_float(dtype)):
            raise _Unknown
        function = np.frompyfunc(lambda *each: _ON_SIZES[name](*map(_whole, each)), len(args), 1)
        return _settled(function(*args), dtype)


def known(expr: Expr) -> np.ndarray | None:
    """The elements, as numbers or as dimensions, unless they depend on the data."""
    try:
        return _Folder(IRModule()).value(expr, {})
    except _Unknown:
        return None


def folded(expr: Expr) -> Expr | None:
    """The simplest expression for a known tensor."""
    if isinstance(expr, Constant) or (array := known(expr)) is None:
        return expr if isinstance(expr, Constant) else None
    if not _has_symbols(array):
        return Constant(array, copy=False)
    return c.like(c.reshape(R.shape_to_tensor(ShapeExpr(map(_whole, array.flat))), array.shape), expr)
