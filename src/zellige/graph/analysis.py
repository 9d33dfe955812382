"""Questions about a graph: what is bound to what, what is free, whether it is well formed."""

import ast
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from zellige.graph import nodes, types, walk
from zellige.graph.dims import Symbol
from zellige.graph.errors import GraphError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, Call, Expr, Function, GlobalVar, Var
from zellige.graph.ops.registry import op_of
from zellige.graph.rewrite.cleanup import drop_unused

__all__ = [
    "all_global_vars", "all_vars", "bound_vars", "computable_at_compile_time", "contains_impure_call",
    "defined_symbolic_vars", "detect_recursion", "free_vars", "get_var2val", "name_to_binding",
    "post_order_visit", "remove_all_unused", "udchain", "well_formed",
]  # fmt: skip


def get_var2val(func: Any) -> dict[Var, Expr]:
    """The value bound to each variable, casts left out."""
    return {node.var: node.value for node in walk.descendants(func) if isinstance(node, nodes.VarBinding)}


def name_to_binding(func: Any) -> dict[str, list[Binding]]:
    found: dict[str, list[Binding]] = {}
    for node in walk.descendants(func):
        if isinstance(node, Binding):
            found.setdefault(node.var.name_hint, []).append(node)
    return found


def bound_vars(expr: Expr) -> list[Var]:
    """The parameters and the variables of the bindings in `expr`, in program order."""
    parts = walk.descendants(expr)
    return [var for n in parts for var in ([n.var] if isinstance(n, Binding) else getattr(n, "params", ()))]


def free_vars(expr: Expr) -> list[Var]:
    """The variables that `expr` reads but does not bind, in order of first use."""
    bound = set(bound_vars(expr))
    return [node for node in walk.descendants(expr) if isinstance(node, Var) and node not in bound]


def all_vars(expr: Expr) -> list[Var]:
    return [*free_vars(expr), *bound_vars(expr)]


def all_global_vars(expr: Expr) -> list[GlobalVar]:
    return list(dict.fromkeys(node for node in walk.descendants(expr) if isinstance(node, GlobalVar)))


def defined_symbolic_vars(func: Function) -> list[Symbol]:
    """The symbols that parameters and casts define."""
    casts = [node.ty for node in walk.descendants(func) if isinstance(node, nodes.MatchCast)]
    return list(dict.fromkeys(types.bare_symbols(types.TupleStructInfo([*func.ty.params, *casts]))))


def post_order_visit(expr: Expr, fvisit: Callable[[Expr], object]) -> None:
    """Call `fvisit` on each expression, after those in it."""
    for part in walk.children(expr):
        post_order_visit(part, fvisit)
    if isinstance(expr, Expr):
        fvisit(expr)


class UseDef:
    """Who reads what in a run of bindings."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        self.values: dict[Var, Any] = {b.var: b.value for b in bindings if type(b) is nodes.VarBinding}
        self.reads = {binding.var: walk.reads(binding.value) for binding in bindings}
        self.position = dict(zip(self.reads, itertools.count()))
        self.users: dict[Var, list[Var]] = {}
        """In binding order. Its keys are the variables that are read, in order of first use."""
        for var, read in self.reads.items():
            for each in read:
                if each not in self.users:
                    self.users[each] = [var]
                elif self.users[each][-1] is not var:
                    self.users[each].append(var)


def udchain(dfb: nodes.BindingBlock) -> dict[Var, list[Var]]:
    """For each variable that a block binds or reads, the variables whose bindings read it."""
    return {binding.var: list[Var]() for binding in dfb.bindings} | UseDef(dfb.bindings).users


def symbol_definers(bindings: Sequence[Binding]) -> dict[Var, list[Var]]:
    """For each binding after a cast, the earlier casts that define its symbols."""
    found, definers = {}, dict[Symbol, Var]()
    for binding in bindings:
        if definers:
            found[binding.var] = [definers[s] for s in walk.symbols_below(binding) if s in definers]
        for symbol in types.bare_symbols(binding.ty) if isinstance(binding, nodes.MatchCast) else ():
            definers.setdefault(symbol, binding.var)
    return found


def dependencies(bindings: Sequence[Binding]) -> dict[Var, list[Var]]:
    """For each binding, the variables that it reads, and the casts among these that define its symbols."""
    casts = symbol_definers(bindings)
    return {b.var: list(dict.fromkeys([*walk.reads(b.value), *casts.get(b.var, ())])) for b in bindings}


def computable_at_compile_time(func: Function) -> list[Var]:
    """The variables that depend only on constants and weights: the parameters after the first `num_input`."""
    known: dict[Any, None] = dict.fromkeys(func.params[func.attrs.get("num_input", len(func.params)) :])
    sizes = {symbol for weight in known for symbol in types.bare_symbols(weight.struct_info)}
    for binding in func.body.bindings:
        is_fixed = sizes >= {*walk.symbols_below(binding)} and known.keys() >= {*walk.reads(binding.value)}
        if is_fixed and not walk.why_not_dataflow(binding.value):
            known[binding.var] = None
    return list(known)


def contains_impure_call(expr: Any, own_name: Expr | None = None) -> bool:
    """Whether running `expr`, or a function's body, may have an effect. Calls of `own_name` have none."""
    if isinstance(expr, Call) and not expr.is_pure and expr.op != own_name:
        return True
    return any(contains_impure_call(x, own_name) for x in walk.children(expr) if type(x) is not Function)


def _callees(mod: IRModule, name: str) -> list[str]:
    source = getattr(mod[name], "source", None)  # A function in TVM's loop language is only text.
    named = re.findall(r"\.(\w+)\(", source) if source else (x.name for x in all_global_vars(mod[name]))
    return [callee for callee in named if callee in mod]


def reachable(mod: IRModule, entries: Iterable[str]) -> set[str]:
    """The members of the module that `entries` lead to, themselves included."""
    found, fresh = set[str](), set(entries)
    while fresh:
        found |= fresh
        fresh = {callee for name in fresh for callee in _callees(mod, name)} - found
    return found


def detect_recursion(mod: IRModule) -> list[list[GlobalVar]]:
    """The largest groups of functions of which each leads to all, itself included."""
    import networkx

    calls = networkx.DiGraph([(name, callee) for name in mod for callee in _callees(mod, name)])
    groups = map(sorted, networkx.strongly_connected_components(calls))
    return [[*map(mod.get_global_var, group)] for group in groups if group[1:] or group[0] in calls[group[0]]]


def remove_all_unused(func: Any) -> Any:
    """The function, or its body, without the pure bindings that nothing needs."""
    return func.with_body(drop_unused(func.body)) if isinstance(func, Function) else drop_unused(func)


def _fault(problem: str, where: Any = None, hint: str | None = None) -> GraphError:
    return GraphError(problem, getattr(where, "span", None), hint=hint)


class _Checker:
    def __init__(self, checks_types: bool) -> None:
        self.checks_types, self.bound = checks_types, set[Var]()
        self.visible: dict[Var | Symbol, None] = {}
        """In order of definition, so that leaving a scope drops the last ones."""

    def define(self, var: Var) -> None:
        if var in self.bound or var.struct_info is None:
            raise _fault(f"the variable {var} {'is bound twice' if var in self.bound else 'has no type'}")
        self.bound.add(var)
        self.visible[var] = None

    def use_symbols(self, node: Any, where: Any = None) -> None:
        for symbol in walk.symbols_used(node):
            if symbol not in self.visible:
                definers = "a parameter or an earlier R.match_cast"
                raise _fault(f"the symbol {symbol} is no whole dimension of {definers}", where)

    def scope(self, node: Function | nodes.SeqExpr, is_pure: bool = True) -> None:
        outer_count = len(self.visible)
        if isinstance(node, Function):
            for param in node.params:
                self.define(param)
                self.visible |= dict.fromkeys(types.bare_symbols(param.struct_info))
            self.use_symbols(node)
            is_pure, node = node.is_pure and not node.attrs.get("relax.force_pure"), node.body
        for block in node.blocks:
            for binding in block.bindings:
                self.binding(binding, isinstance(block, nodes.DataflowBlock), is_pure)
            for var in walk.local_vars(block):
                del self.visible[var]
        self.operand(node.body, None)
        while len(self.visible) > outer_count:
            self.visible.popitem()

    def binding(self, binding: Binding, in_dataflow: bool, is_pure: bool) -> None:
        var, value = binding.var, binding.value
        if isinstance(var, nodes.DataflowVar) and not in_dataflow:
            raise _fault(f"{var} is a DataflowVar outside any dataflow block", value)
        if (in_dataflow or (is_pure and type(value) is Call)) and (obstacle := walk.why_not_dataflow(value)):
            place = "a dataflow block" if in_dataflow else "a function without pure=False"
            raise _fault(f"{place} cannot hold {obstacle}", value)
        if isinstance(value, Function):
            self.define(var)
            return self.scope(value)
        if isinstance(value, nodes.If):
            self.operand(value.cond, None)
            self.scope(value.true_branch, is_pure)
            self.scope(value.false_branch, is_pure)
        else:
            self.use_symbols(value, value)
            for operand in walk.operands(value) or (value,):
                self.operand(operand, value)
        if isinstance(binding, nodes.MatchCast):
            self.visible |= dict.fromkeys(types.bare_symbols(binding.struct_info))
        if not isinstance(var.struct_info, types.FuncStructInfo):
            self.use_symbols(binding, value)
        self.define(var)
        if self.checks_types and types.fits(nodes.type_of(value), var.struct_info) is False:
            raise _fault(f"{var} is declared as {var.struct_info}, but is {value.struct_info}", value)

    def operand(self, operand: Expr, user: Any) -> None:
        if isinstance(operand, Var):
            if operand not in self.visible:
                is_local = isinstance(operand, nodes.DataflowVar)
                hint = "list a variable in R.output to use it after its block" if is_local else None
                what = f"the {'dataflow ' * is_local}variable {operand}"
                raise _fault(f"{what} is used where it is not defined", user, hint)
        elif isinstance(operand, nodes.Tuple):
            for field in operand.fields:
                self.operand(field, user)
        elif isinstance(operand, Call | nodes.TupleGetItem | nodes.If | nodes.SeqExpr):
            raise _fault(f"{operand} is nested in another expression instead of being bound", user)
        else:
            self.use_symbols(operand, user)


def _buffers(kernel: Any) -> list[tuple[Sequence[Any], str] | None]:
    """The shape and the dtype of each parameter that declares them. An extent is None unless constant."""
    if kernel.program is not None:
        shapes = [(getattr(param, "shape", None), str(param.dtype)) for param in kernel.program.func.params]
        return [shape and ([d.lo if d.lo == d.hi else None for d in shape], dtype) for shape, dtype in shapes]
    found = list[Any]()
    for param in ast.parse(f"def _{kernel.source or '(): ...'}").body[0].args.args:  # type: ignore[attr-defined]
        match param.annotation:
            case ast.Call(ast.Attribute(attr="Buffer"), [ast.Constant(length), ast.Constant(dtype)]):
                found.append(([length], dtype))
            case ast.Call(ast.Attribute(attr="Buffer"), [ast.List(ns) | ast.Tuple(ns), ast.Constant(dtype)]):
                found.append(([getattr(extent, "value", None) for extent in ns], dtype))
            case _:
                found.append(None)
    return found


def _check_kernel_call(call: Call, kernel: Any) -> None:
    results = getattr(call.ty, "fields", [call.ty])
    sources = call.attrs.get("inplace_indices", [-1] * len(results))
    given = [*call.args[1].ty.fields, *(each for each, n in zip(results, sources, strict=True) if n < 0)]
    for position, (found, wanted) in enumerate(zip(given, _buffers(kernel), strict=False)):
        shape = wanted and [extent if type(extent) is int else Symbol("any") for extent in wanted[0]]
        if wanted and types.fits(found, type_ := types.TensorStructInfo(shape, wanted[1])) is False:
            raise GraphError(f"parameter {position} of {kernel.name} is {type_}, not {found}", call.span)


def check_well_formed(graph: IRModule | Function, checks_types: bool = False) -> None:
    """Raise a `GraphError` for the first rule of the IR that `graph` breaks."""
    if isinstance(graph, Function):
        return _Checker(checks_types).scope(graph)
    for name, function in graph.graph_functions().items():
        _Checker(checks_types).scope(function)
        for node in (parts := list(walk.descendants(function))):
            if isinstance(node, GlobalVar) and node not in graph:
                raise GraphError(f"{name} calls {node.name!r}, which is not in the module")
        for call in parts if checks_types else ():
            if type(call) is Call and type(call.op) is GlobalVar:
                if types.fits(found := graph.get_global_var(call.op.name)(*call.args).ty, call.ty) is False:
                    raise GraphError(f"{call.op.name} returns {found}, not {call.ty}", call.span)
            elif getattr(op_of(call), "fills_results", False):
                kernel = graph[call.args[0]] if isinstance(call.args[0], GlobalVar) else call.args[0]
                if isinstance(kernel, nodes.PrimFunc):
                    _check_kernel_call(call, kernel)


def well_formed(obj: IRModule | Function, check_struct_info: bool = True) -> bool:
    """Whether a function or a module keeps every rule of the IR."""
    try:
        check_well_formed(obj, check_struct_info)
    except GraphError:
        return False
    return True
