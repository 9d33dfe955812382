"""How the points of a box are dealt to threads.

Each axis is written in mixed-radix digits, major first. A digit takes its value either from the
thread index or from the slot, the point's number within its thread. The accumulator of one
16x16 matrix instruction over 32 threads is

    row = (2, slot, 2) (8, thread, 4)
    col = (2, slot, 4) (4, thread, 1) (2, slot, 1)

where `(8, thread, 4)` has the value `thread // 4 % 8`. Parts of the thread index that no digit uses
make replicas, so every thread holds something. Digits may reach past the shape; that is padding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zellige.ir import Expr, Var, arith, build


class Digit(NamedTuple):
    extent: int
    place: Literal["thread", "slot"]
    stride: int


class ThreadDigit(NamedTuple):
    """`coordinate[axis] // weight % extent` is `thread // stride % extent`."""

    axis: int
    weight: int
    extent: int
    stride: int

    def value(self, thread: Expr) -> Expr:
        return digit_value(thread, self.stride, self.extent)


def digit_value(number: Expr, stride: int, extent: int) -> Expr:
    return arith.floormod(arith.floordiv(number, stride), extent)


def as_digit(atom: Expr) -> tuple[Var, int, int] | None:
    """`(var, stride, extent)` if `atom` is `var // stride % extent`."""
    atom, extent = arith.by_constant(atom, "floormod") or (atom, 0)
    atom, stride = arith.by_constant(atom, "floordiv") or (atom, 1)
    if not isinstance(atom, Var) or atom.lo < 0:
        return None
    return atom, stride, extent or atom.hi // stride + 1


def thread_digits_in(indices: Sequence[Expr], thread: Var) -> list[ThreadDigit] | None:
    """The digits of `thread` that the indices add in, or None if they use it in another way."""
    found = []
    for axis, index in enumerate(indices):
        for atom, weight in arith.linear(index)[0]:
            if thread not in atom.vars:
                continue
            digit = as_digit(atom)
            if digit is None or weight < 0:
                return None
            found.append(ThreadDigit(axis, weight, digit[2], digit[1]))
    return found


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    axes: tuple[tuple[Digit, ...], ...]

    @staticmethod
    def around(shape: Sequence[int], digits: Iterable[ThreadDigit], threads: int) -> Layout | None:
        """The layout with these thread digits and row-major slots between them, if the digits nest."""
        placed = [digit for digit in digits if digit.extent > 1]
        reach = 1
        for digit in sorted(placed, key=lambda digit: digit.stride):
            if digit.stride % reach:
                return None
            reach = digit.stride * digit.extent
        if reach > threads:
            return None
        axes, slots = [], 1
        for axis in reversed(range(len(shape))):
            minor_first, reach = [], 1
            for digit in sorted(digit for digit in placed if digit.axis == axis):
                if digit.weight % reach:
                    return None
                minor_first.append(Digit(digit.weight // reach, "slot", slots))
                minor_first.append(Digit(digit.extent, "thread", digit.stride))
                slots *= digit.weight // reach
                reach = digit.weight * digit.extent
            minor_first.append(Digit(-(-shape[axis] // reach), "slot", slots))
            slots *= minor_first[-1].extent
            axes.append(minor_first[::-1])
        return Layout.of(shape, axes[::-1])

    @staticmethod
    def replicated(shape: Sequence[int]) -> Layout:
        """Every thread holds every point, in row-major order."""
        layout = Layout.around(shape, (), 1)
        assert layout is not None
        return layout

    @staticmethod
    def of(shape: Sequence[int], axes: Iterable[Iterable[Digit]]) -> Layout:
        """The normal form: no digit of extent 1, and neighbours merged where they continue each other."""
        normal = []
        for digits in axes:
            merged: list[Digit] = []
            for digit in digits:
                if digit.extent == 1:
                    continue
                if merged and merged[-1][1:] == (digit.place, digit.stride * digit.extent):
                    digit = digit._replace(extent=digit.extent * merged.pop().extent)
                merged.append(digit)
            normal.append(tuple(merged))
        return Layout(tuple(shape), tuple(normal))

    @functools.cached_property
    def weighted(self) -> tuple[tuple[int, int, Digit], ...]:
        """Every digit with its axis and its weight there, major first."""
        return tuple(
            (axis, math.prod(minor.extent for minor in digits[position + 1 :]), digit)
            for axis, digits in enumerate(self.axes)
            for position, digit in enumerate(digits)
        )

    @property
    def slots(self) -> int:
        return math.prod(digit.extent for _, _, digit in self.weighted if digit.place == "slot")

    @functools.cached_property
    def thread_digits(self) -> tuple[ThreadDigit, ...]:
        return tuple(
            ThreadDigit(axis, weight, digit.extent, digit.stride)
            for axis, weight, digit in self.weighted
            if digit.place == "thread"
        )

    @property
    def distinct_threads(self) -> int:
        """How many threads are no replica of another."""
        return math.prod(digit.extent for digit in self.thread_digits)

    def is_primary(self, thread: Var) -> Expr:
        """Holds on exactly one of each set of replicas."""
        return only_digits(self.thread_digits, thread)

    def slot_of(self, indices: Sequence[Expr], thread: Var) -> Expr | None:
        """The slot of the point at `indices`, if `thread` provably holds it, and in the same slot on all."""
        terms = []
        for axis, weight, digit in self.weighted:
            value = arith.floordiv(indices[axis], weight)
            if digit is not self.axes[axis][0]:
                value = arith.floormod(value, digit.extent)
            if digit.place == "thread":
                if value != digit_value(thread, digit.stride, digit.extent):
                    return None
            elif thread in value.vars:
                return None
            else:
                terms.append((value, digit.stride))
        return arith.combine(terms)


def only_digits(digits: Iterable[ThreadDigit], thread: Var) -> Expr:
    """Whether every part of `thread` outside these digits is zero."""
    conditions, reach = [], 1
    for digit in sorted(digits, key=lambda digit: digit.stride):
        conditions.append(build.compare("eq", digit_value(thread, reach, digit.stride // reach), 0))
        reach = digit.stride * digit.extent
    return build.all_of((*conditions, build.compare("lt", thread, reach)))
