"""Expressions and memory accesses on many lanes at once.

A lane is a thread, an iteration of a `Parallel` or an element of a tile. Axis 0 of every array is
the block and the others are the lanes; an axis along which a value does not change has extent 1.
A mask is such an array, or True for all lanes, or False for none.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from zellige.errors import ExecutionError, RaceError, Span
from zellige.interpreter import scalars
from zellige.interpreter.memory import Storage, Taint
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer, Const, Expr, Load, Op, Sum, Var
from zellige.ir.ops import LAZY

Mask = Any


class Value(NamedTuple):
    data: Array
    taint: Taint = None

    def moved(self, rule: Callable[[Array], Array]) -> Value:
        """The same values in another arrangement."""
        return Value(rule(self.data), None if self.taint is None else rule(self.taint))


def both(a: Mask, b: Mask) -> Mask:
    if a is False or b is False:
        return False
    mask = b if a is True else a if b is True else a & b
    return True if mask is True or mask.all() else mask if mask.any() else False


def either(a: Mask, b: Mask) -> Mask:
    if a is True or b is True:
        return True
    return b if a is False else a if b is False else both(True, a | b)


def merge_taints(*taints: Taint) -> Taint:
    present = [taint for taint in taints if taint is not None]
    return functools.reduce(np.maximum, present) if present else None


def undefined_value(use: str, span: Span | None, where: str, *sources: str) -> ExecutionError:
    hint = "give it a value first (T.clear and T.fill set whole buffers), or mask it out"
    return ExecutionError(f"an undefined value {use}", span, notes=[f"in {where}", *sources], hint=hint)


class Place(NamedTuple):
    """Where a buffer lives. `origin_bits` is the position of its first element, for each lane."""

    storage: Storage
    origin_bits: Array


class Write(NamedTuple):
    buffer: Buffer
    offsets: Array
    data: Array
    mask: Mask
    span: Span | None

    def hides(self, earlier: Write) -> bool:
        same_lanes = self.mask is True or np.array_equal(earlier.mask, self.mask)
        return same_lanes and np.array_equal(earlier.offsets, self.offsets)


@dataclass
class Blocks:
    """What the blocks that run together have in common."""

    coordinates: Array
    """One row for each block."""
    sources: list[str]
    """What each taint mark stands for."""
    span: Span | None = None
    """The statement that is running."""
    is_idle: bool = False
    """Set by a loop that may be stuck, and cleared by the next change to memory."""
    buffers: Sequence[Buffer] = ()
    """All that the kernel touches."""
    watch: Callable[[Span | None, Lanes, Mask], None] | None = None
    """Called before each statement."""
    touch: Callable[[Lanes, Buffer, Array, Mask, str], None] | None = None
    """Told the offsets of each access, and its kind."""
    peers: Sequence[dict[Buffer, Place]] = ()
    """For the one block of a batch, the memory of each rank in its cluster."""


@dataclass
class Lanes:
    blocks: Blocks
    shape: tuple[int, ...]
    values: dict[Var, Value]
    places: dict[Buffer, Place]
    labels: dict[str, Array] = field(default_factory=dict)
    """The names and values that identify a lane to the user."""
    writes: dict[Buffer, list[Write]] | None = None
    """In a `Parallel`, the stores that other iterations can see."""

    def spread(self, data: Array) -> Array:
        return np.broadcast_to(data, self.shape)

    def first(self, mask: Mask) -> tuple[Any, ...]:
        return np.unravel_index(np.argmax(self.spread(mask)), self.shape)

    def describe(self, lane: tuple[Any, ...]) -> str:
        block = ", ".join(map(str, self.blocks.coordinates[lane[0]]))
        labels = (f"{name} = {self.spread(data)[lane]}" for name, data in self.labels.items())
        return ", ".join((f"block ({block})", *labels))

    def element_name(self, buffer: Buffer, indices: Sequence[Array], lane: tuple[Any, ...]) -> str:
        return f"{buffer.name}[{', '.join(str(self.spread(index)[lane]) for index in indices)}]"

    def require_defined(self, taint: Taint, mask: Mask, use: str) -> None:
        if taint is not None and (bad := both(mask, taint != 0)) is not False:
            lane = self.first(bad)
            source = self.blocks.sources[self.spread(taint)[lane]]
            raise undefined_value(use, self.blocks.span, self.describe(lane), source)

    def evaluate(self, expr: Expr, mask: Mask, known: dict[Expr, Value] | None = None) -> Value:
        """The value of `expr`, which may be anything outside `mask`."""
        if isinstance(expr, Var):
            return self.values[expr]
        if isinstance(expr, Const):
            return Value(scalars.constant(expr))
        known = {} if known is None else known
        if (value := known.get(expr)) is not None:
            return value
        if isinstance(expr, Op) and expr.op in LAZY:
            value = self._choose(expr, mask, known)
        else:
            operands = [self.evaluate(arg, mask, known) for arg in expr.args]
            if isinstance(expr, Load):
                value = self.load(expr.buffer, operands, mask)
            else:
                data = _apply(expr, [operand.data for operand in operands])
                value = Value(data, merge_taints(*(operand.taint for operand in operands)))
        known[expr] = value
        return value

    def defined(self, expr: Expr, mask: Mask, use: str) -> Array:
        data, taint = self.evaluate(expr, mask)
        self.require_defined(taint, mask, use)
        return data

    def sizes(self, exprs: Sequence[Expr]) -> list[int]:
        """Extents or strides, which all lanes share."""
        return [int(self.evaluate(expr, True).data.flat[0]) for expr in exprs]

    def _choose(self, expr: Op, mask: Mask, known: dict[Expr, Value]) -> Value:
        condition = self.evaluate(expr.args[0], mask, known)
        trusted = mask if condition.taint is None else both(mask, condition.taint == 0)

        def side(arg: Expr, is_taken: Array) -> Value:
            if not arg.buffers:
                return self.evaluate(arg, mask, known)
            return self.evaluate(arg, both(trusted, is_taken), dict(known))

        then = Value(np.True_) if expr.op == "or" else side(expr.args[1], condition.data)
        otherwise = Value(np.False_) if expr.op == "and" else side(expr.args[-1], ~condition.data)
        data = np.where(condition.data, then.data, otherwise.data)
        taint = condition.taint
        if taint is not None and expr.op != "select" and not expr.args[1].buffers:
            # `undefined and False` is False whatever the first operand holds.
            second = otherwise if expr.op == "or" else then
            taint = merge_taints(taint * (second.data == (expr.op == "and")), second.taint)
        if then.taint is not None or otherwise.taint is not None:
            marks = (np.uint16(0) if value.taint is None else value.taint for value in (then, otherwise))
            taint = merge_taints(taint, np.where(condition.data, *marks))
        return Value(data, taint)

    def locate(self, buffer: Buffer, indices: Sequence[Array], mask: Mask) -> tuple[Array, Mask]:
        """The offsets of elements in their storage, and where they are in range."""
        storage, origin_bits = self.places[buffer.root]
        offsets, inside = origin_bits // buffer.dtype.bits, True
        for index, extent, stride in zip(indices, buffer.shape, buffer.strides, strict=True):
            inside = both(inside, (index >= 0) & (index < self.evaluate(extent, True).data))
            offsets = offsets + index * self.evaluate(stride, True).data
        if buffer.scope == "global" and buffer.base is not None:
            capacity = len(storage.data) * 8 // buffer.dtype.bits
            outside = both(both(mask, inside), (offsets < 0) | (offsets >= capacity))
            cause = f"lies outside {buffer.root.name}, which it is a view of"
        elif buffer.scope != "global" and inside is not True:
            outside = both(mask, np.logical_not(inside))
            cause = f"is out of range: the {buffer.scope} buffer has shape {buffer.static_shape}"
        else:
            return offsets, inside
        if outside is not False:
            lane = self.first(outside)
            message, where = f"{self.element_name(buffer, indices, lane)} {cause}", self.describe(lane)
            hint = "only the bounds of global tensors are guarded; put this access under a condition"
            raise ExecutionError(message, self.blocks.span, notes=[f"in {where}"], hint=hint)
        return offsets, both(inside, mask) if buffer.scope == "global" else inside

    def load(self, buffer: Buffer, indices: Sequence[Value], mask: Mask) -> Value:
        dtype, storage = buffer.dtype, self.places[buffer.root].storage
        index_taint = merge_taints(*(index.taint for index in indices))
        if index_taint is not None:
            mask = both(mask, index_taint == 0)
        offsets, inside = self.locate(buffer, [index.data for index in indices], mask)
        zero = np.zeros((), scalars.numpy_type(dtype))
        if inside is False:
            return Value(zero, index_taint)
        if self.blocks.touch:
            self.blocks.touch(self, buffer, offsets, both(mask, inside), "reads")
        if inside is not True:
            # Other lanes repeat an access that happens: element 0 of the address space is not mapped.
            offsets = np.where(inside, offsets, np.where(inside, offsets, 0).max())
        data = storage.read(dtype, offsets)
        taint = merge_taints(index_taint, storage.read_taint(dtype, offsets))
        return Value(data if inside is True else np.where(inside, data, zero), taint)

    def target(self, buffer: Buffer, at: Sequence[Value], value: Value, mask: Mask) -> tuple[Array, Mask]:
        """The offsets that a write goes to, and the lanes on which it happens."""
        index_taint = merge_taints(*(index.taint for index in at))
        self.require_defined(index_taint, mask, f"chooses which element of {buffer.name} is written")
        offsets, inside = self.locate(buffer, [index.data for index in at], mask)
        mask = both(mask, inside)
        if buffer.scope == "global":
            self.require_defined(value.taint, mask, f"is written to {buffer.name}")
        return offsets, mask

    def store(self, buffer: Buffer, indices: Sequence[Value], value: Value, mask: Mask) -> None:
        dtype, storage = buffer.dtype, self.places[buffer.root].storage
        offsets, mask = self.target(buffer, indices, value, mask)
        if mask is False:
            return
        targets, data, taint = compress(mask, offsets, value.data, value.taint)
        if self.blocks.touch:
            changes = differ(storage.read(dtype, targets), data).any()
            self.blocks.touch(self, buffer, offsets, mask, "writes" if changes else "rewrites")
        if self.blocks.is_idle and differ(storage.read(dtype, targets), data).any():
            self.blocks.is_idle = False
        storage.write(dtype, targets, data)
        storage.write_taint(dtype, targets, taint)
        if buffer.scope == "local":
            return
        defined = mask if value.taint is None else both(mask, value.taint == 0)
        write = Write(buffer, offsets, value.data, defined, self.blocks.span)
        if differ(storage.read(dtype, targets), data).any():
            self.report_conflict([write])
        if self.writes is not None:
            earlier = self.writes.setdefault(buffer, [])
            earlier[-8:] = [*(old for old in earlier[-8:] if not write.hides(old)), write]

    def report_conflict(self, writes: Sequence[Write]) -> None:
        """Raise if two lanes of a block end up having written different values to one element."""
        lane_numbers = np.arange(math.prod(self.shape)).reshape(self.shape)
        parts = [compress(w.mask, w.offsets, w.data, lane_numbers, np.int64(n)) for n, w in enumerate(writes)]
        offsets, data, lanes, authors = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.lexsort((lanes, offsets))
        is_last = np.append((np.diff(offsets[order]) != 0) | (np.diff(lanes[order]) != 0), True)
        order = order[is_last[: len(order)]]
        a, b = order[:-1], order[1:]
        block = lanes // math.prod(self.shape[1:])
        clashes = (offsets[a] == offsets[b]) & (block[a] == block[b]) & differ(data[a], data[b])
        if not clashes.any():
            return
        pair = a[np.argmax(clashes)], b[np.argmax(clashes)]
        notes = [
            f"{self.describe(np.unravel_index(lanes[k], self.shape))} writes {scalars.format_value(data[k])}"
            + (f" at {writes[authors[k]].span}" if len(writes) > 1 else "")
            for k in pair
        ]
        message = f"different values are written to one element of {writes[0].buffer.name} at once"
        hint = "to combine them, use a reduction or an atomic; else let only one of them write"
        raise RaceError(message, writes[authors[pair[1]]].span, notes=notes, hint=hint)


def _apply(expr: Expr, operands: list[Array]) -> Array:
    if isinstance(expr, Op):
        return scalars.function_of(expr)(*operands)
    assert isinstance(expr, Sum)
    total = np.int64(expr.offset)
    for data, (_, coefficient) in sorted(zip(operands, expr.terms, strict=True), key=lambda t: t[0].size):
        total = total + (data if coefficient == 1 else data * coefficient)
    return total


def differ(a: Array, b: Array) -> Array:
    """Where two values are neither the same number nor both NaN."""
    changed = scalars.bits_of(a) != scalars.bits_of(b)
    return changed & (a != b) & ((a == a) | (b == b)) if changed.any() else changed


def compress(mask: Mask, *arrays: Array | None) -> list[Array]:
    """The entries under `mask`, in one dimension. Lanes that no argument tells apart give one entry."""
    shape = np.broadcast_shapes(np.shape(mask), *(array.shape for array in arrays if array is not None))
    chosen = ... if mask is True else np.broadcast_to(mask, shape)
    return [None if array is None else np.broadcast_to(array, shape)[chosen].ravel() for array in arrays]
