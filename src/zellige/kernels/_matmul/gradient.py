"""`gemm` for autograd. Its gradients are products too, so they can be differentiated again."""

import math
from typing import Any

import torch

from zellige.kernels._dispatch import apply, layer
from zellige.kernels._matmul import dense


def _summed_product(
    left: torch.Tensor, right: torch.Tensor, like: torch.Tensor, sums_tokens: bool
) -> torch.Tensor:
    """`left @ right`, summed over the batch axes that `like` lacks. They join the depth of the product."""
    batches = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    rank, wanted = len(batches), (1,) * (len(batches) + 2 - like.dim()) + like.shape[:-2]
    summed = [axis for axis in range(rank) if wanted[axis] != batches[axis]]
    kept = [axis for axis in range(rank) if axis not in summed]
    depth = math.prod([batches[axis] for axis in summed]) * left.shape[-1]

    def deepened(x: torch.Tensor) -> torch.Tensor:
        moved = x.expand(*batches, -1, -1).permute(*kept, *summed, rank, rank + 1)
        return moved.reshape(*[batches[axis] for axis in kept], depth, x.shape[-1])

    return _product(deepened(left.mT).mT, deepened(right), None, False, None, sums_tokens).view(like.shape)


def in_common_dtype(a: Any, b: Any, grad: Any, out_dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The factors of a backward pass. float16 lacks the range for the gradient of another `out_dtype`."""
    dtype = torch.float32 if a.dtype == torch.float16 != out_dtype else a.dtype
    return a.to(dtype), b.to(dtype), grad.to(dtype)


@layer
class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Any, b: Any, bias: Any, transpose_b: bool, out_dtype: Any, sums_tokens: bool, wide: bool
    ) -> torch.Tensor:
        """If `wide`, the result stays in float32, for an activation that rounds it to `out_dtype`."""
        ctx.save_for_backward(a, b)
        ctx.out_dtype = out_dtype or a.dtype
        ctx.transpose_b, ctx.bias_dtype = transpose_b, None if bias is None else bias.dtype
        return dense.gemm(a, b, bias, None, transpose_b, torch.float32 if wide else out_dtype, sums_tokens)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (a, b), of_a, of_b, of_bias = ctx.saved_tensors, None, None, None
        a, b, narrow = in_common_dtype(a, b, grad, ctx.out_dtype)
        if ctx.needs_input_grad[0]:
            of_a = _summed_product(narrow, b if ctx.transpose_b else b.mT, a, False)
        if ctx.needs_input_grad[1]:
            left, right = (narrow, a) if ctx.transpose_b else (a, narrow)
            of_b = _summed_product(left.mT, right, b, True)
        if ctx.needs_input_grad[2]:
            rows = grad.flatten(0, -2)
            of_bias = _product(rows.new_ones(1, rows.shape[0]), rows, None, False, ctx.bias_dtype, True)[0]
        return of_a, of_b, of_bias, None, None, None, None


@layer
class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: torch.Tensor, *options: Any) -> torch.Tensor:
        ctx.save_for_backward(sums)
        ctx.options = options
        return dense.activate(sums, None, *options)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return dense.activate(ctx.saved_tensors[0], grad.contiguous(), *ctx.options), None, None


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)


def _product(a: Any, b: Any, bias: Any, *options: Any) -> torch.Tensor:
    if needs_gradient(a, b, bias):
        return apply("_Gemm", a, b, bias, *options, False)
    return dense.gemm(a, b, bias, None, *options)


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    transpose_b: bool = False,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`activation(a @ b + bias)`, summed in float32 and rounded once.

    `a` is `(..., M, K)` and `b` is `(..., K, N)`, or `(..., N, K)` with `transpose_b`, as the weight of a
    linear layer is. Batch axes broadcast. `activation` is "relu", "silu", "gelu", "gelu_tanh" or None.
    """
    if not needs_gradient(a, b, bias):
        return dense.gemm(a, b, bias, activation, transpose_b, out_dtype)
    sums = apply("_Gemm", a, b, bias, transpose_b, out_dtype, False, activation is not None)
    return sums if activation is None else apply("_Activation", sums, activation, out_dtype or a.dtype)
