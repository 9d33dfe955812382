"""What a statement touches in shared and global memory, in enough detail to rule hazards out."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from zellige.ir import Buffer, Call, Const, Expr, Op, Var, arith, build, walk
from zellige.layout.spread import digit_value, thread_digits_in


class Interval(NamedTuple):
    """The indices from `base + lo` to `base + hi`; `base` is the same on every thread."""

    base: Expr
    lo: int
    hi: int

    def loosened(self, is_loose: Callable[[Expr], bool]) -> Interval:
        """The interval over all the values of the terms that `is_loose` picks."""
        terms, offset = arith.linear(self.base)
        loose = arith.from_terms((term for term in terms if is_loose(term[0])), offset)
        base = arith.from_terms(term for term in terms if not is_loose(term[0]))
        return Interval(base, self.lo + loose.lo, self.hi + loose.hi)

    def misses(self, other: Interval) -> bool:
        gap = arith.sub(self.base, other.base)
        return gap.lo + self.lo > other.hi or gap.hi + self.hi < other.lo


class Footprint(NamedTuple):
    """`box` is empty for anywhere in the buffer. Two footprints on one buffer with the same `owner`,
    other than None, touch each element from the same thread. `combines` names an atomic whose order
    against its own kind does not matter. A flag that `releases` or `acquires` does so for all the block."""

    buffer: Buffer
    is_write: bool
    box: tuple[Interval, ...] = ()
    owner: object = None
    combines: str | None = None
    releases: bool = False
    acquires: bool = False

    def after_leaving(self, variables: Collection[Var]) -> Footprint:
        """The footprint once these variables may have other values."""
        box = (side.loosened(lambda atom: not atom.vars.isdisjoint(variables)) for side in self.box)
        return self._replace(box=tuple(box))

    def trips_ago(self, counter: Var) -> Footprint:
        """The footprint of earlier trips of a loop, in terms of the current value of its counter."""

        def earlier(side: Interval) -> Interval:
            base, lo, hi = side.loosened(lambda atom: counter in atom.vars and atom is not counter)
            step = arith.stride_along(base, counter) or 0
            shifts = -step, -step * max(counter.hi, 1)
            return Interval(base, lo + min(shifts), hi + max(shifts))

        return self._replace(box=tuple(map(earlier, self.box)))

    def is_apart_from(self, other: Footprint) -> bool:
        """Whether two footprints on the same storage need no order between threads."""
        if self.combines is not None and self.combines == other.combines:
            return True
        is_own = self.owner is not None and self.owner == other.owner
        return self.buffer is other.buffer and (is_own or any(map(Interval.misses, self.box, other.box)))


def footprint(
    access: walk.Access, thread: Var, is_loose: Callable[[Expr], bool], only: int | None
) -> Footprint:
    """`is_loose` picks what differs within one execution; `only` is the one thread that gets here, if so."""
    stmt, combines, orders = access.stmt, None, (False, False)
    if isinstance(stmt, Call) and access.extents is not None:
        if stmt.op != "atomic":  # An instruction's operand stands for an address.
            return Footprint(access.buffer, access.is_write)
        if stmt.attrs["op"] not in ("exchange", "cas"):
            combines = stmt.attrs["op"]
        # Threads with flags of their own, such as locks, must not wait for each other.
        if stmt.attrs.get("ordered") and (only is not None or not any(map(is_loose, access.indices))):
            orders = stmt.attrs["op"] != "load", bool(stmt.results)
    box = tuple(Interval(index, 0, 0).loosened(is_loose) for index in access.indices)
    owner = ("only", only) if only is not None else _owner(access.indices, thread)
    return Footprint(access.buffer, access.is_write, box, owner, combines, *orders)


def _owner(indices: Sequence[Expr], thread: Var) -> object:
    """How an element's indices determine the thread, if they do."""
    digits = thread_digits_in(indices, thread)
    if digits is None or math.prod(digit.extent for digit in digits) != thread.hi + 1:
        return None
    reach = 1
    for digit in sorted(digits, key=lambda digit: digit.stride):
        read_back = digit_value(indices[digit.axis], digit.weight, digit.extent)
        if digit.stride != reach or read_back != digit.value(thread):
            return None
        reach *= digit.extent
    return frozenset(digits)


def single_thread(condition: Expr, thread: Var) -> int | None:
    """The one thread on which `condition` can hold, if that is plain to see."""
    for part in build.conjuncts(condition):
        match part:
            case Op("eq", (Var() as var, Const(value)) | (Const(value), Var() as var)) if var is thread:
                return int(value)
            case Op("lt", (Var() as var, Const(1))) if var is thread:
                return 0
    return None
