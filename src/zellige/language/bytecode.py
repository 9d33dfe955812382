"""What a function's bytecode says about it. Unlike its source, that is always at hand and never stale."""

from __future__ import annotations

import bisect
import dis
import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_DESCRIBE_AN_ARRAY = frozenset({"shape", "dtype", "device", "ndim", "size", "numel", "dim"})
_NAME_SHIFTS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_SUPER_ATTR": 2}
"""These instructions keep flags in the low bits of their argument."""
_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_JUMPS, _NAMED = frozenset(dis.hasjrel), frozenset(dis.hasname)
_OF_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_SKIPPED = (dis.opmap["CACHE"], dis.EXTENDED_ARG)


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and comprehension in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


class Mentions(NamedTuple):
    """The globals and attributes that code reads. Each maps to whether more than a shape is asked of it."""

    globals: dict[str, bool]
    attributes: dict[str, bool]
    imports: set[str]


def _names_in(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each instruction's operation and name. `dis` takes twenty times as long, and every trace comes here."""
    high = 0
    for opcode, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if opcode not in _SKIPPED:
            operation = dis.opname[opcode]
            position = (high | low) >> _NAME_SHIFTS.get(operation, 0)
            yield operation, code.co_names[position] if opcode in _NAMED else ""
        high = (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0


@functools.lru_cache(maxsize=1024)
def mentions(code: CodeType) -> Mentions:
    found = Mentions({}, {}, set())
    for one in nested(code):
        steps = list(_names_in(one))
        for (operation, name), (_, following) in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            if operation == "IMPORT_NAME":
                found.imports.add(name)
            elif name and operation.startswith(("LOAD", "IMPORT")):
                names = found.globals if operation.endswith(("_GLOBAL", "_NAME")) else found.attributes
                names[name] = names.get(name, False) or following not in _DESCRIBE_AN_ARRAY
        evaluates = not {"eval", "globals"}.isdisjoint(one.co_names)
        for text in _texts(one.co_consts):
            if evaluates or re.search(r"(Tensor|Buffer)[(\[]", text):  # An annotation that is postponed.
                words = dict.fromkeys(re.findall(r"\w+", text), True)
                found.globals.update(words)
                found.attributes.update(words)
    return found


def _texts(constants: tuple[Any, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple):
            yield from _texts(constant)


class Flow:
    """The instructions of one function, and the ways between them. A place is a frame's `f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        self.is_comprehension = code.co_name.endswith(("comp>", "genexpr>"))
        self.steps = [step for step in dis.get_instructions(code) if step.opcode != dis.EXTENDED_ARG]
        self.offsets = [step.offset for step in self.steps]
        # From Python 3.12 on, a comprehension runs in its function's frame and borrows variables.
        self.borrowed = [step for step in self.steps if step.opname == "LOAD_FAST_AND_CLEAR"]

    def _at(self, place: int) -> int:
        return bisect.bisect_right(self.offsets, place) - 1

    def _target(self, step: dis.Instruction) -> int:
        return bisect.bisect_left(self.offsets, step.argval)

    def _borrowed_at(self, step: dis.Instruction) -> list[str]:
        start, end = _extent(step)
        return [one.argval for one in self.borrowed if _extent(one)[0] <= start and end <= _extent(one)[1]]

    def may_read(self, name: str, place: int) -> bool:
        """Whether some way on from `place` reads the variable before it assigns it."""
        pending, seen = [self._at(place)], set()
        while pending:
            if (position := pending.pop()) in seen or position >= len(self.steps):
                continue
            seen.add(position)
            step = self.steps[position]
            if use := self._use_of(name, step):
                if use == "LOAD":
                    return True
                continue
            pending += [self._target(step)] if step.opcode in _JUMPS else []
            pending += [] if step.opname.startswith(_NEVER_GO_ON) else [position + 1]
        return False

    def _use_of(self, name: str, step: dis.Instruction) -> str | None:
        if step.opcode not in _OF_VARIABLES:
            return None
        # Python 3.13 has pairs, such as STORE_FAST_LOAD_FAST.
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        uses = zip(re.findall("LOAD|STORE|DELETE", step.opname), names, strict=False)
        use = next((use for use, used in uses if used == name), None)
        return use if use and name not in self._borrowed_at(step) else None

    def _loop(self, place: int) -> int | None:
        """The head of the `for` statement or `yield from` that takes an iterator, or an item, at `place`."""
        position = self._at(place)
        position += self.steps[position].opname == "GET_ITER"
        head = self.steps[position]
        is_loop = head.opname in ("FOR_ITER", "GET_YIELD_FROM_ITER", "SEND")
        return position if is_loop and not self.is_comprehension and not self._borrowed_at(head) else None

    def is_loop(self, place: int) -> bool:
        return self._loop(place) is not None

    def loop_yields(self, place: int) -> bool:
        head = self._loop(place)
        if head is None or self.steps[head].opname != "FOR_ITER":
            return True
        return any(step.opname == "YIELD_VALUE" for step in self.steps[head : self._target(self.steps[head])])

    def globals_in_head(self, place: int) -> Iterator[str]:
        """The globals in the expression that the loop at `place` runs over."""
        head = self._at(place)
        for step in reversed(self.steps[:head]):
            if _extent(step)[0][0] < _extent(self.steps[head])[0][0]:
                return
            if step.opname == "LOAD_GLOBAL":
                yield step.argval

    def tests_a_literal(self, place: int) -> bool:
        """Whether `place` is the `in` of something like `x in {1, 2}`."""
        position = self._at(place)
        return [step.opname for step in self.steps[position - 1 : position + 1]] == [
            "LOAD_CONST",
            "CONTAINS_OP",
        ]


def _extent(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    first, last, start, end = (number or 0 for number in step.positions or (0, 0, 0, 0))
    return (first, start), (last, end)


flow_of = functools.lru_cache(maxsize=256)(Flow)


def operation_at(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
