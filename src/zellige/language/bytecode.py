"""What a function's bytecode says about it. Unlike its source, that is always at hand and never stale."""

import bisect
import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_DESCRIBE_AN_ARRAY = frozenset({"shape", "dtype", "device", "ndim", "size", "numel", "dim"})
_NAME_SHIFTS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_SUPER_ATTR": 2}
"""These instructions keep flags in the low bits of their argument."""
_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_EVALUATE_TEXT = frozenset({"eval", "globals", "format", "attrgetter", "import_module", "modules"})
_JUMPS = frozenset(dis.hasjrel)
_OF_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_SKIPPED = {dis.opmap.get(name) for name in ("CACHE", "EXTENDED_ARG", "PRECALL", "PUSH_NULL")}


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and comprehension in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


Uses = frozenset[Any]
"""What code asks of a name: `WHOLE`, `OUTLINE` (its length or shape), or `(key,)` for one item."""
WHOLE, OUTLINE = "whole", "outline"
ANY_USE: Uses = frozenset({WHOLE})


class Mentions(NamedTuple):
    """The names that code reads, with their uses."""

    globals: dict[str, Uses]
    attributes: dict[str, Uses]
    cells: dict[str, Uses]
    imports: set[str]


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Each instruction's operation, and its name or constant. `dis` takes twenty times as long."""
    variables = (*dict.fromkeys((*code.co_varnames, *code.co_cellvars)), *code.co_freevars)
    tables = {**dict.fromkeys(dis.hasname, code.co_names), **dict.fromkeys(dis.hasconst, code.co_consts)}
    tables.update(dict.fromkeys(dis.hasfree, variables))
    high = 0
    for opcode, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if opcode not in _SKIPPED:
            operation, table = dis.opname[opcode], tables.get(opcode)
            yield operation, table[(high | low) >> _NAME_SHIFTS.get(operation, 0)] if table else low
        high = (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0


@functools.lru_cache(maxsize=4096)
def asks_is_true(code: CodeType) -> bool:
    """Whether the code itself has `is True` or `is False`, as a `case True:` does too."""
    pairs = itertools.pairwise(_steps(code))
    return any(type(constant) is bool and operation == "IS_OP" for (_, constant), (operation, _) in pairs)


def _uses(before: tuple[str, Any], name: str, after: list[tuple[str, Any]]) -> Uses:
    match after:
        case [("LOAD_CONST", key), ("BINARY_SUBSCR", _), *_]:
            return frozenset({(key,)})
        case [("LOAD_ATTR" | "LOAD_METHOD", "get"), ("LOAD_CONST", key), ("CALL" | "LOAD_CONST", _)]:
            return frozenset({(key,)})
        case [("LOAD_CONST", key), ("CALL" | "LOAD_CONST", _), *_] if name == "getenv":
            return frozenset({(key,)})
        case [("LOAD_ATTR" | "LOAD_METHOD", "append"), *_]:
            return frozenset()  # A log, unless something else reads it.
        case [("LOAD_ATTR" | "LOAD_METHOD", attribute), *_] if attribute in _DESCRIBE_AN_ARRAY:
            return frozenset({OUTLINE})
        case [("CALL", 1), *_] if before == ("LOAD_GLOBAL", "len"):
            return frozenset({OUTLINE})
    return ANY_USE


@functools.lru_cache(maxsize=1024)
def mentions(code: CodeType) -> Mentions:
    found = Mentions({}, {}, {}, set())
    kinds = dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME"), found.globals)
    kinds |= dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), found.attributes)
    kinds |= dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), found.cells)
    for one in nested(code):
        steps = list(_steps(one))
        for position, (operation, name) in enumerate(steps):
            if operation == "IMPORT_NAME":
                found.imports.add(name)
            elif (names := kinds.get(operation)) is not None and names.get(name) is not ANY_USE:
                uses = _uses(steps[position - 1], name, steps[position + 1 : position + 4])
                names[name] = uses if uses is ANY_USE else uses | names.get(name, uses)
        evaluates = not _EVALUATE_TEXT.isdisjoint(one.co_names)
        for text in _texts(one.co_consts):
            if evaluates or re.search(r"(Tensor|Buffer)[(\[]", text):  # An annotation that is postponed.
                words = dict.fromkeys(re.findall(r"\w+", text), ANY_USE)
                found.globals.update(words)
                found.attributes.update(words)
                found.imports.update([text] * evaluates)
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
        before, step = self.steps[position - 1], self.steps[position]
        return (before.opname, step.opname) == ("LOAD_CONST", "CONTAINS_OP")


def _extent(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    first, last, start, end = (number or 0 for number in step.positions or (0, 0, 0, 0))
    return (first, start), (last, end)


flow_of = functools.lru_cache(maxsize=256)(Flow)


def operation_at(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
