"""T.Pipelined gives what T.serial gives, at any depth and trip count."""

import pytest
import torch
from tile_programs import matmul, small_integers

import zellige
import zellige.language as T
from zellige.errors import ResourceError

TILE = 64
STEPS = 7


def run(gpu, program, *extra):
    """The program's result for a row and a column of tiles, and the product of each pair of tiles."""
    a = small_integers(TILE, STEPS * TILE, dtype="float16")
    b = small_integers(STEPS * TILE, TILE, dtype="float16")
    kernel = gpu.compile(program, out_idx=-1)
    got = kernel(*(x.to(gpu.device) if torch.is_tensor(x) else x for x in (a, b, *extra))).cpu()
    pairs = zip(a.float().split(TILE, dim=1), b.float().split(TILE), strict=True)
    return got, torch.stack([x @ y for x, y in pairs]), kernel.explain()


Row, Column = T.Tensor((TILE, STEPS * TILE), "float16"), T.Tensor((STEPS * TILE, TILE), "float16")
Square = T.Tensor((TILE, TILE), "float32")


@T.macro
def tiles():
    acc = T.alloc_fragment((TILE, TILE), "float32")
    T.clear(acc)
    return T.alloc_shared((TILE, TILE), "float16"), T.alloc_shared((TILE, TILE), "float16"), acc


@T.macro
def add_product(a, b, k, left, right, acc):
    T.copy(a[0, k * TILE], left)
    T.copy(b[k * TILE, 0], right)
    T.gemm(left, right, acc)


def test_trip_counts_loaded_at_run_time(gpu):
    ranges = [(0, 0), (3, 2), (0, 1), (2, 4), (1, 4), (0, 7)]

    @T.prim_func
    def program(a: Row, b: Column, bounds: T.Tensor((6, 2), "int32"), out: T.Tensor((6, TILE, TILE))):
        with T.Kernel(6) as block:
            left, right, acc = tiles()
            start, stop = bounds[block, 0], bounds[block, 1]
            for k in T.Pipelined(start, stop, num_stages=3):
                add_product(a, b, k, left, right, acc)
            T.copy(acc, out[block, :, :])

    got, products, notes = run(gpu, program, torch.tensor(ranges, dtype=torch.int32))
    assert torch.equal(got, torch.stack([products[start:stop].sum(0) for start, stop in ranges]))
    assert ("loaded by TMA" if gpu.is_hopper else "prefetched through 3 stages") in notes


@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("trips", [0, 1, 2, 7])
def test_constant_trip_counts(gpu, trips, stages):
    @T.prim_func
    def program(a: Row, b: Column, out: Square):
        with T.Kernel(1):
            left, right, acc = tiles()
            for k in T.Pipelined(trips, num_stages=stages):
                add_product(a, b, k, left, right, acc)
            T.copy(acc, out)

    got, products, _ = run(gpu, program)
    assert torch.equal(got, products[:trips].sum(0))


def test_a_pipeline_inside_while_and_a_second_one_on_the_same_tiles(gpu):
    @T.prim_func
    def program(a: Row, b: Column, out: Square):
        with T.Kernel(1):
            left, right, acc = tiles()
            count = T.alloc_var("int32")
            while count < 4:
                for k in T.Pipelined(count, num_stages=3):
                    add_product(a, b, k, left, right, acc)
                count += 1
            for k in T.Pipelined(5, 7, num_stages=2):
                add_product(a, b, k, left, right, acc)
            T.copy(acc, out)

    got, products, _ = run(gpu, program)
    assert torch.equal(got, sum(products[:count].sum(0) for count in range(4)) + products[5:].sum(0))


@pytest.mark.parametrize("way", ["if", "continue", "break"])
def test_trips_that_are_skipped(gpu, way):
    wanted = torch.tensor([1, 1, 0, 1, 0, 0, 1], dtype=torch.int32)

    @T.prim_func
    def program(a: Row, b: Column, mask: T.Tensor((STEPS,), "int32"), out: Square):
        with T.Kernel(1):
            left, right, acc = tiles()
            for k in T.Pipelined(STEPS, num_stages=2):
                if way == "continue" and mask[k] == 0:
                    continue
                if way == "break" and mask[k] == 0:
                    break
                if way != "if" or mask[k] != 0:
                    add_product(a, b, k, left, right, acc)
            T.copy(acc, out)

    got, products, _ = run(gpu, program, wanted)
    assert torch.equal(got, (products[:2] if way == "break" else products[wanted.bool()]).sum(0))


@pytest.mark.parametrize("carrier", ["variable", "shared", "global"])
def test_a_copy_index_carried_between_trips(gpu, carrier):
    @T.prim_func
    def program(a: Row, b: Column, cell: T.Tensor((1,), "int32"), out: Square):
        with T.Kernel(1):
            left, right, acc = tiles()
            homes = {"variable": T.alloc_local((1,), "int32"), "shared": T.alloc_shared((1,), "int32")}
            at = homes.get(carrier, cell)
            at[0] = 1
            for _ in T.Pipelined(4, num_stages=3):
                add_product(a, b, at[0], left, right, acc)
                at[0] = at[0] * 3 % STEPS
            T.copy(acc, out)

    got, products, _ = run(gpu, program, torch.zeros(1, dtype=torch.int32))
    assert torch.equal(got, products[[1, 3, 2, 6]].sum(0))


def test_a_trip_reads_what_the_last_one_wrote(gpu):
    @T.prim_func
    def program(rows: T.Tensor((6, 256), "float32")):
        with T.Kernel(1):
            row = T.alloc_shared((256,), "float32")
            for k in T.Pipelined(5, num_stages=3):
                T.copy(rows[k, :], row)
                for i in T.Parallel(256):
                    rows[k + 1, i] = row[255 - i] + 1

    rows = small_integers(6, 256).to(gpu.device)
    first = rows[0].clone()
    gpu.compile(program)(rows)
    assert torch.equal(rows[5], first.flip(0) + 5)


def test_an_output_that_is_also_the_prefetched_input(gpu):
    @T.prim_func
    def program(source: T.Tensor((6, 256), "float32"), target: T.Tensor((6, 256), "float32")):
        with T.Kernel(1):
            row = T.alloc_shared((256,), "float32")
            for k in T.Pipelined(5, num_stages=3):
                T.copy(source[k, :], row)
                for i in T.Parallel(256):
                    target[k + 1, i] = row[255 - i] + 1

    rows = small_integers(6, 256).to(gpu.device)
    first, kernel = rows[0].clone(), gpu.compile(program)
    kernel(rows, rows)
    assert torch.equal(rows[5], first.flip(0) + 5)
    assert "prefetched through 4 stages" in kernel.explain()


def test_a_staged_tile_used_after_the_loop(gpu):
    @T.prim_func
    def program(a: Row, b: Column, out: Square):
        with T.Kernel(1):
            left, right, acc = tiles()
            for k in T.Pipelined(5, num_stages=3):
                add_product(a, b, k, left, right, acc)
            T.gemm(left, right, acc)
            T.copy(acc, out)

    got, products, _ = run(gpu, program)
    assert torch.equal(got, products[:5].sum(0) + products[4])


def test_a_tile_that_the_block_changes_before_the_gemm(gpu):
    @T.prim_func
    def program(a: Row, b: Column, out: Square):
        with T.Kernel(1):
            left, right, acc = tiles()
            doubled = T.alloc_shared((TILE, TILE), "float16")
            for k in T.Pipelined(STEPS, num_stages=2):
                T.copy(a[0, k * TILE], left)
                T.copy(b[k * TILE, 0], right)
                for i, j in T.Parallel(TILE, TILE):
                    doubled[i, j] = right[i, j] * 2
                for i, j in T.Parallel(TILE, TILE):
                    left[i, j] = -left[i, j]
                T.gemm(left, doubled, acc)
            T.copy(acc, out)

    got, products, _ = run(gpu, program)
    assert torch.equal(got, -2 * products.sum(0))


@pytest.mark.parametrize("k", [96, 100, 97])
def test_dynamic_sizes_whose_rows_may_be_unaligned(gpu, k):
    sizes = T.dynamic("m"), T.dynamic("n"), T.dynamic("k")
    kernel = gpu.compile(matmul(sizes, (64, 64, 32), out="shared"), out_idx=-1)
    a, b = small_integers(200, k, dtype="bfloat16"), small_integers(k, k + 40, dtype="bfloat16")
    assert torch.equal(kernel(a.to(gpu.device), b.to(gpu.device)).cpu(), a.float() @ b.float())


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_too_much_shared_memory_is_refused_with_the_figures(arch):
    with pytest.raises(ResourceError) as caught:
        zellige.compile(matmul((512, 512, 4096), (128, 256, 128), threads=256), target=f"cuda:{arch}")
    text = str(caught.value)
    assert "needs 294,9" in text
    assert ("101,376" if arch == "sm_89" else "232,448") in text
    assert "b_tile: 196,608 bytes" in text
    assert "tile_programs.py" in text


@pytest.mark.parametrize("kind", ["pipelined", "serial"])
@pytest.mark.parametrize("target", ["own row", "next row", "own row, first"])
def test_a_tensor_that_the_loop_writes_is_read_ahead_only_where_no_write_precedes(backend, kind, target):
    shift, is_first = target == "next row", "first" in target

    @T.prim_func
    def program(x: T.Tensor((7, 512)), out: T.Tensor((6, 512))):
        with T.Kernel(1):
            tile = T.alloc_shared(512, "float32") if kind == "pipelined" else T.alloc_fragment(512, "float32")
            for k in T.Pipelined(6, num_stages=2) if kind == "pipelined" else T.serial(6):
                if is_first:
                    T.fill(x[k, :], 3)
                T.copy(x[k, :], tile)
                for i in T.Parallel(512):
                    x[k + shift, i] = tile[i] + 1
                    out[k, i] = x[k, i]

    x = torch.arange(7 * 512.0).view(7, 512)
    want, out = x.clone(), torch.zeros(6, 512)
    for k in range(6):
        want[k + shift] = (3 if is_first else want[k]) + 1
        out[k] = want[k]
    kernel, x = backend.compile(program, out_idx=-1), x.to(backend.device)
    assert torch.equal(kernel(x).cpu(), out) and torch.equal(x.cpu(), want)
    code = zellige.compile(program).get_kernel_source(target="simulator:sm_90a")
    assert ("cp_async" in code or "batch" in code) == (target == "own row")


def test_a_thread_s_own_asynchronous_copy_stays_asynchronous(backend):
    @T.prim_func
    def program(x: T.Tensor((512,)), out: T.Tensor((512,))):
        with T.Kernel(1):
            tile, at = T.alloc_shared(512, "float32"), T.get_thread_binding() * 4
            T.ptx_cp_async(tile[at], x[at], 4, at < 500)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            for i in T.Parallel(512):
                out[i] = tile[511 - i]

    x = torch.arange(512.0)
    assert torch.equal(
        backend.compile(program, out_idx=-1)(x.to(backend.device)).cpu(), (x * (x < 500)).flip(0)
    )
    assert "cp_async" in zellige.compile(program).get_kernel_source(target="simulator:sm_90a")
