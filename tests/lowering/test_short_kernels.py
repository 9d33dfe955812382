"""A kernel of a few microseconds should wait for memory once, and pass few barriers."""

import pytest
import torch
from tile_programs import small_integers

import zellige
import zellige.language as T


def run(backend, program, *inputs):
    return backend.compile(program, out_idx=-1)(*(x.to(backend.device) for x in inputs)).cpu()


def source(program):
    return zellige.compile(program).get_kernel_source(target="cuda:sm_90a")


def scaled_by_total(overwrites):
    @T.prim_func
    def program(x: T.Tensor((2, 100)), w: T.Tensor((2, 100)), out: T.Tensor((2, 100))):
        with T.Kernel(2) as row:
            values, total = T.alloc_fragment((100,), T.float32), T.alloc_fragment((1,), T.float32)
            T.copy(x[row, :], values)
            T.reduce_sum(values, total)
            if overwrites:
                T.copy(values, w[row, :])
            for i in T.Parallel(100):
                out[row, i] = w[row, 99 - i] * total[0]

    return program


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_load_passes_a_barrier_but_no_store_to_its_tensor(backend, overwrites):
    x, w = small_integers(2, 2, 100, dtype=torch.float32)
    expected = (x if overwrites else w).flip(1) * x.sum(1, keepdim=True)
    assert torch.equal(run(backend, scaled_by_total(overwrites), x, w), expected)
    assert ("(*(w + " in source(scaled_by_total(overwrites)).partition("__syncthreads")[2]) == overwrites


def test_a_load_passes_no_store_to_an_argument_that_shares_its_memory(backend):
    @T.prim_func
    def program(a: T.Tensor((128,)), b: T.Tensor((128,)), out: T.Tensor((128,))):
        with T.Kernel(1):
            T.fill(a, 3)
            for i in T.Parallel(128):
                out[i] = b[127 - i]

    both = torch.zeros(128, device=backend.device)
    assert backend.compile(program, out_idx=-1)(both, both).eq(3).all()


@pytest.mark.parametrize("between", ["atomic", "assertion", "return"])
def test_a_load_passes_no_barrier_that_orders_an_earlier_write(backend, between):
    @T.prim_func
    def program(x: T.Tensor((256,)), n: T.int32, out: T.Tensor((128,))):
        with T.Kernel(1):
            T.fill(tile := T.alloc_fragment((128,), T.float32), 1)
            if between == "atomic":
                T.atomic_add(x[n], tile)
            else:
                T.copy(tile, x[n])
            if between == "assertion":
                T.device_assert(n > 0)
            if between == "return" and n > 5:
                T.thread_return()
            T.copy(x[128], tile)
            for i in T.Parallel(128):
                x[i] = x[i + 128]
            T.copy(tile, out)

    found = backend.compile(program, out_idx=-1)(torch.zeros(256, device=backend.device), 3)
    assert found.tolist() == [1] * 3 + [0] * 125


def test_a_load_waits_for_a_flag():
    @T.prim_func
    def program(flag: T.Tensor((1,), "int32"), x: T.Tensor((128,)), out: T.Tensor((128,))):
        with T.Kernel(1):
            while T.atomic_load(flag[0], memory_order="acquire") == 0:
                pass
            T.sync_threads()
            out[0] = 0
            T.copy(x, out)

    before = source(program).partition("griddepcontrol.wait")[2].partition("while")
    assert "(x + " not in before[0] + before[2].partition("__syncthreads")[0]


@pytest.mark.parametrize("target", ["another tensor", "an alias", "its tensor"])
@pytest.mark.parametrize("trips", [1, 4])
def test_a_load_passes_only_atomics_that_cannot_change_it(backend, target, trips):
    @T.prim_func
    def program(x: T.Tensor((5, 128)), y: T.Tensor((5, 128)), out: T.Tensor((4, 128))):
        with T.Kernel(1):
            for k in T.unroll(trips):
                for i in T.Parallel(128):
                    T.atomic_add((x if target == "its tensor" else y)[k + 1, i], 1)
                    out[k, i] = x[k, i]
            for i in T.Parallel(128):
                out[3, i] += x[1, 127 - i]

    x, other, out = (torch.zeros(rows, 128, device=backend.device) for rows in (5, 5, 4))
    backend.compile(program)(x, x if target == "an alias" else other, out)
    expected = torch.tensor([0, 1, 1, 2] if trips > 1 else [0, 0, 0, 1]) * (target != "another tensor")
    assert torch.equal(out.cpu(), expected.float()[:, None].expand(4, 128))


def test_a_pipeline_starts_no_load_before_the_programs_own_barrier(backend):
    @T.prim_func
    def program(x: T.Tensor((4, 512)), out: T.Tensor((4, 512))):
        with T.Kernel(1):
            tile = T.alloc_shared((512,), T.float32)
            for k, i in T.Parallel(4, 512):
                x[3 - k, 511 - i] = i
            for k in T.Pipelined(4, num_stages=2):
                T.sync_threads()
                T.copy(x[k, :], tile)
                T.sync_threads()
                T.copy(tile, out[k, :])

    kernel = backend.compile(program, out_idx=-1, pass_configs={"tl.disable_thread_storage_sync": True})
    found = kernel(torch.zeros(4, 512, device=backend.device)).cpu()
    assert torch.equal(found, torch.arange(512.0).flip(0).expand(4, 512))


@pytest.mark.parametrize("waits", [False, True])
def test_a_load_passes_no_barrier_at_which_other_warps_report_a_flag(waits):
    @T.prim_func
    def program(flag: T.Tensor((1,), "int32"), x: T.Tensor((64,)), out: T.Tensor((64,))):
        with T.Kernel(1, threads=64):
            ones = T.alloc_shared((64,), T.float32)
            if T.get_thread_binding() < 32:
                T.fill(ones, 1)
                if waits and T.get_thread_binding() == 0:
                    while T.atomic_load(flag[0], memory_order="acquire") == 0:
                        pass
            if T.get_thread_binding() >= 32:
                for i in T.Parallel(64):
                    out[i] = x[i] + ones[i]

    assert "side by side" in str(zellige.compile(program).explain(target="cuda:sm_90a"))
    assert ("(x + " in source(program).rpartition("barrier.sync")[2]) == waits


@pytest.mark.parametrize("way", ["sliced", "tensor changes", "tile changes"])
def test_slices_of_a_loaded_tile_are_read_from_its_tensor(backend, way):
    @T.prim_func
    def program(x: T.Tensor((40, 24), "float16"), out: T.Tensor((40, 4))):
        with T.Kernel(2) as block:
            T.copy(x[block * 32, 0], tile := T.alloc_fragment((32, 24), T.float32))
            if way != "sliced":
                T.fill(tile[:, 20:] if way == "tile changes" else x[block * 32 : block * 32 + 32, :], 0)
            for i, j in T.Parallel(32, 4):
                out[block * 32 + i, j] = tile[i, j] * tile[i, j + 4] + tile[i, j + 20]

    x = small_integers(40, 24, dtype=torch.float16)
    expected = x[:, :4].float() * x[:, 4:8] + x[:, 20:] * (way != "tile changes")
    assert torch.equal(run(backend, program, x), expected)
    assert ("__shared__" in source(program)) == (way != "sliced")


def test_the_terms_of_a_short_sum_are_loaded_first(backend):
    @T.prim_func
    def program(scales: T.Tensor((2,)), x: T.Tensor((5, 2, 24)), out: T.Tensor((2, 24))):
        with T.Kernel(2, threads=32) as row:
            scale, total = T.rsqrt(scales[row]), T.alloc_fragment((24,), T.float32)
            for j in T.Parallel(24):
                total[j] = 0
                for part in T.serial(5):
                    total[j] += x[part, row, j]
                out[row, j] = total[j] * scale

    x = small_integers(5, 2, 24, dtype=torch.float32)
    torch.testing.assert_close(run(backend, program, torch.full((2,), 4.0), x), x.sum(0) / 2)
    assert "(x + " not in source(program).partition("rsqrtf")[2]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("rows", "bins"), [(8, 64), (8, 4)])
def test_updates_of_a_fragment_need_no_atomics_where_one_thread_makes_them(backend, dtype, rows, bins):
    lanes = 16 // T.dtype(dtype).bytes

    @T.prim_func
    def program(x: T.Tensor((rows, bins * lanes), dtype), out: T.Tensor((bins,), dtype)):
        with T.Kernel(1, threads=64):
            T.fill(most := T.alloc_fragment((bins,), dtype), 1)
            for i, j in T.Parallel(rows, bins * lanes):
                most[j // lanes] = T.max(most[j // lanes], T.abs(x[i, j]))
            T.copy(most, out)

    x = torch.randn(rows, bins * lanes).to(getattr(torch, dtype))
    x[0, 0] = torch.nan
    expected = x.nan_to_num().abs().view(rows, bins, lanes).amax((0, 2)).clamp(min=1)
    assert torch.equal(run(backend, program, x), expected)
    assert ("atomic" in source(program)) == (bins == 4)


@pytest.mark.parametrize(("blocks", "is_alone"), [(100, True), (100_000, False)])
def test_a_small_grid_spends_spare_memory_and_registers_on_loads(blocks, is_alone):
    @T.prim_func
    def program(x: T.Tensor((blocks, 8, 512)), out: T.Tensor((blocks, 8, 512))):
        with T.Kernel(blocks) as block:
            tile = T.alloc_shared((512,), T.float32)
            for row in T.Pipelined(8, num_stages=2):
                T.copy(x[block, row, :], tile)
                for i in T.Parallel(512):
                    out[block, row, i] = tile[511 - i]

    assert f"cp.async.wait_group {3 if is_alone else 1}" in source(program)
    assert ("__launch_bounds__(128, 1)" in source(program)) == is_alone


def test_only_the_first_block_prefetches_what_all_of_them_read():
    @T.prim_func
    def program(x: T.Tensor((8, 512)), w: T.Tensor((512,)), out: T.Tensor((8, 512))):
        with T.Kernel(8) as row:
            for i in T.Parallel(512):
                out[row, i] = x[row, i] * w[i]

    by_all, _, by_first = source(program).partition("griddepcontrol.wait")[0].partition("if (row == 0)")
    assert "(x + " in by_all and "(w + " in by_first and "(w + " not in by_all


@pytest.mark.parametrize("between", ["nothing", "tile changes", "tensor changes", "alias changes", "atomic"])
def test_a_chunk_is_loaded_again_only_if_that_may_give_other_values(backend, between):
    @T.prim_func
    def program(x: T.Tensor((512,)), y: T.Tensor((512,)), out: T.Tensor((2, 512))):
        with T.Kernel(1):
            tile = T.alloc_fragment((512,), T.float32)
            for k in T.Pipelined(1):
                T.copy(x[k * 512], tile)
                T.copy(tile, out[0, :])
            if between == "atomic":
                T.atomic_add(x, tile)
            elif between != "nothing":
                T.fill({"tile": tile, "tensor": x, "alias": y}[between.split()[0]], 2)
            T.copy(x[0], tile)
            T.copy(tile, out[1, :])

    x = torch.ones(512, device=backend.device)
    found = backend.compile(program, out_idx=-1)(x, x if between == "alias changes" else x.clone())
    assert found.tolist() == [[1] * 512, [1 if between in ("nothing", "tile changes") else 2] * 512]
    loads = source(program).count("*(uint4*)(x + ")
    assert loads == (1 if between in ("nothing", "alias changes") else 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_extremes_of_16_bit_floats_are_taken_in_pairs(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((3, 1024), dtype), out: T.Tensor((1024,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                out[i] = T.min(T.max(T.abs(x[0, i]), x[1, i]), x[2, i])

    kind = getattr(torch, dtype)
    values = torch.tensor(
        [torch.nan, -torch.inf, -2, -torch.finfo(kind).tiny / 4, 0, 1, torch.inf], dtype=kind
    )
    x = torch.cartesian_prod(values, values, values).repeat(3, 1)[:1024].T.contiguous()
    expected = torch.fmin(torch.fmax(x[0].abs(), x[1]), x[2])
    torch.testing.assert_close(run(backend, program, x), expected, rtol=0, atol=0, equal_nan=True)
    assert "fmaxf" not in source(program)


def test_a_pipeline_without_gemms_also_prefetches_short_fragments(backend):
    @T.prim_func
    def program(a: T.Tensor((16, 320), "float16"), x: T.Tensor((320,), "float16"), out: T.Tensor((16,))):
        with T.Kernel(1):
            tile, part = T.alloc_shared((16, 64), T.float16), T.alloc_fragment((64,), T.float16)
            T.clear(terms := T.alloc_fragment((16, 64), T.float32))
            for k in T.Pipelined(5, num_stages=2):
                T.copy(a[0, k * 64], tile)
                T.copy(x[k * 64], part)
                for i, j in T.Parallel(16, 64):
                    terms[i, j] += tile[i, j] * part[j]
            T.reduce_sum(terms, total := T.alloc_fragment((16,), T.float32), dim=1)
            T.copy(total, out)

    a, x = small_integers(16, 320, dtype=torch.float16), small_integers(320, dtype=torch.float16)
    assert torch.equal(run(backend, program, a, x), a.float() @ x.float())
    assert all("cp.async" in line for line in source(program).splitlines() if "(x + " in line)


def test_a_gemm_is_not_kept_waiting_for_the_loads_of_the_next_trip(backend):
    @T.prim_func
    def program(a: T.Tensor((64, 192), "float16"), b: T.Tensor((64, 192), "int8"), out: T.Tensor((64, 64))):
        with T.Kernel(1):
            left, right = (T.alloc_shared((64, 64), T.float16) for _ in "ab")
            packed = T.alloc_shared((64, 64), T.int8)
            T.clear(total := T.alloc_fragment((64, 64), T.float32))
            for k in T.Pipelined(3, num_stages=2):
                T.copy(a[0, k * 64], left)
                T.copy(b[0, k * 64], packed)
                T.copy(packed, right)
                T.gemm(left, right, total, transpose_B=True)
            T.copy(total, out)

    a, b = small_integers(64, 192, dtype=torch.float16), small_integers(64, 192, dtype=torch.int8)
    plain = {"pass_configs": {"tl.disable_warp_specialized": True}}
    found = backend.compile(program, out_idx=-1, **plain)(a.to(backend.device), b.to(backend.device))
    assert torch.equal(found.cpu(), a.float() @ b.float().T)
    trip = (
        zellige.compile(program, **plain).get_kernel_source(target="cuda:sm_90a").partition("wait_group")[2]
    )
    assert trip.index("st.shared") < trip.index("cp.async.cg") < trip.index("wgmma.mma_async")
