"""Scalar operations in terms of those that MLIR has and Huawei's compiler lowers.

An `Op` whose name has a dot, such as "arith.divsi", is that MLIR operation, with MLIR's meaning: it may
be undefined where ours is not. `spelled` takes any other one step closer to those.
"""

import functools
import math
from collections.abc import Callable

from zellige import dtypes
from zellige.ascend.target import Chip
from zellige.cpu import arithmetic
from zellige.dtypes import DType, float32, int32, int64, uint8, uint32
from zellige.errors import UnsupportedError
from zellige.ir import Expr, Op, build, ops
from zellige.ir.build import cast, const, reinterpret, select
from zellige.passes.narrow_floats import change_sign, decode, encode, keep_sticky, op, through_float32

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
_FROM_LLVM = {
    **{name: f"{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl", "trunc")},
    **{sign + name: f"{name}{sign}i" for name in ("min", "max", "div", "rem") for sign in "su"},
    **{"sext": "extsi", "zext": "extui", "ashr": "shrsi", "lshr": "shrui"},
    **{"fpext": "extf", "fptrunc": "truncf"},
}
"""The names in the dialect `arith` that differ from LLVM's."""
_SHORTENINGS = (24, 8), (32, 20), (44, 30), (54, 41)


def element_type(dtype: DType, chip: Chip) -> str:
    """How memory holds a value. A float that the chip lacks is its code in a byte."""
    if dtype == dtypes.float64:
        raise UnsupportedError("Ascend has no float64", hint="compute in float32")
    floats = _FLOAT_TYPES | _FP8_TYPES if "fp8" in chip.features else _FLOAT_TYPES
    return floats.get(dtype, f"i{8 * dtype.bytes}")


def combining(name: str, dtype: DType) -> str:
    """The MLIR operation with which a reduction by `name` joins two values."""
    if dtype.is_float:
        return _ON_FLOATS[name]
    return f"arith.{_FROM_LLVM[str(arithmetic.on_integers(name, dtype))]}"


def spelled(node: Op, chip: Chip) -> Expr:
    """The operands of `node` are no indices."""
    name, args, dtype, to = node.op, node.args, node.args[0].dtype, node.dtype
    element_type(dtype, chip)  # Refuses float64, for which the formulas below are not written.
    if name == "cast" and dtype.is_integer and dtype.bits == 64 and to.is_narrow_float:
        # With no float64 to go through, shorten it to what float32 holds and rounds no further.
        short = functools.reduce(lambda value, bits: keep_sticky(value, *bits), _SHORTENINGS, args[0])
        return Op("cast", (cast(short, float32),), to)
    if name != "instruction" and (simpler := through_float32(Op(name, args, to))):
        return simpler
    if name == "cast" and to.is_float and (converted := _to_float(args[0], to, chip)):
        return converted
    instruction = arithmetic.instruction(node)
    if name in ops.COMPARISONS:
        return Op(f"arith.cmp{'f' if dtype.is_float else 'i'} {instruction},", args, to)
    if instruction == "lshr" and dtype.bits == 64:
        # Huawei's compiler turns a logical shift of 64 bits into the arithmetic one.
        lost = op("shl", const(-2, dtype), op("sub", const(63, dtype), args[1]))
        return op("bit_and", Op("arith.shrsi", args, dtype), op("bit_not", lost))
    if instruction:
        return Op(f"arith.{_FROM_LLVM.get(instruction, instruction)}", args, to)
    if dtype.is_float and name in _ON_FLOATS:
        return Op(_ON_FLOATS[name], args, to)
    if name == "copysign":
        return change_sign(node)
    return _FORMULAS[name](*args) if name in _FORMULAS else arithmetic.spelled(*args, name=name, to=to)


def _to_float(value: Expr, to: DType, chip: Chip) -> Expr | None:
    """The casts for which the chip has no instruction, or one that does not saturate."""
    source = value.dtype
    if source.is_integer and source.bits < 32:
        return Op("arith.sitofp", (Op("cast", (value,), int32),), to)
    if source.is_float and element_type(source, chip) == "i8":
        return decode(cast(reinterpret(value, uint8), uint32), source)
    if element_type(to, chip) == "i8":
        return Op("arith.bitcast", (cast(encode(value, to), uint8),), to)
    if to.bits == 8:
        return Op("arith.truncf", (op("max_nan", op("min_nan", value, to.highest), to.lowest),), to)
    return None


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


def _round(x: Expr) -> Expr:
    """Adding 2^23 leaves no place for a fraction."""
    size = op("abs", x)
    return select(op("lt", size, 2.0**23), op("copysign", op("sub", op("add", size, 2.0**23), 2.0**23), x), x)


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
    return op("copysign", select(is_left, op("sub", const(math.pi, float32), angle), angle), y)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "popcount": _popcount,
    "clz": _clz,
    "round": _round,
    "log1p": _log1p,
    "expm1": _expm1,
    "trunc": lambda x: op("copysign", op("floor", op("abs", x)), x),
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
