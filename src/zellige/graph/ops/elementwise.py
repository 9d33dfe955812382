"""Operators that work element by element, with NumPy's broadcasting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from zellige import dtypes
from zellige.graph import dims, types
from zellige.graph.nodes import Call
from zellige.graph.ops import rules
from zellige.graph.ops.deferred import T, t
from zellige.graph.ops.registry import call, operator, typed
from zellige.graph.ops.rules import demand, shaped, tensor
from zellige.graph.types import PrimStructInfo, StructInfo, TensorStructInfo

Check = Callable[[StructInfo], TensorStructInfo]
Compute = Callable[..., Any]


class Scalar(NamedTuple):
    """The function of a `Map`, in the tile language.

    Its arguments are at least 32 bits wide if they are floats. Inside a kernel a narrow float is
    rounded only ahead of a step, and when it is stored.
    """

    compute: Callable[..., Any]
    is_costly: bool = False
    """Whether it is worth a kernel of its own not to compute it twice."""
    is_step: bool = False
    """Whether it is discontinuous, so that an unrounded argument could give quite another result."""
    is_accurate: bool = False
    """Whether fast maths leaves it within a few float32 roundings."""


SCALARS = {
    # Only lowerings apply these.
    "astype": Scalar(lambda x: x, is_step=True, is_accurate=True),
    "choose": Scalar(lambda condition, a, b: T.if_then_else(condition, a, b), is_accurate=True),
    "copy": Scalar(lambda x: x, is_accurate=True),
    "is_peak": Scalar(lambda x, peak: (x == peak) | (x != x), is_step=True),
    "reciprocal": Scalar(lambda x: 1 / x, is_accurate=True),
}


def _declare(name: str, rule: Any, reference: Any, compute: Any, **traits: Any) -> Callable[..., Any]:
    """As `operator`, for one that becomes a `Map` of `compute`. `traits` are a `Scalar`'s or an `Op`'s."""

    def lower(call: Call, *args: t.Tensor) -> t.Tensor:
        return t.apply(name, *args, dtype=call.struct_info.dtype, shape=call.struct_info.dims)

    scalar_traits = {key: traits.pop(key) for key in Scalar._fields if key in traits}
    SCALARS.setdefault(name, Scalar(compute, **scalar_traits))
    return operator(name, rule, reference, lower, **traits)


def unary(
    name: str, reference: Compute, compute: Compute, check: Check = rules.floating, **traits: Any
) -> Callable[[Any], Call]:
    """Declare an operator from its function in NumPy and in the tile language."""
    return _declare(name, check, reference, compute, **traits)(lambda x: call(name, x))


def _broadcast_all(dtype: str, *operands: TensorStructInfo) -> TensorStructInfo:
    first = operands[0]
    if all(x.dims is not None and x.dims in (first.dims, ()) for x in operands):
        return first.with_dtype(dtype)
    shape: types.Dims | None = ()
    for x in operands:
        shape = None if shape is None or x.dims is None else rules.broadcast(shape, x.dims)
    ranks = [x.ndim for x in operands]
    return shaped(shape, dtype, -1 if -1 in ranks else max(ranks))


def _whole(type_: StructInfo) -> TensorStructInfo:
    demand(not (x := tensor(type_)).dtype or "int" in x.dtype, f"expected integers, got {x.dtype}")
    return x


def _truth(type_: StructInfo) -> TensorStructInfo:
    demand((x := tensor(type_)).dtype in ("bool", ""), f"expected a bool tensor, got {x.dtype}")
    return x


def binary(
    name: str,
    reference: Compute,
    compute: Compute,
    check: Check = rules.number,
    dtype: str = "",
    **traits: Any,
) -> Callable[[Any, Any], Call]:
    """As `unary`, for two operands of one dtype. The result has theirs, or else `dtype`."""

    def rule(x1: StructInfo, x2: StructInfo) -> StructInfo:
        common = rules.common_dtype(a := check(x1), b := check(x2))
        return _broadcast_all(dtype or common, a, b)

    return _declare(name, rule, reference, compute, **traits)(lambda x1, x2: call(name, x1, x2))


_comparison = functools.partial(binary, check=tensor, dtype="bool", is_step=True)


def _numpy_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.is_float else T.truncdiv(a, b)


def _numpy_floor_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.floor(a / b) if a.dtype.kind == "f" else a // b


def _floor_divide(a: Any, b: Any) -> Any:
    return T.floor(a / b) if a.dtype.is_float else T.floordiv(a, b)


def _floor_mod(a: Any, b: Any) -> Any:
    if not a.dtype.is_float:
        return T.floormod(a, b)
    rest = T.fmod(a, b)
    return T.copysign(T.Select((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest), b)


def _extreme(is_max: bool) -> Callable[[Any, Any], Any]:
    def choose(a: Any, b: Any) -> Any:
        if a.dtype == "bool":
            return a | b if is_max else a & b
        wins = a > b if is_max else a < b
        return T.Select(wins | (a != a) if a.dtype.is_float else wins, a, b)

    return choose


def _power(base: Any, exponent: Any) -> Any:
    is_small = exponent.is_constant and exponent.value in (2, 3)
    return base ** int(exponent.value) if is_small else T.pow(base, exponent)


def numpy_erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def numpy_sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


add = binary("add", np.add, lambda a, b: a + b, is_commutative=True, is_accurate=True)
subtract = binary("subtract", np.subtract, lambda a, b: a - b, is_accurate=True)
multiply = binary("multiply", np.multiply, lambda a, b: a * b, is_commutative=True, is_accurate=True)
divide = binary("divide", _numpy_divide, _divide, is_accurate=True)
maximum = binary("maximum", np.maximum, _extreme(True), tensor, is_accurate=True)
minimum = binary("minimum", np.minimum, _extreme(False), tensor, is_accurate=True)
power = binary("power", np.power, _power, rules.floating, is_costly=True, is_accurate=True)
negative = unary("negative", np.negative, lambda x: -x, rules.number, is_accurate=True)
square = unary("square", np.square, lambda x: x * x, rules.number, is_accurate=True)
abs = unary("abs", np.abs, lambda x: T.abs(x), rules.number)

equal = _comparison("equal", np.equal, lambda a, b: a == b)
not_equal = _comparison("not_equal", np.not_equal, lambda a, b: a != b)
less = _comparison("less", np.less, lambda a, b: a < b)
less_equal = _comparison("less_equal", np.less_equal, lambda a, b: a <= b)
greater = _comparison("greater", np.greater, lambda a, b: a > b)
greater_equal = _comparison("greater_equal", np.greater_equal, lambda a, b: a >= b)
logical_and = binary("logical_and", np.logical_and, lambda a, b: a & b, _truth)
logical_or = binary("logical_or", np.logical_or, lambda a, b: a | b, _truth)
logical_xor = binary("logical_xor", np.logical_xor, lambda a, b: a != b, _truth)
logical_not = unary("logical_not", np.logical_not, lambda x: T.Not(x), _truth)

floor_divide = binary("floor_divide", _numpy_floor_divide, _floor_divide, is_step=True)
floor_mod = binary("floor_mod", np.mod, _floor_mod, is_step=True)
mod = binary("mod", np.fmod, lambda a, b: (T.fmod if a.dtype.is_float else T.truncmod)(a, b), is_step=True)
bitwise_and = binary("bitwise_and", np.bitwise_and, lambda a, b: T.bitwise_and(a, b), _whole)
bitwise_or = binary("bitwise_or", np.bitwise_or, lambda a, b: T.bitwise_or(a, b), _whole)
bitwise_xor = binary("bitwise_xor", np.bitwise_xor, lambda a, b: T.bitwise_xor(a, b), _whole)
left_shift = binary("left_shift", np.left_shift, lambda a, b: T.shift_left(a, b), _whole)
right_shift = binary("right_shift", np.right_shift, lambda a, b: T.shift_right(a, b), _whole)


def _named_alike(names: str, **traits: Any) -> list[Callable[[Any], Call]]:
    """Declare functions of floats that have one name here, in NumPy and in the tile language."""

    def declare(name: str) -> Callable[[Any], Call]:
        return unary(name, getattr(np, name), lambda x: getattr(T, name)(x), **traits)

    return list(map(declare, names.split()))


floor, ceil, round, trunc = _named_alike("floor ceil round trunc", is_step=True)
exp, sqrt = _named_alike("exp sqrt", is_costly=True, is_accurate=True)
expm1, log, log1p = _named_alike("expm1 log log1p", is_costly=True)
sin, cos, tan, asin, acos, atan = _named_alike("sin cos tan asin acos atan", is_costly=True)
sinh, cosh, tanh, asinh, acosh, atanh = _named_alike("sinh cosh tanh asinh acosh atanh", is_costly=True)
rsqrt = unary("rsqrt", lambda x: 1 / np.sqrt(x), lambda x: T.rsqrt(x), is_costly=True, is_accurate=True)
erf = unary("erf", numpy_erf, lambda x: T.erf(x), is_costly=True, is_accurate=True)
sigmoid = unary("sigmoid", numpy_sigmoid, lambda x: 1 / (1 + T.exp(-x)), is_costly=True, is_accurate=True)


def _where_type(condition: StructInfo, x1: StructInfo, x2: StructInfo) -> StructInfo:
    return _broadcast_all(rules.common_dtype(a := tensor(x1), b := tensor(x2)), _truth(condition), a, b)


@_declare("where", _where_type, np.where, lambda *args: T.Select(*args), is_accurate=True)
def where(condition: Any, x1: Any, x2: Any) -> Call:
    return call("where", condition, x1, x2)


# Every result is converted to its type's dtype, so nothing else is left to do.
@typed("astype", reference=lambda x, dtype: x, lower=lambda call, x: x)
def astype(x: rules.Tensor, dtype: Any) -> StructInfo:
    demand(types.dtype_name(dtype), "the dtype must be given")
    return x.with_dtype(dtype)


def _lower_clip(call: Call, x: t.Tensor, low: Any, high: Any) -> t.Tensor:
    dtype = dtypes.parse(x.dtype)
    for name, limit in ("maximum", low), ("minimum", high):
        if isinstance(limit, dims.Symbolic) and dtype.is_integer and dtype.bits < 64:
            limit = dims.maximum(dims.minimum(limit, dtype.highest), dtype.lowest)
        x = t.apply(name, x, limit)
    return x


@typed("clip", np.clip, _lower_clip)
def clip(x: rules.Value, min: rules.Value, max: rules.Value) -> StructInfo:
    are_numbers = type(min) is type(max) is PrimStructInfo
    demand(are_numbers, "the limits must be numbers; for tensors use R.minimum and R.maximum")
    return rules.number(x)
