"""`R`: annotations, statements and operators. Script text can reach only the names in `__all__`."""

# ruff: noqa: F403

from __future__ import annotations

import builtins
import sys
import typing
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from zellige.graph import nodes, types
from zellige.graph.errors import ScriptError
from zellige.graph.nodes import ExternFunc, ShapeExpr, TupleGetItem, const
from zellige.graph.ops.registry import offer_in
from zellige.graph.script import definitions
from zellige.graph.script.evaluator import Namespace, read_dim

if typing.TYPE_CHECKING:
    from zellige.graph.ops import *

__all__ = [
    "Any", "Callable", "ExternFunc", "Object", "Prim", "Shape", "ShapeExpr", "Tensor", "Tuple",
    "TupleGetItem", "const", "dataflow", "dtype", "func_attr", "function", "global_var", "inspect", "kernel",
    "match_cast", "memory", "output", "prim_value", "rewriter", "shape", "str", "tuple",
]  # fmt: skip

_Any = typing.Any
_F = typing.TypeVar("_F")

memory, inspect = Namespace("R.memory"), Namespace("R.inspect")
offer_in(globals())
offer_in(vars(memory), "memory")
offer_in(vars(inspect), "inspect")


def _annotation(make: _F) -> _F:
    make.makes_a_type = True  # type: ignore[attr-defined]
    return make


def _dims(shape: _Any) -> _Any:
    return shape if shape is None or isinstance(shape, nodes.Expr) else [read_dim(dim) for dim in shape]


@_annotation
def Tensor(shape: _Any = None, dtype: _Any = None, vdevice: None = None, ndim: int = -1) -> _Any:
    """A tensor type. A dimension given as a string names or uses the function's symbols."""
    if isinstance(shape, builtins.str) and dtype is None:
        shape, dtype = None, shape
    if not isinstance(ndim, int):
        raise ScriptError(f"R.Tensor: ndim is an integer, not {ndim!r}")
    if isinstance(shape, builtins.str) or not (shape is None or isinstance(shape, Iterable)):
        raise ScriptError(f"R.Tensor: a shape is a tuple or a list, not {shape!r}")
    return types.TensorStructInfo(_dims(shape), dtype, ndim=ndim)


@_annotation
def Shape(values: _Any = None, ndim: int = -1) -> _Any:
    return types.ShapeStructInfo(_dims(values), ndim)


@_annotation
def Prim(dtype: _Any = None, value: _Any = None) -> _Any:
    return types.PrimStructInfo(dtype, None if value is None else read_dim(value))


@_annotation  # type: ignore[no-redef]
def Tuple(*fields: _Any) -> _Any:
    is_listed = len(fields) == 1 and isinstance(fields[0], list | builtins.tuple)
    return types.TupleStructInfo(fields[0] if is_listed else fields)


@_annotation  # type: ignore[no-redef]
def Callable(params: _Any = None, ret: _Any = None, purity: bool = True) -> _Any:
    is_listed = params is None or isinstance(params, list | builtins.tuple)
    return types.FuncStructInfo(params if is_listed else [params], ret, purity)


@_annotation
def Object() -> _Any:
    return types.OBJECT


Any = Object  # type: ignore[assignment, misc]


def shape(value: Iterable[_Any]) -> ShapeExpr:
    return ShapeExpr(_dims(value))


def prim_value(value: _Any) -> _Any:
    return value if isinstance(getattr(value, "ty", None), types.PrimStructInfo) else nodes.PrimValue(value)


def dtype(value: _Any) -> nodes.DataTypeImm:
    return nodes.DataTypeImm(types.dtype_name(value))


def tuple(*fields: _Any) -> nodes.Tuple:
    return nodes.Tuple(fields)


def str(value: builtins.str) -> nodes.StringImm:
    return nodes.StringImm(value)


def global_var(name: builtins.str) -> nodes.GlobalVar:
    """A function of the module that this function will be put in."""
    return nodes.GlobalVar(builtins.str(name))


def kernel(name: builtins.str, digest: builtins.str = "", *, member: builtins.str = "") -> nodes.PrimFunc:
    """A tile kernel by name. Text cannot hold one: `from_source` and `load` take it in `kernels`.

    `member` is its name in a module, where that is no identifier.
    """
    return nodes.PrimFunc(builtins.str(name), builtins.str(digest))


class Cast(NamedTuple):
    value: nodes.Expr
    struct_info: types.StructInfo


def match_cast(value: _Any, struct_info: _Any) -> Cast:
    """`v = R.match_cast(x, type)` checks `x` at run time, and defines the new symbols of `type`."""
    return Cast(nodes.as_expr(value), types.as_type(struct_info))


def dataflow() -> _Any:
    raise ScriptError("R.dataflow() belongs in a `with` statement of an @R.function")


def output(*variables: _Any) -> None:
    raise ScriptError("R.output belongs at the end of a `with R.dataflow()` block")


def func_attr(attrs: Mapping[builtins.str, _Any]) -> None:
    raise ScriptError("R.func_attr belongs in the body of an @R.function, as a statement")


def function(f: _Any = None, pure: bool = True, private: bool = False, **options: _Any) -> _Any:
    """Read the source of a Python function as a graph function. Its body is never run."""
    return definitions.decorated_function(f, sys._getframe(1), {"pure": pure, "private": private, **options})


def rewriter(rules: _Any) -> _Any:
    """Make a rewriter from a class or a module that has the functions `pattern` and `replacement`."""
    from zellige.graph.rewrite.rules import PatternMatchingRewriter

    module = definitions.decorated_module(rules) if isinstance(rules, type) else rules
    return PatternMatchingRewriter.from_module(module)
