"""Programs of the kinds that other tile compilers have been reported to get wrong."""

import pytest
import torch
from language.harness import SENTINEL, Out, assert_same, distinct, run

import zellige.language as T

Half, Wide = T.Tensor((64, 64), "float16"), T.Tensor((64, 64), "float32")


def small(*shape, dtype=torch.float32):
    return (distinct(*shape) % 7 - 3).to(dtype)


@pytest.mark.parametrize("operand", ["a", "b"])
def test_a_gemm_operand_in_registers_can_be_copied_afterwards(backend, operand):
    @T.prim_func
    def program(x: Half, copied: Half, product: Wide):
        with T.Kernel(1):
            held, total = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            other, staged = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            T.copy(x, held)
            T.copy(x, other)
            T.gemm(*((held, other) if operand == "a" else (other, held)), total, clear_accum=True)
            T.copy(held, staged)
            T.copy(staged, copied)
            T.copy(total, product)

    x = small(64, 64, dtype=torch.float16)
    copied, product = run(backend, program, x)
    assert_same(copied, x)
    assert_same(product, x.float() @ x.float())


def test_a_reshaped_or_viewed_tile_is_a_gemm_operand(backend):
    @T.prim_func
    def program(x: T.Tensor((4096,), "float16"), out: Wide):
        with T.Kernel(1):
            flat, total = T.alloc_shared((4096,), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(x, flat)
            square = T.reshape(flat, (64, 64))
            T.gemm(square, square, total, clear_accum=True)
            halves = T.view(flat, (32, 64), "float32")
            for half in T.serial(2):
                T.copy(total[32 * half : 32 * half + 32, :], halves)
                T.copy(halves, out[32 * half, 0])

    x = small(4096, dtype=torch.float16)
    assert_same(run(backend, program, x), x.float().view(64, 64) @ x.float().view(64, 64))


def test_a_serial_loop_sums_the_rows_of_a_product(backend):
    @T.prim_func
    def program(x: Half, out: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            sums = T.alloc_fragment((64,), "float32")
            T.copy(x, a)
            T.gemm(a, a, total, clear_accum=True)
            T.clear(sums)
            for i in T.Parallel(64):
                for j in T.serial(64):
                    sums[i] += total[i, j]
            T.copy(sums, out)

    x = small(64, 64, dtype=torch.float16)
    assert_same(run(backend, program, x), (x.float() @ x.float()).sum(1))


@pytest.mark.parametrize("threads", [2, 17, 31])
def test_a_block_of_less_than_a_warp_stages_a_tile(backend, threads):
    @T.prim_func
    def program(x: T.Tensor((16, 64), "float16"), out: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=threads):
            staged = T.alloc_shared((16, 64), "float16")
            T.copy(x, staged)
            T.fill(staged[3:5, 8:], 9)
            T.copy(staged, out)

    x = distinct(16, 64, dtype=torch.float16)
    expected = x.clone()
    expected[3:5, 8:] = 9
    assert_same(run(backend, program, x), expected)


@pytest.mark.parametrize("stages", [2, 3])
def test_a_pipeline_reads_a_tile_before_it_overwrites_it(backend, stages):
    @T.prim_func
    def program(x: T.Tensor((5, 128), "float32"), out: T.Tensor((5, 128), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((128,), "float32")
            T.fill(tile, 1)
            for k in T.Pipelined(5, num_stages=stages):
                T.copy(tile, out[k, :])
                T.copy(x[k, :], tile)

    x = distinct(5, 128)
    assert_same(run(backend, program, x), torch.cat((torch.ones(1, 128), x[:4])))


@pytest.mark.parametrize("dtype", ["int32", "int64", "int16", "float64", "bfloat16"])
def test_atomics_take_every_width(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((32,), dtype), out: T.Tensor((10,), dtype)):
        with T.Kernel(1, threads=8):
            tx = T.get_thread_binding()
            T.atomic_addx4(out[0], x[4 * tx])
            T.atomic_addx2(out[4], x[2 * tx])
            T.atomic_add(out[7], x[tx])
            T.atomic_max(out[8], x[tx])
            T.atomic_min(out[9], x[tx])

    x = small(32) + 3
    sums = [*x.view(8, 4).sum(0), *x[:16].view(8, 2).sum(0), 0, x[:8].sum(), x[:8].max(), 0]
    kind = getattr(torch, dtype)
    assert_same(run(backend, program, x.to(kind), Out(torch.zeros(10, dtype=kind))), torch.tensor(sums))


def test_an_atomic_on_a_whole_buffer_counts_each_threads_scalar(backend):
    @T.prim_func
    def program(x: T.Tensor((128,), "float32"), out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=128):
            T.atomic_add(out, x[T.get_thread_binding()])
            mine = 2 * x[T.get_thread_binding()]
            T.atomic_add(out, mine)

    x = distinct(128)
    assert_same(run(backend, program, x), 3 * x.sum(0, keepdim=True) + SENTINEL)


@pytest.mark.parametrize(("source", "result"), [("shared", "fragment"), ("fragment", "shared")])
def test_a_scan_moves_between_scopes(backend, source, result):
    @T.prim_func
    def program(x: T.Tensor((5, 70), "float32"), sums: T.Tensor((5, 70)), tops: T.Tensor((5, 70))):
        with T.Kernel(1, threads=96):
            a = getattr(T, f"alloc_{source}")((5, 70), "float32")
            b = getattr(T, f"alloc_{result}")((5, 70), "float32")
            T.copy(x, a)
            T.cumsum(a, b, dim=1)
            T.copy(b, sums)
            T.cummax(a, b, dim=0)
            T.copy(b, tops)

    x = distinct(5, 70)
    sums, tops = run(backend, program, x)
    assert_same(sums, x.cumsum(1))
    assert_same(tops, x.cummax(0).values)


def test_a_transpose_keeps_its_leading_axes(backend):
    @T.prim_func
    def program(x: T.Tensor((3, 4, 8), "float32"), out: T.Tensor((3, 8, 4), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((3, 4, 8), "float32"), T.alloc_shared((3, 8, 4), "float32")
            T.copy(x, a)
            T.transpose(a, b)
            T.copy(b, out)

    x = distinct(3, 4, 8)
    assert_same(run(backend, program, x), x.mT)


def test_constants_fold_as_values_compute(backend):
    @T.prim_func
    def program(whole: T.Tensor((6,), "int64"), real: T.Tensor((5,), "float32")):
        with T.Kernel(1, threads=1):
            whole[0] = T.int32(1) << T.int32(31)
            whole[1] = T.Cast("int8", 300)
            whole[2] = (T.uint64(2**62) + T.uint64(2**62) * T.uint64(2)) >> 60
            whole[3] = T.Cast("uint8", -1)
            whole[4] = T.int8(100) + T.int8(100)
            whole[5] = T.uint32(0) - T.uint32(1)
            real[0] = T.ceil(T.float32(8388608.5))
            real[1] = T.cast(T.float32(65510.0), "float16")
            real[2] = T.cast(T.float32(65520.0), "float16")
            real[3] = T.floor(T.float16(2047.7))
            real[4] = T.float32(16777216.0) + T.float32(1.0) - T.float32(16777216.0)

    whole, real = run(backend, program)
    assert_same(whole, [-(2**31), 44, 12, 255, -56, 2**32 - 1])
    assert_same(real, [8388608, 65504, float("inf"), 2048, 0])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_a_shift_wraps_at_its_own_width(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((67,), dtype), out: T.Tensor((67,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(67):
                out[i] = (x[i] << 4) >> 4

    x = (distinct(67, dtype=torch.int32) * 77).to(getattr(torch, dtype))
    assert_same(run(backend, program, x), (x << 4) >> 4)


@pytest.mark.parametrize("loop", [T.vectorized, T.unroll, T.serial, T.Pipelined])
def test_every_serial_loop_can_be_left(backend, loop):
    @T.prim_func
    def program(x: T.Tensor((8,), "float32"), out: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=1):
            for i in loop(8):
                if x[i] > 4:
                    T.loop_break()
                out[i] = x[i]

    assert_same(run(backend, program, torch.arange(8.0)), [0, 1, 2, 3, 4, *[SENTINEL] * 3])


@pytest.mark.parametrize("threads", [5, 48])
@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_a_warp_reduction_counts_the_lanes_that_exist(backend, threads, dtype):
    @T.prim_func
    def program(x: T.Tensor((threads,), dtype), sums: T.Tensor((threads,)), tops: T.Tensor((threads,))):
        with T.Kernel(1, threads=threads):
            tx = T.get_thread_binding()
            sums[tx] = T.warp_reduce_sum(x[tx])
            tops[tx] = T.warp_reduce_max(x[tx])

    x = small(threads) - 4
    sums, tops = run(backend, program, x.to(getattr(torch, dtype)))
    assert_same(sums, torch.cat([warp.sum().expand(len(warp)) for warp in x.split(32)]))
    assert_same(tops, torch.cat([warp.max().expand(len(warp)) for warp in x.split(32)]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_rare_functions_take_every_float(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((2, 33), dtype), out: T.Tensor((5, 33), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(33):
                out[0, i] = T.copysign(x[0, i], x[1, i])
                out[1, i] = T.fmod(x[0, i], x[1, i])
                out[2, i] = T.ieee_add(x[0, i], x[1, i])
                out[3, i] = T.ieee_fdiv(x[0, i], x[1, i])
                out[4, i] = T.atan2(x[0, i], x[1, i])

    a, b = x = (distinct(2, 33) + 0.5).to(getattr(torch, dtype))
    out = run(backend, program, x)
    assert_same(out[:4], torch.stack((a.copysign(b), a.fmod(b), a + b, a / b)))
    torch.testing.assert_close(out[4], a.atan2(b))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_a_reduction_may_end_in_a_float_without_infinity(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((4, 40), "float32"), out: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            tile, top = T.alloc_fragment((4, 40), dtype), T.alloc_fragment((4,), dtype)
            T.copy(x, tile)
            T.reduce_max(tile, top, dim=1)
            T.copy(top, out)

    x = small(4, 40) - torch.arange(4)[:, None] - 2
    assert_same(run(backend, program, x), x.amax(1))


def test_a_reducer_that_nothing_feeds_keeps_its_start(backend):
    @T.prim_func
    def program(out: T.Tensor((32,), "float32")):
        with T.Kernel(1):
            top = T.alloc_reducer((32,), "float32", op="max", replication="all")
            T.fill(top, 5)
            T.finalize_reducer(top)
            T.copy(top, out)

    assert_same(run(backend, program), torch.full((32,), 5))


@pytest.mark.parametrize(("columns", "batch"), [(48, 1), (8, 4)])
def test_a_reducer_counts_each_term_once(backend, columns, batch):
    @T.prim_func
    def program(x: T.Tensor((12, columns), "float32"), out: T.Tensor((12,), "float32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_fragment((12, columns), "float32")
            sums = T.alloc_reducer((12,), "float32", replication="all")
            T.copy(x, tile)
            T.clear(sums)
            for i, j in T.Parallel(12, columns):
                sums[i] += tile[i, j]
            T.finalize_reducer(sums, batch=batch)
            T.copy(sums, out)

    x = distinct(12, columns)
    assert_same(run(backend, program, x), x.sum(1))


def test_a_vote_over_a_row_sees_through_a_swizzle(backend):
    @T.prim_func
    def program(x: T.Tensor((16, 64), "float16"), out: T.Tensor((2, 16), "bool")):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 64), "float16")
            T.copy(x, tile)
            for i in T.Parallel(16):
                out[0, i] = T.all_of(tile[i, :])
                out[1, i] = T.any_of(tile[i, 8:24])

    x = torch.zeros(16, 64, dtype=torch.float16)
    x[::3], x[6, 63], x[4, 23], x[5, 24] = 1, 0, 2, 2
    assert_same(run(backend, program, x), torch.stack((x.all(1), x[:, 8:24].any(1))))


@pytest.mark.parametrize("shape", [(3, 11), (5, 7), (1, 17)], ids=str)
def test_persistent_workers_visit_every_tile_once(backend, shape):
    @T.prim_func
    def program(out: T.Tensor(shape, "int32")):
        with T.Kernel(4, threads=1) as worker:
            for row, column in T.Persistent(list(shape), 4, worker):
                T.atomic_add(out[row, column], 1)

    assert_same(run(backend, program), torch.full(shape, SENTINEL + 1))


@pytest.mark.parametrize("depth", [48, 80])
def test_a_pipelined_product_is_added_to_a_tensor_at_an_odd_column(backend, depth):
    @T.prim_func
    def program(a: T.Tensor((64, 2 * depth), "float16"), b: T.Tensor((2 * depth, 48), "float16"), out: Wide):
        with T.Kernel(1):
            left, right = T.alloc_shared((64, depth + 8), "float16"), T.alloc_shared((depth, 48), "float16")
            total, staged = T.alloc_fragment((64, 48), "float32"), T.alloc_shared((64, 48), "float32")
            T.clear(total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[0, k * depth], left[:, :depth])
                T.copy(b[k * depth, 0], right)
                T.gemm(left[:, :depth], right, total)
            T.copy(total, staged)
            T.atomic_add(out[:, 1:49], staged, use_tma=True)

    a, b = small(64, 2 * depth), small(2 * depth, 48)
    expected = torch.full((64, 64), float(SENTINEL))
    expected[:, 1:49] += a @ b
    assert_same(run(backend, program, a.half(), b.half()), expected)
