"""Functions of the language that differ only in an operation, and so are made by one factory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def named(name: str, doc: str, function: Function) -> Function:
    """`function` as if it were defined under that name, for `help` and for the errors of a wrong call."""
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function
