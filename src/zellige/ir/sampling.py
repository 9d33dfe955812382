"""Index arithmetic worked out for many values of its counters at once, to find a fault's witness.

A witness proves a fault. Finding none proves little, since a long loop is sampled at its two ends only.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zellige.dtypes import index
from zellige.ir import arith, build, walk
from zellige.ir.expr import Const, Expr, Load, Op, Sum, Var
from zellige.ir.stmt import Block, For, If, Jump, Kernel, Let, Parallel, Stmt, While

_MOST_POINTS = 1 << 17
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne")},
    **{"and": operator.and_, "or": operator.or_, "not": lambda a: a == 0, "cast": lambda a: a + 0},
    **{"bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor},
    **{"shl": operator.lshift, "shr": operator.rshift},
    "floordiv": lambda a, b: a // (b + (b == 0)) * (b != 0),
    "floormod": lambda a, b: a % (b + (b == 0)),
    "min": lambda a, b: b + (a - b) * (a < b),
    "max": lambda a, b: b + (a - b) * (a > b),
    "select": lambda test, a, b: test * a + ~test * b,
}

UNKNOWN = Var("unknown", build.TRUE.dtype)
"""A condition that nothing can work out."""


class Counter(NamedTuple):
    var: Var
    extent: Expr


Path = tuple[Counter | Expr, ...]
"""The loops and the conditions around a statement, outermost first."""


_Steps = Sequence[Counter | Expr]
_Given = Mapping[Expr, int] | None


def tests(path: Path) -> list[Expr]:
    """The extents and the conditions that say whether a statement is reached."""
    return [step.extent if isinstance(step, Counter) else step for step in path]


def launch_path(kernel: Kernel) -> tuple[Counter, ...]:
    """A counter for each axis of the grid, and last the thread's."""
    return *map(Counter, kernel.blocks, kernel.grid), Counter(kernel.thread, arith.lift(kernel.threads))


def paths(block: Block, path: Path = ()) -> Iterator[tuple[Stmt, Path]]:
    """Every statement at any depth, in source order. What a jump may skip is under `UNKNOWN`."""
    for stmt in block:
        yield stmt, path
        match stmt:
            case If(condition, then, otherwise):
                yield from paths(then, (*path, condition))
                yield from paths(otherwise, (*path, build.not_(condition)))
            case For() | Parallel() | While():
                counters = map(Counter, walk.bound_vars(stmt), walk.exprs_of(stmt))
                stops = isinstance(stmt, While) or any(map(walk.escaping_jumps, stmt.body))
                yield from paths(stmt.body, (*path, *counters, *(UNKNOWN,) * stops))
        if UNKNOWN not in path[-1:] and not isinstance(stmt, Jump) and walk.escaping_jumps(stmt):
            path = (*path, UNKNOWN)


class Definitions(dict[Var, Expr]):
    """The value of each `Let`."""

    def __init__(self, block: Block) -> None:
        super().__init__((stmt.var, stmt.value) for stmt in walk.statements(block) if isinstance(stmt, Let))

    def behind(self, exprs: Iterable[Expr]) -> list[Expr]:
        """`exprs`, and the values of the names that they use at any remove."""
        return walk.reached(exprs, lambda expr: (self[var] for var in expr.vars if var in self))

    def operands(self, expr: Expr) -> Sequence[Expr]:
        """What `expr` is computed from, which for a name is its value."""
        return (self[expr],) if isinstance(expr, Var) and expr in self else expr.args

    def inputs(self, exprs: Iterable[Expr]) -> set[Var]:
        """The variables that `exprs` depend on, other than those of `Let`s."""
        return {var for expr in self.behind(exprs) for var in expr.vars if var not in self}


def _number(value: int, like: Expr) -> Any:
    import numpy as np

    return np.bool_(value) if like.dtype == "bool" else np.int64(value)


class Points:
    """A grid of values of a path's counters. A value is a NumPy array over it, or None if it is unknown."""

    def __init__(
        self, path: _Steps, definitions: Definitions, given: _Given = None, most: int = _MOST_POINTS
    ) -> None:
        import numpy as np

        self._definitions, counters = definitions, [step for step in path if isinstance(step, Counter)]
        start = {leaf: _number(n, leaf) for leaf, n in (given or {}).items() if leaf is not UNKNOWN}
        self._known: dict[Expr, Any] = dict(start)
        self.holds: Any = np.True_
        """The points at which the loops and the conditions so far are entered."""
        self.is_certain = True
        """Whether all of those could be worked out."""
        self.is_whole = True
        """Whether no value of a counter is left out."""
        sizes = [var.hi + 1 if (n := self.value(extent)) is None else int(n) for var, extent in counters]
        self._known, longest = start, most
        while longest > 2 and math.prod(min(max(size, 1), longest) for size in sizes) > most:
            longest //= 2
        for axis, (var, extent) in enumerate(counters):
            limit = self.value(extent)
            count = max(1 if limit is None else int(limit.max()), 1)
            half, self.is_whole = longest // 2, self.is_whole and limit is not None and count <= longest
            ends = np.arange(count) if count <= longest else np.r_[:half, count - half : count]
            self._known[var] = ends.reshape(-1, *(1,) * axis)
            self.holds = self.holds & (self._known[var] < (count if limit is None else limit))
        for condition in (step for step in path if isinstance(step, Expr)):
            self.require(condition)

    def require(self, condition: Expr) -> None:
        for part in build.conjuncts(condition):
            if (value := self.value(part)) is None:
                self.is_certain = False
            else:
                self.holds = self.holds & value

    def value(self, expr: Expr) -> Any:
        if expr not in self._known:
            is_opaque = isinstance(expr, Load) or expr.dtype.is_float
            self._known[expr] = None if is_opaque else self._work_out(expr)
        return self._known[expr]

    def _work_out(self, expr: Expr) -> Any:
        import numpy as np

        if isinstance(expr, Const) or expr.lo == expr.hi:
            return None if abs(expr.lo) >> 62 else _number(expr.lo, expr)
        if isinstance(expr, Var):
            return self.value(self._definitions[expr]) if expr in self._definitions else None
        args = [self.value(arg) for arg in expr.args]
        if any(arg is None for arg in args):
            return None
        with np.errstate(over="ignore"):
            if isinstance(expr, Sum):
                if any(abs(number) >> 62 for number in (expr.offset, *(c for _, c in expr.terms))):
                    return None
                return sum((arg * c for arg, (_, c) in zip(args, expr.terms, strict=True)), expr.offset)
            if not isinstance(expr, Op) or expr.op not in _OPERATORS:
                return None
            result = _OPERATORS[expr.op](*args)
        if expr.dtype == "bool":
            return result != 0
        fits = expr.dtype == index or expr.dtype.lowest <= result.min() <= result.max() <= expr.dtype.highest
        return result if fits else None

    def columns(self, *values: Any) -> Any:
        """A row for each point that holds, and a column for each of `values`."""
        import numpy as np

        holds, *spread = np.broadcast_arrays(self.holds, *values)
        return np.stack([column[holds] for column in spread], -1).astype(np.int64)


def _numbered(rows: Any) -> Any:
    """For each row, a number that equal rows share."""
    import numpy as np

    numbers = np.zeros(len(rows), np.int64)
    for column in rows.T:
        ranks = np.unique(column, return_inverse=True)[1]
        numbers = np.unique(numbers * len(rows) + ranks, return_inverse=True)[1]
    return numbers


def count_distinct(rows: Any) -> int:
    return int(_numbered(rows).max(initial=-1)) + 1


def crosses(writes: Any, reads: Any, units: int) -> bool:
    """Whether a unit of work reads a place that only others write. A row is a place, then `units` numbers."""
    import numpy as np

    rows, split = np.concatenate((writes, reads)), len(writes)
    places, visits = _numbered(rows[:, : rows.shape[1] - units]), _numbered(rows)
    return bool((np.isin(places[split:], places[:split]) & ~np.isin(visits[split:], visits[:split])).any())


def tabulated(expr: Expr, var: Var) -> list[Any]:
    """For each value of the counter `var`, that of `expr`, which uses nothing else."""
    points = Points([Counter(var, arith.lift(var.hi + 1))], Definitions(()))
    if (value := points.value(expr)) is not None:
        return list(points.columns(value)[:, 0].tolist())
    results = (walk.substitute(expr, {var: arith.lift(number)}) for number in range(var.hi + 1))
    return [result.value if isinstance(result, Const) else result for result in results]
