"""`pack_weight` and `quantized_gemm` against float64 products."""

import random

import pytest
import torch
from gemm_checks import BF16, F16, F32, assert_lean, blank, seeded  # noqa: F401

import zellige
from zellige.kernels import pack_weight, quantized_gemm, unpack_weight
from zellige.kernels._calls import traced
from zellige.templates.matmul_schedules import Tiles


def representable(n, k, bits, group):
    """A weight that packing keeps exactly, with other scales in each row and group."""
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (n, k // group, group))
    codes[..., 3] = -(2 ** (bits - 1))
    signs = torch.randint(2, (n, k // group, 1)) * 2 - 1
    return (codes * signs * 2.0 ** torch.randint(-6, -2, signs.shape)).flatten(1)


def packed_on(device, weight, *options):
    with zellige.target("cpu"):
        packed = pack_weight(weight, *options)
    return packed._replace(words=packed.words.to(device), scales=packed.scales.to(device))


def assert_near(result, expected, tolerance):
    assert (result.cpu() - expected).abs().max() <= tolerance * expected.abs().max()


def test_packing_keeps_what_the_format_can_hold(backend):
    weight = representable(5, 96, 8, 96).to(backend.device)
    weight[2] = 0
    assert torch.equal(unpack_weight(pack_weight(weight, "int8", 96)), weight)


def test_packing_rounds_to_the_nearest_code_and_keeps_nan(device):
    weight = torch.randn(40, 256, device=device)
    weight[1, 5] = torch.nan
    error = (unpack_weight(pack_weight(weight, "int4", 64)) - weight).view(40, 4, 64).abs()
    assert error[1, 0].isnan().all() and error.isnan().sum() == 64
    steps = (error / weight.view(40, 4, 64).abs().amax(2, keepdim=True) * 8)[2:]
    # Only a weight that is nearly the opposite of the largest lacks a code within half a step.
    assert steps.max() < 1.04 and (steps > 0.503).float().mean() < 0.01


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("target", ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_random_shapes_and_options(target, seed):
    pick, device = random.Random(seed), "cuda" if target == "cuda" else "cpu"
    m, dtype, bits = [(1, BF16, 4), (7, F32, 8), (19, F16, 4), (70, BF16, 8)][seed]
    group = pick.choice([32, 64, 96, 128, 256])
    n, k = pick.randint(1, 100), group * pick.randint(1, 3)
    a, weight, bias = torch.randn(m, k).to(dtype), representable(n, k, bits, group), torch.randn(n)
    packed = packed_on(device, weight, f"int{bits}", group)
    with zellige.target(target):
        result = quantized_gemm(a.to(device), packed, bias.to(device), "relu", F32)
    assert_near(result, (a.double() @ weight.double().T + bias).relu(), 1e-4)


def test_blocks_may_share_a_sum(backend):
    a, weight = torch.randn(3, 320).to(BF16), representable(40, 320, 4, 64)
    tiles = Tiles(8, 64, 128, 3, splits=2, swapped=True)
    packed = packed_on(backend.device, weight, "int4", 64)
    kernel = backend.compile(traced(quantized_gemm, a, packed, out_dtype=F32, schedule=tiles), out_idx=-1)
    result = kernel(a.to(backend.device), *packed[:2])
    assert_near(result, a.double() @ weight.double().T, 1e-4)


def test_activations_of_any_size_and_nan_stay_in_their_rows(device):
    weight = representable(24, 128, 8, 128)
    a = torch.randn(4, 128) * torch.tensor([[1e-30], [1e30], [0], [1]])
    a[3, 7] = torch.nan
    packed = packed_on(device, weight, "int8")
    result, expected = quantized_gemm(a.to(device), packed), a.double() @ weight.double().T
    for row in range(3):
        assert_near(result[row], expected[row], 1e-4)
    assert result[3].isnan().all()
    assert quantized_gemm(a[:0].to(device), packed).shape == (0, 24)


@pytest.mark.parametrize(("m", "bits", "group"), [(1, 4, 128), (7, 8, 32)])
def test_outliers_and_infinities_leave_the_other_activations_whole(device, m, bits, group):
    weight, a = representable(40, 256, bits, group), torch.randn(m, 256)
    weight[:, 130] = weight[:, 64:128:2] = 0
    a[-1, 130], a[0, 64:128:2] = 1e6, -1e30
    packed = packed_on(device, weight, f"int{bits}", group)
    assert_near(quantized_gemm(a.to(device), packed), a.double() @ weight.double().T, 1e-4)
    a[-1, :32], a[-1, 5] = 0, torch.inf
    result = quantized_gemm(a.to(device), packed).cpu()
    torch.testing.assert_close(result[-1], weight[:, 5] * torch.inf, equal_nan=True)
    assert result[:-1].isfinite().all()


@pytest.mark.parametrize(("m", "bits", "group"), [(1, 4, 128), (7, 8, 32)])
def test_every_result_on_a_cpu_is_as_accurate_as_with_bfloat16_activations(m, bits, group):
    sparse = representable(40, 256, bits, group) * (torch.rand(40, 256) < 0.02)
    lone = torch.full((m, 256), 1e6)
    lone[:, :40:33] = 1
    for weight in (torch.eye(40, 256), sparse, representable(40, 256, bits, group)):
        packed = pack_weight(weight, f"int{bits}", group)
        exact = unpack_weight(packed).double().T
        for a in (
            lone,
            *(torch.randn(m, 256) * (torch.randn(m, 256) * spread).exp() for spread in (0, 3, 15)),
        ):
            error = quantized_gemm(a, packed) - a.double() @ exact
            assert (error.abs() <= 2**-8 * (a.double().abs() @ exact.abs())).all()


@pytest.mark.parametrize(("dtype", "sizes"), [(F16, [1e-6, 2e-5, 6e4]), (F32, [1e-39, 1e-37, 3.4e38])])
def test_packing_keeps_the_least_and_the_greatest_weights(device, dtype, sizes):
    weight = (torch.linspace(-1, 0.9, 32) * torch.tensor(sizes)[:, None]).to(dtype)
    error = unpack_weight(pack_weight(weight.to(device), "int8", 32)).cpu() - weight
    assert (error.abs().amax(1) <= torch.tensor(sizes) * torch.tensor([0.05, 0.005, 0.005])).all()


def test_a_scale_need_not_fit_float16_activations(backend):
    weight, a = representable(16, 64, 8, 64) * 2.0**-20, (torch.eye(70, 64) * 1024).to(F16)
    result = quantized_gemm(
        a.to(backend.device), packed_on(backend.device, weight, "int8", 64), out_dtype=F32
    )
    assert torch.equal(result.cpu(), a.float() @ weight.to(F16).float().T)


def test_it_runs_under_torch_compile_and_has_no_gradient():
    def layer(a, weight):
        return quantized_gemm(a, pack_weight(weight, "int8")) + 1

    a, weight = torch.randn(4, 128), torch.randn(24, 128)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(a, weight), layer(a, weight))
    with pytest.raises(RuntimeError, match="gradient"):
        layer(a.requires_grad_(), weight).sum().backward()


def test_a_bad_argument_is_named():
    weight = torch.randn(24, 128)
    packed = pack_weight(weight, "int8")
    for message, call in {
        "'fmt'": lambda: pack_weight(weight, "int3"),
        "'group_size'": lambda: pack_weight(weight, "int4", 96),
        "'b'": lambda: quantized_gemm(weight, weight),
        "'a'": lambda: quantized_gemm(torch.ones(4, 256), packed),
        "'b_words'": lambda: quantized_gemm(weight[:4], packed._replace(shape=(40, 128))),
    }.items():
        with pytest.raises(zellige.errors.ArgumentError, match=message):
            call()


@pytest.mark.parametrize(("m", "bits"), [(16, 8), (4096, 4)])
def test_hopper_streams_the_weights_by_tma_and_converts_none(m, bits):
    weight = blank(1792, 128 * bits, 16, dtype=torch.int32), blank(1792, 32, 16), (28672, 4096)
    with zellige.target("simulator:sm_90a"):
        source = assert_lean(traced(quantized_gemm, blank(m, 4096), weight))
    assert "wgmma" in source and "cp.async.c" not in source and "(float)" not in source
    assert "b_words_view_phase" not in source  # They share the activations' ring.
