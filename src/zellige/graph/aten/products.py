"""Converters of matrix products."""

from __future__ import annotations

from typing import Any

from zellige.graph import ops as R
from zellige.graph import types
from zellige.graph.aten.conversions import Output, cast, converts, dtype_of, require, shape_of, swap
from zellige.graph.nodes import Expr
from zellige.graph.ops.experts import grouped_sums


def require_matrix_dtype(target: Output) -> None:
    require(target.dtype in types.MATRIX_DTYPES, f"it multiplies {target.dtype} matrices")


@converts("mm", "bmm", "mv", "dot")
def _matmul(target: Output, a: Expr, b: Expr) -> Expr:
    require_matrix_dtype(target)
    return R.matmul(a, b)


@converts("addmm", "baddbmm", "addmv")
def _add_matmul(target: Output, added: Expr, a: Expr, b: Expr, beta: Any = 1, alpha: Any = 1) -> Expr:
    product = _matmul(target, a, b)
    if alpha == 1 and beta == 1:
        return product + added
    scaled = R.matmul(a, b, "float32") * cast(alpha, "float32")
    return scaled if beta == 0 else scaled + cast(added, "float32") * cast(beta, "float32")


@converts("_grouped_mm")
def _grouped(
    target: Output, x: Expr, weights: Expr, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Expr:
    require(bias is None and dtype_of(x) == target.dtype, "it has a bias, or another dtype than its operands")
    if offs is None:
        return _matmul(target, x, weights)
    if len(shape_of(x)) == len(shape_of(weights)) == 2:
        return grouped_sums(swap(x, 0, 1), weights, offs)
    require((len(shape_of(x)), len(shape_of(weights))) == (2, 3), "its groups are not of rows")
    return R.grouped_matmul(x, weights, offs)


@converts("linear")
def linear(target: Output, input: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    product = _matmul(target, input, swap(weight, 0, -1))
    return product if bias is None else product + bias
