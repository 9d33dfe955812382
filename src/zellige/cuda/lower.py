"""Tile IR to the thread IR of an NVIDIA GPU. The steps stand here in their order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum

from zellige.cuda.code_size import require_compilable_size
from zellige.cuda.fences import fence_asynchronous_reads
from zellige.cuda.gemm.issue import issue_gemms
from zellige.cuda.gemm.liveness import keep_operands_alive
from zellige.cuda.gemm.plan import GemmPlanner, registers_for_wgmma
from zellige.cuda.gemm.rotation import rotate_loops
from zellige.cuda.gemm.waits import place_waits
from zellige.cuda.isa import WARP, WARPGROUP, CudaProgram
from zellige.cuda.moves import CudaMoves
from zellige.cuda.pipeline.occupancy import (
    Registers,
    blocks_that_fit,
    choose_occupancy,
    most_registers,
    registers_at_launch,
    spare_shared_bytes,
)
from zellige.cuda.pipeline.panels import with_square_waves
from zellige.cuda.pipeline.persistence import plan_residence
from zellige.cuda.pipeline.prefetch import prefetch_loads
from zellige.cuda.pipeline.roles import bind_uniformly, join_roles
from zellige.cuda.pipeline.specialize import Roles, feeds_a_gemm, shared_bytes_as_written, specialize
from zellige.cuda.pipeline.stores import StoreIssuer, stage_results, store_by_tma
from zellige.cuda.pipeline.tma import TensorMaps
from zellige.cuda.pipeline.turns import take_turns
from zellige.errors import ResourceError
from zellige.ir import Block, Buffer, Call, Jump, Kernel, Stmt, Var, arith, walk
from zellige.ir.facts import Facts
from zellige.ir.target import Target
from zellige.layout.spread import Layout
from zellige.layout.swizzle import BANK_ROW_BYTES, Swizzle
from zellige.passes.lockstep import converge
from zellige.passes.overruns import refuse_overruns
from zellige.passes.uniformity import Uniformity
from zellige.runtime.backend import Caveats, Options
from zellige.simt import normalize
from zellige.simt.addresses import WORD_BITS
from zellige.simt.arena import Arena, Lives, allocate, renewed_tiles
from zellige.simt.assumptions import written_in_order
from zellige.simt.barriers import Hazards, insert_barriers, is_barrier, store_once
from zellige.simt.flatten import flatten
from zellige.simt.grid import GridMap, bind_blocks, choose_grid, hardware_blocks
from zellige.simt.inference import infer_layouts
from zellige.simt.interior import split_interior
from zellige.simt.ledger import Ledger
from zellige.simt.partition import Partitioner
from zellige.simt.widening import with_enough_threads

_MOST_THREADS = 1024
_AMPLE_SHARED_BYTES = 16 * 1024
_REGISTERS_BESIDE_FRAGMENTS = 48


class _Ambition(Enum):
    """What lowering tries, in order. The last always succeeds, or raises."""

    ROOMY = "as SPECIALIZED, with spare shared memory spent on staged results and deeper pipelines"
    SPECIALIZED = "warp specialisation"
    PLAIN = "every thread alike"
    FRUGAL = "as PLAIN, but warps repeat a product rather than exchange its parts through shared memory"
    CRAMPED = "as FRUGAL, but reductions exchange one value at a time, and idle tiles lend their space"


def lower(kernel: Kernel, target: Target, options: Options, caveats: Caveats) -> CudaProgram:
    refuse_overruns(kernel)
    if kernel.hints.get("automatic_barriers"):
        options = replace(options, automatic_barriers=True)
    kernel = with_enough_threads(kernel)
    attempts = (_Lowering(kernel, target, options, caveats).run(ambition) for ambition in _Ambition)
    return next(filter(None, attempts))


def _needs_every_thread(stmt: Stmt) -> bool:
    return walk.is_shared_work(stmt) or is_barrier(stmt)


def _registers(layouts: Mapping[Buffer, Layout]) -> int:
    bits = sum(layout.slots * fragment.dtype.bits for fragment, layout in layouts.items())
    return bits // WORD_BITS + _REGISTERS_BESIDE_FRAGMENTS


class _Lowering:
    def __init__(self, kernel: Kernel, target: Target, options: Options, caveats: Caveats) -> None:
        self.target, self.options = target, options
        self.ledger = Ledger(kernel, caveats)
        self.maps = TensorMaps(self.ledger)
        self.kernel = converge(kernel, _needs_every_thread)
        self.thread = kernel.thread
        self.warpgroup = arith.counter("warpgroup", kernel.threads // WARPGROUP)
        self.written = written_in_order(kernel.body)

    def run(self, ambition: _Ambition) -> CudaProgram | None:
        """None if the kernel turns out not to suit that ambition."""
        kernel, ledger, thread = self.kernel, self.ledger, self.thread
        is_cramped = ambition is _Ambition.CRAMPED
        body, replicated = normalize.place_fragments(kernel)
        pinned = {fragment: Layout.replicated(fragment.static_shape) for fragment in replicated}
        viewed = {buffer.root for buffer in walk.buffers(body) if buffer.base}
        planner = GemmPlanner(
            kernel.threads,
            self._registers_at_launch(),
            self.target,
            self.options,
            ledger.notes,
            pinned,
            viewed,
        )
        body = planner.run(body, avoids_exchanges=is_cramped or ambition is _Ambition.FRUGAL)
        at_launch = registers_for_wgmma(body)
        self._swizzle([b for b in walk.buffers(body) if b.root not in viewed], planner.panel_limits)

        # A pipeline of one stage overlaps nothing, so it gets a second if there is room.
        has_room = ambition is _Ambition.ROOMY and blocks_that_fit(
            2 * shared_bytes_as_written(body), self.target
        )
        least_stages = 2 if has_room else 1
        roles = None
        may_specialize = ambition in (_Ambition.ROOMY, _Ambition.SPECIALIZED) and self._may_specialize()
        if may_specialize and feeds_a_gemm(body):
            roles = self._split_roles(body, pinned, ambition)
        if roles:
            body = store_by_tma(roles.consumer, ledger)
        body = normalize.fix_extents(normalize.expand_tile_operations(body, thread), kernel.threads)
        renewed = renewed_tiles(body) if is_cramped else set()
        if roles and _registers(pinned) <= most_registers(kernel.threads):
            body = rotate_loops(body)
        body = split_interior(body, Uniformity(replace(kernel, body=body)).varies)
        body = keep_operands_alive(place_waits(prefetch_loads(body, self.written, least_stages, ledger)))

        body, assignment = infer_layouts(body, pinned, thread, self.target.lanes, ledger)
        self.layouts = assignment.layouts
        partitioner = Partitioner(
            assignment, thread, self.target.lanes, ledger.notes, saves_scratch=is_cramped
        )
        body = issue_gemms(partitioner.run(body), partitioner.registers, self.warpgroup, ledger.addresses)
        self._swizzle(sorted(partitioner.transient, key=lambda buffer: buffer.serial), {})
        body = fence_asynchronous_reads(store_once(replace(kernel, body=body)).body)
        if roles is None:
            return self._plain(body, Lives(partitioner.transient, renewed=renewed), ambition)
        registers = Registers(_registers(assignment.layouts), at_launch)
        return self._specialized(body, roles, partitioner.transient, registers)

    def _registers_at_launch(self) -> int:
        """With room for a producer, or for the blocks that the program wants on each multiprocessor."""
        threads, blocks = self.kernel.threads, self.kernel.hints.get("min_blocks") or 1
        return min(registers_at_launch(threads + WARPGROUP, 1), registers_at_launch(threads, blocks))

    def _may_specialize(self) -> bool:
        threads, options = self.kernel.threads, self.options
        if "tma" not in self.target.features or not (
            options.tma and options.warp_specialization and options.automatic_barriers
        ):
            return False
        return (
            threads % WARP == 0
            and threads + WARPGROUP <= _MOST_THREADS
            and not any(
                (isinstance(stmt, Jump) and stmt.kind == "exit")
                or (walk.spec(stmt).orders == "block" and not is_barrier(stmt))
                for stmt in walk.statements(self.kernel.body)
            )
        )

    def _split_roles(self, body: Block, pinned: Mapping[Buffer, Layout], ambition: _Ambition) -> Roles | None:
        spare = 0
        if ambition is _Ambition.ROOMY:
            registers = Registers(_registers(pinned), registers_for_wgmma(body))
            spare = spare_shared_bytes(
                self.kernel.threads, registers, shared_bytes_as_written(body), self.target
            )
            body, spare = stage_results(body, pinned, spare, self.ledger)
        return specialize(body, self.thread, self.written, spare, self.maps, self.ledger)

    def _swizzle(self, buffers: list[Buffer], limits: dict[Buffer, int]) -> None:
        for buffer in buffers:
            swizzle = buffer.scope == "shared" and Swizzle.widest_for(
                buffer, limits.get(buffer, BANK_ROW_BYTES)
            )
            if swizzle:
                self.ledger.addresses.swizzles[buffer] = swizzle

    def _plain(self, body: Block, lives: Lives, ambition: _Ambition) -> CudaProgram | None:
        is_automatic = self.options.automatic_barriers
        ample = _AMPLE_SHARED_BYTES if is_automatic else self.target.shared_bytes_per_block
        arena = allocate(body, lives, self.ledger.addresses, ample)
        if ambition is not _Ambition.CRAMPED and arena.size_bytes > self.target.shared_bytes_per_block:
            return None
        # A program with barriers of its own knows nothing of lowering's buffers, or of reused space.
        users_own = set() if is_automatic else {buffer.root for buffer in walk.buffers(self.kernel.body)}
        scope = Hazards(ignored={root for root in users_own if not arena.reuses(root)})
        kernel = insert_barriers(replace(self.kernel, body=body), arena, self.ledger.assumptions, scope)
        grid, blocks = choose_grid(kernel), hardware_blocks()
        flat = self._flatten(kernel, kernel.body)
        body = (Call("await_earlier_kernels"), *self._with_warpgroup(bind_blocks(kernel, grid, blocks, flat)))
        return self._program(grid, blocks, self.thread, body, arena, kernel.hints.get("min_blocks", 0))

    def _specialized(
        self, body: Block, roles: Roles, transient: set[Buffer], registers: Registers
    ) -> CudaProgram | None:
        kernel, ledger, target = self.kernel, self.ledger, self.target
        stores = StoreIssuer(self.thread, self.maps)
        residence = plan_residence(
            replace(kernel, body=body), roles, transient, registers, stores, target, ledger
        )
        if residence is None:
            return None
        body, arena, barriers, workers, last = residence
        consumer = insert_barriers(replace(kernel, body=body), arena, ledger.assumptions, barriers)
        if any(walk.is_call(stmt, "block_any") for stmt in walk.statements(consumer.body)):
            return None
        occupancy = choose_occupancy(kernel.threads, registers, arena.size_bytes, target)
        kernel = with_square_waves(kernel, roles.copies, target.multiprocessors * occupancy.blocks)
        before, body, after = take_turns(consumer.body, self.warpgroup)
        grid, blocks = choose_grid(kernel, workers), hardware_blocks()
        thread = arith.counter("thread", kernel.threads + occupancy.producer_threads)
        produce, consume = (bind_blocks(kernel, grid, blocks, block) for block in (roles.producer, body))
        consume = self._with_warpgroup((*before, *consume, *after, *last))
        joined = join_roles(produce, consume, roles.rings, self.thread, thread, occupancy)
        flat = self._flatten(consumer, joined)
        return self._program(grid, blocks, thread, flat, arena, occupancy.blocks)

    def _with_warpgroup(self, body: Block) -> Block:
        if self.warpgroup not in walk.free_vars(body):
            return body
        return (*bind_uniformly(self.warpgroup, arith.floordiv(self.thread, WARPGROUP)), *body)

    def _flatten(self, kernel: Kernel, body: Block) -> Block:
        facts = Facts()
        for block, extent in zip(kernel.blocks, kernel.grid, strict=False):
            facts = facts.inside_loop(block, extent)
        moves = CudaMoves(self.thread, self.target, self.ledger)
        return flatten(body, facts, self.thread, Uniformity(kernel), self.ledger, moves)

    def _program(
        self, grid: GridMap, blocks: tuple[Var, ...], thread: Var, body: Block, arena: Arena, min_blocks: int
    ) -> CudaProgram:
        ledger, allowed = self.ledger, self.target.shared_bytes_per_block
        if arena.size_bytes > allowed:
            largest = sorted(arena.offsets, key=lambda buffer: -buffer.size_bytes)[:6]
            raise ResourceError(
                f"{self.kernel.name} needs {arena.size_bytes:,} bytes of shared memory, scratch included, "
                f"and {self.target.arch} allows {allowed:,}",
                largest[0].span or self.kernel.span,
                notes=[
                    f"{b.name}: {b.size_bytes:,} bytes, as {b.dtype}{list(b.static_shape)}" for b in largest
                ],
                hint="use smaller tiles or fewer pipeline stages",
            )
        require_compilable_size(self.kernel.name, body)
        return CudaProgram(
            name=self.kernel.name,
            arguments=ledger.assumptions.arguments,
            grid=grid,
            blocks=blocks,
            thread=thread,
            threads=thread.hi + 1,
            body=walk.remove_dead_lets(body),
            shared_offsets=arena.offsets,
            shared_bytes=arena.size_bytes,
            tensor_maps=tuple(self.maps.maps),
            min_blocks=min_blocks,
            layouts=self.layouts,
            stages=ledger.addresses.stages,
            alignments=ledger.assumptions.alignments,
            disjoint=ledger.assumptions.disjoint,
            notes=ledger.notes.located(),
        )
