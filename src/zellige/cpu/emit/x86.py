"""x86 instructions that LLVM does not reliably find by itself."""

import functools

from zellige import dtypes
from zellige.cpu.emit.function import I32, Function, Type, Value, constant, in_pairs
from zellige.cpu.target import Cpu
from zellige.dtypes import DType, int16, int32
from zellige.ir import Const, Expr, Op, build

_CURRENT_ROUNDING = constant(I32, 4)
_MANTISSA_BITS, _BIAS = dtypes.float32.mantissa_bits, 127


def fills_registers(target: Cpu, value: Value) -> bool:
    return target.is_x86 and target.lanes >= 8 and value.lanes >= 8


def register_lanes(target: Cpu, value: Value) -> int:
    """An AVX2 host only poses as a wider one in tests, and has no wider instructions."""
    return min(value.lanes, 16 if "avx512bw" in target.features else 8)


def extreme(f: Function, target: Cpu, name: str, a: Value, b: Value) -> Value:
    """`min` or `max` of float32 vectors, and `b` where either is NaN."""
    lanes = register_lanes(target, a)
    symbol = f"llvm.x86.avx512.{name}.ps.512" if lanes == 16 else f"llvm.x86.avx.{name}.ps.256"
    pairs = zip(f.split(a, lanes), f.split(b, lanes), strict=True)
    rounding = [_CURRENT_ROUNDING] * (lanes == 16)
    return f.concatenate([f.call(symbol, x.type, x, y, *rounding) for x, y in pairs])


def _pack(f: Function, name: str, parts: list[Value]) -> list[Value]:
    """Halve the elements of AVX2 registers, with saturation. Each 128-bit half is packed on its own."""
    narrower = Type(f"i{parts[0].type.element_bits // 2}", 2 * parts[0].lanes)
    return [f.call(f"llvm.x86.avx2.{name}", narrower, a, b) for a, b in in_pairs(parts)]


def has_no_nan(f: Function, target: Cpu, value: Value) -> Value:
    """One comparison tests two registers."""
    pairs = in_pairs(f.split(value, register_lanes(target, value)))
    found = functools.reduce(lambda a, b: f.binary("or", a, b), (f.compare("uno", a, b) for a, b in pairs))
    return f.compare("eq", f.bits_of(found), 0)


def encode_small_float(f: Function, value: Value, dtype: DType) -> Value:
    """The codes of a saturating float of at most 8 bits, for up to 32 values that are not NaN.

    As in `narrow_floats.encode`, adding a power of two rounds. The sum then holds the binade in its high
    half and the steps in its low half, and one multiply-add of the halves makes the code.
    """
    dropped, least_exponent = _MANTISSA_BITS - dtype.mantissa_bits, 2 - (1 << dtype.exponent_bits - 1)
    bits = f.bitcast(value, value.type.of("i32"))
    highest = f.bitcast(constant(value.type, dtype.highest), bits.type)
    magnitude = f.intrinsic("umin", f.binary("and", bits, 0x7FFFFFFF), highest)
    least = constant(bits.type, least_exponent + _BIAS << _MANTISSA_BITS)
    binade = f.bitcast(f.intrinsic("umax", f.binary("and", magnitude, 0x7F800000), least), value.type)
    scale = constant(value.type, 2.0**dropped)
    total = f.intrinsic("fmuladd", binade, scale, f.bitcast(magnitude, value.type))
    shift = _MANTISSA_BITS - 16 - dtype.mantissa_bits
    halves, wholes = Type("i16", 16), Type("i32", 8)
    weights = f.bitcast(constant(wholes, 1 << 16 | 1 << shift), halves)
    pieces = (f.bitcast(piece, halves) for piece in f.split(total, 8))
    sums = [f.call("llvm.x86.avx2.pmadd.wd", wholes, piece, weights) for piece in pieces]
    first_code = least_exponent + _BIAS + dropped << dtype.mantissa_bits
    words = [f.binary("sub", f.binary("lshr", w, shift), first_code) for w in _pack(f, "packusdw", sums)]
    (codes,) = _pack(f, "packuswb", words)
    (signs,) = _pack(f, "packsswb", _pack(f, "packssdw", f.split(bits, 8)))
    signs = f.binary("lshr", f.binary("and", signs, 0x80), 8 - dtype.bits)
    quads = f.bitcast(f.binary("or", codes, signs), Type("i32", 8))
    in_order = f.shuffle(quads, None, (quad // 2 + quad % 2 * 4 for quad in range(value.lanes // 4)))
    return f.bitcast(in_order, value.type.of("i8"))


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
    """The operands of a "dot_int16" for `a0 * b0 + a1 * b1`, alone or after a sum, if factors share words."""
    match value:
        case Op("add", (Op("mul", low), Op("mul", high))) if value.dtype == int32:
            total: Expr = build.const(0, int32)
        case Op("add", (Op("add", (total, Op("mul", low))), Op("mul", high))) if value.dtype == int32:
            pass
        case _:
            return None
    a, b = map(_word_of, low, high)
    return (total, a, b) if a and b else None
