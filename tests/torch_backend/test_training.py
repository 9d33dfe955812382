"""What a step of training saves, stores and fuses. Its gradients are compared with eager mode's."""

import pytest
import torch
import torch.nn.functional as F

from zellige.torch_backend import report, saving


def gradients(function, arguments):
    own = [x.detach().requires_grad_() if x.is_floating_point() else x for x in arguments]
    loss = function(*own)
    loss = loss[0] if isinstance(loss, tuple) else loss
    weights = torch.arange(1, loss.numel() + 1, device=loss.device).view(loss.shape) % 5
    return loss, torch.autograd.grad(loss, [x for x in own if x.requires_grad], weights.to(loss.dtype))


def trains_like_eager(function, *calls, dynamic=None, **tolerances):
    """Returns the graphs of the last step."""
    compiled = torch.compile(function, backend="zellige", fullgraph=True, dynamic=dynamic)
    for arguments in calls:
        with report() as seen:
            found = gradients(compiled, arguments)
        torch.testing.assert_close(found, gradients(function, arguments), equal_nan=True, **tolerances)
        assert seen.zellige_share == 1, str(seen)
    return seen.graphs


def saved_by(function, *arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        torch.compile(function, backend="zellige", fullgraph=True)(*arguments)
    return saved


def test_cheap_values_are_computed_again(device):
    def function(x, w):
        y = x @ w
        return (y * (1 + torch.tanh(y + y**3))).sum()

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((8, 4), (4, 16)))
    assert [x.shape for x in saved_by(function, x, w) if x.numel() == 128] == [(8, 16)]


def test_what_eager_mode_does_not_save_may_be_written(device):
    def function(x, count, w):
        y = x @ w
        result = y, (y + 1).exp() + ((x * 2).sin() * (count + 1)).sum()
        count += 1
        return result

    def step(function):
        x, w = (torch.ones(shape, device=device, requires_grad=True) for shape in ((3, 2), (2, 2)))
        given = x * 1
        y, z = function(given, torch.ones(3, 2, device=device), w.detach())
        given += 1
        y += 1
        return torch.autograd.grad((y + z).sum(), x)

    torch.testing.assert_close(step(torch.compile(function, backend="zellige")), step(function))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_over_many_classes_saves_only_its_logits(device, reduction, monkeypatch):
    def function(logits, labels):
        return F.cross_entropy(logits.float(), labels, ignore_index=7, reduction=reduction), logits * 2

    monkeypatch.setattr(saving, "LARGE_BYTES", 4096)  # The second result then gets no gradient.
    logits, labels = torch.randn(9, 301, device=device).bfloat16(), torch.arange(9, device=device)
    logits[1] += 1000
    logits[2, 100:] = -torch.inf
    trains_like_eager(function, (logits, labels), (logits, labels * 0 + 7))
    (large,) = (x for x in saved_by(function, logits.requires_grad_(), labels) if x.numel() > 100)
    assert large.data_ptr() == logits.data_ptr()
