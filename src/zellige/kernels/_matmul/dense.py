"""`gemm`: a matrix product of any shape, with a fused bias and activation.

Its gradients are products too, so they can be differentiated again.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

import zellige.language as T
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, one_of, reject, shape_of
from zellige.kernels._dispatch import apply, compiled, empty, layer, only_allocates, operator
from zellige.kernels._macros import floats, strided
from zellige.templates.grids import launch
from zellige.templates.integers import next_power_of_two
from zellige.templates.machines import machine_of
from zellige.templates.matmul import Epilogue, multiply
from zellige.templates.matmul_schedules import Schedule, choose

_STRIP = 2048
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


def _trace_activate(activation: str, dtype: torch.dtype, is_backward: bool) -> Any:
    check_epilogue(None, activation, dtype)
    n, out_dtype = T.dynamic("n", "int64"), T.float32 if is_backward else dtype

    @T.prim_func
    def activate(sums: floats(n), grad: T.Tensor((n,), dtype), out: T.Tensor((n,), out_dtype)) -> None:
        with T.Kernel(T.ceildiv(n, _STRIP), threads=256) as block:
            for i in T.Parallel(_STRIP):
                x = sums[at := block * _STRIP + i]
                out[at] = _slope(activation, x) * grad[at] if is_backward else _ACTIVATIONS[activation](x)

    return activate


@operator()
def activate(sums: torch.Tensor, grad: Any, activation: str, dtype: torch.dtype) -> torch.Tensor:
    """The activation of float32 `sums` in `dtype`; or, given that result's `grad`, their gradient."""
    out = empty(sums, sums.shape, dtype if grad is None else sums.dtype)
    kernel = compiled(sums, _trace_activate, activation, dtype, grad is not None)
    kernel(sums.view(-1), grad if grad is None else grad.view(-1), out.view(-1))
    return out


def check_epilogue(bias_dtype: torch.dtype | None, activation: str | None, out_dtype: torch.dtype) -> None:
    dtype_among(bias_dtype or out_dtype, "bias" if bias_dtype else "out_dtype", MATRIX_FLOATS)
    dtype_among(out_dtype, "out_dtype", MATRIX_FLOATS)
    one_of(activation, "activation", _ACTIVATIONS)


def bias_and_activation(bias: Any, activation: str | None) -> Epilogue:
    def epilogue(total: Any, batch: tuple[Any, ...], row: Any, col: Any) -> Any:
        return _ACTIVATIONS[activation](total if bias is None else total + T.float32(bias[col]))

    return epilogue


def trace_gemm(
    schedule: Schedule,
    dtype: torch.dtype,
    n: int,
    k: Any,
    a_layout: tuple[int, bool, bool] = (2, False, True),
    b_layout: tuple[int, bool, bool] = (2, True, True),
    bias_dtype: torch.dtype | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """A layout is the rank, whether the matrices are transposed, and whether their last stride is 1.

    A `k` of None is given at run time.
    """
    k = T.dynamic("k") if k is None else k
    (a_rank, transpose_a, a_is_unit), (b_rank, transpose_b, b_is_unit) = a_layout, b_layout
    dtype_among(dtype, "a", MATRIX_FLOATS)
    check_epilogue(bias_dtype, activation, out_dtype or dtype)
    m, batches = T.dynamic("m"), [T.dynamic(f"batch{axis}") for axis in range(max(a_rank, b_rank) - 2)]
    a_shape = (*batches, *((k, m) if transpose_a else (m, k)))[-a_rank:]
    b_shape = (*batches, *((n, k) if transpose_b else (k, n)))[-b_rank:]

    @T.prim_func
    def gemm(
        a: strided("a", a_shape, dtype, a_is_unit),
        b: strided("b", b_shape, dtype, b_is_unit),
        bias: strided("bias", (n,), bias_dtype or dtype),
        out: T.Tensor((*batches, m, n), T.dtype(out_dtype or dtype)),
    ) -> None:
        epilogue = bias_and_activation(bias if bias_dtype else None, activation)
        launch(*multiply(a, b, out, schedule, transpose_a, transpose_b, epilogue))

    return gemm


def along_memory(x: torch.Tensor, is_transposed: bool) -> tuple[torch.Tensor, tuple[int, bool, bool]]:
    """A view whose last axis is contiguous if either of the last two is, and its layout."""
    strides = x.stride()
    if strides[-1] != 1 and strides[-2] == 1:
        return x.mT, (len(strides), not is_transposed, True)
    return x, (len(strides), is_transposed, bool(strides[-1] == 1))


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
    if bias is not None:
        shape_of(bias, "bias", 1)
    dtype, batches = a.dtype, tuple(a_shape)[:-2]
    dtype_among(out_dtype or dtype, "out_dtype" if out_dtype else "a", MATRIX_FLOATS)
    if len(b_shape) > 2:
        a, b, batches = _broadcast_batches(a, b)
    result = out = empty(a, (*batches, m, n), out_dtype or dtype)
    if len(a_shape) > len(b_shape) == 2 and a.is_contiguous():
        m, batches = m * math.prod(batches), ()
        a, out = a.view(m, k), out.view(m, n)
    (a, a_layout), (b, b_layout) = along_memory(a, False), along_memory(b, bool(transpose_b))
    if only_allocates():
        return result
    depth, fixed = (next_power_of_two(max(k, 64)), None) if sums_tokens else (k, k)
    machine, bias_dtype = machine_of(a), None if bias is None else bias.dtype
    schedule = choose(machine, m, n, depth, dtype.itemsize, out.itemsize, b_layout[1], math.prod(batches))
    epilogue = bias_dtype, activation, out_dtype
    compiled(a, trace_gemm, schedule, dtype, n, fixed, a_layout, b_layout, *epilogue)(a, b, bias, out)
    return result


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


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)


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
