"""Every function against its PyTorch reference, over seeded shapes and options."""

import inspect

import pytest
import torch
from library_calls import CALLS, Draw, resolve

import zellige
from zellige import kernels
from zellige.kernels._dispatch import OPERATORS

# Programs that pass over a row twice, or sum along it, and so change form when it is long.
LONG_ROWS = [
    *(
        "quant.norm_forward_and_per_token_cast",
        "quant.norm_backward",
        "quant.swiglu_backward",
        "mhc.mhc_post_bwd",
    ),
    *("engram.engram_gate_fwd", "engram.engram_gate_bwd", "engram.engram_sinkhorn_step"),
]


@pytest.fixture(autouse=True)
def short_experts():
    kernels.set_token_alignment(8)
    yield
    kernels.config.reset_runtime_config()


def check(name, device, seed, **fixed):
    draw = Draw(device, f"{name} {seed}", **fixed)
    call = CALLS[name](draw)
    print(draw.fixed)
    call.check(resolve(kernels, name))


def test_the_catalogue_has_every_function():
    families = {family: getattr(kernels, family) for family in ("quant", "transform", "moe", "mhc", "engram")}
    public = {
        f"{family}.{name}"
        for family, module in families.items()
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    assert set(CALLS) == public | {"modeling.engram.engram_gate"}
    assert len(CALLS) == 55
    assert all(resolve(kernels, name).__name__ in OPERATORS for name in public)


@pytest.mark.parametrize("name", CALLS)
def test_compiled_code_matches_the_reference(device, name):
    for seed in range(1 if device == "cpu" else 4):
        check(name, device, seed)


@pytest.mark.parametrize("name", CALLS)
def test_each_option_means_what_the_reference_does(name):
    with zellige.target("interpreter"):
        for seed in range(10, 18 if name.startswith(("quant", "moe", "transform")) else 12):
            check(name, "cpu", seed)


@pytest.mark.parametrize("name", CALLS)
def test_gpu_tiles_have_no_race_in_the_simulator(name):
    with zellige.target("simulator"):
        check(name, "cpu", 20, tokens=11, hidden=328, layers=2, workers=3)


@pytest.mark.parametrize("name", CALLS)
def test_no_tokens_give_empty_results(device, name):
    with zellige.target("interpreter"):
        check(name, device, 10, tokens=0)


@pytest.mark.parametrize("name", LONG_ROWS)
def test_rows_longer_than_a_tile(device, name):
    with zellige.target("interpreter"):
        check(name, device, 30, tokens=3, hidden=20_010, weighted=True, weight=True, streams=2)


@pytest.mark.parametrize(
    "name", ["quant.swiglu_backward_and_per_token_cast", "quant.norm_forward_and_per_token_cast"]
)
def test_a_long_odd_group(backend, name):
    check(name, backend.device, 40, tokens=2, hidden=1500, group=1021)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_model_sized_call(name):
    CALLS[name](Draw("cuda", tokens=300, hidden=7168)).check(resolve(kernels, name))


@pytest.mark.parametrize("name", CALLS)
def test_a_new_token_count_compiles_nothing(name, monkeypatch):
    with zellige.target("interpreter"):
        first = Draw("cpu", f"{name} 10")
        resolve(kernels, name)(*CALLS[name](first).args)
        monkeypatch.setattr(zellige, "compile", lambda *_: pytest.fail("it compiled again"))
        second = Draw("cpu", **{**first.fixed, "tokens": first.tokens + 160})
        result = resolve(kernels, name)(*CALLS[name](second).args)
    assert result is None or isinstance(result, torch.Tensor | tuple | list)
