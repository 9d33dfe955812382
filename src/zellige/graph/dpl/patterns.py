"""Expression patterns. They hash by identity, and one used twice must match the same node twice."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from zellige.graph import dims, types
from zellige.graph.dpl.context import Edge, Explainable, PatternContext
from zellige.graph.errors import GraphTypeError
from zellige.graph.nodes import Expr, Op, Var, as_expr, freeze_attr

__all__ = [
    "AndPattern", "AttrPattern", "CallPattern", "ConstantPattern", "DFPattern", "DataTypePattern",
    "DataflowVarPattern", "ExprPattern", "ExternFuncPattern", "FunctionPattern", "GlobalVarPattern",
    "NotPattern", "OrPattern", "PatternSeq", "PrimArrPattern", "SameShapeConstraint", "ShapePattern",
    "StructInfoPattern", "TupleGetItemPattern", "TuplePattern", "TypePattern", "UnorderedTuplePattern",
    "VarPattern", "WildcardPattern", "dup", "has_attr", "has_dtype", "has_shape", "has_type",
    "is_call_dps_packed", "is_call_packed", "is_call_tir", "is_const", "is_dfv", "is_expr", "is_gv", "is_op",
    "is_shape", "is_tuple", "is_tuple_get_item", "is_var", "make_fused_bias_activation_pattern",
    "only_used_by", "reject", "used_by", "wildcard",
]  # fmt: skip

Values = Mapping[Var, Expr]
_MOST_SHOWN_DEPTH = 4


def _pattern(value: Any) -> DFPattern:
    if not isinstance(value, DFPattern):
        hint = "match one given expression with is_expr(...)" if isinstance(value, Expr) else None
        raise GraphTypeError(f"expected a pattern, got {type(value).__name__}", hint=hint)
    return value


class _Linkable:
    """What edges can join: a pattern or a sequence of them."""

    def used_by(self, other: _Linkable, index: int = -1) -> PatternSeq:
        """`other`'s binding reads this one's variable, as its variable number `index` if that is given."""
        return _link(self, other, index, is_exclusive=False)

    def only_used_by(self, other: _Linkable, index: int = -1) -> PatternSeq:
        """As `used_by`, and no other binding of the block reads it."""
        return _link(self, other, index, is_exclusive=True)

    __xor__, __rshift__ = used_by, only_used_by

    def fork_to(self, *users: _Linkable) -> None:
        for user in users:
            self.used_by(user)


class PatternSeq(_Linkable):
    """Patterns joined by edges, from first to last."""

    def __init__(self, patterns: Iterable[DFPattern], only_use: bool = False) -> None:
        self.patterns = list(map(_pattern, patterns))
        self._links = [(-1, only_use)] * (len(self.patterns) - 1)
        self._record()

    def _record(self) -> None:
        for pair, link in zip(itertools.pairwise(self.patterns), self._links, strict=True):
            PatternContext.record(Edge(*pair, *link))

    def __getitem__(self, index: int) -> DFPattern:
        return self.patterns[index]

    def dup(self) -> PatternSeq:
        """A copy of each pattern and of the edges between neighbours."""
        twin = copy.copy(self)
        twin.patterns = [pattern.dup() for pattern in self.patterns]
        twin._record()
        return twin


def _link(left: Any, right: Any, index: int, is_exclusive: bool) -> PatternSeq:
    a, b = (side if isinstance(side, PatternSeq) else PatternSeq([side]) for side in (left, right))
    PatternContext.record(Edge(a.patterns[-1], b.patterns[0], index, is_exclusive))
    joined = copy.copy(a)
    joined.patterns, joined._links = a.patterns + b.patterns, [*a._links, (index, is_exclusive), *b._links]
    return joined


def _operator(name: str) -> Callable[[DFPattern, DFPattern], CallPattern]:
    return lambda left, right: is_op(f"relax.{name}")(left, right)


class DFPattern(_Linkable, Explainable):
    """The base of all patterns."""

    def match(self, expr: Any, var2val: Values | None = None) -> bool:
        """Whether `expr` matches. With `var2val`, a bound variable stands for its value."""
        return self.extract_matched_expr(expr, var2val) is not None

    def extract_matched_expr(self, expr: Any, var2val: Values | None = None) -> dict[DFPattern, Any] | None:
        """The node that each pattern matched, or None."""
        from zellige.graph.dpl.matcher import Matcher

        return Matcher(var2val or {}).first(self, as_expr(expr))

    def __call__(
        self, *args: DFPattern, varg_default_wildcard: bool = False, add_constraint: bool = True
    ) -> CallPattern:
        call = CallPattern(self, args, varg_default_wildcard)
        for position, arg in enumerate(args if add_constraint else ()):
            arg.used_by(call, position)
        return call

    def __or__(self, other: DFPattern) -> OrPattern:
        return OrPattern(self, other)

    def __and__(self, other: DFPattern) -> AndPattern:
        return AndPattern(self, other)

    def __invert__(self) -> NotPattern:
        return NotPattern(self)

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "subtract", "multiply", "divide"))

    def has_attr(self, attrs: Mapping[str, Any]) -> AttrPattern:
        return AttrPattern(self, attrs)

    def has_dtype(self, dtype: Any) -> DataTypePattern:
        return DataTypePattern(self, dtype)

    def has_shape(self, shape: Iterable[Any]) -> ShapePattern:
        return ShapePattern(self, shape)

    def has_struct_info(self, struct_info: Any) -> StructInfoPattern:
        return StructInfoPattern(self, struct_info)

    def has_type(self, ttype: Any) -> TypePattern:
        return TypePattern(self, ttype)

    has_ty = has_type

    def same_shape_as(self, *others: DFPattern) -> SameShapeConstraint:
        return SameShapeConstraint(self, *others)

    def dup(self) -> DFPattern:
        """A new pattern that shares this one's children, and has no edges."""
        return copy.copy(self)

    def __repr__(self) -> str:
        return _describe(self)


class WildcardPattern(DFPattern):
    pass


class ConstantPattern(DFPattern):
    pass


class VarPattern(DFPattern):
    def __init__(self, name_hint: str = "") -> None:
        self.name = name_hint


class DataflowVarPattern(VarPattern):
    pass


class GlobalVarPattern(DFPattern):
    def __init__(self, pattern: str = "") -> None:
        self.name = pattern


class ExternFuncPattern(DFPattern):
    def __init__(self, global_symbol: str = "") -> None:
        self.global_symbol = global_symbol


class ExprPattern(DFPattern):
    def __init__(self, expr: Any) -> None:
        self.expr = as_expr(expr)


class CallPattern(DFPattern):
    """`args` of None takes any arguments, and `varg_default_wildcard` any further ones."""

    def __init__(self, op: DFPattern, args: Iterable[DFPattern] | None, varg_default_wildcard: bool = False):
        self.op, self.args = _pattern(op), tuple(map(_pattern, args or ()))
        self.varg_default_wildcard = varg_default_wildcard or args is None


class FunctionPattern(DFPattern):
    def __init__(self, params: Iterable[DFPattern] | None, body: DFPattern) -> None:
        self.params, self.body = None if params is None else tuple(map(_pattern, params)), _pattern(body)
        self.arity = None if self.params is None else len(self.params)


class Fields(DFPattern):
    def __init__(self, fields: Iterable[DFPattern]) -> None:
        self.fields = tuple(map(_pattern, fields))

    def __len__(self) -> int:
        return len(self.fields)

    def __bool__(self) -> bool:
        return True


class TuplePattern(Fields):
    def __getitem__(self, index: int | None) -> TupleGetItemPattern:
        if index is not None and not -len(self) <= index < len(self):
            raise IndexError(f"a pattern of {len(self)} fields has no item {index}")
        return TupleGetItemPattern(self, None if index is None else index % len(self))


class UnorderedTuplePattern(Fields):
    pass


class TupleGetItemPattern(DFPattern):
    """An `index` of -1 is any."""

    def __init__(self, tuple_value: DFPattern, index: int | None = None) -> None:
        self.tuple, self.index = _pattern(tuple_value), -1 if index is None else index


class _Pair(DFPattern):
    def __init__(self, left: DFPattern, right: DFPattern) -> None:
        self.left, self.right = _pattern(left), _pattern(right)


class OrPattern(_Pair):
    pass


class AndPattern(_Pair):
    pass


class NotPattern(DFPattern):
    def __init__(self, to_reject: DFPattern) -> None:
        self.reject = _pattern(to_reject)


class DataTypePattern(DFPattern):
    def __init__(self, pattern: DFPattern, dtype: Any) -> None:
        self.pattern, self.dtype = _pattern(pattern), types.dtype_name(dtype)


def _public_dims(shape: Iterable[Any]) -> list[dims.Dim]:
    return [dims.public(dims.as_dim(dim)) for dim in shape]


class ShapePattern(DFPattern):
    def __init__(self, pattern: DFPattern, shape: Iterable[Any]) -> None:
        self.pattern, self.shape = _pattern(pattern), _public_dims(shape)


class PrimArrPattern(DFPattern):
    def __init__(self, shape: Iterable[Any]) -> None:
        self.fields = _public_dims(shape)

    def __getitem__(self, index: int) -> dims.Dim:
        return self.fields[index]


class StructInfoPattern(DFPattern):
    """A value of a subtype. The symbols of `struct_info` bind consistently over the whole match."""

    def __init__(self, pattern: DFPattern, struct_info: Any) -> None:
        self.pattern = _pattern(pattern)
        self.struct_info = self.ty = self.type = types.as_type(struct_info)


TypePattern = StructInfoPattern


class AttrPattern(DFPattern):
    def __init__(self, pattern: DFPattern, attrs: Mapping[str, Any]) -> None:
        self.pattern, self.attrs = _pattern(pattern), {key: freeze_attr(v) for key, v in attrs.items()}


class SameShapeConstraint:
    """In the current context, the patterns must match tensors of provably equal shapes."""

    def __init__(self, *args: DFPattern) -> None:
        self.args = tuple(map(_pattern, args))
        PatternContext.record(self)


is_expr, is_shape, is_tuple_get_item = ExprPattern, PrimArrPattern, TupleGetItemPattern
used_by, only_used_by = _Linkable.used_by, _Linkable.only_used_by


def wildcard() -> WildcardPattern:
    return WildcardPattern()


def is_const() -> ConstantPattern:
    return ConstantPattern()


def is_var(name: str = "") -> VarPattern:
    return VarPattern(name)


def is_dfv(name: str = "") -> DataflowVarPattern:
    return DataflowVarPattern(name)


def is_gv(name: str = "") -> GlobalVarPattern:
    """A function of the module whose name contains `name`."""
    return GlobalVarPattern(name)


def is_op(op_name: str) -> ExprPattern:
    return ExprPattern(Op.get(op_name))


def is_tuple(fields: Iterable[DFPattern], unordered: bool = False) -> Any:
    return (UnorderedTuplePattern if unordered else TuplePattern)(fields)


def _destination_passing(op: str, callee: DFPattern, args: Any, *extra: DFPattern) -> CallPattern:
    inputs = wildcard() if args is None else args if isinstance(args, DFPattern) else TuplePattern(args)
    return CallPattern(is_op(op), (callee, inputs, *extra), varg_default_wildcard=True)


def is_call_tir(func_name: str, args: Any = None, tir_vars: DFPattern | None = None) -> CallPattern:
    return _destination_passing("relax.call_tir", is_gv(func_name), args, *[tir_vars] if tir_vars else ())


def is_call_dps_packed(func_name: str, args: Any = None) -> CallPattern:
    return _destination_passing("relax.call_dps_packed", ExternFuncPattern(func_name), args)


def is_call_packed(func_name: str, args: Iterable[DFPattern] | None = None) -> CallPattern:
    return ExternFuncPattern(func_name)(*args or (), varg_default_wildcard=args is None)


def reject(pattern: DFPattern) -> NotPattern:
    return NotPattern(pattern)


def has_attr(attrs: Mapping[str, Any], pattern: DFPattern | None = None) -> AttrPattern:
    return AttrPattern(pattern or wildcard(), attrs)


def has_dtype(dtype: Any, pattern: DFPattern | None = None) -> DataTypePattern:
    return DataTypePattern(pattern or wildcard(), dtype)


def has_shape(shape: Iterable[Any], pattern: DFPattern | None = None) -> ShapePattern:
    return ShapePattern(pattern or wildcard(), shape)


def has_type(ttype: Any, pattern: DFPattern | None = None) -> TypePattern:
    return TypePattern(pattern or wildcard(), ttype)


def dup(*patterns: Any) -> tuple[Any, ...]:
    return tuple(pattern.dup() for pattern in patterns)


def make_fused_bias_activation_pattern(
    op_name: str, with_bias: bool = False, activation: str | None = None
) -> CallPattern:
    """`activation(op(a, b) + bias)`."""
    pattern = is_op(op_name)(wildcard(), wildcard())
    if with_bias:
        pattern += wildcard()
    return is_op(activation)(pattern) if activation else pattern


def _describe(pattern: Any, depth: int = 0) -> str:
    """A pattern as short text, in which `*` is a wildcard."""

    def each(patterns: Iterable[Any]) -> str:
        return ", ".join(_describe(inner, depth + 1) for inner in patterns)

    if depth > _MOST_SHOWN_DEPTH:
        return "..."
    inner = _describe(pattern.pattern, depth) if hasattr(pattern, "pattern") else ""
    match pattern:
        case WildcardPattern():
            return "*"
        case ConstantPattern():
            return "is_const()"
        case VarPattern() | GlobalVarPattern():
            kind = {GlobalVarPattern: "gv", DataflowVarPattern: "dfv"}.get(type(pattern), "var")
            return f"is_{kind}({repr(pattern.name) * bool(pattern.name)})"
        case ExternFuncPattern():
            return f"ExternFunc({pattern.global_symbol!r})"
        case ExprPattern():
            return str(pattern.expr)
        case CallPattern():
            more = ", ..." * pattern.varg_default_wildcard
            return f"{_describe(pattern.op, depth)}({each(pattern.args)}{more})"
        case FunctionPattern():
            return f"function({each(pattern.params or ())}): {each([pattern.body])}"
        case TuplePattern():
            return f"({each(pattern.fields)})"
        case UnorderedTuplePattern():
            return f"{{{each(pattern.fields)}}}"
        case TupleGetItemPattern():
            return f"{each([pattern.tuple])}[{'*' if pattern.index < 0 else pattern.index}]"
        case OrPattern() | AndPattern():
            sign = "|" if isinstance(pattern, OrPattern) else "&"
            return f"({each([pattern.left])} {sign} {each([pattern.right])})"
        case NotPattern():
            return f"~{each([pattern.reject])}"
        case PrimArrPattern():
            return f"is_shape({pattern.fields})"
        case DataTypePattern():
            return f"{inner}.has_dtype({pattern.dtype!r})"
        case ShapePattern():
            return f"{inner}.has_shape({pattern.shape})"
        case StructInfoPattern():
            return f"{inner}.has_struct_info({pattern.struct_info})"
        case AttrPattern():
            return f"{inner}.has_attr({pattern.attrs})"
    return inner
