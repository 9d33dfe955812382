"""A backend gets what it claims as it was traced, and an emulation of the rest."""

import pytest
import torch

import zellige
import zellige.language as T
from zellige import export
from zellige.entry import targets
from zellige.export.programs import Decoder, Encoder
from zellige.ir import Call, Kernel, walk
from zellige.ir.printer import show
from zellige.ir.synchronisation import FEATURES, features_of
from zellige.passes.legalise import legalise
from zellige.runtime.backend import Binary

TOGETHER = {"roles", "scheduling", "clusters"}


def everything(count=128, grid_barrier=False):
    @T.prim_func
    def program(a: T.Tensor((64, 64), "float16"), e: T.Tensor((64, 8), "int16"), out: T.Tensor((64, 64))):
        with T.Kernel(2, threads=256, cluster_dims=2) as block:
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((128, 64), "float16")
            which, total = T.alloc_shared((64, 8), "int16"), T.alloc_fragment((64, 64), "float32")
            full = T.alloc_barrier(count)
            if T.get_thread_binding() >= 128:
                T.set_max_nreg(24, 0)
                T.tma_copy(a, left, barrier=full, cluster_mask=0b11)
                T.tma_copy(e, which, barrier=full)
                T.fill(right, 1)
                T.mbarrier_arrive(full)
            else:
                T.mbarrier_wait_parity(full, 0)
                T.wgmma_gemm(left, left, total, clear_accum=True)
                T.wait_wgmma(0)
                T.gemm_sp(left, which, right, total)
                T.cumsum(total, dim=1)
                T.ptx_ldmatrix(False, 4, left[T.get_lane_idx(), 0], T.alloc_local(8, "float16"))
            if grid_barrier:
                T.sync_grid()
            T.copy(total[32 * block : 32 * block + 32, :], out[32 * block, 0])

    return program


class StandIn:
    device_type, fingerprint = "cpu", None

    def __init__(self, features):
        self.features, self.received = frozenset(features), []

    def compile(self, kernel, options, caveats):
        self.received.append(kernel)
        return Binary(b"", "")


def received(monkeypatch, program, features):
    backend = StandIn(features)
    monkeypatch.setattr(targets, "backend_for", lambda *place: backend)
    zellige.compile(program, target="cpu")
    return backend.received


def test_a_backend_with_every_feature_gets_the_kernel_that_was_traced(monkeypatch):
    program = everything(grid_barrier=True)
    kernel, *cut = received(monkeypatch, program, FEATURES)
    assert show(kernel) == show(program.func.body[0]) and features_of(kernel) == set(FEATURES)
    assert [features_of(part) for part in cut] == [{"scan", "sparse_gemm", "warp_matrices"}, set()]
    assert kernel.cluster == (2,) and not kernel.hints
    assert [stmt.op for stmt in walk.statements(kernel.body) if isinstance(stmt, Call)] == [
        *("set_registers", "multicast", "bulk_copy", "arrive", "await_phase", "async_gemm", "await_gemms"),
        *("sparse_gemm", "scan", "load_matrices", "grid_barrier", "copy"),
    ]


@pytest.mark.parametrize(
    ("lacking", "left"),
    [
        ("scan", set(FEATURES) - {"scan"}),
        ("sparse_gemm", set(FEATURES) - {"sparse_gemm"}),
        ("grid_barrier", {"scan", "sparse_gemm", "warp_matrices"}),
        *((name, set(FEATURES) - TOGETHER) for name in sorted(TOGETHER)),
    ],
)
def test_what_a_backend_lacks_is_emulated(monkeypatch, lacking, left):
    kernels = received(monkeypatch, everything(grid_barrier=True), set(FEATURES) - {lacking})
    assert frozenset().union(*map(features_of, kernels)) == left
    assert [kernel.name for kernel in kernels] == ["program", "program_1", "program_2"][
        : 2 + ("grid_barrier" in left)
    ]
    assert all(kernel.hints["automatic_barriers"] for kernel in kernels)


def test_the_text_that_keys_the_cache_tells_synchronisation_apart():
    text = everything().script()
    assert text == everything().script() != everything(count=64).script()
    assert "cluster=(2,)" in text and text.count(" role ") == 2


def test_synchronisation_survives_encoding():
    func, encoder = everything().func, Encoder()
    encoded = encoder.encode(func)
    assert show(Decoder(encoder.table()).decode(encoded)) == show(func)


def test_an_export_holds_the_launches_and_the_scratch_of_a_grid_barrier(tmp_path):
    @T.prim_func
    def program(a: T.Tensor((2, 32)), out: T.Tensor((2, 32))):
        with T.Kernel(2, threads=32) as block:
            row = T.alloc_shared(32, "float32")
            T.cumsum(a[block, :], row, dim=1)
            T.sync_grid()
            T.copy(row, out[1 - block, :])

    assert not program.func.scratch and len(program.func.body) == 1
    assert [type(stmt) for stmt in legalise(program.func, ()).body] == [Kernel, Kernel]
    export.save(zellige.compile(program, out_idx=-1), tmp_path / "kernel", target="cpu")
    a = torch.arange(64.0).view(2, 32)
    assert torch.equal(export.load(tmp_path / "kernel")(a), a.cumsum(1).flip(0))
