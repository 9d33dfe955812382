"""Roles that run side by side on a GPU: what they compile to, and what a missing wait lets happen."""

import re

import pytest
import torch
from language.harness import assert_same, distinct, run

import zellige
import zellige.language as T
from zellige.errors import DeadlockError, RaceError, ZelligeWarning

STEPS = 4
LEFT, RIGHT = distinct(64 * STEPS, 64, dtype=torch.float16) % 5, distinct(64, 64, dtype=torch.float16) % 3
ROWS = torch.randperm(64 * STEPS, generator=torch.Generator().manual_seed(0)).int()


def relay(left_out=None, budgets=(208, 208, 88)):
    """One role gathers rows, the next multiplies them, and the last multiplies that product again."""

    @T.prim_func
    def program(
        a: T.Tensor((64 * STEPS, 64), "float16"),
        b: T.Tensor((64, 64), "float16"),
        rows: T.Tensor(64 * STEPS, "int32"),
        out: T.Tensor((64, 64)),
    ):
        with T.Kernel(1, threads=384):
            tx = T.get_thread_binding()
            slots = T.alloc_shared((2, 64, 64), "float16")
            right, middle = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            product, total = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier([128] * 2), T.alloc_barrier([128] * 2)
            loaded, served, taken = T.alloc_barrier(384), T.alloc_barrier(128), T.alloc_barrier(128)

            def wait(name, barrier, parity):
                if name != left_out:
                    T.barrier_wait(barrier, parity)

            T.tma_copy(b, right, barrier=loaded)  # load
            T.barrier_arrive(loaded)
            if tx < 128:
                T.set_max_nreg(budgets[0], 1)
                wait("loaded", loaded, 0)
                for step in T.serial(STEPS):
                    wait("full", full[step % 2], step // 2 % 2)
                    T.wgmma_gemm(slots[step % 2, :, :], right, product, clear_accum=True)  # first
                    wait("taken", taken, step % 2 ^ 1)
                    if left_out != "first":
                        T.wait_wgmma(0)
                    T.copy(product, middle)  # pass
                    T.barrier_arrive(empty[step % 2])
                    T.barrier_arrive(served)
            elif tx < 256:
                T.set_max_nreg(budgets[1], 1)
                T.clear(total)
                for step in T.serial(STEPS):
                    wait("served", served, step % 2)
                    T.wgmma_gemm(middle, middle, total)  # second
                    if left_out != "second":
                        T.wait_wgmma(0)
                    if left_out != "arrival":
                        T.barrier_arrive(taken)
                T.wait_wgmma(0)
                T.copy(total, out)
            else:
                T.set_max_nreg(budgets[2], 0)
                for step in T.serial(STEPS):
                    wait("empty", empty[step % 2], step // 2 % 2 ^ 1)
                    for part in T.serial(4):
                        row, column = part * 16 + tx % 128 // 8, tx % 8 * 8
                        far = a[rows[64 * step + row], column]
                        T.ptx_cp_async(slots[step % 2, row, column], far, 8)  # gather
                    T.cp_async_barrier_noinc(full[step % 2])

    return program


def relayed():
    products = LEFT[ROWS.long()].float().view(STEPS, 64, 64) @ RIGHT.float()
    return (products @ products).sum(0)


def simulate(program):
    return zellige.compile(program, out_idx=-1, target="simulator")(LEFT, RIGHT, ROWS)


def test_three_roles_relay_tiles(backend):
    assert_same(run(backend, relay(), LEFT, RIGHT, ROWS), relayed())


def test_they_compile_to_the_instructions_that_they_name():
    kernel = zellige.compile(relay())
    source, report = kernel.get_kernel_source(target="cuda:sm_90a"), kernel.explain(target="cuda:sm_90a")
    for instruction in ("cp.async.bulk.tensor", "cp.async.cg", "cp.async.mbarrier.arrive", "stmatrix"):
        assert instruction in source
    assert re.findall(r"setmaxnreg\.(\w+)\S* (\d+)", source) == [("inc", "208")] * 2 + [("dec", "88")]
    # The first gemm goes on during the wait that follows it.
    after_gemm = re.findall(r"wgmma\.commit|wgmma\.wait|try_wait", source.partition("wgmma.mma_async")[2])
    assert after_gemm[:3] == ["wgmma.commit", "try_wait", "wgmma.wait"]
    assert "cp.async.wait" not in source
    assert "spilled" not in report and "serialized" not in report


@pytest.mark.parametrize(
    ("left_out", "lines"),
    [
        ("loaded", {"load", "first"}),
        ("full", {"gather", "first"}),
        ("empty", {"gather", "first"}),
        ("taken", {"pass", "second"}),
        ("served", {"pass", "second"}),
        ("first", {"first", "pass"}),
        ("second", {"second", "pass"}),
    ],
)
def test_each_missing_wait_is_a_race_with_both_lines(left_out, lines):
    with pytest.raises(RaceError) as caught:
        simulate(relay(left_out))
    with open(__file__) as file:
        text = file.read().splitlines()
    named = re.findall(r"test_crews\.py:(\d+)", str(caught.value))
    assert {text[int(number) - 1].rpartition("# ")[2] for number in named} == lines


def test_a_missing_arrival_is_a_deadlock():
    with pytest.raises(DeadlockError, match="lacks 128 arrivals"):
        simulate(relay("arrival"))


def test_registers_that_the_block_does_not_have_are_not_waited_for():
    greedy = relay(budgets=(240, 240, 88))
    assert "T.set_max_nreg is ignored" in zellige.compile(greedy).explain(target="simulator")
    assert_same(simulate(greedy), relayed())


def test_a_tile_written_after_the_last_signal_is_awaited(backend):
    with pytest.warns(ZelligeWarning, match="another role's write of late"):

        @T.prim_func
        def program(a: T.Tensor(128), out: T.Tensor(128)):
            with T.Kernel(1, threads=256):
                late = T.alloc_shared(128, "float32")
                with T.ws(0):
                    T.copy(late, out)
                with T.ws(1):
                    T.copy(a, late)

    assert_same(run(backend, program, distinct(128)), distinct(128))


def test_roles_agree_on_a_tiles_swizzle_and_need_no_barrier_for_aliases(backend):
    @T.prim_func
    def program(a: T.Tensor((64, 64)), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            tile, full = T.alloc_shared((64, 64), "float32"), T.alloc_barrier(128)
            with T.ws(1):
                T.barrier_wait(full, 0)
                for i, j in T.Parallel(64, 64):
                    out[i, j] = tile[j, i]
            with T.ws(0):
                T.copy(a, tile)
                T.barrier_arrive(full)

    assert_same(run(backend, program, distinct(64, 64)), distinct(64, 64).T)
    both = distinct(64, 64).to(backend.device)
    backend.compile(program)(both, both)
    assert_same(both.cpu(), distinct(64, 64).T)


def test_roles_that_cannot_overlap_take_turns_and_say_why():
    @T.prim_func
    def program(a: T.Tensor(128), out: T.Tensor(128)):
        with T.Kernel(1, threads=256):
            values, full = T.alloc_fragment(128, "float32"), T.alloc_barrier(128)
            with T.ws(0):
                T.copy(a, values)
                T.barrier_arrive(full)
            with T.ws(1):
                T.barrier_wait(full, 0)
                T.copy(values, out)

    with pytest.warns(ZelligeWarning, match="take turns: more than one role uses the fragment values"):
        zellige.compile(program, target="cuda:sm_90a")
    assert_same(zellige.compile(program, out_idx=-1, target="simulator")(distinct(128)), distinct(128))


def test_a_pipelined_loop_with_mbarriers_still_gets_the_compilers_pipeline():
    @T.prim_func
    def program(a: T.Tensor((64, 256), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            full = T.alloc_barrier(128)
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                T.tma_copy(a[0, 64 * step], tile, barrier=full)
                T.barrier_arrive(full)
                T.barrier_wait(full, step % 2)
                T.gemm(tile, tile, total)
            T.copy(total, out)

    assert "from a producer warp" in zellige.compile(program).explain(target="simulator")


def test_an_operand_in_registers_is_not_refilled_across_a_trip_in_flight():
    @T.prim_func
    def program(a: T.Tensor((256, 64), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1), T.ws(0):
            left, right = T.alloc_fragment((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.barrier_arrive(T.alloc_barrier(128))
            T.fill(right, 1)
            T.clear(total)
            for step in T.serial(4):
                T.wait_wgmma(0)
                T.copy(a[64 * step, 0], left)
                T.wgmma_gemm(left, right, total)
            T.wait_wgmma(0)
            T.copy(total, out)

    kernel = zellige.compile(program, out_idx=-1, target="simulator")
    assert kernel.get_kernel_source().count("wgmma_wait") == 3
    assert_same(kernel(LEFT), LEFT.float().view(4, 64, 64).sum((0, 2))[:, None].expand(64, 64))


def test_bytes_of_a_plain_copy_are_not_awaited_and_the_blocks_own_fragments_keep_the_roles_apart():
    @T.prim_func
    def program(a: T.Tensor((2, 128)), out: T.Tensor((2, 128))):
        with T.Kernel(1, threads=256):
            rows, both = T.alloc_shared((2, 128), "float32"), T.alloc_fragment((2, 128), "float32")
            full = T.alloc_barrier([128, 128])
            with T.ws(0):
                T.tma_copy(a[0, :], rows[0, :], barrier=full[0])
                T.barrier_arrive(full[0])
                T.copy(a[1, :], rows[1, :])
                T.mbarrier_arrive_expect_tx(full[1], 4)
            with T.ws(1):
                T.barrier_wait(full[0], 0)
                T.barrier_wait(full[1], 0)
            T.copy(rows, both)
            T.copy(both, out)

    kernel = zellige.compile(program, out_idx=-1, target="simulator")
    assert "side by side" in kernel.explain()
    assert_same(kernel(distinct(2, 128)), distinct(2, 128))


def test_a_copy_that_its_role_never_awaits_does_not_lag(backend):
    @T.prim_func
    def program(a: T.Tensor((2, 512)), out: T.Tensor(512)):
        with T.Kernel(1, threads=256):
            first, second = T.alloc_shared((512,), "float32"), T.alloc_shared((512,), "float32")
            full, tx = T.alloc_barrier(128), T.get_thread_binding()
            with T.ws(0):
                T.copy(a[0, :], first)
                T.ptx_cp_async(second[4 * tx], a[1, 4 * tx], 4)
                T.barrier_arrive(full)
            with T.ws(1):
                T.barrier_wait(full, 0)
                for i in T.Parallel(512):
                    out[i] = first[i] + second[i]

    assert_same(run(backend, program, distinct(2, 512)), distinct(2, 512).sum(0))
