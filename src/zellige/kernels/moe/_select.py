"""Top-k selection and the normalisation of weights, as pieces and as functions of their own."""

from collections.abc import Sequence
from typing import Any

import torch

import zellige.language as T
from zellige.kernels._calls import TOKENS, WIDTH, Form, tile_function, tiler
from zellige.kernels._checks import positive
from zellige.kernels._macros import floats, like, strided
from zellige.kernels.utils import next_power_of_two

TINY = 1e-20
"""Keeps a sum of weights from being zero."""
TAKEN = float("nan")
"""Marks a score that cannot be chosen: a maximum ignores it, and it equals nothing."""


def denominator(weights: Sequence[Any]) -> Any:
    """The sum in TileKernels' order, which folds the upper half of a power of two onto the lower."""
    while len(weights) > 1:
        half = next_power_of_two(len(weights)) // 2
        weights = [
            w + weights[half + k] if half + k < len(weights) else w for k, w in enumerate(weights[:half])
        ]
    return weights[0] + TINY


@T.macro
def select(scores: Any, count: int, record: Any) -> None:
    """Call `record(i, slot, expert)` for the `count` highest scores of each row, which it overwrites.

    Ties go to the smaller index.
    """
    rows, cols = scores.shape
    best, winner = T.alloc_fragment((rows,), T.float32), T.alloc_fragment((rows,), T.int32)
    candidates = T.alloc_fragment((rows, cols), T.int32)
    for slot in T.serial(count):
        T.reduce_max(scores, best, dim=1)
        for i, e in T.Parallel(rows, cols):
            candidates[i, e] = T.Select(scores[i, e] == best[i], e, cols)
        T.reduce_min(candidates, winner, dim=1)
        for i, e in T.Parallel(rows, cols):
            scores[i, e] = T.Select(e == winner[i], TAKEN, scores[i, e])
        for i in T.Parallel(rows):
            record(i, slot, winner[i])


@T.macro
def assert_finite(values: Any, message: str) -> None:
    """One test for each row of a fragment: a value less itself is NaN unless it is finite."""
    differences = T.alloc_fragment(values.shape, T.float32)
    sums = T.alloc_fragment(values.shape[:1], T.float32)
    for i, e in T.Parallel(*values.shape):
        differences[i, e] = values[i, e] - values[i, e]
    T.reduce_sum(differences, sums, dim=1)
    for i in T.Parallel(values.shape[0]):
        T.device_assert(sums[i] == 0, msg=message)


@tile_function()
def topk_gate(scores: strided((TOKENS, WIDTH), T.float32), num_topk: int) -> torch.Tensor:
    """The indices of each row's highest scores, best first. Ties go to the smaller index."""
    positive(num_topk, "num_topk", experts := scores.shape[1])
    tile, topk_idx = tiler().experts(experts), like(Form((TOKENS, num_topk), T.int64))
    with T.Kernel(tile.down(TOKENS), threads=tile.threads) as block:
        row0 = block * tile.rows
        left = T.alloc_fragment(tile.shape, T.float32)
        T.copy(scores[row0, 0], left)
        assert_finite(left, "topk_gate: a score is not finite")
        for i, e in T.Parallel(*tile.shape):
            left[i, e] = T.Select(e < experts, left[i, e], TAKEN)

        @T.macro
        def record(i: Any, slot: Any, expert: Any) -> None:
            topk_idx[row0 + i, slot] = expert

        select(left, num_topk, record)
    return topk_idx


@tile_function()
def normalize_weight(
    topk_weights: strided((TOKENS, WIDTH), T.float32),
) -> tuple[torch.Tensor, torch.Tensor]:
    """`(denominator, topk_weights / denominator)`, where the denominator is a row's sum plus 1e-20."""
    denominators, normalized = like(floats(TOKENS)), like(topk_weights)
    tile, slots = tiler().tokens(topk_weights.shape[1], 2), list(range(topk_weights.shape[1]))
    with T.Kernel(tile.down(TOKENS), threads=tile.threads) as block:
        row0, sums = block * tile.rows, T.alloc_fragment((tile.rows,), T.float32)
        for i in T.Parallel(tile.rows):
            sums[i] = denominator([topk_weights[row0 + i, slot] for slot in slots])
        for i, slot in T.Parallel(*tile.shape):
            normalized[row0 + i, slot] = topk_weights[row0 + i, slot] / sums[i]
        T.copy(sums, denominators[row0])
    return denominators, normalized
