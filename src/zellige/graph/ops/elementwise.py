"""Operators that work element by element, with NumPy's broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zellige.graph import types
from zellige.graph.nodes import Call
from zellige.graph.ops.registry import Mismatch, broadcast, call, common_dtype, floating, rule, shaped, tensor
from zellige.graph.types import PrimStructInfo, StructInfo, TensorStructInfo

__all__ = [
    "abs", "acos", "add", "asin", "astype", "atan", "bitwise_and", "bitwise_or", "bitwise_xor", "ceil",
    "clip", "cos", "cosh", "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "floor_mod",
    "greater", "greater_equal", "less", "less_equal", "log", "log1p", "logical_and", "logical_not",
    "logical_or", "maximum", "minimum", "multiply", "negative", "not_equal", "power", "round", "rsqrt",
    "sigmoid", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip


def broadcast_all(dtype: str, *operands: TensorStructInfo) -> TensorStructInfo:
    first = operands[0]
    if all(x.dims is not None and x.dims in (first.dims, ()) for x in operands):
        return first.with_dtype(dtype)
    shape: types.Dims | None = ()
    for x in operands:
        shape = None if shape is None or x.dims is None else broadcast(shape, x.dims)
    ranks = [x.ndim for x in operands]
    return shaped(shape, dtype, -1 if -1 in ranks else max(ranks))


def _number(type_: StructInfo) -> TensorStructInfo:
    if tensor(type_).dtype == "bool":
        raise Mismatch("expected numbers, got bool; convert it with R.astype")
    return tensor(type_)


def _whole(type_: StructInfo) -> TensorStructInfo:
    if tensor(type_).dtype and "int" not in tensor(type_).dtype:
        raise Mismatch(f"expected integers, got {tensor(type_).dtype}")
    return tensor(type_)


def _truth(type_: StructInfo) -> TensorStructInfo:
    if tensor(type_).dtype not in ("bool", ""):
        raise Mismatch(f"expected a bool tensor, got {tensor(type_).dtype}")
    return tensor(type_)


Check = Callable[[StructInfo], TensorStructInfo]


def unary(name: str, check: Check = floating) -> Callable[[Any], Call]:
    def build(x: Any) -> Call:
        return call(name, x)

    rule(name)(check)
    build.__name__ = build.__qualname__ = name
    return build


def binary(name: str, check: Check = _number, result_dtype: str = "") -> Callable[[Any, Any], Call]:
    @rule(name)
    def infer(x1: StructInfo, x2: StructInfo) -> StructInfo:
        a, b = check(x1), check(x2)
        dtype = common_dtype(a, b)
        return broadcast_all(result_dtype or dtype, a, b)

    def build(x1: Any, x2: Any) -> Call:
        return call(name, x1, x2)

    build.__name__ = build.__qualname__ = name
    return build


add, subtract, multiply, divide = map(binary, ("add", "subtract", "multiply", "divide"))
maximum, minimum, power = binary("maximum", tensor), binary("minimum", tensor), binary("power", floating)
logical_and, logical_or = binary("logical_and", _truth), binary("logical_or", _truth)
equal, not_equal, less, less_equal, greater, greater_equal = (
    binary(name, tensor, "bool")
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
)
negative, abs, square = (unary(name, _number) for name in ("negative", "abs", "square"))
exp, log, sqrt, rsqrt, tanh, sigmoid = map(unary, ("exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid"))
erf, sin, cos, floor, ceil, round = map(unary, ("erf", "sin", "cos", "floor", "ceil", "round"))
expm1, log1p, tan, asin, acos, atan = map(unary, ("expm1", "log1p", "tan", "asin", "acos", "atan"))
sinh, cosh, trunc = map(unary, ("sinh", "cosh", "trunc"))
floor_divide, floor_mod = binary("floor_divide", _whole), binary("floor_mod", _whole)
bitwise_and, bitwise_or, bitwise_xor = (binary(f"bitwise_{name}", _whole) for name in ("and", "or", "xor"))
logical_not = unary("logical_not", _truth)


def where(condition: Any, x1: Any, x2: Any) -> Call:
    return call("where", condition, x1, x2)


@rule("where")
def _where(condition: StructInfo, x1: StructInfo, x2: StructInfo) -> StructInfo:
    a, b = tensor(x1), tensor(x2)
    return broadcast_all(common_dtype(a, b), _truth(condition), a, b)


def astype(x: Any, dtype: Any) -> Call:
    return call("astype", x, dtype=types.dtype_name(dtype))


@rule("astype")
def _astype(x: StructInfo, dtype: str) -> StructInfo:
    if not dtype:
        raise Mismatch("the dtype must be given")
    return tensor(x).with_dtype(dtype)


def clip(x: Any, min: Any, max: Any) -> Call:
    return call("clip", x, min, max)


@rule("clip")
def _clip(x: StructInfo, low: StructInfo, high: StructInfo) -> StructInfo:
    if not isinstance(low, PrimStructInfo) or not isinstance(high, PrimStructInfo):
        raise Mismatch("the limits must be numbers; for tensors use R.minimum and R.maximum")
    return _number(x)
