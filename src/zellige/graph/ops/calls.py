"""Calls that leave the graph: to kernels and to registered Python functions."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from zellige import dtypes
from zellige.graph import types
from zellige.graph.decisions import undecidable
from zellige.graph.errors import GraphTypeError, user_span
from zellige.graph.nodes import Call, Expr, ExternFunc, Op, PrimValue, Tuple, as_expr
from zellige.graph.ops.registry import Mismatch, call, declared_type, rule, shaped, tensor
from zellige.graph.ops.shapes import as_shape
from zellige.graph.types import VOID, PrimStructInfo, ShapeStructInfo, StructInfo, TupleStructInfo

__all__ = ["call_dps_packed", "call_packed", "call_pure_packed", "call_tir", "print"]

EXTERNAL_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register_func(name: Any, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """Make a Python function callable from graphs under `name`. Also a decorator."""

    def register(function: Callable[..., Any], key: str = name) -> Callable[..., Any]:
        if key in EXTERNAL_FUNCTIONS and not override:
            raise GraphTypeError(f"a function named {key!r} is registered already", hint="pass override=True")
        EXTERNAL_FUNCTIONS[key] = function
        return function

    if callable(name):
        return register(name, name.__name__)
    return register if f is None else register(f)


def _callee(func: Any) -> Expr:
    return ExternFunc(func) if isinstance(func, str) else as_expr(func)


def _declared(annotation: Any) -> list[StructInfo]:
    if annotation is None:
        return []
    return (
        [types.as_type(each) for each in annotation] if isinstance(annotation, list | tuple) else [annotation]
    )


def _destination_passing(name: str, func: Any, args: Any, result: Any, *extra: Expr) -> Call:
    if result is None:
        raise GraphTypeError(f"R.{name} needs the type of its result", user_span())
    inputs = as_expr(args)
    if not isinstance(inputs, Tuple):
        inputs = Tuple(inputs if isinstance(inputs.struct_info, TupleStructInfo) else [inputs])
    operands = (_callee(func), inputs, *extra)
    return Call(Op.get(f"relax.{name}"), operands, None, [declared_type(_declared(result))])


def call_tir(
    gvar: Any, args: Any, out_sinfo: Any = None, tir_vars: Any = None, *, out_ty: Any = None
) -> Call:
    """Call a kernel, whose parameters are `args`, then the results, then `tir_vars`.

    `gvar` is a `T.prim_func`, or names one in the module. A list of result types gives a tuple.
    """
    extra = () if tir_vars is None else (as_shape(tir_vars),)
    return _destination_passing("call_tir", gvar, args, out_sinfo or out_ty, *extra)


def call_dps_packed(func: Any, args: Any, out_sinfo: Any = None, *, out_ty: Any = None) -> Call:
    """Call a registered function with `args` and then the results, which it fills."""
    return _destination_passing("call_dps_packed", func, args, out_sinfo or out_ty)


@rule("call_tir", "call_dps_packed")
def _allocating(func: StructInfo, args: StructInfo, *sizes: StructInfo, declared: Any) -> StructInfo:
    result = declared_type(declared)
    for each in result.fields if isinstance(result, TupleStructInfo) else [result]:
        if tensor(each).dims is None:
            raise Mismatch(f"the result {each} needs a shape, to be allocated")
    return result


def call_packed(func: Any, *args: Any, sinfo_args: Any = None, ty_args: Any = None) -> Call:
    """Call a registered function, which may have side effects."""
    return Call(_callee(func), args, None, _declared(sinfo_args or ty_args))


def call_pure_packed(func: Any, *args: Any, sinfo_args: Any = None, ty_args: Any = None) -> Call:
    return Call(
        Op.get("relax.call_pure_packed"), (_callee(func), *args), None, _declared(sinfo_args or ty_args)
    )


@rule("call_pure_packed")
def _call_pure_packed(*args: StructInfo, declared: Any = ()) -> StructInfo:
    return declared_type(declared)


def print(*values: Any, format: Any = "") -> Call:
    """Print the values, each in place of a `{}` of `format`."""
    return call("print", *values, format=getattr(format, "value", format))


@rule("print", is_pure=False)
def _print(*values: StructInfo, format: str = "") -> StructInfo:
    return VOID


def view(data: Any, shape: Any = None, relative_byte_offset: Any = 0, dtype: Any = None) -> Call:
    """`R.memory.view`: it has a type, so that rules can produce it, but cannot be built."""
    target = Tuple(()) if shape is None else as_shape(shape)
    return call("memory.view", data, target, relative_byte_offset, dtype=types.dtype_name(dtype) or "void")


@rule("memory.view")
def _view(data: StructInfo, shape: StructInfo, offset: StructInfo, dtype: str = "void") -> StructInfo:
    like = shape if isinstance(shape, ShapeStructInfo) else tensor(data)
    return shaped(like.dims, types.dtype_name(dtype) or tensor(data).dtype, like.ndim)


def dtype_size(dtype: str, part: str) -> int:
    """The "bits" of one lane of a dtype, or its "lanes"."""
    vector = re.fullmatch(r"\D+(\d+)(?:x(\d+))?", dtype)
    bits, lanes = (int(vector[1]), int(vector[2] or 1)) if vector else (dtypes.parse(dtype).bits, 1)
    return bits if part == "bits" else lanes


def dtype_part(x: Any, part: str) -> Expr:
    """`x.dtype.bits` or `x.dtype.lanes`: a number if the dtype is known, else a call."""
    dtype = getattr(x.struct_info, "dtype", "")
    return PrimValue(dtype_size(dtype, part)) if dtype else call("inspect.dtype_part", x, part=part)


@rule("inspect.dtype_part")
def _dtype_part(x: StructInfo, part: str) -> StructInfo:
    tensor(x)
    return PrimStructInfo("int64")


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
