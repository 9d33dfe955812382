"""The part of a reduction that crosses threads: shuffles within a warp, then shared memory."""

import math
from collections.abc import Iterator

from zellige import dtypes
from zellige.ir import Block, Buffer, Call, Expr, Load, Stmt, Store, Var, arith, blocks, build
from zellige.ir.stmt import LoopKind
from zellige.layout.spread import ThreadDigit, only_digits
from zellige.simt.loops import Reduction, Share
from zellige.simt.normalize import combine
from zellige.simt.state import State

_MOST_UNROLLED_READS = 32
_MOST_READS_BESIDE_SHUFFLES = 16
"""With more warps than this, each lane reads one warp's result and the lanes combine them again."""


def finish_reduction(s: State, loop: Reduction, partial: Buffer) -> tuple[Block, Block]:
    """What comes before and after the loop so that every holder of a result has all of it.

    Replicas combine the same values in the same order, so they agree to the bit. To save scratch, a thread's
    results pass through the scratch in turn, which takes less of it and more barriers.
    """
    digits, thread, warp = s.placements[loop].layout.thread_digits, s.thread, s.target.lanes
    slot, span = arith.counter("slot", partial.size), loop.span
    mine = build.load(partial, slot)

    def assign(value: Expr) -> Stmt:
        return Store(partial, (slot,), value, span=span)

    def across_lanes(lanes: int, stride: int) -> Iterator[Stmt]:
        if lanes == warp and (at_once := _whole_warp(loop, mine, warp_mask(thread, warp))):
            yield from blocks.unrolled((slot,), (at_once[0], assign(at_once[1])))
            return
        for step in range(lanes.bit_length() - 1):
            other, distance = Var("other", partial.dtype), build.const(stride << step, dtypes.int32)
            arguments = (mine, distance, warp_mask(thread, warp))
            shuffle = Call("shuffle", arguments, {"mode": "xor", "width": warp}, (other,), span=span)
            yield from blocks.unrolled((slot,), (shuffle, assign(combine(loop.op, mine, other))))

    identity, has_whole_warps = build.reduction_identity(loop.op, partial.dtype), False
    start = blocks.unrolled((slot,), (assign(identity),))
    finish, far = list[Stmt](), list[ThreadDigit]()
    for digit in (digit for digit in digits if digit.axis == loop.axis):
        lanes = lanes_of(digit, thread, warp)
        finish += across_lanes(lanes, digit.stride)
        has_whole_warps |= lanes == warp
        if lanes < digit.extent:
            far.append(digit._replace(extent=digit.extent // lanes, stride=digit.stride * lanes))
    if not far:
        return start, tuple(finish)

    kept = [digit for digit in digits if digit.axis != loop.axis]
    row = arith.ZERO if s.saves_scratch else slot
    shape = (row.hi + 1, *(math.prod(digit.extent for digit in some) for some in (kept, far)))
    scratch = build.buffer(partial.name, partial.dtype, shape, "shared", span=span)
    s.transient.add(scratch)
    group, part = rank(kept, thread), arith.counter("part", shape[2] - 1)
    publish = Store(scratch, (row, group, rank(far, thread)), mine, span=span)
    fold = assign(combine(loop.op, mine, Load(scratch, (row, group, arith.add(part, 1)))))
    kind: LoopKind = "unroll" if shape[2] <= _MOST_UNROLLED_READS else "serial"
    gather: Block = assign(Load(scratch, (row, group, arith.ZERO))), blocks.counted(part, (fold,), kind)
    by_lanes = has_whole_warps and shape[2] > _MOST_READS_BESIDE_SHUFFLES
    if by_lanes:
        lane = arith.floormod(thread, warp)
        own = Load(scratch, (row, group, arith.minimum(lane, shape[2] - 1)))
        gather = (assign(build.select(build.compare("lt", lane, shape[2]), own, identity)),)
    steps = blocks.when(only_digits((*kept, *far), thread), (publish,)), gather
    if s.saves_scratch:
        finish += blocks.unrolled((slot,), (Share((), (), body, span=span) for body in steps))
    else:
        finish += (Share((slot,), (arith.lift(partial.size),), body, span=span) for body in steps)
    if by_lanes:
        finish += across_lanes(warp, 1)
    return start, tuple(finish)


def _whole_warp(loop: Reduction, value: Expr, mask: Expr) -> tuple[Call, Expr] | None:
    """One instruction in place of five shuffles, and its result; or None. It takes only integers."""
    op, is_float = loop.op, value.dtype == dtypes.float32
    if is_float and op in ("min", "max"):
        # The integer that loses every comparison stands for NaN, and turns back into one.
        losing = build.reduction_identity(op, dtypes.int32)
        ordered = _flip_if_negative(build.reinterpret(value, dtypes.int32))
        value = build.select(build.compare("eq", value, value), ordered, losing)
    elif value.dtype not in (dtypes.int32, dtypes.uint32) or op not in ("add", "min", "max"):
        return None
    folded = Var("folded", value.dtype)
    call = Call("warp_reduce", (value, mask), {"op": op}, (folded,), span=loop.span)
    return call, build.reinterpret(_flip_if_negative(folded), dtypes.float32) if is_float else folded


def _flip_if_negative(bits: Expr) -> Expr:
    """From the bits of floats to integers in the same order, and back."""
    sign = build.op("shr", bits, build.const(31, dtypes.int32))
    magnitude = build.const(dtypes.int32.highest, dtypes.int32)
    return build.op("bit_xor", bits, build.op("bit_and", sign, magnitude))


def lanes_of(digit: ThreadDigit, thread: Var, warp: int) -> int:
    """How many of the digit's lowest values lie in one warp, wherever a thread is. It is a power of two."""
    lanes = math.gcd(digit.extent, warp // digit.stride) if warp % digit.stride == 0 else 1
    return 1 if (thread.hi + 1) % (lanes * digit.stride) else lanes


def rank(digits: list[ThreadDigit], thread: Expr) -> Expr:
    extents = [digit.extent for digit in digits]
    return arith.dot([digit.value(thread) for digit in digits], arith.dense_strides(extents))


def warp_mask(thread: Var, warp: int) -> Expr:
    """The lanes that exist in this thread's warp."""
    whole_warps, rest = divmod(thread.hi + 1, warp)
    full, short = (build.const((1 << lanes) - 1, dtypes.uint32) for lanes in (warp, rest))
    return build.select(build.compare("lt", thread, whole_warps * warp), full, short)
