"""One piece of Python state that can change, and the ways to read and to restore each kind."""

import array
import collections
import contextlib
import contextvars
import ctypes
import io
import operator
import os
import pickle
import queue
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

ABSENT: Any = object()
"""What a slot holds while its variable, attribute or item does not exist."""

CONTENTS = "its contents"
"""In the key of a slot that stands for a whole container, iterator or array."""

_MOST_COMPARED_ELEMENTS = 4096
_RAW_MEMORY = bytearray, memoryview, array.array, ctypes.Array, ctypes.Structure, ctypes._SimpleCData
_steps_taken = collections.Counter[int]()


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


def contents(items: Any) -> tuple[Any, ...]:
    return (*items, *items.values()) if isinstance(items, Mapping) else (*items,)


def refill(items: Any, old: tuple[Any, ...]) -> None:
    items.clear()
    if isinstance(items, Mapping):
        for key, value in zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True):
            items[key] = value  # type: ignore[index]
    else:
        (items.update if isinstance(items, set) else items.extend)(old)


def attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return ABSENT


def set_attribute(owner: Any, name: str, value: Any) -> None:
    delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def set_item(items: Any, key: str, value: Any) -> None:
    items.pop(key, None) if value is ABSENT else operator.setitem(items, key, value)


def outline(read: Callable[[], Any]) -> tuple[Any, ...]:
    value = read()
    if not hasattr(type(value), "__dlpack__"):
        return (len(value) if isinstance(value, Sized) else value,)
    return (*value.shape, *(str(getattr(value, name, "")) for name in ("dtype", "device")))


def item_of(read: Callable[[], Any], key: Any) -> Any:
    items = read()
    try:
        item = items.get(key, ABSENT) if isinstance(items, dict) else items[key]
    except (LookupError, TypeError):
        return ABSENT
    return item.tobytes() if type(item).__module__ == "numpy" else item


def _elements(tensor: Any) -> tuple[Any, ...]:
    """A small tensor on the host is compared, as `.data` and NumPy write to it without a new version."""
    if tensor.is_cpu and not tensor.is_sparse and tensor.numel() <= _MOST_COMPARED_ELEMENTS:
        return (*tensor.shape, *tensor.detach().flatten().tolist())
    return (*tensor.shape, tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version)


def _places(state: Any) -> Any:
    if isinstance(state, tuple):
        return tuple(map(_places, state))
    return operator.length_hint(state, -1) if isinstance(state, Iterator | list) else state


def counted_next(iterator: Any, *default: Any) -> Any:
    """`next`. Some iterators, such as those of `re.finditer`, show their place in no other way."""
    _steps_taken[id(iterator)] += 1
    return next(iterator, *default)


def progress(iterator: Any) -> tuple[Any, ...]:
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return () if frame is None else (frame.f_lasti, *frame.f_locals.values())
    if type(iterator).__module__ == "itertools":
        # Most show their place only to pickle, which Python 3.12 deprecates.
        with contextlib.suppress(TypeError), warnings.catch_warnings(action="ignore"):
            return _places(iterator.__reduce__()[1:]), repr(iterator), operator.length_hint(iterator, -1)
    shown = operator.length_hint(iterator, -1), repr(iterator), str(getattr(iterator, "index", ""))
    return (*shown, _steps_taken[id(iterator)])


def reader_of(value: Any) -> Callable[[Any], Any] | None:
    """What shows the state of a library's object, for those that have one a program could use."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if isinstance(value, _RAW_MEMORY):
        return bytes
    if isinstance(value, queue.SimpleQueue):
        return queue.SimpleQueue.qsize
    if isinstance(value, io.StringIO | io.BytesIO):
        return lambda stream: stream.closed or stream.tell()
    if isinstance(value, contextvars.ContextVar):
        return operator.methodcaller("get", None)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return lambda generator: hash(generator.getstate())
    if numpy and isinstance(value, numpy.ndarray):
        return lambda items: (items.shape, *(items.flat if items.dtype.hasobject else [items.tobytes()]))
    if type(value).__module__.startswith("numpy.random"):
        return pickle.dumps
    if torch and isinstance(value, torch.Tensor):
        return _elements
    if torch and type(value) is torch.Generator:
        return lambda generator: generator.get_state().numpy().tobytes()
    return None


def restore_environment(variables: dict[Any, Any], old: Any) -> None:
    environment: Any = os.environ
    for key in environment._data.keys() - variables.keys():
        del environment[environment.decodekey(key)]
    for key, value in variables.items() - environment._data.items():
        environment[environment.decodekey(key)] = environment.decodevalue(value)


def count_uncached(items: Mapping[str, Any], cached: set[str]) -> int:
    changeable = list | dict | set | Iterator
    fixed = (item for name, item in items.items() if name in cached and not isinstance(item, changeable))
    settled = (getattr(type(item), "is_constant", None) is None or item.is_constant for item in fixed)
    return len(items) - sum(settled)


def keep_first(owner: Any, items: Mapping[str, Any], count: int) -> None:
    for name in list(items)[count:]:
        (set_attribute if isinstance(owner, type) else set_item)(owner, name, ABSENT)


def reorder(items: dict[Any, Any], keys: tuple[Any, ...]) -> None:
    """A key that is missing gets its value back from its own slot."""
    refill(items, (*keys, *(items.get(key) for key in keys)))
