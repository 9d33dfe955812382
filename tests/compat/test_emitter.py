"""TileLang's `TensorCoreIntrinEmitter`."""

import pytest
import torch
from language.harness import assert_same, distinct, run

import zellige.language as T
from zellige.compat.tilelang.emitter import TensorCoreIntrinEmitter


@pytest.mark.parametrize(
    ("dtype", "wide", "flips", "columns", "is_m_first"),
    [
        ("float16", "float16", (False, True), 16, False),
        ("int8", "int32", (True, False), 8, True),
        ("float32", "float32", (False, False), 24, False),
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
            T.clear(sums)
            for k in range(32 // steps.micro_size_k):
                steps.ldmatrix_a(left, a, k)
                steps.ldmatrix_b(right, b, k)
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
