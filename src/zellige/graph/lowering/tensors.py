"""The primitives that operators decompose into. A `Tensor` is a recipe; `fusion` decides which are stored.

kind         inputs          attr
input        -               the parameter's position
data         -               the `Constant`
literal      -               a number, at every position
position     -               (weights, offset): `weights · index + offset`
before       -               (weights, limit): whether `weights · index < limit`
affine       x               for each axis of x, (offset, weights): `x[offset + weights · index, ...]`
reshape      x               -
map          same shapes     the name of a scalar function
reduce       x               (name, is_across): over the last axis; `is_across` if that is strided
gather       x, indices      the axis
matmul       a, b            - (an operand may lack leading batch axes)
attention    q, k, v, bias?  (scale, diagonal, masked_is_nan)
kernel       arguments       (program, its arguments with None for each tensor, its `result`s)
result       kernel          the least and the greatest element, if they are known
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from zellige.graph import dims
from zellige.graph.dims import Dim, Symbol
from zellige.graph.types import Dims

VIEWS = frozenset({"affine", "reshape"})
FORMULAS = frozenset({"literal", "position", "before"})

_order = itertools.count()


class Tensor:
    """`order` is topological. `origin` is the graph variable whose operator made it."""

    __slots__ = ("attr", "dtype", "inputs", "kind", "order", "origin", "shape", "size")

    def __init__(
        self, kind: str, inputs: Sequence[Tensor], shape: Sequence[Dim], dtype: str, attr: Any = None
    ):
        self.kind, self.inputs, self.dtype, self.attr = kind, tuple(inputs), dtype, attr
        self.shape: Dims = tuple(map(dims.as_dim, shape))
        self.size: Dim = dims.product(self.shape)
        self.order = next(_order)
        self.origin: Any = None

    @property
    def rank(self) -> int:
        return len(self.shape)


def dot(index: Sequence[Dim], weights: Sequence[Dim]) -> Dim:
    return _dot(tuple(index), tuple(weights))


@functools.lru_cache(maxsize=8192)
def _dot(index: Dims, weights: Dims) -> Dim:
    return dims.as_dim(sum(i * weight for i, weight in zip(index, weights, strict=True) if weight != 0))


def dense_strides(shape: Sequence[Dim]) -> Dims:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    return dot(index, dense_strides(shape))


def unravel(flat: Dim, shape: Sequence[Dim]) -> Dims:
    """The row-major coordinates of `flat`. The outermost one that can vary is not wrapped."""
    index, is_outermost = [], True
    for extent, stride in zip(shape, dense_strides(shape), strict=True):
        if extent in (0, 1) or stride == 0:
            index.append(0)
            continue
        index.append(dims.as_dim(flat // stride if is_outermost else flat // stride % extent))
        is_outermost = False
    return tuple(index)


def reindex(index: Sequence[Dim], shape: Sequence[Dim], new_shape: Sequence[Dim]) -> Dims:
    """The same element's index under another shape. Runs of axes that hold equally many go one by one."""
    cuts = {dims.product(new_shape[:axis]): axis for axis in range(len(new_shape))}
    result: list[Dim] = []
    start = 0
    for stop in range(1, len(shape) + 1):
        cut = len(new_shape) if stop == len(shape) else cuts.get(dims.product(shape[:stop]), -1)
        if cut > len(result) or stop == len(shape):
            result += unravel(flat_index(index[start:stop], shape[start:stop]), new_shape[len(result) : cut])
            start = stop
    return (*result, *[0] * (len(new_shape) - len(result)))


def source_index(view: Tensor, index: Sequence[Dim]) -> Dims:
    """Where a view's element lies in its input."""
    if view.kind == "reshape":
        return reindex(index, view.shape, view.inputs[0].shape)
    return tuple(dims.as_dim(offset + dot(index, weights)) for offset, weights in view.attr)


def counters(shape: Sequence[Dim]) -> Dims:
    """An index that ranges over `shape`. Equal shapes get equal symbols, so equal kernels look alike."""
    return tuple(0 if extent == 1 else counter(axis, extent) for axis, extent in enumerate(shape))


_counters: dict[tuple[Any, int], Symbol] = {}


def counter(role: Any, extent: Dim) -> Symbol:
    most = max(dims.bounds(extent)[1] - 1, 1)
    if (role, most) not in _counters:
        _counters.setdefault((role, most), Symbol(f"i{role}", most=most))
    return _counters[role, most]


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    base = x.inputs[0] if x.kind == "reshape" else x
    if base.kind == "literal":
        return literal(base.attr, shape, x.dtype)
    return base if base.shape == tuple(shape) else Tensor("reshape", [base], shape, x.dtype)


def affine(x: Tensor, shape: Sequence[Dim], axes: Sequence[tuple[Dim, dict[int, int]]]) -> Tensor:
    """A view. For each axis of `x`: its offset, and the weight of each axis of the view that moves it."""
    if x.kind == "literal":
        return literal(x.attr, shape, x.dtype)
    rows = [
        (offset, tuple(moves.get(a, 0) * (n != 1) for a, n in enumerate(shape))) for offset, moves in axes
    ]
    if x.kind == "affine":
        offsets, columns = (
            [offset for offset, _ in rows],
            [[row[1][a] for row in rows] for a in range(len(shape))],
        )
        rows = [
            (offset + dot(offsets, inner), tuple(dot(c, inner) for c in columns)) for offset, inner in x.attr
        ]
        x = x.inputs[0]
    view = Tensor("affine", [x], shape, x.dtype, tuple(rows))
    index = counters(view.shape)
    keeps_order = view.size == x.size and flat_index(source_index(view, index), x.shape) == flat_index(
        index, shape
    )
    return reshape(x, shape) if keeps_order else view


def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return affine(x, [x.shape[a] for a in axes], [(0, {list(axes).index(a): 1}) for a in range(x.rank)])


def broadcast(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    lead = len(shape) - x.rank
    return affine(x, shape, [(0, {lead + a: int(extent != 1)}) for a, extent in enumerate(x.shape)])


def window(x: Tensor, ranges: dict[int, tuple[Dim, Dim, int]]) -> Tensor:
    """A slice, given the first position, the length and the step along some axes."""
    spans = [ranges.get(axis, (0, extent, 1)) for axis, extent in enumerate(x.shape)]
    return affine(
        x, [span[1] for span in spans], [(first, {a: step}) for a, (first, _, step) in enumerate(spans)]
    )


def literal(value: Any, shape: Sequence[Dim], dtype: str) -> Tensor:
    return Tensor("literal", (), shape, dtype, value)


def apply(name: str, *inputs: Tensor, dtype: str | None = None, shape: Sequence[Dim] | None = None) -> Tensor:
    """A scalar function over broadcast inputs. Shape and dtype default to the first input's."""
    shape = inputs[0].shape if shape is None else shape
    return Tensor("map", [broadcast(x, shape) for x in inputs], shape, dtype or inputs[0].dtype, name)


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else apply("astype", x, dtype=dtype)


def storage_of(x: Tensor) -> Tensor:
    """The tensor whose memory `x` shares when it is stored: a reshape needs none of its own."""
    return x.inputs[0] if x.kind == "reshape" else x


class Operand(NamedTuple):
    """An array that a kernel is given: strided elements of a stored tensor."""

    base: Tensor
    shape: Dims
    strides: Dims
    offset: Dim = 0

    @staticmethod
    def dense(x: Tensor, shape: Sequence[Dim] | None = None) -> Operand:
        extents = x.shape if shape is None else tuple(shape)
        return Operand(storage_of(x), extents, dense_strides(extents))


def strided(x: Tensor) -> Operand | None:
    """`x` as forward strides into the tensor below its views, if it can be."""
    own = index = counters(x.shape)
    base = x
    while base.kind in VIEWS:
        if any(isinstance(i, dims.Symbolic) and i.expr.size > 64 for i in index):
            return None
        base, index = base.inputs[0], source_index(base, index)
    flat, origin = flat_index(index, base.shape), {i: 0 for i in own if isinstance(i, Symbol)}
    offset, strides = dims.substitute(flat, origin), [1]
    for i, inner in zip(reversed(own), (1, *x.shape[:0:-1]), strict=False):
        step = dims.substitute(flat, {**origin, i: 1}) - offset if i in origin else strides[-1] * inner
        strides.append(dims.as_dim(step))
    found = tuple(strides[:0:-1])
    if flat != offset + dot(own, found) or any(dims.bounds(s)[0] < 0 or s == 0 for s in found):
        return None
    return Operand(base, x.shape, found, offset)
