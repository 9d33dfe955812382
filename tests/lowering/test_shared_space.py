"""Kernels whose own tiles leave little or no shared memory for the compiler's scratch."""

import pytest
import torch
from tile_programs import small_integers

import zellige
import zellige.language as T

HOPPER_FLOATS = 232_448 // 4
BY_HAND = {zellige.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}


@pytest.fixture
def hopper(gpu):
    if not gpu.is_hopper:
        pytest.skip("the sizes are those of Hopper")
    return gpu


def test_a_reduction_exchanges_one_value_at_a_time(hopper):
    @T.prim_func
    def program(x: T.Tensor((512, 16)), out: T.Tensor((16,))):
        with T.Kernel(1, threads=128):
            ballast = T.alloc_shared(HOPPER_FLOATS - 16, "float32")
            values, total = T.alloc_fragment((512, 16), "float32"), T.alloc_fragment((16,), "float32")
            T.fill(ballast[:16], 1)
            T.copy(x, values)
            T.reduce_sum(values, total, dim=0)
            for i in T.Parallel(16):
                out[i] = total[i] + ballast[i]

    x = small_integers(512, 16, dtype="float32")
    assert torch.equal(hopper.compile(program, out_idx=-1)(x.to(hopper.device)).cpu(), x.sum(0) + 1)


@pytest.mark.parametrize("pass_configs", [None, BY_HAND], ids=["automatic barriers", "barriers by hand"])
def test_a_tile_lends_its_space_between_its_uses_in_a_loop(hopper, pass_configs):
    @T.prim_func
    def program(x: T.Tensor((3, 32, 32)), out: T.Tensor((3, 32, 32))):
        with T.Kernel(1, threads=128):
            ballast = T.alloc_shared(HOPPER_FLOATS - 32 * 32, "float32")
            tile, values = T.alloc_shared((32, 32), "float32"), T.alloc_fragment((32, 32), "float32")
            T.fill(ballast[:32], 1)
            for step in T.serial(3):
                T.sync_threads()
                T.copy(x[step, :, :], tile)
                T.sync_threads()
                T.clear(values)
                for turn in T.serial(2):
                    for i, j in T.Parallel(32, 32):
                        values[i, j] += tile[31 - i, (j + turn) % 32]
                for i, j in T.Parallel(32, 32):
                    out[step, i, j] = values[i, j] * values[j, i] + ballast[j]

    x = small_integers(3, 32, 32, dtype="float32")
    values = x.flip(1) + x.flip(1).roll(-1, 2)
    got = hopper.compile(program, out_idx=-1, pass_configs=pass_configs)(x.to(hopper.device))
    assert torch.equal(got.cpu(), values * values.mT + 1)
