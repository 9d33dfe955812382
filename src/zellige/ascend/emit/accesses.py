"""Loads and stores, for all the iterations of a `Parallel` at once.

An access whose indices are linear in the counters is one slice, cut short where it leaves the buffer or a
condition fails. Any counter that prevents this becomes a loop around the access, and the rest are tried
again: so `x[rows[i], j]` copies a row at a time, and `x[i, columns[j]]` a column.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from zellige import dtypes
from zellige.ascend import numbers
from zellige.ascend.emit.regions import Regions
from zellige.ascend.emit.text import Axes, Size, Value, listed, shape_of, shaped
from zellige.ascend.target import Chip
from zellige.ir import Buffer, Const, Expr, Load, Var, arith, build, walk
from zellige.ir.facts import slack


class Dimension(NamedTuple):
    """An axis of a buffer, or a part of one. `origin` is the number of that axis."""

    place: Expr
    extent: Expr
    stride: Expr
    origin: int


class Box(NamedTuple):
    """Along each of `axes`, which are in the buffer's order, `counts` iterations from `firsts` on take part,
    if `guard` holds."""

    dimensions: list[Dimension]
    axes: Axes
    firsts: list[Expr]
    counts: list[Expr]
    guard: Expr

    def at_first(self, index: Expr) -> Expr:
        return walk.substitute(index, dict(zip(self.axes, self.firsts, strict=True)))


class Memref(NamedTuple):
    name: str
    element: str
    sizes: Sequence[Size]
    strides: Sequence[Size]
    offset: Size = "?"

    @property
    def type(self) -> str:
        strides = listed([stride if isinstance(stride, int) else "?" for stride in self.strides])
        return f"memref<{shaped(self.sizes, self.element)}, strided<{strides}, offset: {self.offset}>>"


class Accesses(Regions):
    def __init__(self, chip: Chip, written: set[Buffer]) -> None:
        super().__init__(chip, written)
        self.pointers: dict[tuple[Buffer, str, bool], str] = {}
        """By tensor and type of element. Atomics have their own, or the compiler locks them to a load."""
        self.looped: dict[str, None] = {}
        """The accesses that became loops."""

    def _in_a_loop(self, axis: Var, changed: Buffer, about: Buffer) -> AbstractContextManager[None]:
        self.looped[f"{about.name} is accessed in a loop over {axis.name}"] = None
        return self.count(axis, arith.lift(axis.hi + 1), [changed])

    def _split(self, dimension: Dimension) -> Iterator[Dimension]:
        """Give each counter an axis of its own: `32 * g + j` of 256 is `g` of 8, and `j` of 32."""
        index, extent, stride, origin = dimension
        axes = self.axes_of(index)
        step = max((arith.stride_along(index, axis) or 0 for axis in axes), default=0)
        if len(axes) > 1 and step > 1 and arith.floormod(extent, step) == arith.ZERO:
            high, low = arith.floordiv(index, step), arith.floormod(index, step)
            if len(self.axes_of(high)) == 1 and len(self.axes_of(low)) < len(axes):
                yield Dimension(high, arith.floordiv(extent, step), arith.mul(stride, step), origin)
                yield from self._split(Dimension(low, arith.lift(step), stride, origin))
                return
        yield dimension

    def _uneven(self, index: Expr) -> Axes:
        """The counters in which an index is not linear."""
        return self.axes_of(*(atom for atom, _ in arith.linear(index)[0] if atom not in self.lanes))

    def _box(self, element: Load, conditions: Sequence[Expr] = (), others: Axes = ()) -> Box | Var:
        """The slice, or a counter that prevents one. `others` are counters that the access varies with."""
        buffer, indices = element.buffer, element.indices
        whole = map(Dimension, indices, buffer.shape, buffer.strides, range(len(indices)))
        dimensions = [part for dimension in whole for part in self._split(dimension)]
        order: list[Var] = []
        for index, *_ in dimensions:
            if uneven := self._uneven(index):
                return uneven[0]
            steps = {axis: arith.stride_along(index, axis) or 0 for axis in self.axes_of(index)}
            for axis in sorted(steps, key=lambda axis: -steps[axis]):
                if steps[axis] < 0 or (buffer.scope != "global" and (len(steps) > 1 or axis in order)):
                    return axis
                order.append(axis)
        axes = tuple(dict.fromkeys(order))
        if missing := [axis for axis in (*others, *self.axes_of(*conditions)) if axis not in axes]:
            return missing[0]
        checks = [build.compare("le", 0, each.place) for each in dimensions]
        checks += [build.compare("lt", each.place, each.extent) for each in dimensions]
        firsts, ends = ({axis: arith.lift(end * (axis.hi + 1)) for axis in axes} for end in (0, 1))
        guards = []
        for condition in self.facts.unproved([*checks, *conditions]):
            varying, margin = self.axes_of(condition), slack(condition)
            if not varying:
                guards.append(condition)
                continue
            axis = varying[0]
            if len(varying) > 1 or margin is None or self._uneven(margin):
                return axis
            step, rest = arith.stride_along(margin, axis) or 0, walk.substitute(margin, {axis: arith.ZERO})
            if step > 0:
                least = arith.ceildiv(arith.mul(rest, -1), step)
                firsts[axis] = arith.clamp(least, firsts[axis], axis.hi + 1)
            elif step < 0:
                ends[axis] = arith.minimum(ends[axis], arith.add(arith.floordiv(rest, -step), 1))
            else:
                guards.append(build.compare("le", 0, rest))
        counts = [arith.maximum(arith.sub(ends[axis], firsts[axis]), 0) for axis in axes]
        guard = build.FALSE if arith.ZERO in counts else build.all_of(guards)
        return Box(dimensions, axes, list(firsts.values()), counts, guard)

    def load(self, element: Load) -> Value:
        buffer = element.buffer
        element = Load(buffer, tuple(map(self.read_now, element.indices)))
        box = self._box(element)
        if isinstance(box, Var):
            axes = self.axes_of(element)
            gathered = Load(build.buffer("gathered", buffer.dtype, shape_of(axes), "fragment"), axes)
            with self._in_a_loop(box, gathered.buffer, buffer):
                self.store(gathered, element)
            return self.load(gathered)
        zero = self.constant("0x0", numbers.element_type(buffer.dtype, self.chip))
        if box.guard == build.FALSE:
            value = zero
        elif buffer.scope == "global" and not box.axes and buffer.root not in self.written:
            # The scalar unit reads through a cache, which does not see what copies write.
            value = self._read_scalar(buffer, box)
        elif buffer.scope == "global":
            value = self._read_tensor(buffer, box, zero)
        else:
            value = self.extract(self._reshaped(self.tile(buffer), box), *self._slice(box))
            if value.shape != shape_of(box.axes):
                value = self.insert(value, self.spread(zero, box.axes), *self._part(box))
            value = value._replace(axes=box.axes)
        value = self.spread(value, self.axes_of(*value.axes))
        return self.value(build.cast(self.named(value, _stored(buffer)), buffer.dtype))

    def store(self, element: Load, value: Expr, conditions: Sequence[Expr] = (), op: str = "") -> None:
        """Where the conditions hold, replace an element, or combine it with `value` by `op`."""
        buffer, is_global = element.buffer, element.buffer.scope == "global"
        element = Load(buffer, tuple(map(self.read_now, element.indices)))
        value = self.named(self.value(value), value)
        if op:
            if conditions and not is_global:
                neutral = build.reduction_identity(op, value.dtype)
                value, conditions = build.select(build.all_of(conditions), value, neutral), ()
            apart = self.axes_of(element, *conditions)
            value = self.fold(op, value, tuple(axis for axis in self.lanes if axis not in apart))
        elif alike := tuple(a for a in self.axes_of(*conditions) if a not in self.axes_of(element, value)):
            conditions = (self.fold("max", build.all_of(conditions), alike),)
        self._store(element, self.named(self.value(value), value), conditions, op)
        self.forget((buffer,))

    def _store(self, element: Load, value: Expr, conditions: Sequence[Expr], op: str) -> None:
        buffer, is_global = element.buffer, element.buffer.scope == "global"
        box = self._box(element, conditions if is_global else (), self.axes_of(value, *conditions))
        if isinstance(box, Var):
            with self._in_a_loop(box, buffer, buffer):
                return self._store(element, value, conditions, op)
        if box.guard == build.FALSE:
            return None
        if not is_global:
            updated = build.op(op, element, value) if op else value
            value = build.select(build.all_of((box.guard, *conditions)), updated, element)
        part = self.spread(self.value(build.cast(value, _stored(buffer))), box.axes)
        if is_global:
            return self._write_tensor(buffer, box, part, op)
        old = self.tile(buffer)
        new = self.insert(self.extract(part, *self._part(box)), self._reshaped(old, box), *self._slice(box))
        if new.shape != old.shape:
            text = f"tensor.collapse_shape {new.name} {_groups(box)} : {new.type} into $"
            new = self.pure(text, old.element, old.shape)
        self.tiles[buffer] = new._replace(axes=())

    def _reshaped(self, tile: Value, box: Box) -> Value:
        shape = [dimension.extent.lo for dimension in box.dimensions]
        if not tile.shape or len(shape) == len(tile.shape):
            return tile
        text = f"tensor.expand_shape {tile.name} {_groups(box)} output_shape {listed(shape)}"
        return self.pure(f"{text} : {tile.type} into $", tile.element, shape)

    def _part(self, box: Box) -> tuple[list[Size], list[Size]]:
        """The iterations that take part, as a slice of all."""
        return [*map(self.size, box.firsts)], [*map(self.size, box.counts)]

    def _slice(self, box: Box) -> tuple[list[Size], list[Size | None], list[int]]:
        """Of an on-chip buffer. An index that the guard rules out is moved into range."""
        starts, sizes, steps = [], [], []
        for index, extent, *_ in box.dimensions:
            (axis,) = self.axes_of(index) or (None,)
            starts.append(self.size(arith.clamp(box.at_first(index), 0, extent.lo - 1)))
            sizes.append(self.size(box.counts[box.axes.index(axis)]) if axis else None)
            steps.append((axis and arith.stride_along(index, axis)) or 1)
        return starts, sizes, steps

    def _window(self, buffer: Buffer, box: Box, is_atomic: bool = False) -> Memref:
        """A box in a tensor. One element has an axis of size 1."""
        element, shape = numbers.element_type(buffer.dtype, self.chip), shape_of(box.axes) or (1,)
        pointer = self.pointers.setdefault((buffer.root, element, is_atomic), f"%tensor{len(self.pointers)}")
        places, _, strides, _ = zip(*box.dimensions, strict=True) if box.dimensions else [()] * 4
        offset = self.index(arith.dot([*map(box.at_first, places)], strides))
        moves = ([arith.stride_along(place, axis) or 0 for place in places] for axis in box.axes)
        whole = Memref("", element, shape, [self.size(arith.dot(move, strides)) for move in moves] or [1])
        name = self.define(
            f"memref.reinterpret_cast {pointer} to offset: [{offset}], sizes: {listed(shape)}, "
            f"strides: {listed(whole.strides)} : memref<?x{element}> to {whole.type}"
        )
        first, *counts = box.counts or [arith.ONE]
        sizes = [*map(self.size, (build.select(box.guard, first, arith.ZERO), *counts))]
        return self._view(name, whole.type, shape, [0] * len(shape), whole._replace(sizes=sizes))

    def _view(self, name: str, kind: str, shape: Sequence[int], starts: list[Size], part: Memref) -> Memref:
        box = listed(starts, part.sizes, [1] * len(shape))
        is_whole = tuple(part.sizes) == shape
        text = f"memref.subview {name}{box} : {kind} to {part.type}"
        return part._replace(name=name if is_whole else self.define(text))

    def _read_scalar(self, buffer: Buffer, box: Box) -> Value:
        if box.guard == build.TRUE:
            source = self._window(buffer, box)
            name = self.define(f"memref.load {source.name}{self.at((0,))} : {source.type}")
            return Value(name, source.element)
        cell, inside = build.buffer("scalar", buffer.dtype, (), "local"), box._replace(guard=build.TRUE)
        for exists in self.arms(box.guard, [cell]):
            if exists:
                self.tiles[cell] = self._read_scalar(buffer, inside)
        return self.tiles.pop(cell)

    def _read_tensor(self, buffer: Buffer, box: Box, zero: Value) -> Value:
        element, shape, firsts = zero.element, shape_of(box.axes) or (1,), box.firsts or [arith.ZERO]
        source, kind = self._window(buffer, box), f"memref<{shaped(shape, element)}>"
        name = self.define(f"memref.alloc() : {kind}")
        is_whole = build.all_of((box.guard, *map(build.compare, ["eq"] * len(shape), box.counts, shape)))
        if is_whole != build.TRUE:
            fill = f"linalg.fill ins({zero}) outs({name} : {kind})"
            is_ragged = self.value(build.not_(is_whole)).name
            self.line(f"scf.if {is_ragged} {{ {fill} }} {{hivm.unlikely_condition}}")
        strides = [stride.lo for stride in arith.dense_strides(shape)]
        offset = arith.dot(firsts, strides).lo if all(isinstance(first, Const) for first in firsts) else "?"
        part = Memref("", element, source.sizes, strides, offset)
        target = self._view(name, kind, shape, [*map(self.size, firsts)], part)
        types = f"{source.type} to {kind if target.name == name else target.type}"
        self.line(f"memref.copy {source.name}, {target.name} : {types}")
        tile = self.pure(f"bufferization.to_tensor {name} restrict writable : {kind}", element, shape)
        return tile._replace(axes=box.axes) if box.axes else self.extract(tile, (0,), (None,))

    def _write_tensor(self, buffer: Buffer, box: Box, tile: Value, op: str) -> None:
        target = self._window(buffer, box, bool(op))
        if not box.axes:
            tile = self.insert(tile, self.empty(tile.element, (1,)), (0,), (None,))
        part = self.extract(tile, [*map(self.size, box.firsts)] or [0], target.sizes)
        if op:
            self.line(f"hivm.hir.store ins({part}) outs({target.name} : {target.type}) atomic = <{op}>")
        else:
            operands = f"{part.name} in writable {target.name} : ({part.type}, {target.type}) -> ()"
            self.line(f"bufferization.materialize_in_destination {operands}")


def _stored(buffer: Buffer) -> dtypes.DType:
    return dtypes.uint8 if buffer.dtype == dtypes.bool_ else buffer.dtype


def _groups(box: Box) -> str:
    """Which dimensions make up each axis of the buffer."""
    runs = itertools.groupby(range(len(box.dimensions)), lambda number: box.dimensions[number].origin)
    return listed([list(run) for _, run in runs])
