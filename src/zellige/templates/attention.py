"""Attention as grids.

A block keeps, for each query, the greatest score so far, the sum of the weights and the weighted sum
of the values, and rescales both sums when the greatest score grows. A query that sees no key gives zeros.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import zellige.language as T
from zellige.templates.attention_schedules import Tiles, padded
from zellige.templates.grids import Grid

Bias = Callable[[Any, Any, Any, Any], Any]
"""`(batch, head, query, key) -> float32`, added to the scaled score. It may be asked past the edges."""

_LOG2_E = math.log2(math.e)
_MOST_SPLITS = 32
_COARSE = 2.0**24
"""From here on, neighbouring float32 numbers are more than 1 apart."""


class Heads(NamedTuple):
    """A tensor with the axes (batch, head, position, channel), of which the middle two may be swapped."""

    buffer: Any
    positions_first: bool

    def at(self, batch: Any, head: Any, position: Any, channel: Any) -> tuple[Any, ...]:
        return (batch, position, head, channel) if self.positions_first else (batch, head, position, channel)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.at(*self.buffer.shape)

    def rows(self, batch: Any, head: Any, first: Any, tile: Any) -> Any:
        """The region that fills `tile`."""
        height, width = tile.shape
        return self.buffer[self.at(batch, head, slice(first, first + height), slice(0, width))]


class _Rows(NamedTuple):
    """Which queries a block's rows are. `pack` neighbouring rows hold one position of as many heads."""

    batch: Any
    first_head: Any
    first_row: Any
    pack: int

    def head(self, row: Any) -> Any:
        return self.first_head + (self.first_row + row) % self.pack

    def position(self, row: Any) -> Any:
        return (self.first_row + row) // self.pack


def _finite(peak: Any) -> Any:
    """What to subtract from the scores. Before the first visible key, anything finite will do."""
    return T.Select(peak == -T.infinity(T.float32), 0.0, peak)


def _row_factor(base: Any, factor: float) -> Any:
    """The `f` of `exp2(score * f - base * f)`, which is one fused instruction for each score.

    The rounding error of `base * f` scales all of a row's weights, and overflows once scores are coarse.
    A power of two has no such error, and changes the weights about as much as those scores' own rounding.
    """
    return T.Select(T.abs(base) * factor < _COARSE, factor, 2.0 ** math.floor(math.log2(factor)))


def _reciprocal(total: Any, empty: Any) -> Any:
    return T.Select(total == 0, empty, 1 / total)


def _combine(partials: Any, peaks: Any, totals: Any, out: Heads, factor: float, empty: Any) -> Grid:
    """Merge the sums of the splits, each of which is relative to its own greatest score."""
    batches, heads, queries, splits, size = partials.shape

    @T.macro
    def body(position: Any, head: Any, batch: Any) -> None:
        weights, shares = (T.alloc_fragment((_MOST_SPLITS,), T.float32) for _ in range(2))
        peak, total = (T.alloc_fragment((1,), T.float32) for _ in range(2))
        terms = T.alloc_fragment((_MOST_SPLITS, size), T.float32)
        result = T.alloc_fragment((size,), T.float32)
        T.copy(partials[batch, head, position, 0, 0], terms)
        for s in T.Parallel(_MOST_SPLITS):
            weights[s] = peaks[batch, head, position, s] if s < splits else -T.infinity(T.float32)
            shares[s] = totals[batch, head, position, s]
        T.reduce_max(weights, peak, dim=0)
        for s in T.Parallel(_MOST_SPLITS):
            weights[s] = T.exp2((weights[s] - _finite(peak[0])) * factor)
            shares[s] *= weights[s]
        T.reduce_sum(shares, total, dim=0)
        for s, j in T.Parallel(_MOST_SPLITS, size):
            terms[s, j] *= weights[s]
        T.reduce_sum(terms, result, dim=0)
        for j in T.Parallel(size):
            out.buffer[out.at(batch, head, position, j)] = result[j] * _reciprocal(total[0], empty)

    return Grid((queries, heads, batches), 128, body)


@T.macro
def _add_in_runs(add: Any, first: Any, steps: Any, run: int, sums: tuple[Any, ...], factor: float) -> None:
    """After each run the sums move to float64 ones, which are relative to the greatest score then."""
    acc, total, peak = sums
    wide_acc, wide_total = (T.alloc_fragment(each.shape, T.float64) for each in (acc, total))
    old_peak, decay = (T.alloc_fragment(peak.shape, T.float32) for _ in range(2))
    T.clear(wide_acc)
    T.clear(wide_total)
    for number in T.serial(T.ceildiv(steps, run)):
        T.copy(peak, old_peak)
        add(first + number * run, T.min(run, steps - number * run))
        for i in T.Parallel(*peak.shape):
            decay[i] = T.exp2((old_peak[i] - _finite(peak[i])) * factor)
            wide_total[i] = wide_total[i] * T.float64(decay[i]) + T.float64(total[i])
            total[i] = 0
        for i, j in T.Parallel(*acc.shape):
            wide_acc[i, j] = wide_acc[i, j] * T.float64(decay[i]) + T.float64(acc[i, j])
            acc[i, j] = 0
    T.copy(wide_acc, acc)
    T.copy(wide_total, total)


def attend(
    query: Any,
    key: Any,
    value: Any,
    result: Any,
    tiles: Tiles,
    *,
    scale: float,
    diagonal: Any = None,
    bias: Bias | None = None,
    positions_first: bool = False,
    masked_is_nan: bool = False,
) -> list[Grid]:
    """The grids that, run in order with fast maths on, give `result = softmax(scale · q kᵀ + bias) v`.

    Head counts and sizes are constants. With `diagonal`, query `i` sees the keys up to `i + diagonal`.
    With `masked_is_nan`, a query whose keys are all hidden gives NaN, as a softmax does.
    """
    q, k, v, out = (Heads(tensor, positions_first) for tensor in (query, key, value, result))
    empty = T.Select(k.shape[2] > 0, T.float32(math.nan), 0.0) if masked_is_nan else 0.0
    (batches, heads, queries, size), (_, key_heads, keys, value_size) = q.shape, v.shape
    rows, span, dtype, group = tiles.rows, tiles.keys, q.buffer.dtype, heads // key_heads
    pack = group if tiles.packed else 1
    row_tiles, splits = T.ceildiv(queries * pack, rows), 1
    # A positive scale keeps the order of the scores, so it can wait for the exponential's own factor.
    scales_early = bias is not None or scale <= 0
    factor = _LOG2_E if scales_early else _LOG2_E * scale
    # A bias may be so large that only the difference can be multiplied; float32 asks for that accuracy too.
    subtracts_first = scales_early or dtype.bits > 16
    by_rows, masked = T.GemmWarpPolicy.FullRow, -T.infinity(T.float32)
    if tiles.workers:
        wanted = T.min(tiles.workers // T.max(batches * (heads // pack), 1), T.ceildiv(keys, span))
        splits = T.max(T.min(wanted, _MOST_SPLITS), 1)
        partials = T.alloc_global((batches, heads, queries, splits, value_size), T.float32)
        peaks, totals = (T.alloc_global((batches, heads, queries, splits), T.float32) for _ in range(2))

    @T.macro
    def body(part: Any, head: Any, batch: Any) -> None:
        # The last queries see the most keys, so they start first.
        mine = _Rows(batch, head * pack, T.max(row_tiles - 1 - part // splits, 0) * rows, pack)
        split, key_head = part % splits, head * pack // group
        q_tile = T.alloc_shared((rows, padded(size)), dtype)
        k_tile = T.alloc_shared((span, padded(size)), dtype)
        v_tile = T.alloc_shared((span, padded(value_size)), dtype)
        scores = T.alloc_fragment((rows, span), T.float32)
        weights = T.alloc_fragment((rows, span), dtype)
        acc = T.alloc_fragment((rows, padded(value_size)), T.float32)
        peak, base, decay, total, partial = (T.alloc_fragment((rows,), T.float32) for _ in range(5))

        seen_by_any, seen_by_all = keys, keys
        if diagonal is not None:
            seen_by_any = T.max(T.min(keys, mine.position(rows - 1) + diagonal + 1), 0)
            seen_by_all = T.min(keys, mine.position(0) + diagonal + 1)
        steps = T.ceildiv(seen_by_any, span)
        first_step = steps * split // splits

        if tiles.packed:
            for i, j in T.Parallel(*q_tile.shape):
                q_tile[i, j] = q.buffer[q.at(batch, mine.head(i), mine.position(i), j)]
        else:
            T.copy(q.rows(batch, head, mine.first_row, q_tile), q_tile)
        T.clear(acc)
        T.clear(total)
        T.fill(peak, masked)

        @T.macro
        def add(first: Any, count: Any) -> None:
            for step in T.Pipelined(count, num_stages=tiles.stages):
                key0 = (first + step) * span
                T.copy(k.rows(batch, key_head, key0, k_tile), k_tile)
                T.gemm(q_tile, k_tile, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                if scales_early:
                    for i, j in T.Parallel(rows, span):
                        scaled = scores[i, j] * scale
                        scores[i, j] = (
                            scaled
                            if bias is None
                            else scaled + bias(batch, mine.head(i), mine.position(i), key0 + j)
                        )
                if key0 + span > seen_by_all:
                    for i, j in T.Parallel(rows, span):
                        seen = keys if diagonal is None else T.min(keys, mine.position(i) + diagonal + 1)
                        scores[i, j] = T.Select(j < T.max(T.min(seen - key0, span), 0), scores[i, j], masked)
                T.copy(peak, decay)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(rows):
                    base[i] = _finite(peak[i])
                    decay[i] = T.exp2((decay[i] - base[i]) * factor)
                for i, j in T.Parallel(rows, span):
                    if subtracts_first:
                        scores[i, j] = T.exp2((scores[i, j] - base[i]) * factor)
                    else:
                        own = _row_factor(base[i], factor)
                        scores[i, j] = T.exp2(scores[i, j] * own - base[i] * own)
                T.reduce_sum(scores, partial, dim=1)
                for i in T.Parallel(rows):
                    total[i] = total[i] * decay[i] + partial[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(*acc.shape):
                    acc[i, j] *= decay[i]
                T.copy(v.rows(batch, key_head, key0, v_tile), v_tile)
                T.gemm(weights, v_tile, acc, policy=by_rows)

        own_steps = steps * (split + 1) // splits - first_step
        if tiles.run:
            _add_in_runs(add, first_step, own_steps, tiles.run, (acc, total, peak), factor)
        else:
            add(first_step, own_steps)

        if tiles.workers:
            for i, j in T.Parallel(*acc.shape):
                partials[batch, mine.head(i), mine.position(i), split, j] = acc[i, j]
            for i in T.Parallel(rows):
                peaks[batch, mine.head(i), mine.position(i), split] = peak[i]
                totals[batch, mine.head(i), mine.position(i), split] = total[i]
        else:
            _normalise_and_store(acc, total, out, mine, empty)

    grid = Grid((row_tiles * splits, heads // pack, batches), tiles.threads, body)
    return [grid, _combine(partials, peaks, totals, out, factor, empty)] if tiles.workers else [grid]


@T.macro
def _normalise_and_store(acc: Any, total: Any, out: Heads, mine: _Rows, empty: Any) -> None:
    for i in T.Parallel(acc.shape[0]):
        total[i] = _reciprocal(total[i], empty)
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] *= total[i]
    if mine.pack > 1:
        for i, j in T.Parallel(*acc.shape):
            out.buffer[out.at(mine.batch, mine.head(i), mine.position(i), j)] = acc[i, j]
    else:
        out_tile = T.alloc_shared(acc.shape, out.buffer.dtype)
        T.copy(acc, out_tile)
        T.copy(out_tile, out.rows(mine.batch, mine.first_head, mine.first_row, out_tile))
