"""The tile programs of operators that go through a row in order, which no formula can say."""

# mypy: disable-error-code="no-untyped-def, valid-type"

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import zellige.language as T
from zellige.graph import types
from zellige.templates.integers import next_power_of_two

_TILE_ELEMS, _WIDEST_TILE, _THREADS = 512, 256, 128


def _width(longest: int) -> int:
    return min(next_power_of_two(max(longest, 4)), _WIDEST_TILE)


@functools.cache
def scan(dtype: str, is_product: bool, longest: int) -> Any:
    width, rows, length = _width(longest), T.dynamic("rows"), T.dynamic("length")
    # A long row's total would lose each tile's low bits.
    height, total = _TILE_ELEMS // width, "float64" if types.is_float(dtype) else dtype

    def running_sums(x: T.Tensor((rows, length), dtype), out: T.Tensor((rows, length), dtype)):
        with T.Kernel(T.ceildiv(rows, height), threads=_THREADS) as block:
            tile, carried = T.alloc_shared((height, width), dtype), T.alloc_shared((height,), total)
            T.clear(carried)
            for step in T.serial(T.ceildiv(length, width)):
                T.copy(x[block * height, step * width], tile)
                T.cumsum(tile, dim=1)
                for i, j in T.Parallel(height, width):
                    out[block * height + i, step * width + j] = T.cast(carried[i], dtype) + tile[i, j]
                for i in T.Parallel(height):
                    carried[i] += T.cast(tile[i, width - 1], total)

    def running_products(x: T.Tensor((rows, length), dtype), out: T.Tensor((rows, length), dtype)):
        with T.Kernel(T.ceildiv(rows, _THREADS), threads=_THREADS) as block:
            carried = T.alloc_fragment((_THREADS,), total)
            T.fill(carried, 1)
            for column in T.serial(length):
                for i in T.Parallel(_THREADS):
                    carried[i] *= T.cast(x[block * _THREADS + i, column], total)
                    out[block * _THREADS + i, column] = carried[i]

    return T.prim_func(running_products if is_product else running_sums)


@functools.cache
def combine_rows(dtype: str, combine: Callable[[Any, Any], Any]) -> Any:
    """One thread has each column, so rows that meet do so in their order."""
    n, count, width = T.dynamic("n"), T.dynamic("count"), T.dynamic("width")

    @T.prim_func
    def combine_rows(
        x: T.Tensor((n, width), dtype), at: T.Tensor((count,), "int64"), new: T.Tensor((count, width), dtype)
    ):
        with T.Kernel(T.ceildiv(width, _THREADS), threads=_THREADS) as block:
            for j in T.Parallel(_THREADS):
                if (column := block * _THREADS + j) < width:
                    for i in T.serial(count):
                        x[at[i], column] = combine(x[at[i], column], new[i, column])

    return combine_rows


@functools.cache
def sort(dtype: str, descending: bool, longest: int) -> Any:
    """A bitonic network whose exchanges all point one way, so that places past the end never move."""
    width, shape = _width(longest), (T.dynamic("rows"), length := T.dynamic("length"))

    def is_less(a: Any, b: Any) -> Any:
        return (a < b) | ((b != b) & (a == a))

    @T.macro
    def exchange(keys: Any, order: Any, row: Any, low: Any, high: Any) -> None:
        if high < length:
            a, b, first, second = keys[row, low], keys[row, high], order[row, low], order[row, high]
            early, late = (b, a) if descending else (a, b)
            if is_less(late, early) | (T.Not(is_less(early, late)) & (second < first)):
                keys[row, low], keys[row, high], order[row, low], order[row, high] = b, a, second, first

    @T.prim_func
    def sort_rows(x: T.Tensor(shape, dtype), keys: T.Tensor(shape, dtype), order: T.Tensor(shape, "int64")):
        with T.Kernel(shape[0], threads=max(width, 32)) as row:
            for step in T.serial(T.ceildiv(length, width)):
                for j in T.Parallel(width):
                    keys[row, step * width + j] = x[row, step * width + j]
                    order[row, step * width + j] = step * width + j
            for level in T.serial(32 - T.clz(T.int32(T.max(length - 1, 0)))):
                for stage in T.serial(level + 1):
                    T.sync_threads()
                    gap = T.int64(1) << (level - stage)
                    for step in T.serial(T.ceildiv(length + gap, 2 * width)):
                        for j in T.Parallel(width):
                            low = T.int64(step * width + j) + (T.int64(step * width + j) & -gap)
                            exchange(keys, order, row, low, low ^ T.Select(stage == 0, 2 * gap - 1, gap))

    return sort_rows
