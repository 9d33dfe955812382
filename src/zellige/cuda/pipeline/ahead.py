"""The passes that decide what a loop loads ahead, and how far: by TMA, by cp.async or into registers."""

import math
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.pipeline import fills, occupancy, prefetch, specialize, steps
from zellige.ir import Block, For, Stmt, arith, walk
from zellige.simt import hoisting, lookahead
from zellige.simt.addresses import WORD_BITS
from zellige.simt.arena import peak_bytes

_AMPLE_REGISTERS, _MANY_LOADED_BITS, _LARGE_BLOCK = 128, 32 * WORD_BITS, 256
_LEAST_REGISTERS_AHEAD, _MOST_REGISTERS_FOR_DATA = 64, 192


def only_streams(s: Lowering) -> bool:
    """Kernels with products, and those that start beside the one before, have schedules of their own."""
    has_products = walk.calls(s.kernel.body, "gemm", "sparse_gemm", "warp_gemm")
    return not has_products and "settled" not in s.kernel.hints


def _blocks_for_each(s: Lowering) -> int:
    """The most that the grid has for one multiprocessor."""
    return max(-(-math.prod(extent.hi for extent in s.kernel.grid) // s.target.multiprocessors), 1)


def _loaded_bits(stmt: Stmt) -> float:
    """What a thread reads from tensors; minus infinity if a store or a barrier keeps those loads apart."""
    tensors = [access for access in walk.own_accesses(stmt) if access.buffer.scope == "global"]
    if walk.is_call(stmt, "barrier", "cp_async") or any(access.is_write for access in tensors):
        return -math.inf
    inner = sum(_loaded_bits(each) for block in walk.blocks_of(stmt) for each in block)
    trips = stmt.extent.hi if isinstance(stmt, For) and stmt.kind == "unroll" else 1
    return trips * inner + sum(each.buffer.dtype.bits * math.prod(each.extents or ()) for each in tensors)


def wants_registers(s: Lowering) -> bool:
    """Left to itself, ptxas makes room for more blocks by issuing a thread's loads one after the other.

    That loses if the registers are free anyway, or if one loop has many loads that should fly together.
    """
    gathers = any(copy.region(1).starts[0].buffers for copy in walk.calls(s.body, "cp_async"))
    blocks = min(_blocks_for_each(s), s.target.shared_bytes_per_multiprocessor // max(s.arena.size_bytes, 1))
    free = occupancy.registers_at_launch(s.kernel.threads, blocks)
    # What a small block keeps past a barrier has its registers already.
    is_squeezed = s.kernel.threads >= _LARGE_BLOCK or not walk.calls(s.body, "barrier")

    def has_many(loop: Stmt) -> bool:
        only_loads = is_squeezed and hoisting.fetched_registers(loop) < math.inf
        return _MANY_LOADED_BITS <= _loaded_bits(loop) <= (math.inf if only_loads else free * WORD_BITS)

    loops = (stmt for stmt in walk.statements(s.body) if isinstance(stmt, For))
    return (only_streams(s) or gathers) and (free >= _AMPLE_REGISTERS or any(map(has_many, loops)))


def load_ahead(s: Lowering) -> Block:
    """Registers that no other block could use hold more loads."""
    free = min(occupancy.registers_at_launch(s.kernel.threads, _blocks_for_each(s)), _MOST_REGISTERS_FOR_DATA)
    free -= sum(b.size_bytes * 8 for b in walk.buffers(s.body) if not b.in_memory) // WORD_BITS
    registers = max(free * only_streams(s), _LEAST_REGISTERS_AHEAD)
    return lookahead.load_ahead(s, registers * WORD_BITS)


def pipeline_plain_loops(s: Lowering) -> Block:
    """A `T.Pipelined` loop without stages that loads tiles for a gemm gets one; two, if there is room."""

    def rule(loop: For) -> Block | None:
        staged = replace(loop, stages=1)
        is_plain = loop.kind == "pipelined" and not loop.stages
        return (staged,) if is_plain and specialize.feeds_a_gemm((staged,)) else None

    return walk.rewrite_outside_parallel(s.body, walk.only(For, rule))


def prepare_fills(s: Lowering) -> Block:
    """A gemm's fragment gets no landing tile that would leave a block alone on its multiprocessor."""
    body, scopes = fills.read_through(s), ["shared", "fragment"] * s.attempt.specialises
    choices = [fills.prepare_fills(s, body, lands) for lands in (scopes, scopes[:1])]
    sizes = {choice: specialize.shared_bytes_as_written(choice, 2) for choice in choices}
    return max(choices, key=lambda choice: min(occupancy.blocks_that_fit(sizes[choice], s.target), 2))


def deepen_pipelines(s: Lowering) -> None:
    """A pipeline of one stage overlaps nothing, so it gets a second if there is room.

    A block that is alone on its multiprocessor has only its own loads in flight, and gets up to four.
    """
    if occupancy.blocks_that_fit(2 * specialize.shared_bytes_as_written(s.body), s.target):
        s.least_stages = 2
    for stages in (3, 4) if only_streams(s) and _blocks_for_each(s) == 1 else ():
        if occupancy.blocks_that_fit(specialize.shared_bytes_as_written(s.body, stages), s.target):
            s.least_stages = stages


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
        and occupancy.wanted_registers(s.pinned) <= occupancy.registers_at_launch(s.kernel.threads, 2)
    )
    spare_bytes = 0 if has_company else steps.spare_bytes(s)
    return prefetch.prefetch_loads(s, spare_bytes)
