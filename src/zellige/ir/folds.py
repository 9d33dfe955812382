"""Parts of a reduction that the tracer and the backends write alike."""

from __future__ import annotations

from zellige import dtypes
from zellige.ir import build
from zellige.ir.expr import Expr


def magnitude(value: Expr) -> Expr:
    """Unsigned for an integer, so that the least one does not wrap."""
    size = build.op("abs", value)
    return build.cast(size, dtypes.unsigned(value.dtype.bits)) if value.dtype.is_integer else size
