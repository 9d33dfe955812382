"""What a boolean attention mask is made of.

Models build the mask of queries against keys as a conjunction: a comparison of positions, and the keys'
padding. The comparison becomes attention's own causal mask, which skips the tiles that it hides, and
what is left is seldom larger than one row for each sequence.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from zellige.graph import dims
from zellige.graph import ops as R
from zellige.graph.aten.conversions import cast, dtype_of, shape_of
from zellige.graph.dims import Dim
from zellige.graph.nodes import Constant, Expr
from zellige.graph.ops.registry import op_name

_ORDERS = {"less_equal": (1, 0), "less": (1, 1), "greater_equal": (-1, 0), "greater": (-1, 1)}
"""Each comparison of a with b as `sign * (a - b) + margin <= 0`."""


class _Linear(NamedTuple):
    """`offset + Σ weight · index`. Axes count from the end, so broadcasting changes nothing."""

    weights: dict[int, int]
    offset: Dim

    def plus(self, other: _Linear, factor: int) -> _Linear:
        axes = self.weights | other.weights
        sums = {axis: self.weights.get(axis, 0) + factor * other.weights.get(axis, 0) for axis in axes}
        return _Linear({axis: n for axis, n in sums.items() if n}, self.offset + other.offset * factor)


def _varying_axes(x: Expr) -> dict[int, Dim]:
    shape = shape_of(x)
    return {axis - len(shape): extent for axis, extent in enumerate(shape) if extent != 1}


def constant_of(x: Any) -> Any:
    """The number in every element, or None."""
    if op_name(x) == "astype":
        return 1 if constant_of(x.args[0]) == 1 else None
    while op_name(x) in ("broadcast_to", "reshape", "permute_dims"):
        x = x.args[0]
    return x.array.item() if isinstance(x, Constant) and x.array.size == 1 else None


def _linear(x: Any) -> _Linear | None:
    name = op_name(x)
    if dtype_of(x) != "int64":
        return None
    if (number := constant_of(x)) is not None:
        return _Linear({}, number)
    if name == "arange":
        return _Linear(dict.fromkeys(_varying_axes(x), int(x.args[2].value)), dims.as_dim(x.args[0]))
    if name not in ("add", "subtract", "broadcast_to", "reshape") or (first := _linear(x.args[0])) is None:
        return None
    if name == "reshape":
        old, new = _varying_axes(x.args[0]), _varying_axes(x)
        if list(old.values()) != list(new.values()):
            return None
        moved = dict(zip(old, new, strict=True))
        return _Linear({moved[axis]: n for axis, n in first.weights.items()}, first.offset)
    if name == "broadcast_to":
        return first
    second = _linear(x.args[1])
    return second and first.plus(second, 1 if name == "add" else -1)


def _factors(mask: Any) -> Iterator[Expr]:
    if op_name(mask) in ("logical_and", "broadcast_to"):
        for operand in mask.args[: 2 if op_name(mask) == "logical_and" else 1]:
            yield from _factors(operand)
    elif constant_of(mask) is not True:
        yield mask


def _excess(factor: Any) -> _Linear | None:
    """A linear form that is at most zero exactly where `factor` holds."""
    if op_name(factor) not in _ORDERS:
        return None
    (sign, margin), (a, b) = _ORDERS[str(op_name(factor))], map(_linear, factor.args)
    return a and b and _Linear({}, margin).plus(a, sign).plus(b, -sign)


def as_truths(mask: Any) -> Expr | None:
    """The mask itself, or the condition of a bias that is zero or minus infinity."""
    if op_name(mask) == "where" and [constant_of(side) for side in mask.args[1:]] == [0, -math.inf]:
        return mask.args[0]
    return mask if dtype_of(mask) == "bool" else None


def split_mask(mask: Expr, queries: Dim, keys: Dim, known: dict[Any, Any]) -> tuple[Expr | None, str | None]:
    """A bias and a causal mask that together do what `mask` does. `known` lets layers share the bias."""
    if (truths := as_truths(mask)) is None:
        return mask, None
    causal, rest = None, []
    for factor in _factors(truths):
        if (excess := _excess(factor)) is not None:
            extents = _varying_axes(factor)
            most = sum((n * (extents[a] - 1) for a, n in excess.weights.items() if n > 0), excess.offset)
            if dims.bounds(most)[1] <= 0:
                continue
            if causal is None and excess.weights == {-1: 1, -2: -1} and -excess.offset in (0, keys - queries):
                causal = "TopLeft" if excess.offset == 0 else "BottomRight"
                continue
        rest.append(factor)
    if rest and tuple(rest) not in known:
        visible = functools.reduce(R.logical_and, rest)
        # One row for each sequence is cheap in float32, which is what the kernel adds.
        dtype = "bfloat16" if -2 in _varying_axes(visible) else "float32"
        known[tuple(rest)] = R.where(visible, cast(0.0, dtype), cast(-math.inf, dtype))
    return known.get(tuple(rest)), causal
