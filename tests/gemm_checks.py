"""What the tests of the library's matrix products share."""

import pytest
import torch

from zellige.cuda.backend import CudaBackend
from zellige.ir import Kernel
from zellige.kernels._calls import traced
from zellige.kernels._matmul.dense import gemm_into
from zellige.runtime.backend import Caveats, Options

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def integers(*shape, dtype=BF16, device="cpu"):
    """Small integers make every order of summation exact."""
    return torch.randint(-3, 4, shape).to(device, dtype)


def blank(*shape, dtype=BF16):
    """An argument to trace a library function on."""
    return torch.empty(shape, dtype=dtype, device="meta")


def traced_gemm(schedule, dtype, n, k, transpose_b=True, bias=None, activation=None, out_dtype=None):
    """A program of `a`, `b`, the bias if there is one, and the result."""
    b, out = blank(*((n, k) if transpose_b else (k, n)), dtype=dtype), blank(2, n, dtype=out_dtype or dtype)
    return traced(
        gemm_into, blank(2, k, dtype=dtype), b, bias, out, activation, transpose_b, schedule=schedule
    )


def assert_lean(program, arch="sm_90a"):
    """Returns the source of its kernels."""
    kernels = (stmt for stmt in program.func.body if isinstance(stmt, Kernel))
    binaries = [CudaBackend(arch).compile(kernel, Options(), Caveats()) for kernel in kernels]
    for meta in (binary.meta for binary in binaries):
        assert (meta["stack_bytes"], meta["spill_bytes"], meta["warnings"]) == (0, 0, [])
    return "".join(binary.source for binary in binaries)
