"""The scalar operations of the IR, on NumPy arrays.

A value is an array or a NumPy scalar of `numpy_type(dtype)`, so moving it keeps its bits. Every
function is total: lanes that are switched off may hold anything. Call them under `quietly()`.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.dtypes import DType
from zellige.ir import Const, Op
from zellige.ir.ops import COMPARISONS, MATH

Array = Any
"""A NumPy array or scalar."""
Function = Callable[..., Array]

_FLOAT64_EXACT_BITS = 53
_FLOAT8_NAN = np.uint8(0x7F)


def quietly() -> np.errstate:
    """Overflow, NaN and division by zero all have a meaning in the IR."""
    return np.errstate(all="ignore")


@functools.cache
def numpy_type(dtype: DType) -> np.dtype:
    return dtype.as_numpy()


@functools.cache
def _unsigned(size_bytes: int) -> np.dtype:
    return np.dtype(f"u{size_bytes}")


def bits_of(value: Array) -> Array:
    """The same bits as an unsigned integer."""
    return np.asarray(value).view(_unsigned(value.dtype.itemsize))


def from_bits(bits: Array, dtype: DType) -> Array:
    return np.asarray(bits & 0xF if dtype.bits == 4 else bits).view(numpy_type(dtype))


@functools.lru_cache(maxsize=4096)
def constant(node: Const) -> Array:
    # Converting saturates, but a literal of float8_e5m2 may be an infinity.
    if node.dtype.is_float and math.isinf(node.value):
        return numpy_type(node.dtype).type(node.value)
    return argument(node.value, node.dtype)


def argument(number: Any, dtype: DType) -> Array:
    """A Python number as a value of `dtype`."""
    with quietly():
        return cast(np.asarray(number), dtype)[()]


def _float32_rounded_to_odd(value: Array) -> Array:
    """A float32 that any narrower float rounds as it would round `value` itself."""
    if value.dtype.kind in "iu" and value.dtype.itemsize == 8:
        dropped = 64 - _FLOAT64_EXACT_BITS
        sticky = (value & (1 << dropped) - 1 != 0).astype(value.dtype)
        large = np.abs(value.astype(np.float64)) >= 2.0**_FLOAT64_EXACT_BITS
        value = np.where(large, (value >> dropped | sticky) << dropped, value)
    wide = value.astype(np.float64)
    nearest = wide.astype(np.float32)
    inexact = (nearest != wide) & (wide == wide)
    return from_bits(bits_of(nearest) - (np.abs(nearest) > np.abs(wide)) | inexact, dtypes.float32)


def _narrow(value: Array, dtype: DType) -> Array:
    """Round a float32 to a narrow float."""
    target = numpy_type(dtype)
    if dtype.bits == 16:
        return value.astype(target)
    is_nan = value != value
    if dtype == dtypes.float8_e8m0fnu:
        fraction, exponent = np.frexp(np.clip(np.abs(value).astype(np.float64), dtype.lowest, dtype.highest))
        return np.where(is_nan, 0xFF, exponent + 127 - (fraction == 0.5)).astype(np.uint8).view(target)
    codes = bits_of(np.clip(value, dtype.lowest, dtype.highest).astype(target))
    return from_bits(np.where(is_nan, np.uint8(7) if dtype.bits == 4 else _FLOAT8_NAN, codes), dtype)


def _truncate(value: Array, dtype: DType) -> Array:
    target = numpy_type(dtype)
    wide = value.astype(np.float64)
    too_high = wide >= float(dtype.highest)
    inside = np.where(too_high | (wide != wide), 0.0, np.maximum(wide, float(dtype.lowest)))
    return np.where(too_high, target.type(dtype.highest), inside.astype(target))


def cast(value: Array, dtype: DType) -> Array:
    """Convert by the rule in `zellige.dtypes`."""
    source, target = value.dtype, numpy_type(dtype)
    if source == target:
        return value
    if source.kind not in "biu" and source.itemsize < 4:
        return cast(value.astype(np.float32), dtype)
    if dtype.is_narrow_float:
        return _narrow(value if source == np.float32 else _float32_rounded_to_odd(value), dtype)
    if dtype.is_integer and source.kind == "f":
        return _truncate(value, dtype)
    return value.astype(target)


def _fma_float32(a: Array, b: Array, c: Array) -> Array:
    # The product is exact in float64. The sum is rounded to odd, which the last rounding cannot tell apart
    # from the exact sum.
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    from_addend = total - product
    error = (product - (total - from_addend)) + (addend - from_addend)
    inexact = np.isfinite(total) & (error != 0)
    odd = bits_of(total) - (inexact & ((error < 0) != (total < 0))) | inexact
    return from_bits(odd, dtypes.float64).astype(np.float32)


def _fma_float64(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float32:
        return _fma_float32(a, b, c)
    if a.dtype == np.float64:
        return np.asarray(np.frompyfunc(_fma_float64, 3, 1)(a, b, c), np.float64)
    return a * b + c


def _truncdiv(a: Array, b: Array) -> Array:
    return np.floor_divide(a - np.fmod(a, b), b)


def _popcount(a: Array) -> Array:
    return np.bitwise_count(bits_of(a)).astype(a.dtype)


def _clz(a: Array) -> Array:
    width = 8 * a.dtype.itemsize
    smeared = bits_of(a)
    for step in range(width.bit_length() - 1):
        smeared = smeared | smeared >> (1 << step)
    return (width - np.bitwise_count(smeared)).astype(a.dtype)


def _ignoring_nan(extreme: np.ufunc) -> Function:
    """C's fmin and fmax pass a signalling NaN on; the IR's operations do not."""
    return lambda a, b: np.where(a != a, b, np.where(b != b, a, extreme(a, b)))


_EXACT: dict[str, Function] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fma": _fma},
    **{"ieee_add": np.add, "ieee_sub": np.subtract, "ieee_mul": np.multiply},
    **{"floordiv": np.floor_divide, "floormod": np.remainder, "truncdiv": _truncdiv, "truncmod": np.fmod},
    **{"neg": np.negative, "abs": np.abs, "copysign": np.copysign, "sqrt": np.sqrt},
    **{"min": np.minimum, "max": np.maximum, "min_nan": np.minimum, "max_nan": np.maximum},
    **{"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint},
    **{"bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor, "bit_not": np.invert},
    # NumPy's shifts already move every bit out when the count is out of range.
    **{"shl": np.left_shift, "shr": np.right_shift, "popcount": _popcount, "clz": _clz},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
}

_MATH: dict[str, Function] = {
    **{name: getattr(np, name) for name in MATH - {"exp10", "rsqrt", "erf"}},
    "exp10": lambda a: np.power(10.0, a),
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "erf": lambda a: np.asarray(np.frompyfunc(math.erf, 1, 1)(a), np.float64),
}


def _sign_operation(name: str, dtype: DType) -> Function:
    """These touch one bit, so they neither saturate an infinity nor change a NaN."""
    sign = 1 << dtype.bits - 1
    if name == "neg":
        return lambda a: from_bits(bits_of(a) ^ sign, dtype)
    if name == "abs":
        return lambda a: from_bits(bits_of(a) & sign - 1, dtype)
    return lambda a, b: from_bits(bits_of(a) & sign - 1 | bits_of(b) & sign, dtype)


@functools.cache
def operation(name: str, dtype: DType) -> Function:
    """The function for an operation whose operands all have type `dtype`."""
    if dtype.is_narrow_float:
        if name in ("neg", "abs", "copysign") and dtype.is_signed:
            return _sign_operation(name, dtype)
        wide = operation(name, dtypes.float32)
        if name in COMPARISONS:
            return lambda *args: wide(*(arg.astype(np.float32) for arg in args))
        return lambda *args: _narrow(wide(*(arg.astype(np.float32) for arg in args)), dtype)
    if name in MATH:
        function, target = _MATH[name], numpy_type(dtype)
        return lambda *args: function(*(arg.astype(np.float64) for arg in args)).astype(target)
    if dtype.is_float and name in ("min", "max"):
        return _ignoring_nan(np.minimum if name == "min" else np.maximum)
    return _EXACT[name]


def pack(values: tuple[Array, ...], dtype: DType) -> Array:
    word = np.uint32(0)
    for position, value in enumerate(values):
        word = word | bits_of(cast(value, dtype)).astype(np.uint32) << position * dtype.bits
    return word


def _on_pairs(name: str, dtype: DType, *words: Array) -> Array:
    halves = ([from_bits((word >> shift).astype(np.uint16), dtype) for word in words] for shift in (0, 16))
    each = (
        (lambda a, b, c: a.astype(float) * b.astype(float) + c.astype(float))
        if name == "fma"
        else operation(name, dtype)
    )
    return pack(tuple(each(*half) for half in halves), dtype)


def _dot_bytes(left: DType, right: DType, a: Array, b: Array, c: Array) -> Array:
    for shift in range(0, 32, 8):
        c = c + cast(cast(a >> shift, left), dtypes.int32) * cast(cast(b >> shift, right), dtypes.int32)
    return c


def function_of(node: Op) -> Function:
    """The function from the values of a node's operands to its own. It evaluates nothing lazily."""
    dtype = node.dtype
    match node.op:
        case "cast":
            return lambda a: cast(a, dtype)
        case "reinterpret":
            return lambda a: bits_of(a) != 0 if dtype.kind == "bool" else from_bits(bits_of(a), dtype)
        case "select":
            return np.where
        case "pack":
            packed = dtypes.parse(node.attr)
            return lambda *args: pack(args, packed)
        case "fma_pairs" | "min_pairs" | "max_pairs":
            return functools.partial(_on_pairs, node.op[:3], dtypes.parse(node.attr))
        case "dot_bytes":
            return functools.partial(_dot_bytes, *map(dtypes.parse, str(node.attr).split()))
    return operation(node.op, node.args[0].dtype)


def format_value(value: Array) -> str:
    """One number as a kernel prints it."""
    return str(int(value)) if value.dtype.kind in "biu" else f"{float(value):g}"
