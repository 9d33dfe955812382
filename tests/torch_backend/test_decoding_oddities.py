"""What decoding loops do beside a model's layers: positions in Python, sampling, and quantising a part."""

import pytest
import torch
from torch import nn

import zellige
from zellige.torch_backend import quantise, report


@pytest.fixture(autouse=True)
def inference():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def run_as_one_graph(compiled, *args):
    with report() as seen:
        found = compiled(*args)
    assert not seen.fallbacks and len(seen.graphs) == 1
    return found


def test_a_position_that_python_counts_does_not_cut_the_step(device):
    def step(cache, new, position):
        cache[torch.arange(1, device=device) + position] = new
        slots = torch.arange(8, device=device)
        return cache.sum(1) * ((slots <= position) & (position - slots < 3))

    compiled = torch.compile(step, backend="zellige")
    ours, theirs = torch.zeros(2, 8, 4, device=device).unbind()
    ours = ours.clone()
    for position in (2, 3, 4, 4, 7, 0, -2):
        new = torch.randn(1, 4, device=device)
        found = run_as_one_graph(compiled, ours, new, position)
        torch.testing.assert_close((found, ours), (step(theirs, new, position), theirs))


def test_a_position_beyond_64_bits_wraps_as_in_torch():
    compiled, x = torch.compile(lambda x, n: x + n, backend="zellige"), torch.arange(3)
    for n in (2, -3, 2**63 - 1, 2**63 + 5, -(2**63)):
        assert torch.equal(compiled(x, n), x + n)


def test_top_k_for_a_k_that_changes(device):
    compiled = torch.compile(lambda x, k: x.topk(k), backend="zellige", dynamic=True)
    for k in (3, 9, 1, 0):
        x = torch.randn(2, 9, device=device)
        torch.testing.assert_close(tuple(run_as_one_graph(compiled, x, k)), tuple(x.topk(k)))


def test_truths_are_sorted(device):
    def chosen_first(mask):
        return tuple(mask.sort(stable=True, descending=True))

    mask = torch.arange(12, device=device) % 3 == 1
    found = run_as_one_graph(torch.compile(chosen_first, backend="zellige"), mask)
    torch.testing.assert_close(found, chosen_first(mask))


def test_a_complex_rotation_is_exported():
    class Rotate(nn.Module):
        def forward(self, x, angles):
            turns = torch.polar(torch.ones_like(angles), angles)
            return torch.view_as_real(torch.view_as_complex(x) * turns[:, None]).flatten(2)

    args = torch.randn(3, 2, 4, 2), torch.randn(3, 4)
    built = zellige.graph.build(zellige.graph.from_exported_program(torch.export.export(Rotate(), args)))
    torch.testing.assert_close(built(*args)[0], Rotate()(*args))


def test_a_float16_layer_in_fp8(device):
    layer, x = nn.Linear(64, 32).half().to(device), torch.randn(2, 64, device=device).half()
    exact, small = layer(x), quantise(layer, "fp8")
    for found in (small(x), torch.compile(small, backend="zellige")(x)):
        assert found.dtype == torch.float16 and (found - exact).norm() < 0.08 * exact.norm()


def test_skipping_a_module_skips_its_layers():
    model = nn.ModuleDict({name: nn.Sequential(nn.Linear(32, 16)) for name in ("head", "heads")})
    quantise(model, "int8", skip=["head"])
    assert [type(each[0]) is nn.Linear for each in model.values()] == [True, False]
