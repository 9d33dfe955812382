"""Patterns written as example functions, for `@R.rewriter`."""

from __future__ import annotations

from typing import Any

from zellige.graph import nodes, types
from zellige.graph.dims import Dim, Symbolic
from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.matcher import Checked
from zellige.graph.equality import attr_key
from zellige.graph.errors import GraphTypeError
from zellige.graph.nodes import Call, Expr, Function, Var
from zellige.graph.ops.registry import op_name

Equations = list[tuple[Dim, Dim]]


def _resolved_attrs(attrs: Any, call: Call) -> dict[str, Any]:
    """`attrs` with negative axes and defaults spelt out, for the operands of `call`."""
    spell_out = getattr(call.op, "spell_out", None)
    return {**attrs, **(spell_out(attrs, call) if spell_out else {})}


def _same_attr(wanted: Any, found: Any, equations: Equations) -> bool:
    if isinstance(wanted, tuple) and isinstance(found, tuple) and len(wanted) == len(found):
        return all(_same_attr(a, b, equations) for a, b in zip(wanted, found, strict=True))
    if isinstance(wanted, Symbolic) and isinstance(found, int | Symbolic):
        equations.append((wanted, found))
        return True
    return attr_key(wanted) == attr_key(found)


def _slice_lists(example: Call, rank: int) -> tuple[Any, ...]:
    lists = [[field.value for field in each.struct_info.fields] for each in example.args[1:]]
    axes, begins, ends, steps = lists if len(lists) == 4 else (*lists, [1] * len(lists[0]))
    counted = [axis + max(rank, 0) * (isinstance(axis, int) and axis < 0) for axis in axes]
    return tuple(sorted(zip(counted, begins, ends, steps, strict=True), key=lambda entry: str(entry[0])))


def _has_literal_slice(example: Call) -> bool:
    return op_name(example) == "strided_slice" and all(
        isinstance(each, nodes.Tuple) and all(isinstance(field, nodes.PrimValue) for field in each.fields)
        for each in example.args[1:]
    )


def _call_objection(example: Call, found: Call, equations: Equations) -> str | None:
    wanted_attrs, found_attrs = (_resolved_attrs(call.attrs, found) for call in (example, found))
    for key in wanted_attrs:
        if not _same_attr(wanted_attrs[key], found_attrs.get(key), equations):
            return f"its {key} is {found.attrs.get(key)!r}, not {example.attrs[key]!r}"
    if _has_literal_slice(example):
        rank = found.args[0].struct_info.ndim
        if not _same_attr(_slice_lists(example, rank), _slice_lists(found, rank), equations):
            return "it takes another slice"
    if len(example.sinfo_args) != len(found.sinfo_args) or not all(
        types.equations(a, b, equations) for a, b in zip(found.sinfo_args, example.sinfo_args, strict=True)
    ):
        return f"it declares the type {found.struct_info}"
    return None


def patterns_of(example: Function) -> tuple[list[p.DFPattern], p.DFPattern]:
    """A pattern for each parameter of `example`, and one for its result."""
    known: dict[Expr, p.DFPattern] = {
        param: p.wildcard().has_struct_info(param.struct_info) for param in example.params
    }

    def convert(expr: Any) -> p.DFPattern:
        match expr:
            case Var():
                return known[expr]
            case Call():
                is_slice = _has_literal_slice(expr)
                args = [convert(arg) for arg in (expr.args[:1] if is_slice else expr.args)]
                shape = p.CallPattern(convert(expr.op), args, varg_default_wildcard=is_slice)
                return Checked(shape, lambda found, equations: _call_objection(expr, found, equations))
            case nodes.Tuple():
                return p.TuplePattern(map(convert, expr.fields))
            case nodes.TupleGetItem():
                return p.TupleGetItemPattern(convert(expr.tuple_value), expr.index)
            case nodes.ShapeExpr() | nodes.PrimValue() if tuple(expr.struct_info.each_dim()):
                return p.wildcard().has_struct_info(expr.struct_info)
            case nodes.If() | Function():
                raise GraphTypeError("a rewriter's `pattern` cannot hold an `if` or a nested function")
        return p.ExprPattern(expr)

    for binding in example.body.bindings:
        pattern = convert(binding.value)
        known[binding.var] = (
            pattern.has_struct_info(binding.struct_info) if isinstance(binding, nodes.MatchCast) else pattern
        )
    return [known[param] for param in example.params], convert(example.body.body)
