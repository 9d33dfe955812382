"""What each operator means, in NumPy. Constant folding, `verify=True` and the tests rely on it.

A narrow float is computed in float32 and rounded after every operator.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import zellige
from zellige import dtypes
from zellige.errors import ArgumentError, UnsupportedError
from zellige.graph import types, walk
from zellige.graph.arrays import NDArray
from zellige.graph.control import Environment, Interpreter, map_arrays, tile_program
from zellige.graph.module import as_module, entry_of
from zellige.graph.nodes import Call
from zellige.graph.ops.checks import OUT_OF_RANGE, Requirement
from zellige.graph.ops.registry import op_name
from zellige.graph.ops.shapes import split_bounds
from zellige.interpreter import scalars

Array = np.ndarray


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _extreme(function: Callable[..., Array], sign: int) -> Callable[..., Array]:
    def reduce(x: Array, axis: Any, keepdims: bool) -> Array:
        dtype = dtypes.parse(x.dtype)
        initial = sign * math.inf if dtype.is_float else dtype.lowest if sign < 0 else dtype.highest
        return function(x, axis=axis, keepdims=keepdims, initial=initial)

    return reduce


_max, _min = _extreme(np.max, -1), _extreme(np.min, 1)


def _mean(x: Array, axis: Any, keepdims: bool = True) -> Any:
    count = x.size if axis is None else math.prod(x.shape[each] for each in axis)
    return np.sum(x, axis, np.float64, keepdims=keepdims) / np.float64(count)


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - _max(x, axis, True)
    return shifted - np.log(_sum(np.exp(shifted), axis, True))


def _along(weight: Array, axes: Sequence[int], ndim: int) -> Array:
    return np.moveaxis(weight[(..., *[None] * (ndim - len(axes)))], range(len(axes)), axes)


def _rms_norm(x: Array, weight: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    return x / np.sqrt(_mean(x * x, axes) + epsilon) * _along(weight, axes, x.ndim)


def _layer_norm(
    x: Array, gamma: Array, beta: Array, axes: Any, epsilon: float, center: bool, scale: bool
) -> Array:
    normal = _rms_norm(x - _mean(x, axes), gamma if scale else np.ones_like(gamma), axes, epsilon)
    return normal + _along(beta, axes, x.ndim) if center else normal


def _attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Any = 0,
    *,
    scale: Any,
    causal_mask: Any,
    window_size: None,
    masked_is_nan: bool = False,
) -> Array:
    k, v = (np.repeat(x, q.shape[2] // k.shape[2], 2).swapaxes(1, 2) for x in (k, v))
    scores = q.swapaxes(1, 2) @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale) + bias
    if causal_mask:
        queries, keys = scores.shape[2:]
        scores = np.where(
            np.tri(queries, keys, (keys - queries) * (causal_mask != "TopLeft"), bool), scores, -np.inf
        )
    weights = np.where(
        (_max(scores, -1, True) == -np.inf) & (not masked_is_nan), 0, np.exp(_log_softmax(scores, -1))
    )
    return (weights.astype(np.float64) @ v).swapaxes(1, 2)


def _conv2d(
    x: Array, w: Array, strides: Any, padding: Any, dilation: Any, groups: int, **layouts: str
) -> Array:
    x, w = np.einsum(f"{layouts['data_layout']}->NCHW", x), np.einsum(f"{layouts['kernel_layout']}->OIHW", w)
    padded = np.pad(x, ((0, 0), (0, 0), padding[::2], padding[1::2]))
    reach = [step * (size - 1) + 1 for step, size in zip(dilation, w.shape[2:], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilation[0], :: dilation[1]]
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    result = np.concatenate([np.einsum("nchwij,ocij->nohw", *part) for part in parts], 1)
    return np.einsum(f"NCHW->{layouts['out_layout']}", result)


def _strided_slice(
    x: Array, axes: Any, begin: Any, end: Any, strides: Any = None, *, assume_inbound: bool
) -> Array:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, begin, end, strides or [1] * len(axes), strict=True):
        index[axis], positions = slice(*bounds), range(*bounds)
        if assume_inbound and min(bounds) >= 0 and positions and positions[-1] >= x.shape[axis]:
            raise ArgumentError(f"assume_inbound is set, but the slice passes the end of axis {axis}")
    return x[tuple(index)]


def _split(x: Array, indices_or_sections: Any, axis: int) -> Any:
    parts = split_bounds(indices_or_sections, x.shape[axis])
    pieces = tuple(x[(*[slice(None)] * (axis % x.ndim), slice(first, first + n))] for first, n in parts)
    return pieces if pieces[1:] else x


def _check_indices(indices: Array, length: int, from_end: bool, message: str = OUT_OF_RANGE) -> Array:
    least = -length * from_end
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not least <= index < length:
            raise ArgumentError(f"{message}: expected one from {least} to {length - 1}, got {index}")
    return indices.astype(np.int64) % max(length, 1)


def _take(x: Array, indices: Array, axis: int | None) -> Array:
    return np.take(x, _check_indices(indices, x.shape[axis or 0], True), axis or 0)


def _sum(x: Array, axis: Any, keepdims: bool) -> Any:
    return np.sum(x, axis, np.float64 if x.dtype.kind == "f" else None, keepdims=keepdims)


def _matmul(a: Array, b: Array, out_dtype: str) -> Array:
    wide = dtypes.parse(types.dtype_name(out_dtype) or a.dtype)
    exact = np.float64 if wide.is_float else wide.as_numpy()
    return a.astype(exact) @ b.astype(exact)


_SAME_IN_NUMPY = (
    "abs acos add asin atan bitwise_and bitwise_or bitwise_xor broadcast_to ceil clip cos cosh equal exp "
    "expm1 floor floor_divide greater greater_equal less less_equal log log1p logical_and logical_not "
    "logical_or maximum minimum multiply negative not_equal power sin sinh sqrt square subtract tan tanh "
    "tril triu trunc where"
)

_MOVES: dict[str, Callable[..., Any]] = {
    "check_indices": _check_indices,
    "concat": lambda parts, axis: np.concatenate(parts, axis),
    "expand_dims": np.expand_dims,
    "flatten": np.ravel,
    "permute_dims": np.transpose,
    "repeat": np.repeat,
    "reshape": np.reshape,
    "split": _split,
    "squeeze": np.squeeze,
    "strided_slice": _strided_slice,
    "take": _take,
}

_COMPUTES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "arange": lambda *limits, dtype: np.arange(*limits),
    "argmax": np.argmax,
    "astype": lambda x, dtype: x,
    "divide": _divide,
    "erf": _erf,
    "floor_mod": np.mod,
    "full": lambda shape, value, dtype: np.full(shape, value),
    "matmul": _matmul,
    "max": _max,
    "mean": _mean,
    "min": _min,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.conv2d": _conv2d,
    "nn.gelu": lambda x: x * (1 + _erf(x * math.sqrt(0.5))) / 2,
    "nn.gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "nn.layer_norm": _layer_norm,
    "nn.log_softmax": _log_softmax,
    "nn.relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "nn.rms_norm": _rms_norm,
    "nn.silu": lambda x: x * _sigmoid(x),
    "nn.softmax": lambda x, axis: np.exp(_log_softmax(x, axis)),
    "ones": lambda shape, dtype: np.ones(shape),
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": _sigmoid,
    "sum": _sum,
    "variance": lambda x, axis, keepdims: _mean((x - _mean(x, axis)) ** 2, axis, keepdims),
    "zeros": lambda shape, dtype: np.zeros(shape),
}


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if dtypes.parse(array.dtype).is_narrow_float else array


def has_reference(call: Call) -> bool:
    return op_name(call) in _MOVES or op_name(call) in _COMPUTES


def apply_operator(call: Call, args: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """The result of a built-in operator on NumPy arrays."""
    name = str(op_name(call))
    if name in _MOVES:
        return map_arrays(_MOVES[name](*args, **attrs), np.asarray)
    if name not in _COMPUTES:
        raise UnsupportedError(f"R.{name} has a type, but cannot be run", call.span)
    dtype = call.struct_info.dtype or args[-1 if name in ("where", "full") else 0].dtype
    with np.errstate(all="ignore"):
        result = np.asarray(_COMPUTES[name](*map_arrays(args, _widened), **attrs))
        return np.asarray(scalars.cast(result, dtypes.parse(dtype)))


class Reference(Interpreter):
    def adopt(self, array: Any) -> Array:
        return NDArray(array).numpy(copy=False)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.zeros(shape, dtypes.parse(dtype).as_numpy())

    def operator(self, call: Call, environment: Environment) -> Any:
        if op_name(call) == "assert_le":
            Requirement.of(call).check(environment)
            return ()
        args = [self.value(arg, environment) for arg in call.args]
        if op_name(call) != "call_tir":
            attrs = {key: walk.substitute_attr(value, environment) for key, value in call.attrs.items()}
            return apply_operator(call, args, attrs)
        kernel, inputs, *sizes = args
        results = self.results_of(call, environment)
        copies = map_arrays(inputs, lambda array: np.array(array, order="C"))
        zellige.compile(tile_program(kernel, call))(*copies, *results, *(sizes[0] if sizes else ()))
        return results if isinstance(call.struct_info, types.TupleStructInfo) else results[0]


def evaluate(graph: Any, *args: Any, name: str | None = None) -> Any:
    """Run a function, or a module's function `name`, in NumPy, one operator at a time.

    This is slow, and is the meaning that `build` must keep.
    """
    module = as_module(graph)
    reference = Reference(module)
    return reference.call(module[name or entry_of(module)], map_arrays(args, reference.adopt))
