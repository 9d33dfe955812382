"""`FuseOpsByPattern`, by which each match becomes a function of its own, and a registry of its patterns."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zellige.graph import equality, nodes, pipelines, types, walk
from zellige.graph.builder import Blocks
from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.errors import GraphTypeError
from zellige.graph.module import IRModule, as_module
from zellige.graph.nodes import Binding, Expr, Function, Var
from zellige.graph.ops.registry import op_of
from zellige.graph.rewrite import cleanup, driver
from zellige.graph.rewrite.region import Region, Session

_STRUCTURAL = (p.CallPattern, p.TupleGetItemPattern, p.Fields)


@dataclass(frozen=True)
class PatternCheckContext:
    """What a `FusionPattern`'s `check` is told about a match."""

    matched_expr: Expr
    annotated_expr: Mapping[str, Expr]
    matched_bindings: Mapping[Var, Expr]
    var_usages: Mapping[Var, Sequence[Var]]
    value_to_bound_var: Mapping[Expr, Var]


@dataclass(frozen=True)
class FusionPattern:
    """A named pattern to fuse. `check` may refuse a match, and `attrs_getter` adds attributes."""

    name: str
    pattern: p.DFPattern
    annotation_patterns: Mapping[str, p.DFPattern] | None = None
    check: Callable[[PatternCheckContext], bool] | None = None
    attrs_getter: Callable[[Mapping[str, Expr]], Mapping[str, Any]] | None = None


def fusion_pattern(given: Any) -> FusionPattern:
    rule = FusionPattern(*given) if isinstance(given, tuple | list) and 2 <= len(given) <= 5 else given
    if not isinstance(rule, FusionPattern) or not isinstance(rule.pattern, p.DFPattern):
        hint = 'write FuseOpsByPattern([("name", pattern)])'
        raise GraphTypeError(f"FuseOpsByPattern takes named patterns, got {given!r}", hint=hint)
    return rule


_registry: dict[str, FusionPattern] = {}
get_pattern = _registry.get


def register_patterns(patterns: Iterable[FusionPattern | tuple[Any, ...]]) -> None:
    """Keep patterns under their names. A later one has priority, and replaces one of the same name."""
    for rule in map(fusion_pattern, patterns):
        remove_patterns([rule.name])
        _registry[rule.name] = rule


def remove_patterns(names: Iterable[str]) -> None:
    for name in names:
        _registry.pop(name, None)


def get_patterns_with_prefix(prefix: str) -> list[FusionPattern]:
    """The registered patterns whose names begin so, in the order that `FuseOpsByPattern` wants."""
    return [rule for name, rule in reversed(_registry.items()) if name.startswith(prefix)]


def matched_variables(matcher: Matcher) -> set[Var]:
    """The bindings that the latest match looked inside, with the aliases that led to them."""
    inside = set()
    for pattern in matcher.found:
        source = matcher.sources[pattern]
        while isinstance(pattern, _STRUCTURAL) and isinstance(source, Var) and source in matcher.var2val:
            inside.add(source)
            source = matcher.var2val[source]
    return inside


class FuseOpsByPattern(pipelines.Pass):
    """Move each match into a private function with the attributes `Composite` and `Primitive`.

    Earlier patterns win. Unless `bind_constants`, constants become parameters. `annotate_codegen`
    wraps each function in one whose `Codegen` is the pattern's name up to its first dot.
    """

    def __init__(
        self,
        patterns: Iterable[FusionPattern | tuple[Any, ...]],
        bind_constants: bool = True,
        annotate_codegen: bool = False,
        entry_functions: Iterable[str] | None = None,
    ) -> None:
        self.patterns = list(map(fusion_pattern, patterns))
        self.bind_constants, self.annotate_codegen = bind_constants, annotate_codegen
        self.entry_functions = list(entry_functions or ())

    def _transform(self, mod: Any) -> IRModule:
        fusion = _Fusion(module := as_module(mod).clone(), not self.bind_constants, self.annotate_codegen)
        for name in entries_of(module, self.entry_functions):
            for fusion.rule in self.patterns:
                module[name] = fusion.apply(module[name])
        return module


def entries_of(module: IRModule, names: Iterable[str] = ()) -> list[str]:
    """The graph functions that are no result of fusion themselves."""
    functions = [name for name in names or module if isinstance(module[name], Function)]
    return [name for name in functions if not {"Primitive", "Composite", "Codegen"} & {*module[name].attrs}]


class Outliner:
    """Moves groups of bindings into new functions of `module`, of which equal ones are shared."""

    def __init__(self, module: IRModule, lifts_constants: bool = False, wraps: bool = False) -> None:
        self.module, self.wraps = module, wraps
        self.lifted = (Var, nodes.Constant) if lifts_constants else (Var,)
        self.added: dict[Hashable, nodes.GlobalVar] = {}

    def collect(self, region: Region) -> None:
        """Call `outline` for each group."""
        raise NotImplementedError

    def apply(self, function: Function) -> Function:
        flat, self.moved, self.returned = driver.normalised(function), set[Var](), set[Var]()
        self.users, self.place = defaultdict[Var, list[Var]](list), dict[Var, int]()
        for node in walk.descendants(flat):
            if isinstance(node, nodes.SeqExpr):
                self.returned.update(walk.reads(node.body))
            elif isinstance(node, Binding) and not isinstance(node.value, Function):
                self.place[node.var] = len(self.place)
                for var in dict.fromkeys(walk.reads(getattr(node.value, "cond", node.value))):
                    self.users[var].append(node.var)
        body = driver.Round(self.collect, Session(), flat.params).sequence(flat.body)
        if body is flat.body:
            return function
        return flat.with_body(cleanup.tidy(body, keeps=lambda binding: binding.var not in self.moved)[0])

    def outputs(self, members: Mapping[Var, Expr]) -> list[Var]:
        """The last member and those that others read, in the order of their first readers."""
        *_, last = members
        first = {v: next((self.place[u] for u in self.users[v] if u not in members), None) for v in members}
        found = [var for var in members if first[var] is not None or var in self.returned or var is last]
        return sorted(found, key=lambda var: first[var] or len(self.place))

    def outline(
        self, region: Region, group: Sequence[Var], hint: str, attrs: Mapping[str, Any], *order: Expr
    ) -> None:
        """Those parameters that are in `order` come first, and the others as they are read."""
        members = {var: region.values[var] for var in group}
        parts = [node for value in members.values() for node in walk.descendants(value)]
        args: list[Any] = [x for x in dict.fromkeys(parts) if isinstance(x, self.lifted) and x not in members]
        rank = {each: n for n, each in enumerate(dict.fromkeys(order))}
        args.sort(key=lambda arg: rank.get(arg, len(rank)))
        defined = {symbol for arg in args for symbol in types.bare_symbols(arg.struct_info)}
        used = [s for each in (*args, *members) for s in types.symbols_in(each.struct_info)]
        used += (symbol for node in parts for symbol in walk.symbols_used(node))
        if sizes := [symbol for symbol in dict.fromkeys(used) if symbol not in defined]:
            args.append(nodes.ShapeExpr(sizes))
        function = self.function(members, args, outputs := self.outputs(members), attrs)
        if self.wraps:
            function = _wrapped(function.without_attr("Primitive"), attrs["Composite"].partition(".")[0])
        codegen, key = function.attrs.get("Codegen"), equality.structural_key(function)
        if (callee := self.added.get(key)) is None:
            name = self.module.unused_name(hint, "", f"_{codegen}" if codegen else "")
            callee = nodes.GlobalVar(name, function.struct_info)
        call = callee(*args)
        if region.offer({var: call[i] if outputs[1:] else call for i, var in enumerate(outputs)}, ()):
            self.moved |= members.keys() - outputs
            self.added[key] = callee
            self.module[callee] = function.with_attr("global_symbol", callee.name) if codegen else function

    def adapted(self, value: Any, scope: Blocks, copies: dict[Any, Any]) -> Any:
        return walk.substitute(value, copies)

    def function(self, members: Any, args: Sequence[Any], outputs: Sequence[Var], attrs: Any) -> Function:
        copies = {arg: Var(getattr(arg, "name_hint", "param"), arg.struct_info) for arg in args}
        params, scope, lasting = list(copies.values()), Blocks(is_dataflow="Composite" in attrs), set(outputs)
        for var, value in members.items():
            copies[var] = scope.new_var(var.struct_info, is_output=var in lasting)
            scope.add(nodes.VarBinding(copies[var], self.adapted(value, scope, copies)))
        results = [copies[var] for var in outputs]
        return Function(params, scope.finish(results if results[1:] else results[0]), attrs=attrs)


class _Fusion(Outliner):
    rule: FusionPattern

    def collect(self, region: Region) -> None:
        values = region.values
        matcher, taken, groups = Matcher(values, reassociates=False), set[Var](), []
        bound_to = {value: var for var, value in values.items()}
        # Going backwards lets the largest match claim a binding before a part of it does.
        for var in reversed(values):
            if var in taken or isinstance(values[var], Var) or matcher.first(self.rule.pattern, var) is None:
                continue
            members = sorted(matched_variables(matcher), key=region.position.__getitem__)
            annotated = {
                name: matcher.found[each] if isinstance(each, _STRUCTURAL) else matcher.sources[each]
                for name, each in (self.rule.annotation_patterns or {}).items()
                if each in matcher.found
            }
            bindings = {member: values[member] for member in members}
            context = PatternCheckContext(values[var], annotated, bindings, self.users, bound_to)
            if members and taken.isdisjoint(members) and (not self.rule.check or self.rule.check(context)):
                taken.update(members)
                # The pattern orders the parameters, so that each has one role however the graph is spelt.
                groups.append((context, [matcher.sources[each] for each in matcher.found]))
        for context, order in reversed(groups):
            attrs = {"Composite": self.rule.name, "Primitive": 1}
            attrs.update(self.rule.attrs_getter(context.annotated_expr) if self.rule.attrs_getter else {})
            ops = filter(None, map(op_of, context.matched_bindings.values()))
            hint = "_".join(["fused", *(op.name.replace(".", "_") for op in ops)])
            self.outline(region, list(context.matched_bindings), hint, attrs, *order)


def _wrapped(composite: Function, codegen: str) -> Function:
    params = [Var(param.name_hint, param.struct_info) for param in composite.params]
    scope = Blocks()
    result = scope.bind(scope.bind(composite, "local_func")(*params), "output")
    return Function(params, scope.finish(result), attrs={"Codegen": codegen})
