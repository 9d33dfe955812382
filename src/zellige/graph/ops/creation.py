"""Operators that make tensors, or fill a part of one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from zellige.graph import types
from zellige.graph.nodes import Call, Expr, PrimValue, const
from zellige.graph.ops import rules
from zellige.graph.ops.deferred import t
from zellige.graph.ops.registry import call, operator, typed
from zellige.graph.types import StructInfo


def _filled_type(shape: rules.Shape, dtype: Any) -> StructInfo:
    return rules.shaped(shape.dims, dtype, shape.ndim)


def _filler(name: str, value: int) -> Callable[..., Call]:
    def lower(call: Call, shape: types.Dims) -> t.Tensor:
        return t.literal(value, shape, call.struct_info.dtype)

    return typed(name, lambda shape, dtype: np.full(shape, float(value)), lower)(_filled_type)


zeros, ones = _filler("zeros", 0), _filler("ones", 1)


def _full_type(shape: StructInfo, value: Any, dtype: str = "void") -> StructInfo:
    rules.demand(rules.tensor(value).ndim <= 0, "the fill value must be a tensor of rank 0")
    return _filled_type(rules.shape(shape), types.dtype_name(dtype) or value.dtype)


def _lower_full(call: Call, shape: types.Dims, value: t.Tensor) -> t.Tensor:
    return t.broadcast(t.cast(value, call.struct_info.dtype), shape)


@operator("full", _full_type, reference=lambda shape, value, dtype: np.full(shape, value), lower=_lower_full)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Call:
    value = fill_value if isinstance(fill_value, Expr) else const(fill_value, dtype)
    return call("full", rules.as_shape(shape), value, dtype=types.dtype_name(dtype) or "void")


def _arange_type(start: StructInfo, end: StructInfo, step: StructInfo, dtype: str = "int64") -> StructInfo:
    first, last = rules.prim_dim(start), rules.prim_dim(end)
    shape = None if first is None or last is None else [rules.count(first, last, rules.step(step))]
    return rules.shaped(shape, dtype, 1)


def _lower_arange(call: Call, start: Any, end: Any, step: int) -> t.Tensor:
    return t.Position((), call.struct_info.dims, call.struct_info.dtype, (step,), start)


@operator("arange", _arange_type, reference=lambda *limits, dtype: np.arange(*limits), lower=_lower_arange)
def arange(start: Any, end: Any = None, step: Any = 1, dtype: Any = None) -> Call:
    given = (0, start, step) if end is None else (start, end, step)
    limits: list[Any] = [limit.value if isinstance(limit, PrimValue) else limit for limit in given]
    if any(isinstance(limit, float) for limit in limits):
        # The length is no function of the operands' types, so count with integers and scale.
        name, (first, last, stride) = types.dtype_name(dtype) or "float32", limits
        counted = arange(0, max(math.ceil((last - first) / stride), 0), 1, "float64")
        return (counted * const(stride, "float64") + const(first, "float64")).astype(name)
    return call("arange", *limits, dtype=types.dtype_name(dtype) or "int64")


def _triangle_type(x: rules.Tensor, k: rules.Size = 0) -> StructInfo:
    rules.demand(x.ndim not in (0, 1), "expected at least two axes")
    return x


def triangle(x: t.Tensor, k: Any, is_lower: bool, filler: Any = 0) -> t.Tensor:
    sign = 1 if is_lower else -1
    return t.apply("where", t.before(x.shape, {x.rank - 1: sign, x.rank - 2: -sign}, sign * k + 1), x, filler)


tril = typed("tril", np.tril, lambda call, x, k: triangle(x, k, True))(_triangle_type)
triu = typed("triu", np.triu, lambda call, x, k: triangle(x, k, False))(_triangle_type)
