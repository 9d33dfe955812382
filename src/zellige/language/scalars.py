"""Type promotion and the arithmetic of traced scalars.

An integer has two forms. `expr` has the user's dtype and wraps. `exact` is the same calculation as
an `index`, which never wraps and which the backends can reason about. Subscripts and extents use
`exact`, so `row * hidden` cannot overflow. Comparisons, division and casts use it too, unless the
value may have overflowed and is data: it comes from a load, a bit operation or the program's own cast.

A float that comes from Python floats and integers alone has two forms too. The program never chose
float32 for it, so where it meets a float64 it is calculated in float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from zellige import dtypes
from zellige.dtypes import DType, bool_, float32, float64, index, int32, int64, uint64
from zellige.errors import DTypeError, ProgramError
from zellige.ir import Const, Expr, Op, Sum, arith, build, walk
from zellige.language import tracer

_LARGEST_INLINE_SIZE = 64
_LARGEST_COEFFICIENT = 1 << 48
_LARGEST_EXACT_SIZE = 400
_LEAST_HASH_MULTIPLIER = 1 << 16
_EXACT_IN_FLOAT32 = 1 << 24

_RING = frozenset({"add", "sub", "mul"})
_BITWISE = {"bit_and": "&", "bit_or": "|", "bit_xor": "^", "shl": "<<", "shr": ">>"}
_DIVISIONS = {"floordiv": "//", "floormod": "%", "truncdiv": "T.truncdiv", "truncmod": "T.truncmod"}


class Scalar(NamedTuple):
    expr: Expr
    exact: Expr | None
    is_data: bool
    wide: Scalar | None = None
    """What a wider dtype gets instead: that float64, or C's int32 for a narrow integer just shifted left."""
    may_have_wrapped: bool = False
    """Whether a narrower part of `expr` may have overflowed, so that only subscripts may use `exact`."""

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def rewritten(self, rule: walk.ExprRule) -> Scalar:
        """This value, with `rule` applied to each of its forms."""
        wide = self.wide.rewritten(rule) if self.wide and self.dtype.is_float else None
        return self._replace(expr=rule(self.expr), exact=self.exact and rule(self.exact), wide=wide)


Operand = Scalar | bool | int | float


def typed(expr: Expr) -> Scalar:
    """A value about which nothing is known beyond its expression."""
    exact = build.cast(expr, index) if expr.dtype.is_integer else None
    return Scalar(expr, exact, not isinstance(expr, Const))


def of_index(exact: Expr, dtype: DType = int32, is_data: bool = False) -> Scalar:
    return Scalar(build.cast(exact, dtype), exact, is_data)


def dtype_of(operand: Operand) -> DType:
    if isinstance(operand, Scalar):
        return operand.dtype
    if isinstance(operand, bool):
        return bool_
    if isinstance(operand, float):
        is_lost = 0 < abs(operand) < math.inf and build.round_float(abs(operand), float32) in (0, math.inf)
        return float64 if is_lost else float32
    for dtype in (int32, int64, uint64):
        if dtype.lowest <= operand <= dtype.highest:
            return dtype
    raise DTypeError(f"the integer {operand} does not fit in 64 bits", hint="write it as a float")


def promote(a: DType, b: DType) -> DType:
    """The dtype in which values of two dtypes meet."""
    if a == b:
        return a
    # A power of two without a sign can stand for no result that another type has a part in.
    if dtypes.float8_e8m0fnu in (a, b) and not any(side.is_float and side.bits > 8 for side in (a, b)):
        return float32
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if bool_ in (a, b):
        return b if a == bool_ else a
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    if a.is_float:
        return dtypes.float16 if a.bits == 16 else float32
    return a if a.kind == "uint" else b


def common_dtype(*operands: Operand) -> DType:
    """The dtype of a result. A narrow float gives way to a Python integer that it cannot hold."""
    dtype = functools.reduce(promote, map(dtype_of, operands))
    literals = (operand for operand in operands if not isinstance(operand, Scalar))
    return _working_dtype(dtype, *literals)


def _working_dtype(dtype: DType, *operands: Operand) -> DType:
    """`dtype`, or float32 if that is a narrow float which would change an operand."""
    is_too_narrow = dtype.is_narrow_float and not all(_is_held(operand, dtype) for operand in operands)
    return float32 if is_too_narrow else dtype


def _is_held(value: Operand, dtype: DType) -> bool:
    """Whether converting to the float `dtype` is sure to keep the value."""
    if not isinstance(value, Scalar):
        return build.round_float(value, dtype) == value
    if value.dtype.is_float:
        return value.dtype == dtype or (value.dtype.bits < dtype.bits and value.dtype.is_signed)
    number = meant(value) if _is_index_like(value) else value.expr
    if number.lo == number.hi:
        return _is_held(number.lo, dtype)
    return max(-number.lo, number.hi) <= 2 << dtype.mantissa_bits


def _signed_common_dtype(left: Operand, right: Operand) -> DType:
    """`common_dtype` for an operation that reads signs, so that no Python or narrow integer loses its own."""
    dtype = common_dtype(left, right)
    if dtype.kind != "uint":
        return dtype
    if dtype.bits < int32.bits and "int" in (dtype_of(left).kind, dtype_of(right).kind):
        return int32
    for literal, other in ((left, right), (right, left)):
        if type(literal) is not int:
            continue
        if literal < 0 and dtype.bits < 64:
            return int64
        if literal < 0 or (literal > int64.highest and lift(other).expr.lo < 0):
            raise _out_of_range(literal, dtype_of(other))
    return dtype


def _out_of_range(literal: int, dtype: DType) -> DTypeError:
    return DTypeError(
        f"{literal} meets the type {dtype}, which cannot hold it",
        hint=f"cast one side to the type that you mean; T.{dtype}({literal}) keeps the low bits",
    )


def _in_range(value: Scalar) -> bool:
    if value.exact is None or value.may_have_wrapped:
        return False
    return build.fits(value.exact, value.dtype) and build.fits(value.exact, index)


def _may_overflow(value: Scalar) -> bool:
    """Whether an integer is data, and may have wrapped."""
    return value.is_data and not _in_range(value)


def _is_algebra(value: Scalar) -> bool:
    """Whether `exact` is the better form to calculate: it is no data, or a cast index in its range."""
    if not value.is_data or value.exact is None:
        return not value.is_data
    return _in_range(value) and not value.exact.buffers and all(v.dtype == index for v in value.exact.vars)


def meant(value: Scalar) -> Expr:
    """The number that an integer stands for outside a subscript, as an index."""
    assert value.exact is not None
    return build.cast(value.expr, index) if _may_overflow(value) else value.exact


def _is_index_like(value: Scalar) -> bool:
    """Whether `meant` can hold it, which it cannot for the upper half of uint64."""
    return value.exact is not None and (value.dtype != uint64 or _in_range(value))


def convert(value: Operand, dtype: DType) -> Scalar:
    if not isinstance(value, Scalar):
        return typed(build.const(value, dtype))
    if value.dtype == dtype:
        return value
    if value.wide is not None and dtype.is_float == value.dtype.is_float and dtype.bits > value.dtype.bits:
        return convert(value.wide, dtype)
    if not _is_index_like(value):
        return typed(build.cast(value.expr, dtype))
    number = meant(value)
    expr = build.cast(value.expr if value.is_data or _in_range(value) else number, dtype)
    if dtype.is_integer and (dtype == int64 or build.fits(number, dtype)):
        return Scalar(expr, number, value.is_data)
    return typed(expr)


def _in_kernel() -> bool:
    """Outside one, integers are extents, which must stay plain algebra."""
    return (now := tracer.active.get()) is not None and now.launch is not None


def cast(value: Operand, dtype: DType) -> Scalar:
    """A conversion that the program asks for. In a kernel, the result is data of that dtype."""
    result = convert(value, dtype)._replace(wide=None)
    # An int64 constant is how a program asks for wide offsets.
    if not _in_kernel() or (dtype == int64 and isinstance(result.expr, Const)):
        return result
    return result._replace(is_data=True)


def bound(value: Scalar, bind: Callable[[Expr], Expr]) -> Scalar:
    """`value` with its loads and its work in variables from `bind`. Index arithmetic stays in view."""
    saved: dict[Expr, Expr] = {}

    def save(expr: Expr) -> Expr:
        if expr not in saved:
            saved[expr] = bind(expr)
        return saved[expr]

    def without_loads(expr: Expr) -> Expr:
        if not expr.buffers:
            return expr
        if expr.dtype == index and not (isinstance(expr, Op) and expr.op == "select"):
            assert isinstance(expr, Sum | Op)
            return build.with_args(expr, tuple(map(without_loads, expr.args)))
        return save(expr)

    value = value._replace(wide=bound(value.wide, bind) if value.wide and value.dtype.is_float else None)
    expr, exact = value.expr, value.exact
    if exact is None:
        stays = not expr.args or (expr.dtype == bool_ and expr.size <= _LARGEST_INLINE_SIZE)
        return value if stays and not expr.buffers else value._replace(expr=save(expr), is_data=True)
    if isinstance(exact, Op) and exact.op == "cast" and exact.args[0] == expr and expr.args:
        return typed(save(expr))
    exact = without_loads(exact)
    if exact.size > _LARGEST_INLINE_SIZE:
        exact = save(exact)
    if _is_algebra(value):
        return of_index(exact, expr.dtype, value.is_data)
    if saved and expr.buffers:
        expr = walk.rewriter(saved.get, skip=lambda part: not part.buffers)(expr)
    return value._replace(expr=save(expr) if expr.args else expr, exact=exact)


def lift(value: Operand) -> Scalar:
    if isinstance(value, float):
        return as_float(value)
    return value if isinstance(value, Scalar) else convert(value, dtype_of(value))


def on_floats(rule: Callable[..., Expr], *operands: Operand) -> Scalar:
    """`rule` of the operands, promoted to a float: to float32, if all are integers."""
    dtype = common_dtype(*operands)
    dtype = dtype if dtype.is_float else float32

    def calculated_in(working: DType) -> Scalar:
        return typed(rule(*(convert(operand, working).expr for operand in operands)))

    result = convert(calculated_in(_working_dtype(dtype, *operands)), dtype)
    is_chosen = any(isinstance(x, Scalar) and x.dtype.is_float and x.wide is None for x in operands)
    return result if is_chosen or dtype == float64 else result._replace(wide=calculated_in(float64))


def float_operation(name: str, *operands: Operand) -> Scalar:
    return on_floats(functools.partial(build.op, name), *operands)


def as_float(value: Operand) -> Scalar:
    return on_floats(lambda same: same, value)


def truth(value: Operand) -> Expr:
    if isinstance(value, Scalar) and value.dtype != bool_:
        return compare("ne", value, 0).expr
    return convert(value, bool_).expr


def _ring_operand(value: Operand, dtype: DType) -> Scalar:
    # An offset stays exact when it meets a 64-bit one.
    if isinstance(value, Scalar) and dtype == int64 and value.dtype == int32 and value.exact is not None:
        if _may_overflow(value):
            return Scalar(build.cast(value.expr, dtype), value.exact, True, may_have_wrapped=True)
        return of_index(value.exact, dtype, value.is_data)
    return convert(value, dtype)


def _outgrows_an_index(exact: Expr) -> bool:
    """Whether it may pass 64 bits, as a hash does. The bounds of sizes and strides overstate them."""
    if build.fits(exact, index) or not _in_kernel():
        return False
    multiplied = (atom for atom, c in arith.linear(exact)[0] if abs(c) >= _LEAST_HASH_MULTIPLIER)
    is_seeded = any(var.lo < 0 for atom in multiplied for var in atom.vars)
    return is_seeded or all(var.hi < int32.highest for var in exact.vars)


def _with_twin(name: str, operands: tuple[Scalar, ...], exact: Expr) -> Scalar:
    """The result of an integer operation whose value is `exact`, modulo the range of its dtype."""
    dtype = operands[0].dtype
    terms, offset = arith.linear(exact)
    is_modest = all(abs(c) < _LARGEST_COEFFICIENT for c in (offset, *(c for _, c in terms)))
    keeps_twin = (dtype in (int32, int64) and is_modest) or all(build.fits(exact, x) for x in (dtype, index))
    if not keeps_twin or exact.size > _LARGEST_EXACT_SIZE:
        return typed(build.op(name, *(operand.expr for operand in operands)))
    if not any(operand.is_data for operand in operands) and not _outgrows_an_index(exact):
        return of_index(exact, dtype)
    expr = build.op(name, *(operand.expr for operand in operands))
    if isinstance(expr, Const):
        return Scalar(expr, build.cast(expr, index), True)
    result = Scalar(expr, exact, True, may_have_wrapped=any(x.may_have_wrapped for x in operands))
    return of_index(exact, dtype, is_data=True) if _is_algebra(result) else result


def binary(name: str, left: Operand, right: Operand) -> Scalar:
    """An operation of `ir.ops.SCALAR` on two operands, after promotion."""
    if name in _BITWISE:
        return _bitwise(name, left, right)
    dtype = common_dtype(left, right) if name in _RING else _signed_common_dtype(left, right)
    if dtype == bool_:
        if name in ("min", "max"):
            return _bitwise("bit_and" if name == "min" else "bit_or", left, right)
        dtype = int32
    if dtype.is_float:
        if name in _DIVISIONS and name != "truncmod":
            hint = "use T.floor(a / b) for the quotient, or T.fmod(a, b) for C's remainder"
            raise DTypeError(f"{_DIVISIONS[name]} takes integers, got {dtype}", hint=hint)
        return float_operation(name, left, right)
    if name == "div":
        message = f"/ on two integers ({dtype_of(left)} and {dtype_of(right)}) is ambiguous"
        raise DTypeError(message, hint="use // to round down, or cast one side to a float")
    if name in _RING:
        a, b = _ring_operand(left, dtype), _ring_operand(right, dtype)
        assert a.exact is not None and b.exact is not None
        return _with_twin(name, (a, b), build.op(name, a.exact, b.exact))
    a, b = convert(left, dtype), convert(right, dtype)
    if name in _DIVISIONS and isinstance(b.expr, Const) and b.expr.value == 0:
        raise ProgramError("integer division by zero")
    if _is_index_like(a) and _is_index_like(b):
        x, y = meant(a), meant(b)
        if min(x.lo, y.lo) >= 0:
            name = name.replace("trunc", "floor")
        if name in build.INDEX_OPS:
            exact = build.op(name, x, y)
            if any(not side.is_data and not _in_range(side) for side in (a, b)):
                return of_index(exact, dtype, a.is_data or b.is_data)
            # Algebra on a quotient counts on a divisor that is not zero, and on signs that can be flipped.
            is_rearranged = name in _DIVISIONS and y.lo <= 0 and exact.args != (x, y)
            if not (is_rearranged and (a.is_data or b.is_data)):
                return _with_twin(name, (a, b), exact)
    return typed(build.op(name, a.expr, b.expr))


def _bitwise(name: str, left: Operand, right: Operand) -> Scalar:
    dtype = common_dtype(left, right)
    if dtype.is_float:
        hint = "T.reinterpret gives the bits of a float"
        raise DTypeError(f"{_BITWISE[name]} takes integers, got {dtype}", hint=hint)
    for literal, other in ((left, right), (right, left)):
        own = dtype_of(other)
        # A negative mask such as ~15 also suits an unsigned value.
        fits = type(literal) is int and -(1 << own.bits - 1) <= literal <= own.highest
        if fits and isinstance(other, Scalar) and own.is_integer:
            dtype = own
    # The type of a count takes neither bits nor the sign from a Python integer, nor the sign from any other.
    if name in ("shl", "shr") and type(left) is int:
        loses_sign = name == "shr" and left < 0
        dtype = _signed_common_dtype(left, right) if loses_sign or dtype.bits < int32.bits else dtype
    elif name in ("shl", "shr") and dtype.kind == "uint" and dtype_of(left).kind == "int":
        dtype = dtypes.parse(f"int{dtype.bits}") if isinstance(right, Scalar) else dtype
    # Programs that shift every bit out, or widen the result at once, count on C's promotion to int.
    if name == "shl" and type(right) is int and dtype.is_integer and dtype.bits < int32.bits:
        wide = _bitwise(name, convert(left, int32), right)
        if dtype.bits <= right < int32.bits:
            return wide
        narrow = _bitwise(name, left, convert(right, dtype))
        return narrow if build.fits(meant(wide), dtype) else narrow._replace(wide=wide)
    if dtype == bool_:
        if logical := {"bit_and": "and", "bit_or": "or", "bit_xor": "ne"}.get(name):
            return typed(build.op(logical, truth(left), truth(right)))
        dtype = int32
    a, b = convert(left, dtype), convert(right, dtype)
    if name == "bit_and" and isinstance(a.expr, Const):
        a, b = b, a
    assert a.exact is not None and b.exact is not None
    count = b.expr.value if isinstance(b.expr, Const) else -1
    if name == "shl" and 0 <= count < dtype.bits - 1:
        return _with_twin(name, (a, b), arith.mul(a.exact, 1 << count))
    if name == "bit_and" and count > 0 and count & (count + 1) == 0 and count < _LARGEST_COEFFICIENT:
        if _in_range(a) or not a.is_data:
            return _with_twin(name, (a, b), arith.floormod(a.exact, count + 1))
    elif name == "shr" and 0 <= count < min(dtype.bits, 48) and _in_range(a):
        return _with_twin(name, (a, b), arith.floordiv(a.exact, 1 << count))
    elif name == "bit_xor" and _in_range(a) and _in_range(b) and _is_algebra(a) and _is_algebra(b):
        return _with_twin(name, (a, b), arith.xor(a.exact, b.exact))
    return typed(build.op(name, a.expr, b.expr))


def _compared_in(name: str, left: Operand, right: Operand) -> DType:
    dtype = _working_dtype(common_dtype(left, right), left, right)
    for literal, other in ((left, right), (right, left)):
        # C would compare the bits, and Python would never find them equal.
        if name in ("eq", "ne") and type(literal) is int and literal < 0 and dtype.kind == "uint":
            raise _out_of_range(literal, dtype)
        if type(literal) is int and dtype.is_float and not _is_held(literal, dtype):
            return float64
        is_large_float = type(literal) is float and _EXACT_IN_FLOAT32 <= abs(literal) < math.inf
        if is_large_float and dtype_of(other).is_integer:
            return float64
    return dtype if dtype.is_float else _signed_common_dtype(left, right)


def compare(name: str, left: Operand, right: Operand) -> Scalar:
    """`lt`, `le`, `eq` or `ne`."""
    dtype = _compared_in(name, left, right)
    if dtype == bool_ and name in ("lt", "le"):
        dtype = int32
    a, b = convert(left, dtype), convert(right, dtype)
    if (dtype.kind == "int" and dtype.bits >= 32) or all(_in_range(x) and _is_algebra(x) for x in (a, b)):
        return typed(build.compare(name, meant(a), meant(b)))
    test = build.compare(name, a.expr, b.expr)
    if dtype.kind == "uint" and name in ("lt", "le"):  # A negative number is below every unsigned one.
        if dtype_of(left).kind == "int":
            test = build.any_of((compare("lt", lift(left), 0).expr, test))
        if dtype_of(right).kind == "int":
            test = build.all_of((compare("le", 0, lift(right)).expr, test))
    return typed(test)


def negate(value: Scalar) -> Scalar:
    if value.dtype.is_float:
        return float_operation("neg", value)
    return binary("sub", convert(0, value.dtype), value)


def absolute(value: Scalar) -> Scalar:
    if not value.dtype.is_signed:
        return value
    if value.dtype.is_float:
        return float_operation("abs", value)
    if value.exact is not None and _is_algebra(value) and _in_range(value):
        magnitude = build.op("abs", value.exact)
        if build.fits(magnitude, value.dtype):
            return of_index(magnitude, value.dtype, value.is_data)
    return typed(build.op("abs", value.expr))


def invert(value: Scalar) -> Scalar:
    if value.dtype.is_float:
        raise DTypeError(f"~ takes an integer or a condition, got {value.dtype}")
    return typed(build.not_(value.expr) if value.dtype == bool_ else build.op("bit_not", value.expr))


def select(condition: Expr, then: Operand, otherwise: Operand) -> Scalar:
    dtype = _signed_common_dtype(then, otherwise)
    if dtype.is_float and not dtype.is_narrow_float:
        return on_floats(functools.partial(build.select, condition), then, otherwise)
    a, b = convert(then, dtype), convert(otherwise, dtype)
    if isinstance(condition, Const):
        return a if condition.value else b
    is_algebra = _is_algebra(a) and _is_algebra(b)
    if a.exact is None or b.exact is None or (_in_range(a) and _in_range(b) and not is_algebra):
        return typed(build.select(condition, a.expr, b.expr))
    exact = build.select(condition, a.exact, b.exact)
    expr, may_have_wrapped = build.select(condition, a.expr, b.expr), a.may_have_wrapped or b.may_have_wrapped
    return Scalar(expr, exact, a.is_data or b.is_data, may_have_wrapped=may_have_wrapped)
