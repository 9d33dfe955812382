"""One region during one round: replacements are checked as they are offered, then put in place."""

import heapq
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zellige.errors import ZelligeWarning
from zellige.graph import analysis, nodes, types, walk
from zellige.graph.builder import Blocks, Names
from zellige.graph.dpl import matcher, patterns
from zellige.graph.errors import GraphTypeError, RewriteError
from zellige.graph.nodes import Binding, Expr, Function, Var


@dataclass
class Session:
    """What one call of a rewriter remembers from round to round."""

    names: Names = field(default_factory=Names)
    made: set[Var] = field(default_factory=set)
    declined: set[Any] = field(default_factory=set)
    has_warned: bool = False


def _difference(new: types.StructInfo, old: types.StructInfo) -> str:
    if isinstance(new, types.TupleStructInfo) and isinstance(old, types.TupleStructInfo):
        pairs = [pair for pair in zip(new.fields, old.fields, strict=False) if types.fits(*pair) is False]
        return _difference(*pairs[0]) if pairs else "length"
    if not isinstance(new, types.TensorStructInfo) or not isinstance(old, types.TensorStructInfo):
        return "kind"
    differs = {"shape": types.fits(new.with_dtype(""), old.with_dtype("")) is False}
    differs["dtype"] = bool(new.dtype and old.dtype and new.dtype != old.dtype)
    return " and ".join(part for part in differs if differs[part])


class Region(analysis.UseDef):
    def __init__(self, bindings: Sequence[Binding], is_dataflow: bool, visible: set[Var], session: Session):
        super().__init__(bindings)
        self.bindings, self.is_dataflow, self.visible, self.session = bindings, is_dataflow, visible, session
        self.replaced: dict[Var, Binding] = {}
        self._helpers: dict[Var, list[Binding]] = {}
        """For a replaced variable, the new bindings of its match that may have to come before it."""
        self._needs = dict[Var, Iterable[Var]](self.reads)
        """What each binding reads, once the accepted replacements are in place."""
        self._climbable = bytearray(len(bindings))
        """Whether some replacement makes a binding before this position need one at or after it."""

    def candidates(self, pattern: patterns.DFPattern) -> Iterator[tuple[Var, Any]]:
        """The bindings that are still there and call an operator that `pattern` may start with."""
        ops = matcher.required_ops(pattern)
        for var, value in self.values.items():
            is_open = var not in self.replaced and not isinstance(value, Var)
            if is_open and (not ops or getattr(value, "op", None) in ops):
                yield var, value

    def offer(
        self, replacements: Mapping[Any, Any], matched: Iterable[Any], known: Mapping[Expr, Expr] = {}
    ) -> bool:
        """Accept all the replacements of one match, or none if they would form a cycle.

        `known` gives variables for nodes that the replacements may mention.
        """
        position = self.position
        for var in replacements:
            if var not in position:
                hint = "the callback's keys are variables, such as matchings[pattern]"
                message = f"{var} cannot be replaced: it is not bound in the matched block"
                raise RewriteError(message, hint=hint)
        if not replacements or any(var in self.replaced for var in replacements):
            return False
        scope = Blocks(lambda is_dataflow: "", self.is_dataflow)
        scope.leaves.update(known)
        try:
            in_order = sorted(replacements, key=position.__getitem__)
            new = [self._typed(var, replacements[var], scope) for var in in_order]
        except (RewriteError, GraphTypeError) as error:
            if self.session.made.isdisjoint(matched):
                raise
            if not self.session.has_warned:
                self.session.has_warned = True
                message = f"a match on the result of an earlier rewrite was dropped: {error.message}"
                warnings.warn(message, ZelligeWarning, stacklevel=6)
            return False
        helpers = scope.finish(()).bindings
        needs = self._outside_needs(new, helpers)
        if self._forms_cycle(needs):
            return False
        for binding in new:
            var = binding.var
            self.replaced[var], self._helpers[var] = binding, helpers
            start, end = position[var] + 1, max((position[each] for each in needs[var]), default=0) + 1
            self._climbable[start : max(start, end)] = b"\1" * (end - start)
        self._needs.update(needs)
        return True

    def _typed(self, var: Var, replacement: Any, scope: Blocks) -> Binding:
        if not isinstance(replacement, Expr | tuple | list):
            raise RewriteError(f"the replacement for {var} must be a graph expression, not {replacement!r}")
        expr = nodes.as_expr(replacement)
        value = scope.leaves.get(expr) or scope.flatten(expr)
        new, old = nodes.type_of(value), var.struct_info
        verdict = types.fits(new, old)
        if verdict is False:
            message = f"the replacement for {var} has another {_difference(new, old)}: {new} instead of {old}"
            raise RewriteError(message, getattr(value, "span", None))
        was = self.bindings[self.position[var]]
        if verdict and not isinstance(was, nodes.MatchCast):
            return nodes.VarBinding(var, value)
        return nodes.MatchCast(var, scope.leaf(value), old)

    def _outside_needs(self, new: Sequence[Binding], helpers: Sequence[Binding]) -> dict[Var, set[Var]]:
        """For each replaced variable, the older variables of this region that its replacement reads."""
        needs: dict[Var, set[Var]] = {}
        checks: set[Var] = set()
        for binding in (*helpers, *new):
            value = binding.value
            obstacle = walk.why_not_dataflow(value)
            if obstacle and not getattr(value, "is_pure", not self.is_dataflow):
                raise RewriteError(f"a replacement cannot hold {obstacle}", getattr(value, "span", None))
            found, has_scope = set(checks), isinstance(value, nodes.If | Function)
            for var in analysis.free_vars(value) if has_scope else walk.reads(value):
                if var in self.position:
                    found.add(var)
                elif var in needs:
                    found |= needs[var]
                elif var not in self.visible:
                    raise RewriteError(f"a replacement reads {var}, which is not visible where the match is")
            needs[binding.var] = found
            if isinstance(binding, nodes.MatchCast) and binding.var not in self.position:
                checks = found
        return {binding.var: needs[binding.var] for binding in new}

    def _forms_cycle(self, needs: Mapping[Var, set[Var]]) -> bool:
        position = self.position
        floor = self._climbable.rfind(0, 0, min(position[var] for var in needs) + 1)
        reaches: dict[Var, set[Var]] = {}
        for var, direct in needs.items():
            stack, seen = list(direct), set()
            while stack:
                each = stack.pop()
                if each not in seen and position.get(each, -1) >= floor:
                    seen.add(each)
                    stack += () if each in needs else self._needs[each]
            reaches[var] = seen & needs.keys()
        while free := [var for var, others in reaches.items() if others.isdisjoint(reaches)]:
            for var in free:
                del reaches[var]
        return bool(reaches)

    def rewritten(self) -> list[Binding]:
        """The bindings with the replacements in place. One that needs a later binding waits for it."""
        casts, position = analysis.symbol_definers(self.bindings), self.position
        result, done, waiters = list[Binding](), set[Var](), dict[Var, list[int]]()
        ready = list(position.values())
        while ready:
            var = self.bindings[index := heapq.heappop(ready)].var
            reads = (*self._needs[var], *casts.get(var, ())) if waiters or var in self.replaced else ()
            if missing := reads and (position.keys() & reads) - done - {var}:
                waiters.setdefault(max(missing, key=position.__getitem__), []).append(index)
                continue
            result += self._with_helpers(var, done) if var in self.replaced else [self.bindings[index]]
            done.add(var)
            for waiter in waiters.pop(var, ()):
                heapq.heappush(ready, waiter)
        if waiters:
            raise RewriteError("a replacement needs a value whose type depends on the replaced R.match_cast")
        return result

    def _with_helpers(self, var: Var, done: set[Var]) -> list[Binding]:
        """The new binding of `var`, after those that it needs and that are not `done`."""
        found, wanted = [self.replaced[var]], set(walk.reads(self.replaced[var].value))
        for helper in reversed(self._helpers[var]):
            if helper.var not in done and (helper.var in wanted or isinstance(helper, nodes.MatchCast)):
                wanted.update(walk.reads(helper.value))
                found.append(helper)
        for new in (binding.var for binding in reversed(found)):
            # Numbering follows the final order. Nothing has seen the helpers' variables yet.
            if new is not var and not new.name_hint:
                new.name_hint = self.session.names(isinstance(new, nodes.DataflowVar))
            done.add(new)
            self.session.made.add(new)
        return found[::-1]
