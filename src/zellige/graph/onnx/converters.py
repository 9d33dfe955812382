"""Each ONNX operator as graph operators. Those that the standard defines by a function need no converter.

A converter takes the node's inputs in order and its attributes by name, with the schema's defaults. So one
parameter serves for what is an attribute in an old opset and an input in a new one, and an attribute that has
no parameter is refused. A parameter of type `Numbers` or `Sizes` gets a list. `node` describes the call.
"""

# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import onnx

from zellige import dtypes
from zellige.graph import dims, types
from zellige.graph import ops as R
from zellige.graph.dims import Dim
from zellige.graph.nodes import Expr, ShapeExpr, const
from zellige.graph.onnx import folding
from zellige.graph.ops import composing as c
from zellige.graph.ops import compounds, image, rules
from zellige.graph.ops.composing import dtype_of, like, shape_of
from zellige.graph.ops.registry import op_name
from zellige.graph.ops.rules import demand

Numbers = Any
"""Constants."""
Sizes = Any
"""Integers that may depend on symbols."""

CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(*names: str) -> Callable[[Any], Any]:
    return lambda function: CONVERTERS.update(dict.fromkeys(names, function)) or function


def dtype_name(code: int) -> str:
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name if code else ""
    is_supported = name in dtypes.ALL and name not in ("float4_e2m1fn", "float8_e8m0fnu")
    demand(is_supported, f"tensors of {onnx.TensorProto.DataType.Name(code)} are not supported")
    return name


def _common_shape(*shapes: Sequence[Dim]) -> list[Dim]:
    """What they broadcast to. Where symbols leave that open, the shape with the most long axes decides."""
    fullness = [sum(n != 1 for n in shape) for shape in shapes]
    result = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        votes = [((isinstance(n, int), full), n) for n, full in zip(column, fullness, strict=True) if n != 1]
        best = max((weight for weight, _ in votes), default=None)
        result.append(functools.reduce(dims.maximum, [n for weight, n in votes if weight == best] or [1]))
    return result[::-1]


def _aligned(*operands: Expr, own_axes: int = 0) -> list[Expr]:
    """Operands that provably broadcast, but for their last `own_axes`."""
    heads = [shape_of(x)[: max(len(shape_of(x)) - own_axes, 0)] for x in operands]
    common = _common_shape(*heads)[::-1]
    wanted = [[1 if n == 1 else m for n, m in zip(head[::-1], common, strict=False)][::-1] for head in heads]
    return [c.broadcast(x, [*new, *shape_of(x)[len(new) :]]) for x, new in zip(operands, wanted, strict=True)]


def _binary(function: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    def convert(a, b, *, broadcast=0, axis=None):
        if broadcast and axis is not None:  # Before opset 7, `b` lines up from this axis on.
            b = c.reshape(b, (*shape_of(b), *[1] * len(shape_of(a)))[: len(shape_of(a)) - c.axis_in(a, axis)])
        return function(*_aligned(a, b))

    return convert


def _power(x: Expr, y: Expr) -> Expr:
    if types.is_float(dtype_of(x)):
        base = x if dtype_of(x) == dtype_of(y) else c.wide(x)
        return like(R.power(base, like(y, base)), x)
    exact = R.power(c.cast(x, "float64"), c.cast(y, "float64"))
    return like(exact if types.is_float(dtype_of(y)) else R.round(exact), x)


def _unary(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: function(x)


def _variadic(function: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *operands: functools.reduce(function, _aligned(*operands))


_SAME_NAMES = "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 IsNaN Log1p Round"
_SAME_NAMES += " Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
_UNARY = dict(Neg=R.negative, Not=R.logical_not, BitwiseNot=R.bitwise_not, Relu=R.nn.relu)
_UNARY |= dict(Softplus=R.nn.softplus, Reciprocal=lambda x: like(1, x) / x, Identity=lambda x: x)
_BINARY = dict(Add=R.add, Sub=R.subtract, Mul=R.multiply, Div=R.divide, Pow=_power, Equal=R.equal)
_BINARY |= dict(Less=R.less, LessOrEqual=R.less_equal, Greater=R.greater, GreaterOrEqual=R.greater_equal)
for _name in "And", "Or", "Xor":
    _BINARY[_name] = getattr(R, f"logical_{_name.lower()}")
    _BINARY[f"Bitwise{_name}"] = getattr(R, f"bitwise_{_name.lower()}")
CONVERTERS |= {name: _unary(getattr(R, name.lower())) for name in _SAME_NAMES.split()}
CONVERTERS |= {name: _unary(function) for name, function in _UNARY.items()}
CONVERTERS |= {name: _binary(function) for name, function in _BINARY.items()}
CONVERTERS |= dict(Sum=_variadic(R.add), Max=_variadic(R.maximum), Min=_variadic(R.minimum))

converts("Mean")(lambda *xs: CONVERTERS["Sum"](*xs) / like(len(xs), xs[0]))
converts("Mod")(lambda a, b, *, fmod: (R.mod if fmod else R.floor_mod)(*_aligned(a, b)))
converts("Where")(lambda condition, a, b: R.where(*_aligned(condition, a, b)))
converts("LeakyRelu")(lambda x, *, alpha: R.nn.leakyrelu(x, alpha))
converts("Gelu")(lambda x, *, approximate: {"none": R.nn.gelu, "tanh": R.nn.gelu_tanh}[approximate](x))
converts("Shape")(lambda x, *, start=0, end=None: R.shape_to_tensor(ShapeExpr(shape_of(x)[start:end])))
converts("Size")(lambda x: c.cast(dims.product(shape_of(x)), "int64"))
converts("Transpose")(lambda x, *, perm=None: R.permute_dims(x, perm))
converts("Concat")(lambda *parts, axis=1: R.concat(parts, axis))
converts("Gather")(lambda x, indices, *, axis: R.take(x, indices, axis))
converts("GatherElements")(lambda x, indices, *, axis: R.gather_elements(x, indices, axis))
converts("GatherND")(lambda x, indices, *, batch_dims=0: R.gather_nd(x, indices, batch_dims))
converts("Einsum")(lambda *operands, equation: R.einsum(operands, equation))
converts("MatMul")(lambda a, b: R.matmul(*_aligned(a, b, own_axes=2)))
converts("GlobalAveragePool")(lambda x: R.mean(x, range(2, len(shape_of(x))), True))
converts("GlobalMaxPool")(lambda x: R.max(x, range(2, len(shape_of(x))), True))


def _log_of_sum(x: Expr, axes: Any, keepdims: bool) -> Expr:
    """`log(sum(exp(x)))`. Terms of 1 are counted apart, or would swallow those of a confident softmax."""
    is_one = R.equal(x := c.wide(x), like(0, x))
    ones, rest = (R.sum(y, axes, keepdims) for y in (like(is_one, x), R.where(is_one, like(0, x), R.exp(x))))
    return R.where(ones > like(0, x), R.log1p(ones - like(1, x) + rest), R.log(rest))


def _log_softmax(x: Expr, axis: int) -> Expr:
    shifted = c.wide(x) - c.wide(R.max(x, axis, True))
    return like(shifted - _log_of_sum(shifted, axis, True), x)


@converts("Log")
def _log(x, *, node):
    total = node.sources.get(x)
    if op_name(total) == "sum" and op_name(terms := node.sources.get(total.args[0])) == "exp":
        return like(_log_of_sum(terms.args[0], total.attrs.axis, total.attrs.keepdims), x)
    return R.log(x)


@converts("PRelu")
def _prelu(x, slope, *, node):
    if node.version < 7 and len(shape_of(slope)) == 1:
        slope = c.along(slope, 1, len(shape_of(x)))
    return R.where(x < like(0, x), R.multiply(*_aligned(x, slope)), x)


@converts("Clip")
def _clip(x, min=None, max=None):
    x = x if min is None else R.maximum(x, c.reshape(like(min, x), ()))
    return x if max is None else R.minimum(x, c.reshape(like(max, x), ()))


@converts("IsInf")
def _is_inf(x, *, detect_negative, detect_positive):
    wanted = (const(bool(each)) for each in (detect_positive, detect_negative))
    return R.logical_and(R.isinf(x), R.where(c.wide(x) > like(0, c.wide(x)), *wanted))


def _converted(x: Expr, dtype: str) -> Expr:
    if dtype.startswith("float8") and dtype != dtype_of(x):
        x = R.clip(c.cast(x, "float32"), dtypes.parse(dtype).lowest, dtypes.parse(dtype).highest)
    return c.cast(x, dtype)


def _rounded_sizes(x: Expr, node: Any, divide: Callable[[Expr, Expr], Expr]) -> Expr | None:
    """A quotient of sizes that a model takes in floats, in integers, where that gives the same."""
    if (name := op_name(source := node.sources.get(x))) not in ("multiply", "divide"):
        return None
    sizes, factors = map(folding.known, source.args)
    if sizes is None or factors is None or factors.dtype.kind != "f" or sizes.dtype.kind != "O":
        return None
    unit = 1024 if name == "multiply" else 1
    if np.any(factors * unit % 1) or np.any(factors <= 0):
        return None
    a, b = c.cast(source.args[0], "int64"), const(factors * unit, "int64")
    return like(divide(a * b, like(unit, a)) if name == "multiply" else divide(a, b), x)


@converts("Cast")
def _cast(x, *, to, node):
    return _converted(("int" in dtype_name(to) and _rounded_sizes(x, node, R.divide)) or x, dtype_name(to))


converts("Floor")(lambda x, *, node: _rounded_sizes(x, node, R.floor_divide) or R.floor(x))
converts("Ceil")(lambda x, *, node: _rounded_sizes(x, node, lambda a, b: -R.floor_divide(-a, b)) or R.ceil(x))
converts("CastLike")(lambda x, other: _converted(x, dtype_of(other)))


@converts("Constant")
def _constant(*, value=None, value_float=None, value_floats=None, value_int=None, value_ints=None):
    given = [const(x, "float32") for x in (value_float, value_floats) if x is not None]
    given += [const(x, "int64") for x in (value_int, value_ints) if x is not None]
    demand(len(given) + (value is not None) == 1, "it must have one value")
    return (*given, value)[0]


@converts("ConstantOfShape")
def _constant_of_shape(shape: Sizes, *, value=None):
    return c.broadcast(const(0.0) if value is None else c.reshape(value, ()), shape)


@converts("Range")
def _range(start: Sizes, limit: Sizes, delta: Numbers, *, node):
    return R.arange(start[0], limit[0], delta[0], dtype_of(node.inputs[0]))


@converts("EyeLike")
def _eye_like(x, *, k, dtype=None):
    rows, columns = shape_of(x)
    is_one = R.equal(c.along(R.arange(k, rows + k), 0, 2), R.arange(columns))
    return c.cast(is_one, dtype_name(dtype) if dtype else dtype_of(x))


@converts("OneHot")
def _one_hot(indices, depth: Sizes, values, *, axis, node):
    count, places = depth[0], R.expand_dims(c.cast(indices, "int64"), axis)
    if node.version >= 11:
        places = R.where(places < like(0, places), places + like(count, places), places)
    is_hot = R.equal(places, c.along(R.arange(count), axis, len(shape_of(places))))
    return R.where(is_hot, R.take(values, 1), R.take(values, 0))


@converts("Dropout")
def _dropout(x, ratio=None, training_mode: Numbers = (False,), *, seed=0, is_test=1, node):
    demand(is_test and not training_mode[0], "in training mode it is random")
    return x, R.ones_like(x, "bool" if node.version >= 10 else None)


@converts("Reshape")
def _reshape(x, shape: Sizes, *, allowzero=0, node):
    wanted = [shape_of(x)[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)]
    if -1 in wanted:
        # Equal factors cancel, so that a constant stays one, and a factor may be 0.
        have, rest = list(shape_of(x)), []
        for n in wanted:
            have.remove(n) if n in have else rest.append(n)
        wanted[wanted.index(-1)] = dims.product(have) // -dims.product(rest)
    demand(all(dims.bounds(n)[1] >= 0 for n in wanted), f"{shape} is not a shape")
    spread, old = node.sources.get(x), shape_of(x)
    if op_name(spread) == "broadcast_to" and len(old) == 5 and isinstance(old[2], int):
        # Heads that share their keys. As a repeat, attention reads those in place.
        single, merged = (*old[:2], 1, *old[3:]), [old[0], old[1] * old[2], *old[3:]]
        if shape_of(spread.args[0]) == single and wanted == merged:
            return R.repeat(R.squeeze(spread.args[0], 2), old[2], 1)
    return c.reshape(x, wanted)


@converts("Flatten")
def _flatten(x, *, axis):
    demand(abs(axis) <= len(shape := shape_of(x)), f"there is no axis {axis}")
    return c.reshape(x, (dims.product(shape[:axis]), dims.product(shape[axis:])))


@converts("Squeeze")
def _squeeze(x, axes: Numbers = None):
    return R.squeeze(x, axes)


@converts("Unsqueeze")
def _unsqueeze(x, axes: Numbers):
    return R.expand_dims(x, axes)


@converts("Expand")
def _expand(x, shape: Sizes):
    pairs = list(itertools.zip_longest(shape_of(x)[::-1], shape[::-1], fillvalue=1))[::-1]
    for n, m in pairs:
        rules.broadcast((n,), (m,))  # It refuses what never broadcasts.
    return c.broadcast(x, [_common_shape([n], [m])[0] for n, m in pairs])


@converts("Tile")
def _tile(x, repeats: Sizes):
    demand(len(repeats) == len(shape_of(x)), "expected a count for each axis")
    return R.tile(x, repeats)


@converts("Slice")
def _slice(x, starts: Sizes, ends: Sizes, axes: Numbers = None, steps: Numbers = None):
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    # Going backwards, a start before the first element is that element, where Python's slice is empty.
    rows = zip(starts, axes, steps, strict=True)
    starts = [start if step > 0 else dims.maximum(start, -shape_of(x)[axis]) for start, axis, step in rows]
    return R.strided_slice(x, axes, starts, ends, steps)


@converts("Split")
def _split(x, split: Sizes = None, *, axis=0, num_outputs=None, node):
    length, count = shape_of(x)[c.axis_in(x, axis)], num_outputs or node.outputs
    part = dims.ceildiv(length, count)
    split = split or [part] * (count - 1) + [length - part * (count - 1) if num_outputs else part]
    for slack in dict.fromkeys((*split, length - sum(split), sum(split) - length)):
        node.require(slack, "that the parts of a Split make up its axis")
    return [c.window(x, axis, *part) for part in zip(itertools.accumulate([0, *split]), split, strict=False)]


@converts("Pad")
def _pad(x, pads: Sizes, value=None, axes: Numbers = None, *, mode, node):
    axes = rules.axes_of(axes, len(shape_of(x)))
    filler = 0 if value is None else c.reshape(like(value, x), ())
    demand(mode == "constant" or all(dims.bounds(n)[0] >= 0 for n in pads), "only a constant pad can cut")
    mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if dims.bounds(before + after)[0] < 0:
            node.require(shape_of(x)[axis] + before + after, "that a Pad cuts no more than there is")
        x = image.pad_axis(x, axis, dims.maximum(before, 0), dims.maximum(after, 0), mode, filler)
        x = c.padded(x, axis, dims.minimum(before, 0), dims.minimum(after, 0), 0)
    return x


@converts("Trilu")
def _trilu(x, k: Sizes = (0,), *, upper):
    return (R.triu if upper else R.tril)(x, dims.maximum(dims.minimum(k[0], 2**62), -(2**62)))


@converts("ScatterElements", "Scatter")
def _scatter_elements(x, indices, updates, *, axis, reduction="none"):
    return R.scatter_elements(x, indices, updates, axis, reduction.replace("none", "update"))


@converts("ScatterND")
def _scatter_nd(x, indices, updates, *, reduction="none"):
    return R.scatter_nd(x, indices, updates, reduction.replace("none", "update"))


def _log_sum_exp(x: Expr, axes: Sequence[int], keepdims: bool) -> Expr:
    peak = R.max(x, axes, True)
    peak = R.where(R.isfinite(peak), peak, like(0, x))
    total = R.log(R.sum(R.exp(x - peak), axes, keepdims))
    return total + c.reshape(peak, shape_of(total))


def _reduction(function: Callable[..., Expr], before: Any = None, after: Any = None) -> Callable[..., Expr]:
    def convert(x, axes: Numbers = None, *, keepdims, noop_with_empty_axes=0):
        axes = axes or ([] if noop_with_empty_axes else range(len(shape_of(x))))
        y = c.cast(x, "uint8") if dtype_of(x) == "bool" else c.wide(x) if before or after else x
        y = function(before(y) if before else y, axes, bool(keepdims))
        return like(after(y) if after else y, x)

    return convert


CONVERTERS |= {f"Reduce{n}": _reduction(getattr(R, n.lower())) for n in ("Sum", "Mean", "Max", "Min", "Prod")}
CONVERTERS |= dict(ReduceL1=_reduction(R.sum, R.abs), ReduceL2=_reduction(R.sum, R.square, R.sqrt))
CONVERTERS |= dict(ReduceSumSquare=_reduction(R.sum, R.square), ReduceLogSum=_reduction(R.sum, None, R.log))
converts("ReduceLogSumExp")(_reduction(_log_sum_exp, c.wide))


def _search(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def convert(x, *, axis, keepdims, select_last_index=0):
        found = function(R.flip(x, axis) if select_last_index else x, axis, bool(keepdims))
        return like(shape_of(x)[axis] - 1, found) - found if select_last_index else found

    return convert


def _scan(function: Callable[..., Expr]) -> Callable[..., Expr]:
    def convert(x, axis: Numbers, *, exclusive, reverse):
        found = function(R.flip(x, axis[0]) if reverse else x, axis[0], exclusive=bool(exclusive))
        return R.flip(found, axis[0]) if reverse else found

    return convert


def _over_axis(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """Before opset 13, all the axes from `axis` on count as one."""

    def convert(x, *, axis, node):
        if node.version >= 13 or c.axis_in(x, axis) == len(shape_of(x)) - 1:
            return function(x, axis)
        return c.reshape(function(_flatten(x, axis=axis), 1), shape_of(x))

    return convert


def _hardmax(x: Expr, axis: int) -> Expr:
    return like(R.equal(c.positions(shape_of(x), axis), R.argmax(x, axis, True)), x)


CONVERTERS |= dict(ArgMax=_search(R.argmax), ArgMin=_search(R.argmin))
CONVERTERS |= dict(CumSum=_scan(R.cumsum), CumProd=_scan(R.cumprod))
converts("Softmax")(_over_axis(lambda x, axis: R.nn.softmax(x, axis, in_float16=dtype_of(x) == "float16")))
converts("LogSoftmax")(_over_axis(_log_softmax))
converts("Hardmax")(_over_axis(_hardmax))


@converts("TopK")
def _top_k(x, k: Sizes, *, axis, largest=1, sorted=1):
    k = k if isinstance(k, list) else [k]
    demand(dims.bounds(k[0])[1] >= 0, "k is negative")
    return list(R.topk(x, k[0], axis, "both", bool(largest), "int64"))


@converts("Gemm")
def _gemm(a, b, added=None, *, alpha, beta, transA, transB, broadcast=1):
    demand(types.is_float(dtype_of(a)) or alpha % 1 == beta % 1 == 0, "it scales integers by a fraction")
    y = R.matmul(c.swap(a, -2, -1) if transA and shape_of(a)[1:] else a, R.permute_dims(b) if transB else b)
    y = y if alpha == 1 else y * like(alpha, y)
    if added is None or beta == 0:
        return y
    return R.add(*_aligned(y, added if beta == 1 else added * like(beta, y)))


def _halves(totals: Sequence[Dim], auto_pad: str) -> list[Dim]:
    return [(n + odd) // 2 for odd in ((0, 1) if auto_pad == "SAME_UPPER" else (1, 0)) for n in totals]


def _geometry(x: Expr, sizes: Sequence[int], strides: Any, pads: Any, dilations: Any, auto_pad: str) -> Any:
    """The strides, the padding and the dilation of a window."""
    demand(1 <= (rank := len(sizes)) <= 3, "a window has one to three axes")
    demand(auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"there is no auto_pad {auto_pad!r}")
    demand(auto_pad == "NOTSET" or not any(pads or ()), "it has both pads and auto_pad")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if auto_pad.startswith("SAME"):
        rows = zip(shape_of(x)[2:], sizes, strides, dilations, strict=True)
        pads = _halves([dims.maximum((k - 1) * d - (n - 1) % s, 0) for n, k, s, d in rows], auto_pad)
    return strides, pads or [0] * 2 * rank, dilations


def _taps(weight: Expr, kernel_shape: Any) -> Sequence[int]:
    demand(tuple(kernel_shape or shape_of(weight)[2:]) == shape_of(weight)[2:], "kernel_shape does not fit")
    return shape_of(weight)[2:]


def _biased(y: Expr, bias: Expr | None) -> Expr:
    return y if bias is None else y + c.along(bias, 1, len(shape_of(y)))


@converts("Conv")
def _conv(x, w, bias=None, *, auto_pad, group, kernel_shape=None, strides=None, pads=None, dilations=None):
    geometry = _geometry(x, taps := _taps(w, kernel_shape), strides, pads, dilations, auto_pad)
    return _biased(getattr(R.nn, f"conv{len(taps)}d")(x, w, *geometry, group), bias)


@converts("ConvTranspose")
def _conv_transpose(
    x, w, bias=None, *, auto_pad, group, kernel_shape=None, strides=None, pads=None, dilations=None,
    output_padding=None, output_shape=None,
):  # fmt: skip
    taps = _taps(w, kernel_shape)
    strides, pads, dilations = _geometry(x, taps, strides, pads, dilations, auto_pad)
    extras, lengths = output_padding or [0] * len(taps), shape_of(x)[2:]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (output_shape or [n * s for n, s in zip(lengths, strides, strict=True)])[-len(taps) :]
        rows = zip(lengths, taps, strides, dilations, extras, wanted, strict=True)
        totals = [s * (n - 1) + extra + (k - 1) * d + 1 - m for n, k, s, d, extra, m in rows]
        pads = _halves([dims.maximum(total, 0) for total in totals], auto_pad)
        extras = [extra - dims.minimum(total, 0) for extra, total in zip(extras, totals, strict=True)]
    convolve = getattr(R.nn, f"conv{len(taps)}d_transpose")
    return _biased(convolve(x, w, strides, pads, extras, dilations, group), bias)


def _pooling(kind: str) -> Callable[..., Expr]:
    def convert(
        x, *, kernel_shape, auto_pad, strides=None, pads=None, dilations=None, ceil_mode=0,
        count_include_pad=0,
    ):  # fmt: skip
        geometry = _geometry(x, kernel_shape, strides, pads, dilations, auto_pad)
        modes = bool(ceil_mode) and auto_pad == "NOTSET", bool(count_include_pad)
        is_disputed = all(modes) and max(geometry[2]) > 1
        demand(not is_disputed, "runtimes differ on dilations with ceil_mode and count_include_pad")
        return getattr(R.nn, f"{kind}_pool{len(kernel_shape)}d")(x, kernel_shape, *geometry, *modes)

    return convert


CONVERTERS |= dict(MaxPool=_pooling("max"), AveragePool=_pooling("avg"))


@converts("Resize")
def _resize(
    x, roi=None, scales: Numbers = None, sizes: Sizes = None, *, mode, axes=None, cubic_coeff_a=0.0,
    coordinate_transformation_mode="asymmetric", nearest_mode="floor", exclude_outside=0,
):  # fmt: skip
    demand(bool(scales) != bool(sizes), "it needs either scales or sizes")
    y, method = x, mode.replace("nearest", "nearest_neighbor")
    for axis, wanted in zip(rules.axes_of(axes, len(shape_of(x))), scales or sizes, strict=True):
        size, length = wanted, shape_of(x)[axis]
        if scales and isinstance(length, int):
            size = math.floor(np.float32(length) * np.float32(wanted))
        elif scales:
            ratio = Fraction(wanted).limit_denominator()
            size = length * ratio.numerator // ratio.denominator
        at = image.source_positions(length, size, coordinate_transformation_mode, wanted if scales else None)
        if wanted != (1 if scales else length):
            y = image.sampled(y, axis, at, method, nearest_mode, cubic_coeff_a, exclude_outside)
    return like(y, x)


@converts("Upsample")
def _upsample(x, scales: Numbers, *, mode):
    """Resize was this too, in opset 10."""
    demand(mode != "nearest" or min(scales) >= 1, "before opset 11 it is not defined how to round")
    return _resize(x, None, scales, mode=mode)


@converts("BatchNormalization")
def _batch_norm(x, gamma, beta, mean, var, *, epsilon, momentum, training_mode=0, is_test=1):
    demand(is_test, "it is in training mode")
    found = R.nn.batch_norm(x, gamma, beta, mean, var, 1, epsilon, 1, 1, 1 - momentum, bool(training_mode))
    return list(found) if training_mode else found[0]


@converts("InstanceNormalization")
def _instance_norm(x, scale, bias, *, epsilon):
    return R.nn.group_norm(x, scale, bias, shape_of(x)[1], 1, list(range(2, len(shape_of(x)))), epsilon)


@converts("LayerNormalization")
def _layer_norm(x, scale, bias=None, *, axis, epsilon, node):
    axes = range(c.axis_in(x, axis), len(shape_of(x)))
    if node.outputs == 1 and all(w is None or shape_of(w) == shape_of(x)[axis:] for w in (scale, bias)):
        return R.nn.layer_norm(x, scale, scale if bias is None else bias, axes, epsilon, bias is not None)
    normal, *statistics = compounds.standardised(x, axes, epsilon)
    y = R.multiply(*_aligned(like(normal, x), scale))
    return y if bias is None else R.add(*_aligned(y, bias)), *(c.cast(each, "float32") for each in statistics)


@converts("LpNormalization")
def _lp_norm(x, *, axis, p):
    demand(p in (1, 2), "p is 1 or 2")
    norm = CONVERTERS[f"ReduceL{p}"](x, [axis], keepdims=1)
    return R.where(R.equal(norm, like(0, x)), like(0, x), x / norm)


@converts("LRN")
def _local_response_norm(x, *, size, alpha, beta, bias):
    y = c.wide(x)
    total = image.pooled(y * y, {1: image.Slide(size, 1, (size - 1) // 2, size // 2, 1, False)})
    return like(y / R.power(like(bias, y) + like(alpha / size, y) * total, like(beta, y)), x)


def _per_axis(x: Expr, given: Expr, axis: int) -> Expr:
    is_one = dims.product(shape_of(given)) == 1
    demand(is_one or len(shape_of(given)) == 1, "a scale or a zero point is a number or a vector")
    return c.reshape(given, ()) if is_one else c.along(given, c.axis_in(x, axis), len(shape_of(x)))


def _from_zero(x: Expr, zero: Expr | None, axis: int) -> Expr:
    demand("int" in dtype_of(x), "only integers can be quantised values")
    x = c.cast(x, "int32")
    return x if zero is None else x - _per_axis(x, like(zero, x), axis)


@converts("DequantizeLinear")
def _dequantize(x, scale, zero=None, *, axis=1):
    return like(c.cast(_from_zero(x, zero, axis), "float32") * c.wide(_per_axis(x, scale, axis)), scale)


@converts("QuantizeLinear")
def _quantize(x, scale, zero=None, *, axis=1):
    zero = const(0, "uint8") if zero is None else zero
    demand((dtype := dtypes.parse(dtype_of(zero))).is_integer, "only integers can be quantised values")
    steps = R.round(c.wide(like(x, scale) / _per_axis(x, scale, axis)))
    return like(R.clip(steps + like(_per_axis(x, zero, axis), steps), dtype.lowest, dtype.highest), zero)


@converts("MatMulInteger")
def _matmul_integer(a, b, a_zero=None, b_zero=None):
    demand(min(len(shape_of(a)), len(shape_of(b))) > 1, "it takes matrices")
    a, b, depth = _from_zero(a, a_zero, -2), _from_zero(b, b_zero, -1), rules.integer(shape_of(b)[-2])
    rules.require_equal(shape_of(a)[-1], depth, "the contracted dimensions")

    def part(first: int) -> Expr:  # In float32, which is fast, 256 products of 8-bit numbers sum exactly.
        factors = (c.window(x, axis, first, min(256, depth - first)) for x, axis in ((a, -1), (b, -2)))
        return like(CONVERTERS["MatMul"](*(c.cast(x, "float32") for x in factors)), a)

    return functools.reduce(R.add, map(part, range(0, max(depth, 1), 256)))
