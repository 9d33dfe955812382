"""`grouped_gemm` and `fp8_grouped_gemm` against a loop over the experts."""

import random

import pytest
import torch
from gemm_checks import BF16, F16, F32, assert_lean, blank, integers, seeded  # noqa: F401

import zellige
from zellige.kernels import fp8_grouped_gemm, gemm, grouped_gemm, quant
from zellige.kernels._calls import traced
from zellige.kernels._matmul.grouped import grouped_product
from zellige.templates.matmul_schedules import Tiles

TARGETS = ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def route(counts, alignment, tail=0):
    """Each expert's rows, their ends, and a row count."""
    spans, end = [], 0
    for count in counts:
        start = -(-end // alignment) * alignment
        spans.append(slice(start, end := start + count))
    return spans, torch.tensor([span.stop for span in spans], dtype=torch.int32), end + tail


def by_loop(a, b, spans):
    out = a.new_zeros(len(a), b.shape[2])
    for span, weight in zip(spans, b, strict=True):
        out[span] = a[span] @ weight
    return out


def padded_with_nan(x, spans):
    padded = torch.full_like(x, torch.nan)
    for span in spans:
        padded[span] = x[span]
    return padded


def results(function, a, b, grad):
    out = function(a.requires_grad_(), b.requires_grad_())
    return out, *torch.autograd.grad(out, (a, b), grad)


@pytest.mark.parametrize(("seed", "alignment", "most", "dtype"), [(0, 3, 150, BF16), (1, 1, 1, F16)])
@pytest.mark.parametrize("target", TARGETS)
def test_random_routes_give_the_loops_values_and_gradients(target, seed, alignment, most, dtype):
    pick, device = random.Random(seed), "cuda" if target == "cuda" else "cpu"
    counts = pick.sample([0, 0, most, pick.randint(1, most)], 4)
    (spans, ends, m), n, k = route(counts, alignment, pick.randint(0, 3)), *pick.sample([8, 24, 40], 2)
    a, grad = (padded_with_nan(integers(m, width, dtype=dtype), spans) for width in (k, n))
    b = integers(4, n, k, dtype=dtype).mT if seed % 2 == 0 else integers(4, k, n, dtype=dtype)
    expected = results(lambda a, b: by_loop(a, b, spans), a.double(), b.double(), grad.double())
    with zellige.target(target):
        tensors = (x.to(device) for x in (a, b, grad))
        got = results(lambda a, b: grouped_gemm(a, b, ends.to(device), alignment), *tensors)
    assert all(torch.equal(x.cpu(), y.to(dtype)) for x, y in zip(got, expected, strict=True))


@pytest.mark.parametrize("target", TARGETS[1:])
def test_float32_weights_get_their_gradient_from_tensor_cores(target):
    (spans, ends, m), device = route([40, 0, 7], 1, 2), "cuda" if target == "cuda" else "cpu"
    a, b = (padded_with_nan(integers(m, 64, dtype=F32), spans) for _ in range(2))
    tiles = Tiles(64, 64, 32, 2, swapped=True, in_halves=True)
    program = traced(grouped_product, a, b, ends, 1, True, F32, schedule=tiles)
    got = zellige.compile(program, out_idx=-1, target=target)(a.to(device), b.to(device), ends.to(device))
    assert torch.equal(got.cpu(), torch.stack([a[rows].T @ b[rows] for rows in spans]))


@pytest.mark.parametrize("target", TARGETS[1:])
def test_fewer_rows_than_experts_find_their_own(target):
    (spans, ends, m), device = route([0, 2, 0, 0, 1], 1, 1), "cuda" if target == "cuda" else "cpu"
    a, b = padded_with_nan(integers(m, 264), spans), integers(5, 11, 264)
    with zellige.target(target):
        out = grouped_gemm(a.to(device), b.to(device), ends.to(device), 1, True, F32)
    assert torch.equal(out.cpu(), by_loop(a.float(), b.float().mT, spans))


@pytest.mark.parametrize("target", TARGETS[1:])
def test_blocks_may_share_an_experts_sum(target):
    (spans, ends, m), tiles = route([0, 21, 3], 4, 2), Tiles(16, 64, 64, 2, splits=2, swapped=True)
    a, b = integers(m, 136), integers(3, 136, 16)
    kernel = zellige.compile(
        traced(grouped_product, a, b, ends, 4, False, F32, schedule=tiles), out_idx=-1, target=target
    )
    out = kernel(*(x.to("cuda" if target == "cuda" else "cpu") for x in (a, b, ends)))
    assert torch.equal(out.cpu(), by_loop(a.float(), b.float(), spans))


def test_it_has_second_derivatives_when_compiled_and_takes_the_librarys_alignment():
    spans, ends, m = route([3, 0, 5], 128)
    inputs = [integers(*shape, dtype=F32).requires_grad_() for shape in ((m, 8), (3, 8, 8))]

    def derivatives(function):
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    def layer(a, b):
        return grouped_gemm(a, b, ends, transpose_b=True)

    expected = derivatives(lambda a, b: by_loop(a, b.mT, spans))
    torch.testing.assert_close(derivatives(torch.compile(layer, backend="eager", fullgraph=True)), expected)
    out = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs)
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), inputs), expected[0])


@pytest.mark.parametrize("ends", [[2, 1, 3], [-1, 2, 3], [1, 2, 5]])
@pytest.mark.parametrize("target", ["cpu", "simulator"])
def test_ends_that_fall_or_pass_the_rows_raise(target, ends):
    with zellige.target(target), pytest.raises(zellige.errors.ExecutionError, match="experts' ends"):
        grouped_gemm(torch.ones(4, 8), torch.ones(3, 8, 8), torch.tensor(ends, dtype=torch.int32), 1)


def test_no_rows_give_a_gradient_of_zero_and_a_wrong_expert_count_is_named():
    a, b, ends = torch.ones(0, 8), torch.ones(3, 8, 8), torch.zeros(3, dtype=torch.int32)
    out, _, of_b = results(lambda a, b: grouped_gemm(a, b, ends, 1), a, b, a)
    assert out.shape == (0, 8) and not of_b.any()
    with pytest.raises(zellige.errors.ArgumentError, match="'b'"):
        grouped_gemm(a, b[:2], ends, 1)


def quantised(device, rows, weights, **layout):
    """The pairs on `device`, and the values that they stand for."""
    with zellige.target("cpu"):
        a = quant.per_token_cast(rows * torch.rand(len(rows), 1), "e4m3", 128, **layout)
        ramp = torch.linspace(0.2, 3, weights.shape[1])[:, None] * torch.linspace(4, 0.3, weights.shape[2])
        each = [quant.per_block_cast(weight * ramp, "e4m3", (128, 128)) for weight in weights]
        exact = (
            quant.cast_back(a, "fp32", (1, 128)),
            torch.stack([quant.cast_back(w, "fp32", (128, 128)) for w in each]),
        )
    a = tuple(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device).copy_(t) for t in a)
    return a, tuple(torch.stack(parts).to(device) for parts in zip(*each, strict=True)), exact


def assert_near(result, expected):
    assert (result.cpu() - expected).norm() / expected.norm() < (1e-3 if result.is_cuda else 1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_fp8_rows_get_their_experts_scales(target):
    alignment, col_major = (1, False) if target == "cpu" else (32, True)
    (spans, ends, m), device = route([5, 0, 40], alignment, 3), "cuda" if target == "cuda" else "cpu"
    rows, weights = padded_with_nan(torch.randn(m, 256), spans), torch.randn(3, 136, 256)
    a, b, exact = quantised(device, rows, weights, use_tma_aligned_col_major_sf=col_major)
    layer = (
        torch.compile(fp8_grouped_gemm, backend="aot_eager", fullgraph=True)
        if target == "cpu"
        else fp8_grouped_gemm
    )
    with zellige.target(target):
        assert_near(
            layer(a, b, ends.to(device), alignment, out_dtype=F32), by_loop(exact[0], exact[1].mT, spans)
        )


def test_hopper_kernels_neither_spill_nor_serialise():
    a, ends = blank(32768, 2048), blank(128, dtype=torch.int32)
    rows = blank(32768, 7168, dtype=torch.float8_e4m3fn), blank(56, 32768, dtype=F32).T
    weights = blank(8, 4096, 7168, dtype=torch.float8_e4m3fn), blank(8, 32, 56, dtype=F32)
    with zellige.target("simulator:sm_90a"):
        source = assert_lean(traced(grouped_product, a, blank(128, 1536, 2048).mT, ends, 1, False, BF16))
        assert all(text in source for text in ("wgmma", "bulk.tensor.2d.global.shared", "worker"))
        assert "wgmma" in assert_lean(traced(grouped_product, a, blank(32768, 1536), ends, 1, True, BF16))
        assert "cp.async.c" not in assert_lean(traced(fp8_grouped_gemm, rows, weights, ends[:8], 128))


def test_gemms_gradient_compiles_nothing_for_a_new_token_count(monkeypatch):
    weight = integers(8, 8, dtype=F32).requires_grad_()
    for tokens in (9, 11):
        a = integers(tokens, 8, dtype=F32)
        assert torch.equal(*(torch.autograd.grad(y.sum(), weight)[0] for y in (gemm(a, weight), a @ weight)))
        monkeypatch.setattr(zellige, "compile", None)
