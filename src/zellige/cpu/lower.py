"""The passes from tile IR to the form that the emitter takes, in their order.

The stage "loops" has no threads and no tile operation but the backend's own; `cpu.isa` describes "vector".
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from zellige.cpu import fusion, gemm, interleave, isa, prefetch, runs, threads, tiles, vectorize
from zellige.cpu.checks import insert_checks
from zellige.cpu.gemm.deepening import deepen_products
from zellige.cpu.gemm.keeping import keep_packed_operands
from zellige.cpu.reports import Site
from zellige.cpu.target import Cpu
from zellige.cpu.vector_plans import estimated_operations
from zellige.ir import Block, Kernel, Parallel, Stmt, walk
from zellige.ir.passes import Pass, PassList
from zellige.ir.stages import verify_stage
from zellige.passes.overruns import refuse_overruns
from zellige.passes.simplify import inline_integer_lets


@dataclass(frozen=True)
class Lowered:
    source: Kernel
    kernel: Kernel
    target: Cpu
    aliased: bool
    streams: bool
    operations: int = 0
    """Roughly how many scalar operations one block does."""
    notes: list[str] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)

    @property
    def body(self) -> Block:
        return self.kernel.body

    def may_overlap(self, a: walk.Access, b: walk.Access) -> bool:
        may_alias = self.aliased and a.buffer.scope == b.buffer.scope == "global"
        return may_alias or a.buffer.root is b.buffer.root


def _body(rewrite: Callable[[Lowered], Block]) -> Callable[[Lowered], Lowered]:
    return lambda s: replace(s, kernel=replace(s.kernel, body=rewrite(s)))


def _insert_checks(s: Lowered) -> Block:
    refuse_overruns(s.kernel)
    body, s.sites[:] = insert_checks(s.kernel)
    return body


def _keep_packed(s: Lowered) -> Lowered:
    return replace(s, kernel=keep_packed_operands(s.kernel, s.may_overlap, s.notes))


def _verify(s: Lowered, stage: str) -> None:
    def is_lowered(stmt: Stmt) -> bool:
        if isinstance(stmt, Parallel):
            return stage != "vector" or isa.is_vector(stmt)
        return stage == "tile" or walk.spec(stmt).level != "tile" or walk.is_call(stmt, *isa.INSTRUCTIONS)

    given = [*walk.free_vars((s.source,)), *s.kernel.blocks, *[s.kernel.thread] * (stage == "tile")]
    verify_stage(s.body, stage, given, is_lowered, extended=("assert", "print", "print_tile"))


_PASSES: tuple[Pass[Lowered], ...] = (
    Pass("insert_checks", _body(_insert_checks)),
    Pass("inline_integer_lets", _body(lambda s: inline_integer_lets(s.body))),
    Pass("loop_over_threads", _body(lambda s: threads.loop_over_threads(s.kernel, s.may_overlap))),
    Pass("expand_tile_operations", _body(lambda s: tiles.expand_tile_operations(s.body))),
    Pass("deepen_products", _body(lambda s: deepen_products(s.body, s.target))),
    Pass("expand_gemms", _body(lambda s: gemm.expand_gemms(s.body, s.target, s.notes)), stage="loops"),
    Pass("fuse", _body(lambda s: fusion.fuse(s.body, s.may_overlap)), after=("expand_gemms",)),
    Pass("count_operations", lambda s: replace(s, operations=estimated_operations(s.body))),
    Pass("keep_packed_operands", _keep_packed, after=("fuse",)),
    Pass(
        "prefetch",
        _body(lambda s: prefetch.during_products(s.body)),
        when=lambda s: not s.streams,
        after=("keep_packed_operands",),
    ),
    Pass("read_in_runs", _body(lambda s: runs.read_in_runs(s.body, s.target.lanes, s.may_overlap))),
    Pass("join_stores", _body(lambda s: interleave.join_interleaved_stores(s.body, s.may_overlap))),
    Pass(
        "vectorize",
        _body(lambda s: vectorize.vectorize(s.body, s.target, s.notes, s.streams)),
        stage="vector",
    ),
)
PASSES = PassList("cpu", _PASSES, lambda s: s.kernel, _verify)


def lower(kernel: Kernel, target: Cpu, aliased: bool) -> Lowered:
    return PASSES.run(Lowered(kernel, kernel, target, aliased, prefetch.is_streaming(kernel.body)))
