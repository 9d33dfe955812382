"""The simulator finds what a missing wait between roles, or between the blocks of a cluster, lets happen."""

import pytest
import torch
from language.harness import assert_same, distinct

import zellige
import zellige.language as T
from zellige.errors import RaceError

ROWS = distinct(6, 64)


def ring(left_out, producer_first=True, expects_first=False):
    @T.prim_func
    def program(a: T.Tensor((6, 64)), out: T.Tensor((6, 64))):
        with T.Kernel(1, threads=256):
            slots = T.alloc_shared((2, 64), "float32")
            full, empty = T.alloc_barrier([1, 1]), T.alloc_barrier([128, 128])
            with T.ws(0 if producer_first else 1):
                for step in T.serial(6):
                    if left_out != "empty":
                        T.mbarrier_wait_parity(empty[step % 2], step // 2 % 2 ^ 1)
                    if T.shuffle_elect(128):
                        if expects_first:
                            T.mbarrier_arrive_expect_tx(full[step % 2], 64 * 4)
                        T.tma_copy(a[step, :], slots[step % 2, :], barrier=full[step % 2])  # one
                        if not expects_first:
                            T.mbarrier_arrive(full[step % 2])
            with T.ws(1 if producer_first else 0):
                for step in T.serial(6):
                    if left_out != "full":
                        T.mbarrier_wait_parity(full[step % 2], step // 2 % 2)
                    T.copy(slots[step % 2, :], out[step, :])  # other
                    T.mbarrier_arrive(empty[step % 2])

    return program


def named(left_out):
    @T.prim_func
    def program(a: T.Tensor((6, 64)), out: T.Tensor((6, 64))):
        with T.Kernel(1, threads=256):
            row = T.alloc_shared(64, "float32")
            for step in T.serial(6):
                with T.ws(0):
                    if left_out != "empty" and step > 0:
                        T.sync_threads(2, 256)
                    T.copy(a[step, :], row)  # one
                    T.named_barrier_arrive(1, 256)
                with T.ws(1):
                    if left_out != "full":
                        T.sync_threads(1, 256)
                    T.copy(row, out[step, :])  # other
                    T.named_barrier_arrive(2, 256)

    return program


def exchange(left_out, length=64):
    @T.prim_func
    def program(a: T.Tensor((6, 64)), out: T.Tensor((6, 64))):
        with T.ClusterKernel(2, cluster_dims=2, threads=32) as block:
            mine, theirs = T.alloc_shared(64, "float32"), T.alloc_shared(64, "float32")
            for step in T.serial(3):
                T.copy(a[2 * step + block, :], mine)
                T.copy_cluster(mine[: length or 64 + step], theirs, dst_block=block ^ 1)  # one
                if left_out != "full":
                    T.cluster_sync()
                T.copy(theirs, out[2 * step + (block ^ 1), :])  # other
                if left_out != "empty":
                    T.cluster_sync()

    return program


PROGRAMS = {
    "ring": ring,
    "consumer first": lambda left_out: ring(left_out, producer_first=False),
    "bytes expected first": lambda left_out: ring(left_out, expects_first=True),
    "named barriers": named,
    "cluster": exchange,
    "cluster, by elements": lambda left_out: exchange(left_out, length=None),
}


def simulate(program):
    return zellige.compile(program, out_idx=-1, target="simulator")(ROWS)


def assert_races(program):
    with pytest.raises(RaceError) as caught:
        simulate(program)
    assert sorted(note.rpartition("# ")[2] for note in caught.value.notes) == ["one", "other"]


@pytest.mark.parametrize("make", PROGRAMS.values(), ids=PROGRAMS)
def test_each_wait_is_needed_and_together_they_are_enough(make):
    assert_same(simulate(make(None)), ROWS)
    assert_races(make("full"))
    assert_races(make("empty"))


def test_a_role_must_wait_for_its_own_bulk_copy():
    @T.prim_func
    def program(a: T.Tensor((6, 64)), out: T.Tensor((6, 64))):
        with T.Kernel(1):
            tile, landed = T.alloc_shared((6, 64), "float32"), T.alloc_barrier(128)
            T.tma_copy(a, tile, barrier=landed)  # one
            T.mbarrier_arrive(landed)
            T.copy(tile, out)  # other

    assert_races(program)


def test_blocks_of_a_cluster_race_in_a_tensor():
    @T.prim_func
    def program(a: T.Tensor((6, 64)), out: T.Tensor((6, 64))):
        with T.ClusterKernel(6, cluster_dims=2, threads=64) as block:
            T.copy(a[block ^ 1, :], out[block, :])  # one
            T.copy(out[block ^ 1, :], a[block, :])  # other

    before = ROWS.clone()
    assert_races(program)
    assert torch.equal(ROWS, before)


def test_what_all_threads_do_is_ordered_with_each_role_and_done_once(capsys):
    @T.prim_func
    def program(a: T.Tensor((6, 64)), out: T.Tensor((6, 64))):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((6, 64), "float32")
            T.clear(tile)
            for group in (0, 1):
                with T.ws(group):
                    for i, j in T.Parallel(6, 64):
                        T.atomic_add(tile[i, j], a[i, j])
            for i, j in T.Parallel(6, 64):
                out[i, j] += tile[i, j]
            if T.shuffle_elect(0):
                T.print("done")

    out = torch.ones(6, 64)
    zellige.compile(program, target="simulator")(ROWS, out)
    assert_same(out, 2 * ROWS + 1)
    assert capsys.readouterr().out == "done\n"


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("waits", [True, False])
def test_roles_are_followed_past_a_grid_barrier(arch, waits):
    @T.prim_func
    def program(a: T.Tensor((6, 64)), out: T.Tensor((6, 64))):
        with T.Kernel(6, threads=256) as block:
            row, full = T.alloc_shared(64, "float32"), T.alloc_barrier(128)
            T.copy(a[block, :], row)
            T.sync_grid()
            T.copy(row, a[5 - block, :])
            T.sync_grid()
            with T.ws(0):
                T.copy(a[block, :], row)
                T.mbarrier_arrive(full)
            with T.ws(1):
                if waits:
                    T.mbarrier_wait_parity(full, 0)
                T.copy(row, out[block, :])

    kernel = zellige.compile(program, out_idx=-1, target=f"simulator:{arch}")
    if waits:
        assert_same(kernel(ROWS.clone()), ROWS.flip(0))
        assert ("side by side" in str(kernel.explain())) == (arch == "sm_90a")
    else:
        with pytest.raises(RaceError, match="a race on row"):
            kernel(ROWS.clone())
