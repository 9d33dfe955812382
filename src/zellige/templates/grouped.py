"""Products whose rows are sorted by expert. Only the device knows how many each expert has."""

import math
from typing import Any, NamedTuple

import zellige.language as T
from zellige.templates.grids import Grid
from zellige.templates.integers import align, ceil_div, next_power_of_two
from zellige.templates.machines import Machine
from zellige.templates.matmul import Band, Bands, Computed, Epilogue, Factor, multiply_factors, unchanged
from zellige.templates.matmul_schedules import Problem, Schedule, Tiles, choose, with_runs

_PLANNED_TOGETHER = _PADDED_TOGETHER = 128


class Routing(NamedTuple):
    """Of `m` rows, expert `e` has those from `align(ends[e - 1], alignment)` to `ends[e]`."""

    ends: Any
    alignment: int
    m: Any

    def end(self, expert: Any) -> Any:
        return T.clamp(T.Select(expert >= 0, self.ends[T.max(expert, 0)], 0), 0, self.m)

    def start(self, expert: Any) -> Any:
        return align(self.end(expert - 1), self.alignment)

    def check(self, expert: Any) -> None:
        """An empty expert may end in the padding."""
        before, end = T.Select(expert > 0, self.ends[T.max(expert - 1, 0)], 0), self.ends[expert]
        is_valid = (before <= end) & (end <= T.max(self.m, self.start(expert)))
        T.device_assert(is_valid, msg="the experts' ends fall, or pass the last row")


def expert_bands(routing: Routing, rows: int, depth: Any) -> tuple[Grid, Bands]:
    """The grid that lists bands of one expert each, and those bands. They cover the padding too."""
    (experts,), m = routing.ends.shape, routing.m
    count = T.ceildiv(m, rows) if routing.alignment % rows == 0 else T.min(T.ceildiv(m, rows) + experts, m)
    table, unit = T.alloc_global((count, 4), T.int32), math.gcd(routing.alignment, rows)

    def stop(expert: Any) -> Any:
        """The rows after the last expert's go to one more, which has no products."""
        return T.Select(expert < experts, T.min(routing.start(expert + 1), m), m)

    @T.macro
    def plan(block: Any) -> None:
        before = T.alloc_shared(next_power_of_two(experts + 2), T.int32)
        for e in T.Parallel(before.shape[0]):
            if e < experts:
                routing.check(e)
            length = T.max(stop(e - 1) - routing.start(e - 1), 0)
            before[e] = T.Select(0 < e <= experts + 1, T.ceildiv(length, rows), 0)
        T.cumsum(before)
        for i in T.Parallel(_PLANNED_TOGETHER):
            number, expert = block * _PLANNED_TOGETHER + i, 0
            for level in reversed(range(experts.bit_length())):
                probe = T.min(expert + (1 << level), experts)
                expert = T.Select(before[probe] <= number, probe, expert)
            first = routing.start(expert) + (number - before[expert]) * rows
            live = T.Select(expert < experts, routing.end(expert) - first, 0)
            for field, value in enumerate((first // unit, expert, live, stop(expert) - first)):
                table[number, field] = value

    @T.macro
    def find(number: Any, batch: tuple[Any, ...]) -> Band:
        T.annotate_even_blocks()
        units, expert, live, height = table[number, 0], table[number, 1], table[number, 2], table[number, 3]
        first = units * unit  # So that the compiler knows how it is aligned.
        return Band(first, T.Select(live > 0, depth, 0), (expert,), live, height)

    return Grid((T.max(T.ceildiv(count, _PLANNED_TOGETHER), 1),), _PLANNED_TOGETHER, plan), Bands(count, find)


def multiply_grouped(
    a: Factor, b: Factor, routing: Routing, out: Any, schedule: Schedule, epilogue: Epilogue = unchanged
) -> list[Grid]:
    """The grids for `out[rows of e] = epilogue(a[rows of e] @ b[e])`, with sums of zero in the padding."""
    plan, bands = expert_bands(routing, schedule.rows, a.depth)
    return [plan, *multiply_factors(a, b, out, schedule, epilogue, bands)]


class _ExpertsRows(Computed):
    """A factor that is summed over one expert's rows. Its batch is their first and their count."""

    def at(self, batch: tuple[Any, ...], outer: Any, inner: Any) -> Any:
        first, count = batch
        return T.if_then_else(inner < count, super().at((), outer, first + inner), 0)


class _WholeTiles(Factor):
    def at(self, batch: tuple[Any, ...], outer: Any, inner: Any) -> Any:
        return super().at((), outer, batch[0] + inner)


def sum_by_expert(
    a: Factor, b: Factor, routing: Routing, out: Any, schedule: Schedule, epilogue: Epilogue = unchanged
) -> list[Grid]:
    """The grids for `out[e] = epilogue(a[:, rows of e] @ b[rows of e])`: the gradient of the weights."""
    # A tile that ends within an expert's rows takes TMA many small boxes, so those rows are padded once.
    is_pipelined = isinstance(schedule, Tiles) and schedule.stages
    pads = is_pipelined and schedule.splits == 1 and a.buffer.dtype.bits == 16
    unit, (experts,), widths = schedule.depth if pads else 1, routing.ends.shape, out.shape[-2:]

    def rows_of(expert: Any) -> tuple[Any, Any]:
        return (first := routing.start(expert)), T.max(routing.end(expert) - first, 0)

    @T.macro
    def find(number: Any, batch: tuple[Any, ...]) -> Band:
        T.annotate_even_blocks()  # Neighbouring blocks have the same expert.
        first, count = rows_of(batch[-1])
        return Band(number * schedule.rows, count // unit * unit, (first, count))

    pairs = zip((a, b), widths, strict=True) if pads else ()
    rests = tuple(
        x._replace(buffer=T.alloc_global((experts, *x.ordered(n, unit)), x.buffer.dtype)) for x, n in pairs
    )

    @T.macro
    def prepare(expert: Any, part: Any) -> None:
        routing.check(expert)  # In a kernel with wgmma the assertion would lose its message.
        first, count = rows_of(expert)
        for whole, rest in zip((a, b), rests, strict=False):
            for major, minor in T.Parallel(*rest.ordered(_PADDED_TOGETHER, unit)):
                j, k = rest.ordered(major, minor)
                outer, done = part * _PADDED_TOGETHER + j, count // unit * unit
                value = _ExpertsRows(*whole).at((first + done, count - done), outer, k)
                rest.buffer[expert, *rest.ordered(outer, k)] = value

    parts = max(ceil_div(max(widths), _PADDED_TOGETHER), 1) if pads else 1
    kind = _WholeTiles if pads else _ExpertsRows
    bands = Bands(T.ceildiv(widths[0], schedule.rows), find, rests)
    products = multiply_factors(kind(*a), kind(*b), out, schedule, epilogue, bands)
    return [Grid((experts, parts), 128, prepare), *products]


def typical_share(m: int, experts: int, alignment: int) -> tuple[int, int]:
    """For choosing tiles: the rows of a busy expert, and how many are busy."""
    rows = max(ceil_div(m, max(experts, 1)), min(alignment, m), 1)
    # Random routing gives many experts a little more than the mean, which takes another tile.
    return rows + (math.isqrt(rows - 1) if alignment < rows else 0), max(ceil_div(m, rows), 1)


def _unshifted(schedule: Schedule) -> Schedule:
    return schedule._replace(shifted=False) if isinstance(schedule, Tiles) else schedule


def choose_grouped(machine: Machine, problem: Problem, alignment: int) -> Schedule:
    """For `multiply_grouped`. `problem` has all the rows, and a batch for each expert."""
    rows, busy = typical_share(problem.m, problem.batches, alignment)
    return _unshifted(choose(machine, *problem._replace(m=rows, batches=busy)))


def choose_by_expert(machine: Machine, problem: Problem) -> Schedule:
    """For `sum_by_expert`, where `k` is all the rows. One expert may have them all."""
    depth = next_power_of_two(max(ceil_div(problem.k, max(problem.batches, 1)), 64))
    return with_runs(machine, problem, _unshifted(choose(machine, *problem._replace(k=depth))))
