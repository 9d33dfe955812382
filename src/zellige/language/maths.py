"""Scalar functions. Integers become float32 where a function needs a float."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Sequence
from typing import Any

from zellige import dtypes
from zellige.errors import DTypeError, UnsupportedError
from zellige.ir import Expr, Op, arith, build
from zellige.language import scalars, types, values
from zellige.language.unknown import Traced
from zellige.language.values import Integer, Number, Value

_HUGE = 2.0**28
"""From here on, adding 1 to a square changes nothing, even in float64."""


def _apply(name: str, *args: Any) -> Value:
    return Value(scalars.float_operation(name, *map(values.operand, args)))


def _binary(name: str, a: Any, b: Any) -> Any:
    result = Value(scalars.binary(name, values.operand(a), values.operand(b)))
    return result.value if type(a) is int and type(b) is int else result


def _to_whole(name: str, x: Number) -> Any:
    return _apply(name, x) if values.scalar(x).dtype.is_float else x


def _in_float32(x: Number) -> tuple[Value, Any]:
    """`x` as a float of at least 32 bits, and the dtype that a result should have."""
    number = scalars.as_float(values.operand(x))
    return Value(scalars.convert(number, scalars.promote(number.dtype, dtypes.float32))), number.dtype


def _rounded(x: Value, dtype: Any) -> Value:
    return Value(scalars.convert(x.scalar, dtype))


def cast(value: Number, dtype: Any, round: str | None = None, sat: bool = True, rbits: Any = None) -> Value:
    """`value` as `dtype`. Floats round to nearest even; `round="rs"` rounds by the random bits `rbits`."""
    if (vector := types.vector_type(dtype)) is not None and round is None and sat:
        return vector(value)
    plain = dtypes.parse(dtype)
    if round == "rs":
        return _round_stochastically(value, plain, rbits)
    if round not in (None, "", "rn") or not sat:
        raise UnsupportedError(
            f"T.cast does not take round={round!r}, sat={sat}", hint='use round="rn" or "rs"'
        )
    return Value(scalars.cast(values.operand(value), plain))


def Cast(dtype: Any, value: Number) -> Value:
    """`T.cast` with the dtype first."""
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Value:
    """The bits of `value`, read as another dtype of the same width. The dtype may also come first."""
    if isinstance(dtype, str) and dtype == "handle":
        return value  # TVM's placeholder for a pointer that is never used.
    if not isinstance(value, Traced) and not values.is_scalar(value):
        value, dtype = dtype, value
    if types.vector_type(dtype) or (isinstance(value, Traced) and not isinstance(value, Value)):
        from zellige.language import vectors

        return vectors.reinterpret(value, dtype)
    source, target = values.scalar(value).expr, dtypes.parse(dtype)
    if source.dtype.bytes != target.bytes or "bool" in (source.dtype, target):
        raise DTypeError(
            f"T.reinterpret cannot read the {source.dtype.bits} bits of a {source.dtype} as {target}",
            hint="T.view reads a whole buffer at another width",
        )
    return values.from_expr(build.reinterpret(source, target))


def infinity(dtype: Any) -> Value:
    """Positive infinity in a float type that has it."""
    plain = dtypes.parse(dtype)
    if plain == dtypes.float8_e5m2:
        return reinterpret(cast(0x7C, dtypes.uint8), plain)
    if not plain.is_float or plain.bits <= 8:
        raise DTypeError(f"T.infinity: {plain} has no infinity", hint="use T.max_value")
    return cast(math.inf, plain)


def max_value(dtype: Any) -> Value:
    """The greatest finite value of a dtype."""
    return cast(dtypes.parse(dtype).highest, dtype)


def min_value(dtype: Any) -> Value:
    """The least finite value of a dtype."""
    return cast(dtypes.parse(dtype).lowest, dtype)


def if_then_else(condition: Any, then: Number, otherwise: Number) -> Any:
    """`then` if `condition` holds, else `otherwise`. Only the chosen side is evaluated."""
    holds = values.to_condition(condition)
    result = Value(scalars.select(holds, values.operand(then), values.operand(otherwise)))
    return result.value if all(isinstance(arg, int) for arg in (condition, then, otherwise)) else result


def min(a: Number, b: Number, *more: Number) -> Any:
    """The least operand. NaN is ignored."""
    return functools.reduce(functools.partial(_binary, "min"), (b, *more), a)


def max(a: Number, b: Number, *more: Number) -> Any:
    """The greatest operand. NaN is ignored."""
    return functools.reduce(functools.partial(_binary, "max"), (b, *more), a)


def clamp(x: Number, min_val: Number, max_val: Number) -> Any:
    """`x`, held between two bounds."""
    return min(max(x, min_val), max_val)


def abs(x: Number) -> Any:
    """The magnitude of `x`."""
    return builtins.abs(x if isinstance(x, int) else Value(values.scalar(x)))


def ceildiv(a: Integer, b: Integer) -> Any:
    """`a / b`, rounded up."""
    divisor = values.to_index(b, "the divisor of T.ceildiv")
    dividend = values.to_index(a, "the dividend of T.ceildiv")
    total = a + (b - 1) if divisor.lo >= 0 else -a
    exact = arith.add(dividend, divisor, -1) if divisor.lo >= 0 else arith.mul(dividend, -1)
    if isinstance(total, Value) and total.scalar.is_data and not build.fits(exact, total.dtype):
        return floordiv(a, b) + (floormod(a, b) != 0)
    return floordiv(total, b) if divisor.lo >= 0 else -floordiv(total, b)


def align_up(x: Integer, multiple: Integer) -> Any:
    """The least multiple of `multiple` that is not below `x`."""
    return ceildiv(x, multiple) * multiple


def floordiv(a: Integer, b: Integer) -> Any:
    """`a // b`: the quotient rounded down."""
    return _binary("floordiv", a, b)


def floormod(a: Integer, b: Integer) -> Any:
    """`a % b`: the remainder with the sign of `b`."""
    return _binary("floormod", a, b)


def truncdiv(a: Integer, b: Integer) -> Any:
    """The quotient rounded towards zero, as in C."""
    return _binary("truncdiv", a, b)


def truncmod(a: Number, b: Number) -> Any:
    """The remainder with the sign of `a`, as in C."""
    return _binary("truncmod", a, b)


def fmod(a: Number, b: Number) -> Value:
    """The float remainder with the sign of `a`."""
    return _apply("truncmod", a, b)


def pow(base: Number, exponent: Number) -> Value:
    """`base ** exponent`."""
    if type(base) is int and type(exponent) is int and 0 <= exponent <= 64:
        return Value(values.scalar(base**exponent))
    return values.power(Value(values.scalar(base)) if isinstance(base, float) else base, exponent)


def sigmoid(x: Number) -> Value:
    """`1 / (1 + exp(-x))`."""
    wide, dtype = _in_float32(x)
    return _rounded(1 / (1 + exp(-wide)), dtype)


def round(x: Number, rounding_mode: str = "ties-to-even") -> Any:
    """The nearest whole number, as a float. Ties go to even, or with "ties-away-from-zero" outwards."""
    if rounding_mode == "ties-to-even" or not values.scalar(x).dtype.is_float:
        return _to_whole("round", x)
    if rounding_mode != "ties-away-from-zero":
        raise UnsupportedError(f"T.round has no rounding mode {rounding_mode!r}")
    whole = trunc(x)
    return if_then_else(abs(x - whole) >= 0.5, whole + copysign(1, whole), whole)


def floor(x: Number) -> Any:
    """The greatest whole number that is not above `x`, as a float."""
    return _to_whole("floor", x)


def ceil(x: Number) -> Any:
    """The least whole number that is not below `x`, as a float."""
    return _to_whole("ceil", x)


def trunc(x: Number) -> Any:
    """`x` without its fraction, as a float."""
    return _to_whole("trunc", x)


def isnan(x: Number) -> Value:
    """Whether `x` is NaN."""
    number = scalars.as_float(values.operand(x))
    return Value(scalars.compare("ne", number, number))


def isinf(x: Number) -> Value:
    """Whether `x` is an infinity."""
    return abs(_in_float32(x)[0]) == math.inf


def isfinite(x: Number) -> Value:
    """Whether `x` is neither NaN nor an infinity."""
    return abs(_in_float32(x)[0]) < math.inf


def _rounded_alone(name: str, rounding_mode: str, *args: Number) -> Value:
    if rounding_mode != "rn":
        raise UnsupportedError(f"the rounding mode {rounding_mode!r} is not supported", hint='use "rn"')
    return _apply(name, *args)


def ieee_add(x: Number, y: Number, rounding_mode: str = "rn") -> Value:
    """`x + y`, never fused with a multiplication."""
    return _rounded_alone("ieee_add", rounding_mode, x, y)


def ieee_sub(x: Number, y: Number, rounding_mode: str = "rn") -> Value:
    """`x - y`, never fused with a multiplication."""
    return _rounded_alone("ieee_sub", rounding_mode, x, y)


def ieee_mul(x: Number, y: Number, rounding_mode: str = "rn") -> Value:
    """`x * y`, never fused with an addition."""
    return _rounded_alone("ieee_mul", rounding_mode, x, y)


def ieee_fmaf(x: Number, y: Number, z: Number, rounding_mode: str = "rn") -> Value:
    """`x * y + z`, rounded once."""
    return _rounded_alone("fma", rounding_mode, x, y, z)


def ieee_fdiv(x: Number, y: Number, rounding_mode: str = "rn") -> Value:
    """`x / y`, correctly rounded unless fast maths is on."""
    return _rounded_alone("div", rounding_mode, x, y)


def quick_div(x: Number, y: Number) -> Value:
    """`x / y` without a GPU's branch to its slow path.

    The last bit is off in rare cases. A float32 `y` outside 2**-126 to 2**126 may give infinity or zero.
    """

    def quotient(a: Expr, b: Expr) -> Expr:
        return Op("div", (a, b), a.dtype, attr="quick" if a.dtype == dtypes.float32 else None)

    return Value(scalars.on_floats(quotient, values.operand(x), values.operand(y)))


def ieee_frcp(x: Number, rounding_mode: str = "rn") -> Value:
    """`1 / x`, correctly rounded unless fast maths is on."""
    return _rounded_alone("div", rounding_mode, 1, x)


def ieee_fsqrt(x: Number, rounding_mode: str = "rn") -> Value:
    """The square root, correctly rounded unless fast maths is on."""
    return _rounded_alone("sqrt", rounding_mode, x)


def _counting_bits(name: str, x: Integer) -> Value:
    expr = values.scalar(x).expr
    if not expr.dtype.is_integer:
        raise DTypeError(f"T.{name} takes an integer, got {expr.dtype}")
    return values.from_expr(build.op(name, expr))


def popcount(x: Integer) -> Value:
    """The number of set bits."""
    return _counting_bits("popcount", x)


def clz(x: Integer) -> Value:
    """The number of leading zero bits, as an int32."""
    return cast(_counting_bits("clz", x), dtypes.int32)


def find_first_set(x: Integer) -> Value:
    """The position of the lowest set bit, counting from 1; 0 if there is none."""
    number = Value(values.scalar(x))
    bits = number.astype(dtypes.unsigned(builtins.max(number.dtype.bits, 32)))
    return bits.dtype.bits - clz(bits & (~bits + 1))


def bitwise_not(x: Integer) -> Value:
    """`~x`."""
    return ~Value(values.scalar(x))


def Not(x: Any) -> Value:
    """Whether `x` does not hold."""
    return values.from_expr(build.not_(values.to_condition(x)))


def index_to_coordinates(index: Integer, shape: Sequence[Integer]) -> list[Any]:
    """The row-major coordinates of the flat position `index`."""
    extents = [values.to_index(extent) for extent in shape]
    flat = arith.floormod(values.to_index(index), arith.product(extents))
    return [values.from_index(coordinate) for coordinate in arith.unravel(flat, extents)]


def exp(x: Number) -> Value:
    """e to the power `x`."""
    return _apply("exp", x)


def exp2(x: Number) -> Value:
    """2 to the power `x`."""
    return _apply("exp2", x)


def exp10(x: Number) -> Value:
    """10 to the power `x`."""
    return _apply("exp10", x)


def expm1(x: Number) -> Value:
    """`exp(x) - 1`, accurate near zero."""
    return _apply("expm1", x)


def log(x: Number) -> Value:
    """The natural logarithm."""
    return _apply("log", x)


def log2(x: Number) -> Value:
    """The logarithm to base 2."""
    return _apply("log2", x)


def log10(x: Number) -> Value:
    """The logarithm to base 10."""
    return _apply("log10", x)


def log1p(x: Number) -> Value:
    """`log(1 + x)`, accurate near zero."""
    return _apply("log1p", x)


def sqrt(x: Number) -> Value:
    """The square root."""
    return _apply("sqrt", x)


def rsqrt(x: Number) -> Value:
    """`1 / sqrt(x)`."""
    return _apply("rsqrt", x)


def tanh(x: Number) -> Value:
    """The hyperbolic tangent."""
    return _apply("tanh", x)


def sinh(x: Number) -> Value:
    """The hyperbolic sine."""
    return _apply("sinh", x)


def cosh(x: Number) -> Value:
    """The hyperbolic cosine."""
    return _apply("cosh", x)


def asinh(x: Number) -> Value:
    """The inverse hyperbolic sine."""
    wide, dtype = _in_float32(x)
    size = values.pin(abs(wide), "size")
    small = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return _rounded(copysign(if_then_else(size < _HUGE, small, log(size) + math.log(2)), wide), dtype)


def acosh(x: Number) -> Value:
    """The inverse hyperbolic cosine."""
    wide, dtype = _in_float32(x)
    excess = values.pin(wide - 1, "excess")
    small = log1p(excess + sqrt(excess) * sqrt(excess + 2))
    return _rounded(if_then_else(wide < _HUGE, small, log(wide) + math.log(2)), dtype)


def atanh(x: Number) -> Value:
    """The inverse hyperbolic tangent."""
    wide, dtype = _in_float32(x)
    size = values.pin(abs(wide), "size")
    return _rounded(copysign(log1p(2 * size / (1 - size)) / 2, wide), dtype)


def likely(condition: Any) -> Any:
    """`condition`. The compiler takes no hint from it."""
    return condition


def erf(x: Number) -> Value:
    """The error function."""
    return _apply("erf", x)


def sin(x: Number) -> Value:
    """The sine."""
    return _apply("sin", x)


def cos(x: Number) -> Value:
    """The cosine."""
    return _apply("cos", x)


def tan(x: Number) -> Value:
    """The tangent."""
    return _apply("tan", x)


def asin(x: Number) -> Value:
    """The inverse sine."""
    return _apply("asin", x)


def acos(x: Number) -> Value:
    """The inverse cosine."""
    return _apply("acos", x)


def atan(x: Number) -> Value:
    """The inverse tangent."""
    return _apply("atan", x)


def atan2(a: Number, b: Number) -> Value:
    """The angle of the point whose y is `a` and whose x is `b`."""
    return _apply("atan2", a, b)


def copysign(a: Number, b: Number) -> Value:
    """The magnitude of `a` with the sign of `b`."""
    return _apply("copysign", a, b)


def bitwise_and(a: Integer, b: Integer) -> Any:
    """`a & b`."""
    return _binary("bit_and", a, b)


def bitwise_or(a: Integer, b: Integer) -> Any:
    """`a | b`."""
    return _binary("bit_or", a, b)


def bitwise_xor(a: Integer, b: Integer) -> Any:
    """`a ^ b`."""
    return _binary("bit_xor", a, b)


def shift_left(a: Integer, b: Integer) -> Any:
    """`a << b`."""
    return a << b if type(a) is int and type(b) is int and 0 <= b < 64 else _binary("shl", a, b)


def shift_right(a: Integer, b: Integer) -> Any:
    """`a >> b`."""
    return _binary("shr", a, b)


def _round_stochastically(value: Number, dtype: dtypes.DType, rbits: Any) -> Value:
    """Round away from zero with the probability of the dropped fraction, by the low 16 bits of `rbits`."""
    if rbits is None or not dtype.is_narrow_float or not dtype.is_signed:
        raise DTypeError(f'T.cast with round="rs" needs rbits and a signed float below 32 bits, got {dtype}')
    x = values.pin(types.float32(value), "exact")
    least_exponent = 2 - (1 << dtype.exponent_bits - 1)
    exponent = max(types.int32(reinterpret(x, types.uint32) >> 23 & 0xFF), 127 + least_exponent)
    binade = values.pin(reinterpret(min(exponent, 254) << 23, dtypes.float32), "binade")
    steps = values.pin(abs(x) / binade * 2.0**dtype.mantissa_bits, "steps")
    whole = values.pin(floor(steps), "whole")
    goes_up = (steps - whole) * 65536 >= types.float32(65536 - types.int32(types.uint32(rbits) & 0xFFFF))
    rounded = (whole + types.float32(goes_up)) * 2.0**-dtype.mantissa_bits * binade
    saturated = if_then_else(isnan(x), x, min(rounded, dtype.highest))
    return cast(copysign(saturated, x), dtype)
