"""The tile programs of operators that go in order, which no formula can say: scans, and sums of runs."""

# mypy: disable-error-code="no-untyped-def, valid-type, index"

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import zellige.language as T
from zellige import dtypes
from zellige.graph.types import is_float, widened
from zellige.templates.grids import launch
from zellige.templates.grouped import Routing, choose_by_expert, sum_by_expert
from zellige.templates.integers import align, next_power_of_two
from zellige.templates.machines import Machine
from zellige.templates.matmul import Factor
from zellige.templates.matmul_schedules import Problem, Schedule

_TILE_ELEMS, _WIDEST_SCAN, _THREADS = 512, 256, 128
_CHUNK, _WIDEST, _RUN = 64, 2048, 8


@functools.cache
def scan(dtype: str, is_product: bool, longest: int) -> Any:
    width = min(next_power_of_two(max(longest, 4)), _WIDEST_SCAN)
    rows, length = T.dynamic("rows"), T.dynamic("length")
    # A long row's total would lose each tile's low bits.
    height, total = _TILE_ELEMS // width, "float64" if is_float(dtype) else dtype
    # A part of a product may overflow where no prefix does.
    combine, within = ((lambda a, b: a * b), total) if is_product else ((lambda a, b: a + b), dtype)

    @T.prim_func
    def scan_rows(x: T.Tensor((rows, length), dtype), out: T.Tensor((rows, length), dtype)):
        with T.Kernel(T.ceildiv(rows, height), threads=_THREADS) as block:
            tile, carried = T.alloc_shared((height, width), within), T.alloc_shared((height,), total)
            T.fill(carried, int(is_product))
            for step in T.serial(T.ceildiv(length, width)):
                T.copy(x[block * height, step * width], tile)
                T.associative_scan(tile, combine, dim=1)
                for i, j in T.Parallel(height, width):
                    out[block * height + i, step * width + j] = combine(
                        T.cast(carried[i], within), tile[i, j]
                    )
                for i in T.Parallel(height):
                    carried[i] = combine(carried[i], T.cast(tile[i, width - 1], total))

    return scan_rows


@functools.cache
def combine_rows(dtype: str, combine: Callable[[Any, Any], Any] | None) -> Any:
    """One thread has each column, so rows that meet do so in their order. No `combine` adds atomically."""
    n, count, width = T.dynamic("n"), T.dynamic("count"), T.dynamic("width")

    @T.prim_func
    def combine_rows(
        x: T.Tensor((n, width), dtype), at: T.Tensor((count,), "int64"), new: T.Tensor((count, width), dtype)
    ):
        with T.Kernel(T.ceildiv(width if combine else count * width, _THREADS), threads=_THREADS) as block:
            for j in T.Parallel(_THREADS):
                place = block * _THREADS + j
                if combine is None:
                    if place < count * width:
                        T.atomic_add(x[at[place // width], place % width], new[place // width, place % width])
                elif place < width:
                    for i in T.serial(count):
                        x[at[i], place] = combine(x[at[i], place], new[i, place])

    return combine_rows


@functools.cache
def add_rows(dtype: str, width: int) -> Any:
    """A block takes all the rows of one place. Chunks of rows with one place are summed beforehand."""
    n, count, wide, cols = T.dynamic("n"), T.dynamic("count"), widened(dtype), min(align(width, 32), _WIDEST)
    across, threads, Rows = T.ceildiv(width, cols), align(cols // _RUN, 32), T.Tensor((count, width), dtype)
    Places, Order = T.Tensor((count,), "int32"), T.Tensor((count,), "int64")

    @T.prim_func
    def add_sorted_rows(x: T.Tensor((n, width), dtype), places: Places, order: Order, rows: Rows):
        chunks = T.alloc_global((count // _CHUNK + 1, width), wide)

        def add(sums: Any, source: Any, row: Any, part: Any) -> None:
            for j in T.Parallel(cols):
                sums[j] += T.cast(source[row, part * cols + j], wide)

        with T.Kernel(count // _CHUNK + 1, across, threads=threads) as (chunk, part):
            sums, first = T.alloc_fragment((cols,), wide), chunk * _CHUNK
            if first + _CHUNK <= count and places[first] == places[first + _CHUNK - 1]:
                T.clear(sums)
                for i in T.serial(_CHUNK):
                    add(sums, rows, order[first + i], part)
                T.copy(sums, chunks[chunk, part * cols])

        with T.Kernel(count, across, threads=threads) as (first, part):
            sums, place, i = T.alloc_fragment((cols,), wide), places[first], T.alloc_var("int32", first)
            if first == 0 or places[T.max(first - 1, 0)] != place:
                T.copy(x[place, part * cols], sums)
                while i < count and places[T.min(i, count - 1)] == place:
                    last = i + (_CHUNK - 1)
                    if i % _CHUNK == 0 and last < count and places[T.min(last, count - 1)] == place:
                        add(sums, chunks, i // _CHUNK, part)
                        i += _CHUNK
                    else:
                        add(sums, rows, order[i], part)
                        i += 1
                T.copy(sums, x[place, part * cols])

    return add_sorted_rows


@functools.lru_cache(maxsize=None, typed=True)
def _by_expert(schedule: Schedule, experts: int, k: int, n: int, dtype: str) -> Any:
    m, Ends, Out = T.dynamic("m"), T.Tensor((experts,), "int32"), T.Tensor((experts, k, n), dtype)

    @T.prim_func
    def grouped_sums(a: T.Tensor((m, k), dtype), b: T.Tensor((m, n), dtype), ends: Ends, out: Out):
        launch(*sum_by_expert(Factor(a, False), Factor(b, False), Routing(ends, 1, m), out, schedule))

    return grouped_sums


def grouped_sums(machine: Machine, m: int, experts: int, k: int, n: int, dtype: str) -> Any:
    size_bytes = int(dtypes.parse(dtype).bytes)
    schedule = choose_by_expert(machine, Problem(k, n, m, size_bytes, size_bytes, False, experts))
    return _by_expert(schedule, experts, k, n, dtype)
