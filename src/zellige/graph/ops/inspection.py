"""Operators that ask about a tensor without reading its elements."""

from __future__ import annotations

import re
from typing import Any

from zellige import dtypes
from zellige.graph import types
from zellige.graph.arrays import ShapeTuple
from zellige.graph.decisions import undecidable
from zellige.graph.nodes import Call, Expr, PrimValue
from zellige.graph.ops.registry import call, operator
from zellige.graph.ops.rules import tensor
from zellige.graph.types import PrimStructInfo, ShapeStructInfo, StructInfo


def _shape_of_type(x: StructInfo) -> StructInfo:
    return ShapeStructInfo(tensor(x).dims, tensor(x).ndim)


@operator("shape_of", _shape_of_type, run=lambda host, call, environment, x: ShapeTuple(x.shape))
def shape_of(x: Any) -> Call:
    return call("shape_of", x)


def _dtype_size(dtype: str, part: str) -> int:
    """The "bits" of one lane of a dtype, or its "lanes"."""
    vector = re.fullmatch(r"\D+(\d+)(?:x(\d+))?", dtype)
    bits, lanes = (int(vector[1]), int(vector[2] or 1)) if vector else (dtypes.parse(dtype).bits, 1)
    return bits if part == "bits" else lanes


def _dtype_part_type(x: StructInfo, part: str) -> StructInfo:
    tensor(x)
    return PrimStructInfo("int64")


@operator(
    "inspect.dtype_part",
    _dtype_part_type,
    run=lambda host, call, environment, x: _dtype_size(dtypes.parse(x.dtype), call.attrs.part),
)
def dtype_part(x: Any, part: str) -> Expr:
    """`x.dtype.bits` or `x.dtype.lanes`: a number if the dtype is known, else a call."""
    dtype = getattr(x.struct_info, "dtype", "")
    return PrimValue(_dtype_size(dtype, part)) if dtype else call("inspect.dtype_part", x, part=part)


class DTypeOf:
    """What `expr.dtype` gives."""

    def __init__(self, expr: Expr) -> None:
        self._expr = expr

    @property
    def bits(self) -> Expr:
        return dtype_part(self._expr, "bits")

    @property
    def lanes(self) -> Expr:
        return dtype_part(self._expr, "lanes")

    def __str__(self) -> str:
        return getattr(self._expr.struct_info, "dtype", "")

    def __eq__(self, other: object) -> bool:
        return self._name() == (other._name() if isinstance(other, DTypeOf) else types.dtype_name(other))

    def __hash__(self) -> int:
        return hash(self._name())

    def _name(self) -> str:
        if not str(self):
            raise undecidable(f"the dtype of {self._expr}", "declare it in R.Tensor")
        return str(self)
