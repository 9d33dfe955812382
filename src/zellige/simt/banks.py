"""Fits the swizzle of a shared tile to threads that walk down its columns, as in a transpose.

If each takes eight rows, neighbouring threads are eight rows apart, where the usual pattern repeats.
A program's own indices may put them so too.
"""

from dataclasses import replace

from zellige.ir import Block, Var, arith, walk
from zellige.layout.swizzle import BANK_ROW_BYTES, PATTERN_ROWS
from zellige.simt.ledger import Ledger
from zellige.simt.loops import Share


def fit_swizzles(body: Block, thread: Var, ledger: Ledger) -> None:
    swizzles = ledger.addresses.swizzles
    # Instructions that were given an address count on the usual pattern.
    fixed = walk.roots(access for access in walk.accesses(body) if walk.spec(access.stmt).address_bits)
    member = arith.counter("member", PATTERN_ROWS)
    among_neighbours = walk.substitution({thread: member})
    for tile, indices, *_ in walk.accesses(body):
        if tile in swizzles and tile not in fixed:
            row, column = map(among_neighbours, indices[-2:])
            apart = arith.stride_along(row, member) or 0
            if apart > 0 and apart % PATTERN_ROWS == 0 and member not in column.vars:
                swizzles[tile] = replace(swizzles[tile], rows_per_thread=apart)
    for share in (stmt for stmt in walk.statements(body) if isinstance(stmt, Share) and stmt.lanes > 2):
        lane, rows = share.vars[-1], share.vars[-1].hi + 1
        for tile, indices, *_ in walk.accesses(share.body):
            swizzle = swizzles.get(tile)
            if not swizzle or tile in fixed or rows * swizzle.panel_bytes <= 2 * BANK_ROW_BYTES:
                continue
            if arith.stride_along(indices[-2], lane) == 1 and lane not in indices[-1].vars:
                swizzles[tile] = replace(swizzle, rows_per_thread=min(rows, share.lanes))
