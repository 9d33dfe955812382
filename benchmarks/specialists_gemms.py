"""Scaled, grouped and quantised matrix products, beside DeepGEMM and PyTorch."""

from functools import partial

import torch
from harness import DEVICE, randn
from specialist_rows import Row, ints, rescheduled

from zellige import kernels
from zellige.kernels._matmul import quantized, scaled
from zellige.templates import grouped

TALL_FP8 = [{"scaled_together": 2}, {"stages": 4, "staged": False}, {"cols": 128, "stages": 5}]
SHORT_FP8 = [{"scaled_together": 2}, {"cols": 32}, {"cols": 128}]
TALL_GROUPED = [
    {"stages": 4, "staged": False},
    {"cols": 192, "stages": 4},
    {"cols": 128, "stages": 5},
    {"rows": 144, "cols": 128, "stages": 5, "swapped": True},
    {"rows": 144, "cols": 256, "stages": 3, "swapped": True},
    {"rows": 96, "cols": 256, "stages": 4, "swapped": True},
]
FEW_QUANTIZED = [
    {"depth": 256},
    {"splits": 2},
    {"stages": 8},
    {"cols": 128, "threads": 256},
    {"cols": 128},
]


def fp8_rows(m, k):
    return kernels.quant.per_token_cast(randn(m, k), "e4m3", 128, use_tma_aligned_col_major_sf=True)


def fp8_weight(n, k):
    return kernels.quant.per_block_cast(randn(n, k), "e4m3", (128, 128))


def deep_gemm_call(name, a, b, out, *rest):
    import deep_gemm

    def call():
        getattr(deep_gemm, name)(a, b, out, *rest)
        return out

    return call


def fp8_gemm(m, n, k):
    a, b = fp8_rows(m, k), fp8_weight(n, k)
    ours, peer = partial(kernels.fp8_gemm, a, b), partial(deep_gemm_call, "fp8_gemm_nt", a, b, randn(m, n))
    variants = rescheduled(ours, scaled, "choose_scaled", TALL_FP8 if m > 128 else SHORT_FP8)
    return Row(ours, "DeepGEMM", peer, m * n * k, m * k + n * k + 2 * m * n, variants)


def grouped_fp8_gemm(experts, rows, n, k):
    m = experts * rows
    a, b = (
        fp8_rows(m, k),
        tuple(map(torch.stack, zip(*(fp8_weight(n, k) for _ in range(experts)), strict=True))),
    )
    ours = partial(kernels.fp8_grouped_gemm, a, b, ints(range(rows, m + 1, rows)))
    peer = partial(
        deep_gemm_call, "m_grouped_fp8_gemm_nt_contiguous", a, b, randn(m, n), ints(range(m)) // rows
    )
    variants = rescheduled(ours, scaled, "choose_scaled", TALL_FP8)
    return Row(ours, "DeepGEMM", peer, m * n * k, m * k + b[0].nbytes + 2 * m * n, variants)


def routed(tokens, experts=128, chosen=8, n=1536, k=2048):
    counts = (
        torch.rand(tokens, experts, device=DEVICE).topk(chosen).indices.flatten().bincount(minlength=experts)
    )
    a, b = randn(tokens * chosen, k), randn(experts, n, k)
    return (
        a,
        b,
        counts.cumsum(0).int(),
        2 * len(a) * n * k,
        int(counts.count_nonzero()) * b[0].nbytes + a.nbytes,
    )


def grouped_gemm(tokens, **sizes):
    a, b, ends, flops, size = routed(tokens, **sizes)
    ours = partial(kernels.grouped_gemm, a, b.mT, ends, 1)
    variants = rescheduled(ours, grouped, "choose_grouped", TALL_GROUPED * (tokens > 1))
    return Row(ours, "PyTorch", lambda: partial(torch._grouped_mm, a, b.mT, ends), flops, size, variants)


def grouped_gemm_backward(tokens, **sizes):
    a, b, ends, flops, size = routed(tokens, **sizes)
    inputs, grad = (a.requires_grad_(), b.requires_grad_()), randn(len(a), b.shape[1])

    def backward(product):
        return partial(torch.autograd.grad, product(a, b.mT, ends), inputs, grad, retain_graph=True)

    ours = backward(partial(kernels.grouped_gemm, token_alignment=1))
    return Row(ours, "PyTorch", partial(backward, torch._grouped_mm), 2 * flops, 2 * size)


def int4_gemm(m, n=28672, k=4096, group=128):
    a, b = randn(m, k), kernels.pack_weight(randn(n, k), "int4", group)

    def peer():
        scales = b.scales.transpose(0, 1).flatten(1)
        codes = (kernels.unpack_weight(b) / scales.T.repeat_interleave(group, 1) + 8).round().byte()
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        with_zeros = torch.stack([scales, torch.zeros_like(scales)], 2)
        return partial(torch._weight_int4pack_mm, a, packed, group, with_zeros)

    ours = partial(kernels.quantized_gemm, a, b)
    variants = rescheduled(ours, quantized, "choose_quantized", FEW_QUANTIZED * (m > 1))
    return Row(ours, "PyTorch", peer, 2 * m * n * k, b.words.nbytes + b.scales.nbytes, variants)


ROWS = {
    "fp8 gemm 4096x7168x16384": partial(fp8_gemm, 4096, 7168, 16384),
    "fp8 gemm 64x7168x16384": partial(fp8_gemm, 64, 7168, 16384),
    "grouped fp8 gemm 8x4096x4096x7168": partial(grouped_fp8_gemm, 8, 4096, 4096, 7168),
    "grouped gemm 4096 tokens": partial(grouped_gemm, 4096),
    "grouped gemm 1 token": partial(grouped_gemm, 1),
    "grouped gemm backward 4096 tokens": partial(grouped_gemm_backward, 4096),
    "int4 gemm 1 token": partial(int4_gemm, 1),
    "int4 gemm 16 tokens": partial(int4_gemm, 16),
}
