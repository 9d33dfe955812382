"""The diagnostics of the graph layer."""

import sys
from contextvars import ContextVar
from typing import Any

from zellige.errors import Span, ZelligeError


class GraphError(ZelligeError, ValueError):
    """A graph, a pattern or a saved module breaks a rule."""

    def __init__(self, message: str, span: Span | None = None, **details: Any) -> None:
        super().__init__(message, span or user_span(), **details)


class GraphTypeError(GraphError, TypeError):
    """An operator does not take its operands, or a value does not fit its declared type."""


class BuilderError(GraphError, RuntimeError):
    """The methods of a `BlockBuilder` were called in a wrong order."""


class ScriptError(GraphError):
    """Script text cannot be read."""


class RewriteError(GraphError):
    """A rewrite would change a type or a result, or does not converge."""


script_line: ContextVar[Span | None] = ContextVar("zellige.graph.script_line", default=None)
"""The statement that the parser is reading, which has no Python frame of its own."""


_NOT_THE_USERS = "zellige.", "contextlib"


def user_span() -> Span | None:
    """The innermost line of the user's code that led here."""
    if (span := script_line.get()) is not None:
        return span
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return Span(frame.f_code.co_filename, frame.f_lineno)
