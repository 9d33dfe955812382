"""The router of a mixture of experts, forward and backward."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import not_empty, one_of, pair, positive, reject, shape_of, together
from zellige.kernels._dispatch import empty, operator, program
from zellige.kernels._macros import add_row_sums, fill, scramble, strided, total, zeros
from zellige.kernels._tile_functions import TOKENS
from zellige.kernels._tile_sizes import Tiler
from zellige.kernels.moe._select import TAKEN, TINY, assert_finite, denominator, select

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


@program
def _forward_program(tiler: Tiler, experts: int, count: int, shared: int, *present: bool) -> Any:
    """`present` says which optional tensors are given, in the order of the program's parameters."""
    positive(count, "num_topk", experts)
    has_mask, has_bias, has_image, _, has_fixed = present[:5]
    has_physical, _, has_unmapped, has_random, has_scores = present[5:]
    tile, slots, width = tiler.experts(experts), list(range(count)), count + shared

    @T.prim_func
    def moe_topk_gate_forward(
        logits: strided("logits", (TOKENS, experts), T.float32),
        routed_scaling_factor: T.float32,
        ep_rank: T.int32,
        mask: T.Tensor((TOKENS,), T.bool),
        bias: T.Tensor((experts,), T.float32),
        image_bias: T.Tensor((experts,), T.float32),
        image_token_mask: T.Tensor((TOKENS,), T.bool),
        fix_routing_mask: T.Tensor((TOKENS,), T.bool),
        to_physical_map: T.Tensor((experts + shared, T.dynamic("copies")), T.int32),
        logical_count: T.Tensor((experts + shared,), T.int32),
        unmapped_topk_idx: strided("unmapped_topk_idx", (TOKENS, count), T.int64),
        force_random: T.Tensor((TOKENS,), T.bool),
        scores: strided("scores", (TOKENS, experts), T.float32),
        out: [strided(f"out{k}", (TOKENS, width), dtype) for k, dtype in enumerate((T.int64, T.float32))],
    ) -> None:
        def is_live(row: Any) -> Any:
            return mask[row] if has_mask else True

        def is_random(row: Any) -> Any:
            return is_live(row) & force_random[row] if has_random else False

        def if_routed(row: Any, value: Any, otherwise: Any) -> Any:
            value = T.Select(force_random[row], otherwise, value) if has_random else value
            return T.Select(mask[row], value, otherwise) if has_mask else value

        with T.Kernel(tile.down(TOKENS), threads=tile.threads) as block:
            row0 = block * tile.rows
            ranks = T.alloc_fragment(tile.shape, T.float32)
            chosen = T.alloc_shared((tile.rows, width), T.int32)
            picked = T.alloc_shared((tile.rows, count), T.float32)
            fill(ranks, lambda i, e: if_routed(row0 + i, logits[row0 + i, e], 0.0))
            assert_finite(ranks, "moe_topk_gate_forward: a logit is not finite")
            for i, e in T.Parallel(*tile.shape):
                score = _score(ranks[i, e])
                if has_scores:
                    scores[row0 + i, e] = if_routed(row0 + i, score, 0.0)
                offset = bias[e] if has_bias else 0.0
                if has_image:
                    offset = T.Select(image_token_mask[row0 + i], image_bias[e], offset)
                ranks[i, e] = T.Select(e < experts, score + offset, TAKEN)

            @T.macro
            def record(i: Any, slot: Any, expert: Any) -> None:
                chosen[i, slot] = expert

            select(ranks, count, record)
            for i, slot in T.Parallel(tile.rows, count):
                if has_fixed and fix_routing_mask[row0 + i]:
                    chosen[i, slot] = unmapped_topk_idx[row0 + i, slot]
                    is_valid = if_routed(row0 + i, 0 <= unmapped_topk_idx[row0 + i, slot] < experts, True)
                    T.device_assert(is_valid, msg="moe_topk_gate_forward: a fixed expert is out of range")
                picked[i, slot] = _score(logits[row0 + i, chosen[i, slot]])
                if has_unmapped:
                    unmapped_topk_idx[row0 + i, slot] = if_routed(row0 + i, chosen[i, slot], -1)
            if has_random:
                for i in T.Parallel(tile.rows):
                    if is_random(row0 + i):
                        pool = T.alloc_var(T.int32, 0 if has_physical else experts + shared)
                        if has_physical:
                            for e in T.serial(experts + shared):
                                pool += logical_count[e]
                        T.device_assert(pool >= width, msg=_TOO_FEW)
                        _draw_distinct(chosen, i, pool, ep_rank, row0 + i)
            for i, slot in T.Parallel(tile.rows, width):
                row, own = row0 + i, T.min(slot, count - 1)
                share = picked[i, own] / denominator([picked[i, k] for k in slots]) * routed_scaling_factor
                expert = T.Select(slot < count, chosen[i, own], experts + slot - count)
                if has_physical:
                    is_valid = row >= TOKENS or 0 < logical_count[expert] <= to_physical_map.shape[1]
                    T.device_assert(if_routed(row, is_valid, True), msg=_BAD_COUNT)
                    copy = (T.int64(row) * _COPY_STEP + ep_rank) % logical_count[expert]
                    expert = to_physical_map[expert, copy]
                out[0][row, slot] = if_routed(row, expert, -1)
                out[1][row, slot] = if_routed(row, T.Select(slot < count, share, 1.0), 0.0)
                if is_random(row):
                    out[0][row, slot] = chosen[i, slot]
                    out[1][row, slot] = (
                        T.float32((_random_bits(ep_rank, row, width + slot) >> 8) + 1) * 2.0**-24
                    )
            for table in [bias] * has_bias + [image_bias] * has_image:
                if block == 0:
                    for e in T.Parallel(experts):
                        T.device_assert(not T.isnan(table[e]), msg="moe_topk_gate_forward: a bias is NaN")

    return moe_topk_gate_forward


@operator("unmapped_topk_idx", "out", "scores")
def moe_topk_gate_forward(
    logits: torch.Tensor,
    num_topk: int,
    use_shared_as_routed: bool,
    num_shared_experts: int,
    routed_scaling_factor: float,
    ep_rank: int,
    scoring_func: str = "sqrtsoftplus",
    mask: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    image_bias: torch.Tensor | None = None,
    image_token_mask: torch.Tensor | None = None,
    fix_routing_mask: torch.Tensor | None = None,
    to_physical_map: torch.Tensor | None = None,
    logical_count: torch.Tensor | None = None,
    unmapped_topk_idx: torch.Tensor | None = None,
    force_random: torch.Tensor | None = None,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
    scores: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Score the experts, choose `num_topk` for each token, and return `(topk_idx, topk_weights)`."""
    tokens, experts = shape_of(logits, "logits", 2)
    one_of(scoring_func, "scoring_func", ("sqrtsoftplus",))
    positive(num_topk, "num_topk")
    shared = 0
    if use_shared_as_routed:
        positive(shared := num_shared_experts, "num_shared_experts", 2)
    together(image_bias, "image_bias", image_token_mask, "image_token_mask")
    together(to_physical_map, "to_physical_map", logical_count, "logical_count")
    if fix_routing_mask is not None and unmapped_topk_idx is None:
        reject("unmapped_topk_idx", "a tensor, since 'fix_routing_mask' is given", None)
    if out is None:
        shape = tokens, num_topk + shared
        out = empty(logits, shape, torch.int64), empty(logits, shape, torch.float32)
    topk_idx, topk_weights = pair(out, "out")
    biases, maps = (bias, image_bias, image_token_mask), (to_physical_map, logical_count, unmapped_topk_idx)
    optional = mask, *biases, fix_routing_mask, *maps, force_random, scores
    kernel = _forward_program(logits, experts, num_topk, shared, *[part is not None for part in optional])
    kernel(logits, routed_scaling_factor, ep_rank, *optional, *out)
    return topk_idx, topk_weights


moe_topk_gate = moe_topk_gate_forward


@program
def _backward_program(tiler: Tiler, experts: int, count: int, has_auxiliary: bool) -> Any:
    not_empty("scores", experts)
    not_empty("topk_idx", count)
    sequences, tile, slots = T.dynamic("sequences"), tiler.experts(experts), list(range(count))

    @T.prim_func
    def moe_topk_gate_backward(
        scores: strided("scores", (TOKENS, experts), T.float32),
        topk_idx: strided("topk_idx", (TOKENS, count), T.int64),
        topk_weights: strided("topk_weights", (TOKENS, count), T.float32),
        grad_topk_weights: strided("grad_topk_weights", (TOKENS, count), T.float32),
        routed_scaling_factor: T.float32,
        mask: T.Tensor((TOKENS,), T.bool),
        grad_scores_sum: T.Tensor((sequences, experts), T.float32),
        out: strided("out", (TOKENS, experts), T.float32),
    ) -> None:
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
                fill(h, lambda i, e: grad_scores_sum[(row0 + i) // (TOKENS // sequences), e])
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

    return moe_topk_gate_backward


@operator("out")
def moe_topk_gate_backward(
    scores: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    grad_topk_weights: torch.Tensor,
    routed_scaling_factor: float,
    scoring_func: str = "sqrtsoftplus",
    mask: torch.Tensor | None = None,
    grad_scores_sum: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The gradient of the logits, through the weights and, with `grad_scores_sum`, an auxiliary loss."""
    tokens, experts = shape = shape_of(scores, "scores", 2)
    _, count = shape_of(topk_idx, "topk_idx", 2)
    one_of(scoring_func, "scoring_func", ("sqrtsoftplus",))
    together(mask, "mask", grad_scores_sum, "grad_scores_sum")
    if grad_scores_sum is not None:
        sequences, _ = shape_of(grad_scores_sum, "grad_scores_sum", 2)
        if tokens % sequences if sequences else tokens:
            reject("grad_scores_sum", f"a number of rows that divides the {tokens} tokens", grad_scores_sum)
    if out is None:
        out = empty(scores, shape, torch.float32)
    kernel = _backward_program(scores, experts, count, mask is not None)
    routing = topk_idx, topk_weights, grad_topk_weights, routed_scaling_factor
    kernel(scores, *routing, mask, grad_scores_sum, out)
    return out
