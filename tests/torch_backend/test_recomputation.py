"""What a backward pass computes again, or in another place, is what the forward pass had."""

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

from zellige.torch_backend import losses, report, saving


def steps_like_eager(function, *examples):
    def step(function):
        own = [x.detach().clone().requires_grad_(x.requires_grad) for x in examples]
        torch.manual_seed(1)
        (result := function(*own)).sum().backward()
        return result, own, [x.grad for x in own], torch.rand(3, device=result.device)

    compiled = torch.compile(function, backend="zellige", fullgraph=True)
    torch.testing.assert_close(step(compiled), step(function))


@torch.library.custom_op("recomputation::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


@pytest.mark.parametrize("budget", [0.0, 0.01])
def test_a_memory_budget_repeats_no_draw_and_reads_no_later_state(device, budget):
    def function(x, state):
        y = F.dropout((x - state).sin(), 0.5) * torch.rand(x.shape, device=device) * noise(x.detach())
        state += 1
        return (y * x).sin()

    with config.patch(activation_memory_budget=budget):
        steps_like_eager(
            function, torch.randn(4, 8, device=device).requires_grad_(), torch.ones(8, device=device)
        )


def test_a_checkpoint_repeats_its_draws(device):
    def block(x):
        return (F.dropout(x, 0.5) * torch.rand(x.shape, device=device)).sin() + F.dropout(x, 1.0)

    x = torch.randn(4, 8, device=device, requires_grad=True)
    steps_like_eager(lambda x: checkpoint(block, x, use_reentrant=False), x)


def test_a_later_call_may_retain_its_graph():
    x, compiled = (
        torch.ones(2, 2, requires_grad=True),
        torch.compile(lambda x: (x @ x).sin(), backend="zellige"),
    )
    (first,) = torch.autograd.grad(compiled(x).sum(), x)
    loss = compiled(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * first)


def test_heads_repeated_without_gradients_get_none():
    def function(q, k):
        with torch.no_grad():
            k = k.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, k)

    steps_like_eager(function, *(torch.randn(1, heads, 3, 8, requires_grad=True) for heads in (2, 1)))


def test_the_loss_reads_the_weight_that_its_layer_had(monkeypatch):
    def function(x, weight, labels):
        logits = F.linear(x, weight)
        weight.data.mul_(2)
        return F.cross_entropy(logits.float(), labels)

    monkeypatch.setattr(saving, "LARGE_BYTES", 4096)
    monkeypatch.setattr(losses, "_CHUNK_TOKENS", 0)
    x, weight = (torch.randint(-1, 2, (rows, 16)).bfloat16().requires_grad_() for rows in (40, 256))
    arguments = x, weight.detach().clone().requires_grad_(), torch.arange(40)
    found = torch.compile(function, backend="zellige", fullgraph=True)(*arguments)
    torch.testing.assert_close(found, function(x, weight, torch.arange(40)))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_that_is_left_to_torch_drops_the_same_elements_again(device, use_reentrant):
    def step(x, count):
        count.add_(1)  # It has gaps.
        return checkpoint(F.dropout, x * 1, use_reentrant=use_reentrant)

    x = torch.ones(256, device=device, requires_grad=True)
    with report() as seen:
        y = torch.compile(step, backend="zellige")(x, torch.zeros(4, device=device)[::2])
    y.sum().backward()
    assert torch.equal(x.grad, y) and "a whole graph" in str(seen)
