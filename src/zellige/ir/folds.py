"""Parts of reductions, scans, sorts and atomics that the tracer and the backends write alike."""

from collections.abc import Sequence

from zellige import dtypes
from zellige.ir import Call, Expr, build, walk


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


def chosen(condition: Expr, then: Sequence[Expr], otherwise: Sequence[Expr]) -> list[Expr]:
    return [build.select(condition, *pair) for pair in zip(then, otherwise, strict=True)]


def scanned(scan: Call, earlier: Sequence[Expr], later: Sequence[Expr], exists: Expr) -> list[Expr]:
    """One step of a "scan", which leaves `later` as it is unless `earlier` exists."""
    given = walk.substitution(dict(zip(scan.attrs["operands"], (*earlier, *later), strict=True)))
    return chosen(exists, [*map(given, scan.attrs["results"])], later)


def takes(mine: Sequence[Expr], theirs: Sequence[Expr], is_second: Expr) -> Expr:
    """Whether one side of a comparison in a "sort" ends with the other's words."""
    is_less = build.compare("lt", mine[-1], theirs[-1])
    for a, b in zip(mine[-2::-1], theirs[-2::-1], strict=True):
        is_less = build.select(build.compare("eq", a, b), is_less, build.compare("lt", a, b))
    return build.compare("ne", is_less, is_second)


def updated(atomic: Call, old: Expr, value: Expr) -> Expr:
    """What an "atomic" with this value leaves in its element."""
    if (op := atomic.attrs["op"]) != "cas":
        return value if op == "exchange" else build.op(op, old, value)
    bits = (build.reinterpret(side, dtypes.unsigned(old.dtype.bits)) for side in (old, atomic.scalar(2)))
    return build.select(build.compare("eq", *bits), value, old)
