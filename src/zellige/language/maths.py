"""Scalar functions. Integers become float32 where a function needs a float."""

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from zellige import dtypes
from zellige.errors import ArgumentError, DTypeError, UnsupportedError
from zellige.ir import Call, Expr, Op, Var, arith, build
from zellige.language import scalars, tracer, types, values
from zellige.language.unknown import Traced
from zellige.language.values import Integer, Number, Value, named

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


def _of_a_float(name: str, doc: str, apply: Callable[..., Any] = _apply) -> Callable[[Number], Value]:
    def function(x: Number) -> Value:
        return apply(name, x)

    return named(name, doc, function)


exp = _of_a_float("exp", "e to the power `x`.")
exp2 = _of_a_float("exp2", "2 to the power `x`.")
exp10 = _of_a_float("exp10", "10 to the power `x`.")
expm1 = _of_a_float("expm1", "`exp(x) - 1`, accurate near zero.")
log = _of_a_float("log", "The natural logarithm.")
log2 = _of_a_float("log2", "The logarithm to base 2.")
log10 = _of_a_float("log10", "The logarithm to base 10.")
log1p = _of_a_float("log1p", "`log(1 + x)`, accurate near zero.")
sqrt = _of_a_float("sqrt", "The square root.")
rsqrt = _of_a_float("rsqrt", "`1 / sqrt(x)`.")
erf = _of_a_float("erf", "The error function.")
sin = _of_a_float("sin", "The sine.")
cos = _of_a_float("cos", "The cosine.")
tan = _of_a_float("tan", "The tangent.")
asin = _of_a_float("asin", "The inverse sine.")
acos = _of_a_float("acos", "The inverse cosine.")
atan = _of_a_float("atan", "The inverse tangent.")
sinh = _of_a_float("sinh", "The hyperbolic sine.")
cosh = _of_a_float("cosh", "The hyperbolic cosine.")
tanh = _of_a_float("tanh", "The hyperbolic tangent.")
floor = _of_a_float("floor", "The greatest whole number that is not above `x`, as a float.", _to_whole)
ceil = _of_a_float("ceil", "The least whole number that is not below `x`, as a float.", _to_whole)
trunc = _of_a_float("trunc", "`x` without its fraction, as a float.", _to_whole)


def _of_two(name: str, op: str, doc: str, apply: Callable[..., Any] = _binary) -> Callable[..., Any]:
    def function(a: Number, b: Number) -> Any:
        return apply(op, a, b)

    return named(name, doc, function)


atan2 = _of_two("atan2", "atan2", "The angle of the point whose y is `a` and whose x is `b`.", _apply)
copysign = _of_two("copysign", "copysign", "The magnitude of `a` with the sign of `b`.", _apply)
fmod = _of_two("fmod", "truncmod", "The float remainder with the sign of `a`.", _apply)
floordiv = _of_two("floordiv", "floordiv", "`a // b`: the quotient rounded down.")
floormod = _of_two("floormod", "floormod", "`a % b`: the remainder with the sign of `b`.")
truncdiv = _of_two("truncdiv", "truncdiv", "The quotient rounded towards zero, as in C.")
truncmod = _of_two("truncmod", "truncmod", "The remainder with the sign of `a`, as in C.")
bitwise_and = _of_two("bitwise_and", "bit_and", "`a & b`.")
bitwise_or = _of_two("bitwise_or", "bit_or", "`a | b`.")
bitwise_xor = _of_two("bitwise_xor", "bit_xor", "`a ^ b`.")
shift_right = _of_two("shift_right", "shr", "`a >> b`.")


def shift_left(a: Integer, b: Integer) -> Any:
    """`a << b`."""
    return a << b if type(a) is int and type(b) is int and 0 <= b < 64 else _binary("shl", a, b)


def cast(value: Number, dtype: Any, round: str | None = None, sat: bool = True, rbits: Any = None) -> Value:
    """`value` as `dtype`. Floats round to nearest even; `round="rs"` rounds by the random bits `rbits`."""
    if (vector := types.vector_type(dtype)) is not None and round is None and sat:
        return vector(value)
    plain = dtypes.parse(dtype)
    if round == "rs":
        return _round_stochastically(value, plain, rbits)
    if round not in (None, "", "rn") or not sat:
        hint = 'use round="rn" or "rs"'
        raise UnsupportedError(f"T.cast does not take round={round!r}, sat={sat}", hint=hint)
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
        message = f"T.reinterpret cannot read the {source.dtype.bits} bits of a {source.dtype} as {target}"
        raise DTypeError(message, hint="T.view reads a whole buffer at another width")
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


def _rounded_alone(op: str, mode: str, *args: Number) -> Value:
    """To nearest ("rn"), to zero ("rz"), up ("ru") or down ("rd")."""
    if mode not in ("rn", "rz", "ru", "rd"):
        raise ArgumentError(f"Invalid rounding mode {mode!r}", hint='use "rn", "rz", "ru" or "rd"')
    nearest = _apply(op, *args)
    if mode == "rn":
        return nearest
    if nearest.dtype.bits < 32:
        raise DTypeError(f'{nearest.dtype} has only the rounding mode "rn"', hint="compute in float32")
    wide = [values.pin(cast(cast(x, nearest.dtype), dtypes.float64), "wide") for x in args]
    if nearest.dtype == dtypes.float64:
        # No wider float is there to tell the error, so this takes CUDA's own instruction.
        name = "fma" if op == "fma" else f"d{op.removeprefix('ieee_')}"
        now, result = tracer.in_kernel("a rounding mode of float64"), Var("rounded", dtypes.float64)
        operands = tuple(values.scalar(x).expr for x in wide)
        attrs = {"name": f"__{name}_{mode}", "source": ""}
        now.emit(Call("extern_reading", operands, attrs, (result,), span=now.span()))
        return values.from_expr(result)
    return _towards(mode, *_in_float64(op, mode, *wide))


def _in_float64(op: str, mode: str, x: Value, *others: Value) -> tuple[Value, Value | int]:
    """A result, and what it leaves out if that could take it past a float32, as only a sum's can."""
    if op not in ("ieee_add", "ieee_sub", "fma"):
        return values.pin(_rounded_alone(op, "rn", x, *others), "result"), 0
    x, y = (ieee_mul(x, others[0]), others[1]) if op == "fma" else (x, others[0])
    y = -y if op == "ieee_sub" else y
    # When rounding down, opposite numbers cancel to -0.
    total = values.pin(-(-x - y) if mode == "rd" else x + y, "total")
    return total, (x - (total - (total - x))) + (y - (total - x))


def _towards(mode: str, result: Value, rest: Value | int) -> Value:
    nearest = values.pin(cast(result, dtypes.float32), "nearest")
    bits = reinterpret(nearest, dtypes.int32)
    error = (result - cast(nearest, dtypes.float64)) + rest
    outwards = values.pin(if_then_else(bits < 0, -error, error), "outwards")
    grows = False if mode == "rz" else bits < 0 if mode == "rd" else bits >= 0
    step = if_then_else(grows, cast(outwards > 0, "int32"), -cast(outwards < 0, "int32"))
    return reinterpret(bits + step, dtypes.float32)


def _ieee(name: str, op: str, doc: str) -> Callable[..., Value]:
    def function(x: Number, y: Number, rounding_mode: str = "rn") -> Value:
        return _rounded_alone(op, rounding_mode, x, y)

    return named(name, doc, function)


ieee_add = _ieee("ieee_add", "ieee_add", "`x + y`, never fused with a multiplication.")
ieee_sub = _ieee("ieee_sub", "ieee_sub", "`x - y`, never fused with a multiplication.")
ieee_mul = _ieee("ieee_mul", "ieee_mul", "`x * y`, never fused with an addition.")
ieee_fdiv = _ieee("ieee_fdiv", "div", "`x / y`, correctly rounded unless fast maths is on.")


def ieee_fmaf(x: Number, y: Number, z: Number, rounding_mode: str = "rn") -> Value:
    """`x * y + z`, rounded once."""
    return _rounded_alone("fma", rounding_mode, x, y, z)


def approximately(op: str) -> Callable[..., Value]:
    """An operation on float32 values that a GPU computes as under fast maths."""

    def node(*args: Expr) -> Expr:
        return Op(op, args, dtypes.float32, attr="fast")

    return lambda *args: Value(scalars.on_floats(node, *map(values.operand, args)))


def in_whole_range(result: Value) -> Value:
    """Keeps a quotient or a root right for huge and subnormal operands, also under fast maths."""
    match result.scalar.expr:
        case Op("div" | "sqrt" | "rsqrt" as name, args) if result.dtype == dtypes.float32:
            return values.from_expr(Op(name, args, dtypes.float32, attr="whole"))
    return result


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


def find_nth_set(mask: Integer, base: Integer, offset: Integer) -> Value:
    """The position of the `offset`th set bit from bit `base` upwards, as a uint32; all ones for none."""
    if values.to_index(offset).lo < 1:
        hint = "use T.max(offset, 1)"
        raise UnsupportedError("T.__fns needs an offset that is certainly positive", hint=hint)
    bits, below = values.pin(cast(mask, dtypes.uint32) >> base << base, "bits"), cast(0, dtypes.uint32)
    for width in (16, 8, 4, 2, 1):
        is_further = popcount(bits << 32 - width - below) < offset
        below = values.pin(below + if_then_else(is_further, width, 0), "below")
    return if_then_else(popcount(bits) < offset, max_value(dtypes.uint32), below)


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
