"""Chooses the swizzles of shared tiles, and fits them to threads that walk down columns, as in a transpose.

If each takes eight rows, neighbouring threads are eight rows apart, where the usual pattern repeats.
A program's own indices may put them so too.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from zellige.ir import Block, Buffer, Call, Let, arith, walk
from zellige.layout.swizzle import BANK_ROW_BYTES, PATTERN_ROWS, Swizzle
from zellige.simt.loops import Share
from zellige.simt.state import State


def swizzle_tiles(s: State, buffers: Iterable[Buffer], panel_limits: Mapping[Buffer, int]) -> None:
    for tile in (buffer for buffer in buffers if buffer.scope == "shared"):
        if swizzle := Swizzle.widest_for(tile, panel_limits.get(tile, BANK_ROW_BYTES)):
            s.addresses.swizzles[tile] = swizzle


def _drop_useless_swizzles(s: State, body: Block) -> None:
    """A swizzle only tells rows apart, so it is of no use if every warp stays within one."""
    lane, accesses = arith.counter("lane", s.target.lanes), walk.accesses(body)
    in_a_warp = walk.substitution({s.thread: lane})
    unknown = {lane}.union(*(walk.bound_vars(x) for x in walk.statements(body) if isinstance(x, Let | Call)))

    def may_need_it(access: walk.Access) -> bool:
        if access.extents or access.buffer not in s.addresses.swizzles:
            return True
        row = in_a_warp(access.indices[-2])
        return bool(row.buffers or row.vars & unknown)

    for tile in set(walk.roots(accesses)).difference(walk.roots(filter(may_need_it, accesses))):
        del s.addresses.swizzles[tile]


def fit_swizzles(s: State, body: Block) -> None:
    _drop_useless_swizzles(s, body)
    swizzles, member = s.addresses.swizzles, arith.counter("member", PATTERN_ROWS)
    # Instructions that were given an address count on the usual pattern.
    free = swizzles.keys() - walk.roots(a for a in walk.accesses(body) if walk.spec(a.stmt).address_bits)
    among_neighbours = walk.substitution({s.thread: member})
    for tile, indices, *_ in (access for access in walk.accesses(body) if access.buffer in free):
        row, column = map(among_neighbours, indices[-2:])
        apart = arith.stride_along(row, member) or 0
        if apart > 0 and apart % PATTERN_ROWS == 0 and member not in column.vars:
            swizzles[tile] = replace(swizzles[tile], rows_per_thread=apart)
    for share in (stmt for stmt in walk.statements(body) if isinstance(stmt, Share) and stmt.lanes > 2):
        lane, rows = share.vars[-1], share.vars[-1].hi + 1
        for tile, indices, *_ in walk.accesses(share.body):
            is_long = tile in free and rows * swizzles[tile].panel_bytes > 2 * BANK_ROW_BYTES
            if is_long and arith.stride_along(indices[-2], lane) == 1 and lane not in indices[-1].vars:
                swizzles[tile] = replace(swizzles[tile], rows_per_thread=min(rows, share.lanes))
