"""Matching a graph pattern against a region: a run of bindings that a match can lie in.

Patterns are placed one by one: each root, then what hangs from it, depth first. A root that is joined
to a placed pattern looks only along the edges between them, so a match costs the same in any size of
graph. The search is a generator: after `retire`, it resumes where it was.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from zellige.graph import dims, walk
from zellige.graph.analysis import UseDef
from zellige.graph.dpl.context import Edge, PatternContext
from zellige.graph.dpl.matcher import Matcher, required_ops, same_dims
from zellige.graph.dpl.patterns import DFPattern, WildcardPattern
from zellige.graph.module import IRModule, as_module
from zellige.graph.nodes import Binding, BindingBlock, DataflowBlock, Function, Var

_NOT_UNWINDING = 1 << 30


def regions_of(block: BindingBlock) -> list[tuple[Sequence[Binding], bool]]:
    """The block in pieces, each with whether it is a region. Impure calls and `If`s lie between regions."""
    if isinstance(block, DataflowBlock):
        return [(block.bindings, True)]
    runs = itertools.groupby(block.bindings, lambda binding: not walk.why_not_dataflow(binding.value))
    return [(list(run), is_region) for is_region, run in runs]


def all_regions(graph: IRModule | Function | BindingBlock) -> list[UseDef]:
    """Every run of bindings that a match can lie in."""
    if isinstance(graph, BindingBlock):
        return [UseDef(graph.bindings)]
    nodes = (node for each in as_module(graph).graph_functions().values() for node in walk.descendants(each))
    pieces = (piece for node in nodes if isinstance(node, BindingBlock) for piece in regions_of(node))
    return [UseDef(bindings) for bindings, is_region in pieces if is_region]


class _Step(NamedTuple):
    pattern: DFPattern
    anchor: DFPattern | None
    """A placed pattern from which `path` leads to the candidates. With None, every variable is one."""
    path: tuple[bool, ...]
    """For each hop, whether it goes to the users of a variable rather than to what it reads."""
    edges: list[Edge]
    """The edges that can be checked once this pattern is placed."""
    ops: Any
    fan_out: int
    """How many different bindings must read its variable."""


def _plan(edges: Sequence[Edge]) -> list[_Step]:
    outgoing: dict[DFPattern, list[DFPattern]] = {}
    neighbours: dict[DFPattern, list[tuple[DFPattern, bool]]] = {}
    for edge in edges:
        outgoing.setdefault(edge.source, []).append(edge.user)
        neighbours.setdefault(edge.source, []).append((edge.user, False))
        neighbours.setdefault(edge.user, []).append((edge.source, True))
    has_source = {edge.user for edge in edges}
    steps: dict[DFPattern, _Step] = {}

    def nearest_placed(root: DFPattern) -> tuple[DFPattern | None, tuple[bool, ...]]:
        queue: list[tuple[DFPattern, tuple[bool, ...]]] = [(root, ())]
        for pattern, path in queue:
            if pattern in steps:
                return pattern, path
            seen = dict(queue)
            queue += ((other, (hop, *path)) for other, hop in neighbours[pattern] if other not in seen)
        return None, ()

    def place(pattern: DFPattern, anchor: DFPattern | None, path: tuple[bool, ...]) -> None:
        placed = {*steps, pattern}
        closing = [e for e in edges if pattern in (e.source, e.user) and {e.source, e.user} <= placed]
        users = outgoing.get(pattern, ())
        steps[pattern] = _Step(pattern, anchor, path, closing, required_ops(pattern), len(set(users)))
        for user in users:
            if user not in steps:
                place(user, pattern, (True,))

    # A cycle of edges has no root. It is placed last, and then matches nothing.
    for root in sorted(outgoing, key=has_source.__contains__):
        if root not in steps:
            place(root, *nearest_placed(root))
    return list(steps.values())


class Search:
    looks_ahead = True

    def __init__(self, context: PatternContext, graph: UseDef) -> None:
        self.steps, self.constraints, self.graph = _plan(context.edges), context.constraints, graph
        self.values = dict(graph.values)
        """The values of the bindings that are not retired."""
        self.matcher = Matcher(self.values)
        self.placed: dict[DFPattern, Var] = {}
        self._taken, self._retired = set[Var](), set[Var]()
        self._first_use = {var: rank for rank, var in enumerate(self.graph.users)}
        self._first_live_user: dict[Var, int] = {}
        self._verdicts: dict[tuple[DFPattern, Var], list[Any] | None] = {}
        self._unwind_to = _NOT_UNWINDING

    def fail(self, pattern: DFPattern, var: Var | None, why: Callable[[], str]) -> None:
        """Called for each dead end. Only `explain` listens."""

    def matches(self) -> Iterator[dict[DFPattern, Var]]:
        return self._extend(0) if self.steps else iter(())

    def retire(self, variables: Iterable[Var]) -> None:
        """Take bindings out of the search. Their variables can still be the inputs of other matches."""
        for var in variables:
            self._retired.add(var)
            self.values.pop(var, None)
        for depth, (step, var) in enumerate(zip(self.steps, self.placed.values(), strict=False)):
            if var in self._retired and (step.path == (True,) or type(step.pattern) is not WildcardPattern):
                self._unwind_to = depth
                break

    def _live_users(self, var: Var) -> Iterator[Var]:
        users, first = self.graph.users.get(var, ()), self._first_live_user.get(var, 0)
        while first < len(users) and users[first] in self._retired:
            first = self._first_live_user[var] = first + 1
        return (users[i] for i in range(first, len(users)) if users[i] not in self._retired)

    def _candidates(self, step: _Step) -> Iterable[Var]:
        if step.anchor is None:
            return self.graph.users
        reached: Iterable[Var] = (self.placed[step.anchor],)
        if step.path == (True,):
            return self._live_users(*reached)
        for to_users in step.path:
            hops = (self._live_users(var) if to_users else self.graph.reads.get(var, ()) for var in reached)
            reached = {var for hop in hops for var in hop}
        return sorted((var for var in reached if var in self._first_use), key=self._first_use.__getitem__)

    def _fits(self, step: _Step, var: Var) -> bool:
        pattern = step.pattern
        if type(pattern) is WildcardPattern:
            return True
        if var in self._retired or (step.ops and getattr(self.matcher.jump(var), "op", None) not in step.ops):
            return False
        if (pattern, var) not in self._verdicts:
            matched = self.matcher.first(pattern, var) is not None
            self._verdicts[pattern, var] = self.matcher.equations if matched else None
        return self._verdicts[pattern, var] is not None

    def _broken_edge(self, step: _Step) -> Callable[[], str] | None:
        for edge in step.edges:
            source, user = self.placed[edge.source], self.placed[edge.user]
            read = self.graph.reads.get(user, ())
            if source not in (read if edge.position < 0 else read[edge.position : edge.position + 1]):
                place = f" as its variable number {edge.position}" * (edge.position >= 0)
                return lambda: f"{user} does not read {source}{place}"
            if edge.is_exclusive and len(users := self.graph.users[source]) > 1:
                return lambda: f"only {user} may read {source}, but {', '.join(map(str, users))} do"
        return None

    def _broken_constraint(self) -> str | None:
        equations = [pair for placed in self.placed.items() for pair in self._verdicts.get(placed) or ()]
        if equations and (clash := dims.solve(equations, {})):
            return f"the dimension {clash[0]} is not provably {clash[1]} throughout"
        for constraint in self.constraints:
            variables = [self.placed.get(pattern) for pattern in constraint.args]
            first, *shapes = (getattr(var and var.struct_info, "dims", None) for var in variables)
            if not all(first is not None and same_dims(shape, first) for shape in shapes):
                return f"the shapes of {', '.join(map(str, variables))} are not provably equal"
        return None

    def _extend(self, depth: int) -> Iterator[dict[DFPattern, Var]]:
        if depth == len(self.steps):
            if (why := self._broken_constraint()) is None:
                yield dict(self.placed)
            else:
                self.fail(self.steps[-1].pattern, None, lambda: why)
            return
        step, users = self.steps[depth], self.graph.users
        for var in self._candidates(step):
            if var in self._taken or (self.looks_ahead and len(users.get(var, ())) < step.fan_out):
                continue
            if not self._fits(step, var):
                self.fail(step.pattern, var, str)
                continue
            self.placed[step.pattern] = var
            if (broken := self._broken_edge(step)) is None:
                self._taken.add(var)
                yield from self._extend(depth + 1)
                self._taken.remove(var)
            else:
                self.fail(step.pattern, var, broken)
            del self.placed[step.pattern]
            if self._unwind_to < depth:
                return
            self._unwind_to = _NOT_UNWINDING
        self.fail(step.pattern, None, str)
