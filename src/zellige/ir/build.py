"""Constructors of expressions, buffers and regions.

Operands must already agree in dtype; promotion is the tracer's job. Integer and boolean constants
fold, `index` arithmetic goes to `arith`, and float arithmetic is left exactly as written.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from zellige import dtypes
from zellige.dtypes import DType, bool_, index
from zellige.errors import Span
from zellige.ir import Buffer, Const, Expr, Load, Op, Region, Scope, Sum, Var, arith
from zellige.ir.arith import Index
from zellige.ir.ops import COMPARISONS, SCALAR

TRUE, FALSE = Const(True, bool_), Const(False, bool_)


def round_float(value: float | int, dtype: DType) -> float:
    """Round once to `dtype`, by the rule in `zellige.dtypes`."""
    saturates = dtype.bits <= 8
    if value != value:
        return dtype.highest if dtype == dtypes.float4_e2m1fn else math.nan
    if dtype == dtypes.float8_e8m0fnu:
        fraction, exponent = math.frexp(min(max(abs(value), dtype.lowest), dtype.highest))
        return math.ldexp(1.0, exponent - (fraction == 0.5))
    if dtype.bits == 64 or value == 0:
        return float(value)
    magnitude = min(abs(value), 2 * dtype.highest)
    least_exponent = 2 - (1 << dtype.exponent_bits - 1)
    step_exponent = max(math.frexp(magnitude)[1] - 1, least_exponent) - dtype.mantissa_bits
    if isinstance(magnitude, int) and step_exponent > 0:
        steps, rest = divmod(magnitude, 1 << step_exponent)
        steps += 2 * rest + steps % 2 > 1 << step_exponent
    else:
        steps = round(math.ldexp(magnitude, -step_exponent))
    rounded = math.ldexp(steps, step_exponent)
    if rounded > dtype.highest:
        rounded = dtype.highest if saturates else math.inf
    return -rounded if value < 0 else rounded


def const(value: Any, dtype: DType) -> Expr:
    """The Python number `value`, converted to `dtype`."""
    if dtype.kind == "bool":
        return TRUE if value else FALSE
    if dtype.is_float:
        return Const(round_float(value, dtype), dtype)
    if isinstance(value, float):
        value = 0 if math.isnan(value) else min(max(value, dtype.lowest), dtype.highest)
    return arith.lift(int(value)) if dtype == index else Const(dtypes.wrap(int(value), dtype), dtype)


def fits(value: Expr, dtype: DType) -> bool:
    """Whether every value of the integer expression is a value of the integer type."""
    return dtype.lowest <= value.lo and value.hi <= dtype.highest


def stored_dtype(value: Expr) -> DType:
    """The type of an element that can hold `value`. No buffer holds indices."""
    if value.dtype != index:
        return value.dtype
    return dtypes.int32 if fits(value, dtypes.int32) else dtypes.int64


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return const(value.value, dtype)
    if isinstance(value, Op) and value.op == "cast" and _keeps(value.args[0], value.dtype):
        return cast(value.args[0], dtype)
    if value.dtype.is_float:
        return Op("cast", (value,), dtype)
    exact = dtype.is_integer and fits(value, dtype)
    return Op("cast", (value,), dtype, (value.lo, value.hi) if exact else None)


def _keeps(value: Expr, dtype: DType) -> bool:
    """Whether a cast to `dtype` can be left out ahead of another cast."""
    if value.dtype.is_float:
        return dtype.is_float and dtype.bits > value.dtype.bits and dtype.bits >= 32
    return dtype.is_integer and fits(value, dtype)


def reinterpret(value: Expr, dtype: DType) -> Expr:
    assert value.dtype.bytes == dtype.bytes and index not in (value.dtype, dtype)
    if value.dtype.is_integer and dtype.is_integer:
        return cast(value, dtype)
    return value if value.dtype == dtype else Op("reinterpret", (value,), dtype)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    assert condition.dtype == bool_ and then.dtype == otherwise.dtype
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    if then == otherwise:
        return then
    bounds = min(then.lo, otherwise.lo), max(then.hi, otherwise.hi)
    return Op("select", (condition, then, otherwise), then.dtype, bounds)


def arms(node: Op, test: Expr) -> Iterable[tuple[Expr, Expr]]:
    """The later operands of one of `ops.LAZY`, each with when it is evaluated. `test` is the first."""
    return zip(node.args[1:], (not_(test),) if node.op == "or" else (test, not_(test)), strict=False)


def not_(value: Expr) -> Expr:
    match value:
        case Const(flag):
            return FALSE if flag else TRUE
        case Op("not", (inner,)):
            return inner
        case Op("lt" | "le" as name, (a, b)) if not a.dtype.is_float:
            return compare("le" if name == "lt" else "lt", b, a)
        case Op("eq" | "ne" as name, (a, b)):
            return compare("ne" if name == "eq" else "eq", a, b)
    return Op("not", (value,), bool_)


def _connect(name: str, neutral: Expr, conditions: Iterable[Expr]) -> Expr:
    result = neutral
    for condition in conditions:
        assert condition.dtype == bool_
        if isinstance(condition, Const):
            if condition != neutral:
                return condition
        elif condition != result:
            result = condition if result is neutral else Op(name, (result, condition), bool_)
    return result


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _connect("and", TRUE, conditions)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return _connect("or", FALSE, conditions)


def conjuncts(condition: Expr) -> list[Expr]:
    """The inverse of `all_of`."""
    if isinstance(condition, Op) and condition.op == "and":
        return [*conjuncts(condition.args[0]), *conjuncts(condition.args[1])]
    return [] if condition == TRUE else [condition]


def compare(name: str, left: Index, right: Index) -> Expr:
    """`lt`, `le`, `eq` or `ne`. A Python integer stands for an index."""
    a, b = (arith.lift(side) if isinstance(side, int) else side for side in (left, right))
    assert a.dtype == b.dtype, f"{name} of {a.dtype} and {b.dtype}"
    if a.dtype.is_float:
        if isinstance(a, Const) and isinstance(b, Const):
            return const(getattr(operator, name)(a.value, b.value), bool_)
        return Op(name, (a, b), bool_)
    lo, hi = b.lo - a.hi, b.hi - a.lo
    if a.dtype == index:
        gap = arith.sub(b, a)
        lo, hi = (-1, 1) if arith.may_wrap(gap) else (gap.lo, gap.hi)
    if name in ("eq", "ne"):
        if lo > 0 or hi < 0 or lo == hi:
            return const((lo == hi == 0) == (name == "eq"), bool_)
    elif lo >= (least := name == "lt") or hi < least:
        return const(lo >= least, bool_)
    return Op(name, (a, b), bool_)


def _truncdiv(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_INDEX: dict[str, Callable[..., Expr]] = {
    **{name: getattr(arith, name) for name in ("add", "sub", "mul", "floordiv", "floormod")},
    **{"min": arith.minimum, "max": arith.maximum, "bit_xor": arith.xor},
    "neg": lambda a: arith.mul(a, -1),
    "abs": lambda a: arith.maximum(a, arith.mul(a, -1)),
}
INDEX_OPS = frozenset(_INDEX)
"""The arithmetic that `op` takes on indices."""

FOLD: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{"bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor, "bit_not": operator.invert},
    **{"min": min, "max": max},
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else 0,
    "truncdiv": lambda a, b: _truncdiv(a, b) if b else 0,
    "truncmod": lambda a, b: a - b * _truncdiv(a, b) if b else 0,
    "shl": lambda a, b: a << (b if 0 <= b < 64 else 64),
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
"""What each operation gives on Python numbers, before any wrapping."""


def _integer_bounds(name: str, args: tuple[Expr, ...]) -> tuple[int, int] | None:
    a, b = args[0], args[-1]
    if name in ("min", "max"):
        return FOLD[name](a.lo, b.lo), FOLD[name](a.hi, b.hi)
    if name == "bit_and" and (masks := [arg.hi for arg in args if arg.lo >= 0]):
        return 0, min(masks)
    if name == "bit_not" and a.dtype.is_signed:
        return ~a.hi, ~a.lo
    if name == "floormod" and b.lo > 0:
        return 0, b.hi - 1
    if name in ("floordiv", "shr") and b.lo == b.hi > 0:
        return FOLD[name](a.lo, b.lo), FOLD[name](a.hi, b.lo)
    return None


def op(name: str, *args: Expr) -> Expr:
    """Any operation of `ops.SCALAR` whose result dtype follows from its operands."""
    if name in COMPARISONS:
        return compare(name, *args)
    if name in ("and", "or"):
        return all_of(args) if name == "and" else any_of(args)
    if name in ("select", "not"):
        return select(*args) if name == "select" else not_(*args)
    dtype = args[0].dtype
    assert name in SCALAR and all(arg.dtype == dtype for arg in args), f"{name} of {[a.dtype for a in args]}"
    if dtype == index:
        return _INDEX[name](*args)
    if dtype.is_float:
        if name == "neg" and isinstance(args[0], Const):
            return const(-args[0].value, dtype)
        # A double is wide enough that rounding its result again equals rounding once.
        a, b = args[0], args[-1]
        if name in ("add", "sub", "mul") and isinstance(a, Const) and isinstance(b, Const):
            return const(FOLD[name](a.value, b.value), dtype)
        return Op(name, args, dtype)
    if name in FOLD and all(isinstance(arg, Const) for arg in args):
        return const(FOLD[name](*(arg.lo for arg in args)), dtype)
    return Op(name, args, dtype, _integer_bounds(name, args))


def with_args(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """`expr` on other operands, simplified anew."""
    match expr:
        case Sum(terms, offset):
            return arith.combine([*zip(args, (c for _, c in terms), strict=True), (offset, 1)])
        case Load(buffer):
            return Load(buffer, args)
        case Op("cast"):
            return cast(args[0], expr.dtype)
        case Op("reinterpret"):
            return reinterpret(args[0], expr.dtype)
        case Op(name) if expr.attr is None:
            return op(name, *args)
        case Op(name):
            return Op(name, args, expr.dtype, attr=expr.attr)
    return expr


def reduction_identity(name: str, dtype: DType) -> Expr:
    """The value that the operation `name` leaves any other unchanged with."""
    if dtype.is_float and name in ("min", "max"):
        return const(math.nan, dtype)
    if name in ("min", "min_nan"):
        return const(math.inf if dtype.is_float else dtype.highest, dtype)
    if name in ("max", "max_nan"):
        return const(-math.inf if dtype.is_float else dtype.lowest, dtype)
    return const(-1 if name == "bit_and" else -0.0 if dtype.is_float else 0, dtype)


def buffer(
    name: str,
    dtype: DType,
    shape: Sequence[Index],
    scope: Scope,
    base: Buffer | None = None,
    span: Span | None = None,
) -> Buffer:
    """A dense buffer, or a dense view of `base`."""
    return Buffer(name, dtype, tuple(map(arith.lift, shape)), arith.dense_strides(shape), scope, base, span)


def load(source: Buffer, *indices: Index) -> Load:
    return Load(source, tuple(map(arith.lift, indices)))


def cell(name: str, dtype: DType, scope: Scope = "local") -> Load:
    """The one element of a new buffer: a variable that can be assigned to."""
    return load(buffer(name, dtype, (1,), scope), 0)


def var_like(value: Expr, name: str) -> Var:
    """A new variable with the dtype and the bounds of `value`."""
    var = Var(name, value.dtype, (value.lo, value.hi))
    var.is_data = arith.is_data(value)
    return var


def region(source: Buffer, starts: Sequence[Index], extents: Sequence[int] | None = None) -> Region:
    """A box with unit steps; one element if no extents are given."""
    ones = (1,) * len(starts)
    return Region(source, tuple(map(arith.lift, starts)), tuple(extents or ones), ones)


def whole(source: Buffer) -> Region:
    return region(source, (0,) * len(source.shape), source.static_shape)


def element_indices(box: Region, coordinates: Sequence[Index]) -> tuple[Expr, ...]:
    """The buffer indices of the element at `coordinates`, which run over `box.tile_shape`."""
    remaining = iter(coordinates)
    return tuple(
        start if extent == 1 else arith.combine(((start, 1), (next(remaining), step)))
        for start, extent, step in zip(box.starts, box.extents, box.steps, strict=True)
    )


def in_range(position: Index, extent: Index) -> tuple[Expr, Expr]:
    return compare("le", 0, position), compare("lt", position, extent)


def bounds_checks(source: Buffer, indices: Sequence[Expr]) -> list[Expr]:
    """The conditions under which `indices` are in range, less those that always hold."""
    checks = (check for axis in zip(indices, source.shape, strict=True) for check in in_range(*axis))
    return [check for check in checks if check != TRUE]
