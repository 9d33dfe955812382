"""Gives a large factor rows that start at multiples of 16 bytes. A GPU loads any other element by element."""

from __future__ import annotations

from collections.abc import Sequence

from zellige import dtypes
from zellige.graph import dims
from zellige.graph.dims import Dim
from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.tensors import Tensor, Window
from zellige.graph.ops.products import transposed
from zellige.templates.integers import align

_VECTOR_BYTES, _LINE_BYTES = 16, 128
_LEAST_ELEMS, _LEAST_SIDE = 2**18, 128
"""Of a factor, and of the product, at which a copy pays. What computes the factor fuses with it."""


def _padded(x: Tensor, uses: Dim, copies: dict[Window, Tensor]) -> Tensor:
    if (window := t.strided(x)) is None or dims.bounds(x.size)[1] < _LEAST_ELEMS:
        return x
    if window.strides[-1] != 1:
        rows = transposed(x)
        padded = _padded(rows, uses, copies) if window.strides[-2] == 1 else rows
        return x if padded is rows else transposed(padded)
    size_bytes, length = int(dtypes.parse(x.dtype).bytes), x.shape[-1]
    is_aligned = all(n * size_bytes % _VECTOR_BYTES == 0 for n in (*window.strides[:-1], window.offset))
    if is_aligned or not isinstance(length, int) or min(length, dims.bounds(uses)[0]) < _LEAST_SIDE:
        return x
    if window not in copies:
        longer = t.window(x, {x.rank - 1: (0, align(length, _LINE_BYTES // size_bytes), 1)})
        copies[window] = t.Map([longer], longer.shape, x.dtype, "copy")
    return t.window(copies[window], {x.rank - 1: (0, length, 1)})


def pad_factors(results: Sequence[Tensor]) -> None:
    """No product reads the padding, so it holds whatever lies past the row."""
    copies: dict[Window, Tensor] = {}
    ordered: dict[Tensor, None] = {}
    for x in t.reachable(results):
        if isinstance(x, t.Matmul):
            old, (a, b, *others), (m, n) = x.inputs, x.inputs, x.shape[-2:]
            x.inputs = [_padded(a, n, copies), _padded(b, m, copies), *others]
            ordered |= dict.fromkeys(t.reachable(x.inputs) if list(old) != x.inputs else ())
        ordered[x] = None
    for order, x in enumerate(ordered if copies else ()):
        x.order = order
