"""What converters are given, and the tools that they share.

A converter takes an `Output` and then the operator's arguments, with graph expressions for tensors and
dimensions for sizes. It returns the result's elements; the importer casts and reshapes them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from zellige.errors import ZelligeError
from zellige.graph import dims, types
from zellige.graph.aten.program import Node, aten
from zellige.graph.dims import Dim
from zellige.graph.nodes import Expr
from zellige.graph.ops import composing, not_equal
from zellige.graph.ops.composing import broadcast, dtype_of, permute, reshape, shape_of, swap, window

__all__ = ["broadcast", "dtype_of", "permute", "reshape", "shape_of", "swap", "window"]

Converter = TypeVar("Converter", bound=Callable[..., Any])
Results = list[Expr | None]

CONVERTERS: dict[Any, Callable[..., Any]] = {}
_WRAPPED_FROM = {"uint8": "int64", "int8": "int32", "int16": "int32"}
"""Torch makes a float a wide integer first, so it wraps into a narrow one where `R.astype` saturates."""


class Unsupported(Exception):
    """Why an operator cannot become part of a graph."""


class Output(NamedTuple):
    """The node that is being converted, with the type of its first result and the results that are used."""

    node: Node
    shape: tuple[Dim, ...]
    dtype: str
    wanted: tuple[bool, ...]
    shared: dict[Any, Any]
    """Expressions that the nodes of one graph can share, under keys of the converters' choice."""


def converts(*names: str) -> Callable[[Converter], Converter]:
    """Register for ATen overloads such as "add.Tensor". A bare name is the default overload."""

    def register(function: Converter) -> Converter:
        for name in names:
            packet, _, overload = name.partition(".")
            CONVERTERS[getattr(getattr(aten, packet), overload or "default")] = function
        return function

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cast(x: Any, dtype: str) -> Expr:
    """A tensor, a dimension or a number as a tensor of `dtype`."""
    require(isinstance(x, Expr | int | float | dims.Symbolic), f"an operand is a {type(x).__name__}")
    if isinstance(x, Expr) and dtype in _WRAPPED_FROM and types.is_float(dtype_of(x)):
        x = x.astype(_WRAPPED_FROM[dtype])
    return composing.cast(x, dtype)


def truth(x: Expr) -> Expr:
    return x if dtype_of(x) == "bool" else not_equal(x, cast(0, dtype_of(x)))


def conformed(expr: Expr, type_: types.TensorStructInfo) -> Expr:
    try:
        require(shape_of(expr) is not None, "its shapes do not provably broadcast")
        result = reshape(cast(expr, type_.dtype), type_.dims or ())
        assert result.struct_info == type_
    except ZelligeError as error:
        raise Unsupported(error.message) from None
    return result


def filled(shape: Sequence[Dim], value: Any, dtype: str) -> Expr:
    return broadcast(cast(value, dtype), shape)
