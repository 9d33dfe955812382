"""`rewrite_bindings`, `rewrite_call` and `PatternMatchingRewriter`: three ways to find replacements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from zellige.graph import walk
from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.context import PatternContext
from zellige.graph.dpl.matcher import Matcher, required_ops
from zellige.graph.dpl.search import Search
from zellige.graph.equality import structural_equal
from zellige.graph.errors import GraphError, GraphTypeError, RewriteError
from zellige.graph.module import IRModule, Pass
from zellige.graph.nodes import Expr, Function, GlobalVar, PrimFunc, SeqExpr, Tuple, TupleGetItem, Var
from zellige.graph.ops.registry import op_name
from zellige.graph.rewrite.driver import rewrite
from zellige.graph.rewrite.examples import patterns_of
from zellige.graph.rewrite.inline import inline
from zellige.graph.rewrite.region import Region

GraphCallback = Callable[[dict[p.DFPattern, Var], Mapping[Var, Expr]], Mapping[Var, Any] | None]
CallCallback = Callable[[Any, dict[p.DFPattern, Any]], Any]


class _Rule:
    pattern: Any

    def collect(self, region: Region, module: IRModule | None, renames: dict[Any, Any]) -> None:
        """Offer replacements to the region. `renames` records what the rule added to `module`."""
        raise NotImplementedError


class _GraphRule(_Rule):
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
                raise RewriteError(
                    f"the callback must return a dict from variables to expressions, not {answer!r}"
                )
            changes = {
                var: new for var, new in answer.items() if new is not var and new is not values.get(var)
            }
            if changes and region.offer(changes, variables):
                search.retire(changes)
            else:
                declined.add(key)


def _alternatives(
    pattern: p.DFPattern, above: tuple[Any, ...] = ()
) -> Iterator[tuple[p.DFPattern, tuple[Any, ...]]]:
    """The branches of a top-level `|`, each with the `OrPattern`s above it."""
    if isinstance(pattern, p.OrPattern):
        yield from _alternatives(pattern.left, (*above, pattern))
        yield from _alternatives(pattern.right, (*above, pattern))
    else:
        yield pattern, above


def _candidates(region: Region, pattern: p.DFPattern) -> Iterator[tuple[Var, Expr]]:
    ops = required_ops(pattern)
    for var, value in region.graph.values.items():
        if (
            var not in region.replaced
            and not isinstance(value, Var)
            and (not ops or getattr(value, "op", None) in ops)
        ):
            yield var, value


class _CallRule(_Rule):
    def __init__(self, pattern: p.DFPattern, callback: CallCallback) -> None:
        self.pattern, self.callback = pattern, callback

    def collect(self, region: Region, module: IRModule | None, renames: dict[Any, Any]) -> None:
        matcher, branches = Matcher(region.graph.values), list(_alternatives(self.pattern))
        for var, value in _candidates(region, self.pattern):
            for branch, above in branches:
                if (found := matcher.first(branch, var)) is None:
                    continue
                sources = [(node, matcher.sources[each]) for each, node in found.items()]
                if (key := (self, branch, *found.values())) in region.session.declined:
                    continue
                answer = self.callback(value, {**found, **dict.fromkeys(above, value)})
                if answer is value or answer is None:
                    region.session.declined.add(key)
                    continue
                # A matched value that is used again stays the binding that it is.
                known = {
                    node: s for node, s in sources if isinstance(s, Var) and node is not s and s is not var
                }
                if region.offer({var: answer}, [var, *known.values()], known):
                    break


def _parts(pattern: Any) -> list[tuple[p.DFPattern, int]]:
    """The patterns in `pattern`, nearest first, each with the number of bindings that lie above it."""
    found, seen = [(pattern, 0)], {pattern}
    for each, depth in found:
        below = [(each.pattern, depth)] if hasattr(each, "pattern") else []
        operands = (
            [each.tuple] if hasattr(each, "tuple") else getattr(each, "args", getattr(each, "fields", ()))
        )
        below += ((operand, depth + 1) for operand in operands)
        found += (pair for pair in below if pair[0] not in seen)
        seen.update(part for part, _ in below)
    return found


class _ExampleRule(_Rule):
    def __init__(self, module: IRModule) -> None:
        for name in ("pattern", "replacement"):
            if name not in module:
                raise KeyError(f"a rewriter needs a function named {name!r}")
            if not isinstance(module[name], Function):
                raise GraphTypeError(f"a rewriter's {name!r} must be an @R.function, not a kernel")
        example, self.replacement = module["pattern"], module["replacement"]
        if not structural_equal(Function(example.params, ()), Function(self.replacement.params, ())):
            raise GraphError(
                "a rewriter's pattern and replacement must have the same signature",
                notes=[
                    f"{name} takes {list(module[name].struct_info.params)}"
                    for name in ("pattern", "replacement")
                ],
            )
        self.helpers = {name: f for name, f in module.items() if name not in ("pattern", "replacement")}
        for name, helper in self.helpers.items():
            if not helper.is_private if isinstance(helper, PrimFunc) else "global_symbol" in helper.attrs:
                raise GraphError(
                    f"the rewriter's function {name!r} is publicly exposed", hint="add private=True"
                )
        self.params, self.pattern = patterns_of(example)
        self.members = [_parts(field) for field in getattr(self.pattern, "fields", ())]
        used = {part for part, _ in _parts(self.pattern)}
        for param, pattern in zip(example.params, self.params, strict=True):
            if pattern not in used:
                raise GraphError(f"a rewriter's pattern must use all its parameters, but ignores {param}")

    def collect(self, region: Region, module: IRModule | None, renames: dict[Any, Any]) -> None:
        matcher = Matcher(region.graph.values, reassociates=False)
        if self.members:
            for var, _ in _candidates(region, self.pattern.fields[0]):
                matcher.found, matcher.equations = {}, []
                for variables in self._scattered(region, matcher, [], [var]):
                    if self._fire(region, matcher, variables, module, renames):
                        break
        for var, value in _candidates(region, self.pattern):
            is_taken = (
                isinstance(value, Tuple) and self.members and any(f in region.replaced for f in value.fields)
            )
            if not is_taken and matcher.first(self.pattern, var) is not None:
                self._fire(region, matcher, var, module, renames)

    def _scattered(
        self, region: Region, matcher: Matcher, chosen: list[Var], options: Iterable[Var]
    ) -> Iterator[list[Var]]:
        """The ways to match the remaining members of a tuple pattern with separate bindings."""
        for var in options:
            if var in chosen or var in region.replaced or var not in region.graph.values:
                continue
            for _ in matcher.ways(self.pattern.fields[len(chosen)], var):
                variables = [*chosen, var]
                if len(variables) < len(self.members):
                    nearby = self._nearby(region, matcher, self.members[len(variables)])
                    yield from self._scattered(region, matcher, variables, nearby)
                elif matcher.solves(self.pattern, var) and _none_is_consumed_early(
                    region, matcher, variables
                ):
                    yield variables

    def _nearby(
        self, region: Region, matcher: Matcher, parts: Sequence[tuple[p.DFPattern, int]]
    ) -> Iterable[Var]:
        """The bindings that can match a member, given what it shares with the members before it."""
        graph = region.graph
        for part, depth in parts:
            if part in matcher.found and isinstance(source := matcher.sources[part], Var):
                reached = frontier = {source}
                for _ in range(depth):
                    frontier = {user for var in frontier for user in graph.users.get(var, ())}
                    reached = reached | frontier
                return sorted(reached & graph.values.keys(), key=region.position.__getitem__)
        return graph.values

    def _fire(
        self, region: Region, matcher: Matcher, target: Any, module: IRModule | None, renames: dict[Any, Any]
    ) -> bool:
        additions = {} if renames else self._additions(module)
        names = renames or {GlobalVar(old): new for old, (new, _) in additions.items()}
        args = [matcher.sources[param] for param in self.params]
        result = inline(self.replacement, args, names)
        if isinstance(target, list):
            whole = result.body if isinstance(result, SeqExpr) else result
            if len(getattr(whole.struct_info, "fields", ())) != len(target):
                raise RewriteError(
                    f"the replacement must return a tuple of {len(target)}, as the pattern does"
                )
            changes: dict[Var, Expr] = {var: TupleGetItem(result, index) for index, var in enumerate(target)}
        else:
            changes = {target: result}
        matched = [matcher.sources[pattern] for pattern in matcher.found]
        if not region.offer(changes, matched):
            return False
        renames.update(names)
        for new, helper in additions.values():
            if module is not None and isinstance(new, GlobalVar):
                module[new] = walk.substitute(helper, names)
        return True

    def _additions(self, module: IRModule | None) -> dict[str, tuple[Expr, Any]]:
        """What stands for each helper that the replacement needs, and the helper."""
        additions: dict[str, tuple[Expr, Any]] = {}
        reserved = module.clone() if module is not None else None
        callers = [self.replacement]
        for caller in callers:
            for node in walk.descendants(caller):
                if isinstance(node, GlobalVar) and node.name in self.helpers and node.name not in additions:
                    helper = stand_in = self.helpers[node.name]
                    if reserved is not None:
                        stand_in = GlobalVar(reserved.unused_name(node.name), helper.struct_info)
                        reserved[stand_in] = helper
                    elif isinstance(helper, Function):
                        raise RewriteError(
                            f"the replacement calls {node.name!r}, so the rewriter needs an IRModule"
                        )
                    additions[node.name] = stand_in, helper
                    callers.append(helper)
        return additions


def _none_is_consumed_early(region: Region, matcher: Matcher, members: Sequence[Var]) -> bool:
    last = max(region.position[var] for var in members)
    inside = {
        matcher.sources[each]
        for each in matcher.found
        if not isinstance(each, p.WildcardPattern | p.StructInfoPattern)
    }
    return all(
        region.position[user] > last or user in inside
        for var in members
        for user in region.graph.users.get(var, ())
    )


class PatternMatchingRewriter(Pass):
    """Rewrite rules, callable on a function or a module. In `r1 | r2`, `r1` has priority."""

    def __init__(self, rules: Iterable[_Rule]) -> None:
        self._rules = tuple(rules)

    @classmethod
    def from_pattern(cls, pattern: p.DFPattern | PatternContext, func: Any) -> PatternMatchingRewriter:
        """The rule of `rewrite_call`, or for a `PatternContext` that of `rewrite_bindings`."""
        if (
            not isinstance(pattern, p.DFPattern | PatternContext)
            or not callable(func)
            or isinstance(func, Expr)
        ):
            raise GraphTypeError(
                "expected a pattern and then a callback, "
                f"got {type(pattern).__name__} and {type(func).__name__}"
            )
        return cls(
            [_GraphRule(pattern, func) if isinstance(pattern, PatternContext) else _CallRule(pattern, func)]
        )

    @classmethod
    def from_module(cls, mod: IRModule) -> PatternMatchingRewriter:
        """The rule that turns what the module's `pattern` computes into its `replacement`."""
        return cls([_ExampleRule(mod)])

    @property
    def patterns(self) -> list[Any]:
        return [rule.pattern for rule in self._rules]

    def __or__(self, other: PatternMatchingRewriter) -> PatternMatchingRewriter:
        return PatternMatchingRewriter(self._rules + other._rules)

    def explain(self, graph: Any) -> str:
        """Where each rule's pattern matches, or its nearest candidate and why that fails."""
        from zellige.graph.dpl.explain import explain

        return explain(self, graph)

    def __call__(self, mod: Any, *, verify: bool = False, max_rounds: int | None = None) -> Any:
        """A rewritten copy. With `verify`, both versions run on random inputs and must agree."""
        result = mod.clone() if isinstance(mod, IRModule) else None
        renames: dict[_Rule, dict[Any, Any]] = {rule: {} for rule in self._rules}
        tries_result = any(isinstance(rule, _CallRule) for rule in self._rules)

        def collect(region: Region) -> None:
            for rule in self._rules:
                rule.collect(region, result, renames[rule])

        if result is None:
            after: Any = rewrite(mod, collect, tries_result, max_rounds)
        else:
            after = result
            for name, function in mod.items():
                if isinstance(function, Function):
                    result[name] = rewrite(function, collect, tries_result, max_rounds)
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
    return PatternMatchingRewriter.from_pattern(ctx, rewriter)(func, verify=verify, max_rounds=max_rounds)
