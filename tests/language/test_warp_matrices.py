"""`T.ptx_ldmatrix` and `T.ptx_mma`. The expected places are the formulas of the PTX manual."""

import pytest
import torch
from language.harness import assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import DTypeError, ExecutionError, ProgramError, ShapeError, UnsupportedError

LANE = torch.arange(32)[:, None]
GROUP, MEMBER = LANE // 4, LANE % 4


def loading(count, transposes, column=8):
    @T.prim_func
    def program(x: T.Tensor((8 * count, 16), "int16"), out: T.Tensor((32, 2 * count), "int16")):
        with T.Kernel(1, threads=32):
            tile, words = T.alloc_shared(x.shape, "int16"), T.alloc_local(count, "uint32")
            lane = T.get_thread_binding()
            T.copy(x, tile)
            row = T.shfl_xor(lane, 1) if transposes else lane ^ 1
            T.ptx_ldmatrix(transposes, count, T.access_ptr(tile[row, column]), T.access_ptr(words[0], "w"))
            T.copy(T.view(words, 2 * count, "int16"), out[lane, :])

    return program


@pytest.mark.parametrize(("count", "transposes"), [(4, False), (2, True)])
def test_each_lane_gets_its_part_of_the_rows_that_other_lanes_name(backend, count, transposes):
    x, slot = distinct(8 * count, 16, dtype=torch.int16), torch.arange(2 * count)
    row, column = (GROUP, 2 * MEMBER + slot % 2)[:: -1 if transposes else 1]
    assert_same(run(backend, loading(count, transposes), x), x[(slot // 2 * 8 + row) ^ 1, 8 + column])


@pytest.mark.parametrize("target", ["interpreter", "simulator"])
def test_a_misaligned_row_is_reported(target):
    x = torch.zeros(32, 16, dtype=torch.int16)
    with pytest.raises(ExecutionError, match="16 bytes"):
        zellige.compile(loading(4, False, column=4), out_idx=-1, target=target)(x)


@pytest.mark.parametrize(
    ("dtype", "name", "k", "wide"),
    [
        ("float16", "fp16", 8, "float16"),
        ("float8_e4m3fn", "e4m3", 32, "float32"),
        ("int8", "int8", 16, "int32"),
        ("float32", "tf32", 8, "float32"),
    ],
)
def test_one_instruction_adds_a_product(backend, dtype, name, k, wide):
    @T.prim_func
    def program(a: T.Tensor((32, k // 2)), b: T.Tensor((32, k // 4)), out: T.Tensor((32, 4))):
        with T.Kernel(1, threads=32):
            left, right, sums = (
                T.alloc_local(k // 2, dtype),
                T.alloc_local(k // 4, dtype),
                T.alloc_local(8, wide),
            )
            lane = T.get_thread_binding()
            T.copy(a[lane, :], left)
            T.copy(b[lane, :], right)
            T.fill(sums, 1)
            shape = f"m16n8k{k}"
            T.ptx_mma(wide, shape, "row", "col", name, name, wide, left.data, 0, right.data, 0, sums.data, 4)
            T.copy(sums[4:], out[lane, :])

    a, b, word = distinct(16, k) % 7 - 3, distinct(k, 8) % 5, 32 // T.dtype(dtype).bits
    i, j, c = torch.arange(k // 2), torch.arange(k // 4), torch.arange(4)
    left = a[GROUP + i // word % 2 * 8, (i // (2 * word) * 4 + MEMBER) * word + i % word]
    right = b[(j // word * 4 + MEMBER) * word + j % word, GROUP]
    left = left * (1 + 2**-12) if name == "tf32" else left  # Those bits are cut off.
    assert_same(run(backend, program, left, right), (a @ b + 1)[GROUP + c // 2 * 8, 2 * MEMBER + c % 2])


@pytest.mark.parametrize(
    ("kind", "pattern", "changes"),
    [
        (UnsupportedError, "m16n8k8 or m16n8k16", {"shape": "m8n8k4"}),
        (DTypeError, "cannot multiply float16 by bfloat16", {"right": "bf16"}),
        (ShapeError, "needs 8 elements of float16 from position 2", {"offset": 2}),
        (ProgramError, "T.alloc_local", {"scope": "local.fragment"}),
        (ProgramError, "whole warps", {"threads": 48}),
    ],
)
def test_what_no_instruction_does_is_refused(kind, pattern, changes):
    given = {"shape": "m16n8k16", "right": "fp16", "offset": 0, "scope": "local", "threads": 32} | changes
    names = "float32", given["shape"], "row", "col", "fp16", given["right"], "fp32"
    with refused(kind, pattern):

        @T.prim_func
        def program():
            with T.Kernel(1, threads=given["threads"]):
                x, sums = T.alloc_local(8, "float16", given["scope"]), T.alloc_local(4, "float32")
                T.ptx_mma(*names, x, given["offset"], x, 0, sums, 0)  # here


def test_a_role_loads_matrices_that_another_has_copied(backend):
    @T.prim_func
    def program(x: T.Tensor((8, 16), "int16"), out: T.Tensor((32, 2), "int16")):
        with T.Kernel(1, threads=64):
            tile, pair, full = (
                T.alloc_shared(x.shape, "int16"),
                T.alloc_local(2, "int16"),
                T.alloc_barrier(32),
            )
            if (thread := T.get_thread_binding()) >= 32:
                T.tma_copy(x, tile, barrier=full)
                T.mbarrier_arrive(full)
            else:
                T.mbarrier_wait_parity(full, 0)
                T.ptx_ldmatrix(T.bool(False), 1, T.access_ptr(tile[thread % 8, 8]), T.access_ptr(pair, "w"))
                T.copy(pair, out[thread, :])

    x = distinct(8, 16, dtype=torch.int16)
    assert_same(run(backend, program, x), x[GROUP, 8 + 2 * MEMBER + torch.arange(2)])
