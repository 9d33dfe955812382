"""The product of a mixture of experts."""

from __future__ import annotations

from typing import Any

import numpy as np

from zellige.errors import ArgumentError
from zellige.graph import types
from zellige.graph.nodes import Call
from zellige.graph.ops import rules
from zellige.graph.ops.composing import demand
from zellige.graph.ops.deferred import run_sums, t, tailored
from zellige.graph.ops.products import transposed
from zellige.graph.ops.registry import call, operator


def _grouped_type(x: Any, weights: Any, ends: Any) -> types.StructInfo:
    shapes: Any = [rules.tensor(each).dims or () for each in (x, weights, ends)]
    demand([*map(len, shapes)] == [2, 3, 1], "expected declared shapes of two, three and one axes")
    (m, depth), (experts, k, n), (count,) = shapes
    demand(all(type(size) is int and size for size in shapes[1]), "the weights need constant sizes above 0")
    demand(rules.common_dtype(x, weights) in types.MATRIX_DTYPES, "expected floats of 16 or 32 bits")
    demand(ends.dtype == "int32", "the ends must be int32")
    rules.require_equal(depth, k, "the contracted dimensions")
    rules.require_equal(count, experts, "the numbers of ends and of weights")
    return rules.shaped((m, n), x.dtype)


def _numpy_grouped(x: np.ndarray, weights: np.ndarray, ends: np.ndarray) -> np.ndarray:
    if np.diff([0, *ends, len(x)]).min() < 0:
        raise ArgumentError("the experts' ends fall, or pass the last row")
    *parts, rest = np.split(x.astype(np.float64), ends)
    return np.concatenate([*map(np.matmul, parts, weights), np.zeros((len(rest), weights.shape[2]))])


def _lower_grouped(call: Call, x: Any, weights: Any, ends: Any) -> Any:
    is_flipped = not isinstance(t.storage_of(flipped := transposed(weights)), t.View)
    program = tailored.Tailored(tailored.grouped_matmul, x.shape[0], (*weights.shape, x.dtype, is_flipped))
    arguments = x, flipped if is_flipped else weights, ends, None
    return t.call_kernel(program, arguments, [(call.struct_info.dims, x.dtype)])[0]


@operator("grouped_matmul", _grouped_type, reference=_numpy_grouped, lower=_lower_grouped)
def grouped_matmul(x: Any, weights: Any, ends: Any) -> Call:
    """`x[ends[e - 1] : ends[e]] @ weights[e]` for each `e`, one below the other, and then zeros."""
    return call("grouped_matmul", x, weights, ends)


def _sums_type(a: Any, b: Any, ends: Any) -> types.StructInfo:
    (m, k), (rows, n), (experts,) = (rules.tensor(each).dims or () for each in (a, b, ends))
    demand(all(type(size) is int and size for size in (experts, k, n)), "only the rows may vary or be none")
    demand(rules.common_dtype(a, b) in types.MATRIX_DTYPES and ends.dtype == "int32", "it has other dtypes")
    rules.require_equal(m, rows, "the numbers of rows")
    return rules.shaped((experts, k, n), a.dtype)


def _numpy_sums(a: np.ndarray, b: np.ndarray, ends: np.ndarray) -> np.ndarray:
    parts = (np.split(x.astype(np.float64), ends)[:-1] for x in (a, b))
    return np.stack([left.T @ right for left, right in zip(*parts, strict=True)])


def _lower_sums(call: Call, a: Any, b: Any, ends: Any) -> Any:
    program = tailored.Tailored(run_sums.grouped_sums, a.shape[0], (*call.struct_info.dims, a.dtype))
    return t.call_kernel(program, (a, b, ends, None), [(call.struct_info.dims, a.dtype)])[0]


@operator("grouped_sums", _sums_type, reference=_numpy_sums, lower=_lower_sums)
def grouped_sums(a: Any, b: Any, ends: Any) -> Call:
    """`a[rows].T @ b[rows]` for the rows of each expert: the gradient of `grouped_matmul`'s weights."""
    return call("grouped_sums", a, b, ends)
