"""The lists of passes: what they record, and what their verifier refuses."""

import pytest
from tile_programs import matmul

from zellige.cpu import Cpu
from zellige.cpu import lower as cpu
from zellige.cuda import lower as cuda
from zellige.cuda import nvrtc
from zellige.cuda.backend import CudaBackend
from zellige.cuda.target import gpu
from zellige.ir import Call, Jump, Let, Var, arith
from zellige.ir.passes import recording
from zellige.ir.stages import verify_stage
from zellige.runtime.backend import Caveats, Options
from zellige.simt.loops import Share


@pytest.fixture(scope="module")
def kernel():
    return matmul((128, 128, 256), (64, 64, 32)).func.body[0]


def test_a_dump_shows_the_fields_of_a_backends_statements(kernel):
    with recording("cuda.partition,cpu.vectorize") as records:
        cuda.lower(kernel, gpu("sm_90a"), Options(), Caveats())
        cpu.lower(kernel, Cpu.host(), aliased=False)
    on_gpu, on_cpu = map(str, records)
    assert "# Share(lanes=" in on_gpu and "can_lag=True)" in on_gpu and "# TileStore(far=out[" in on_gpu
    assert "# Products()" in on_cpu


def test_a_pass_that_does_not_do_its_work_is_named(kernel, monkeypatch):
    monkeypatch.setattr(cuda.flatten, "flatten", lambda s, moves: s.body)
    with pytest.raises(AssertionError, match=r"cuda\.flatten left malformed thread IR"):
        cuda.lower(kernel, gpu("sm_80"), Options(), Caveats())


@pytest.mark.parametrize(
    ("stmt", "problem"),
    [
        (Let(Var("x"), Var("y")), "unbound"),
        (Jump("break"), "no loop"),
        (Share((), (), ()), "cannot hold"),
        (Call("warp_barrier"), "number of operands"),
        (Call("async_wait", attrs={"pendng": 0}), "unknown attribute"),
        (Call("tma_store", (arith.ZERO,), {"map": 0}), "nothing waits"),
    ],
)
def test_the_verifier_refuses(stmt, problem):
    with pytest.raises(AssertionError, match=problem):
        verify_stage((stmt,), "thread", (), lambda stmt: True)


def test_a_kernel_that_runs_out_of_registers_is_lowered_again_without_wgmma(kernel, monkeypatch):
    compile_source = nvrtc.compile_source

    def refusing_wgmma(source, *rest):
        if "wgmma" in source:
            raise nvrtc.RegisterError("no registers")
        return compile_source(source, *rest)

    monkeypatch.setattr(nvrtc, "compile_source", refusing_wgmma)
    binary = CudaBackend("sm_90a").compile(kernel, Options(), Caveats())
    assert "mma.sync" in binary.source and "mbarrier" not in binary.source
    assert "ran out of registers" in binary.notes[0]
