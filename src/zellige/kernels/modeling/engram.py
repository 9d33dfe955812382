"""The engram gate with its gradients, for autograd."""

import functools
from typing import Any

import torch

from zellige.kernels._checks import reject, shape_of, without_gradient
from zellige.kernels._dispatch import apply, layer
from zellige.kernels.engram import engram_gate_bwd, engram_gate_fwd, fused_weight, grad_w_reduce

__all__ = ["EngramGateFn", "engram_gate"]


@layer
class EngramGateFn(torch.autograd.Function):
    """`engram_gate_fwd` on `hidden_states` `(..., m, H)` and `kv` `(..., (m + 1) * H)`.

    A weight with a float32 attribute `main_grad` has its gradient added there, and none in autograd.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: torch.Tensor,
        kv: torch.Tensor,
        weight_hidden: torch.Tensor,
        weight_embed: torch.Tensor,
        clamp_value: float,
        eps: float,
        image_token_mask: torch.Tensor | None,
    ) -> torch.Tensor:
        without_gradient(clamp_value, "clamp_value")
        without_gradient(eps, "eps")
        shape, _ = shape_of(hidden_states, "hidden_states"), shape_of(kv, "kv")
        if len(shape) < 2 or not shape[-1] * shape[-2]:
            reject("hidden_states", "a shape (..., streams, hidden)", hidden_states)
        streams, hidden = shape[-2:]
        x = hidden_states.reshape(hidden_states.numel() // (streams * hidden), streams, hidden)
        if kv.numel() != x.shape[0] * (streams + 1) * hidden:
            reject("kv", f"shape {(*shape[:-2], (streams + 1) * hidden)}", kv)
        rows = kv.reshape(x.shape[0], streams + 1, hidden)
        mask = None if image_token_mask is None else image_token_mask.reshape(-1)
        weight = fused_weight(weight_hidden, weight_embed)
        output, *saved = engram_gate_fwd(x, rows, weight, eps, clamp_value, True, mask)
        ctx.save_for_backward(weight_hidden, weight_embed, mask, hidden_states, kv, weight, *saved)
        ctx.shapes = x.shape, rows.shape
        ctx.clamp_value = clamp_value
        return output.view(shape)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight_hidden, weight_embed, mask, x, kv, weight, dot, gate, rstd_x, rstd_k = ctx.saved_tensors
        # A second derivative must reach the inputs themselves through the kernels, which then raise.
        kv_shape, x, kv = kv.shape, x.reshape(ctx.shapes[0]), kv.reshape(ctx.shapes[1])
        if torch.is_grad_enabled():
            weight = fused_weight(weight_hidden, weight_embed)
        grad, saved = grad_output.contiguous().view(x.shape), (dot, gate, rstd_x, rstd_k)
        grad_x, grad_kv, partial = engram_gate_bwd(grad, x, kv, weight, *saved, ctx.clamp_value, mask)
        weights = weight_hidden, weight_embed
        mains = [getattr(weight, "main_grad", None) for weight in weights]
        sums = [partial.new_zeros(partial.shape[1:]) if main is None else main for main in mains]
        grad_w_reduce(partial, *weights, *sums)
        returned = [grad if main is None else None for grad, main in zip(sums, mains, strict=True)]
        return grad_x.view(grad_output.shape), grad_kv.view(kv_shape), *returned, None, None, None


engram_gate = functools.partial(apply, "EngramGateFn", attribute="main_grad")
