"""Writes result tiles by TMA, which goes on while the block starts on its next tile."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from zellige.cuda.pipeline.tma import ALIGN_BYTES, TensorMaps, why_not_tma
from zellige.ir import Block, Buffer, Call, If, Parallel, Stmt, Var, arith, build, walk
from zellige.simt.loops import rewrite_outside_parallel
from zellige.simt.memory import Memory


@dataclass(frozen=True, eq=False, repr=False)
class TileStore(If):
    """The first thread's TMA stores of `tile`."""

    tile: Buffer | None = None


def store_by_tma(body: Block, thread: Var, tensors: list[Buffer], maps: TensorMaps, memory: Memory) -> Block:
    """Such stores have no order, so they serve only tensors that a block touches once, outside loops."""
    uses = Counter(access.buffer.root for access in walk.accesses(body))
    written = walk.written_roots(body)

    def is_eligible(copy: Call) -> bool:
        far, tile = copy.region(0), copy.region(1)
        if (far.buffer.scope, tile.buffer.scope) != ("global", "shared") or uses[far.buffer] != 1:
            return False
        if tile.buffer not in written:  # The producer would refill it under the store.
            return False
        if why_not_tma(far, tile, memory) or any(start.lo < 0 or start.buffers for start in far.starts):
            return False
        elems, width = ALIGN_BYTES // far.dtype.bytes, far.buffer.shape[-1]
        if arith.known_factor(memory.as_aligned(far.buffer, width, elems)) % elems:
            return False
        return not any(memory.may_overlap(far.buffer, other) for other in tensors if other is not far.buffer)

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, If):
            return walk.map_blocks(stmt, lambda block: map(rule, block))
        if not (isinstance(stmt, Call) and stmt.op == "copy" and is_eligible(stmt)):
            return stmt
        tile = stmt.region(1).buffer
        memory.note(f"{tile.name} is stored by TMA", stmt.span)
        stores = (
            Call("tma_store", (address, *coordinates), {"map": number}, span=stmt.span)
            for number, address, coordinates in maps.boxes(stmt.region(0), tile, tile, arith.ZERO)
        )
        is_first = build.compare("eq", thread, 0)
        return TileStore(
            is_first, (*stores, Call("tma_store_commit", span=stmt.span)), tile=tile, span=stmt.span
        )

    return tuple(map(rule, body))


def _wait(store: TileStore) -> Stmt:
    assert store.tile is not None
    source = build.region(store.tile, (0,) * len(store.tile.shape))
    return If(store.condition, (Call("tma_store_wait", (source,), span=store.span),))


def await_at_once(body: Block) -> Block:
    return rewrite_outside_parallel(body, lambda s: (s, _wait(s)) if isinstance(s, TileStore) else None)


def await_before_reuse(body: Block) -> tuple[Block, Block, list[Buffer]]:
    """For a body that repeats. Returns it, what must follow the last repeat, and the tiles left in flight."""
    result: list[Stmt] = []
    last: list[Stmt] = []
    tiles = []
    for position, stmt in enumerate(body):
        if not isinstance(stmt, TileStore) or stmt.tile in walk.written_roots(body[position:]):
            result += (stmt,) if isinstance(stmt, Parallel) else await_at_once((stmt,))
            continue
        writers = [i for i, earlier in enumerate(result) if stmt.tile in walk.written_roots((earlier,))]
        result.insert(min(writers, default=len(result)), _wait(stmt))
        result.append(stmt)
        last = [_wait(stmt)]
        tiles += [stmt.tile] if stmt.tile else []
    return tuple(result), tuple(last), tiles
