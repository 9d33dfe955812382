"""References for `engram`."""

import itertools
from typing import Any

import torch


def make_offsets(vocab_sizes: torch.Tensor) -> torch.Tensor:
    """Where each table starts, if a layer's tables lie one after another."""
    sizes = vocab_sizes.flatten(1)
    return (sizes.cumsum(1) - sizes).int()


def engram_hash_ref(
    ngram_token_ids: torch.Tensor,
    multipliers: torch.Tensor,
    vocab_sizes: torch.Tensor,
    offsets: torch.Tensor,
    image_token_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    products = multipliers[:, None] * ngram_token_ids
    mixed = torch.stack(list(itertools.accumulate(products.unbind(2), torch.bitwise_xor))[1:], dim=2)
    rows = (mixed[..., None] % vocab_sizes[:, None]).flatten(2).int() + offsets[:, None]
    return rows if image_token_mask is None else rows.where(~image_token_mask[:, None], -1)


def engram_gate_ref(
    hidden_states: torch.Tensor,
    kv: torch.Tensor,
    weight_hidden: torch.Tensor,
    weight_embed: torch.Tensor,
    clamp_value: float,
    eps: float,
    save_for_backward: bool = False,
    image_token_mask: torch.Tensor | None = None,
) -> Any:
    """The output, or with `save_for_backward` the five results of `engram_gate_fwd`."""
    x, (k, v) = hidden_states.float(), kv.float().split([hidden_states.shape[1], 1], dim=1)
    rstd_x, rstd_k = (torch.rsqrt(t.square().mean(2) + eps) for t in (x, k))
    dot = (x * (weight_hidden.float() * weight_embed.float()) * k).sum(2)
    z = dot * rstd_x * rstd_k * x.shape[2] ** -0.5
    gate = z.abs().clamp(min=clamp_value).sqrt().copysign(z.detach()).sigmoid()
    output = x + gate[..., None] * v
    if image_token_mask is not None:
        output = x.where(image_token_mask[:, None, None], output)
    return (output.bfloat16(), dot, gate, rstd_x, rstd_k) if save_for_backward else output.bfloat16()


def engram_sinkhorn_momentum_update_ref(
    grad: torch.Tensor, momentum_buffer: torch.Tensor, beta1: float, nesterov: bool = True
) -> torch.Tensor:
    momentum = torch.add((1 - beta1) * grad.float(), momentum_buffer.float(), alpha=beta1)
    momentum_buffer.copy_(momentum)
    return torch.add(beta1 * momentum, grad.float(), alpha=1 - beta1) if nesterov else momentum


def engram_sinkhorn_step_ref(
    matrix: torch.Tensor,
    row_scale: torch.Tensor,
    col_scale: torch.Tensor,
    col_sumsq: torch.Tensor,
    eps: float,
) -> torch.Tensor:
    """Updates `row_scale`, overwrites `col_sumsq` and returns the rows' norms."""
    y = row_scale[:, None] * matrix * col_scale
    norm = torch.linalg.vector_norm(y, dim=1)
    row_scale /= norm + eps
    col_sumsq.copy_((y / (norm[:, None] + eps)).square().sum(0))
    return norm


def engram_sinkhorn_finalize_ref(
    matrix: torch.Tensor,
    row_scale: torch.Tensor,
    col_scale: torch.Tensor,
    eps: float,
    alpha: float,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    y = row_scale[:, None] * matrix * col_scale
    result = y * (alpha / (torch.linalg.vector_norm(y, dim=1, keepdim=True) + eps))
    return result if out is None else out.copy_(result)
