"""The Python state that some code can reach, and whether any of it has changed since.

A trace bakes in what Python held at that moment. So a `@jit` function compares a snapshot before it
reuses a kernel, and a run-time loop or branch compares one to learn that its body changed something.

The walk starts from functions and values. It follows closures, containers and the user's functions and
classes, and only those globals and attributes that the code it has met names. The code of libraries
is opaque, but the environment, some of torch's settings and the generators of random numbers are watched.
"""

import builtins
import collections
import contextlib
import functools
import gc
import inspect
import itertools
import operator
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from functools import partial
from typing import Any

from zellige.language import bytecode, slots
from zellige.language.bytecode import ANY_USE, OUTLINE, WHOLE, Uses
from zellige.language.slots import ABSENT, CONTENTS, Slot
from zellige.language.sources import is_ours, package_of, package_of_module

Labelled = Iterable[tuple[str, Any]]
CACHED: Any = type(functools.cache(id))
_ATOMS = frozenset({int, float, bool, complex, str, bytes, range, type(None), object, types.CodeType})
_NAME_ANY_ATTRIBUTE = frozenset(
    {"getattr", "hasattr", "setattr", "vars", "__dict__", "asdict", "astuple", "_asdict", "attrgetter"}
)
_WRAPPED: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((functools.partial, functools.partialmethod), ("func", "args", "keywords")),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
    types.MethodType: ("__func__", "__self__"),
    **dict.fromkeys((types.BuiltinMethodType, types.MethodWrapperType), ("__self__",)),
}
_TORCH_SETTINGS: dict[str, Callable[[Any], Any]] = {
    "get_default_dtype": operator.methodcaller("get_default_dtype"),
    "get_float32_matmul_precision": operator.methodcaller("get_float32_matmul_precision"),
    "are_deterministic_algorithms_enabled": operator.methodcaller("are_deterministic_algorithms_enabled"),
    "allow_tf32": operator.attrgetter(
        "backends.cuda.matmul.fp32_precision", "backends.cudnn.conv.fp32_precision"
    ),
}
_WITHOUT_VARIABLES = ("python", "zellige", "torch", "numpy")
"""No program sets the attributes of their modules, so no call should pay for watching them."""
_MOST_KEYS_WATCHED_APART = 16


class Snapshot:
    """The state that `values` reach, and that the code of each of `frames` reaches in its globals."""

    def __init__(
        self, values: Labelled, frames: Sequence[types.FrameType] = (), names_any_attribute: bool = False
    ) -> None:
        self.slots: list[Slot] = []
        self.names_any_attribute = names_any_attribute
        self.defaults: dict[int, tuple[dict[str, Any], set[str], frozenset[str]]] = {}
        """For each object, its attributes, those of its class, and the names that it had."""
        self._pending = list(values)
        self._seen: dict[int, Any] = {}
        self._watched: set[tuple[int, Any, Any]] = set()
        self._attributes: dict[str, Uses] = {}
        self._namespaces: list[tuple[str, Any, Mapping[str, Any]]] = []
        codes = [frame.f_code for frame in frames]
        codes += [value.__code__ for _, value in self._pending if isinstance(value, types.FunctionType)]
        self._followed = {None, *(package_of(c.co_filename) for c in codes if not is_ours(c.co_filename))}
        for frame in frames:
            self._code(frame.f_code, frame.f_globals)
        while self._pending:
            while self._pending:
                label, value = self._pending.pop()
                if type(value) not in _ATOMS and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(label, value)
            # Code that was met later may name attributes of objects that were met earlier.
            for namespace in self._namespaces:
                self._named_attributes(*namespace)
        if id(torch := sys.modules.get("torch")) in self._seen:
            self._torch_settings(torch)
        del self._seen, self._namespaces

    def changed(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.has_changed]

    def _meet(self, label: str, *values: Any) -> None:
        self._pending += [(label, v) for v in values if type(v) not in _ATOMS and id(v) not in self._seen]

    def _follows(self, kind: type) -> bool:
        return package_of_module(sys.modules.get(kind.__module__)) in self._followed

    def _is_new(self, owner: Any, name: Any, use: Any = None) -> bool:
        key = id(owner), name, use
        return key not in self._watched and not self._watched.add(key)  # type: ignore[func-returns-value]

    def _watch(self, label: str, owner: Any, key: Any, read: Callable[[], Any], write: Any = None) -> Any:
        self.slots.append(Slot(read, old := read(), label, (id(owner), key), write))
        return old

    def _variable(self, label: str, owner: Any, name: Any, uses: Uses, read: Any, write: Any) -> None:
        """Of a container or an array, only what the code asks for is watched, if that is known."""
        value = read()
        if isinstance(value, types.ModuleType) and package_of_module(value) in _WITHOUT_VARIABLES:
            self._meet(label, value)
        elif value is os.environ or value is os.getenv:
            self._environment(uses)
        elif WHOLE in uses or not _is_watched_in_parts(value, uses):
            if self._is_new(owner, name):
                self._meet(label, self._watch(label, owner, name, read, write))
        else:
            for use in (use for use in uses if self._is_new(owner, name, use)):
                if use == OUTLINE:
                    self._watch(label, value, CONTENTS, partial(slots.outline, read))
                else:
                    part = f"{label}[{use[0]!r}]"
                    self._meet(part, self._watch(part, value, use[0], partial(slots.item_of, read, *use)))

    def _environment(self, uses: Uses) -> None:
        variables = os.environ._data  # type: ignore[attr-defined]
        restore = partial(slots.restore_environment, dict(variables))
        for use in (use for use in uses if self._is_new(variables, use)):
            if isinstance(use, tuple):
                read = partial(variables.get, os.environ.encodekey(str(use[0])))
                self._watch(f"os.environ[{use[0]!r}]", variables, use, read, restore)
            else:
                self._watch("os.environ", variables, use, partial(slots.contents, variables), restore)

    def _item(self, label: str, owner: Any, items: Any, name: Any, uses: Uses) -> None:
        write = partial(slots.set_attribute if isinstance(owner, type) else slots.set_item, owner, name)
        self._variable(label, owner, name, uses, partial(items.get, name, ABSENT), write)

    def _field(self, label: str, owner: Any, name: str, uses: Uses) -> None:
        read, write = partial(slots.attribute, owner, name), partial(slots.set_attribute, owner, name)
        self._variable(label, owner, name, uses, read, write)

    def _code(self, code: types.CodeType, names: dict[str, Any]) -> None:
        found = bytecode.mentions(code)
        for name, uses in found.attributes.items():
            self._attributes[name] = uses | self._attributes.get(name, uses)
        self.names_any_attribute |= not _NAME_ANY_ATTRIBUTE.isdisjoint(itertools.chain(*found[:2]))
        for name, uses in found.globals.items():
            if name in names or not hasattr(builtins, name):
                self._item(name, names, names, name, uses)
        for name in found.imports:
            for full in (name, f"{names.get('__package__')}.{name}".rstrip(".")):
                self._meet(full, sys.modules.get(full))

    def _named_attributes(self, label: str, owner: Any, items: Mapping[str, Any]) -> None:
        is_library = isinstance(owner, types.ModuleType)
        takes_all = self.names_any_attribute and not is_library
        if takes_all and owner is items and self._is_new(items, CONTENTS):
            self._count(label, items, items)
        for name in list(items) if takes_all else items.keys() & self._attributes.keys():
            uses = ANY_USE if takes_all else self._attributes[name]
            value, part = items[name], f"{label}.{name}"
            if str(name).startswith("__"):
                continue
            if is_library and (value is os.environ or value is os.getenv):
                self._environment(uses)
            elif is_library:
                self._meet(part, value)
            elif isinstance(value, types.MemberDescriptorType) and not isinstance(owner, type):
                self._field(part, owner, name, uses)
            else:
                self._item(part, owner, items, name, uses)

    def _count(self, label: str, owner: Any, items: Mapping[str, Any], cached: Any = None) -> None:
        """Watch for new attributes, but for `cached` properties whose values cannot change."""
        self._is_new(owner, CONTENTS)
        count = partial(slots.count_uncached, items, cached) if cached else items.__len__
        write = partial(slots.keep_first, owner, items)
        self._watch(f"the attributes of {label}", owner, CONTENTS, count, write)

    def _visit(self, label: str, value: Any) -> None:
        kind = type(value)
        if kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):
                self._meet(label, value.__repr__.__self__)
        elif kind is types.FunctionType:
            self._function(label, value)
        elif parts := _WRAPPED.get(kind):
            self._meet(label, *(getattr(value, part) for part in parts))
        elif isinstance(value, types.ModuleType):
            if package_of_module(value) not in _WITHOUT_VARIABLES:
                self._namespaces.append((label, vars(value), vars(value)))
                self._meet(label, vars(value).get("__getattr__"))
            elif value.__name__.startswith(("os", "random", "numpy", "torch", "zellige.kernels")):
                self._namespaces.append((label, value, vars(value)))
        elif isinstance(value, type):
            if self._follows(value):
                self._namespaces.append((value.__name__, value, vars(value)))
                self._count(value.__name__, value, vars(value))
                special = [item for name, item in vars(value).items() if name.startswith("__")]
                self._meet(label, kind, *value.__bases__, *filter(_is_written_out, special))
        elif value is os.environ:
            self._environment(ANY_USE)
        elif isinstance(value, CACHED):  # Its results may be objects that the program goes on to change.
            kept = [item for item in gc.get_referents(value) if item is not vars(value)]
            results = (each for item in kept for each in (item.values() if type(item) is dict else [item]))
            self._meet(label, value.__wrapped__, *results)
        elif isinstance(value, weakref.ref):
            self._meet(label, value())
        elif kind is operator.attrgetter or kind is operator.methodcaller:
            self._attributes.update(dict.fromkeys(re.findall(r"\w+", repr(value)), ANY_USE))
        elif isinstance(value, MappingView):
            self._meet(label, *gc.get_referents(value))
        elif kind.__module__.startswith("zellige") and not self._follows(kind):
            self._meet(label, getattr(value, "__dict__", {}).get("__wrapped__"))
        elif reader := slots.reader_of(value):
            self._meet(label, self._watch(label, value, CONTENTS, partial(reader, value)))
        else:
            self._collection(label, value)
            self._meet(label, value.default_factory if kind is collections.defaultdict else None)
            if kind.__module__ != "builtins":
                self._instance(label, value)

    def _function(self, label: str, function: types.FunctionType) -> None:
        code, attributes = function.__code__, function.__dict__
        self._meet(label, attributes.get("__wrapped__"), *attributes.get("registry", {}).values())
        if package_of(code.co_filename) not in self._followed:
            return
        self._code(code, function.__globals__)
        self._meet(label, function.__defaults__, function.__kwdefaults__)
        self._namespaces.append((label, attributes, attributes))
        # IPython's autoreload swaps the code of a function that stays.
        self._watch(label, function, "__code__", partial(getattr, function, "__code__"))
        cells = bytecode.mentions(code).cells
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if not name.startswith("_zellige_"):
                self._field(name, cell, "cell_contents", cells.get(name, ANY_USE))

    def _torch_settings(self, torch: Any) -> None:
        for name, read in _TORCH_SETTINGS.items():
            if name in self._attributes:
                self._watch(f"torch's {name}", torch, name, partial(read, torch))
        if any(name.startswith("rand") for name in self._attributes):
            self._visit("torch's random numbers", torch.default_generator)

    def _collection(self, label: str, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            items: Iterable[Any] = value
        elif isinstance(value, dict) and len(value) <= _MOST_KEYS_WATCHED_APART:
            items = self._watch(label, value, CONTENTS, partial(tuple, value), partial(slots.reorder, value))
            for key in items:
                self._item(f"{label}[{key!r}]", value, value, key, ANY_USE)
        elif isinstance(value, list | dict | set | collections.deque | types.MappingProxyType):
            read, write = partial(slots.contents, value), partial(slots.refill, value)
            items = self._watch(label, value, CONTENTS, read, write)
        elif isinstance(value, Iterator) and not self._follows(type(value)):
            if isinstance(value, types.GeneratorType) and value.gi_running:
                return  # It is one of the frames that opened the scope.
            self._watch(label, value, CONTENTS, partial(slots.progress, value))
            items = [item for item in gc.get_referents(value) if not isinstance(item, type)]
        else:
            return
        if not _ATOMS.issuperset(map(type, items)):
            self._meet(f"an item of {label}", *items)

    def _instance(self, label: str, value: Any) -> None:
        kind, items = type(value), getattr(value, "__dict__", None)
        members = {name: member for base in kind.__mro__[:-1] for name, member in vars(base).items()}
        self._meet(label, kind)
        if "__slots__" in members:
            fields = {n: m for n, m in members.items() if isinstance(m, types.MemberDescriptorType)}
            self._namespaces.append((label, value, fields))
        if not isinstance(items, dict):
            return
        self._meet(label, items.get("__wrapped__"))
        self._namespaces.append((label, items, items))
        cached = {name for name, member in members.items() if isinstance(member, functools.cached_property)}
        self._count(label, items, items, cached)
        self.defaults[id(items)] = items, set(members), frozenset(items)
        if not self._follows(kind) and not members.keys().isdisjoint(("__getitem__", "__next__", "put")):
            # A library's own container, such as a UserDict or a Queue, keeps its items in one of Python's.
            holders = list | dict | collections.deque | Iterator
            self._meet(label, *(item for item in items.values() if isinstance(item, holders)))
        elif "__getattr__" in members:  # As a torch module does with its parameters.
            self._namespaces += [(label, item, item) for item in items.values() if type(item) is dict]

    def is_harmless_addition(self, slot: Slot) -> bool:
        """Whether an object has only gained attributes that no code could have read before they were set."""
        if slot.key[1] != CONTENTS or slot.key[0] not in self.defaults or self.names_any_attribute:
            return False
        items, defaults, before = self.defaults[slot.key[0]]
        is_only_added = items.keys() >= before and defaults.isdisjoint(items.keys() - before)
        return is_only_added and "__getattr__" not in defaults


def _is_written_out(member: Any) -> bool:
    """The methods that a dataclass generates read nothing but its fields."""
    code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
    return callable(member) and getattr(code, "co_filename", "") != "<string>"


def _is_watched_in_parts(value: Any, uses: Uses) -> bool:
    if type(value) in (dict, list, collections.OrderedDict) or type(value).__name__ == "ndarray":
        return True
    return hasattr(type(value), "__dlpack__") and uses == {OUTLINE}
