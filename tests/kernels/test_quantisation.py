"""Rounding, degenerate blocks and the layouts of scales, against values worked out apart from the library."""

import ml_dtypes
import numpy as np
import pytest
import torch

import zellige
from zellige import kernels
from zellige.kernels import quant
from zellige.kernels.testing.numeric import assert_equal, check_bias

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
PACKED = {"round_sf": True, "use_packed_ue8m0": True}


@pytest.fixture(autouse=True)
def default_config():
    yield
    kernels.config.reset_runtime_config()


def normal(*shape, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def edges(levels):
    """Each level, each midpoint and its neighbours, and what lies beyond, in both signs."""
    middles = (levels[1:] + levels[:-1]) / 2
    beyond = torch.tensor([levels[-1] * 1.2, 1e30, torch.inf, 1e-42])
    values = torch.cat(
        (levels, middles, middles.nextafter(levels[1:]), middles.nextafter(levels[:-1]), beyond)
    )
    return torch.cat((values, -values))


def rounded_by_ml_dtypes(x, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return torch.from_numpy(np.clip(x.numpy(), -limit, limit).astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "oracle"), [(E4M3, ml_dtypes.float8_e4m3fn), (torch.float8_e5m2, ml_dtypes.float8_e5m2)]
)
def test_fp8_rounds_to_even_and_saturates(backend, dtype, oracle):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    decoded = quant.cast(codes.to(backend.device), torch.float32).cpu()
    torch.testing.assert_close(decoded, codes.float(), rtol=0, atol=0, equal_nan=True)
    x = edges(decoded[:128][decoded[:128].isfinite()])
    # One element more at the front moves every value to another lane, and off the vectors' alignment.
    for skipped in (0, 1):
        shifted = torch.cat((x[:skipped], x)).to(backend.device)[skipped:]
        assert_equal(quant.cast(shifted, dtype).cpu().float(), rounded_by_ml_dtypes(x, oracle))
    assert quant.cast(torch.tensor([torch.nan], device=backend.device), dtype).float().isnan().all()


def test_e2m1_rounds_to_even_and_keeps_the_sign_of_zero(backend):
    x = edges(torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]))[None]
    data = quant.per_token_cast_with_precomputed_sf(
        x.to(backend.device), "e2m1", 128, torch.ones(1, 1, device=backend.device)
    )
    assert_equal(quant.unpack_from_e2m1fn_x2(data).cpu(), rounded_by_ml_dtypes(x, ml_dtypes.float4_e2m1fn))


def test_bfloat16_keeps_subnormals_and_rounds_ties_to_even(device):
    x = edges(torch.tensor([*range(300), *range(0x3F80, 0x3F90)], dtype=torch.int16).view(BF16).float())
    assert_equal(quant.cast(x.to(device), BF16).cpu(), x.to(BF16))


@pytest.mark.parametrize("size", [0.0, 1e-23, 1e-41, 3e38])
@pytest.mark.parametrize(
    ("fmt", "options"), [("e4m3", {}), ("e2m1", {}), ("e2m1", PACKED), ("e4m3", {"use_e4m3_sf": True})]
)
def test_finite_data_stays_finite(device, fmt, options, size):
    x = (normal(3, 256).tanh() * size / 2).to(device)
    quantized = quant.per_token_cast(x, fmt, 128, **options)
    for got, want in zip(quantized, kernels.torch.cast(x, fmt, (1, 128), **options), strict=True):
        assert_equal(got, want)
    assert quant.per_token_cast_back(quantized, "fp32", 128).isfinite().all()


def test_a_block_of_zeros_gets_the_scale_of_the_floor(device):
    zeros = torch.zeros(1, 128, device=device)
    assert quant.per_token_cast_with_sf_only(zeros, "e4m3", 128).item() == pytest.approx(1e-4 / 448)
    kernels.set_amax_clamp_for_quant("e4m3", False, 112.0)
    assert quant.per_token_cast_with_sf_only(zeros, "e4m3", 128).item() == 0.25


def test_packed_scales_are_rounded_up_and_keep_to_their_bytes(device):
    exponents = torch.tensor([-20, 100, 0, 3, -7])
    x = (448 * 0.51 * 2.0**exponents).repeat_interleave(32).expand(3, -1).to(device)
    sf = quant.per_token_cast_with_sf_only(x, "e4m3", 32, use_tma_aligned_col_major_sf=True, **PACKED)
    assert (sf.shape, sf.stride()) == ((3, 2), (1, 4))
    assert sf.contiguous().view(torch.uint8).tolist() == [[107, 227, 127, 130, 120, 0, 0, 0]] * 3


def test_scales_have_the_strides_that_tma_needs(device):
    x = normal(2, 5, 96, device=device)
    col_major = {"use_tma_aligned_col_major_sf": True}
    assert quant.per_token_cast(x[0], "e4m3", 32, **col_major)[1].stride() == (1, 8)
    assert quant.per_token_cast(x[0], "e2m1", 32, use_e4m3_sf=True, **col_major)[1].stride() == (1, 16)
    assert quant.norm_forward_and_per_token_cast(x, None, 1e-6, "e4m3", 32, **col_major)[0][1].stride() == (
        24,
        1,
        8,
    )


@pytest.mark.parametrize("options", [{}, {"use_tma_aligned_col_major_sf": True, **PACKED}])
def test_given_outputs_are_written_and_their_surroundings_are_not(device, options):
    x = normal(5, 200, device=device)
    want = quant.per_token_cast(x, "e4m3", 32, **options)
    frames = [torch.full((9, 300), 7, device=device).to(t.dtype) for t in want]
    frames[1] = frames[1].T.contiguous().T if options else frames[1]
    out = tuple(frame[2:7, 1 : 1 + t.shape[1]] for frame, t in zip(frames, want, strict=True))
    got = quant.per_token_cast(x, "e4m3", 32, **options, out=out)
    for ours, given, wanted, frame in zip(got, out, want, frames, strict=True):
        assert ours is given
        assert_equal(ours, wanted, check_stride=False)
        given.copy_(frame[0, 0])
        assert (frame.float() == 7).all()


def test_nan_in_padding_reaches_no_live_row(device):
    kernels.set_token_alignment(4)
    psum = torch.tensor([3, 4, 6, 13], dtype=torch.int32, device=device)
    x, grad, weights = (normal(20, *width, device=device) for width in ((128,), (64,), ()))
    live = kernels.torch.get_mapping_from_psum(x, psum)
    assert live.nonzero().flatten().tolist() == [0, 1, 2, 4, 5, 8, 9, 10, 11, 12]

    def run():
        counts = torch.zeros(4, dtype=torch.int64, device=device)
        data, sf = quant.swiglu_forward_and_per_token_cast(
            x, "e4m3", 32, psum, weights, clamp_value=1.0, clamped_count=counts
        )
        return data.float()[live], sf[live], counts, *quant.swiglu_backward(x, grad, "fp32", psum, weights)

    clean = run()
    x[~live], grad[~live], weights[~live] = torch.nan, torch.inf, torch.nan
    for got, want in zip(run(), clean, strict=True):
        assert_equal(got, want)
    assert clean[2][3] == 10 * 64 and not clean[3][~live].any()


def test_the_lossless_cast_stops_at_scales_too_far_apart():
    data, sf = torch.full((1, 32), 0x71, dtype=torch.int8), torch.tensor([[1.0, 2.0**-11]])
    result = quant.per_block_cast_lossless((data, sf), "e4m3", (1, 32), (1, 64))
    assert_equal(quant.cast_back(result, "fp32", (1, 64)), quant.cast_back((data, sf), "fp32", (1, 32)))
    with pytest.raises(zellige.errors.ExecutionError, match="too far apart"):
        quant.per_block_cast_lossless((data, sf * torch.tensor([1, 0.5])), "e4m3", (1, 32), (1, 64))


def test_weight_scales_are_rewritten_in_place_and_must_be_powers_of_two():
    sf = [normal(2, 5, 3).round().exp2()]
    outs = quant.batched_transpose_weight_sf([sf[0] * 2], 32, [True], [None])
    ((first, second),) = quant.batched_transpose_weight_sf(sf, 32, [True], outs)
    assert first is outs[0][0] and second is outs[0][1]
    for got, want in zip(outs[0], kernels.torch.batched_transpose_weight_sf(sf, 32, [True])[0], strict=True):
        assert_equal(got, want)
    with pytest.raises(zellige.errors.ExecutionError, match="power of two"):
        quant.batched_transpose_weight_sf([sf[0] * 3], 32, [True], [None])


def test_the_second_copy_of_a_norms_scales_goes_to_its_own_rows(device):
    tokens, block_m, words = 150, 140, 2
    storage = torch.full((words, 520), -1, dtype=torch.int32, device=device)
    mega = {"mega_moe_sf": storage.T[:tokens], "mega_moe_block_m": block_m}
    x = normal(tokens, 256, device=device) * normal(tokens, 256, device=device, seed=1).exp()
    (_, sf), *_ = quant.norm_forward_and_per_token_cast(x, None, 1e-6, "e4m3", 32, **PACKED, **mega)
    want = torch.full_like(storage, -1)
    for token in range(tokens):
        i = token % block_m
        want[:, token // block_m * 256 + i // 128 * 128 + i % 32 * 4 + i % 128 // 32] = sf[token]
    assert_equal(storage, want)


def test_a_new_residual_sum_keeps_the_order_of_the_axes_of_x(device):
    x = torch.randn(3, 2, 32, device=device).transpose(0, 1)
    _, _, z = quant.norm_forward(x, None, 1e-6, residual=x)
    assert_equal(z, x + x)


def test_a_norm_may_overwrite_its_inputs(device):
    x, residual = normal(5, 192, device=device), normal(5, 192, device=device, seed=1)
    want, _, z = kernels.torch.norm_forward_ref(x, None, 1e-6, residual)
    quant.norm_forward(x, None, 1e-6, residual, out=x, residual_out=residual)
    torch.testing.assert_close((x, residual), (want, z))


def stochastic(x, fmt):
    if fmt == "e2m1":
        x[:, 0] = 6  # The scale is then 1.
        return quant.unpack_from_e2m1fn_x2(quant.per_token_cast(x, fmt, 128, stochastic_cast=True)[0])
    return quant.cast(x, kernels.utils.str_to_dtype(fmt), stochastic_rounding=True).float()


@pytest.mark.parametrize(
    ("fmt", "lower", "step"),
    [("bf16", 1, 2**-7), ("e4m3", -20, -2), ("e4m3", 2**-8, 2**-9), ("e2m1", 0, 0.5), ("e2m1", 4, 2)],
)
@pytest.mark.parametrize("fraction", [0, 0.002, 0.3, 0.9])
def test_stochastic_rounding_is_unbiased(device, fmt, lower, step, fraction):
    x = torch.full((2048, 128), float(lower + fraction * step), device=device)
    # The first value of each four differs, since a token's random bits depend only on its values and places.
    x[:, ::4] = normal(2048, 32, device=device).tanh()
    steps = ((stochastic(x, fmt)[:, 4:] - lower) / step).reshape(-1, 4)[:, 1:]
    assert ((steps == 0) | (steps == 1)).all()
    deviation = (fraction * (1 - fraction) / len(steps)) ** 0.5
    assert ((steps.mean(0) - fraction).abs() <= 4.5 * deviation).all()


def test_stochastic_rounding_to_bfloat16_uses_the_documented_bits(backend):
    x = normal(1003 * 4)
    words = x.numpy().view(np.uint32).reshape(-1, 4)
    h = words @ np.array([0x5671D42B, 0x9995E499, 0xACE1B8A5, 0xE153538D], np.uint32) + np.arange(
        1003, dtype=np.uint32
    )
    h = (h ^ h >> 23) * np.uint32(0x7FEB352D)
    r = (h ^ h >> 16)[:, None] * np.array([0x846CA68B, 0xD35A2D97], np.uint32)
    noise = (r ^ r >> 11).view(np.uint16)[:, [1, 0, 3, 2]]
    want = torch.from_numpy(((words + noise) >> 16 << 16).view(np.float32)).flatten()
    got = quant.cast(x.to(backend.device), BF16, stochastic_rounding=True).cpu().float()
    assert_equal(got, want)
    check_bias(got, x)


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
def test_stochastic_rounding_gives_the_same_bits_everywhere(backend, fmt):
    x = normal(5, 1280) * normal(5, 1280, seed=1).mul(3).exp()
    x[1, :4] = torch.tensor([torch.inf, -0.0, 1e-40, -1e9])
    got = stochastic(x.to(backend.device), fmt).cpu()
    with zellige.target("interpreter"):
        assert_equal(got, stochastic(x, fmt))


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    tokens, hidden = 2**18 + 3, 8192
    x = torch.zeros(tokens, hidden, dtype=BF16, device="cuda")
    x[-5:] = normal(5, hidden)
    data, sf = quant.per_token_cast(x, "e4m3", 128)
    for got, want in zip((data, sf), kernels.torch.cast(x[-5:], "e4m3", (1, 128)), strict=True):
        assert_equal(got[-5:], want)
    assert not data[:-5].view(torch.uint8).any()
    assert_equal(
        quant.per_token_cast_back((data, sf), "bf16", 128)[-5:],
        quant.per_token_cast_back((data[-5:], sf[-5:]), "bf16", 128),
    )
    assert_equal(quant.cast(x, E4M3)[-5:], x[-5:].to(E4M3))
