"""Scalar operations in terms of those that MLIR has and Huawei's compiler lowers.

An `Op` whose name has a dot, such as "arith.divsi", is that MLIR operation, with MLIR's meaning: it may
be undefined where ours is not. `spelled` takes any other one step closer to those.
"""

import functools
import math
from collections.abc import Callable

from zellige import dtypes
from zellige.ascend.target import Chip
from zellige.dtypes import DType, bool_, float32, int32, int64, uint8, uint32
from zellige.errors import UnsupportedError
from zellige.ir import Const, Expr, Op, build, ops
from zellige.ir.build import cast, const, reinterpret, select
from zellige.passes.narrow_floats import decode, encode, keep_sticky, op, through_float32

_FLOAT_TYPES = {"float32": "f32", "tfloat32": "f32", "float16": "f16", "bfloat16": "bf16"}
_FP8_TYPES = {"float8_e4m3fn": "f8E4M3FN", "float8_e5m2": "f8E5M2"}
_SAME_NAME = ("exp", "exp2", "log", "log2", "log10", "sqrt", "rsqrt", "tanh", "erf", "fma")
_ON_FLOATS = {
    **{name: f"math.{name}" for name in (*_SAME_NAME, "sin", "cos", "tan", "atan", "floor", "ceil")},
    **{prefix + name: f"arith.{name}f" for name in ("add", "sub", "mul") for prefix in ("", "ieee_")},
    **{"div": "arith.divf", "truncmod": "arith.remf", "neg": "arith.negf"},
    **{"min": "arith.minnumf", "max": "arith.maxnumf", "abs": "math.absf", "pow": "math.powf"},
    **{"min_nan": "arith.minimumf", "max_nan": "arith.maximumf"},
}
_ON_INTEGERS = {
    **{name: f"arith.{name}i" for name in ("add", "sub", "mul", "and", "or")},
    **{f"bit_{name}": f"arith.{name}i" for name in ("and", "or", "xor")},
    **{name + suffix: f"arith.{name}?i" for name in ("min", "max") for suffix in ("", "_nan")},
}
"""`?` stands for `s` or `u`."""
_SHORTENINGS = (24, 8), (32, 20), (44, 30), (54, 41)


def element_type(dtype: DType, chip: Chip) -> str:
    """How memory holds a value. A float that the chip lacks is its code in a byte."""
    if dtype == dtypes.float64:
        raise UnsupportedError("Ascend has no float64", hint="compute in float32")
    floats = _FLOAT_TYPES | _FP8_TYPES if "fp8" in chip.features else _FLOAT_TYPES
    return floats.get(dtype, f"i{8 * dtype.bytes}")


def instruction(name: str, dtype: DType) -> str | None:
    """The MLIR operation that means just what `name` does on this type."""
    if dtype.is_float:
        return _ON_FLOATS.get(name)
    return _ON_INTEGERS.get(name, "").replace("?", "s" if dtype.is_signed else "u") or None


def _raw(name: str, *args: Expr, to: DType | None = None) -> Expr:
    return Op(name.replace("?", "s" if args[0].dtype.is_signed else "u"), args, to or args[0].dtype)


def spelled(node: Op, chip: Chip) -> Expr:
    """The operands of `node` are no indices."""
    name, args, dtype = node.op, node.args, node.args[0].dtype
    element_type(dtype, chip)  # Refuses float64, for which the formulas below are not written.
    if name == "cast" and dtype.is_integer and dtype.bits == 64 and node.dtype.is_narrow_float:
        # With no float64 to go through, shorten it to what float32 holds and rounds no further.
        short = functools.reduce(lambda value, bits: keep_sticky(value, *bits), _SHORTENINGS, args[0])
        return Op("cast", (cast(short, float32),), node.dtype)
    if simpler := through_float32(Op(name, args, node.dtype)):
        return simpler
    if name == "cast":
        return _converted(args[0], node.dtype, chip)
    if name == "reinterpret":
        if bool_ in (dtype, node.dtype):
            return cast(cast(args[0], uint8) if dtype == bool_ else reinterpret(args[0], uint8), node.dtype)
        bits = op("bit_and", args[0], 15) if node.dtype.bits == 4 else args[0]
        return _raw("arith.bitcast", bits, to=node.dtype)
    if name in ops.COMPARISONS:
        ordered = ("u" if name == "ne" else "o") if dtype.is_float else "?" * (name[0] == "l")
        return _raw(f"arith.cmp{'f' if dtype.is_float else 'i'} {ordered}{name},", *args, to=bool_)
    if direct := instruction(name, dtype):
        return _raw(direct, *args)
    return (_FLOAT_FORMULAS if dtype.is_float else _INTEGER_FORMULAS)[name](*args)


def _converted(value: Expr, to: DType, chip: Chip) -> Expr:
    source = value.dtype
    if to == bool_:
        return op("ne", value, 0)
    if source == bool_:
        return select(value, const(1, to), const(0, to))
    if source.is_float and to.is_float:
        narrow = min(source, to, key=lambda dtype: dtype.bits)
        if element_type(narrow, chip) == "i8":
            if narrow == source:
                return decode(cast(reinterpret(value, uint8), uint32), source)
            return _raw("arith.bitcast", cast(encode(value, to), uint8), to=to)
        if to.bits == 8:
            value = op("max_nan", op("min_nan", value, to.highest), to.lowest)
        return _raw("arith.truncf" if to.bits < source.bits else "arith.extf", value, to=to)
    if to.is_float:
        if source.bits < 32:
            return _raw("arith.sitofp", Op("cast", (value,), int32), to=to)
        return _raw("arith.?itofp", value, to=to)
    if not source.is_float:
        return _raw("arith.trunci" if to.bits < source.bits else "arith.ext?i", value, to=to)
    wide = int32 if to.bits < 32 else to
    number = select(op("eq", value, value), op("max_nan", value, to.lowest), const(0, float32))
    whole = _raw(f"arith.fpto{'s' if wide.is_signed else 'u'}i", number, to=wide)
    return cast(select(op("lt", number, to.highest + 1), whole, const(to.highest, wide)), to)


def _shift(a: Expr, count: Expr, is_left: bool) -> Expr:
    bits, zero = a.dtype.bits, const(0, a.dtype)
    is_small = op("lt", cast(count, dtypes.unsigned(bits)), bits)
    safe = select(is_small, count, const(bits - 1, a.dtype))
    if a.dtype.is_signed and not is_left:
        return _raw("arith.shrsi", a, safe)
    if is_left:
        return select(is_small, _raw("arith.shli", a, safe), zero)
    # Huawei's compiler turns a logical shift of 64 bits into the arithmetic one.
    kept = op("bit_not", op("shl", const(-2, a.dtype), op("sub", const(bits - 1, a.dtype), safe)))
    if bits == 64:
        return select(is_small, op("bit_and", _raw("arith.shrsi", a, safe), kept), zero)
    return select(is_small, _raw("arith.shrui", a, safe), zero)


def _divided(a: Expr, b: Expr, floors: bool) -> tuple[Expr, Expr]:
    """The quotient and the remainder. MLIR leaves those by 0 undefined, and the least integer's by -1."""
    zero, one = const(0, a.dtype), const(1, a.dtype)
    if isinstance(b, Const) and b.lo > 0 and b.lo.bit_count() == 1 and (floors or a.lo >= 0):
        return op("shr", a, b.lo.bit_length() - 1), op("bit_and", a, b.lo - 1)
    by_zero, negates = op("eq", b, 0), op("eq", b, -1) if a.dtype.is_signed else build.FALSE
    safe = select(build.any_of((by_zero, negates)), one, b)
    quotient, rest = _raw("arith.div?i", a, safe), _raw("arith.rem?i", a, safe)
    if floors and min(a.lo, b.lo) < 0:
        is_high = build.all_of((op("ne", rest, 0), op("lt", op("bit_xor", rest, b), 0)))
        quotient = op("sub", quotient, cast(is_high, a.dtype))
        rest = select(is_high, op("add", rest, b), rest)
    return select(by_zero, zero, select(negates, op("neg", a), quotient)), rest


def _popcount(a: Expr) -> Expr:
    """Sums ever wider fields."""
    for width in (1 << step for step in range(a.dtype.bits.bit_length() - 1)):
        mask = ((1 << a.dtype.bits) - 1) // ((1 << width) + 1)
        a = op("add", op("bit_and", a, mask), op("bit_and", op("shr", a, width), mask))
    return a


def _clz(a: Expr) -> Expr:
    for step in range(a.dtype.bits.bit_length() - 1):
        a = op("bit_or", a, op("shr", a, 1 << step))
    return _popcount(op("bit_not", a))


_INTEGER_FORMULAS: dict[str, Callable[..., Expr]] = {
    "neg": lambda a: op("sub", const(0, a.dtype), a),
    "abs": lambda a: op("max", a, op("neg", a)) if a.dtype.is_signed else a,
    "not": lambda a: _raw("arith.xori", a, build.TRUE),
    "bit_not": lambda a: op("bit_xor", a, -1),
    "shl": lambda a, count: _shift(a, count, True),
    "shr": lambda a, count: _shift(a, count, False),
    "floordiv": lambda a, b: _divided(a, b, True)[0],
    "floormod": lambda a, b: _divided(a, b, True)[1],
    "truncdiv": lambda a, b: _divided(a, b, False)[0],
    "truncmod": lambda a, b: _divided(a, b, False)[1],
    "popcount": _popcount,
    "clz": _clz,
    "fma": lambda a, b, c: op("add", op("mul", a, b), c),
}


def _copysign(a: Expr, b: Expr) -> Expr:
    size, sign = op("bit_and", reinterpret(a, int32), 2**31 - 1), op("bit_and", reinterpret(b, int32), 2**31)
    return reinterpret(op("bit_or", size, sign), float32)


def _round(x: Expr) -> Expr:
    """Adding 2^23 leaves no place for a fraction."""
    size = op("abs", x)
    return select(op("lt", size, 2.0**23), _copysign(op("sub", op("add", size, 2.0**23), 2.0**23), x), x)


def _cosine_of(sine: Expr) -> Expr:
    return op("sqrt", op("mul", op("sub", const(1, float32), sine), op("add", sine, 1)))


def _cosh(x: Expr) -> Expr:
    """The exponential of all of x would overflow a little too early."""
    root = op("exp", op("mul", op("abs", x), 0.5))
    half = op("mul", op("mul", root, 0.5), root)
    return op("add", half, op("div", const(0.25, float32), half))


def _log1p(x: Expr) -> Expr:
    """Near zero, the quotient undoes the rounding of the sum. The compiler's own form does not."""
    rounded = op("add", x, 1)
    near = op("mul", op("log", rounded), op("div", x, op("sub", rounded, 1)))
    return select(op("eq", rounded, 1), x, select(op("lt", x, 1), near, op("log", rounded)))


def _expm1(x: Expr) -> Expr:
    power = op("exp", x)
    less = op("sub", power, 1)
    near = op("mul", less, op("div", x, op("log", power)))
    return select(op("eq", power, 1), x, select(op("lt", op("abs", x), 1), near, less))


def _atan2(y: Expr, x: Expr) -> Expr:
    across, up = op("abs", x), op("abs", y)
    slope = select(op("eq", across, up), cast(op("ne", up, 0), float32), op("div", up, across))
    angle = op("atan", slope)
    is_left = op("lt", reinterpret(x, int32), 0)
    return _copysign(select(is_left, op("sub", const(math.pi, float32), angle), angle), y)


_FLOAT_FORMULAS: dict[str, Callable[..., Expr]] = {
    "copysign": _copysign,
    "round": _round,
    "log1p": _log1p,
    "expm1": _expm1,
    "trunc": lambda x: _copysign(op("floor", op("abs", x)), x),
    "exp10": lambda x: op("pow", const(10, float32), x),
    "asin": lambda x: _atan2(x, _cosine_of(x)),
    "acos": lambda x: _atan2(_cosine_of(x), x),
    "atan2": _atan2,
    "cosh": _cosh,
    "sinh": lambda x: op("mul", op("tanh", x), _cosh(x)),
}


def index_type(*values: Expr) -> DType:
    """The integers in which an operation on these indices is computed."""
    return int32 if all(build.fits(value, int32) for value in values) else int64
