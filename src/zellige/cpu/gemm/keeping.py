"""A worker keeps the operands that it has packed, for its later blocks that need the same.

In a matmul the blocks of one row share their tiles of A, and those of one column their tiles of B. Such
a tile gets a slot for each trip of its loop, with a tag that says which block indices it was filled for:

    if tags[slot] != tag:
        fill(tile[slot])
        tags[slot] = tag

Columns have slots for only a few neighbours, so the grid is walked in panels of that width.
"""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, replace

from zellige import dtypes, ir
from zellige.cpu import isa
from zellige.errors import Located
from zellige.ir import arith, build, walk
from zellige.passes.panels import in_panels

_LEAST_SHARERS = 4
"""With fewer blocks in a row or a column, filling cold slots costs more than keeping them saves."""
_MOST_COLUMNS = 8
_MOST_BYTES_OF_A_SIDE = 2 << 20
"""For the tiles of the rows, and again for those of the columns: about a second-level cache."""


@dataclass(frozen=True)
class _Fill:
    """A loop that gives `tile` the same contents whenever the `counters` have the same values."""

    loop: ir.Parallel
    tile: ir.Buffer
    counters: dict[ir.Var, ir.Expr]
    trip: ir.Var | None

    @property
    def trips(self) -> int:
        return max(self.trip.hi, 0) + 1 if self.trip else 1


def keep_packed_operands(kernel: ir.Kernel, may_overlap: walk.Overlap, notes: list[str]) -> ir.Kernel:
    if not walk.holds(kernel.body, isa.Products):
        return kernel
    (x, columns), (y, rows) = [*zip(kernel.blocks, kernel.grid, strict=True), (None, arith.ONE)][:2]
    fills = list(_fills(kernel, may_overlap))
    of_rows = [fill for fill in fills if x not in fill.counters]
    if columns.hi < _LEAST_SHARERS or _copies_that_fit(of_rows) < 1:
        of_rows = []
    of_columns = [fill for fill in fills if y not in fill.counters and fill not in of_rows]
    width = min(_copies_that_fit(of_columns), _MOST_COLUMNS, columns.hi)
    if rows.hi < _LEAST_SHARERS or width < min(2, columns.hi) or _depends_on_order(kernel.body):
        of_columns = []
    kept = [_Slots(fill, arith.ZERO, columns) for fill in of_rows]
    kept += [_Slots(fill, arith.floormod(kernel.blocks[0], width), rows) for fill in of_columns]
    if not kept:
        return kernel
    for fill in (*of_rows, *of_columns):
        notes.append(Located(f"{fill.tile.name} is kept for a worker's later blocks", fill.loop.span))
    kernel = replace(kernel, body=_with_slots(kernel.body, kept))
    return _walked_in_panels(kernel, width) if of_columns and width < columns.hi else kernel


def _copies_that_fit(fills: list[_Fill]) -> int:
    return _MOST_BYTES_OF_A_SIDE // max(sum(fill.trips * fill.tile.size_bytes for fill in fills), 1)


def _depends_on_order(body: ir.Block) -> bool:
    """A block may wait for an earlier one, and output comes block by block."""
    return walk.holds(body, ir.While) or bool(walk.calls(body, "print"))


def _fills(kernel: ir.Kernel, may_overlap: walk.Overlap) -> Iterator[_Fill]:
    accesses = walk.accesses(kernel.body)
    uses = walk.root_uses(kernel.body)
    writes = collections.Counter(access.buffer.root for access in accesses if access.is_write)
    written_tensors = {a.buffer.root: a for a in accesses if a.is_write and a.buffer.scope == "global"}
    bound = walk.all_bound_vars(kernel.body)
    products = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, isa.Products)]
    factors = {buffer.root for buffer in walk.buffers(products) if buffer.scope != "global" and buffer.size}
    # Slots lie one after another, in every view alike.
    factors -= {a.buffer.root for a in accesses if a.buffer.root in factors and _is_partial_view(a.buffer)}
    grid = dict(zip(kernel.blocks, kernel.grid, strict=True))

    def is_constant(read: walk.Access) -> bool:
        is_tensor = read.buffer.scope == "global"
        return is_tensor and not any(may_overlap(read, write) for write in written_tensors.values())

    def among(block: ir.Block, trips: ir.For | None) -> Iterator[_Fill]:
        later_uses: collections.Counter[ir.Buffer] = collections.Counter()
        for stmt in reversed(block):
            own = walk.accesses((stmt,))
            later_uses.update(access.buffer.root for access in own)
            if not isinstance(stmt, ir.Parallel) or not (tile := _tile_filled_by(stmt)):
                continue
            used = set(walk.free_vars((stmt,)))
            trip = trips.var if trips and trips.var in used else None
            if (
                tile in factors
                and (writes[tile], later_uses[tile]) == (1, uses[tile])
                and all(access.is_write or is_constant(access) for access in own)
                and bound.isdisjoint(used - {trip})
            ):
                yield _Fill(stmt, tile, {var: extent for var, extent in grid.items() if var in used}, trip)

    yield from among(kernel.body, None)
    for stmt in kernel.body:
        if isinstance(stmt, ir.For):
            yield from among(stmt.body, stmt)


def _is_partial_view(buffer: ir.Buffer) -> bool:
    return buffer.size_bytes != buffer.root.size_bytes or not buffer.shape


def _tile_filled_by(loop: ir.Parallel) -> ir.Buffer | None:
    """The tile of which `loop` writes the same elements every time, if it does nothing else."""
    store = walk.sole_store(loop.body)
    if not store or not all(isinstance(extent, ir.Const) for extent in loop.extents):
        return None
    is_fixed = all(at.vars <= set(loop.vars) and not at.buffers for at in store.indices)
    is_tile = store.buffer.scope in ("shared", "fragment") and store.buffer.dtype.bits >= 8
    return store.buffer.root if is_fixed and is_tile else None


class _Slots:
    """`place` picks one of several strips of slots. If few blocks turn out to share, one slot serves all."""

    def __init__(self, fill: _Fill, place: ir.Expr, sharers: ir.Expr) -> None:
        self.fill, self.count = fill, (place.hi + 1) * fill.trips
        self.slot = arith.counter("slot", self.count)
        chosen = arith.mul_add(place, fill.trips, fill.trip or 0)
        self.chosen = build.select(build.compare("le", _LEAST_SHARERS, sharers), chosen, arith.ZERO)
        self._stacks: dict[ir.Buffer, ir.Buffer] = {}

    def _stack_of(self, buffer: ir.Buffer) -> ir.Buffer:
        """The slots of the tile, or of a view of it, one after another along the first axis."""
        if buffer not in self._stacks:
            first, *rest = buffer.static_shape
            shape, base = (self.count * first, *rest), buffer.base and self._stack_of(buffer.base)
            self._stacks[buffer] = build.buffer(buffer.name, buffer.dtype, shape, "shared", base)
        return self._stacks[buffer]

    def holding(self, element: ir.Load) -> ir.Load:
        first, *rest = element.indices
        first = arith.mul_add(self.slot, element.buffer.shape[0], first)
        return build.load(self._stack_of(element.buffer), first, *rest)

    def refill(self) -> tuple[ir.Block, ir.Stmt]:
        """What picks the slot and tests its tag, and what takes the place of the loop that fills it."""
        fill, slot, size_bytes = self.fill, self.slot, self.fill.tile.size_bytes
        tags = isa.Lasting("tags", dtypes.int64, (arith.lift(self.count),), (arith.ONE,), "shared")
        strides = arith.dense_strides((*fill.counters.values(), fill.trips))
        tag = build.cast(arith.add(arith.dot((*fill.counters, fill.trip or 0), strides), 1), dtypes.int64)
        stack = self._stack_of(fill.tile)
        as_bytes = build.buffer(stack.name, dtypes.uint8, (stack.size_bytes,), "shared", stack)
        next_byte = arith.mul(arith.floormod(arith.add(slot, 1), self.count), size_bytes)
        following = build.region(as_bytes, (next_byte,), (size_bytes,))
        is_stale = ir.Let(ir.Var("is_stale", dtypes.bool_), build.compare("ne", build.load(tags, slot), tag))
        refill = isa.Refill(is_stale.var, (fill.loop, ir.Store(tags, (slot,), tag)), following=following)
        return (ir.Let(slot, self.chosen), is_stale), refill


def _with_slots(body: ir.Block, kept: list[_Slots]) -> ir.Block:
    refills: dict[ir.Stmt, tuple[ir.Block, ir.Stmt]] = {slots.fill.loop: slots.refill() for slots in kept}
    by_tile = {slots.fill.tile: slots for slots in kept}

    def visit(block: ir.Block) -> Iterator[ir.Stmt]:
        # Slots are picked first, because any product of the block may prefetch for them.
        yield from (let for stmt in block if stmt in refills for let in refills[stmt][0])
        yield from (refills[stmt][1] if stmt in refills else walk.map_blocks(stmt, visit) for stmt in block)

    def in_slot(element: ir.Load) -> ir.Load | None:
        slots = by_tile.get(element.buffer.root)
        return slots.holding(element) if slots else None

    return walk.redirect(visit(body), in_slot)


def _walked_in_panels(kernel: ir.Kernel, width: int) -> ir.Kernel:
    (x, y, *others), (columns, rows) = kernel.blocks, (arith.maximum(e, 1) for e in kernel.grid[:2])
    fast, slow = arith.counter("fast", columns), arith.counter("slow", rows)
    row, column = in_panels(arith.mul_add(slow, columns, fast), rows, columns, width)
    # The condition always holds. It tells the emitter what it knows of any block's indices.
    inside = build.all_of(build.compare("lt", *pair) for pair in zip((x, y), kernel.grid, strict=False))
    body = ir.Let(x, column), ir.Let(y, row), ir.If(inside, kernel.body)
    return replace(kernel, blocks=(fast, slow, *others), body=body)
