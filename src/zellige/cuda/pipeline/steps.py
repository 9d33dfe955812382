"""The Hopper path: the first passes of a kernel with a producer warp, and a map of the rest.

One thread runs ahead and loads tiles by TMA into rings of stages (`specialize`, `ring`, `tma`). The user's
threads become its consumers, and store results by TMA (`stores`). Blocks may stay to take several tiles
(`residence`), and warpgroups take `turns` at the tensor cores. At the end both `roles` join in one
block, which shares registers between them (`occupancy`). Any GPU with the feature "tma" goes this way.
"""

from zellige.cuda.attempts import Lowering
from zellige.cuda.isa import WARPGROUP
from zellige.cuda.pipeline import occupancy, specialize, stores
from zellige.ir import Block, Jump, walk
from zellige.simt import barriers

_MOST_THREADS = 1024


def may_specialize(s: Lowering) -> bool:
    threads, options = s.kernel.threads, s.options
    is_allowed = options.tma and options.warp_specialization and options.automatic_barriers
    if not (s.attempt.specialises and is_allowed and "tma" in s.target.features):
        return False
    counts_threads = any(
        (isinstance(stmt, Jump) and stmt.kind == "exit")
        or (walk.spec(stmt).orders == "block" and not barriers.is_barrier(stmt))
        for stmt in walk.statements(s.kernel.body)
    )
    has_room = threads % s.target.lanes == 0 and threads + WARPGROUP <= _MOST_THREADS
    return has_room and not counts_threads and specialize.feeds_a_gemm(s.body)


def spare_bytes(s: Lowering) -> int:
    if not s.attempt.spends_spare_memory:
        return 0
    used = specialize.shared_bytes_as_written(s.body)
    return occupancy.spare_shared_bytes(s.kernel.threads, s.registers_for(s.pinned), used, s.target)


def split_roles(s: Lowering) -> Block:
    body, spare = stores.stage_results(s.body, s.pinned, spare_bytes(s), None, s.ledger)
    s.roles = specialize.specialize(s, body, spare)
    return s.roles.consumer if s.roles else s.body


def widen_stores(s: Lowering) -> Block:
    """A result may take the place of the stages, unless the block goes on to another tile."""
    may_stay = s.roles and s.roles.is_even
    idle = 0 if may_stay else specialize.shared_bytes_as_written(s.body)
    one_more_stage = sum(tile.size_bytes for tile in specialize.pipelined_tiles(s.body))
    return stores.stage_results(s.body, s.pinned, spare_bytes(s) - one_more_stage, idle, s.ledger)[0]


def may_rotate(s: Lowering) -> bool:
    """A rotated loop keeps the fragments of two gemms alive at once."""
    return bool(s.roles) and s.registers_for(s.pinned).wanted <= occupancy.most_registers(s.kernel.threads)
