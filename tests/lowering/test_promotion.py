"""Shared tiles that are kept in registers, and those that must not be."""

import pytest
import torch
from tile_programs import small_integers

import zellige
import zellige.language as T

Square = T.Tensor((32, 32))


def run(gpu, program, x):
    """The result, and whether the kernel has any shared memory."""
    kernel = gpu.compile(program, out_idx=-1)
    return kernel(x.to(gpu.device)).cpu(), "__shared__" in kernel.get_kernel_source(target=f"cuda:{gpu.arch}")


@pytest.mark.parametrize(
    ("element", "expected", "is_shared"),
    [
        (lambda tile, x, i, j: tile[i, j] * x[0, i], lambda x: x * x[0, :, None], False),
        (lambda tile, x, i, j: tile[i, 31 - j], lambda x: x.flip(1), True),
        (lambda tile, x, i, j: tile[i, j] + x[j, i], lambda x: x + x.T, True),
    ],
    ids=["elementwise", "exchanged", "beside a transpose"],
)
def test_a_tile_that_no_threads_exchange_takes_no_shared_memory(gpu, element, expected, is_shared):
    @T.prim_func
    def program(x: Square, out: Square):
        with T.Kernel(1, threads=64):
            tile, staged = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 32), "float32")
            T.copy(x, tile)
            for i, j in T.Parallel(32, 32):
                staged[i, j] = element(tile, x, i, j)
            T.copy(staged, out)

    x = small_integers(32, 32, dtype="float32")
    got, has_shared = run(gpu, program, x)
    assert torch.equal(got, expected(x))
    assert has_shared == is_shared


def test_a_sort_may_fill_the_tile(gpu):
    @T.prim_func
    def program(x: Square, out: Square):
        with T.Kernel(1, threads=64):
            values, ordered = (T.alloc_fragment((32, 32), "float32") for _ in range(2))
            T.copy(x, values)
            T.sort(values, values=ordered, descending=False, dim=1)
            T.copy(ordered, out)

    x = small_integers(32, 32, dtype="float32")
    assert torch.equal(run(gpu, program, x)[0], x.sort(1).values)


def test_a_tile_may_pass_between_groups_of_warps(gpu):
    @T.prim_func
    def program(x: Square, out: Square):
        with T.Kernel(1, threads=64):
            thread, tile = T.get_thread_binding(), T.alloc_shared((32, 32), "float32")
            if thread < 32:
                T.copy(x, tile)
            if thread >= 32:
                T.copy(tile, out)

    x = small_integers(32, 32, dtype="float32")
    assert torch.equal(run(gpu, program, x)[0], x)


def test_tiles_beside_multiply_adds_take_registers_that_no_other_block_could_use(backend):
    @T.prim_func
    def program(x: T.Tensor((6, 64, 64)), out: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, b, c, d, e, f = tiles = [T.alloc_shared((64, 64), T.float32) for _ in range(6)]
            for number, tile in enumerate(tiles):
                T.copy(x[number, :, :], tile)
            T.gemm(a, b, total := T.alloc_fragment((64, 64), T.float32), clear_accum=True)
            for i, j in T.Parallel(64, 64):
                out[i, j] = total[i, j] * c[i, j] + d[i, j] * e[i, j] + f[i, j]

    x = torch.randint(-3, 4, (6, 64, 64)).float()
    found = backend.compile(program, out_idx=-1)(x.to(backend.device)).cpu()
    assert torch.equal(found, (x[0] @ x[1]) * x[2] + x[3] * x[4] + x[5])
    assert "kept in registers" in str(zellige.compile(program).explain(target="cuda:sm_90a"))
