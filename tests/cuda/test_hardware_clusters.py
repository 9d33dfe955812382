"""Clusters as a GPU launches them: what is multicast, sent or emulated, and what the simulator finds."""

import re

import pytest
import torch
from language.harness import assert_same, distinct, run

import zellige
import zellige.language as T
from zellige import graph
from zellige.errors import DeadlockError, RaceError
from zellige.graph import R
from zellige.ir import walk

HALF = torch.float16


@pytest.fixture
def gpu(backend):
    if backend.name not in ("simulator", "cuda"):
        pytest.skip("only a GPU has clusters of its own")
    return backend


def source_of(program, arch="sm_90a"):
    return zellige.compile(program, target=f"cuda:{arch}").get_kernel_source()


def matmul(dims=(2, 1), left_mask=0b11, right_mask=0, threads=128):
    depth = T.dynamic("depth")

    @T.prim_func
    def program(
        a: T.Tensor((128, 64 * depth), "float16"),
        b: T.Tensor((64 * depth, 256), "float16"),
        out: T.Tensor((128, 256)),
    ):
        with T.ClusterKernel(4, 2, cluster_dims=dims, threads=threads) as (bx, by):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.use_swizzle(2)
            T.clear(total)
            for step in T.Pipelined(depth, num_stages=2):
                T.copy_cluster(a[64 * by, 64 * step], left, cluster_mask=left_mask)
                T.copy_cluster(b[64 * step, 64 * bx], right, cluster_mask=right_mask)
                T.gemm(left, right, total)
            T.copy(total, out[64 * by, 64 * bx])

    return program


def factors(depth=8):
    return distinct(128, 64 * depth, dtype=HALF) % 5, distinct(64 * depth, 256, dtype=HALF) % 3


@pytest.mark.parametrize("shape", [((2, 1), 0b11, 0, 256), ((2, 2), 0b1100, 0b1010, 128)])
def test_a_producer_warp_multicasts_its_tiles(gpu, shape):
    a, b = factors()
    assert_same(run(gpu, matmul(*shape), a, b), a.float() @ b.float())
    assert source_of(matmul(*shape)).count(".multicast::cluster") == 1 + bool(shape[2])


def test_pairs_that_share_only_loads_take_tiles_in_turn(gpu):
    bands = 4 * 132 if gpu.device == "cuda" else 6

    @T.prim_func
    def program(a: T.Tensor((64 * bands, 128), "float16"), out: T.Tensor((64 * bands, 128))):
        with T.ClusterKernel(2, bands, cluster_dims=(2, 1)) as (bx, by):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy_cluster(a[64 * by, 64 * step], left, cluster_mask=0b11)
                T.copy(a[64 * step, 64 * bx], right)
                T.gemm(left, right, total)
            T.copy(total, out[64 * by, 64 * bx])

    a = torch.randint(-3, 4, (64 * bands, 128)).half()
    assert_same(run(gpu, program, a), a.float() @ a[:128].float())
    assert "takes tiles in turn" in str(zellige.compile(program).explain(target=gpu.name))


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_other_gpus_load_for_each_block(arch):
    a, b = factors(2)
    kernel = zellige.compile(matmul(), out_idx=-1, target=f"simulator:{arch}")
    assert_same(kernel(a, b), a.float() @ b.float())
    assert "multicast" not in source_of(matmul(), arch)


@pytest.mark.parametrize(
    ("is_dropped", "error"),
    [
        (lambda stmt: walk.is_call(stmt, "mbarrier_arrive") and stmt.args[1:], DeadlockError),
        (lambda stmt: walk.is_call(stmt, "cluster_arrive", "cluster_wait"), RaceError),
    ],
)
def test_the_simulator_needs_what_the_compiler_adds_to_a_multicast(monkeypatch, is_dropped, error):
    from zellige.cuda import lower

    usual = lower._program

    def broken(s):
        s.body = walk.rewrite_statements(s.body, lambda stmt: () if is_dropped(stmt) else None)
        return usual(s)

    monkeypatch.setattr(lower, "_program", broken)
    with pytest.raises(error, match=r"rank|block"):
        zellige.compile(matmul(), out_idx=-1, target="simulator")(*factors())


def ring(waits_for_peer=True):
    @T.prim_func
    def program(a: T.Tensor((5, 8, 32)), out: T.Tensor((4, 5, 8, 32))):
        with T.ClusterKernel(4, cluster_dims=2, threads=256) as block:
            slots = T.alloc_shared((2, 8, 32), "float32")
            full, empty = T.alloc_barrier([128, 128]), T.alloc_cluster_barrier([2, 2])
            thread, rank = T.get_thread_binding(), T.block_rank_in_cluster()
            with T.ws(1):
                for step in T.serial(5):
                    T.mbarrier_wait_parity(empty[step % 2], step // 2 % 2 ^ 1)
                    T.tma_copy(
                        a[step, :, :], slots[step % 2, :, :], barrier=full[step % 2], cluster_mask=0b11
                    )
                    T.mbarrier_arrive(full[step % 2])
            with T.ws(0):
                for step in T.serial(5):
                    T.mbarrier_wait_parity(full[step % 2], step // 2 % 2)
                    T.copy(slots[step % 2, :, :], out[block, step, :, :])
                    if thread < 2:
                        T.mbarrier_arrive(empty[step % 2], rank ^ thread * waits_for_peer)

    return program


def test_a_role_multicasts_into_slots_that_both_blocks_release(backend):
    a = distinct(5, 8, 32)
    assert_same(run(backend, ring(), a), a.expand(4, 5, 8, 32))
    source = source_of(ring())
    assert ".multicast::cluster" in source and "mbarrier.arrive.shared::cluster" in source


def test_a_multicast_that_comes_too_early_for_another_block_is_a_race():
    with pytest.raises(RaceError, match="between blocks") as caught:
        zellige.compile(ring(waits_for_peer=False), out_idx=-1, target="simulator")(distinct(5, 8, 32))
    assert "T.tma_copy" in str(caught.value)


def split_product(size=2):
    @T.prim_func
    def program(a: T.Tensor((64, 96 * size), "float16"), out: T.Tensor((64, 64))):
        with T.ClusterKernel(size, cluster_dims=size, threads=128) as rank:
            tile, total = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            mine, parts = (
                T.alloc_shared((64, 64), "float32"),
                T.alloc_shared((size, 64 // size, 64), "float32"),
            )
            T.clear(total)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(a[0, 96 * rank + 32 * step], tile)
                T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, mine)
            rows, landed = 64 // size, T.alloc_cluster_barrier([size]) if size == 2 else None
            for peer in T.serial(size):
                T.copy_cluster(
                    mine[rows * peer : rows * peer + rows, :],
                    parts[rank, :, :],
                    dst_block=peer,
                    remote_barrier=landed,
                )
            T.mbarrier_wait_parity(landed, 0) if landed else T.cluster_sync()
            for i, j in T.Parallel(rows, 64):
                out[rows * rank + i, j] = sum(parts[peer, i, j] for peer in range(size))

    return program


@pytest.mark.parametrize("size", [2, 16])
def test_blocks_with_a_producer_warp_sum_their_products_in_shared_memory(gpu, size):
    a = distinct(64, 96 * size, dtype=HALF) % 5
    assert_same(run(gpu, split_product(size), a), a.float() @ a.float().T)
    source = source_of(split_product(size))
    assert "cp.async.bulk.tensor" in source and "*(uint4*)zl_in_block" in source


def test_a_cluster_that_the_gpu_cannot_launch_is_folded():
    @T.prim_func
    def program(a: T.Tensor((2, 32, 8)), out: T.Tensor((2, 32, 8))):
        with T.ClusterKernel(32, 2, cluster_dims=16, threads=32) as (bx, by):
            mine, theirs = T.alloc_shared(8, "float32"), T.alloc_shared(8, "float32")
            T.copy(a[by, bx, :], mine)
            T.copy_cluster(mine, theirs, dst_block=T.block_rank_in_cluster() ^ 15)
            T.cluster_sync()
            T.copy(theirs, out[by, bx, :])

    kernel, a = zellige.compile(program, out_idx=-1, target="simulator:sm_120"), distinct(2, 32, 8)
    assert_same(kernel(a), a[:, torch.arange(32) ^ 15])
    assert "has at most 8 blocks" in str(kernel.explain())


@pytest.mark.parametrize(
    ("sent", "received", "start", "count", "threads"),
    [
        ("int8", "int8", 2, 6, 48),
        ("float16", "float32", 0, 16, 32),
        ("bool", "bool", 3, 1, 1),
        ("int64", "int64", 2, 8, 160),
    ],
)
def test_any_box_can_be_sent(gpu, sent, received, start, count, threads):
    @T.prim_func
    def program(a: T.Tensor((3, 4, 16), sent), out: T.Tensor((3, 4, count), received)):
        with T.ClusterKernel(3, cluster_dims=3, threads=threads) as rank:
            mine, theirs = T.alloc_shared((4, 16), sent), T.alloc_shared((4, 32), received)
            T.copy(a[rank, :, :], mine)
            T.copy_cluster(mine[:, start : start + count], theirs[:, 4 : 4 + count], dst_block=(rank + 1) % 3)
            T.cluster_sync()
            T.copy(theirs[:, 4 : 4 + count], out[rank, :, :])

    a = (distinct(3, 4, 16) % (2 if sent == "bool" else 100)).to(getattr(torch, sent))
    assert_same(run(gpu, program, a), a.roll(1, 0)[..., start : start + count])


def crossover():
    """Each block's loader fills one half of a tile in both, for the products of both."""

    @T.prim_func
    def program(a: T.Tensor((3, 64, 32), "float16"), out: T.Tensor((2, 64, 64))):
        with T.ClusterKernel(2, cluster_dims=2, threads=256) as rank:
            half, tile = T.alloc_shared((32, 32), "float16"), T.alloc_shared((64, 32), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_cluster_barrier([2]), T.alloc_cluster_barrier([256])
            with T.ws(1):
                for step in T.serial(3):
                    T.copy(a[step, 32 * rank : 32 * rank + 32, :], half)
                    T.mbarrier_wait_parity(empty, step % 2 ^ 1)
                    for peer in range(2):
                        T.copy_cluster(
                            half, tile[32 * rank : 32 * rank + 32, :], dst_block=peer, remote_barrier=full
                        )
            with T.ws(0):
                T.clear(total)
                for step in T.serial(3):
                    T.mbarrier_wait_parity(full, step % 2)
                    T.gemm(tile, tile, total, transpose_B=True)
                    for peer in range(2):
                        T.mbarrier_arrive(empty, peer)
                T.copy(total, out[rank, :, :])

    return program


def test_roles_of_two_blocks_wait_for_each_other(gpu):
    a = distinct(3, 64, 32, dtype=HALF) % 7
    assert_same(run(gpu, crossover(), a), (a.float() @ a.float().mT).sum(0).expand(2, 64, 64))
    found = re.findall(
        r"arrive\.release\.cluster|acquire\.cluster|async\.shared::cluster|wgmma.mma", source_of(crossover())
    )
    assert len(set(found)) == 4


def test_blocks_that_never_say_they_are_ready_load_for_themselves(gpu):
    @T.prim_func
    def program(a: T.Tensor((4, 8, 32)), out: T.Tensor((2, 4, 8, 32))):
        with T.ClusterKernel(2, cluster_dims=2, threads=128) as block:
            tile, full = T.alloc_shared((8, 32), "float32"), T.alloc_barrier(128)
            T.cluster_sync()
            for step in T.serial(4):
                T.tma_copy(a[step, :, :], tile, barrier=full, cluster_mask=0b11)
                T.mbarrier_arrive(full)
                T.mbarrier_wait_parity(full, step % 2)
                T.copy(tile, out[block, step, :, :])

    a = distinct(4, 8, 32)
    assert_same(run(gpu, program, a), a.expand(2, 4, 8, 32))
    assert "tile is loaded by each block" in str(zellige.compile(program, target="cuda:sm_90a").explain())


def test_a_graph_replays_cooperative_and_clustered_launches(backend):
    @T.prim_func
    def swapped_twice(a: T.Tensor((4, 64)), out: T.Tensor((4, 64))):
        with T.ClusterKernel(4, cluster_dims=2, threads=64) as block:
            mine, theirs = T.alloc_shared(64, "float32"), T.alloc_shared(64, "float32")
            T.copy(a[block, :], mine)
            T.copy_cluster(mine, theirs, dst_block=1 - T.block_rank_in_cluster())
            T.cluster_sync()
            T.copy(theirs, out[block, :])
        with T.Kernel(4, threads=64) as block:
            kept = out[block ^ 2, T.get_thread_binding()]
            T.sync_grid()
            out[block, T.get_thread_binding()] = kept

    x, builder = graph.Var("x", R.Tensor((4, 64), "float32")), graph.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(R.call_tir(swapped_twice, -x, x.struct_info) * R.const(2.0)))
    built, a = graph.build(builder.get()["main"]), distinct(4, 64).to(backend.device)
    for _ in range(6 if backend.name == "cuda" else 1):
        assert_same(built(a).cpu(), -2 * distinct(4, 64).flip(0))
