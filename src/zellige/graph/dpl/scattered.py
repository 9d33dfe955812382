"""Matching a tuple pattern against separate bindings, which are never packed into a tuple."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from zellige.graph.analysis import UseDef
from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.nodes import Var


def parts_of(pattern: Any) -> list[tuple[p.DFPattern, int]]:
    """The patterns in `pattern`, nearest first, each with the number of bindings that lie above it."""
    found, seen = [(pattern, 0)], {pattern}
    for each, depth in found:
        below = [(each.pattern, depth)] if hasattr(each, "pattern") else []
        listed = getattr(each, "args", getattr(each, "fields", ()))
        operands = [each.tuple] if hasattr(each, "tuple") else listed
        below += ((operand, depth + 1) for operand in operands)
        found += (pair for pair in below if pair[0] not in seen)
        seen.update(part for part, _ in below)
    return found


class Scattered(p.DFPattern):
    """A tuple pattern whose members may also be bindings of their own."""

    def __init__(self, pattern: Any) -> None:
        self.pattern, self.fields = pattern, pattern.fields
        self._parts = [parts_of(field) for field in self.fields]

    def matches(
        self, graph: UseDef, matcher: Matcher, first: Var, taken: Container[Var] = ()
    ) -> Iterator[list[Var]]:
        """The members of each match that starts at `first`. Meanwhile `matcher` describes that match."""

        def extend(chosen: list[Var], options: Iterable[Var]) -> Iterator[list[Var]]:
            for var in options:
                if var in chosen or var in taken or var not in graph.values:
                    continue
                for _ in matcher.ways(self.fields[len(chosen)], var):
                    members = [*chosen, var]
                    if len(members) < len(self.fields):
                        yield from extend(members, _nearby(graph, matcher, self._parts[len(members)]))
                    elif matcher.solves(self, var) and not self._is_read_early(graph, matcher, members):
                        yield members

        matcher.found, matcher.equations = {}, []
        return extend([], [first])

    def _is_read_early(self, graph: UseDef, matcher: Matcher, members: Sequence[Var]) -> bool:
        last = max(members, key=graph.position.__getitem__)
        inputs = p.WildcardPattern | p.StructInfoPattern
        inside = {matcher.sources[each] for each in matcher.found if not isinstance(each, inputs)}
        for var in members:
            for user in graph.users.get(var, ()):
                if graph.position[user] <= graph.position[last] and user not in inside:
                    matcher.fail(self, var, lambda: f"{user} reads it before {last} is bound")  # noqa: B023
                    return True
        return False


def _nearby(graph: UseDef, matcher: Matcher, parts: Sequence[tuple[p.DFPattern, int]]) -> Iterable[Var]:
    """The bindings that can match a member, given what it shares with the members before it."""
    for part, depth in parts:
        if part in matcher.found and isinstance(source := matcher.sources[part], Var):
            reached = frontier = {source}
            for _ in range(depth):
                frontier = {user for var in frontier for user in graph.users.get(var, ())}
                reached = reached | frontier
            return sorted(reached & graph.values.keys(), key=graph.position.__getitem__)
    return graph.values


def is_root(pattern: p.DFPattern, var: Var, graph: UseDef, matcher: Matcher) -> bool:
    """Whether a match of any pattern starts at `var`. If so, `matcher` describes it."""
    if not isinstance(pattern, Scattered):
        return matcher.first(pattern, var) is not None
    return any(pattern.matches(graph, matcher, var)) or matcher.first(pattern.pattern, var) is not None
