"""A layout for a loop that nothing else constrains.

Each thread takes up to 16 bytes of the loop's widest memory access, and the threads are then shared
among the axes in whichever way a rough count of instructions favours.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from zellige.ir import Parallel, arith, static, walk
from zellige.layout.spread import Layout, ThreadDigit
from zellige.simt.addresses import VECTOR_BITS, WORD_BITS
from zellige.simt.state import State

_CACHE_LINE_BITS = 1024
_FREE_VECTOR_ELEMS = 4
"""For a loop that touches no memory: as many as a vector of float32 has."""

# Instructions that one thread spends.
_PER_ELEMENT, _PER_ACCESS, _PER_SHUFFLE, _PER_REDUCED_VALUE, _PER_BARRIER = 6, 8, 3, 20, 40


def leading_access(loop: Parallel) -> walk.Access | None:
    """The access to memory that moves the most bytes, a global one if any does."""

    def weight(access: walk.Access) -> tuple[int, bool, int]:
        atoms = {atom for index in access.indices for atom, _ in arith.linear(index)[0]}
        moving = (atom for atom in atoms if not atom.vars.isdisjoint(loop.vars))
        points = min(math.prod(a.hi - a.lo + 1 for a in moving), math.prod(map(static, loop.extents)))
        return points, access.buffer.scope == "global", access.buffer.dtype.bits

    in_memory = [a for a in walk.accesses(loop.body) if a.buffer.in_memory]
    return max(in_memory, key=weight, default=None)


def axis_order(loop: Parallel, access: walk.Access | None) -> tuple[list[int], list[int | None]]:
    """The loop's axes, fastest in memory first, and the access's stride along each axis."""
    order = [axis for axis in reversed(range(len(loop.vars))) if static(loop.extents[axis]) > 1]
    if access is None:
        return order, [None] * len(loop.vars)
    offset = walk.offset(access)
    strides = [arith.stride_along(offset, var) for var in loop.vars]
    if any(strides[axis] == 1 for axis in order):
        order.sort(key=lambda axis: abs(strides[axis] or math.inf))
    return order, strides


def seed_layout(s: State, loop: Parallel, reduced: Mapping[int, bool], walked: Collection[int]) -> Layout:
    """`reduced` has the axes along which the values will be folded, and whether by a scan or a sort.

    A serial loop walks along those in `walked`, so each thread should hold them whole.
    """
    shape, access = [static(extent) for extent in loop.extents], leading_access(loop)
    threads, lanes = s.thread.hi + 1, s.target.lanes
    order, strides = axis_order(loop, access)
    extents = [shape[axis] for axis in order]
    dense = 0
    while dense < len(order) and strides[order[dense]] == math.prod(extents[:dense]):
        dense += 1
    bits = access.buffer.dtype.bits if access else VECTOR_BITS // _FREE_VECTOR_ELEMS

    def is_aligned(runs: Sequence[int]) -> bool:
        if access is None:
            return True
        starts = {
            loop.vars[axis]: arith.ZERO if run == shape[axis] else arith.mul(loop.vars[axis], run)
            for axis, run in zip(order, runs, strict=True)
        }
        indices = tuple(map(walk.substitution(starts), access.indices))
        return s.assumptions.can_align(access.buffer, indices, math.prod(runs))

    def cost(runs: Sequence[int], shares: Sequence[int]) -> float:
        slots = [-(-e // (run * share)) * run for e, run, share in zip(extents, runs, shares, strict=True)]
        total = math.prod(slots) * (_PER_ELEMENT + _PER_ACCESS / math.prod(runs))
        covered = [min(e, run * share) for e, run, share in zip(extents, runs, shares, strict=True)]
        total *= _scatter_penalty(extents[: max(dense, 1)], covered, bits)
        for position, axis in enumerate(order):
            if axis in walked and shares[position] > 1:
                total += _PER_BARRIER + 2 * math.prod(slots) * _PER_ACCESS
            if axis in reduced:
                kept, share = math.prod(slots) // slots[position], shares[position]
                total += kept * (_PER_REDUCED_VALUE + _PER_SHUFFLE * math.log2(share))
                if share > 1 and lanes % math.prod(shares[: position + 1]):
                    total += _PER_BARRIER + kept * _PER_ACCESS
        return total

    candidates = [
        (runs, shares)
        for runs in _vector_runs(extents, dense if access else 1, loop.vector_width or VECTOR_BITS // bits)
        if math.prod(runs) == 1 or is_aligned(runs)
        for shares in _shares([-(-e // run) for e, run in zip(extents, runs, strict=True)], threads)
    ]
    least = WORD_BITS // bits * loop.is_async  # Less than a word cannot be copied asynchronously.
    runs, shares = min(candidates, key=lambda each: (math.prod(each[0]) < least, cost(*each)))
    digits: list[ThreadDigit] = []
    for position, (axis, run, share) in enumerate(zip(order, runs, shares, strict=True)):
        # In a scan each warp takes one stretch of the axis, so that only its total goes to the others.
        stride = math.prod(shares[:position])
        near = math.gcd(share, lanes // math.gcd(lanes, stride)) if reduced.get(axis) else share
        stretch = -(-shape[axis] // (run * share)) * run * near
        digits.append(ThreadDigit(axis, run, near, stride))
        digits.append(ThreadDigit(axis, stretch, share // near, stride * near))
    layout = Layout.around(shape, digits, threads)
    assert layout is not None
    return layout


def _scatter_penalty(dense_extents: Sequence[int], covered: Sequence[int], bits: int) -> float:
    """How much slower one instruction is for touching pieces of memory shorter than they could be."""
    run = 1
    for extent, part in zip(dense_extents, covered, strict=False):
        run *= part
        if part < extent:
            break
    shortfall = min(math.prod(dense_extents) * bits, _CACHE_LINE_BITS) / min(run * bits, _CACHE_LINE_BITS)
    return 1 + (shortfall - 1) / 4


def _vector_runs(extents: Sequence[int], dense_axes: int, most: int) -> Iterator[list[int]]:
    """Ways to take a power of two of neighbouring elements from the leading axes, longest first."""
    for exponent in reversed(range(most.bit_length())):
        left, runs = 1 << exponent, [1] * len(extents)
        for position, extent in enumerate(extents[:dense_axes]):
            runs[position] = math.gcd(left, extent)
            left //= runs[position]
            if runs[position] < extent:
                break
        if left == 1:
            yield runs


def _shares(units: Sequence[int], threads: int) -> Iterator[tuple[int, ...]]:
    """Ways to give each axis a factor of the threads, the first axis's largest first."""
    if not units:
        yield ()
        return
    divisors = [d for d in range(1, threads + 1) if threads % d == 0]
    enough = next((d for d in divisors if d >= units[0]), threads)
    for share in reversed([d for d in divisors if d <= enough]):
        for rest in _shares(units[1:], threads // share):
            yield share, *rest
