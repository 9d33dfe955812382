"""Writes result tiles by TMA, which goes on while the block starts on its next tile."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from zellige.cuda.isa import WARP
from zellige.cuda.pipeline.ring import ALL_LANES
from zellige.cuda.pipeline.tma import ALIGN_BYTES, SHARED_ALIGN_BYTES, TensorMaps, why_not_tma
from zellige.ir import Block, Buffer, Call, Expr, If, Region, Stmt, Var, arith, build, walk
from zellige.layout.swizzle import PATTERN_ROWS, Swizzle
from zellige.simt.ledger import Ledger
from zellige.simt.loops import Share


@dataclass(frozen=True, eq=False, repr=False)
class TileStore(Call):
    """A "tma_store" of a whole tile to `far`, before it is known who issues and awaits it."""

    admitted_in = ("planned", "partitioned")
    far: Region | None = None

    @property
    def tile(self) -> Buffer:
        return self.region(0).buffer


def _result_copies(body: Block) -> list[Call]:
    """TMA stores have no order, so they serve only tensors that a block touches once, outside loops."""
    uses = walk.root_uses(body)

    def visit(block: Block) -> list[Call]:
        found = []
        for stmt in block:
            if isinstance(stmt, If):
                found += visit(stmt.then) + visit(stmt.otherwise)
            elif walk.is_call(stmt, "copy"):
                target = stmt.region(0).buffer
                found += [stmt] if target.scope == "global" and uses[target] == 1 else []
        return found

    return visit(body)


def _can_store(far: Region, tile: Region, ledger: Ledger) -> bool:
    if why_not_tma(far, tile, ledger) or any(start.lo < 0 or start.buffers for start in far.starts):
        return False
    elems, width = ALIGN_BYTES // far.dtype.bytes, far.buffer.shape[-1]
    if arith.known_factor(ledger.assumptions.as_aligned(far.buffer, width, elems)) % elems:
        return False
    others = (a for a in ledger.assumptions.arguments if isinstance(a, Buffer) and a is not far.buffer)
    return not any(ledger.assumptions.may_overlap(far.buffer, other) for other in others)


def stage_results(
    body: Block, accumulators: Collection[Buffer], spare_bytes: int, ledger: Ledger
) -> tuple[Block, int]:
    """Send accumulators out through new shared tiles, while those fit. Also returns the bytes still spare."""
    detours: dict[Stmt, Block] = {}
    for copy in _result_copies(body):
        far, held = copy.region(0), copy.region(1)
        if held.buffer not in accumulators or held != build.whole(held.buffer):
            continue
        tile = build.buffer(held.buffer.name, far.dtype, held.extents, "shared", span=copy.span)
        if tile.size_bytes > spare_bytes or not (swizzle := Swizzle.widest_for(tile)):
            continue
        ledger.addresses.swizzles[tile], whole = swizzle, build.whole(tile)
        if _can_store(far, whole, ledger):
            detours[copy] = replace(copy, args=(whole, held)), replace(copy, args=(far, whole))
            spare_bytes -= tile.size_bytes
    return walk.rewrite_outside_parallel(body, detours.get), spare_bytes


def store_by_tma(body: Block, ledger: Ledger) -> Block:
    # A tile that the consumers never write is the producer's, who would refill it under the store.
    written = walk.written_roots(body)
    stores: dict[Stmt, Block] = {}
    for copy in _result_copies(body):
        far, tile = copy.region(0), copy.region(1)
        if tile.buffer.scope == "shared" and tile.buffer in written and _can_store(far, tile, ledger):
            ledger.notes.add(f"{tile.buffer.name} is stored by TMA", copy.span)
            # The arena is laid out before the store's boxes are.
            ledger.addresses.shared_alignments[tile.buffer] = SHARED_ALIGN_BYTES
            origin = build.region(tile.buffer, tile.starts)
            stores[copy] = (TileStore("tma_store", (origin,), far=far, span=copy.span),)
    return walk.rewrite_outside_parallel(body, stores.get)


class StoreIssuer:
    def __init__(self, thread: Var, maps: TensorMaps) -> None:
        self._thread, self._maps = thread, maps
        self._first = build.compare("eq", thread, 0)

    def _issue(self, store: TileStore, issuer: Expr, rows: tuple[Expr, int] | None = None) -> Stmt:
        assert store.far is not None
        boxes = self._maps.boxes(store.far, store.tile, store.tile, arith.ZERO, rows)
        stores = (Call("tma_store", (at, *to), {"map": number}, span=store.span) for number, at, to in boxes)
        return If(issuer, (*stores, Call("tma_store_commit", span=store.span)), span=store.span)

    def _wait(self, store: TileStore, issuer: Expr) -> Stmt:
        return If(issuer, (Call("tma_store_wait", store.args, span=store.span),))

    def awaited_at_once(self, body: Block) -> Block:
        def at_once(store: TileStore) -> Block:
            return self._issue(store, self._first), self._wait(store, self._first)

        return walk.rewrite_outside_parallel(body, walk.only(TileStore, at_once))

    def overlapped(self, body: Block, repeats: bool) -> tuple[Block, Block, list[Buffer]]:
        """The body, with each store awaited only before its tile is written again.

        Also returns the waits that must follow its last run, and the tiles that need no barriers because
        each warp stores the rows it wrote.
        """
        result: list[Stmt] = []
        last: dict[Expr, Stmt] = {}
        by_warps: list[Buffer] = []
        for position, stmt in enumerate(body):
            if not isinstance(stmt, TileStore) or stmt.tile in walk.written_roots(body[position:]):
                result += self.awaited_at_once((stmt,))
                continue
            users = [i for i, earlier in enumerate(result) if stmt.tile in walk.buffers((earlier,))]
            rows = self._rows_of_warp(stmt.tile, [result[i] for i in users], body[position + 1 :])
            issuer = build.compare("eq", arith.floormod(self._thread, WARP), 0) if rows else self._first
            meet = (Call("warp_barrier", (ALL_LANES,), span=stmt.span),) if rows else ()
            if repeats:
                first_use = min(users, default=len(result))
                result[first_use:first_use] = (self._wait(stmt, issuer), *meet)
            result += (*meet, self._issue(stmt, issuer, rows))
            last[issuer] = self._wait(stmt, issuer)
            by_warps += [stmt.tile] if rows else []
        return tuple(result), tuple(last.values()), by_warps

    def _rows_of_warp(self, tile: Buffer, users: list[Stmt], later: Block) -> tuple[Expr, int] | None:
        """The first row and the count, if one loop fills the tile and gives each warp a band of its rows."""
        count, rest = divmod(tile.static_shape[0], (self._thread.hi + 1) // WARP)
        if len(tile.shape) != 2 or rest or count % PATTERN_ROWS or tile in walk.buffers(later):
            return None
        if len(users) != 1 or not isinstance(users[0], Share) or users[0].is_async:
            return None
        warp = arith.floordiv(self._thread, WARP)
        rows = (access.indices[0] for access in walk.accesses(users) if access.buffer is tile)
        is_banded = all(arith.floordiv(row, count) == warp for row in rows)
        return (arith.mul(warp, count), count) if is_banded else None
