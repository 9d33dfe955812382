"""`PatternMatchingRewriter`, which runs rules, and its short forms `rewrite_call` and `rewrite_bindings`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zellige.graph import nodes, pipelines
from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.context import PatternContext
from zellige.graph.dpl.explain import explain
from zellige.graph.errors import GraphTypeError
from zellige.graph.module import IRModule
from zellige.graph.rewrite import driver, examples
from zellige.graph.rewrite.callbacks import CallCallback, CallRule, GraphCallback, GraphRule
from zellige.graph.rewrite.region import Region

_Rule = CallRule | GraphRule | examples.ExampleRule
"""A rule's `collect` offers replacements to a region. `renames` records what it has added to `module`."""


class PatternMatchingRewriter(pipelines.Pass):
    """Rewrite rules, callable on a function or a module. In `r1 | r2`, `r1` has priority."""

    def __init__(self, rules: Iterable[_Rule]) -> None:
        self._rules = tuple(rules)

    @classmethod
    def from_pattern(cls, pattern: p.DFPattern | PatternContext, func: Any) -> PatternMatchingRewriter:
        """The rule of `rewrite_call`, or for a `PatternContext` that of `rewrite_bindings`."""
        is_callback = callable(func) and not isinstance(func, nodes.Expr)
        if not isinstance(pattern, p.DFPattern | PatternContext) or not is_callback:
            got = f"{type(pattern).__name__} and {type(func).__name__}"
            raise GraphTypeError(f"expected a pattern and then a callback, got {got}")
        rule = CallRule(pattern, func) if isinstance(pattern, p.DFPattern) else GraphRule(pattern, func)
        return cls([rule])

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

    def explain(self, graph: Any) -> str:
        """Where each rule's pattern matches, or its nearest candidate and why that fails."""
        return explain(self, graph)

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

        def rewritten(function: nodes.Function) -> nodes.Function:
            return driver.rewrite(function, collect, tries_result, *limits)

        if result is not None:
            result.update({name: rewritten(each) for name, each in mod.graph_functions().items()})
        after = rewritten(mod) if result is None else result
        if verify:
            from zellige.graph.verification import assert_same_results

            assert_same_results(mod, after)
        return after


def rewrite_call(
    pattern: p.DFPattern,
    rewriter: CallCallback,
    func: Any,
    *,
    verify: bool = False,
    max_rounds: int | None = None,
) -> Any:
    """Replace each value that matches by `rewriter(value, {pattern: value})`, until nothing changes.

    Returning the value itself declines.
    """
    if isinstance(pattern, PatternContext):
        hint = "give a PatternContext to rewrite_bindings"
        raise GraphTypeError("rewrite_call takes one pattern", hint=hint)
    return PatternMatchingRewriter.from_pattern(pattern, rewriter)(func, verify=verify, max_rounds=max_rounds)


def rewrite_bindings(
    ctx: PatternContext,
    rewriter: GraphCallback,
    func: Any,
    *,
    verify: bool = False,
    max_rounds: int | None = None,
) -> Any:
    """For each match, apply `rewriter({pattern: variable}, {variable: value})`, until nothing changes.

    It returns `{variable: expression}`. An empty dict declines.
    """
    if isinstance(ctx, p.DFPattern):
        hint = "give one pattern to rewrite_call"
        raise GraphTypeError("rewrite_bindings takes a PatternContext", hint=hint)
    return PatternMatchingRewriter.from_pattern(ctx, rewriter)(func, verify=verify, max_rounds=max_rounds)
