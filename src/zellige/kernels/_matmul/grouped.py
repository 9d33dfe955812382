"""`grouped_gemm`: each expert's rows times its weight. Its gradients can be differentiated again."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels import config
from zellige.kernels._calls import Form, fixed, tile_function
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, positive, shape_of
from zellige.kernels._dispatch import apply, layer, needs_gradient
from zellige.kernels._macros import like
from zellige.kernels._matmul.dense import ROWS, in_common_dtype, open_factor
from zellige.templates import grouped
from zellige.templates.grids import launch
from zellige.templates.machines import Machine
from zellige.templates.matmul import unchanged
from zellige.templates.matmul_schedules import Problem
from zellige.templates.matvec import Held, choose_held, expert_of, multiply_held

EXPERTS = fixed("experts")
ENDS: Any = Form((EXPERTS,), T.int32)


def alignment_of(given: int | None) -> int:
    """The multiple at which the rows of each expert start."""
    alignment = config.get_token_alignment() if given is None else given
    positive(alignment, "token_alignment")
    return alignment


def _schedule(machine: Machine, m: int, sizes: Problem, alignment: int, sums_rows: bool) -> Any:
    if sums_rows:
        return grouped.choose_by_expert(machine, sizes._replace(m=sizes.k, k=m))
    is_by_row = machine.is_gpu and 0 < m <= sizes.batches and alignment == 1 and sizes.transpose_b
    held = is_by_row and choose_held(sizes.k, sizes.in_bytes, 0)
    return held or grouped.choose_grouped(machine, Problem(m, *sizes[1:]), alignment)


@tile_function(serves="grouped_gemm")
def grouped_product(
    a: torch.Tensor,
    b: torch.Tensor,
    psum_num_tokens_per_expert: ENDS,
    alignment: int,
    sums_rows: bool,
    dtype: Any,
) -> torch.Tensor:
    """`a[rows] @ b[expert]`, or if it `sums_rows`, `a[rows].T @ b[rows]` for each expert."""
    k, n, experts = calls.extent_of(a, 1), calls.extent_of(b, -1), calls.known(EXPERTS)
    left = open_factor(a, (ROWS, k), given := calls.dtype_of(a, MATRIX_FLOATS), not sums_rows)
    right = open_factor(b, (ROWS, n) if sums_rows else (experts, k, n), given, False)
    out = like(Form((experts, k, n) if sums_rows else (ROWS, n), dtype or given))
    if calls.launches():
        sizes = Problem(0, n, k, given.itemsize, out.dtype.bytes, right.is_inner_last, experts)
        schedule = calls.scheduled(_schedule, calls.machine(), ROWS, sizes, alignment, sums_rows)
        factors, routing = (left, right), grouped.Routing(psum_num_tokens_per_expert, alignment, ROWS)
        if isinstance(schedule, Held):
            launch(multiply_held(*factors, out, schedule, unchanged, lambda row, _: expert_of(routing, row)))
        else:
            template = grouped.sum_by_expert if sums_rows else grouped.multiply_grouped
            launch(*template(*factors, routing, out, schedule))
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
    alignment = alignment_of(token_alignment)
    return _product(a, b.mT if transpose_b else b, psum_num_tokens_per_expert, alignment, False, out_dtype)
