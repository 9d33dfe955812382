"""Dictionary keys for compile-time arguments. Arguments that could trace differently get different keys."""

import dataclasses
import enum
import functools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any, Generic, TypeVar

from zellige.dtypes import DType
from zellige.entry.staleness import Reach, State
from zellige.errors import ArgumentError, ZelligeWarning

_MOST_STATES = 8
_ATOMS = frozenset({int, str, bool, bytes, DType, type(None)})

Item = TypeVar("Item")


def _by_identity(value: object) -> Hashable:
    """For an object whose `==` gives no truth value. A bound method keeps it alive, and compares by `is`."""
    return MethodType(id, value)


def freeze(value: Any, name: str) -> Hashable:
    """A snapshot of the argument called `name`, in which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind: Any = type(value)
    if kind in _ATOMS:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple | list):
        return kind, *[freeze(item, name) for item in value]
    if (fields := _fields_of(kind)) is not None:
        frozen = [freeze(getattr(value, key), name) for key in fields]
        if len(attributes := getattr(value, "__dict__", ())) > len(fields):
            frozen += _other_attributes(kind, attributes)
        return kind, *frozen
    if isinstance(value, Mapping):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        return kind, factory, *[freeze(pair, name) for pair in value.items()]
    if isinstance(value, set | frozenset):
        return kind, frozenset(freeze(item, name) for item in value)
    if kind.__module__.startswith("zellige.language") and kind.__eq__ is not object.__eq__:
        return _by_identity(value)
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        return kind, freeze(value.item(), name)
    if hasattr(value, "__dlpack__") or not isinstance(value, Hashable):
        raise ArgumentError(
            f"argument {name!r} is fixed at compile time: expected a number, a string, a hashable object "
            f"or a container of them, got {kind.__name__}",
            hint="pass tensors to the kernel that comes back, or annotate the parameter with T.Tensor",
        )
    return kind, value


@functools.lru_cache(maxsize=256)
def _fields_of(kind: Any) -> list[str] | None:
    is_users = dataclasses.is_dataclass(kind) and not kind.__module__.startswith("zellige.ir")
    return [field.name for field in dataclasses.fields(kind)] if is_users else None


def _other_attributes(kind: Any, attributes: Any) -> Iterator[Hashable]:
    for key, item in attributes.items():
        is_cached = isinstance(getattr(kind, key, None), functools.cached_property)
        if not is_cached and key not in (_fields_of(kind) or ()):
            try:
                yield key, freeze(item, key)
            except (ArgumentError, RecursionError):
                yield key, _by_identity(item)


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
    """A dictionary whose keys are the values of the compile-time parameters `names`.

    An item is also filed under the Python state that `reach` finds from them, and is lost when that changes.
    """

    def __init__(self, names: Iterable[str], reach: Reach | None = None) -> None:
        self._names, self._reach = tuple(names), reach
        self._items: dict[Hashable, list[tuple[Item, State]]] = {}
        # Python's own equality finds an item quickly. It settles the matter for plain values, and
        # identity does for the others, which are listed with their positions.
        self._shortcuts: dict[Hashable, tuple[Item, list[tuple[int, Any]], State]] = {}

    def get(self, values: tuple[Any, ...]) -> Item | None:
        try:
            item, doubtful, state = self._shortcuts[values, *map(type, values)]
        except (KeyError, TypeError):
            return self._search(values)
        if doubtful:
            for position, value in doubtful:
                if values[position] is not value:
                    return self._search(values)
        return item if not state.slots or state.is_unchanged() else self._search(values)

    def add(self, values: tuple[Any, ...], item: Item) -> Item:
        """Store `item`, unless another thread was first. Returns what is stored."""
        arguments = list(zip(self._names, values, strict=True))
        entries = self._items.setdefault(self._key(values), [])
        entries.append((item, self._reach.watch(self, arguments) if self._reach else State([])))
        if self._reach and len(entries) > _MOST_STATES:
            changed = next((slot.label for slot in entries.pop(0)[1].slots if slot.has_changed), "its state")
            message = f"{self._reach.name} is traced again and again, as {changed} keeps changing"
            warnings.warn(f"{message}; pass it as a run-time argument", ZelligeWarning, stacklevel=3)
        return self._search(values, is_new=True) or item

    def earlier(self, values: tuple[Any, ...]) -> list[Item]:
        """The items for these values, whatever the state."""
        return [item for item, _ in self._items.get(self._key(values), ())]

    def _search(self, values: tuple[Any, ...], is_new: bool = False) -> Item | None:
        entries = tuple(self._items.get(self._key(values), ()))
        for item, state in entries:
            if state.holds():
                if (is_new or len(entries) > 1) and _is_immutable(values):
                    doubtful = [(at, value) for at, value in enumerate(values) if not _is_plain(value)]
                    self._shortcuts[values, *map(type, values)] = item, doubtful, state
                return item
        return None

    def _key(self, values: tuple[Any, ...]) -> Hashable:
        return tuple(map(freeze, values, self._names))
