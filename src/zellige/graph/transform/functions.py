"""Passes that change the signatures of functions, or which functions a module has."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zellige.graph import analysis, dims, nodes, types, visitors, walk
from zellige.graph.arrays import is_array
from zellige.graph.errors import GraphError, GraphTypeError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Call, Expr, Function, GlobalVar, SeqExpr, Var
from zellige.graph.pipelines import ModulePass
from zellige.graph.rewrite.cleanup import drop_unused, has_effect, with_exact_outputs
from zellige.graph.rewrite.driver import normalised
from zellige.graph.rewrite.inline import inline
from zellige.graph.transform.bindings import canonical


def _resolved(given: Mapping[Any, Any], candidates: Sequence[Any], kind: str) -> dict[Any, Any]:
    """`given`, whose keys may be names, by the parameters or symbols that they stand for."""
    found, named = {}, dict[Any, list[Any]]()
    for each in candidates:
        named.setdefault(each.name, []).append(each)
        named[each] = [each]
    for key, value in given.items():
        if len(meant := named.get(key, [])) != 1:
            message = f"the function has {len(meant) or 'no'} {kind}{'s' * bool(meant)} {str(key)!r}"
            raise GraphError(message, notes=[f"it has {[each.name for each in candidates]}"])
        if meant[0] in found:
            raise GraphError(f"the {kind} {key} is given twice")
        found[meant[0]] = value
    return found


def _substituted(function: Function, values: Mapping[Var, Expr], symbols: Mapping[Any, Any]) -> Function:
    for symbol, dim in symbols.items():
        (least, most), (low, high) = dims.bounds(symbol), dims.bounds(dim)
        if high < least or low > most:
            raise GraphTypeError(f"the symbol {symbol} is from {least} to {most}, not {dim}")
    mutator = visitors.Mutator()
    mutator.symbol_remap.update(symbols)
    mutator.var_remap.update(values)
    kept = [param for param in function.params if param not in values]
    attrs = dict(function.attrs)
    if "num_input" in attrs:
        attrs["num_input"] = sum(param not in values for param in function.params[: attrs["num_input"]])
    if written := attrs.get("inplace_indices"):
        if any(n >= 0 and function.params[n] in values for n in written):
            raise GraphError("a parameter that the function writes to cannot be bound")
        attrs["inplace_indices"] = [kept.index(function.params[n]) if n >= 0 else n for n in written]
    body = normalised(function).body
    result = mutator.visit_expr(Function(kept, body, function.ret_struct_info, function.is_pure, attrs))
    analysis.check_well_formed(result)
    return result


def bind_params(function: Function, given: Mapping[Any, Any]) -> Function:
    values = _resolved(given, function.params, "parameter")
    pairs: list[tuple[dims.Dim, dims.Dim]] = []
    for param, value in values.items():
        if is_array(value) or (isinstance(param.ty, types.TensorStructInfo) and not isinstance(value, Expr)):
            value = nodes.const(value, None if is_array(value) else param.ty.dtype)
        values[param] = value = nodes.as_expr(value)
        if not types.equations(value.ty, param.ty, pairs):
            raise GraphTypeError(f"the parameter {param} is {param.ty}, not {value.ty}")
    symbols: dict[dims.Symbol, dims.Dim] = {}
    if clash := dims.solve(pairs, symbols):
        raise GraphTypeError(f"the dimension {clash[0]} of the bound parameters is not provably {clash[1]}")
    return _substituted(function, values, symbols)


def bind_symbolic_vars(function: Function, given: Mapping[Any, Any]) -> Function:
    values = _resolved(given, analysis.defined_symbolic_vars(function), "symbol")
    return _substituted(function, {}, {symbol: dims.as_dim(value) for symbol, value in values.items()})


@ModulePass.maker
def BindParams(mod: IRModule, func_name: str, params: Mapping[Any, Any]) -> IRModule:
    """Makes constants of a function's parameters, which are given by name or as variables."""
    mod[func_name] = bind_params(mod[func_name], params)
    return mod


@ModulePass.maker
def BindSymbolicVars(mod: IRModule, binding_map: Mapping[Any, Any], func_name: str | None = None) -> IRModule:
    """Gives values to symbols, in the function `func_name` or in all that have them."""
    unused = set(binding_map)
    for name in [func_name] if func_name else list(mod):
        symbols = analysis.defined_symbolic_vars(mod[name]) if isinstance(mod[name], Function) else []
        # A private function's symbols follow from each call's arguments, whatever their names.
        keys = {*symbols, *(each.name for each in symbols if func_name or _is_entry(mod, name))}
        if mine := {key: value for key, value in binding_map.items() if key in keys}:
            mod[name], unused = bind_symbolic_vars(mod[name], mine), unused - keys
    if unused:
        raise GraphError(f"no function has the symbols {sorted(map(str, unused))}")
    return mod


def _is_entry(mod: IRModule, name: str) -> bool:
    return name == "main" or mod.is_public(name)


def without_unreachable(mod: IRModule, droppable: Iterable[str]) -> IRModule:
    kept = analysis.reachable(mod, set(mod) - set(droppable))
    return IRModule({name: member for name, member in mod.items() if name in kept or not kept}, mod.attrs)


def _is_proven(call: Call, callee: Function) -> bool:
    """Whether the arguments' types leave nothing for the callee to check on entry."""
    return types.proves(nodes.Tuple(call.args).ty, types.TupleStructInfo(callee.ty.params), {})


@ModulePass.maker
def DeadCodeElimination(mod: IRModule, entry_functions: Sequence[str] | None = None) -> IRModule:
    """Drops unused pure bindings, and the private functions that no public or entry function leads to."""
    entries = {mod.get_global_var(name).name for name in entry_functions or ()}
    callees: dict[Any, Any] = {v: f for n in mod for v, f in analysis.get_var2val(mod[n]).items()}
    callees.update(mod.functions)
    is_quiet: dict[Function, bool] = {}

    def is_harmless(call: Call) -> bool:
        """An unused call goes too, if its callee checks nothing."""
        if not isinstance(callee := callees.get(call.op), Function) or not _is_proven(call, callee):
            return False
        if callee not in is_quiet:
            is_quiet[callee] = False  # What a recursive call finds.
            is_quiet[callee] = not callee.checks_result and not any(map(keeps, callee.body.bindings))
        return is_quiet[callee]

    keeps = functools.partial(has_effect, is_harmless=is_harmless)
    mod = mod.map_functions(lambda function: function.with_body(drop_unused(function.body, keeps)))
    return without_unreachable(mod, [n for n in mod if n not in entries and not _is_entry(mod, n)])


class _Inliner(visitors.Mutator):
    def __init__(self, callees: Mapping[str, Function], insists: bool) -> None:
        super().__init__()
        self.callees, self.insists, self.underway = callees, insists, set[str]()
        self.inlined = functools.cache(self._inlined)

    def _inlined(self, name: str) -> Function:
        if name in self.underway:
            raise GraphError(f"{name} calls itself, and so cannot be inlined")
        self.underway.add(name)
        return self.visit_expr(normalised(self.callees[name]))

    def visit_call_(self, op: Call) -> Any:
        call = super().visit_call_(op)
        if _callee(call) not in self.callees:
            return call
        callee = self.inlined(call.op.name)
        kinds = {type(node) for node in walk.descendants(callee.body)}
        in_dataflow = nodes.If in kinds and self.builder_.current_block_is_dataflow()
        obstacles = {
            "defines a function": Function in kinds,
            "hides an effect": callee.is_pure and analysis.contains_impure_call(callee),
            "has an `if`, and is called in a dataflow block": in_dataflow,
        }
        if (why := next(filter(obstacles.get, obstacles), None)) and self.insists:
            raise GraphError(f"{call.op.name} cannot be inlined: it {why}", call.span)
        return call if why else inline(callee, call.args, {})

    def function(self, function: Function) -> Function:
        new = self.visit_expr(flat := normalised(function))
        return function if new is flat else with_exact_outputs(new)


def inline_functions(function: Function, given: Mapping[Any, Function]) -> Function:
    callees = {getattr(key, "name", key): callee for key, callee in given.items()}
    if len(callees) < len(given):
        raise GraphError("a function to inline is given twice, by name and by its GlobalVar")
    return _Inliner(callees, insists=True).function(function)


nodes.TRANSFORMS.update({each.__name__: each for each in (bind_params, bind_symbolic_vars, inline_functions)})


def _helpers(mod: IRModule) -> dict[str, Function]:
    """The private graph functions that some function names."""
    called = {var.name for _, member in mod.items() for var in analysis.all_global_vars(member)}
    return {n: f for n, f in mod.graph_functions().items() if n in called and not _is_entry(mod, n)}


@ModulePass.maker
def InlinePrivateFunctions(mod: IRModule) -> IRModule:
    """Copies private functions into their callers, unless they are recursive."""
    recursive = {var.name for group in analysis.detect_recursion(mod) for var in group}
    callees = {name: function for name, function in _helpers(mod).items() if name not in recursive}
    return without_unreachable(mod.map_functions(_Inliner(callees, insists=False).function), callees)


def _adjustable(mod: IRModule) -> dict[str, Function]:
    """The helpers that are only called, never passed on, and whose signature no attribute describes."""
    users = (node for name in mod for node in walk.descendants(mod[name]))
    parts = (part for node in users for part in (node.args if type(node) is Call else walk.children(node)))
    passed = {part.name for part in parts if isinstance(part, GlobalVar)}
    fixed = {"Composite", "inplace_indices", "num_input"}
    return {name: f for name, f in _helpers(mod).items() if name not in passed and fixed.isdisjoint(f.attrs)}


def _callee(value: Any) -> str:
    """The name of the module's function that `value` calls, or ""."""
    return value.op.name if isinstance(value, Call) and isinstance(value.op, GlobalVar) else ""


def _needed_params(function: Function) -> list[int]:
    read = set(walk.reads(function))
    kept = [param for param in function.params if param in read]
    used = set(walk.symbols_below(function.body))
    missing = used.union(types.symbols_in(function.ret_ty), *(types.symbols_in(p.ty) for p in kept))
    while missing := missing.difference(*(types.bare_symbols(param.ty) for param in kept)):
        definers = [p for p in function.params if not missing.isdisjoint(types.bare_symbols(p.ty))]
        kept += definers[:1]
        missing = missing.union(types.symbols_in(kept[-1].ty)) if definers else set()
    return [position for position, param in enumerate(function.params) if param in kept]


@ModulePass.maker
def RemoveUnusedParameters(mod: IRModule) -> IRModule:
    """Drops the parameters of private functions that are not read, and define no symbol that is needed."""
    mod, positions = mod.map_functions(normalised), dict[str, list[int]]()
    adjustable = _adjustable(mod)
    for call in (node for name in mod for node in walk.descendants(mod[name])):
        if (name := _callee(call)) in adjustable and not _is_proven(call, adjustable[name]):
            del adjustable[name]  # Its parameters' types are checks.
    for name, f in adjustable.items():
        if len(kept := _needed_params(f)) < len(f.params):
            mod[name] = Function([f.params[n] for n in kept], f.body, f.ret_ty, f.is_pure, f.attrs)
            positions[name] = kept

    def adapt(call: Call) -> Call:
        if (name := _callee(call)) not in positions:
            return call
        return Call(mod.get_global_var(name), [call.args[n] for n in positions[name]], span=call.span)

    return mod.map_functions(lambda function: visitors.mapped(function, Call, adapt))


def _items_read(mod: IRModule) -> dict[str, set[Any]]:
    """For each function, the items that callers take from its result. None stands for any other use."""
    found: dict[str, set[Any]] = {}
    for _, member in mod.items():
        callees = {var: name for var, each in analysis.get_var2val(member).items() if (name := _callee(each))}
        for node in walk.descendants(member):
            for part in filter(callees.__contains__, walk.children(node)):
                found.setdefault(callees[part], set()).add(getattr(node, "index", None))
    return found


@ModulePass.maker
def RemoveUnusedOutputs(mod: IRModule) -> IRModule:
    """Drops the results of private functions that no caller reads."""
    mod, changed = mod.map_functions(canonical), {}
    kept = {name: sorted(items) for name, items in _items_read(mod).items() if None not in items}
    for name, f in _adjustable(mod).items():
        whole: Any = analysis.get_var2val(f).get(f.body.body, f.body.body)
        is_known = isinstance(whole, nodes.Tuple) and not f.checks_result
        if is_known and name in kept and len(kept[name]) < len(whole):
            results = [whole[index] for index in kept[name]]
            body = SeqExpr(f.body.blocks, results if results[1:] else results[0])
            changed[name] = Function(f.params, body, None, f.is_pure, f.attrs)

    def adapt(call: Call) -> Expr:
        if (name := _callee(call)) not in changed:
            return call
        # The old result is rebuilt with gaps that nothing reads, and the clean-up takes it apart again.
        new, indices = Call(mod.get_global_var(name), call.args, span=call.span), kept[name]
        items = {old: new[n] if indices[1:] else new for n, old in enumerate(indices)}
        return nodes.Tuple(items.get(index, ()) for index in range(indices[-1] + 1))

    def update(function: Function) -> Function:
        new = visitors.mapped(function, Call, adapt)
        is_same = new is function and function not in changed.values()
        return function if is_same else with_exact_outputs(analysis.remove_all_unused(canonical(new)))

    mod.update(changed)
    return mod.map_functions(update)
