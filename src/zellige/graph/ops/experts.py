"""The product of a mixture of experts, and weights in int4 or int8."""

from __future__ import annotations

from typing import Any

import numpy as np

from zellige.errors import ArgumentError
from zellige.graph import types
from zellige.graph.nodes import Call, Expr
from zellige.graph.ops import composing as c
from zellige.graph.ops import elementwise as e
from zellige.graph.ops import products, rules
from zellige.graph.ops.deferred import row_kernels, t
from zellige.graph.ops.registry import call, operator
from zellige.graph.ops.rules import demand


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
    return products.matrix_product(x, weights, x.dtype, "ends", ends)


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
    program = t.Tailored(row_kernels.grouped_sums, a.shape[0], (*call.struct_info.dims, a.dtype))
    return t.call_kernel(program, (a, b, ends, None), [(call.struct_info.dims, a.dtype)])[0]


@operator("grouped_sums", _sums_type, reference=_numpy_sums, lower=_lower_sums)
def grouped_sums(a: Any, b: Any, ends: Any) -> Call:
    """`a[rows].T @ b[rows]` for the rows of each expert: the gradient of `grouped_matmul`'s weights."""
    return call("grouped_sums", a, b, ends)


@c.composite("unpack_weight", 2, then=lambda x, *parts: t.Unpacked([x], x.shape, x.dtype, "copy", *parts))
def unpack_weight(words: Any, scales: Any, n: int, k: int, dtype: Any = "float32") -> Expr:
    """The weight `(n, k)` that `zellige.kernels.pack_weight` packed. A product with it reads the words."""
    sizes: Any = (*c.shape_of(words), *c.shape_of(scales), n := rules.integer(n), k := rules.integer(k))
    are_constant = all(type(size) is int and size > 0 for size in sizes)
    demand(len(sizes) == 8 and are_constant, "expected constant sizes")
    panels, length, groups = -(-n // 16), sizes[1], sizes[4]
    fits = sizes[:6] == (panels, length, 16, panels, groups, 16) and k in (4 * length, 8 * length)
    demand(fits and k % (32 * groups) == 0 and c.dtype_of(words) == "int32", "it is no packed weight")
    bits = 32 * length // k
    shape = panels, 16, length // 4, 16 // bits, 4, 2
    shifts = c.positions(shape, 3) * c.cast(bits, "int64") + c.positions(shape, 5) * c.cast(16, "int64")
    fields = e.right_shift(c.reshape(c.swap(words, 1, 2), (*shape[:3], 1, 4, 1)), c.like(shifts, words))
    steps = e.bitwise_and(fields, c.like(2**bits - 1, words)) - c.like(2 ** (bits - 1), words)
    factors = c.cast(c.reshape(c.swap(scales, 1, 2), (panels * 16, groups, 1)), "float32")
    whole = c.like(c.reshape(steps, (panels * 16, groups, k // groups)), factors) * factors
    return c.cast(c.window(c.reshape(whole, (panels * 16, k)), 0, 0, n), dtype)
