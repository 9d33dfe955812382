"""Neural-network operators: `R.nn`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zellige.graph import dims, types
from zellige.graph.nodes import Call, Op
from zellige.graph.ops.elementwise import unary
from zellige.graph.ops.registry import (
    Mismatch,
    axes_of,
    axis_of,
    call,
    common_dtype,
    floating,
    integer,
    integers,
    require_equal,
    rule,
    shaped,
    tensor,
)
from zellige.graph.types import StructInfo

__all__ = [
    "attention", "attention_bias", "conv2d", "gelu", "gelu_tanh", "layer_norm", "log_softmax", "relu",
    "rms_norm", "silu", "softmax",
]  # fmt: skip

relu = unary("nn.relu", tensor)
gelu, gelu_tanh, silu = map(unary, ("nn.gelu", "nn.gelu_tanh", "nn.silu"))


def softmax(data: Any, axis: int = -1) -> Call:
    return call("nn.softmax", data, axis=integer(axis))


def log_softmax(data: Any, axis: int = -1) -> Call:
    return call("nn.log_softmax", data, axis=integer(axis))


@rule("nn.softmax", "nn.log_softmax")
def _softmax(x: StructInfo, axis: int = -1) -> StructInfo:
    if floating(x).ndim >= 0:
        axis_of(axis, tensor(x).ndim)
    return x


def rms_norm(data: Any, weight: Any, axes: int | Iterable[int] = -1, epsilon: float = 1e-5) -> Call:
    return call("nn.rms_norm", data, weight, axes=integers(axes), epsilon=float(epsilon))


def layer_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    axes: int | Iterable[int] = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Call:
    attrs = {"axes": integers(axes), "epsilon": float(epsilon), "center": bool(center), "scale": bool(scale)}
    return call("nn.layer_norm", data, gamma, beta, **attrs)


@rule("nn.rms_norm", "nn.layer_norm")
def _norm(x: StructInfo, *weights: StructInfo, axes: tuple[int, ...], **options: Any) -> StructInfo:
    data = floating(x)
    for weight in map(tensor, weights):
        common_dtype(data, weight)
        if weight.ndim not in (-1, len(axes)):
            raise Mismatch(f"a weight must have one axis for each of the {len(axes)} that are normalised")
        if data.dims is not None and weight.dims is not None:
            for axis, length in zip(axes_of(axes, data.ndim), weight.dims, strict=True):
                require_equal(data.dims[axis], length, f"axis {axis} and the weight's length")
    return data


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
) -> Call:
    """Scaled dot-product attention on (batch, sequence, heads, dim).

    `key` and `value` may have fewer heads, each shared by a group of neighbouring query heads.
    `bias` broadcasts to (batch, heads, queries, keys). `causal_mask` is "TopLeft" or "BottomRight".
    A query whose keys are all hidden gives zeros, or with `masked_is_nan` the NaN that a softmax gives.
    """
    name, extra = ("nn.attention", ()) if bias is None else ("nn.attention_bias", (bias,))
    attrs = {"scale": None if scale is None else float(scale), "causal_mask": causal_mask}
    rare = {"masked_is_nan": True} if masked_is_nan else {}
    return call(name, query, key, value, *extra, **attrs, window_size=window_size, **rare)


attention_bias = attention


@rule("nn.attention", "nn.attention_bias")
def _attention(
    query: StructInfo,
    key: StructInfo,
    value: StructInfo,
    bias: StructInfo | None = None,
    *,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: None = None,
    masked_is_nan: bool = False,
) -> StructInfo:
    q, k, v = map(floating, (query, key, value))
    dtype = common_dtype(q, k, v)
    if causal_mask not in (None, "TopLeft", "BottomRight") or window_size is not None:
        raise Mismatch('causal_mask is None, "TopLeft" or "BottomRight", and window_size is None')
    if {q.ndim, k.ndim, v.ndim} - {4, -1} or (bias is not None and floating(bias).ndim > 4):
        raise Mismatch("expected tensors of shape (batch, sequence, heads, dim)")
    if q.dims is None or k.dims is None or v.dims is None:
        return shaped(None, dtype, 4)
    require_equal(q.dims[0], k.dims[0], "the batch sizes")
    require_equal(q.dims[3], k.dims[3], "the head sizes of query and key")
    for axis, what in enumerate(("batch sizes", "lengths", "head counts")):
        require_equal(k.dims[axis], v.dims[axis], f"the {what} of key and value")
    if k.dims[2] == 0 or not dims.may_equal(q.dims[2] % k.dims[2], 0):
        raise Mismatch(f"{q.dims[2]} query heads cannot share {k.dims[2]} key heads evenly")
    scores = (q.dims[0], q.dims[2], q.dims[1], k.dims[1])
    for have, want in zip(reversed(getattr(bias, "dims", None) or ()), reversed(scores), strict=False):
        if have != 1 and not dims.may_equal(have, want):
            raise Mismatch(f"the bias does not broadcast to {scores}")
    return shaped((*q.dims[:3], v.dims[3]), dtype)


def conv2d(
    data: Any,
    weight: Any,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str | None = None,
    out_dtype: Any = None,
) -> Call:
    """`padding` is one amount, (height, width) or (top, left, bottom, right)."""

    def widen(value: Any, length: int) -> tuple[int, ...]:
        given = integers(value) or ()
        return given * (length // len(given)) if given and length % len(given) == 0 else given

    return call(
        "nn.conv2d",
        data,
        weight,
        strides=widen(strides, 2),
        padding=widen(padding, 4),
        dilation=widen(dilation, 2),
        groups=integer(groups),
        data_layout=data_layout,
        kernel_layout=kernel_layout,
        out_layout=out_layout or data_layout,
        out_dtype=types.dtype_name(out_dtype) or "void",
    )


@rule("nn.conv2d")
def _conv2d(data: StructInfo, weight: StructInfo, **attrs: Any) -> StructInfo:
    x, w = tensor(data), tensor(weight)
    dtype = types.dtype_name(attrs["out_dtype"]) or common_dtype(x, w)
    layouts = [sorted(attrs[name]) for name in ("data_layout", "out_layout", "kernel_layout")]
    if layouts != [list("CHNW"), list("CHNW"), list("HIOW")] or {x.ndim, w.ndim} - {4, -1}:
        raise Mismatch("expected tensors of rank 4, in layouts that order NCHW and OIHW")
    strides, padding, dilation, groups = (
        attrs[name] for name in ("strides", "padding", "dilation", "groups")
    )
    if (len(strides), len(padding), len(dilation)) != (2, 4, 2) or min(*strides, *dilation, groups) < 1:
        raise Mismatch("strides and dilation are two positive numbers, and padding is one, two or four")
    if min(padding) < 0:
        raise Mismatch("padding cannot be negative; cut the image with R.strided_slice")
    if x.dims is None or w.dims is None:
        return shaped(None, dtype, 4)
    image = dict(zip(attrs["data_layout"], x.dims, strict=True))
    kernel = dict(zip(attrs["kernel_layout"], w.dims, strict=True))
    require_equal(image["C"], kernel["I"] * groups, "the channels of data and weight")
    if not dims.may_equal(kernel["O"] % groups, 0):
        raise Mismatch(f"{kernel['O']} output channels do not divide into {groups} groups")
    result = {"N": image["N"], "C": kernel["O"]}
    for axis, name in enumerate("HW"):
        reach = dilation[axis] * (kernel[name] - 1) + 1
        result[name] = (image[name] + padding[axis] + padding[axis + 2] - reach) // strides[axis] + 1
    return shaped([result[name] for name in attrs["out_layout"]], dtype)


# Patterns written for Relay name this operator without the prefix. Nothing can type or run it.
Op.registry["nn.conv2d"] = Op("nn.conv2d", None)
