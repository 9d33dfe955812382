"""A generation of GPU gets its instructions from its features alone."""

import pytest
import torch
from tile_programs import attention, matmul, small_integers

import zellige
from zellige.cuda import nvrtc, target
from zellige.cuda.backend import CudaBackend
from zellige.cuda.lower import lower
from zellige.ir import Call, walk
from zellige.runtime.backend import Caveats, Options

BLACKWELL = ["sm_100", "sm_100a", "sm_120", "sm_120f"]


def lowered(prim_func, described):
    (kernel,) = prim_func.func.body
    program = lower(kernel, described, Options(), Caveats())
    return kernel, program, {stmt.op for stmt in walk.statements(program.body) if isinstance(stmt, Call)}


@pytest.mark.parametrize("arch", BLACKWELL)
def test_blackwell_compiles_a_producer_warp_that_fits_its_shared_memory(arch):
    if nvrtc.version() < (12, 9):
        pytest.skip("this NVRTC knows no Blackwell families")
    backend = CudaBackend(arch)
    kernel, program, ops = lowered(matmul((4096, 4096, 512), (128, 256, 32), threads=256), backend.target)
    assert {"tma_load", "mbarrier_wait", "mma"} <= ops and "wgmma" not in ops
    assert program.threads > 256
    assert ("set_max_registers" in ops) == arch.endswith(("a", "f"))
    assert (program.shared_bytes <= 99 * 1024) == arch.startswith("sm_120")
    binary = backend.assemble(kernel, program, Options())
    assert "cp.async.bulk.tensor" in binary.source and not binary.meta["warnings"]


@pytest.mark.parametrize("arch", BLACKWELL)
def test_blackwell_multiplies_rightly_from_a_producer_warp(arch):
    kernel = zellige.compile(matmul((192, 128, 200), (64, 64, 32), out="shared"), target=f"simulator:{arch}")
    a, b = small_integers(192, 200, dtype="bfloat16"), small_integers(200, 128, dtype="bfloat16")
    kernel(a, b, out := torch.empty(192, 128))
    assert "tma_load" in kernel.get_kernel_source() and "tma_store" in kernel.get_kernel_source()
    assert torch.equal(out, a.float() @ b.float())


@pytest.mark.parametrize("arch", ["sm_100a", "sm_120"])
def test_blackwell_attends_rightly_from_a_producer_warp(arch):
    kernel = zellige.compile(attention(1, 128, 64), target=f"simulator:{arch}")
    q, k, v, out = torch.randn(4, 1, 128, 64, generator=torch.Generator().manual_seed(0)).half()
    kernel(q, k, v, out)
    assert "tma_load" in kernel.get_kernel_source()
    want = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(out.float(), want, atol=4e-3, rtol=4e-3)


def test_one_entry_adds_a_generation(monkeypatch):
    program = matmul((128, 128, 256), (64, 64, 32))
    assert "tma_load" in lowered(program, target.gpu("sm_130"))[2]
    monkeypatch.setitem(target._GENERATIONS, 130, target._Generation(64))
    assert target.gpu("sm_130").shared_bytes_per_block == 63 * 1024
    assert {"cp_async", "mma"} <= (ops := lowered(program, target.gpu("sm_130"))[2]) and "tma_load" not in ops


def test_a_kernel_rebuilt_for_a_smaller_gpu_keeps_within_its_shared_memory():
    rebuilt = target.gpu("sm_100", assembled_for="sm_120")
    assert (
        lowered(matmul((4096, 4096, 512), (128, 256, 32), threads=256), rebuilt)[1].shared_bytes <= 99 * 1024
    )
