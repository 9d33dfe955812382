"""The operands of tile operations: boxes in arrays, how two of them pair up, and loops over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zellige.errors import DTypeError, ShapeError
from zellige.ir import Buffer, Const, Expr, Parallel, Region, Stmt, Store, arith
from zellige.language import arrays, loops, tracer, values
from zellige.language.arrays import Array

_NEARNESS = {"global": 0, "shared": 1, "fragment": 2, "local": 2}


class Box(NamedTuple):
    """A `Region` whose extents may be dynamic."""

    array: Array
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    steps: tuple[int, ...]
    is_point: bool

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
        indices = self.array.place(self.at(coordinates))
        return Store(self.buffer, indices, self.array.to_stored(value), span=tracer.current().span())

    def checked(self) -> Box:
        if all(extent.lo > 0 for extent in self.extents):
            last = self.at([arith.sub(extent, 1) for extent in self.tile_shape])
            arrays.check_fits(self.buffer, self.starts, last)
        return self

    def region(self, what: str) -> Region:
        if not self.is_static:
            raise ShapeError(f"{what} needs extents that are known at compile time, got {self}")
        return Region(self.buffer, self.checked().starts, tuple(e.lo for e in self.extents), self.steps)


def box_of(tile: Any, what: str, takes_int4: bool = False) -> Box:
    """The box of a buffer, a slice or an element. Its corner is fixed before the operation starts."""
    whole = arrays.as_slice(tile, what)
    if isinstance(whole.array, arrays.Int4Array) and not takes_int4:
        raise DTypeError(f"{what} cannot be int4", hint="T.copy it to an int8 buffer first")

    def fixed(value: Any, name: str) -> Expr:
        expr = values.to_index(value)
        return values.to_index(values.pin(value, name)) if expr.buffers else expr

    return Box(
        whole.array,
        tuple(fixed(axis.start, "start") for axis in whole.axes),
        tuple(arith.ONE if axis.extent is None else fixed(axis.extent, "extent") for axis in whole.axes),
        tuple(axis.step for axis in whole.axes),
        not whole.shape and not isinstance(tile, Array),
    )


def run_from(point: Any, count: int, what: str) -> Box:
    """`count` neighbours along the last axis, from an element or the start of a buffer."""
    box = box_of(point, f"an operand of {what}")
    return box._replace(extents=(*(arith.ONE for _ in box.extents[1:]), arith.lift(count))).checked()


def _grown(box: Box, other: Box) -> Box:
    """`box`, with each extent of 1 replaced by that of `other`, counting axes from the last."""
    rank = len(box.extents)
    wanted = other.extents
    if len(wanted) > rank and any(extent != arith.ONE for extent in wanted[: len(wanted) - rank]):
        wanted = other.tile_shape
    aligned = ((arith.ONE,) * rank + wanted)[len(wanted) :]
    extents = tuple(new if old == arith.ONE else old for old, new in zip(box.extents, aligned, strict=True))
    return box._replace(extents=extents)


def pair(src: Any, dst: Any, what: str) -> tuple[Box, Box]:
    """The boxes of a copy, with one tile shape: that of the side nearest the registers."""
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
    if len(source.axes) < len(target.axes):
        source = _grown(source, target)
    elif len(source.axes) > len(target.axes):
        target = _grown(target, source)
    if len(source.axes) != len(target.axes):
        raise ShapeError(f"{mismatch}, whose axes do not pair up", notes=notes)
    leader, follower = (source, target) if source_leads else (target, source)
    extents = list(follower.extents)
    for axis, extent in zip(follower.axes, leader.tile_shape, strict=True):
        if not source_leads and extents[axis].lo > extent.hi:
            raise ShapeError(f"{mismatch}, which is too small for it", notes=notes)
        if isinstance(extent, Const) and isinstance(extents[axis], Const) and extent != extents[axis]:
            tracer.warn(f"{mismatch}; it moves {arrays.shape_text(leader.tile_shape)} elements")
        extents[axis] = extent
    follower = follower._replace(extents=tuple(extents))
    source, target = (leader, follower) if source_leads else (follower, leader)
    return source.checked(), target.checked()


def for_each(
    shape: Sequence[Expr], body: Callable[[Sequence[Expr]], Stmt], per_thread: bool, width: int | None = None
) -> None:
    """Emit `body` for every coordinate: once for the block, or in a serial loop on each thread."""
    now = tracer.current()
    if any(extent.hi <= 0 for extent in shape):
        return
    counters = tuple(arith.counter("ijkl"[axis % 4], extent) for axis, extent in enumerate(shape))
    stmt = body(counters)
    if per_thread:
        now.emit(*loops.nest(counters, shape, (stmt,), stmt, "vectorized"))
    elif shape:
        loops.emit_parallel(Parallel(counters, tuple(shape), (stmt,), width, span=stmt.span))
    else:
        loops.emit_parallel(Parallel((arith.counter("i", 1),), (arith.ONE,), (stmt,), span=stmt.span))
