"""Sends results out through shared tiles: by TMA, which goes on while the block does, or in wide stores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from zellige import dtypes, ir
from zellige.cuda.attempts import Lowering
from zellige.cuda.isa import WARP
from zellige.cuda.pipeline import ring, tma, transfers
from zellige.ir import Block, Buffer, Call, Expr, If, Region, Stmt, Var, arith, blocks, build, facts, walk
from zellige.layout.swizzle import PATTERN_ROWS, Swizzle
from zellige.passes.expand import expand_copy
from zellige.passes.uniformity import Uniformity
from zellige.simt.addresses import WORD_BITS
from zellige.simt.loops import Share, is_sum

_SUMMED_BY_TMA = (dtypes.float32, dtypes.float16, dtypes.bfloat16, dtypes.int32, dtypes.uint32)
_LEAST_WIDENED_ELEMS = 64 * 64
"""A smaller result gains less from wide stores than their barrier costs."""


@dataclass(frozen=True, eq=False, repr=False)
class TileStore(Call):
    """A "tma_store" of a whole tile to `far`, before it is known who issues and awaits it.

    Passes rewrite only operands, so those have the box's true corner.
    """

    admitted_in = ("planned", "partitioned")
    far: Region | None = None
    adds: bool = False

    @property
    def tile(self) -> Buffer:
        return self.region(0).buffer


def store_in(stmt: Stmt) -> TileStore | None:
    """The statement itself, or the store that it makes where a mask leaves the tile whole."""
    store = stmt.then[0] if isinstance(stmt, If) and len(stmt.then) == 1 else stmt
    is_alone = not isinstance(stmt, If) or not walk.holds(stmt.otherwise, TileStore)
    return store if isinstance(store, TileStore) and is_alone else None


class _Result(NamedTuple):
    """`stmt` writes or adds `value` to `target` where `mask` holds. The last counter runs along its rows."""

    stmt: Stmt
    loops: tuple[Stmt, ...]
    counters: tuple[Var, ...]
    mask: Expr
    write: Stmt
    target: ir.Load
    value: Expr


def _results(block: Block, loops: tuple[Stmt, ...] = ()) -> Iterator[_Result]:
    for stmt in block:
        for inner in walk.serial_blocks_of(stmt):
            yield from _results(inner, loops if isinstance(stmt, If) else (*loops, stmt))
        loop = expand_copy(stmt) if walk.is_call(stmt, "copy") else stmt
        if type(loop) is not ir.Parallel or not loop.is_static or len(walk.writes(loop.body)) != 1:
            continue
        only_zero = {var: arith.ZERO for var in loop.vars if not var.hi}
        body, masks = walk.substituted(transfers.without_lets(loop.body), only_zero), list[Expr]()
        while len(body) == 1 and isinstance(branch := body[0], If) and not branch.otherwise:
            body, masks = branch.then, [*masks, *build.conjuncts(branch.condition)]
        match body:
            case (ir.Store(buffer, indices, value),):
                target = ir.Load(buffer, indices)
            case (Call(args=(Region(origin=target), Expr() as value)) as call,) if is_sum(call):
                pass
            case _:
                continue
        if target.buffer.scope == "global":
            counters = sorted((var for var in loop.vars if var.hi), key=target.indices[-1].vars.__contains__)
            in_range = build.bounds_checks(target.buffer, target.indices)
            mask = build.all_of(part for part in masks if part not in in_range)
            yield _Result(stmt, loops, tuple(counters), mask, body[0], target, value)


def _without_wrapping(mask: Expr) -> list[Expr]:
    """Conditions that imply `mask`. Its sums of int32 are exact in them, and must not wrap round."""
    in_range: list[Expr] = []

    def exact(term: Expr) -> Expr:
        if isinstance(term, ir.Op) and term.op in ("add", "sub"):
            return (arith.add if term.op == "add" else arith.sub)(*map(exact, term.args))
        return build.cast(term, dtypes.index)

    def rule(expr: Expr) -> Expr | None:
        match expr:
            case ir.Op("cast", (ir.Op("add" | "sub", dtype=dtypes.int32) as total,), dtype=dtypes.index):
                value = exact(total)
                in_range.extend((build.compare("le", -(2**31), value), build.compare("lt", value, 2**31)))
                return value
        return None

    return [*build.conjuncts(walk.rewriter(rule)(mask)), *in_range]


def _by_tma(s: Lowering, result: _Result, tile: Region) -> tuple[Region, Expr] | None:
    """The box that TMA can write from `tile`, and when: the mask must hold all over it."""
    far, adds = transfers.box_along(result.target, result.counters), is_sum(result.write)
    if not far or tma.why_not_tma(s, far, tile) or (adds and far.dtype not in _SUMMED_BY_TMA):
        return None
    # TMA stores have no order, so they serve only tensors that a block writes once, or only adds to.
    uses = [access for access in walk.accesses(s.body) if access.buffer.root is far.buffer.root]
    if not (all(is_sum(use.stmt) and use.extents for use in uses) or (len(uses) == 1 and not result.loops)):
        return None
    if any(call.attrs.get("ordered") for call in walk.calls(s.body, "atomic")):  # A flag would overtake them.
        return None
    tests = [build.compare("le", 0, start) for start in far.starts]
    for part in _without_wrapping(result.mask):
        margin = arith.ZERO if part.vars.isdisjoint(result.counters) else facts.slack(part)
        strides = {var: margin and arith.stride_along(margin, var) for var in result.counters}
        if None in strides.values():
            return None
        worst = {var: arith.lift(var.hi * (isinstance(n, int) and n < 0)) for var, n in strides.items()}
        tests.append(walk.substitute(part, worst))
    elems, width = tma.ALIGN_BYTES // far.dtype.bytes, far.buffer.shape[-1]
    if arith.known_factor(s.assumptions.as_aligned(far.buffer, width, elems)) % elems:
        return None
    others = (a for a in s.assumptions.arguments if isinstance(a, Buffer) and a is not far.buffer.root)
    is_alone = not any(s.assumptions.may_overlap(far.buffer, other) for other in others)
    return (far, build.all_of(tests)) if is_alone and build.FALSE not in tests else None


def _is_narrow(s: Lowering, result: _Result) -> bool:
    """Whether an accumulator's pairs fill only part of a sector, and whole vectors could be written."""
    target, column, elems = result.target, result.counters[-1], tma.ALIGN_BYTES // result.target.dtype.bytes
    starts = tuple(map(walk.substitution({column: arith.mul(column, elems)}), target.indices))
    is_dense = arith.stride_along(walk.offset(target), column) == 1
    is_hot = any(isinstance(loop, ir.For) and loop.stages for loop in result.loops)
    is_large = (result.counters[0].hi + 1) * (column.hi + 1) >= _LEAST_WIDENED_ELEMS
    is_worth_it = target.dtype.bits < WORD_BITS and is_dense and is_large and not is_hot
    return is_worth_it and s.assumptions.can_align(target.buffer, starts, elems)


def stage_results(s: Lowering, spare_bytes: int, idle_bytes: int | None) -> tuple[Block, int]:
    """Send accumulators out through new shared tiles, while those fit. Also returns the bytes still spare.

    They are for TMA. With `idle_bytes`, which tiles outside loops may reuse, they are for wide stores.
    """
    shapes = {fragment.static_shape for fragment in s.pinned}
    detours: dict[Stmt, Block] = {}
    for result in _results(s.body):
        stmt, loops, counters, mask, _, target, value = result
        on_chip = [load for load in walk.loads(value) if load.buffer.scope != "global"]
        held = [at.buffer for at in on_chip if not at.buffer.in_memory and {*at.indices} == {*counters}]
        if len(counters) != 2 or not any(fragment.static_shape in shapes for fragment in held):
            continue
        # The value is computed outside the mask too, and the rest by other threads.
        is_unsafe = mask != build.TRUE and any(build.bounds_checks(at.buffer, at.indices) for at in on_chip)
        if is_unsafe or any(buffer.scope == "fragment" for buffer in mask.buffers | target.buffers):
            continue
        shape = [var.hi + 1 for var in counters]
        tile = build.buffer(held[0].name, target.dtype, shape, "shared", span=stmt.span)
        is_free = not loops and tile.size_bytes <= (idle_bytes or 0)
        if (tile.size_bytes > spare_bytes and not is_free) or not (swizzle := Swizzle.widest_for(tile)):
            continue
        s.addresses.swizzles[tile] = swizzle
        is_tile_operation = idle_bytes is None and (isinstance(stmt, Call) or is_sum(result.write))
        is_wanted = is_tile_operation or _is_narrow(s, result)
        if is_wanted and (idle_bytes is not None or _by_tma(s, result, build.whole(tile))):
            detours[stmt] = _through(tile, result)
            spare_bytes -= tile.size_bytes * (not is_free)
    return walk.rewrite_outside_parallel(s.body, detours.get), spare_bytes


def _through(tile: Buffer, result: _Result) -> Block:
    span, extents = result.stmt.span, tile.shape
    fill = ir.Store(tile, result.counters, result.value, span=span)
    # The value is the last operand of a store and of an atomic alike.
    operands = iter((*walk.exprs_of(result.write)[:-1], ir.Load(tile, result.counters)))
    write = blocks.when(result.mask, (walk.map_exprs(result.write, lambda _: next(operands)),))
    return tuple(ir.Parallel(result.counters, extents, body, span=span) for body in ((fill,), write))


def store_by_tma(s: Lowering) -> Block:
    varies = Uniformity(s.current).varies
    # A tile that the consumers never write is the producer's, who would refill it under the store.
    written = walk.written_roots(s.body)
    stores: dict[Stmt, Block] = {}
    for result in _results(s.body):
        stmt, source, adds = result.stmt, result.value, is_sum(result.write)
        if not (isinstance(source, ir.Load) and source.buffer.scope == "shared" and source.buffer in written):
            continue
        tile = transfers.box_along(source, result.counters)
        found = tile and _by_tma(s, result, tile)
        if not tile or not found or any(map(varies, (*found[0].starts, found[1]))):
            continue
        far, is_whole = found
        s.note(f"{tile.buffer.name} is {'added' if adds else 'stored'} by TMA", stmt.span)
        # The arena is laid out before the store's boxes are.
        s.addresses.shared_alignments[tile.buffer] = tma.SHARED_ALIGN_BYTES
        origin = build.region(tile.buffer, tile.starts)
        store = TileStore("tma_store", (origin, *far.starts), far=far, adds=adds, span=stmt.span)
        stores[stmt] = (store if is_whole == build.TRUE else If(is_whole, (store,), (stmt,), span=stmt.span),)
    return walk.rewrite_outside_parallel(s.body, stores.get)


def _issuer(s: Lowering, rows: tma.Band | None) -> Expr:
    """The block's first thread; or each warp's, which stores its own `rows`."""
    return build.compare("eq", arith.floormod(s.thread, WARP) if rows else s.thread, 0)


def _issue(s: Lowering, store: TileStore, rows: tma.Band | None = None) -> Stmt:
    assert store.far is not None
    far = replace(store.far, starts=tuple(map(store.scalar, range(1, len(store.args)))))
    boxes = tma.boxes(s, far, store.tile, (store.tile, arith.ZERO), rows)
    attrs = {"adds": True} if store.adds else {}
    stores = (Call("tma_store", (at, *to), {"map": n, **attrs}, span=store.span) for n, at, to in boxes)
    return If(_issuer(s, rows), (*stores, Call("tma_store_commit", span=store.span)), span=store.span)


def _wait(s: Lowering, store: TileStore, rows: tma.Band | None = None) -> Stmt:
    return If(_issuer(s, rows), (Call("tma_store_wait", store.args[:1], span=store.span),))


def awaited_at_once(s: Lowering, outer: Stmt) -> Block:
    """But a store in a loop goes on until its tile is filled again, or the loop has ended."""
    everything = list(walk.statements((outer,)))
    loops = (stmt for stmt in everything if isinstance(stmt, ir.For | ir.While))
    repeated = {stmt.tile: stmt for stmt in walk.statements(loops) if isinstance(stmt, TileStore)}
    # Only a loop of the whole block is sure to be reached by the thread that must wait before it.
    shared = set(walk.statements(stmt for stmt in everything if isinstance(stmt, Share)))
    odd = walk.roots(access for access in walk.writes((outer,)) if access.stmt not in shared)
    waits = {tile: _wait(s, store) for tile, store in repeated.items() if tile not in odd}

    def rule(stmt: Stmt) -> Block | None:
        if isinstance(stmt, TileStore):
            return (_issue(s, stmt),) if stmt.tile in waits else (_issue(s, stmt), _wait(s, stmt))
        refilled = walk.roots(walk.writes((stmt,))) if isinstance(stmt, Share) else ()
        return *(waits[tile] for tile in refilled if tile in waits), stmt

    return *walk.rewrite_outside_parallel((outer,), rule), *waits.values()


def overlapped(s: Lowering) -> Block:
    """The body, with each store awaited only before its tile is written again, or after the last run."""
    result, last = list[Stmt](), dict[Expr, Stmt]()
    for position, outer in enumerate(s.body):
        if not (store := store_in(outer)) or store.tile in walk.written_roots(s.body[position:]):
            result += awaited_at_once(s, outer)
            continue
        users = [i for i, earlier in enumerate(result) if store.tile in walk.buffers((earlier,))]
        rows = _rows_of_warp(s, store.tile, [result[i] for i in users], s.body[position + 1 :])
        meet = (Call("warp_barrier", (ring.ALL_LANES,), span=store.span),) if rows else ()
        if s.workers:
            first_use = min(users, default=len(result))
            result[first_use:first_use] = _wait(s, store, rows), *meet
        issue: Block = *meet, _issue(s, store, rows)
        if isinstance(outer, If):
            # Threads store a ragged tile themselves, and not only the rows that their warp wrote.
            barrier = (Call("barrier", span=store.span),) if rows else ()
            issue = (replace(outer, then=issue, otherwise=(*barrier, *outer.otherwise, *barrier)),)
        result += issue
        last[_issuer(s, rows)] = _wait(s, store, rows)
        if rows:  # Each warp stores the rows that it wrote.
            s.self_ordered = *s.self_ordered, store.tile
    s.after = tuple(last.values())
    return tuple(result)


def _rows_of_warp(s: Lowering, tile: Buffer, users: list[Stmt], later: Block) -> tma.Band | None:
    """If one loop fills the tile, and gives each warp a band of its rows."""
    count, rest = divmod(tile.static_shape[0], s.kernel.threads // WARP)
    if len(tile.shape) != 2 or rest or count % PATTERN_ROWS or tile in walk.buffers(later):
        return None
    if len(users) != 1 or not isinstance(users[0], Share) or users[0].is_async:
        return None
    warp = arith.floordiv(s.thread, WARP)
    rows = (access.indices[0] for access in walk.accesses(users) if access.buffer is tile)
    is_banded = all(arith.floordiv(row, count) == warp for row in rows)
    return (arith.mul(warp, count), count) if is_banded else None
