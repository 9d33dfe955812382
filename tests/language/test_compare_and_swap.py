"""`T.atomic_cas`."""

import math

import pytest
import torch
from language.harness import Out, assert_same, distinct, refused, run

import zellige.language as T
from zellige.errors import ProgramError


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
def test_a_swap_happens_where_the_bits_are_as_expected(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((6,), dtype), expected: T.Tensor((8,), dtype), old: T.Tensor((8,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                old[i] = T.atomic_cas(x[i], expected[i], 50 + i)

    odd = math.nan if dtype.is_floating_point else 2**40
    x = torch.tensor([1, 2, 0.0, odd, -3, 0.0]).to(dtype)
    expected = torch.tensor([1, 3, -0.0, odd, -3, 0.0, 0, 0]).to(dtype)
    after, old = run(backend, program, Out(x), expected)
    assert_same(after, [50, 2, 0 if dtype.is_floating_point else 52, 53, 54, 55])
    assert_same(old, [*x.tolist(), 0, 0])


def test_one_thread_wins_each_place_in_shared_memory(backend):
    @T.prim_func
    def program(seen: T.Tensor((96,), "int32"), owners: T.Tensor((5,), "int32")):
        with T.Kernel(1, threads=96):
            places, thread = T.alloc_shared(5, "int32"), T.get_thread_binding()
            T.fill(places, -1)
            seen[thread] = T.atomic_cas(places[thread % 5], -1, thread)
            T.copy(places, owners)

    seen, owners = run(backend, program)
    threads = torch.arange(96)
    assert_same(seen, torch.where(threads == owners[threads % 5], -1, owners[threads % 5]))
    assert_same(owners % 5, torch.arange(5))


def test_a_loop_of_swaps_makes_any_update_atomic(backend):
    @T.prim_func
    def program(factors: T.Tensor((3, 8), "int32"), product: T.Tensor((1,), "int32")):
        with T.Kernel(3, threads=8) as block:
            guess = T.alloc_var("int32", init=1)
            while True:
                found = T.atomic_cas(product[0], guess, guess * factors[block, T.get_thread_binding()])
                if found == guess:
                    break
                guess = found

    factors = (distinct(3, 8) * 2 + 1).int()
    assert_same(run(backend, program, factors, Out(torch.ones(1).int())), factors.prod().int()[None])


def test_blocks_take_turns_under_a_lock(backend):
    @T.prim_func
    def program(x: T.Tensor((4, 64)), lock: T.Tensor((1,), "int32"), total: T.Tensor((64,))):
        with T.Kernel(4, threads=64) as block:
            if T.get_thread_binding() == 0:
                while T.atomic_cas(lock[0], 0, 1, memory_order="acquire") != 0:
                    pass
            T.sync_threads()
            for i in T.Parallel(64):
                total[i] = T.abs(total[i]) + x[block, i]
            T.sync_threads()
            if T.get_thread_binding() == 0:
                T.atomic_store(lock[0], 0, memory_order="release")

    x = distinct(4, 64).abs()
    assert_same(run(backend, program, x, torch.zeros(1).int(), Out(torch.zeros(64))), x.sum(0))


def test_a_tile_is_refused():
    with refused(ProgramError, "one element"):

        @T.prim_func
        def program(x: T.Tensor((4,), "int32")):
            with T.Kernel(1):
                T.atomic_cas(x, 0, 1)  # here
