"""Converters of the operators that work element by element, with torch's rules of promotion."""

import math
from collections.abc import Callable
from typing import Any

import torch

from zellige import dtypes
from zellige.graph import ops as R
from zellige.graph import types
from zellige.graph.aten import conversions
from zellige.graph.aten.conversions import CONVERTERS, Output, cast, converts, dtype_of, require, truth
from zellige.graph.aten.program import Value
from zellige.graph.nodes import Constant, Expr, const

_SAME_NAMES = "abs acos asin atan cos cosh erf exp expm1 log log1p rsqrt sigmoid sin sinh sqrt tan tanh"
_COMPARISONS = dict(eq=R.equal, ne=R.not_equal, lt=R.less, le=R.less_equal, gt=R.greater, ge=R.greater_equal)
_MEAN = 1
_LEAST_LOGARITHM = -100


def _working_dtype(dtype: str, *operands: Any) -> str:
    """Torch does not round a number, or a wider tensor of rank 0, to a narrow float before it is used."""
    if types.widened(dtype) == dtype:
        return dtype

    def is_exact(x: Any) -> bool:
        if isinstance(x, Expr):
            return dtype_of(x) == dtype or not types.is_float(dtype_of(x))
        return isinstance(x, int | float) and float(const(x, dtype).array) == x

    return dtype if all(map(is_exact, operands)) else "float32"


def _promoted(target: Output, *operands: Any) -> list[Expr]:
    dtype = _working_dtype(target.dtype, *operands)
    return [cast(x, dtype) for x in operands]


def _unary(function: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    return lambda target, x: function(cast(x, target.dtype))


def _binary(function: Callable[[Expr, Expr], Expr], on_truths: Any = None) -> Callable[..., Expr]:
    def convert(target: Output, a: Any, b: Any) -> Expr:
        return (on_truths or function if target.dtype == "bool" else function)(*_promoted(target, a, b))

    return convert


def _comparison(function: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    def convert(target: Output, a: Any, b: Any) -> Expr:
        stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0}
        given = target.node.args
        examples = [x.example if isinstance(x, Value) else stand_ins.get(type(x), x) for x in given]
        dtype = conversions.dtype_name(torch.result_type(*examples))
        dtype = "uint8" if dtype == "bool" else dtype
        return function(cast(a, dtype), cast(b, dtype))

    return convert


def _rounding(function: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    return lambda target, x: function(x) if types.is_float(target.dtype) else x


for _name in _SAME_NAMES.split():
    converts(_name)(_unary(getattr(R, _name)))
for _name in ("ceil", "floor", "round", "trunc"):
    converts(_name)(_rounding(getattr(R, _name)))
for _name, _function in _COMPARISONS.items():
    converts(f"{_name}.Tensor", f"{_name}.Scalar")(_comparison(_function))
for _name, _function in {"and": R.logical_and, "or": R.logical_or, "xor": R.not_equal}.items():
    _convert = _binary(getattr(R, f"bitwise_{_name}"), _function)
    converts(f"bitwise_{_name}.Tensor", f"bitwise_{_name}.Scalar")(_convert)
    converts(f"logical_{_name}")(lambda target, a, b, function=_function: function(truth(a), truth(b)))
for _name, _side in (("__lshift__", "left"), ("__rshift__", "right")):
    _forms = f"bitwise_{_side}_shift.Tensor", f"bitwise_{_side}_shift.Tensor_Scalar"
    converts(f"{_name}.Tensor", f"{_name}.Scalar", *_forms)(_binary(getattr(R, f"{_side}_shift")))

converts("neg")(_unary(R.negative))
converts("relu")(_unary(R.nn.relu))
converts("silu")(_unary(R.nn.silu))
converts("reciprocal")(_unary(lambda x: cast(1, dtype_of(x)) / x))
converts("logical_not")(lambda target, x: R.logical_not(truth(x)))
converts("isnan")(lambda target, x: R.isnan(x))
converts("bitwise_not")(_unary(R.bitwise_not))
converts("mul.Tensor", "mul.Scalar")(_binary(R.multiply, R.logical_and))
converts("div.Tensor", "div.Scalar")(_binary(R.divide))
converts("maximum", "clamp_min", "clamp_min.Tensor")(_binary(R.maximum))
converts("minimum", "clamp_max", "clamp_max.Tensor")(_binary(R.minimum))


@converts("isinf")
def _isinf(target: Output, x: Expr) -> Expr:
    require(types.is_float(dtype_of(x)), "it takes integers")
    return R.equal(R.abs(x), cast(math.inf, dtype_of(x)))


@converts("sign", "sgn")
def _sign(target: Output, x: Expr) -> Expr:
    zero = cast(0, dtype_of(x))
    return cast(x > zero, target.dtype) - cast(x < zero, target.dtype)


@converts("gelu")
def _gelu(target: Output, x: Expr, approximate: str = "none") -> Expr:
    return R.nn.gelu(x) if approximate == "none" else R.nn.gelu_tanh(x)


@converts("add.Tensor", "add.Scalar")
def _add(target: Output, a: Any, b: Any, alpha: Any = 1) -> Expr:
    a, b, factor = _promoted(target, a, b, alpha)
    b = b if alpha == 1 else b * factor
    for table, rows in ((a, b), (b, a)):
        if (sparse := target.shared.get(("added to", id(rows)))) and table.struct_info == rows.struct_info:
            return sparse[1](table)
    return R.logical_or(a, b) if target.dtype == "bool" else a + b


@converts("sub.Tensor", "sub.Scalar")
def _subtract(target: Output, a: Any, b: Any, alpha: Any = 1) -> Expr:
    a, b, factor = _promoted(target, a, b, alpha)
    return a - (b if alpha == 1 else b * factor)


converts("rsub.Tensor", "rsub.Scalar")(lambda target, a, b, alpha=1: _subtract(target, b, a, alpha))


def _whole_division(target: Output, function: Callable[[Expr, Expr], Expr], a: Any, b: Any) -> Expr:
    # Torch raises on a division by zero, and on floats these have rounding rules of their own.
    require(not types.is_float(target.dtype), "it divides floats with rounding")
    b = b.array.item() if isinstance(b, Constant) and not b.array.ndim else b  # `vmap` wraps numbers.
    require(isinstance(b, int) and b > 0, "its divisor may be zero")
    return function(*_promoted(target, a, b))


@converts("div.Tensor_mode", "div.Scalar_mode")
def _divide(target: Output, a: Any, b: Any, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return R.divide(*_promoted(target, a, b))
    return _whole_division(target, R.floor_divide if rounding_mode == "floor" else R.divide, a, b)


converts("floor_divide", "floor_divide.Scalar")(lambda target, a, b: _divide(target, a, b, "floor"))
converts("remainder.Scalar")(lambda target, a, b: _whole_division(target, R.floor_mod, a, b))


@converts("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(target: Output, base: Any, exponent: Any) -> Expr:
    x, y = _promoted(target, base, exponent)
    if not types.is_float(target.dtype) and type(exponent) is int and exponent == 2:
        return x * x
    if isinstance(exponent, int | float) and exponent in (0.5, -0.5, 1, -1, -2):
        require(types.is_float(target.dtype), "it raises integers to a power")
        root = {0.5: R.sqrt, -0.5: R.rsqrt, -2: R.square}.get(exponent, lambda same: same)(x)
        return cast(1, dtype_of(x)) / root if exponent in (-1, -2) else root
    return R.power(x, y)


converts("exp2")(lambda target, x: _power(target, 2.0, x))


@converts("clamp", "clamp.Tensor", "hardtanh")
def _clamp(target: Output, x: Expr, *limits: Any) -> Expr:
    defaults = (-1, 1) if target.node.op is torch.ops.aten.hardtanh.default else (None, None)
    x = cast(x, target.dtype)
    for function, limit in zip((R.maximum, R.minimum), (*limits, *defaults[len(limits) :]), strict=True):
        x = x if limit is None else function(x, cast(limit, target.dtype))
    return x


@converts("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def _where(target: Output, condition: Expr, a: Any, b: Any) -> Expr:
    return R.where(truth(condition), cast(a, target.dtype), cast(b, target.dtype))


@converts("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(target: Output, x: Expr, mask: Expr, value: Any) -> Expr:
    if type(given := target.node.args[2]) is Value:
        dtype, wanted = target.node.args[0].example.dtype, dtypes.parse(target.dtype)
        is_small = isinstance(value, Constant) and wanted.lowest <= value.array.item() <= wanted.highest
        is_wide = wanted.is_float and wanted.bits >= 32
        fits = is_small or is_wide or torch.promote_types(given.example.dtype, dtype) == dtype
        require(fits, "its value may overflow")
    return _where(target, mask, value, x)


@converts("binary_cross_entropy")
def _binary_cross_entropy(
    target: Output, x: Expr, label: Expr, weight: Expr | None = None, reduction: int = _MEAN
) -> Expr:
    wide = types.widened(target.dtype)
    x, label, zero, one, floor = (cast(each, wide) for each in (x, label, 0, 1, _LEAST_LOGARITHM))
    is_valid = R.logical_and(R.minimum(x, label) >= zero, R.maximum(x, label) <= one)
    # As an index, 0 is the only valid one. Adding it keeps the check in the graph.
    flag = cast(R.logical_not(is_valid), "int64")
    x += cast(R.check_indices(flag, 1, message="a probability is not between 0 and 1"), wide)
    loss = (label - one) * R.maximum(R.log1p(-x), floor) - label * R.maximum(R.log(x), floor)
    loss = loss if weight is None else loss * cast(weight, wide)
    return (R.mean if reduction == _MEAN else R.sum)(loss) if reduction else loss


@converts("_to_copy", "clone", "alias", "detach", "lift_fresh_copy")
def _same_elements(target: Output, x: Any, **layout: Any) -> Expr:
    require(not layout.get("pin_memory"), "it pins memory")
    x = x if isinstance(x, Expr) else cast(x, target.dtype)  # vmap converts plain numbers too.
    return truth(x) if target.dtype == "bool" else x


CONVERTERS[torch.ops.prims.convert_element_type.default] = lambda target, x, dtype: _same_elements(target, x)


@converts("copy")
def _copy(target: Output, x: Expr, source: Expr, non_blocking: bool = False) -> Expr:
    return conversions.broadcast(_same_elements(target, source), target.shape)
