"""Operators that reduce a tensor along some of its axes."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.graph import dims, types
from zellige.graph.nodes import Call
from zellige.graph.ops import creation, rules
from zellige.graph.ops.deferred import t
from zellige.graph.ops.elementwise import Check, number_like, with_number
from zellige.graph.ops.registry import call, operator

Axis = int | Iterable[int] | None

_LONG_ROW, _FEW_ROWS, _RUN = 32768, 256, 4096
_LONG_COLUMN, _MANY_COLUMNS, _MOST_PARTS = 512, 16384, 512


def _reduced_type(x: types.StructInfo, axis: Axis = None, keepdims: bool = False) -> types.TensorStructInfo:
    source = rules.tensor(x)
    if source.ndim < 0:
        return rules.shaped(() if axis is None and not keepdims else None, source.dtype)
    reduced = rules.axes_of(rules.integers(axis), source.ndim)
    if source.dims is None and len(reduced) < source.ndim:
        return rules.shaped(None, source.dtype, source.ndim - len(reduced) * (not keepdims))
    shape = source.dims or (1,) * source.ndim
    kept = [1 if a in reduced else d for a, d in enumerate(shape) if keepdims or a not in reduced]
    return rules.shaped(kept, source.dtype)


def wide(x: t.Tensor) -> t.Tensor:
    """`x` in the dtype that sums over it use."""
    return t.cast(x, types.widened(x.dtype))


def _run_length(length: dims.Dim, results: dims.Dim, is_across: bool, axes: int, inner: dims.Dim) -> int:
    """How many terms one block should take, or 0 for all. They lie along `axes`, `inner` of them together."""
    if not isinstance(results, int) or not results:
        return 0
    if not is_across:  # One axis of any length may be a softmax's, which is best left in one kernel.
        is_long = length > _LONG_ROW if isinstance(length, int) else axes > 1
        if not is_long or results >= _FEW_ROWS * (4 if axes > 1 else 1):
            return 0
        sizes = sorted(range(_RUN // 4, _RUN * 4), key=lambda n: abs(n - _RUN)) * isinstance(inner, int)
        return next((n for n in sizes if inner % n == 0 or (n % inner == 0 and length % n == 0)), _RUN)
    if dims.bounds(length)[1] < _LONG_COLUMN or results > _MANY_COLUMNS:
        return 0
    share = length // _MOST_PARTS if isinstance(length, int) else 32
    return 1 << builtins.min(builtins.max(share, _RUN // results, 8), 1024).bit_length() - 1


def _in_runs(name: str, rows: t.Tensor, run: int, dtype: str, is_across: bool) -> t.Tensor:
    """First each run of the last axis, which `fusion` may leave to a kernel that has the terms anyway."""
    length, count, kind = rows.shape[-1], dims.product(rows.shape[:-1]), dtypes.parse(dtype)
    rows, parts = t.reshape(rows, (count, length)), dims.ceildiv(length, run)
    if length % run != 0:
        ends = (-math.inf, math.inf) if kind.is_float else (kind.lowest, kind.highest)
        rows = t.window(rows, {1: (0, parts * run, 1)})
        neutral = number_like({"sum": 0, "max": ends[0], "min": ends[1]}[name], rows)
        rows = t.apply("choose", creation.before(rows.shape, {1: 1}, length), rows, neutral, dtype=dtype)
    order = (1, 0) if is_across else (0, 1)
    terms = t.permute(t.reshape(rows, (count, parts, run)), (*order, 2))
    partial = t.Reduce([terms], terms.shape[:2], types.widened(dtype), name, is_across, length)
    return t.Reduce([t.permute(partial, order)], (count,), dtype, name, is_across)


def reduce(name: str, x: t.Tensor, axes: Sequence[int] | None) -> t.Tensor:
    """A reduction that keeps its axes, with length 1."""
    reduced = sorted(rules.axes_of(axes, x.rank))
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    outer, length = [x.shape[axis] for axis in kept], dims.product(x.shape[axis] for axis in reduced)
    result = [1 if axis in reduced else extent for axis, extent in enumerate(x.shape)]
    if length == 1:
        return t.reshape(x, result)
    varying = [axis for axis, extent in enumerate(x.shape) if extent != 1]
    is_across = (t.innermost_axis(x) or varying[-1]) in kept
    rows = t.reshape(t.permute(x, kept + reduced), [*outer, length])
    inner = dims.product(x.shape[builtins.max(set(varying) & set(kept), default=-1) + 1 :])
    run = _run_length(length, dims.product(outer), is_across, len(set(varying) - set(kept)), inner)
    if run and x.dtype != "bool":
        return t.reshape(_in_runs(name, rows, run, x.dtype, is_across), result)
    return t.reshape(t.Reduce([rows], tuple(outer), x.dtype, name, is_across), result)


def _reduction(name: str, check: Check, reference: Any, lower: Any = None) -> Callable[..., Call]:
    """Declare a reduction. Its lowering takes the operand and the axes, and by default is one primitive."""
    lower = lower or functools.partial(reduce, name)

    def rule(x: types.StructInfo, axis: Axis = None, keepdims: bool = False) -> types.StructInfo:
        return _reduced_type(check(x), axis, keepdims)

    @operator(name, rule, reference, lambda call, x: lower(x, call.attrs.axis), spell_out=rules.spell_axes())
    def make_call(x: Any, axis: Axis = None, keepdims: bool = False) -> Call:
        return call(name, x, axis=rules.integers(axis), keepdims=bool(keepdims))

    return make_call


def _numpy_extreme(function: Callable[..., np.ndarray], sign: int) -> Callable[..., np.ndarray]:
    def reduce(x: np.ndarray, axis: Any, keepdims: bool) -> np.ndarray:
        dtype = dtypes.parse(x.dtype)
        initial = sign * math.inf if dtype.is_float else dtype.lowest if sign < 0 else dtype.highest
        return function(x, axis=axis, keepdims=keepdims, initial=initial)

    return reduce


def numpy_sum(x: np.ndarray, axis: Any, keepdims: bool) -> Any:
    return np.sum(x, axis, np.float64 if x.dtype.kind == "f" else None, keepdims=keepdims)


def numpy_mean(x: np.ndarray, axis: Any, keepdims: bool = True) -> Any:
    count = x.size if axis is None else math.prod(x.shape[each] for each in axis)
    return np.sum(x, axis, np.float64, keepdims=keepdims) / np.float64(count)


def mean_of(x: t.Tensor, axes: Sequence[int] | None) -> t.Tensor:
    count = dims.product(x.shape[axis] for axis in rules.axes_of(axes, x.rank))
    return with_number("divide", reduce("sum", wide(x), axes), count)


def centred(x: t.Tensor, axes: Sequence[int] | None) -> t.Tensor:
    return t.apply("subtract", x, mean_of(x, axes))


numpy_max = _numpy_extreme(np.max, -1)
max = _reduction("max", rules.tensor, numpy_max)
min = _reduction("min", rules.tensor, _numpy_extreme(np.min, 1))
sum = _reduction("sum", rules.number, numpy_sum)
mean = _reduction("mean", rules.floating, numpy_mean, mean_of)
variance = _reduction(
    "variance",
    rules.floating,
    lambda x, axis, keepdims: numpy_mean((x - numpy_mean(x, axis)) ** 2, axis, keepdims),
    lambda x, axes: mean_of(t.apply("square", centred(wide(x), axes)), axes),
)


def _argmax_type(x: types.StructInfo, axis: int | None = None, keepdims: bool = False) -> types.StructInfo:
    shape = rules.tensor(x).dims
    for position in () if shape is None else rules.axes_of(rules.integers(axis), len(shape)):
        if not dims.may_equal(dims.minimum(shape[position], 1), 1):  # type: ignore[index]
            raise rules.Mismatch(f"axis {position} is empty, so no element is the greatest")
    return _reduced_type(x, axis, keepdims).with_dtype("int64")


def _lower_argmax(call: Call, x: t.Tensor) -> t.Tensor:
    if (axis := call.attrs.axis) is None:
        x, axis = t.reshape(x, [x.size]), 0
    axis %= x.rank
    is_best = t.apply("is_peak", x, reduce("max", x, [axis]), dtype="bool")
    position = t.Position((), x.shape, "int64", tuple(int(a == axis) for a in range(x.rank)), 0)
    beyond = number_like(dtypes.int64.highest, position)
    return reduce("min", t.apply("where", is_best, position, beyond, dtype="int64"), [axis])


@operator("argmax", _argmax_type, np.argmax, _lower_argmax, spell_out=rules.spell_axes(rules.only_axis))
def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Call:
    return call("argmax", x, axis=rules.integer_or_none(axis), keepdims=bool(keepdims))
