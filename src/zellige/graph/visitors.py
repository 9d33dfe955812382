"""Classes that walk a graph, with one method to override for each kind of node."""

import functools
import re
from collections.abc import Callable, MutableMapping
from typing import Any

from zellige.graph import builder, nodes, types, walk
from zellige.graph.dims import Dim, Symbol
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, Call, Expr, Function, SeqExpr, Var


@functools.cache
def _method(kind: str) -> str:
    """How the method for a kind of node is named: `visit_seq_expr_` for `SeqExpr`."""
    words = re.findall("[A-Z][a-z]*", kind.replace("GetItem", "Getitem"))
    return f"visit_{'_'.join(words).lower()}_"


class _Walker:
    def visit_expr(self, expr: Any) -> Any:
        return getattr(self, _method(type(expr).__name__))(expr)

    visit_binding = visit_binding_block = visit_expr

    def visit_var_def(self, var: Var) -> Any:
        """Visit a variable where it is bound. `visit_var_` is for where it is read."""
        return getattr(self, f"{_method(type(var).__name__)}def_")(var)

    def _leaf(self, op: Any, /) -> Any:
        return op

    visit_constant_ = visit_data_type_imm_ = visit_extern_func_ = visit_global_var_ = visit_op_ = _leaf
    visit_prim_func_ = visit_prim_value_ = visit_shape_expr_ = visit_string_imm_ = visit_var_ = _leaf
    visit_dataflow_var_ = visit_var_def_ = visit_dataflow_var_def_ = _leaf


class Visitor(_Walker):
    """Visits every node in program order. An override visits the node's parts by calling `super()`."""

    def visit_call_(self, op: Any) -> None:
        for part in walk.children(op):
            self.visit_expr(part)

    visit_tuple_ = visit_tuple_getitem_ = visit_if_ = visit_call_

    def visit_function_(self, op: Function) -> None:
        for param in op.params:
            self.visit_var_def(param)
        self.visit_expr(op.body)

    def visit_seq_expr_(self, op: SeqExpr) -> None:
        for block in op.blocks:
            self.visit_binding_block(block)
        self.visit_expr(op.body)

    def visit_binding_block_(self, block: nodes.BindingBlock) -> None:
        for binding in block.bindings:
            self.visit_binding(binding)

    def visit_var_binding_(self, binding: Binding) -> None:
        self.visit_expr(binding.value)
        self.visit_var_def(binding.var)

    visit_dataflow_block_, visit_match_cast_ = visit_binding_block_, visit_var_binding_


def _keeps_declaration(declared: Any, was: Expr, found: Expr, wanted: Any) -> bool:
    """A declared type that inference could not prove is a check at run time, which must not get lost."""
    return not types.fits(nodes.type_of(was), declared) and types.fits(nodes.type_of(found), wanted) is None


class Mutator(_Walker):
    """Rebuilds a graph from what its methods return, and infers the types of all that depends on a change.

    A method may return nested calls, or emit bindings through `builder_`. What is unchanged stays the same
    object. Dimensions in `symbol_remap` are replaced throughout.
    """

    def __init__(self, mod: IRModule | None = None) -> None:
        self.builder_ = builder.BlockBuilder(mod)
        self.var_remap: dict[Var, Expr] = {}
        self.symbol_remap: MutableMapping[Symbol, Dim] = {}

    def visit_expr(self, expr: Any) -> Any:
        result = super().visit_expr(expr)
        is_scope = type(expr) is SeqExpr or (result is expr and type(expr) in (nodes.If, Function))
        return result if is_scope else self.builder_.normalize(result)

    def visit_expr_post_order(self, expr: Expr) -> Any:
        """The node with its parts visited, whatever overrides its own method."""
        return getattr(Mutator, _method(type(expr).__name__))(self, expr)

    def visit_with_new_scope(self, expr: Expr) -> SeqExpr:
        return self.visit_expr(expr if isinstance(expr, SeqExpr) else SeqExpr((), expr))

    def lookup_binding(self, var: Var) -> Expr | None:
        return self.builder_.lookup_binding(var)

    def set_var_remap(self, vid: Var, var: Expr) -> None:
        self.var_remap[vid] = var

    def get_var_remap(self, vid: Var) -> Expr | None:
        return self.var_remap.get(vid)

    def with_struct_info(self, var: Var, struct_info: Any) -> Var:
        return var if var.struct_info == struct_info else type(var)(var.name_hint, struct_info)

    with_type = with_struct_info

    def _type(self, type_: Any) -> Any:
        return type_ and types.substitute(type_, self.symbol_remap)

    def visit_var_def(self, var: Var) -> Var:
        new = self.var_remap[var] = super().visit_var_def(var)
        return new

    def visit_var_def_(self, var: Var) -> Var:
        return self.with_struct_info(var, self._type(var.struct_info))

    visit_dataflow_var_def_ = visit_var_def_

    def visit_var_(self, op: Var) -> Expr:
        return self.var_remap.get(op, op)

    visit_dataflow_var_ = visit_var_

    def visit_shape_expr_(self, op: Expr) -> Expr:
        is_same = self._type(op.struct_info) == op.struct_info
        return op if is_same else walk.instantiate(op, {}, self.symbol_remap)

    visit_prim_value_ = visit_shape_expr_

    def visit_tuple_(self, op: Any) -> Any:
        return walk.with_children(op, [self.visit_expr(part) for part in walk.children(op)])

    visit_tuple_getitem_ = visit_if_ = visit_tuple_

    def visit_call_(self, op: Call) -> Any:
        call = Mutator.visit_tuple_(self, op)
        if not any(symbol in self.symbol_remap for symbol in walk.symbols_used(op)):
            return call
        attrs = walk.substitute_attr(op.attrs, self.symbol_remap)
        return Call(call.op, call.args, attrs, map(self._type, op.sinfo_args), op.span)

    def visit_function_(self, op: Function) -> Expr:
        params = [self.visit_var_def(param) for param in op.params]
        body, declared = self.visit_expr(op.body), self._type(op.ret_struct_info)
        if body is op.body and walk.are_same(params, op.params):
            return op
        is_kept = _keeps_declaration(op.ret_struct_info, op.body.body, body.body, declared)
        return Function(params, body, declared if is_kept else None, op.is_pure, op.attrs)

    def visit_seq_expr_(self, op: SeqExpr) -> SeqExpr:
        blocks = [self.visit_binding_block(block) for block in op.blocks]
        self.builder_._begin_binding_block()
        body = self.builder_._scope.leaf(self.visit_expr(op.body))
        last = self.builder_._end_block()
        if body is op.body and not last.bindings and walk.are_same(blocks, op.blocks):
            return op
        return builder.Blocks(self.builder_._names).finish(SeqExpr([*blocks, last], body))

    def visit_binding_block_(self, block: nodes.BindingBlock) -> nodes.BindingBlock:
        self.builder_._begin_binding_block(isinstance(block, nodes.DataflowBlock))
        for binding in block.bindings:
            self.visit_binding(binding)
        return walk.with_children(block, self.builder_._end_block().bindings)

    visit_dataflow_block_ = visit_binding_block_

    def visit_var_binding_(self, binding: Binding) -> None:
        old, was = binding.var, binding.value
        is_recursive = isinstance(was, Function) and old in set(walk.reads(was))
        if is_recursive:
            var, value = self.visit_var_def(old), self.visit_expr(was)
        else:
            value, var = self.visit_expr(was), self.visit_var_def(old)
        is_changed = value is not was and not is_recursive
        if is_changed and not (old.ty and _keeps_declaration(old.ty, was, value, var.struct_info)):
            var = self.var_remap[old] = self.with_struct_info(var, nodes.type_of(value))
        self.builder_.emit_normalized(walk.rebind(binding, var, value))

    def visit_match_cast_(self, binding: nodes.MatchCast) -> None:
        value = self.builder_._scope.leaf(self.visit_expr(binding.value))
        var, wanted = self.visit_var_def(binding.var), self._type(binding.struct_info)
        builder.check_cast(nodes.type_of(value), wanted)
        is_same = var is binding.var and value is binding.value and wanted == binding.struct_info
        self.builder_.emit_normalized(binding if is_same else nodes.MatchCast(var, value, wanted))


def mapped(expr: Expr, kind: type, change: Callable[[Any], Any]) -> Any:
    """`expr` with each node of a kind changed, after its parts, and with the types inferred again."""
    mutator = Mutator()
    setattr(mutator, _method(kind.__name__), lambda node: change(mutator.visit_expr_post_order(node)))
    return mutator.visit_expr(expr)
