"""Scaled dot-product attention.

`attend` is for training and for FlexAttention: with its statistics, its gradient, and scores of any form. It
takes queries, keys and values as `attention` does, and then operands that `roles` names.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from zellige.graph import dims, nodes, types
from zellige.graph.ops import creation, nn, products, rules, shapes
from zellige.graph.ops.deferred import attention_schedules, t
from zellige.graph.ops.reductions import reduce
from zellige.graph.ops.registry import call, operator, typed
from zellige.graph.ops.rules import Mismatch, demand, shaped

_FEW_QUERIES, _FEW_KEYS, _MANY_POSITIONS = 16, 128, 512
SCORING = ("modified", "slope", "bias", "visible", "keep")
"""These broadcast to (batch, heads, queries, keys), and mean what they do in `templates.scoring`. The first
two are computed from `attention_scores`."""
GRADIENT = ("result", "result_grad", "lse", "lse_grad", "remainder")
"""What the gradient takes. It needs the first three."""
LISTED, PARTIAL = 1, 2
"""The bits of "blocks", which holds one int32 for each block of scores. A block is hidden unless it is
listed, and "visible" applies to it only if it is partial."""


def _attention_type(
    *given: Any, scale: float | None, causal_mask: str | None, window_size: None, masked_is_nan: bool = False
) -> Any:
    demand(len(given) in (3, 4), "it takes a query, a key, a value and perhaps a bias")
    (q, k, v), bias = map(rules.floating, given[:3]), (*given, None)[3]
    dtype = rules.common_dtype(q, k, v)
    is_known = causal_mask in (None, "TopLeft", "BottomRight") and window_size is None
    demand(is_known, 'causal_mask is None, "TopLeft" or "BottomRight", and window_size is None')
    have_ranks = {q.ndim, k.ndim, v.ndim} <= {4, -1} and (bias is None or rules.floating(bias).ndim <= 4)
    demand(have_ranks, "expected tensors of shape (batch, sequence, heads, dim)")
    if q.dims is None or k.dims is None or v.dims is None:
        return shaped(None, dtype, 4)
    rules.require_equal(q.dims[0], k.dims[0], "the batch sizes")
    rules.require_equal(q.dims[3], k.dims[3], "the head sizes of query and key")
    for axis, what in enumerate(("batch sizes", "lengths", "head counts")):
        rules.require_equal(k.dims[axis], v.dims[axis], f"the {what} of key and value")
    if k.dims[2] == 0 or not dims.may_equal(q.dims[2] % k.dims[2], 0):
        raise Mismatch(f"{q.dims[2]} query heads cannot share {k.dims[2]} key heads evenly")
    scores = (q.dims[0], q.dims[2], q.dims[1], k.dims[1])
    if rules.misfit(getattr(bias, "dims", None), scores):
        raise Mismatch(f"the bias does not broadcast to {scores}")
    return shaped((*q.dims[:3], v.dims[3]), dtype)


def _diagonal(causal_mask: str | None, queries: dims.Dim, keys: dims.Dim) -> dims.Dim:
    """How far past its own position a query sees, or None."""
    return None if causal_mask is None else 0 if causal_mask == "TopLeft" else keys - queries


def _numpy_scores(q: np.ndarray, k: np.ndarray, *, scale: float) -> np.ndarray:
    keys = np.repeat(k, q.shape[2] // k.shape[2], 2).astype(np.float64)
    return q.swapaxes(1, 2) @ keys.transpose(0, 2, 3, 1) * scale


def _numpy_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: Any = 0, **attrs: Any) -> np.ndarray:
    attrs["scale"] = q.shape[3] ** -0.5 if attrs["scale"] is None else attrs["scale"]
    result, lse, _ = _numpy_attend(q, k, v, bias, roles=["bias"], **attrs)
    return np.where(lse[..., None] == -np.inf, np.nan, result) if attrs.get("masked_is_nan") else result


def _filled(bias: t.Tensor) -> t.Tensor:
    """For each sequence, the key after the last that `bias` does not hide."""
    if "filled" not in bias.derived:
        x = t.reshape(bias, (1,) * (4 - bias.rank) + bias.shape)
        is_seen = t.apply("not_equal", x, -math.inf, dtype="bool")
        ends = t.Position((), x.shape, "int32", (0, 0, 0, 1), 1)
        bias.derived["filled"] = reduce("max", ends * t.cast(is_seen, "int32"), [1, 2, 3])
    return bias.derived["filled"]


def _condition_of(bias: t.Tensor) -> t.Tensor | None:
    """Where a large bias of zeros and minus infinities is zero. The kernel skips the tiles that it hides."""
    is_large = bias.rank > 1 and all(dims.bounds(extent)[1] >= _MANY_POSITIONS for extent in bias.shape[-2:])
    sides = [side.value for side in bias.inputs if isinstance(side, t.Literal)]
    is_choice = isinstance(bias, t.Map) and bias.function == "where" and sides == [0, -math.inf]
    return bias.inputs[0] if is_large and is_choice and not isinstance(bias.inputs[0], t.Literal) else None


def _lower_attention(call: nodes.Call, q: t.Tensor, k: t.Tensor, v: t.Tensor, *bias: t.Tensor) -> t.Tensor:
    scale, masked_is_nan = call.attrs.scale, call.attrs.get("masked_is_nan", False)
    (batch, queries, heads, size), (_, keys, key_heads, value_size) = q.shape, v.shape
    diagonal = _diagonal(call.attrs.causal_mask, queries, keys)
    biases = [t.broadcast(each, (batch, heads, queries, keys)) for each in bias]
    is_static = all(isinstance(extent, int) and extent > 0 for extent in (heads, key_heads, size, value_size))
    is_small = is_static and max(size, value_size) <= attention_schedules.LARGEST_HEAD
    if is_small and q.dtype in types.MATRIX_DTYPES:
        # A mask for few queries is short, and hides the part of a cache that is not filled yet.
        is_mask = bias and bias[0].shape[-1:] == (keys,) and bias[0].shape[-3:-2] in ((), (1,))
        if is_mask and dims.bounds(queries)[1] <= _FEW_QUERIES and isinstance(keys, int) and keys > _FEW_KEYS:
            biases.append(_filled(bias[0]))
        roles = ("bias", "filled")[: len(biases)]
        if bias and (visible := _condition_of(bias[0])):
            biases, roles = [t.broadcast(visible, biases[0].shape)], ("visible",)
        how = t.Attending(size**-0.5 if scale is None else scale, diagonal, masked_is_nan, roles)
        return t.Attention([q, k, v, *biases], (batch, queries, heads, value_size), q.dtype, how)
    q, k, v = (t.permute(shapes.repeated(x, heads // x.shape[2], 2), [0, 2, 1, 3]) for x in (q, k, v))
    scores = products.product(q, t.transposed(k), (batch, heads), types.widened(q.dtype))
    scores = t.reshape(scores, (batch, heads, queries, keys))
    scores *= t.apply("rsqrt", t.number(size, scores)) if scale is None else scale
    scores = sum((t.cast(each, scores.dtype) for each in biases), scores)
    scores = scores if diagonal is None else creation.triangle(scores, diagonal, True, -math.inf)
    weights = nn.softmax_of(scores, 3)
    if not masked_is_nan:
        sees_none = t.apply("equal", reduce("max", scores, [3]), -math.inf, dtype="bool")
        weights = t.apply("where", sees_none, 0, weights, shape=scores.shape)
    heads_first = products.product(t.cast(weights, v.dtype), v, (batch, heads), v.dtype)
    return t.permute(t.reshape(heads_first, (batch, heads, queries, value_size)), [0, 2, 1, 3])


def _spell_scale(attrs: Mapping[str, Any], call: nodes.Call) -> dict[str, Any]:
    shape = getattr(call.args[0].struct_info, "dims", None)
    is_usual = attrs["scale"] is None and shape and isinstance(shape[3], int)
    return {"scale": 1 / math.sqrt(shape[3])} if shape and is_usual else {}


_DEFAULTS: dict[str, Any] = dict.fromkeys(("scale", "causal_mask", "window_size"))
_ENTRY = _attention_type, _numpy_attention, _lower_attention


@operator("nn.attention", *_ENTRY, spell_out=_spell_scale, defaults=_DEFAULTS)
@operator("nn.attention_bias", *_ENTRY, spell_out=_spell_scale, defaults=_DEFAULTS)
def attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: None = None,
    *,
    masked_is_nan: bool = False,
) -> nodes.Call:
    """Scaled dot-product attention on (batch, sequence, heads, dim).

    `key` and `value` may have fewer heads, each shared by a group of neighbouring query heads.
    `bias` broadcasts to (batch, heads, queries, keys). `causal_mask` is "TopLeft" or "BottomRight".
    A query whose keys are all hidden gives zeros, or with `masked_is_nan` the NaN that a softmax gives.
    """
    name, extra = ("nn.attention", ()) if bias is None else ("nn.attention_bias", (bias,))
    attrs = {"scale": None if scale is None else float(scale), "causal_mask": causal_mask}
    rare = {"masked_is_nan": True} if masked_is_nan else {}
    return call(name, query, key, value, *extra, **attrs, window_size=window_size, **rare)


def _attend_type(q: Any, k: Any, v: Any, *operands: Any, roles: Any, causal_mask: Any, **_: Any) -> Any:
    out = _attention_type(q, k, v, **_DEFAULTS | {"causal_mask": causal_mask})
    demand(out.dims and out.dtype in types.MATRIX_DTYPES, "expected declared shapes, of 16 or 32 bits")
    demand(all(type(n) is int and n for x in (q, v) for n in x.dims[2:]), "expected constant heads")
    demand(max(q.dims[3], v.dims[3]) <= attention_schedules.LARGEST_HEAD, "the heads are too large")
    scores, statistic = (q.dims[0], q.dims[2], q.dims[1], k.dims[1]), rules.shaped(q.dims[:3], "float32")
    for role, x in zip(roles, operands, strict=True):
        demand(role in (*SCORING, *GRADIENT, "blocks"), f"there is no role {role!r}")
        demand(role not in SCORING or not rules.misfit(x.dims, scores), f"{role} must broadcast to {scores}")
        demand(role not in GRADIENT or x == (out if "result" in role else statistic), f"{role} does not fit")
    return types.TupleStructInfo([q, k, v] if "result" in roles else [out, statistic, statistic])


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
        return (weights * keep @ v.swapaxes(1, 2)).swapaxes(1, 2), lse, np.nan_to_num(lse - np.float32(lse))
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
    given |= {
        role: t.broadcast(given[role], (batch, heads, queries, keys)) for role in given if role in SCORING
    }
    diagonal = _diagonal(attrs.causal_mask, queries, keys)
    how = t.Attending(attrs.scale, diagonal, False, attrs.roles, attrs.block, attrs.in_order)
    whole = t.Attention([q, k, v, *given.values()], (batch, queries, heads, v.shape[3]), q.dtype, how)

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


@typed("nn.attention_scores", _numpy_scores, lambda call, *_: t.Scores((), call.struct_info.dims, "float32"))
def attention_scores(query: rules.Value, key: rules.Value, scale: float) -> types.StructInfo:
    """The scaled products of the `attend` with these arguments, for its elementwise operands alone."""
    return shaped((query.dims[0], query.dims[2], query.dims[1], key.dims[1]), "float32")
