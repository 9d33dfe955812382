"""Proofs about indices from what enclosing loops, branches and assumptions guarantee.

Facts are inequalities `e >= 0`. A goal `g >= 0` is proved by cancelling its innermost atom against
a fact, or against the atom's own definition, until its constant bounds suffice. That turns
`b < (n + 127) // 128` into `128 * b < n`. A failed proof means "unknown".
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from zellige.dtypes import index
from zellige.ir import Const, Expr, Op, Var, arith, build, walk

_MOST_STEPS = 4
_MOST_SPLITS = 4


def slack(condition: Expr) -> Expr | None:
    """An index that is non-negative exactly when `condition`, an index inequality, holds."""
    match condition:
        case Op("lt" | "le" as name, (a, b)) if a.dtype == index:
            return arith.combine(((b, 1), (a, -1), (-(name == "lt"), 1)))
    return None


def _definition(atom: Expr) -> Iterator[Expr]:
    match atom:
        case Op("floordiv", (x, Const(c))) if c > 0:
            remainder = arith.combine(((x, 1), (atom, -c)))
            yield remainder
            yield arith.sub(c - 1, remainder)
        case Op("floormod", (_, divisor)) if divisor.lo > 0:
            yield arith.combine(((divisor, 1), (atom, -1), (-1, 1)))
        case Op("min", args):
            yield from (arith.sub(arg, atom) for arg in args)
        case Op("max", args):
            yield from (arith.sub(atom, arg) for arg in args)


def _ways(condition: Expr) -> list[Expr]:
    """Simpler conditions, one of which holds if `condition` does."""
    match condition:
        case Op("or", (a, b)):
            return [*_ways(a), *_ways(b)]
        case Op("not", (Op("and" | "or" as name, parts),)):
            return _ways(build.op("or" if name == "and" else "and", *map(build.not_, parts)))
        case Op("ne", (a, b)) if a.dtype == index:
            return [way for x, y in ((a, b), (b, a)) if (way := build.compare("lt", x, y)) != build.FALSE]
    return [condition]


@dataclass(frozen=True, slots=True)
class Facts:
    non_negative: tuple[Expr, ...] = ()
    multiples: tuple[tuple[Var, Expr], ...] = ()
    """For a variable with `n % c == 0`, the spelling `c * (n // c)`, which the inequalities use."""
    others: tuple[Expr, ...] = ()
    """Conditions that are no inequalities, such as `i == 0 or i == 1`, for proofs by cases."""

    def spelt(self, expr: Expr) -> Expr:
        return walk.substitute(expr, dict(self.multiples)) if self.multiples else expr

    def given(self, condition: Expr) -> Facts:
        """These facts and `condition`. Parts that read memory, which changes, or may wrap are left out."""
        match self.spelt(condition):
            case Op("eq", (Op("floormod", (Var() as var, Const() as c)), Const(0))) if var.dtype == index:
                multiple = arith.mul(arith.floordiv(var, c), c)
                known = (walk.substitute(fact, {var: multiple}) for fact in self.non_negative)
                return Facts((*known,), (*self.multiples, (var, multiple)), self.others)
        learnt, others = [], []
        for part in build.conjuncts(condition):
            if part.buffers or any(map(arith.may_wrap, part.args)):
                continue
            if isinstance(part, Op) and part.op == "eq" and part.args[0].dtype == index:
                learnt += [arith.sub(*part.args), arith.sub(*part.args[::-1])]
            elif (margin := slack(part)) is not None:
                learnt.append(margin)
            else:
                others.append(part)
        return Facts((*self.non_negative, *map(self.spelt, learnt)), self.multiples, (*self.others, *others))

    def inside_loop(self, var: Var, extent: Expr) -> Facts:
        return self.given(build.compare("lt", var, extent))

    def inside_loops(self, variables: Iterable[Var], extents: Iterable[Expr]) -> Facts:
        facts = self
        for var, extent in zip(variables, extents, strict=True):
            facts = facts.inside_loop(var, extent)
        return facts

    def proves(self, condition: Expr) -> bool:
        match condition:
            case Const(value):
                return bool(value)
            case Op("and", (a, b)):
                return self.proves(a) and self.proves(b)
            case Op("or", (a, b)):
                return self.proves(a) or self.proves(b)
        if (margin := slack(condition)) is None:
            return False
        # The test that is left for the other end of a range counts on an index that has not wrapped.
        wide = list(filter(arith.may_wrap, condition.args))
        room = (*(arith.sub(x, index.lowest) for x in wide), *(arith.sub(index.highest, x) for x in wide))
        return all(self._is_non_negative(self.spelt(goal), _MOST_STEPS) for goal in (margin, *room))

    def proves_by_cases(self, condition: Expr, splits: int = _MOST_SPLITS) -> bool:
        """Slower than `proves`: it also bounds divisions, and goes through the cases of choices."""
        goal = self.spelt(condition)
        facts = functools.reduce(Facts._with_limits_of, walk.subexprs(goal), self)
        if facts.proves(goal) or any(fact.hi < 0 for fact in self.non_negative):
            return True
        cases = self._cases(goal) if splits else []
        return bool(cases) and all(case.proves_by_cases(rest, splits - 1) for case, rest in cases)

    def _cases(self, goal: Expr) -> list[tuple[Facts, Expr]]:
        """The facts and the goal on each side of one choice that bears on the goal, if there is any."""
        related = (fact for fact in self.non_negative if fact.vars & goal.vars)
        for part in reversed(walk.subexprs(*related, goal)):
            if isinstance(part, Op) and part.op in ("min", "max", "select") and part.dtype == index:
                *tests, a, b = part.args
                test = tests[0] if tests else build.compare("le", *((a, b) if part.op == "min" else (b, a)))
                rules = (walk.rewriter(dict[Expr, Expr]({part: side}).get) for side in (a, b))
                return [
                    (replace(self, non_negative=(*map(rule, self.non_negative),)).given(case), rule(goal))
                    for case, rule in zip((test, build.not_(test)), rules, strict=True)
                ]
        for condition in (other for other in reversed(self.others) if other.vars & goal.vars):
            if (ways := _ways(condition)) != [condition]:
                rest = replace(self, others=tuple(other for other in self.others if other != condition))
                return [(rest.given(way), goal) for way in ways]
        return []

    def _with_limits_of(self, part: Expr) -> Facts:
        """A quotient or a remainder is at most its dividend, and a remainder below its divisor."""
        match part:
            case Op("floordiv" | "floormod" as name, (x, divisor)) if part.dtype == index:
                if self.proves(build.compare("lt", 0, divisor)):
                    below = [build.compare("le", part, x)] * self.proves(build.compare("le", 0, x))
                    below += [build.compare("lt", part, divisor)] * (name == "floormod")
                    return self.given(build.all_of(below))
        return self

    def unproved(self, conditions: list[Expr]) -> list[Expr]:
        return [condition for condition in conditions if not self.proves(condition)]

    def _is_non_negative(self, goal: Expr, steps: int) -> bool:
        if goal.lo >= 0:
            return True
        if steps == 0 or goal.hi < 0:
            return False
        for atom, weight in reversed(arith.linear(goal)[0]):
            for fact in (*reversed(self.non_negative), *_definition(atom)):
                fact_weight = next((c for term, c in arith.linear(fact)[0] if term == atom), 0)
                if fact_weight * weight <= 0:
                    continue
                # The goal is an integer, so it is enough that its multiple exceeds -|fact_weight|.
                scale = abs(fact_weight)
                rest = arith.combine(((goal, scale), (fact, -abs(weight)), (scale - 1, 1)))
                if self._is_non_negative(rest, steps - 1):
                    return True
        return False
