"""Bad arguments raise an AssertionError that names them, before anything is written."""

import gc
import inspect
import subprocess
import sys
import weakref

import pytest
import torch
from library_calls import CALLS, Draw, resolve
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import zellige
from zellige import kernels
from zellige.errors import ArgumentError
from zellige.kernels import engram, mhc, moe, quant, transform
from zellige.kernels.testing.numeric import assert_equal

DAMAGE = {
    "a string": lambda x: "x",
    "complex": lambda x: x.new_zeros(x.shape, dtype=torch.complex64),
    "another device": lambda x: x.to("meta"),
}
X, HEADS = torch.ones(4, 128), torch.ones(4, 2, 8)
WIDE, COUNTS = torch.ones(4, 2, 8, dtype=torch.bfloat16), torch.zeros(4, dtype=torch.int64)


@pytest.fixture(autouse=True)
def interpreted():
    with zellige.target("interpreter"):
        yield


@pytest.mark.parametrize("name", sorted(set(CALLS) - {"modeling.engram.engram_gate"}))
def test_each_tensor_is_checked_before_any_is_written(name):
    call, function = CALLS[name](Draw("cpu", f"{name} 10")), resolve(kernels, name)
    before, args = tree_leaves(call.args), call.copy_of_args()
    for position, parameter in enumerate(list(inspect.signature(function).parameters)[: len(args)]):
        leaves, structure = tree_flatten(args[position])
        if not leaves or not isinstance(leaves[-1], torch.Tensor):
            continue
        for kind, damage in DAMAGE.items():
            damaged = tree_unflatten([*leaves[:-1], damage(leaves[-1])], structure)
            # Of two tensors on different devices, either may be the one that is named.
            with pytest.raises(
                AssertionError, match="argument '" if kind == "another device" else f"'{parameter}"
            ) as raised:
                function(*args[:position], damaged, *args[position + 1 :])
            assert isinstance(raised.value, ArgumentError)
    for got, want in zip(tree_leaves(args), before, strict=True):
        if isinstance(want, torch.Tensor):
            assert_equal(got, want)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: quant.per_token_cast(X, "e5m2", 128), "'fmt': expected 'e4m3' or 'e2m1', got 'e5m2'"),
        (lambda: quant.per_token_cast(X, "e4m3", 100), "'num_per_channels': .* 16, 32, 64 or 128, got 100"),
        (lambda: quant.per_token_cast(X[0], "e4m3", 32), r"'x': expected rank 2, got .* shape \(128,\)"),
        (lambda: quant.per_token_cast(X.half(), "e4m3", 32), "'x': expected dtype .*, got torch.float16"),
        (lambda: quant.per_token_cast(X.T, "e4m3", 32), r"'x': expected strides .*, got \(1, 128\)"),
        (lambda: quant.per_token_cast(X[:, :7], "e2m1", 32), "'x': expected an even hidden size"),
        (lambda: quant.per_token_cast(X[:, :0], "e4m3", 32), "'x': expected positive extents"),
        (lambda: quant.per_token_cast(X, "e4m3", 32, use_packed_ue8m0=True), "'round_sf'"),
        (lambda: quant.per_token_cast(X, "e4m3", 32, round_sf=True, use_e4m3_sf=True), "'use_e4m3_sf'"),
        (lambda: quant.per_token_cast((X, X), "e4m3", 32), "'x_block_size': expected a pair"),
        (
            lambda: quant.per_token_cast_with_sf_only(X, "e4m3", 32, out_sf=X[:3, :4]),
            r"'out_sf'.*got \(3, 4\)",
        ),
        (lambda: quant.cast(X, torch.float16, True), "'stochastic_rounding'"),
        (lambda: quant.cast_back((X.to(torch.int8), X), "fp32", (1, 32)), r"'x_sf': expected shape .*8\)"),
        (lambda: quant.swiglu_forward(X, "bf16", routed_scaling_factor=2.0), "'topk_weights'"),
        (lambda: quant.swiglu_forward(X, "bf16", clamped_count=COUNTS), "'clamp_value'"),
        (lambda: quant.swiglu_forward(X, "bf16", topk_weights=X[0]), r"'topk_weights'.* 4.*got \(128,\)"),
        (lambda: quant.norm_forward(X, None, "small"), "'eps': expected a number"),
        (lambda: quant.norm_backward(X, X, None, X[0, :4], weight_grad=X[0]), "'weight': expected a tensor"),
        (lambda: transform.apply_rotary(HEADS, X[:, :8], seqlen_offset=1), "'cos_sin_cache': .* 1 to 4"),
        (lambda: transform.apply_rotary(HEADS, X[:, :8], key=HEADS[:3]), r"'key'.*got \(3, 2, 8\)"),
        (lambda: moe.topk_gate(X, 129), "'num_topk': expected an integer from 1 to 128"),
        (lambda: moe.moe_topk_gate(X, 2, False, 0, 1.0, 0, "sigmoid"), "'scoring_func'"),
        (lambda: moe.moe_topk_gate(X, 2, False, 0, 1.0, 0, image_bias=X[0]), "'image_token_mask'"),
        (lambda: mhc.mhc_sinkhorn_fwd(HEADS, HEADS, 0, 1e-6), "'repeat': expected a positive integer"),
        (lambda: engram.engram_gate_fwd(WIDE, WIDE, X, 1e-6, 1e-6, inplace=True), "'save_for_backward'"),
        (lambda: kernels.set_num_sms(0), "'num_sms'"),
    ],
)
def test_the_error_names_the_argument_and_the_rule(mistake, message):
    with pytest.raises(AssertionError, match=message):
        mistake()


def test_a_scalar_cannot_be_unpacked():
    with pytest.raises(ValueError, match="at least one axis"):
        quant.unpack_from_e2m1fn_x2(torch.tensor(1, dtype=torch.int8))


def test_the_stride_of_a_single_row_is_ignored(device):
    x = torch.arange(128.0, device=device).as_strided((1, 128), (7, 1))
    with zellige.target(device):
        assert quant.per_token_cast_with_sf_only(x, "e4m3", 128).item() == pytest.approx(127 / 448)


def test_checks_survive_optimised_python_and_eager_calls_load_no_compiler_of_torch():
    script = """
import sys, torch
from zellige.kernels import quant
for mistake in ({"eps": None}, {"weight": torch.ones(3)}):
    try:
        quant.norm_forward(**{"x": torch.ones(2, 4), "weight": None, "eps": 1.0, **mistake})
    except AssertionError as error:
        print(error)
print("torch._dynamo" in sys.modules)
"""
    output = subprocess.run(
        [sys.executable, "-O", "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "'eps'" in output and "'weight'" in output and output.endswith("False\n")


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(AssertionError, match=r"'weight': expected device cuda.*got cpu"):
        quant.norm_forward(X.cuda(), X[0], 1e-6)


def test_a_check_that_one_call_passed_does_not_admit_an_equal_value_of_another_type():
    quant.per_block_cast(X, "e4m3", (32, 32))
    quant.per_token_cast(X, "e4m3", 32)
    with pytest.raises(AssertionError, match="'block_size'"):
        quant.per_block_cast(X, "e4m3", (32, 32.0))
    with pytest.raises(AssertionError, match="'num_per_channels'"):
        quant.per_token_cast(X, "e4m3", 32.0)


def test_each_kind_of_call_is_traced_once_and_keeps_no_tensor(monkeypatch):
    x = torch.ones(2, 4, 24)
    kinds = [(x, None), (x[0], x[0, 0]), (x[0].bfloat16(), None), (x[..., :8], None)]
    expected = [quant.norm_forward(*kind, 0.0)[0] for kind in kinds]
    monkeypatch.setattr(zellige, "compile", lambda *_, **__: pytest.fail("it compiled again"))
    for kind, want in zip(kinds, expected, strict=True):
        assert_equal(quant.norm_forward(*kind, 0.0)[0], want)
    storage = weakref.ref(x.untyped_storage())
    del x, kind, kinds
    gc.collect()
    assert storage() is None


def test_a_changed_setting_reaches_a_function_that_has_run():
    zeros = torch.zeros(1, 32)
    assert quant.per_token_cast_with_sf_only(zeros, "e4m3", 32).item() == pytest.approx(1e-4 / 448)
    kernels.set_amax_clamp_for_quant("e4m3", False, 448)
    try:
        assert quant.per_token_cast_with_sf_only(zeros, "e4m3", 32).item() == 1
    finally:
        kernels.config.reset_runtime_config()
