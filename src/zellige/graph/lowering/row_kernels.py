"""The tile programs of operators that go through a row in order, which no formula can say."""

# mypy: disable-error-code="no-untyped-def, valid-type, index"

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import zellige.language as T
from zellige import dtypes
from zellige.graph import types
from zellige.templates.integers import next_power_of_two

_TILE_ELEMS, _WIDEST_SCAN, _WIDEST_SORT, _THREADS = 512, 256, 1024, 128


def _width(longest: int, widest: int) -> int:
    return min(next_power_of_two(max(longest, 4)), widest)


def sort_width(longest: int) -> int:
    return _width(longest, _WIDEST_SORT)


@functools.cache
def scan(dtype: str, is_product: bool, longest: int) -> Any:
    width, rows, length = _width(longest, _WIDEST_SCAN), T.dynamic("rows"), T.dynamic("length")
    # A long row's total would lose each tile's low bits.
    height, total = _TILE_ELEMS // width, "float64" if types.is_float(dtype) else dtype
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
def sort_tiles(dtype: str, descending: bool, width: int, kept: int) -> Any:
    """The first `kept` of each `width` elements of a row, in order, and where they were."""
    rows, length, tiles = T.dynamic("rows"), T.dynamic("length"), T.dynamic("tiles")
    height, kind, shape = max(_TILE_ELEMS // width, 1), dtypes.parse(dtype), (rows, tiles, kept)
    # Padding ties at best, and equals keep their order, so it comes after every element.
    last = ((math.nan, -math.inf) if kind.is_float else (kind.highest, kind.lowest))[descending]

    @T.prim_func
    def sort_tiles(
        x: T.Tensor((rows, length), dtype), keys: T.Tensor(shape, dtype), order: T.Tensor(shape, "int64")
    ):
        with T.Kernel(T.ceildiv(rows, height) * tiles, threads=_THREADS) as block:
            top, number = block // tiles * height, block % tiles
            tile = T.alloc_fragment((height, width), dtype)
            best, places = (T.alloc_fragment((height, kept), each) for each in (dtype, "int32"))
            for i, j in T.Parallel(height, width):
                column = number * width + j
                tile[i, j] = T.if_then_else(column < length, x[top + i, column], T.cast(last, dtype))
            T.topk(tile, kept, best, places, largest=descending)
            for i, j in T.Parallel(height, kept):
                keys[top + i, number, j] = best[i, j]
                order[top + i, number, j] = T.int64(number) * width + places[i, j]

    return sort_tiles


@functools.cache
def merge(dtype: str, descending: bool, kept: int, turn: int, turns: int) -> Any:
    """One of `turns` kernels that merge a row's sorted runs of `kept`, which share the doublings evenly.

    An element's new place is the number of elements that precede it, which bisection finds in each run.
    """
    shape = rows, length = T.dynamic("rows"), T.dynamic("length")
    Keys, Order = T.Tensor(shape, dtype), T.Tensor(shape, "int64")

    def precedes(a: Any, b: Any) -> Any:
        a, b = (b, a) if descending else (a, b)
        return (a < b) | ((b != b) & (a == a))

    @T.prim_func
    def merge_runs(keys: Keys, order: Order, new_keys: Keys, new_order: Order):
        blocks = T.ceildiv(length, _THREADS)
        with T.Kernel(rows * blocks, threads=_THREADS) as block:
            row, doublings = block // blocks, 32 - T.clz(T.int32(length // kept - 1))
            before, after = doublings * turn // turns, doublings * (turn + 1) // turns
            run, merged = T.int64(kept) << before, T.int64(kept) << after
            for j in T.Parallel(_THREADS):
                if (own := T.int64(block % blocks) * _THREADS + j) < length:
                    key, first = keys[row, own], own // merged * merged
                    place = T.alloc_var("int64", first)
                    for other in T.serial(1 << (after - before)):
                        start, count = first + other * run, T.alloc_var("int64", 0)
                        for bit in T.serial(steps := before + kept.bit_length()):
                            more = count + (T.int64(1) << (steps - 1 - bit))
                            rival = keys[row, T.min(at := start + more - 1, length - 1)]
                            is_ahead = T.Select(at < own, T.Not(precedes(key, rival)), precedes(rival, key))
                            count = T.Select((more <= run) & (at < length) & is_ahead, more, count)
                        place += count
                    new_keys[row, place], new_order[row, place] = key, order[row, own]

    return merge_runs
