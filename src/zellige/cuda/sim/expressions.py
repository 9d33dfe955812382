"""Expressions, compiled to functions of a group.

Indices are Python integers or int64 arrays. What depends only on the thread, the block and the
arguments is computed once for a batch. Using an undefined value is recorded in `Group.undefined`,
for the statement to pass on or to refuse.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from zellige.cuda.sim.groups import Group, varies
from zellige.dtypes import index, wrap
from zellige.interpreter import scalars
from zellige.interpreter.scalars import Array
from zellige.ir import Const, Expr, Load, Op, Sum, Var, build, walk

Evaluate = Callable[[Group], Array]


def _division(divide: scalars.Function) -> scalars.Function:
    return lambda a, b: divide(a, b) if varies(b) or b else 0


def _extreme(of_arrays: np.ufunc, of_scalars: Callable[[int, int], int]) -> scalars.Function:
    return lambda a, b: of_arrays(a, b) if varies(a) or varies(b) else of_scalars(a, b)


_ON_INDICES: dict[str, scalars.Function] = {
    **{"mul": operator.mul, "bit_xor": operator.xor},
    **{"floordiv": _division(operator.floordiv), "floormod": _division(operator.mod)},
    **{"min": _extreme(np.minimum, min), "max": _extreme(np.maximum, max)},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
}


def _function_of(node: Op) -> scalars.Function:
    if node.args[0].dtype == index and node.op in _ON_INDICES:
        return _ON_INDICES[node.op]
    function = scalars.function_of(node)
    if node.dtype == index:
        return lambda a: value if varies(value := function(np.asarray(a))) else int(value)
    if any(arg.dtype.kind in ("index", "bool") for arg in node.args):
        return lambda *args: function(*map(np.asarray, args))
    return function


def _applied(function: scalars.Function, operands: list[Evaluate]) -> Evaluate:
    if len(operands) == 1:
        (a,) = operands
        return lambda group: function(a(group))
    if len(operands) == 2:
        a, b = operands
        return lambda group: function(a(group), b(group))
    return lambda group: function(*[operand(group) for operand in operands])


def _summed(terms: list[tuple[Evaluate, int]], offset: int) -> Evaluate:
    def evaluate(group: Group) -> Array:
        total: Array = offset
        for term, coefficient in terms:
            total = total + (term(group) if coefficient == 1 else term(group) * coefficient)
        return total

    return evaluate


def _chosen(condition: Evaluate, then: Evaluate, otherwise: Evaluate, is_lazy: bool) -> Evaluate:
    def side(group: Group, evaluate: Evaluate, taken: Array) -> Array:
        inner = group.where(taken)
        value = evaluate(inner)
        if inner.undefined is not None:
            undefined = np.zeros(group.size, bool)
            undefined[taken] = inner.undefined
            group.add_undefined(undefined)
        return np.asarray(value)

    def evaluate(group: Group) -> Array:
        if (count := group.count(holds := condition(group))) in (0, group.size):
            return then(group) if count else otherwise(group)
        if not is_lazy:
            return np.where(holds, then(group), otherwise(group))
        fails = ~holds
        first = side(group, then, holds)
        result = np.empty(group.size, first.dtype)
        result[holds], result[fails] = first, side(group, otherwise, fails)
        return result

    return evaluate


def _remembered(slot: int, compute: Evaluate) -> Evaluate:
    def evaluate(group: Group) -> Array:
        if (known := group.common.get(slot)) is None:
            before, group.undefined = group.undefined, None
            known = group.common[slot] = compute(group), group.undefined
            group.undefined = before
        if known[1] is not None:
            group.add_undefined(known[1])
        return known[0]

    return evaluate


class Expressions:
    """Gives variables their slots in a group. Slot `~s` holds the lanes on which `s` is undefined."""

    def __init__(self, fixed: Sequence[Var], loader: Callable[[Load, Evaluate], Evaluate]) -> None:
        self._loader, self.new_slot = loader, itertools.count().__next__
        self.slots: dict[Expr, int] = {var: self.new_slot() for var in fixed}
        self.invariants: dict[int, Evaluate] = {}
        self._fixed, self._suspects = set(fixed), set[Var]()

    def is_invariant(self, expr: Expr) -> bool:
        return not expr.buffers and expr.vars <= self._fixed

    def may_be_undefined(self, expr: Expr) -> bool:
        return any(b.scope != "global" for b in expr.buffers) or not self._suspects.isdisjoint(expr.vars)

    def bind_invariant(self, var: Var, value: Evaluate) -> int:
        (slot,) = self.bind(var)
        self.invariants[slot] = value
        self._fixed.add(var)
        return slot

    def bind(self, var: Var, may_be_undefined: bool = False) -> tuple[int, ...]:
        """The slots of a new variable. Unrolled code may bind one variable several times."""
        self.slots[var] = self.new_slot()
        self._fixed.discard(var)
        (self._suspects.add if may_be_undefined else self._suspects.discard)(var)
        return self.own_slots(var)

    def own_slots(self, var: Var) -> tuple[int, ...]:
        """Those that lanes must take along when they leave their group."""
        slot = self.slots[var]
        return () if var in self._fixed else (slot, ~slot) if var in self._suspects else (slot,)

    def compile(self, root: Expr) -> Evaluate:
        uses = collections.Counter(arg for node in walk.subexprs(root) for arg in node.args if arg.size > 2)
        done: dict[Expr, Evaluate] = {}
        remembers = False

        def visit(expr: Expr) -> Evaluate:
            nonlocal remembers
            if expr not in done:
                if expr.args and self.is_invariant(expr):
                    done[expr] = self._hoisted(self._node(expr, visit))
                elif uses[expr] > 1:
                    done[expr], remembers = _remembered(self.new_slot(), self._node(expr, visit)), True
                else:
                    done[expr] = self._node(expr, visit)
            return done[expr]

        compute = visit(root)

        def afresh(group: Group) -> Array:
            group.common = {}
            return compute(group)

        return afresh if remembers else compute

    def _hoisted(self, compute: Evaluate) -> Evaluate:
        slot = self.new_slot()
        self.invariants[slot] = compute
        return operator.itemgetter(slot)

    def _variable(self, var: Var) -> Evaluate:
        assert var in self.slots, f"{var} is used where it is not bound"
        slot = self.slots[var]
        if var not in self._suspects:
            return operator.itemgetter(slot)

        def evaluate(group: Group) -> Array:
            if (undefined := group[~slot]) is not None:
                group.add_undefined(undefined)
            return group[slot]

        return evaluate

    def _node(self, expr: Expr, visit: Callable[[Expr], Evaluate]) -> Evaluate:
        compute = self._unwrapped(expr, visit)
        if expr.dtype != index or build.fits(expr, index):
            return compute
        return lambda group: value if varies(value := compute(group)) else wrap(int(value), index)

    def _unwrapped(self, expr: Expr, visit: Callable[[Expr], Evaluate]) -> Evaluate:
        match expr:
            case Const():
                value = expr.value if expr.dtype == index else scalars.constant(expr)
                return lambda group: value
            case Var():
                return self._variable(expr)
            case Load(_, (position,)):
                return self._loader(expr, visit(position))
            case Sum(terms, offset):
                fixed = [(visit(atom), c) for atom, c in terms if self.is_invariant(atom)]
                moving = [(visit(atom), c) for atom, c in terms if not self.is_invariant(atom)]
                if fixed and moving:
                    fixed = [(self._hoisted(_summed(fixed, 0)), 1)]
                return _summed(moving + fixed, offset)
            case Op("select", (condition, then, otherwise)):
                is_lazy = self._needs_care(then) or self._needs_care(otherwise)
                return _chosen(visit(condition), visit(then), visit(otherwise), is_lazy)
            case Op("and" | "or" as name, (a, b)):
                if not self._needs_care(b) and self.may_be_undefined(a):
                    # `undefined and False` is False.
                    a, b = b, a
                arms = (visit(b), visit(build.FALSE)) if name == "and" else (visit(build.TRUE), visit(b))
                return _chosen(visit(a), *arms, self._needs_care(b))
            case Op():
                return _applied(_function_of(expr), [visit(arg) for arg in expr.args])
        raise AssertionError(f"{expr} is not thread IR")

    def _needs_care(self, expr: Expr) -> bool:
        return bool(expr.buffers) or self.may_be_undefined(expr)
