"""MLIR text: values, and operations on whole tiles."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from zellige.errors import Span
from zellige.ir import Var

Axes = tuple[Var, ...]
"""Counters of a `Parallel` loop, whose bounds are their extents."""
Size = int | str
"""A constant, or the name of a value of type `index`."""
Sizes = Sequence[Size | None]
"""Of a slice. A size of None takes one element and drops the axis."""
Steps = Sequence[int]


def shape_of(axes: Axes) -> tuple[int, ...]:
    return tuple(axis.hi + 1 for axis in axes)


def shaped(shape: Sequence[Size], element: str) -> str:
    return "".join(f"{size if isinstance(size, int) else '?'}x" for size in shape) + element


def listed(*lists: Sequence[object]) -> str:
    return " ".join(f"[{', '.join(map(str, items))}]" for items in lists)


class Value(NamedTuple):
    """A scalar, or a tensor. The value of an expression has one axis for each counter that it varies with."""

    name: str
    element: str
    shape: tuple[Size, ...] = ()
    axes: Axes = ()

    @property
    def type(self) -> str:
        return f"tensor<{shaped(self.shape, self.element)}>" if self.shape else self.element

    def __str__(self) -> str:
        return f"{self.name} : {self.type}"


class Text:
    def __init__(self) -> None:
        self.lines: list[tuple[str, Span | None]] = []
        self.span: Span | None = None
        self.depth, self.names = 2, (f"%v{number}" for number in itertools.count(1))
        self.known: dict[object, Value] = {}
        """What is in scope: by the text of a pure operation, or by the expression that it computes."""

    def line(self, text: str) -> None:
        self.lines.append(("  " * self.depth + text, self.span))

    def define(self, text: str) -> str:
        name = next(self.names)
        self.line(f"{name} = {text}")
        return name

    def pure(self, text: str, element: str, shape: Sequence[Size] = (), axes: Axes = ()) -> Value:
        """In `text`, `$` stands for the type of the result."""
        result = Value("", element, tuple(shape), axes)
        text = text.replace("$", result.type)
        if text not in self.known:
            self.known[text] = Value(self.define(text), element)
        return result._replace(name=self.known[text].name)

    def constant(self, literal: object, element: str) -> Value:
        return self.pure(f"arith.constant {literal} : $", element)

    def empty(self, element: str, shape: Sequence[Size]) -> Value:
        return Value(self.define(f"tensor.empty() : tensor<{shaped(shape, element)}>"), element, tuple(shape))

    def into_new(self, text: str, value: Value, shape: Sequence[Size], axes: Axes = ()) -> Value:
        """A `linalg` operation on `value`; `text` is its name and what follows its operands."""
        key = text, value.name, tuple(shape)
        if key not in self.known:
            name, _, rest = text.partition(" ")
            text = f"linalg.{name} ins({value}) outs({self.empty(value.element, shape)}) {rest}"
            self.known[key] = self.pure(text, value.element, shape)
        return self.known[key]._replace(axes=axes)

    def _transposed(self, value: Value, axes: Axes) -> Value:
        """Huawei's compiler may fail to permute three axes of 16 bits, so those bits travel in 32."""
        order, shape = listed([value.axes.index(axis) for axis in axes]), shape_of(axes)
        if len(axes) < 3 or not value.element.endswith("16"):
            return self.into_new(f"transpose permutation = {order}", value, shape, axes)
        bits = self.pure(f"arith.bitcast {value} to $", "i16", value.shape)
        wide = self._transposed(self.pure(f"arith.extui {bits} to $", "i32", value.shape, value.axes), axes)
        bits = self.pure(f"arith.trunci {wide} to $", "i16", shape)
        return self.pure(f"arith.bitcast {bits} to $", value.element, shape, axes)

    def spread(self, value: Value, axes: Axes) -> Value:
        """`value` with these axes, which include its own, in any order."""
        if not value.shape:
            return self.into_new("fill -> $", value, shape_of(axes), axes) if axes else value
        own = tuple(axis for axis in axes if axis in value.axes)
        if own != value.axes:
            value = self._transposed(value, own)
        if own == axes:
            return value
        added = listed([position for position, axis in enumerate(axes) if axis not in own])
        return self.into_new(f"broadcast dimensions = {added}", value, shape_of(axes), axes)

    def at(self, starts: Sequence[Size]) -> str:
        return listed([self.constant(s, "index").name if isinstance(s, int) else s for s in starts])

    def extract(self, tile: Value, starts: Sequence[Size], sizes: Sizes, steps: Steps = ()) -> Value:
        shape = tuple(size for size in sizes if size is not None)
        if shape == tile.shape:
            return tile
        if not shape:
            return self.pure(f"tensor.extract {tile.name}{self.at(starts)} : {tile.type}", tile.element)
        text = f"tensor.extract_slice {tile.name}{_slice(starts, sizes, steps)} : {tile.type} to $"
        return self.pure(text, tile.element, shape)

    def insert(self, part: Value, tile: Value, at: Sequence[Size], sizes: Sizes, steps: Steps = ()) -> Value:
        """`tile`, with `part` in place of what `extract` would give."""
        if part.shape == tile.shape:
            return part
        if not part.shape:
            return self.pure(f"tensor.insert {part.name} into {tile.name}{self.at(at)} : $", *tile[1:])
        operands = f"{part.name} into {tile.name}{_slice(at, sizes, steps)}"
        return self.pure(f"tensor.insert_slice {operands} : {part.type} into $", *tile[1:])


def _slice(starts: Sequence[Size], sizes: Sizes, steps: Steps) -> str:
    return listed(starts, [size or 1 for size in sizes], steps or [1] * len(sizes))
