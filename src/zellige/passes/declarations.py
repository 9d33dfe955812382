"""What the tracer hands to `settling` beside a kernel's statements."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from zellige.errors import Span, ZelligeWarning
from zellige.ir import Buffer, Call, Expr, Var


@dataclass(eq=False)
class Declarations:
    blocks: tuple[Var, ...]
    grid: tuple[Expr, ...]
    thread: Var
    _: KW_ONLY
    allocated: set[Buffer]
    """The buffers whose every access the program spells out, so that barriers of its own can cover them."""
    safe_values: dict[Buffer, Expr] = field(default_factory=dict)
    placements: dict[Buffer, Callable[[tuple[Expr, ...]], tuple[Expr, ...]]] = field(default_factory=dict)
    """For global tensors with a layout, where each element is stored."""
    layouts: dict[Buffer | Var, Any] = field(default_factory=dict)
    """The stated `T.Fragment` of a fragment, or of the parallel loop with this first counter."""
    has_copy_layouts: bool = False
    reducers: dict[Buffer, bool] = field(default_factory=dict)
    """Whether each may be read like any fragment."""
    promises: list[Call] = field(default_factory=list)
    """An assertion for each `T.assume` that stands directly in the kernel."""
    has_roles: bool = False
    random: Any = None


_warned: dict[Any, Any] = {}


def warn(message: str, span: Span | None) -> None:
    """Warn about the user's line. Python's default filter shows it once."""
    span = span or Span("<unknown>", 0)
    warnings.warn_explicit(message, ZelligeWarning, span.file, span.line, registry=_warned)
