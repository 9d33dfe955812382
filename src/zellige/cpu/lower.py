"""The passes from tile IR to the form that the emitter takes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from zellige.cpu import fusion, gemm, interleave, prefetch, runs, threads, tiles, vectorize
from zellige.cpu.checks import insert_checks
from zellige.cpu.gemm.deepening import deepen_products
from zellige.cpu.gemm.keeping import keep_packed_operands
from zellige.cpu.reports import Site
from zellige.cpu.target import Cpu
from zellige.cpu.vector_plans import estimated_operations
from zellige.ir import Kernel
from zellige.ir.walk import Access
from zellige.passes.overruns import refuse_overruns
from zellige.passes.simplify import inline_integer_lets


@dataclass
class Lowered:
    kernel: Kernel
    operations: int
    """Roughly how many scalar operations one block does."""
    notes: list[str]
    sites: list[Site]


def lower(kernel: Kernel, target: Cpu, aliased: bool) -> Lowered:
    def may_overlap(a: Access, b: Access) -> bool:
        return a.buffer.root is b.buffer.root or (aliased and a.buffer.scope == b.buffer.scope == "global")

    refuse_overruns(kernel)
    notes: list[str] = []
    body, sites = insert_checks(kernel)
    body = inline_integer_lets(body)
    body = threads.loop_over_threads(replace(kernel, body=body), may_overlap)
    body = tiles.expand_tile_operations(body)
    body = deepen_products(body, target)
    body = gemm.expand_gemms(body, target, notes)
    body = fusion.fuse(body, may_overlap)
    operations = estimated_operations(body)
    kernel = keep_packed_operands(replace(kernel, body=body), may_overlap, notes)
    body = prefetch.during_products(kernel.body)
    body = runs.read_in_runs(body, min(target.lanes, 8), may_overlap)
    body = interleave.join_interleaved_stores(body, may_overlap)
    body = vectorize.vectorize(body, target, notes)
    return Lowered(replace(kernel, body=body), operations, notes, sites)
