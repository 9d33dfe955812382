"""Source positions and the diagnostics that users see.

A diagnostic says what is wrong in the user's terms, where, with which values, and what to do.
`assert` is for faults in the compiler itself.
"""

from __future__ import annotations

import linecache
from collections.abc import Iterable
from dataclasses import dataclass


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


class Located(str):
    """Text that is about a line of the user's source. Stored or joined, it is a plain string."""

    span: Span | None

    def __new__(cls, text: str, span: Span | None = None) -> Located:
        located = super().__new__(cls, text)
        located.span = span
        return located


def _describe(message: str, span: Span | None, notes: Iterable[str], hint: str | None) -> str:
    lines = [message]
    prefix = ""
    while span is not None:
        lines.append(f"  {prefix}{span}")
        if span.text:
            lines.append(f"    {span.text}")
        span, prefix = span.caller, "called from "
    lines += [f"  {note}" for note in notes]
    if hint:
        lines.append(f"  hint: {hint}")
    return "\n".join(lines)


class ZelligeError(Exception):
    """The base of every error that Zellige raises on purpose."""

    def __init__(
        self, message: str, span: Span | None = None, *, hint: str | None = None, notes: Iterable[str] = ()
    ) -> None:
        super().__init__(message)
        self.message = message
        self.span = span
        self.hint = hint
        self.notes = tuple(notes)

    def __str__(self) -> str:
        return _describe(self.message, self.span, self.notes, self.hint)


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
