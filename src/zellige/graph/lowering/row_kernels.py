"""The tile programs of operators that go through a row in order, which no formula can say."""

# mypy: disable-error-code="no-untyped-def, valid-type, index"

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import zellige.language as T
from zellige.graph import types
from zellige.templates.integers import next_power_of_two

_TILE_ELEMS, _WIDEST_SCAN, _THREADS = 512, 256, 128


@functools.cache
def scan(dtype: str, is_product: bool, longest: int) -> Any:
    width = min(next_power_of_two(max(longest, 4)), _WIDEST_SCAN)
    rows, length = T.dynamic("rows"), T.dynamic("length")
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
