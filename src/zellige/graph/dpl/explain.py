"""Why a pattern does not match: the candidate that got furthest, and the constraint that stopped it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zellige.graph import walk
from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.context import PatternContext
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.dpl.search import Search, UseDef
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, BindingBlock, Function, Op, SeqExpr, Var
from zellige.graph.regions import regions_of

_MOST_SHOWN_DEPTH = 4


def describe(pattern: Any, depth: int = 0) -> str:
    """A pattern as short text, in which `*` is a wildcard."""

    def each(patterns: Sequence[Any]) -> str:
        return ", ".join(describe(inner, depth + 1) for inner in patterns)

    if depth > _MOST_SHOWN_DEPTH:
        return "..."
    inner = describe(pattern.pattern, depth) if hasattr(pattern, "pattern") else ""
    match pattern:
        case p.WildcardPattern():
            return "*"
        case p.ConstantPattern():
            return "is_const()"
        case p.VarPattern() | p.GlobalVarPattern():
            kind = (
                "gv"
                if isinstance(pattern, p.GlobalVarPattern)
                else "dfv"
                if isinstance(pattern, p.DataflowVarPattern)
                else "var"
            )
            return f"is_{kind}({repr(pattern.name) * bool(pattern.name)})"
        case p.ExternFuncPattern():
            return f"ExternFunc({pattern.global_symbol!r})"
        case p.ExprPattern():
            return str(pattern.expr)
        case p.CallPattern():
            more = ", ..." * pattern.varg_default_wildcard
            return f"{describe(pattern.op, depth)}({each(pattern.args)}{more})"
        case p.FunctionPattern():
            return f"function({each(pattern.params or ())}): {each([pattern.body])}"
        case p.TuplePattern() | p.UnorderedTuplePattern():
            return (
                f"({each(pattern.fields)})"
                if isinstance(pattern, p.TuplePattern)
                else f"{{{each(pattern.fields)}}}"
            )
        case p.TupleGetItemPattern():
            return f"{each([pattern.tuple])}[{'*' if pattern.index < 0 else pattern.index}]"
        case p.OrPattern() | p.AndPattern():
            sign = "|" if isinstance(pattern, p.OrPattern) else "&"
            return f"({each([pattern.left])} {sign} {each([pattern.right])})"
        case p.NotPattern():
            return f"~{each([pattern.reject])}"
        case p.PrimArrPattern():
            return f"is_shape({pattern.fields})"
        case p.DataTypePattern():
            return f"{inner}.has_dtype({pattern.dtype!r})"
        case p.ShapePattern():
            return f"{inner}.has_shape({pattern.shape})"
        case p.StructInfoPattern():
            return f"{inner}.has_struct_info({pattern.struct_info})"
        case p.AttrPattern():
            return f"{inner}.has_attr({pattern.attrs})"
    return inner


class _Furthest(Matcher):
    """Remembers the dead end at which the most had matched."""

    progress, reason = -1, ""

    def fail(self, pattern: p.DFPattern, expr: Any, why: Callable[[], str]) -> None:
        operators = sum(isinstance(node, Op) for each, node in self.found.items() if each is not pattern)
        if (progress := 100 * operators + len(self.found)) <= self.progress:
            return
        self.progress = progress
        if isinstance(expr, Op):
            call = next(c for c in reversed(self.found) if isinstance(c, p.CallPattern))
            self.reason = f"{self.sources[call]} calls {expr}, not {describe(pattern)}"
        else:
            self.reason = f"{expr} does not match {describe(pattern)}: {why()}"


def _where(binding: Binding) -> str:
    span = getattr(binding.value, "span", None)
    return f"{binding.var} = {binding.value}" + (f"  ({span})" if span else "")


def all_regions(graph: Any) -> Iterator[Sequence[Binding]]:
    """Every run of bindings that a match can lie in."""
    if isinstance(graph, BindingBlock):
        yield graph.bindings
        return
    functions = (
        [f for _, f in graph.items() if isinstance(f, Function)] if isinstance(graph, IRModule) else [graph]
    )
    for node in (node for function in functions for node in walk.descendants(function)):
        for block in node.blocks if isinstance(node, SeqExpr) else ():
            yield from (bindings for bindings, is_region in regions_of(block) if is_region)


def _explain_expression(pattern: p.DFPattern, graph: Any) -> str:
    matched, best = [], (-1, "the graph has no bindings")
    for region in all_regions(graph):
        values = UseDef(region).values
        for binding in (binding for binding in region if binding.var in values):
            matcher = _Furthest(values)
            if matcher.first(pattern, binding.var) is not None:
                matched.append(binding)
            elif matcher.progress > best[0]:
                best = matcher.progress, f"nearest: {_where(binding)}\n  failed: {matcher.reason}"
    if matched:
        return "\n  ".join([f"{describe(pattern)} matches", *map(_where, matched)])
    return f"{describe(pattern)} does not match\n  {best[1]}"


class _FurthestSearch(Search):
    looks_ahead = False
    progress, reason, nearest = (-1, 0), "", ""

    def fail(self, pattern: p.DFPattern, var: Var | None, why: Callable[[], str]) -> None:
        placed = {each: v for each, v in self.placed.items() if each is not pattern or var is None}
        if len(placed) < self.progress[0]:
            return
        reason, detail = why(), 10**6
        if not reason and var is None:
            step = self.steps[len(placed)]
            origin = (
                f"no other reader of {placed[step.anchor]}"
                if step.anchor and step.path == (True,)
                else "no variable"
            )
            reason, detail = f"{origin} is left for {describe(pattern)}", 1
        elif not reason and var is not None:
            matcher = _Furthest(self.values)
            matcher.first(pattern, var)
            reason, detail = matcher.reason, matcher.progress
        if (len(placed), detail) > self.progress:
            self.progress, self.reason = (len(placed), detail), reason
            self.nearest = ", ".join(f"{describe(each)} = {v}" for each, v in placed.items())


def _explain_context(context: PatternContext, graph: Any) -> str:
    best = (-1, 0), "the pattern has no edges" if not context.edges else "the graph has no bindings"
    for region in all_regions(graph):
        search = _FurthestSearch(context, region)
        if match := next(search.matches(), None):
            return "\n  ".join(["the pattern matches", *(f"{describe(k)} = {v}" for k, v in match.items())])
        if search.progress > best[0]:
            best = search.progress, f"nearest: {search.nearest or 'nothing'}\n  failed: {search.reason}"
    return f"the pattern does not match\n  {best[1]}"


def explain(pattern: Any, graph: Any) -> str:
    """Where a pattern matches in a function or a module; else the nearest candidate and why it fails.

    `pattern` is an expression pattern, a `PatternContext` or a rewriter.
    """
    if isinstance(pattern, PatternContext):
        return _explain_context(pattern, graph)
    if isinstance(pattern, p.DFPattern):
        return _explain_expression(pattern, graph)
    return "\n".join(explain(each, graph) for each in pattern.patterns)
