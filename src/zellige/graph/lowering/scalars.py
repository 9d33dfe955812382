"""The scalar functions of `map` tensors, in the tile language.

Their arguments are at least 32 bits wide if they are floats. Inside a kernel a narrow float is
rounded only by `astype`, ahead of a comparison or a step function, and when it is stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import zellige.language as T


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + T.exp(-x))


def _like(x: Any, number: float) -> Any:
    """A literal of x's own precision. A bare one would be float32."""
    return T.cast(T.float64(number), x.dtype)


def _extreme(is_max: bool) -> Callable[[Any, Any], Any]:
    def choose(a: Any, b: Any) -> Any:
        if a.dtype == "bool":
            return a | b if is_max else a & b
        wins = a > b if is_max else a < b
        return T.Select(wins | (a != a) if a.dtype.is_float else wins, a, b)

    return choose


def _gelu_tanh(x: Any) -> Any:
    return x * _sigmoid(_like(x, 2 * math.sqrt(2 / math.pi)) * (x + _like(x, 0.044715) * x * x * x))


def _power(base: Any, exponent: Any) -> Any:
    return (
        base ** int(exponent.value)
        if exponent.is_constant and exponent.value in (2, 3)
        else T.pow(base, exponent)
    )


COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": lambda a, b: a == b,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "is_peak": lambda x, peak: (x == peak) | (x != x),
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "not_equal": lambda a, b: a != b,
}
DISCONTINUOUS = frozenset({*COMPARISONS, "astype", "ceil", "floor", "round", "trunc"})

COSTLY: dict[str, Callable[..., Any]] = {
    **{name: getattr(T, name) for name in ("cos", "erf", "exp", "log", "rsqrt", "sin", "sqrt", "tanh")},
    **{name: getattr(T, name) for name in ("acos", "asin", "atan", "cosh", "expm1", "log1p", "sinh", "tan")},
    "nn.gelu": lambda x: x * (1 + T.erf(x * _like(x, math.sqrt(0.5)))) * 0.5,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.silu": lambda x: x / (1 + T.exp(-x)),
    "power": _power,
    "sigmoid": _sigmoid,
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **COSTLY,
    **{name: getattr(T, name) for name in ("abs", "ceil", "floor", "round")},
    **{name: getattr(T, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "trunc")},
    "add": lambda a, b: a + b,
    "astype": lambda x: x,
    "choose": T.if_then_else,
    "copy": lambda x: x,
    "divide": lambda a, b: a / b if a.dtype.is_float else T.truncdiv(a, b),
    "floor_divide": T.floordiv,
    "floor_mod": T.floormod,
    "logical_and": lambda a, b: a & b,
    "logical_not": T.Not,
    "logical_or": lambda a, b: a | b,
    "maximum": _extreme(True),
    "minimum": _extreme(False),
    "multiply": lambda a, b: a * b,
    "negative": lambda x: -x,
    "nn.relu": lambda x: T.Select(x < 0, T.cast(0, x.dtype), x),
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "subtract": lambda a, b: a - b,
    "where": T.Select,
}
