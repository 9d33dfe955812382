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


def test_tiles_of_a_loop_share_space_if_another_block_then_fits(hopper):
    @T.prim_func
    def program(x: T.Tensor((2, 128, 128)), out: T.Tensor((2, 2, 128, 128))):
        with T.Kernel(1, threads=128):
            tiles = [T.alloc_shared((128, 128), "float32") for _ in range(2)]
            for step in T.serial(2):
                for n, tile in enumerate(tiles):
                    T.copy(x[step ^ n, :, :], tile)
                    for i, j in T.Parallel(128, 128):
                        out[step, n, i, j] = tile[127 - i, j]

    x, kernel = small_integers(2, 128, 128, dtype="float32"), hopper.compile(program, out_idx=-1)
    assert torch.equal(kernel(x.to(hopper.device)).cpu(), torch.stack([x, x.flip(0)]).flip(2))
    assert "65536 bytes of shared memory" in kernel.explain(target="cuda:sm_90a")


@pytest.mark.parametrize(("depth", "threads"), [(8, 32), (128, 128)])
def test_gemms_of_float32_get_more_warps_where_few_blocks_fit(hopper, depth, threads):
    @T.prim_func
    def program(a: T.Tensor((depth, 64)), b: T.Tensor((depth, 32)), out: T.Tensor((64, 32))):
        with T.Kernel(1, threads=32):
            left, right = T.alloc_shared((depth, 64), "float32"), T.alloc_shared((depth, 32), "float32")
            total = T.alloc_fragment((64, 32), "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.gemm(left, right, total, transpose_A=True, clear_accum=True)
            T.copy(total, out)

    a, b = (small_integers(depth, n, dtype="float32") for n in (64, 32))
    kernel = hopper.compile(program, out_idx=-1)
    assert torch.equal(kernel(a.to(hopper.device), b.to(hopper.device)).cpu(), a.T @ b)
    assert f"__launch_bounds__({threads}" in kernel.get_kernel_source(target="cuda:sm_90a")
