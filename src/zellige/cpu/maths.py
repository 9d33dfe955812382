"""float32 functions as polynomials in IR, so that they vectorise.

Each reduces its argument to a short interval and evaluates a near-minimax polynomial there. Results
are within three units in the last place. Functions without a formula here come from the C library.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from zellige.dtypes import DType, float32, float64, int32, int64
from zellige.ir import Expr, build
from zellige.passes.narrow_floats import op

_MANTISSA_BITS = 23
_BIAS = 127
_BASES = {"": math.e, "2": 2, "10": 10}
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
"""Adding this rounds a small float to an integer, which the low bits of the sum then hold."""

_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG10_2_HIGH = 0.30078125
_LOG10_2_LOW = math.log10(2) - _LOG10_2_HIGH

_HALF_PI_HIGH, _HALF_PI_LOW = 1.5707963267341256, 6.077100506506192e-11
"""The first has 33 bits, so its product with the quarter turns of an angle up to the next is exact."""
_GREATEST_ANGLE = 1e6
_ROOT_OF_HALF_BITS = 0x3FE6A09E667F3BCD

_SIN = (1.0, -0.16666655, 0.008332187, -0.00019517909)
"""sin(x) / x, in x**2, for |x| up to pi / 4."""
_COS = (1.0, -0.5, 0.041666646, -0.001388731, 2.4432336e-05)
"""cos(x), likewise."""
_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.041668277, 0.008368687, 0.0013819822)
"""exp(x) for |x| up to ln(2) / 2."""
_FAST_EXP = (1.0, 0.9999997, 0.49999145, 0.16667648, 0.041898534, 0.008289843)
_EXPM1 = (1.0, 0.5, 0.16666675, 0.041666634, 0.0083324155, 0.0013890029, 0.00020133458, 2.484877e-05)
"""expm1(x) / x for |x| up to 0.75."""
_LOG = (
    -0.49999988, 0.33333322, -0.25001547, 0.20002459, -0.16610755, 0.14171007, -0.13216098, 0.1296984,
    -0.07773324,
)  # fmt: skip
"""(log(1 + x) - x) / x**2 for 1 + x within a factor of sqrt(2) of 1."""
_TANH = (1.0, -0.33333316, 0.1333272, -0.053894535, 0.021457793, -0.0076658125, 0.0017417567)
"""tanh(x) / x, in x**2, for |x| up to 0.75."""
_ERF = (1.1283791, -0.3761222, 0.11278998, -0.02666226, 0.004824888, -0.0004820924, -2.6667989e-05)
"""erf(x) / x, in x**2, for |x| up to 1."""
_LOG2_ERFC = (-2.6684167, -3.8072214, -1.2164017, -0.059698768, 0.0139460135, -0.0023766863, 0.0001954663)
"""log2(erfc(1 + x)) for x from 0 to 3."""


def _number(value: float) -> Expr:
    return build.const(value, float32)


def _times_plus(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return op("add", op("mul", a, b), c)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Coefficients start with the constant term."""
    result = build.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = _times_plus(result, x, coefficient)
    return result


def _below(x: Expr, limit: float, then: Expr, otherwise: Expr) -> Expr:
    return build.select(op("lt", x, limit), then, otherwise)


def _clamped(x: Expr, lowest: float, highest: float) -> Expr:
    """NaN stays NaN."""
    return op("max_nan", op("min_nan", x, highest), lowest)


def _nearest_integer(x: Expr, scale: float, bias: int) -> tuple[Expr, Expr]:
    """`x * scale` rounded: as a float, and as bits whose low ten hold it plus `bias`."""
    shifted = op("add", x, _ROUNDER + bias) if scale == 1 else _times_plus(x, scale, _ROUNDER + bias)
    return op("ieee_sub", shifted, _ROUNDER + bias), build.reinterpret(shifted, int32)


def _scaled(value: Expr, exponent: Expr, factors: int) -> Expr:
    """`value * 2**n` for `exponent = n + factors * _BIAS`. Two factors reach every binade."""
    field = op("shl", exponent, _MANTISSA_BITS)
    if factors == 2:
        half = op("bit_and", op("shl", exponent, _MANTISSA_BITS - 1), 0xFF << _MANTISSA_BITS)
        value, field = op("ieee_mul", value, build.reinterpret(half, float32)), op("sub", field, half)
    return op("ieee_mul", value, build.reinterpret(field, float32))


def _exponential(x: Expr, base: float, fast: bool) -> Expr:
    # A fast result is zero below 2**-126.5, and infinite from 2**127.5.
    lowest, highest = (-127, 128) if fast else (-160, 129)
    scale = math.log2(base)
    x = _clamped(x, lowest / scale, highest / scale)
    factors = 1 if fast else 2
    whole, bits = _nearest_integer(x, scale, factors * _BIAS)
    if base == 2:
        rest = op("sub", x, whole)
    else:
        high, low = (_LN2_HIGH, _LN2_LOW) if base == math.e else (_LOG10_2_HIGH, _LOG10_2_LOW)
        rest = _times_plus(whole, -low, _times_plus(whole, -high, x))
    coefficients = [c * math.log(base) ** power for power, c in enumerate(_FAST_EXP if fast else _EXP)]
    return _scaled(_polynomial(rest, coefficients), bits, factors)


def _expm1(x: Expr) -> Expr:
    near_zero = op("mul", x, _polynomial(x, _EXPM1))
    return _below(op("abs", x), 0.75, near_zero, op("sub", _exponential(x, math.e, False), 1))


def _logarithm(x: Expr, base: float) -> Expr:
    tiny = op("lt", x, 2.0**-126)
    bits = build.reinterpret(build.select(tiny, op("mul", x, 2.0**24), x), int32)
    # Counting binades from the square root of a half leaves a mantissa round 1.
    binades = op("shr", op("sub", bits, 0x3F3504F3), _MANTISSA_BITS)
    offset = op("sub", build.reinterpret(op("sub", bits, op("shl", binades, _MANTISSA_BITS)), float32), 1)
    exponent = op("sub", build.cast(binades, float32), build.select(tiny, _number(24), _number(0)))
    natural = _times_plus(op("mul", offset, offset), _polynomial(offset, _LOG), offset)
    if base == math.e:
        result = _times_plus(exponent, _LN2_HIGH, _times_plus(exponent, _LN2_LOW, natural))
    else:
        result = _times_plus(natural, 1 / math.log(base), op("ieee_mul", exponent, math.log(2, base)))
    special = build.select(op("eq", x, 0), _number(-math.inf), _below(x, 0, _number(math.nan), x))
    is_ordinary = build.all_of((build.compare("lt", _number(0), x), op("lt", x, math.inf)))
    return build.select(is_ordinary, result, special)


def _log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, corrected to first order for what the rounding lost."""
    total = op("ieee_add", x, 1)
    lost = op("div", op("ieee_sub", x, op("ieee_sub", total, 1)), total)
    corrected = op("add", _logarithm(total, math.e), _below(op("abs", lost), 1, lost, _number(0)))
    return build.select(op("eq", total, 1), x, corrected)


def _tanh(x: Expr) -> Expr:
    size = op("abs", x)
    near_zero = op("mul", size, _polynomial(op("mul", x, x), _TANH))
    grown = _exponential(op("add", size, size), math.e, True)
    far = op("sub", _number(1), op("div", _number(2), op("add", grown, 1)))
    return op("copysign", _below(size, 0.75, near_zero, far), x)


def _erf(x: Expr) -> Expr:
    size = op("min_nan", op("abs", x), 4)
    near_zero = op("mul", size, _polynomial(op("mul", size, size), _ERF))
    far = op("sub", _number(1), _exponential(_polynomial(op("sub", size, 1), _LOG2_ERFC), 2, True))
    return op("copysign", _below(size, 1, near_zero, far), x)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2), for |x| up to `_GREATEST_ANGLE`."""
    wide = build.cast(x, float64)
    turns = op("round", op("mul", wide, 2 / math.pi))
    rest = build.cast(_times_plus(turns, -_HALF_PI_LOW, _times_plus(turns, -_HALF_PI_HIGH, wide)), float32)
    quadrant = build.reinterpret(op("add", build.cast(turns, float32), _ROUNDER + quarter_turns), int32)
    square = op("mul", rest, rest)
    sine, cosine = op("mul", rest, _polynomial(square, _SIN)), _polynomial(square, _COS)
    value = build.select(op("eq", op("bit_and", quadrant, 1), 0), sine, cosine)
    sign = op("shl", op("bit_and", quadrant, 2), 30)
    result = build.reinterpret(op("bit_xor", build.reinterpret(value, int32), sign), float32)
    return result if quarter_turns else build.select(op("eq", x, 0), x, result)


def _is_moderate_angle(x: Expr) -> Expr:
    return op("le", op("abs", x), _GREATEST_ANGLE)


def _power(x: Expr, y: Expr) -> Expr:
    """2**(y * log2 |x|) in float64, so that a result which float32 can hold comes out exactly."""
    size = op("abs", x)
    bits = build.reinterpret(build.cast(size, float64), int64)
    binades = op("shr", op("sub", bits, _ROOT_OF_HALF_BITS), float64.mantissa_bits)
    mantissa = build.reinterpret(op("sub", bits, op("shl", binades, float64.mantissa_bits)), float64)
    ratio = op("div", op("sub", mantissa, 1), op("add", mantissa, 1))
    series = _polynomial(op("mul", ratio, ratio), [2 / math.log(2) / odd for odd in range(1, 17, 2)])
    logarithm = _times_plus(ratio, series, build.cast(build.cast(binades, int32), float64))
    for edge, value in ((0, -1e300), (math.inf, 1e300)):
        logarithm = build.select(op("eq", size, edge), build.const(value, float64), logarithm)
    finite_y = _clamped(y, float32.lowest, float32.highest)
    exponent = _clamped(op("mul", logarithm, build.cast(finite_y, float64)), -200, 200)
    rounder = 1.5 * 2**float64.mantissa_bits + 1023
    shifted = op("ieee_add", exponent, rounder)
    rest = op("ieee_sub", exponent, op("ieee_sub", shifted, rounder))
    fraction = _polynomial(rest, [math.log(2) ** n / math.factorial(n) for n in range(10)])
    scale = build.reinterpret(op("shl", build.reinterpret(shifted, int64), float64.mantissa_bits), float64)
    result = build.cast(op("mul", fraction, scale), float32)

    half, is_whole = op("mul", y, 0.5), op("eq", op("trunc", y), y)
    is_odd = build.all_of((is_whole, op("ne", op("trunc", half), half)))
    result = build.select(is_odd, op("copysign", result, x), result)
    is_complex = build.all_of((op("lt", x, 0), op("lt", size, math.inf), build.not_(is_whole)))
    result = build.select(build.any_of((is_complex, op("ne", x, x))), _number(math.nan), result)
    return build.select(build.any_of((op("eq", y, 0), op("eq", x, 1))), _number(1), result)


def _exp10(x: Expr) -> Expr:
    return op("pow", build.const(10, x.dtype), x)


def _rsqrt(x: Expr) -> Expr:
    return op("div", build.const(1, x.dtype), op("sqrt", x))


_FLOAT32: dict[str, Callable[..., Expr]] = {
    **{name: partial(_sine, quarter_turns=turns) for name, turns in (("sin", 0), ("cos", 1))},
    **{f"exp{name}": partial(_exponential, base=base, fast=False) for name, base in _BASES.items()},
    **{f"log{name}": partial(_logarithm, base=base) for name, base in _BASES.items()},
    **{"expm1": _expm1, "log1p": _log1p, "tanh": _tanh, "erf": _erf, "rsqrt": _rsqrt, "pow": _power},
}
_FAST_FLOAT32 = _FLOAT32 | {f"exp{name}": partial(_FLOAT32[f"exp{name}"], fast=True) for name in _BASES}
_FLOAT64: dict[str, Callable[..., Expr]] = {"rsqrt": _rsqrt, "exp10": _exp10}

DOMAINS = {"sin": _is_moderate_angle, "cos": _is_moderate_angle}
"""Where a formula holds, if not everywhere. The C library gives the other values."""


def formula(name: str, dtype: DType, fast_math: bool) -> Callable[..., Expr] | None:
    return (_FLOAT64 if dtype.bits == 64 else _FAST_FLOAT32 if fast_math else _FLOAT32).get(name)
