"""`T.activemask`, `T.__fns` and `T.let`."""

import torch
from language.harness import assert_same, run

import zellige.language as T


def test_the_active_mask_has_the_lanes_that_took_the_branch(backend):
    @T.prim_func
    def program(out: T.Tensor(48, "int64")):
        with T.Kernel(1, threads=48):
            thread = T.get_thread_binding()
            out[thread] = 0
            if thread % 4 != 0:
                out[thread] = T.activemask()

    assert_same(run(backend, program), [(0xEEEEEEEE if n < 32 else 0xEEEE) * (n % 4 != 0) for n in range(48)])


def test_the_nth_set_bit_is_counted_from_a_base(backend):
    @T.prim_func
    def program(masks: T.Tensor(4, "int64"), out: T.Tensor((4, 32, 4), "int64")):
        with T.Kernel(1):
            for i, base, skipped in T.Parallel(4, 32, 4):
                out[i, base, skipped] = T.__fns(masks[i], base, skipped + 1)

    masks = [0, 0xFFFFFFFF, 0x80000001, 0x1234ABCD]
    places = [[[n for n in range(base, 32) if mask >> n & 1] for base in range(32)] for mask in masks]
    expected = [[[*found, *[2**32 - 1] * 4][:4] for found in row] for row in places]
    assert_same(run(backend, program, torch.tensor(masks)), expected)


def test_let_binds_a_name_anew_on_each_trip(backend):
    @T.prim_func
    def program(out: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=1):
            for i in T.serial(4):
                offset = T.int32()
                T.let(offset, 3 * i)
                out[i] = offset + 1

    assert_same(run(backend, program), [1, 4, 7, 10])
