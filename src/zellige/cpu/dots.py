"""Sums of two integer products that one dot instruction computes, since their factors share words."""

from __future__ import annotations

from zellige.dtypes import int16, int32
from zellige.ir import Const, Expr, Op, build


def _field(value: Expr) -> tuple[Expr, int, int] | None:
    """`(word, shift, mask)` for `word >> shift & mask`."""
    match value:
        case Op("bit_and", (Op("shr", (word, Const(shift))), Const(mask))):
            return word, int(shift), int(mask)
        case Op("bit_and", (word, Const(mask))):
            return word, 0, int(mask)
    return None


def _word_of(low: Expr, high: Expr) -> Expr | None:
    """The int32 whose halves, as int16, are two values: the halves of a word, or fields 16 bits apart."""
    match high:
        case Op("shr", (word, Const(16))) if low == build.cast(build.cast(word, int16), int32):
            return word
    if field := _field(low):
        word, shift, mask = field
        if _field(high) == (word, shift + 16, mask) and 0 <= mask <= int16.highest and shift >= 0:
            moved = build.op("shr", word, build.const(shift, int32))
            return build.op("bit_and", moved, build.const(mask * 0x10001, int32))
    return None


def as_dot(value: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The operands of `isa.dot("dot_int16", ...)`, for `a0 * b0 + a1 * b1` alone or after a sum."""
    match value:
        case Op("add", (Op("mul", low), Op("mul", high))) if value.dtype == int32:
            total: Expr = build.const(0, int32)
        case Op("add", (Op("add", (total, Op("mul", low))), Op("mul", high))) if value.dtype == int32:
            pass
        case _:
            return None
    a, b = map(_word_of, low, high)
    return (total, a, b) if a and b else None
