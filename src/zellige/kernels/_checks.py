"""Argument errors, and the checks that the launcher cannot make.

It checks dtypes, shapes, strides and devices against a program's parameters, under the same names.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch

from zellige.errors import ArgumentError

PLAIN_FLOATS = (torch.bfloat16, torch.float32)
MATRIX_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class LibraryArgumentError(ArgumentError, AssertionError):
    """A bad argument to a library function. It is an `AssertionError`, as TileKernels' are."""


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    return repr(value) if isinstance(value, str | int | float | torch.dtype | None) else type(value).__name__


def reject(name: str, expected: str, got: object) -> NoReturn:
    raise LibraryArgumentError(f"argument {name!r}: expected {expected}, got {_describe(got)}")


def shape_of(tensor: Any, name: str, *ranks: int) -> torch.Size:
    """The shape of a tensor that has one of `ranks`, or any rank if none is given."""
    if not isinstance(tensor, torch.Tensor):
        reject(name, "a tensor", tensor)
    shape = tensor.shape
    if ranks and len(shape) not in ranks:
        reject(name, f"rank {' or '.join(map(str, ranks))}", tensor)
    return shape


def one_of(value: Any, name: str, allowed: Collection[Any]) -> None:
    if isinstance(value, torch.Tensor) or value not in allowed:
        reject(name, " or ".join(map(repr, allowed)), value)


def dtype_among(dtype: torch.dtype, name: str, allowed: Collection[torch.dtype] = PLAIN_FLOATS) -> None:
    if dtype not in allowed:
        reject(name, f"dtype {' or '.join(map(str, allowed))}", dtype)


def positive(value: Any, name: str, highest: int | None = None) -> None:
    if type(value) is not int or value < 1 or (highest is not None and value > highest):
        reject(name, "a positive integer" if highest is None else f"an integer from 1 to {highest}", value)


def positive_number(value: Any, name: str) -> None:
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        reject(name, "a positive number", value)


def without_gradient(value: Any, name: str) -> None:
    """For a number that a layer's backward pass takes for a constant."""
    if isinstance(value, torch.Tensor) and value.requires_grad:
        reject(name, "a number, since it gets no gradient", value)


def not_empty(name: str, *extents: int) -> None:
    """Only the token axis of a tensor may be empty."""
    if not all(extents):
        reject(name, "positive extents on every axis but the tokens'", extents)


def pair(value: Any, name: str) -> Sequence[Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        reject(name, "a pair", value)
    return value


def together(first: object, first_name: str, second: object, second_name: str) -> None:
    """Two optional arguments that come both or not at all."""
    if (first is None) != (second is None):
        absent, present = (first_name, second_name) if first is None else (second_name, first_name)
        reject(absent, f"a value, since {present!r} is given", None)
