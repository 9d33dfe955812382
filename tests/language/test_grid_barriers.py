"""`T.sync_grid`: what lasts across it, and the loops and branches that may hold it."""

import pytest
import torch
from language.harness import Out, assert_same, distinct, refused, run

import zellige.language as T
from zellige.errors import UnsupportedError


def test_everything_on_chip_lasts_across_a_grid_barrier(backend):
    blocks = T.dynamic("blocks")

    @T.prim_func
    def program(a: T.Tensor((blocks, 64)), out: T.Tensor((blocks, 64))):
        with T.Kernel(blocks, threads=64) as block:
            thread, half_written = T.get_thread_binding(), T.alloc_shared((2, 64), "float32")
            row, total = T.alloc_fragment(64, "float32"), T.alloc_fragment(1, "float32")
            mine, first = T.alloc_var("float32", a[block, thread] * 2), a[block, 0]
            neighbour = T.shfl_xor(a[block, thread], 1)
            T.copy(a[block, :], half_written[1, :])
            T.copy(a[block, :], row)
            T.sync_threads()
            a[block, thread] = block
            T.sync_grid()
            mine += a[blocks - 1 - block, thread]
            T.clear(total)
            if first > 0:
                T.reduce_sum(row, total, dim=0)
            T.sync_grid()
            out[block, thread] = mine + neighbour + T.view(half_written, 128)[127 - thread] + total[0]

    a = distinct(5, 64)
    sums = a.sum(1, keepdim=True) * (a[:, :1] > 0)
    expected = 2 * a + torch.arange(5).flip(0)[:, None] + a[:, torch.arange(64) ^ 1] + a.flip(1) + sums
    assert_same(run(backend, program, a, Out(torch.zeros(5, 64))), expected)


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_loop_on_a_parameter_may_hold_grid_barriers(backend, steps):
    @T.prim_func
    def program(a: T.Tensor((96,)), count: T.int32, out: T.Tensor((96,))):
        with T.Kernel(3, threads=32) as block:
            place, seen = block * 32 + T.get_thread_binding(), T.alloc_var("float32", 1)
            for step in T.serial(count):
                moved = a[(place + 40) % 96]
                T.sync_grid()
                a[place] = moved
                seen += moved * step
                if step < count - 1:
                    T.sync_grid()
            out[place] = seen

    a = distinct(96)
    moved, seen = run(backend, program, Out(a), steps)
    assert_same(moved, a.roll(-40 * steps))
    assert_same(seen, sum((a.roll(-40 * (step + 1)) * step for step in range(steps)), torch.ones(96)))


def under_data(a):
    if a[0] > 0:
        T.sync_grid()  # here


def in_a_loop_that_breaks(a):
    for step in range(4):
        T.sync_grid()  # here
        if a[step] > 0:
            break


def in_a_parallel_loop(a):
    for _ in T.Parallel(4):
        T.sync_grid()  # here


def after_a_return(a):
    if a[0] > 0:
        T.thread_return()
    T.sync_grid()  # here


@pytest.mark.parametrize("body", [under_data, in_a_loop_that_breaks, in_a_parallel_loop, after_a_return])
def test_a_grid_barrier_that_the_host_cannot_follow_is_refused(body):
    with refused(UnsupportedError, "T.sync_grid"):

        @T.prim_func
        def program(a: T.Tensor((4,))):
            with T.Kernel(2):
                T.macro(body)(a)


def test_a_count_of_trips_that_threads_leave_apart_lasts_for_each(backend):
    @T.prim_func
    def program(out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            thread, trips = T.get_thread_binding(), T.alloc_var("int32")
            for trip in T.serial(8):
                if trip == thread:
                    break
                trips += 1
            T.sync_grid()
            out[thread] = trips

    assert_same(run(backend, program), torch.arange(32).clamp(max=8))
