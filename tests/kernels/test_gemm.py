"""`gemm` and `fp8_gemm` against float64 products."""

import pytest
import torch
import torch.nn.functional as F
from gemm_checks import BF16, F16, F32, assert_lean, blank, integers, seeded, traced_gemm  # noqa: F401

import zellige
from zellige.kernels import fp8_gemm, gemm, quant
from zellige.kernels._calls import traced
from zellige.kernels._matmul import dense
from zellige.templates.machines import Machine, machine_for
from zellige.templates.matmul_schedules import Sweep, Tiles, choose


def assert_exact(result, a, b):
    assert torch.equal(result, (a.double() @ b.double()).to(result.dtype))


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "transpose_b"),
    [
        (1, 200, 520, BF16, True),
        (3, 72, 264, F32, False),
        (7, 40, 24, F32, False),
        (70, 136, 200, F16, False),
        (33, 37, 51, BF16, True),
    ],
)
def test_ragged_shapes_are_exact(backend, m, n, k, dtype, transpose_b):
    a = integers(m, k, dtype=dtype, device=backend.device)
    b = integers(*((n, k) if transpose_b else (k, n)), dtype=dtype, device=backend.device)
    assert_exact(gemm(a, b, transpose_b=transpose_b), a, b.T if transpose_b else b)


@pytest.mark.parametrize(
    ("schedule", "transpose_b"),
    [
        (Tiles(128, 256, 64, 3, 256, staged=True), True),
        (Tiles(48, 64, 128, 4, swapped=True, staged=True, shifted=True), True),
        (Tiles(16, 64, 128, 3, splits=2, swapped=True, shifted=True), False),
        (Tiles(64, 64, 64, 2, splits=4, staged=True), True),
        (Sweep(2, 4, 256), True),
        (Sweep(4, 64, 16, splits=2, terms=3), False),
    ],
    ids=str,
)
def test_every_kind_of_schedule_is_right_for_any_shape(backend, schedule, transpose_b):
    m, n, k = 67, 80, 328
    a, b, bias = (integers(*shape, device=backend.device) for shape in ((m, k), (k, n), (n,)))
    out = torch.full((m, n), torch.nan, dtype=F32, device=backend.device)
    program = traced_gemm(schedule, BF16, n, k, transpose_b, bias, "relu", F32)
    backend.compile(program)(a, b.T.contiguous() if transpose_b else b, bias, out)
    assert torch.equal(out, (a.double() @ b.double() + bias).relu().float())


def test_a_call_chooses_one_schedule_however_many_shapes_came_before(monkeypatch):
    pairs, depths = [(torch.ones(2, k), torch.ones(k, 3)) for k in (5, 6, 7)], []
    with zellige.target("interpreter"):
        for pair in pairs:
            gemm(*pair)
        monkeypatch.setattr(dense, "choose", lambda *sizes: depths.append(sizes[3]) or choose(*sizes))
        assert [gemm(*pair)[0, 0] for pair in pairs] == depths == [5, 6, 7]


def test_views_are_read_where_they_lie(device):
    a, b = integers(48, 40, device=device), integers(80, 96, device=device)
    for left, right in [
        (a.T, b[:48, :24]),
        (a[:, 1:25], b[:24, 3:27]),
        (a[:, ::2], b[::4, ::4]),
        (a, b[:24, :40].T),
    ]:
        assert_exact(gemm(left, right), left, right)


@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((2, 3), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (3,)), ((1,), (2, 1))]
)
def test_batch_axes_broadcast(device, a_batch, b_batch):
    a, b = integers(*a_batch, 9, 32, device=device), integers(*b_batch, 32, 24, device=device)
    assert_exact(gemm(a, b), a, b)


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        ("relu", F.relu),
        ("silu", F.silu),
        ("gelu", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    ],
)
def test_float32_keeps_its_accuracy_through_bias_and_activation(device, activation, reference):
    a, weight, bias = (torch.randn(shape, device=device) for shape in ((40, 96), (56, 96), (56,)))
    expected = reference(F.linear(a.double(), weight.double(), bias.requires_grad_().double())).float()
    torch.testing.assert_close(gemm(a, weight.T, bias.detach(), activation), expected, rtol=1e-5, atol=2e-5)
    results, grad = (gemm(a, weight.T, bias, activation), expected), torch.randn_like(expected)
    pairs = ((y, *torch.autograd.grad(y, bias, grad)) for y in results)
    torch.testing.assert_close(*pairs, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("transpose_b", [False, True])
def test_float32_in_halves_keeps_its_accuracy_and_its_infinities(backend, transpose_b):
    a, b = torch.randn(40, 200, device=backend.device), torch.randn(200, 72, device=backend.device)
    a[0, 0], b[1, 1], a[2, 2], a[3, 3], b[3] = torch.inf, -torch.inf, torch.nan, torch.finfo(F32).max, 0.25
    tiles = Tiles(64, 64, 32, 2, swapped=not transpose_b, in_halves=True)
    kernel = backend.compile(traced_gemm(tiles, F32, 72, 200, transpose_b), out_idx=-1)
    result, expected = (
        kernel(a, b.T.contiguous() if transpose_b else b),
        (a.double() @ b.double()).float(),
    )
    torch.testing.assert_close(result[4:], expected[4:], rtol=1e-6, atol=2e-5)
    torch.testing.assert_close(result[:4], expected[:4], rtol=1e-3, atol=1e-3, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tiles", [Tiles(64, 64, 32, 3, in_halves=True), Tiles(64, 128, 32, 3, in_halves=True)]
)
def test_stages_read_through_registers_are_not_refilled_early(tiles):
    # Several blocks share a multiprocessor here, and each call starts with a cold cache.
    a, b = torch.randn(2048, 640, device="cuda"), torch.randn(1920, 640, device="cuda")
    kernel = zellige.compile(traced_gemm(tiles, F32, 1920, 640), out_idx=-1)
    expected, larger_than_the_cache = (a.double() @ b.double().T).float(), torch.empty(1 << 25, device="cuda")
    for _ in range(10):
        larger_than_the_cache.zero_()
        torch.testing.assert_close(kernel(a, b), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_axes(device, m, n, k):
    a, b = integers(m, k, device=device), integers(k, n, device=device)
    assert_exact(gemm(a, b), a, b)


def test_all_token_counts_share_a_few_schedules():
    for machine in (machine_for("simulator"), machine_for("simulator:sm_89"), Machine(None, 16)):
        assert len({choose(machine, m, 4096, 4096, 2, 2, True, 1) for m in range(1, 9000, 7)}) <= 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": torch.ones(7, 4)}, "'b': expected 8 rows"),
        ({"b": torch.ones(8, 4, dtype=F16)}, "'b'.*float32.*float16"),
        ({"a": torch.ones(8)}, "'a': expected rank 2 or more"),
        ({"a": torch.ones(2, 8, dtype=torch.int32)}, "'a': expected dtype"),
        ({"a": torch.ones(2, 2, 8), "b": torch.ones(3, 8, 4)}, "'b': expected batch axes"),
        ({"bias": torch.ones(5)}, "'bias'"),
        ({"activation": "tanh"}, "'activation'"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(zellige.errors.ArgumentError, match=message):
        gemm(**{"a": torch.ones(2, 8), "b": torch.ones(8, 4), **change})


def test_it_runs_under_torch_compile():
    compiled = torch.compile(lambda a, b: gemm(a, b) + 1, backend="aot_eager", fullgraph=True, dynamic=True)
    a, b = integers(2, 9, 32), integers(32, 24)
    assert_exact(compiled(a, b) - 1, a, b)


def check_fp8(device, m, n, k, a_block=(1, 128), b_block=(128, 128), **layout):
    def quantised(rows, block):
        # Magnitudes that differ from block to block make a misplaced scale show.
        x = torch.randn(rows, k) * torch.linspace(0.2, 3, rows)[:, None] * torch.linspace(4, 0.3, k)
        with zellige.target("cpu"):
            if block[0] == 1:
                pair = quant.per_token_cast(x, "e4m3", block[1], **layout)
            else:
                pair = quant.per_block_cast(x, "e4m3", block, **layout)
            exact = quant.cast_back(pair, "fp32", block).double()
        moved = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device).copy_(t) for t in pair
        ]
        return tuple(moved), exact

    (a, a_exact), (b, b_exact), bias = quantised(m, a_block), quantised(n, b_block), torch.randn(n)
    result = fp8_gemm(a, b, bias.to(device), a_block_size=a_block, b_block_size=b_block, out_dtype=F32)
    expected = a_exact @ b_exact.T + bias
    assert (result.cpu() - expected).norm() / expected.norm() < (1e-3 if device == "cuda" else 1e-5)


@pytest.mark.parametrize("m", [3, 127])
def test_fp8_gemm_applies_each_blocks_scales(backend, m):
    check_fp8(backend.device, m, 200, 400)


@pytest.mark.parametrize(
    "options",
    [
        {"use_tma_aligned_col_major_sf": True},
        {"round_sf": True, "use_packed_ue8m0": True},
        {"a_block": (1, 32), "b_block": (32, 128)},
        {"a_block": (128, 128), "b_block": (1, 64)},
    ],
    ids=str,
)
def test_fp8_gemm_takes_every_layout_of_scales(device, options):
    check_fp8(device, 130, 256, 640, **options)


@pytest.mark.parametrize("m", [16, 100, 8192])
def test_hopper_kernels_neither_spill_nor_serialise(m):
    machine, n, k = machine_for("simulator:sm_90a"), 4096, 14336
    assert_lean(
        traced_gemm(choose(machine, m, n, k, 2, 2, True, 1), BF16, n, k, bias=blank(n), activation="silu")
    )
    a, b = ((blank(rows, k, dtype=torch.float8_e4m3fn), blank(2, k // 128, dtype=F32)) for rows in (m, n))
    with zellige.target("simulator:sm_90a"):
        assert_lean(traced(fp8_gemm, a, b))


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_other_gpus_get_tiles_that_fit(arch):
    schedule = choose(machine_for(f"simulator:{arch}"), 8192, 4096, 4096, 2, 2, True, 1)
    assert_lean(traced_gemm(schedule, BF16, 4096, 4096, bias=blank(4096), activation="silu"), arch)
