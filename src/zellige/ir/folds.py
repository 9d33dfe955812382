"""Parts of a reduction that the tracer and the backends write alike."""

from __future__ import annotations

from zellige import dtypes
from zellige.ir import build
from zellige.ir.expr import Expr
from zellige.ir.stmt import Call


def magnitude(value: Expr) -> Expr:
    """Unsigned for an integer, so that the least one does not wrap."""
    size = build.op("abs", value)
    return build.cast(size, dtypes.unsigned(value.dtype.bits)) if value.dtype.is_integer else size


def term(reduce: Call, element: Expr, dtype: dtypes.DType) -> Expr:
    """What an element of a "reduce" adds to a total of `dtype`."""
    if reduce.attrs.get("abs") and element.dtype.is_signed:
        # Widening a float first gives the same magnitude, and is what other users of the element do.
        element = magnitude(build.cast(element, dtypes.float32) if element.dtype.is_narrow_float else element)
    return build.cast(element, dtype)
