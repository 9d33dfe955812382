"""How warp-specialised blocks lie on the GPU: how many share a multiprocessor, and in what order they come.

A block that stays and takes tiles in turn loads its next tile while it stores the last, so its stages and
result tiles never share space. That is worth it unless the extra shared memory leaves room for fewer blocks.
"""

import math
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.pipeline import occupancy, transfers
from zellige.cuda.pipeline.stores import StoreIssuer, store_in
from zellige.ir import Block, Kernel, arith, walk
from zellige.ir.passes import Declined
from zellige.simt.arena import Arena, Lives, allocate
from zellige.simt.barriers import Hazards


def _works_alone(kernel: Kernel, resident: int) -> bool:
    """A pair of blocks that share only their loads does too. Larger clusters leave multiprocessors over."""
    meetings = ("cluster_wait", "remote_store", "arrive", "mbarrier_arrive") if kernel.cluster else ()
    fits = math.prod(kernel.cluster) <= math.gcd(resident, 2)
    return fits and not walk.calls(kernel.body, "grid_meeting", *meetings)


def plan_residence(s: Lowering) -> Block:
    """Sets the arena and its hazards; for blocks that stay, also their number and their last waits."""
    assert s.roles
    body, target, transient, addresses = s.body, s.target, s.partitioner.transient, s.ledger.addresses
    mbarriers = [buffer for ring in s.roles.rings for buffer in (ring.full, ring.empty)]
    stages = [buffer for ring in s.roles.rings for buffer in ring.copies.values()]
    tiles = [store.tile for store in map(store_in, body) if store]
    registers = s.registers_for(s.assignment.layouts)
    stores = StoreIssuer(s.kernel.thread, s.maps)

    def blocks_with(arena: Arena) -> int:
        chosen = occupancy.choose_occupancy(s.kernel.threads, registers, arena.size_bytes, target)
        return occupancy.blocks_that_fit(arena.size_bytes, target) and chosen.blocks

    tight = allocate(body, Lives(transient, stages, mbarriers), addresses, 0)
    lasting = allocate(body, Lives(transient, (), (*stages, *mbarriers, *tiles)), addresses, 0)
    if not blocks_with(tight):
        raise Declined("not even one block fits")
    if blocks_with(lasting) < blocks_with(tight):
        s.arena, s.hazards = tight, Hazards(mbarriers)
        return stores.awaited_at_once(body)
    resident = target.multiprocessors * blocks_with(lasting)
    if _works_alone(s.kernel, resident) and s.roles.is_even and arith.product(s.kernel.grid).hi > resident:
        s.workers = resident
        s.ledger.notes.add(f"at most {resident} blocks are launched, and each takes tiles in turn")
    body, s.after, by_warps = stores.overlapped(body, repeats=bool(s.workers))
    s.arena, s.hazards = lasting, Hazards([*mbarriers, *by_warps], bool(s.workers))
    return body


def choose_occupancy(s: Lowering) -> None:
    assert s.roles
    if walk.calls(s.body, "block_any"):
        raise Declined("a vote of the block would wait for the producer too")
    registers = s.registers_for(s.assignment.layouts)
    s.occupancy = occupancy.choose_occupancy(s.kernel.threads, registers, s.arena.size_bytes, s.target)
    s.kernel = _with_square_waves(s.kernel, s.roles.copies, s.target.multiprocessors * s.occupancy.blocks)


def _with_square_waves(kernel: Kernel, producer: Block, resident_blocks: int) -> Kernel:
    """Widen the swizzle's panels until blocks that run together load as much by rows as by columns.

    That keeps the most of a gemm's operands in the L2 cache.
    """
    if len(kernel.grid) < 2:
        return kernel
    loads = {kernel.blocks[0]: 0, kernel.blocks[1]: 0}
    for copy in walk.calls(transfers.without_lets(producer), "copy"):
        if len(axes := walk.var_uses((copy,)).keys() & loads) == 1:
            loads[axes.pop()] += copy.region(0).buffer.size_bytes
    per_column, per_row = loads.values()
    if not per_column or not per_row:
        return kernel
    panel, order = kernel.hints.get("swizzle", (1, "row"))
    ratio = per_column / per_row if order == "row" else per_row / per_column
    square = 1 << max(int(math.log2(resident_blocks * ratio) / 2), 0)
    return replace(kernel, hints={**kernel.hints, "swizzle": (max(panel, square), order)})
