"""A tensor with some elements replaced. A build does that in place where the function's attributes allow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from zellige.errors import ArgumentError
from zellige.graph import dims
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Tuple
from zellige.graph.ops import checks, rules
from zellige.graph.ops.deferred import indices as proofs
from zellige.graph.ops.deferred import t
from zellige.graph.ops.registry import call, operator
from zellige.graph.types import StructInfo

OUTSIDE = "that R.update stays within its tensor"


def slacks(size: Dim, offset: Dim, strides: Sequence[Dim], extents: Sequence[Dim]) -> list[Dim]:
    """None is negative if the places of an update lie among `size` elements."""
    last = sum((extent - 1) * stride for extent, stride in zip(extents, strides, strict=True))
    # An empty update may start anywhere.
    any_placed = 1 if all(dims.bounds(n)[0] > 0 for n in extents) else dims.minimum(dims.product(extents), 1)
    return [dims.as_dim(each * any_placed) for each in (offset, *strides, size - 1 - offset - last)]


def _update_type(
    x: StructInfo, values: StructInfo, offset: StructInfo, strides: Any, indices: Any, lengths: Any
) -> StructInfo:
    rules.prim_dim(offset)
    constants = [stride for stride in rules.shape(strides).dims or () if isinstance(stride, int)]
    rules.demand(min(constants, default=0) >= 0, "a stride cannot be negative")
    rules.common_dtype(rules.tensor(x), new := rules.tensor(values))
    if rules.shape(lengths).ndim != len(indices.fields):
        raise rules.Mismatch("expected a length for each tensor of indices")
    if new.ndim >= 0 and rules.shape(strides).ndim != new.ndim + lengths.ndim:
        raise rules.Mismatch("expected a stride for each axis of the values, and for each tensor of indices")
    for each in map(rules.index, indices.fields):
        if None not in (each.dims, new.dims) and rules.broadcast(each.dims, new.dims) not in (None, new.dims):  # type: ignore[arg-type]
            raise rules.Mismatch("the indices must broadcast to the shape of the values")
    return x


def _numpy_update(x: Any, values: Any, offset: int, strides: Any, indices: Any, lengths: Any) -> np.ndarray:
    if min(slacks(x.size, offset, strides, (*values.shape, *lengths))) < 0:
        raise ArgumentError(f"the graph requires {OUTSIDE}")
    chosen = (checks.numpy_check_indices(*each, False) for each in zip(indices, lengths, strict=True))
    terms = zip((*np.indices(values.shape), *chosen), strides, strict=True)
    result = x.copy()
    result.reshape(-1)[offset + sum(index * stride for index, stride in terms)] = values
    return result


def _lower_update(
    call: Call, x: Any, values: Any, offset: Dim, strides: Any, indices: Any, lengths: Any
) -> Any:
    pairs = zip(indices, lengths, strict=True)
    chosen = (proofs.checked(index, length, False, checks.OUT_OF_RANGE) for index, length in pairs)
    inputs = [x, values, *(t.broadcast(each, values.shape) for each in chosen)]
    return x if values.size == 0 else t.Update(inputs, x.shape, x.dtype, offset, strides, lengths)


@operator("update", _update_type, reference=_numpy_update, lower=_lower_update, is_exact=True)
def update(x: Any, values: Any, offset: Any, strides: Any, indices: Any = (), lengths: Any = ()) -> Call:
    """`x` with `values[i]` at the flat position `offset + strides · (*i, *(each[i] for each in indices))`.

    Each tensor of indices broadcasts to the values, and is from 0 to below its length. Of values that
    indices send to one position, any may stay. The strides alone must not do that, and none is negative.
    """
    indices = indices if isinstance(indices, Tuple) else Tuple(indices)
    return call("update", x, values, offset, rules.as_shape(strides), indices, rules.as_shape(lengths))
