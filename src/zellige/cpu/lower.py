"""The passes from tile IR to the form that the emitter takes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from zellige.cpu import fusion, gemm, threads, tiles, vectorize
from zellige.cpu.isa import is_call
from zellige.cpu.target import Target
from zellige.ir import Block, Call, Kernel, Stmt, walk
from zellige.ir.walk import Access
from zellige.passes.simplify import inline_integer_lets

_REPORTING = ("print", "print_tile", "assert")


@dataclass
class Lowered:
    kernel: Kernel
    operations: int
    """Roughly how many scalar operations one block does."""
    notes: list[str] = field(default_factory=list)


def report_sites(kernel: Kernel) -> list[Call]:
    """The prints and assertions. Generated code names one by its position here."""
    return [s for s in walk.statements(kernel.body) if isinstance(s, Call) and is_call(s, *_REPORTING)]


def _number_report_sites(kernel: Kernel) -> Block:
    numbers = iter(range(len(report_sites(kernel))))

    def rule(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Call) and stmt.op in _REPORTING:
            return (replace(stmt, attrs={"site": next(numbers), "blocks": kernel.blocks}),)
        return None

    return walk.rewrite_statements(kernel.body, rule)


def lower(kernel: Kernel, target: Target, aliased: bool) -> Lowered:
    def may_overlap(a: Access, b: Access) -> bool:
        return a.buffer.root is b.buffer.root or (aliased and a.buffer.scope == b.buffer.scope == "global")

    notes: list[str] = []
    body = inline_integer_lets(_number_report_sites(kernel))
    body = threads.loop_over_threads(replace(kernel, body=body), may_overlap)
    body = tiles.expand_tile_operations(body)
    body = gemm.expand_gemms(body, target, notes)
    body = fusion.fuse(body, may_overlap)
    operations = vectorize.estimated_operations(body)
    body = vectorize.vectorize(body, target, notes)
    return Lowered(replace(kernel, body=body), operations, notes)
