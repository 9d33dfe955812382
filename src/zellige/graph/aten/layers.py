"""Converters of reductions, matrix products, attention and convolutions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zellige.graph import dims
from zellige.graph import ops as R
from zellige.graph.aten.conversions import (
    Target,
    cast,
    converts,
    dtype_of,
    permute,
    require,
    reshape,
    shape_of,
    swap,
    widened,
    window,
)
from zellige.graph.aten.masks import split_mask
from zellige.graph.aten.movement import pad
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Expr
from zellige.graph.ops.registry import op_name

_MATRIX_DTYPES = ("float16", "bfloat16", "float32")
_LARGEST_WINDOW = 25


def _axes(x: Expr, dim: Any) -> Sequence[int] | None:
    return None if dim is None or dim == [] or dim == () or not shape_of(x) else dim


def _reduction(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def convert(target: Target, x: Expr, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
        return function(cast(x, target.dtype), _axes(x, dim), keepdim)

    return convert


converts("sum", "sum.dim_IntList")(_reduction(R.sum))
converts("mean", "mean.dim")(_reduction(R.mean))
converts("max", "amax")(_reduction(R.max))
converts("min", "amin")(_reduction(R.min))
converts("argmax")(lambda target, x, dim=None, keepdim=False: R.argmax(x, dim))
converts("max.dim")(lambda target, x, dim, keepdim=False: [R.max(x, dim), R.argmax(x, dim)])
converts("min.dim")(lambda target, x, dim, keepdim=False: [R.min(x, dim), None])


def _of_truths(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def convert(target: Target, x: Expr, dim: Any = None, keepdim: bool = False) -> Expr:
        require(dim not in ([], ()) and 0 not in shape_of(x), "it reduces nothing")
        truths = cast(R.not_equal(x, cast(0, dtype_of(x))) if dtype_of(x) != "bool" else x, "int32")
        return function(truths, _axes(x, dim)) > cast(0, "int32")

    return convert


converts("any", "any.dim", "any.dims")(_of_truths(R.max))
converts("all", "all.dim", "all.dims")(_of_truths(R.min))


@converts("var_mean.correction")
def _var_mean(
    target: Target, x: Expr, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> list[Expr]:
    wide, axes, shape = widened(target.dtype), _axes(x, dim), shape_of(x)
    x, count = cast(x, wide), dims.product(shape if axes is None else [shape[axis] for axis in axes])
    mean = R.mean(x, axes, True)
    freedom = R.maximum(
        cast(count, wide) - cast(1 if correction is None else correction, wide), cast(0, wide)
    )
    return [R.sum(R.square(x - mean), axes, True) / freedom, mean]


converts("var.correction")(lambda *args, **named: _var_mean(*args, **named)[0])
converts("std.correction")(lambda *args, **named: R.sqrt(_var_mean(*args, **named)[0]))
converts("_softmax")(lambda target, x, dim, to_float: R.nn.softmax(cast(x, target.dtype), dim))
converts("_log_softmax")(lambda target, x, dim, to_float: R.nn.log_softmax(cast(x, target.dtype), dim))


def _scaled_and_shifted(x: Expr, weight: Expr | None, bias: Expr | None, trailing_axes: int = 0) -> Expr:
    for function, operand in ((R.multiply, weight), (R.add, bias)):
        if operand is not None:
            x = function(x, cast(reshape(operand, shape_of(operand) + (1,) * trailing_axes), dtype_of(x)))
    return x


def _standardised(x: Expr, axes: Sequence[int], eps: float) -> list[Expr]:
    x = cast(x, widened(dtype_of(x)))
    mean = R.mean(x, axes, True)
    centred = x - mean
    scale = R.rsqrt(R.mean(R.square(centred), axes, True) + cast(eps, dtype_of(x)))
    return [centred * scale, mean, scale]


@converts("native_layer_norm")
def _layer_norm(target: Target, x: Expr, shape: Any, weight: Any, bias: Any, eps: float) -> list[Expr | None]:
    axes = range(-len(shape), 0)
    if not any(target.wanted[1:]) and all(
        w is not None and dtype_of(w) == target.dtype for w in (weight, bias)
    ):
        return [R.nn.layer_norm(x, weight, bias, axes, eps), None, None]
    normal, *statistics = _standardised(x, axes, eps)
    return [_scaled_and_shifted(normal, weight, bias), *statistics]


@converts("rms_norm")
def _rms_norm(
    target: Target, x: Expr, shape: Any, weight: Expr | None = None, eps: float | None = None
) -> Expr:
    x = cast(x, widened(target.dtype))
    shift = cast(np.finfo(dtype_of(x)).eps.item() if eps is None else eps, dtype_of(x))
    return _scaled_and_shifted(
        x * R.rsqrt(R.mean(R.square(x), range(-len(shape), 0), True) + shift), weight, None
    )


@converts("native_group_norm")
def _group_norm(target: Target, x: Expr, weight: Any, bias: Any, *rest: Any) -> list[Expr]:
    batch, channels, area, groups, eps = rest
    normal, *statistics = _standardised(reshape(x, (batch, groups, channels // groups * area)), [-1], eps)
    return [_scaled_and_shifted(reshape(normal, (batch, channels, area)), weight, bias, 1), *statistics]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    target: Target, x: Expr, weight: Any, bias: Any, mean: Expr, var: Expr, *rest: float
) -> list[Any]:
    wide, trailing = widened(target.dtype), len(target.shape) - 2
    centred = _scaled_and_shifted(cast(x, wide), None, -cast(mean, wide), trailing)
    scale = _scaled_and_shifted(R.rsqrt(cast(var, wide) + cast(rest[1], wide)), weight, None)
    return [_scaled_and_shifted(centred, scale, bias, trailing), None, None]


@converts("native_batch_norm", "cudnn_batch_norm")
def _any_batch_norm(target: Target, *args: Any) -> list[Any]:
    require(not args[5], "it is training")
    return [*_batch_norm(target, *args[:5], *args[6:]), None][: len(target.wanted)]


@converts("mm", "bmm", "mv", "dot")
def _matmul(target: Target, a: Expr, b: Expr) -> Expr:
    require(target.dtype in _MATRIX_DTYPES, f"it multiplies {target.dtype} matrices")
    return R.matmul(a, b)


@converts("addmm", "baddbmm", "addmv")
def _add_matmul(target: Target, added: Expr, a: Expr, b: Expr, beta: Any = 1, alpha: Any = 1) -> Expr:
    product = _matmul(target, a, b)
    if alpha == 1 and beta == 1:
        return product + added
    scaled = R.matmul(a, b, "float32") * cast(alpha, "float32")
    return scaled if beta == 0 else scaled + cast(added, "float32") * cast(beta, "float32")


@converts("linear")
def _linear(target: Target, input: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    product = _matmul(target, input, swap(weight, 0, -1))
    return product if bias is None else product + bias


def _unrepeated(x: Expr) -> Expr:
    """The heads (batch, heads, length, size) that `x` repeats, each for several neighbours."""
    if not isinstance(x, Call) or op_name(x) != "reshape" or op_name(x.args[0]) != "broadcast_to":
        return x
    (batch, _, *rest), repeated, source = shape_of(x), shape_of(x.args[0]), x.args[0].args[0]
    if len(repeated) == 5 and shape_of(source) == (batch, repeated[1], 1, *rest) == (
        *repeated[:2],
        1,
        *repeated[3:],
    ):
        return reshape(source, (batch, repeated[1], *rest))
    return x


@converts("scaled_dot_product_attention")
def _attention(
    target: Target,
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
    require(target.dtype in _MATRIX_DTYPES, f"it multiplies {target.dtype} matrices")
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


def _only_first(target: Target, result: Expr) -> list[Expr | None]:
    require(not any(target.wanted[1:]), "torch's backward needs its statistics")
    return [result, *[None] * (len(target.wanted) - 1)]


@converts("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention")
def _flash_attention(
    target: Target, q: Expr, k: Expr, v: Expr, *rest: Any, **named: Any
) -> list[Expr | None]:
    dropout, is_causal, *_ = *rest, 0, False
    result = _attention(target, q, k, v, named.get("attn_mask"), dropout, bool(is_causal), named.get("scale"))
    # On a GPU this kernel aligns the diagonal with the last key, and on the CPU with the first.
    require(
        not is_causal or shape_of(q)[2] == shape_of(k)[2] or "cpu" in str(target.node.op), "it is not square"
    )
    return _only_first(target, result)


@converts("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(target: Target, *args: Any, scale: float | None = None) -> list[Expr | None]:
    q, k, v, bias, _, dropout, is_causal, *_ = *args, 0, False
    return _only_first(target, _attention(target, q, k, v, bias, dropout, bool(is_causal), scale))


def _for_each_axis(given: Sequence[Any], count: int) -> list[Any]:
    return list(given) * (count if len(given) == 1 else 1)


@converts("convolution")
def _convolution(target: Target, x: Expr, weight: Expr, bias: Expr | None, *options: Any) -> Expr:
    (batch, channels, *image), (outputs, _, *patch) = shape_of(x), shape_of(weight)
    strides, padding, dilation = (_for_each_axis(each, len(image)) for each in options[:3])
    is_transposed, _, groups = options[3:]
    require(target.dtype in _MATRIX_DTYPES, f"it multiplies {target.dtype} matrices")
    is_plain = not is_transposed and groups == 1 and set(dilation) == {1} and set(padding) == {0}
    require(is_plain and strides == patch, "its patches overlap, or it has padding, dilation or groups")
    counts, axes = target.shape[2:], range(len(image))
    for axis in axes:
        x = window(x, 2 + axis, 0, counts[axis] * patch[axis])
    x = reshape(x, [batch, channels, *itertools.chain(*zip(counts, patch, strict=True))])
    rows = permute(x, [0, *(2 + 2 * axis for axis in axes), 1, *(3 + 2 * axis for axis in axes)])
    depth = dims.product([channels, *patch])
    result = _linear(target, reshape(rows, [batch, *counts, depth]), reshape(weight, [outputs, depth]), bias)
    return permute(result, [0, -1, *(1 + axis for axis in axes)])


@converts("max_pool2d_with_indices")
def _max_pool(
    target: Target,
    x: Expr,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil: bool = False,
) -> list[Expr | None]:
    size, stride, padding, dilation = (
        _for_each_axis(each, 2) for each in (size, stride or size, padding, dilation)
    )
    require(not ceil and math.prod(size) <= _LARGEST_WINDOW, "its window is large, or may pass the edge")
    for axis in (-2, -1):
        count: Dim = target.shape[axis]
        padded = pad(x, axis, padding[axis], padding[axis], -math.inf)
        taps = [window(padded, axis, tap * dilation[axis], count, stride[axis]) for tap in range(size[axis])]
        x = functools.reduce(R.maximum, taps)
    return [x, None]
