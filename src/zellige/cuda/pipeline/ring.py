"""A ring of stages between the producer thread and the consumers.

Each stage has a "full" mbarrier, which the copies complete, and an "empty" one, at which every
consumer warp arrives after its last read. Both sides step through the stages with a cursor of their own,
whose phase flips at each wrap. The cursors go on across loops and across a persistent block's tiles.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from zellige import dtypes
from zellige.cuda.attempts import Lowering
from zellige.cuda.isa import WARP
from zellige.cuda.pipeline import tma
from zellige.cuda.pipeline.transfers import limits_of, sources_of
from zellige.errors import Span
from zellige.ir import Block, Buffer, Call, Expr, If, Let, Load, Region, Stmt, Store, Var, arith, build, walk
from zellige.ir.blocks import assign, counted, unrolled
from zellige.layout.swizzle import PATTERN_ROWS

ALL_LANES = build.const(0xFFFFFFFF, dtypes.uint32)


@dataclass(frozen=True, eq=False, repr=False)
class Release(If):
    """Hands back the stage before the cursor. If `can_lag`, it may come after the wait for the next one."""

    admitted_in = ("planned", "partitioned")
    buffers: tuple[Buffer, ...] = ()
    can_lag: bool = False


def is_bookkeeping(stmt: Stmt) -> bool:
    """Whether the statement is as cheap as what a consumer does to take and return a stage."""
    if isinstance(stmt, Call):
        return walk.spec(stmt).is_handshake
    return isinstance(stmt, Let | Release) or (isinstance(stmt, Store) and stmt.buffer.scope == "local")


def _int(value: int) -> Expr:
    return build.const(value, dtypes.int32)


class Ring:
    def __init__(self, s: Lowering, tiles: Sequence[Buffer], stages: int, can_lag: bool) -> None:
        self.s, self.stages, self.can_lag, name = s, stages, can_lag and stages > 1, tiles[0].name
        self.copies = {tile: staged(s, tile, stages) for tile in tiles}
        self.full, self.empty = (
            build.buffer(f"{name}_{state}", dtypes.uint64, (stages,), "shared") for state in ("full", "empty")
        )
        self._slot, self._phase = (build.cell(f"{name}_{part}", dtypes.int32) for part in ("slot", "phase"))

    def initialise_barriers(self, consumer_warps: int) -> Block:
        stage = arith.counter("stage", self.stages)
        counts = (self.full, 1), (self.empty, consumer_warps)
        calls = (Call("mbarrier_init", (build.region(b, (stage,)),), {"count": n}) for b, n in counts)
        return unrolled((stage,), calls)

    def start(self, is_producer: bool) -> Block:
        """A wait for parity 1 passes on a new mbarrier, so the producer finds every stage empty."""
        return assign(self._slot, _int(0)), assign(self._phase, _int(is_producer))

    def _current_stage(self) -> tuple[Block, Expr]:
        if self.stages == 1:
            return (), arith.ZERO
        stage = arith.counter("stage", self.stages)
        return (Let(stage, build.cast(self._slot, dtypes.index)),), stage

    def _advance(self) -> Block:
        flipped = build.op("bit_xor", self._phase, _int(1))
        if self.stages == 1:
            return (assign(self._phase, flipped),)
        wraps = build.compare("eq", self._slot, _int(self.stages - 1))
        return (
            assign(self._phase, build.select(wraps, flipped, self._phase)),
            assign(self._slot, build.select(wraps, _int(0), build.op("add", self._slot, _int(1)))),
        )

    def _loads(self, copy: Call, stage: Expr) -> Block:
        tile, sources, span = copy.region(0).buffer, sources_of(copy), copy.span
        full, patches = build.region(self.full, (stage,)), copy.attrs.get("patches")
        attrs = {"mask": copy.attrs.get("mask", 0), **({"im2col": True} if patches else {})}
        home, band = (self.copies[tile], arith.mul(stage, tile.size)), tile.static_shape[0] // len(sources)

        def boxes(source: Region, rows: tma.Band | None, is_read: Expr) -> Iterator[Stmt]:
            for number, at, (*outer, column) in tma.boxes(self.s, source, tile, home, rows, patches):
                # TMA gives zeros for a box that lies before the tensor's first column.
                column = build.select(is_read, column, arith.lift(-tma.MOST_BOX_EXTENT))
                yield Call("tma_load", (at, full, *outer, column), {"map": number, **attrs}, span=span)

        bands = [(source, arith.lift(number * band)) for number, source in enumerate(sources)]
        if not (limits := limits_of(copy)):
            parts = (boxes(source, (top, band) if bands[1:] else None, build.TRUE) for source, top in bands)
            return tuple(load for part in parts for load in part)
        first, end = map(build.var_like, limits, ("first", "end"))

        def limited(source: Region, top: Expr, height: int) -> Block:
            """Rows that a limit runs through are loaded in smaller boxes, down to single rows."""
            bottom = arith.add(top, height)
            is_inside = build.all_of((build.compare("le", first, top), build.compare("le", bottom, end)))
            is_outside = build.any_of((build.compare("le", end, top), build.compare("le", bottom, first)))
            at_once = tuple(boxes(source, (top, height), is_inside))
            if height == 1:
                return at_once
            less = PATTERN_ROWS if height > 2 * PATTERN_ROWS and height % PATTERN_ROWS == 0 else 1
            part = arith.counter("part", height // less)
            parts = counted(part, limited(source, arith.mul_add(part, less, top), less), "pipelined")
            return (If(build.any_of((is_inside, is_outside)), at_once, (parts,), span=span),)

        loads = (load for source, top in bands for load in limited(source, top, band))
        return Let(first, limits[0], span=span), Let(end, limits[1], span=span), *loads

    def fill(self, copies: Sequence[Call]) -> Block:
        """The producer's part of one use."""
        bind, stage = self._current_stage()
        span, full = copies[0].span, build.region(self.full, (stage,))
        total = sum(copy.region(0).buffer.size_bytes for copy in copies)
        loads = [load for copy in copies for load in self._loads(copy, stage)]
        # Entries of a table, such as of pages, are fetched together and while the stage is still in use.
        reads = walk.certain_reads(expr for load in walk.statements(loads) for expr in walk.exprs_of(load))
        entries = [read for read in reads if isinstance(read, Load) and read.buffer.scope == "global"]
        names: dict[Expr, Var] = {entry: build.var_like(entry, entry.buffer.name) for entry in entries}
        return (
            *(Let(var, entry, span=span) for entry, var in names.items()),
            *bind,
            Call("mbarrier_wait", (build.region(self.empty, (stage,)), self._phase), span=span),
            Call("mbarrier_arrive", (full,), {"expect_bytes": total}, span=span),
            *walk.map_all_exprs(loads, walk.rewriter(names.get)),
            *self._advance(),
        )

    def consume(self, lanes_read_alone: bool, span: Span | None) -> tuple[Block, Expr, Block]:
        """The consumers' part of one use: what takes a stage, its number, and what hands it back."""
        bind, stage = self._current_stage()
        acquire = Call("mbarrier_wait", (build.region(self.full, (stage,)), self._phase), span=span)
        previous: Expr = arith.ZERO
        if self.stages > 1:
            at_start = build.compare("eq", self._slot, _int(0))
            before = build.select(at_start, _int(self.stages - 1), build.op("sub", self._slot, _int(1)))
            previous = build.cast(before, dtypes.index)
        # The first lane speaks for its warp, once the others' own reads are behind it.
        is_first = build.compare("eq", arith.floormod(self.s.thread, WARP), 0)
        arrive = Call("mbarrier_arrive", (build.region(self.empty, (previous,)),), span=span)
        # Without the fence the arrival can overtake loads in flight, and TMA then overwrites what they read.
        finish_reads = Call("fence_proxy_async", span=span), Call("warp_barrier", (ALL_LANES,), span=span)
        release = Release(is_first, (arrive,), (), tuple(self.copies.values()), self.can_lag, span=span)
        return (*bind, acquire), stage, (*finish_reads * lanes_read_alone, *self._advance(), release)


def staged(s: Lowering, tile: Buffer, stages: int) -> Buffer:
    buffer = build.buffer(tile.name, tile.dtype, (stages, *tile.shape), "shared", span=tile.span)
    if tile in s.addresses.swizzles:
        s.addresses.swizzles[buffer] = s.addresses.swizzles[tile]
    s.addresses.stages[tile] = stages
    return buffer


def in_stage(block: Block, copies: dict[Buffer, Buffer], stage: Expr) -> Block:
    """`block`, using that stage's copy of each tile."""

    def move_element(element: Load) -> Load | None:
        return Load(copies[element.buffer], (stage, *element.indices)) if element.buffer in copies else None

    def move_region(box: Region) -> Region:
        if box.buffer not in copies:
            return box
        return Region(copies[box.buffer], (stage, *box.starts), (1, *box.extents), (1, *box.steps))

    def move_regions(call: Call) -> Block:
        if call.op == "reduce" and call.region(1).buffer in copies and call.attrs["axis"] >= 0:
            call = replace(call, attrs={**call.attrs, "axis": call.attrs["axis"] + 1})
        return (walk.map_regions(call, move_region),)

    return walk.redirect(walk.rewrite_statements(block, walk.only(Call, move_regions)), move_element)
