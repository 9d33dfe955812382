"""Products in fewer bits: fp8 with the weights of this moment, and tf32 exactly when torch allows it."""

import copy
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

import zellige
from zellige.errors import ArgumentError
from zellige.graph.lowering.plan import Placement
from zellige.torch_backend import quantise, report


def error(found, expected):
    return ((found.double() - expected).norm() / expected.double().norm()).item()


def fused_step(layer):
    layer.weight.grad = layer.weight.detach().sign()
    torch.optim.Adam(layer.parameters(), 0.2, fused=True).step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fp8_follows_changes_that_torch_does_not_record(device, mode):
    changes = [
        lambda layer: layer.weight.data.neg_(),
        lambda layer: layer.weight.untyped_storage().copy_(torch.randn_like(layer.weight).untyped_storage()),
        lambda layer: layer.load_state_dict(nn.Linear(64, 24).state_dict()),
        fused_step,
        *[lambda layer: layer.weight.detach().numpy().__imul__(-3)] * (device == "cpu"),
    ]
    with mode():
        layer, x = nn.Linear(64, 24, device=device), torch.randn(5, 64, device=device)
        runnable = torch.compile(layer, backend="zellige", options={"fp8": True})
        for change in changes:
            runnable(x)
            change(layer)
            assert 0.005 < error(runnable(x), layer(x)) < 0.08


def small_model(device):
    layers = nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 40, bias=False), nn.Linear(40, 32), nn.Linear(32, 8)
    return nn.Sequential(*layers).to(device)


@torch.no_grad()
def test_a_quantised_model_owns_its_weights(device, tmp_path):
    model, x = small_model(device), torch.randn(2, 3, 64, device=device)
    expected, original = model(x), weakref.ref(model[0].weight)
    assert quantise(model, skip=["4"]) is model and original() is None
    assert [hasattr(layer, "weight") for layer in model] == [False, False, False, True, True]
    runnable = torch.compile(model, backend="zellige", fullgraph=True)
    with report() as seen:
        assert 0.001 < error(found := runnable(x), expected) < 0.08
    assert seen.zellige_share == 1 and len(seen.graphs) == 1 and error(model(x), found) < 0.01

    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    other = small_model(device)
    model.load_state_dict(other.state_dict())
    assert error(runnable(x), other(x)) < 0.08
    safetensors.torch.load_model(model, tmp_path / "model.safetensors")
    assert torch.equal(runnable(x), found)
    narrow = copy.deepcopy(model).bfloat16()
    assert narrow[0].scales.equal(model[0].scales) and error(narrow(x.bfloat16()), expected) < 0.08


@pytest.mark.parametrize(("format", "most"), [("int8", 0.02), ("int4", 0.2)])
@torch.no_grad()
def test_integer_weights_run_in_one_graph_with_a_write(device, tmp_path, format, most):
    def step(cache, x):
        cache[0] = model[:2](x)
        return model[2](cache[0]) + 1

    model, other = (small_model(device)[:3] for _ in range(2))
    x, cache = torch.randn(2, 64, device=device), torch.zeros(2, 2, 96, device=device)
    expected, original = model(x), weakref.ref(model[0].weight)
    quantise(model, format)
    assert original() is None and model[0].values.nbytes == 96 * 64 * int(format[3:]) // 8
    with report() as seen:
        found = torch.compile(step, backend="zellige", fullgraph=True)(cache, x) - 1
    assert seen.zellige_share == 1 and len(seen.graphs) == 1
    assert most / 20 < error(found, expected) < most and error(model(x), found) < 1e-3
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(quantise(other, format), tmp_path / "model.safetensors")
    assert torch.equal(other(x), model(x))


def test_a_quantised_layer_refuses_gradients_and_a_new_weight():
    layer = quantise(nn.Linear(32, 8))
    with pytest.raises(RuntimeError, match="fp8_linear"):
        layer(torch.ones(1, 32, requires_grad=True)).sum().backward()
    with pytest.raises(ArgumentError, match="no weight to set"):
        layer.weight = nn.Parameter(torch.ones(8, 32))
    with pytest.raises(ArgumentError, match="no layer 'head'"):
        quantise(layer, skip=["head"])


@pytest.fixture
def matmul_precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("target", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_products_follow_the_tf32_setting_from_call_to_call(target, matmul_precision, monkeypatch):
    sources, choose = [], Placement.kernel

    def watched(*args):
        kernel = choose(*args)
        sources.append(kernel.get_kernel_source(target="cuda:sm_90a"))
        return kernel

    monkeypatch.setattr(Placement, "kernel", watched)
    a, b = torch.randn(2, 64, 64, device="cuda" if target == "cuda" else "cpu")
    a.requires_grad_()
    with zellige.target(target):
        # The backward pass is compiled once, and no guard of Dynamo's stands before it.
        product = torch.compile(lambda a, b: a @ b, backend="zellige")(a, b)
        assert error(product, a.double() @ b.double()) < 1e-6
        for precision in ("highest", "high", "highest"):
            matmul_precision(precision)
            known = len(sources)
            (gradient,) = torch.autograd.grad(product, a, b, retain_graph=True)
            low, high = (1e-5, 2e-3) if precision == "high" else (0, 1e-6)
            assert low <= error(gradient, b.double() @ b.double().T) < high
            if precision == "high":
                (source,) = sources[known:]
                assert source.count("wgmma.mma_async") == source.count(".f32.tf32.tf32") == 1
