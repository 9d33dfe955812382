"""Decides whether warp-specialised blocks stay on their multiprocessors and take tiles in turn.

Such a block loads its next tile while it stores the last, so its stages and result tiles never share
space. That is worth it unless the extra shared memory leaves room for fewer blocks.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from zellige.cuda.pipeline.occupancy import Registers, blocks_that_fit, choose_occupancy
from zellige.cuda.pipeline.specialize import Roles
from zellige.cuda.pipeline.stores import StoreIssuer, TileStore
from zellige.ir import Block, Buffer, Kernel, arith, walk
from zellige.ir.passes import Declined
from zellige.ir.target import Target
from zellige.simt.arena import Arena, Lives, allocate
from zellige.simt.barriers import Hazards
from zellige.simt.ledger import Ledger


class Residence(NamedTuple):
    """`workers` blocks are launched, or one for each tile if it is 0. `last` follows a block's last tile."""

    body: Block
    arena: Arena
    barriers: Hazards
    workers: int = 0
    last: Block = ()


def plan_residence(
    consumer: Kernel,
    roles: Roles,
    transient: Collection[Buffer],
    registers: Registers,
    stores: StoreIssuer,
    target: Target,
    ledger: Ledger,
) -> Residence:
    body = consumer.body
    mbarriers = [buffer for ring in roles.rings for buffer in (ring.full, ring.empty)]
    stages = [buffer for ring in roles.rings for buffer in ring.copies.values()]
    tiles = [stmt.tile for stmt in body if isinstance(stmt, TileStore)]

    def blocks_with(arena: Arena) -> int:
        fits = blocks_that_fit(arena.size_bytes, target)
        return fits and choose_occupancy(consumer.threads, registers, arena.size_bytes, target).blocks

    tight = allocate(body, Lives(transient, stages, mbarriers), ledger.addresses, 0)
    lasting = allocate(body, Lives(transient, (), (*stages, *mbarriers, *tiles)), ledger.addresses, 0)
    if not blocks_with(tight):
        raise Declined("not even one block fits")
    if blocks_with(lasting) < blocks_with(tight):
        return Residence(stores.awaited_at_once(body), tight, Hazards(mbarriers))
    resident = target.multiprocessors * blocks_with(lasting)
    is_uneven = any(buffer.scope == "global" for buffer in walk.buffers(roles.producer))
    workers = resident if not is_uneven and arith.product(consumer.grid).hi > resident else 0
    if workers:
        ledger.notes.add(f"at most {workers} blocks are launched, and each takes tiles in turn")
    body, last, by_warps = stores.overlapped(body, repeats=bool(workers))
    return Residence(body, lasting, Hazards([*mbarriers, *by_warps], bool(workers)), workers, last)
