"""`grouped_gemm`: each expert's rows times its weight. Its gradients can be differentiated again."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels import config
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, not_empty, positive, shape_of
from zellige.kernels._dispatch import apply, compiled, empty, layer, only_allocates, operator
from zellige.kernels._macros import strided
from zellige.kernels._matmul.dense import along_memory, in_common_dtype, needs_gradient
from zellige.templates import grouped
from zellige.templates.grids import launch
from zellige.templates.machines import machine_of
from zellige.templates.matmul import Factor, unchanged
from zellige.templates.matmul_schedules import Problem, Schedule
from zellige.templates.matvec import Held, choose_held, expert_of, multiply_held


def routing_of(psum: Any, alignment: int | None) -> tuple[int, int]:
    """The number of experts, and the multiple at which the rows of each start."""
    (experts,) = shape_of(psum, "psum_num_tokens_per_expert", 1)
    not_empty("psum_num_tokens_per_expert", experts)
    alignment = config.get_token_alignment() if alignment is None else alignment
    positive(alignment, "token_alignment")
    return experts, alignment


def trace_grouped_gemm(
    schedule: Any, dtype: Any, sizes: tuple[int, ...], layouts: Any, sums_rows: bool, out_dtype: Any
) -> Any:
    """`sizes` are the experts, the alignment, and the columns of `a` and `b`. Layouts are `gemm`'s."""
    m, (experts, alignment, k, n) = T.dynamic("m"), sizes
    (_, a_is_flipped, a_is_unit), (_, b_is_flipped, b_is_unit) = layouts
    depth, batch = (m, ()) if sums_rows else (k, (experts,))

    @T.prim_func
    def grouped_gemm(
        a: strided("a", (k, m) if a_is_flipped else (m, k), dtype, a_is_unit),
        b: strided("b", (*batch, *((n, depth) if b_is_flipped else (depth, n))), dtype, b_is_unit),
        psum_num_tokens_per_expert: T.Tensor((experts,), T.int32),
        out: T.Tensor((experts, k, n) if sums_rows else (m, n), T.dtype(out_dtype)),
    ) -> None:
        factors = Factor(a, a_is_flipped == sums_rows), Factor(b, b_is_flipped)
        routing = grouped.Routing(psum_num_tokens_per_expert, alignment, m)
        if isinstance(schedule, Held):
            launch(multiply_held(*factors, out, schedule, unchanged, lambda row, _: expert_of(routing, row)))
        else:
            template = grouped.sum_by_expert if sums_rows else grouped.multiply_grouped
            launch(*template(*factors, routing, out, schedule))

    return grouped_gemm


@operator(serves="grouped_gemm")
def grouped_product(
    a: Any, b: Any, psum: Any, alignment: int, sums_rows: bool, out_dtype: Any
) -> torch.Tensor:
    """`a[rows] @ b[expert]`, or if it `sums_rows`, `a[rows].T @ b[rows]` for each expert."""
    (m, k), n, experts, dtype = a.shape, b.shape[-1], psum.shape[0], a.dtype
    out = empty(a, (experts, k, n) if sums_rows else (m, n), out_dtype or dtype)
    if only_allocates():
        return out
    (a, a_layout), (b, b_layout) = along_memory(a, False), along_memory(b, False)
    machine, problem = machine_of(a), Problem(m, n, k, dtype.itemsize, out.itemsize, b_layout[1], experts)
    if sums_rows:
        schedule: Schedule | Held = grouped.choose_by_expert(machine, problem._replace(m=k, k=m))
    else:
        is_by_row = machine.is_gpu and 0 < m <= experts and alignment == 1 and all(b_layout)
        held = is_by_row and choose_held(k, dtype.itemsize, 0)
        schedule = held or grouped.choose_grouped(machine, problem, alignment)
    constants = dtype, (experts, alignment, k, n), (a_layout, b_layout), sums_rows, out.dtype
    compiled(a, trace_grouped_gemm, schedule, *constants)(a, b, psum, out)
    return out


def _product(a: Any, b: Any, *rest: Any) -> torch.Tensor:
    return apply("_GroupedGemm", a, b, *rest) if needs_gradient(a, b) else grouped_product(a, b, *rest)


@layer
class _GroupedGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, psum: Any, alignment: int, sums_rows: bool, out_dtype: Any) -> Any:
        ctx.save_for_backward(a, b, psum)
        ctx.alignment, ctx.sums_rows = alignment, sums_rows
        return grouped_product(a, b, psum, alignment, sums_rows, out_dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b, psum = ctx.saved_tensors
        (a, b, grad), of_a, of_b = in_common_dtype(a, b, grad, grad.dtype), None, None

        def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            return _product(left, right, psum, ctx.alignment, right.dim() == 2, None)

        if ctx.needs_input_grad[0]:
            of_a = product(b, grad.mT) if ctx.sums_rows else product(grad, b.mT)
        if ctx.needs_input_grad[1]:
            # A gradient that lies as its weight does is not copied again.
            of_b = product(grad, a).mT if not ctx.sums_rows and b.stride(1) == 1 else product(a, grad)
        return of_a, of_b, None, None, None, None


def grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    psum_num_tokens_per_expert: torch.Tensor,
    token_alignment: int | None = None,
    transpose_b: bool = False,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`a[rows] @ b[e]` for the rows of each expert `e`, and zeros in the padding between them.

    `a` is `(M, K)`; `b` is `(experts, K, N)`, or `(experts, N, K)` with `transpose_b`. An expert's rows end
    at its entry of the third argument, and the next one's start at a multiple of `token_alignment`.
    """
    shape_of(a, "a", 2)
    shape_of(b, "b", 3)
    dtype_among(a.dtype, "a", MATRIX_FLOATS)
    dtype_among(out_dtype or a.dtype, "out_dtype", MATRIX_FLOATS)
    alignment = routing_of(psum_num_tokens_per_expert, token_alignment)[1]
    return _product(a, b.mT if transpose_b else b, psum_num_tokens_per_expert, alignment, False, out_dtype)
