"""The first elements of each row in order, and where they were. Equals keep their order, and NaN is greatest.

A network sorts tiles, which are then merged. A CPU has too few lanes for that, unless rows are short.
"""

# mypy: disable-error-code="no-untyped-def, valid-type, index"

from __future__ import annotations

import functools
import math
from typing import Any

import zellige.language as T
from zellige import dtypes
from zellige.templates.grids import Grid, launch
from zellige.templates.integers import ceil_div, next_power_of_two
from zellige.templates.machines import Machine

_TILE_ELEMS, _WIDEST_TILE, _THREADS, _MOST_MERGES = 512, 1024, 128, 4
_MOST_COMPARISONS = 2**14
"""About as many as a CPU does while it clears and sums the counts of a row's digits."""
_CHUNK, _DIGIT_BITS = 64, 8


def _in_tiles(x: Any, found: Any, descending: bool, width: int, kept: int) -> Grid:
    """The first `kept` of each `width` elements of a row."""
    (rows, length), (keys, order), kind = x.shape, found, dtypes.parse(x.dtype)
    height, tiles = max(_TILE_ELEMS // width, 1), T.ceildiv(length, width)
    # Padding ties at best, and equals keep their order, so it comes after every element.
    last = ((math.nan, -math.inf) if kind.is_float else (kind.highest, kind.lowest))[descending]

    @T.macro
    def body(block):
        top, number = block // tiles * height, block % tiles
        tile = T.alloc_fragment((height, width), x.dtype)
        best, places = (T.alloc_fragment((height, kept), each) for each in (x.dtype, "int32"))
        for i, j in T.Parallel(height, width):
            column = number * width + j
            tile[i, j] = T.if_then_else(column < length, x[top + i, column], T.cast(last, x.dtype))
        T.topk(tile, kept, best, places, largest=descending)
        for i, j in T.Parallel(height, kept):
            keys[top + i, number * kept + j] = best[i, j]
            order[top + i, number * kept + j] = T.int64(number) * width + places[i, j]

    return Grid((T.ceildiv(rows, height) * tiles,), _THREADS, body)


def _merged(old: Any, new: Any, descending: bool, kept: int, turn: int, turns: int) -> Grid:
    """One of `turns` grids that merge a row's sorted runs of `kept`, which share the doublings evenly.

    An element's new place is the number of elements that precede it, which bisection finds in each run.
    """
    (keys, order), (rows, length) = old, old[0].shape
    blocks = T.ceildiv(length, _THREADS)

    def precedes(a: Any, b: Any) -> Any:
        a, b = (b, a) if descending else (a, b)
        return (a < b) | ((b != b) & (a == a))

    @T.macro
    def body(block):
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
                new[0][row, place], new[1][row, place] = key, order[row, own]

    return Grid((rows * blocks,), _THREADS, body)


def _rank(value: Any, word: Any, descending: bool) -> Any:
    """A signed word that is less for what comes earlier."""
    rank = T.reinterpret(value, word)
    if value.dtype.is_float:
        size = rank & word.highest
        rank = T.Select(value != value, word.highest, T.Select(rank < 0, -size, size))
    elif not value.dtype.is_signed:
        rank ^= word.lowest
    return ~rank if descending else rank


def _by_digits(x: Any, keys: Any, order: Any, descending: bool, workers: int) -> Grid:
    """A radix sort. If few are wanted, it takes only what beats the last of those that it has sorted."""
    (rows, length), wanted, bits = x.shape, keys.shape[1], dtypes.parse(x.dtype).bits
    word, unsigned = T.dtype(f"int{bits}"), T.dtype(f"uint{bits}")
    blocks, room = T.min(rows, 4 * workers), T.min(length, 3 * wanted + _CHUNK)
    ranks, places = (T.alloc_global((blocks, 2, room + _CHUNK), each) for each in (word, T.int64))

    @T.macro
    def sort(block, side, held):
        low, high = T.alloc_var(word, word.highest), T.alloc_var(word, word.lowest)
        for i in T.serial(held):
            low, high = T.min(low, ranks[block, side[0], i]), T.max(high, ranks[block, side[0], i])
        starts = T.alloc_shared((1 << _DIGIT_BITS,), T.int64)
        for shift in T.serial(0, 64 - T.clz(T.uint64(T.cast(high - low, unsigned))), _DIGIT_BITS):
            old, total = side[0], T.alloc_var(T.int64, 0)
            T.clear(starts)
            for i in T.serial(held):
                starts[T.uint8(T.cast(ranks[block, old, i] - low, unsigned) >> shift)] += 1
            for digit in T.serial(1 << _DIGIT_BITS):
                starts[digit], total = total, total + starts[digit]
            for i in T.serial(held):
                rank = ranks[block, old, i]
                at = starts[digit := T.uint8(T.cast(rank - low, unsigned) >> shift)]
                ranks[block, 1 - old, at], places[block, 1 - old, at] = rank, places[block, old, i]
                starts[digit] = at + 1
            side[0] = 1 - old

    @T.macro
    def body(block):
        chunk, least, side = (T.alloc_shared((n,), t) for n, t in ((_CHUNK, word), (1, word), (1, T.int32)))
        side[0] = 0
        for row in T.serial(block, rows, blocks):
            held, bar = T.alloc_var(T.int64, 0), T.alloc_var(word, word.highest)
            for first in T.serial(0, length, _CHUNK):
                for j in T.Parallel(_CHUNK):
                    chunk[j] = _rank(x[row, first + j], word, descending)
                T.reduce_min(chunk, least, dim=0)
                if least[0] < bar or held < wanted:
                    for j in T.serial(T.min(length - first, _CHUNK)):
                        ranks[block, side[0], held], places[block, side[0], held] = chunk[j], first + j
                        held += T.int64((chunk[j] < bar) | (held < wanted))
                if held > room or first + _CHUNK >= length:
                    sort(block, side, held)
                    held, bar = wanted, ranks[block, side[0], wanted - 1]
            for i in T.serial(wanted):
                keys[row, i], order[row, i] = x[row, places[block, side[0], i]], places[block, side[0], i]

    return Grid((blocks,), 1, body)


@functools.cache
def sort_rows(machine: Machine, _: int, dtype: str, descending: bool, longest: int, most: int | None) -> Any:
    rows, length, count = T.dynamic("rows"), T.dynamic("length"), T.dynamic("count")
    width = min(next_power_of_two(max(longest, 4)), _WIDEST_TILE)
    kept, tiles = min(most or width, width), ceil_div(longest, width)
    is_short = tiles <= 1 and width * kept.bit_length() ** 2 <= _MOST_COMPARISONS

    @T.prim_func
    def sort_rows(
        x: T.Tensor((rows, length), dtype),
        keys: T.Tensor((rows, count), dtype),
        order: T.Tensor((rows, count), "int64"),
    ):
        if not (machine.is_gpu or machine.ascend or is_short):
            launch(_by_digits(x, keys, order, descending, machine.workers))
            return
        # Merging four runs at a time searches little more than two at a time, in half the launches.
        turns = min((max(tiles - 1, 0).bit_length() + 1) // 2, _MOST_MERGES)
        shape = rows, T.ceildiv(length, width) * kept
        spare = [[T.alloc_global(shape, each) for each in (dtype, "int64")] for _ in range(min(turns, 2))]
        stages = [*(spare[turn % 2] for turn in range(turns)), (keys, order)]
        launch(_in_tiles(x, stages[0], descending, width, kept))
        launch(*(_merged(stages[n], stages[n + 1], descending, kept, n, turns) for n in range(turns)))

    return sort_rows
