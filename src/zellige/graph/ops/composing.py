"""Operators that are written in simpler ones, and the tools for writing such expressions.

    @composite("nn.relu6")
    def relu6(x):
        return clip(x, 0, 6)

`R.nn.relu6(x)` is then one call, which patterns can match. The body gives its type, meaning and lowering.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zellige.graph import arrays, dims, types
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Constant, Expr, Function, ShapeExpr, Tuple, Var, as_expr, const
from zellige.graph.ops import creation, rules, shapes, slices
from zellige.graph.ops.registry import Declare, call_maker, op_name, operator


class _Undeclared(Exception):
    """The rank or the dtype of an operand is known only at run time."""


def _stand_in(type_: Any, invented: list[Dim]) -> Expr:
    """A value of a type. Symbols are invented for dimensions that the type leaves open."""
    if isinstance(type_, types.TupleStructInfo):
        return Tuple(_stand_in(field, invented) for field in type_.fields)
    is_shape = isinstance(type_, types.ShapeStructInfo)
    if not is_shape and (rules.tensor(type_).ndim < 0 or not type_.dtype):
        raise _Undeclared
    if (shape := type_.dims) is None:
        invented += (shape := [dims.Symbol("open") for _ in range(type_.ndim)])
    return ShapeExpr(shape) if is_shape else Var("operand", rules.shaped(shape, type_.dtype))


def _as_constant(value: Any) -> Expr:
    if isinstance(value, np.ndarray):
        return Constant(value, copy=False)
    return ShapeExpr(value) if isinstance(value, arrays.ShapeTuple) else Tuple(map(_as_constant, value))


def composite(name: str, operands: int = 1, spell: Any = dict, then: Any = None) -> Declare:
    """Declare an operator by its body, of `operands` and then attributes. `spell` gives those one form.

    `then(result, *operands)` may put another primitive in the place of the body's.
    """

    def declare(body: Callable[..., Any]) -> Callable[..., Call]:

        def expand(args: Sequence[Expr], attrs: Any) -> Any:
            from zellige.graph.builder import Blocks

            return Blocks().finish(as_expr(body(*args, **attrs)))

        def rule(*given: types.StructInfo, **attrs: Any) -> types.StructInfo:
            invented: list[Dim] = []
            try:
                found = expand([_stand_in(type_, invented) for type_ in given], attrs).struct_info
            except _Undeclared:
                return rules.shaped(None, "")
            return types.keep_only(found, set(types.symbols_in(found)).difference(invented))

        def reference(*values: Any, **attrs: Any) -> Any:
            from zellige.graph.reference import evaluate

            return evaluate(Function([], expand(list(map(_as_constant, values)), attrs)))

        def lower(node: Call, *values: Any) -> Any:
            from zellige.graph.lowering.decompose import lower_sequence

            with dims.assumptions():  # The type rule has met the same ones, and the build checks those.
                found = lower_sequence(expand(node.args, node.attrs), node.args, values)
            return then(found, *values) if then else found

        return operator(name, rule, reference, lower)(call_maker(name, body, operands, spell))

    return declare


def shape_of(x: Expr) -> tuple[Dim, ...]:
    return x.struct_info.dims


def dtype_of(x: Expr) -> str:
    return x.struct_info.dtype


def axis_in(x: Expr, axis: int) -> int:
    return rules.axis_of(axis, x.struct_info.ndim)


@functools.lru_cache(maxsize=1024)
def _scalar(text: str, value: Any, dtype: str) -> Expr:
    """`text` keeps 0.0 and -0.0 apart in the cache."""
    return const(value, dtype)


def cast(x: Any, dtype: str) -> Expr:
    """A tensor, a dimension or a number as a tensor of `dtype`."""
    if isinstance(x, dims.Symbolic):
        x = shapes.reshape(creation.arange(x, dims.as_dim(x) + 1), ())
    if isinstance(x, Expr):
        return x if dtype_of(x) == dtype else x.astype(dtype)
    return _scalar(repr(x), x, dtype)


def like(value: Any, x: Expr) -> Expr:
    return cast(value, dtype_of(x))


def wide(x: Expr) -> Expr:
    return cast(x, types.widened(dtype_of(x)))


def reshape(x: Expr, shape: Sequence[Dim]) -> Expr:
    while isinstance(x, Call) and op_name(x) == "reshape" and shape_of(x) != tuple(shape):
        x = x.args[0]
    return x if shape_of(x) == tuple(shape) else shapes.reshape(x, ShapeExpr(shape))


def broadcast(x: Expr, shape: Sequence[Dim]) -> Expr:
    return x if shape_of(x) == tuple(shape) else shapes.broadcast_to(x, shape)


def permute(x: Expr, axes: Sequence[int]) -> Expr:
    axes = [axis % len(axes) for axis in axes]
    if isinstance(x, Call) and op_name(x) == "permute_dims":
        x, axes = x.args[0], [x.attrs.axes[axis] for axis in axes]
    return x if axes == sorted(axes) else shapes.permute_dims(x, axes)


def swap(x: Expr, first: int, second: int) -> Expr:
    axes = list(range(len(shape_of(x))))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


def window(x: Expr, axis: int, first: Dim, length: Dim, step: int = 1) -> Expr:
    """`length` elements from `first`, which lie within the axis."""
    if first == 0 and step == 1 and length == shape_of(x)[axis]:
        return x
    return slices.strided_slice(x, [axis], [first], [first + length * step], [step], assume_inbound=True)


def along(vector: Expr, axis: int, rank: int) -> Expr:
    """A vector in the shape that broadcasts along the other axes."""
    return reshape(vector, [shape_of(vector)[0] if a == axis % rank else 1 for a in range(rank)])


def positions(shape: Sequence[Dim], axis: int) -> Expr:
    """Each element's index along `axis`, in a form that broadcasts to `shape`."""
    return along(creation.arange(shape[axis]), axis, len(shape))


def filled(shape: Sequence[Dim], value: Any, dtype: str) -> Expr:
    return broadcast(cast(value, dtype), shape)


def flattened(x: Expr) -> Expr:
    return reshape(x, [dims.product(shape_of(x))])


def join(parts: Sequence[Expr], axis: int) -> Expr:
    kept = [part for part in parts if 0 not in shape_of(part)] or parts[:1]
    return slices.concat(kept, axis) if kept[1:] else kept[0]


def padded(x: Expr, axis: int, before: Dim, after: Dim, value: Any) -> Expr:
    """A negative amount cuts."""
    front, back = (dims.as_dim(dims.maximum(amount, 0)) for amount in (before, after))
    shape, axis = shape_of(x), axis_in(x, axis)
    kept = window(x, axis, front - before, shape[axis] - (front - before) - (back - after))
    first, last = (filled(rules.with_axis(shape, axis, n), value, dtype_of(x)) for n in (front, back))
    parts = [part for part in (first, kept, last) if shape_of(part)[axis] != 0]
    return slices.concat(parts, axis) if parts[1:] else (*parts, kept)[0]
