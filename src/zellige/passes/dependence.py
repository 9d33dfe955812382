"""Whether two lanes can touch the same element.

A lane is a thread or an iteration of a `Parallel`. The test reads an index as mixed-radix digits: in
`128 * k + 4 * t + v`, with `t` below 32 and `v` below 4, equal indices imply equal `t` whatever `k`
and `v` are. "False" means "unknown".
"""

import functools
import math
import operator
from collections.abc import Collection, Sequence

from zellige.dtypes import index
from zellige.ir import Const, Expr, Op, Sum, Var, arith, build
from zellige.ir.walk import Access

_MOST_TABULATED = 4096


@functools.lru_cache(maxsize=1024)
def tabulate(value: Expr, var: Var) -> tuple[int, ...] | None:
    """An index for each value of the counter `var`, if it is plain arithmetic on `var` alone."""
    count = var.hi + 1
    if value.dtype != index or count > _MOST_TABULATED or value.vars - {var}:
        return None
    if value is var:
        return tuple(range(count))
    if isinstance(value, Const):
        return (value.value,) * count
    tables = [table for arg in value.args if (table := tabulate(arg, var)) is not None]
    if len(tables) < len(value.args):
        return None
    if isinstance(value, Sum):
        weights = [coefficient for _, coefficient in value.terms]
        return tuple(value.offset + sum(map(operator.mul, row, weights)) for row in zip(*tables, strict=True))
    if isinstance(value, Op) and value.op in build.INDEX_OPS:
        return tuple(map(build.FOLD[value.op], *tables))
    return None


def stays_in_lane(a: Access, b: Access, lanes: Sequence[Var], shifting: Collection[Var]) -> bool:
    """Whether `a` on one lane and `b` on another never touch the same element.

    The variables of `shifting` may have other values at `b` than at `a`; all others but `lanes` do not.
    """
    if any(extent != 1 for access in (a, b) for extent in access.extents or ()):
        return False
    if a.buffer is b.buffer:
        axes = list(zip(a.indices, b.indices, strict=True))
    elif a.buffer.root is b.buffer.root and a.buffer.dtype.bits == b.buffer.dtype.bits:
        axes = [(arith.dot(a.indices, a.buffer.strides), arith.dot(b.indices, b.buffer.strides))]
    else:
        return False
    moving = frozenset((*lanes, *shifting))
    equal: set[Expr] = set()
    for left, right in axes:
        digits = _equal_digits(left, right, frozenset(lanes), moving)
        if digits is None:
            return True
        equal |= digits
    return all(_determine(equal, lane) for lane in lanes)


def _equal_digits(left: Expr, right: Expr, lanes: frozenset[Var], moving: frozenset[Var]) -> set[Expr] | None:
    """The functions of the lane that agree wherever the two indices do; None if they never do."""
    (left_terms, left_offset), (right_terms, right_offset) = arith.linear(left), arith.linear(right)
    first, second = dict(left_terms), dict(right_terms)
    # The difference of the indices is `offset` plus, for each part, its weight times a number in its range.
    offset = left_offset - right_offset
    parts: list[tuple[int, int, int, Expr | None]] = []
    for atom in first | second:
        mine, theirs = first.get(atom, 0), second.get(atom, 0)
        if moving.isdisjoint(atom.vars) and not atom.buffers:
            parts.append((mine - theirs, atom.lo, atom.hi, None))
        elif mine == theirs and atom.vars <= lanes and not atom.buffers:
            parts.append((mine, atom.lo - atom.hi, atom.hi - atom.lo, atom))
        else:
            parts += [(mine, atom.lo, atom.hi, None), (-theirs, atom.lo, atom.hi, None)]
    parts = [part for part in parts if part[0]]

    def reach(chosen: list[tuple[int, int, int, Expr | None]], start: int) -> tuple[int, int]:
        ends = [sorted((weight * lo, weight * hi)) for weight, lo, hi, _ in chosen]
        return start + sum(lo for lo, _ in ends), start + sum(hi for _, hi in ends)

    lo, hi = reach(parts, offset)
    if lo > 0 or hi < 0 or offset % (math.gcd(*(part[0] for part in parts)) or 1):
        return None
    equal: set[Expr] = set()
    for part in sorted(parts, key=lambda part: abs(part[0])):
        weight, _, spread, digit = part
        if digit is None:
            continue
        period = abs(weight) * (spread + 1)
        others = [other for other in parts if other is not part and other[3] not in equal]
        modulus = math.gcd(*(other[0] for other in others if abs(other[0]) >= period))
        rest = (offset + modulus // 2) % modulus - modulus // 2 if modulus else offset
        lo, hi = reach([other for other in others if abs(other[0]) < period], rest)
        if (not modulus or modulus >= period) and -abs(weight) < lo and hi < abs(weight):
            equal.add(digit)
    return equal


def _determine(digits: set[Expr], lane: Var) -> bool:
    if lane in digits or lane.hi == 0:
        return True
    tables = [table for digit in digits if (table := tabulate(digit, lane)) is not None]
    return len(set(zip(*tables, strict=True))) == lane.hi + 1
