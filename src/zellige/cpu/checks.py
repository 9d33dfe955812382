"""Run-time checks that keep a faulty program from crashing or hanging the process.

An index into an on-chip buffer is tested unless it is proved to be in range, and a loop that only waits
counts its trips. Afterwards each print and "assert" has the number of its `Site` in attrs["site"].
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from zellige import dtypes, ir
from zellige.cpu.reports import Site
from zellige.cpu.waiting import awaited_buffers
from zellige.ir import arith, build, walk
from zellige.ir.blocks import assign
from zellige.ir.facts import Facts
from zellige.ir.ops import LAZY
from zellige.passes.simplify import is_worth_inlining

_TRIPS_TO_SETTLE = 1024
"""Far more than a value takes to pass through every variable of a loop that only waits."""
_TRIPS_BETWEEN_REPORTS = 1 << 16
"""A report takes the interpreter's lock, so it must be rare."""


def insert_checks(kernel: ir.Kernel) -> tuple[ir.Block, list[Site]]:
    checker, facts = _Checker(kernel), Facts().inside_loops(kernel.blocks, kernel.grid)
    return checker.block(kernel.body, facts), checker.sites


class _Checker:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.sites: list[Site] = []
        self.numbers = {stmt: number for number, stmt in enumerate(walk.statements(kernel.body))}
        self.definitions: dict[ir.Var, ir.Expr] = {}
        self.resolve = walk.substitution(self.definitions)
        """Puts the values of integers and conditions in place of their names, for proofs."""

    def _site(self, kind: str, stmt: ir.Stmt, subject: int = 0) -> dict[str, int]:
        self.sites.append(Site(kind, self.numbers[stmt], subject))
        return {"site": len(self.sites) - 1}

    def _check(self, holds: ir.Expr, site: dict[str, int], *values: ir.Expr) -> ir.Call:
        return ir.Call("assert", (holds, *self.kernel.blocks, *values), site)

    def block(self, block: ir.Block, facts: Facts) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            result += self._statement(stmt, facts)
            if isinstance(stmt, ir.Let) and is_worth_inlining(value := self.resolve(stmt.value)):
                self.definitions[stmt.var] = value
                self.resolve = walk.substitution(self.definitions)
            elif walk.is_call(stmt, "assume", "assert"):
                facts = self._given(facts, stmt.scalar(0))
            elif isinstance(stmt, ir.If) and stmt.then and isinstance(stmt.then[-1], ir.Jump):
                facts = self._given(facts, build.not_(stmt.condition))
        return tuple(result)

    def _given(self, facts: Facts, condition: ir.Expr) -> Facts:
        return facts.given(self.resolve(condition))

    def _statement(self, stmt: ir.Stmt, facts: Facts) -> ir.Block:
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
                start, watch = self._watch(stmt)
                body = (*watch, *self.block(body, self._given(facts, condition)))
                if checks:
                    leave = ir.If(build.not_(condition), (ir.Jump("break"),))
                    condition, body = build.TRUE, (*checks, leave, *body)
                return *start, replace(stmt, condition=condition, body=body)
            case ir.Call("assert"):
                return *checks, self._check(stmt.scalar(0), self._site("assert", stmt))
            case ir.Call("print" | "print_tile"):
                return *checks, replace(stmt, attrs=self._site("print", stmt))
        return *checks, stmt

    def _watch(self, loop: ir.While) -> tuple[ir.Block, ir.Block]:
        """What goes before a loop, and at the start of each trip."""
        if (awaited := awaited_buffers(loop)) is None:
            return (), ()
        cell = build.cell("trips", dtypes.int64)
        trips = build.cast(cell, dtypes.index)
        if any(buffer.scope == "global" for buffer in awaited):
            is_quiet = build.compare("ne", arith.floormod(trips, _TRIPS_BETWEEN_REPORTS), 0)
            site = {**self._site("waiting", loop), "resumes": True}
            check = self._check(is_quiet, site, arith.floordiv(trips, _TRIPS_BETWEEN_REPORTS))
        else:
            may_end = build.compare("lt", trips, _TRIPS_TO_SETTLE + len(awaited))
            check = self._check(may_end, self._site("endless", loop))
        zero, one = (build.const(number, cell.dtype) for number in (0, 1))
        start, step = (assign(cell, value) for value in (zero, build.op("add", cell, one)))
        return (start,), (step, check)

    def _range_checks(self, stmt: ir.Stmt, facts: Facts) -> Iterator[ir.Call]:
        """Those of an index's own loads come before the index is used."""
        seen: set[tuple[ir.Expr, ir.Expr]] = set()

        def element(buffer: ir.Buffer, indices: Sequence[ir.Expr], reached: ir.Expr) -> Iterator[ir.Call]:
            needed = build.bounds_checks(buffer, indices) if buffer.scope != "global" else []
            known = self._given(facts, reached) if needed else facts
            if unproved := [check for check in needed if not known.proves(self.resolve(check))]:
                site = self._site("range", stmt, walk.buffers(self.kernel.body).index(buffer))
                yield self._check(build.any_of((build.not_(reached), build.all_of(unproved))), site, *indices)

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

        for expr in walk.exprs_of(stmt):
            yield from loads(expr, build.TRUE)
        if isinstance(stmt, ir.Store):
            yield from element(stmt.buffer, stmt.indices, build.TRUE)
        for box in stmt.args if isinstance(stmt, ir.Call) else ():
            if isinstance(box, ir.Region) and 0 not in box.extents:
                moves = zip(box.starts, box.extents, box.steps, strict=True)
                last = tuple(arith.add(start, (extent - 1) * step) for start, extent, step in moves)
                for corner in dict.fromkeys((box.starts, last)):
                    yield from element(box.buffer, corner, build.TRUE)
