"""References for `moe`, and two steps around the experts that have no kernel."""

import torch
import torch.nn.functional as F

from zellige.kernels._checks import one_of


def stable_topk(scores: torch.Tensor, num_topk: int) -> torch.Tensor:
    ranking = scores.argsort(dim=1, descending=True, stable=True)
    return ranking[:, :num_topk].clone(memory_format=torch.contiguous_format)


def normalize_weight(topk_weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    denominator = topk_weights.sum(1) + 1e-20
    return denominator, topk_weights / denominator[:, None]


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
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    one_of(scoring_func, "scoring_func", ("sqrtsoftplus",))
    (tokens, experts), device = logits.shape, logits.device
    shared = num_shared_experts if use_shared_as_routed else 0
    live = torch.ones(tokens, 1, dtype=torch.bool, device=device) if mask is None else mask[:, None]
    scores = F.softplus(logits).sqrt()
    ranks = scores if bias is None else scores + bias
    if image_token_mask is not None and image_bias is not None:
        ranks = torch.where(image_token_mask[:, None], scores + image_bias, ranks)
    chosen = stable_topk(ranks, num_topk)
    if unmapped_topk_idx is not None:
        if fix_routing_mask is not None:
            chosen = torch.where(fix_routing_mask[:, None] & live, unmapped_topk_idx, chosen)
        unmapped_topk_idx.copy_(chosen.where(live, -1))
    _, shares = normalize_weight(scores.gather(1, chosen))
    weights = F.pad(shares * routed_scaling_factor, (0, shared), value=1)
    always = torch.arange(experts, experts + shared, device=device).expand(tokens, -1)
    chosen = torch.cat((chosen, always), dim=1)
    if to_physical_map is not None and logical_count is not None:
        copies = (ep_rank + 23333 * torch.arange(tokens, device=device)[:, None]) % logical_count[chosen]
        chosen = to_physical_map[chosen, copies].long()
    chosen, weights = chosen.where(live, -1), weights.where(live, 0)
    return (chosen, weights) if out is None else (out[0].copy_(chosen), out[1].copy_(weights))


def moe_topk_gate_backward(
    scores: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    grad_topk_weights: torch.Tensor,
    routed_scaling_factor: float,
    scoring_func: str = "sqrtsoftplus",
    mask: torch.Tensor | None = None,
    grad_scores_sum: torch.Tensor | None = None,
) -> torch.Tensor:
    one_of(scoring_func, "scoring_func", ("sqrtsoftplus",))
    # Empty slots point at a spare column of zeros, which is dropped again.
    u, slots = F.pad(scores.double(), (0, 1)), topk_idx.where(topk_idx >= 0, scores.shape[1])
    g = grad_topk_weights.double().where(topk_idx >= 0, 0)
    pull, whole = (g * topk_weights).sum(1, keepdim=True), u.gather(1, slots).sum(1, keepdim=True) + 1e-20
    grad = torch.zeros_like(u).scatter_add(1, slots, (routed_scaling_factor * g - pull) / whole)[:, :-1]
    u = u[:, :-1]
    if grad_scores_sum is not None and mask is not None:
        h = grad_scores_sum.repeat_interleave(len(u) // len(grad_scores_sum), dim=0)
        r = (1 / u.sum(1, keepdim=True)).where(mask[:, None], 0)
        grad = grad + (h - (h * u).sum(1, keepdim=True) * r) * r
    return (grad * (-u * u).expm1() / (-2 * u)).where(u > 0, 0).to(scores.dtype)


def mask_indices_by_tp(
    indices: torch.Tensor, n: int, num_ep_ranks: int, tp_rank: int, num_tp_ranks: int
) -> torch.Tensor:
    """Of `n` experts dealt out in runs to the ranks, the ids among those of `tp_rank`, and -1 for others."""
    run = n // num_ep_ranks
    owner = indices // run
    is_local = (indices >= 0) & (owner % num_tp_ranks == tp_rank)
    return (owner // num_tp_ranks * run + indices % run).where(is_local, -1)


def reduce_fused(
    x: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    topk_weights: torch.Tensor | None,
    token_topk_to_pos: torch.Tensor,
    fp8_format: str = "",
    sf: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each token's weighted sum of its rows of `x`, which may come with a scale for each row."""
    rows, row_scales = x if isinstance(x, tuple) else (x, None)
    result = torch.zeros(len(token_topk_to_pos), rows.shape[1], device=rows.device)
    for slot, places in enumerate(token_topk_to_pos.long().unbind(1)):
        present = places >= 0
        factors = torch.ones_like(places[present]) if topk_weights is None else topk_weights[present, slot]
        if row_scales is not None:
            factors = factors * row_scales[places[present]]
        result[present] += rows[places[present]].float() * factors[:, None]
    if sf is not None:
        result *= sf[0]
    return result.to(torch.float8_e4m3fn if fp8_format == "e4m3" else rows.dtype)
