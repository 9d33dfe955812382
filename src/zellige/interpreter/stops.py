"""Stopping before a source line, to look at a block's buffers and variables as arrays."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from zellige.errors import Span
from zellige.interpreter.lanes import Lanes, Mask
from zellige.interpreter.scalars import Array
from zellige.ir import Buffer, Var


def _masked(data: Array, hidden: Array) -> Any:
    if data.dtype.kind not in "biu" and data.dtype.itemsize < 4:
        data = data.astype(np.float32)
    return np.ma.masked_array(data, np.broadcast_to(hidden, data.shape), copy=True)


class Stop(Mapping[str, Any]):
    """A block that is about to run `span`. It maps the kernel's names to copies of their values.

    A buffer is a masked array in which what was never written is masked; a local buffer has a leading
    axis for the threads. A variable is a number, or an array over the threads or over the iterations
    of `T.Parallel`. Floats narrower than float32 are widened to it.
    """

    def __init__(self, span: Span, threads: Lanes, lanes: Lanes, mask: Mask) -> None:
        self.span = span
        self.block = tuple(threads.blocks.coordinates[0].tolist())
        self._threads, self._lanes, self._mask = threads, lanes, mask
        nodes: list[Var | Buffer] = [*threads.values, *lanes.values, *threads.blocks.buffers]
        self._nodes = {node.name: node for node in nodes}

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, name: str) -> Any:
        if name not in self._nodes:
            raise KeyError(f"the kernel has no {name!r} at {self.span}; it has {', '.join(self._nodes)}")
        node = self._nodes[name]
        return self._variable(node) if isinstance(node, Var) else self._buffer(node)

    def _variable(self, var: Var) -> Any:
        lanes = self._lanes if var in self._lanes.values else self._threads
        data, taint = lanes.values[var]
        if data.size == 1 and taint is None:
            return data.item()
        is_absent = np.logical_not(self._mask if lanes is self._lanes else True)
        hidden = is_absent | (taint is not None and taint != 0)
        return _masked(lanes.spread(data)[0], lanes.spread(hidden)[0])

    def _buffer(self, buffer: Buffer) -> Any:
        lanes = self._lanes if buffer.root in self._lanes.places else self._threads
        storage, origin_bits = lanes.places[buffer.root]
        shape, strides = self._threads.sizes(buffer.shape), self._threads.sizes(buffer.strides)
        origins = lanes.spread(origin_bits)[0] if buffer.scope == "local" else origin_bits.flat[0]
        inside = sum(map(np.multiply, np.indices(shape, sparse=True), strides))
        offsets = np.add.outer(origins // buffer.dtype.bits, inside)
        taint = storage.read_taint(buffer.dtype, offsets)
        values = _masked(storage.read(buffer.dtype, offsets), taint is not None and taint != 0)
        return values[..., 0] if buffer.scope == "local" and buffer.static_shape == (1,) else values


@dataclass
class Breakpoint:
    line: int
    file: str | None
    block: tuple[int, ...] | None
    action: Callable[[Stop], object]
    hits: int = 0

    def covers(self, span: Span | None) -> bool:
        """Whether the span is at the line, or in a macro that the line calls."""
        if span is None:
            return False
        path = f"{os.sep}{span.file}"
        in_file = self.file is None or path.endswith(os.sep + self.file.removeprefix(os.sep))
        return (span.line == self.line and in_file) or self.covers(span.caller)


breakpoints: ContextVar[tuple[Breakpoint, ...]] = ContextVar("zellige.breakpoints", default=())


def visit(threads: Lanes, span: Span | None, lanes: Lanes, mask: Mask) -> None:
    """A line may have become several statements, and only the first of them stops."""
    for point in breakpoints.get():
        if span and point.covers(span) and not point.covers(lanes.blocks.span):
            stop = Stop(span, threads, lanes, mask)
            if point.block in (None, stop.block):
                point.hits += 1
                point.action(stop)
