"""The gradient of attention as grids.

A block keeps a tile of keys and values, and takes them through the queries of every head that they serve.
It computes the weights again from the log-sum-exp, transposed, so that they feed the sums of its keys and
values straight from registers. Its part of each query's gradient is added to float32 sums in memory.
"""

from typing import Any, NamedTuple

import zellige.language as T
from zellige.templates.attention import LOG2_E
from zellige.templates.attention_schedules import GradientTiles, padded
from zellige.templates.grids import Grid, side_by_side
from zellige.templates.scoring import Scoring, Survey
from zellige.templates.sequences import THREADS, Batch, Heads, Parts

_LSE, _DELTA, _REMAINDER = range(3)
"""The rows of a tile's statistics. Delta is the mean of a query's weights' gradients, under those weights."""


class Forward(NamedTuple):
    """The tensors of `attend`, or their gradients. Those with a default may be absent."""

    query: Any
    key: Any
    value: Any
    result: Any
    lse: Any = None
    remainder: Any = None


def _prepare(given: Forward, grads: Forward, batch: Batch, tiles: Parts, statistics: Any, sums: Any) -> Grid:
    """Clear the sums, and lay out what each query contributes to all its scores, in whole tiles."""
    (_, heads, _, rows), is_exact = statistics.shape, statistics.shape[2] > _REMAINDER

    @T.macro
    def body(head: Any, place: Any) -> None:
        number, tile = tiles.locate(place)
        queries, first = batch.at(number).queries, tile * rows
        products = T.alloc_fragment((rows, padded(given.result.shape[3])), T.float32)
        delta = T.alloc_fragment((rows,), T.float32)
        for i, j in T.Parallel(*products.shape):
            at = queries.at(given.result, head, first + i, j)
            products[i, j] = T.float32(given.result.buffer[at]) * T.float32(grads.result.buffer[at])
        T.reduce_sum(products, delta, dim=1)
        for i in T.Parallel(rows):
            at = queries.at(given.result, head, first + i)
            lse, is_real = given.lse.buffer[at], first + i < queries.length
            # A query that saw no key must get weights of zero again.
            lse = T.Select(is_real and lse != -T.infinity(T.float32), lse, T.infinity(T.float32))
            statistics[place, head, _LSE, i] = lse if is_exact else lse * LOG2_E
            own = delta[i] - grads.lse.buffer[at] if grads.lse else delta[i]
            statistics[place, head, _DELTA, i] = T.Select(is_real, own, 0.0)
            if is_exact:
                remainder = given.remainder.buffer[at] if given.remainder and is_real else 0.0
                statistics[place, head, _REMAINDER, i] = remainder
        T.clear(sums[place, head, :, :])

    return Grid((heads, tiles.most), THREADS, body)


def _finish(of_query: Heads, sequences: Batch, tiles: Parts, sums: Any, scale: float) -> Grid:
    _, heads, rows, width = sums.shape

    @T.macro
    def body(head: Any, place: Any) -> None:
        number, tile = tiles.locate(place)
        queries, first = sequences.at(number).queries, tile * rows
        for i, j in T.Parallel(rows, width):
            if first + i < queries.length:
                of_query.buffer[queries.at(of_query, head, first + i, j)] = sums[place, head, i, j] * scale

    return Grid((heads, tiles.most), THREADS, body)


def differentiate(
    tensors: Forward,
    gradients: Forward,
    tiles: GradientTiles,
    *,
    positions_first: bool = False,
    sequences: Batch | None = None,
    **rules: Any,
) -> list[Grid]:
    """The grids that, run in order with fast maths on, fill the `gradients` of the query, key and value.

    The other arguments are those that `attend` was given. Scores that may be large need its `remainder`.
    """
    scoring, has_batch = Scoring(**rules), not sequences or sequences.has_batch
    given, grads = (
        Forward(*(None if tensor is None else Heads(tensor, positions_first, has_batch) for tensor in each))
        for each in (tensors, gradients)
    )
    (batches, heads, queries, size), (_, key_heads, keys, value_size) = given.query.shape, given.value.shape
    sequences = sequences or Batch(batches, queries, keys)
    rows, span, dtype, group = tiles.rows, tiles.keys, tensors.query.dtype, heads // key_heads
    width, value_width = (sequences.width(each, dtype.bytes) for each in (size, value_size))
    query_tiles, key_tiles = sequences.tiles("queries", rows), sequences.tiles("keys", span)
    is_exact = given.remainder or not tiles.is_fused
    statistics = T.alloc_global((query_tiles.most, heads, 3 if is_exact else 2, rows), T.float32)
    sums = T.alloc_global((query_tiles.most, heads, rows, width), T.float32)
    by_rows, scale, survey = T.GemmWarpPolicy.FullRow, scoring.scale, None
    # A warp holds 16 keys. Where there are more warps, they share rows, through shared memory.
    shares_rows = tiles.threads > 2 * span
    if scoring.skips is not None:

        def place(key_head: Any, tile: Any, step: Any, i: Any, j: Any) -> tuple[Any, Any, Any]:
            return key_head * group + i // rows, step * rows + i % rows, tile * span + j

        counts = sequences.count, key_heads, T.ceildiv(keys, span), T.ceildiv(queries, rows)
        height = rows * group if scoring.skips[1] else rows
        survey = Survey(scoring, sequences.at, counts, (height, span), place, rows)

    def weight(product: Any, own: Any, i: Any, at: tuple[Any, ...], is_masked: bool) -> Any:
        score = scoring.modified(product, tiles.is_fused, *at)
        if is_exact:
            score = scoring.masked(score, *at) if is_masked else score
            return T.exp2((score - own[_LSE, i] - own[_REMAINDER, i]) * LOG2_E)
        exponent = product * (scale * LOG2_E) if scoring.modify is None else score * LOG2_E
        if is_masked and scoring.bias is None:  # A hidden score may be NaN, so it is replaced.
            return T.exp2(scoring.masked(exponent, *at) - own[_LSE, i])
        entry = scoring.masked(T.float32(0), *at) * LOG2_E if is_masked else None
        return T.exp2((exponent if entry is None else exponent + entry) - own[_LSE, i])

    @T.macro
    def add_tile(number: Any, key_head: Any, tile: Any) -> None:
        sequence, key0 = sequences.at(number), tile * span
        k_tile, q_tile = (T.alloc_shared((height, width), dtype) for height in (span, rows))
        v_tile, grad_tile = (T.alloc_shared((height, value_width), dtype) for height in (span, rows))
        own = T.alloc_shared(statistics.shape[2:], T.float32)
        scores, of_weights = (T.alloc_fragment((span, rows), T.float32) for _ in range(2))
        weights = (T.alloc_shared if shares_rows or scoring.slope else T.alloc_fragment)((span, rows), dtype)
        shared_of_scores = T.alloc_shared((span, rows), dtype)
        of_scores = shared_of_scores if shares_rows else T.alloc_fragment((span, rows), dtype)
        of_k, of_v, of_q = (T.alloc_fragment(each.shape, T.float32) for each in (k_tile, v_tile, q_tile))

        first, end = scoring.queries_that_see(sequence, key0, span)
        steps = survey.count(number, key_head, tile) if survey else T.ceildiv(end, rows) - first // rows
        steps = T.max(steps, 0) if sequence.attends else 0
        first_place = query_tiles.span_of(number)[0]
        sequence.keys.load(given.key, key_head, key0, k_tile, 0)
        sequence.keys.load(given.value, key_head, key0, v_tile, 0)
        T.clear(of_k)
        T.clear(of_v)
        # From the last queries down, so that blocks which start together read the same ones.
        for turn in T.Pipelined(steps * group, num_stages=tiles.stages):
            plain = T.max(T.ceildiv(end, rows) - 1 - turn // group, 0), bool(scoring.bias or scoring.visible)
            step, is_masked = survey.step(turn // group, number, key_head, tile) if survey else plain
            head, query0 = key_head * group + turn % group, step * rows
            sequence.queries.load(given.query, head, query0, q_tile, 0)
            T.copy(statistics[first_place + step, head, :, :], own)
            sequence.queries.load(grads.result, head, query0, grad_tile, 0)
            T.gemm(k_tile, q_tile, scores, transpose_B=True, policy=by_rows, clear_accum=True)
            T.gemm(v_tile, grad_tile, of_weights, transpose_B=True, policy=by_rows, clear_accum=True)

            @T.macro
            def weigh(is_masked: bool) -> None:
                for j, i in T.Parallel(span, rows):
                    at = number, head, query0 + i, key0 + j
                    share = weight(scores[j, i], own, i, at, is_masked)
                    if is_masked:
                        limits = scoring.queries_that_see(sequence, key0 + j, 1)
                        low, high = (T.clamp(limit - query0, 0, rows) for limit in limits)
                        share = T.Select(low <= i < high, share, 0.0)
                    if scoring.slope is not None:
                        weights[j, i] = share if scoring.keep is None else share * scoring.keep(*at)
                        sloped = share * scoring.slope(scores[j, i] * scale, *at)
                        share = T.Select(share == 0, 0.0, sloped)
                    scores[j, i] = share

            corners = (query0, key0 + span - 1), (query0 + rows - 1, key0)
            if is_masked or not T.all_of(*(scoring.is_in_reach(sequence, *corner) for corner in corners)):
                weigh(True)
            else:
                weigh(False)
            for j, i in T.Parallel(span, rows):
                kept = 1 if scoring.keep is None else scoring.keep(number, head, query0 + i, key0 + j)
                if scoring.slope is None:  # Any earlier, they would take registers of their own.
                    weights[j, i] = scores[j, i] * kept
                of_scores[j, i] = scores[j, i] * (of_weights[j, i] * kept - own[_DELTA, i])
            if not shares_rows:
                T.copy(of_scores, shared_of_scores)
            T.gemm(weights, grad_tile, of_v, policy=by_rows)
            T.gemm(shared_of_scores, k_tile, of_q, transpose_A=True, clear_accum=True)
            T.gemm(of_scores, q_tile, of_k, policy=by_rows)
            if tiles.in_order:
                for i, j in T.Parallel(*of_q.shape):
                    of_q[i, j] += sums[first_place + step, head, i, j]
                T.copy(of_q, sums[first_place + step, head, :, :])
            else:
                shared_of_q = T.alloc_shared(of_q.shape, T.float32)
                T.copy(of_q, shared_of_q)
                T.atomic_add(sums[first_place + step, head, :, :], shared_of_q)
        for j, c in T.Parallel(*of_k.shape):
            of_k[j, c] *= scale
        sequence.keys.store(grads.key, key_head, key0, of_k)
        sequence.keys.store(grads.value, key_head, key0, of_v)

    @T.macro
    def whole_head(key_head: Any, number: Any) -> None:
        for tile in T.serial(key_tiles.span_of(number)[1]):
            add_tile(number, key_head, tile)

    def one_tile(key_head: Any, place: Any, section: Any) -> None:
        T.annotate_even_blocks(tiles.stays)
        number, tile = key_tiles.locate(place)
        add_tile(number, section * tiles.together + key_head, tile)

    # The first keys are seen by the most queries, so they start first.
    main = Grid((tiles.together, key_tiles.most, key_heads // tiles.together), tiles.threads, one_tile)
    return [
        *map(side_by_side, query_tiles.grids, key_tiles.grids),
        *(survey.grids if survey else ()),
        _prepare(given, grads, sequences, query_tiles, statistics, sums),
        Grid((key_heads, sequences.count), tiles.threads, whole_head) if tiles.in_order else main,
        _finish(grads.query, sequences, query_tiles, sums, scale),
    ]
