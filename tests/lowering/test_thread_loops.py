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
    unfused = backend.compile(program, out_idx=-1, compile_flags=["--fmad=false"])
    got, want = unfused(x.to(backend.device)).cpu(), (x[0] * x[1] - x[2]) * 3 + x[2].flip(0)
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


@pytest.mark.parametrize("gap", [4, 3])
def test_a_short_loop_may_write_two_runs_of_one_tensor(backend, gap):
    @T.prim_func
    def program(x: T.Tensor((128, 4)), out: T.Tensor((128, 8))):
        with T.Kernel(1):
            T.clear(out)
            row = T.get_thread_binding()
            for j in T.vectorized(4):
                T.assume(row < 128)
                out[row, j] = x[row, j]
                out[row, gap + j] = -x[row, j]

    x, want = small_integers(128, 4), torch.zeros(128, 8)
    for j in range(4):
        want[:, j], want[:, gap + j] = x[:, j], -x[:, j]
    assert torch.equal(run(backend, program, x), want)
    assert ("x is read 16 bytes at a time" in notes(program)) == (gap == 4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_a_thread_combines_its_updates_of_one_element(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((24, 64), dtype), out: T.Tensor((2, 3), dtype)):
        with T.Kernel(1):
            T.fill(out, -5)
            for i, j in T.Parallel(24, 64):
                if i != 9:
                    T.atomic_add(out[0, i // 8], x[i, j])
                    T.atomic_max(out[1, i // 8], x[i, j] - 3)

    x = small_integers(24, 64, dtype=dtype)
    counted = x.index_fill(0, torch.tensor(9), 0).view(3, -1)
    want = torch.stack([counted.sum(1) - 5, counted.amax(1) - 3]).to(x.dtype)
    assert torch.equal(run(backend, program, x), want) and "total" in source(program)


@pytest.mark.parametrize("is_read_each_trip", [False, True])
def test_a_reducer_crosses_threads_only_when_it_is_read(backend, is_read_each_trip):
    @T.prim_func
    def program(x: T.Tensor((5, 2, 256)), out: T.Tensor((5, 2))):
        with T.Kernel(1):
            sums = T.alloc_reducer(2, "float32")
            T.clear(out)
            T.reducer_init(sums, 1)
            for step in T.Pipelined(5):
                if step == 4:
                    break
                for row in T.serial(2):
                    for j in T.Parallel(256):
                        T.reducer_update(sums[row], x[step, row, j])
                if is_read_each_trip:
                    T.finalize_reducer(sums, out[step, :])
            T.finalize_reducer(sums, out[4, :])

    x = small_integers(5, 2, 256)
    totals = x[:4].sum(2).cumsum(0) + 1
    assert torch.equal(run(backend, program, x), torch.cat([totals * is_read_each_trip, totals[3:]]))
    in_loop = source(program).partition("for (int step")[2].partition("\n  }\n")[0]
    assert ("shfl" in in_loop) == is_read_each_trip


def test_each_warpgroup_may_pick_its_named_barrier(backend):
    @T.prim_func
    def program(x: T.Tensor((256,)), out: T.Tensor((256,))):
        with T.Kernel(1, threads=256):
            tile, i = T.alloc_shared(256, "float32"), T.get_thread_binding()
            tile[i] = x[i]
            T.sync_threads(i // 128 + 1, 128)
            out[i] = tile[i ^ 127]

    x = torch.arange(256.0)
    assert torch.equal(run(backend, program, x), x.view(2, 128).flip(1).flatten())


@pytest.mark.parametrize(("rows", "in_flight"), [(19, 19), (43, 8)])
def test_a_loop_that_only_reads_keeps_several_trips_in_flight(backend, rows, in_flight):
    @T.prim_func
    def program(x: T.Tensor((rows, 128, 2), "float16"), out: T.Tensor((128,), "float16")):
        with T.Kernel(1):
            i, pair, total = T.get_thread_binding(), T.alloc_local(2, "float16"), T.alloc_var("float16")
            for row in T.serial(rows):
                T.copy(x[row, i, :], pair)
                total += pair[0] * pair[1]
            out[i] = total

    x = small_integers(rows, 128, 2, dtype="float16")
    assert torch.equal(run(backend, program, x), x.prod(2).sum(0))
    assert f"#pragma unroll {in_flight}" in source(program) and "(128, 1)" in source(program)


def test_a_long_run_of_random_draws_is_not_unrolled(backend):
    @T.prim_func
    def program(out: T.Tensor((128,))):
        with T.Kernel(1, threads=1):
            for i in T.Parallel(128):
                out[i] = T.random_uniform(7, i)

    want = zellige.compile(program, out_idx=-1, target="interpreter")()
    assert torch.equal(run(backend, program), want) and "chunk < 8" in source(program)


@pytest.mark.parametrize("spelling", ["plain", "rounded", "--fmad=false"])
def test_a_product_of_halves_fuses_with_a_sum_only_where_it_may(backend, spelling):
    @T.prim_func
    def program(a: T.Tensor((2,), "float16"), out: T.Tensor((1,), "float16")):
        with T.Kernel(1, threads=1):
            wide = T.float32(a[0]) * T.float32(a[0])
            out[0] = (T.float16(wide) if spelling == "rounded" else a[0] * a[0]) + a[1]

    flags = [spelling] * spelling.startswith("-")
    a = torch.tensor([1 + 2**-10, -1 - 2**-9], dtype=torch.float16, device=backend.device)
    fuses = spelling == "plain" and backend.name in ("cuda", "simulator")
    assert backend.compile(program, out_idx=-1, compile_flags=flags)(a).item() == 2**-20 * fuses


@pytest.mark.parametrize("reads", ["own", "mirrored", "one for each warp"])
def test_a_fragment_stays_in_registers_if_each_thread_touches_its_own_element(backend, reads):
    @T.prim_func
    def program(x: T.Tensor((4, 32), "int32"), out: T.Tensor((128,), "int32")):
        with T.Kernel(1):
            i, tile, sums = (
                T.get_thread_binding(),
                T.alloc_fragment((4, 32), "int32"),
                T.alloc_fragment(4, "int32"),
            )
            tile[i // 32, i % 32] = x[i // 32, i % 32] + 1
            T.reduce_sum(tile, sums, dim=1)
            place = 127 - i if reads == "mirrored" else i
            value = sums[i // 32] if "warp" in reads else tile[place // 32, place % 32] - 1
            out[i] = 0
            out[value % 128] = 1 + value

    x = torch.randperm(128, generator=torch.Generator().manual_seed(0)).int().view(4, 32)
    values = (x + 1).sum(1).int() if "warp" in reads else x.flatten()
    assert torch.equal(
        run(backend, program, x), torch.zeros(128).int().index_put((values % 128,), 1 + values)
    )
    assert ("__shared__" in source(program)) == (reads == "mirrored")
