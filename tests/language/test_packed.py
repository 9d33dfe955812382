"""Values that share a word: vectors such as float16x2, wide loads and stores, and buffers of int4."""

import pytest
import torch
from language.harness import Out, assert_same, blank, distinct, refused, run

import zellige.language as T
from zellige.errors import DTypeError, ProgramError, ShapeError, UnsupportedError


def test_pairs_keep_a_running_maximum_that_a_view_reads(backend):
    @T.prim_func
    def program(a: T.Tensor((5, 128), "bfloat16"), out: T.Tensor((128,), "bfloat16")):
        with T.Kernel(1, threads=32):
            first = T.get_thread_binding() * 4
            peaks = T.alloc_local(2, T.bfloat16x2)
            each = T.view(peaks, 4, "bfloat16")
            T.clear(peaks)
            for row, pair in T.grid(5, 2):
                packed = T.bfloat16x2(a[row, first + 2 * pair], a[row, first + 2 * pair + 1])
                peaks[pair] = T.max2(T.abs2(packed), peaks[pair])
            T.copy(each, out[first])

    a = distinct(5, 128, dtype=torch.bfloat16)
    assert_same(run(backend, program, a), a.abs().amax(0))


def test_vectors_are_snapshots_and_compute_lane_by_lane(backend):
    @T.prim_func
    def program(a: T.Tensor((12,))):
        with T.Kernel(2, threads=1) as block:
            pairs = T.view(a, 6, "float32x2")
            if block == 1:
                old = pairs[0]
                pairs[0] = T.float32x2(old[1], T.extract_lane(old, block - 1))
                pairs[1] = 1 - T.fma2(old, a[2:4], T.Broadcast(0.5, 2)) * 2
                a[T.Ramp(4, 2, 2)] = T.sub2(old, T.min2(a[8:10], T.float32x2(3)))
                pairs[5] = T.cast(T.add2(T.mul2(old, old), 0.75), T.int32x2)

    got = run(backend, program, Out(torch.tensor([2.0, 3, 4, 5, 0, 0, 0, 0, 1, 9, 0, 0])))
    assert_same(got, [3, 2, -16, -30, 1, 0, 0, 0, 1, 9, 4, 9])


def test_a_vector_variable_accumulates_and_atomics_return_vectors(backend):
    @T.prim_func
    def program(a: T.Tensor((4, 2)), sums: T.Tensor((2,)), out: T.Tensor((3, 2))):
        with T.Kernel(1, threads=1):
            total = T.alloc_var(T.float32x2, 1)
            first = total
            for row in range(4):
                total += a[row, :]
                if row == 2:
                    total = T.float32x2(total[1], total[0])
            out[0, :], out[1, :] = first, total
            out[2, :] = T.atomic_addx2(sums[0:2], a[0, 0], return_prev=True)

    sums, out = run(backend, program, torch.arange(8.0).view(4, 2), Out(torch.tensor([5.0, 6])))
    assert_same(sums, [5, 7])
    assert_same(out, [[1, 1], [16, 14], [5, 6]])


def test_the_first_lane_holds_the_lowest_bits(backend):
    @T.prim_func
    def program(a: T.Tensor((8,), "int8"), whole: T.Tensor((1,), "int64"), halves: T.Tensor((4,), "int16")):
        with T.Kernel(1, threads=1):
            whole[0] = T.reinterpret(a[:], "int64")
            halves[:] = T.reinterpret(T.int16x4, whole[0])

    a = distinct(8, dtype=torch.int8)
    whole, halves = run(backend, program, a)
    assert_same(whole, a.view(torch.int64))
    assert_same(halves, a.view(torch.int16))


@pytest.mark.parametrize(("bits", "dtype"), [(32, "uint8"), (64, "float32"), (128, "float16")])
def test_wide_accesses_cross_rows_and_obey_their_conditions(backend, bits, dtype):
    count = bits // T.dtype(dtype).bits
    load, store, shared_load, shared_store = (
        getattr(T, f"{op}{bits}") for op in ("ldg", "stg", "lds", "sts")
    )

    @T.prim_func
    def program(a: T.Tensor((64, count // 2), dtype), out: T.Tensor((32, count), dtype)):
        with T.Kernel(1, threads=32):
            thread, tile = T.get_thread_binding(), T.alloc_shared(32 * count, dtype)
            shared_store(tile[thread * count], load(a[2 * thread, 0], pred=thread < 20))
            T.sync_threads()
            store(out[thread, :], shared_load(tile[(31 - thread) * count]), pred=thread != 15)

    a = distinct(64, count // 2).abs().to(getattr(torch, dtype))
    expected = (a.view(32, count) * (torch.arange(32) < 20)[:, None]).flip(0)
    expected[15] = blank((count,), a.dtype)
    assert_same(run(backend, program, a), expected)


def packed(nibbles):
    return (nibbles[..., ::2] & 15 | nibbles[..., 1::2] << 4).to(torch.int8)


def test_a_product_of_int4_tiles(backend):
    @T.prim_func
    def program(a: T.Tensor((60, 96), T.int4), b: T.Tensor((32, 96), "int4"), c: T.Tensor((60, 32), "int32")):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 64), T.int4), T.alloc_shared((32, 64), b.dtype)
            total = T.alloc_fragment((64, 32), "int32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(a[0, step * 64], left)
                T.copy(b[0, step * 64], right)
                T.gemm(left, right, total, transpose_B=True)
            T.copy(total, c[0, 0])

    a, b = distinct(60, 96).long() % 16 - 8, distinct(32, 96).long() % 16 - 8
    assert_same(run(backend, program, packed(a), packed(b)), a @ b.T)


def test_int4_converts_as_an_integer_and_keeps_the_low_bits(backend):
    @T.prim_func
    def program(
        a: T.Tensor((32,), "int8"), wide: T.Tensor((64,), "float16"), narrow: T.Tensor((64,), T.int4)
    ):
        with T.Kernel(1, threads=32):
            nibbles, tile = T.view(a, 64, T.int4), T.alloc_shared(64, T.int4)
            T.copy(nibbles, wide)
            T.fill(tile, -3)
            for i in T.Parallel(61):
                tile[i] = nibbles[i] * 3
            T.copy(tile, narrow)

    a = torch.arange(64) * 7 % 16 - 8
    wide, narrow = run(backend, program, packed(a), Out(blank((64,), torch.half)), Out(packed(a)))
    assert_same(wide, a)
    assert_same(narrow, packed(torch.cat((a[:61] * 3, torch.full((3,), -3)))))


def reduced_int4(a):
    T.reduce_sum(T.alloc_shared(8, T.int4), T.alloc_fragment(1, "int32"))  # here


def lanes_that_differ(a):
    T.add2(a[0:2], a[0:4])  # here


def bits_that_differ(a):
    T.reinterpret(a[0:2], T.float16x2)  # here


def compared_vectors(a):
    a[0] = T.float32x2(a[0]) == 0  # here


def vector_carried_in_a_plain_name(a):
    pair = T.float32x2(0)
    for i in range(4):
        pair = pair + a[i]  # here


def transposing_view(a):
    T.view(a, (2, 4), strides=(1, 2))  # here


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (reduced_int4, DTypeError, "cannot be int4"),
        (lanes_that_differ, ShapeError, "4 lanes, got 2"),
        (bits_that_differ, DTypeError, "64 bits as float16x2"),
        (compared_vectors, DTypeError, "neither true nor false"),
        (vector_carried_in_a_plain_name, ProgramError, "'pair'"),
        (transposing_view, UnsupportedError, "only the strides"),
    ],
)
def test_misuse_is_refused(body, kind, words):
    with refused(kind, words):

        @T.prim_func
        def program(a: T.Tensor((8,))):
            with T.Kernel(1):
                T.macro(body)(a)


def test_the_negative_lanes_of_a_ramp_count_from_the_end(backend):
    @T.prim_func
    def program(x: T.Tensor((8,)), rows: T.Tensor((4, 4)), out: T.Tensor((4, 8))):
        with T.Kernel(1, threads=1):
            T.clear(out)
            for t in T.serial(4):
                rows[t, T.Ramp(0, 1, 4)] = x[T.Ramp(t - 3, 1, 4)]
                out[t, T.Ramp(t - 2, 2, 4)] = x[T.Ramp(0, 1, 4)]

    x, t = torch.arange(1.0, 9), torch.arange(4)
    rows, out = backend.compile(program, out_idx=[1, 2])(x.to(backend.device))
    assert torch.equal(rows.cpu(), x[t[:, None] - 3 + t])
    assert torch.equal(out.cpu(), torch.zeros(4, 8).index_put((t[:, None], t[:, None] - 2 + 2 * t), x[:4]))
