"""Thread-block clusters: ranks, multicast copies, and blocks that exchange data."""

import pytest
import torch
from language.harness import Out, assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import ProgramError, UnsupportedError, ZelligeError
from zellige.passes.legalise import legalise


def grid_of(program):
    return [extent.lo for extent in legalise(program.func, ()).body[-1].grid]


def test_ranks_count_along_x_first_and_need_no_folding(backend):
    @T.prim_func
    def program(out: T.Tensor((6, 4), "int32")):
        with T.Kernel(4, 6, cluster_dims=(2, 3, 1), threads=32) as (bx, by):
            assert (T.get_cluster_size(), T.get_cluster_extents()) == (6, (2, 2, 1))
            assert T.get_cluster_ids()[1] == by // 3
            T.cluster_sync()
            out[by, bx] = T.block_rank_in_cluster()
            T.cluster_arrive_relaxed()
            T.cluster_wait()

    assert_same(run(backend, program), torch.arange(4) % 2 + 2 * (torch.arange(6)[:, None] % 3))
    assert grid_of(program) == [4, 6]


@pytest.mark.parametrize(("mask", "sources"), [(0b1111, [0, 0, 0, 0]), (0b1010, [0, 1, 2, 1])])
def test_a_multicast_delivers_the_tile_that_its_first_block_names(backend, mask, sources):
    @T.prim_func
    def program(a: T.Tensor((8, 3, 64)), out: T.Tensor((8, 3, 64))):
        with T.ClusterKernel(8, cluster_dims=4, threads=32) as block:
            tile = T.alloc_shared(64, "float32")
            row = 7 - block
            for step in T.Pipelined(3, num_stages=2):
                T.copy_cluster(a[row, step, :], tile, cluster_mask=mask)
                T.copy(tile, out[block, step, :])

    a = distinct(8, 3, 64)
    assert_same(run(backend, program, a), a.flip(0)[[*sources, *(4 + rank for rank in sources)]])


@pytest.mark.parametrize("by_threads", [False, True])
def test_a_ring_of_multicast_tiles_is_released_by_both_blocks(backend, by_threads):
    @T.prim_func
    def program(
        a: T.Tensor((64, 160), "float16"), b: T.Tensor((160, 128), "float16"), out: T.Tensor((64, 128))
    ):
        with T.ClusterKernel(4, cluster_dims=2, threads=256) as block:
            left, right = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((2, 32, 32), "float16")
            total = T.alloc_fragment((64, 32), "float32")
            full, empty = T.alloc_barrier([128, 128]), T.alloc_cluster_barrier([2 if by_threads else 256] * 2)
            thread = T.get_thread_binding()
            T.cluster_sync()
            with T.ws(1):
                for step in range(5):
                    T.mbarrier_wait_parity(empty[step % 2], step // 2 % 2 ^ 1)
                    T.tma_copy(a[0, 32 * step], left[step % 2, :, :], cluster_mask=0b11)
                    T.tma_copy(b[32 * step, 32 * block], right[step % 2, :, :])
                    T.mbarrier_arrive(full[step % 2])
            with T.ws(0):
                T.clear(total)
                for step in range(5):
                    T.mbarrier_wait_parity(full[step % 2], step // 2 % 2)
                    T.gemm(left[step % 2, :, :], right[step % 2, :, :], total)
                    if not by_threads:
                        T.mbarrier_arrive(empty[step % 2], T.block_rank_in_cluster() ^ 1)
                        T.mbarrier_arrive(empty[step % 2])
                    elif thread < 2:
                        T.mbarrier_arrive(empty[step % 2], thread)
                T.copy(total, out[0, 32 * block])
            T.cluster_sync()

    a, b = distinct(64, 160, dtype=torch.float16), distinct(160, 128, dtype=torch.float16)
    assert_same(run(backend, program, a, b), a.float() @ b.float())
    assert grid_of(program) == [4]


@pytest.mark.parametrize("with_mbarrier", [False, True])
def test_blocks_sum_their_tiles_round_a_ring(backend, with_mbarrier):
    @T.prim_func
    def program(a: T.Tensor((2, 8, 4, 40)), out: T.Tensor((2, 8, 4))):
        with T.ClusterKernel(8, 2, cluster_dims=4, threads=64) as (bx, by):
            tile, sums = T.alloc_fragment((4, 40), "float32"), T.alloc_fragment(4, "float32")
            mine, theirs = T.alloc_shared(4, "float32"), T.alloc_shared(4, "float32")
            landed = T.alloc_cluster_barrier([1])
            T.copy(a[by, bx, :, :], tile)
            T.reduce_sum(tile, sums, dim=1)
            for hop in T.serial(2):
                T.copy(sums, mine)
                peer = (T.block_rank_in_cluster() + 1 + hop) % 4
                if with_mbarrier:
                    T.copy_cluster(mine, T.view(theirs), dst_block=peer, remote_barrier=landed[0])
                    T.mbarrier_wait_parity(landed[0], hop)
                else:
                    T.copy_cluster(mine, theirs, dst_block=peer)
                    T.cluster_sync()
                for i in T.Parallel(4):
                    sums[i] += theirs[i]
                T.cluster_sync()
            T.copy(sums, out[by, bx, :])

    a = distinct(2, 8, 4, 40)
    assert_same(run(backend, program, a), a.view(2, 2, 4, 4, 40).sum((2, 4)).repeat_interleave(4, 1))


@pytest.mark.parametrize("root", [0, 2])
def test_a_split_product_is_gathered_by_one_block(backend, root):
    @T.prim_func
    def program(
        a: T.Tensor((128, 192), "float16"), b: T.Tensor((192, 32), "float16"), out: T.Tensor((128, 32))
    ):
        with T.ClusterKernel(2, 3, cluster_dims=(1, 3), threads=128) as (row, _):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            total, parts = T.alloc_fragment((64, 32), "float32"), T.alloc_shared((3, 64, 32), "float32")
            landed, rank = T.alloc_cluster_barrier([3]), T.block_rank_in_cluster()
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(a[row * 64, (rank * 2 + step) * 32], left)
                T.copy(b[(rank * 2 + step) * 32, 0], right)
                T.gemm(left, right, total)
            T.copy(total, parts[rank, :, :])
            T.copy_cluster(parts[rank, :, :], parts[rank, :, :], dst_block=root, remote_barrier=landed)
            if rank == root:
                T.mbarrier_wait_parity(landed, 0)
                for i, j in T.Parallel(64, 32):
                    out[row * 64 + i, j] = parts[0, i, j] + parts[1, i, j] + parts[2, i, j]

    a, b = distinct(128, 192, dtype=torch.float16), distinct(192, 32, dtype=torch.float16)
    assert_same(run(backend, program, a, b), a.float() @ b.float())


def test_a_cluster_barrier_orders_global_memory(backend):
    rows = T.dynamic("rows")

    @T.prim_func
    def program(a: T.Tensor((rows, 64))):
        with T.ClusterKernel(rows, cluster_dims=2, threads=64) as block:
            thread = T.get_thread_binding()
            for _ in T.serial(3):
                theirs = a[block ^ 1, 63 - thread]
                T.cluster_sync()
                a[block, thread] = theirs + 1
                T.cluster_sync()

    a = distinct(6, 64)
    assert_same(run(backend, program, Out(a)), a[[1, 0, 3, 2, 5, 4]].flip(1) + 3)
    with pytest.raises(ZelligeError, match="no multiple of its cluster's"):
        run(backend, program, Out(distinct(3, 64)))


def test_a_scheduler_deals_tiles_to_clusters(backend):
    @T.prim_func
    def program(a: T.Tensor((3, 32)), out: T.Tensor((5, 3, 32))):
        with T.ClusterKernel(4, cluster_dims=2, threads=32) as block:
            tile, tiles = T.alloc_shared(32, "float32"), T.PersistentTileScheduler(5, 3, cluster_size=2)
            tiles.init(block // 2)
            while tiles.valid():
                row = tiles.m_idx * 2 + T.block_rank_in_cluster()
                T.copy_cluster(a[tiles.n_idx, :], tile, cluster_mask=0b11)
                for i in T.Parallel(32):
                    out[row, tiles.n_idx, i] = tile[i] + row
                tiles.next_tile()

    a = distinct(3, 32)
    assert_same(run(backend, program, a), a + torch.arange(5)[:, None, None])


def test_a_wait_that_no_block_ends_fails_the_kernel():
    @T.prim_func
    def program(out: T.Tensor((2,))):
        with T.ClusterKernel(2, cluster_dims=2, threads=32) as block:
            landed = T.alloc_cluster_barrier([32])
            if block == 0:
                T.mbarrier_arrive(landed, 1)
            T.mbarrier_wait_parity(landed, 0)
            out[block] = 1

    with pytest.raises(ZelligeError, match="waiting at an mbarrier"):
        zellige.compile(program, target="interpreter")(torch.zeros(2))


def multicast_by_one_block(a, tile, block):
    if block == 0:
        T.tma_copy(a[0:32], tile, cluster_mask=0b11)  # here


def multicast_after_one_block_left(a, tile, block):
    for step in range(2):
        T.copy_cluster(a[0:32], tile, cluster_mask=0b11)  # here
        if block == step:
            break


def multicast_from_a_place_that_each_block_reads(a, tile, block):
    start = a[block]
    T.copy_cluster(a[start : start + 32], tile, cluster_mask=0b11)  # here


def cluster_instructions_in_cuda(a, tile, block):
    T.import_source('__device__ void meet() { asm("barrier.cluster.arrive;"); }')
    T.call_extern("handle", "meet")  # here


def exit_from_an_exchange(a, tile, block):
    if a[0] > 0:
        T.thread_return()  # here
    T.copy_cluster(tile, tile, dst_block=0)


def mask_as_an_annotation(a, tile, block):
    T.copy(a[0:32], tile, annotations={"cluster_mask": 3})  # here


def rank_outside(a, tile, block):
    T.copy_cluster(tile, tile, dst_block=2)  # here


def mask_outside(a, tile, block):
    T.copy_cluster(a[0:32], tile, cluster_mask=0b110)  # here


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (multicast_by_one_block, UnsupportedError, "may disagree"),
        (multicast_after_one_block_left, UnsupportedError, "may disagree"),
        (multicast_from_a_place_that_each_block_reads, UnsupportedError, "may disagree"),
        (cluster_instructions_in_cuda, UnsupportedError, "CUDA text of meet"),
        (exit_from_an_exchange, UnsupportedError, "T.thread_return"),
        (mask_as_an_annotation, UnsupportedError, "T.copy_cluster"),
        (rank_outside, ProgramError, "outside its cluster of 2"),
        (mask_outside, ProgramError, "0b110"),
    ],
)
@pytest.mark.parametrize("target", ["interpreter", "cuda:sm_80", "cuda:sm_90a"])
def test_what_cannot_be_done_right_is_refused(body, kind, words, target):
    if (body, target) == (cluster_instructions_in_cuda, "cuda:sm_90a"):
        pytest.skip("it has a real cluster")
    with refused(kind, words):

        @T.prim_func
        def program(a: T.Tensor((64,), "int32")):
            with T.ClusterKernel(2, cluster_dims=2) as block:
                T.macro(body)(a, T.alloc_shared(32, "int32"), block)

        zellige.compile(program, target=target)


def test_a_grid_holds_whole_clusters():
    with refused(ProgramError, "3 is no multiple"):

        @T.prim_func
        def program(a: T.Tensor((3,))):
            with T.ClusterKernel(3, cluster_dims=2) as block:  # here
                a[block] = 0
