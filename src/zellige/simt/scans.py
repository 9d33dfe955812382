"""A scan in registers, digit by digit from the minor one.

After a digit, each element has its prefix among those that share its higher digits, and the totals
of those groups go on to the next. The operator needs no identity, and never has its operands exchanged.
"""

from zellige.ir import Expr, Load, Var, arith, blocks, build, folds
from zellige.simt.wiring import Values, Wiring, moved


class Scan(Wiring):
    def run(self) -> None:
        self.is_reversed, totals = self.call.attrs["reverse"], self.mine
        for number, level in enumerate(self.levels):
            self.level, self.major = level, self.levels[number + 1 :]
            before, totals = self._across_lanes(totals) if level.place == "lane" else self._in_turn(totals)
            self.out += self.assignment(self.slots, self.mine, self._joined(before, self.mine, level.value))

    def _joined(self, earlier: Values, later: Values, at: Expr, by: int = 1) -> list[Expr]:
        """`later`, whose digit is `at`, with what lies `by` places before it, unless that is padding."""
        exists, (_, weight, extent, _) = build.compare("le", by, at), self.level.digit
        if self.is_reversed:
            other, length = arith.add(at, by), self.layout.shape[self.loop.axis]
            start = arith.combine([(other, weight), *((m.value, m.digit.weight) for m in self.major)])
            exists = build.all_of((build.compare("lt", other, extent), build.compare("lt", start, length)))
        return folds.scanned(self.call, earlier, later, exists)

    def _across_lanes(self, totals: list[Load]) -> tuple[list[Load], list[Load]]:
        """The total of the groups before this thread's, and that of them all."""
        counters, (_, (_, _, lanes, stride), lane) = self.counters(self.major), self.level
        mode, last = ("down", 0) if self.is_reversed else ("up", lanes - 1)
        for by in (1 << power for power in range(lanes.bit_length() - 1)):
            earlier = self.shuffled(counters, totals, mode, by * stride)
            totals = self.kept(counters, self._joined(earlier, totals, lane, by))
        source = arith.mul_add(arith.sub(last, lane), stride, arith.floormod(self.thread, self.warp))
        before = self.shuffled(counters, totals, mode, stride)
        return before, self.shuffled(counters, totals, "idx", source) if self.major else []

    def _in_turn(self, totals: list[Load]) -> tuple[list[Load], list[Load]]:
        """The same for slots or for warps: each thread goes through all the groups."""
        counters, (_, digit, value) = self.counters(self.major), self.level
        step = arith.counter("step", digit.extent)
        at = arith.sub(step.hi, step) if self.is_reversed else step
        before = self.arrays(self.counters([self.level, *self.major]))
        running = self.kept(counters, self.zeros)
        if self.level.place == "slot":
            assert isinstance(value, Var)
            parts, note = moved(totals, value, at), self.assignment((), moved(before, value, at), running)
        else:
            group = self.row_digits + [m.digit for m in self.major if m.place != "slot"]
            parts = self.published(counters, totals, [digit], at, group, self.thread)
            note = blocks.when(build.compare("eq", at, value), self.assignment((), before, running))
        advance = self.assignment((), running, self._joined(running, parts, at))
        self.out += blocks.unrolled((*counters, step), (*note, *advance))
        return before, running
