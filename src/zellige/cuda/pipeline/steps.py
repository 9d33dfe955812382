"""The Hopper path: the first passes of a kernel with a producer warp, and a map of the rest.

One thread runs ahead and loads tiles by TMA into rings of stages (`specialize`, `ring`, `tma`). The user's
threads become its consumers, and store results by TMA (`stores`). Blocks may stay to take several tiles
(`residence`), and warpgroups take turns at the tensor cores. At the end both `roles` join in one
block, which shares registers between them (`occupancy`). Any GPU with the feature "tma" goes this way.
"""

from zellige.cuda.attempts import Lowering
from zellige.cuda.isa import WARPGROUP
from zellige.cuda.pipeline import occupancy, specialize, stores
from zellige.ir import Block, walk
from zellige.simt import barriers

_MOST_THREADS = 1024


def may_specialize(s: Lowering) -> bool:
    threads, options = s.kernel.threads, s.options
    is_allowed = options.tma and options.warp_specialization and options.automatic_barriers
    if not (s.attempt.specialises and is_allowed and "tma" in s.target.features):
        return False
    blockwide = (stmt for stmt in walk.statements(s.kernel.body) if walk.spec(stmt).orders == "block")
    counts_threads = "exit" in walk.escaping_jumps(s.kernel) or not all(map(barriers.is_barrier, blockwide))
    has_room = threads % s.target.lanes == 0 and threads + WARPGROUP <= _MOST_THREADS
    return has_room and not counts_threads and specialize.feeds_a_gemm(s.body)


def spare_bytes(s: Lowering) -> int:
    may_spend = s.attempt.spends_spare_memory
    return occupancy.spare_shared_bytes(s, specialize.shared_bytes_as_written(s.body)) if may_spend else 0


def split_roles(s: Lowering) -> Block | None:
    return specialize.specialize(s, *stores.stage_results(s, spare_bytes(s), None))


def widen_stores(s: Lowering) -> Block:
    """A result may take the place of the stages, unless the block goes on to another tile."""
    may_stay = s.roles and s.roles.is_even
    idle = 0 if may_stay else specialize.shared_bytes_as_written(s.body)
    one_more_stage = sum(tile.size_bytes for tile in specialize.pipelined_tiles(s.body))
    return stores.stage_results(s, spare_bytes(s) - one_more_stage, idle)[0]
