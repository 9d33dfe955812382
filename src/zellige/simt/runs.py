"""Runs of neighbouring elements that one instruction can move."""

from __future__ import annotations

from dataclasses import dataclass

from zellige.dtypes import DType, float32, tfloat32
from zellige.ir import Buffer, Const, Expr, Load, Op, Region, Var, arith, build, walk
from zellige.ir.facts import Facts, slack
from zellige.simt.addresses import VECTOR_BITS
from zellige.simt.ledger import Ledger


@dataclass(frozen=True)
class Split:
    """A lane counter written as `width * part + element`."""

    lane: Var
    width: int
    part: Var
    element: Var

    @staticmethod
    def of(lane: Var, width: int) -> Split:
        return Split(lane, width, arith.counter("part", (lane.hi + 1) // width), arith.counter("e", width))

    def at(self, element: arith.Index) -> walk.ExprRule:
        return walk.substitution({self.lane: arith.mul_add(self.part, self.width, element)})

    def first(self, access: Load) -> tuple[Expr, ...]:
        """The indices of a part's first element."""
        return tuple(map(self.at(0), access.indices))


def is_run(access: Load, split: Split, ledger: Ledger) -> bool:
    """Whether each part's elements are contiguous and start at a multiple of their size."""
    offset = ledger.addresses.offset(access.buffer, tuple(map(split.at(split.element), access.indices)))
    is_contiguous = arith.stride_along(offset, split.element) == 1
    return is_contiguous and ledger.assumptions.can_align(access.buffer, split.first(access), split.width)


def widest_run(lane: Var, ledger: Ledger, *accesses: Load) -> Split | None:
    """The longest split of `lane` that is a run for all the accesses, which have one dtype."""
    width = min(lane.hi + 1, VECTOR_BITS // accesses[0].dtype.bits)
    while width > 1:
        split = Split.of(lane, width)
        if all(is_run(access, split, ledger) for access in accesses):
            return split
        width //= 2
    return None


def run_region(access: Load, split: Split, ledger: Ledger) -> Region:
    """One part's elements, in the flat buffer. Using it makes the launcher check the alignment."""
    ledger.assumptions.assume_aligned(access.buffer, split.width)
    start = ledger.addresses.offset(access.buffer, split.first(access))
    return build.region(ledger.addresses.flat(access.buffer), (start,), (split.width,))


def as_word(access: Load, split: Split, word: DType, ledger: Ledger) -> Load:
    """One part's elements, which are in registers, as a single integer."""
    (start,) = run_region(access, split, ledger).starts
    return build.load(ledger.addresses.flat(access.buffer, word), arith.floordiv(start, split.width))


def run_guard(
    conditions: list[Expr], buffer: Buffer, split: Split, ledger: Ledger, facts: Facts
) -> tuple[Expr, bool]:
    """When the conditions hold on all of a part's elements; and whether they otherwise hold on none."""
    guards, is_even = [], True
    for condition in facts.unproved(conditions):
        elements: range | tuple[int, ...] = (0,)
        if split.lane in condition.vars:
            aligned = ledger.assumptions.as_aligned(buffer, facts.spelt(condition), split.width)
            margin = slack(split.at(split.element)(aligned))
            if margin is None or split.element in arith.floordiv(margin, split.width).vars:
                is_even = False
                is_monotone = margin is not None and arith.stride_along(margin, split.element) is not None
                elements = (0, split.width - 1) if is_monotone else range(split.width)
        guards += [split.at(element)(condition) for element in elements]
    return build.all_of(facts.unproved(guards)), is_even


def plain_load(value: Expr) -> tuple[Load, Expr] | None:
    """The element of a tensor whose bits `value` has, and when it does; otherwise it is zero."""
    match value:
        case Op("select", (test, chosen, Const(other))) if str(other) in ("0", "0.0"):
            inner = plain_load(chosen)
            return inner and (inner[0], build.all_of((test, inner[1])))
        case Op("cast", (source,)) if {source.dtype, value.dtype} == {float32, tfloat32}:
            return plain_load(source)
    return (value, build.TRUE) if isinstance(value, Load) and value.buffer.scope == "global" else None
