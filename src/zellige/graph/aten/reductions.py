"""Converters of reductions, and of the normalisations that are made of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zellige.graph import dims, types
from zellige.graph import ops as R
from zellige.graph.aten.conversions import Output, cast, converts, dtype_of, require, reshape, shape_of, truth
from zellige.graph.nodes import Expr
from zellige.graph.ops.compounds import batch_normalised, moments, standardised


def _axes(x: Expr, dim: Any) -> Any:
    return None if dim is None or dim == [] or dim == () or not shape_of(x) else dim


def _reduction(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def convert(target: Output, x: Expr, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
        return function(cast(x, target.dtype), _axes(x, dim), keepdim)

    return convert


converts("sum", "sum.dim_IntList")(_reduction(R.sum))
converts("mean", "mean.dim")(_reduction(R.mean))
converts("max", "amax")(_reduction(R.max))
converts("min", "amin")(_reduction(R.min))
converts("argmax")(lambda target, x, dim=None, keepdim=False: R.argmax(x, dim))
converts("max.dim")(lambda target, x, dim, keepdim=False: [R.max(x, dim), R.argmax(x, dim)])
converts("argmin")(lambda target, x, dim=None, keepdim=False: R.argmin(x, dim))
converts("min.dim")(lambda target, x, dim, keepdim=False: [R.min(x, dim), R.argmin(x, dim)])
converts("cumsum")(lambda target, x, dim, dtype=None: R.cumsum(cast(x, target.dtype), _axes(x, dim)))
converts("cumprod")(lambda target, x, dim, dtype=None: R.cumprod(cast(x, target.dtype), _axes(x, dim)))


@converts("topk")
def _topk(target: Output, x: Expr, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    found = R.topk(cast(x, "int32") if target.dtype == "bool" else x, k, dim, largest=largest, dtype="int64")
    return [cast(found[0], target.dtype), found[1]]


@converts("sort", "sort.stable")
def _sort(target: Output, x: Expr, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _topk(target, x, -1, dim, descending)


def _of_truths(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def convert(target: Output, x: Expr, dim: Any = None, keepdim: bool = False) -> Expr:
        require(dim not in ([], ()) and 0 not in shape_of(x), "it reduces nothing")
        return function(cast(truth(x), "int32"), _axes(x, dim)) > cast(0, "int32")

    return convert


converts("any", "any.dim", "any.dims")(_of_truths(R.max))
converts("all", "all.dim", "all.dims")(_of_truths(R.min))


@converts("var_mean.correction")
def _var_mean(
    target: Output, x: Expr, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> list[Expr]:
    wide, axes, shape = types.widened(target.dtype), _axes(x, dim), shape_of(x)
    x, count = cast(x, wide), dims.product(shape if axes is None else [shape[axis] for axis in axes])
    mean = moments(x, axes)[1]
    lost = cast(1 if correction is None else correction, wide)
    freedom = R.maximum(cast(count, wide) - lost, cast(0, wide))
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


@converts("native_layer_norm")
def _layer_norm(target: Output, x: Expr, shape: Any, weight: Any, bias: Any, eps: float) -> list[Expr | None]:
    axes = range(-len(shape), 0)
    is_affine = all(w is not None and dtype_of(w) == target.dtype for w in (weight, bias))
    if is_affine and not any(target.wanted[1:]):
        return [R.nn.layer_norm(x, weight, bias, axes, eps), None, None]
    normal, *statistics = standardised(x, axes, eps)
    return [_scaled_and_shifted(normal, weight, bias), *statistics]


@converts("rms_norm")
def _rms_norm(
    target: Output, x: Expr, shape: Any, weight: Expr | None = None, eps: float | None = None
) -> Expr:
    x = cast(x, types.widened(target.dtype))
    shift = cast(np.finfo(dtype_of(x)).eps.item() if eps is None else eps, dtype_of(x))
    scale = R.rsqrt(R.mean(R.square(x), range(-len(shape), 0), True) + shift)
    return _scaled_and_shifted(x * scale, weight, None)


@converts("native_group_norm")
def _group_norm(target: Output, x: Expr, weight: Any, bias: Any, *rest: Any) -> list[Expr]:
    batch, channels, area, groups, eps = rest
    normal, *statistics = standardised(reshape(x, (batch, groups, channels // groups * area)), [-1], eps)
    return [_scaled_and_shifted(reshape(normal, (batch, channels, area)), weight, bias, 1), *statistics]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    target: Output, x: Expr, weight: Any, bias: Any, mean: Expr, var: Expr, *rest: float
) -> list[Any]:
    return [batch_normalised(x, weight, bias, mean, var, 1, rest[1]), None, None]


@converts("native_batch_norm", "cudnn_batch_norm")
def _any_batch_norm(target: Output, *args: Any) -> list[Any]:
    require(not args[5], "it is training")
    return [*_batch_norm(target, *args[:5], *args[6:]), None][: len(target.wanted)]
