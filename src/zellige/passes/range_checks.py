"""Asserts each index into an on-chip buffer that loops, conditions and assumptions do not prove in range."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from zellige import ir
from zellige.ir import build, sampling, walk
from zellige.ir.facts import Facts
from zellige.ir.ops import LAZY
from zellige.passes.overruns import corners, kernel_paths, refuse_overruns
from zellige.passes.simplify import is_worth_inlining


def _as_conditional(store: ir.Store) -> ir.If | None:
    """`a[k] = x if test else a[k]` may leave the element alone, and `k` may then lie past the end."""
    value, old = store.value, ir.Load(store.buffer, store.indices)
    value = value.args[0] if isinstance(value, ir.Op) and value.op == "cast" else value
    if store.buffer.scope == "local" and isinstance(value, ir.Op) and value.op == "select":
        arms = [(build.cast(arm, old.dtype), case) for arm, case in build.arms(value, value.args[0])]
        for (new, case), (other, _) in (arms, arms[::-1]):
            if other == old:
                return ir.If(case, (replace(store, value=new),), span=store.span)
    return None


class RangeChecker:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.definitions: dict[ir.Var, ir.Expr] = {}
        self.resolve = walk.substitution(self.definitions)
        """Puts the values of integers and conditions in place of their names, for proofs."""

    def checked(self) -> ir.Kernel:
        refuse_overruns(kernel := self.kernel)
        return replace(kernel, body=self.block(kernel.body, Facts().inside_loops(kernel.blocks, kernel.grid)))

    def assertion(self, holds: ir.Expr, stmt: ir.Stmt, buffer: ir.Buffer, at: Sequence[ir.Expr]) -> ir.Call:
        message = f"an index of {buffer.name} is out of range: it has shape {buffer.static_shape}"
        return ir.Call("assert", (holds,), {"message": message}, span=stmt.span)

    def block(self, block: ir.Block, facts: Facts) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            result += (checked := self.statement(stmt, facts))
            for promise in checked:
                if walk.is_call(promise, "assume", "assert"):
                    facts = self._given(facts, promise.scalar(0))
            if isinstance(stmt, ir.Let) and is_worth_inlining(value := self.resolve(stmt.value)):
                self.definitions[stmt.var] = value
                self.resolve = walk.substitution(self.definitions)
            elif isinstance(stmt, ir.If) and stmt.then and isinstance(stmt.then[-1], ir.Jump):
                facts = self._given(facts, build.not_(stmt.condition))
        return tuple(result)

    def _given(self, facts: Facts, condition: ir.Expr) -> Facts:
        return facts.given(self.resolve(condition))

    def statement(self, stmt: ir.Stmt, facts: Facts) -> ir.Block:
        if isinstance(stmt, ir.Store) and (branch := _as_conditional(stmt)):
            needed = build.bounds_checks(stmt.buffer, stmt.indices)
            if not all(facts.proves(self.resolve(check)) for check in needed):
                return *self._range_checks(stmt, facts, branch), branch
        checks = tuple(self._range_checks(stmt, facts))
        match stmt:
            case ir.If(condition, then, otherwise):
                then = self.block(then, self._given(facts, condition))
                otherwise = self.block(otherwise, self._given(facts, build.not_(condition)))
                return *checks, replace(stmt, then=then, otherwise=otherwise)
            case ir.For() | ir.Parallel():
                facts = facts.inside_loops(walk.bound_vars(stmt), map(self.resolve, walk.exprs_of(stmt)))
                return *checks, replace(stmt, body=self.block(stmt.body, facts))
            case ir.While(condition, body):
                body = self.block(body, self._given(facts, condition))
                if checks:
                    leave = ir.If(build.not_(condition), (ir.Jump("break"),))
                    condition, body = build.TRUE, (*checks, leave, *body)
                return (replace(stmt, condition=condition, body=body),)
        return *checks, stmt

    @functools.cached_property
    def _places(self) -> tuple[sampling.Definitions, dict[ir.Stmt, list[sampling.Path]]]:
        paths: dict[ir.Stmt, list[sampling.Path]] = {}
        for stmt, path in kernel_paths(self.kernel):
            paths.setdefault(stmt, []).append(path)
        return sampling.Definitions(self.kernel.body), paths

    def _holds_everywhere(self, check: ir.Expr, stmt: ir.Stmt, reached: ir.Expr) -> bool:
        """By trying all values of its counters. A test of `1 << i` could keep a loop from being unrolled."""
        definitions, paths = self._places
        for path in paths[stmt]:
            wanted, counters = definitions.inputs([check]), list[sampling.Counter]()
            for step in reversed(path):
                if isinstance(step, sampling.Counter) and step.var in wanted:
                    wanted, counters = wanted | definitions.inputs([step.extent]), [step, *counters]
            points = sampling.Points(counters, definitions)
            for condition in (step for step in (*path, reached) if isinstance(step, ir.Expr)):
                points.require(condition)
            value = points.value(check) if points.is_whole else None
            if value is None or not points.columns(value).all():
                return False
        return True

    def _range_checks(self, stmt: ir.Stmt, facts: Facts, branch: ir.If | None = None) -> Iterator[ir.Call]:
        """Those of an index's own loads come before the index is used. A `branch` takes a store's place."""
        seen: set[tuple[ir.Expr, ir.Expr]] = set()

        def element(buffer: ir.Buffer, indices: Sequence[ir.Expr], reached: ir.Expr) -> Iterator[ir.Call]:
            nonlocal facts
            needed = build.bounds_checks(buffer, indices) if buffer.scope != "global" else []
            known = self._given(facts, reached) if needed else facts
            doubtful = (check for check in needed if not known.proves(self.resolve(check)))
            if unproved := [check for check in doubtful if not self._holds_everywhere(check, stmt, reached)]:
                holds = build.any_of((build.not_(reached), build.all_of(unproved)))
                yield self.assertion(holds, stmt, buffer, indices)
                facts = self._given(facts, holds)

        def loads(expr: ir.Expr, reached: ir.Expr) -> Iterator[ir.Call]:
            if all(buffer.scope == "global" for buffer in expr.buffers) or (expr, reached) in seen:
                return
            seen.add((expr, reached))
            is_lazy = isinstance(expr, ir.Op) and expr.op in LAZY
            for arg in expr.args[:1] if is_lazy else expr.args:
                yield from loads(arg, reached)
            for arm, case in build.arms(expr, expr.args[0]) if isinstance(expr, ir.Op) and is_lazy else ():
                yield from loads(arm, build.all_of((reached, case)))
            if isinstance(expr, ir.Load):
                yield from element(expr.buffer, expr.indices, reached)

        own, reached = (branch.then[0], branch.condition) if branch else (stmt, build.TRUE)
        yield from loads(reached, build.TRUE)
        for expr in walk.exprs_of(own):
            yield from loads(expr, reached)
        if isinstance(stmt, ir.Store):
            yield from element(stmt.buffer, stmt.indices, reached)
        for box in stmt.args if isinstance(stmt, ir.Call) else ():
            if isinstance(box, ir.Region) and 0 not in box.extents:
                for corner in corners(box):
                    yield from element(box.buffer, corner, build.TRUE)
