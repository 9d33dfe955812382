"""Tile IR to the thread IR of an NVIDIA GPU. The steps stand here in their order."""

from __future__ import annotations

from dataclasses import replace

from zellige.cuda.fences import fence_asynchronous_reads
from zellige.cuda.gemm.issue import issue_gemms
from zellige.cuda.gemm.plan import GemmPlanner
from zellige.cuda.gemm.waits import place_waits
from zellige.cuda.isa import WARP, WARPGROUP, CudaProgram
from zellige.cuda.moves import CudaMoves
from zellige.cuda.occupancy import blocks_that_fit, choose_occupancy
from zellige.cuda.pipeline.prefetch import prefetch_loads
from zellige.cuda.pipeline.specialize import Roles, specialize
from zellige.cuda.pipeline.stores import await_at_once, await_before_reuse, store_by_tma
from zellige.cuda.pipeline.tma import TensorMaps
from zellige.cuda.roles import bind_uniformly, join_roles
from zellige.cuda.target import Target
from zellige.errors import ResourceError
from zellige.ir import Block, Buffer, Call, Jump, Kernel, Parallel, Stmt, Var, arith, walk
from zellige.ir.facts import Facts
from zellige.ir.ops import CALLS
from zellige.layout.spread import Layout
from zellige.layout.swizzle import BANK_ROW_BYTES, Swizzle
from zellige.passes.lockstep import converge
from zellige.passes.uniformity import Uniformity
from zellige.runtime.backend import Caveats, Options
from zellige.simt import normalize
from zellige.simt.arena import Arena, Lives, allocate
from zellige.simt.barriers import Scope, insert_barriers, is_barrier, store_once
from zellige.simt.flatten import flatten
from zellige.simt.grid import GridMap, bind_blocks, choose_grid, hardware_blocks
from zellige.simt.inference import infer_layouts
from zellige.simt.interior import split_interior
from zellige.simt.memory import WORD_BITS, Memory, written_in_order
from zellige.simt.partition import Partitioner

_MOST_THREADS = 1024
_AMPLE_SHARED_BYTES = 16 * 1024
_REGISTERS_BESIDE_FRAGMENTS = 48


def lower(kernel: Kernel, target: Target, options: Options, caveats: Caveats) -> CudaProgram:
    program = _Lowering(kernel, target, options, caveats).run()
    if program is None:
        program = _Lowering(kernel, target, replace(options, warp_specialization=False), caveats).run()
    assert program is not None
    return program


def _needs_every_thread(stmt: Stmt) -> bool:
    return (
        isinstance(stmt, Parallel)
        or is_barrier(stmt)
        or (isinstance(stmt, Call) and CALLS[stmt.op].level == "tile")
    )


class _Lowering:
    def __init__(self, kernel: Kernel, target: Target, options: Options, caveats: Caveats) -> None:
        self.target, self.options = target, options
        self.memory = Memory(kernel, caveats)
        self.maps = TensorMaps(self.memory)
        self.kernel = converge(kernel, _needs_every_thread)
        self.thread = kernel.thread
        self.written = written_in_order(kernel.body)

    def run(self) -> CudaProgram | None:
        """None if the kernel turns out not to suit warp specialisation."""
        kernel, memory, thread = self.kernel, self.memory, self.thread
        body, replicated = normalize.place_fragments(kernel)
        pinned = {fragment: Layout.replicated(fragment.static_shape) for fragment in replicated}
        viewed = {buffer.root for buffer in walk.buffers(body) if buffer.base}
        planner = GemmPlanner(kernel.threads, self.target, self.options, memory, pinned, viewed)
        body = planner.run(body)
        self._swizzle([b for b in walk.buffers(body) if b.root not in viewed], planner.panel_limits)

        roles = None
        if self._may_specialize():
            may_pair = self.target.has_multicast
            roles = specialize(replace(kernel, body=body), self.written, may_pair, self.maps, memory)
        if roles:
            tensors = [argument for argument in memory.arguments if isinstance(argument, Buffer)]
            body = store_by_tma(roles.consumer, thread, tensors, self.maps, memory)
        body = normalize.fix_extents(normalize.expand_tile_operations(body, thread), kernel.threads)
        body = split_interior(body, Uniformity(replace(kernel, body=body)).varies)
        body = place_waits(prefetch_loads(body, self.written, memory))

        body, assignment = infer_layouts(body, pinned, thread, memory)
        partitioner = Partitioner(assignment, thread, memory)
        warpgroup = arith.counter("warpgroup", kernel.threads // WARPGROUP)
        body = issue_gemms(partitioner.run(body), partitioner.registers, warpgroup, memory)
        if warpgroup in walk.free_vars(body):
            body = (*bind_uniformly(warpgroup, arith.floordiv(thread, WARPGROUP)), *body)
        self._swizzle(sorted(partitioner.transient, key=lambda buffer: buffer.serial), {})
        body = fence_asynchronous_reads(store_once(replace(kernel, body=body)).body)
        if roles is None:
            return self._plain(body, partitioner.transient)
        bits = sum(layout.slots * fragment.dtype.bits for fragment, layout in assignment.layouts.items())
        return self._specialized(
            body, roles, partitioner.transient, bits // WORD_BITS + _REGISTERS_BESIDE_FRAGMENTS
        )

    def _may_specialize(self) -> bool:
        threads, options = self.kernel.threads, self.options
        if self.target.version != 90 or not (
            options.tma and options.warp_specialization and options.automatic_barriers
        ):
            return False
        return (
            threads % WARP == 0
            and threads + WARPGROUP <= _MOST_THREADS
            and not any(
                (isinstance(stmt, Jump) and stmt.kind == "exit")
                or (isinstance(stmt, Call) and stmt.op in ("barrier", "block_any") and stmt.attrs)
                for stmt in walk.statements(self.kernel.body)
            )
        )

    def _swizzle(self, buffers: list[Buffer], limits: dict[Buffer, int]) -> None:
        for buffer in buffers:
            swizzle = buffer.scope == "shared" and Swizzle.widest_for(
                buffer, limits.get(buffer, BANK_ROW_BYTES)
            )
            if swizzle:
                self.memory.swizzles[buffer] = swizzle

    def _plain(self, body: Block, transient: set[Buffer]) -> CudaProgram:
        is_automatic = self.options.automatic_barriers
        ample = _AMPLE_SHARED_BYTES if is_automatic else self.target.shared_bytes_per_block
        arena = allocate(body, Lives(transient), self.memory, ample)
        scope = Scope() if is_automatic else Scope(only=transient.__contains__)
        kernel = insert_barriers(replace(self.kernel, body=body), arena, self.memory, scope)
        grid, blocks = choose_grid(kernel), hardware_blocks()
        flat = self._flatten(kernel, kernel.body)
        body = (Call("await_earlier_kernels"), *bind_blocks(kernel, grid, blocks, flat))
        return self._program(grid, blocks, self.thread, body, arena, kernel.hints.get("min_blocks", 0))

    def _specialized(
        self, body: Block, roles: Roles, transient: set[Buffer], registers: int
    ) -> CudaProgram | None:
        kernel, memory, target = self.kernel, self.memory, self.target
        mbarriers = [buffer for ring in roles.rings for buffer in (ring.full, ring.empty)]
        stages = [buffer for ring in roles.rings for buffer in ring.copies.values()]

        def occupancy_with(arena: Arena) -> int:
            fits = blocks_that_fit(arena.size_bytes, target)
            return fits and choose_occupancy(kernel.threads, registers, arena.size_bytes, target).blocks

        # A persistent block loads its next tile while it finishes one, so its stages are never free.
        once = await_at_once(body)
        arena = allocate(once, Lives(transient, stages, mbarriers), memory, 0)
        repeating, last, in_flight = await_before_reuse(body)
        lasting = allocate(repeating, Lives(transient, (), (*stages, *mbarriers, *in_flight)), memory, 0)
        workers = target.multiprocessors * occupancy_with(lasting) // roles.cluster * roles.cluster
        is_uneven = any(buffer.scope == "global" for buffer in walk.buffers(roles.producer))
        if (
            is_uneven
            or occupancy_with(lasting) < occupancy_with(arena)
            or arith.product(kernel.grid).hi <= workers
        ):
            workers = 0
        if occupancy_with(lasting) and occupancy_with(lasting) == occupancy_with(arena):
            arena = lasting
        if arena.size_bytes > target.shared_bytes_per_block:
            return None
        body, last = (repeating, last) if workers else (once, ())
        if workers:
            memory.note(f"at most {workers} blocks are launched, and each takes tiles in turn")

        consumer = insert_barriers(replace(kernel, body=body), arena, memory, Scope(mbarriers, bool(workers)))
        if any(isinstance(stmt, Call) and stmt.op == "block_any" for stmt in walk.statements(consumer.body)):
            return None
        occupancy = choose_occupancy(kernel.threads, registers, arena.size_bytes, target)
        grid, blocks = choose_grid(kernel, workers), hardware_blocks()
        thread = arith.counter("thread", kernel.threads + occupancy.producer_threads)
        produce, consume = (
            bind_blocks(kernel, grid, blocks, block) for block in (roles.producer, consumer.body)
        )
        joined = join_roles(produce, (*consume, *last), roles.rings, self.thread, thread, occupancy)
        program = self._program(
            grid, blocks, thread, self._flatten(consumer, joined), arena, occupancy.blocks
        )
        return replace(program, cluster=roles.cluster)

    def _flatten(self, kernel: Kernel, body: Block) -> Block:
        facts = Facts()
        for block, extent in zip(kernel.blocks, kernel.grid, strict=False):
            facts = facts.inside_loop(block, extent)
        moves = CudaMoves(self.thread, self.target, self.memory)
        return flatten(body, facts, self.thread, Uniformity(kernel), self.memory, moves)

    def _program(
        self, grid: GridMap, blocks: tuple[Var, ...], thread: Var, body: Block, arena: Arena, min_blocks: int
    ) -> CudaProgram:
        memory, allowed = self.memory, self.target.shared_bytes_per_block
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
        return CudaProgram(
            name=self.kernel.name,
            arguments=memory.arguments,
            grid=grid,
            blocks=blocks,
            thread=thread,
            threads=thread.hi + 1,
            body=walk.remove_dead_lets(body),
            shared_offsets=arena.offsets,
            shared_bytes=arena.size_bytes,
            tensor_maps=tuple(self.maps.maps),
            min_blocks=min_blocks,
            alignments=memory.alignments,
            disjoint=memory.disjoint,
            notes=memory.notes,
        )
