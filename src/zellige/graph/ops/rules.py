"""What operators' type rules share, and the forms of their attributes.

A rule raises `Mismatch`, to which `registry.infer_call` adds the operator, the types and the source line.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple

from zellige import dtypes
from zellige.graph import dims, types
from zellige.graph.dims import Dim
from zellige.graph.errors import GraphTypeError
from zellige.graph.nodes import Call, Expr, ShapeExpr
from zellige.graph.types import Dims, PrimStructInfo, ShapeStructInfo, StructInfo, TensorStructInfo

AxesOf = Callable[[TensorStructInfo], Iterable[int] | None]


class Mismatch(Exception):
    """Why a rule refuses its operands."""


def demand(condition: object, reason: str) -> None:
    if not condition:
        raise Mismatch(reason)


def tensor(type_: StructInfo) -> TensorStructInfo:
    if not isinstance(type_, TensorStructInfo):
        raise Mismatch(f"expected a tensor, got {type_}")
    return type_


def floating(type_: StructInfo) -> TensorStructInfo:
    x = tensor(type_)
    demand(not x.dtype or types.is_float(x.dtype), f"expected a floating-point tensor, got {x.dtype}")
    return x


def number(type_: StructInfo) -> TensorStructInfo:
    demand(tensor(type_).dtype != "bool", "expected numbers, got bool; convert it with R.astype")
    return tensor(type_)


def index(type_: StructInfo) -> TensorStructInfo:
    x = tensor(type_)
    demand(not x.dtype or "int" in x.dtype, f"the indices must be integers, not {x.dtype}")
    return x


def shape(type_: StructInfo) -> ShapeStructInfo:
    if not isinstance(type_, ShapeStructInfo):
        raise Mismatch(f"expected a shape, got {type_}")
    return type_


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


def misfit(have: Dims | None, want: Dims | None) -> tuple[Dim, Dim] | None:
    """The dimensions that keep `have` from broadcasting to `want`, if any do."""
    pairs = zip(reversed(have or ()), reversed(want or ()), strict=False)
    return next(((a, b) for a, b in pairs if a != 1 and not dims.may_equal(a, b)), None)


def with_axis(shape: Dims, axis: int, *new: Dim) -> Dims:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def axis_of(axis: int, ndim: int) -> int:
    demand(-ndim <= axis < ndim, f"a tensor of rank {ndim} has no axis {axis}")
    return axis % ndim


def axes_of(axes: Iterable[int] | None, ndim: int) -> list[int]:
    """The axes counted from the front, in their order; all of them for None."""
    resolved = list(range(ndim)) if axes is None else [axis_of(axis, ndim) for axis in axes]
    demand(len(set(resolved)) == len(resolved), f"the axes {resolved} repeat")
    return resolved


def prim_dim(type_: StructInfo) -> Dim | None:
    """The value of an integer operand, if its type tells."""
    if not isinstance(type_, PrimStructInfo) or types.is_float(type_.dtype):
        raise Mismatch(f"expected an integer, got {type_}")
    return None if type_.value is None else dims.as_dim(type_.value)


def step(type_: StructInfo) -> int:
    step = prim_dim(type_)
    if not isinstance(step, int) or step == 0:
        raise Mismatch(f"a step must be a constant other than 0, not {step}")
    return step


def count(start: Dim, stop: Dim, step: int) -> Dim:
    return dims.maximum(dims.ceildiv(stop - start if step > 0 else start - stop, abs(step)), 0)


def neutral(reduction: str, dtype: Any) -> Any:
    """The "sum", "max" or "min" of no elements."""
    kind = dtypes.parse(dtype)
    least, most = (-math.inf, math.inf) if kind.is_float else (kind.lowest, kind.highest)
    return {"sum": 0, "max": least, "min": most}[reduction]


def integer(value: Any) -> int:
    dim = dims.as_dim(value)
    if not isinstance(dim, int):
        raise GraphTypeError(f"expected a constant integer, got {dim}")
    return dim


def integer_or_none(value: Any) -> int | None:
    return None if value is None else integer(value)


def integers(value: Any) -> tuple[int, ...] | None:
    """An attribute that may be given as None, one integer or several."""
    if value is None:
        return None
    return tuple(map(integer, value)) if isinstance(value, Iterable) else (integer(value),)


def as_shape(shape: Any) -> Expr:
    if isinstance(shape, Expr):
        return shape
    return ShapeExpr(shape if isinstance(shape, Iterable) else [shape])


class Form(NamedTuple):
    """What a type rule's parameter is, by its annotation. `spell` makes what a call holds of what is given.

    Only an operand has a `check`, which takes its type and gives the rule's argument.
    """

    spell: Callable[[Any], Any] = lambda given: given
    check: Callable[[StructInfo], Any] | None = None


Value = Annotated[Any, Form(check=lambda type_: type_)]
Tensor = Annotated[TensorStructInfo, Form(check=tensor)]
Floats = Annotated[TensorStructInfo, Form(check=floating)]
Indices = Annotated[TensorStructInfo, Form(check=index)]
Shape = Annotated[ShapeStructInfo, Form(as_shape, shape)]
Size = Annotated[Dim, Form(check=prim_dim)]
Axes = Annotated[Any, Form(integers)]
_PLAIN: dict[Any, Any] = {bool: bool, float: float, str: str, int: integer, int | None: integer_or_none}


def form_of(annotation: Any) -> Form:
    plain = Form(_PLAIN[annotation]) if annotation in _PLAIN else Form()
    return getattr(annotation, "__metadata__", [plain])[0]


def only_axis(x: TensorStructInfo) -> Iterable[int] | None:
    """Where None stands for the flattened tensor, it is an axis only in a vector."""
    return [0] if x.ndim == 1 else None


def spell_axes(
    for_none: AxesOf = lambda x: range(x.ndim), *, is_ordered: bool = False, of_result: bool = False
) -> Callable[[Mapping[str, Any], Call], dict[str, Any]]:
    """An `Op.spell_out` that counts `axis` or `axes` from the front of the first operand or the result."""

    def spell_out(attrs: Mapping[str, Any], call: Call) -> dict[str, Any]:
        x, key = (call if of_result else call.args[0]).struct_info, "axes" if "axes" in attrs else "axis"
        if getattr(x, "ndim", -1) <= 0 or (axes := for_none(x) if attrs[key] is None else attrs[key]) is None:
            return {}
        counted = [axis + x.ndim * (axis < 0) for axis in integers(axes) or ()]
        return {key: tuple(counted if is_ordered else sorted(counted))}

    return spell_out
