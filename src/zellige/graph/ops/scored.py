"""Attention for training and for FlexAttention: with its statistics, its gradient, and scores of any form.

Both operators take queries, keys and values as `R.nn.attention` does, and then operands that `roles` names.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from zellige.graph import nodes, types
from zellige.graph.ops import attention, rules
from zellige.graph.ops.deferred import attention_schedules, t
from zellige.graph.ops.registry import call, operator
from zellige.graph.ops.rules import demand

SCORING = ("modified", "slope", "bias", "visible", "keep")
"""These broadcast to (batch, heads, queries, keys), and mean what they do in `templates.scoring`. The first
two are computed from `attention_scores`."""
GRADIENT = ("result", "result_grad", "lse", "lse_grad", "remainder")
"""What the gradient takes. It needs the first three."""
LISTED, PARTIAL = 1, 2
"""The bits of "blocks", which holds one int32 for each block of scores. A block is hidden unless it is
listed, and "visible" applies to it only if it is partial."""


def _attend_type(q: Any, k: Any, v: Any, *operands: Any, roles: Any, causal_mask: Any, **_: Any) -> Any:
    out: Any = attention.attention_type(q, k, v, causal_mask=causal_mask)
    demand(out.dims and out.dtype in types.MATRIX_DTYPES, "expected declared shapes, of 16 or 32 bits")
    demand(all(type(n) is int and n for x in (q, v) for n in x.dims[2:]), "expected constant heads")
    demand(max(q.dims[3], v.dims[3]) <= attention_schedules.LARGEST_HEAD, "the heads are too large")
    scores, statistic = (q.dims[0], q.dims[2], q.dims[1], k.dims[1]), rules.shaped(q.dims[:3], "float32")
    for role, x in zip(roles, operands, strict=True):
        demand(role in (*SCORING, *GRADIENT, "blocks"), f"there is no role {role!r}")
        demand(role not in SCORING or not rules.misfit(x.dims, scores), f"{role} must broadcast to {scores}")
        demand(role not in GRADIENT or x == (out if "result" in role else statistic), f"{role} does not fit")
    return types.TupleStructInfo([q, k, v] if "result" in roles else [out, statistic, statistic])


def _numpy_scores(q: np.ndarray, k: np.ndarray, *, scale: float) -> np.ndarray:
    keys = np.repeat(k, q.shape[2] // k.shape[2], 2).astype(np.float64)
    return np.einsum("bqhd,bkhd->bhqk", q.astype(np.float64), keys) * scale


def _numpy_attend(q: Any, k: Any, v: Any, *operands: Any, roles: Any, scale: float, **attrs: Any) -> Any:
    given, group = dict(zip(roles, operands, strict=True)), q.shape[2] // k.shape[2]
    queries, keys, seen = q.shape[1], k.shape[1], given.get("visible", np.True_)
    if "blocks" in given:
        rows, columns = np.arange(queries) // attrs["block"][0], np.arange(keys) // attrs["block"][1]
        state = given["blocks"][..., rows[:, None], columns]
        seen = (state & LISTED > 0) & (seen | (state & PARTIAL == 0))
    if attrs["causal_mask"]:
        seen = seen & np.tri(queries, keys, (keys - queries) * (attrs["causal_mask"] != "TopLeft"), bool)
    scores = _numpy_scores(q, k, scale=scale)
    scores = np.zeros_like(scores) + given.get("modified", scores) + given.get("bias", 0)
    lse = np.logaddexp.reduce(scores := np.where(seen, scores, -np.inf), -1, keepdims=True)
    weights, keep = np.exp(scores - np.where(lse == -np.inf, 0, lse)), given.get("keep", 1)
    k, v = (np.repeat(x, group, 2) for x in (k, v))
    if "result" not in given:
        lse = lse[..., 0].swapaxes(1, 2)
        return np.einsum("bhqk,bkhd->bqhd", weights * keep, v), lse, np.nan_to_num(lse - np.float32(lse))
    grad = given["result_grad"].astype(np.float64)
    delta = ((grad * given["result"]).sum(-1) - given.get("lse_grad", 0)).swapaxes(1, 2)[..., None]
    of_scores = weights * (_numpy_scores(grad, v, scale=1) * keep - delta) * given.get("slope", 1)
    of_scores = np.where(weights == 0, 0, of_scores) * scale
    by_key = (np.einsum("bhqk,bqhd->bkhd", *pair) for pair in ((of_scores, q), (weights * keep, grad)))
    of_k, of_v = (x.reshape(*x.shape[:2], -1, group, x.shape[3]).sum(3) for x in by_key)
    return np.einsum("bhqk,bkhd->bqhd", of_scores, k), of_k, of_v


def _lower_attend(call: nodes.Call, q: t.Tensor, k: t.Tensor, v: t.Tensor, *operands: t.Tensor) -> Any:
    attrs, (batch, queries, heads, _), keys = call.attrs, q.shape, k.shape[1]
    given = dict(zip(attrs.roles, operands, strict=True))
    scores = batch, heads, queries, keys
    given |= {role: t.broadcast(given[role], scores) for role in given if role in SCORING}
    diagonal = attrs.causal_mask and (0 if attrs.causal_mask == "TopLeft" else keys - queries)
    fields = attrs.scale, diagonal, False, attrs.roles, attrs.block, attrs.in_order
    whole = t.Attention([q, k, v, *given.values()], (batch, queries, heads, v.shape[3]), q.dtype, *fields)

    def result(type_: Any) -> t.Tensor:
        order = [0, 2, 1, 3] if attrs.heads_first and type_.ndim == 4 else list(range(type_.ndim))
        return t.permute(t.Result([whole], tuple(type_.dims[axis] for axis in order), type_.dtype), order)

    whole.results = found = tuple(map(result, call.struct_info.fields))
    return found


@operator("nn.attend", _attend_type, reference=_numpy_attend, lower=_lower_attend)
def attend(
    *operands: Any,
    roles: Any = (),
    scale: float,
    causal_mask: str | None = None,
    block: Any = (),
    heads_first: bool = False,
    in_order: bool = False,
) -> nodes.Call:
    """The result, its log-sum-exp and what that loses to rounding; or, given a "result", three gradients.

    `block` has the queries and keys of a block. With `heads_first`, results lie in memory as (batch, heads,
    sequence, dim). With `in_order`, a GPU adds the queries' gradients in a fixed order.
    """
    attrs = {"roles": tuple(roles), "scale": float(scale), "causal_mask": causal_mask, "block": tuple(block)}
    return call("nn.attend", *operands, **attrs, heads_first=heads_first, in_order=in_order)


@operator(
    "nn.attention_scores",
    lambda q, k, scale: rules.shaped((q.dims[0], q.dims[2], q.dims[1], k.dims[1]), "float32"),
    reference=_numpy_scores,
    lower=lambda call, q, k: t.Scores((), call.struct_info.dims, "float32"),
)
def attention_scores(query: Any, key: Any, scale: float) -> nodes.Call:
    """The scaled products of the `attend` with these arguments, for its elementwise operands alone."""
    return call("nn.attention_scores", query, key, scale=float(scale))
