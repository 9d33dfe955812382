"""The gradients of `gemm` and `grouped_gemm` where the result has another dtype than the factors."""

import pytest
import torch
from gemm_checks import F16, F32, seeded  # noqa: F401

import zellige
from zellige.kernels import gemm, grouped_gemm

PRODUCTS = {
    "gemm": lambda a, b: gemm(a, b, out_dtype=F32),
    "relu": lambda a, b: gemm(a, b, activation="relu", out_dtype=F32),
    "grouped": lambda a, b: grouped_gemm(a, b[None], torch.tensor([8], device=a.device).int(), 1, False, F32),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_gradient_of_a_float32_result_need_not_fit_float16(device, name):
    for size, grad_size in ((1e-2, 1e5), (1e3, 1e-8)):
        factors = [(torch.rand(8, 8, device=device) * size).to(F16).requires_grad_() for _ in range(2)]
        grad = torch.randn(8, 8, device=device) * grad_size
        found = torch.autograd.grad(PRODUCTS[name](*factors), factors, grad)
        expected = torch.autograd.grad(factors[0].double() @ factors[1].double(), factors, grad.double())
        torch.testing.assert_close(found, expected, rtol=2e-3, atol=1e-3 * size * grad_size + 2**-24)


def test_gelu_has_a_slope_at_huge_sums(device):
    a = torch.tensor([[1e20], [-1e20]], device=device, requires_grad=True)
    gemm(a, torch.ones(1, 1, device=device), activation="gelu_tanh").sum().backward()
    assert a.grad.tolist() == [[1], [0]]


def test_an_error_names_the_function_that_was_called():
    with pytest.raises(zellige.errors.ArgumentError, match=r"^grouped_gemm: argument 'b'"):
        grouped_gemm(torch.ones(8, 8), torch.ones(1, 8, 8).half(), torch.tensor([8]).int(), 1)
