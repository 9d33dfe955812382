"""Packed operands that a worker keeps for its later blocks, and those that it must not keep."""

import numpy as np
import pytest
import torch
from cpu.differential import HOST, RUNNABLE, binary_of, check, sentinel, small_integers

import zellige
import zellige.language as T

M, N, K, STEPS = 16, 32, 32, 3


def kept_by(program):
    return sorted(note.split("_")[0].split()[0] for note in binary_of(program).notes if "is kept" in note)


def batched(dtype, total, grid, transpose_a=False, transpose_b=False, dynamic=False):
    across, down, batches = grid
    rows, columns, depth = down * M - 3, across * N - 5, STEPS * K - 1

    def shapes(m):
        a = (batches, depth, m) if transpose_a else (batches, m, depth)
        return (
            a,
            (batches, columns, depth) if transpose_b else (batches, depth, columns),
            (batches, m, columns),
        )

    m = T.dynamic("m") if dynamic else rows
    a_shape, b_shape, c_shape = shapes(m)

    @T.prim_func
    def product(a: T.Tensor(a_shape, dtype), b: T.Tensor(b_shape, dtype), c: T.Tensor(c_shape, total)):
        with T.Kernel(across, T.ceildiv(m, M), batches) as (x, y, z):
            left = T.alloc_shared((K, M) if transpose_a else (M, K), dtype)
            right = T.alloc_shared((N, K) if transpose_b else (K, N), dtype)
            sums = T.alloc_fragment((M, N), total)
            T.clear(sums)
            for step in T.Pipelined(STEPS, num_stages=2):
                T.copy(a[z, step * K, y * M] if transpose_a else a[z, y * M, step * K], left)
                T.copy(b[z, x * N, step * K] if transpose_b else b[z, step * K, x * N], right)
                T.gemm(left, right, sums, transpose_a, transpose_b)
            T.copy(sums, c[z, y * M, x * N])

    a, b, c = shapes(rows)
    return product, small_integers(a, dtype, 1), small_integers(b, dtype, 2), sentinel(c, total)


@pytest.mark.parametrize(
    ("case", "kept"),
    [
        (("float32", "float32", (11, 5, 2)), ["left", "right"]),
        (("bfloat16", "float32", (9, 4, 2)), ["left", "right"]),
        (("int8", "int32", (4, 4, 1)), ["left", "right"]),
        (("float16", "float32", (5, 4, 2), True, True), ["left"]),
        (("float32", "float32", (1, 6, 2)), ["right"]),
        (("float32", "float32", (2, 2, 3)), []),
        (("float32", "float32", (10, 6, 2), False, False, True), ["left", "right"]),
        (("float32", "float32", (10, 2, 2), False, False, True), ["left", "right"]),
    ],
)
def test_blocks_that_share_an_operand_get_the_right_product(case, kept):
    program, *arguments = batched(*case)
    assert kept_by(program) == kept
    check(program, *arguments, on=[HOST] if case[0] == "int8" else RUNNABLE)


@pytest.mark.parametrize("workers", [1, 3, 7])
def test_nothing_is_kept_from_one_call_to_the_next(workers):
    program, a, b, c = batched("float32", "float32", (11, 4, 1))
    kernel, before = zellige.compile(program, target="cpu"), torch.get_num_threads()
    torch.set_num_threads(workers)
    try:
        for _ in range(3):
            a[...], b[...] = a[:, ::-1].copy(), b[:, ::-1] + 1
            kernel(a, b, c)
            np.testing.assert_array_equal(c, a @ b)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("twist", ["none", "changed", "stale", "partial", "indirect", "conditional"])
def test_a_tile_is_kept_only_if_its_block_indices_decide_it(twist):
    @T.prim_func
    def product(
        a: T.Tensor((2 * M, STEPS * K), "float32"),
        b: T.Tensor((K, N), "float32"),
        rows: T.Tensor((6,), "int32"),
        c: T.Tensor((M, 6 * N), "float32"),
    ):
        with T.Kernel(6) as x:
            left, right = T.alloc_shared((M, K), "float32"), T.alloc_shared((K, N), "float32")
            sums = T.alloc_fragment((M, N), "float32")
            first = rows[x] if twist == "indirect" else 0
            T.clear(sums)
            for i, j in T.Parallel(K, N):
                right[i, j] = b[i, j] + x
            if twist in ("stale", "partial", "conditional"):
                T.fill(left, x)
            for step in T.serial(STEPS):
                if twist == "stale":
                    T.gemm(left, right, sums)
                if twist == "partial":
                    T.copy(a[:M, step * K : step * K + 8], left[:, step * 8 : step * 8 + 8])
                elif twist != "conditional" or x % 2 == step % 2:
                    T.copy(a[first, step * K], left)
                if twist == "changed":
                    for i in T.Parallel(M):
                        left[i, x] += 1
                T.gemm(left, right, sums)
            T.copy(sums, c[0, x * N])

    assert kept_by(product) == (["left"] if twist == "none" else [])
    rows = np.array([3, 0, 9, 9, 16, 1], np.int32)
    check(
        product,
        small_integers((2 * M, STEPS * K)),
        small_integers((K, N), seed=1),
        rows,
        sentinel((M, 6 * N)),
    )


def test_a_kept_tile_may_be_filled_between_two_products():
    @T.prim_func
    def chain(
        a: T.Tensor((M, 80 * K), "float32"),
        b: T.Tensor((80 * K, N), "float32"),
        c: T.Tensor((4 * M, N), "float32"),
    ):
        with T.Kernel(4) as x:
            left, right = T.alloc_shared((M, K), "float32"), T.alloc_shared((K, N), "float32")
            square = T.alloc_shared((K, K), "float32")
            first, sums = T.alloc_fragment((M, K), "float32"), T.alloc_fragment((M, N), "float32")
            T.clear(sums)
            T.fill(square, x)
            for step in T.serial(80):
                T.copy(a[0, step * K], left)
                T.gemm(left, square, first, clear_accum=True)
                T.copy(b[step * K, 0], right)
                T.gemm(first, right, sums)
            T.copy(sums, c[x * M, 0])

    assert kept_by(chain) == ["left", "right"]
    check(chain, small_integers((M, 80 * K)), small_integers((80 * K, N), seed=1), sentinel((4 * M, N)))


def test_an_operand_that_the_result_overlaps_is_read_again():
    @T.prim_func
    def powers(
        a: T.Tensor((M, K), "float32"), b: T.Tensor((K, N), "float32"), c: T.Tensor((M, N), "float32")
    ):
        with T.Kernel(4):
            left, right = T.alloc_shared((M, K), "float32"), T.alloc_shared((K, N), "float32")
            sums = T.alloc_fragment((M, N), "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.gemm(left, right, sums, clear_accum=True)
            T.copy(sums, c)

    # So small a grid runs in order, on the calling thread.
    a, b = small_integers((M, K)), np.roll(np.eye(K, dtype=np.float32), 1, axis=1)
    want = np.roll(a, 4, axis=1)
    zellige.compile(powers, target="cpu")(a, b, a)
    np.testing.assert_array_equal(a, want)
