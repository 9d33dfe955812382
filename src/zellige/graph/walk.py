"""Traversal and substitution. Nothing here recurses along a chain of bindings."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from zellige.graph import dims, nodes, types
from zellige.graph.dims import Dim, Symbol
from zellige.graph.nodes import Binding, BindingBlock, Call, Expr, Function, If, SeqExpr, Var

_SCOPES = frozenset({SeqExpr, If, Function, BindingBlock, nodes.DataflowBlock})
_COMPOUND = _SCOPES | {Call, nodes.Tuple, nodes.TupleGetItem}


def operands(expr: Expr) -> Sequence[Any]:
    """The children of a call (callee first), a tuple or an item. Scopes are not entered."""
    if type(expr) is Call:
        return (expr.op, *expr.args)
    if type(expr) is nodes.Tuple:
        return expr.fields
    return (expr.tuple_value,) if type(expr) is nodes.TupleGetItem else ()


def children(node: Any) -> Sequence[Any]:
    """The parts of an expression, a block or a binding, without the variables that it binds."""
    kind = type(node)
    if kind not in _SCOPES:
        return operands(node) if isinstance(node, Expr) else (node.value,)
    if kind is SeqExpr:
        return (*node.blocks, node.body)
    if kind is If:
        return node.cond, node.true_branch, node.false_branch
    return (node.body,) if kind is Function else node.bindings


def are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def with_children(node: Any, new: Sequence[Any]) -> Any:
    """The node on other children, or itself if they are the same."""
    old = operands(node) or children(node)
    if len(old) == len(new) and all(map(operator.is_, old, new)):
        return node
    match node:
        case Call():
            return Call(new[0], new[1:], node.attrs, node.sinfo_args, node.span)
        case nodes.TupleGetItem():
            return nodes.TupleGetItem(new[0], node.index)
        case Binding():
            return rebind(node, node.var, new[0])
        case SeqExpr():
            return SeqExpr(new[:-1], new[-1])
        case Function():
            return node.with_body(new[0])
    return If(*new) if type(node) is If else type(node)(new)


def descendants(root: Any) -> Iterator[Any]:
    """Every expression, block and binding at or below `root`, once, in program order with parents first."""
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
    if type(value) in _SCOPES:
        return [node for node in descendants(value) if isinstance(node, Var)]
    found = []
    for operand in operands(value):
        if isinstance(operand, Var):
            found.append(operand)
        elif type(operand) in _COMPOUND:
            found += reads(operand)
    return [value] if isinstance(value, Var) else found


def joined(blocks: Iterable[BindingBlock]) -> list[BindingBlock]:
    """The blocks without the empty ones, and with neighbours of one kind made one."""
    runs = itertools.groupby((block for block in blocks if block.bindings), type)
    return [kind(itertools.chain(*(block.bindings for block in run))) for kind, run in runs]


def local_vars(block: BindingBlock) -> list[Var]:
    """The variables of a block that are not visible after it."""
    return [binding.var for binding in block.bindings if isinstance(binding.var, nodes.DataflowVar)]


def why_not_dataflow(value: Expr) -> str | None:
    """What keeps a value out of a dataflow block, if anything."""
    if type(value) is If:
        return "an `if`"
    return f"the impure call {value}" if type(value) is Call and not value.is_pure else None


def rebind(binding: Binding, var: Var, value: Expr) -> Binding:
    if var is binding.var and value is binding.value:
        return binding
    if isinstance(binding, nodes.MatchCast):
        return nodes.MatchCast(var, value, binding.struct_info)
    return nodes.VarBinding(var, value)


def map_scopes(value: Any, change: Callable[[SeqExpr], SeqExpr]) -> Any:
    """The value with the branches of an `If`, or the body of a function, changed."""
    if type(value) not in _SCOPES:
        return value
    return with_children(value, [change(part) if type(part) is SeqExpr else part for part in children(value)])


def map_all(node: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """The node with each sequence or block of this kind changed, after those inside it."""
    if type(node.value if isinstance(node, Binding) else node) not in _SCOPES:
        return node
    new = with_children(node, [map_all(part, kind, change) for part in children(node)])
    return change(new) if isinstance(new, kind) else new


def substitute(node: Any, values: Mapping[Any, Any]) -> Any:
    """A normalised expression with variables replaced, where they are read and where they are bound."""
    if type(node) in _COMPOUND:
        return with_children(node, [substitute(part, values) for part in children(node)])
    if isinstance(node, Binding):
        return rebind(node, values.get(node.var, node.var), substitute(node.value, values))
    return values.get(node, node)


def substitute_attr(value: Any, symbols: Mapping[Symbol, Dim]) -> Any:
    """An attribute, or all those of a call, with symbols replaced."""
    if type(value) is nodes.Attrs:
        return {name: substitute_attr(item, symbols) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(substitute_attr(item, symbols) for item in value)
    return dims.substitute(value, symbols) if isinstance(value, dims.Symbolic) else value


def instantiate(expr: Any, values: Mapping[Any, Any], symbols: Mapping[Symbol, Dim]) -> Any:
    """A fresh copy of a flat value with variables and symbols replaced, whose type is inferred anew."""
    kind = type(expr)
    if kind is Call:
        op, *args = (instantiate(operand, values, symbols) for operand in operands(expr))
        declared = [types.substitute(type_, symbols) for type_ in expr.sinfo_args]
        return Call(op, args, substitute_attr(expr.attrs, symbols), declared, expr.span)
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
    if isinstance(node, (nodes.MatchCast, nodes.ShapeExpr, nodes.PrimValue, Function)):
        yield from types.symbols_in(node.struct_info)
    elif isinstance(node, Call):
        for type_ in node.sinfo_args:
            yield from types.symbols_in(type_)
        for value in node.attrs.values():
            for item in value if isinstance(value, tuple) else (value,):
                yield from dims.symbols(item)
