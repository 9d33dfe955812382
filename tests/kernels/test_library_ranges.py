"""Values that a kernel reads and cannot use raise, and extreme ones that it can use are right."""

import pytest
import torch
import torch.nn.functional as F

import zellige
from zellige import kernels
from zellige.errors import ExecutionError
from zellige.kernels import engram, moe, quant, transform


@pytest.fixture(params=["cpu", "simulator"])
def on_host(request):
    """A failed assertion on a GPU would end the process's use of it."""
    with zellige.target(request.param):
        yield


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def rotate(position, offset=0):
    positions = torch.tensor([0, 1, position]) - offset
    transform.apply_rotary(torch.ones(3, 2, 8), torch.ones(4, 8), positions=positions, seqlen_offset=offset)


def route(**options):
    return moe.moe_topk_gate(torch.arange(4.0)[None], 2, False, 0, 1.0, 0, **options)


def replicate(*counts, **options):
    return route(to_physical_map=torch.zeros(4, 2, dtype=torch.int32), logical_count=ints(*counts), **options)


def fix(expert):
    return route(fix_routing_mask=torch.tensor([True]), unmapped_topk_idx=torch.tensor([[0, expert]]))


def route_back(expert):
    ones = torch.ones(1, 2)
    return moe.moe_topk_gate_backward(torch.ones(1, 4), torch.tensor([[0, expert]]), ones, ones, 1.0)


def hash_into(size, offset=0):
    return engram.engram_hash(ints([5, 9]), torch.tensor([[3, 7]]), ints([[size]]), ints([offset]))


def activate(*ends):
    return quant.swiglu_forward(torch.ones(130, 8), "fp32", ints(*ends))


def activate_back(*ends):
    return quant.swiglu_backward(torch.ones(130, 8), torch.ones(130, 4), "fp32", ints(*ends))


def widen(scale):
    x = torch.ones(1, 16, dtype=torch.int8), torch.tensor([[scale]])
    return quant.per_block_cast_lossless(x, "e4m3", (1, 32), (1, 32))


@pytest.mark.parametrize(
    ("function", "valid", "invalid"),
    [
        (rotate, [(3,), (3, 2)], [(4,), (-1,), (2**32,), (4, 2)]),
        (replicate, [(0, 0, 1, 2)], [(1, 1, 1, 3), (1, 1, 0, 1)]),
        (lambda *n: replicate(*n, force_random=torch.tensor([True])), [(1, 0, 1, 0)], [(1, 0, 0, 0)]),
        (lambda b: route(bias=torch.tensor([0, 0, 0, b])), [(-torch.inf,)], [(torch.nan,)]),
        (fix, [(3,)], [(4,), (2**32 + 1,)]),
        (route_back, [(-1,), (3,)], [(4,), (-2,), (2**32,)]),
        (hash_into, [(1,), (8, 2**31 - 8)], [(0,), (-3,), (9, 2**31 - 8)]),
        (activate, [(5, 130, 256), (0, 0, 7)], [(5, 131, 131), (130, 5, 5), (-1, 0, 0)]),
        (activate_back, [(130,)], [(131,)]),
        (widen, [(0.25,)], [(0.3,), (-2.0,)]),
    ],
)
def test_a_value_out_of_range_raises(on_host, function, valid, invalid):
    for args in valid:
        function(*args)
    for args in invalid:
        with pytest.raises(ExecutionError):
            function(*args)


def test_a_clamp_does_not_hide_nan(on_host):
    x = torch.tensor([[torch.nan, 1, 9, 1, torch.nan, -9]])
    want = F.silu(x[:, :3].clamp(max=2)) * x[:, 3:].clamp(-2, 2)
    torch.testing.assert_close(quant.swiglu_forward(x, "fp32", clamp_value=2.0), want, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_attention_takes_scores_of_any_finite_size(backend, dtype):
    generator = torch.Generator().manual_seed(1)
    q, k, v = (torch.randn(1, 2, length, 8, generator=generator) for length in (9, 150, 150))
    k[:, :, 140] = k[:, :, 3]
    for size in (1e3, 1e4) if dtype == torch.float16 else (1e3, 1e4, 1e6, 1e18):
        inputs = [x.to(dtype) for x in (q * size, k * size, v)]
        want = F.scaled_dot_product_attention(*(x.double() for x in inputs))
        got = kernels.attention(*(x.to(backend.device) for x in inputs))
        torch.testing.assert_close(got.cpu().double(), want, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_takes_values_of_any_finite_size(backend, dtype):
    generator = torch.Generator().manual_seed(1)
    q, k, v = (torch.rand(1, 2, length, 8, generator=generator) for length in (9, 150, 150))
    # The second case's scores are huge and equal.
    cases = [(q, k, 3e38), (q * 1e18, k * 0 + 1e18, -3e38), (q, k, 1e-35), (q * 30, k, 2e-37)]
    for queries, keys, size in (*cases, (q, k, torch.tensor([3e38, 2e-37] * 4))):
        inputs = [x.to(dtype) for x in (queries, keys, (v + 0.1) * size)]
        want = F.scaled_dot_product_attention(*(x.double() for x in inputs))
        got = kernels.attention(*(x.to(backend.device) for x in inputs))
        torch.testing.assert_close(got.cpu().double(), want, atol=0, rtol=1e-2)


def test_split_keys_add_up_to_the_largest_values(device):
    q, k = torch.zeros(1, 1, 1, 8, device=device), torch.zeros(1, 1, 20000, 8, device=device)
    out, lse = kernels.attention(q, k, k + 3e38, return_lse=True)
    torch.testing.assert_close((out, lse), (q + 3e38, (q[..., 0] + 20000).log()), atol=0, rtol=1e-3)


@pytest.mark.parametrize(("queries", "first_score"), [(1, 0), (130, 0), (130, 13)])
def test_many_keys_keep_the_smallest_and_the_largest_values(device, queries, first_score):
    generator = torch.Generator().manual_seed(1)
    q, k = torch.ones(1, 1, queries, 8), torch.randn(1, 1, 40000, 8, generator=generator) / 3
    k[:, :, 0] = first_score / 8
    v = (torch.rand(k.shape, generator=generator) + 1) * torch.tensor([1.2e-38, 1e-37, 1, 1.6e38] * 2)
    q, k, v = (x.bfloat16() for x in (q, k, v))
    want = (q[:, :, :1].double() @ k.double().mT).softmax(3) @ v.double()
    got = kernels.attention(q.to(device), k.to(device), v.to(device), scale=1.0)
    torch.testing.assert_close(got.cpu().double(), want.expand_as(got), atol=0, rtol=1e-2)


def test_split_keys_keep_the_smallest_values(device):
    q, k = (torch.zeros(1, 1, length, 8, dtype=torch.bfloat16, device=device) for length in (1, 20000))
    sizes = torch.tensor([1e-36, 1, 3e38, -1e-36] * 2).to(q)
    torch.testing.assert_close(kernels.attention(q, k, k + sizes), q + sizes, atol=0, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 3])
def test_quantized_gemm_takes_numbers_of_any_finite_size(device, rows, dtype):
    a, weight = torch.ones(rows, 128), torch.ones(16, 128)
    weight[:, 0], weight[1], weight[2, 0] = 0, -1e30, 2**-4
    weight[3, 1:], weight[4], weight[5] = 1e30, 1e-3, 1e-30
    packed = kernels.pack_weight(weight.to(device), "int8")
    for first, others in ((3e38, 1), (-3e38, 1e-3), (1e-35, 1e-35)):
        a[:, 0], a[:, 1:] = first, others
        x = a.to(device, dtype)
        want = (x.double() @ kernels.unpack_weight(packed).double().T).to(dtype)
        torch.testing.assert_close(kernels.quantized_gemm(x, packed), want, atol=1e-40, rtol=1e-2)


def test_attention_has_a_gradient_where_one_huge_score_decides(device):
    generator = torch.Generator().manual_seed(1)
    q, k, v, grad = torch.randn(4, 1, 2, 9, 8, generator=generator).to(device)
    for size in (1e6, 1e12):
        functions = kernels.attention, lambda q, k, v: (q @ k.mT).softmax(3) @ v
        got, want = (torch.autograd.grad(f(q * size, k, v.requires_grad_()), v, grad) for f in functions)
        torch.testing.assert_close(got, want)
