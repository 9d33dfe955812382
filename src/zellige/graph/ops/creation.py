"""Operators that make tensors, or fill a part of one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zellige.graph import types
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call, Expr, PrimValue, const
from zellige.graph.ops import elementwise, rules
from zellige.graph.ops.deferred import t
from zellige.graph.ops.registry import call, operator
from zellige.graph.ops.rules import demand, shaped, tensor
from zellige.graph.types import StructInfo


def _filled_type(shape: StructInfo, dtype: str) -> StructInfo:
    return shaped(rules.shape(shape).dims, dtype, rules.shape(shape).ndim)


def _filler(name: str, value: int) -> Callable[..., Call]:
    def make_call(shape: Any, dtype: Any) -> Call:
        return call(name, rules.as_shape(shape), dtype=types.dtype_name(dtype))

    def lower(call: Call, shape: Sequence[Dim]) -> t.Tensor:
        return t.literal(value, shape, call.attrs.dtype)

    return operator(name, _filled_type, lambda shape, dtype: np.full(shape, float(value)), lower)(make_call)


zeros, ones = _filler("zeros", 0), _filler("ones", 1)


def _full_type(shape: StructInfo, value: StructInfo, dtype: str = "void") -> StructInfo:
    demand(tensor(value).ndim <= 0, "the fill value must be a tensor of rank 0")
    return _filled_type(shape, types.dtype_name(dtype) or tensor(value).dtype)


def _lower_full(call: Call, shape: Sequence[Dim], value: t.Tensor) -> t.Tensor:
    return t.broadcast(t.cast(value, call.struct_info.dtype), shape)


@operator("full", _full_type, reference=lambda shape, value, dtype: np.full(shape, value), lower=_lower_full)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Call:
    value = fill_value if isinstance(fill_value, Expr) else const(fill_value, dtype)
    return call("full", rules.as_shape(shape), value, dtype=types.dtype_name(dtype) or "void")


def _arange_type(start: StructInfo, end: StructInfo, step: StructInfo, dtype: str = "int64") -> StructInfo:
    first, last = rules.prim_dim(start), rules.prim_dim(end)
    shape = None if first is None or last is None else [rules.count(first, last, rules.step(step))]
    return shaped(shape, dtype, 1)


def _lower_arange(call: Call, start: Dim, end: Dim, step: int) -> t.Tensor:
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


def _triangle_type(x: StructInfo, k: StructInfo) -> StructInfo:
    rules.prim_dim(k)
    demand(tensor(x).ndim not in (0, 1), "expected at least two axes")
    return x


def before(shape: Sequence[Dim], weights: dict[int, int], limit: Dim) -> t.Tensor:
    return t.Before((), tuple(shape), "bool", tuple(weights.get(a, 0) for a in range(len(shape))), limit)


def triangle(x: t.Tensor, k: Dim, is_lower: bool, filler: Any = 0) -> t.Tensor:
    sign = 1 if is_lower else -1
    is_kept = before(x.shape, {x.rank - 1: sign, x.rank - 2: -sign}, sign * k + 1)
    return t.apply("where", is_kept, x, elementwise.number_like(filler, x), dtype=x.dtype)


@operator("tril", _triangle_type, reference=np.tril, lower=lambda call, x, k: triangle(x, k, True))
def tril(x: Any, k: Any = 0) -> Call:
    return call("tril", x, k)


@operator("triu", _triangle_type, reference=np.triu, lower=lambda call, x, k: triangle(x, k, False))
def triu(x: Any, k: Any = 0) -> Call:
    return call("triu", x, k)
