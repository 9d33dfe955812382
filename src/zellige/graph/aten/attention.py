"""Converters of scaled dot-product attention, in each of the forms that torch dispatches to."""

from __future__ import annotations

from typing import Any

from zellige.graph import ops as R
from zellige.graph.aten import masks, products
from zellige.graph.aten.conversions import Output, Results, converts, require, reshape, shape_of, swap
from zellige.graph.nodes import Call, Expr
from zellige.graph.ops.registry import op_name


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
        attn_mask, causal = masks.split_mask(attn_mask, shape_of(q)[1], shape_of(k)[1], target.shared)
    return swap(R.nn.attention(q, k, v, attn_mask, scale, causal), 1, 2)


def _only_first(target: Output, result: Expr) -> Results:
    require(not any(target.wanted[1:]), "torch's backward needs its statistics")
    return [result, *[None] * (len(target.wanted) - 1)]


@converts("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention")
def _flash_attention(target: Output, q: Expr, k: Expr, v: Expr, *rest: Any, **named: Any) -> Results:
    dropout, is_causal, *_ = *rest, 0, False
    result = _attention(target, q, k, v, named.get("attn_mask"), dropout, bool(is_causal), named.get("scale"))
    # On a GPU this kernel aligns the diagonal with the last key, and on the CPU with the first.
    is_square = shape_of(q)[2] == shape_of(k)[2]
    require(not is_causal or is_square or "cpu" in str(target.node.op), "it is not square")
    return _only_first(target, result)


@converts("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(target: Output, *args: Any, scale: float | None = None) -> Results:
    q, k, v, bias, _, dropout, is_causal, *_ = *args, 0, False
    return _only_first(target, _attention(target, q, k, v, bias, dropout, bool(is_causal), scale))
