"""How blocks lie on the GPU: their shared memory, how many share a multiprocessor, and in what order.

A warp-specialised block that stays and takes tiles in turn loads its next tile while it stores the last, so
its stages and result tiles never share space. That is worth it unless this leaves room for fewer blocks.
"""

import math
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.pipeline import occupancy, stores, transfers
from zellige.errors import ResourceError
from zellige.ir import Block, Kernel, arith, walk
from zellige.ir.passes import Declined
from zellige.simt import arena, widening

_AMPLE_SHARED_BYTES, _AMPLE_BYTES_PER_THREAD = 16 * 1024, 128
"""Below this, shared memory hardly limits the number of blocks, so reusing it is not worth barriers."""


def allocate(s: Lowering) -> None:
    """Sets the arena of a block without roles."""
    is_automatic, allowed = s.options.automatic_barriers, s.target.shared_bytes_per_block
    ample_bytes = min(_AMPLE_SHARED_BYTES, _AMPLE_BYTES_PER_THREAD * max(s.kernel.threads, 64))
    s.arena = arena.apart(s.body, s.addresses)
    if s.arena.size_bytes > (ample_bytes if is_automatic else allowed):
        s.arena, tight = arena.reusing(s), arena.reusing(s, renews=True)
        now, then = (occupancy.blocks_that_fit(each.size_bytes, s.target) for each in (s.arena, tight))
        if s.attempt.saves_scratch or (0 < now < then and now * s.kernel.threads < widening.BUSY_THREADS):
            s.arena = tight
    if s.arena.size_bytes > allowed and not s.attempt.saves_scratch:
        raise Declined("the shared buffers do not fit")
    if s.arena.size_bytes > allowed:
        largest = sorted(s.arena.offsets, key=lambda buffer: -buffer.size_bytes)[:6]
        raise ResourceError(
            f"{s.kernel.name} needs {s.arena.size_bytes:,} bytes of shared memory, scratch included, "
            f"and {s.target.arch} allows {allowed:,}",
            largest[0].span or s.kernel.span,
            notes=[f"{b.name}: {b.size_bytes:,} bytes, as {b.dtype}{list(b.static_shape)}" for b in largest],
            hint="use smaller tiles or fewer pipeline stages",
        )
    # A program with barriers of its own knows nothing of lowering's buffers, or of reused space.
    users_own = () if is_automatic else walk.root_uses(s.kernel.body)
    s.self_ordered = {root for root in users_own if not s.arena.reuses(root)}


def _works_alone(kernel: Kernel, resident: int) -> bool:
    """A pair of blocks that share only their loads does too. Larger clusters leave multiprocessors over."""
    meetings = ("cluster_wait", "remote_store", "arrive", "mbarrier_arrive") if kernel.cluster else ()
    fits = math.prod(kernel.cluster) <= math.gcd(resident, 2)
    return fits and not walk.calls(kernel.body, "grid_meeting", *meetings)


def plan_residence(s: Lowering) -> Block:
    """Sets the arena; for blocks that stay, also their number and their last waits."""
    assert s.roles
    s.self_ordered = mbarriers = [buffer for ring in s.roles.rings for buffer in (ring.full, ring.empty)]
    stages = [buffer for ring in s.roles.rings for buffer in ring.copies.values()]
    tiles = [store.tile for store in map(stores.store_in, s.body) if store]

    def blocks_with(size_bytes: int) -> int:
        fits = occupancy.blocks_that_fit(size_bytes, s.target)
        return fits and occupancy.choose_occupancy(s, s.layouts, size_bytes).blocks

    s.arena = arena.reusing(s, early=stages, lasting=mbarriers)
    lasting = arena.reusing(s, lasting=(*stages, *mbarriers, *tiles))
    if not (most := blocks_with(s.arena.size_bytes)):
        raise Declined("not even one block fits")
    if blocks_with(lasting.size_bytes) < most:
        return tuple(piece for stmt in s.body for piece in stores.awaited_at_once(s, stmt))
    s.arena, resident = lasting, s.target.multiprocessors * blocks_with(lasting.size_bytes)
    if _works_alone(s.kernel, resident) and s.roles.is_even and arith.product(s.kernel.grid).hi > resident:
        s.workers = resident
        s.note(f"at most {resident} blocks are launched, and each takes tiles in turn")
    return stores.overlapped(s)


def choose_occupancy(s: Lowering) -> None:
    assert s.roles
    if walk.calls(s.body, "block_any"):
        raise Declined("a vote of the block would wait for the producer too")
    s.occupancy = occupancy.choose_occupancy(s, s.layouts, s.arena.size_bytes)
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
