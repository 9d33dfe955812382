"""Branches on the thread index in a plain kernel: independent arms run side by side, with no vote."""

import re

import pytest
import torch
from tile_programs import small_integers

import zellige
import zellige.language as T


def two_jobs(kind):
    @T.prim_func
    def program(x: T.Tensor((4, 256)), sums: T.Tensor((2, 4)), out: T.Tensor((2, 4, 256))):
        with T.Kernel(1, threads=96):
            scales, tile = T.alloc_shared(4, "float32"), T.alloc_shared(256, "float32")
            rows, totals = T.alloc_fragment((4, 32), "float32"), T.alloc_fragment(4, "float32")
            border = 48 if kind == "part of a warp" else 32
            T.fill(sums, 0)
            for trip in T.serial(2):
                if T.get_thread_binding() < border:
                    for i in T.Parallel(4):
                        scales[i] = x[i, trip]
                if T.get_thread_binding() < border:
                    T.copy(x[:, trip * 32 : trip * 32 + 32], rows)
                    T.reduce_sum(rows, totals, dim=1)
                    T.copy(totals, scales if kind == "dependent" else sums[trip, :])
                else:
                    for row in T.Pipelined(4, num_stages=2):
                        T.copy(x[row, :], tile)
                        for j in T.Parallel(256):
                            out[trip, row, j] = tile[255 - j] * scales[row]

    return program


@pytest.mark.parametrize("kind", ["independent", "dependent", "part of a warp"])
def test_arms_mean_what_they_do_in_order(backend, kind):
    x, sums, out = (
        t.to(backend.device)
        for t in (small_integers(4, 256).float(), torch.zeros(2, 4), torch.zeros(2, 4, 256))
    )
    backend.compile(two_jobs(kind))(x, sums, out)
    totals = x[:, :64].reshape(4, 2, 32).sum(2).T
    assert torch.equal(sums, totals * (kind != "dependent"))
    assert torch.equal(out, x.flip(1) * (totals if kind == "dependent" else x[:, :2].T)[:, :, None])


@pytest.mark.parametrize("kind", ["independent", "dependent", "part of a warp"])
def test_only_independent_warps_run_side_by_side(kind):
    kernel, target = zellige.compile(two_jobs(kind)), "simulator:sm_90a"
    notes = str(kernel.explain(target=target))
    assert ("side by side" in notes) == (kind == "independent") and "tile: prefetched" in notes
    assert "block_any" not in (code := kernel.get_kernel_source(target=target))
    assert re.search(r"async_wait\(pending=[1-3]", code)  # Several stages are in flight.
