"""A bitonic network in registers, which keeps only as many elements as the result has.

The order of the input means nothing, so an element's place is simply where it is: the bits of its slot,
then of its lane, then of its thread's rank among the far ones. A step pairs each place with `place ^ mask`.

The lowest bits number a *run* as long as the result, and the runs are sorted. Along each further bit,
two runs keep their greater half. Every comparison puts the greater word first, so zeros pad the slots,
and threads up to the next power of two need not exist.
"""

import math

from zellige.ir import Expr, Load, arith, build, folds
from zellige.simt.exchange import rank
from zellige.simt.wiring import Wiring, moved


def _masks(lowest: int, count: int) -> list[int]:
    """The bits, from `lowest` up, that number `count` things."""
    return [lowest << power for power in range((count - 1).bit_length())]


class Sort(Wiring):
    def run(self) -> None:
        self.near, self.far = ([m.digit for m in self.levels if m.place == p] for p in ("lane", "far"))
        own, count = self.slots[len(self.rows) :], self.loop.results[0].static_shape[-1]
        extents, self.parts = [var.hi + 1 for var in own], math.prod(digit.extent for digit in self.far)
        size = self.size = self.live = 1 << (math.prod(extents) - 1).bit_length()
        self.slot = arith.counter("slot", size)
        self.words = self.kept([*self.rows, self.slot], self.zeros)
        places = moved(self.words, self.slot, arith.dot(own, arith.dense_strides(extents)))
        self.out += self.assignment(self.slots, places, self.mine)

        lanes = [mask for digit in self.near for mask in _masks(size * digit.stride, digit.extent)]
        bits = _masks(1, size) + lanes + _masks(size * self.warp, self.parts)
        levels = (count - 1).bit_length()
        run, tests = bits[:levels], [self.layout.is_primary(self.thread)]
        for level, top in enumerate(run):
            self._merge(top, run[:level])
        for top in sorted(bits[levels:], key=lambda mask: -mask if mask < size else mask):
            if top in lanes and self.live > 1:
                # Dropping half of the lanes would save no work, so the bit first trades with a slot's.
                held = self.live // 2
                self._meet(top + held, top, traded=held)
                run[run.index(held)], top = top, held
            if top < size:
                self.live //= 2
            else:
                tests.append(build.compare("eq", self._bit(top), 0))
            self._merge(top, run)

        at = (*self.at[:-1], arith.combine((self._bit(mask), 1 << power) for power, mask in enumerate(run)))
        test = build.all_of((*tests, *build.bounds_checks(self.loop.results[0], at)))
        self.share([*self.rows, self.slot], [Load(tile, at) for tile in self.loop.results], self.words, test)

    def _bit(self, mask: int) -> Expr:
        holder = arith.mul_add(rank(self.far, self.thread), self.warp, arith.floormod(self.thread, self.warp))
        return arith.floormod(arith.floordiv(arith.mul_add(holder, self.size, self.slot), mask), 2)

    def _merge(self, top: int, lower: list[int]) -> None:
        """Two sorted runs that differ in `top` meet mirrored, and then each is sorted again."""
        for mask, decider in [(top + sum(lower), top), *((mask, mask) for mask in reversed(lower))]:
            self._meet(mask, decider)

    def _meet(self, mask: int, decider: int, traded: int = 0) -> None:
        """Each live slot meets the word at `place ^ mask`, and keeps the lesser where `decider` is set.

        With `traded`, it takes the other word wherever those two bits differ.
        """
        old, self.slot = self.slot, arith.counter("slot", self.live)
        mine, theirs = (moved(self.words, old, arith.xor(self.slot, m)) for m in (0, mask % self.size))
        far_mask, lane_mask = divmod(mask // self.size, self.warp)
        counters, part = [*self.rows, self.slot], arith.xor(rank(self.far, self.thread), far_mask)
        exists = build.compare("lt", part, self.parts) if far_mask else build.TRUE
        if far_mask:
            group, like = self.row_digits + self.near, arith.xor(self.thread, lane_mask)
            part = arith.minimum(part, self.parts - 1)
            theirs = self.published(counters, theirs, self.far, part, group, like)
        elif lane_mask:
            theirs = self.shuffled(counters, theirs, "xor", lane_mask)
        if traded:
            takes = build.compare("ne", self._bit(decider), self._bit(traded))
        else:
            takes = folds.takes(mine, theirs, build.compare("eq", self._bit(decider), 1))
        self.words = self.kept(counters, folds.chosen(build.all_of((exists, takes)), theirs, mine))
