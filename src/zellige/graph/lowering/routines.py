"""The one path from sizes to launches, for built graphs, `torch.compile` and loaded exports alike.

Each of those says what its sizes must satisfy, and where its kernels come from.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zellige import ir
from zellige.graph.lowering.launches import Agenda, Equipment, Launches, Size
from zellige.graph.ops.checks import unmet
from zellige.runtime import host_code
from zellige.runtime.collector import collector_paused

_MOST_REMEMBERED_SHAPES = 256
_evaluator = functools.lru_cache(maxsize=8192)(host_code.evaluator)


def remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) >= _MOST_REMEMBERED_SHAPES:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value


class Condition(NamedTuple):
    """The sizes must give `expr` a value from `least` to `most`. `error` says why some do not."""

    expr: ir.Expr
    error: Callable[[ir.Expr, Size], Exception]
    least: float = 0
    most: float = math.inf

    def holds(self, size: Size) -> bool:
        try:
            return self.least <= size(self.expr) <= self.most
        except ZeroDivisionError:
            return False


def required(slack: ir.Expr, text: str) -> Condition:
    return Condition(slack, lambda _, size: unmet(text, {var.name: size(var) for var in slack.vars}))


def equal(a: ir.Expr, b: ir.Expr, error: Callable[[ir.Expr, ir.Expr, Size], Exception]) -> Condition:
    return Condition(ir.arith.sub(a, b), lambda _, size: error(a, b, size), 0, 0)


class Routine(dict[tuple[Any, tuple[int, ...]], Launches]):
    """`routine[place, values of the symbols]` gives launches. A dict, so that known sizes run no Python."""

    def __init__(
        self,
        agenda: Agenda,
        symbols: Sequence[ir.Var],
        conditions: Sequence[Condition],
        equip: Callable[[Any, Size], Equipment],
        uses_graphs: bool,
    ) -> None:
        self._agenda, self._symbols, self._conditions = agenda, symbols, conditions
        self._equip, self._uses_graphs = equip, uses_graphs

    @collector_paused()
    def __missing__(self, key: tuple[Any, tuple[int, ...]]) -> Launches:
        place, sizes = key[0], dict(zip(self._symbols, key[1], strict=True))
        size = functools.cache(lambda expr: _evaluator(expr)(sizes) if expr.vars else expr.lo)
        for condition in self._conditions:
            if not condition.holds(size):
                raise condition.error(condition.expr, size)
        return remember(self, key, Launches(self._agenda, size, self._equip(place, size), self._uses_graphs))
