"""Patterns as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zellige.graph.dpl import patterns as p

_MOST_SHOWN_DEPTH = 4


def describe(pattern: Any, depth: int = 0) -> str:
    """A pattern as short text, in which `*` is a wildcard."""

    def each(patterns: Sequence[Any]) -> str:
        return ", ".join(describe(inner, depth + 1) for inner in patterns)

    if depth > _MOST_SHOWN_DEPTH:
        return "..."
    inner = describe(pattern.pattern, depth) if hasattr(pattern, "pattern") else ""
    match pattern:
        case p.WildcardPattern():
            return "*"
        case p.ConstantPattern():
            return "is_const()"
        case p.VarPattern() | p.GlobalVarPattern():
            kind = {p.GlobalVarPattern: "gv", p.DataflowVarPattern: "dfv"}.get(type(pattern), "var")
            return f"is_{kind}({repr(pattern.name) * bool(pattern.name)})"
        case p.ExternFuncPattern():
            return f"ExternFunc({pattern.global_symbol!r})"
        case p.ExprPattern():
            return str(pattern.expr)
        case p.CallPattern():
            more = ", ..." * pattern.varg_default_wildcard
            return f"{describe(pattern.op, depth)}({each(pattern.args)}{more})"
        case p.FunctionPattern():
            return f"function({each(pattern.params or ())}): {each([pattern.body])}"
        case p.TuplePattern():
            return f"({each(pattern.fields)})"
        case p.UnorderedTuplePattern():
            return f"{{{each(pattern.fields)}}}"
        case p.TupleGetItemPattern():
            return f"{each([pattern.tuple])}[{'*' if pattern.index < 0 else pattern.index}]"
        case p.OrPattern() | p.AndPattern():
            sign = "|" if isinstance(pattern, p.OrPattern) else "&"
            return f"({each([pattern.left])} {sign} {each([pattern.right])})"
        case p.NotPattern():
            return f"~{each([pattern.reject])}"
        case p.PrimArrPattern():
            return f"is_shape({pattern.fields})"
        case p.DataTypePattern():
            return f"{inner}.has_dtype({pattern.dtype!r})"
        case p.ShapePattern():
            return f"{inner}.has_shape({pattern.shape})"
        case p.StructInfoPattern():
            return f"{inner}.has_struct_info({pattern.struct_info})"
        case p.AttrPattern():
            return f"{inner}.has_attr({pattern.attrs})"
    return inner
