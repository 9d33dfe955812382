"""`_foreach` operators, and the steps of optimisers that are made of them."""

import copy

import torch

from zellige.graph.lowering.plan import Plan
from zellige.torch_backend import report


def test_adamw_takes_one_kernel_for_each_shape(device, monkeypatch):
    plans, make = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda self, *args: (make(self, *args), plans.append(self))[0])
    ours = [torch.randn(shape, device=device, requires_grad=True) for shape in [(33, 40), (7,)] * 2]
    theirs = copy.deepcopy(ours)
    compiled, eager = (torch.optim.AdamW(each, 0.1) for each in (ours, theirs))
    step = torch.compile(compiled.step, backend="zellige")
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        with report() as found:
            step()
        eager.step()
    torch.testing.assert_close(ours, theirs)
    assert not found.fallbacks, str(found)
    assert len(plans[-1].steps) == 3  # The last counts the steps.
    assert plans[-1].agenda.slots_bytes[0].hi == 0


def test_updates_read_what_the_others_replace(device):
    def shuffle(a, b, c, d, count):
        norms = torch.stack(torch._foreach_norm([c, d])).sum()
        torch._foreach_copy_([a, b], [b * count, a / norms])
        torch._foreach_maximum_([c, d], 0.5)
        torch._foreach_addcmul_([c, d], [d + 1, c + 1], [a, b], [2, -3])
        count += 1

    def transposing(a, b, *_):
        torch._foreach_copy_([a, b], [b.T + 1, a * 2])

    for function in (shuffle, transposing):
        ours = [*(torch.randn(9, 9, device=device) for _ in range(4)), torch.tensor(3.0, device=device)]
        function(*(theirs := copy.deepcopy(ours)))
        with report() as found:
            torch.compile(function, backend="zellige")(*ours)
        torch.testing.assert_close(ours, theirs)
        assert not found.fallbacks, str(found)


def test_items_that_share_memory_are_written_in_turn():
    def function(a, b, c):
        torch._foreach_add_([b, c], [a, b], alpha=2)
        torch._foreach_mul_([a, a], [3, 5])
        torch._foreach_copy_([b[0], b[1]], [b[1], b[0]])
        torch._foreach_mul_([c[0, 0], a], c[0, 0])

    ours = [torch.randn(2, 3) for _ in range(3)]
    function(*(theirs := copy.deepcopy(ours)))
    torch.compile(function, backend="zellige", fullgraph=True)(*ours)
    torch.testing.assert_close(ours, theirs)
