"""Questions about a graph: what is bound to what, what is free, whether it is well formed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zellige.graph import nodes, types, walk
from zellige.graph.dims import Symbol
from zellige.graph.errors import GraphError, user_span
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, Call, Expr, Function, Var
from zellige.graph.rewrite.cleanup import drop_unused

__all__ = ["free_vars", "get_var2val", "remove_all_unused", "well_formed"]


def get_var2val(func: Any) -> dict[Var, Expr]:
    """The value bound to each variable, casts left out."""
    return {node.var: node.value for node in walk.descendants(func) if isinstance(node, nodes.VarBinding)}


def free_vars(expr: Expr) -> list[Var]:
    """The variables that `expr` reads but does not bind, in order of first use."""
    parts = list(walk.descendants(expr))
    bound = {node.var for node in parts if isinstance(node, Binding)}
    bound.update(param for node in parts if isinstance(node, Function) for param in node.params)
    return [node for node in parts if isinstance(node, Var) and node not in bound]


def remove_all_unused(func: Function) -> Function:
    """The function without the pure bindings that nothing needs."""
    return func.with_body(drop_unused(func.body))


class _Checker:
    def __init__(self) -> None:
        self.bound: set[Var] = set()
        self.visible: set[Var | Symbol] = set()

    def fail(self, problem: str, where: Any = None) -> GraphError:
        hint = (
            "list a variable in R.output to use it after its block"
            if "dataflow variable" in problem
            else None
        )
        return GraphError(problem, getattr(where, "span", None) or user_span(), hint=hint)

    def define(self, var: Var, added: list[Var | Symbol]) -> None:
        if var in self.bound or var.struct_info is None:
            raise self.fail(f"the variable {var} {'is bound twice' if var in self.bound else 'has no type'}")
        self.bound.add(var)
        self.visible.add(var)
        added.append(var)

    def define_symbols(self, type_: types.StructInfo, added: list[Var | Symbol]) -> None:
        new = [symbol for symbol in types.bare_symbols(type_) if symbol not in self.visible]
        self.visible.update(new)
        added += new

    def use_symbols(self, symbols: Iterable[Symbol], where: Any = None) -> None:
        for symbol in symbols:
            if symbol not in self.visible:
                raise self.fail(
                    f"the symbol {symbol} is no whole dimension of a parameter or an earlier R.match_cast",
                    where,
                )

    def function(self, function: Function) -> None:
        added: list[Var | Symbol] = []
        for param in function.params:
            self.define(param, added)
            self.define_symbols(param.struct_info, added)
        self.use_symbols(walk.symbols_used(function))
        self.sequence(function.body, function.is_pure and not function.attrs.get("relax.force_pure"))
        self.visible.difference_update(added)

    def sequence(self, sequence: nodes.SeqExpr, is_pure: bool) -> None:
        added: list[Var | Symbol] = []
        for block in sequence.blocks:
            for binding in block.bindings:
                self.binding(binding, isinstance(block, nodes.DataflowBlock), is_pure, added)
            self.visible.difference_update(walk.local_vars(block))
        self.operand(sequence.body, None)
        self.visible.difference_update(added)

    def binding(self, binding: Binding, in_dataflow: bool, is_pure: bool, added: list[Var | Symbol]) -> None:
        var, value = binding.var, binding.value
        if isinstance(var, nodes.DataflowVar) and not in_dataflow:
            raise self.fail(f"{var} is a DataflowVar outside any dataflow block", value)
        if (obstacle := walk.why_not_dataflow(value)) and (
            in_dataflow or (is_pure and isinstance(value, Call))
        ):
            place = "a dataflow block" if in_dataflow else "a function without pure=False"
            raise self.fail(f"{place} cannot hold {obstacle}", value)
        if isinstance(value, Function):
            self.define(var, added)
            self.function(value)
            return
        if isinstance(value, nodes.If):
            self.operand(value.cond, None)
            self.sequence(value.true_branch, is_pure)
            self.sequence(value.false_branch, is_pure)
        else:
            self.use_symbols(walk.symbols_used(value), value)
            for operand in walk.operands(value) if isinstance(value, Call | nodes.TupleGetItem) else (value,):
                self.operand(operand, value)
        if isinstance(binding, nodes.MatchCast):
            self.define_symbols(binding.struct_info, added)
        if not isinstance(var.struct_info, types.FuncStructInfo):
            self.use_symbols(walk.symbols_used(binding), value)
        self.define(var, added)

    def operand(self, operand: Expr, user: Any) -> None:
        if isinstance(operand, Var):
            if operand not in self.visible:
                kind = "dataflow variable" if isinstance(operand, nodes.DataflowVar) else "variable"
                raise self.fail(f"the {kind} {operand} is used where it is not defined", user)
        elif isinstance(operand, nodes.Tuple):
            for field in operand.fields:
                self.operand(field, user)
        elif isinstance(operand, Call | nodes.TupleGetItem | nodes.If | nodes.SeqExpr):
            raise self.fail(f"{operand} is nested in another expression instead of being bound", user)
        else:
            self.use_symbols(walk.symbols_used(operand), user)


def check_well_formed(graph: IRModule | Function) -> None:
    """Raise a `GraphError` for the first rule of the IR that `graph` breaks."""
    if isinstance(graph, Function):
        _Checker().function(graph)
        return
    for name, function in graph.items():
        if isinstance(function, Function):
            _Checker().function(function)
            for node in walk.descendants(function):
                if isinstance(node, nodes.GlobalVar) and node not in graph:
                    raise GraphError(f"{name} calls {node.name_hint!r}, which is not in the module")


def well_formed(obj: IRModule | Function, check_struct_info: bool = True) -> bool:
    """Whether a function or a module keeps every rule of the IR."""
    try:
        check_well_formed(obj)
    except GraphError:
        return False
    return True
