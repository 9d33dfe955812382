"""Operators that scale a tensor by statistics along some of its axes: softmax and the norms."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from zellige.graph.nodes import Call
from zellige.graph.ops import elementwise, rules
from zellige.graph.ops.deferred import t
from zellige.graph.ops.reductions import centred, mean_of, numpy_max, numpy_mean, numpy_sum, reduce, wide
from zellige.graph.ops.registry import call, operator
from zellige.graph.ops.rules import Mismatch, tensor
from zellige.graph.types import StructInfo

_SMALL_EPSILON, _MOST_FLOAT16 = 1e-6, 65504


def _softmax_type(x: StructInfo, axis: int = -1, *, in_float16: bool = False) -> StructInfo:
    if rules.floating(x).ndim >= 0:
        rules.axis_of(axis, tensor(x).ndim)
    return x


def numpy_log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - numpy_max(x, axis, True)
    return shifted - np.log(numpy_sum(np.exp(shifted), axis, True))


def softmax_of(x: t.Tensor, axis: int, is_log: bool = False) -> t.Tensor:
    x = wide(x)
    shifted = t.apply("subtract", x, reduce("max", x, [axis]))
    weights = t.apply("exp", shifted)
    total = reduce("sum", weights, [axis])
    if is_log:
        return t.apply("subtract", shifted, t.apply("log", total))
    return t.apply("multiply", weights, t.apply("reciprocal", total))


def _numpy_softmax(x: np.ndarray, axis: int, in_float16: bool = False) -> np.ndarray:
    if not in_float16:
        return np.exp(numpy_log_softmax(x, axis))
    weights = np.exp((x - numpy_max(x, axis, True)).astype(np.float16))
    total = numpy_sum(weights, axis, True)
    return weights / np.where(total < _MOST_FLOAT16, total.astype(np.float16), total)


def _lower_softmax(call: Call, x: t.Tensor) -> t.Tensor:
    if not call.attrs.get("in_float16"):
        return softmax_of(x, call.attrs.axis)

    def rounded(y: t.Tensor) -> t.Tensor:
        return wide(t.cast(y, "float16"))

    shifted = rounded(t.apply("subtract", wide(x), reduce("max", wide(x), [call.attrs.axis])))
    total = reduce("sum", weights := rounded(t.apply("exp", shifted)), [call.attrs.axis])
    fits = t.apply("less", total, elementwise.number_like(_MOST_FLOAT16, total), dtype="bool")
    return t.apply("divide", weights, t.apply("where", fits, rounded(total), total, dtype="float32"))


def _lower_log_softmax(call: Call, x: t.Tensor) -> t.Tensor:
    return softmax_of(x, call.attrs.axis, is_log=True)


_softmax = functools.partial(operator, rule=_softmax_type, spell_out=rules.spell_axes())


@_softmax("nn.softmax", reference=_numpy_softmax, lower=_lower_softmax)
def softmax(data: Any, axis: int = -1, *, in_float16: bool = False) -> Call:
    """With `in_float16` the steps are rounded to that, as ONNX defines them for such data."""
    return call("nn.softmax", data, axis=rules.integer(axis), **{"in_float16": True} if in_float16 else {})


@_softmax("nn.log_softmax", reference=numpy_log_softmax, lower=_lower_log_softmax)
def log_softmax(data: Any, axis: int = -1) -> Call:
    return call("nn.log_softmax", data, axis=rules.integer(axis))


def _norm_type(x: StructInfo, *weights: StructInfo, axes: tuple[int, ...], **options: Any) -> StructInfo:
    data = rules.floating(x)
    for weight in map(tensor, weights):
        rules.common_dtype(data, weight)
        if weight.ndim not in (-1, len(axes)):
            raise Mismatch(f"a weight must have one axis for each of the {len(axes)} that are normalised")
        if data.dims is not None and weight.dims is not None:
            for axis, length in zip(rules.axes_of(axes, data.ndim), weight.dims, strict=True):
                rules.require_equal(data.dims[axis], length, f"axis {axis} and the weight's length")
    return data


_norm = functools.partial(operator, rule=_norm_type, spell_out=rules.spell_axes(is_ordered=True))


def _numpy_along(weight: np.ndarray, axes: Sequence[int], ndim: int) -> np.ndarray:
    return np.moveaxis(weight[(..., *[None] * (ndim - len(axes)))], range(len(axes)), axes)


def _numpy_rms_norm(x: np.ndarray, weight: np.ndarray, axes: tuple[int, ...], epsilon: float) -> np.ndarray:
    return x / np.sqrt(numpy_mean(x * x, axes) + epsilon) * _numpy_along(weight, axes, x.ndim)


def _along(weight: t.Tensor, axes: Sequence[int], like: t.Tensor) -> t.Tensor:
    return wide(t.affine(weight, like.shape, [(0, {axis: 1}) for axis in rules.axes_of(axes, like.rank)]))


def _normalised(x: t.Tensor, axes: Sequence[int], epsilon: float) -> t.Tensor:
    power = elementwise.with_number("add", mean_of(t.apply("square", x), axes), epsilon)
    return t.apply("multiply", x, t.apply("rsqrt", power))


def _lower_rms_norm(call: Call, x: t.Tensor, weight: t.Tensor) -> t.Tensor:
    return t.apply("multiply", _normalised(wide(x), **call.attrs), _along(weight, call.attrs.axes, x))


@_norm("nn.rms_norm", reference=_numpy_rms_norm, lower=_lower_rms_norm)
def rms_norm(data: Any, weight: Any, axes: int | Iterable[int] = -1, epsilon: float = 1e-5) -> Call:
    return call("nn.rms_norm", data, weight, axes=rules.integers(axes), epsilon=float(epsilon))


def _numpy_layer_norm(
    x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, axes: Any, epsilon: float, center: bool, scale: bool
) -> np.ndarray:
    normal = _numpy_rms_norm(x - numpy_mean(x, axes), gamma if scale else np.ones_like(gamma), axes, epsilon)
    return normal + _numpy_along(beta, axes, x.ndim) if center else normal


def _lower_layer_norm(call: Call, x: t.Tensor, gamma: t.Tensor, beta: t.Tensor) -> t.Tensor:
    axes, epsilon = call.attrs.axes, call.attrs.epsilon
    y = centred(wide(x), axes)
    if y.dtype == x.dtype or epsilon < _SMALL_EPSILON:
        y = centred(y, axes)  # This takes out the mean's rounding, which a small variance would magnify.
    y = _normalised(y, axes, epsilon)
    y = t.apply("multiply", y, _along(gamma, axes, x)) if call.attrs.scale else y
    return t.apply("add", y, _along(beta, axes, x)) if call.attrs.center else y


@_norm("nn.layer_norm", reference=_numpy_layer_norm, lower=_lower_layer_norm)
def layer_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    axes: int | Iterable[int] = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Call:
    attrs = {"axes": rules.integers(axes), "epsilon": float(epsilon)}
    return call("nn.layer_norm", data, gamma, beta, **attrs, center=bool(center), scale=bool(scale))
