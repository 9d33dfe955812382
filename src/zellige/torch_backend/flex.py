"""FlexAttention's two operators as `R.nn.attend`.

The user's functions of one score are mapped over all scores, as torch's own reference does. That gives
elementwise graph operators, which the attention kernel computes tile by tile.
"""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import (
    _math_attention_inner,
    flex_attention,
    flex_attention_backward,
)

from zellige.errors import ZelligeError, ZelligeWarning
from zellige.graph import ops as R
from zellige.graph.aten.attention import constant_of
from zellige.graph.aten.conversions import Unsupported, cast, require, shape_of, swap
from zellige.graph.aten.importer import EXPANDERS, Importer
from zellige.graph.aten.program import Node, Value
from zellige.graph.nodes import Expr
from zellige.graph.ops.attention import LISTED, PARTIAL
from zellige.graph.ops.registry import op_name
from zellige.torch_backend.attention import attend

_WHOLE = 2**30
"""The size of the one block of a call without a block mask."""


def _at_every_place(function: Any, scores: torch.Tensor, *captured: Any) -> torch.Tensor:
    """`function(score, batch, head, query, key, *captured)` in the shape of the scores."""
    for axis in (3, 2, 1, 0):
        mapped_axes = 0, *(0 if n == axis else None for n in range(4)), *[None] * len(captured)
        function = torch.vmap(function, mapped_axes)
    places = (torch.arange(extent, dtype=torch.int32, device=scores.device) for extent in scores.shape)
    return function(scores, *places, *captured)


def _block_states(keys: Any, width: int, *lists: Any) -> torch.Tensor:
    """`lists` are the counts and the indices of each row's partial blocks, and then of its full ones."""

    def is_among(counts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        lengths = indices.shape[3], (keys + width - 1) // width
        slot, column = (torch.arange(n, dtype=torch.int32, device=counts.device) for n in lengths)
        return ((indices[..., None, :] == column[:, None]) & (slot < counts[..., None, None])).any(4)

    states = is_among(*lists[:2]).int() * (LISTED | PARTIAL)
    return states if lists[2] is None else states.masked_fill(is_among(*lists[2:]), LISTED)


def _bound(x: Any) -> float:
    """What no element's size exceeds. A soft cap has a finite one."""
    if (name := op_name(x)) in ("multiply", "broadcast_to", "reshape", "permute_dims"):
        return math.prod(map(_bound, x.args[: 2 if name == "multiply" else 1]))
    return 1 if name == "tanh" else abs(constant_of(x) or math.inf)


def _rows_with(lse: torch.Tensor, limit: float, height: int, count: Any) -> torch.Tensor:
    """Which rows of blocks have a log-sum-exp of this size. One of -inf may have overflowed in the base 2."""
    query, row = (torch.arange(n, dtype=torch.int32, device=lse.device) for n in (lse.shape[2], count))
    return ((lse.abs() >= limit)[:, :, None] & (query // height == row[:, None])).any(3, keepdim=True)


def _attend(importer: Importer, node: Node, given: dict[str, Any], score_mod: Any, joint: Any) -> list[Expr]:
    (q, k, *_), (*_, block_mask, scale, _, of_scores, of_mask) = node.args, node.args
    (*block, mask_mod), shape = block_mask[-3:], (*q.example.shape[:3], k.example.shape[2])
    attrs: dict[str, Any] = {"scale": float(scale), "block": tuple(map(int, block))}
    with q.example.fake_mode:
        scores = Value(q.example.new_empty(shape, dtype=torch.float32))
    heads_last = (swap(importer.expression(x), 1, 2) for x in (q, k))
    importer.expressions[scores] = plain = R.nn.attention_scores(*heads_last, attrs["scale"])

    def mapped(function: Any, captured: Any) -> Expr:
        return importer.traced(functools.partial(_at_every_place, function), (scores, *captured), node)

    if (modified := mapped(score_mod.data, of_scores)) is not plain:
        given["modified"] = modified
        if joint is not None:

            def slope(score: torch.Tensor, *rest: Any) -> torch.Tensor:
                found = joint.data(score, *rest[:4], torch.ones_like(score), *rest[4:])[0]
                return torch.zeros_like(score) if found is None else found

            given["slope"] = None if constant_of(found := mapped(slope, of_scores)) == 1 else found
    visible = mapped(lambda _, *rest: mask_mod.data(*rest), of_mask)
    if min(attrs["block"]) < _WHOLE:
        lists = shape[3], attrs["block"][1], *block_mask[2:6]
        given["blocks"], given["visible"] = importer.traced(_block_states, lists, node), visible
        pairs = zip(shape_of(given["blocks"])[:2], shape_of(plain), strict=False)
        require(all(own in (1, whole) for own, whole in pairs), "its block mask has other batches or heads")
    elif constant_of(visible) is not True:
        given["visible"] = visible
    limit = 64.0 if q.example.dtype == torch.float32 else 1024.0
    if "result" in given and "modified" in given and _bound(modified) >= limit:
        # Torch hands over one float32 for a query, in which a huge score leaves no room for the logarithm
        # of the sum. The forward pass finds both parts again, in the rows of blocks that need them.
        args = node.args[4], limit, attrs["block"][0], block_mask[2].example.shape[2]
        rows = importer.traced(_rows_with, args, node)
        is_coarse = R.abs(swap(importer.expression(node.args[4]), 1, 2)) >= cast(limit, "float32")
        states = R.where(rows, given.get("blocks", cast(LISTED | PARTIAL, "int32")), cast(0, "int32"))
        again = {"modified": modified, "visible": visible, "blocks": states}
        _, lse, remainder = attend(importer, node, again, **attrs)
        given["lse"] = R.where(is_coarse, lse, given["lse"])
        given["remainder"] = R.where(is_coarse, remainder, cast(0.0, "float32"))
    return attend(importer, node, given, **attrs)


def _forward(importer: Importer, node: Node) -> list[Any]:
    result, lse, _ = _attend(importer, node, {}, node.args[3], None)
    return [result, swap(lse, 1, 2) * cast(1 / math.log(2), "float32")]


def _backward(importer: Importer, node: Node) -> list[Any]:
    result, lse, grad, lse_grad = (x and importer.expression(x) for x in node.args[3:7])
    given = {"result": result, "result_grad": grad or R.zeros_like(result)}
    # Torch's logarithms have the base 2.
    given["lse"] = swap(lse, 1, 2) * cast(math.log(2), "float32")
    given["lse_grad"] = lse_grad and swap(lse_grad, 1, 2) * cast(1 / math.log(2), "float32")
    return _attend(importer, node, given, *node.args[7:9])


def _in_torch(op: Any, *args: Any) -> Any:
    """Torch's reference ignores the lists of blocks, and the other pass may not."""
    *first, block_mask, scale, options, of_scores, of_mask = args
    rows, columns, mask_mod = block_mask[-3:]
    states = _block_states(args[1].shape[2], columns, *block_mask[2:6])

    def visible(b: Any, h: Any, q: Any, k: Any, *captured: Any) -> Any:
        state = states[b % states.shape[0], h % states.shape[1], q // rows, k // columns]
        return (state == LISTED) | (state != 0) & mask_mod(b, h, q, k, *captured)

    rest = (*block_mask[:-1], visible), scale, options, of_scores, of_mask
    if op is flex_attention_backward:  # Without each query's greatest score, its log-sum-exp is accurate.
        k, v = (x.repeat_interleave(first[0].shape[1] // x.shape[1], 1) for x in first[1:3])
        scores = _math_attention_inner(first[0], k, v, score_mod := first[7], *rest)[1]
        peak = scores.amax(3).nan_to_num(neginf=0)
        first[4] = (scores - peak[..., None]).logsumexp(3) / math.log(2)
        first[7] = lambda score, *at: score_mod(score, *at) - peak[at[0], at[1], at[2]]
    return op(*first, *rest)


def _or_warn(convert: Any, importer: Importer, node: Node) -> list[Any]:
    try:
        reason = "its greatest scores, or a captured tensor's gradient, are used"
        require(node.result[-1] not in importer.used, reason)
        return [*convert(importer, node), None]
    except (Unsupported, ZelligeError) as error:
        reason, name = getattr(error, "message", str(error)), node.name
    warnings.warn(f"{name} stays with torch, which stores all its scores: {reason}", ZelligeWarning, 1)
    node.op = functools.partial(_in_torch, node.op)
    node.op.__name__ = name
    raise Unsupported(reason)


EXPANDERS[flex_attention] = functools.partial(_or_warn, _forward)
EXPANDERS[flex_attention_backward] = functools.partial(_or_warn, _backward)
