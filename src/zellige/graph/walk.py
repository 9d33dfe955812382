"""Traversal and substitution. Nothing here recurses along a chain of bindings."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from zellige.graph import dims, nodes, types
from zellige.graph.dims import Dim, Symbol
from zellige.graph.nodes import Binding, Call, Expr, Function, Var


def operands(expr: Expr) -> Sequence[Any]:
    """The children of a call (callee first), a tuple or an item. Scopes are not entered."""
    if type(expr) is Call:
        return (expr.op, *expr.args)
    if type(expr) is nodes.Tuple:
        return expr.fields
    return (expr.tuple_value,) if type(expr) is nodes.TupleGetItem else ()


def are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def with_operands(expr: Any, new: Sequence[Expr]) -> Expr:
    if all(map(operator.is_, operands(expr), new)):
        return expr
    if type(expr) is Call:
        return Call(new[0], new[1:], expr.attrs, expr.sinfo_args, expr.span)
    return nodes.Tuple(new) if type(expr) is nodes.Tuple else nodes.TupleGetItem(new[0], expr.index)


def children(node: Any) -> Sequence[Any]:
    if isinstance(node, Expr):
        if type(node) is nodes.SeqExpr:
            return (*node.bindings, node.body)
        if type(node) is nodes.If:
            return node.cond, node.true_branch, node.false_branch
        return (node.body,) if type(node) is Function else operands(node)
    return node.bindings if isinstance(node, nodes.BindingBlock) else (node.value,)


def descendants(root: Any) -> Iterator[Any]:
    """Every expression and binding at or below `root`, once, in program order with parents first."""
    seen: set[int] = set()
    stack = [root]
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            stack += reversed(children(node))


def reads(value: Expr) -> list[Var]:
    """The variables that a value mentions, in order. Those of a flat value keep their repeats."""
    found = []
    for operand in operands(value):
        if isinstance(operand, Var):
            found.append(operand)
        elif type(operand) in _COMPOUND:
            found += reads(operand)
    if type(value) in _SCOPES:
        return [node for node in descendants(value) if isinstance(node, Var)]
    return [value] if isinstance(value, Var) else found


_SCOPES = frozenset({nodes.SeqExpr, nodes.If, Function})
_COMPOUND = _SCOPES | {Call, nodes.Tuple, nodes.TupleGetItem}


def local_vars(block: nodes.BindingBlock) -> list[Var]:
    """The variables of a block that are not visible after it."""
    return [binding.var for binding in block.bindings if isinstance(binding.var, nodes.DataflowVar)]


def why_not_dataflow(value: Expr) -> str | None:
    """What keeps a value out of a dataflow block, if anything."""
    if type(value) is nodes.If:
        return "an `if`"
    return f"the impure call {value}" if type(value) is Call and not value.is_pure else None


def rebind(binding: Binding, var: Var, value: Expr) -> Binding:
    if var is binding.var and value is binding.value:
        return binding
    if isinstance(binding, nodes.MatchCast):
        return nodes.MatchCast(var, value, binding.struct_info)
    return nodes.VarBinding(var, value)


def map_scopes(value: Any, change: Callable[[nodes.SeqExpr], nodes.SeqExpr]) -> Any:
    """The value with the branches of an `If`, or the body of a function, changed."""
    if type(value) is nodes.If:
        branches = change(value.true_branch), change(value.false_branch)
        unchanged = branches[0] is value.true_branch and branches[1] is value.false_branch
        return value if unchanged else nodes.If(value.cond, *branches)
    if type(value) is Function:
        body = change(value.body)
        return value if body is value.body else value.with_body(body)
    return value


def map_bindings(sequence: nodes.SeqExpr, change: Callable[[Binding], Binding]) -> nodes.SeqExpr:
    return nodes.SeqExpr((type(b)(map(change, b.bindings)) for b in sequence.blocks), sequence.body)


def map_sequences(sequence: nodes.SeqExpr, change: Callable[[nodes.SeqExpr], nodes.SeqExpr]) -> nodes.SeqExpr:
    """The sequence changed, after those in its branches and functions."""

    def nested(binding: Binding) -> Binding:
        return rebind(binding, binding.var, map_scopes(binding.value, lambda s: map_sequences(s, change)))

    return change(map_bindings(sequence, nested))


def substitute(expr: Any, values: Mapping[Any, Any]) -> Any:
    """A normalised expression with variables replaced, where they are read and where they are bound."""
    kind = type(expr)
    if kind not in _COMPOUND:
        return values.get(expr, expr)
    if kind is nodes.SeqExpr:
        new = map_bindings(expr, lambda b: rebind(b, values.get(b.var, b.var), substitute(b.value, values)))
        return nodes.SeqExpr(new.blocks, substitute(expr.body, values))
    if kind is nodes.If:
        return nodes.If(*(substitute(part, values) for part in children(expr)))
    if kind is Function:
        return expr.with_body(substitute(expr.body, values))
    return with_operands(expr, [substitute(operand, values) for operand in operands(expr)])


def substitute_attr(value: Any, symbols: Mapping[Symbol, Dim]) -> Any:
    if isinstance(value, tuple):
        return tuple(substitute_attr(item, symbols) for item in value)
    return dims.substitute(value, symbols) if isinstance(value, dims.Symbolic) else value


def instantiate(expr: Any, values: Mapping[Any, Any], symbols: Mapping[Symbol, Dim]) -> Any:
    """A fresh copy of a flat value with variables and symbols replaced, whose type is inferred anew."""
    kind = type(expr)
    if kind is Call:
        return Call(
            instantiate(expr.op, values, symbols),
            [instantiate(arg, values, symbols) for arg in expr.args],
            {name: substitute_attr(value, symbols) for name, value in expr.attrs.items()},
            [types.substitute(type_, symbols) for type_ in expr.sinfo_args],
            expr.span,
        )
    if kind is nodes.Tuple:
        return nodes.Tuple(instantiate(field, values, symbols) for field in expr.fields)
    if kind is nodes.TupleGetItem:
        whole = instantiate(expr.tuple_value, values, symbols)
        return whole[expr.index] if type(whole) is nodes.Tuple else nodes.TupleGetItem(whole, expr.index)
    if kind is nodes.ShapeExpr:
        return nodes.ShapeExpr(substitute_attr(expr.dims, symbols))
    if kind is nodes.PrimValue:
        return nodes.PrimValue(substitute_attr(expr.value, symbols))
    assert kind not in _SCOPES
    return values.get(expr, expr)


def symbols_below(root: Any) -> list[Symbol]:
    """The symbols that are mentioned at or below `root`, in program order."""
    return list(dict.fromkeys(symbol for node in descendants(root) for symbol in symbols_used(node)))


def symbols_used(node: Any) -> Iterator[Symbol]:
    """The symbols that one node mentions itself, not those of its children."""
    if isinstance(node, Binding):
        yield from types.symbols_in(node.var.struct_info)
        if isinstance(node, nodes.MatchCast):
            yield from types.symbols_in(node.struct_info)
    elif isinstance(node, nodes.ShapeExpr | nodes.PrimValue | Function):
        yield from types.symbols_in(node.struct_info)
    elif isinstance(node, Call):
        for type_ in node.sinfo_args:
            yield from types.symbols_in(type_)
        for value in node.attrs.values():
            for item in value if isinstance(value, tuple) else (value,):
                yield from dims.symbols(item)
