"""Rules that ask a callback for the replacement: those of `rewrite_bindings` and `rewrite_call`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.context import PatternContext
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.dpl.search import Search
from zellige.graph.errors import RewriteError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Expr, Var
from zellige.graph.ops.registry import op_name
from zellige.graph.rewrite.region import Region

GraphCallback = Callable[[dict[p.DFPattern, Var], Mapping[Var, Expr]], Mapping[Var, Any] | None]
CallCallback = Callable[[Any, dict[p.DFPattern, Any]], Any]


class GraphRule:
    def __init__(self, context: PatternContext, callback: GraphCallback) -> None:
        self.pattern, self.callback = context, callback

    def collect(self, region: Region, module: IRModule | None, renames: dict[Any, Any]) -> None:
        search = Search(self.pattern, region.bindings)
        search.retire(region.replaced)
        values, declined = search.graph.values, region.session.declined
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
            if changes and region.offer(changes, variables):
                search.retire(changes)
            else:
                declined.add(key)


def _alternatives(pattern: p.DFPattern, *above: p.OrPattern) -> Iterator[tuple[p.DFPattern, tuple[Any, ...]]]:
    """The branches of a top-level `|`, each with the `OrPattern`s above it."""
    if isinstance(pattern, p.OrPattern):
        yield from _alternatives(pattern.left, *above, pattern)
        yield from _alternatives(pattern.right, *above, pattern)
    else:
        yield pattern, above


class CallRule:
    def __init__(self, pattern: p.DFPattern, callback: CallCallback) -> None:
        self.pattern, self.callback = pattern, callback

    def collect(self, region: Region, module: IRModule | None, renames: dict[Any, Any]) -> None:
        matcher, branches = Matcher(region.graph.values), list(_alternatives(self.pattern))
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
