"""Torch functions that compute an ATen operator from simpler ones.

Torch has most of them. It has none for the fused operators that `nn.TransformerEncoderLayer` and
`nn.MultiheadAttention` call when no gradients are needed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table

from zellige.graph.aten.program import Node, aten

_ROUNDED_DIFFERENTLY = (aten.linspace, aten.logspace)
"""Their decompositions give other integers than torch's kernels do."""
_INTEGERS_STAY_CHECKED = (
    *(aten.nll_loss_forward, aten.nll_loss2d_forward, aten.nll_loss_backward, aten.nll_loss2d_backward),
    *(aten.take, aten.multi_margin_loss, aten._unsafe_masked_index),
    *(aten.isin, aten.bucketize, aten.where, aten.floor_divide, aten.rsub, aten.block_diag),
    *(aten.diagonal_scatter, aten.linalg_cross, aten.addr, aten._chunk_cat, aten.pad_sequence),
)
"""Their integers are plain numbers, or reach an operator that checks them as indices."""
_PADDING_MASK = 1


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    # Torch's kernel hides a key wherever the mask is not zero, even if it holds floats.
    visible = None if mask is None else (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    if needs_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if visible is None else scores.where(visible, -math.inf)).softmax(-1)
        mixed, shown = weights @ v, weights.mean(1) if averages_weights else weights
    else:
        mixed, shown = F.scaled_dot_product_attention(q, k, v, visible), None
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), shown


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    qkv_weight, qkv_bias, out_weight, out_bias, uses_gelu, normalises_first, eps = rest[:7]
    projections = qkv_weight, qkv_bias, out_weight, out_bias
    norms, up, down = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if normalises_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


def _for_each(name: str, *args: Any, **kwargs: Any) -> list[Tensor]:
    """A `_foreach` operator. Each of its lists has an item for each result."""
    function = _SINGLE_FORMS.get(name) or getattr(aten, name)
    count = next(len(arg) for arg in args if isinstance(arg, list))
    return [function(*(x[n] if isinstance(x, list) else x for x in args), **kwargs) for n in range(count)]


_SINGLE_FORMS: dict[str, Callable[..., Any]] = {
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
}
_OURS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}


def _may_lose_checks(node: Node) -> bool:
    """Integers beside the data are mostly indices or classes, whose range only torch's kernel checks."""
    if node.op.overloadpacket in _INTEGERS_STAY_CHECKED or torch.Tag.pointwise in node.op.tags:
        return False
    return any(value.example.dtype in (torch.int32, torch.int64) for value in node.operands[1:])


def decompositions_of(node: Node) -> list[Callable[..., Any]]:
    """Those to try, the best first."""
    op = node.op
    if op.overloadpacket in _ROUNDED_DIFFERENTLY:
        return []
    if op._opname.startswith("_foreach_"):
        return [functools.partial(_for_each, op._opname.removeprefix("_foreach_"))]
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
    found = _OURS.get(op), op.decompose if is_composite else None
    from_table = None if _may_lose_checks(node) else decomposition_table.get(op)
    return [function for function in (*found, from_table) if function is not None]
