"""Loops that a thread runs by itself keep wide accesses, packed arithmetic and shuffles."""

import pytest
import torch
from tile_programs import small_integers

import zellige
import zellige.language as T


def run(backend, program, *inputs):
    return backend.compile(program, out_idx=-1)(*(x.to(backend.device) for x in inputs)).cpu()


def notes(program):
    return str(zellige.compile(program).explain(target="simulator:sm_90a"))


def source(program):
    return zellige.compile(program).get_kernel_source(target="cuda:sm_90a")


@pytest.mark.parametrize("in_parallel", [True, False])
def test_four_atomic_additions_are_one_instruction(backend, in_parallel):
    @T.prim_func
    def program(x: T.Tensor((16, 32)), rows: T.Tensor((16,), "int32"), out: T.Tensor((4, 32))):
        with T.Kernel(1):
            T.clear(out)
            if in_parallel:
                for i, j in T.Parallel(16, 8):
                    T.atomic_addx4(out[rows[i], j * 4], x[i, j * 4])
            else:
                i, j = T.get_thread_binding() // 8, T.get_thread_binding() % 8
                T.atomic_addx4(out[rows[i], j * 4], x[i, j * 4])

    x, rows = small_integers(16, 32, dtype=torch.float32), torch.arange(16).int() * 7 % 5
    assert torch.equal(run(backend, program, x, rows), torch.zeros(5, 32).index_add(0, rows, x)[:4])
    assert "out is added to 16 bytes at a time" in notes(program)


def test_lanes_that_depend_on_each_other_keep_their_order(backend):
    @T.prim_func
    def program(x: T.Tensor((128, 8)), out: T.Tensor((128, 8))):
        with T.Kernel(1):
            T.copy(x, out)
            for i in T.Parallel(128):
                first = out[i, 0]
                for lane in T.vectorized(8):
                    out[i, lane] += first

    x = small_integers(128, 8, dtype=torch.float32)
    assert torch.equal(run(backend, program, x), x + x[:, :1])


def test_an_operand_that_threads_fill_gets_wide_stores_and_one_fence(backend):
    Half = T.Tensor((64, 64), "float16")

    @T.prim_func
    def program(a: Half, out: T.Tensor((64, 64))):
        with T.Kernel(1):
            tile, own = T.alloc_shared((64, 64), "float16"), T.alloc_local(8, "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            for part in T.serial(4):
                at = (part * 128 + T.get_thread_binding()) * 8
                for v in T.vectorized(8):
                    own[v] = a[at // 64, at % 64 + v]
                for v in T.vectorized(8):
                    own[v] *= 2
                for v in T.vectorized(8):
                    tile[at // 64, at % 64 + v] = own[v]
            T.gemm(tile, tile, acc, clear_accum=True)
            T.copy(acc, out)

    a = small_integers(64, 64, dtype=torch.float16)
    assert torch.equal(run(backend, program, a), 4 * a.float() @ a.float())
    assert "tile is written 16 bytes at a time" in notes(program)
    assert "fma.rn.f16x2" in source(program) and '\n  asm volatile("fence.proxy' in source(program)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_single_16_bit_values_need_no_conversion(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((3, 1024), dtype), out: T.Tensor((1024,), dtype)):
        with T.Kernel(1, threads=1024):
            i = T.get_thread_binding()
            out[i] = (x[0, i] * x[1, i] - x[2, i]) * 3 + x[2, 1023 - i]

    bits = torch.randint(-(2**15), 2**15, (3, 1024), generator=torch.Generator().manual_seed(1))
    x = bits.short().view(T.dtype(dtype).as_torch())
    x[:, :8], x[:, -8:], x[1, :4] = 0.0, -0.0, -0.0
    got, want = run(backend, program, x), (x[0] * x[1] - x[2]) * 3 + x[2].flip(0)
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(got.view(torch.int16)[~want.isnan()], want.view(torch.int16)[~want.isnan()])
    assert "cvt" not in source(program).replace("__cvta", "")


@pytest.mark.parametrize("width, axes", [(32, 1), (8, 1), (96, 1), (24, 1), (16, 2), (3, 1)])
def test_an_allreduce_within_warps_shuffles(backend, width, axes):
    @T.prim_func
    def program(a: T.Tensor((4, width)), out: T.Tensor((4, width))):
        with T.Kernel(1, threads=(width, 4)):
            (x, y, _), total = T.get_thread_bindings(), T.alloc_local(1, "float32")
            with T.attr(T.comm_reducer(lambda p, q: p + q, [0.0]), "reduce_scope", 0):
                T.tvm_thread_allreduce(1, a[y, x], True, total[0], *(x, y)[:axes])
            out[y, x] = total[0]

    a = torch.arange(4.0 * width).view(4, width)
    assert torch.equal(run(backend, program, a), a.sum((1, 0)[:axes], keepdim=True).expand_as(a))
    assert ("__syncthreads" in source(program)) == (axes > 1 or 32 % width > 0)


def test_a_fragment_that_a_serial_loop_steps_through_stays_in_registers(backend):
    @T.prim_func
    def program(x: T.Tensor((4, 512), "float16"), out: T.Tensor((512,))):
        with T.Kernel(1):
            rows, total = T.alloc_fragment((4, 512), "float32"), T.alloc_fragment(512, "float32")
            T.copy(x, rows)
            T.clear(total)
            for row in T.serial(4):
                for j in T.Parallel(512):
                    total[j] += rows[row, j] * row
            T.copy(total, out)

    x = small_integers(4, 512, dtype=torch.float16)
    assert torch.equal(run(backend, program, x), torch.arange(4.0) @ x.float())
    assert "x is read 8 bytes at a time" in notes(program) and "__shared__" not in source(program)
