"""Source positions and the diagnostics that users see.

A diagnostic says what is wrong in the user's terms, where, with which values, and what to do.
`assert` is for faults in the compiler itself.
"""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

__all__ = [
    "ArgumentError", "DTypeError", "DeadlockError", "DeviceError", "ExecutionError", "ProgramError",
    "RaceError", "ResourceError", "ShapeError", "Span", "TuningError", "UnsupportedError", "ZelligeError",
    "ZelligeWarning",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Span:
    """A line of the user's source. `caller` is the line that called the macro it stands in."""

    file: str
    line: int
    caller: Span | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


_NOT_THE_USERS = (os.path.dirname(__file__), os.path.dirname(os.__file__), "<zellige", "<frozen", "<string")


def calling_line() -> Span | None:
    """The innermost running line outside Zellige, installed packages and generated code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THE_USERS) and "-packages" not in file:
            return Span(file, frame.f_lineno)
        frame = frame.f_back
    return None


class Located(str):
    """Text that is about a line of the user's source. Stored or joined, it is a plain string."""

    span: Span | None

    def __new__(cls, text: str, span: Span | None = None) -> Located:
        located = super().__new__(cls, text)
        located.span = span
        return located


def _trace(span: Span | None, prefix: str = "") -> Iterator[str]:
    while span is not None:
        yield f"  {prefix}{span}"
        if span.text:
            yield f"    {span.text}"
        span, prefix = span.caller, "called from "


class ZelligeError(Exception):
    """The base of every error that Zellige raises on purpose."""

    _is_about_the_call = False

    def __init__(
        self, message: str, span: Span | None = None, *, hint: str | None = None, notes: Iterable[str] = ()
    ) -> None:
        super().__init__(message)
        self.message = message
        self.span = span
        self._call = calling_line() if self._is_about_the_call else None
        self.hint = hint
        self.notes = tuple(notes)

    def __str__(self) -> str:
        lines = [self.message, *_trace(self.span), *(f"  {note}" for note in self.notes)]
        lines += [f"  hint: {self.hint}"] if self.hint else []
        return "\n".join(lines if self.span else (*lines, *_trace(self._call, "called from ")))


class ProgramError(ZelligeError):
    """A tile program breaks a rule of the language."""


class ShapeError(ProgramError, ValueError):
    """Ranks or extents in a tile program do not fit together."""


class DTypeError(ProgramError, TypeError):
    """An operation does not take a dtype, or a dtype is unknown."""


class UnsupportedError(ProgramError, NotImplementedError):
    """The program is meaningful, but Zellige or this target cannot run it."""


class ResourceError(ProgramError):
    """The program needs more of something, such as shared memory, than the target has."""


class ArgumentError(ZelligeError, TypeError, ValueError):
    """A call's arguments do not match the kernel. Raised before anything is launched."""

    _is_about_the_call = True


class DeviceError(ZelligeError, RuntimeError):
    """A device or its software is missing, or refused a request."""


class ExecutionError(ZelligeError, RuntimeError):
    """A running kernel did something that has no meaning, or failed an assertion."""


class RaceError(ExecutionError):
    """Two accesses to one location, one of them a write, have no order between them."""


class DeadlockError(ExecutionError):
    """No thread of a block can go on."""


class TuningError(ZelligeError, RuntimeError):
    """Every configuration that the autotuner tried failed."""


class ZelligeWarning(UserWarning):
    """The program runs, but may not mean what its author thinks."""
