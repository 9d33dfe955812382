"""`FuseOpsByPattern`: each match becomes a function of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zellige.graph import nodes, types, walk
from zellige.graph.builder import Blocks, Names
from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.equality import structural_key
from zellige.graph.errors import GraphTypeError, user_span
from zellige.graph.module import IRModule, Pass, as_module
from zellige.graph.nodes import Binding, Expr, Function, Var
from zellige.graph.ops.registry import op_of
from zellige.graph.rewrite.cleanup import tidy
from zellige.graph.rewrite.driver import Round, normalised
from zellige.graph.rewrite.region import Region, Session

_STRUCTURAL = (p.CallPattern, p.TupleGetItemPattern, p.TuplePattern, p.UnorderedTuplePattern)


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


def _fusion_pattern(given: Any) -> FusionPattern:
    rule = FusionPattern(*given) if isinstance(given, tuple | list) and 2 <= len(given) <= 5 else given
    if not isinstance(rule, FusionPattern) or not isinstance(rule.pattern, p.DFPattern):
        raise GraphTypeError(
            f"FuseOpsByPattern takes named patterns, got {given!r}",
            user_span(),
            hint='write FuseOpsByPattern([("name", pattern)])',
        )
    return rule


def matched_variables(matcher: Matcher, region_values: Mapping[Var, Expr]) -> set[Var]:
    """The bindings that the latest match looked inside, with the aliases that led to them."""
    inside = set()
    for pattern in matcher.found:
        source = matcher.sources[pattern]
        while isinstance(pattern, _STRUCTURAL) and isinstance(source, Var) and source in region_values:
            inside.add(source)
            source = region_values[source]
    return inside


class FuseOpsByPattern(Pass):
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
        self.patterns = list(map(_fusion_pattern, patterns))
        self.bind_constants, self.annotate_codegen = bind_constants, annotate_codegen
        self.entry_functions = list(entry_functions or ())

    def __call__(self, mod: Any) -> IRModule:
        module = as_module(mod).clone()
        added: dict[Hashable, nodes.GlobalVar] = {}
        for name in self.entry_functions or list(module):
            function = module[name]
            if (
                isinstance(function, Function)
                and not {"Primitive", "Composite", "Codegen"} & function.attrs.keys()
            ):
                for pattern in self.patterns:
                    function = _Fusion(self, pattern, module, added).apply(function)
                module[name] = function
        return module


class _Fusion:
    """One pattern over one function."""

    def __init__(
        self,
        options: FuseOpsByPattern,
        rule: FusionPattern,
        module: IRModule,
        added: dict[Hashable, nodes.GlobalVar],
    ):
        self.options, self.rule, self.module, self.added = options, rule, module, added
        self.users: dict[Var, list[Var]] = defaultdict(list)
        self.returned: set[Var] = set()

    def apply(self, function: Function) -> Function:
        flat = normalised(function)
        self.returned = set(walk.reads(flat.body.body))
        for node in walk.descendants(flat):
            for var in dict.fromkeys(walk.reads(node.value)) if isinstance(node, Binding) else ():
                self.users[var].append(node.var)
        body = Round(self.collect, Session()).function(flat)
        return function if body is flat.body else flat.with_body(tidy(body)[0])

    def collect(self, region: Region) -> None:
        values = region.graph.values
        matcher, taken, groups = Matcher(values, reassociates=False), set[Var](), []
        bound_to = {value: var for var, value in values.items()}
        # Going backwards lets the largest match claim a binding before a part of it does.
        for var in reversed(values):
            if var in taken or isinstance(values[var], Var) or matcher.first(self.rule.pattern, var) is None:
                continue
            members = sorted(matched_variables(matcher, values), key=region.position.__getitem__)
            annotated = {
                name: matcher.found[each] if isinstance(each, _STRUCTURAL) else matcher.sources[each]
                for name, each in (self.rule.annotation_patterns or {}).items()
                if each in matcher.found
            }
            context = PatternCheckContext(
                values[var], annotated, {v: values[v] for v in members}, self.users, bound_to
            )
            if (
                members
                and taken.isdisjoint(members)
                and (self.rule.check is None or self.rule.check(context))
            ):
                taken.update(members)
                groups.append(context)
        for context in reversed(groups):
            self.extract(region, context)

    def extract(self, region: Region, match: PatternCheckContext) -> None:
        members = match.matched_bindings
        *inner, root = members
        escaping = (v for v in inner if v in self.returned or any(u not in members for u in self.users[v]))
        outputs = [*escaping, root]
        lifted = Var if self.options.bind_constants else (Var, nodes.Constant)
        parts = [node for value in members.values() for node in walk.descendants(value)]
        args: list[Any] = list(dict.fromkeys(n for n in parts if isinstance(n, lifted) and n not in members))
        defined = {symbol for arg in args for symbol in types.bare_symbols(arg.struct_info)}
        used = [s for each in (*args, *members) for s in types.symbols_in(each.struct_info)]
        used += (symbol for node in parts for symbol in walk.symbols_used(node))
        if sizes := [symbol for symbol in dict.fromkeys(used) if symbol not in defined]:
            args.append(nodes.ShapeExpr(sizes))
        function = self.composite(match, args, outputs)
        ops = filter(None, map(op_of, members.values()))
        hint = "_".join(["fused", *(op.name.replace(".", "_") for op in ops)])
        if self.options.annotate_codegen:
            codegen = self.rule.name.partition(".")[0]
            function, hint = _wrapped(function.without_attr("Primitive"), codegen), f"{hint}_{codegen}"
        key = structural_key(function)
        callee = self.added.get(key) or nodes.GlobalVar(self.module.unused_name(hint), function.struct_info)
        call = callee(*args)
        changes = {root: call} if len(outputs) == 1 else {var: call[i] for i, var in enumerate(outputs)}
        if region.offer(changes, ()) and key not in self.added:
            self.added[key] = callee
            is_exported = self.options.annotate_codegen
            self.module[callee] = (
                function.with_attr("global_symbol", callee.name) if is_exported else function
            )

    def composite(self, match: PatternCheckContext, args: Sequence[Any], outputs: Sequence[Var]) -> Function:
        copies = {arg: Var(getattr(arg, "name_hint", "param"), arg.struct_info) for arg in args}
        params, scope = list(copies.values()), Blocks(Names(), is_dataflow=True)
        for var, value in match.matched_bindings.items():
            copies[var] = scope.new_var(var.struct_info, is_output=var in outputs)
            scope.add(nodes.VarBinding(copies[var], walk.substitute(value, copies)))
        results = [copies[var] for var in outputs]
        attrs = {"Composite": self.rule.name, "Primitive": 1}
        attrs.update(self.rule.attrs_getter(match.annotated_expr) if self.rule.attrs_getter else {})
        return Function(
            params, scope.finish(results[0] if len(results) == 1 else nodes.Tuple(results)), attrs=attrs
        )


def _wrapped(composite: Function, codegen: str) -> Function:
    params = [Var(param.name_hint, param.struct_info) for param in composite.params]
    scope = Blocks(Names())
    result = scope.bind(scope.bind(composite, "local_func")(*params), "output")
    return Function(params, scope.finish(result), attrs={"Codegen": codegen})
