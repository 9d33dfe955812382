import pytest
import torch

from zellige.errors import ExecutionError
from zellige.kernels import moe
from zellige.kernels.testing.numeric import assert_equal


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def test_ties_go_to_the_smaller_index_whatever_the_sign_of_zero(backend):
    scores = torch.tensor([[-1.0, -0.0, 0.0, 2.0, -0.0, 2.0]], device=backend.device)
    assert moe.topk_gate(scores, 6).tolist() == [[3, 5, 1, 2, 4, 0]]


def test_experts_barred_by_their_bias_come_last_and_once(device):
    bias = torch.tensor([-torch.inf, 0, -torch.inf, -torch.inf], device=device)
    chosen, _ = moe.moe_topk_gate(normal(1, 4, device=device), 3, False, 0, 1.0, 0, bias=bias)
    assert chosen.tolist() == [[1, 0, 2]]


@pytest.mark.parametrize("count", [6, 40])
def test_weights_are_summed_as_a_tree(device, count):
    weights = normal(50, count, device=device).exp()
    tree = torch.nn.functional.pad(weights, (0, 64 - count))
    for width in (32, 16, 8, 4, 2, 1):
        tree = tree[:, :width] + tree[:, width:]
    denominator, normalized = moe.normalize_weight(weights)
    assert_equal(denominator, tree[:, 0] + 1e-20)
    assert_equal(normalized, weights / denominator[:, None])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_must_be_finite_unless_its_token_is_masked(bad):
    logits, mask = normal(3, 8), torch.tensor([True, False, True])
    logits[1, 5] = bad
    scores, out = torch.ones(3, 8), (torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2))
    chosen, weights = moe.moe_topk_gate(logits, 2, False, 0, 1.0, 0, mask=mask, scores=scores, out=out)
    assert (
        chosen is out[0] and chosen[1].tolist() == [-1, -1] and not weights[1].any() and not scores[1].any()
    )
    torch.testing.assert_close(scores[mask], torch.nn.functional.softplus(logits[mask]).sqrt())
    with pytest.raises(ExecutionError, match="not finite"):
        moe.moe_topk_gate(logits, 2, False, 0, 1.0, 0, mask=~mask, scores=scores)
    with pytest.raises(ExecutionError, match="not finite"):
        moe.topk_gate(logits, 2)


def test_random_routing_draws_distinct_physical_experts_evenly(device):
    tokens, experts = 4000, 7
    logits, forced = normal(tokens, experts, device=device), torch.arange(tokens, device=device) > 0
    tables = {
        "to_physical_map": torch.arange(16, dtype=torch.int32, device=device).view(8, 2),
        "logical_count": torch.tensor([1, 2, 1, 1, 2, 1, 1, 1], dtype=torch.int32, device=device),
        "unmapped_topk_idx": torch.zeros(tokens, 3, dtype=torch.int64, device=device),
    }
    plain, _ = moe.moe_topk_gate(logits, 3, True, 1, 1.0, 0, **tables)
    (chosen, weights), (other, _) = (
        moe.moe_topk_gate(logits, 3, True, 1, 1.0, rank, force_random=forced, **tables) for rank in (0, 1)
    )
    assert chosen[0].tolist() == plain[0].tolist() and (tables["unmapped_topk_idx"][1:] == -1).all()
    assert (chosen[1:].sort().values.diff() > 0).all() and not torch.equal(chosen[1:], other[1:])
    assert chosen[1:].flatten().bincount().tolist() == pytest.approx([1600] * 10, abs=140)
    assert 0 < weights[1:].min() < weights[1:].max() <= 1 and weights[1:].mean().item() == pytest.approx(
        0.5, abs=0.01
    )


def test_the_gradient_is_accurate_for_tiny_scores(device):
    scores = torch.tensor([[0, 1e-30, 1e-6, 2e-4, 1e-2, 1.0, 9.0]], device=device)
    chosen, weights = torch.arange(7, device=device)[None], torch.zeros(1, 7, device=device)
    got = moe.moe_topk_gate_backward(scores, chosen, weights, weights + 1, 1.0)
    u = scores.double()
    want = (-torch.expm1(-u * u) / (2 * u)).nan_to_num(0) / u.sum()
    torch.testing.assert_close(got.double(), want, rtol=1e-6, atol=0)
