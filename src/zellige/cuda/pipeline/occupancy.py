"""How a warp-specialised block shares a multiprocessor's registers and shared memory."""

from typing import NamedTuple

from zellige.cuda.isa import WARP, WARPGROUP
from zellige.cuda.target import REGISTERS_PER_MULTIPROCESSOR, SHARED_BYTES_RESERVED_PER_BLOCK
from zellige.ir.target import Target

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


class Registers(NamedTuple):
    """What a consumer should have, and the least that every thread must start with."""

    wanted: int
    at_launch: int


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


def most_registers(threads: int) -> int:
    """What each of `threads` consumers can have at best."""
    left = REGISTERS_PER_MULTIPROCESSOR - _PRODUCER_REGISTERS[-1] * WARPGROUP
    return min(_round_down(left // threads), _MOST_CONSUMER_REGISTERS)


def spare_shared_bytes(threads: int, registers: Registers, shared_bytes: int, target: Target) -> int:
    """What a block can take on top of `shared_bytes` without crowding another out."""
    blocks = choose_occupancy(threads, registers, shared_bytes, target).blocks
    share = target.shared_bytes_per_multiprocessor // blocks - SHARED_BYTES_RESERVED_PER_BLOCK
    return max(share - shared_bytes - _SCRATCH_BYTES, 0)


def choose_occupancy(threads: int, registers: Registers, shared_bytes: int, target: Target) -> Occupancy:
    """The most blocks at which each of the `threads` consumers still gets `registers`."""
    most = max(min(blocks_that_fit(shared_bytes, target), MOST_THREADS // (threads + WARPGROUP)), 1)
    for blocks in range(most, 0, -1):
        even_share = registers_at_launch(threads + WARP, blocks)
        if even_share >= min(registers.wanted, _MOST_CONSUMER_REGISTERS):
            return Occupancy(blocks)
        at_launch = registers_at_launch(threads + WARPGROUP, blocks)
        if threads % WARPGROUP or "setmaxnreg" not in target.features or at_launch < registers.at_launch:
            continue
        pool = (threads + WARPGROUP) * at_launch
        for kept in _PRODUCER_REGISTERS:
            given = min(_round_down((pool - kept * WARPGROUP) // threads), _MOST_CONSUMER_REGISTERS)
            is_last_resort = blocks == 1 and kept == _PRODUCER_REGISTERS[-1]
            if given >= registers.wanted or (is_last_resort and given > even_share):
                return Occupancy(blocks, WARPGROUP, kept, given)
    return Occupancy(1)
