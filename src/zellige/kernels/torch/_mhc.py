"""References for `mhc`. Unlike the kernels, they keep a batch axis before the tokens."""

import torch


def expand_to_mhc_ref(hidden: torch.Tensor, mhc_mult: int) -> torch.Tensor:
    return torch.stack([hidden] * mhc_mult, dim=-2)


def sinkhorn_normalize_ref(x: torch.Tensor, repeat: int = 10, eps: float = 1e-6) -> torch.Tensor:
    matrix = torch.softmax(x, dim=-1) + eps
    for axis in [-2] + [-1, -2] * (repeat - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix


def mhc_head_compute_mix_ref(
    input_mix: torch.Tensor, mhc_scale: torch.Tensor, mhc_base: torch.Tensor, mhc_pre_eps: float
) -> torch.Tensor:
    return (input_mix * mhc_scale + mhc_base).sigmoid() + mhc_pre_eps


def mhc_pre_split_mixes_ref(
    input_mixes: torch.Tensor,
    mhc_scale: torch.Tensor,
    mhc_base: torch.Tensor,
    mhc_mult: int,
    mhc_post_mult_value: float,
    mhc_pre_eps: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The mixes as `(..., m, 1)`, `(..., m, 1)` and `(..., m, m)`."""
    widths = [mhc_mult, mhc_mult, mhc_mult**2]
    parts = zip(input_mixes.split(widths, -1), mhc_scale, mhc_base.split(widths), strict=True)
    pre, post, comb = ((x * scale + base).unflatten(-1, (mhc_mult, -1)) for x, scale, base in parts)
    return pre.sigmoid() + mhc_pre_eps, post.sigmoid() * mhc_post_mult_value, comb


def mhc_pre_apply_mix_ref(x: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
    """`mix` is `(..., m, 1)`."""
    return torch.sum(mix * x, dim=-2).to(torch.bfloat16)


def mhc_post_ref(
    x: torch.Tensor, residual: torch.Tensor, post_layer_mix: torch.Tensor, comb_res_mix: torch.Tensor
) -> torch.Tensor:
    out = post_layer_mix * x.unsqueeze(-2)
    for weights, stream in zip(comb_res_mix.unbind(-2), residual.float().unbind(-2), strict=True):
        out = out + weights.unsqueeze(-1) * stream.unsqueeze(-2)
    return out.to(torch.bfloat16)


def mhc_pre_norm_fn_ref(
    residual: torch.Tensor, mhc_fn: torch.Tensor, mhc_norm_weight: torch.Tensor | None, mhc_norm_eps: float
) -> torch.Tensor:
    """The projection by `mhc_fn` of each token's RMS-normalised streams."""
    x, fn = residual.float().flatten(-2), mhc_fn if mhc_norm_weight is None else mhc_fn * mhc_norm_weight
    return x @ fn.T * torch.rsqrt(x.square().mean(-1, keepdim=True) + mhc_norm_eps)


def mhc_pre_norm_fn_partials_ref(
    residual: torch.Tensor, fn: torch.Tensor, n_splits: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first two arguments of `mhc_reduce_partials_and_rmsnorm_fwd`, for one group."""
    x = residual.float().flatten(-2).flatten(0, -2).unflatten(1, (n_splits, -1)).transpose(0, 1)
    products = x @ fn.unflatten(1, (n_splits, -1)).permute(1, 2, 0)
    return products.unsqueeze(2).contiguous(), x.square().sum(2, keepdim=True).contiguous()
