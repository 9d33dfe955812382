"""The passes that decide what a pipelined loop loads ahead, and how far, by TMA or by cp.async."""

from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.pipeline import fills, occupancy, prefetch, specialize, steps
from zellige.ir import Block, For, arith, walk
from zellige.simt.arena import peak_bytes
from zellige.simt.widening import MOST_THREADS_WITH_ALL_REGISTERS


def pipeline_plain_loops(s: Lowering) -> Block:
    """A `T.Pipelined` loop without stages that loads tiles for a gemm gets one; two, if there is room."""

    def rule(loop: For) -> Block | None:
        staged = replace(loop, stages=1)
        is_plain = loop.kind == "pipelined" and not loop.stages
        return (staged,) if is_plain and specialize.feeds_a_gemm((staged,)) else None

    return walk.rewrite_outside_parallel(s.body, walk.only(For, rule))


def prepare_fills(s: Lowering) -> Block:
    """A gemm's fragment gets no landing tile that would leave a block alone on its multiprocessor."""
    facts, scopes = s.ledger.assumptions, ["shared", "fragment"] * s.attempt.specialises
    body = fills.read_through(s.body, lambda buffer: facts.is_constant(buffer, s.written))
    choices = [fills.prepare_fills(body, s.written, facts, lands) for lands in (scopes, scopes[:1])]
    sizes = {choice: specialize.shared_bytes_as_written(choice, 2) for choice in choices}
    return max(choices, key=lambda choice: min(occupancy.blocks_that_fit(sizes[choice], s.target), 2))


def deepen_pipelines(s: Lowering) -> None:
    """A pipeline of one stage overlaps nothing, so it gets a second if there is room."""
    if occupancy.blocks_that_fit(2 * specialize.shared_bytes_as_written(s.body), s.target):
        s.least_stages = 2


def has_short_trips(s: Lowering) -> bool:
    return s.attempt.spends_spare_memory and bool(walk.calls(s.body, "ldmatrix", "sparse_gemm"))


def load_further_ahead(s: Lowering) -> None:
    """A trip of hand-driven or sparse products can end before the next one's cp.async does."""
    loops = (stmt for stmt in walk.statements(s.body) if isinstance(stmt, For) and stmt.stages)
    streamed = sum(tile.size_bytes for tile in walk.written_roots(loops) if tile.scope == "shared")
    used = specialize.shared_bytes_as_written(s.body)
    now, then = (occupancy.blocks_that_fit(used + more, s.target) for more in (0, 3 * streamed))
    if then >= min(now, 2):
        s.least_stages = 4


def prefetch_loads(s: Lowering) -> Block:
    """Another block fills the gaps between wgmmas better than the extra stage that would crowd it out."""
    stages = {tile: max(count, s.least_stages) for tile, count in specialize.pipelined_tiles(s.body).items()}
    has_company = (
        not s.roles
        and arith.product(s.kernel.grid).hi > s.target.multiprocessors
        and occupancy.blocks_that_fit(peak_bytes(s.body, "shared", stages), s.target) > 1
        and s.registers_for(s.pinned).wanted <= occupancy.registers_at_launch(s.kernel.threads, 2)
    )
    spare_bytes = 0 if has_company else steps.spare_bytes(s)
    return prefetch.prefetch_loads(s.body, s.written, s.least_stages, spare_bytes, s.ledger)


def gathers_freely(s: Lowering) -> bool:
    """Whether cp.async needs row numbers, which ptxas would load in turn to save registers that are free."""
    sources = (copy.region(1).starts[0] for copy in walk.calls(s.body, "cp_async"))
    threads = s.target.shared_bytes_per_multiprocessor // max(s.arena.size_bytes, 1) * s.kernel.threads
    return threads <= MOST_THREADS_WITH_ALL_REGISTERS and any(start.buffers for start in sources)
