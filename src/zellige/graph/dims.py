"""Dimensions: integers, or expressions over symbols in the normal form of `ir.arith`.

A symbol stands for a size, so it is never negative. `==` means "provably equal"; `compare` also
tells "provably different" from "unknown". Where a user writes a graph, "unknown" is an error.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any

from zellige import dtypes, ir
from zellige.graph.decisions import is_writing, undecidable, user_asks
from zellige.graph.errors import GraphError, GraphTypeError
from zellige.ir import arith, build

LARGEST_SYMBOL = 2**31 - 1
_MOST_NODES = 2000


def _arithmetic(fold: Callable[[int, int], int], name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """An operator's method, and its reflected one."""

    @functools.lru_cache(maxsize=4096)
    def symbolic(a: Any, b: Any) -> Any:
        return wrap(build.op(name, unwrap(a), unwrap(b)))

    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int):
            return IntImm("int64", fold(int(a), int(b)))
        are_dims = isinstance(a, (int, Symbolic)) and isinstance(b, (int, Symbolic))
        return symbolic(a, b) if are_dims else NotImplemented

    return apply, lambda a, b: apply(b, a)


class PrimExpr:
    """An integer expression. Arithmetic on it folds."""

    __slots__ = ()
    dtype = "int64"
    __add__, __radd__ = _arithmetic(operator.add, "add")
    __sub__, __rsub__ = _arithmetic(operator.sub, "sub")
    __mul__, __rmul__ = _arithmetic(operator.mul, "mul")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "floordiv")
    __mod__, __rmod__ = _arithmetic(operator.mod, "floormod")

    def __neg__(self) -> Any:
        return 0 - self

    def astype(self, dtype: str) -> Any:
        """Dimensions are exact, so their width changes nothing."""
        if not dtypes.parse(dtype).is_integer:
            raise GraphTypeError(f"the dimension {self} is an integer and cannot become {dtype}")
        return self


class IntImm(PrimExpr, int):
    """A constant dimension. It is an `int` too."""

    __slots__ = ()

    def __new__(cls, dtype: str, value: int) -> IntImm:
        return int.__new__(cls, value)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return "int64", self.value

    @property
    def value(self) -> int:
        return int(self)


def _undecidable(dim: Dim) -> GraphError:
    hint = 'use T.min or T.max, or pass the choice as an R.Prim("bool") parameter'
    return undecidable(f"the dimension {dim}", hint)


def _ordering(holds: Callable[[int, int], bool]) -> Callable[[Any, Any], Any]:
    def decide(a: Symbolic, b: Any) -> Any:
        if not isinstance(b, int | Symbolic):
            return NotImplemented
        at_least, at_most = (holds(bound, 0) for bound in bounds(a - b))
        if at_least != at_most:
            raise _undecidable(a)
        return at_least

    return decide


def equal_now(a: Dim, b: Dim) -> bool:
    """`a == b` in a user's code."""
    verdict = compare(a, b)
    if verdict is None and is_writing():
        raise _undecidable(a if isinstance(a, Symbolic) else b)
    return bool(verdict)


class Symbolic(PrimExpr):
    """A dimension that depends on symbols."""

    __slots__ = ("expr",)

    def __init__(self, expr: ir.Expr) -> None:
        self.expr = expr

    def __eq__(self, other: object) -> bool:
        if is_writing() and isinstance(other, Real | Symbolic) and user_asks():
            return equal_now(self, other if isinstance(other, Symbolic) else math.floor(other))
        return isinstance(other, Symbolic) and self.expr == other.expr

    def __hash__(self) -> int:
        if is_writing() and user_asks():
            raise _undecidable(self)
        return hash(self.expr)

    def __bool__(self) -> bool:
        if self.expr.lo <= 0 <= self.expr.hi and user_asks():
            raise _undecidable(self)
        return True

    __lt__, __le__, __gt__, __ge__ = map(_ordering, (operator.lt, operator.le, operator.gt, operator.ge))

    def __int__(self) -> int:
        raise GraphTypeError(f"the dimension {self} is symbolic and has no value yet")

    def __repr__(self) -> str:
        return show(self)

    def __deepcopy__(self, memo: object) -> Symbolic:
        return self


class _SymbolVar(ir.Var):
    __slots__ = ("symbol",)
    symbol: Symbol


class Symbol(Symbolic):
    """A size that is known only at run time. Symbols compare by identity; the name is a hint."""

    __slots__ = ("name",)
    name_hint = property(operator.attrgetter("name"))

    def __init__(
        self,
        name: str,
        dtype: str = "int64",
        *,
        ty: str | None = None,
        least: int = 0,
        most: int = LARGEST_SYMBOL,
    ):
        if not dtypes.parse(ty or dtype).is_integer:
            raise GraphTypeError(f"the symbol {name!r} must be an integer, not {ty or dtype}")
        self.name = name
        self.expr = variable = _SymbolVar(name, dtypes.index, (least, most))
        variable.symbol = self


class Symbols(dict[str, Symbol]):
    """Symbols by name, each made when it is first named."""

    def __missing__(self, name: str) -> Symbol:
        return self.setdefault(name, Symbol(name))


Dim = Any
"""An `int` or a `Symbolic`."""


def unwrap(dim: Dim) -> ir.Expr:
    return dim.expr if isinstance(dim, Symbolic) else arith.lift(int(dim))


def wrap(expr: ir.Expr) -> Dim:
    if isinstance(expr, _SymbolVar):
        return expr.symbol
    if expr.lo == expr.hi:
        return IntImm("int64", expr.lo)
    if expr.size > _MOST_NODES:
        raise GraphError(f"a dimension may have at most {_MOST_NODES} terms")
    return Symbolic(expr)


def as_dim(value: Any) -> Dim:
    """The dimension that a number, an expression or a `PrimValue` stands for."""
    if type(value) is int or isinstance(value, Symbolic):
        return value
    if hasattr(value, "__index__") and not isinstance(value, bool):
        return int(value)
    if isinstance(inner := getattr(value, "value", None), PrimExpr):
        return as_dim(inner)
    raise GraphTypeError(f"expected an integer or a symbolic dimension, got {value!r}")


def public(dim: Dim) -> Dim:
    return IntImm("int64", dim) if type(dim) is int else dim


def minimum(a: Dim, b: Dim) -> Dim:
    return wrap(arith.minimum(unwrap(a), unwrap(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    return wrap(arith.maximum(unwrap(a), unwrap(b)))


def ceildiv(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def product(values: Iterable[Dim]) -> Dim:
    return as_dim(math.prod(values))


def bounds(dim: Dim) -> tuple[int, int]:
    return (dim.expr.lo, dim.expr.hi) if isinstance(dim, Symbolic) else (int(dim), int(dim))


def compare(a: Dim, b: Dim) -> bool | None:
    """True if the dimensions are provably equal, False if provably different, else None."""
    if a == b:
        return True
    if isinstance(a, int) and isinstance(b, int):
        return False
    low, high = bounds(a - b)
    return False if low > 0 or high < 0 else (low == high or None)


_assumed: ContextVar[list[tuple[Dim, Dim]] | None] = ContextVar("zellige.graph.assumed", default=None)


def may_equal(a: Dim, b: Dim) -> bool:
    """Whether a type rule may take the two as equal. What it cannot prove is left to `assumptions`."""
    verdict = compare(a, b)
    if verdict is None and (assumed := _assumed.get()) is not None:
        assumed.append((a, b))
    return verdict is not False


def is_collecting_assumptions() -> bool:
    return _assumed.get() is not None


@contextmanager
def assumptions() -> Iterator[list[tuple[Dim, Dim]]]:
    """Collect the equalities that type rules rely on without proof, to check them at run time."""
    assumed: list[tuple[Dim, Dim]] = []
    token = _assumed.set(assumed)
    try:
        yield assumed
    finally:
        _assumed.reset(token)


def symbols(dim: Dim) -> list[Symbol]:
    """The symbols in a dimension, oldest first."""
    if not isinstance(dim, Symbolic):
        return []
    return [wrap(variable) for variable in sorted(dim.expr.vars, key=lambda v: v.key)]


def rebuild(expr: ir.Expr, replace: Callable[[Symbol], ir.Expr]) -> ir.Expr:
    """The normal form of `expr` with each symbol replaced."""
    if isinstance(expr, _SymbolVar):
        return replace(expr.symbol)
    if isinstance(expr, ir.Sum):
        return arith.combine([*((rebuild(atom, replace), c) for atom, c in expr.terms), (expr.offset, 1)])
    if isinstance(expr, ir.Op):
        return build.op(expr.op, *(rebuild(arg, replace) for arg in expr.args))
    return expr


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if not isinstance(dim, Symbolic):
        return dim
    if isinstance(dim, Symbol):
        return values.get(dim, dim)
    return as_dim(wrap(rebuild(dim.expr, lambda symbol: unwrap(values.get(symbol, symbol)))))


def solve(equations: Iterable[tuple[Dim, Dim]], known: dict[Symbol, Dim]) -> tuple[Dim, Dim] | None:
    """Bind the symbols on the left sides in `known`. Return a pair that is not then provably equal."""
    pairs = list(equations)
    for wanted, found in pairs:
        if isinstance(wanted, Symbol):
            known.setdefault(wanted, found)
    return next((pair for pair in pairs if not compare(substitute(pair[0], known), pair[1])), None)


def show(dim: Dim, name_of: Callable[[Symbol], str] = lambda symbol: symbol.name) -> str:
    """The dimension as script text."""

    def operand(expr: ir.Expr) -> str:
        is_infix = isinstance(expr, ir.Sum) or (isinstance(expr, ir.Op) and expr.op not in ("min", "max"))
        return f"({text(expr)})" if is_infix else text(expr)

    def term(atom: ir.Expr, factor: int) -> str:
        return text(atom) if factor == 1 else f"{text(atom)} * {factor}"

    def text(expr: ir.Expr) -> str:
        if isinstance(expr, _SymbolVar):
            return name_of(expr.symbol)
        if isinstance(expr, ir.Sum):
            parts = [(c, term(atom, abs(c))) for atom, c in expr.terms]
            parts += [(expr.offset, str(abs(expr.offset)))] * bool(expr.offset)
            added = " + ".join(part for sign, part in parts if sign > 0) or "0"
            return " - ".join([added, *(part for sign, part in parts if sign < 0)])
        if isinstance(expr, ir.Op):
            a, b = expr.args
            if expr.op in ("min", "max"):
                return f"T.{expr.op}({text(a)}, {text(b)})"
            return f"{operand(a)} { {'mul': '*', 'floordiv': '//', 'floormod': '%'}[expr.op] } {operand(b)}"
        return str(expr.lo)

    return text(dim.expr) if isinstance(dim, Symbolic) else str(int(dim))
