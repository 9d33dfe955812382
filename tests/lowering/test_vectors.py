"""Loops move memory as widely as its alignment allows, and spread fragments without needless traffic."""

import pytest
import torch
from tile_programs import attention, small_integers

import zellige
import zellige.language as T


def notes_of(program):
    return zellige.compile(program, target="cuda:sm_90a").explain()


@pytest.mark.parametrize(("width", "size"), [(512, 16), (516, 8), (514, 4)])
def test_vectors_are_as_wide_as_the_rows_allow(width, size):
    @T.prim_func
    def scale(x: T.Tensor((64, width), "float16"), out: T.Tensor((64, width), "float16")):
        with T.Kernel(8) as tile:
            for i, j in T.Parallel(8, width):
                out[tile * 8 + i, j] = x[tile * 8 + i, j] * 2

    notes = notes_of(scale)
    assert f"x is read {size} bytes at a time" in notes
    assert f"out is written {size} bytes at a time" in notes


def test_a_gathered_row_and_a_scale_per_group_leave_the_data_in_vectors():
    @T.prim_func
    def gather(
        x: T.Tensor((64, 1024), "int8"),
        rows: T.Tensor((8,), "int32"),
        scales: T.Tensor((64, 32), "float32"),
        out: T.Tensor((8, 1024), "int8"),
    ):
        with T.Kernel(1):
            for i, j in T.Parallel(8, 1024):
                row = rows[i]
                out[i, j] = x[row, j] * scales[row, j // 32]

    assert "x is read 16 bytes at a time" in notes_of(gather)


def test_reshaped_groups_reduce_without_shared_memory():
    @T.prim_func
    def normalise(x: T.Tensor((4, 1024), "bfloat16")):
        with T.Kernel(1):
            values, peaks = T.alloc_fragment((4, 1024), "float32"), T.alloc_fragment((4, 8), "float32")
            T.copy(x, values)
            T.reduce_absmax(T.reshape(values, (4, 8, 128)), peaks, dim=2)
            for i, j in T.Parallel(4, 1024):
                x[i, j] = values[i, j] / peaks[i, j // 128]

    assert " 0 bytes of shared memory" in notes_of(normalise)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("width", [64, 36, 34, 33])
def test_atomic_adds_of_neighbouring_elements(gpu, dtype, width):
    @T.prim_func
    def total(x: T.Tensor((5, 30, width), dtype), out: T.Tensor((30, width), dtype)):
        with T.Kernel(5) as part:
            for i, j in T.Parallel(32, 64):
                T.atomic_add(out[i, j], x[part, i, j])

    x, out = small_integers(5, 30, width, dtype=dtype), small_integers(30, width, dtype=dtype)
    want, out, kernel = out + x.sum(0), out.to(gpu.device), gpu.compile(total)
    kernel(x.to(gpu.device), out)
    assert torch.equal(out.cpu(), want)
    assert ("out is added to" in kernel.explain()) == (gpu.is_hopper and width % 2 == 0)
    assert ("red.global.add" in kernel.get_kernel_source(target=f"cuda:{gpu.arch}")) == (
        gpu.is_hopper and width % 2 == 0
    )


def test_tiles_too_large_for_their_threads_get_more_threads():
    notes = notes_of(attention(8, 1024, 128, block=128, threads=128))
    assert "stack" not in notes
    assert "ptxas" not in notes


def test_a_program_that_counts_its_threads_keeps_them(gpu):
    @T.prim_func
    def count(x: T.Tensor((8192,), "float32"), threads: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            values = T.alloc_fragment((8192,), "float32")
            T.copy(x, values)
            T.atomic_add(threads[0], 1)
            T.copy(values, x)

    threads = torch.zeros(1, dtype=torch.int32, device=gpu.device)
    gpu.compile(count)(torch.ones(8192, device=gpu.device), threads)
    assert threads.item() == 32


def test_a_promised_multiple_leaves_no_ragged_vectors(backend):
    n = T.dynamic("n")

    @T.prim_func
    def program(x: T.Tensor((n,), "float16"), out: T.Tensor((n,), "float16")):
        with T.Kernel(T.ceildiv(n, 256), threads=32) as block:
            T.assume(n % 8 == 0)
            for i in T.Parallel(256):
                out[block * 256 + i] = x[block * 256 + i]

    x = torch.arange(264).half().to(backend.device)
    assert torch.equal(backend.compile(program, out_idx=-1)(x), x)
    assert "else" not in zellige.compile(program).get_kernel_source(target="simulator:sm_90a")
