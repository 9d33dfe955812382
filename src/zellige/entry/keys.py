"""Dictionary keys for compile-time arguments. Arguments that could trace differently get different keys."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from zellige.dtypes import DType
from zellige.errors import ArgumentError, ZelligeWarning

if TYPE_CHECKING:
    from zellige.language.slots import Slot

_MOST_STATES = 8
_ATOMS = frozenset({int, str, bool, bytes, DType, type(None)})

Item = TypeVar("Item")
Arguments = list[tuple[str, Any]]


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
        return (
            kind,
            value.default_factory if isinstance(value, defaultdict) else None,
            *[freeze(pair, name) for pair in value.items()],
        )
    if isinstance(value, set | frozenset):
        return kind, frozenset(freeze(item, name) for item in value)
    if hasattr(kind, "__dataclass_fields__") and not kind.__module__.startswith("zellige.ir"):
        fields = [field.name for field in dataclasses.fields(value)]
        others = [
            (key, _frozen_or_itself(item))
            for key, item in getattr(value, "__dict__", {}).items()
            if key not in fields and not isinstance(getattr(kind, key, None), functools.cached_property)
        ]
        return kind, *[freeze(getattr(value, key), name) for key in fields], *others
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


def _frozen_or_itself(value: Any) -> Hashable:
    try:
        return freeze(value, "")
    except (ArgumentError, RecursionError):
        return _Identity(value)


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


_changed_by_tracing: dict[Hashable, Slot] = {}
_volatile: dict[Hashable, Slot] = {}
"""What traces keep changing, such as a log. Watching it would make each trace call for the next."""


class Reach:
    """The Python state that tracing may read, which is what `functions()` and the arguments reach."""

    def __init__(self, name: str, functions: Callable[[], list[Any]]) -> None:
        self.name, self._functions = name, functions
        self._newest: dict[object, tuple[list[Slot], Arguments]] = {}

    def _slots(self, arguments: Arguments) -> list[Slot]:
        from zellige.language.snapshots import Snapshot

        functions = self._functions()
        roots = [(name, part) for name, value in arguments for part in _beyond_the_key(value)]
        found = Snapshot([*((self.name, function) for function in functions), *roots]).slots
        own_code = {(id(function), "__code__") for function in functions}
        return [slot for slot in found if slot.key not in own_code]

    def watch(self, table: object, arguments: Arguments) -> list[Slot]:
        """The slots for a new item. If that is traced only later, they gain what the trace sets up."""
        self._newest[table] = self._slots(arguments), arguments
        return self._newest[table][0]

    @contextlib.contextmanager
    def tracing(self, arguments: Arguments) -> Iterator[None]:
        from zellige.language.slots import CONTENTS

        before, newest, self._newest = self._slots(arguments), self._newest, {}
        valid = [entry for entry in newest.values() if not any(slot.has_changed for slot in entry[0])]
        yield
        for slot in (slot for slot in before if slot.has_changed):
            # A variable that changes once has been set up on first use, and is worth watching.
            is_volatile = slot.key in _changed_by_tracing or slot.key[1] == CONTENTS
            (_volatile if is_volatile else _changed_by_tracing)[slot.key] = slot
        for slots, given in valid:
            slots[:] = self._slots(given)


def _beyond_the_key(value: Any) -> Iterator[Any]:
    """The parts of an argument that `freeze` holds by reference."""
    if isinstance(value, tuple | list | set | frozenset | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _beyond_the_key(item)
    if type(value) not in (tuple, list, set, frozenset, dict) and not hasattr(value, "__dlpack__"):
        yield value


class Table(Generic[Item]):
    """A dictionary whose keys are the values of the compile-time parameters `names`.

    An item is also filed under the Python state that `reach` finds from them, and is lost when that changes.
    """

    def __init__(self, names: Iterable[str], reach: Reach | None = None) -> None:
        self._names, self._reach = tuple(names), reach
        self._items: dict[Hashable, list[tuple[Item, list[Slot]]]] = {}
        # Python's own equality finds an item quickly. It settles the matter for plain values, and
        # identity does for the others, which are listed with their positions.
        self._shortcuts: dict[Hashable, tuple[Item, list[tuple[int, Any]], list[Slot]]] = {}

    def get(self, values: tuple[Any, ...]) -> Item | None:
        try:
            item, doubtful, slots = self._shortcuts[values, *map(type, values)]
        except (KeyError, TypeError):
            return self._search(values)
        if doubtful:
            for position, value in doubtful:
                if values[position] is not value:
                    return self._search(values)
        if slots:
            for slot in slots:
                if slot.read() is not slot.old and slot.has_changed:
                    return self._search(values)
        return item

    def add(self, values: tuple[Any, ...], item: Item) -> Item:
        """Store `item`, unless another thread was first. Returns what is stored."""
        slots = self._reach.watch(self, list(zip(self._names, values, strict=True))) if self._reach else []
        entries = self._items.setdefault(self._key(values), [])
        entries.append((item, slots))
        if self._reach and len(entries) > _MOST_STATES:
            changed = next((slot.label for slot in entries.pop(0)[1] if slot.has_changed), "its state")
            message = (
                f"{self._reach.name} is traced again and again, which is slow, as {changed} keeps changing"
            )
            warnings.warn(f"{message}; pass it as a run-time argument", ZelligeWarning, stacklevel=3)
        return self._search(values) or item

    def earlier(self, values: tuple[Any, ...]) -> list[Item]:
        """The items for these values, whatever the state."""
        return [item for item, _ in self._items.get(self._key(values), ())]

    def _search(self, values: tuple[Any, ...]) -> Item | None:
        for item, slots in tuple(self._items.get(self._key(values), ())):
            slots[:] = [slot for slot in slots if slot.key not in _volatile]
            if not any(slot.has_changed for slot in slots):
                if _is_immutable(values):
                    doubtful = [(at, value) for at, value in enumerate(values) if not _is_plain(value)]
                    self._shortcuts[values, *map(type, values)] = item, doubtful, slots
                return item
        return None

    def _key(self, values: tuple[Any, ...]) -> Hashable:
        return tuple(map(freeze, values, self._names))
