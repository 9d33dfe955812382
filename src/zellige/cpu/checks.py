"""Run-time checks that keep a faulty program from crashing or hanging the process.

An index into an on-chip buffer is tested unless it is proved to be in range, and a loop that only waits
counts its trips. Afterwards each print and "assert" has the number of its `Site` in attrs["site"].
"""

from collections.abc import Sequence
from dataclasses import replace

from zellige import dtypes, ir
from zellige.cpu.reports import Site
from zellige.cpu.waiting import awaited_buffers
from zellige.ir import arith, build, walk
from zellige.ir.blocks import assign
from zellige.ir.facts import Facts
from zellige.passes.range_checks import RangeChecker

_TRIPS_TO_SETTLE = 1024
"""Far more than a value takes to pass through every variable of a loop that only waits."""
_TRIPS_BETWEEN_REPORTS = 1 << 16
"""A report takes the interpreter's lock, so it must be rare."""


class Checker(RangeChecker):
    def __init__(self, kernel: ir.Kernel, sites: list[Site]) -> None:
        super().__init__(kernel)
        self.sites = sites
        self.numbers = {stmt: number for number, stmt in enumerate(walk.statements(kernel.body))}

    def _site(self, kind: str, stmt: ir.Stmt, subject: int = 0) -> dict[str, int]:
        self.sites.append(Site(kind, self.numbers[stmt], subject))
        return {"site": len(self.sites) - 1}

    def _check(self, holds: ir.Expr, site: dict[str, int], *values: ir.Expr) -> ir.Call:
        return ir.Call("assert", (holds, *self.kernel.blocks, *values), site)

    def assertion(self, holds: ir.Expr, stmt: ir.Stmt, buffer: ir.Buffer, at: Sequence[ir.Expr]) -> ir.Call:
        site = self._site("range", stmt, walk.buffers(self.kernel.body).index(buffer))
        return self._check(holds, site, *at)

    def statement(self, stmt: ir.Stmt, facts: Facts) -> ir.Block:
        *checks, checked = super().statement(stmt, facts)
        match stmt, checked:
            case ir.While() as loop, ir.While(_, body) as guarded:
                start, watch = self._watch(loop)
                return *start, replace(guarded, body=(*watch, *body))
            case ir.Call("assert") as call, _:
                return *checks, self._check(call.scalar(0), self._site("assert", stmt))
            case ir.Call("print" | "print_tile") as call, _:
                return *checks, replace(call, attrs=self._site("print", stmt))
        return *checks, checked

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
        start, step = build.const(0, cell.dtype), build.op("add", cell, build.const(1, cell.dtype))
        return (assign(cell, start),), (assign(cell, step), check)
