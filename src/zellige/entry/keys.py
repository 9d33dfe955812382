"""Dictionary keys for compile-time arguments. Arguments that could trace differently get different keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from zellige.dtypes import DType
from zellige.errors import ArgumentError

_ATOMS = frozenset({int, str, bool, bytes, DType, type(None)})


class _Identity:
    """Stands for an object whose `==` does not give a truth value, and keeps it alive."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def freeze(value: Any, name: str) -> Hashable:
    """A snapshot of the argument called `name`, in which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(value)
    if kind in _ATOMS:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple | list):
        return kind, *[freeze(item, name) for item in value]
    if isinstance(value, Mapping):
        return kind, *[freeze(pair, name) for pair in value.items()]
    if isinstance(value, set | frozenset):
        return kind, frozenset(freeze(item, name) for item in value)
    if dataclasses.is_dataclass(kind) and not kind.__module__.startswith("zellige.ir"):
        return kind, *[freeze(getattr(value, field.name), name) for field in dataclasses.fields(value)]
    if kind.__module__.startswith("zellige.language") and kind.__eq__ is not object.__eq__:
        return _Identity(value)
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        return kind, freeze(value.item(), name)
    if hasattr(value, "__dlpack__") or not isinstance(value, Hashable):
        raise ArgumentError(
            f"argument {name!r} is fixed at compile time: expected a number, a string, a hashable object "
            f"or a container of them, got {kind.__name__}",
            hint="to pass a tensor, annotate the parameter with T.Tensor",
        )
    return kind, value


def is_plain(value: object) -> bool:
    """Whether its type and `==` already tell `value` from every other argument."""
    kind = type(value)
    return kind in _ATOMS or (kind is float and value == value and value != 0) or kind.__name__ == "dtype"
