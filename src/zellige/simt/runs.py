"""Runs of neighbouring elements that one instruction can move."""

from zellige.dtypes import DType, float32, tfloat32
from zellige.ir import Const, Expr, Load, Op, Region, Var, arith, build, walk
from zellige.ir.facts import Facts, slack
from zellige.simt.addresses import VECTOR_BITS
from zellige.simt.state import State


class Split:
    """A lane counter written as `width * part + element`."""

    def __init__(self, s: State, lane: Var, width: int) -> None:
        self.addresses, self.assumptions, self.lane, self.width = s.addresses, s.assumptions, lane, width
        self.part, self.element = arith.counter("part", (lane.hi + 1) // width), arith.counter("e", width)

    def at(self, element: arith.Index) -> walk.ExprRule:
        return walk.substitution({self.lane: arith.mul_add(self.part, self.width, element)})

    def first(self, access: Load) -> tuple[Expr, ...]:
        """The indices of a part's first element."""
        return tuple(map(self.at(0), access.indices))

    def is_run(self, access: Load) -> bool:
        """Whether each part's elements are contiguous and start at a multiple of their size."""
        offset = self.addresses.offset(access.buffer, tuple(map(self.at(self.element), access.indices)))
        is_contiguous = arith.stride_along(offset, self.element) == 1
        return is_contiguous and self.assumptions.can_align(access.buffer, self.first(access), self.width)

    def region(self, access: Load) -> Region:
        """One part's elements, in the flat buffer. Using it makes the launcher check the alignment."""
        self.assumptions.assume_aligned(access.buffer, self.width)
        start = self.addresses.offset(access.buffer, self.first(access))
        return build.region(self.addresses.flat(access.buffer), (start,), (self.width,))

    def as_word(self, access: Load, word: DType) -> Load:
        """One part's elements, which are in registers, as a single integer."""
        (start,) = self.region(access).starts
        return build.load(self.addresses.flat(access.buffer, word), arith.floordiv(start, self.width))

    def guard(self, access: Load, mask: Expr, facts: Facts) -> tuple[Expr, bool]:
        """When all of a part's elements are in range and in the mask; and whether otherwise none is."""
        buffer, guards, is_even = access.buffer, [], True
        in_range = build.bounds_checks(buffer, access.indices) if buffer.scope == "global" else []
        for condition in facts.unproved([*build.conjuncts(mask), *in_range]):
            elements: range | tuple[int, ...] = (0,)
            if self.lane in condition.vars:
                aligned = self.assumptions.as_aligned(buffer, facts.spelt(condition), self.width)
                margin = slack(self.at(self.element)(aligned))
                if margin is None or self.element in arith.floordiv(margin, self.width).vars:
                    is_even = False
                    is_monotone = margin is not None and arith.stride_along(margin, self.element) is not None
                    elements = (0, self.width - 1) if is_monotone else range(self.width)
            guards += [self.at(element)(condition) for element in elements]
        return build.all_of(facts.unproved(guards)), is_even


def widest_run(s: State, lane: Var, *accesses: Load) -> Split | None:
    """The longest split of `lane` that is a run for all the accesses, which have one dtype."""
    most = min(lane.hi + 1, VECTOR_BITS // accesses[0].dtype.bits)
    splits = (Split(s, lane, most >> halvings) for halvings in range(most.bit_length() - 1))
    return next((split for split in splits if all(map(split.is_run, accesses))), None)


def plain_load(value: Expr) -> tuple[Load, Expr] | None:
    """The element of a tensor whose bits `value` has, and when it does; otherwise it is zero."""
    match value:
        case Op("select", (test, chosen, Const(other))) if str(other) in ("0", "0.0"):
            inner = plain_load(chosen)
            return inner and (inner[0], build.all_of((test, inner[1])))
        case Op("cast", (source,)) if {source.dtype, value.dtype} == {float32, tfloat32}:
            return plain_load(source)
    return (value, build.TRUE) if isinstance(value, Load) and value.buffer.scope == "global" else None
