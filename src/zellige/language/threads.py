"""Barriers, and exchanges among the 32 lanes of a warp."""

import operator
from collections.abc import Callable
from typing import Any

from zellige import dtypes
from zellige.errors import ProgramError, UnsupportedError
from zellige.ir import Call, Expr, Var, arith, build
from zellige.ir.ops import WARP
from zellige.language import arrays, loops, maths, tracer, values
from zellige.language.values import Integer, Number, Value, named

_EVERY_LANE = 0xFFFFFFFF
_NAMED_BARRIERS = 16


def _exchange(op: str, args: tuple[Expr, ...], dtype: dtypes.DType, what: str, **attrs: Any) -> Value:
    now, result = tracer.in_kernel(what), Var(op, dtype)
    now.emit(Call(op, args, attrs, (result,), span=now.span()))
    return values.from_expr(result)


def _mask(mask: Integer | None) -> Expr:
    return values.to_expr(_EVERY_LANE if mask is None else mask, dtypes.uint32)


def _at_named_barrier(op: str, barrier_id: Integer | None, arrive_count: int) -> None:
    """An id that is chosen at run time, as by a warpgroup's number, gets a branch for each of its values."""
    now, number = tracer.current(), values.to_index(0 if barrier_id is None else barrier_id, "barrier_id")
    count = values.to_constant(arrive_count, "arrive_count")
    if number.lo < 0 or number.hi >= _NAMED_BARRIERS or count <= 0 or count % WARP:
        raise ProgramError(
            f"a named barrier has an id below {_NAMED_BARRIERS} and counts whole warps, "
            f"got id {barrier_id} and count {arrive_count}"
        )
    for each in range(number.lo, number.hi + 1):
        with now.only_if(build.compare("eq", number, each)):
            now.emit_call(op, id=each, count=count)


def sync_threads(barrier_id: Integer | None = None, arrive_count: int | None = None) -> None:
    """Wait for the block, or for `arrive_count` threads at a named barrier. Hazards need no such call."""
    now = tracer.in_kernel("T.sync_threads")
    if arrive_count is None:
        now.emit_call("barrier")
    else:
        _at_named_barrier("barrier", barrier_id, arrive_count)


def named_barrier_arrive(barrier_id: Integer, thread_count: int) -> None:
    """Count as arrived at the barrier where others wait in `T.sync_threads(barrier_id, thread_count)`."""
    tracer.open_launch("T.named_barrier_arrive").has_roles = True
    _at_named_barrier("named_arrive", barrier_id, thread_count)


def cluster_arrive() -> None:
    """The first half of `T.cluster_sync`."""
    tracer.on_threads("T.cluster_arrive").emit_call("cluster_arrive")


def cluster_wait() -> None:
    """Wait until every thread of the cluster has passed its `T.cluster_arrive`."""
    tracer.on_threads("T.cluster_wait").emit_call("cluster_wait")


def cluster_sync() -> None:
    """Wait for every thread of the cluster, and see what they have written."""
    tracer.on_threads("T.cluster_sync").emit_call("cluster_arrive")
    cluster_wait()


def sync_grid() -> None:
    """Wait for every block, and see what they have written."""
    if (now := tracer.in_kernel("T.sync_grid")).in_parallel:
        message = "T.sync_grid is inside T.Parallel, a loop whose course the host cannot know"
        raise UnsupportedError(message, hint="cut the loop in two, and put the barrier between the halves")
    now.emit_call("grid_barrier")


def tvm_storage_sync(storage_scope: str = "shared") -> None:
    """`T.sync_threads` for "shared", and `T.sync_warp` for "warp"."""
    if storage_scope not in ("shared", "shared.dyn", "warp"):
        raise UnsupportedError(f"T.tvm_storage_sync does not take the scope {storage_scope!r}")
    (sync_warp if storage_scope == "warp" else sync_threads)()


def sync_warp(mask: Integer | None = None) -> None:
    """Wait for the lanes of `mask`, and order their accesses."""
    tracer.in_kernel("T.sync_warp").emit_call("warp_barrier", _mask(mask))


def syncthreads_or(predicate: Any) -> Value:
    """Wait for the block, and give 1 if `predicate` holds on any thread, else 0."""
    holds = _exchange("block_any", (values.to_condition(predicate),), dtypes.bool_, "T.syncthreads_or")
    return holds.astype(dtypes.int32)


def syncthreads_and(predicate: Any) -> Value:
    """Wait for the block, and give 1 if `predicate` holds on every thread, else 0."""
    return 1 - syncthreads_or(maths.Not(predicate))


def syncthreads_count(predicate: Any) -> Value:
    """Wait for the block, and count the threads on which `predicate` holds."""
    launch = tracer.open_launch("T.syncthreads_count")
    thread, threads = values.counting(launch.thread), launch.thread.hi + 1
    votes = arrays.on_chip("votes", threads, dtypes.uint8, "shared")
    count = arrays.new_cell("count", dtypes.int32, 0)
    votes[thread] = values.from_expr(values.to_condition(predicate))
    sync_threads()
    for other in loops.serial(threads):
        count += votes[other]
    return +count


def get_lane_idx(warp_size: int | None = None) -> Value:
    """This thread's position in its warp."""
    return values.counting(arith.floormod(tracer.open_launch("T.get_lane_idx").thread, warp_size or WARP))


def get_warp_idx(warp_size: int | None = None) -> Value:
    """The position of this thread's warp in its block."""
    return values.counting(arith.floordiv(tracer.open_launch("T.get_warp_idx").thread, warp_size or WARP))


def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Value:
    """The position of this thread's group of warps in its block."""
    return get_warp_idx((warp_size or WARP) * (warps_per_group or 4))


def _shuffle(mode: str, value: Number, lane: Integer, width: int, mask: Integer | None) -> Value:
    lanes = values.to_constant(width, "the width of a shuffle")
    if lanes not in (1, 2, 4, 8, 16, 32):
        raise ProgramError(f"the width of a shuffle must be a power of two up to {WARP}, got {lanes}")
    values.to_index(lane, "the lane of a shuffle")
    sent = values.scalar(value).expr
    args = sent, values.to_expr(lane, dtypes.int32), _mask(mask)
    return _exchange("shuffle", args, sent.dtype, "a shuffle", mode=mode, width=lanes)


def shfl_sync(value: Number, srcLane: Integer, width: int = WARP, mask: Integer | None = None) -> Value:
    """`value` as lane `srcLane` of each group of `width` lanes has it."""
    return _shuffle("idx", value, srcLane, width, mask)


def _by_distance(mode: str, doc: str) -> Callable[..., Value]:
    def function(value: Number, delta: Integer, width: int = WARP, mask: Integer | None = None) -> Value:
        return _shuffle(mode, value, delta, width, mask)

    return named(f"shfl_{mode}", doc, function)


shfl_xor = _by_distance("xor", "`value` as lane `lane ^ delta` has it.")
shfl_up = _by_distance("up", "`value` as lane `lane - delta` has it. A group's first lanes keep their own.")
shfl_down = _by_distance(
    "down", "`value` as lane `lane + delta` has it. A group's last lanes keep their own."
)


def _reduction(kind: str, combine: Callable[[Any, Any], Any], doc: str) -> Callable[[Number], Value]:
    def across_warp(value: Number) -> Value:
        threads = tracer.open_launch("a warp reduction").thread.hi + 1
        total = values.pin(Value(values.scalar(value)), "partial")
        if threads % WARP == 0:
            for distance in (16, 8, 4, 2, 1):
                total = values.pin(combine(total, shfl_xor(total, distance)), "partial")
            return total
        # The last warp is short: fold towards lane 0, leaving out the lanes that do not exist.
        present = maths.min(threads - get_warp_idx() * WARP, WARP)
        mask = (maths.cast(1, dtypes.uint64) << present) - 1
        for distance in (16, 8, 4, 2, 1):
            exists = get_lane_idx() + distance < present
            other = shfl_sync(total, maths.if_then_else(exists, get_lane_idx() + distance, 0), mask=mask)
            total = values.pin(maths.if_then_else(exists, combine(total, other), total), "partial")
        return shfl_sync(total, 0, mask=mask)

    return named(f"warp_reduce_{kind}", doc, across_warp)


warp_reduce_sum = _reduction("sum", operator.add, "The sum of `value` over the warp, on every lane.")
warp_reduce_max = _reduction("max", maths.max, "The greatest `value` in the warp, on every lane.")
warp_reduce_min = _reduction("min", maths.min, "The least `value` in the warp, on every lane.")
warp_reduce_bitand = _reduction("bitand", operator.and_, "The bits that `value` has on every lane.")
warp_reduce_bitor = _reduction("bitor", operator.or_, "The bits that `value` has on any lane.")


def ballot_sync(predicate: Any, mask: Integer | None = None) -> Value:
    """A uint32 with a bit for each lane of `mask` on which `predicate` holds."""
    return _exchange("ballot", (values.to_condition(predicate), _mask(mask)), dtypes.uint32, "a warp vote")


def activemask() -> Value:
    """A uint64 with a bit for each lane that gets here together with this one."""
    operands = values.to_condition(True), _mask(None)
    return _exchange("ballot", operands, dtypes.uint32, "T.activemask", present=True).astype(dtypes.uint64)


def any_sync(predicate: Any, mask: Integer | None = None) -> Value:
    """1 if `predicate` holds on any lane of `mask`, else 0."""
    return (ballot_sync(predicate, mask) != 0).astype(dtypes.int32)


def all_sync(predicate: Any, mask: Integer | None = None) -> Value:
    """1 if `predicate` holds on every lane of `mask`, else 0."""
    return 1 - any_sync(maths.Not(predicate), mask)


def match_any_sync(value: Number, mask: Integer | None = None) -> Value:
    """A uint32 with a bit for each lane of `mask` whose `value` has the same bits as this lane's."""
    dtype = values.scalar(value).dtype
    bits = values.pin(maths.reinterpret(value, dtypes.unsigned(dtype.bits)), "bits")
    peers = ballot_sync(True, mask)
    for position in range(dtype.bits):
        is_set = (bits >> position) & 1 != 0
        votes = ballot_sync(is_set, mask)
        peers = values.pin(peers & maths.if_then_else(is_set, votes, ~votes), "peers")
    return peers


def match_all_sync(value: Number, mask: Integer | None = None) -> Value:
    """The lanes of `mask` as a uint32 if `value` has the same bits on all of them, else 0."""
    peers = match_any_sync(value, mask)
    return maths.if_then_else(peers == ballot_sync(True, mask), peers, 0)
