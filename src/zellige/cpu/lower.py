"""The passes from tile IR to the form that the emitter takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from zellige.cpu import fusion, gemm, interleave, prefetch, runs, threads, tiles, vectorize
from zellige.cpu.isa import is_call
from zellige.cpu.target import Target
from zellige.ir import Block, Call, Jump, Kernel, Stmt, While, build, walk
from zellige.ir.walk import Access
from zellige.passes.simplify import inline_integer_lets

_REPORTING = ("print", "print_tile", "assert")


@dataclass
class Lowered:
    kernel: Kernel
    operations: int
    """Roughly how many scalar operations one block does."""
    notes: list[str] = field(default_factory=list)


def _is_report_site(stmt: Stmt) -> bool:
    if not isinstance(stmt, While):
        return is_call(stmt, *_REPORTING)
    # Only another thread of the block could end such a loop, and that one is not running.
    return not any(
        isinstance(inner, Jump) or _is_report_site(inner) for inner in walk.statements(stmt.body)
    ) and not any(access.is_write or access.buffer.scope == "global" for access in walk.accesses((stmt,)))


def report_sites(kernel: Kernel) -> list[Stmt]:
    """The prints, assertions and endless loops. Generated code names one by its position here."""
    return list(filter(_is_report_site, walk.statements(kernel.body)))


def _number_report_sites(kernel: Kernel) -> Block:
    numbers = {site: number for number, site in enumerate(report_sites(kernel))}

    def visit(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            attrs = {"site": numbers.get(stmt), "blocks": kernel.blocks}
            if stmt not in numbers:
                yield walk.map_blocks(stmt, visit)
            elif isinstance(stmt, While):
                yield Call("assert", (build.not_(stmt.condition),), attrs)
            elif isinstance(stmt, Call):
                yield replace(stmt, attrs=attrs)

    return tuple(visit(kernel.body))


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
    body = prefetch.during_products(body)
    body = runs.read_in_runs(body, min(target.lanes, 8), may_overlap)
    body = interleave.join_interleaved_stores(body, may_overlap)
    body = vectorize.vectorize(body, target, notes)
    return Lowered(replace(kernel, body=body), operations, notes)
