"""The router of a mixture of experts, forward and backward."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import TOKENS, Form, fixed, tile_function, tiler
from zellige.kernels._checks import one_of, positive, reject, shape_of, together
from zellige.kernels._macros import TOKEN_MASK, add_row_sums, fill, floats, scramble, strided, total, zeros
from zellige.kernels.moe._select import TAKEN, TINY, assert_finite, denominator, select

_EXPERTS, _CHOSEN, _SEQUENCES = fixed("experts"), fixed("num_topk"), T.dynamic("sequences")
_BY_EXPERT: Any = strided((TOKENS, _EXPERTS), T.float32)
_COPY_STEP = 23333
"""A prime that spreads consecutive tokens over the copies of an expert."""
_GOLDEN = 0x9E3779B9
_TOO_FEW = "moe_topk_gate_forward: too few experts to draw from"
_BAD_INDEX = "moe_topk_gate_backward: an index is out of range"
_BAD_COUNT = (
    "moe_topk_gate_forward: a chosen expert's logical_count is not from 1 to the width of to_physical_map"
)


@T.macro
def _score(logit: Any) -> Any:
    softplus = T.log1p(T.exp(logit))
    return T.sqrt(T.Select(logit > 20, logit, softplus))


@T.macro
def _slope(score: Any) -> Any:
    """The derivative of `_score`. Below 1e-4 it is half the score to within rounding."""
    slope = T.quick_div(T.expm1(-score * score), -2 * score)
    return T.Select(score < 1e-4, 0.5 * score, slope)


def _random_bits(rank: Any, token: Any, draw: Any) -> Any:
    step = T.uint32(_GOLDEN)
    of_rank = scramble(T.uint32(rank) + step)
    return scramble(scramble(of_rank + T.uint32(token) * step) + T.uint32(draw) * step)


@T.macro
def _draw_distinct(chosen: Any, i: Any, pool: Any, rank: Any, token: Any) -> None:
    """Floyd's algorithm: fill row `i` of `chosen` with a uniformly random subset of `range(pool)`."""
    count = chosen.shape[1]
    for slot in T.serial(count):
        highest = pool - count + slot
        pick = T.alloc_var(T.int32, T.int32(_random_bits(rank, token, slot) % T.uint32(highest + 1)))
        for earlier in T.serial(slot):
            pick = T.Select(chosen[i, earlier] == pick, highest, pick)
        chosen[i, slot] = pick


@tile_function("unmapped_topk_idx", "out", "scores")
def moe_topk_gate_forward(
    logits: _BY_EXPERT,
    num_topk: int,
    use_shared_as_routed: bool,
    num_shared_experts: int,
    routed_scaling_factor: T.float32,
    ep_rank: T.int32,
    scoring_func: str = "sqrtsoftplus",
    mask: TOKEN_MASK = None,
    bias: floats(_EXPERTS) = None,
    image_bias: floats(_EXPERTS) = None,
    image_token_mask: TOKEN_MASK = None,
    fix_routing_mask: TOKEN_MASK = None,
    to_physical_map: torch.Tensor | None = None,
    logical_count: torch.Tensor | None = None,
    unmapped_topk_idx: strided((TOKENS, _CHOSEN), T.int64) = None,
    force_random: TOKEN_MASK = None,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
    scores: _BY_EXPERT = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Score the experts, choose `num_topk` for each token, and return `(topk_idx, topk_weights)`."""
    experts, count, shared = logits.shape[1], num_topk, num_shared_experts if use_shared_as_routed else 0
    one_of(scoring_func, "scoring_func", ("sqrtsoftplus",))
    positive(count, "num_topk", experts)
    if use_shared_as_routed:
        positive(shared, "num_shared_experts", 2)
    together(image_bias, "image_bias", image_token_mask, "image_token_mask")
    together(to_physical_map, "to_physical_map", logical_count, "logical_count")
    if fix_routing_mask is not None and unmapped_topk_idx is None:
        reject("unmapped_topk_idx", "a tensor, since 'fix_routing_mask' is given", None)
    tile, slots, width = tiler().experts(experts), list(range(count)), count + shared
    to_physical_map = calls.declare(to_physical_map, Form((experts + shared, T.dynamic("copies")), T.int32))
    logical_count = calls.declare(logical_count, Form((experts + shared,), T.int32))
    given = (None, None) if out is None else calls.items_of(out, "out[0]", "out[1]")
    topk_idx = calls.result("out[0]", strided((TOKENS, width), T.int64), given[0])
    topk_weights = calls.result("out[1]", strided((TOKENS, width), T.float32), given[1])

    def is_random(row: Any) -> Any:
        return force_random is not None and (True if mask is None else mask[row]) & force_random[row]

    def if_routed(row: Any, value: Any, otherwise: Any) -> Any:
        value = value if force_random is None else T.Select(force_random[row], otherwise, value)
        return value if mask is None else T.Select(mask[row], value, otherwise)

    with T.Kernel(tile.down(TOKENS), threads=tile.threads) as block:
        row0 = block * tile.rows
        ranks = T.alloc_fragment(tile.shape, T.float32)
        chosen = T.alloc_shared((tile.rows, width), T.int32)
        picked = T.alloc_shared((tile.rows, count), T.float32)
        fill(ranks, lambda i, e: if_routed(row0 + i, logits[row0 + i, e], 0.0))
        assert_finite(ranks, "moe_topk_gate_forward: a logit is not finite")
        for i, e in T.Parallel(*tile.shape):
            score = _score(ranks[i, e])
            if scores is not None:
                scores[row0 + i, e] = if_routed(row0 + i, score, 0.0)
            offset = 0.0 if bias is None else bias[e]
            if image_bias is not None:
                offset = T.Select(image_token_mask[row0 + i], image_bias[e], offset)
            ranks[i, e] = T.Select(e < experts, score + offset, TAKEN)

        @T.macro
        def record(i: Any, slot: Any, expert: Any) -> None:
            chosen[i, slot] = expert

        select(ranks, count, record)
        for i, slot in T.Parallel(tile.rows, count):
            if fix_routing_mask is not None and fix_routing_mask[row0 + i]:
                chosen[i, slot] = unmapped_topk_idx[row0 + i, slot]
                is_valid = if_routed(row0 + i, 0 <= unmapped_topk_idx[row0 + i, slot] < experts, True)
                T.device_assert(is_valid, msg="moe_topk_gate_forward: a fixed expert is out of range")
            picked[i, slot] = _score(logits[row0 + i, chosen[i, slot]])
            if unmapped_topk_idx is not None:
                unmapped_topk_idx[row0 + i, slot] = if_routed(row0 + i, chosen[i, slot], -1)
        if force_random is not None:
            for i in T.Parallel(tile.rows):
                if is_random(row0 + i):
                    pool = T.alloc_var(T.int32, experts + shared if logical_count is None else 0)
                    if logical_count is not None:
                        for e in T.serial(experts + shared):
                            pool += logical_count[e]
                    T.device_assert(pool >= width, msg=_TOO_FEW)
                    _draw_distinct(chosen, i, pool, ep_rank, row0 + i)
        for i, slot in T.Parallel(tile.rows, width):
            row, own = row0 + i, T.min(slot, count - 1)
            share = picked[i, own] / denominator([picked[i, k] for k in slots]) * routed_scaling_factor
            expert = T.Select(slot < count, chosen[i, own], experts + slot - count)
            if logical_count is not None:
                is_valid = row >= TOKENS or 0 < logical_count[expert] <= to_physical_map.shape[1]
                T.device_assert(if_routed(row, is_valid, True), msg=_BAD_COUNT)
                copy = (T.int64(row) * _COPY_STEP + ep_rank) % logical_count[expert]
                expert = to_physical_map[expert, copy]
            topk_idx[row, slot] = if_routed(row, expert, -1)
            topk_weights[row, slot] = if_routed(row, T.Select(slot < count, share, 1.0), 0.0)
            if is_random(row):
                topk_idx[row, slot] = chosen[i, slot]
                topk_weights[row, slot] = (
                    T.float32((_random_bits(ep_rank, row, width + slot) >> 8) + 1) * 2.0**-24
                )
        for table in (bias, image_bias):
            if table is not None and block == 0:
                for e in T.Parallel(experts):
                    T.device_assert(not T.isnan(table[e]), msg="moe_topk_gate_forward: a bias is NaN")
    return topk_idx, topk_weights


moe_topk_gate = moe_topk_gate_forward


def _check_sequences(grad_scores_sum: Any, tokens: int) -> None:
    sequences, _ = shape_of(grad_scores_sum, "grad_scores_sum", 2)
    if tokens % sequences if sequences else tokens:
        reject("grad_scores_sum", f"a number of rows that divides the {tokens} tokens", grad_scores_sum)


@tile_function("out")
def moe_topk_gate_backward(
    scores: _BY_EXPERT,
    topk_idx: strided((TOKENS, _CHOSEN), T.int64),
    topk_weights: strided((TOKENS, _CHOSEN), T.float32),
    grad_topk_weights: strided((TOKENS, _CHOSEN), T.float32),
    routed_scaling_factor: T.float32,
    scoring_func: str = "sqrtsoftplus",
    mask: TOKEN_MASK = None,
    grad_scores_sum: floats(_SEQUENCES, _EXPERTS) = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The gradient of the logits, through the weights and, with `grad_scores_sum`, an auxiliary loss."""
    one_of(scoring_func, "scoring_func", ("sqrtsoftplus",))
    together(mask, "mask", grad_scores_sum, "grad_scores_sum")
    experts, count, has_auxiliary = scores.shape[1], topk_idx.shape[1], mask is not None
    if has_auxiliary:
        calls.decided(_check_sequences, grad_scores_sum, TOKENS)
    tile, slots, out = tiler().experts(experts), list(range(count)), calls.result("out", _BY_EXPERT, out)
    with T.Kernel(tile.down(TOKENS), threads=tile.threads) as block:
        row0 = block * tile.rows
        chosen = T.alloc_shared((tile.rows, count), T.int32)
        picked, grads, pulls = (T.alloc_shared((tile.rows, count), T.float32) for _ in range(3))
        for i, slot in T.Parallel(tile.rows, count):
            row = row0 + i
            expert = topk_idx[row, slot]
            grad, weight = grad_topk_weights[row, slot], topk_weights[row, slot]
            T.device_assert(-1 <= expert < experts, msg=_BAD_INDEX)
            chosen[i, slot], grads[i, slot] = expert, grad
            picked[i, slot] = scores[row, expert]
            pulls[i, slot] = T.Select(expert >= 0, grad * weight, 0.0)
        # Only the auxiliary loss reaches the experts that were not chosen.
        if has_auxiliary:
            u, h = (T.alloc_fragment(tile.shape, T.float32) for _ in range(2))
            T.copy(scores[row0, 0], u)
            fill(h, lambda i, e: grad_scores_sum[(row0 + i) // (TOKENS // _SEQUENCES), e])
            inverses, means = zeros(tile.rows), zeros(tile.rows)
            add_row_sums(inverses, tile.cols, lambda i, e: u[i, e])
            add_row_sums(means, tile.cols, lambda i, e: h[i, e] * u[i, e])
            for i in T.Parallel(tile.rows):
                inverses[i] = T.Select(mask[row0 + i], 1 / inverses[i], 0.0)
        for i, e in T.Parallel(*tile.shape):
            if has_auxiliary:
                out[row0 + i, e] = (h[i, e] - means[i] * inverses[i]) * inverses[i] * _slope(u[i, e])
            else:
                out[row0 + i, e] = 0
        for i, slot in T.Parallel(tile.rows, count):
            pull, whole = (total([terms[i, k] for k in slots]) for terms in (pulls, picked))
            expert, shares = chosen[i, slot], [routed_scaling_factor * grads[i, k] - pull for k in slots]
            # The first slot that names an expert adds for all that do.
            is_same = [chosen[i, k] == expert for k in slots]
            grad = total([T.Select(is_same[k], shares[k], 0.0) for k in slots]) / (whole + TINY)
            if total([T.int32(is_same[k] & (k < slot)) for k in slots]) == 0:
                dense = out[row0 + i, expert] if has_auxiliary else 0.0
                out[row0 + i, expert] = dense + grad * _slope(picked[i, slot])
    return out
