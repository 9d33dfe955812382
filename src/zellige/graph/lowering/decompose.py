"""Operators as primitives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from zellige import dtypes
from zellige.errors import UnsupportedError
from zellige.graph import dims, types
from zellige.graph.control import tile_program
from zellige.graph.dims import Dim
from zellige.graph.errors import GraphTypeError
from zellige.graph.lowering import indices
from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.scalars import FUNCTIONS
from zellige.graph.lowering.tensors import Tensor
from zellige.graph.nodes import Call, Constant, Function, PrimValue, ShapeExpr, Tuple, TupleGetItem, Var
from zellige.graph.ops.checks import OUT_OF_RANGE
from zellige.graph.ops.registry import axes_of, op_name
from zellige.graph.ops.shapes import permutation, slice_plan, split_bounds
from zellige.ir import walk
from zellige.templates.attention_schedules import LARGEST_HEAD

_LONGEST_SERIAL_SUM = 32768
_SMALL_EPSILON = 1e-6


def _number(value: Any, like: Tensor) -> Tensor:
    """A Python number or a dimension, in the shape of `like`."""
    if isinstance(value, dims.Symbolic):
        return t.Position((), like.shape, like.dtype, (0,) * like.rank, value)
    return t.literal(value, like.shape, like.dtype)


def _with_number(name: str, x: Tensor, value: Any) -> Tensor:
    return t.apply(name, x, _number(value, x))


def _clip(x: Tensor, low: Any, high: Any) -> Tensor:
    dtype = dtypes.parse(x.dtype)
    for name, limit in ("maximum", low), ("minimum", high):
        if isinstance(limit, dims.Symbolic) and dtype.is_integer and dtype.bits < 64:
            limit = dims.maximum(dims.minimum(limit, dtype.highest), dtype.lowest)
        x = _with_number(name, x, limit)
    return x


def _wide(x: Tensor) -> Tensor:
    """`x` in the dtype that sums over it use."""
    return t.cast(x, types.widened(x.dtype))


def _reduce(name: str, x: Tensor, axes: Sequence[int] | None) -> Tensor:
    """A reduction that keeps its axes, with length 1."""
    reduced = sorted(axes_of(axes, x.rank))
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    outer, length = [x.shape[axis] for axis in kept], dims.product(x.shape[axis] for axis in reduced)
    result = [1 if axis in reduced else extent for axis, extent in enumerate(x.shape)]
    if length == 1:
        return t.reshape(x, result)
    varying = [axis for axis, extent in enumerate(x.shape) if extent != 1]
    is_across = varying[-1] in kept
    rows = t.reshape(t.permute(x, kept + reduced), [*outer, length])
    is_long = isinstance(length, int) and length > _LONGEST_SERIAL_SUM
    if is_long and dims.bounds(dims.product(outer))[1] < 256 and (parts := math.gcd(length, 720720 * 16)) > 1:
        # Few long rows would leave most workers idle, so reduce parts of each first.
        parts = max(p for p in range(1, min(parts, 512) + 1) if parts % p == 0)
        partial = t.reshape(rows, [*outer, parts, length // parts])
        rows = t.Reduce([partial], (*outer, parts), _wide(x).dtype, name, False)
        is_across = False
    return t.reshape(t.Reduce([rows], tuple(outer), x.dtype, name, is_across), result)


def _mean(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    count = dims.product(x.shape[axis] for axis in axes_of(axes, x.rank))
    return _with_number("divide", _reduce("sum", _wide(x), axes), count)


def _centred(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    return t.apply("subtract", x, _mean(x, axes))


def _argmax(x: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        x, axis = t.reshape(x, [x.size]), 0
    axis %= x.rank
    is_best = t.apply("is_peak", x, _reduce("max", x, [axis]), dtype="bool")
    position = t.Position((), x.shape, "int64", tuple(int(a == axis) for a in range(x.rank)), 0)
    beyond = _number(dtypes.int64.highest, position)
    return _reduce("min", t.apply("where", is_best, position, beyond, dtype="int64"), [axis])


def _softmax(x: Tensor, axis: int, is_log: bool = False) -> Tensor:
    x = _wide(x)
    shifted = t.apply("subtract", x, _reduce("max", x, [axis]))
    weights = t.apply("exp", shifted)
    total = _reduce("sum", weights, [axis])
    if is_log:
        return t.apply("subtract", shifted, t.apply("log", total))
    return t.apply("multiply", weights, t.apply("reciprocal", total))


def _along(weight: Tensor, axes: Sequence[int], like: Tensor) -> Tensor:
    return _wide(t.affine(weight, like.shape, [(0, {axis: 1}) for axis in axes_of(axes, like.rank)]))


def _normalised(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return t.apply(
        "multiply", x, t.apply("rsqrt", _with_number("add", _mean(t.apply("square", x), axes), epsilon))
    )


def _rms_norm(x: Tensor, weight: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return t.apply("multiply", _normalised(_wide(x), axes, epsilon), _along(weight, axes, x))


def _layer_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, axes: Any, epsilon: float, center: bool, scale: bool
) -> Tensor:
    y = _centred(_wide(x), axes)
    if y.dtype == x.dtype or epsilon < _SMALL_EPSILON:
        y = _centred(y, axes)  # This takes out the mean's rounding, which a small variance would magnify.
    y = _normalised(y, axes, epsilon)
    y = t.apply("multiply", y, _along(gamma, axes, x)) if scale else y
    return t.apply("add", y, _along(beta, axes, x)) if center else y


def _before(shape: Sequence[Dim], weights: dict[int, int], limit: Dim) -> Tensor:
    return t.Before((), tuple(shape), "bool", tuple(weights.get(a, 0) for a in range(len(shape))), limit)


def _concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis %= parts[0].rank
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    left, right = _concat(parts[: len(parts) // 2], axis), _concat(parts[len(parts) // 2 :], axis)
    cut = left.shape[axis]
    length = cut + right.shape[axis]
    # Each side is stretched over the whole result, and read only where it lies.
    sides = t.window(left, {axis: (0, length, 1)}), t.window(right, {axis: (-cut, length, 1)})
    return t.apply("choose", _before(sides[0].shape, {axis: 1}, cut), *sides, dtype=left.dtype)


def _triangle(x: Tensor, k: Dim, is_lower: bool, filler: Any = 0) -> Tensor:
    sign = 1 if is_lower else -1
    is_kept = _before(x.shape, {x.rank - 1: sign, x.rank - 2: -sign}, sign * k + 1)
    return t.apply("where", is_kept, x, _number(filler, x), dtype=x.dtype)


def _repeat(x: Tensor, repeats: int, axis: int | None) -> Tensor:
    if axis is None:
        x, axis = t.reshape(x, [x.size]), 0
    axis %= x.rank
    head, tail = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = t.broadcast(t.reshape(x, (*head, 1, *tail)), (*head, repeats, *tail))
    return t.reshape(spread, (*head[:-1], head[-1] * repeats, *tail))


def _product(a: Tensor, b: Tensor, batch: Sequence[Dim], dtype: str) -> Tensor:
    """`a @ b` for operands of two or more axes, whose batch axes broadcast to `batch`."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    a, b = (t.cast(x, "bfloat16") if x.dtype.startswith("float8") else x for x in (a, b))
    is_narrower = all(dtypes.parse(x.dtype).bits <= 32 and types.is_float(x.dtype) for x in (a, b))
    if k == 0 or not is_narrower or dtype not in types.MATRIX_DTYPES:
        wide = types.widened(dtype)
        rows = t.reshape(t.cast(a, wide), (*a.shape[:-1], 1, k))
        columns = t.reshape(_transposed(t.cast(b, wide)), (*b.shape[:-2], 1, n, k))
        return t.cast(
            _reduce("sum", t.apply("multiply", rows, columns, shape=(*batch, m, n, k)), [-1]), dtype
        )
    if a.dtype != b.dtype:
        a, b = t.cast(a, "float32"), t.cast(b, "float32")
    if dims.product(b.shape[:-2]) == 1:
        rows = dims.product((*batch, m))
        return t.Matmul([t.reshape(a, (rows, k)), t.reshape(b, (b.shape[-2], n))], (rows, n), dtype)
    a, b = (t.broadcast(x, (*batch[len(batch) + 2 - x.rank :], *x.shape[-2:])) for x in (a, b))
    return t.Matmul([a, b], (*batch, m, n), dtype)


def _transposed(x: Tensor) -> Tensor:
    return t.permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _matmul(a: Tensor, b: Tensor, result: types.TensorStructInfo) -> Tensor:
    batch = (result.dims or ())[: max(a.rank, b.rank, 2) - 2]
    a = t.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    return _product(a, t.reshape(b, (*b.shape, 1)) if b.rank == 1 else b, batch, result.dtype)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *bias: Tensor,
    scale: Any,
    causal_mask: Any,
    window_size: None,
    masked_is_nan: bool = False,
) -> Tensor:
    (batch, queries, heads, size), (_, keys, key_heads, value_size) = q.shape, v.shape
    diagonal = None if causal_mask is None else 0 if causal_mask == "TopLeft" else keys - queries
    biases = [t.broadcast(each, (batch, heads, queries, keys)) for each in bias]
    is_static = all(isinstance(extent, int) and extent > 0 for extent in (heads, key_heads, size, value_size))
    if is_static and max(size, value_size) <= LARGEST_HEAD and q.dtype in types.MATRIX_DTYPES:
        attr = size**-0.5 if scale is None else scale, diagonal, masked_is_nan
        return t.Attention([q, k, v, *biases], (batch, queries, heads, value_size), q.dtype, *attr)
    wide = _wide(q).dtype
    q, k, v = (t.permute(_repeat(x, heads // x.shape[2], 2), [0, 2, 1, 3]) for x in (q, k, v))
    scores = _product(q, _transposed(k), (batch, heads), wide)
    scores = t.reshape(scores, (batch, heads, queries, keys))
    factor = t.apply("rsqrt", _number(size, scores)) if scale is None else _number(scale, scores)
    scores = t.apply("multiply", scores, factor)
    for each in biases:
        scores = t.apply("add", scores, t.cast(each, wide))
    if diagonal is not None:
        scores = _triangle(scores, diagonal, True, -math.inf)
    weights = _softmax(scores, 3)
    if not masked_is_nan:
        peak = _reduce("max", scores, [3])
        sees_none = t.apply("equal", peak, _number(-math.inf, peak), dtype="bool")
        weights = t.apply("where", sees_none, _number(0, scores), weights, dtype=wide, shape=scores.shape)
    heads_first = _product(t.cast(weights, v.dtype), v, (batch, heads), v.dtype)
    return t.permute(t.reshape(heads_first, (batch, heads, queries, value_size)), [0, 2, 1, 3])


def _conv2d(
    x: Tensor, w: Tensor, result: Any, strides: Any, padding: Any, dilation: Any, groups: int, **layouts: str
) -> Tensor:
    """A matrix product of the weights with the image's patches."""
    x = t.permute(x, [layouts["data_layout"].index(name) for name in "NCHW"])
    w = t.permute(w, [layouts["kernel_layout"].index(name) for name in "OIHW"])
    batch, outputs, height, width = (result.dims[layouts["out_layout"].index(name)] for name in "NCHW")
    for axis in (2, 3):
        margins = (
            t.literal(0, (*x.shape[:axis], p, *x.shape[axis + 1 :]), x.dtype) for p in padding[axis - 2 :: 2]
        )
        x = _concat([next(margins), x, next(margins)], axis)
    moves = [{0: 1}, {1: 1}, {2: dilation[0], 4: strides[0]}, {3: dilation[1], 5: strides[1]}]
    patches = t.affine(x, (*x.shape[:2], *w.shape[2:], height, width), [(0, move) for move in moves])
    depth = dims.product(w.shape[1:])
    filters = t.reshape(w, (groups, outputs // groups, depth))
    product = _product(
        filters, t.reshape(patches, (batch, groups, depth, height * width)), (batch, groups), result.dtype
    )
    return t.permute(
        t.reshape(product, (batch, outputs, height, width)), ["NCHW".index(n) for n in layouts["out_layout"]]
    )


def _split(x: Tensor, indices_or_sections: Any, axis: int) -> Any:
    parts = split_bounds(indices_or_sections, x.shape[axis])
    windows = tuple(t.window(x, {axis % x.rank: (first, length, 1)}) for first, length in parts)
    return windows if windows[1:] else x


_BY_OPERANDS: dict[str, Callable[..., Any]] = {
    "argmax": lambda x, axis, keepdims: _argmax(x, axis),
    "assert_le": lambda a, b, message: (),
    "astype": t.cast,
    "broadcast_to": t.broadcast,
    "check_indices": indices.checked,
    "clip": _clip,
    "concat": _concat,
    "expand_dims": lambda x, axis: x,
    "flatten": lambda x: x,
    "full": lambda shape, value, dtype: t.broadcast(
        t.cast(value, types.dtype_name(dtype) or value.dtype), shape
    ),
    "max": lambda x, axis, keepdims: _reduce("max", x, axis),
    "mean": lambda x, axis, keepdims: _mean(x, axis),
    "min": lambda x, axis, keepdims: _reduce("min", x, axis),
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.layer_norm": _layer_norm,
    "nn.log_softmax": lambda x, axis: _softmax(x, axis, is_log=True),
    "nn.rms_norm": _rms_norm,
    "nn.softmax": _softmax,
    "ones": lambda shape, dtype: t.literal(1, shape, dtype),
    "permute_dims": lambda x, axes: t.permute(x, permutation(axes, x.rank)),
    "repeat": _repeat,
    "reshape": lambda x, shape: x,
    "split": _split,
    "squeeze": lambda x, axis: x,
    "sum": lambda x, axis, keepdims: _reduce("sum", x, axis),
    "tril": lambda x, k: _triangle(x, k, True),
    "triu": lambda x, k: _triangle(x, k, False),
    "variance": lambda x, axis, keepdims: _mean(t.apply("square", _centred(_wide(x), axis)), axis),
    "zeros": lambda shape, dtype: t.literal(0, shape, dtype),
}
"""Each gives the result's elements in order. The caller gives them the result's dtype and shape."""


def _user_kernel(call: Call, inputs: Sequence[Any], sizes: Sequence[Dim] = ()) -> Any:
    program, declared = tile_program(call.args[0], call), call.struct_info
    results = getattr(declared, "fields", [declared])
    if len(program.params) != len(inputs) + len(results) + len(sizes) or program.outputs:
        raise GraphTypeError(
            f"R.call_tir: {program.func.name} has {len(program.params)} parameters, but is given "
            f"{len(inputs)} arguments, {len(results)} results and {len(sizes)} sizes",
            call.span,
            hint="a kernel takes its results as parameters, after its inputs",
        )
    written = walk.written_roots(program.func.body)
    for param in program.func.params[: len(inputs)]:
        if param in written:
            raise GraphTypeError(
                f"R.call_tir: {program.func.name} writes to its argument {param.name!r}",
                call.span,
                hint="graph values never change; write to a result, which comes after the arguments",
            )
    arguments = (*inputs, *[None] * len(results), *sizes)
    found = t.call_kernel(program, arguments, ((each.dims, each.dtype) for each in results))
    return found if isinstance(declared, types.TupleStructInfo) else found[0]


def _operator(call: Call, args: list[Any]) -> Any:
    name, result = str(op_name(call)), call.struct_info
    if name == "call_tir":
        return _user_kernel(call, *args[1:])
    if name in FUNCTIONS and name != "astype":
        return t.apply(name, *args, dtype=result.dtype, shape=result.dims)
    if name in _BY_OPERANDS:
        return _BY_OPERANDS[name](*args, **call.attrs)
    if name == "matmul":
        return _matmul(args[0], args[1], result)
    if name == "strided_slice":
        return t.window(
            args[0],
            slice_plan(args[0].shape, *(arg.struct_info for arg in call.args[1:]), **call.attrs) or {},
        )
    if name == "take":
        return indices.taken(args[0], args[1], (call.attrs.axis or 0) % args[0].rank, OUT_OF_RANGE)
    if name == "arange":
        return t.Position((), result.dims, result.dtype, (args[2],), args[0])
    if name == "nn.conv2d":
        return _conv2d(args[0], args[1], result, **call.attrs)
    raise UnsupportedError(f"R.{name} has a type, but cannot be built", call.span)


def _check_dtype(dtype: str, call: Any) -> None:
    if dtype not in dtypes.ALL or dtypes.ALL[dtype].bits < 8:
        raise UnsupportedError(f"a graph with {dtype} tensors cannot be built", getattr(call, "span", None))


def _label(tensor: Tensor, var: Var) -> None:
    stack = [tensor]
    while stack:
        if (each := stack.pop()).origin is None:
            each.origin = var
            stack += each.inputs


def decompose(function: Function) -> tuple[list[Tensor], list[Tensor]]:
    """The results and the checks of a function from tensors to a tuple of tensors of known shapes."""
    checks = []
    values: dict[Any, Any] = {}
    for position, param in enumerate(function.params):
        if isinstance(type_ := param.struct_info, types.TensorStructInfo):
            _check_dtype(type_.dtype, None)
            values[param] = t.Input((), type_.dims or (), type_.dtype, position)
            _label(values[param], param)

    def convert(expr: Any) -> Any:
        match expr:
            case Var():
                return values[expr]
            case Tuple():
                return tuple(map(convert, expr.fields))
            case TupleGetItem():
                return convert(expr.tuple_value)[expr.index]
            case Constant() if expr.array.size == 1:
                value = expr.array.reshape(())
                number = float(value) if types.is_float(expr.struct_info.dtype) else value.item()
                return t.literal(number, expr.array.shape, expr.struct_info.dtype)
            case Constant():
                return values.setdefault(expr, t.Data((), expr.array.shape, expr.struct_info.dtype, expr))
            case ShapeExpr():
                return expr.dims
            case PrimValue():
                return dims.as_dim(expr) if isinstance(expr.value, dims.PrimExpr) else expr.value
            case Call():
                found = _operator(expr, [convert(arg) for arg in expr.args])
                if isinstance(found, tuple):
                    return found
                _check_dtype(expr.struct_info.dtype, expr)
                return t.reshape(t.cast(found, expr.struct_info.dtype), expr.struct_info.dims)
        return expr

    for binding in function.body.bindings:
        values[binding.var] = found = convert(binding.value)
        for each in found if isinstance(found, tuple) else [found]:
            if isinstance(each, Tensor):
                _label(each, binding.var)
        if op_name(binding.value) == "check_indices" and isinstance(t.storage_of(found), t.Result):
            checks.append(found)
    return list(convert(function.body.body)), checks
