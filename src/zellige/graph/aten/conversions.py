"""What converters are given, and the tools that they share.

A converter takes an `Output` and then the operator's arguments, with graph expressions for tensors and
dimensions for sizes. It returns the result's elements; the importer casts and reshapes them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from zellige.errors import ZelligeError
from zellige.graph import dims, types
from zellige.graph import ops as R
from zellige.graph.aten.program import Node, aten
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Expr, const
from zellige.graph.ops.registry import op_name

Converter = TypeVar("Converter", bound=Callable[..., Any])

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


def shape_of(x: Expr) -> tuple[Dim, ...]:
    return x.struct_info.dims


def dtype_of(x: Expr) -> str:
    return x.struct_info.dtype


@functools.lru_cache(maxsize=1024)
def _scalar(text: str, value: Any, dtype: str) -> Expr:
    """`text` keeps 0.0 and -0.0 apart in the cache."""
    return const(value, dtype)


def cast(x: Any, dtype: str) -> Expr:
    """A tensor, a dimension or a number as a tensor of `dtype`."""
    if isinstance(x, dims.Symbolic):
        size: Dim = x
        return cast(R.reshape(R.arange(size, size + 1), ()), dtype)
    if isinstance(x, Expr):
        if dtype in _WRAPPED_FROM and types.is_float(dtype_of(x)):
            x = R.astype(x, _WRAPPED_FROM[dtype])
        return x if dtype_of(x) == dtype else R.astype(x, dtype)
    require(isinstance(x, int | float), f"an operand is a {type(x).__name__}")
    return _scalar(repr(x), x, dtype)


def reshape(x: Expr, shape: Sequence[Dim]) -> Expr:
    while isinstance(x, Call) and op_name(x) == "reshape" and shape_of(x) != tuple(shape):
        x = x.args[0]
    return x if shape_of(x) == tuple(shape) else R.reshape(x, shape)


def conformed(expr: Expr, type_: types.TensorStructInfo) -> Expr:
    try:
        require(shape_of(expr) is not None, "its shapes do not provably broadcast")
        result = reshape(cast(expr, type_.dtype), type_.dims or ())
        assert result.struct_info == type_
    except ZelligeError as error:
        raise Unsupported(error.message) from None
    return result


def broadcast(x: Expr, shape: Sequence[Dim]) -> Expr:
    return x if shape_of(x) == tuple(shape) else R.broadcast_to(x, shape)


def permute(x: Expr, axes: Sequence[int]) -> Expr:
    axes = [axis % len(axes) for axis in axes]
    if isinstance(x, Call) and op_name(x) == "permute_dims":
        x, axes = x.args[0], [x.attrs.axes[axis] for axis in axes]
    return x if axes == sorted(axes) else R.permute_dims(x, axes)


def swap(x: Expr, first: int, second: int) -> Expr:
    axes = list(range(len(shape_of(x))))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


def window(x: Expr, axis: int, first: Dim, length: Dim, step: int = 1) -> Expr:
    """`length` elements from `first`, which lie within the axis."""
    if first == 0 and step == 1 and length == shape_of(x)[axis]:
        return x
    return R.strided_slice(x, [axis], [first], [first + length * step], [step], assume_inbound=True)


def positions(shape: Sequence[Dim], axis: int) -> Expr:
    """Each element's index along `axis`, in a form that broadcasts to `shape`."""
    return reshape(R.arange(shape[axis]), [n if a == axis % len(shape) else 1 for a, n in enumerate(shape)])


def filled(shape: Sequence[Dim], value: Any, dtype: str) -> Expr:
    return broadcast(cast(value, dtype), shape)
