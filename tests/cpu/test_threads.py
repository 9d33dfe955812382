"""Programs that name their threads mean what they do in lockstep."""

import numpy as np
import pytest
from cpu.differential import HOST, binary_of, check, run, sentinel, small_integers

import zellige.language as T
from zellige.errors import ExecutionError


def numbers(shape, dtype="int32"):
    return small_integers(shape, dtype, reach=100)


@pytest.mark.parametrize("threads", [48, 128])
def test_exchanges_through_shared_memory_need_no_barrier(threads):
    @T.prim_func
    def scan(x: T.Tensor((2, threads), "int32"), y: T.Tensor((2, threads), "int32")):
        with T.Kernel(2, threads=threads) as block:
            tx, s = T.get_thread_binding(), T.alloc_shared((threads,), "int32")
            own = x[block, tx]
            s[tx] = own
            reach = T.alloc_var("int32", 1)
            while reach < threads:
                if tx >= reach:
                    s[tx] = s[tx] + s[tx - reach]
                reach *= 2
            y[block, tx] = s[threads - 1 - tx] - own
            x[block, tx] = x[block, (tx + 1) % threads]

    check(scan, numbers((2, threads)), sentinel((2, threads), "int32"))


def test_threads_that_only_touch_their_own_elements_stay_in_one_loop():
    @T.prim_func
    def own(x: T.Tensor((4, 512))):
        with T.Kernel(4, threads=64) as block:
            tx = T.get_thread_binding()
            for k in T.serial(8):
                x[block, k * 64 + tx] += tx
            x[block, tx] *= 2

    check(own, numbers((4, 512), "float32"))
    assert len(binary_of(own).notes) == 1


def test_threads_leave_loops_and_the_kernel_on_their_own():
    @T.prim_func
    def leave(x: T.Tensor((40,), "int32"), y: T.Tensor((40,), "int32")):
        with T.Kernel(1, threads=40):
            tx, s = T.get_thread_binding(), T.alloc_shared((40,), "int32")
            total = T.alloc_var("int32")
            s[tx] = x[tx]
            for k in T.serial(tx):
                if k % 3 == 1:
                    continue
                if s[k] > 90:
                    break
                if tx == 7 * k + 3:
                    T.thread_return()
                total += s[39 - tx]
                s[tx] = total % 50
            y[tx] = total
            for k in T.serial(3):
                if total % 3 == k:
                    T.thread_return()
                y[tx] += 1000

    check(leave, numbers(40), sentinel(40, "int32"))


@pytest.mark.parametrize("threads", [64, 80])
def test_warp_operations(threads):
    @T.prim_func
    def warps(x: T.Tensor((threads,), "int32"), y: T.Tensor((7, threads), "int64")):
        with T.Kernel(1, threads=threads):
            tx = T.get_thread_binding()
            value = x[tx]
            y[0, tx] = T.warp_reduce_sum(value)
            y[1, tx] = T.shfl_up(value, 3, width=8)
            y[2, tx] = T.shfl_down(T.float16(value), 2, width=16)
            y[3, tx] = T.shfl_sync(value, value, width=4)
            y[4, tx] = T.ballot_sync(value > 0)
            y[5, tx] = T.syncthreads_or(value > 1000) + 2 * T.syncthreads_or(tx == 50)
            if tx % 32 < 16:
                y[6, tx] = T.shfl_xor(value, 5, mask=0xFFFF) + T.ballot_sync(value < 0, mask=0xFFFF)

    check(warps, numbers(threads), sentinel((7, threads), "int64"))


def test_local_arrays_and_their_views_live_across_exchanges():
    @T.prim_func
    def halves(x: T.Tensor((32, 4), "int16"), y: T.Tensor((32, 2), "int32")):
        with T.Kernel(1, threads=32):
            tx, own = T.get_thread_binding(), T.alloc_local((4,), "int16")
            picks = T.alloc_local((2,), "int32")
            for k in T.vectorized(4):
                own[k] = x[tx, k]
            words = T.view(own, (2,), "int32")
            picks[0], picks[1] = tx, -tx
            for k in T.serial(2):
                y[tx, k] = T.shfl_xor(words[k], 1) + picks[(tx + k) % 2]

    check(halves, numbers((32, 4), "int16"), sentinel((32, 2), "int32"))


def test_tile_operations_under_a_thread_condition_run_once():
    @T.prim_func
    def some(x: T.Tensor((3, 50)), y: T.Tensor((50,)), owners: T.Tensor((50,), "int32")):
        with T.Kernel(1, threads=64):
            tx, s = T.get_thread_binding(), T.alloc_shared((50,), "float32")
            T.clear(s)
            if tx >= 32:
                T.copy(x[tx // 32, :], s)
                for i in T.Parallel(50):
                    owners[i] = tx // 32 + i
            if tx > 100:
                T.fill(s, 9)
            T.copy(s, y)

    check(some, numbers((3, 50), "float32"), sentinel(50), sentinel(50, "int32"))


def test_per_thread_state_carries_across_iterations_of_a_parallel_loop():
    @T.prim_func
    def total(x: T.Tensor((7, 45), "int32"), y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            partial = T.alloc_var("int32")
            for i, j in T.Parallel(7, 45):
                partial += x[i, j]
            T.atomic_add(y[0], partial)

    check(total, numbers((7, 45)), sentinel(1, "int32"))


@pytest.mark.parametrize("dtype", ["int32", "float32", "float16", "uint64"])
def test_atomics_from_all_workers_add_up(dtype):
    @T.prim_func
    def histogram(sums: T.Tensor((600,), dtype), peaks: T.Tensor((600,), dtype)):
        with T.Kernel(2000, threads=1) as block:
            for i in T.Parallel(640):
                T.atomic_add(sums[i], 1)
                T.atomic_max(peaks[i], block)

    sums, peaks = run(histogram, [np.zeros(600, dtype), np.zeros(600, dtype)])
    assert (sums == 2000).all() and (peaks == 1999).all()


def test_a_block_may_wait_for_an_earlier_one():
    @T.prim_func
    def relay(turn: T.Tensor((1,), "int32"), order: T.Tensor((64,), "int32")):
        with T.Kernel(64, threads=1) as block:
            while turn[0] != block:
                pass
            order[block] = order[block - 1] + 1
            T.atomic_add(turn[0], 1)

    _, order = run(relay, [np.zeros(1, np.int32), np.zeros(64, np.int32)])
    assert order.tolist() == list(range(1, 65))


def test_prints_match_the_interpreter(capsys):
    @T.prim_func
    def chatty(x: T.Tensor((2, 3), "float16")):
        with T.Kernel(2, threads=2) as block:
            tx, tile = T.get_thread_binding(), T.alloc_shared((3,), "float16")
            T.copy(x[block, :], tile)
            T.print(tile, msg="100% {tile}")
            T.print(T.uint64(0) - T.uint64(tx), msg="big")
            T.print(x[block, tx] / 3.0)

    outputs = []
    for target in (None, HOST):
        run(chatty, [numbers((2, 3), "float16")], target)
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != ""


def test_a_failed_assertion_names_the_line_and_the_block():
    @T.prim_func
    def positive(x: T.Tensor((500, 1000))):
        with T.Kernel(500) as row:
            for j in T.Parallel(1000):
                T.device_assert(x[row, j] > 0, "a value is not positive")

    x = np.ones((500, 1000), np.float32)
    run(positive, [x])
    x[321, 999] = 0
    with pytest.raises(ExecutionError, match=r"not positive[\s\S]*T.device_assert[\s\S]*block \(321\)"):
        run(positive, [x])
