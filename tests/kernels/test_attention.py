"""`attention` against a float64 softmax."""

import pytest
import torch

import zellige
from zellige.cuda.backend import CudaBackend
from zellige.ir import Kernel
from zellige.kernels import attention
from zellige.kernels._attention import operators
from zellige.kernels._calls import traced
from zellige.runtime.backend import Caveats, Options
from zellige.templates.attention_schedules import Tiles, choose
from zellige.templates.machines import machine_for

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def inputs(device, batch, heads, lengths, sizes=(64, 64), dtype=BF16):
    torch.manual_seed(0)
    shapes = zip(
        (heads[0], heads[1], heads[1]), (lengths[0], lengths[1], lengths[1]), (sizes[0], *sizes), strict=True
    )
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def assert_attends(result, q, k, v, mask=None, causal=False, scale=None):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        future = torch.ones_like(scores, dtype=torch.bool).triu(k.shape[2] - q.shape[2] + 1)
        scores = scores.masked_fill(future, -torch.inf)
    tolerance = {BF16: 2e-2, F16: 3e-3, F32: 2e-5}[q.dtype]
    torch.testing.assert_close(
        result.double(), scores.softmax(-1).nan_to_num() @ v, rtol=tolerance, atol=tolerance
    )


def check(*tensors, **options):
    assert_attends(attention(*tensors, **options), *tensors, **options)


def test_causal_prefill_with_grouped_heads(backend):
    check(*inputs(backend.device, 1, (2, 1), (150, 200)), causal=True)


def test_decoding(backend):
    check(*inputs(backend.device, 1, (4, 1), (1, 600)))


@pytest.mark.parametrize("keys", [0, 5, 300])
def test_split_keys_and_packed_heads(backend, keys):
    q, k, v = inputs(backend.device, 2, (3, 1), (7, keys), dtype=F16)
    out = torch.full_like(q, torch.nan)
    tiles = Tiles(64, 64, 2, packed=True, workers=6)
    program = traced(
        operators.attention, q, k, v, None, None, (True, None, None, None), False, schedule=tiles
    )
    backend.compile(program)(q, k, v, out)
    assert_attends(out, q, k, v, causal=True)


@pytest.mark.parametrize(
    ("lengths", "sizes", "dtype", "options"),
    [
        ((130, 130), (128, 128), BF16, {}),
        ((200, 70), (80, 48), F16, {"causal": True}),
        ((33, 257), (20, 20), F32, {"causal": True, "scale": -0.3}),
        ((70, 70), (256, 256), BF16, {"causal": True}),
        ((0, 70), (64, 64), BF16, {}),
    ],
)
def test_any_lengths_and_head_sizes(device, lengths, sizes, dtype, options):
    check(*inputs(device, 2, (2, 2), lengths, sizes, dtype), **options)


def test_masks_broadcast_and_may_hide_every_key(device):
    q, k, v = inputs(device, 2, (4, 2), (70, 300), dtype=F16)
    visible = torch.rand(70, 300, device=device) < 0.7
    visible[3], visible[4, :290] = False, False
    check(q, k, v, mask=visible, causal=True)
    padding = torch.randn(2, 1, 1, 300, device=device)
    padding[1, ..., :140] = torch.finfo(F32).min
    check(q, k, v, mask=padding)


def test_slices_of_one_projection_give_a_result_that_flattens(device):
    merged = torch.randn(2, 90, 8, 64).to(device, BF16)
    q, k, v = (x.transpose(1, 2) for x in merged.split((4, 2, 2), dim=2))
    result = attention(q, k, v, causal=True)
    assert_attends(result, q, k, v, causal=True)
    assert result.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.ones(1, 3, 5, 8)}, "'k': expected a number of heads that divides the 4"),
        ({"v": torch.ones(1, 2, 6, 8)}, "'v'"),
        ({"v": torch.ones(1, 2, 5, 300)}, "'v': expected 1 to 256 channels"),
        ({"mask": torch.ones(3, 4)}, "'mask': expected a shape that broadcasts"),
        ({"scale": float("inf")}, "'scale'"),
        ({"window": 0}, "'window'"),
        ({"softcap": -1.0}, "'softcap'"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    given = dict(zip("qkv", inputs("cpu", 1, (4, 2), (3, 5), (8, 8), F32), strict=True))
    with pytest.raises(zellige.errors.ArgumentError, match=message):
        attention(**{**given, **change})


@pytest.mark.parametrize(
    ("arch", "queries", "size"),
    [
        ("sm_90a", 4096, 64),
        ("sm_90a", 4096, 128),
        ("sm_90a", 4096, 256),
        ("sm_90a", 1, 128),
        ("sm_89", 4096, 128),
    ],
)
def test_gpu_kernels_neither_spill_nor_serialise(arch, queries, size):
    tiles = choose(machine_for(f"simulator:{arch}"), 8, 4, queries, 4096, size, size, 2)
    q, k = (torch.empty(1, heads, 1, size, dtype=BF16) for heads in (32, 8))
    program = traced(operators.attention, q, k, k, None, None, (True, 0.1, None, None), False, schedule=tiles)
    for kernel in (stmt for stmt in program.func.body if isinstance(stmt, Kernel)):
        meta = CudaBackend(arch).compile(kernel, Options(fast_math=True), Caveats()).meta
        assert (meta["stack_bytes"], meta["spill_bytes"], meta["warnings"]) == (0, 0, [])
