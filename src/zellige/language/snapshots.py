"""The Python state that some code can reach, and whether any of it has changed since.

A trace bakes in what Python held at that moment. So a `@jit` function compares a snapshot before it
reuses a kernel, and a run-time loop or branch compares one to learn that its body changed something.

The walk starts from functions and values. It follows closures, containers and the user's functions and
classes, and only those globals and attributes that the code it has met names. The code of libraries
is opaque, but the environment, some of torch's settings and the generators of random numbers are watched.
"""

from __future__ import annotations

import array
import collections
import functools
import gc
import itertools
import operator
import os
import pickle
import random
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from zellige.language import bytecode

ABSENT: Any = object()
"""What a slot holds while its variable, attribute or item does not exist."""

_ZELLIGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SETTINGS = os.path.join(_ZELLIGE, "kernels", "config.py")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_ATOMS = frozenset({int, float, bool, complex, str, bytes, range, type(None), object, types.CodeType})
_NAME_ANY_ATTRIBUTE = frozenset(
    {"getattr", "hasattr", "setattr", "vars", "__dict__", "asdict", "astuple", "_asdict", "attrgetter"}
)
_WRAPPED = {
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
}
_TORCH_SETTINGS = {
    "get_default_dtype": operator.methodcaller("get_default_dtype"),
    "get_float32_matmul_precision": operator.methodcaller("get_float32_matmul_precision"),
    "are_deterministic_algorithms_enabled": operator.methodcaller("are_deterministic_algorithms_enabled"),
    "allow_tf32": operator.attrgetter("backends.cuda.matmul.fp32_precision"),
}
_WITHOUT_VARIABLES = ("python", "zellige", "torch", "numpy")
"""No program sets the attributes of their modules, so no call should pay for watching them."""
_MOST_COMPARED_ELEMENTS = 4096
_MOST_KEYS_WATCHED_APART = 16


@functools.cache
def package_of(file: str) -> str | None:
    """The library that a file belongs to, or None for the user's own."""
    if file.startswith(_ZELLIGE):
        return None if file == _SETTINGS else "zellige"
    installed = re.search(r"(?:site|dist)-packages[/\\](\w+)", file)
    return installed[1] if installed else "python" if file.startswith(_STANDARD) else None


def _package(module: Any) -> str | None:
    if getattr(module, "__name__", None) in sys.builtin_module_names:
        return "python"
    return package_of(getattr(module, "__dict__", {}).get("__file__") or "")


def is_ours(file: str) -> bool:
    """Whether the file is Zellige's or Python's, whose code is known to keep to the tracer's rules."""
    return package_of(file) in ("zellige", "python")


def same(a: Any, b: Any) -> bool:
    """Whether no trace could tell them apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return a.hex() == b.hex() if type(a) is float else isinstance(a, int | str | bytes) and a == b


class Slot(NamedTuple):
    """One thing that can change: `read()` gave `old`. `key` tells it from the slots of other snapshots."""

    read: Callable[[], Any]
    old: Any
    label: str
    key: tuple[int, Any]
    write: Callable[[Any], None] | None = None

    @property
    def has_changed(self) -> bool:
        return not same(self.read(), self.old)


def _contents(items: Any) -> tuple[Any, ...]:
    return (*items, *items.values()) if isinstance(items, Mapping) else (*items,)


def _refill(items: Any, old: tuple[Any, ...]) -> None:
    items.clear()
    if isinstance(items, Mapping):
        for key, value in zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True):
            items[key] = value  # type: ignore[index]
    else:
        (items.update if isinstance(items, set) else items.extend)(old)


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return ABSENT


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def _set_item(items: Any, key: str, value: Any) -> None:
    items.pop(key) if value is ABSENT else operator.setitem(items, key, value)


def _outline(read: Callable[[], Any]) -> tuple[Any, ...]:
    value = read()
    return (*getattr(value, "shape", (-1,)), *(str(getattr(value, name, "")) for name in ("dtype", "device")))


def _elements(tensor: Any) -> tuple[Any, ...]:
    """A small tensor on the host is compared, as `.data` and NumPy write to it without a new version."""
    if tensor.is_cpu and not tensor.is_sparse and tensor.numel() <= _MOST_COMPARED_ELEMENTS:
        return (*tensor.shape, *tensor.detach().flatten().tolist())
    return (*tensor.shape, tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)


def _progress(iterator: Any) -> tuple[Any, ...]:
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return () if frame is None else (frame.f_lasti, *frame.f_locals.values())
    if isinstance(iterator, itertools.cycle):
        return (repr(iterator.__reduce__()),)
    return operator.length_hint(iterator, -1), repr(iterator)


def _reader_of(value: Any) -> Callable[[Any], Any] | None:
    """What shows the state of a library's object, for those that have one a program could use."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if isinstance(value, bytearray | array.array):
        return bytes
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return lambda generator: hash(generator.getstate())
    if numpy and isinstance(value, numpy.ndarray):
        return lambda items: (items.shape, items.tobytes())
    if type(value).__module__.startswith("numpy.random"):
        return pickle.dumps
    if torch and isinstance(value, torch.Tensor):
        return _elements
    if torch and type(value) is torch.Generator:
        return lambda generator: generator.get_state().numpy().tobytes()
    return None


class Snapshot:
    """The state that `values` reach, and that the code of each of `scopes` reaches in its globals."""

    def __init__(
        self, values: Iterable[tuple[str, Any]], scopes: Iterable[tuple[types.CodeType, dict[str, Any]]] = ()
    ) -> None:
        self.slots: list[Slot] = []
        self._pending = list(values)
        self._seen: dict[int, Any] = {}
        self._watched: set[tuple[int, str, bool]] = set()
        self._attributes: dict[str, bool] = {}
        self._namespaces: list[tuple[str, Any, Mapping[str, Any], bool]] = []
        self._takes_all = False
        scopes = list(scopes)
        codes = [code for code, _ in scopes]
        codes += [value.__code__ for _, value in self._pending if isinstance(value, types.FunctionType)]
        self._followed = {None, *(package_of(c.co_filename) for c in codes if not is_ours(c.co_filename))}
        for code, names in scopes:
            self._code(code, names)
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

    def _meet(self, label: str, value: Any) -> None:
        if type(value) not in _ATOMS and id(value) not in self._seen:
            self._pending.append((label, value))

    def _follows(self, module: Any) -> bool:
        return _package(module) in self._followed

    def _watch(self, label: str, owner: Any, key: Any, read: Callable[[], Any], write: Any = None) -> Any:
        self.slots.append(Slot(read, old := read(), label, (id(owner), key), write))
        return old

    def _variable(self, label: str, owner: Any, name: str, is_used: bool, read: Any, write: Any) -> None:
        """Of an array that is only asked for its shape, nothing else is watched."""
        if (id(owner), name, is_used) not in self._watched:
            self._watched.add((id(owner), name, is_used))
            if not is_used and hasattr(type(read()), "__dlpack__"):
                self._watch(label, owner, name, functools.partial(_outline, read))
            else:
                self._pending.append((label, self._watch(label, owner, name, read, write)))

    def _item(self, label: str, owner: Any, items: Any, name: str, is_used: bool) -> None:
        value = items.get(name)
        if isinstance(value, types.ModuleType) and _package(value) in _WITHOUT_VARIABLES:
            self._meet(label, value)
            return
        write = functools.partial(_set_attribute if isinstance(owner, type) else _set_item, owner, name)
        self._variable(label, owner, name, is_used, functools.partial(items.get, name, ABSENT), write)

    def _field(self, label: str, owner: Any, name: str, is_used: bool = True) -> None:
        read, write = (functools.partial(access, owner, name) for access in (_attribute, _set_attribute))
        self._variable(label, owner, name, is_used, read, write)

    def _code(self, code: types.CodeType, names: dict[str, Any]) -> None:
        found = bytecode.mentions(code)
        for name, is_used in found.attributes.items():
            self._attributes[name] = is_used or self._attributes.get(name, False)
        self._takes_all |= not _NAME_ANY_ATTRIBUTE.isdisjoint(itertools.chain(*found[:2]))
        for name, is_used in found.globals.items():
            if name in names or name not in __builtins__:  # type: ignore[operator]
                self._item(name, names, names, name, is_used)
        for name in found.imports:
            for full in (name, f"{names.get('__package__')}.{name}".rstrip(".")):
                self._pending.append((full, sys.modules.get(full)))

    def _named_attributes(self, label: str, owner: Any, items: Mapping[str, Any], is_watched: bool) -> None:
        names = list(items) if self._takes_all and is_watched else items.keys() & self._attributes.keys()
        for name in names:
            if not is_watched:
                self._meet(f"{label}.{name}", items[name])
            elif not name.startswith("__"):
                is_used = self._takes_all or self._attributes[name]
                if isinstance(items[name], types.MemberDescriptorType) and not isinstance(owner, type):
                    self._field(f"{label}.{name}", owner, name, is_used)
                else:
                    self._item(f"{label}.{name}", owner, items, name, is_used)

    def _visit(self, label: str, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._function(label, value)
        elif parts := _WRAPPED.get(kind):
            self._pending += [(label, getattr(value, part)) for part in parts]
        elif isinstance(value, types.ModuleType):
            self._module(label, value)
        elif isinstance(value, type):
            if self._follows(sys.modules.get(value.__module__)):
                self._namespaces.append((value.__name__, value, vars(value), True))
                self._pending += [(label, base) for base in value.__bases__]
                special = (item for name, item in vars(value).items() if name.startswith("__"))
                self._pending += [(label, item) for item in special if callable(item)]
        elif value is os.environ:
            variables = value._data  # type: ignore[attr-defined]
            self._watch("os.environ", value, None, lambda: (*variables, *variables.values()))
        elif kind.__module__.startswith("zellige") and not self._follows(sys.modules.get(kind.__module__)):
            self._pending.append((label, getattr(value, "__dict__", {}).get("__wrapped__")))
        elif reader := _reader_of(value):
            self._watch(label, value, None, functools.partial(reader, value))
        else:
            self._collection(label, value)
            if kind.__module__ != "builtins":
                self._instance(label, value)

    def _function(self, label: str, function: types.FunctionType) -> None:
        code = function.__code__
        self._pending.append((label, function.__dict__.get("__wrapped__")))
        if function is os.getenv:
            self._pending.append((label, os.environ))
        if package_of(code.co_filename) not in self._followed:
            return
        self._code(code, function.__globals__)
        self._pending += [(label, function.__defaults__), (label, function.__kwdefaults__)]
        if function.__dict__.keys() - {"__wrapped__"}:
            self._namespaces.append((label, function.__dict__, function.__dict__, True))
        # IPython's autoreload swaps the code of a function that stays.
        self._watch(label, function, "__code__", functools.partial(getattr, function, "__code__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if not name.startswith("_zellige_"):
                self._field(name, cell, "cell_contents")

    def _module(self, label: str, module: types.ModuleType) -> None:
        if _package(module) not in _WITHOUT_VARIABLES:
            self._namespaces.append((label, vars(module), vars(module), True))
        elif module.__name__.startswith(("os", "random", "numpy", "torch", "zellige.kernels")):
            self._namespaces.append((label, module, vars(module), False))

    def _torch_settings(self, torch: Any) -> None:
        for name, read in _TORCH_SETTINGS.items():
            if name in self._attributes:
                self._watch(f"torch's {name}", torch, name, functools.partial(read, torch))
        if any(name.startswith("rand") for name in self._attributes):
            self._visit("torch's random numbers", torch.default_generator)

    def _collection(self, label: str, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            items: Iterable[Any] = value
        elif isinstance(value, dict) and len(value) <= _MOST_KEYS_WATCHED_APART:
            self._watch(label, value, len, value.__len__, functools.partial(_keep_first, value))
            items = list(value)
            for key in items:
                self._item(f"{label}[{key!r}]", value, value, key, True)
        elif isinstance(value, list | dict | set | collections.deque | types.MappingProxyType):
            read, write = (functools.partial(access, value) for access in (_contents, _refill))
            items = self._watch(label, value, None, read, write)
        elif isinstance(value, Iterator) and not self._follows(sys.modules.get(type(value).__module__)):
            if isinstance(value, types.GeneratorType) and value.gi_running:
                return  # It is one of the frames that opened the scope.
            self._watch(label, value, None, functools.partial(_progress, value))
            items = [item for item in gc.get_referents(value) if not isinstance(item, type)]
        else:
            return
        if not _ATOMS.issuperset(map(type, items)):
            self._pending += [(f"an item of {label}", item) for item in items]

    def _instance(self, label: str, value: Any) -> None:
        kind, items = type(value), getattr(value, "__dict__", None)
        self._pending.append((label, kind))
        for base in kind.__mro__:
            members = {n: m for n, m in vars(base).items() if isinstance(m, types.MemberDescriptorType)}
            if members and "__slots__" in vars(base):
                self._namespaces.append((label, value, members, True))
        if not isinstance(items, dict):
            return
        self._pending.append((label, items.get("__wrapped__")))
        self._namespaces.append((label, items, items, True))
        cached = {
            name
            for base in kind.__mro__
            for name, member in vars(base).items()
            if isinstance(member, functools.cached_property)
        }
        count = (lambda: len(items.keys() - cached)) if cached else items.__len__
        self._watch(f"the attributes of {label}", value, len, count, functools.partial(_keep_first, items))
        if not self._follows(sys.modules.get(kind.__module__)) and hasattr(kind, "__getitem__"):
            # A library's own container, such as a UserDict, keeps its items in one of Python's.
            self._pending += [(label, item) for item in items.values() if type(item) in (list, dict)]
        elif hasattr(kind, "__getattr__"):  # As a torch module does with its parameters.
            self._namespaces += [(label, item, item, True) for item in items.values() if type(item) is dict]


def _keep_first(items: dict[str, Any], count: int) -> None:
    for name in list(items)[count:]:
        del items[name]
