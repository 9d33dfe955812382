"""Lists of passes, and the runner that can verify, dump or time each of them by name.

ZELLIGE_DUMP holds patterns such as `cuda.partition,cpu.*`, and the IR after each pass that matches goes
to stderr. ZELLIGE_TIME_PASSES takes the same patterns. ZELLIGE_VERIFY=1 verifies after every pass.
`recording` gives the same to Python.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Generic, NamedTuple, TypeVar

from zellige.errors import ZelligeError
from zellige.ir.printer import show
from zellige.ir.stmt import Block, Stmt

State = TypeVar("State")


class Declined(Exception):
    """A pass ends an attempt that does not suit the program, so that the caller can make another."""


@dataclass(frozen=True)
class Pass(Generic[State]):
    """Runs if `when` holds, and must stand later in its list than the passes in `after`.

    `stage` names the form in which it leaves the IR, if it changes that.
    """

    name: str
    run: Callable[[State], State]
    when: Callable[[State], object] | None = None
    after: tuple[str, ...] = ()
    stage: str | None = None


class Record(NamedTuple):
    """One run of a pass, with the IR that it left. `str` prints that."""

    name: str
    seconds: float
    code: Stmt | Block

    def __str__(self) -> str:
        return f"# after {self.name}\n{show(self.code)}"


_recordings: dict[object, tuple[str, list[Record]]] = {}


@contextmanager
def recording(patterns: str = "*") -> Iterator[list[Record]]:
    """Collects the passes that match, on any thread."""
    key = object()
    _recordings[key] = patterns, []
    try:
        yield _recordings[key][1]
    finally:
        del _recordings[key]


def is_watched() -> bool:
    """Whether passes are dumped, timed or recorded, so that their order shows."""
    return bool(_recordings or os.environ.get("ZELLIGE_DUMP") or os.environ.get("ZELLIGE_TIME_PASSES"))


def _matches(name: str, patterns: str) -> bool:
    names = name, name.partition(".")[2]
    return patterns == "1" or any(fnmatchcase(n, p) for p in patterns.split(",") for n in names)


@dataclass(frozen=True)
class PassList(Generic[State]):
    """Passes in their order. `code` finds the IR in a state; `verify` checks a state at a stage."""

    name: str
    passes: tuple[Pass[State], ...]
    code: Callable[[State], Stmt | Block]
    verify: Callable[[State, str], None]
    stage: str = "tile"

    def __post_init__(self) -> None:
        earlier: set[str] = set()
        for step in self.passes:
            assert step.name not in earlier, f"{self.name} has two passes named {step.name}"
            assert earlier.issuperset(step.after), f"{self.name}.{step.name} must come after {step.after}"
            earlier.add(step.name)

    def run(self, state: State) -> State:
        reports, verifies, stage = is_watched(), os.environ.get("ZELLIGE_VERIFY") == "1", self.stage
        for step in self.passes:
            name, stage = f"{self.name}.{step.name}", step.stage or stage
            if step.when and not step.when(state):
                continue
            start = time.perf_counter()
            try:
                state = step.run(state)
            except (Declined, ZelligeError):
                raise
            except Exception as error:
                error.add_note(f"in the pass {name}; this is a bug in Zellige")
                raise
            if reports:
                _report(Record(name, time.perf_counter() - start, self.code(state)))
            if verifies:
                try:
                    self.verify(state, stage)
                except (AssertionError, ZelligeError) as error:
                    raise AssertionError(f"the pass {name} left malformed {stage} IR: {error}") from error
        return state


def _report(record: Record) -> None:
    if _matches(record.name, os.environ.get("ZELLIGE_DUMP", "")):
        print(record, file=sys.stderr)
    if _matches(record.name, os.environ.get("ZELLIGE_TIME_PASSES", "")):
        print(f"{1000 * record.seconds:9.2f} ms  {record.name}", file=sys.stderr)
    for patterns, records in list(_recordings.values()):
        if _matches(record.name, patterns):
            records.append(record)
