"""What the tests of the library's matrix products share."""

import pytest
import torch

from zellige.cuda.backend import CudaBackend
from zellige.ir import Kernel
from zellige.runtime.backend import Caveats, Options

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def integers(*shape, dtype=BF16, device="cpu"):
    """Small integers make every order of summation exact."""
    return torch.randint(-3, 4, shape).to(device, dtype)


def assert_lean(program, arch="sm_90a"):
    """Returns the source of its kernels."""
    kernels = (stmt for stmt in program.func.body if isinstance(stmt, Kernel))
    binaries = [CudaBackend(arch).compile(kernel, Options(), Caveats()) for kernel in kernels]
    for meta in (binary.meta for binary in binaries):
        assert (meta["stack_bytes"], meta["spill_bytes"], meta["warnings"]) == (0, 0, [])
    return "".join(binary.source for binary in binaries)
