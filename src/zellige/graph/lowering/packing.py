"""On a CPU, the constant factor of a product is laid out once, in the order in which a kernel streams it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from zellige.graph import dims
from zellige.graph.lowering import tensors as t
from zellige.templates.integers import align, ceil_div

_PANELS = 64, 48, 32, 16
_DEEPEST = 2**14
"""A longer sum needs runs in float64."""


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
