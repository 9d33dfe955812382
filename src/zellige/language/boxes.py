"""The operands of tile operations: boxes in arrays, how two of them pair up, and loops over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zellige import ir
from zellige.errors import DTypeError, ShapeError
from zellige.ir import Buffer, Call, Const, Expr, Region, Stmt, arith, blocks, build, walk
from zellige.language import arrays, tracer, values
from zellige.language.arrays import Array, Window
from zellige.passes.expand import nest
from zellige.passes.thread_values import Operation

_NEARNESS = {"global": 0, "shared": 1, "fragment": 2, "local": 2}


class Box(NamedTuple):
    """A `Region` whose extents may be dynamic."""

    array: Array
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    steps: tuple[int, ...]
    is_point: bool
    open_axes: tuple[int, ...]
    """The axes along which a tile may lie: those with a colon, or any for an element."""
    shifts: tuple[Expr, ...]
    """See `Axis.shift`."""

    @property
    def buffer(self) -> Buffer:
        return self.array.buffer

    @property
    def axes(self) -> list[int]:
        """The axes whose extent is not 1."""
        return [axis for axis, extent in enumerate(self.extents) if extent != arith.ONE]

    @property
    def tile_shape(self) -> tuple[Expr, ...]:
        return tuple(self.extents[axis] for axis in self.axes)

    @property
    def is_static(self) -> bool:
        return all(isinstance(extent, Const) for extent in self.extents)

    def __str__(self) -> str:
        return f"{self.buffer.name} {arrays.shape_text(self.extents)}"

    def at(self, coordinates: Sequence[Expr]) -> tuple[Expr, ...]:
        """The indices of the element at `coordinates`, which run over `tile_shape`."""
        indices = list(self.starts)
        for axis, coordinate in zip(self.axes, coordinates, strict=True):
            indices[axis] = arith.combine(((indices[axis], 1), (coordinate, self.steps[axis])))
        return tuple(indices)

    def load(self, coordinates: Sequence[Expr]) -> Expr:
        return self.array.load(self.at(coordinates))

    def store(self, coordinates: Sequence[Expr], value: Expr) -> Stmt:
        return self.array.store(self.at(coordinates), value)

    @property
    def last(self) -> tuple[Expr, ...]:
        return self.at([arith.sub(extent, 1) for extent in self.tile_shape])

    @property
    def is_in_window(self) -> Expr:
        """Whether it lies within the slice that it was reached through, if any."""
        corners = (self.starts, self.last) if self.array.windows else ()
        return build.all_of(map(self.array.is_in_window, corners))

    @property
    def operands(self) -> tuple[Expr, ...]:
        return *self.starts, *self.extents, self.is_in_window

    def fill(self, value_at: Callable[[Sequence[Expr]], Expr], per_thread: bool) -> None:
        for_each(self.tile_shape, lambda at: self.store(at, value_at(at)), per_thread)

    def checked(self) -> Box:
        if all(extent.lo > 0 for extent in self.extents) and self.is_in_window == build.TRUE:
            arrays.check_fits(self.buffer, self.starts, self.last)
        return self

    def require_in_window(self, what: str) -> None:
        """For an operation that cannot leave elements out."""
        now = tracer.current()
        message = f"{what} reaches outside the slice of {self.buffer.name} that it is in"
        if self.is_in_window == build.FALSE and not now.scope.may_not_run:
            raise ShapeError(message)
        now.emit_check(self.is_in_window, message)

    def region(self, what: str) -> Region:
        if not self.is_static:
            raise ShapeError(f"{what} needs extents that are known at compile time, got {self}")
        self.require_in_window(what)
        return Region(self.buffer, self.checked().starts, tuple(e.lo for e in self.extents), self.steps)

    def resized(self, axes: Sequence[int], extents: Sequence[Expr]) -> Box:
        new = dict(zip(axes, extents, strict=True))
        return self._replace(extents=tuple(new.get(axis, old) for axis, old in enumerate(self.extents)))

    def on_chip_extent(self, axis: int, extent: Expr) -> Expr:
        """`extent`, but one that is known only at run time ends with an on-chip buffer, as in Python."""
        if self.buffer.scope == "global" or isinstance(extent, Const):
            return extent
        room = arith.sub(self.buffer.shape[axis], self.starts[axis])
        return arith.minimum(extent, arith.ceildiv(room, self.steps[axis]))

    def clipped(self) -> Box:
        return self.resized(self.axes, [self.on_chip_extent(axis, self.extents[axis]) for axis in self.axes])

    def as_window(self) -> Box:
        """This box, which from now on drops what lies outside its present extents."""
        axes = map(arrays.Axis, *(map(values.from_index, x) for x in (self.starts, self.extents)), self.steps)
        return self._replace(array=arrays.Slice(self.array, tuple(axes)).narrowed())


def box_of(tile: Any, what: str, takes_int4: bool = False) -> Box:
    """The box of a buffer, a slice or an element. Its corner is fixed before the operation starts."""
    whole = arrays.as_slice(tile, what)
    if isinstance(whole.array, arrays.Int4Array) and not takes_int4:
        raise DTypeError(f"{what} cannot be int4", hint="T.copy it to an int8 buffer first")
    windows, is_point = whole.windows(), not whole.shape and not isinstance(tile, Array)
    shape: Sequence[Window] = whole.array.windows if is_point else windows
    return Box(
        whole.array,
        tuple(window.start for window in windows),
        tuple(window.extent or arith.ONE for window in windows),
        tuple(window.step for window in windows),
        is_point,
        tuple(axis for axis in range(len(windows)) if not shape or shape[axis].extent is not None),
        tuple(values.to_index(axis.shift) for axis in whole.axes),
    )


def run_from(point: Any, count: int, what: str) -> Box:
    """`count` neighbours along the last axis, from an element or the start of a buffer or a slice."""
    box = box_of(point, f"an operand of {what}")
    if isinstance(point, arrays.Slice) and point.shape:
        box = box.as_window()
    return box._replace(extents=(*(arith.ONE for _ in box.extents[1:]), arith.lift(count))).checked()


def _paired_axes(box: Box, other: Box) -> list[int]:
    """The axes of `box` that pair with those of `other`. Its last axes of extent 1 make up the number."""
    if len(box.axes) >= len(other.axes):
        return box.axes
    rank, wanted = len(box.open_axes), other.extents
    if len(wanted) > rank and any(extent != arith.ONE for extent in wanted[: len(wanted) - rank]):
        wanted = other.tile_shape
    aligned = zip(reversed(box.open_axes), reversed(wanted), strict=False)
    return sorted({*box.axes, *(axis for axis, extent in aligned if extent != arith.ONE)})


def _as_halo(box: Box, axes: Sequence[int], wanted: Sequence[Expr]) -> Box:
    """A tile that starts before index 0 and goes on past it is padded, and does not count from the end."""
    starts, extents = list(box.starts), list(box.extents)
    for axis, extent in zip(axes, wanted, strict=True):
        shift = box.shifts[axis]
        start = arith.sub(starts[axis], shift)
        matches = arith.add(extents[axis], shift) == extent
        if shift != arith.ZERO and (arith.add(start, extent).lo > 0 if box.is_point else matches):
            starts[axis], extents[axis] = start, extent
    return box._replace(starts=tuple(starts), extents=tuple(extents))


def _upper_limits(extent: Expr) -> list[Expr]:
    """The values of which `extent` is the least."""
    for atom, weight in arith.linear(extent)[0]:
        if weight == 1 and isinstance(atom, ir.Op) and atom.op == "min":
            rest = arith.sub(extent, atom)
            return [limit for arg in atom.args for limit in _upper_limits(arith.add(rest, arg))]
    return [extent]


def _may_end_before(box: Box, axis: int, wanted: Expr) -> bool:
    """A slice that ends where its tensor does needs no guard of its own, and so keeps the fast paths."""
    rest = arith.sub(box.array.extents[axis], box.starts[axis])
    return not box.is_point and not all(
        any(arith.sub(limit, enough).lo >= 0 for enough in _upper_limits(wanted))
        or (box.buffer.scope == "global" and arith.sub(limit, rest).lo >= 0)
        for limit in _upper_limits(box.extents[axis])
    )


def pair(src: Any, dst: Any, what: str, pads: bool = True) -> tuple[Box, Box]:
    """The boxes of a copy, with one tile shape: that of the side nearest the registers.

    A shorter destination cuts it down. So does a shorter source, unless it `pads` the rest with zeros.
    """
    src, dst = arrays.scalars_of(src), arrays.scalars_of(dst)
    source = box_of(src, f"the source of {what}", takes_int4=True)
    target = box_of(dst, f"the destination of {what}", takes_int4=True)
    notes = [arrays.describe(source.buffer), arrays.describe(target.buffer)]
    mismatch = f"{what} has the source {source} and the destination {target}"
    if isinstance(src, Array) and isinstance(dst, Array):
        shapes = source.tile_shape, target.tile_shape
        if source.is_static and target.is_static and shapes[0] != shapes[1]:
            hint = "slice the larger one, or give the element where the tile starts"
            raise ShapeError(f"{mismatch}, but whole buffers must have equal shapes", notes=notes, hint=hint)
    source_leads = _NEARNESS[source.buffer.scope] >= _NEARNESS[target.buffer.scope]
    if source.is_point != target.is_point:
        source_leads = target.is_point
    if source.is_point and target.tile_shape and (element := getattr(src, "element", None)) and element.name:
        raise DTypeError(
            f"the source of {what} is {element.name!r}, the number that was read from {source.buffer.name}",
            hint=f"write {source.buffer.name}[...] in the call for the corner of a tile, or use T.fill",
        )
    leader, follower = (source, target) if source_leads else (target, source)
    leading, following = _paired_axes(leader, follower), _paired_axes(follower, leader)
    if len(leading) != len(following):
        hint = "give each axis of the tile a colon, or give only the element where it starts"
        raise ShapeError(f"{mismatch}, whose axes do not pair up", notes=notes, hint=hint)
    leader = _as_halo(leader, leading, [follower.extents[axis] for axis in following])
    shape = [leader.on_chip_extent(axis, leader.extents[axis]) for axis in leading]
    follower = _as_halo(follower, following, shape).checked().clipped()
    is_whole = isinstance(dst if source_leads else src, Array)
    for position, (axis, extent) in enumerate(zip(following, shape, strict=True)):
        named = follower.extents[axis]
        if not source_leads and named.lo > extent.hi and not follower.is_point:
            raise ShapeError(f"{mismatch}, which is too small for it", notes=notes)
        if not _may_end_before(follower, axis, extent) or (is_whole and named.hi < extent.lo):
            continue
        if pads and not source_leads:
            follower = follower.as_window()
        else:
            shape[position] = arith.minimum(extent, named)
    leader, follower = leader.resized(leading, shape).checked(), follower.resized(following, shape).checked()
    return (leader, follower) if source_leads else (follower, leader)


def operate(
    what: str, target: Box, inputs: Sequence[Box | Expr], emit: Callable[[bool], None], repeats: bool = False
) -> None:
    """Trace a tile operation. `emit` is told whether each thread runs it by itself, or the block as one.

    If it `repeats`, running it twice is not the same as running it once.
    """
    local = [side for side in (target, *inputs) if isinstance(side, Box) and side.buffer.scope == "local"]
    if (now := tracer.current()).in_parallel or (local and not repeats):
        emit(True)
        return
    read = [expr for side in inputs for expr in (side.operands if isinstance(side, Box) else (side,))]
    read += [ir.Load(side.buffer, tuple(side.starts)) for side in local]

    def traced(alone: bool) -> ir.Block:
        scope = now.open("branch")
        emit(alone)
        return now.close(scope)

    form = build.TRUE, traced(False), (), what, target.operands, read, lambda: traced(True), repeats
    now.emit(Operation(*form, is_single=not target.tile_shape, span=now.span()))
    now.count_statements(-1)


def emit_for_block(what: str, call: Call) -> None:
    """Emit a tile operation that no thread can run by itself."""
    tracer.current().emit(Operation(build.TRUE, (call,), (), what, walk.exprs_of(call), span=call.span))


def for_each(
    shape: Sequence[Expr], body: Callable[[Sequence[Expr]], Stmt], per_thread: bool, is_async: bool = False
) -> None:
    """Emit `body` for every coordinate: once for the block, or in a serial loop on each thread."""
    if any(extent.hi <= 0 for extent in shape):
        return
    now, stmt = tracer.current(), body(counters := blocks.counters(shape, "ijkl"))
    if per_thread:
        now.emit(*nest(counters, shape, (stmt,), stmt, "vectorized"))
    elif shape:
        now.emit_parallel(ir.Parallel(counters, tuple(shape), (stmt,), is_async=is_async, span=stmt.span))
    else:
        now.emit_parallel(blocks.parallel((1,), lambda at: stmt, stmt.span))
