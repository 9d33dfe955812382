"""`R.nn`: the activations, softmax and the norms, and any other file's operators whose names start so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from zellige.graph.nodes import Call
from zellige.graph.ops import rules
from zellige.graph.ops.deferred import T, t
from zellige.graph.ops.elementwise import numpy_erf, numpy_sigmoid, unary
from zellige.graph.ops.reductions import mean_of, numpy_max, numpy_mean, numpy_sum, reduce, wide
from zellige.graph.ops.registry import call, offer_in, operator, typed, with_attrs

_SMALL_EPSILON, _MOST_FLOAT16 = 1e-6, 65504
_smooth = partial(unary, is_costly=True, is_accurate=True)
_spell = rules.spell_axes(is_ordered=True)


def _like(x: Any, number: float) -> Any:
    """A literal of x's own precision. A bare one would be float32."""
    return T.cast(T.float64(number), x.dtype)


def _relu(x: Any) -> Any:
    return T.Select(x < 0, T.cast(0, x.dtype), x)


def _gelu(x: Any) -> Any:
    return x * (1 + T.erf(x * _like(x, math.sqrt(0.5)))) * 0.5


def _numpy_gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _gelu_tanh(x: Any) -> Any:
    doubled = _like(x, 2 * math.sqrt(2 / math.pi)) * (x + _like(x, 0.044715) * x * x * x)
    return x * (1 / (1 + T.exp(-doubled)))


relu = unary("nn.relu", lambda x: np.maximum(x, x.dtype.type(0)), _relu, rules.tensor, is_accurate=True)
gelu = _smooth("nn.gelu", lambda x: x * (1 + numpy_erf(x * math.sqrt(0.5))) / 2, _gelu)
gelu_tanh = _smooth("nn.gelu_tanh", _numpy_gelu_tanh, _gelu_tanh)
silu = _smooth("nn.silu", lambda x: x * numpy_sigmoid(x), lambda x: x / (1 + T.exp(-x)))


def _softmax_type(data: rules.Value, axis: int = -1, *, in_float16: bool = False) -> Any:
    if rules.floating(data).ndim >= 0:
        rules.axis_of(axis, data.ndim)
    return data


def _numpy_log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - numpy_max(x, axis, True)
    return shifted - np.log(numpy_sum(np.exp(shifted), axis, True))


def softmax_of(x: t.Tensor, axis: int, is_log: bool = False) -> t.Tensor:
    shifted = (x := wide(x)) - reduce("max", x, [axis])
    total = reduce("sum", weights := t.apply("exp", shifted), [axis])
    return shifted - t.apply("log", total) if is_log else weights * t.apply("reciprocal", total)


def _numpy_softmax(x: np.ndarray, axis: int, in_float16: bool = False) -> np.ndarray:
    if not in_float16:
        return np.exp(_numpy_log_softmax(x, axis))
    weights = np.exp((x - numpy_max(x, axis, True)).astype(np.float16))
    total = numpy_sum(weights, axis, True)
    return weights / np.where(total < _MOST_FLOAT16, total.astype(np.float16), total)


def _lower_softmax(x: t.Tensor, axis: int, in_float16: bool = False) -> t.Tensor:
    if not in_float16:
        return softmax_of(x, axis)

    def rounded(y: t.Tensor) -> t.Tensor:
        return wide(t.cast(y, "float16"))

    shifted = rounded(wide(x) - reduce("max", wide(x), [axis]))
    total = reduce("sum", weights := rounded(t.apply("exp", shifted)), [axis])
    fits = t.apply("less", total, _MOST_FLOAT16, dtype="bool")
    return weights / t.apply("where", fits, rounded(total), total)


@operator("nn.softmax", _softmax_type, _numpy_softmax, with_attrs(_lower_softmax), spell_out=_spell)
def softmax(data: Any, axis: int = -1, *, in_float16: bool = False) -> Call:
    """With `in_float16` the steps are rounded to that, as ONNX defines them for such data."""
    return call("nn.softmax", data, axis=rules.integer(axis), **{"in_float16": True} if in_float16 else {})


@typed("nn.log_softmax", _numpy_log_softmax, with_attrs(partial(softmax_of, is_log=True)), spell_out=_spell)
def log_softmax(data: rules.Value, axis: int = -1) -> Any:
    return _softmax_type(data, axis)


def _norm_type(data: rules.Tensor, axes: Sequence[int], *weights: rules.Tensor) -> Any:
    for weight in weights:
        rules.common_dtype(data, weight)
        fits = weight.ndim in (-1, len(axes))
        rules.demand(fits, f"a weight must have one axis for each of the {len(axes)} that are normalised")
        if data.dims is not None and weight.dims is not None:
            for axis, length in zip(rules.axes_of(axes, data.ndim), weight.dims, strict=True):
                rules.require_equal(data.dims[axis], length, f"axis {axis} and the weight's length")
    return data


def _numpy_along(weight: np.ndarray, axes: Sequence[int], ndim: int) -> np.ndarray:
    return np.moveaxis(weight[(..., *[None] * (ndim - len(axes)))], range(len(axes)), axes)


def _numpy_rms_norm(x: np.ndarray, weight: np.ndarray, axes: tuple[int, ...], epsilon: float) -> np.ndarray:
    return x / np.sqrt(numpy_mean(x * x, axes) + epsilon) * _numpy_along(weight, axes, x.ndim)


def _along(weight: t.Tensor, axes: Sequence[int], like: t.Tensor) -> t.Tensor:
    return wide(t.affine(weight, like.shape, [(0, {axis: 1}) for axis in rules.axes_of(axes, like.rank)]))


def _normalised(x: t.Tensor, weight: t.Tensor | None, axes: Sequence[int], epsilon: float) -> t.Tensor:
    y = (x := wide(x)) * t.apply("rsqrt", mean_of(t.apply("square", x), axes) + epsilon)
    return y if weight is None else y * _along(weight, axes, x)


@typed("nn.rms_norm", _numpy_rms_norm, with_attrs(_normalised), spell_out=_spell)
def rms_norm(data: rules.Floats, weight: rules.Tensor, axes: rules.Axes = -1, epsilon: float = 1e-5) -> Any:
    return _norm_type(data, axes, weight)


def _numpy_layer_norm(
    x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, axes: Any, epsilon: float, center: bool, scale: bool
) -> np.ndarray:
    normal = _numpy_rms_norm(x - numpy_mean(x, axes), gamma if scale else np.ones_like(gamma), axes, epsilon)
    return normal + _numpy_along(beta, axes, x.ndim) if center else normal


def _lower_layer_norm(call: Call, x: t.Tensor, gamma: t.Tensor, beta: t.Tensor) -> t.Tensor:
    axes, epsilon = call.attrs.axes, call.attrs.epsilon
    y = (y := wide(x)) - mean_of(y, axes)
    if y.dtype == x.dtype or epsilon < _SMALL_EPSILON:
        y -= mean_of(y, axes)  # This takes out the mean's rounding, which a small variance would magnify.
    y = _normalised(y, gamma if call.attrs.scale else None, axes, epsilon)
    return y + _along(beta, axes, x) if call.attrs.center else y


@typed("nn.layer_norm", _numpy_layer_norm, _lower_layer_norm, spell_out=_spell)
def layer_norm(
    data: rules.Floats,
    gamma: rules.Tensor,
    beta: rules.Tensor,
    axes: rules.Axes = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Any:
    return _norm_type(data, axes, gamma, beta)


offer_in(globals(), "nn")

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
