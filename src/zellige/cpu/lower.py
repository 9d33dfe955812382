"""The passes from tile IR to the form that the emitter takes, in their order.

The stage "loops" has no threads and no tile operation but the backend's own; `cpu.isa` describes "vector".
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from zellige.cpu import checks, fusion, gemm, interleave, isa, prefetch, runs, threads, tiles, vectorize
from zellige.cpu.gemm import deepening, keeping
from zellige.cpu.reports import Site
from zellige.cpu.target import Cpu
from zellige.cpu.vector_plans import estimated_operations
from zellige.ir import Block, Buffer, Kernel, Parallel, Stmt, Var, stages, walk
from zellige.ir.passes import Pass, PassList
from zellige.passes import simplify
from zellige.runtime.backend import kernel_arguments

_Lowering = TypeVar("_Lowering", bound="TaskLowering")


@dataclass
class TaskLowering:
    """What the passes share in a backend that runs each block as one task. They rewrite `kernel`."""

    source: Kernel
    kernel: Kernel
    aliased: bool

    @property
    def body(self) -> Block:
        return self.kernel.body

    def may_overlap(self, a: walk.Access, b: walk.Access) -> bool:
        may_alias = self.aliased and a.buffer.scope == b.buffer.scope == "global"
        return may_alias or a.buffer.root is b.buffer.root

    def disjoint(self) -> tuple[tuple[int, int], ...]:
        """The pairs of arguments that `may_overlap` takes to lie apart, for the launcher to check."""
        written, arguments = walk.written_roots(self.source.body), kernel_arguments(self.source)
        buffers = [position for position, argument in enumerate(arguments) if isinstance(argument, Buffer)]
        pairs = () if self.aliased else itertools.combinations(buffers, 2)
        return tuple((a, b) for a, b in pairs if arguments[a] in written or arguments[b] in written)

    def bound_outside(self, stage: str) -> list[Var]:
        thread = [self.kernel.thread] * (stage == "tile")
        return [*walk.free_vars((self.source,)), *self.kernel.blocks, *thread]


@dataclass
class Lowered(TaskLowering):
    target: Cpu
    streams: bool
    operations: int = 0
    """Roughly how many scalar operations one block does."""
    notes: list[str] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)


def on_body(name: str, step: Callable[[_Lowering], Block], **order: Any) -> Pass[_Lowering]:
    """A pass that gives the kernel a new body."""
    return Pass(name, lambda s: replace(s, kernel=replace(s.kernel, body=step(s))), **order)


def _keep_packed(s: Lowered) -> Lowered:
    return replace(s, kernel=keeping.keep_packed_operands(s.kernel, s.may_overlap, s.notes))


def _verify(s: Lowered, stage: str) -> None:
    def is_lowered(stmt: Stmt) -> bool:
        if isinstance(stmt, Parallel):
            return stage != "vector" or isa.is_vector(stmt)
        return stage == "tile" or walk.spec(stmt).level != "tile" or walk.is_call(stmt, *isa.INSTRUCTIONS)

    stages.verify_stage(s.body, stage, s.bound_outside(stage), is_lowered, ("assert", "print", "print_tile"))


_PASSES: tuple[Pass[Lowered], ...] = (
    on_body("insert_checks", lambda s: checks.Checker(s.kernel, s.sites).checked().body),
    on_body("inline_integer_lets", lambda s: simplify.inline_integer_lets(s.body)),
    on_body("loop_over_threads", lambda s: threads.loop_over_threads(s.kernel, s.may_overlap)),
    on_body("expand_tile_operations", lambda s: tiles.expand_tile_operations(s.body)),
    on_body("deepen_products", lambda s: deepening.deepen_products(s.body, s.target)),
    on_body("expand_gemms", lambda s: gemm.expand_gemms(s.body, s.target, s.notes), stage="loops"),
    on_body("fuse", lambda s: fusion.fuse(s.body, s.may_overlap), after=("expand_gemms",)),
    Pass("count_operations", lambda s: replace(s, operations=estimated_operations(s.body))),
    Pass("keep_packed_operands", _keep_packed, after=("fuse",)),
    on_body(
        "prefetch",
        lambda s: prefetch.during_products(s.body),
        when=lambda s: not s.streams,
        after=("keep_packed_operands",),
    ),
    on_body("read_in_runs", lambda s: runs.read_in_runs(s.body, s.target.lanes, s.may_overlap)),
    on_body("join_stores", lambda s: interleave.join_interleaved_stores(s.body, s.may_overlap)),
    on_body("vectorize", lambda s: vectorize.vectorize(s.body, s.target, s.notes, s.streams), stage="vector"),
)
PASSES = PassList("cpu", _PASSES, lambda s: s.kernel, _verify)


def lower(kernel: Kernel, target: Cpu, aliased: bool) -> Lowered:
    return PASSES.run(Lowered(kernel, kernel, aliased, target, prefetch.is_streaming(kernel.body)))
