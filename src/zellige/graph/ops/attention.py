"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from zellige.graph import dims, nodes, types
from zellige.graph.ops import creation, normalisation, products, rules, shapes
from zellige.graph.ops.deferred import attention_schedules, t
from zellige.graph.ops.elementwise import number_like
from zellige.graph.ops.reductions import numpy_max, reduce, wide
from zellige.graph.ops.registry import call, operator
from zellige.graph.ops.rules import Mismatch, demand, shaped

_FEW_QUERIES, _FEW_KEYS, _MANY_POSITIONS = 16, 128, 512


def attention_type(
    query: types.StructInfo,
    key: types.StructInfo,
    value: types.StructInfo,
    bias: types.StructInfo | None = None,
    /,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: None = None,
    *,
    masked_is_nan: bool = False,
) -> types.StructInfo:
    q, k, v = map(rules.floating, (query, key, value))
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


def _numpy_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: Any = 0, **attrs: Any) -> np.ndarray:
    scale, causal_mask = attrs["scale"], attrs["causal_mask"]
    k, v = (np.repeat(x, q.shape[2] // k.shape[2], 2).swapaxes(1, 2) for x in (k, v))
    scores = q.swapaxes(1, 2) @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale) + bias
    if causal_mask:
        queries, keys = scores.shape[2:]
        is_seen = np.tri(queries, keys, (keys - queries) * (causal_mask != "TopLeft"), bool)
        scores = np.where(is_seen, scores, -np.inf)
    gives_zeros = (numpy_max(scores, -1, True) == -np.inf) & (not attrs.get("masked_is_nan"))
    weights = np.where(gives_zeros, 0, np.exp(normalisation.numpy_log_softmax(scores, -1)))
    return (weights.astype(np.float64) @ v).swapaxes(1, 2)


def _filled(bias: t.Tensor) -> t.Tensor:
    """For each sequence, the key after the last that `bias` does not hide."""
    if "filled" not in bias.derived:
        x = t.reshape(bias, (1,) * (4 - bias.rank) + bias.shape)
        is_seen = t.apply("not_equal", x, number_like(-math.inf, x), dtype="bool")
        ends = t.Position((), x.shape, "int32", (0, 0, 0, 1), 1)
        bias.derived["filled"] = reduce("max", t.apply("multiply", ends, t.cast(is_seen, "int32")), [1, 2, 3])
    return bias.derived["filled"]


def _condition_of(bias: t.Tensor) -> t.Tensor | None:
    """Where a large bias of zeros and minus infinities is zero. The kernel skips the tiles that it hides."""
    is_large = bias.rank > 1 and all(dims.bounds(extent)[1] >= _MANY_POSITIONS for extent in bias.shape[-2:])
    sides = [side.value for side in bias.inputs if isinstance(side, t.Literal)]
    is_choice = isinstance(bias, t.Map) and bias.function == "where" and sides == [0, -math.inf]
    return bias.inputs[0] if is_large and is_choice and not isinstance(bias.inputs[0], t.Literal) else None


def _lower_attention(call: nodes.Call, q: t.Tensor, k: t.Tensor, v: t.Tensor, *bias: t.Tensor) -> t.Tensor:
    scale, causal_mask = call.attrs.scale, call.attrs.causal_mask
    masked_is_nan = call.attrs.get("masked_is_nan", False)
    (batch, queries, heads, size), (_, keys, key_heads, value_size) = q.shape, v.shape
    diagonal = None if causal_mask is None else 0 if causal_mask == "TopLeft" else keys - queries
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
        attr = size**-0.5 if scale is None else scale, diagonal, masked_is_nan, roles
        return t.Attention([q, k, v, *biases], (batch, queries, heads, value_size), q.dtype, *attr)
    wide_dtype = wide(q).dtype
    q, k, v = (t.permute(shapes.repeated(x, heads // x.shape[2], 2), [0, 2, 1, 3]) for x in (q, k, v))
    scores = products.product(q, products.transposed(k), (batch, heads), wide_dtype)
    scores = t.reshape(scores, (batch, heads, queries, keys))
    factor = t.apply("rsqrt", number_like(size, scores)) if scale is None else number_like(scale, scores)
    scores = t.apply("multiply", scores, factor)
    for each in biases:
        scores = t.apply("add", scores, t.cast(each, wide_dtype))
    if diagonal is not None:
        scores = creation.triangle(scores, diagonal, True, -math.inf)
    weights = normalisation.softmax_of(scores, 3)
    if not masked_is_nan:
        peak = reduce("max", scores, [3])
        sees_none = t.apply("equal", peak, number_like(-math.inf, peak), dtype="bool")
        zeros = number_like(0, scores)
        weights = t.apply("where", sees_none, zeros, weights, dtype=wide_dtype, shape=scores.shape)
    heads_first = products.product(t.cast(weights, v.dtype), v, (batch, heads), v.dtype)
    return t.permute(t.reshape(heads_first, (batch, heads, queries, value_size)), [0, 2, 1, 3])


def _spell_scale(attrs: Mapping[str, Any], call: nodes.Call) -> dict[str, Any]:
    shape = getattr(call.args[0].struct_info, "dims", None)
    if attrs["scale"] is None and shape and isinstance(shape[3], int):
        return {"scale": 1 / math.sqrt(shape[3])}
    return {}


@operator("nn.attention", attention_type, _numpy_attention, _lower_attention, spell_out=_spell_scale)
@operator("nn.attention_bias", attention_type, _numpy_attention, _lower_attention, spell_out=_spell_scale)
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
