"""What a step of training saves, stores and fuses. Its gradients are compared with eager mode's."""

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

from zellige.graph.lowering import factors, fusion, launches, stages, sweeps
from zellige.torch_backend import losses, report, saving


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
        y, gate = (x @ w).relu().chunk(2, -1)
        return (gate * y * (1 + torch.tanh(y + y**3))).sum()

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((8, 4), (4, 16)))
    assert [x.shape for x in saved_by(function, x, w) if x.shape[0] == 8 and x.numel() > 32] == [(8, 16)]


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


def test_a_written_input_with_gaps_is_returned(device):
    def function(x):
        return x.add_(x)[1]

    x = torch.arange(24.0, device=device, requires_grad=True).view(3, 8)
    assert torch.equal(torch.compile(function, backend="zellige")(x.clone()[:, ::2]), 2 * x[1, ::2])


def test_a_loss_over_many_classes_saves_only_its_logits(device, monkeypatch):
    def function(logits, labels):
        return F.cross_entropy(logits.float(), labels, ignore_index=7), logits * 2

    monkeypatch.setattr(saving, "LARGE_BYTES", 4096)
    logits, labels = torch.randn(9, 301, device=device).bfloat16(), torch.arange(9, device=device)
    logits[1] += 1000
    logits[2, 100:] = -torch.inf
    trains_like_eager(function, (logits, labels), (logits, labels * 0 + 7))
    (large,) = (x for x in saved_by(function, logits.requires_grad_(), labels) if x.numel() > 100)
    assert large.data_ptr() == logits.data_ptr()


@pytest.fixture
def plans(monkeypatch):
    """The plans that are made. Small tensors count as large in them."""
    made, fuse = [], fusion.fuse
    monkeypatch.setattr(fusion, "_WORTH_SHARING", 1)
    monkeypatch.setattr(sweeps, "fuse", lambda *args: made.append(fuse(*args)) or made[-1])
    return made


on_gpus = pytest.mark.parametrize(
    "backend", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@on_gpus
def test_a_norms_backward_pass_is_one_sweep(backend, plans):
    def function(x, bias, weight, shift):
        return F.layer_norm(x + bias, (40,), weight, shift)

    calls = [
        [torch.randn(shape, device=backend.device) for shape in ((2, n, 40), 40, 40, 40)] for n in (2051,)
    ]
    trains_like_eager(function, *calls, rtol=1e-4, atol=2e-3)
    (sweep,) = (group for group in plans[-1] if group.tallies)
    assert len(sweep.tallies) == 3 and len(plans[-1]) == 4


def test_sums_down_any_number_of_rows(device, plans):
    def function(x, weight):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True)) * weight

    calls = [[torch.randn(shape, device=device) for shape in ((n, 24), 24)] for n in (700, 3, 128)]
    for x, _ in calls:
        torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(function, backend="zellige", fullgraph=True)
    for arguments in calls:
        torch.testing.assert_close(
            gradients(compiled, arguments), gradients(function, arguments), rtol=1e-4, atol=1e-3
        )
    assert any(group.tallies for group in plans[-1])


@on_gpus
def test_a_backward_pass_frees_as_it_goes(backend, monkeypatch):
    def function(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    def launch(self, inputs):
        alive.append(sum(not each.expired() for each in saved))
        return call(self, inputs)

    arguments = [torch.randn(32, 32, device=backend.device).div(6).requires_grad_() for _ in range(4)]
    saved, alive, call = [], [], launches.Launches.__call__
    monkeypatch.setattr(stages, "LEAST_STAGE_BYTES", 1)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(StorageWeakRef(x.untyped_storage())) or x.detach(), lambda x: x
    ):
        loss = torch.compile(function, backend="zellige")(*arguments).sum()
    monkeypatch.setattr(launches.Launches, "__call__", launch)
    found = torch.autograd.grad(loss, arguments)
    torch.testing.assert_close(
        found, torch.autograd.grad(function(*arguments).sum(), arguments), rtol=1e-4, atol=1e-4
    )
    assert alive[0] - alive[-1] >= 2


@on_gpus
def test_a_tied_embedding_of_odd_size(backend, monkeypatch):
    def function(table, tokens):
        return F.embedding(tokens, table, padding_idx=3) @ table.T

    monkeypatch.setattr(factors, "_LEAST_ELEMS", 1)
    table = torch.randint(-1, 2, (131, 128), device=backend.device).half()
    trains_like_eager(function, (table, torch.arange(128, device=backend.device) ** 2 % 11))


def test_logits_that_only_the_loss_reads_are_never_stored(device, monkeypatch):
    def function(x, weight, bias, labels):
        with torch.autocast(device, torch.bfloat16):
            return F.cross_entropy(F.linear(x, weight, bias).float().flatten(0, 1), labels, ignore_index=2)

    monkeypatch.setattr(saving, "LARGE_BYTES", 4096)
    monkeypatch.setattr(losses, "_CHUNK_TOKENS", 0)
    arguments = [torch.randn(shape, device=device) / 2 for shape in ((2, 20, 16), (300, 16), 300)]
    arguments.append(torch.arange(40, device=device))
    trains_like_eager(function, arguments, rtol=1e-2, atol=2e-3)
    arguments[0].requires_grad_()
    assert max(x.numel() for x in saved_by(function, *arguments)) < 40 * 300


def test_the_gradients_of_experts(device):
    def function(x, weights, tokens, ends):
        return torch._grouped_mm(x[tokens], weights.mT, ends)

    x, weights = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in ((5, 16), (3, 8, 16)))
    tokens, ends = torch.arange(16, device=device) % 4, torch.tensor([3, 3, 16], device=device).int()
    trains_like_eager(function, (x, weights, tokens, ends))
