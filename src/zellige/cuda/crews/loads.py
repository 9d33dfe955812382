"""Copies into shared memory that go on while their role does: by TMA, and by cp.async."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.pipeline.tma import SHARED_ALIGN_BYTES, why_not_tma
from zellige.ir import Block, Buffer, Call, Const, For, Let, Region, Stmt, arith, build, walk
from zellige.layout.swizzle import BANK_ROW_BYTES, PATTERN_ROWS, Swizzle
from zellige.simt.loops import MOST_LANES, Share

_LONGEST_BOX = 256


def tiles_in_plain_rows(body: Block) -> set[Buffer]:
    """The tiles to leave unswizzled: those with views, and those that TMA fills a row at a time."""
    filled = (copy.region(0) for copy in walk.calls(body, "bulk_copy"))
    rows = {tile.buffer for tile in filled if len(tile.tile_shape) == 1}
    rows.difference_update(walk.buffers(walk.calls(body, "gemm", "async_gemm")))
    return rows | {buffer.root for buffer in walk.buffers(body) if buffer.base}


def _panel(s: Lowering, tile: Region, swizzle: Swizzle | None) -> Region:
    """A whole tile that is stored as each panel of `tile` is."""
    *rows, columns = tile.tile_shape
    width = columns if rows or columns <= _LONGEST_BOX else math.gcd(columns, _LONGEST_BOX)
    width = swizzle.panel_elems(tile.buffer) if swizzle else width
    panel = build.buffer(tile.buffer.name, tile.dtype, (*rows, width), "shared")
    if swizzle:
        s.ledger.addresses.swizzles[panel] = swizzle
    return build.whole(panel)


def why_not_bulk(s: Lowering, copy: Call) -> str | None:
    """The first obstacle to TMA. If there is none, the tile's panels are narrowed to suit it."""
    tile, far = copy.region(0), copy.region(1)
    buffer, shape, size = tile.buffer, tile.tile_shape, tile.dtype.bytes
    if not s.options.tma:
        return "it is switched off"
    if not s.ledger.assumptions.is_constant(far.buffer, s.written):
        return "the kernel may write its source"
    if buffer.base or shape not in (tile.extents[-1:], tile.extents[-2:]) or set(tile.steps) != {1}:
        return "it is no box in the last two axes of a tile"
    limit = s.panel_limits.get(buffer, BANK_ROW_BYTES)
    swizzle = None
    if Swizzle.widest_for(buffer) and buffer not in s.viewed:
        limit = math.gcd(limit, arith.known_factor(tile.starts[-1]) * size, shape[-1] * size)
        swizzle = Swizzle.widest_for(buffer, limit)
        if not swizzle or math.gcd(arith.known_factor(tile.starts[-2]), tile.extents[-2]) % PATTERN_ROWS:
            return f"it does not cover whole groups of {PATTERN_ROWS} rows and 32 bytes of its tile"
    elif len(shape) == 2 and shape[1] != buffer.static_shape[-1]:
        return "its rows lie apart in the tile"
    elif arith.known_factor(walk.offset(tile.origin)) * size % SHARED_ALIGN_BYTES:
        return f"it may not start at a multiple of {SHARED_ALIGN_BYTES} bytes in its tile"
    if not (obstacle := why_not_tma(far, _panel(s, tile, swizzle), s.ledger)):
        s.panel_limits[buffer] = limit
        s.ledger.addresses.shared_alignments[buffer] = SHARED_ALIGN_BYTES
    return obstacle


def tma_loads(s: Lowering, copy: Call) -> Iterator[Call]:
    tile, far = copy.region(0), copy.region(1)
    swizzle = s.ledger.addresses.swizzles.get(tile.buffer)
    panel = _panel(s, tile, swizzle)
    for column in range(0, tile.extents[-1], panel.extents[-1]):
        near, there = ((*box.starts[:-1], arith.add(box.starts[-1], column)) for box in (tile, far))
        start = s.ledger.addresses.unpermuted_offset(tile.buffer, near)
        part = replace(far, starts=there, extents=(*far.extents[:-1], panel.extents[-1]))
        for number, inside, coordinates in s.maps.boxes(part, panel.buffer, tile.buffer, arith.ZERO):
            address = replace(inside, starts=(arith.add(start, *inside.starts),))
            attrs = {"map": number, "mask": copy.attrs.get("mask", 0)}
            yield Call("tma_load", (address, copy.args[2], *coordinates), attrs, span=copy.span)


def load_all_at_once(s: Lowering, block: Block) -> Block:
    """A role has few threads and registers, so its plain loads go by cp.async, and are awaited together."""

    def is_load(stmt: Stmt) -> bool:
        if not walk.is_call(stmt, "copy") or stmt.attrs.get("async"):
            return False
        tile, far = stmt.region(0), stmt.region(1)
        is_plain = tile.buffer.scope == "shared" and tile.dtype == far.dtype
        return is_plain and s.ledger.assumptions.is_constant(far.buffer, s.written)

    result: list[Stmt] = []
    for are_loads, group in itertools.groupby(block, is_load):
        run = [walk.map_serial_blocks(stmt, lambda inner: load_all_at_once(s, inner)) for stmt in group]
        if are_loads and len(walk.written_roots(run)) == len(run):
            run = [replace(copy, attrs={**copy.attrs, "async": True}) for copy in walk.calls(run, "copy")]
            run += Call("async_commit"), Call("async_wait", attrs={"pending": 0}, span=run[-1].span)
        result += run
    return tuple(result)


def let_copies_lag(block: Block, may_lag: bool) -> Block:
    """The loop after each "lagging_copy" becomes asynchronous, if `may_lag`."""
    result: list[Stmt] = []
    is_marked = False
    for stmt in block:
        if is_marked and may_lag and isinstance(stmt, For) and isinstance(stmt.extent, Const):
            lanes = math.gcd(stmt.extent.lo, MOST_LANES)
            result.append(Share((stmt.var,), (stmt.extent,), stmt.body, None, True, lanes, span=stmt.span))
        elif not walk.is_call(stmt, "lagging_copy"):
            result.append(walk.map_serial_blocks(stmt, lambda inner: let_copies_lag(inner, may_lag)))
        is_marked = walk.is_call(stmt, "lagging_copy") or (is_marked and isinstance(stmt, Let))
    return tuple(result)
