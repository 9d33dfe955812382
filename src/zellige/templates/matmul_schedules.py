"""How a matrix product is divided among blocks, chosen from its shape without running anything.

On a GPU every candidate gets an estimated time, and the least wins. The candidates are few, so all
token counts together need only a handful of kernels.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from zellige.templates.integers import align, ceil_div, next_power_of_two
from zellige.templates.machines import Machine


class Tiles(NamedTuple):
    """A block multiplies `rows` by `depth` and `depth` by `cols` tiles with `T.gemm`.

    `splits` blocks share the summed axis. If `swapped`, the transposed product is computed, which puts
    few rows where the matrix instructions can be narrow. A `staged` result leaves through shared memory.
    With `in_halves`, each float32 factor is taken as the sum of two tfloat32, which tensor cores multiply.
    With `in_tf32`, it is taken as one.
    If `shifted`, the last tile loads some of its neighbour's rows again rather than zeros past the edge.
    `run` is the number of steps after which the sums move to float64, or 0.
    A product with block scales loads those of its rows for `scaled_together` steps at once.
    """

    rows: int
    cols: int
    depth: int
    stages: int = 0
    threads: int = 128
    splits: int = 1
    swapped: bool = False
    staged: bool = False
    in_halves: bool = False
    shifted: bool = False
    in_tf32: bool = False
    run: int = 0
    scaled_together: int = 0


class Sweep(NamedTuple):
    """A block takes dot products of a few rows with `cols` columns.

    It keeps `depth` sums for each product, and a step adds `terms` terms to each sum. `run` is as in `Tiles`.
    """

    rows: int
    cols: int
    depth: int
    threads: int = 128
    splits: int = 1
    terms: int = 1
    run: int = 0


Schedule = Tiles | Sweep


class Problem(NamedTuple):
    """`batches` products of `m` by `k` and `k` by `n`, with the bytes of one element in and out."""

    m: int
    n: int
    k: int
    in_bytes: int
    out_bytes: int
    transpose_b: bool
    batches: int = 1


ROW_BYTES = 128
"""The widest tile row that one swizzle pattern covers."""
MOST_LISTED_STEPS = 1024
"""For so many steps, a product with block scales may keep two scales of B each in shared memory."""
_MOST_STAGES = 8
_FEW_ROWS = (8, 16, 32, 48, 64, 96)
_WARP = 32
_LONGEST_CHAIN, _SHORT_CHAIN = 2**14, 2**10
"""How many additions one float32 sum may take: at most, and where fewer cost nothing."""
_TERMS_OF_A_TENSOR_CORE = 16
_CPU_ROWS = (8, 16, 32, 48, 64, 96, 128, 192, 256)
_CPU_PACKING_ROWS = 24
"""Packing a tile of B takes about as long as multiplying it by this many rows."""

# Fitted to `benchmarks/run.py gemm --vary` on an H100. Other GPUs differ in scale more than in proportion.
_MEMORY_BYTES_PER_US = 2.85e6
_CACHE_BYTES_PER_US = 1.7e7
_BLOCK_BYTES_PER_US = 2.15e5
_PARTIAL_BYTES_PER_US = 2.8e6
_TENSOR_BYTE_PRODUCTS_PER_US = 7.2e6
_FLOAT32_PRODUCTS_PER_US = 1.8e5
_HALVED_PRODUCTS_PER_US = 3.6e5
_RESULTS_PER_US = 6.0e4
_SECOND_KERNEL_US = 1.3
_PADDING_COST = 5.4
"""Filling a tile's row with zeros takes this many times as long as loading one."""
_OVERLAP = 2.7
"""Limits combine by this norm: they overlap, but two that are close hinder each other."""


def fitted(machine: Machine, problem: Problem, tiles: Tiles, most_stages: int = _MOST_STAGES) -> Tiles | None:
    """`tiles` with as many stages as shared memory holds, or None if it holds too few."""
    scale_bytes = 4 * tiles.rows * tiles.scaled_together
    stage_bytes = (tiles.rows + tiles.cols) * tiles.depth * problem.in_bytes + scale_bytes
    out_bytes = tiles.rows * tiles.cols * (problem.out_bytes if tiles.splits == 1 else 4)
    # Only there does a block load its next tiles while the result leaves. Elsewhere both use the same memory.
    beside_bytes = out_bytes * tiles.staged * machine.has_warpgroups
    if machine.shared_bytes - beside_bytes < 3 * stage_bytes and beside_bytes:
        tiles, beside_bytes = tiles._replace(staged=False), 0
    if out_bytes > machine.shared_bytes:
        tiles = tiles._replace(staged=False)
    beside_bytes += 2 * max(tiles.rows, tiles.cols) * tiles.depth * problem.in_bytes * tiles.in_halves
    beside_bytes += 8 * min(problem.k // tiles.depth, MOST_LISTED_STEPS) * (scale_bytes > 0)
    stages = (machine.shared_bytes - beside_bytes) // stage_bytes
    return tiles._replace(stages=min(stages, most_stages)) if stages >= 2 else None


def few_rows(m: int, depth: int) -> list[Tiles]:
    """Tiles that hold all `m` rows with little padding, if they are few."""
    rows = next((rows for rows in _FEW_ROWS if rows >= m), 0)
    return [Tiles(rows, cols, depth, swapped=True, staged=rows > 16) for cols in (64, 128) if rows]


def with_shifts(machine: Machine, m: int, shapes: Iterable[Tiles]) -> list[Tiles]:
    """`shapes`, and the shifted form of those that overhang much. Only Hopper's loads of zeros are slow."""
    plain = list(shapes)
    ragged = [tiles for tiles in plain if m > tiles.rows and -m % tiles.rows > m / 32]
    return plain + [tiles._replace(shifted=True) for tiles in ragged if machine.has_warpgroups]


def _shapes(machine: Machine, problem: Problem) -> Iterator[Tiles]:
    depth = ROW_BYTES // problem.in_bytes
    if problem.in_bytes == 4 and machine.allows_tf32:
        swapped = machine.has_warpgroups and not problem.transpose_b
        for tall, wide in [(128, 256)] * machine.has_warpgroups + [(128, 128), (64, 128), (64, 64), (64, 16)]:
            rows, cols = (wide, tall) if swapped else (tall, wide)
            yield Tiles(rows, cols, depth, threads=2 * tall, swapped=swapped, in_tf32=True)
        return
    if problem.in_bytes > 2:
        yield Tiles(128, 128, depth, threads=256)
        yield from (Tiles(rows, cols, depth) for rows, cols in ((128, 64), (64, 64), (32, 64), (16, 64)))
        if machine.has_warpgroups:
            # The factor that goes to registers may lie either way in memory.
            swapped = not problem.transpose_b
            for tall, wide in ((128, 128), (128, 64), (64, 128), (64, 64)):
                rows, cols = (wide, tall) if swapped else (tall, wide)
                yield Tiles(rows, cols, depth, threads=2 * tall, swapped=swapped, in_halves=True)
        return
    yield from few_rows(problem.m, 2 * depth if problem.k > 4 * depth else depth)
    sizes = [(64, 128), (128, 64), (64, 64), (64, 32)]
    if machine.has_warpgroups:
        sizes += [(128, 128), (128, 256), (128, 192), (128, 160), (64, 96)]
    else:
        # Each warp gets 64 by 64 results, and the stages are small enough for a second block.
        yield Tiles(128, 128, depth // 2, staged=True)
    is_deep = not problem.transpose_b and problem.k >= 4 * max(problem.m, problem.n)
    if machine.has_warpgroups and problem.in_bytes == 2 and is_deep and min(problem.m, problem.n) >= 384:
        # A weight's gradient has few tiles. One more shape helps them to fill their last wave.
        yield Tiles(192, 192, depth, threads=384)
    for rows, cols in sizes:
        deep = depth * (2 if rows + cols <= 128 and problem.k > 4 * depth else 1)
        yield Tiles(rows, cols, deep, threads=256 if rows == 128 else 128, staged=True)


def candidates(machine: Machine, problem: Problem) -> Iterator[Tiles]:
    for shape in with_shifts(machine, problem.m, _shapes(machine, problem)):
        blocks = problem.batches * ceil_div(problem.m, shape.rows) * ceil_div(problem.n, shape.cols)
        for splits in (1, 2, 4, 8, 16):
            if splits > 1 and (blocks * splits > 2 * machine.workers or problem.k < 4 * splits * shape.depth):
                break
            is_deep = machine.has_warpgroups and (problem.in_bytes <= 2 or shape.in_tf32)
            most_stages = _MOST_STAGES if is_deep else 4 if shape.depth * problem.in_bytes < ROW_BYTES else 3
            if tiles := fitted(machine, problem, shape._replace(splits=splits), most_stages):
                yield tiles


def _products_per_us(machine: Machine, problem: Problem, tiles: Tiles, waves: int) -> float:
    is_direct = problem.in_bytes <= 2 or tiles.in_tf32
    if is_direct and machine.has_warpgroups:
        return _TENSOR_BYTE_PRODUCTS_PER_US / problem.in_bytes
    peak = _HALVED_PRODUCTS_PER_US if tiles.in_halves else _FLOAT32_PRODUCTS_PER_US
    if is_direct:
        peak = _TENSOR_BYTE_PRODUCTS_PER_US / problem.in_bytes
    if tiles.threads * waves <= 128:  # Four warps cannot hide their own latencies.
        peak *= 0.55
    # Operands pass through registers here, which takes a larger share of a narrow tile's time.
    return peak / (1 + 16 / tiles.rows + 16 / tiles.cols)


def estimate_us(machine: Machine, problem: Problem, tiles: Tiles) -> float:
    m, n, k, in_bytes, out_bytes, _, batches = problem
    down, across = ceil_div(m, tiles.rows), ceil_div(n, tiles.cols)
    blocks = batches * down * across * tiles.splits
    waves, depth = ceil_div(blocks, machine.workers), align(ceil_div(k, tiles.splits), tiles.depth)
    loaded_rows: float = tiles.rows + tiles.cols
    if machine.has_warpgroups and (in_bytes <= 2 or tiles.in_halves or tiles.in_tf32):
        spare_rows, spare_cols = 0 if tiles.shifted else -m % tiles.rows, -n % tiles.cols
        padding = spare_rows / min(down, waves) + spare_cols / min(across, 2 * waves)
        loaded_rows += (_PADDING_COST - 1) * padding
    limits_us = (
        waves * tiles.rows * tiles.cols * depth / _products_per_us(machine, problem, tiles, waves),
        waves * loaded_rows * depth * in_bytes / _BLOCK_BYTES_PER_US,
        blocks * (min(tiles.rows, m) + tiles.cols) * depth * in_bytes / _CACHE_BYTES_PER_US,
        batches * ((m + n) * k * in_bytes + m * n * out_bytes) / _MEMORY_BYTES_PER_US,
    )
    total_us = sum(limit**_OVERLAP for limit in limits_us) ** (1 / _OVERLAP)
    # Only a whole staged tile leaves while the block goes on.
    store_cost = 1 if tiles.staged and not tiles.shifted else 4
    total_us += waves * tiles.rows * tiles.cols * store_cost / _RESULTS_PER_US
    if tiles.splits > 1:
        total_us += _SECOND_KERNEL_US + 8 * tiles.splits * batches * m * n / _PARTIAL_BYTES_PER_US
    return total_us


def gpu_sweep(machine: Machine, problem: Problem) -> Sweep:
    rows, vector = min(next_power_of_two(problem.m), 4), 16 // problem.in_bytes
    if problem.transpose_b:
        depth = _even_parts(problem.k, 256 * vector, _WARP * vector)
        return Sweep(rows, 2, depth, depth // vector)
    cols = 8 * vector
    enough = ceil_div(4 * machine.workers, problem.batches * ceil_div(problem.n, cols))
    splits = next_power_of_two(min(enough, problem.k // 512, 16))
    return Sweep(rows, cols, 64, 256, splits)


def _even_parts(extent: int, most: int, multiple: int) -> int:
    """The tile extent from `most / 2` to `most` that overhangs least; of equals the largest."""
    extent, sizes = max(extent, 1), range(most // multiple * multiple, most // 2 - 1, -multiple)
    return align(extent, multiple) if extent <= most else min(sizes, key=lambda size: align(extent, size))


def cpu_tiles(machine: Machine, problem: Problem) -> Tiles:
    # Matrix units take narrow operands 16 rows at a time.
    heights = [rows for rows in _CPU_ROWS if rows % 16 == 0 or problem.in_bytes > 2]
    rows = min(heights, key=lambda rows: ceil_div(problem.m, rows) * (rows + _CPU_PACKING_ROWS))
    # Few rows are bound by memory, which prefers long runs of B.
    cols, depth = (512, 64) if rows <= 64 and not problem.transpose_b else (320, 320)
    if problem.in_bytes == 4:  # A panel of B then stays in the first-level cache.
        depth = min(depth, 160)
    enough = ceil_div(machine.workers, problem.batches * ceil_div(problem.m, rows))
    cols = min(cols, max(align(ceil_div(problem.n, enough), 32), 64))
    return Tiles(rows, _even_parts(problem.n, cols, 32), _even_parts(problem.k, depth, 32))


def cube_tiles(machine: Machine, problem: Problem) -> Tiles:
    """Ascend's cube unit takes blocks of 16 by 16. The sums leave through a vector core's buffer."""
    assert machine.ascend
    side = next_power_of_two(math.isqrt(machine.ascend.shared_bytes_per_block // 16))
    rows, cols = (min(side, align(extent, 32)) for extent in (problem.m, problem.n))
    return Tiles(rows, cols, min(2 * ROW_BYTES // problem.in_bytes, align(max(problem.k, 1), 32)))


def _cpu_sweep(machine: Machine, problem: Problem) -> Sweep:
    rows = next_power_of_two(problem.m)
    if problem.transpose_b:
        return Sweep(min(rows, 4), 4, 16, terms=math.gcd(ceil_div(problem.k, 16), 8))
    most_cols = min(1024, align(ceil_div(problem.n, machine.workers), 32))
    return Sweep(rows, _even_parts(problem.n, most_cols, 32), 1, terms={1: 8, 8: 2}.get(rows, 4))


def deepest_sum(machine: Machine, in_bytes: int, schedule: Schedule) -> int:
    """The length of the summed axis up to which `schedule` is accurate without runs."""
    if isinstance(schedule, Sweep):
        return max(_LONGEST_CHAIN, _SHORT_CHAIN * schedule.depth) * schedule.splits
    adds_many = (machine.gpu or machine.ascend) and (in_bytes <= 2 or schedule.in_halves or schedule.in_tf32)
    return _LONGEST_CHAIN * (_TERMS_OF_A_TENSOR_CORE if adds_many else 1) * schedule.splits


def with_runs(machine: Machine, problem: Problem, schedule: Schedule) -> Schedule:
    if problem.k <= (deepest := deepest_sum(machine, problem.in_bytes, schedule)):
        return schedule
    if isinstance(schedule, Sweep):
        return schedule._replace(run=_SHORT_CHAIN // schedule.terms)
    terms = deepest // schedule.splits * _SHORT_CHAIN // _LONGEST_CHAIN
    return schedule._replace(run=terms // schedule.depth)


@functools.lru_cache(maxsize=4096)
def choose(machine: Machine, *sizes: int) -> Schedule:
    """The schedule for `Problem(*sizes)`."""
    problem = Problem(*sizes)  # type: ignore[arg-type]
    problem = problem._replace(m=max(problem.m, 1), n=max(problem.n, 1), batches=max(problem.batches, 1))
    accurate = functools.partial(with_runs, machine, problem)
    if machine.ascend:
        return accurate(cube_tiles(machine, problem))
    if not machine.is_gpu:
        is_few = problem.m <= (8 if problem.in_bytes > 2 else 4)
        return accurate((_cpu_sweep if is_few else cpu_tiles)(machine, problem))
    is_matvec = problem.m == 1 and problem.transpose_b and problem.k * problem.in_bytes >= 512
    if is_matvec or (problem.m <= 4 and problem.in_bytes > 2):
        return accurate(gpu_sweep(machine, problem))
    every: Iterable[Any] = map(accurate, candidates(machine, problem))
    # Runs triple the registers that the sums take.
    fitting = (tiles for tiles in every if not tiles.run or tiles.rows * tiles.cols <= 64 * tiles.threads)
    return min(fitting, key=functools.partial(estimate_us, machine, problem))
