"""The rule of `@R.rewriter`: where the function `pattern` is computed, inline `replacement`."""

from __future__ import annotations

from typing import Any

from zellige.graph import walk
from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.dpl.scattered import Scattered, parts_of
from zellige.graph.equality import structural_equal
from zellige.graph.errors import GraphError, GraphTypeError, RewriteError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Expr, Function, GlobalVar, PrimFunc, SeqExpr, Tuple, TupleGetItem, Var
from zellige.graph.rewrite.examples import patterns_of
from zellige.graph.rewrite.inline import inline
from zellige.graph.rewrite.region import Region


class ExampleRule:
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
        self.params, self.whole = patterns_of(example)
        is_tuple = isinstance(self.whole, p.TuplePattern) and self.whole.fields
        self.pattern = Scattered(self.whole) if is_tuple else self.whole
        used = {part for part, _ in parts_of(self.whole)}
        for param, pattern in zip(example.params, self.params, strict=True):
            if pattern not in used:
                raise GraphError(f"a rewriter's pattern must use all its parameters, but ignores {param}")

    def collect(self, region: Region, module: IRModule | None, renames: dict[Any, Any]) -> None:
        matcher = Matcher(region.graph.values, reassociates=False)
        if isinstance(self.pattern, Scattered):
            for var, _ in region.candidates(self.pattern.fields[0]):
                for variables in self.pattern.matches(region.graph, matcher, var, region.replaced):
                    if self._fire(region, matcher, variables, module, renames):
                        break
        for var, value in region.candidates(self.whole):
            is_taken = (
                isinstance(self.pattern, Scattered)
                and isinstance(value, Tuple)
                and any(f in region.replaced for f in value.fields)
            )
            if not is_taken and matcher.first(self.whole, var) is not None:
                self._fire(region, matcher, var, module, renames)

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
