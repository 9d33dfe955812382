"""What the local names of one traced call mean, as run-time loops and branches open and close.

Python runs a loop's body and both arms of a branch once each, so a name that is assigned there may
not mean what it would in ordinary Python. Such a read is an error, with two exceptions: a name that
is only updated by `+=` and its kin, and one of a run-time value that a branch in a loop assigns
again. Those become mutable cells, and the program is traced again.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from zellige import dtypes
from zellige.dtypes import DType
from zellige.errors import ProgramError
from zellige.language import arrays, scalars, tracer, values
from zellige.language.arrays import Array, Cell, Slice, present
from zellige.language.slots import same
from zellige.language.tracer import Nesting, Retrace
from zellige.language.values import Element, Value
from zellige.language.vectors import Vector, VectorCell


@dataclass(eq=False, slots=True)
class _Binding:
    value: Any
    scope: Nesting
    epoch: int
    previous: _Binding | None
    key: tuple[Hashable, int, str]
    """The code, the line and the name of the assignment."""
    stores: tuple[Hashable, ...]
    """The keys of the plain assignments in this scope, up to this one. `+=` and its kin add none."""
    last_read: int = -1
    copies_cell: bool = False
    overwritten: tuple[Nesting, _Binding] | None = None
    """A loop that began later, and the assignment in it that its next trip would see."""

    @property
    def is_update(self) -> bool:
        return not self.stores

    def history(self) -> Iterator[_Binding]:
        binding: _Binding | None = self
        while binding is not None:
            yield binding
            binding = binding.previous

    @property
    def is_in_other_arm(self) -> bool:
        return any(scope.otherwise and scope.otherwise.is_open for scope in self.scope.outwards())


def _assignment(name: str) -> tuple[Hashable, int, str]:
    """The key of the assignment that is running."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_code, frame.f_lineno, name


def _is_refreshed(inner: _Binding, outer: _Binding) -> bool:
    """Whether a branch in a loop gives the name of a run-time value another one."""
    kinds = " ".join(scope.kind for scope in inner.scope.outwards(outer.scope))
    return isinstance(outer.value, Value) and "branch loop" in kinds


class Names:
    def __init__(self) -> None:
        self.tracer = tracer.current()
        self.entry = self.tracer.scope
        self._bindings: dict[str, _Binding] = {}
        self._escaped: set[str] = set()

    def tracks(self, name: str, value: Any) -> bool:
        """Whether every assignment to `name`, which now holds `value`, has been seen here."""
        return name in self._bindings and self._bindings[name].value is value and name not in self._escaped

    def read(self, name: str, value: Any) -> Any:
        binding = self._bindings.get(name)
        if binding is None or binding.value is not value:
            self._escaped.add(name)
        elif self.tracer.root:  # A nested function may outlive the trace.
            if not binding.scope.is_open:
                binding = self._after_its_scope(name, binding)
            if binding.overwritten and binding.overwritten[0].is_open:
                self._carried(name, binding, *binding.overwritten)
            binding.last_read, value = self.tracer.epoch, binding.value
        return present(value)

    def assign(self, name: str, value: Any) -> Any:
        visible = self._assignable(name)
        is_new_vector = isinstance(value, VectorCell) and not value.is_named
        is_number = isinstance(value, Vector | Slice) or values.is_scalar(value)
        if visible and isinstance(visible.value, VectorCell) and is_number and not is_new_vector:
            visible.value.write(value)
            return self._bindings[name].value
        is_new_cell = isinstance(value, Cell) and not value.is_named
        cell = visible.value if visible and values.is_scalar(value) and not is_new_cell else None
        if isinstance(cell, Cell) and cell.promotion is not None:
            if _assignment(name) in self.tracer.lessons.stores:
                self._promote(cell.promotion, _dtype_of(value))
            else:
                cell = None
        if isinstance(cell, Cell):
            cell.write(value)
            return self._bindings[name].value
        if type(value) is Value and value.element is not None:
            value = Value(value.scalar, value.element._replace(name=name))
        return self._bind(name, value, False)

    def target(self, name: str, value: Any) -> Any:
        """Bind a parameter, or the target of `with`. It never stores to a cell of that name."""
        if isinstance(value, Value) and not isinstance(value, Cell):
            fresh = self.tracer.unnamed.intersection(value.scalar.expr.vars)
            if len(fresh) == 1:
                self.tracer.give_name(fresh.pop(), name)
        return self._bind(name, present(value), False)

    def item(self, name: str, value: Any) -> Any:
        """Bind the target of `for`."""
        bound = self.target(name, value)
        self._bindings[name].copies_cell = isinstance(value, Cell)
        return bound

    def reference(self, name: str, value: Any) -> Any:
        if not isinstance(value, Value) or value.element is None:
            raise ProgramError(
                f"the T.Ref parameter {name!r} needs a T.alloc_var or an element of a buffer, got {value!r}"
            )
        array, indices, _ = value.element
        return self._bind(name, Cell(Element(array, tuple(values.pin(i, "index") for i in indices))), False)

    def assign_outer(self, name: str, read_old: Any, value: Any) -> Any:
        """Assign to a name that is declared `nonlocal` or `global`."""
        with contextlib.suppress(NameError):
            if isinstance(old := read_old(), Cell):
                old.write(value)
                return old
        if any(scope.kind not in ("kernel", "host") for scope in self.tracer.scope.outwards(self.entry)):
            self._fail(name, "belongs to another function, but is assigned at run time")
        return values.pin(value)

    def update(self, name: str, old: Any, result: Any) -> Any:
        """Assign the `result` of `+=` or its kin."""
        self._assignable(name)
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

    def _assignable(self, name: str) -> _Binding | None:
        """What `name` means here, unless that is the copy of a cell."""
        latest = self._bindings.get(name)
        visible = latest and next((binding for binding in latest.history() if binding.scope.is_open), None)
        if visible and visible.copies_cell:
            message = f"{name!r} is a copy of a T.alloc_var, so this would not change the variable"
            raise ProgramError(message, hint=f"store with `{name}[0] = x`, or use another name")
        return visible

    def _bind(self, name: str, value: Any, is_update: bool) -> Any:
        now, key = self.tracer, _assignment(name)
        if key in now.lessons.promoted and values.is_scalar(value):
            value = arrays.new_cell(name, now.lessons.promoted[key], value)
            value.promotion = key
        if isinstance(value, Cell) and not value.is_named:
            value.is_named = True
            now.give_name(value.element.array.buffer, name)
        elif isinstance(value, Value):
            value = values.pin(present(value), name)
        elif isinstance(value, VectorCell) and value.is_named:
            value = Vector(value.lanes)
        elif isinstance(array := arrays.scalars_of(value), Array):
            now.give_name(array.buffer, name)
            if isinstance(value, VectorCell):
                value.is_named = True
        previous = self._bindings.get(name)
        stores: tuple[Hashable, ...] = () if is_update else (key,)
        # After a jump, the rest of a trip may be skipped, and so this assignment may be.
        last_jump = max(scope.last_jump for scope in now.scope.outwards())
        if previous is not None and previous.scope is now.scope and previous.epoch > last_jump:
            stores, previous = tuple({*stores, *previous.stores}), previous.previous
        binding = self._bindings[name] = _Binding(value, now.scope, now.epoch, previous, key, stores)
        loops = [scope for scope in now.scope.outwards() if scope.kind in ("loop", "parallel")]
        for outer in previous.history() if previous and loops else ():
            # A scalar that takes a buffer's name can only be meant to hide it for the rest of this trip.
            hides = isinstance(outer.value, Array) and values.is_scalar(value)
            later = [loop for loop in loops if loop.epoch > outer.epoch]
            if later and not hides and not same(outer.value, value):
                outer.overwritten = later[-1], binding
                if outer.last_read >= later[-1].epoch:
                    self._carried(name, outer, later[-1], binding)
        return value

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
            if all(same(first.value, other.value) for other in candidates):
                if not candidates[-1].scope.is_open:
                    candidates[-1].epoch = -1  # It may be left over from any earlier trip.
                return candidates[-1]
        if candidates and candidates[-1].scope.is_open:
            self._try_promotion(name, candidates[-1], candidates[:-1])
        self._fail(name, f"is read after the run-time loop or branch in which line {first.key[1]} assigns it")

    def _carried(self, name: str, outer: _Binding, loop: Nesting, inner: _Binding) -> NoReturn:
        if outer.last_read >= loop.epoch and not inner.is_update and _is_refreshed(inner, outer):
            tracer.warn(
                f"later trips read this {name!r}, as in Python; in TileLang it would end with its branch"
            )
        self._try_promotion(name, outer, [inner])
        problem = f"is read in a run-time loop in which line {inner.key[1]} assigns it"
        self._fail(name, f"{problem}, so it would have to carry a value from one trip to the next")

    def _try_promotion(self, name: str, origin: _Binding, updates: list[_Binding]) -> None:
        can_store = all(binding.is_update or _is_refreshed(binding, origin) for binding in updates)
        if can_store and all(values.is_scalar(binding.value) for binding in (origin, *updates)):
            for binding in updates:
                self._refuse_crossing(name, binding.scope, origin.scope)
            dtype = _dtype_of(origin.value)
            for binding in updates:
                dtype = scalars.promote(dtype, _dtype_of(binding.value))
            stores, known = self.tracer.lessons.stores, len(self.tracer.lessons.stores)
            stores.update(key for binding in updates for key in binding.stores)
            self._promote(origin.key, dtype)
            if len(stores) > known:
                raise Retrace

    def _promote(self, key: Hashable, dtype: DType) -> None:
        known = self.tracer.lessons.promoted.get(key)
        wider = scalars.promote(known or dtype, dtype)
        if wider != known:
            self.tracer.lessons.promoted[key] = wider
            raise Retrace

    def _refuse_crossing(self, name: str, inner: Nesting, outer: Nesting) -> None:
        if any(scope.kind == "parallel" for scope in inner.outwards(outer)):
            raise ProgramError(
                f"{name!r} accumulates across the iterations of T.Parallel, which run on different threads",
                hint="write each term to a fragment and use T.reduce_sum, or use T.serial",
            )
        if not any(scope.kind == "kernel" for scope in outer.outwards()):
            hint = "give it its first value inside the kernel"
            raise ProgramError(f"{name!r} is set outside T.Kernel and updated at run time", hint=hint)

    def _fail(self, name: str, problem: str) -> NoReturn:
        hint = f"declare `{name} = T.alloc_var(dtype)` before that scope, or use another name in it"
        raise ProgramError(f"{name!r} {problem}", hint=hint)


def _dtype_of(value: Any) -> DType:
    return dtypes.parse(value.dtype) if isinstance(value, Value) else values.scalar(value).dtype
