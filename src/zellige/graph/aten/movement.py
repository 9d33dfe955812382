"""Converters of the operators that make tensors, or move their elements."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from zellige.graph import dims, types
from zellige.graph import ops as R
from zellige.graph.aten import conversions
from zellige.graph.aten.conversions import Output, cast, converts, require, reshape, shape_of, window
from zellige.graph.dims import Dim
from zellige.graph.nodes import Expr
from zellige.graph.ops.composing import flattened, join, padded, positions
from zellige.graph.ops.indexing import linear_index

converts("view", "_unsafe_view", "_reshape_alias", "view_copy")(lambda target, x, *sizes: x)
converts("unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")(lambda target, x, *axes: x)
converts("expand")(lambda target, x, size, implicit=False: conversions.broadcast(x, target.shape))
converts("permute")(lambda target, x, axes: conversions.permute(x, axes))
converts("transpose.int")(lambda target, x, first, second: conversions.swap(x, first, second))
converts("t")(lambda target, x: conversions.swap(x, 0, -1))
converts("tril")(lambda target, x, diagonal=0: R.tril(x, diagonal))
converts("triu")(lambda target, x, diagonal=0: R.triu(x, diagonal))


def _filling(value_at: int | None, value: int = 0) -> Any:
    def convert(target: Output, *args: Any, **layout: Any) -> Expr:
        require(not layout.get("pin_memory"), "it pins memory")
        return conversions.filled(target.shape, value if value_at is None else args[value_at], target.dtype)

    return convert


converts("zeros", "zeros_like", "new_zeros", "zero")(_filling(None))
converts("empty.memory_format", "empty_strided", "empty_like", "new_empty")(_filling(None))
converts("ones", "ones_like", "new_ones")(_filling(None, 1))
converts("scalar_tensor")(_filling(0))
converts("full", "full_like", "fill.Scalar", "fill.Tensor")(_filling(1))
converts("new_full")(_filling(2))


@converts("arange", "arange.start", "arange.start_step")
def _arange(target: Output, *limits: Any, **layout: Any) -> Expr:
    require(not layout.get("pin_memory"), "it pins memory")
    start, _, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    if isinstance(start, float) or not isinstance(step, int):
        dtype = "float64" if types.is_float(target.dtype) else "int64"
        return cast(R.arange(target.shape[0]), dtype) * cast(step, dtype) + cast(start, dtype)
    return R.arange(start, start + target.shape[0] * step, step)


def _from_start(position: Dim, length: Dim) -> Dim:
    """A position that counts from the end if it is negative."""
    low, high = dims.bounds(position)
    require(low >= 0 or high < 0, "the sign of a position is not known")
    return position if low >= 0 else position + length


def _slice_start(start: Dim | None, length: Dim) -> Dim:
    """Clipping from above is left out: such a slice is empty."""
    return dims.as_dim(dims.maximum(_from_start(start or 0, length), 0))


@converts("slice.Tensor")
def _slice(target: Output, x: Expr, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Expr:
    require(isinstance(step, int), "its step is symbolic")
    return window(x, dim, _slice_start(start, shape_of(x)[dim]), target.shape[dim], step)


@converts("select.int")
def _select(target: Output, x: Expr, dim: int, index: Dim) -> Expr:
    return window(x, dim, _from_start(index, shape_of(x)[dim]), 1)


@converts("split_with_sizes", "unsafe_split_with_sizes")
def _split_with_sizes(target: Output, x: Expr, sizes: Sequence[Dim], dim: int = 0) -> list[Expr]:
    starts = itertools.accumulate(sizes, initial=0)
    return [window(x, dim, first, length) for first, length in zip(starts, sizes, strict=False)]


@converts("split.Tensor", "unsafe_split.Tensor")
def _split(target: Output, x: Expr, size: Dim, dim: int = 0) -> list[Expr]:
    whole = len(target.wanted) - 1
    return _split_with_sizes(target, x, [size] * whole + [shape_of(x)[dim] - size * whole], dim)


converts("unbind.int")(lambda target, x, dim=0: _split(target, x, 1, dim))
converts("cat")(lambda target, parts, dim=0: join([cast(part, target.dtype) for part in parts], dim))
converts("stack")(lambda target, parts, dim=0: R.stack([cast(part, target.dtype) for part in parts], dim))


@converts("slice_scatter")
def _slice_scatter(
    target: Output, x: Expr, source: Expr, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Expr:
    require(step == 1, "its slice has a step")
    length = shape_of(x)[dim]
    first = dims.as_dim(dims.minimum(_slice_start(start, length), length))
    last = first + shape_of(source)[dim]
    before, after = window(x, dim, 0, first), window(x, dim, last, length - last)
    return join([before, cast(source, target.dtype), after], dim)


@converts("select_scatter")
def _select_scatter(target: Output, x: Expr, source: Expr, dim: int, index: Dim) -> Expr:
    return _slice_scatter(target, x, R.expand_dims(source, dim), dim, index)


@converts("constant_pad_nd")
def _constant_pad(target: Output, x: Expr, amounts: Sequence[Dim], value: Any = 0) -> Expr:
    require(all(low >= 0 or high < 0 for low, high in map(dims.bounds, amounts)), "it may pad or cut")
    for pair in range(len(amounts) // 2):
        x = padded(x, -1 - pair, amounts[2 * pair], amounts[2 * pair + 1], cast(value, target.dtype))
    return x


converts("flip")(lambda target, x, axes: functools.reduce(R.flip, axes, x))
converts("repeat")(lambda target, x, counts: R.tile(x, counts))


@converts("roll")
def _roll(target: Output, x: Expr, shifts: Sequence[Dim], axes: Sequence[int] = ()) -> Expr:
    x = x if axes else flattened(x)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        length = shape_of(x)[axis]
        moved = dims.as_dim(shift % length)
        x = join([window(x, axis, length - moved, moved), window(x, axis, 0, length - moved)], axis)
    return x


def checked(indices: Expr, length: Dim, may_be_negative: bool = False) -> Expr:
    """Positions on an axis of `length`. One outside it stops the program, as it does in torch."""
    require(conversions.dtype_of(indices) in ("int32", "int64"), "it is indexed by a mask")
    return R.check_indices(indices, length, may_be_negative)


@converts("embedding")
def _embedding(target: Output, table: Expr, indices: Expr, *for_gradients: Any) -> Expr:
    return R.take(table, checked(indices, shape_of(table)[0]), 0)


@converts("one_hot")
def _one_hot(target: Output, labels: Expr, num_classes: Dim = -1) -> Expr:
    chosen = R.expand_dims(R.check_indices(labels, target.shape[-1], message="a class is out of range"), -1)
    return R.equal(chosen, positions(target.shape, -1))


@converts("index_select")
def _index_select(target: Output, x: Expr, dim: int, indices: Expr) -> Expr:
    return R.take(x, checked(indices, shape_of(x)[dim]), dim)


@converts("gather")
def _gather(target: Output, x: Expr, dim: int, indices: Expr, sparse_grad: bool = False) -> Expr:
    return R.gather_elements(x, checked(indices, shape_of(x)[dim]), dim)


def around(indexed: Sequence[int], rank: int) -> tuple[list[int], list[int]]:
    """The other axes, as they stand before and after those of the indices."""
    # The indices' axes take the place of the indexed ones if those are neighbours, and else come first.
    at = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    others = [axis for axis in range(rank) if axis not in indexed]
    return others[:at], others[at:]


@converts("index.Tensor", "_unsafe_index.Tensor")
def _index(target: Output, x: Expr, indices: Sequence[Expr | None]) -> Expr:
    shape, given = shape_of(x), {axis: index for axis, index in enumerate(indices) if index is not None}
    chosen = [checked(index, shape[a], True) for a, index in given.items()]
    before, after = around(list(given), len(shape))
    head, extents, tail = ([shape[axis] for axis in axes] for axes in (before, given, after))
    table = reshape(conversions.permute(x, [*before, *given, *after]), [*head, dims.product(extents), *tail])
    return R.take(table, linear_index(chosen, extents), len(before))
