"""The loops. Iterating over one traces its body once, with run-time counters."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from zellige import ir
from zellige.errors import ProgramError
from zellige.ir import Const, Expr, For, Jump, Var, arith
from zellige.language import scalars, tracer, values, watches
from zellige.language.values import Integer, Value
from zellige.passes.panels import in_panels

_MOST_UNROLLED_TRIPS = 1024

Annotations = Mapping[str, Any] | None
Bound = Integer | None
Trips = Iterable[Any] | None


class Loop:
    """What `for` iterates over to make a run-time loop."""

    def __init__(self, trace: Callable[[], Iterator[Any]], trips: Callable[[], Trips] = lambda: None) -> None:
        """`trips` gives the counters as Python values, if they are known and few."""
        self._trace, self.trips = trace, trips

    def __iter__(self) -> Iterator[Any]:
        if watches.drives_a_for_statement(sys._getframe(1)):
            return self._trace()
        if (trips := self.trips()) is not None:
            return _unrolled(trips)
        raise ProgramError(
            "a run-time loop must stand directly in a `for` statement: its body is traced just once, "
            "so enumerate, zip, sum or a comprehension would see a single item",
            hint="get a position from the loop's counter, and gather values in a T.alloc_var or a buffer",
        )


def _unrolled(trips: Iterable[Any]) -> Iterator[Any]:
    scope = tracer.current("a loop").scope
    scope.unrolling += 1
    try:
        yield from trips
    finally:
        scope.unrolling -= 1


def counter(name: str, extent: Expr) -> Var:
    var = arith.counter(name, extent)
    tracer.current().unnamed.add(var)
    return var


def _counted(what: str, start: Any, stop: Any, step: Any, kind: Any, stages: int = 0) -> Loop:
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step

    def trips() -> range | None:
        bounds = [values.to_index(bound, f"a bound of {what}") for bound in (start, stop, step)]
        if kind == "pipelined" or not all(isinstance(bound, Const) for bound in bounds) or not bounds[2].lo:
            return None
        counters = range(*(bound.lo for bound in bounds))
        return None if counters[_MOST_UNROLLED_TRIPS:] else counters

    def trace() -> Iterator[Value]:
        now = tracer.current(what)
        known = trips()
        if known is not None and now.lessons.unrolled and now.span() in now.lessons.unrolled:
            yield from _unrolled(known)
            return
        bounds = values.pin(start, "start"), values.pin(stop, "stop"), values.pin(step, "step")
        first, last, stride = (values.to_index(bound, f"a bound of {what}") for bound in bounds)
        if stride.lo == stride.hi == 0:
            raise ProgramError(f"the step of {what} is zero")
        distance = arith.sub(last, first)
        # The ceiling of the quotient, whatever the sign of the step.
        extent = arith.ceildiv(distance, stride) if stride.lo >= 0 else _negated_floor(distance, stride)
        dtype = scalars.promote(scalars.common_dtype(*map(values.operand, bounds[:2])), scalars.int32)
        var = counter("i", extent)
        scope = now.open("loop")
        scope.may_not_run |= extent.hi <= 0
        scope.can_unroll = known is not None
        position = arith.add(first, arith.mul(var, stride))
        yield values.counting(position, dtype if dtype.kind == "int" else scalars.int64)
        body = now.close(scope)
        hint: Any = "serial" if kind != "pipelined" and extent.lo > _MOST_UNROLLED_TRIPS else kind
        now.emit(For(var, extent, body if extent.hi > 0 else (), hint, stages, span=scope.span))

    return Loop(trace, trips)


def _negated_floor(distance: Expr, stride: Expr) -> Expr:
    if stride.hi < 0:
        return arith.ceildiv(arith.mul(distance, -1), arith.mul(stride, -1))
    return arith.mul(arith.floordiv(arith.mul(distance, -1), stride), -1)


def serial(
    start: Integer, stop: Bound = None, step: Bound = None, *, annotations: Annotations = None
) -> Loop:
    """A loop that every thread runs in order, with the arguments of `range`."""
    return _counted("T.serial", start, stop, step, "serial")


def unroll(
    start: Integer,
    stop: Bound = None,
    step: Bound = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Annotations = None,
) -> Loop:
    """`T.serial`, with a hint to unroll it, which is dropped past 1,024 trips."""
    return _counted("T.unroll", start, stop, step, "unroll" if unroll_factor is None else "serial")


def vectorized(start: Integer, stop: Bound = None, *, annotations: Annotations = None) -> Loop:
    """`T.serial`, with a hint that its accesses suit wide loads and stores."""
    return _counted("T.vectorized", start, stop, 1, "vectorized")


def Pipelined(
    start: Integer,
    stop: Bound = None,
    num_stages: int = 0,
    order: Sequence[int] | None = None,
    stage: Sequence[int] | None = None,
    sync: Any = None,
    group: Any = None,
    annotations: Annotations = None,
) -> Loop:
    """`T.serial`, whose copies into shared memory may run up to `num_stages` iterations ahead."""
    stages = values.to_constant(num_stages, "num_stages")
    if stages < 0:
        raise ProgramError(f"num_stages cannot be negative, got {stages}")
    if stage and not stages:
        stages = max(max(stage), 0) + 1
    return _counted("T.Pipelined", start, stop, 1, "pipelined", stages)


def grid(*extents: Integer) -> Loop:
    """Nested `T.serial` loops, the last one innermost."""

    def trace(outer: tuple[Value, ...] = ()) -> Iterator[Any]:
        if len(outer) == len(extents):
            yield outer if len(outer) > 1 else outer[0]
            return
        for position in serial(extents[len(outer)]):
            yield from trace((*outer, position))

    def trips() -> Trips:
        axes: list[Any] = [serial(extent).trips() for extent in extents]
        if None in axes or math.prod(map(len, axes)) > _MOST_UNROLLED_TRIPS:
            return None
        return itertools.product(*axes) if len(axes) > 1 else axes[0]

    return Loop(trace, trips)


def Parallel(
    *extents: Integer,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: Annotations = None,
) -> Loop:
    """Independent iterations, shared among the threads of the block. Each runs once."""
    if not extents:
        raise ProgramError("T.Parallel needs at least one extent")
    width = None if coalesced_width is None else values.to_constant(coalesced_width, "coalesced_width")

    def trace() -> Iterator[Any]:
        now = tracer.in_kernel("T.Parallel")
        pinned = [values.pin(extent, "extent") for extent in extents]
        sizes = tuple(values.to_index(extent, "an extent of T.Parallel") for extent in pinned)
        counters = tuple(counter("ijkl"[axis % 4], size) for axis, size in enumerate(sizes))
        if loop_layout is not None:
            tracer.open_launch("T.Parallel").layouts[counters[0]] = loop_layout
        scope = now.open("parallel")
        scope.may_not_run |= any(size.hi <= 0 for size in sizes)
        kinds = (scalars.int64 if values.scalar(x).dtype.bits == 64 else scalars.int32 for x in pinned)
        positions = tuple(map(values.counting, counters, kinds))
        yield positions if len(positions) > 1 else positions[0]
        now.emit_parallel(ir.Parallel(counters, sizes, now.close(scope), width, span=scope.span))

    return Loop(trace)


def Persistent(
    domain: Sequence[Integer],
    wave_size: Integer,
    index: Integer,
    group_size: Integer = 8,
    num_stages: int = 0,
    annotations: Any = None,
) -> Loop:
    """The tiles of `domain` that worker `index` of `wave_size` visits, as coordinates.

    The last axis is walked in groups of `group_size`, so that neighbouring workers share operands.
    """

    def trace() -> Iterator[Any]:
        sizes = [values.to_index(values.pin(size), "an extent of T.Persistent") for size in domain]
        group = arith.maximum(arith.minimum(values.to_index(group_size), sizes[-1]), 1)
        rows = arith.product(sizes[:-1])
        for number in serial(index, values.from_index(arith.mul(rows, sizes[-1])), wave_size):
            row, column = in_panels(values.to_index(number), rows, sizes[-1], group)
            coordinates = (*arith.unravel(row, sizes[:-1]), column)
            tile = tuple(values.counting(coordinate) for coordinate in coordinates)
            yield tile if len(tile) > 1 else tile[0]

    return Loop(trace)


def jump(kind: Any) -> None:
    now = tracer.in_kernel(kind)
    loop = next(scope for scope in now.scope.outwards() if scope.kind in ("loop", "parallel", "kernel"))
    if loop.kind != "loop":
        hint = "the iterations of T.Parallel have no order; put the rest of the body under an `if`"
        raise ProgramError(f"`{kind}` needs a serial loop around it, inside the kernel", hint=hint)
    if any(scope.unrolling for scope in now.scope.outwards(loop.parent)):
        message = f"this `{kind}` is in a loop that Python has to run, as its trips change Python's own state"
        raise ProgramError(message, hint="keep that state in a T.alloc_var, and loop directly over T.serial")
    now.emit(Jump(kind, span=now.span()))
    loop.last_jump = now.epoch
    now.check_python_state(loop)


def loop_break() -> None:
    """Leave the innermost serial loop, as `break` does."""
    jump("break")


def thread_return() -> None:
    """End this thread."""
    now = tracer.on_threads("T.thread_return")
    now.emit(Jump("exit", span=now.span()))
