"""Operators that reduce a tensor along some of its axes."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.graph import dims, types
from zellige.graph.nodes import Call
from zellige.graph.ops import elementwise, rules
from zellige.graph.ops.deferred import t
from zellige.graph.ops.registry import typed

_LONG_ROW, _FEW_ROWS, _RUN = 32768, 256, 4096
_LONG_COLUMN, _MANY_COLUMNS, _MOST_PARTS = 512, 16384, 512


def _reduced_type(source: types.TensorStructInfo, axis: Any, keepdims: bool) -> types.TensorStructInfo:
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
    length, count = rows.shape[-1], dims.product(rows.shape[:-1])
    rows, parts = t.reshape(rows, (count, length)), dims.ceildiv(length, run)
    if length % run != 0:
        rows = t.window(rows, {1: (0, parts * run, 1)})
        rows = t.apply("choose", t.before(rows.shape, {1: 1}, length), rows, rules.neutral(name, dtype))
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


def _reduction(name: str, check: elementwise.Check, reference: Any, lower: Any = None) -> Callable[..., Call]:
    """Declare a reduction. Its lowering takes the operand and the axes, and by default is one primitive."""
    lower = lower or functools.partial(reduce, name)

    @typed(name, reference, lambda call, x: lower(x, call.attrs.axis), spell_out=rules.spell_axes())
    def rule(x: rules.Value, axis: rules.Axes = None, keepdims: bool = False) -> types.StructInfo:
        return _reduced_type(check(x), axis, keepdims)

    return rule


def _numpy_extreme(name: str, x: np.ndarray, axis: Any, keepdims: bool) -> np.ndarray:
    return getattr(np, name)(x, axis=axis, keepdims=keepdims, initial=rules.neutral(name, x.dtype))


def numpy_sum(x: np.ndarray, axis: Any, keepdims: bool) -> Any:
    return np.sum(x, axis, np.float64 if x.dtype.kind == "f" else None, keepdims=keepdims)


def numpy_mean(x: np.ndarray, axis: Any, keepdims: bool = True) -> Any:
    count = x.size if axis is None else math.prod(x.shape[each] for each in axis)
    return np.sum(x, axis, np.float64, keepdims=keepdims) / np.float64(count)


def mean_of(x: t.Tensor, axes: Sequence[int] | None) -> t.Tensor:
    count = dims.product(x.shape[axis] for axis in rules.axes_of(axes, x.rank))
    return reduce("sum", wide(x), axes) / count


def _numpy_variance(x: np.ndarray, axis: Any, keepdims: bool) -> Any:
    return numpy_mean((x - numpy_mean(x, axis)) ** 2, axis, keepdims)


def _variance_of(x: t.Tensor, axes: Sequence[int] | None) -> t.Tensor:
    return mean_of(t.apply("square", (x := wide(x)) - mean_of(x, axes)), axes)


max = _reduction("max", rules.tensor, numpy_max := functools.partial(_numpy_extreme, "max"))
min = _reduction("min", rules.tensor, functools.partial(_numpy_extreme, "min"))
sum = _reduction("sum", rules.number, numpy_sum)
mean = _reduction("mean", rules.floating, numpy_mean, mean_of)
variance = _reduction("variance", rules.floating, _numpy_variance, _variance_of)


def _lower_argmax(call: Call, x: t.Tensor) -> t.Tensor:
    x, axis = (t.reshape(x, [x.size]), 0) if call.attrs.axis is None else (x, call.attrs.axis % x.rank)
    is_best = t.apply("is_peak", x, reduce("max", x, [axis]), dtype="bool")
    position = t.Position((), x.shape, "int64", tuple(int(a == axis) for a in range(x.rank)), 0)
    return reduce("min", t.apply("where", is_best, position, dtypes.int64.highest), [axis])


@typed("argmax", np.argmax, _lower_argmax, spell_out=rules.spell_axes(rules.only_axis))
def argmax(x: rules.Tensor, axis: int | None = None, keepdims: bool = False) -> types.StructInfo:
    shape = x.dims or ()
    for each in rules.axes_of(rules.integers(axis), len(shape)) if x.dims is not None else ():
        has_elements = dims.may_equal(dims.minimum(shape[each], 1), 1)
        rules.demand(has_elements, f"axis {each} is empty, so no element is the greatest")
    return _reduced_type(x, axis, keepdims).with_dtype("int64")
