"""Attention as grids.

A block keeps, for each query, the greatest score so far, the sum of the weights and the weighted sum
of the values, and rescales both sums when the greatest score grows. A query that sees no key gives zeros.
Each query's weights are divided by 2 to the power of its `spare`, which keeps their sum just below 1. So the
other sum stays as large as the values: it neither overflows nor sinks among the subnormal numbers.
A CPU would flush the products of such weights with tiny values to zero, so it tries larger ones first.
`scoring` says which keys it sees, and `sequences` where they lie.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import zellige.language as T
from zellige.templates.attention_schedules import LARGEST_HEAD, MOST_SPLITS, Tiles, padded
from zellige.templates.grids import Grid, side_by_side
from zellige.templates.integers import ceil_div
from zellige.templates.scoring import Scoring, Survey
from zellige.templates.sequences import Batch, Heads, Packed, Paged, Sequence, costliest_first

LOG2_E = math.log2(math.e)
_MOST_MERGED_TERMS = 32 * 256
_SHARING_BLOCKS = 4
_LARGE_EXPONENT = 2.0**10
"""Below this, the rounding of `peak * factor` changes a weight by less than a 16-bit float would show."""
_LIFT = 32.0
"""With weights up to 2 to this power, only negligible products with a normal number are subnormal."""


class _Rows(NamedTuple):
    """Which queries a block's rows are. `pack` neighbouring rows hold one position of as many heads."""

    first_head: Any
    first_row: Any
    pack: int

    def head(self, row: Any) -> Any:
        return self.first_head + (self.first_row + row) % self.pack

    def position(self, row: Any) -> Any:
        return (self.first_row + row) // self.pack


class _Share(NamedTuple):
    """A block's work: a tile of rows, through one of the `splits` of its keys, whose sums go to `slot`."""

    number: Any
    head: Any
    tile: Any
    split: Any = 0
    splits: Any = 1
    slot: Any = 0


class _Division(NamedTuple):
    """The blocks, with the grids that plan them. Each split fills one of the `slots`."""

    plans: list[Grid]
    extents: tuple[Any, ...]
    share: Callable[..., _Share]
    slots: tuple[Any, Any] = (0, 0)
    """How many rows of slots there are, and their length."""
    slots_of: Callable[[Any], tuple[Any, Any, Any]] = lambda number: (0, 0, 0)
    """A sequence's row, its first slot and their count."""


def _steps(scoring: Scoring, sequence: Sequence, mine: _Rows, tiles: Tiles) -> tuple[Any, Any]:
    """The first step at which a key is in reach of these rows, and the number of such steps."""
    end = T.max(scoring.end(sequence, mine.position(tiles.rows - 1)), 0)
    first = T.min(scoring.start(sequence, mine.position(0)), end) // tiles.keys
    return first, T.Select(sequence.attends, T.max(T.ceildiv(end, tiles.keys) - first, 0), 0)


def _divide(sequences: Batch, scoring: Scoring, tiles: Tiles, heads: int, group: int) -> _Division:
    """The last queries see the most keys, so they start first."""
    pack = group if tiles.packed else 1
    heads //= pack
    count, span, row_tiles = sequences.count, tiles.keys, T.ceildiv(sequences.queries * pack, tiles.rows)
    if isinstance(sequences, Packed):
        assert not tiles.workers, "packed sequences are not split"
        parts = sequences.tiles("queries", tiles.rows, pack)

        def cost(number: Any, tile: Any) -> Any:
            """It is coarse enough that a few blocks which read the same keys run together."""
            steps = _steps(scoring, sequences.at(number), _Rows(0, tile * tiles.rows, pack), tiles)[1]
            return T.ceildiv(steps, max(_SHARING_BLOCKS * pack // group, 1))

        def tile_of(head: Any, place: Any) -> _Share:
            number, tile = locate(place)
            return _Share(number, head, tile)

        ordering, locate = costliest_first(parts, cost)
        return _Division([*parts.grids, ordering], (heads, parts.most), tile_of)

    plans = [sequences.checks(lambda s: scoring.start(s, 0))] if isinstance(sequences, Paged) else []
    wanted = tiles.workers // T.max(heads * row_tiles, 1)
    if isinstance(sequences, Paged) and tiles.is_planned:
        parts = sequences.splits(lambda s: T.ceildiv(s.keys.length - scoring.start(s, 0), span), wanted)

        def split_of(tile: Any, head: Any, slot: Any) -> _Share:
            number, split = parts.locate(slot)
            return _Share(number, head, tile, split, T.clamp(parts.span_of(number)[1], 1, MOST_SPLITS), slot)

        extents, plan = (row_tiles, heads, parts.most), side_by_side(*parts.grids, *plans)
        return _Division([plan], extents, split_of, (1, parts.most), lambda n: (0, *parts.span_of(n)))

    splits = 1
    if tiles.workers:
        splits = T.clamp(T.min(wanted // T.max(count, 1), T.ceildiv(sequences.keys, span)), 1, tiles.merged)

    def share(part: Any, head: Any, batch: Any) -> _Share:
        tile, split = T.max(row_tiles - 1 - part // splits, 0), part % splits
        return _Share(batch, head, tile, split, splits, split)

    extents = row_tiles * splits, heads, count
    return _Division(plans, extents, share, (count, splits), lambda number: (number, 0, splits))


class _Turned(NamedTuple):
    """A fragment that holds the transpose of the tile that it stands for."""

    held: Any
    shape: tuple[int, int]

    def __getitem__(self, at: Any) -> Any:
        return self.held[at[::-1]]

    def __setitem__(self, at: Any, value: Any) -> None:
        self.held[at[::-1]] = value


def _finite(peak: Any) -> Any:
    """What to subtract from the scores. Before the first visible key, anything finite will do."""
    return T.Select(peak == -T.infinity(T.float32), 0.0, peak)


def _ratio(part: Any, whole: Any) -> Any:
    return T.Select(whole == 0, 0.0, part / whole)


def _next_spare(so_far: Any, most_added: Any) -> Any:
    """From the logarithms of two sums, a spare that leaves them 15 and 1 sixteenths at most.

    It is a whole number, so that the greatest weight is exact.
    """
    return T.ceil(T.max(T.max(so_far + 0.11, most_added + 4), 0.0))


class _Results(NamedTuple):
    """What becomes of a query's sums. Its scores times `factor` are exponents of 2."""

    out: Heads
    lse: Any
    remainder: Any
    gain: Callable[[Any], Any] | None
    factor: float
    empty: Any

    def multiplier(self, total: Any, head: Any) -> Any:
        reciprocal = T.Select(total == 0, self.empty, 1 / total)
        return reciprocal * self.gain(head) if self.gain else reciprocal

    @T.macro
    def store_lse(self, at: tuple[Any, ...], peak: Any, total: Any) -> None:
        if self.lse is not None:
            base = T.ieee_mul(_finite(peak), self.factor / LOG2_E)
            rest = T.log(total)
            self.lse[at] = base + rest
            if self.remainder is not None:
                self.remainder[at] = T.Select(total == 0, 0.0, rest - ((base + rest) - base))


def _combine(sums: tuple[Any, Any, Any], results: _Results, division: _Division, tiles: Tiles) -> Grid:
    """Merge the means of the splits. The total of each is relative to its own greatest score."""
    (batches, heads, queries, size), out, height = results.out.shape, results.out, tiles.merged
    (partials, peaks, totals), width = sums, min(size, _MOST_MERGED_TERMS // height)
    pieces = ceil_div(size, width)

    @T.macro
    def body(position: Any, head: Any, batch: Any) -> None:
        weights, shares = (T.alloc_fragment((height,), T.float32) for _ in range(2))
        peak, total = (T.alloc_fragment((1,), T.float32) for _ in range(2))
        terms = T.alloc_fragment((height, width), T.float32)
        result = T.alloc_fragment((width,), T.float32)
        row, first, splits = division.slots_of(batch)
        query, column = position // pieces, position % pieces * width
        T.fill(peak, -T.infinity(T.float32))
        T.clear(total)
        T.clear(result)
        for done in T.serial(0, splits if tiles.is_planned else 1, height):
            T.copy(partials[row, head, query, first + done, column], terms)
            for s in T.Parallel(height):
                at = row, head, query, first + done + s
                weights[s] = T.Select(done + s < splits, peaks[at], -T.infinity(T.float32))
                shares[s] = totals[at]
            earlier = peak[0]
            T.reduce_max(weights, peak, dim=0, clear=False)
            kept = total[0] * T.exp2((earlier - _finite(peak[0])) * results.factor)
            for s in T.Parallel(height):
                weight = T.exp2((weights[s] - _finite(peak[0])) * results.factor)
                shares[s] = T.Select(done + s < splits, shares[s] * weight, 0.0)
            total[0] = kept
            T.reduce_sum(shares, total, dim=0, clear=False)
            for s, j in T.Parallel(height, width):
                terms[s, j] = T.Select(done + s < splits, terms[s, j] * _ratio(shares[s], total[0]), 0.0)
            for j in T.Parallel(width):
                result[j] *= _ratio(kept, total[0])
            T.reduce_sum(terms, result, dim=0, clear=False)
        for j in T.Parallel(width):
            at = out.at(batch, head, query, column + j)
            out.buffer[at] = result[j] * results.multiplier(T.float32(total[0] != 0), head)
        if results.lse is not None and column == 0:
            results.store_lse(out.at(batch, head, query), peak[0], total[0])

    return Grid((queries * pieces, heads, batches), 128 if height * width > 512 else 32, body)


@T.macro
def _add_in_runs(add: Any, first: Any, steps: Any, run: int, sums: tuple[Any, ...], factor: float) -> None:
    """After each run the sums move to float64 ones, which are relative to the greatest score then."""
    acc, total, peak, spare = sums
    wide_acc, wide_total = (T.alloc_fragment(each.shape, T.float64) for each in (acc, total))
    old_peak, decay, unit = (T.alloc_fragment(peak.shape, T.float32) for _ in range(3))
    T.clear(wide_acc)
    T.clear(wide_total)
    for number in T.serial(T.ceildiv(steps, run)):
        T.copy(peak, old_peak)
        add(first + number * run, T.min(run, steps - number * run))
        for i in T.Parallel(*peak.shape):
            decay[i], unit[i] = T.exp2((old_peak[i] - _finite(peak[i])) * factor), T.exp2(spare[i])
            wide_total[i] = wide_total[i] * T.float64(decay[i]) + T.float64(total[i] * unit[i])
            total[i] = 0
        for i, j in T.Parallel(*acc.shape):
            wide_acc[i, j] = wide_acc[i, j] * T.float64(decay[i]) + T.float64(acc[i, j]) * T.float64(unit[i])
            acc[i, j] = 0
    for i in T.Parallel(*peak.shape):
        spare[i] = _next_spare(T.log2(T.float32(wide_total[i])), 0.0)
        unit[i] = T.exp2(-spare[i])
        total[i] = T.float32(wide_total[i]) * unit[i]
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] = wide_acc[i, j] * T.float64(unit[i])


@T.macro
def _add_in_range(add_all: Any, spares: tuple[Any, Any], acc: Any, divisor: Any) -> None:
    """`acc / divisor` gets the means. Those that overflow with the first spare are added with the second."""
    means, columns, whole = (T.alloc_fragment(shape, T.float32) for shape in (acc.shape, acc.shape[1:], (1,)))
    for attempt in T.serial(2):
        add_all(T.Select(attempt == 0, *spares))
        T.reduce_sum(acc, columns, dim=0)
        T.reduce_sum(columns, whole, dim=0)
        if attempt == 0 and T.isfinite(whole[0]):
            break
        for i, j in T.Parallel(*acc.shape):
            if attempt == 0 or not T.isfinite(means[i, j]):
                means[i, j] = _ratio(acc[i, j], divisor[i])
            acc[i, j] = means[i, j]
        for i in T.Parallel(*divisor.shape):
            divisor[i] = divisor[i] != 0


def attend(
    query: Any,
    key: Any,
    value: Any,
    result: Any,
    tiles: Tiles,
    *,
    positions_first: bool = False,
    masked_is_nan: bool = False,
    sequences: Batch | None = None,
    lse: Any = None,
    remainder: Any = None,
    gain: Callable[[Any], Any] | None = None,
    **rules: Any,
) -> list[Grid]:
    """The grids that, run in order with fast maths on, give `result = gain(head) · softmax(scores) v`.

    `rules` are the fields of a `Scoring`. Head counts and sizes are constants. Without `value`, the values
    are the first channels of the keys. With `masked_is_nan`, a query whose keys are all hidden gives NaN, as
    a softmax does. `lse` gets each query's log-sum-exp, and `remainder` what that loses to rounding.
    """
    scoring, has_batch = Scoring(**rules), not sequences or sequences.has_batch
    q, k, v, out = (Heads(tensor, positions_first, has_batch) for tensor in (query, key, value, result))
    sequences = sequences or Batch(q.shape[0], q.shape[2], k.shape[2])
    (_, heads, queries, size), value_size, scale = q.shape, out.shape[3], scoring.scale
    rows, span, dtype, group = tiles.rows, tiles.keys, q.buffer.dtype, heads // k.shape[1]
    pack, value_width = group if tiles.packed else 1, sequences.width(value_size, dtype.bytes)
    width = sequences.width(size, dtype.bytes) if value is None else padded(size)
    # A positive scale keeps the order of the scores, so it can wait for the exponential's own factor.
    scales_early = scoring.bias is not None or scoring.modify is not None or scale <= 0
    factor = LOG2_E if scales_early else LOG2_E * scale
    # A bias may be so large that only the difference can be multiplied.
    subtracts_first = scales_early or not tiles.is_fused
    by_rows, masked, swapped = T.GemmWarpPolicy.FullRow, -T.infinity(T.float32), tiles.swapped
    empty = T.Select(sequences.keys > 0, T.float32(math.nan), 0.0) if masked_is_nan else 0.0
    # float16 can neither overflow float32 nor be subnormal in it.
    retries, adapts = (dtype != T.float16 and each for each in (tiles.retries, not tiles.retries))
    results = _Results(out, lse, remainder, gain, factor, empty)
    division, survey = _divide(sequences, scoring, tiles, heads, group), None
    if tiles.workers:
        slots = division.slots[0], heads, queries, division.slots[1]
        partials = T.alloc_global((*slots, value_size), T.float32)
        peaks, totals = (T.alloc_global(slots, T.float32) for _ in range(2))
    if scoring.skips is not None:

        def place(head: Any, tile: Any, step: Any, i: Any, j: Any) -> tuple[Any, Any, Any]:
            mine = _Rows(head * pack, tile * rows, pack)
            return mine.head(i), mine.position(i), step * span + j

        counts = T.ceildiv(queries * pack, rows), T.ceildiv(sequences.keys, span)
        shape = sequences.count, heads // pack, *counts
        survey = Survey(scoring, sequences.at, shape, (rows, span), place, 1 if pack > 1 else rows)

    def sums_of(columns: int) -> tuple[Any, Any]:
        held = T.alloc_fragment((columns, rows) if swapped else (rows, columns), T.float32)
        return held, _Turned(held, (rows, columns)) if swapped else held

    @T.macro
    def body(*block: Any) -> None:
        if isinstance(sequences, Packed):
            T.annotate_even_blocks()
        share = division.share(*block)
        sequence, mine = sequences.at(share.number), _Rows(share.head * pack, share.tile * rows, pack)
        key_head, needed = share.head * pack // group, scoring.start(sequence, 0)
        q_tile = T.alloc_shared((rows, width), dtype)
        k_tile = T.alloc_shared((span, width), dtype)
        v_tile = k_tile[:, :value_width] if value is None else T.alloc_shared((span, value_width), dtype)
        own_scores, scores = sums_of(span)
        # Two warpgroups share the channels of a wide head, and each needs all the weights.
        allocate = T.alloc_shared if value_size > LARGEST_HEAD or swapped else T.alloc_fragment
        weights = allocate((rows, span), dtype)
        own_acc, acc = sums_of(value_width)
        peak, top, base, large, decay, spare = (T.alloc_fragment((rows,), T.float32) for _ in range(6))
        total, partial, whole = (T.alloc_fragment((rows,), T.float32) for _ in range(3))

        seen_by_all = scoring.end(sequence, mine.position(0))
        skipped, steps = (0, survey.count(*share[:3])) if survey else _steps(scoring, sequence, mine, tiles)
        first_step = steps * share.split // share.splits

        if tiles.packed:
            for i, j in T.Parallel(*q_tile.shape):
                q_tile[i, j] = q.buffer[sequence.queries.at(q, mine.head(i), mine.position(i), j)]
        else:
            sequence.queries.load(q, share.head, mine.first_row, q_tile)

        @T.macro
        def add(first: Any, count: Any) -> None:
            for step in T.Pipelined(count, num_stages=tiles.stages):
                chosen, is_masked = survey.step(first + step, *share[:3]) if survey else (first + step, True)
                key0 = chosen * span

                def at(i: Any, j: Any) -> tuple[Any, ...]:
                    return share.number, mine.head(i), mine.position(i), key0 + j

                sequence.keys.load(k, key_head, key0, k_tile, needed if value is None else None)
                factors = (k_tile, q_tile) if swapped else (q_tile, k_tile)
                T.gemm(*factors, own_scores, transpose_B=True, policy=by_rows, clear_accum=True)
                if scales_early:
                    for i, j in T.Parallel(rows, span):
                        score = scoring.modified(scores[i, j], tiles.is_fused, *at(i, j))
                        scores[i, j] = score if survey else scoring.masked(score, *at(i, j))
                if (scoring.bias or scoring.visible) and (survey or not scales_early) and is_masked:
                    for i, j in T.Parallel(rows, span):
                        scores[i, j] = scoring.masked(scores[i, j], *at(i, j))
                if key0 + span > seen_by_all or key0 < scoring.start(sequence, mine.position(rows - 1)):
                    for i, j in T.Parallel(rows, span):
                        limits = (limit(sequence, mine.position(i)) for limit in (scoring.start, scoring.end))
                        low, high = (T.max(T.min(limit - key0, span), 0) for limit in limits)
                        scores[i, j] = T.Select(low <= j < high, scores[i, j], masked)
                T.reduce_max(own_scores, top, dim=int(not swapped))
                for i in T.Parallel(rows):
                    earlier, peak[i] = peak[i], T.max(peak[i], top[i])
                    base[i] = _finite(peak[i])
                    drop, old = (earlier - base[i]) * factor, spare[i]
                    if adapts:
                        most_added = (top[i] - base[i]) * factor + math.log2(span)
                        spare[i] = _next_spare(T.log2(total[i]) + old + drop, most_added)
                    decay[i] = T.exp2(drop + (old - spare[i]) if adapts else drop)
                    if not subtracts_first:
                        large[i] = T.Select(T.abs(base[i]) > _LARGE_EXPONENT / factor, base[i], 0.0)
                        base[i] = (base[i] - large[i]) * factor + spare[i]
                if not subtracts_first:  # One fused instruction then serves, and only rare rows take another.
                    for i, j in T.Parallel(rows, span):
                        if large[i] != 0:
                            scores[i, j] -= large[i]
                for i, j in T.Parallel(rows, span):
                    if subtracts_first:
                        scores[i, j] = T.exp2((scores[i, j] - base[i]) * factor - spare[i])
                    else:
                        scores[i, j] = T.exp2(scores[i, j] * factor - base[i])
                T.reduce_sum(own_scores, partial, dim=int(not swapped))
                for i in T.Parallel(rows):
                    total[i] = total[i] * decay[i] + partial[i]
                if scoring.keep is not None:
                    for i, j in T.Parallel(rows, span):
                        scores[i, j] *= scoring.keep(*at(i, j))
                if swapped:
                    for i, j in T.Parallel(rows, span):
                        weights[i, j] = scores[i, j]
                else:
                    T.copy(scores, weights)
                for i, j in T.Parallel(*acc.shape):
                    acc[i, j] *= decay[i]
                if value is not None:
                    sequence.keys.load(v, key_head, key0, v_tile, needed)
                factors = (v_tile, weights) if swapped else (weights, v_tile)
                T.gemm(*factors, own_acc, swapped, swapped, policy=by_rows)

        @T.macro
        def add_all(first_spare: Any) -> None:
            T.clear(own_acc)
            T.clear(total)
            T.fill(peak, masked)
            T.fill(spare, first_spare)
            start, count = skipped + first_step, steps * (share.split + 1) // share.splits - first_step
            if tiles.run:
                _add_in_runs(add, start, count, tiles.run, (acc, total, peak, spare), factor)
            else:
                add(start, count)
            for i in T.Parallel(rows):
                whole[i] = total[i] * T.exp2(spare[i])

        if retries:
            roomy = _next_spare(T.log2(T.float32(sequences.keys)), 0.0)
            _add_in_range(add_all, (-_LIFT if dtype == T.bfloat16 else 0.0, roomy), acc, total)
        else:
            add_all(0.0)

        if tiles.workers:
            row = division.slots_of(share.number)[0]
            for i in T.Parallel(rows):
                peaks[row, mine.head(i), mine.position(i), share.slot] = peak[i]
                totals[row, mine.head(i), mine.position(i), share.slot] = whole[i]
                total[i] = _ratio(1.0, total[i])
            for i, j in T.Parallel(*acc.shape):
                partials[row, mine.head(i), mine.position(i), share.slot, j] = acc[i, j] * total[i]
        else:
            _normalise_and_store(acc, whole, total, peak, results, sequence, mine)

    grids = [*division.plans, *(survey.grids if survey else ()), Grid(division.extents, tiles.threads, body)]
    return [*grids, _combine((partials, peaks, totals), results, division, tiles)] if tiles.workers else grids


@T.macro
def _normalise_and_store(
    acc: Any, total: Any, divisor: Any, peak: Any, results: _Results, sequence: Sequence, mine: _Rows
) -> None:
    out, queries = results.out, sequence.queries
    for i in T.Parallel(acc.shape[0]):
        if results.lse is not None and mine.position(i) < queries.length:
            results.store_lse(queries.at(out, mine.head(i), mine.position(i)), peak[i], total[i])
        total[i] = results.multiplier(divisor[i], mine.head(i))
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] *= total[i]
    if mine.pack > 1 or isinstance(acc, _Turned):
        for i, j in T.Parallel(*acc.shape):
            if not queries.is_shared or mine.position(i) < queries.length:
                out.buffer[queries.at(out, mine.head(i), mine.position(i), j)] = acc[i, j]
    else:
        queries.store(out, mine.first_head, mine.first_row, acc)
