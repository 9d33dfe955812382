"""RMSNorm, SwiGLU and rotary embedding with their gradients, for autograd.

A backward pass gives its kernels the saved inputs themselves, so that a second derivative reaches them
and raises. `once_differentiable` would drop it.
"""

from typing import Any

import torch

from zellige.kernels import quant, transform
from zellige.kernels._checks import dtype_among, reject, shape_of, without_gradient
from zellige.kernels._dispatch import apply, layer
from zellige.kernels.utils import dtype_to_str


def _rows(x: torch.Tensor) -> torch.Tensor:
    """A matrix with a row for each token. It is a copy only if no such view has a last stride of 1."""
    matrix = x.unsqueeze(0).flatten(0, -2)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _check_rows(x: torch.Tensor) -> None:
    if not shape_of(x, "x"):
        reject("x", "at least one axis", x)
    dtype_among(x.dtype, "x")


@layer
class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
        out, rstd, _ = quant.norm_forward(_rows(x), weight, eps, with_rstd=True)
        ctx.save_for_backward(x, weight, rstd)
        return out.view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        x_grad, weight_grad = quant.norm_backward(_rows(grad), _rows(x), weight, rstd)
        return x_grad.view(x.shape), weight_grad, None


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None = None, eps: float = 1e-6) -> torch.Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axis."""
    _check_rows(x)
    without_gradient(eps, "eps")
    return apply("_RmsNorm", x, weight, eps)


@layer
class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weights: torch.Tensor | None, limit: float | None) -> torch.Tensor:
        ctx.save_for_backward(x, weights)
        ctx.limit = limit
        out = quant.swiglu_forward(_rows(x), dtype_to_str(x.dtype), topk_weights=weights, clamp_value=limit)
        return out.view(*x.shape[:-1], out.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        fmt = dtype_to_str(x.dtype)
        grads = quant.swiglu_backward(_rows(x), _rows(grad), fmt, topk_weights=weights, clamp_value=ctx.limit)
        return grads[0].view(x.shape), None if weights is None else grads[1], None


def swiglu(
    x: torch.Tensor, topk_weights: torch.Tensor | None = None, clamp_value: float | None = None
) -> torch.Tensor:
    """`silu(gate) * up` for the two halves of the last axis, times a float32 weight for each token."""
    _check_rows(x)
    if topk_weights is not None and shape_of(topk_weights, "topk_weights") != x.shape[:-1]:
        reject("topk_weights", f"shape {tuple(x.shape[:-1])}", topk_weights)
    without_gradient(clamp_value, "clamp_value")
    weights = None if topk_weights is None else topk_weights.reshape(-1).contiguous()
    return apply("_SwiGlu", x, weights, clamp_value)


def _rotated(x: torch.Tensor, cache: torch.Tensor, *options: Any) -> torch.Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    transform.apply_rotary(out[..., : cache.shape[1]], cache, None, *options)
    return out


@layer
class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cache: torch.Tensor, *options: Any) -> torch.Tensor:
        positions, interleaved, conjugate, offset = options
        ctx.save_for_backward(cache, positions)
        ctx.inverse = interleaved, not conjugate, offset
        return _rotated(x, cache, *options)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cache, positions = ctx.saved_tensors
        rotate = _Rotary.apply if torch.is_grad_enabled() else _rotated
        return rotate(grad, cache, positions, *ctx.inverse), None, None, None, None, None


def rotary_embedding(
    x: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    positions: torch.Tensor | None = None,
    interleaved: bool = False,
    seqlen_offset: int = 0,
) -> torch.Tensor:
    """A rotated copy of `x`. Channels past the cache's width are kept."""
    shape_of(x, "x", 3, 4)
    shape_of(cos_sin_cache, "cos_sin_cache", 2)
    args = x, cos_sin_cache, positions, interleaved, False, seqlen_offset
    # There is no gradient for the cache, so one that wants it gets the kernel's own refusal.
    return _rotated(*args) if cos_sin_cache.requires_grad else apply("_Rotary", *args)
