"""Converters of scaled dot-product attention, in each of the forms that torch dispatches to.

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
from zellige.graph.aten import conversions as C
from zellige.graph.aten import products
from zellige.graph.aten.conversions import Output, cast, converts, dtype_of, require, reshape, shape_of, swap
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Constant, Expr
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


def _unrepeated(x: Expr) -> Expr:
    """The heads (batch, heads, length, size) that `x` repeats, each for several neighbours."""
    if not isinstance(x, Call) or op_name(x) != "reshape" or op_name(x.args[0]) != "broadcast_to":
        return x
    (batch, _, *rest), repeated, source = shape_of(x), shape_of(x.args[0]), x.args[0].args[0]
    unit = (batch, *repeated[1:2], 1, *rest)
    if len(repeated) == 5 and shape_of(source) == unit == (*repeated[:2], 1, *repeated[3:]):
        return reshape(source, (batch, repeated[1], *rest))
    return x


@converts("scaled_dot_product_attention")
def _attention(
    target: Output,
    query: Expr,
    key: Expr,
    value: Expr,
    attn_mask: Expr | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Expr:
    require(dropout_p == 0, "it drops weights at random")
    products.require_matrix_dtype(target)
    ranks = {len(shape_of(x)) for x in (query, key, value)}
    require(len(ranks) == 1 and max(ranks) <= 4, "its operands have more than four axes, or unlike numbers")
    query, key, value = (reshape(x, (1,) * (4 - max(ranks)) + shape_of(x)) for x in (query, key, value))
    shared = _unrepeated(key), _unrepeated(value)
    key, value = shared if shape_of(shared[0])[:3] == shape_of(shared[1])[:3] else (key, value)
    require(shape_of(query)[0] == shape_of(key)[0], "it broadcasts along the batch")
    q, k, v = (swap(x, 1, 2) for x in (query, key, value))
    causal = "TopLeft" if is_causal else None
    if attn_mask is not None:
        require(not is_causal, "it has two masks")
        attn_mask, causal = split_mask(attn_mask, shape_of(q)[1], shape_of(k)[1], target.shared)
    return swap(R.nn.attention(q, k, v, attn_mask, scale, causal), 1, 2)


def _only_first(target: Output, result: Expr) -> C.Results:
    require(not any(target.wanted[1:]), "torch's backward needs its statistics")
    return [result, *[None] * (len(target.wanted) - 1)]


@converts("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention")
def _flash_attention(target: Output, q: Expr, k: Expr, v: Expr, *rest: Any, **named: Any) -> C.Results:
    dropout, is_causal, *_ = *rest, 0, False
    result = _attention(target, q, k, v, named.get("attn_mask"), dropout, bool(is_causal), named.get("scale"))
    # On a GPU this kernel aligns the diagonal with the last key, and on the CPU with the first.
    is_square = shape_of(q)[2] == shape_of(k)[2]
    require(not is_causal or is_square or "cpu" in str(target.node.op), "it is not square")
    return _only_first(target, result)


@converts("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(target: Output, *args: Any, scale: float | None = None) -> C.Results:
    q, k, v, bias, _, dropout, is_causal, *_ = *args, 0, False
    return _only_first(target, _attention(target, q, k, v, bias, dropout, bool(is_causal), scale))
