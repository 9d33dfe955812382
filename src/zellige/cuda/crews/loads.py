"""Copies into shared memory that go on while their role does: by TMA, and by cp.async."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.pipeline import tma
from zellige.ir import Block, Buffer, Call, Const, For, Let, Region, Stmt, arith, build, walk
from zellige.layout.swizzle import BANK_ROW_BYTES, PATTERN_ROWS, Swizzle
from zellige.simt.loops import MOST_LANES, Share


def tiles_in_plain_rows(body: Block) -> set[Buffer]:
    """The tiles to leave unswizzled: those with views, and those that TMA fills a row at a time."""
    filled = (copy.region(0) for copy in walk.calls(body, "bulk_copy"))
    rows = {tile.buffer for tile in filled if len(tile.tile_shape) == 1}
    rows.difference_update(walk.buffers(walk.calls(body, "gemm", "async_gemm")))
    return rows | {buffer.root for buffer in walk.buffers(body) if buffer.base}


def _panel(s: Lowering, tile: Region, swizzle: Swizzle | None) -> Region:
    """A whole tile that is stored as each panel of `tile` is."""
    *rows, columns = tile.tile_shape
    width = columns if rows or columns <= tma.MOST_BOX_EXTENT else math.gcd(columns, tma.MOST_BOX_EXTENT)
    width = swizzle.panel_elems(tile.buffer) if swizzle else width
    panel = build.buffer(tile.buffer.name, tile.dtype, (*rows, width), "shared")
    if swizzle:
        s.addresses.swizzles[panel] = swizzle
    return build.whole(panel)


def why_not_bulk(s: Lowering, copy: Call) -> str | None:
    """The first obstacle to TMA. If there is none, the tile's panels are narrowed to suit it."""
    tile, far = copy.region(0), copy.region(1)
    buffer, shape, size = tile.buffer, tile.tile_shape, tile.dtype.bytes
    if not s.options.tma:
        return "it is switched off"
    if not s.is_constant(far.buffer):
        return "the kernel may write its source"
    if buffer.base or shape not in (tile.extents[-1:], tile.extents[-2:]) or set(tile.steps) != {1}:
        return "it is no box in the last two axes of a tile"
    limit, swizzle = s.panel_limits.get(buffer, BANK_ROW_BYTES), None
    if Swizzle.widest_for(buffer) and buffer not in s.viewed:
        limit = math.gcd(limit, arith.known_factor(tile.starts[-1]) * size, shape[-1] * size)
        swizzle = Swizzle.widest_for(buffer, limit)
        if not swizzle or math.gcd(arith.known_factor(tile.starts[-2]), tile.extents[-2]) % PATTERN_ROWS:
            return f"it does not cover whole groups of {PATTERN_ROWS} rows and 32 bytes of its tile"
    elif len(shape) == 2 and shape[1] != buffer.static_shape[-1]:
        return "its rows lie apart in the tile"
    elif arith.known_factor(walk.offset(tile.origin)) * size % tma.SHARED_ALIGN_BYTES:
        return f"it may not start at a multiple of {tma.SHARED_ALIGN_BYTES} bytes in its tile"
    if not (obstacle := tma.why_not_tma(s, far, _panel(s, tile, swizzle))):
        s.panel_limits[buffer] = limit
        s.addresses.shared_alignments[buffer] = tma.SHARED_ALIGN_BYTES
    return obstacle


def tma_loads(s: Lowering, copy: Call) -> Iterator[Call]:
    tile, far = copy.region(0), copy.region(1)
    panel = _panel(s, tile, s.addresses.swizzles.get(tile.buffer))
    for column in range(0, tile.extents[-1], panel.extents[-1]):
        near, there = ((*box.starts[:-1], arith.add(box.starts[-1], column)) for box in (tile, far))
        start = s.addresses.unpermuted_offset(tile.buffer, near)
        part = replace(far, starts=there, extents=(*far.extents[:-1], panel.extents[-1]))
        for number, address, coordinates in tma.boxes(s, part, panel.buffer, (tile.buffer, start), None):
            attrs = {"map": number, "mask": copy.attrs.get("mask", 0)}
            yield Call("tma_load", (address, copy.args[2], *coordinates), attrs, span=copy.span)


def load_all_at_once(s: Lowering, block: Block) -> Iterator[Stmt]:
    """A role has few threads and registers, so its plain loads go by cp.async, and are awaited together."""

    def is_load(stmt: Stmt) -> bool:
        if not walk.is_call(stmt, "copy") or stmt.attrs.get("async"):
            return False
        tile, far = stmt.region(0), stmt.region(1)
        return tile.buffer.scope == "shared" and tile.dtype == far.dtype and s.is_constant(far.buffer)

    for are_loads, group in itertools.groupby(block, is_load):
        run = [walk.map_serial_blocks(stmt, lambda inner: load_all_at_once(s, inner)) for stmt in group]
        if are_loads and len(walk.written_roots(run)) == len(run):
            run = [replace(copy, attrs={**copy.attrs, "async": True}) for copy in walk.calls(run, "copy")]
            run += Call("async_commit"), Call("async_wait", attrs={"pending": 0}, span=run[-1].span)
        yield from run


def let_copies_lag(s: Lowering) -> Block:
    """The loop after each "lagging_copy" becomes asynchronous, if the program awaits it."""
    counts_copies = s.crew.counts_copies if s.crew else walk.calls(s.kernel.body, "async_wait")
    is_awaited = counts_copies or walk.calls(s.body, "expect_copies")

    def visit(block: Block) -> Iterator[Stmt]:
        is_marked = False
        for stmt in block:
            if is_marked and is_awaited and isinstance(stmt, For) and isinstance(stmt.extent, Const):
                lanes = math.gcd(stmt.extent.lo, MOST_LANES)
                yield Share((stmt.var,), (stmt.extent,), stmt.body, None, True, lanes, span=stmt.span)
            elif not walk.is_call(stmt, "lagging_copy"):
                yield walk.map_serial_blocks(stmt, visit)
            is_marked = walk.is_call(stmt, "lagging_copy") or (is_marked and isinstance(stmt, Let))

    return tuple(visit(s.body))
