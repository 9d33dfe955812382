"""Narrow floats in terms of float32 and integers.

`compute_in_float32` leaves a backend only conversions between float32 and each narrow type to
provide. `encode` and `decode` spell those out for hardware that has no instruction for them.
"""

from __future__ import annotations

import math
import struct

from zellige import dtypes
from zellige.dtypes import DType, float32, float64, uint32
from zellige.ir import Block, Const, Expr, Op, build, walk

_MANTISSA_BITS = float32.mantissa_bits
_BIAS = 127
_INFINITY_BITS = 0x7F800000
_MAGNITUDE_BITS = 0x7FFFFFFF


def compute_in_float32(block: Block) -> Block:
    """Afterwards narrow floats and tfloat32 are only moved, reinterpreted, or cast to and from float32.

    Run it after the last substitution: `build.cast` would join a cast through float32 into one again.
    """
    return walk.map_all_exprs(block, walk.rewriter(through_float32))


def through_float32(expr: Expr) -> Expr | None:
    """The rule of `compute_in_float32` for one node, or None if the node needs none."""
    if not isinstance(expr, Op) or expr.op in ("select", "reinterpret") or expr.attr is not None:
        return None
    source = expr.args[0]
    if expr.op == "cast":
        if float32 in (source.dtype, expr.dtype):
            return None
        if _is_stored_only(source.dtype):
            return Op("cast", (build.cast(source, float32),), expr.dtype)
        if expr.dtype.is_narrow_float:
            return Op("cast", (_round_to_odd(source, expr.dtype),), expr.dtype)
        return Op("cast", (build.cast(source, float32),), expr.dtype) if _is_stored_only(expr.dtype) else None
    if not _is_stored_only(source.dtype):
        return None
    if expr.op in ("neg", "abs", "copysign") and source.dtype == dtypes.float8_e5m2:
        return change_sign(expr)
    result = build.op(expr.op, *(build.cast(arg, float32) for arg in expr.args))
    if expr.dtype != source.dtype or isinstance(result, Const):
        return build.cast(result, expr.dtype)
    return Op("cast", (result,), expr.dtype)


def change_sign(expr: Op) -> Expr:
    """`neg`, `abs` or `copysign` on the bits. A trip through float32 may saturate, or change a NaN."""
    word, sign = dtypes.unsigned(expr.dtype.bits), 1 << expr.dtype.bits - 1
    code, model = (build.reinterpret(arg, word) for arg in (expr.args[0], expr.args[-1]))
    code = op("bit_xor", code, sign) if expr.op == "neg" else op("bit_and", code, sign - 1)
    signed = op("bit_or", code, op("bit_and", model, sign)) if expr.op == "copysign" else code
    return build.reinterpret(signed, expr.dtype)


def _is_stored_only(dtype: DType) -> bool:
    return dtype.is_narrow_float or dtype == dtypes.tfloat32


def op(name: str, value: Expr, *others: Expr | float) -> Expr:
    """`build.op`, where a Python number takes the dtype of the first operand."""
    return build.op(name, value, *(x if isinstance(x, Expr) else build.const(x, value.dtype) for x in others))


def as_fma(name: str, a: Expr, b: Expr) -> tuple[Expr, Expr, Expr]:
    """The operands of an fma that gives the very bits of a sum, a difference or a product."""
    if name == "mul":
        return a, b, build.const(-0.0, a.dtype)
    return b, build.const(1 if name == "add" else -1, a.dtype), a


def _round_to_odd(value: Expr, target: DType) -> Expr:
    """A float32 that rounds to `target` as `value` does: what it drops sticks in its lowest bit."""
    if not value.dtype.is_float:
        # Integers that float32 would round are beyond the range of the formats with few exponents.
        if max(-value.lo, value.hi) <= 1 << 24 or target.highest < 1 << 24:
            return build.cast(value, float32)
        if value.dtype.bits <= 32:
            return build.cast(keep_sticky(value, 24, 8), float32)
        wide = build.cast(value, dtypes.int64) if value.dtype == dtypes.index else value
        value = build.cast(keep_sticky(wide, 53, 11), float64)
    nearest = build.cast(value, float32)
    back = build.cast(nearest, float64)
    overshot = build.cast(op("lt", op("abs", value), op("abs", back)), uint32)
    truncated = op("sub", build.reinterpret(nearest, uint32), overshot)
    return build.reinterpret(op("bit_or", truncated, build.cast(op("ne", back, value), uint32)), float32)


def keep_sticky(value: Expr, exact_bits: int, dropped_bits: int) -> Expr:
    """Fold the low bits of an integer too large for `exact_bits` into the bit above them."""
    low = (1 << dropped_bits) - 1
    sticky = op("bit_and", op("bit_or", value, op("add", op("bit_and", value, low), low)), ~low)
    small = op("le", value, 1 << exact_bits)
    if value.dtype.is_signed:
        least = build.const(-(1 << exact_bits), value.dtype)
        small = build.all_of((small, build.compare("le", least, value)))
    return build.select(small, value, sticky)


def _bits_of(number: float) -> int:
    return int(struct.unpack("<I", struct.pack("<f", number))[0])


def _least_exponent(dtype: DType) -> int:
    return 2 - (1 << dtype.exponent_bits - 1)


def encode(value: Expr, dtype: DType) -> Expr:
    """The code of the float32 `value` cast to the narrow float `dtype`, in the low bits of a uint32."""
    assert value.dtype == float32 and dtype.is_narrow_float
    bits = build.reinterpret(value, uint32)
    magnitude = op("bit_and", bits, _MAGNITUDE_BITS)
    # Without its sign, the code of all ones is NaN, or +6 in the format that has none.
    not_a_number = (1 << dtype.exponent_bits + dtype.mantissa_bits) - 1
    if dtype == dtypes.bfloat16:
        odd = op("bit_and", op("shr", bits, 16), 1)
        code = op("shr", op("add", op("add", bits, 0x7FFF), odd), 16)
    elif dtype == dtypes.float8_e8m0fnu:
        exponent = op("min", op("shr", op("add", magnitude, (1 << _MANTISSA_BITS) - 1), _MANTISSA_BITS), 254)
        code = build.select(op("le", magnitude, _bits_of(dtype.lowest)), build.const(0, uint32), exponent)
    else:
        sign = op("bit_and", op("shr", bits, 32 - dtype.bits), 1 << dtype.bits - 1)
        code = op("bit_or", _encode_magnitude(magnitude, dtype), sign)
    return build.select(op("ne", value, value), build.const(not_a_number, uint32), code)


def _encode_magnitude(magnitude: Expr, dtype: DType) -> Expr:
    """Adding a power of two whose last place is the narrow type's makes the hardware round."""
    dropped = _MANTISSA_BITS - dtype.mantissa_bits
    ceiling = 65536.0 if dtype == dtypes.float16 else dtype.highest  # 65536 gets the code of infinity.
    clamped = op("min", magnitude, _bits_of(ceiling))
    least = _bits_of(2.0 ** _least_exponent(dtype))
    binade = op("max", op("bit_and", clamped, _INFINITY_BITS), least)
    magic = op("add", binade, dropped << _MANTISSA_BITS)
    total = op("ieee_add", build.reinterpret(clamped, float32), build.reinterpret(magic, float32))
    steps = op("sub", build.reinterpret(total, uint32), magic)
    return op("add", steps, op("shr", op("sub", binade, least), dropped))


def decode(code: Expr, dtype: DType) -> Expr:
    """The float32 value of a narrow float, from a uint32 that holds its code and nothing above it."""
    assert code.dtype == uint32 and dtype.is_narrow_float
    if dtype == dtypes.bfloat16:
        return build.reinterpret(op("shl", code, 16), float32)
    if dtype == dtypes.float8_e8m0fnu:
        power = build.reinterpret(op("max", op("shl", code, _MANTISSA_BITS), _bits_of(dtype.lowest)), float32)
        return build.select(op("eq", code, 255), build.const(math.nan, float32), power)
    sign_bit, least = 1 << dtype.bits - 1, _least_exponent(dtype)
    magnitude = op("bit_and", code, sign_bit - 1)
    shifted = op("shl", magnitude, _MANTISSA_BITS - dtype.mantissa_bits)
    bits = op("add", shifted, _BIAS + least - 1 << _MANTISSA_BITS)
    if dtype == dtypes.float8_e4m3fn:
        bits = build.select(op("eq", magnitude, sign_bit - 1), build.const(0x7FC00000, uint32), bits)
    elif dtype != dtypes.float4_e2m1fn:
        is_finite = op("lt", magnitude, sign_bit - (1 << dtype.mantissa_bits))
        bits = build.select(is_finite, bits, op("bit_or", shifted, _INFINITY_BITS))
    # Going through an integer keeps float32 subnormals, which are slow or flushed, out of it.
    steps = build.cast(build.cast(magnitude, dtypes.int32), float32)
    subnormal = build.reinterpret(op("ieee_mul", steps, 2.0 ** (least - dtype.mantissa_bits)), uint32)
    bits = build.select(op("lt", magnitude, 1 << dtype.mantissa_bits), subnormal, bits)
    sign = op("shl", op("bit_and", code, sign_bit), 32 - dtype.bits)
    return build.reinterpret(op("bit_or", bits, sign), float32)
