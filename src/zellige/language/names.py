"""What the local names of one traced call mean, as run-time loops and branches open and close.

Python runs a loop's body and both arms of a branch once each, so a name that is assigned there may
not mean what it would in ordinary Python. Such a read is an error, with one exception: a name that
is only updated by `+=` and its kin becomes a mutable cell, and the program is traced again.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from zellige import dtypes
from zellige.dtypes import DType
from zellige.errors import ProgramError
from zellige.ir import Var
from zellige.language import arrays, scalars, tracer, values
from zellige.language.arrays import Array, Cell, Slice
from zellige.language.tracer import Scope
from zellige.language.values import Element, Value
from zellige.language.vectors import Vector, VectorCell


class Retrace(BaseException):
    """`Tracer.promoted` has grown, so the trace must start again."""


@dataclass(eq=False, slots=True)
class _Binding:
    value: Any
    scope: Scope
    epoch: int
    previous: _Binding | None
    key: tuple[Hashable, int, str]
    """The code, the line and the name of the assignment."""
    is_update: bool
    last_read: int = -1
    overwritten: tuple[Scope, _Binding] | None = None
    """A loop that began later, and the assignment in it that its next trip would see."""

    def history(self) -> Iterator[_Binding]:
        binding: _Binding | None = self
        while binding is not None:
            yield binding
            binding = binding.previous

    @property
    def is_in_other_arm(self) -> bool:
        return any(scope.otherwise and scope.otherwise.is_open for scope in self.scope.outwards())


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _is_run_time(inner: Scope, outer: Scope) -> bool:
    """Whether a run-time loop or branch lies between two scopes."""
    return any(scope.kind not in ("kernel", "host") for scope in inner.outwards(outer))


def _shadows(inner: _Binding, outer: _Binding, loop: Scope) -> bool:
    """Whether a branch in `loop` reuses the name of a run-time value, as TileLang programs may."""
    are_values = all(isinstance(b.value, Value) and not isinstance(b.value, Cell) for b in (inner, outer))
    return are_values and not inner.is_update and any(s.kind == "branch" for s in inner.scope.outwards(loop))


class _Items:
    """A Python list or dict, made in `home`, as the target of one assignment to an item."""

    def __init__(self, name: str, items: Any, home: Scope, set_in: dict[tuple[int, str], Scope]) -> None:
        self.name, self.items, self.home, self.set_in = name, items, home, set_in

    def _refuse_at_run_time(self, key: Any, old: Any, is_update: bool) -> None:
        last_set = self.set_in.get((id(self.items), repr(key)), self.home)
        is_leftover = not is_update and not last_set.is_open and last_set.kind != "branch"
        if values.is_scalar(old) and not is_leftover and _is_run_time(tracer.current().scope, last_set):
            raise ProgramError(
                f"an item of {self.name} changes in a run-time loop or branch, but Python does that once",
                hint="fill it with T.alloc_var cells, use T.alloc_local, or make it inside that scope",
            )

    def __getitem__(self, key: Any) -> Any:
        """Only `+=` and its kin read the target."""
        if not isinstance(old := self.items[key], Cell):
            self._refuse_at_run_time(key, old, True)
        return old

    def __setitem__(self, key: Any, value: Any) -> None:
        old = self.items.get(key) if isinstance(self.items, dict) else self.items[key]
        if isinstance(old, Cell) and values.is_scalar(value) and not isinstance(value, Cell):
            old.write(value)
        elif old is not value:
            self._refuse_at_run_time(key, old, False)
            self.items[key] = value
            self.set_in[id(self.items), repr(key)] = tracer.current().scope


class Names:
    def __init__(self) -> None:
        self.tracer = tracer.current()
        self.entry = self.tracer.scope
        self._bindings: dict[str, _Binding] = {}
        self._set_items: dict[tuple[int, str], Scope] = {}

    def read(self, name: str, value: Any) -> Any:
        binding = self._bindings.get(name)
        if binding is not None and binding.value is value:
            if not binding.scope.is_open:
                binding = self._after_its_scope(name, binding)
            if binding.overwritten and binding.overwritten[0].is_open:
                self._carried(name, binding, *binding.overwritten)
            binding.last_read, value = self.tracer.epoch, binding.value
        return value.read() if isinstance(value, Cell) else value

    def assign(self, name: str, value: Any) -> Any:
        visible = self._visible(name)
        is_new_vector = isinstance(value, VectorCell) and not value.is_named
        is_number = isinstance(value, Vector | Slice) or values.is_scalar(value)
        if visible and isinstance(visible.value, VectorCell) and is_number and not is_new_vector:
            visible.value.write(value)
            return self._bindings[name].value
        is_new_cell = isinstance(value, Cell) and not value.is_named
        cell = visible.value if visible and values.is_scalar(value) and not is_new_cell else None
        if isinstance(cell, Cell) and cell.promotion is None:
            cell.write(value)
            return self._bindings[name].value
        return self._bind(name, value, False)

    def target(self, name: str, value: Any) -> Any:
        """Bind a parameter, or the target of `for` or `with`. It never stores to a cell of that name."""
        if isinstance(value, Value) and not isinstance(value, Cell):
            fresh = self.tracer.unnamed.intersection(value.scalar.expr.vars)
            if len(fresh) == 1 and isinstance(var := fresh.pop(), Var):
                var.name = name
                self.tracer.unnamed.remove(var)
        return self._bind(name, value, False)

    def reference(self, name: str, value: Any) -> Any:
        if not isinstance(value, Value) or value.element is None:
            raise ProgramError(
                f"the T.Ref parameter {name!r} needs a T.alloc_var or an element of a buffer, got {value!r}"
            )
        array, indices = value.element
        return self._bind(name, Cell(Element(array, tuple(values.pin(i, "index") for i in indices))), False)

    def assign_outer(self, name: str, read_old: Any, value: Any) -> Any:
        """Assign to a name that is declared `nonlocal` or `global`."""
        with contextlib.suppress(NameError):
            if isinstance(old := read_old(), Cell):
                old.write(value)
                return old
        if _is_run_time(self.tracer.scope, self.entry):
            self._fail(name, f"{name!r} belongs to another function, but is assigned at run time")
        return values.pin(value)

    def container(self, name: str, items: Any) -> Any:
        """The object whose item is being assigned or updated."""
        if not isinstance(items, list | dict):
            return items
        binding = self._visible(name)
        return _Items(
            repr(name) if name else "a list", items, binding.scope if binding else self.entry, self._set_items
        )

    def update(self, name: str, operation: str, old: Any, operand: Any) -> Any:
        result = getattr(operator, operation)(old, operand)
        if isinstance(old, VectorCell):
            old.write(result)
            return old
        latest = self._bindings.get(name)
        binding = latest and next((b for b in latest.history() if not b.is_in_other_arm), None)
        if latest is None or binding is None or not isinstance(cell := binding.value, Cell):
            return self._bind(name, result, True)
        if cell.promotion is not None:
            self._refuse_crossing(name, self.tracer.scope, binding.scope)
            self._promote(cell.promotion, _dtype_of(result))
        cell.write(result)
        return latest.value

    def _visible(self, name: str) -> _Binding | None:
        latest = self._bindings.get(name)
        return latest and next((binding for binding in latest.history() if binding.scope.is_open), None)

    def _bind(self, name: str, value: Any, is_update: bool) -> Any:
        now, caller = self.tracer, sys._getframe(2)
        key = caller.f_code, caller.f_lineno, name
        if key in now.promoted and values.is_scalar(value):
            value = arrays.new_cell(name, now.promoted[key], value)
            value.promotion = key
        if isinstance(value, Cell) and not value.is_named:
            value.is_named = True
            self._name(value.element.array, name)
        elif isinstance(value, Value):
            value = values.pin(value.read() if isinstance(value, Cell) else value, name)
        elif isinstance(value, VectorCell) and value.is_named:
            value = Vector(value.lanes)
        elif isinstance(array := arrays.scalars_of(value), Array):
            self._name(array, name)
            if isinstance(value, VectorCell):
                value.is_named = True
        previous = self._bindings.get(name)
        if previous is not None and previous.scope is now.scope:
            is_update, previous = is_update and previous.is_update, previous.previous
        binding = self._bindings[name] = _Binding(value, now.scope, now.epoch, previous, key, is_update)
        loops = [scope for scope in now.scope.outwards() if scope.kind in ("loop", "parallel")]
        for outer in previous.history() if previous and loops else ():
            # A scalar that takes a buffer's name can only be meant to hide it for the rest of this trip.
            hides = isinstance(outer.value, Array) and values.is_scalar(value)
            later = [loop for loop in loops if loop.epoch > outer.epoch]
            if later and not hides and not _same(outer.value, value):
                if _shadows(binding, outer, later[-1]):
                    if outer.last_read >= later[-1].epoch:
                        tracer.warn(
                            f"this {name!r} ends with its branch, so later trips still read the one of "
                            f"line {outer.key[1]}; use a T.alloc_var to carry it, or another name"
                        )
                    continue
                outer.overwritten = later[-1], binding
                if outer.last_read >= later[-1].epoch:
                    self._carried(name, outer, later[-1], binding)
        return value

    def _name(self, array: Array, name: str) -> None:
        if array.buffer in self.tracer.unnamed:
            self.tracer.unnamed.remove(array.buffer)
            array.buffer.name = name

    def _after_its_scope(self, name: str, latest: _Binding) -> _Binding:
        candidates = []
        for binding in latest.history():
            if not binding.is_in_other_arm:
                candidates.append(binding)
                if binding.scope.is_open:
                    break
        if candidates and candidates[0].scope.is_open:
            return candidates[0]
        first = candidates[0] if candidates else latest
        is_run_time = isinstance(first.value, Value) and not isinstance(first.value, Cell)
        if candidates and not is_run_time:
            always_runs = all(scope.is_open or scope.kind == "kernel" for scope in first.scope.outwards())
            if always_runs:
                return first
            if all(_same(first.value, other.value) for other in candidates):
                return candidates[-1]
        if candidates and candidates[-1].scope.is_open:
            self._try_promotion(name, candidates[-1], candidates[:-1])
        self._fail(
            name,
            f"{name!r} is read after the run-time loop or branch in which line {first.key[1]} assigns it",
        )

    def _carried(self, name: str, outer: _Binding, loop: Scope, inner: _Binding) -> NoReturn:
        self._try_promotion(name, outer, [inner])
        self._fail(
            name,
            f"{name!r} is read in a run-time loop in which line {inner.key[1]} assigns it, "
            "so it would have to carry a value from one trip to the next",
        )

    def _try_promotion(self, name: str, origin: _Binding, updates: list[_Binding]) -> None:
        if all(b.is_update for b in updates) and all(values.is_scalar(b.value) for b in (origin, *updates)):
            for binding in updates:
                self._refuse_crossing(name, binding.scope, origin.scope)
            dtype = _dtype_of(origin.value)
            for binding in updates:
                dtype = scalars.promote(dtype, _dtype_of(binding.value))
            self._promote(origin.key, dtype)

    def _promote(self, key: Hashable, dtype: DType) -> None:
        known = self.tracer.promoted.get(key)
        wider = scalars.promote(known or dtype, dtype)
        if wider != known:
            self.tracer.promoted[key] = wider
            raise Retrace

    def _refuse_crossing(self, name: str, inner: Scope, outer: Scope) -> None:
        crossed = {scope.kind for scope in inner.outwards(outer)}
        if "parallel" in crossed:
            raise ProgramError(
                f"{name!r} accumulates across the iterations of T.Parallel, which run on different threads",
                hint="write each term to a fragment and use T.reduce_sum, or use T.serial",
            )
        if not any(scope.kind == "kernel" for scope in outer.outwards()):
            raise ProgramError(
                f"{name!r} is set outside T.Kernel and updated at run time",
                hint="give it its first value inside the kernel",
            )

    def _fail(self, name: str, message: str) -> NoReturn:
        raise ProgramError(
            message,
            hint=f"declare `{name} = T.alloc_var(dtype)` before that scope, or use another name in it",
        )


def _dtype_of(value: Any) -> DType:
    return dtypes.parse(value.dtype) if isinstance(value, Value) else values.scalar(value).dtype
