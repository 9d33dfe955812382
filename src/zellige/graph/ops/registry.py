"""How operators are declared, and what their type rules share.

A rule takes the operands' types and the attributes as keywords, and returns the result's type or
raises `Mismatch`. `infer_call` adds the operator, the types and the source line to the message.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from zellige.graph import dims, types
from zellige.graph.dims import Dim
from zellige.graph.errors import GraphTypeError
from zellige.graph.nodes import Call, Op, type_of
from zellige.graph.types import (
    OBJECT,
    Dims,
    FuncStructInfo,
    PrimStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)

Rule = TypeVar("Rule", bound=Callable[..., StructInfo])
_WITHOUT_DEFAULTS = ("bias", "declared", "masked_is_nan")
"""Parameters of rules that are no attributes, or that a call has only where they are set."""


class Mismatch(Exception):
    """Why a rule refuses its operands."""


def rule(*names: str, is_pure: bool = True) -> Callable[[Rule], Rule]:
    """Declare the operators `relax.<name>`, which have the decorated type rule."""

    def declare(function: Rule) -> Rule:
        optional = (p for p in inspect.signature(function).parameters.values() if p.default is not p.empty)
        defaults = {p.name: p.default for p in optional if p.name not in _WITHOUT_DEFAULTS}
        for name in names:
            Op.registry[f"relax.{name}"] = op = Op(f"relax.{name}", function, is_pure)
            op.defaults = defaults
        return function

    return declare


def call(name: str, /, *args: Any, **attrs: Any) -> Call:
    return Call(Op.registry[f"relax.{name}"], args, attrs)


def op_name(expr: Any) -> str | None:
    """The operator that `expr` calls, without the prefix `relax.`; None for anything else."""
    return expr.op.name.removeprefix("relax.") if type(expr) is Call and type(expr.op) is Op else None


def _call_function(callee: StructInfo, args: Sequence[StructInfo]) -> StructInfo:
    if not isinstance(callee, FuncStructInfo):
        if callee != OBJECT:
            raise Mismatch(f"the callee is {callee}, not a function")
        return OBJECT
    if callee.params is None:
        return callee.ret
    if len(args) != len(callee.params):
        raise Mismatch(f"it takes {len(callee.params)} arguments")
    pairs: list[tuple[Dim, Dim]] = []
    for position, (found, wanted) in enumerate(zip(args, callee.params, strict=True)):
        if types.equations(found, wanted, pairs) is False:
            raise Mismatch(f"argument {position} must be {wanted}")
    known: dict[dims.Symbol, Dim] = {}
    dims.solve(pairs, known)
    for wanted, found in pairs:
        if dims.compare(dims.substitute(wanted, known), found) is False:
            raise Mismatch(f"the dimension {wanted} is {dims.substitute(wanted, known)}, not {found}")
    return types.substitute(types.keep_only(callee.ret, known), known)


@functools.lru_cache(maxsize=4096)
def _remembered(rule: Callable[..., StructInfo], /, *args: StructInfo, **attrs: Any) -> StructInfo:
    return rule(*args, **attrs)


def infer_call(node: Call) -> StructInfo:
    op, args = node.op, [type_of(arg) for arg in node.args]
    try:
        if type(op) is not Op:
            return declared_type(node.sinfo_args) if node.sinfo_args else _call_function(type_of(op), args)
        if op.rule is None:
            raise Mismatch("it has no type rule")
        attrs = {**node.attrs, "declared": node.sinfo_args} if node.sinfo_args else node.attrs
        try:
            if dims.is_collecting_assumptions():
                return op.rule(*args, **attrs)
            return _remembered(op.rule, *args, **attrs)
        except TypeError as error:
            if not isinstance(error, GraphTypeError):
                _check_signature(op.rule, args, attrs)
            raise
    except (Mismatch, GraphTypeError) as error:
        name = f"R.{op_name(node)}" if type(op) is Op else getattr(op, "name_hint", "call")
        described = [*map(str, args), *(f"{key}={value!r}" for key, value in node.attrs.items())]
        raise GraphTypeError(
            f"{name}: {getattr(error, 'message', error)}",
            node.span,
            notes=[f"given {', '.join(described)}"],
        ) from None


def _check_signature(function: Callable[..., Any], args: Sequence[Any], attrs: Any) -> None:
    try:
        inspect.signature(function).bind(*args, **attrs)
    except TypeError as error:
        raise Mismatch(str(error)) from None


def declared_type(declared: Sequence[StructInfo]) -> StructInfo:
    return OBJECT if not declared else declared[0] if len(declared) == 1 else TupleStructInfo(declared)


def tensor(type_: StructInfo) -> TensorStructInfo:
    if not isinstance(type_, TensorStructInfo):
        raise Mismatch(f"expected a tensor, got {type_}")
    return type_


def floating(type_: StructInfo) -> TensorStructInfo:
    x = tensor(type_)
    if x.dtype and not types.is_float(x.dtype):
        raise Mismatch(f"expected a floating-point tensor, got {x.dtype}")
    return x


def shaped(shape: Iterable[Dim] | None, dtype: str, ndim: int = -1) -> TensorStructInfo:
    """A tensor type. `ndim` counts only when the shape is unknown."""
    return TensorStructInfo(shape, dtype, ndim=max(ndim, -1) if shape is None else -1)


def common_dtype(*operands: TensorStructInfo) -> str:
    known = {x.dtype for x in operands}
    if len(known - {""}) > 1:
        raise Mismatch(f"the dtypes {' and '.join(sorted(known - {''}))} differ; convert one with R.astype")
    return "" if "" in known else operands[0].dtype


def require_equal(a: Dim, b: Dim, what: str) -> None:
    if not dims.may_equal(a, b):
        raise Mismatch(f"{what} differ: {a} and {b}")


def broadcast(a: Dims, b: Dims) -> Dims | None:
    """NumPy's broadcast shape; None when it depends on which of two symbolic dimensions is 1.

    A build takes such dimensions to be equal, and checks that at run time.
    """
    if a == b:
        return a
    rank = max(len(a), len(b))
    result = []
    for x, y in zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True):
        if x == y or y == 1 or x == 1:
            result.append(y if x == 1 else x)
        elif all(dims.compare(*pair) is False for pair in ((x, y), (x, 1), (y, 1))):
            raise Mismatch(f"the dimensions {x} and {y} do not broadcast")
        elif (isinstance(x, int) or isinstance(y, int)) and dims.may_equal(x, y):
            result.append(x if isinstance(x, int) else y)
        elif dims.is_collecting_assumptions() and dims.may_equal(x, y):
            result.append(min(x, y, key=lambda dim: dims.unwrap(dim).size))
        else:
            return None
    return tuple(result)


def axis_of(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise Mismatch(f"a tensor of rank {ndim} has no axis {axis}")
    return axis % ndim


def axes_of(axes: Iterable[int] | None, ndim: int) -> list[int]:
    """The axes counted from the front, in their order; all of them for None."""
    resolved = list(range(ndim)) if axes is None else [axis_of(axis, ndim) for axis in axes]
    if len(set(resolved)) != len(resolved):
        raise Mismatch(f"the axes {resolved} repeat")
    return resolved


def integer(value: Any) -> int:
    dim = dims.as_dim(value)
    if not isinstance(dim, int):
        raise GraphTypeError(f"expected a constant integer, got {dim}")
    return dim


def integers(value: Any) -> tuple[int, ...] | None:
    """An attribute that may be given as None, one integer or several."""
    if value is None:
        return None
    return tuple(map(integer, value)) if isinstance(value, Iterable) else (integer(value),)


def prim_dim(type_: StructInfo) -> Dim | None:
    """The value of an integer operand, if its type tells."""
    if not isinstance(type_, PrimStructInfo) or types.is_float(type_.dtype):
        raise Mismatch(f"expected an integer, got {type_}")
    return None if type_.value is None else dims.as_dim(type_.value)
