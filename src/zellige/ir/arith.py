"""Exact integer algebra on `index` expressions.

Every function returns the normal form `offset + Σ coefficient · atom`, simplified with the bounds
that each expression carries. With `t` in [0, 128) and `v` in [0, 8):

    floordiv(add(mul(t, 8), v), 128)  is  t // 16
    floormod(add(mul(t, 8), v), 128)  is  8 * (t % 16) + v
"""

import functools
import math
from collections.abc import Iterable, Sequence

from zellige.dtypes import index, int64
from zellige.ir.expr import Const, Expr, Op, Sum, Var

Index = Expr | int
Terms = tuple[tuple[Expr, int], ...]

_SMALL = [Const(value, index) for value in range(257)]
ZERO, ONE = _SMALL[:2]

_MOST_DISTRIBUTED_TERMS = 32


def lift(value: Index) -> Expr:
    if isinstance(value, int):
        return _SMALL[value] if 0 <= value < len(_SMALL) else Const(value, index)
    assert value.dtype.kind == "index", f"{value} is a {value.dtype}, not an index"
    return value


def is_data(value: Expr) -> bool:
    return bool(value.buffers) or any(var.is_data for var in value.vars)


def may_wrap(value: Expr) -> bool:
    """Whether data can take an index past the 64 bits that compute it. Sizes alone never do."""
    return value.dtype == index and (value.lo < int64.lowest or value.hi > int64.highest) and is_data(value)


def _as_computed(value: Expr) -> Expr:
    """For a use that depends on an index's size, and not only on its low bits."""
    return Op("cast", (Op("cast", (value,), int64),), index) if may_wrap(value) else value


def counter(name: str, extent: Index) -> Var:
    """A new variable that takes the values from 0 up to `extent`."""
    return Var(name, index, (0, max(_as_computed(lift(extent)).hi - 1, 0)))


def linear(value: Index) -> tuple[Terms, int]:
    """The terms and the offset of an index."""
    if isinstance(value, int):
        return (), value
    if isinstance(value, Sum):
        return value.terms, value.offset
    if value.lo == value.hi:
        return (), value.lo
    return ((lift(value), 1),), 0


def from_terms(terms: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The index with these terms, which come in order from one normal form."""
    kept = tuple(terms)
    if not kept:
        return lift(offset)
    if offset == 0 and len(kept) == 1 and kept[0][1] == 1:
        return kept[0][0]
    return Sum(kept, offset)


def combine(weighted: Iterable[tuple[Index, int]]) -> Expr:
    """The sum of `value · weight` over the pairs."""
    merged: dict[Expr, int] = {}
    offset = 0
    for value, weight in weighted:
        terms, constant = linear(value)
        offset += constant * weight
        for atom, coefficient in terms:
            merged[atom] = merged.get(atom, 0) + coefficient * weight
    if len(merged) > 1 and (rejoined := _rejoin_digits(merged, offset)) is not None:
        return rejoined
    return from_terms(sorted((term for term in merged.items() if term[1]), key=lambda t: t[0].key), offset)


def by_constant(expr: Expr, op: str) -> tuple[Expr, int] | None:
    """`(x, c)` if `expr` is `x op c` for a positive constant `c`."""
    if isinstance(expr, Op) and expr.op == op and isinstance(expr.args[1], Const) and expr.args[1].lo > 0:
        return expr.args[0], expr.args[1].lo
    return None


def _rejoin_digits(merged: dict[Expr, int], offset: int) -> Expr | None:
    """Apply `x % c + c · (x // c) = x` or `x % c + c · (x // c % a) = x % (a · c)`, if either fits."""
    for low, weight in merged.items():
        if not weight or not (remainder := by_constant(low, "floormod")):
            continue
        x, c = remainder
        for high, high_weight in merged.items():
            if high_weight != weight * c or not isinstance(high, Op):
                continue
            quotient, digit = floordiv(x, c), by_constant(high, "floormod")
            if high == quotient:
                whole = x
            elif digit and digit[0] == quotient:
                whole = floormod(x, c * digit[1])
                if low in whole.args and isinstance(whole, Sum):
                    continue
            else:
                continue
            rest = [term for term in merged.items() if term[0] is not low and term[0] is not high]
            return combine([*rest, (whole, weight), (offset, 1)])
    return None


def add(*values: Index) -> Expr:
    return combine((value, 1) for value in values)


def sub(a: Index, b: Index) -> Expr:
    return combine(((a, 1), (b, -1)))


def _scale(value: Index, factor: int) -> Expr:
    terms, offset = linear(value)
    return from_terms(((atom, c * factor) for atom, c in terms if factor), offset * factor)


def _factors(atom: Expr) -> list[Expr]:
    if isinstance(atom, Op) and atom.op == "mul":
        return [*_factors(atom.args[0]), *_factors(atom.args[1])]
    return [atom]


def _monomial(factors: list[Expr]) -> Expr:
    if not factors:
        return ONE
    result, *rest = sorted(factors, key=lambda factor: factor.key)
    for factor in rest:
        corners = [a * b for a in (result.lo, result.hi) for b in (factor.lo, factor.hi)]
        result = Op("mul", (result, factor), index, (min(corners), max(corners)))
    return result


def mul(a: Index, b: Index) -> Expr:
    (a_terms, a_offset), (b_terms, b_offset) = linear(a), linear(b)
    if not a_terms:
        return _scale(b, a_offset)
    if not b_terms:
        return _scale(a, b_offset)
    if len(a_terms) * len(b_terms) > _MOST_DISTRIBUTED_TERMS:
        return _monomial([lift(a), lift(b)])
    products = [(_monomial(_factors(x) + _factors(y)), c * d) for x, c in a_terms for y, d in b_terms]
    return combine([*products, (from_terms(a_terms), b_offset), (b, a_offset)])


def mul_add(a: Index, b: Index, c: Index) -> Expr:
    return add(mul(a, b), c)


def product(values: Iterable[Index]) -> Expr:
    start: Expr = ONE
    return functools.reduce(mul, values, start)


def _divide_out(value: Index, divisor: int) -> tuple[Expr, Expr]:
    """`(q, r)` with `value = divisor · q + r`, where `q` takes every term that it can."""
    terms, offset = linear(value)
    quotient = from_terms(((x, c // divisor) for x, c in terms if c % divisor == 0), offset // divisor)
    return quotient, from_terms(((x, c) for x, c in terms if c % divisor), offset % divisor)


def _split_low_digits(value: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """`(g, high, low)` with `value = g · high + low` and `0 <= low < g`, for a factor `g` of `divisor`."""
    for factor in sorted({math.gcd(c, divisor) for _, c in linear(value)[0]} - {1}, reverse=True):
        high, low = _divide_out(value, factor)
        if (carry := low.lo // factor) == low.hi // factor:
            return factor, add(high, carry), sub(low, carry * factor)
    return None


def _divide_out_symbol(value: Index, divisor: Expr) -> tuple[Expr, Expr]:
    """As `_divide_out`, for a divisor that is not constant."""
    if lift(value) == divisor:
        return ONE, ZERO
    divisor_terms, divisor_offset = linear(divisor)
    if divisor_offset or len(divisor_terms) != 1:
        return ZERO, lift(value)
    ((monomial, scale),) = divisor_terms
    needed = _factors(monomial)
    quotient = []
    for atom, coefficient in linear(value)[0]:
        factors = _factors(atom)
        if coefficient % scale == 0 and all(factors.count(f) >= needed.count(f) for f in needed):
            for factor in needed:
                factors.remove(factor)
            quotient.append((_monomial(factors), coefficient // scale))
    whole = combine(quotient)
    return whole, sub(value, mul(whole, divisor))


def floordiv(a: Index, b: Index) -> Expr:
    divisor = lift(b)
    if divisor.lo == divisor.hi == 0:
        return ZERO
    if divisor.lo != divisor.hi:
        quotient, rest = _divide_out_symbol(a, divisor)
        if rest.lo >= 0 and (rest.hi == 0 or rest.hi < divisor.lo):
            return quotient
        rest = _as_computed(rest)
        reach = max(-rest.lo, rest.hi)
        bounds = (min(rest.lo, 0), max(rest.hi, 0)) if divisor.lo >= 0 else (-reach, reach)
        return add(quotient, Op("floordiv", (rest, divisor), index, bounds))
    c = divisor.lo
    if c < 0:
        return floordiv(_scale(a, -1), -c)
    quotient, rest = _divide_out(a, c)
    if rest.lo // c == rest.hi // c:
        return add(quotient, rest.lo // c)
    if split := _split_low_digits(rest, c):
        return add(quotient, floordiv(split[1], c // split[0]))
    if inner := by_constant(rest, "floordiv"):
        return add(quotient, floordiv(inner[0], inner[1] * c))
    if (inner := by_constant(rest, "floormod")) and inner[1] % c == 0:
        return add(quotient, floormod(floordiv(inner[0], c), inner[1] // c))
    rest = _as_computed(rest)
    return add(quotient, Op("floordiv", (rest, lift(c)), index, (rest.lo // c, rest.hi // c)))


def floormod(a: Index, b: Index) -> Expr:
    divisor = lift(b)
    if divisor.lo == divisor.hi == 0:
        return ZERO
    if divisor.lo != divisor.hi:
        _, rest = _divide_out_symbol(a, divisor)
        if rest.lo >= 0 and (rest.hi == 0 or rest.hi < divisor.lo):
            return rest
        return Op("floormod", (rest, divisor), index, (min(divisor.lo + 1, 0), max(divisor.hi - 1, 0)))
    c = divisor.lo
    if c < 0:
        return _scale(floormod(_scale(a, -1), -c), -1)
    _, rest = _divide_out(a, c)
    if rest.lo // c == rest.hi // c:
        return sub(rest, rest.lo // c * c)
    if split := _split_low_digits(rest, c):
        factor, high, low = split
        return combine(((floormod(high, c // factor), factor), (low, 1)))
    if (inner := by_constant(rest, "floormod")) and inner[1] % c == 0:
        return floormod(inner[0], c)
    return Op("floormod", (rest, lift(c)), index, (0, c - 1))


def ceildiv(a: Index, b: Index) -> Expr:
    """For a positive divisor."""
    return floordiv(add(a, b, -1), b)


def _extreme(op: str, a: Index, b: Index) -> Expr:
    x, y = sorted((lift(a), lift(b)), key=lambda e: e.key)
    gap = sub(y, x)
    if gap.lo >= 0 or gap.hi <= 0:
        return x if (gap.lo >= 0) == (op == "min") else y
    x, y, choose = _as_computed(x), _as_computed(y), min if op == "min" else max
    return Op(op, (x, y), index, (choose(x.lo, y.lo), choose(x.hi, y.hi)))


def clamp(value: Index, least: Index, most: Index) -> Expr:
    return maximum(minimum(value, most), least)


def minimum(a: Index, b: Index) -> Expr:
    return _extreme("min", a, b)


def maximum(a: Index, b: Index) -> Expr:
    return _extreme("max", a, b)


def xor(a: Index, b: Index) -> Expr:
    x, y = sorted((lift(a), lift(b)), key=lambda e: e.key)
    if x.lo == x.hi and y.lo == y.hi:
        return lift(x.lo ^ y.lo)
    if x.lo == x.hi == 0:
        return y
    reach = 1 << max(x.hi, y.hi, -x.lo, -y.lo).bit_length()
    return Op("bit_xor", (x, y), index, (0 if min(x.lo, y.lo) >= 0 else -reach, reach - 1))


def known_factor(value: Index) -> int:
    """The largest number known to divide `value`; 0 if `value` is 0."""
    terms, offset = linear(value)
    return math.gcd(offset, *(c * _atom_factor(atom) for atom, c in terms))


def _atom_factor(atom: Expr) -> int:
    if isinstance(atom, Op) and atom.op in ("min", "max", "select"):
        return math.gcd(*(known_factor(arg) for arg in atom.args[-2:]))
    return 1


def stride_along(value: Expr, var: Var) -> int | None:
    """How much `value` grows when `var` grows by one, or None if that is no constant."""
    stride = 0
    for atom, coefficient in linear(value)[0]:
        if atom is var:
            stride = coefficient
        elif var in atom.vars:
            return None
    return stride


def dense_strides(shape: Sequence[Index]) -> tuple[Expr, ...]:
    """The strides of a row-major array."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def dot(indices: Sequence[Index], strides: Sequence[Index]) -> Expr:
    return add(*(mul(i, stride) for i, stride in zip(indices, strides, strict=True)))


def unravel(flat: Index, shape: Sequence[Index]) -> tuple[Expr, ...]:
    """The row-major coordinates of position `flat`. The first one is not wrapped."""
    digits = [floordiv(flat, stride) for stride in dense_strides(shape)]
    return (*digits[:1], *map(floormod, digits[1:], shape[1:]))
