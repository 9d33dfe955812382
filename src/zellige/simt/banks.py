"""Fits the swizzle of a shared tile to threads that walk down its columns, as in a transpose.

If each takes eight rows, neighbouring threads are eight rows apart, where the usual pattern repeats.
"""

from dataclasses import replace

from zellige.ir import Block, arith, walk
from zellige.layout.swizzle import BANK_ROW_BYTES
from zellige.simt.addresses import Addresses
from zellige.simt.loops import Share


def fit_swizzles(body: Block, addresses: Addresses) -> None:
    # Instructions that were given an address count on the usual pattern.
    fixed = walk.roots(access for access in walk.accesses(body) if walk.spec(access.stmt).address_bits)
    for share in (stmt for stmt in walk.statements(body) if isinstance(stmt, Share) and stmt.lanes > 2):
        lane, rows = share.vars[-1], share.vars[-1].hi + 1
        for tile, indices, *_ in walk.accesses(share.body):
            swizzle = addresses.swizzles.get(tile)
            if not swizzle or tile in fixed or rows * swizzle.panel_bytes <= 2 * BANK_ROW_BYTES:
                continue
            if arith.stride_along(indices[-2], lane) == 1 and lane not in indices[-1].vars:
                addresses.swizzles[tile] = replace(swizzle, rows_per_thread=min(rows, share.lanes))
