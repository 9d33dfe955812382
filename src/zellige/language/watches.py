"""Notices Python state that a run-time loop or branch changes, by any route that `names` does not see.

Python runs such a body once, whatever the kernel will do, so the change would happen once too. It may
be to a helper's variable, a `nonlocal` or a global, to an attribute or a container, or to an iterator.
"""

import builtins
import inspect
import itertools
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from zellige.language import bytecode
from zellige.language.slots import ABSENT, Slot, same
from zellige.language.snapshots import Snapshot
from zellige.language.sources import is_ours


def _tracked(variables: Iterable[tuple[str, Any]], trackers: list[Any]) -> set[str]:
    """The names whose every assignment one of the `trackers`, which are `Names`, has seen."""
    return {name for name, value in variables if any(tracker.tracks(name, value) for tracker in trackers)}


class Watch:
    """What the user's `frames` hold and reach as a scope opens.

    `has_ended` tells a value of an earlier scope: nothing can use one, so it may be overwritten.
    """

    def __init__(self, frames: list[FrameType], has_ended: Callable[[Any], bool]) -> None:
        self._has_ended = has_ended
        self._frames = []
        roots: list[tuple[str, Any]] = []
        self._trackers = []
        for frame in frames:
            variables = dict(frame.f_locals)
            trackers = [value for name, value in variables.items() if name.startswith("_zellige_frame")]
            own = {name: value for name, value in variables.items() if not name.startswith("_zellige_")}
            self._frames.append((frame, frame.f_lasti, own, trackers, _tracked(own.items(), trackers)))
            self._trackers += trackers
            roots += own.items()
        self.snapshot = Snapshot(roots, frames)
        cells = ((slot.label, slot.old) for slot in self.snapshot.slots if slot.key[1] == "cell_contents")
        self._tracked_cells = _tracked(cells, self._trackers)

    def change(self, repeats: bool) -> str | None:
        """The name of something that has changed and that may still be read."""
        for frame, start, before, trackers, tracked in self._frames:
            code, now = frame.f_code, frame.f_locals
            for name, old in before.items():
                new = now.get(name, ABSENT)
                if new is old or (name in tracked and _tracked([(name, new)], trackers)):
                    continue
                places = (start, frame.f_lasti) if repeats else (frame.f_lasti,)
                is_read = (bytecode.flow_of(code).may_read(name, place) for place in places)
                if self._matters(old, new) and (name in code.co_freevars or any(is_read)):
                    return name
        return next((slot.label for slot in self.snapshot.changed() if self._counts(slot)), None)

    def _counts(self, slot: Slot) -> bool:
        new = slot.read()
        if slot.key[1] == "cell_contents":
            is_tracked = slot.label in self._tracked_cells and _tracked([(slot.label, new)], self._trackers)
            if is_tracked or slot.old is ABSENT:
                return False
        return self._matters(slot.old, new) and not self.snapshot.is_harmless_addition(slot)

    def _matters(self, old: Any, new: Any) -> bool:
        if type(old) is tuple and type(new) is tuple and len(old) == len(new):
            return any(map(self._matters, old, new))
        return not same(old, new) and not self._has_ended(old)


def _is_stateful_iterator(name: str, frame: FrameType) -> bool:
    value = frame.f_globals.get(name, getattr(builtins, name, None))
    return value is itertools or (isinstance(value, type) and hasattr(value, "__next__"))


def drives_a_for_statement(frame: FrameType) -> bool:
    """Whether the items of the iterator that `frame` is asking for go straight to a `for` statement.

    Anything else, such as `enumerate`, `sum` or a comprehension, keeps state that no snapshot shows.
    """
    is_passed_on = False
    if not is_ours(frame.f_code.co_filename):
        asks = bytecode.operation_at(frame) in ("GET_ITER", "GET_YIELD_FROM_ITER")
        if not asks or not bytecode.flow_of(frame.f_code).is_loop(frame.f_lasti):
            return False
    while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:
        if not is_ours(frame.f_code.co_filename):
            if not bytecode.flow_of(frame.f_code).loop_yields(frame.f_lasti):
                break
            is_passed_on = True
        frame = frame.f_back
        if is_passed_on and not is_ours(frame.f_code.co_filename):
            flow = bytecode.flow_of(frame.f_code)
            is_wrapped = any(_is_stateful_iterator(n, frame) for n in flow.globals_in_head(frame.f_lasti))
            if is_wrapped or not flow.is_loop(frame.f_lasti):
                return False
    return True
