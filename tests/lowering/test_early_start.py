"""What a kernel does while it waits for the one before it."""

import torch

import zellige
import zellige.language as T


@T.prim_func
def gather(
    x: T.Tensor((8, 512)), table: T.Tensor((8, 512)), rows: T.Tensor((8,), "int32"), out: T.Tensor((8, 512))
):
    with T.Kernel(8, threads=128) as row:
        for j in T.Parallel(512):
            out[row, j] = x[row, j] + table[rows[row], j]


def test_only_operands_whose_addresses_are_known_are_prefetched():
    source = zellige.compile(gather).get_kernel_source(target="cuda:sm_90a")
    before = source.partition("griddepcontrol.wait")[0].partition("__builtin_assume")[2]
    (prefetch,) = (line for line in before.splitlines() if "prefetch" in line)
    assert "(x + " in prefetch and "= rows[" not in before
    assert "prefetch" not in zellige.compile(gather).get_kernel_source(target="cuda:sm_80")


def test_a_chain_of_small_kernels_reads_what_each_wrote(device):
    kernel, rows = zellige.compile(gather), torch.arange(8, dtype=torch.int32, device=device)
    x, y, ones = (torch.full((8, 512), value, device=device) for value in (0.0, 0.0, 1.0))
    for _ in range(500):
        kernel(x, ones, rows, y)
        kernel(y, ones, rows, x)
    assert x.eq(1000).all()


def test_a_thread_with_many_operands_prefetches_none():
    @T.prim_func
    def copy(x: T.Tensor((8192,)), out: T.Tensor((8192,))):
        with T.Kernel(1, threads=128):
            T.copy(x, tile := T.alloc_fragment((8192,), T.float32))
            T.copy(tile, out)

    assert "prefetch" not in zellige.compile(copy).get_kernel_source(target="cuda:sm_90a")
