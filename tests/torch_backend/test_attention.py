"""Attention with gradients, beside eager mode in float64."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

import zellige
from zellige.errors import ZelligeWarning
from zellige.graph.lowering.plan import Plan
from zellige.torch_backend import attention, report


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def results(function, inputs, *rest):
    out = function(*inputs, *rest)
    grad = torch.linspace(0, 999, out.numel(), device=out.device).sin().view(out.shape).bfloat16()
    return [out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))]


def check(function, inputs, *rest, oracle=None, kept=()):
    with report() as found:
        ours = results(torch.compile(function, backend="zellige", fullgraph=True), inputs, *rest)
    assert {each.operator for each in found.fallbacks} == set(kept), str(found)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    rest = [x.double() if x.is_floating_point() else x for x in rest]
    tolerance = 2e-5 if ours[0].dtype == torch.float32 else 2e-2
    for x, y in zip(ours, results(oracle or function, wide, *rest), strict=True):
        torch.testing.assert_close(x.double(), y, rtol=0, atol=tolerance * y.abs().max().item())
    return found


def attends(found):
    calls = (binding.value for graph in found.graphs for binding in graph.body.bindings)
    return [call for call in calls if getattr(getattr(call, "op", None), "name", "") == "relax.nn.attend"]


def packed_documents(q, k, v, documents):
    """As `transformers` writes it."""
    at = torch.arange(q.shape[1], device=q.device)
    mask = (at[None, :] <= at[:, None]) & (documents[:, None, :, None] == documents[:, None, None, :])
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(*documents.shape, -1)


def test_repeated_heads_and_a_causal_tensor_mask_reach_the_kernels(device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = leaves(device, (2, 530, 4, 16), (2, 530, 2, 16), (2, 530, 2, 16), dtype=dtype)
    documents = torch.arange(530, device=device) // torch.tensor([[300], [999]], device=device)
    forward, backward = attends(check(packed_documents, inputs, documents))
    assert forward.args[1].struct_info.dims[2] == backward.args[1].struct_info.dims[2] == 2
    assert forward.attrs.causal_mask == backward.attrs.causal_mask == "TopLeft"


def test_a_huge_added_mask_at_any_length(device):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)

    def on_the_cpu(*args):
        return attend(*(x.cpu() for x in args)).to(device)

    mask, inputs = (
        torch.randn(9, 21, device=device),
        leaves(device, (2, 4, 9, 8), (2, 2, 21, 8), (2, 2, 21, 6)),
    )
    mask[0], mask[1], mask[2, 5:] = -math.inf, -1e30, -math.inf
    torch._dynamo.mark_dynamic(inputs[0], 2)
    torch._dynamo.mark_dynamic(mask, 0)
    check(attend, inputs, mask, oracle=on_the_cpu)


def test_torchs_own_layer(device):
    def attend(x, weight):
        options = weight, None, None, None, False, 0.0, weight[:8], None
        return F.multi_head_attention_forward(x, x, x, 8, 2, *options, need_weights=False)[0]

    check(attend, leaves(device, (5, 2, 8), (24, 8)))


def test_the_operators_also_run_outside_a_graph():
    def whole(q, k, v):
        return attention._forward(q, k, v, None, None, 0.0, True, 8**-0.5, [0, 2, 1, 3])[0]

    inputs = leaves("cpu", (1, 4, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8))
    usual = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(results(whole, inputs), results(usual, inputs))


@pytest.mark.parametrize("target", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dropout_is_fair_and_the_same_in_both_passes(target):
    def attend(q, k, v):
        with torch.autocast(q.device.type, torch.bfloat16):
            return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25)

    device = "cuda" if target == "cuda" else "cpu"
    q, k, v = inputs = leaves(device, *[(1, 2, 64, 64)] * 3)
    with zellige.target(target):
        compiled = torch.compile(attend, backend="zellige")
        identity = torch.eye(64, device=device).expand_as(v).contiguous().requires_grad_()
        other = compiled(q, k, identity) != 0
        torch.manual_seed(1)
        kept = compiled(q, k, identity) != 0
        torch.manual_seed(1)
        check(
            attend,
            inputs,
            oracle=lambda q, k, v: (q @ k.mT / 8).softmax(3) * kept / 0.75 @ v,
            kept=["aten::randint.low"],
        )
    assert abs(kept.float().mean() - 0.75) < 0.02
    for shifted in (other, *(kept.roll(1, axis) for axis in (1, 2, 3))):
        assert abs((kept & shifted).float().mean() - 0.75**2) < 0.025


@pytest.fixture
def flex(monkeypatch):
    """Torch refuses gradients on the CPU, for want of a kernel."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    return flex_attention.flex_attention


def dense(q, k, v, scores_of, visible):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    places = torch.meshgrid(
        *(torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2])), indexing="ij"
    )
    scores = scores_of(q @ k.mT * q.shape[3] ** -0.5, *places).masked_fill(~visible(*places), -math.inf)
    return scores.softmax(3) @ v + scores.logsumexp(3)[..., None]


def test_flex_attention_fuses_both_functions_in_both_passes(device, flex):
    documents, gains = torch.arange(150, device=device) // 70, torch.rand(4, device=device) + 0.5

    def visible(b, h, q, k):
        return (k <= q) & (q - k < 40 + 60 * (h % 2)) & (documents[q] == documents[k])

    def scores_of(score, b, h, q, k):  # It is NaN where the key is hidden.
        return torch.tanh(score * gains[h]) * (q - k + 1).log()

    def attend(q, k, v):
        out, rest = flex(
            q, k, v, scores_of, mask, enable_gqa=True, return_aux=flex_attention.AuxRequest(lse=True)
        )
        return out + rest.lse[..., None].to(out.dtype)

    mask = flex_attention.create_block_mask(visible, None, 4, 150, 150, device, BLOCK_SIZE=(32, 48))
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = leaves(device, (2, 4, 150, 16), (2, 2, 150, 16), (2, 2, 150, 16), dtype=dtype)
    finite = lambda score, b, h, q, k: scores_of(score, b, h, q, k.minimum(q))  # noqa: E731
    found = check(attend, inputs, oracle=lambda *qkv: dense(*qkv, finite, visible))
    for graph in found.graphs:
        assert all(x.base.size < 150 * 150 for step in Plan(graph, {}).steps for x in step.operands)


def test_flex_attention_keeps_to_the_listed_blocks_and_says_when_it_stores_scores(device, flex):
    counts, indices = (
        torch.tensor([[[1, 2]]], device=device),
        torch.tensor([[[[1, 0], [1, 0]]]], device=device),
    )
    mask = flex_attention.BlockMask.from_kv_blocks(counts.int(), indices.int(), BLOCK_SIZE=16)
    seen, gain = torch.arange(32, device=device) >= 16, torch.ones(2, device=device, requires_grad=True)

    def attend(q, k, v, gain):
        return flex(q, k, v, lambda score, b, h, *_: score * gain[h], mask)

    def oracle(q, k, v, gain):
        return F.scaled_dot_product_attention(q * gain[:, None, None], k, v, seen | seen[:, None])

    # The forward pass is fused, and torch has the backward one.
    inputs, kept = [*leaves(device, *[(1, 2, 32, 16)] * 3), gain], ["flex_attention_backward", "getitem"]
    with pytest.warns(ZelligeWarning, match="stores all its scores: .* captured tensor's gradient"):
        check(attend, inputs, oracle=oracle, kept=kept)


@pytest.mark.parametrize("has_blocks", [False, True])
def test_flex_attention_where_all_of_a_querys_scores_are_huge(device, flex, has_blocks):
    fills = torch.zeros(2, 150, device=device)
    fills[1, 40:45] = torch.tensor([torch.finfo(torch.float32).min, -1e30, -1e9, -1e4, 1e30])
    fills[0, 149] = -1e30

    def visible(b, h, q, k):
        return k <= q if has_blocks else k >= 0

    def scores_of(score, b, h, q, k):
        return torch.where(fills[h, q] == 0, score, fills[h, q])

    def oracle(q, k, v):
        at = torch.arange(150, device=device)
        scores = (q @ k.mT / 4).where(fills[..., None] == 0, 0)
        return scores.masked_fill(~visible(0, 0, at[:, None], at), -math.inf).softmax(3) @ v

    mask = flex_attention.create_block_mask(visible, None, None, 150, 150, device, 32) if has_blocks else None
    dtype = torch.bfloat16 if device == "cuda" and has_blocks else torch.float32
    inputs = leaves(device, (1, 2, 150, 16), (1, 1, 150, 16), (1, 1, 150, 16), dtype=dtype)
    found = check(lambda *qkv: flex(*qkv, scores_of, mask, enable_gqa=True), inputs, oracle=oracle)
    for graph in found.graphs:
        assert all(x.base.size < 150 * 150 for step in Plan(graph, {}).steps for x in step.operands)


def test_flex_attention_computes_with_positions(device, flex):
    def visible(b, h, q, k):
        return q // 8 >= k // 8

    def scores_of(score, b, h, q, k):
        score = score - (k - q) ** 2 * torch.exp2(-(h + 7))
        return score + (k - q) // 3 % 2 + torch.div(k - q, 16, rounding_mode="trunc")

    mask = flex_attention.create_block_mask(visible, None, None, 40, 40, device)
    q, k, v = torch.randn(3, 1, 1, 40, 16, device=device)
    with report() as found:
        result = torch.compile(flex, backend="zellige", fullgraph=True)(q, k, v, scores_of, mask)
    assert not found.fallbacks, str(found)
    torch.testing.assert_close(result, flex(q, k, v, scores_of, mask), rtol=1e-4, atol=1e-4)
