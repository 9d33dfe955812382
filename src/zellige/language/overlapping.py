"""Whether the two sides of a tile operation share memory, as tracing or the running kernel can tell."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from zellige.dtypes import index
from zellige.ir import Buffer, Call, Expr, Var, arith, build
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.language import tracer

if TYPE_CHECKING:
    from zellige.language.boxes import Box

REFUSAL = "the source and the destination overlap, and are too large to go through a tile: pass a copy"


def may_overlap(a: Box, b: Box) -> bool:
    """The launcher sees to two arguments, but cannot tell where an address points."""
    if a.buffer.root is not b.buffer.root:
        return ADDRESS_SPACE in (a.buffer.root, b.buffer.root) and a.buffer.scope == b.buffer.scope
    gaps = (*map(arith.sub, b.starts, a.last), *map(arith.sub, a.starts, b.last))
    return a.buffer is not b.buffer or all(gap.lo <= 0 for gap in gaps)


def needs_a_test(source: Box, target: Box) -> bool:
    """If it is too large to go through a tile. Two buffers seldom overlap, so theirs must cost little."""
    most_elems = 2**16 if source.buffer.root is target.buffer.root else 2**12
    is_large = math.prod(extent.hi for extent in source.extents) > most_elems
    return is_large and source.buffer.scope == "global" and may_overlap(source, target)


def _address(root: Buffer) -> Var:
    """The host knows it, so the statement goes ahead of the kernel."""
    address = Var(f"{root.name}_address", index, (0, ADDRESS_SPACE.size))
    scopes = list(tracer.current().scope.outwards())
    host = scopes[[scope.kind for scope in scopes].index("kernel") + 1]
    host.parts.append(Call("address", (build.region(root, [0] * len(root.shape)),), results=(address,)))
    return address


class _Side:
    """Where a box lies, in bits. What it has within its tensor is from `low` up to `end`."""

    def __init__(self, box: Box, other: Box) -> None:
        array, bits, is_foreign = box.array, box.buffer.dtype.bits, box.buffer.root is not other.buffer.root
        origin = arith.combine(((array.origin, bits), (_address(box.buffer.root) if is_foreign else 0, 8)))
        strides = [arith.mul(stride, bits) for stride in array.steps]
        zeros, ends = [arith.ZERO] * array.ndim, [arith.sub(size, 1) for size in array.extents]
        is_permuted = is_foreign and box.buffer in tracer.open_launch("a copy").placements
        corners = (zeros, ends) if is_permuted else (box.starts, box.last)
        lows, highs = ([*map(arith.mul, map(arith.clamp, at, zeros, ends), strides)] for at in corners)
        self.low = arith.add(origin, *map(arith.minimum, lows, highs))
        self.end = arith.add(origin, bits, *map(arith.maximum, lows, highs))
        self.first = arith.add(origin, arith.dot(box.starts, strides))
        self.steps = [arith.mul(strides[axis], box.steps[axis]) for axis in box.axes]
        spans = [arith.sub(highs[axis], lows[axis]) for axis in box.axes]
        rises = (build.compare("lt", arith.add(*spans[n + 1 :]), step) for n, step in enumerate(self.steps))
        self.ascends = build.FALSE if is_permuted else build.all_of(rises)


def safe_orders(source: Box, target: Box) -> tuple[Expr, Expr, Expr]:
    """When no write changes what is still to be read: in any order, forwards, and backwards."""
    read, written = _Side(source, target), _Side(target, source)
    apart = build.compare("le", read.end, written.low), build.compare("le", written.end, read.low)
    axes = zip(written.steps, read.steps, source.tile_shape, strict=True)
    drifts = [arith.mul(arith.sub(ahead, behind), arith.sub(extent, 1)) for ahead, behind, extent in axes]
    least, most = (
        arith.add(arith.sub(written.first, read.first), *(pick(drift, 0) for drift in drifts))
        for pick in (arith.minimum, arith.maximum)
    )
    lags = build.compare("le", most, source.buffer.dtype.bits - target.buffer.dtype.bits)
    leads, ascend = build.compare("le", 0, least), build.all_of((read.ascends, written.ascends))
    return build.any_of(apart), build.all_of((ascend, lags)), build.all_of((ascend, leads))
