"""Values of a thread's own in tile operations and parallel loops, and iterations that meet at an element."""

import pytest
import torch
from language.harness import SENTINEL, Out, assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import ExecutionError, ProgramError


def test_each_thread_works_on_the_tile_that_it_names(backend):
    @T.prim_func
    def program(a: T.Tensor((32, 2, 2)), order: T.Tensor(32, "int32"), out: T.Tensor((7, 32, 2, 2))):
        with T.Kernel(1, threads=32):
            thread, staged = T.get_thread_binding(), T.alloc_shared((32, 2, 2), "float32")
            row = order[thread]
            T.copy(a[thread, :, :], staged[row, :, :])
            T.copy(staged[row, :, :], out[0, thread, :, :])
            T.fill(out[1, thread, :, :], thread)
            T.transpose(a[thread, :, :], out[2, thread, :, :])
            T.cumsum(a[thread, :, :], out[3, thread, :, :], dim=2)
            T.clear(out[4:7, :, :, :])
            T.reduce_sum(a[thread, :, :], out[4, thread, :, 0])
            T.atomic_add(out[5, row % 2, :, :], a[row, :, :])
            own = T.alloc_local((2, 2), "float32")
            for i, j in T.Parallel(2, 2):
                own[i, j] = a[thread, i, j]
            T.atomic_add(out[6, 0, :, :], own)

    a, expected = distinct(32, 2, 2), torch.zeros(7, 32, 2, 2)
    expected[:4] = torch.stack((a, torch.arange(32.0).view(32, 1, 1).expand_as(a), a.mT, a.cumsum(2)))
    expected[4, :, :, 0], expected[5, :2], expected[6, 0] = a.sum(2), a.view(16, 2, 2, 2).sum(0), a.sum(0)
    assert_same(run(backend, program, a, torch.randperm(32, dtype=torch.int32)), expected)


def test_a_tile_atomic_from_a_local_array_counts_once_if_all_threads_hold_the_same(backend):
    @T.prim_func
    def program(a: T.Tensor((32, 2), "float32"), out: T.Tensor((3, 2), "float32")):
        with T.Kernel(1, threads=32):
            thread, held = T.get_thread_binding(), T.alloc_local((2,), "float32")
            T.clear(out)
            T.copy(a[5, :], held)
            T.atomic_add(out[0, :], held)
            if a[thread, 0] != a[0, 0]:
                T.atomic_add(out[1, :], held)
            held[1] = T.shfl_xor(a[thread, 1], 1)
            T.atomic_add(out[2, :], held)

    a = distinct(32, 2)
    last = torch.stack((32 * a[5, 0], a[:, 1].sum()))
    assert_same(run(backend, program, a), torch.stack((a[5], 31 * a[5], last)))


def test_an_operand_may_become_a_threads_own_on_a_later_trip(backend):
    @T.prim_func
    def program(a: T.Tensor((33, 4)), out: T.Tensor((33, 4))):
        with T.Kernel(1, threads=32):
            row = T.alloc_var("int32", 32)
            for _ in T.serial(2):
                T.copy(a[row, :], out[row, :])
                row = T.get_thread_binding()

    assert_same(run(backend, program, distinct(33, 4)), distinct(33, 4))


def test_operands_that_a_group_shares_make_one_operation(backend):
    @T.prim_func
    def program(a: T.Tensor((3, 8)), out: T.Tensor((3, 8))):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            T.clear(out)
            if thread >= 32:
                T.atomic_add(out[thread // 32, :], a[thread // 32, :])
            if a[2, thread] == a[2, 5] and thread < 8:
                T.fill(out[2, :], thread)

    a = distinct(3, 8)
    assert_same(run(backend, program, a), torch.stack((torch.zeros(8), a[1], torch.full((8,), 5))))


def filled_with_a_warps_sum(threads):
    @T.prim_func
    def program(a: T.Tensor(threads), out: T.Tensor(100)):
        with T.Kernel(1, threads=threads):
            T.fill(out, T.warp_reduce_sum(a[T.get_thread_binding()]))

    return program


def test_a_value_that_an_exchange_has_made_alike_fills_a_tile(backend):
    assert_same(run(backend, filled_with_a_warps_sum(32), distinct(32)), distinct(32).sum().expand(100))


@pytest.mark.parametrize("target", ["interpreter", "simulator", "cpu"])
def test_a_value_that_still_differs_after_an_exchange_stops_the_kernel(target):
    with pytest.raises(ExecutionError, match="operands differ between threads"):
        zellige.compile(filled_with_a_warps_sum(64), out_idx=-1, target=target)(distinct(64))


def test_a_loop_may_use_an_own_value_only_if_one_thread_reaches_it(backend):
    @T.prim_func
    def program(a: T.Tensor((4, 8)), n: T.int32, out: T.Tensor(8)):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            if thread >= 2 and thread < n:
                for j in T.Parallel(8):
                    out[j] = a[thread, j]

    assert_same(run(backend, program, distinct(4, 8), 3), distinct(4, 8)[2])
    if backend.device == "cpu":
        with pytest.raises(ExecutionError, match="differs between them"):
            run(backend, program, distinct(4, 8), 4)


@pytest.mark.parametrize("scope", ["fragment", "shared", "global"])
def test_every_update_in_a_parallel_loop_counts(backend, scope):
    @T.prim_func
    def program(a: T.Tensor(96, "int32"), n: T.int32, out: T.Tensor((5, 8), "int32")):
        with T.Kernel(1, threads=32):
            totals = out if scope == "global" else getattr(T, f"alloc_{scope}")((5, 8), "int32")
            T.clear(totals)
            for i in T.Parallel(96):
                if a[i] > 10:
                    totals[0, 0] += a[i]
                else:
                    totals[0, 1] -= 1
                slot = a[i] % 8
                count = totals[1, slot]
                totals[1, slot] = count + 1
            for i in T.Parallel(n):
                totals[2, i % 8] = totals[2, i % 8] + a[i] + 1
            for i, j in T.Parallel(8, 12):
                totals[3, i] += 2
                for k in T.serial(2):
                    totals[4, k] = T.max(totals[4, k], a[12 * i + j] * (1 - 2 * k))
            if scope != "global":
                T.copy(totals, out)

    a, expected = distinct(96, dtype=torch.int32) + 70, torch.zeros(5, 8)
    expected[0, :2] = torch.tensor([a[a > 10].sum(), -(a <= 10).sum()])
    expected[1], expected[2], expected[3] = (a % 8).bincount(minlength=8), a[:80].view(10, 8).sum(0) + 10, 24
    expected[4, :2] = torch.tensor([a.max(), -a.min()])
    assert_same(run(backend, program, a, 80), expected)


def test_every_update_by_a_thread_counts(backend):
    @T.prim_func
    def program(a: T.Tensor(32, "int32"), out: T.Tensor((3, 16), "int32")):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            T.clear(out)
            out[0, thread // 2] += a[thread]
            out[1, a[thread] % 16] += 1
            if a[thread] % 3 == 0:
                out[2, 0] += 1
            out[2, 1] += T.warp_reduce_sum(a[thread])

    a, last = distinct(32, dtype=torch.int32), torch.zeros(16)
    last[:2] = torch.tensor([(a % 3 == 0).sum(), a.sum()])
    expected = torch.stack((a.view(16, 2).sum(1), (a % 16).bincount(minlength=16), last))
    assert_same(run(backend, program, a), expected)


def test_every_update_by_a_block_counts(backend):
    @T.prim_func
    def program(a: T.Tensor((6, 32)), out: T.Tensor((3, 32))):
        with T.Kernel(2, 3, threads=32) as (x, y):
            row, thread = 3 * x + y, T.get_thread_binding()
            for i in T.Parallel(32):
                out[0, i] += a[row, i]
            out[1, thread] += a[row, thread]
            out[2, x] += a[row, 0]
            if thread == 7:
                out[2, 2] -= a[row, thread]

    a, last = distinct(6, 32), torch.zeros(32)
    last[:3] = torch.tensor([a[:3, 0].sum(), a[3:, 0].sum(), -a[:, 7].sum()])
    assert program.script().count("atomic") == 4
    assert_same(run(backend, program, a, Out(torch.zeros(3, 32))), torch.stack((a.sum(0), a.sum(0), last)))


def test_updates_that_cannot_meet_stay_plain():
    @T.prim_func
    def program(
        a: T.Tensor((8, 8)), flat: T.Tensor(T.dynamic("n")), width: T.int32, picks: T.Tensor(8, "int32")
    ):
        with T.Kernel(2) as b:
            for i, j in T.Parallel(8, 8):
                flat[64 * b + 8 * i + j] += 1
            for i in T.Parallel(8):
                a[(8 * b + i) // width, (8 * b + i) % width] += 1
        with T.Kernel(1):
            for i, j in T.Parallel(8, width):
                flat[i * width + j] *= 2
            for i, j in T.Parallel(8, 8):
                if j == picks[i]:
                    flat[i] += a[i, j]
            for i in T.Parallel(8):
                if i < 4:
                    flat[i] += flat[i + 4]

    assert "atomic" not in program.script()


def fills_with_own_values(a, tile, thread):
    T.fill(tile, thread)  # here


def copies_own_rows_to_one_tile(a, tile, thread):
    T.copy(a[thread, 0:8], tile[0, :])  # here


def multiplies_own_tiles(a, tile, thread):
    total, first = T.alloc_fragment((4, 8), "float32"), thread // 32
    T.gemm(tile[first : first + 4, :], tile, total, clear_accum=True)  # here


def adds_a_tile_for_each_warp(a, tile, thread):
    T.atomic_add(a[thread // 32, 0:8], tile[0, :])  # here


def indexes_a_loop_by_thread(a, tile, thread):
    for j in T.Parallel(64):
        a[thread, j] = 1  # here


def uses_an_own_value_in_a_loop(a, tile, thread):
    mine = a[0, thread]
    for j in T.Parallel(64):
        a[1, j] = mine  # here


def carries_a_sum_between_iterations(a, tile, thread):
    total = T.alloc_var("float32")
    for j in T.Parallel(64):
        total += a[0, j]
        a[1, j] = total  # here


def keeps_a_value_for_later_iterations(a, tile, thread):
    first = T.alloc_var("float32")
    for i, j in T.Parallel(8, 8):
        if j == 0:
            first = tile[i, j]
        a[i, j] = first  # here


def stores_partial_sums(a, tile, thread):
    total = T.alloc_var("float32")
    for j in T.Parallel(64):
        total += a[0, j]
    a[1, 0] = total  # here


def stores_in_pairs(a, tile, thread):
    a[1, thread // 2] = a[0, thread]  # here


def multiplies_in_parallel(a, tile, thread):
    for j in T.Parallel(64):
        tile[0, 0] *= a[0, j]  # here


def searches_in_parallel(a, tile, thread):
    for j in T.Parallel(64):
        if a[0, j] > tile[0, 0]:  # here
            tile[0, 0] = a[0, j]


def reads_a_running_total(a, tile, thread):
    for j in T.Parallel(64):
        tile[0, 0] += a[0, j]
        a[1, j] = tile[0, 0]  # here


def scans_in_parallel(a, tile, thread):
    for j in T.Parallel(63):
        a[0, j + 1] += a[0, j]  # here


def transposes_through_a_view(a, tile, thread):
    flat = T.reshape(tile, 64)
    for i, j in T.Parallel(8, 8):
        tile[i, j] = flat[8 * j + i]  # here


def keeps_the_last(a, tile, thread):
    for i, j in T.Parallel(8, 8):
        a[0, i] = tile[i, j]  # here


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (fills_with_own_values, "values of their own to one element of tile"),
        (copies_own_rows_to_one_tile, "values of their own to one element of tile"),
        (multiplies_own_tiles, "operands differ between threads"),
        (adds_a_tile_for_each_warp, "some threads share and others do not"),
        (indexes_a_loop_by_thread, "differs between threads"),
        (uses_an_own_value_in_a_loop, "differs between threads"),
        (carries_a_sum_between_iterations, "an earlier iteration"),
        (keeps_a_value_for_later_iterations, "an earlier iteration"),
        (stores_partial_sums, "values of their own to one element of a"),
        (stores_in_pairs, "values of their own to one element of a"),
        (multiplies_in_parallel, "others change as well"),
        (searches_in_parallel, "others change as well"),
        (reads_a_running_total, "others change as well"),
        (scans_in_parallel, "that another one writes"),
        (transposes_through_a_view, "that another one writes"),
        (keeps_the_last, "others give another value"),
    ],
)
def test_what_depends_on_the_order_of_threads_is_refused(body, message):
    with refused(ProgramError, message):

        @T.prim_func
        def program(a: T.Tensor((64, 64))):
            with T.Kernel(1, threads=64):
                tile = T.alloc_shared((8, 8), "float32")
                T.clear(tile)
                T.macro(body)(a, tile, T.get_thread_binding())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int16])
def test_an_atomic_load_keeps_every_bit(backend, dtype):
    @T.prim_func
    def program(a: T.Tensor(4, dtype), out: T.Tensor((2, 5), dtype)):
        with T.Kernel(1, threads=5):
            thread, staged = T.get_thread_binding(), T.alloc_shared(5, dtype)
            staged[thread] = out[0, thread] = T.atomic_load(a[thread])
            out[1, thread] = T.atomic_load(staged[thread], "relaxed")

    word = getattr(torch, f"int{8 * dtype.itemsize}")
    signalling = torch.tensor(torch.inf if dtype.is_floating_point else SENTINEL, dtype=dtype).view(word) + 1
    bits = torch.tensor([1, signalling, torch.iinfo(word).min, -1], dtype=word)
    after, out = run(backend, program, Out(bits.view(dtype)))
    assert after.view(word).tolist() == bits.tolist()
    assert out.view(word).tolist() == [[*bits.tolist(), 0]] * 2
