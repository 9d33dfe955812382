"""TileLang's `TensorCoreIntrinEmitter`."""

import pytest
import torch
from language.harness import assert_same, distinct, run

import zellige.language as T
from zellige.compat.tilelang.emitter import TensorCoreIntrinEmitter
from zellige.cuda.lower import lower
from zellige.cuda.sim import Traffic, simulate
from zellige.cuda.target import gpu
from zellige.ir import walk
from zellige.runtime.backend import Caveats, Options


@pytest.mark.parametrize(
    ("dtype", "wide", "flips", "columns", "is_m_first"),
    [
        ("float16", "float16", (False, True), 16, False),
        ("int8", "int32", (True, False), 8, True),
        ("float32", "float32", (False, False), 24, False),
        ("bfloat16", "float32", (True, False), 8, False),
        ("float8_e5m2", "float16", (False, True), 16, False),
        ("tfloat32", "float32", (False, True), 8, False),
    ],
)
def test_the_steps_make_a_product(backend, dtype, wide, flips, columns, is_m_first):
    a, b = distinct(64, 32) % 5 - 2, distinct(32, 2 * columns) % 3
    stored_a, stored_b = (x.T if flip else x for x, flip in zip((a, b), flips, strict=True))
    steps = TensorCoreIntrinEmitter(dtype, dtype, wide, *flips, 2, 2, 32, columns, 32, is_m_first=is_m_first)

    @T.prim_func
    def program(a: T.Tensor(stored_a.shape), b: T.Tensor(stored_b.shape), out: T.Tensor((64, 2 * columns))):
        with T.Kernel(1, threads=steps.threads):
            left = T.alloc_local(steps.warp_rows * steps.local_size_a, dtype)
            right = T.alloc_local(steps.warp_cols * steps.local_size_b, dtype)
            sums = T.alloc_local(steps.warp_rows * steps.warp_cols * steps.local_size_out, wide)
            a_tile, b_tiles = T.alloc_shared(a.shape, dtype), T.alloc_shared((2, *b.shape), dtype)
            T.copy(a, a_tile)
            T.copy(b, b_tiles[1, :, :])
            T.clear(sums)
            for k in range(32 // steps.micro_size_k):
                steps.ldmatrix_a(left, a_tile, k)
                steps.ldmatrix_b(right, b_tiles[1, :, :], k)
                steps.mma(left, right, sums)
            steps.stmatrix(sums, out)

    assert_same(run(backend, program, stored_a, stored_b), a @ b)


def test_operands_lie_in_the_registers_as_the_ptx_manual_draws_them(backend):
    steps = TensorCoreIntrinEmitter("float16", "float16", "float32", False, False, 1, 1, 16, 8)

    @T.prim_func
    def program(x: T.Tensor((16, 16)), out: T.Tensor((32, 12))):
        with T.Kernel(1, threads=32):
            left, right = T.alloc_local(8, "float16"), T.alloc_local(4, "float16")
            steps.ldmatrix_a(left, x, 0)
            steps.ldmatrix_b(right, x, 0)
            T.copy(left, out[T.get_thread_binding(), :8])
            T.copy(right, out[T.get_thread_binding(), 8:])

    x = torch.arange(256.0).view(16, 16)
    rows, columns = [1, 1, 9, 9, 1, 1, 9, 9, 4, 5, 12, 13], [4, 5, 4, 5, 12, 13, 12, 13, 1, 1, 1, 1]
    assert_same(run(backend, program, x)[6], x[rows, columns])


def test_a_pipelined_product_runs_on_tensor_cores_without_bank_conflicts():
    steps = TensorCoreIntrinEmitter("float16", "float16", "float32", False, True, 2, 2, 32, 32, 32)

    @T.prim_func
    def program(a: T.Tensor((64, 128), "float16"), out: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile, result = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 64), "float16")
            left, right = T.alloc_local(16, "float16"), T.alloc_local(16, "float16")
            sums = T.alloc_local(32, "float32")
            T.clear(sums)
            for step in T.Pipelined(4, num_stages=2):
                for i, k in T.Parallel(64, 32):
                    tile[i, k] = a[i, 32 * step + k]
                for k in T.serial(2):
                    steps.ldmatrix_a(left, tile, k)
                    steps.ldmatrix_b(right, tile, k)
                    for i, j in T.grid(steps.mma_num_inst_m, steps.mma_num_inst_n):
                        steps.mma_atom(left, right, sums, i, j)
            steps.stmatrix(sums, result)
            T.copy(result, out)

    lowered, traffic = lower(program.func.body[0], gpu("sm_90a"), Options(), Caveats()), Traffic()
    a, out = (distinct(64, 128) % 3 - 1).half(), torch.empty(64, 64).half()
    simulate(lowered, (1,), (a.numpy(), out.numpy()), traffic=traffic)
    assert_same(out, a.float() @ a.float().T)
    assert all(walk.calls(lowered.body, op) for op in ("mma", "ldmatrix", "cp_async"))
    assert not walk.calls(lowered.body, "shuffle") and traffic.total("shared").excess == 0
