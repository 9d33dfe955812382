"""Dictionary keys for compile-time arguments. Arguments that could trace differently get different keys."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable, Iterable, Mapping
from types import FunctionType
from typing import Any, Generic, TypeVar

from zellige.dtypes import DType
from zellige.errors import ArgumentError

_ATOMS = frozenset({int, str, bool, bytes, DType, type(None)})

Item = TypeVar("Item")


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
    kind: Any = type(value)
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
    if hasattr(kind, "__dataclass_fields__") and not kind.__module__.startswith("zellige.ir"):
        return kind, *[freeze(getattr(value, field.name), name) for field in dataclasses.fields(value)]
    if kind.__module__.startswith("zellige.language") and kind.__eq__ is not object.__eq__:
        return _Identity(value)
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        return kind, freeze(value.item(), name)
    if hasattr(value, "__dlpack__") or not isinstance(value, Hashable):
        raise ArgumentError(
            f"argument {name!r} is fixed at compile time: expected a number, a string, a hashable object "
            f"or a container of them, got {kind.__name__}",
            hint="pass tensors to the kernel that comes back, or annotate the parameter with T.Tensor",
        )
    return kind, value


def _is_plain(value: object) -> bool:
    """Whether its type and `==` already tell `value` from every other argument."""
    kind = type(value)
    if kind is float:
        return value == value and value != 0
    return kind in _ATOMS or isinstance(value, enum.Enum) or kind.__name__ == "dtype"


def _is_immutable(value: Any) -> bool:
    """Whether `freeze` will always give what it gives now."""
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if dataclasses.is_dataclass(value) and type(value).__dataclass_params__.frozen:  # type: ignore[union-attr]
        return all(_is_immutable(getattr(value, field.name)) for field in dataclasses.fields(value))
    return _is_plain(value) or isinstance(value, float | FunctionType)


class Table(Generic[Item]):
    """A dictionary whose keys are the values of the compile-time parameters `names`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = tuple(names)
        self._items: dict[Hashable, Item] = {}
        # Python's own equality finds an item quickly. It settles the matter for plain values, and
        # identity does for the others, which are listed with their positions.
        self._shortcuts: dict[Hashable, tuple[Item, list[tuple[int, Any]]]] = {}

    def get(self, values: tuple[Any, ...]) -> Item | None:
        try:
            item, doubtful = self._shortcuts[values, *map(type, values)]
        except (KeyError, TypeError):
            return self._items.get(self._key(values))
        for position, value in doubtful:
            if values[position] is not value:
                return self._items.get(self._key(values))
        return item

    def add(self, values: tuple[Any, ...], item: Item) -> Item:
        """Store `item`, unless another thread was first. Returns what is stored."""
        item = self._items.setdefault(self._key(values), item)
        if _is_immutable(values):
            doubtful = [(position, value) for position, value in enumerate(values) if not _is_plain(value)]
            self._shortcuts[values, *map(type, values)] = item, doubtful
        return item

    def _key(self, values: tuple[Any, ...]) -> Hashable:
        return tuple(map(freeze, values, self._names))
