"""How the elements along one axis of a tile in registers reach each other, under any layout.

Each digit of the axis says where two that differ in it are: in one thread's slots, on lanes of one warp,
which shuffle, or further apart, where they pass through shared memory.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from zellige import dtypes
from zellige.ir import Block, Call, Expr, Let, Load, Stmt, Var, arith, blocks, build, walk
from zellige.layout.spread import ThreadDigit, only_digits
from zellige.passes.networks import stores
from zellige.simt.exchange import lanes_of, rank, warp_mask
from zellige.simt.loops import Network, Share, extents_of
from zellige.simt.state import State

Values = Sequence[Expr]
"""One for each tile."""
Counters = Sequence[Var]
Digits = list[ThreadDigit]


class Level(NamedTuple):
    """A digit of the axis. The value of one among the slots is a counter."""

    place: Literal["slot", "lane", "far"]
    digit: ThreadDigit
    value: Expr


class Wiring:
    """Gathers in `out` what a thread does after a `Network` loop has filled its registers."""

    def __init__(self, s: State, loop: Network) -> None:
        tiles, thread, warp = walk.roots(walk.writes(loop.body)), s.thread, s.target.lanes
        registers, layout = [*map(s.registers, tiles)], s.layouts[tiles[0]]
        self.loop, self.call, self.span = loop, loop.call, loop.span
        self.layout, self.thread, self.warp, self.scratch = layout, thread, warp, s.transient
        self.scratch.update(loop.results)
        self.out: list[Stmt] = []
        self.levels: list[Level] = []
        """Minor first."""
        self.rows: list[Var] = []
        """The counters of the other axes' slots."""
        self.row_digits = [digit for digit in layout.thread_digits if digit.axis != loop.axis]
        self.at: list[Expr] = [arith.ZERO] * len(layout.shape)
        slot: Expr = arith.ZERO
        for axis, weight, (extent, place, stride) in reversed(layout.weighted):
            digit, counter = ThreadDigit(axis, weight, extent, stride), arith.counter("slot", extent)
            value = counter if place == "slot" else digit.value(thread)
            self.at[axis] = arith.mul_add(value, weight, self.at[axis])
            if place == "slot":
                slot = arith.mul_add(counter, stride, slot)
                self.rows += [counter] * (axis != loop.axis)
                self.levels += [Level("slot", digit, counter)] * (axis == loop.axis)
            elif axis == loop.axis:
                near = digit._replace(extent=(lanes := lanes_of(digit, thread, warp)))
                far = ThreadDigit(axis, weight * lanes, extent // lanes, stride * lanes)
                parts = Level("lane", near, near.value(thread)), Level("far", far, far.value(thread))
                self.levels += (part for part in parts if part.digit.extent > 1)
        self.mine, self.slots = [Load(array, (slot,)) for array in registers], self.counters(self.levels)
        self.zeros = [build.const(0, array.dtype) for array in registers]

    def counters(self, levels: Sequence[Level]) -> list[Var]:
        return [*self.rows, *(var for level in levels if level.place == "slot" for var in level.value.vars)]

    def arrays(self, counters: Counters) -> list[Load]:
        """The current elements of new registers for every value of the counters."""
        at = tuple(map(arith.add, counters)) or (arith.ZERO,)
        shape = [index.hi + 1 for index in at]
        return [Load(build.buffer(x.buffer.name, x.dtype, shape, "local"), at) for x in self.mine]

    def assignment(self, counters: Counters, places: Sequence[Load], values: Values) -> Block:
        """All the values are read before any is stored."""
        lets = [Let(build.var_like(value, "next"), value, span=self.span) for value in values]
        return blocks.unrolled(counters, (*lets, *stores(self.call, places, [let.var for let in lets])))

    def kept(self, counters: Counters, values: Values) -> list[Load]:
        self.out += self.assignment(counters, arrays := self.arrays(counters), values)
        return arrays

    def share(self, counters: Counters, places: Sequence[Load], values: Values, test: Expr) -> None:
        """Store to shared memory where `test` holds."""
        body = blocks.when(test, stores(self.call, places, values))
        self.out.append(Share(tuple(counters), extents_of(counters), body, span=self.span))

    def shuffled(self, counters: Counters, values: Values, mode: str, lane: arith.Index) -> list[Load]:
        operands = build.cast(arith.lift(lane), dtypes.int32), warp_mask(self.thread, self.warp)
        attrs = {"mode": mode, "width": self.warp}
        for array, value in zip(arrays := self.arrays(counters), values, strict=True):
            other = Var("other", value.dtype)
            call = Call("shuffle", (value, *operands), attrs, (other,), span=self.span)
            self.out += blocks.unrolled(counters, (call, blocks.assign(array, other, self.span)))
        return arrays

    def published(
        self, counters: Counters, values: Values, far: Digits, part: Expr, group: Digits, like: Expr
    ) -> list[Load]:
        """`values` on the thread whose rank in `far` is `part`, and whose `group` digits are as in `like`.

        Threads that differ in no such digit must agree.
        """
        at = (*map(arith.add, counters), rank(far, self.thread), rank(group, self.thread))
        sizes = [var.hi + 1 for var in counters] + [math.prod(d.extent for d in ds) for ds in (far, group)]
        scratch = [build.buffer(x.buffer.name, x.dtype, sizes, "shared", span=self.span) for x in self.mine]
        self.scratch.update(scratch)
        self.share(counters, [Load(s, at) for s in scratch], values, only_digits(far + group, self.thread))
        return [Load(s, (*at[:-2], part, rank(group, like))) for s in scratch]


def moved(elements: Sequence[Load], counter: Var, value: Expr) -> list[Load]:
    return [Load(x.buffer, tuple(walk.substitute(i, {counter: value}) for i in x.indices)) for x in elements]
