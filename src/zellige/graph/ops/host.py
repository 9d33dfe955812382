"""Operators that the host runs: conditions, printing, and questions about a tensor's shape or dtype."""

import builtins
import operator as python
import re
from functools import partial
from typing import Any

from zellige import dtypes
from zellige.errors import ExecutionError
from zellige.graph import types
from zellige.graph.arrays import NDArray, ShapeTuple, map_arrays
from zellige.graph.decisions import undecidable
from zellige.graph.nodes import Call, Expr, PrimValue
from zellige.graph.ops import rules
from zellige.graph.ops.registry import call, operator, typed

_RELATIONS = "eq", "ne", "lt", "le", "gt", "ge"
_effect = partial(operator, rule=lambda *values, format: types.VOID, defaults={"format": ""}, is_pure=False)


@typed("null_value", run=lambda host, call, environment: None)
def null_value() -> types.StructInfo:
    return types.OBJECT


@typed("inspect.compare", run=lambda host, call, values, a, b: getattr(python, call.attrs.relation)(a, b))
def compare(a: rules.Value, b: rules.Value, relation: str) -> types.StructInfo:
    """What a script's `if n % 2 == 0` asks, when `n` is symbolic."""
    are_scalars = type(a) is type(b) is types.PrimStructInfo
    rules.demand(relation in _RELATIONS and are_scalars, f"expected two dimensions and one of {_RELATIONS}")
    return types.PrimStructInfo("bool")


def _run_assert(host: Any, call: Call, environment: Any, holds: Any, *values: Any) -> tuple[()]:
    if not holds:
        message = call.attrs.format or "the graph's assertion failed"
        for value in map_arrays(values, lambda array: NDArray(array).numpy()):
            message = message.replace("{}", str(value), 1) if "{}" in message else f"{message} {value}"
        raise ExecutionError(message, call.span)
    return ()


@_effect("assert_op", run=_run_assert)
def assert_op(condition: Any, *values: Any, format: Any = "") -> Call:
    """Stop the graph unless `condition` holds. The values take the places of the `{}` in `format`."""
    shown = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return call("assert_op", condition, *shown, format=getattr(format, "value", format))


def _run_print(host: Any, call: Call, environment: Any, *args: Any) -> tuple[()]:
    template, values = call.attrs.format, map_arrays(args, lambda array: NDArray(array).numpy())
    pieces = template.split("{}")
    if not template or len(pieces) != len(values) + 1:
        builtins.print(*[template] * bool(template), *values)
    else:
        builtins.print("".join(f"{piece}{value}" for piece, value in zip(pieces, (*values, ""), strict=True)))
    return ()


@_effect("print", run=_run_print)
def print(*values: Any, format: Any = "") -> Call:
    """Print the values, each in place of a `{}` of `format`."""
    return call("print", *values, format=getattr(format, "value", format))


@typed("shape_of", run=lambda host, call, environment, x: ShapeTuple(x.shape))
def shape_of(x: rules.Tensor) -> types.StructInfo:
    return types.ShapeStructInfo(x.dims, x.ndim)


def _dtype_size(dtype: str, part: str) -> int:
    """The "bits" of one lane of a dtype, or its "lanes"."""
    vector = re.fullmatch(r"\D+(\d+)(?:x(\d+))?", dtype)
    bits, lanes = (int(vector[1]), int(vector[2] or 1)) if vector else (dtypes.parse(dtype).bits, 1)
    return bits if part == "bits" else lanes


def _dtype_part_type(x: types.StructInfo, part: str) -> types.StructInfo:
    rules.tensor(x)
    return types.PrimStructInfo("int64")


def _run_dtype_part(host: Any, call: Call, environment: Any, x: Any) -> int:
    return _dtype_size(dtypes.parse(x.dtype), call.attrs.part)


@operator("inspect.dtype_part", _dtype_part_type, run=_run_dtype_part)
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
