"""The memory of a product's factors.

On a CPU, a constant one is laid out once, in the order in which a kernel streams it. On a GPU, a large one
gets rows that start at multiples of 16 bytes, since any other is loaded element by element.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zellige import dtypes
from zellige.graph import dims
from zellige.graph.lowering import tensors as t
from zellige.templates.integers import align, ceil_div

_PANELS = 64, 48, 32, 16
_DEEPEST = 2**14
"""A longer sum needs runs in float64."""
_VECTOR_BYTES, _LINE_BYTES = 16, 128
_LEAST_ELEMS, _LEAST_SIDE = 2**18, 128
"""Of a factor, and of the product, at which a copy pays. What computes the factor fuses with it."""


class Panels(NamedTuple):
    """A matrix, as views of a constant, cut into panels of `width` columns. Zeros fill the last."""

    constant: Any
    views: tuple[tuple[Any, Any], ...]
    """The shape of each, from the constant up, and its `axes` unless it is a reshape."""
    width: int

    @property
    def array(self) -> np.ndarray:
        x = self.constant.array
        for shape, axes in self.views:
            if axes is not None:
                x, steps = np.ascontiguousarray(x), t.dense_strides(x.shape)
                offsets, weights = zip(*axes, strict=True)
                strides = [t.dot(column, steps) * x.itemsize for column in zip(*weights, strict=True)]
                x = np.ndarray(shape, x.dtype, x, t.dot(offsets, steps) * x.itemsize, strides)
            x = x.reshape(shape)
        x = np.pad(x, ((0, 0), (0, -x.shape[1] % self.width))) if x.shape[1] % self.width else x
        return x.reshape(len(x), -1, self.width).swapaxes(0, 1)


def can_pack(x: t.Tensor, depth: Any) -> bool:
    is_fixed = isinstance(t.base_of(x), t.Weights) and x.dtype == "float32" and x.size != 0
    while is_fixed and isinstance(x, t.View):
        numbers = (*x.shape, *(offset for offset, _ in getattr(x, "axes", ())))
        is_fixed, x = all(isinstance(n, int) for n in numbers), x.inputs[0]
    return is_fixed and depth <= _DEEPEST


def in_panels(matrix: t.Tensor, width: int) -> t.Tensor:
    (depth, columns), views, x = matrix.shape, [], matrix
    while isinstance(x, t.View):
        views.append((x.shape, getattr(x, "axes", None)))
        x = x.inputs[0]
    assert isinstance(x, t.Weights)
    shape = ceil_div(columns, width), depth, width
    return t.Data((), shape, x.dtype, Panels(x.constant, tuple(views[::-1]), width))


def product(a: t.Tensor, row_axes: int, b: t.Tensor) -> t.Tensor:
    """`a @ b` for a constant matrix. The first `row_axes` of `a` count its rows, the others its columns."""
    (depth, columns), rows = b.shape, dims.product(a.shape[:row_axes])
    width = min(_PANELS, key=lambda width: align(columns, width) * (1 + 4 / width))
    if t.strided(matrix := t.reshape(a, (rows, depth))) or row_axes == 1:
        a, row_axes = matrix, 0
    return t.Matmul([a, in_panels(b, width)], (rows, columns), "float32", width, row_axes)


def _padded(x: t.Tensor, uses: dims.Dim, copies: dict[t.Window, t.Tensor]) -> t.Tensor:
    if (window := t.strided(x)) is None or dims.bounds(x.size)[1] < _LEAST_ELEMS:
        return x
    if window.strides[-1] != 1:
        rows = t.transposed(x)
        padded = _padded(rows, uses, copies) if window.strides[-2] == 1 else rows
        return x if padded is rows else t.transposed(padded)
    size_bytes, length = int(dtypes.parse(x.dtype).bytes), x.shape[-1]
    is_aligned = all(n * size_bytes % _VECTOR_BYTES == 0 for n in (*window.strides[:-1], window.offset))
    if is_aligned or not isinstance(length, int) or min(length, dims.bounds(uses)[0]) < _LEAST_SIDE:
        return x
    if window not in copies:
        longer = t.window(x, {x.rank - 1: (0, align(length, _LINE_BYTES // size_bytes), 1)})
        copies[window] = t.Map([longer], longer.shape, x.dtype, "copy")
    return t.window(copies[window], {x.rank - 1: (0, length, 1)})


def pad_factors(results: Sequence[t.Tensor]) -> None:
    """No product reads the padding, so it holds whatever lies past the row."""
    copies: dict[t.Window, t.Tensor] = {}
    ordered: dict[t.Tensor, None] = {}
    for x in t.reachable(results):
        if isinstance(x, t.Matmul):
            old, (a, b, *others), (m, n) = x.inputs, x.inputs, x.shape[-2:]
            x.inputs = [_padded(a, n, copies), _padded(b, m, copies), *others]
            ordered |= dict.fromkeys(t.reachable(x.inputs) if list(old) != x.inputs else ())
        ordered[x] = None
    for order, x in enumerate(ordered if copies else ()):
        x.order = order
