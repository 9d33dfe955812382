"""Tells whether the Python state that a `@jit` function was traced in still holds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from zellige.runtime.host_code import HostCode

if TYPE_CHECKING:
    from zellige.language.slots import Slot

Arguments = list[tuple[str, Any]]

_changed_by_tracing: dict[Hashable, Slot] = {}
_volatile: dict[Hashable, Slot] = {}
"""What traces keep changing, such as a log. Watching it would make each trace call for the next."""


class State:
    """What one item was built in. Each call runs `is_unchanged`, which is therefore generated."""

    def __init__(self, slots: list[Slot]) -> None:
        self.watch(slots)

    def watch(self, slots: list[Slot]) -> None:
        code = HostCode()
        for slot in slots:
            read = slot.read if isinstance(slot.read, functools.partial) else functools.partial(slot.read)
            value = f"{code.refer(read.func)}({', '.join(map(code.refer, read.args))})"
            old, itself = code.refer(slot.old), code.refer(slot)
            code.line(f"if {value} is not {old} and {itself}.has_changed: return False")
        code.line("return True")
        self.slots, self.is_unchanged = slots, code.finish("")

    def holds(self) -> bool:
        if self.is_unchanged():
            return True
        if len(steady := [slot for slot in self.slots if slot.key not in _volatile]) < len(self.slots):
            self.watch(steady)
        return self.is_unchanged()


class Reach:
    """The Python state that tracing may read, which is what `functions()` and the arguments reach."""

    def __init__(self, name: str, functions: Callable[[], list[Any]]) -> None:
        self.name, self._functions = name, functions
        self._newest: dict[object, tuple[State, Arguments]] = {}

    def _slots(self, arguments: Arguments) -> list[Slot]:
        from zellige.language.snapshots import Snapshot

        functions = self._functions()
        roots = [(name, part) for name, value in arguments for part in _beyond_the_key(value)]
        found = Snapshot([*((self.name, function) for function in functions), *roots]).slots
        own_code = {(id(function), "__code__") for function in functions}
        return [slot for slot in found if slot.key not in own_code]

    def watch(self, table: object, arguments: Arguments) -> State:
        """The state of a new item. If that is traced only later, it gains what the trace sets up."""
        self._newest[table] = State(self._slots(arguments)), arguments
        return self._newest[table][0]

    @contextlib.contextmanager
    def tracing(self, arguments: Arguments) -> Iterator[None]:
        from zellige.language.slots import CONTENTS

        before, newest, self._newest = self._slots(arguments), self._newest, {}
        valid = [entry for entry in newest.values() if entry[0].holds()]
        yield
        for slot in (slot for slot in before if slot.has_changed):
            # A variable that changes once has been set up on first use, and is worth watching.
            is_volatile = slot.key in _changed_by_tracing or slot.key[1] == CONTENTS
            (_volatile if is_volatile else _changed_by_tracing)[slot.key] = slot
        for state, given in valid:
            state.watch(self._slots(given))


def _beyond_the_key(value: Any) -> Iterator[Any]:
    """The parts of an argument that `freeze` holds by reference."""
    fields = getattr(type(value), "__dataclass_fields__", None)
    if fields is not None and getattr(value, "__dict__", {}).keys() <= fields.keys():
        yield type(value)
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list | set | frozenset | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _beyond_the_key(item)
    if type(value) not in (tuple, list, set, frozenset, dict) and not hasattr(value, "__dlpack__"):
        yield value
