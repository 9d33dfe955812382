"""How a warp-specialised block shares a multiprocessor's registers and shared memory."""

from collections.abc import Mapping
from typing import NamedTuple

from zellige.cuda.attempts import Lowering
from zellige.cuda.isa import WARP, WARPGROUP
from zellige.cuda.target import REGISTERS_PER_MULTIPROCESSOR, SHARED_BYTES_RESERVED_PER_BLOCK
from zellige.ir import Buffer
from zellige.ir.target import Target
from zellige.layout.spread import Layout
from zellige.simt.addresses import WORD_BITS

_SCRATCH_BYTES = 2048
"""Kept free for mbarriers, alignment and reductions, which are laid out later."""
_SCHEDULERS = 4
"""Each has a quarter of a multiprocessor's registers for its own warps."""
_MOST_BLOCKS = 4
MOST_THREADS = 1536
"""What a multiprocessor of every generation can hold."""
_MOST_CONSUMER_REGISTERS = 240
"""What two consumer warpgroups can have beside the leanest producer."""
_PRODUCER_REGISTERS = (40, 24)
"""Enough for its addresses; and the least that setmaxnreg allows."""
_REGISTERS_BESIDE_FRAGMENTS = 48
"""An allowance for addresses, counters and temporaries."""


class Occupancy(NamedTuple):
    """With `consumer_registers`, the producer is a warpgroup that gives its registers to the consumers."""

    blocks: int
    producer_threads: int = WARP
    producer_registers: int = 0
    consumer_registers: int = 0


def blocks_that_fit(shared_bytes: int, target: Target) -> int:
    needed = shared_bytes + SHARED_BYTES_RESERVED_PER_BLOCK
    return min(target.shared_bytes_per_multiprocessor // needed, _MOST_BLOCKS)


def _round_down(registers: int) -> int:
    """Registers are handed out in eights."""
    return registers // 8 * 8


def registers_at_launch(threads: int, blocks: int) -> int:
    warps_per_scheduler = -(-blocks * -(-threads // WARP) // _SCHEDULERS)
    return _round_down(REGISTERS_PER_MULTIPROCESSOR // (_SCHEDULERS * warps_per_scheduler * WARP))


def fragment_bits(layouts: Mapping[Buffer, Layout]) -> int:
    return sum(layout.slots * fragment.dtype.bits for fragment, layout in layouts.items())


def wanted_registers(layouts: Mapping[Buffer, Layout]) -> int:
    return fragment_bits(layouts) // WORD_BITS + _REGISTERS_BESIDE_FRAGMENTS


def may_rotate(s: Lowering) -> bool:
    """A rotated loop keeps the fragments of two gemms alive at once, so the consumers must hold them all."""
    most = _consumers_share(REGISTERS_PER_MULTIPROCESSOR, _PRODUCER_REGISTERS[-1], s.kernel.threads)
    return bool(s.roles) and wanted_registers(s.pinned) <= most


def _consumers_share(pool: int, producer_registers: int, threads: int) -> int:
    return min(_round_down((pool - producer_registers * WARPGROUP) // threads), _MOST_CONSUMER_REGISTERS)


def spare_shared_bytes(s: Lowering, shared_bytes: int) -> int:
    """What a block can take on top of `shared_bytes` without crowding another out."""
    share = s.target.shared_bytes_per_multiprocessor // choose_occupancy(s, s.pinned, shared_bytes).blocks
    return max(share - SHARED_BYTES_RESERVED_PER_BLOCK - shared_bytes - _SCRATCH_BYTES, 0)


def choose_occupancy(s: Lowering, layouts: Mapping[Buffer, Layout], shared_bytes: int) -> Occupancy:
    """The most blocks at which each consumer still has the registers for these fragments."""
    threads, target, wanted = s.kernel.threads, s.target, wanted_registers(layouts)
    most = max(min(blocks_that_fit(shared_bytes, target), MOST_THREADS // (threads + WARPGROUP)), 1)
    for blocks in range(most, 0, -1):
        even_share = registers_at_launch(threads + WARP, blocks)
        if even_share >= min(wanted, _MOST_CONSUMER_REGISTERS):
            return Occupancy(blocks)
        at_launch = registers_at_launch(threads + WARPGROUP, blocks)
        if threads % WARPGROUP or "setmaxnreg" not in target.features or at_launch < s.least_registers:
            continue
        for kept in _PRODUCER_REGISTERS:
            given = _consumers_share((threads + WARPGROUP) * at_launch, kept, threads)
            is_last_resort = blocks == 1 and kept == _PRODUCER_REGISTERS[-1]
            if given >= wanted or (is_last_resort and given > even_share):
                return Occupancy(blocks, WARPGROUP, kept, given)
    return Occupancy(1)
