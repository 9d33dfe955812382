"""Single numbers that a graph needs no argument for: constants, and floats that follow from sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from zellige.graph import ops as R
from zellige.graph.aten.conversions import Unsupported, cast, require
from zellige.graph.aten.program import SYMBOLIC, Value, aten, map_values
from zellige.graph.dims import Dim
from zellige.graph.nodes import Expr

_DEEPEST_CONSTANT = 8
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
    """A SymPy expression such as `1 / sqrt(n)` as a tensor of rank 0. `dim_of` converts its integer parts."""
    if expr.is_Number:
        return cast(float(expr), "float64")
    if expr.is_integer:
        return cast(dim_of(expr), "float64")
    require(type(expr).__name__ in _FUNCTIONS, "a number is known only at run time")
    return _FUNCTIONS[type(expr).__name__](*(float_tensor(arg, dim_of) for arg in expr.args))


def _constant(value: Value, depth: int) -> torch.Tensor:
    node = value.producer
    require(isinstance(value.example, torch.Tensor) and value.example.dim() == 0, "it is no single number")
    require(node and node.result is value and not node.has_effects and depth < _DEEPEST_CONSTANT, "it varies")
    assert node is not None
    if node.op is aten.lift_fresh_copy.default and type(node.args[0].data) is torch.Tensor:
        return node.args[0].data  # A literal. Any other captured tensor may change between calls.
    require(node.op is aten._to_copy.default or torch.Tag.pointwise in node.op.tags, "it varies")
    require(not any(isinstance(argument, SYMBOLIC) for argument in node.args), "it follows from a size")
    args, kwargs = map_values((node.args, node.kwargs), lambda operand: _constant(operand, depth + 1))
    return node.op(*args, **kwargs)


def scalar_constant(value: Value) -> Any:
    """The number in a tensor such as `torch.tensor(64.0).sqrt()`, or None."""
    try:
        with unset_fake_temporarily():  # AOTAutograd calls its compilers in a fake mode.
            return _constant(value, 0).item() if value.producer else None
    except Unsupported:
        return None
