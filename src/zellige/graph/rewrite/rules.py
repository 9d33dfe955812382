"""`PatternMatchingRewriter`, and its rules that ask a callback: `rewrite_call` and `rewrite_bindings`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from zellige.graph import pipelines
from zellige.graph.dpl import DFPattern, OrPattern
from zellige.graph.dpl.context import Explainable, PatternContext
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.dpl.search import Search
from zellige.graph.errors import GraphTypeError, RewriteError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Expr, Function, Var
from zellige.graph.ops.registry import op_name
from zellige.graph.rewrite import driver, examples
from zellige.graph.rewrite.region import Region

OnGraph = Callable[[dict[DFPattern, Var], Mapping[Var, Expr]], Mapping[Var, Any] | None]
OnCall = Callable[[Any, dict[DFPattern, Any]], Any]


class GraphRule:
    def __init__(self, context: PatternContext, callback: OnGraph) -> None:
        self.pattern, self.callback = context, callback

    def collect(self, region: Region, module: IRModule | None, renames: dict[Any, Any]) -> None:
        search = Search(self.pattern, region)
        search.retire(region.replaced)
        values, declined = region.values, region.session.declined
        view, users = MappingProxyType(values), {edge.user for edge in self.pattern.edges}
        for match in search.matches():
            # Variables that look alike and merely swap roles are still the group that was declined.
            members = frozenset((var, each in users and values.get(var)) for each, var in match.items())
            key = self, members, *((var.struct_info, op_name(values.get(var))) for var in match.values())
            if key in declined:
                continue
            variables = list(match.values())
            answer = self.callback(match, view) or {}
            if not isinstance(answer, Mapping):
                expected = "a dict from variables to expressions"
                raise RewriteError(f"the callback must return {expected}, not {answer!r}")
            changes = {v: new for v, new in answer.items() if new is not v and new is not values.get(v)}
            if region.offer(changes, variables):
                search.retire(changes)
            else:
                declined.add(key)


def _alternatives(pattern: DFPattern, *above: OrPattern) -> Iterator[tuple[DFPattern, tuple[Any, ...]]]:
    """The branches of a top-level `|`, each with the `OrPattern`s above it."""
    if isinstance(pattern, OrPattern):
        yield from _alternatives(pattern.left, *above, pattern)
        yield from _alternatives(pattern.right, *above, pattern)
    else:
        yield pattern, above


class CallRule:
    def __init__(self, pattern: DFPattern, callback: OnCall) -> None:
        self.pattern, self.callback = pattern, callback

    def collect(self, region: Region, module: IRModule | None, renames: dict[Any, Any]) -> None:
        matcher, branches = Matcher(region.values), list(_alternatives(self.pattern))
        for var, value in region.candidates(self.pattern):
            for branch, above in branches:
                if (found := matcher.first(branch, var)) is None:
                    continue
                if (key := (self, branch, *found.values())) in region.session.declined:
                    continue
                answer = self.callback(value, {**found, **dict.fromkeys(above, value)})
                if answer is value or answer is None:
                    region.session.declined.add(key)
                    continue
                # A matched value that is used again stays the binding that it is.
                sources = ((node, matcher.sources[each]) for each, node in found.items())
                known = {node: s for node, s in sources if isinstance(s, Var) and s not in (node, var)}
                if region.offer({var: answer}, [var, *known.values()], known):
                    break


_Rule = CallRule | GraphRule | examples.ExampleRule
"""A rule's `collect` offers replacements to a region. `renames` records what it has added to `module`."""


class PatternMatchingRewriter(pipelines.Pass, Explainable):
    """Rewrite rules, callable on a function or a module. In `r1 | r2`, `r1` has priority."""

    def __init__(self, rules: Iterable[_Rule]) -> None:
        self._rules = tuple(rules)

    @classmethod
    def from_pattern(cls, pattern: DFPattern | PatternContext, func: Any) -> PatternMatchingRewriter:
        """The rule of `rewrite_call`, or for a `PatternContext` that of `rewrite_bindings`."""
        is_callback = callable(func) and not isinstance(func, Expr)
        if not isinstance(pattern, DFPattern | PatternContext) or not is_callback:
            got = f"{type(pattern).__name__} and {type(func).__name__}"
            raise GraphTypeError(f"expected a pattern and then a callback, got {got}")
        return cls([CallRule(pattern, func) if isinstance(pattern, DFPattern) else GraphRule(pattern, func)])

    @classmethod
    def from_module(cls, mod: IRModule) -> PatternMatchingRewriter:
        """The rule that turns what the module's `pattern` computes into its `replacement`."""
        return cls([examples.ExampleRule(mod)])

    @property
    def patterns(self) -> list[Any]:
        return [rule.pattern for rule in self._rules]

    def __or__(self, other: PatternMatchingRewriter) -> PatternMatchingRewriter:
        if not isinstance(other, PatternMatchingRewriter):
            return NotImplemented
        return PatternMatchingRewriter(self._rules + other._rules)

    def __call__(
        self, mod: Any, *, verify: bool = False, max_rounds: int | None = None, stop_after: int | None = None
    ) -> Any:
        """A rewritten copy. With `verify`, both versions run on random inputs and must agree.

        To need more than `max_rounds` is an error. After `stop_after` rounds, what still matches stays.
        """
        return self._run(lambda given: self._rewritten(given, verify, max_rounds, stop_after), mod)

    def _rewritten(self, mod: Any, verify: bool, *limits: int | None) -> Any:
        result = mod.clone() if isinstance(mod, IRModule) else None
        renames: dict[_Rule, dict[Any, Any]] = {rule: {} for rule in self._rules}
        tries_result = any(isinstance(rule, CallRule) for rule in self._rules)

        def collect(region: Region) -> None:
            for rule in self._rules:
                rule.collect(region, result, renames[rule])

        def rewritten(function: Function) -> Function:
            return driver.rewrite(function, collect, tries_result, *limits)

        if result is not None:
            result.update({name: rewritten(each) for name, each in mod.graph_functions().items()})
        after = rewritten(mod) if result is None else result
        if verify:
            from zellige.graph.verification import assert_same_results

            assert_same_results(mod, after)
        return after


def rewrite_call(
    pattern: DFPattern, rewriter: OnCall, func: Any, *, verify: bool = False, max_rounds: int | None = None
) -> Any:
    """Replace each value that matches by `rewriter(value, {pattern: value})`, until nothing changes.

    Returning the value itself declines.
    """
    if isinstance(pattern, PatternContext):
        hint = "give a PatternContext to rewrite_bindings"
        raise GraphTypeError("rewrite_call takes one pattern", hint=hint)
    return PatternMatchingRewriter.from_pattern(pattern, rewriter)(func, verify=verify, max_rounds=max_rounds)


def rewrite_bindings(
    ctx: PatternContext, rewriter: OnGraph, func: Any, *, verify: bool = False, max_rounds: int | None = None
) -> Any:
    """For each match, apply `rewriter({pattern: variable}, {variable: value})`, until nothing changes.

    It returns `{variable: expression}`. An empty dict declines.
    """
    if isinstance(ctx, DFPattern):
        hint = "give one pattern to rewrite_call"
        raise GraphTypeError("rewrite_bindings takes a PatternContext", hint=hint)
    return PatternMatchingRewriter.from_pattern(ctx, rewriter)(func, verify=verify, max_rounds=max_rounds)
