"""`gemm`: a matrix product of any shape, with a fused bias and activation.

Its gradients are products too, so they can be differentiated again.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import Form, tile_function
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, one_of, reject, shape_of
from zellige.kernels._dispatch import apply, empty, layer, needs_gradient, only_allocates, operator
from zellige.kernels._macros import flat, shaped_like, strided
from zellige.templates.grids import launch
from zellige.templates.integers import next_power_of_two
from zellige.templates.machines import machine_of
from zellige.templates.matmul import Epilogue, Factor, multiply_factors
from zellige.templates.matmul_schedules import Schedule, choose

ROWS, _STRIP = T.dynamic("m"), 2048
_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": lambda x: T.Select(x < 0, 0.0, x),
    "silu": lambda x: x / (1 + T.exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + T.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + T.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}


def _slope(activation: str, x: Any) -> Any:
    if activation == "relu":
        return T.Select(x <= 0, 0.0, 1.0)
    if activation == "gelu":
        return 0.5 * (1 + T.erf(x * math.sqrt(0.5))) + x * T.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    # The other two are `x * sigmoid(linear * x + cubic * x ** 3)`.
    linear, cubic = (1, 0) if activation == "silu" else (math.sqrt(8 / math.pi), 0.044715)
    gate = 1 / (1 + T.exp(-linear * (x + cubic * x * x * x)))
    return gate + gate * (1 - gate) * x * linear * (1 + T.min(3 * cubic * x * x, 1e30))  # Not 0 * inf.


@tile_function()
def activate(sums: torch.Tensor, grad: torch.Tensor | None, activation: str, dtype: torch.dtype) -> Any:
    """The activation of float32 `sums` in `dtype`; or, given that result's `grad`, their gradient."""
    one_of(activation, "activation", _ACTIVATIONS)
    dtype_among(dtype, "out_dtype", MATRIX_FLOATS)
    result = shaped_like(sums, out_dtype := dtype if grad is None else torch.float32)
    sums, grad, out = map(flat, (sums, grad, result), (T.float32, dtype, out_dtype))
    with T.Kernel(T.ceildiv(out.shape[0], _STRIP), threads=256) as block:
        for i in T.Parallel(_STRIP):
            x = sums[at := block * _STRIP + i]
            out[at] = _ACTIVATIONS[activation](x) if grad is None else _slope(activation, x) * grad[at]
    return result


def bias_and_activation(bias: Any, activation: str | None) -> Epilogue:
    one_of(activation, "activation", _ACTIVATIONS)

    def epilogue(total: Any, batch: tuple[Any, ...], row: Any, col: Any) -> Any:
        return _ACTIVATIONS[activation](total if bias is None else total + T.float32(bias[col]))

    return epilogue


def _contiguous_axis(x: torch.Tensor) -> int:
    strides = x.stride()
    return -1 if strides[-1] == 1 else -2 if strides[-2] == 1 else 0


def open_factor(x: Any, shape: tuple[Any, ...], dtype: Any, is_inner_last: bool) -> Factor:
    """An argument of that `shape`, as a view whose last axis is contiguous if either of the last two is."""
    if (axis := calls.decided(_contiguous_axis, x)) == -2:
        x, shape = calls.derived(x.name, torch.transpose, x, -1, -2), (*shape[:-2], shape[-1], shape[-2])
    return Factor(calls.declare(x, strided(shape, dtype, axis != 0)), is_inner_last != (axis == -2))


def _schedule(out: torch.Tensor, k: int, sums_tokens: bool, in_bytes: int, transpose_b: bool) -> Schedule:
    shape, depth = tuple(out.shape), next_power_of_two(max(k, 64)) if sums_tokens else k
    batches = math.prod(shape[:-2])
    return choose(machine_of(out), shape[-2], shape[-1], depth, in_bytes, out.itemsize, transpose_b, batches)


@calls.Program
def gemm_into(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    activation: str | None = None,
    transpose_b: bool = False,
    sums_tokens: bool = False,
) -> None:
    """A factor has all the batch axes of `out`, or none."""
    ranks, dtype = [calls.rank_of(x) for x in (a, b)], calls.dtype_of(a, MATRIX_FLOATS)
    k, n = T.dynamic("k") if sums_tokens else calls.extent_of(a, -1), calls.extent_of(b, -1 - transpose_b)
    batches = [T.dynamic(f"batch{axis}") for axis in range(max(ranks) - 2)]
    left = open_factor(a, (*batches, ROWS, k)[-ranks[0] :], dtype, True)
    right = open_factor(b, (*batches, *((n, k) if transpose_b else (k, n)))[-ranks[1] :], dtype, transpose_b)
    sums = calls.declare(out, Form((*batches, ROWS, n), MATRIX_FLOATS))
    epilogue = bias_and_activation(calls.declare(bias, strided((n,), MATRIX_FLOATS)), activation)
    schedule = calls.scheduled(_schedule, out, k, sums_tokens, dtype.itemsize, right.is_inner_last)
    launch(*multiply_factors(left, right, sums, schedule, epilogue))


def _broadcast_batches(
    a: torch.Tensor, b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, tuple[int, ...]]:
    batches = a.shape[:-2]
    if b.shape[:-2] != batches:
        try:
            batches = torch.broadcast_shapes(batches, b.shape[:-2])
        except RuntimeError:
            reject("b", f"batch axes that broadcast with {tuple(batches)}", b)
        a, b = (x if x.dim() == 2 else x.expand(*batches, -1, -1) for x in (a, b))
    return a, b, batches


@operator(serves="gemm")
def dense_product(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    transpose_b: bool = False,
    out_dtype: torch.dtype | None = None,
    sums_tokens: bool = False,
) -> torch.Tensor:
    """`gemm`, without its gradient. If it `sums_tokens`, K is not compiled in."""
    a_shape, b_shape = shape_of(a, "a"), shape_of(b, "b")
    if len(a_shape) < 2 or len(b_shape) < 2:
        reject(*(("a", "rank 2 or more", a) if len(a_shape) < 2 else ("b", "rank 2 or more", b)))
    m, k = a_shape[-2], a_shape[-1]
    n, depth = (b_shape[-2], b_shape[-1]) if transpose_b else (b_shape[-1], b_shape[-2])
    if depth != k:
        remedy = f" (or pass transpose_b={not transpose_b})" if n == k else ""
        reject("b", f"{k} {'columns' if transpose_b else 'rows'}, one for each column of a{remedy}", b)
    dtype, batches = out_dtype or a.dtype, tuple(a_shape)[:-2]
    dtype_among(dtype, "out_dtype" if out_dtype else "a", MATRIX_FLOATS)
    if len(b_shape) > 2:
        a, b, batches = _broadcast_batches(a, b)
    result = out = empty(a, (*batches, m, n), dtype)
    if len(a_shape) > len(b_shape) == 2 and a.is_contiguous():
        a, out = a.view(rows := m * math.prod(batches), k), out.view(rows, n)
    if not only_allocates():
        gemm_into(a, b, bias, out, activation, transpose_b, sums_tokens)
    return result


def _summed_product(
    left: torch.Tensor, right: torch.Tensor, owner: torch.Tensor, sums_tokens: bool
) -> torch.Tensor:
    """`left @ right`, summed over the batch axes that `owner` lacks. They join the depth of the product."""
    batches = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    rank, wanted = len(batches), (1,) * (len(batches) + 2 - owner.dim()) + owner.shape[:-2]
    summed = [axis for axis in range(rank) if wanted[axis] != batches[axis]]
    kept = [axis for axis in range(rank) if axis not in summed]
    depth = math.prod([batches[axis] for axis in summed]) * left.shape[-1]

    def deepened(x: torch.Tensor) -> torch.Tensor:
        moved = x.expand(*batches, -1, -1).permute(*kept, *summed, rank, rank + 1)
        return moved.reshape(*[batches[axis] for axis in kept], depth, x.shape[-1])

    return _product(deepened(left.mT).mT, deepened(right), None, False, None, sums_tokens).view(owner.shape)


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
        return dense_product(a, b, bias, None, transpose_b, torch.float32 if wide else out_dtype, sums_tokens)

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
        return activate(sums, None, *options)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return activate(ctx.saved_tensors[0], grad.contiguous(), *ctx.options), None, None


def _product(a: Any, b: Any, bias: Any, *options: Any) -> torch.Tensor:
    if needs_gradient(a, b, bias):
        return apply("_Gemm", a, b, bias, *options, False)
    return dense_product(a, b, bias, None, *options)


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
        return dense_product(a, b, bias, activation, transpose_b, out_dtype)
    sums = apply("_Gemm", a, b, bias, transpose_b, out_dtype, False, activation is not None)
    return sums if activation is None else apply("_Activation", sums, activation, out_dtype or a.dtype)
