"""Why a pattern does not match: the candidate that got furthest, and the constraint that stopped it."""

from collections.abc import Callable
from typing import Any

from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.context import PatternContext
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.dpl.scattered import is_root
from zellige.graph.dpl.search import Search, all_regions
from zellige.graph.errors import GraphTypeError
from zellige.graph.nodes import Op, Var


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
            self.reason = f"{self.sources[call]} calls {expr}, not {pattern}"
        else:
            self.reason = f"{expr} does not match {pattern}: {why()}"


def _explain_expression(pattern: p.DFPattern, graph: Any) -> str:
    matched, best = [], (-1, "the graph has no bindings")
    for region in all_regions(graph):
        for var, value in region.values.items():
            matcher, span = _Furthest(region.values), getattr(value, "span", None)
            where = f"{var} = {value}" + (f"  ({span})" if span else "")
            if is_root(pattern, var, region, matcher):
                matched.append(where)
            elif matcher.progress > best[0]:
                best = matcher.progress, f"nearest: {where}\n  failed: {matcher.reason}"
    return f"{pattern} " + "\n  ".join(["matches", *matched] if matched else ["does not match", best[1]])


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
            anchor = step.anchor if step.path == (True,) else None
            origin = f"no other reader of {placed[anchor]}" if anchor else "no variable"
            reason, detail = f"{origin} is left for {pattern}", 1
        elif not reason and var is not None:
            matcher = _Furthest(self.values)
            matcher.first(pattern, var)
            reason, detail = matcher.reason, matcher.progress
        if (len(placed), detail) > self.progress:
            self.progress, self.reason = (len(placed), detail), reason
            self.nearest = ", ".join(f"{each} = {v}" for each, v in placed.items())


def _explain_context(context: PatternContext, graph: Any) -> str:
    best = (-1, 0), "the pattern has no edges" if not context.edges else "the graph has no bindings"
    for region in all_regions(graph):
        search = _FurthestSearch(context, region)
        if match := next(search.matches(), None):
            return "\n  ".join(["the pattern matches", *(f"{k} = {v}" for k, v in match.items())])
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
    if isinstance(pattern, p.PatternSeq) or not hasattr(pattern, "patterns"):
        message = f"expected a pattern, a PatternContext or a rewriter, got {type(pattern).__name__}"
        hint = "the pattern comes before the graph; for `a >> b`, pass the context that it was made in"
        raise GraphTypeError(message, hint=hint)
    return "\n".join(explain(each, graph) for each in pattern.patterns)
