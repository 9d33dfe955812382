"""Keeps a shared tile in registers, where none of its elements has to pass between threads."""

from collections import Counter
from collections.abc import Collection

from zellige.ir import Block, Buffer, For, Parallel, walk
from zellige.simt.arena import peak_bytes, without_clears
from zellige.simt.loops import Network, long_axes
from zellige.simt.normalize import with_scope
from zellige.simt.seeding import axis_order
from zellige.simt.state import State

_MOST_REGISTERS, _REGISTERS_BESIDE_FRAGMENTS = 128, 24


def promote_tiles(s: State, kept: Collection[Buffer], registers: int, has_gemms: bool) -> Block:
    """The tiles in `kept` stay. All do, if a thread would then need more than its `registers`."""
    body, threads = s.body, s.kernel.threads
    loops = [stmt for stmt in walk.statements(body) if isinstance(stmt, Parallel)]
    swept = Counter(buffer for loop in filter(_goes_along_rows, loops) for buffer in _swept(loop))
    results = (tile for loop in loops if isinstance(loop, Network) for tile in loop.results)
    private = (root for root, count in walk.root_uses(body).items() if swept[root] == count)
    tiles = {root for root in private if root.scope == "shared" and root.size >= threads} - {*kept, *results}
    moved = with_scope("fragment", body, tiles)
    work, room = moved, min(registers - _REGISTERS_BESIDE_FRAGMENTS, _MOST_REGISTERS)
    if has_gemms:  # Their sums leave less room, so all of it counts, and lives are those within a trip.
        work = walk.rewrite_outside_parallel(without_clears(moved), walk.only(For, lambda loop: loop.body))
        room = registers - _REGISTERS_BESIDE_FRAGMENTS
    if not tiles or peak_bytes(work, "fragment") > 4 * threads * room:
        return body
    for tile in sorted(tiles, key=lambda tile: tile.serial):
        s.note(f"{tile.name} is kept in registers: no threads exchange its elements", tile.span)
    return moved


def _goes_along_rows(loop: Parallel) -> bool:
    """Whether its last axis is the fastest in all the memory that it moves through, unlike a transpose's."""
    found = (axis_order(loop, access) for access in walk.accesses(loop.body) if access.buffer.in_memory)
    return all(order[0] == max(order) or strides[max(order)] == 0 for order, strides in found if order)


def _swept(loop: Parallel) -> list[Buffer]:
    """The buffer of each access that has the loop's shape, and takes its counters as they are."""
    axes = long_axes(loop.vars, loop.extents)
    found = (access for access in walk.accesses(loop.body) if not access.extents and not loop.is_async)
    return [access.buffer for access in found if long_axes(access.indices, access.buffer.shape) == axes]
