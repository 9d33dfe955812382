"""Decides whether warp-specialised blocks stay on their multiprocessors and take tiles in turn.

Such a block loads its next tile while it stores the last, so its stages and result tiles never share
space. That is worth it unless the extra shared memory leaves room for fewer blocks.
"""

import math

from zellige.cuda.attempts import Lowering
from zellige.cuda.pipeline.occupancy import Registers, blocks_that_fit, choose_occupancy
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


def plan_residence(s: Lowering, registers: Registers) -> Block:
    """Sets the arena and its hazards; for blocks that stay, also their number and their last waits."""
    assert s.roles
    body, target, transient, addresses = s.body, s.target, s.partitioner.transient, s.ledger.addresses
    mbarriers = [buffer for ring in s.roles.rings for buffer in (ring.full, ring.empty)]
    stages = [buffer for ring in s.roles.rings for buffer in ring.copies.values()]
    tiles = [store.tile for store in map(store_in, body) if store]
    stores = StoreIssuer(s.kernel.thread, s.maps)

    def blocks_with(arena: Arena) -> int:
        fits = blocks_that_fit(arena.size_bytes, target)
        return fits and choose_occupancy(s.kernel.threads, registers, arena.size_bytes, target).blocks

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
