"""`linear_cross_entropy` against torch in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from zellige.errors import ArgumentError, ExecutionError, UnsupportedError
from zellige.kernels import linear_cross_entropy

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reference(x, weight, labels, bias=None, *, softcap=None, chunk_size=None, **options):
    logits = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), **options)
    return loss.view(labels.shape) if loss.dim() else loss


def random_call(tokens, hidden=40, vocabulary=333, dtype=F32, has_bias=True, ignored=-100, device="cpu"):
    floats = (
        torch.randn(*tokens, hidden),
        torch.randn(vocabulary, hidden) * 3 / hidden**0.5,
        torch.randn(vocabulary),
    )
    x, weight, bias = (tensor.to(device, dtype).requires_grad_() for tensor in floats)
    labels = torch.randint(vocabulary, tokens).masked_fill(torch.rand(tokens) < 0.2, ignored)
    return x, weight, labels.to(device), bias if has_bias else None


def check(call, scale=1.0, function=linear_cross_entropy, **options):
    loss, expected = function(*call, **options), reference(*call, **options)
    torch.testing.assert_close(loss, expected.float(), rtol=2e-5, atol=2e-5, equal_nan=True)
    inputs = [tensor for tensor in call if tensor is not None and tensor.requires_grad]
    grad = scale * torch.randn_like(loss)
    wanted = torch.autograd.grad(expected, inputs, grad.double())
    for got, want in zip(torch.autograd.grad(loss, inputs, grad), wanted, strict=True):
        error = max(2 * torch.finfo(got.dtype).eps, 2e-5) * float(want.abs().max() if want.numel() else 0)
        torch.testing.assert_close(got, want, rtol=0, atol=error)


def test_gradients_are_summed_over_chunks(backend):
    check(random_call((2, 35), dtype=BF16, device=backend.device), softcap=5.0, chunk_size=48)


@pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    ("dtype", "vocabulary", "options"),
    [
        (F16, 8300, {"reduction": "none", "ignore_index": 3}),
        (F32, 1, {"reduction": "sum", "softcap": 1e4}),
    ],
)
def test_options(backend, dtype, vocabulary, options):
    ignored = options.get("ignore_index", -100)
    call = random_call((9,), 13, vocabulary, dtype, False, ignored, backend.device)
    check(call, scale=300.0, chunk_size=5, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [128256, 50257])
def test_a_model_sized_call(vocabulary):
    check(random_call((2500,), 2048, vocabulary, BF16, False, device="cuda"))


@pytest.mark.parametrize("tokens", [0, 3])
def test_without_a_label_the_mean_is_nan_and_the_gradients_are_zero(tokens):
    x, weight, labels, bias = random_call((tokens,))
    check((x, weight, labels.fill_(-100), bias))


def test_huge_logits_and_banned_tokens():
    x, weight, labels, bias = random_call((20,))
    bias = bias.detach().index_fill(0, torch.arange(330), -math.inf).requires_grad_()
    labels = labels % 3 + 330
    check((x, weight, labels, bias))
    x = (300 * x).detach().requires_grad_()
    torch.testing.assert_close(
        linear_cross_entropy(x, weight, labels, bias), reference(x, weight, labels, bias).float()
    )


def test_a_backward_pass_repeats_and_a_second_derivative_raises():
    x, *rest = random_call((20,))
    loss = linear_cross_entropy(x, *rest)
    first, second = (torch.autograd.grad(loss, x, create_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    with pytest.raises(UnsupportedError, match="linear_cross_entropy"):
        (first.square().sum() + x.sum()).backward()


def test_bad_arguments_are_refused():
    x, weight, labels, bias = random_call((20,))
    for label in (333, -1, 2**32):
        with pytest.raises(ExecutionError, match="a label is out of range"):
            linear_cross_entropy(x, weight, labels.index_fill(0, torch.tensor(7), label), bias)
    for name, value in [("labels", labels[1:]), ("bias", bias[1:]), ("reduction", "max"), ("softcap", 0)]:
        with pytest.raises(ArgumentError, match=name):
            linear_cross_entropy(x, weight, **{"labels": labels, name: value})


def test_under_torch_compile():
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
    for tokens in (20, 31):
        check(random_call((tokens,)), function=compiled)
