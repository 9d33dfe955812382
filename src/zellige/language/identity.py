"""What rewritten code calls where Python would look at our stand-ins, and not at their values."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, KeysView, ValuesView
from types import FunctionType, MethodType
from typing import Any

from zellige.dtypes import bool_
from zellige.errors import ProgramError, UnsupportedError, ZelligeError
from zellige.ir import build
from zellige.language import arrays, bytecode, rewrite, slots, snapshots, sources, tracer, values
from zellige.language.arrays import Cell
from zellige.language.unknown import Traced
from zellige.language.values import Value

_COLLECTIONS = (tuple, list, set, frozenset, dict, KeysView, ValuesView)
_DEEPEST_PATTERN = 4

present = arrays.present


def callee(function: Any) -> Any:
    """The function to call in place of `function`: a helper of the user's gets these checks too."""
    if type(function) is MethodType:
        return MethodType(callee(function.__func__), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, snapshots.CACHED) and not function.__module__.startswith("zellige"):
        return functools.partial(_call_cached, function)
    if function is map:
        return lambda each, *items: map(callee(each), *items)
    for original, stand_in in (next, slots.counted_next), (str, _str), (contextlib.suppress, _suppress):
        if function is original:
            return stand_in
    if type(method := getattr(type(function), "__call__", None)) is FunctionType:  # noqa: B004
        return callee(MethodType(method, function))
    if isinstance(function, type) and function.__module__ != "builtins":
        members = (member for base in function.__mro__[:-1] for member in vars(base).values())
        return _unless_given_a_flag(function, (getattr(member, "fget", member) for member in members))
    if type(function) is not FunctionType or sources.package_of(function.__code__.co_filename):
        return function
    if (now := tracer.active.get()) is None or sources.source_of(function).owners is not None:
        return function
    if function not in now.helpers:
        try:
            now.helpers[function] = rewrite.rewritten(function, None, {})
        except (ZelligeError, SyntaxError):  # A lambda, say. A helper need not have a source.
            now.helpers[function] = _unless_given_a_flag(function, [function])
    return now.helpers[function]


def _unless_given_a_flag(function: Any, parts: Iterable[Any]) -> Any:
    """Python itself calls constructors and properties, so their `is True` sees a stand-in, and fails."""
    codes = (part.__code__ for part in parts if type(part) is FunctionType)
    own = (code for code in codes if not sources.package_of(code.co_filename))
    asking = [code.co_name for code in own if any(map(bytecode.asks_is_true, bytecode.nested(code)))]

    def call(*args: Any, **named: Any) -> Any:
        given = _parts([*args, *named.values()], _DEEPEST_PATTERN)
        if any(isinstance(part, Value) and part.dtype == bool_ for part in given):
            message = f"{asking[0]} uses `is True` or `is False`, which cannot see a run-time value"
            raise tracer.uncatchable(UnsupportedError(message, hint="use the value itself, or == and !="))
        return function(*args, **named)

    return call if asking else function


def _call_cached(function: Any, /, *args: Any, **named: Any) -> Any:
    misses = function.cache_info().misses
    result = function(*args, **named)
    if (now := tracer.active.get()) and function.cache_info().misses > misses:
        if isinstance(result, Value) and not result.is_constant and now.scope.kind not in ("host", "kernel"):
            message = f"{function.__name__} would cache a run-time value from one run of this loop or branch"
            raise ProgramError(message, hint="call it before that, or take its cache away")
        now.adopt(f"the result of {function.__name__}", result)
    return result


def _stores(old: Any, value: Any) -> bool:
    """Store `value`, if it is assigned to an item or an attribute that holds a cell."""
    if stores := isinstance(old, Cell) and values.is_scalar(value) and not isinstance(value, Cell):
        old.write(value)
    return stores


class _Holder:
    """Stands for an object while one of its items or attributes is assigned or updated."""

    def __init__(self, held: Any) -> None:
        object.__setattr__(self, "_zellige_held", held)

    def __getattribute__(self, name: str) -> Any:
        held = object.__getattribute__(self, "_zellige_held")
        if name == "_zellige_held":
            return held
        old = inspect.getattr_static(held, name, None)
        return old.read() if isinstance(old, Cell) else getattr(held, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not _stores(inspect.getattr_static(self._zellige_held, name, None), value):
            setattr(self._zellige_held, name, value)

    def __getitem__(self, key: Any) -> Any:
        old = self._zellige_held[key]
        return old.read() if isinstance(old, Cell) and isinstance(self._zellige_held, dict | list) else old

    def __setitem__(self, key: Any, value: Any) -> None:
        items = self._zellige_held
        old = items.get(key) if isinstance(items, dict) else items[key] if isinstance(items, list) else None
        if not _stores(old, value):
            items[key] = value


def holder(held: Any) -> Any:
    return held if isinstance(held, Traced) else _Holder(held)


def _unless(is_negated: bool, holds: Any) -> Any:
    return holds if not is_negated else ~holds if isinstance(holds, Value) else not holds


def identical(a: Any, b: Any, is_negated: bool) -> Any:
    value, other = (a, b) if isinstance(a, Value) else (b, a)
    if a is b or not isinstance(value, Value) or not values.is_scalar(other):
        return (a is b) != is_negated
    if type(other) is bool:
        return _unless(is_negated, value.dtype == bool_ and value == other)
    raise ProgramError(
        f"`is` compares Python objects, but {value!r} stands for a number that is known only at run time",
        hint="use == or !=",
    )


def contained(item: Any, items: Any, is_negated: bool) -> Any:
    if isinstance(item, Value) and isinstance(items, range) and not item.dtype.is_float:
        low, high = sorted((items[0], items[-1])) if items else (1, 0)
        return _unless(is_negated, (item >= low) & (item <= high) & (item % items.step == low % items.step))
    if isinstance(item, Traced) and hasattr(type(items), "__dlpack__"):
        items = items.flatten().tolist()
    is_traced = isinstance(item, Traced) or (
        isinstance(items, tuple | list) and any(isinstance(other, Value) for other in items)
    )
    if not is_traced or not isinstance(items, _COLLECTIONS):
        return (item in items) != is_negated
    numbers = [other for other in items if values.is_scalar(other)]
    if not values.is_scalar(item):
        return (any(item is other for other in items) or item in numbers) != is_negated
    numbers = sorted(numbers) if isinstance(items, set | frozenset) else numbers
    holds: Any = False
    for number in numbers:
        holds = values.from_expr(build.any_of(map(values.to_condition, (holds, item == number))))
    return _unless(is_negated, holds)


def _parts(subject: Any, depth: int) -> Iterator[Any]:
    yield subject
    if depth and not isinstance(subject, Traced):
        fields = subject if isinstance(subject, dict) else getattr(subject, "__dict__", {})
        for part in subject if isinstance(subject, tuple | list) else fields.values():
            yield from _parts(part, depth - 1)


def subject(value: Any, asks_for_numbers: bool) -> Any:
    """The subject of a `match` whose patterns take it apart, or ask for a truth value or a type of number."""
    parts = _parts(value, _DEEPEST_PATTERN if asks_for_numbers else 0)
    if (traced := next((part for part in parts if isinstance(part, Traced)), None)) is not None:
        message = f"`match` would look at the Python object that stands for {traced!r}, not at its value"
        hint = "match a single run-time value against numbers, or use `if` and `elif`"
        raise UnsupportedError(message, hint=hint)
    return value


def _risks() -> dict[type, int]:
    """How often the trace has done something that could raise each exception in Python."""
    if (now := tracer.active.get()) is None:
        return {}
    divisions, subscripts = now.uses[ZeroDivisionError], now.uses[IndexError]
    return {ZeroDivisionError: divisions, IndexError: subscripts + now.epoch, AssertionError: now.epoch}


@contextlib.contextmanager
def handled(kinds: Callable[[], Any]) -> Iterator[None]:
    """Surrounds the body of a `try`, whose handlers would swallow `kinds()` of exception."""
    before = _risks()
    yield
    if any(count != before[kind] and issubclass(kind, kinds()) for kind, count in _risks().items()):
        message = "`except` cannot catch what goes wrong in a running kernel"
        raise tracer.uncatchable(UnsupportedError(message, hint="test the divisor or the index with `if`"))


@contextlib.contextmanager
def _suppress(*kinds: Any) -> Iterator[None]:
    with contextlib.suppress(*kinds), handled(lambda: kinds):
        yield


class _Message(str):
    """Text that holds the name of a run-time value where Python would have put its digits."""

    def _refuse(self, *others: Any) -> Any:
        message = f"{str(self)!r} is made from a run-time value, so it can be shown but not looked up"
        raise tracer.uncatchable(ProgramError(message, hint="loop over a list to get Python numbers"))

    __eq__ = __ne__ = __hash__ = _refuse


def _str(*args: Any, **named: Any) -> str:
    is_traced = bool(args) and isinstance(args[0], Value)
    return text(formatted(), f"{args[0]}") if is_traced else str(*args, **named)


def formatted() -> int:
    return now.uses[str] if (now := tracer.active.get()) else 0


def text(formatted_before: int, joined: str) -> str:
    return joined if formatted() == formatted_before else _Message(joined)
