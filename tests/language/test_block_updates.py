"""Updates of a tensor count, by whatever route several blocks reach one element."""

import pytest
import torch
from language.harness import Out, assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import ExecutionError, ProgramError


def test_frames_that_overlap_add_up(backend):
    @T.prim_func
    def program(frames: T.Tensor((5, 32)), hop: T.int32, out: T.Tensor((3, 64))):
        with T.Kernel(5, threads=32) as b:
            thread = T.get_thread_binding()
            for i in T.Parallel(32):
                out[0, 8 * b + i] += frames[b, i]
            for i in T.Parallel(32):
                out[1, hop * b + i] += frames[b, i]
            out[2, 8 * b + thread] += frames[b, thread]

    frames, expected = distinct(5, 32), torch.zeros(64)
    for b, frame in enumerate(frames):
        expected[8 * b : 8 * b + 32] += frame
    assert_same(run(backend, program, frames, 8, Out(torch.zeros(3, 64))), expected.expand(3, 64))


@pytest.mark.parametrize("route", ["tensor", "shared", "quotient", "remainder"])
def test_blocks_that_choose_one_row_add_up(backend, route):
    @T.prim_func
    def program(rows: T.Tensor(6, "int32"), grad: T.Tensor((6, 32)), out: T.Tensor((3, 32))):
        with T.Kernel(6, threads=32) as b:
            staged = T.alloc_shared(1, "int32")
            T.copy(rows[b : b + 1], staged)
            row = {"tensor": rows[b], "shared": staged[0], "quotient": b // 2, "remainder": b % 3}[route]
            for j in T.Parallel(32):
                out[row, j] += grad[b, j]

    rows = torch.arange(6, dtype=torch.int32) % 3 if route == "remainder" else torch.arange(6).int() // 2
    expected = torch.zeros(3, 32).index_add(0, rows, distinct(6, 32))
    assert_same(run(backend, program, rows, distinct(6, 32), Out(torch.zeros(3, 32))), expected)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_reductions_that_keep_the_old_value_all_count(backend, dtype):
    @T.prim_func
    def program(a: T.Tensor((8, 16), dtype), out: T.Tensor((3, 16), dtype)):
        with T.Kernel(4, threads=32) as b:
            tile = T.alloc_shared((2, 16), dtype)
            T.copy(a[2 * b, 0], tile)
            T.reduce_sum(tile, out[0, :], dim=0, clear=False)
            T.reduce_max(tile, out[1, :], dim=0, clear=False)
            for i in T.Parallel(2):
                T.reduce_sum(tile[i, :], out[2, 0:1], clear=False)

    a = distinct(8, 16, dtype=getattr(torch, dtype))
    expected = torch.stack((a.sum(0) + 1, a.amax(0).clamp(min=1), torch.ones(16)))
    expected[2, 0] += a.sum()
    assert_same(run(backend, program, a, Out(torch.ones(3, 16, dtype=a.dtype))), expected)


def test_blocks_with_elements_of_their_own_need_no_atomics():
    n = T.dynamic("n")

    @T.prim_func
    def program(flat: T.Tensor(4 * n), out: T.Tensor((4, n))):
        with T.Kernel(T.ceildiv(n, 64), 4) as (x, y):
            for i in T.Parallel(64):
                out[y, 64 * x + i] += 1
            for i in T.Parallel(64):
                flat[256 * x + 64 * y + i] += 1
            for i in T.Parallel(64):
                if 64 * x + i < n:
                    flat[y * n + 64 * x + i] += 1

    assert "atomic" not in program.script()


def forgets_the_block(a, out, b):
    tile = T.alloc_shared(8, "float32")
    T.copy(a[b, :], tile)
    T.copy(tile, out)  # here


def scales_in_every_block(a, out, b):
    for i in T.Parallel(8):
        out[i] *= 2  # here


def stores_its_number(a, out, b):
    out[0] = b  # here


@pytest.mark.parametrize("body", [forgets_the_block, scales_in_every_block, stores_its_number])
def test_what_depends_on_the_order_of_blocks_is_refused(body):
    with refused(ProgramError, "several blocks store values of their own to one element of out"):

        @T.prim_func
        def program(a: T.Tensor((4, 8)), out: T.Tensor(8)):
            with T.Kernel(4, threads=32) as b:
                body(a, out, b)


def test_blocks_may_store_one_value_or_leave_it_to_one(backend):
    @T.prim_func
    def program(a: T.Tensor((4, 8)), out: T.Tensor((6, 8))):
        with T.Kernel(4, threads=32) as b:
            tile = T.alloc_shared(8, "float32")
            T.copy(a[b, :], tile)
            T.copy(tile, out[b, :])
            if b == 2:
                T.copy(tile, out[4, :])
            T.copy(a[0, :], tile)
            T.copy(tile, out[5, :])

    assert_same(run(backend, program, distinct(4, 8)), distinct(4, 8)[[0, 1, 2, 3, 2, 0]])


def test_a_wide_term_that_loses_leaves_a_narrow_extreme_alone(backend):
    @T.prim_func
    def program(terms: T.Tensor(64, "int64"), out: T.Tensor(2, "int32")):
        with T.Kernel(2, threads=32) as b:
            for i in T.Parallel(32):
                out[0] = T.min(out[0], terms[32 * b + i])
                out[1] = T.max(out[1], -terms[32 * b + i])

    terms, start = torch.full((64,), 2**63 - 1), torch.tensor([9, -9], dtype=torch.int32)
    terms[40] = 5
    assert_same(run(backend, program, terms, Out(start)), torch.tensor([5, -5], dtype=torch.int32))


@pytest.mark.parametrize("element, term", [("int32", "uint32"), ("int8", "uint32"), ("int64", "uint64")])
def test_a_signed_extreme_of_unsigned_terms_compares_as_the_statement_does(backend, element, term):
    @T.prim_func
    def program(terms: T.Tensor((2, 32), "int64"), out: T.Tensor(4, element)):
        with T.Kernel(1, threads=32):
            least = T.alloc_shared(2, element)
            T.copy(out[2:], least)
            for row, i in T.Parallel(2, 32):
                out[row] = T.max(out[row], T.cast(terms[row, i], term))
                least[row] = T.min(least[row], T.cast(terms[row, i], term))
            T.copy(least, out[2:])

    terms, start = torch.full((2, 32), 20), torch.tensor([-9, 9, -9, 9], dtype=getattr(torch, element))
    terms[0, 5], terms[1, 7] = 510, -3
    assert_same(run(backend, program, terms, Out(start)), [-9, -3, 20, 9])


def test_updates_of_flags_and_between_16_bit_floats_all_count(backend):
    @T.prim_func
    def program(keys: T.Tensor(64, "int32"), flags: T.Tensor((4, 4), "bool"), sums: T.Tensor(4, "bfloat16")):
        with T.Kernel(2, threads=32) as b:
            for i in T.Parallel(32):
                key, at = keys[32 * b + i], 32 * b + i
                flags[0, key] |= at == 5
                flags[1, key] &= at != 6
                flags[2, key] ^= at < 7
                flags[3, key] = T.max(flags[3, key], at - 62)
                sums[key] += T.float16(2)

    start = torch.tensor([False, True, False, False])[:, None].repeat(1, 4)
    flags, sums = run(
        backend, program, torch.arange(64).int() % 4, Out(start), Out(torch.zeros(4).bfloat16())
    )
    assert_same(flags.view(torch.uint8), [[0, 1, 0, 0], [1, 1, 0, 1], [0, 0, 0, 1], [0, 0, 0, 1]])
    assert_same(sums, [32] * 4)


@pytest.mark.parametrize("update", [lambda x: x - 0.5, lambda x: T.max(T.int32(x), 3)])
@pytest.mark.parametrize("blocks, threads, iterations", [(4, 1, 1), (1, 4, 1), (1, 1, 4)])
def test_updates_that_meet_and_that_no_atomic_computes_are_refused(update, blocks, threads, iterations):
    with refused(ProgramError, "no atomic on int64"):

        @T.prim_func
        def program(keys: T.Tensor(4, "int32"), out: T.Tensor(4, "int64")):
            with T.Kernel(blocks, threads=threads) as b:
                for i in T.Parallel(iterations) if iterations > 1 else [0]:
                    key = keys[b + T.get_thread_binding() + i]
                    out[key] = update(out[key])  # here


def test_updates_count_through_a_named_slice_or_a_safe_value(backend):
    @T.prim_func
    def program(keys: T.Tensor(64, "int32"), n: T.int32, cut: T.Tensor(4), safe: T.Tensor(4)):
        with T.Kernel(2, threads=32) as b:
            T.annotate_safe_value({safe: -1})
            part = cut[1:n]
            for i in T.Parallel(32):
                part[keys[32 * b + i]] += 1
                safe[keys[32 * b + i]] += 1
            mine = 32 * b + T.get_thread_binding()
            part[keys[mine]] += T.shfl_xor(keys[mine], 1)
            safe[keys[mine]] += T.shfl_xor(keys[mine], 1)

    cut, safe = run(backend, program, torch.arange(64).int() % 8, 3, Out(torch.zeros(4)), Out(torch.zeros(4)))
    assert cut.tolist() == [0, 16, 8, 0] and safe.tolist() == [16, 8, 32, 24]


def test_an_update_counts_though_statements_come_between_its_read_and_its_store(backend):
    @T.macro
    def triangle(n):
        total = T.alloc_var("int32")
        for k in T.serial(n + 1):
            total += k
        return total

    @T.prim_func
    def program(keys: T.Tensor(64, "int32"), out: T.Tensor((5, 4), "int32")):
        with T.Kernel(2, threads=32) as b:
            mine = 32 * b + T.get_thread_binding()
            for i in T.Parallel(32):
                more = out[0, keys[32 * b + i]] + 1
                out[0, keys[32 * b + i]] = more
            for i in T.Parallel(32):
                out[1, keys[32 * b + i] % 4] += triangle(keys[32 * b + i])
            out[2, keys[mine]] += T.shfl_xor(keys[mine], 1)
            out[3, 0] += T.warp_reduce_sum(mine)
            if mine % 32 == 0:
                out[4, 0] += triangle(b + 2)

    out = run(backend, program, torch.arange(64).int() % 4, Out(torch.zeros(5, 4).int()))
    assert out.tolist() == [[16] * 4, [0, 16, 48, 96], [16, 0, 48, 32], [2016, 0, 0, 0], [9, 0, 0, 0]]


def test_a_read_and_a_store_with_a_barrier_between_them_are_no_update(backend):
    @T.prim_func
    def program(out: T.Tensor(1, "int32")):
        with T.Kernel(3, threads=32):
            old = out[0]
            T.sync_grid()
            out[0] = old + 1

    assert run(backend, program, Out(torch.tensor([5]).int())) == 6


def test_threads_that_read_in_one_statement_and_store_in_the_next_add_once(backend):
    @T.prim_func
    def program(out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=64):
            if T.get_thread_binding() < 32:
                old = out[0]
                out[0] = old + 1

    assert run(backend, program, Out(torch.tensor([5]).int())) == 6


@T.macro
def after_a_barrier(value):
    T.sync_threads()
    return value


def test_an_update_that_meets_others_may_not_wait_for_its_term():
    with refused(ProgramError, "must be atomic"):

        @T.prim_func
        def program(keys: T.Tensor(4, "int32"), out: T.Tensor(4, "int32")):
            with T.Kernel(4, threads=32) as b:
                out[keys[b]] += after_a_barrier(b)  # here


def test_an_atomic_maximum_whose_term_would_wrap_stops_the_kernel():
    @T.prim_func
    def program(terms: T.Tensor(32, "int32"), out: T.Tensor(1, "uint8")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                out[0] = T.max(out[0], terms[i])

    kernel, out = zellige.compile(program, target="cpu"), torch.zeros(1, dtype=torch.uint8)
    kernel(torch.arange(32).int() * 16 - 241, out)
    assert out == 255
    with pytest.raises(ExecutionError, match="does not fit uint8"):
        kernel(torch.arange(32).int() * 16 - 240, out)
