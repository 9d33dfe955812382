"""Structural equality, through a flat key in which bound variables and symbols are numbered."""

import difflib
import itertools
from collections.abc import Hashable
from typing import Any

from zellige.graph import dims, nodes, types, walk
from zellige.graph.dims import Dim, Symbol
from zellige.graph.errors import GraphError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, Call, Expr, Function, Var

_NUMBERED_SYMBOLS = dims.Symbols()
_SMALL_CONSTANT = 4096
_PLAIN = int, str, type(None)
_MADE_OF_PARTS = nodes.Tuple, nodes.TupleGetItem, nodes.BindingBlock, nodes.SeqExpr, nodes.If


def attr_key(value: Any) -> Hashable:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(attr_key, value))
    if isinstance(value, dict):
        return tuple([(key, attr_key(value[key])) for key in sorted(value)])
    if isinstance(value, Expr):
        return structural_key(value)
    return ("float", value.hex()) if isinstance(value, float) and (value != value or value == 0) else value


def leaf_key(leaf: Any, reads_arrays: bool = False) -> Any:
    """What tells a leaf from others. Variables keep their identity, as do large constants by default."""
    kind = type(leaf)
    if kind is nodes.Constant:
        return (leaf.struct_info, leaf.digest) if reads_arrays or leaf.array.size <= _SMALL_CONSTANT else leaf
    if kind is nodes.PrimValue:
        return leaf.struct_info, attr_key(leaf.value)
    if kind is nodes.ShapeExpr:
        return leaf.struct_info
    if kind in (nodes.StringImm, nodes.DataTypeImm, nodes.ExternFunc):
        return (kind, leaf.global_symbol) if kind is nodes.ExternFunc else (nodes.StringImm, leaf.value)
    return (leaf.digest, leaf.is_private) if kind is nodes.PrimFunc else leaf


class _Flattener:
    def __init__(self, map_free_vars: bool, reads_arrays: bool) -> None:
        self.map_free_vars, self.reads_arrays = map_free_vars, reads_arrays
        self.tokens: list[Any] = []
        self.numbers: dict[Expr, int] = {}
        self.symbols: dict[Symbol, Dim] = {}
        self.counter = itertools.count()

    def define_symbols(self, symbols: Any) -> None:
        for symbol in symbols:
            if symbol not in self.symbols:
                self.symbols[symbol] = _NUMBERED_SYMBOLS[f"s{len(self.symbols)}"]

    def type(self, type_: types.StructInfo | None) -> Hashable:
        if self.map_free_vars:
            self.define_symbols([*types.bare_symbols(type_), *types.symbols_in(type_)])
        return type_ and types.substitute(type_, self.symbols)

    def define(self, var: Var) -> None:
        self.numbers[var] = next(self.counter)
        self.tokens += type(var), self.type(var.struct_info)

    def visit(self, node: Any) -> Any:
        """Record the node itself and return its children."""
        tokens = self.tokens
        if isinstance(node, Var):
            if node not in self.numbers and self.map_free_vars:
                self.define(node)
            tokens.append(("var", self.numbers.get(node, node)))
        elif isinstance(node, nodes.Op | nodes.GlobalVar):
            tokens.append(node)
        elif isinstance(node, Call):
            attrs = walk.substitute_attr(node.attrs, self.symbols)
            tokens += Call, len(node.args), attr_key(attrs), tuple(map(self.type, node.sinfo_args))
            return walk.operands(node)
        elif isinstance(node, Binding):
            if isinstance(node, nodes.MatchCast):
                self.define_symbols(types.bare_symbols(node.struct_info))
                tokens += nodes.MatchCast, self.type(node.struct_info)
            if isinstance(node.value, Function):
                self.define_symbols(types.bare_symbols(node.value.struct_info))
            self.define(node.var)
            return (node.value,)
        elif isinstance(node, _MADE_OF_PARTS):
            tokens += type(node), len(parts := walk.children(node)), getattr(node, "index", None)
            return parts
        elif isinstance(node, nodes.ShapeExpr | nodes.PrimValue) and tuple(node.struct_info.each_dim()):
            tokens += type(node), self.type(node.struct_info)
        elif isinstance(node, Function):
            self.define_symbols(symbol for param in node.params for symbol in types.bare_symbols(param.ty))
            tokens += Function, len(node.params), node.is_pure, attr_key(node.attrs)
            for param in node.params:
                self.define(param)
            tokens.append(self.type(node.ret_struct_info))
            return (node.body,)
        elif isinstance(node, list | tuple):
            tokens += list, len(node)
            return node
        elif isinstance(node, IRModule):
            functions = tuple((name, structural_key(node[name], self.map_free_vars)) for name in sorted(node))
            tokens += IRModule, attr_key(node.attrs), functions
        elif isinstance(node, types.StructInfo):
            tokens.append(self.type(node))
        elif isinstance(node, dims.Symbolic):
            tokens += dims.Symbolic, self.type(types.PrimStructInfo(value=node))
        else:
            tokens.append(leaf_key(node, self.reads_arrays) if isinstance(node, Expr) else attr_key(node))
        return ()


def structural_key(node: Any, map_free_vars: bool = False, reads_arrays: bool = True) -> tuple[Hashable, ...]:
    """A value that is equal for structurally equal nodes."""
    flattener, stack = _Flattener(map_free_vars, reads_arrays), [node]
    while stack:
        stack += reversed(flattener.visit(stack.pop()))
    return tuple(flattener.tokens)


def structural_hash(node: Any, map_free_vars: bool = False) -> int:
    return hash(structural_key(node, map_free_vars))


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """Whether two nodes are the same but for the names of bound variables and symbols."""
    return lhs is rhs or structural_key(lhs, map_free_vars) == structural_key(rhs, map_free_vars)


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    """Raise a `ValueError` that shows the difference, unless the nodes are structurally equal."""
    if structural_equal(lhs, rhs, map_free_vars):
        return
    left, right = (repr(side).splitlines() for side in (lhs, rhs))
    changes = list(itertools.islice(difflib.unified_diff(left, right, "lhs", "rhs", lineterm="", n=1), 60))
    same_text = ["they print alike, so they differ in a constant's data, a free variable or a symbol"]
    raise GraphError("the two are not structurally equal", notes=changes or same_text)
