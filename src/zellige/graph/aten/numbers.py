"""Floats that follow from dynamic sizes, such as `1 / math.sqrt(x.shape[-1])`, as tensors of rank 0."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from zellige.graph import ops as R
from zellige.graph.aten.conversions import cast, require
from zellige.graph.dims import Dim
from zellige.graph.nodes import Expr

_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": lambda *terms: functools.reduce(R.add, terms),
    "Mul": lambda *factors: functools.reduce(R.multiply, factors),
    "FloatPow": R.power,
    "FloatTrueDiv": R.divide,
    "IntTrueDiv": R.divide,
    "OpaqueUnaryFn_sqrt": R.sqrt,
    "ToFloat": lambda x: x,
}


def float_tensor(expr: Any, dim_of: Callable[[Any], Dim]) -> Expr:
    """The value of a SymPy expression, in Python's precision. `dim_of` converts its integer parts."""
    if expr.is_Number:
        return cast(float(expr), "float64")
    if expr.is_integer:
        return cast(dim_of(expr), "float64")
    require(type(expr).__name__ in _FUNCTIONS, "a number is known only at run time")
    return _FUNCTIONS[type(expr).__name__](*(float_tensor(arg, dim_of) for arg in expr.args))
