"""Plain spellings of paged caches, quantised weights and ragged results keep the fast instructions."""

import re
import warnings

import pytest
import torch
from tile_programs import matmul, small_integers

import zellige
import zellige.language as T
from zellige.errors import ZelligeWarning

HOPPER = "cuda:sm_90a"
Half = T.Tensor((64, 64), "float16")


def run(backend, program, *inputs, **keywords):
    kernel = backend.compile(program, **{"out_idx": -1, **keywords})
    return kernel(*(x.to(backend.device) for x in inputs))


def notes(program, target="simulator:sm_90a"):
    return str(zellige.compile(program).explain(target=target))


def source(program):
    return zellige.compile(program).get_kernel_source(target=HOPPER)


def paged(spelling, page, dtype="float16"):
    count = 64 // page

    @T.prim_func
    def program(
        q: Half,
        cache: T.Tensor((3 * count, page, 64), dtype),
        table: T.Tensor((4 * count,), "int32"),
        out: T.Tensor((64, 64)),
    ):
        with T.Kernel(1):
            queries, keys = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(q, queries)
            T.clear(acc)
            entries = T.alloc_shared(table.shape, "int32") if "copied" in spelling else table
            if "copied" in spelling:
                T.copy(table, entries)
            for step in T.Pipelined(4, num_stages=2):
                if "gather" in spelling:
                    for i, d in T.Parallel(64, 64):
                        position = step * 64 + i
                        keys[i, d] = cache[entries[position // page], position % page, d]
                else:
                    for p in T.serial(count) if "loop" in spelling else list(range(count)):
                        entry = entries[step * count + p]
                        T.copy(cache[entry, :, :], keys[p * page : (p + 1) * page, :])
                T.gemm(queries, keys, acc, transpose_B=True)
            T.copy(acc, out)

    return program


PAGED = [
    ("loop", 16, "float16"),
    ("list", 32, "float16"),
    ("gather", 8, "float16"),
    ("loop, copied table", 16, "float16"),
    ("gather, copied table", 4, "float16"),
    ("loop", 1, "float16"),
    ("list", 64, "float8_e4m3fn"),
    ("gather", 2, "float8_e4m3fn"),
]


@pytest.mark.parametrize(("spelling", "page", "dtype"), PAGED)
def test_a_tile_is_filled_from_pages(backend, spelling, page, dtype):
    pages = 3 * 64 // page
    q, cache = small_integers(64, 64, dtype="float16"), small_integers(pages, page, 64, dtype=dtype)
    table = torch.arange(4 * 64 // page, dtype=torch.int32) * 5 % (pages + 1)  # One is out of range.
    keys = torch.cat([cache.float(), torch.zeros(1, page, 64)])[table].view(4, 64, 64).sum(0)
    got = run(backend, paged(spelling, page, dtype), q, cache, table)
    assert torch.equal(got.cpu(), q.float() @ keys.T)


@pytest.mark.parametrize(("spelling", "page", "dtype"), PAGED)
def test_pages_are_loaded_ahead(spelling, page, dtype):
    program, tile = paged(spelling, page, dtype), "keys" if dtype == "float16" else "cache"
    by_threads = f"{tile} is filled asynchronously, 16 bytes"
    assert (f"{tile}: loaded by TMA" if page >= 8 else by_threads) in notes(program)
    assert by_threads in notes(program, "simulator:sm_80")


def test_a_corner_that_a_branch_or_a_variable_chooses_is_loaded_ahead(gpu):
    @T.prim_func
    def program(q: Half, k: T.Tensor((320, 64), "float16"), last: T.int32, out: T.Tensor((64, 64))):
        with T.Kernel(1):
            queries, keys = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            acc, first = T.alloc_fragment((64, 64), "float32"), T.alloc_var("int32", last * 32)
            T.copy(q, queries)
            T.clear(acc)
            for step in T.Pipelined(3, num_stages=2):
                if step == last:
                    T.copy(k[0, 0], keys)
                else:
                    T.copy(k[first + step * 64, 0], keys)
                T.gemm(queries, keys, acc)
            T.copy(acc, out)

    q, k = small_integers(64, 64, dtype="float16"), small_integers(320, 64, dtype="float16")
    kernel = gpu.compile(program, out_idx=-1)
    got = kernel(q.to(gpu.device), k.to(gpu.device), 2).cpu()
    assert torch.equal(got, q.float() @ k.float().view(5, 64, 64)[:3].sum(0))
    assert ("keys: loaded by TMA" if gpu.is_hopper else "keys: prefetched") in kernel.explain()


def test_gathered_rows_leave_a_wgmma_in_flight():
    assert "wgmma.wait_group.sync.aligned 1" in source(paged("gather", 1))


def quantised(dtype, stored, unpack):
    per_word = stored.bits // 4 if "u" in stored else 1

    @T.prim_func
    def program(
        x: T.Tensor((16, 256), dtype),
        packed: T.Tensor((64, 256 // per_word), stored),
        scales: T.Tensor((64, 8), dtype),
        out: T.Tensor((64, 16)),
    ):
        with T.Kernel(1):
            inputs, words = T.alloc_shared((16, 128), dtype), T.alloc_shared((64, 128 // per_word), stored)
            weights, sums = T.alloc_fragment((64, 128), dtype), T.alloc_fragment((64, 16), "float32")
            T.clear(sums)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(x[0, step * 128], inputs)
                T.copy(packed[0, step * 128 // per_word], words)
                for i, j in T.Parallel(64, 128):
                    weights[i, j] = unpack(words, i, j, lambda v: T.cast(v, dtype)) * scales[i, step + 3]
                T.gemm(weights, inputs, sums, transpose_B=True)
            T.copy(sums, out)

    return program


QUANTISED = {
    "nibbles": ("float16", T.uint8, lambda w, i, j, cast: cast(w[i, j // 2] >> j % 2 * 4 & 15) - 8),
    "words": ("bfloat16", T.uint32, lambda w, i, j, cast: cast(w[i, j // 8] >> j % 8 * 4 & 15) + 3),
    "interleaved": (
        "float16",
        T.uint32,
        lambda w, i, j, cast: cast(w[i, j // 32 + j // 2 % 4 * 4] >> j % 2 * 16 + j // 8 % 4 * 4 & 15),
    ),
    "bytes": ("float16", T.int8, lambda w, i, j, cast: cast(w[i, j])),
}


@pytest.mark.parametrize("kind", QUANTISED)
def test_weights_are_unpacked_exactly(backend, kind):
    dtype, stored, unpack = QUANTISED[kind]
    program, generator = quantised(dtype, stored, unpack), torch.Generator().manual_seed(0)
    width = program.func.params[1].static_shape[1]
    codes = torch.randint(stored.lowest, stored.highest + 1, (64, width), generator=generator)
    x, scales = small_integers(16, 256, dtype=dtype), small_integers(64, 8, dtype=dtype) * 0.75
    i, j = torch.arange(64)[:, None], torch.arange(128)
    steps = [unpack(half, i, j, lambda v: v.to(x.dtype)) for half in codes.chunk(2, dim=1)]
    weights = torch.cat([steps[0] * scales[:, 3:4], steps[1] * scales[:, 4:5]], dim=1)
    got = run(backend, program, x, codes.to(stored.as_torch()), scales)
    assert torch.equal(got.cpu(), weights.float() @ x.float().T)


@pytest.mark.parametrize("kind", QUANTISED)
def test_weights_are_unpacked_by_words(kind):
    program = quantised(*QUANTISED[kind])
    assert re.search(r"fma\.rn\.b?f16x2", code := source(program)) and "cvt." not in code
    assert "words, scales: loaded by TMA" in notes(program)
    assert kind in ("interleaved", "bytes") or "words is read 16 bytes at a time" in notes(program)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_arithmetic_on_pairs_rounds_as_on_single_values(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((3, 1024), dtype), out: T.Tensor((1024,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                out[i] = (x[0, i] * x[1, i] - x[2, i]) * 3 + x[2, 1023 - i]

    bits = torch.randint(-(2**15), 2**15, (3, 1024), generator=torch.Generator().manual_seed(0))
    x = bits.short().view(T.dtype(dtype).as_torch())
    x[:, :8], x[:, -8:], x[1, :4] = 0.0, -0.0, -0.0
    got, want = run(backend, program, x).cpu(), (x[0] * x[1] - x[2]) * 3 + x[2].flip(0)
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(got.view(torch.int16)[~want.isnan()], want.view(torch.int16)[~want.isnan()])


def ragged(way):
    @T.prim_func
    def program(a: Half, b: Half, plan: T.Tensor((3, 66), "int32"), out: T.Tensor((200, 64), "float16")):
        with T.Kernel(3) as block:
            left, right = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            acc = T.alloc_fragment((64, 64), "float32")
            first, count = plan[block, 64], plan[block, 65]
            T.clear(acc)
            for _ in T.Pipelined(plan[block, 65] // 64 + 1, num_stages=2):
                T.copy(a, left)
                T.copy(b, right)
                T.gemm(left, right, acc)
            for i, j in T.Parallel(64, 64):
                if i < count:
                    out[plan[block, i] if way == "scattered" else first + i, j] = acc[i, j] + block

    return program


@pytest.mark.parametrize("way", ["masked", "scattered"])
def test_ragged_results_write_only_their_rows(backend, way):
    a, b = small_integers(64, 64, dtype="float16"), small_integers(64, 64, dtype="float16").T.contiguous()
    spans = [(3, 21), (30, 64), (150, 64)]
    plan = torch.tensor([[*range(first, first + 64), first, count] for first, count in spans]).int()
    want = torch.full((214, 64), 7.0)
    for block, (first, count) in enumerate(spans):
        want[first : first + count] = (a.float() @ b.float())[:count] * (count // 64 + 1) + block
    out = torch.full((200, 64), 7.0, device=backend.device).half()
    run(backend, ragged(way), a, b, plan, out, out_idx=None)
    assert torch.equal(out.cpu().float(), want[:200])


def test_a_result_may_use_a_counter_that_has_one_value(backend):
    @T.prim_func
    def program(a: Half, out: Half):
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, acc, clear_accum=True)
            for head, i, j in T.Parallel(1, 64, 64):
                out[i, j] = acc[i, j] * (head + 2) + head

    a = small_integers(64, 64, dtype="float16")
    assert torch.equal(run(backend, program, a).cpu().float(), 2 * a.float() @ a.float())


def test_a_flag_does_not_overtake_a_result(backend):
    @T.prim_func
    def program(a: T.Tensor((128, 64), "float16"), turn: T.Tensor((1,), "int32"), out: T.Tensor((64, 64))):
        with T.Kernel(2) as block:
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for _ in T.Pipelined(2, num_stages=2):
                T.copy(a[block * 64, 0], tile)
                T.gemm(tile, tile, acc)
            if T.get_thread_binding() == 0:
                while T.atomic_load(turn[0]) != block:
                    pass
            T.copy(acc, out)
            if T.get_thread_binding() == 0:
                T.atomic_store(turn[0], block + 1)

    a = small_integers(128, 64, dtype="float16")
    assert torch.equal(
        run(backend, program, a, torch.zeros(1).int()).cpu(), 2 * a[64:].float() @ a[64:].float()
    )
    assert "stored by TMA" not in notes(program)


def test_ragged_results_are_written_widely():
    assert "stored by TMA" in notes(ragged("masked"))
    for way in ("masked", "scattered"):
        assert "out is written 16 bytes" in notes(ragged(way))


def test_an_assertion_and_a_loaded_start_keep_the_fast_instructions(backend):
    Tall = T.Tensor((128, 64), "float16")

    @T.prim_func
    def program(a: Tall, bounds: T.Tensor((2,), "int32"), out: Tall):
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            start, end = bounds[0], bounds[1]
            T.device_assert(start <= end, msg="the bounds fall")
            T.clear(acc)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(a[step * 64, 0], tile)
                T.gemm(tile, tile, acc)
            for i, j in T.Parallel(64, 64):
                if start + i < end:
                    out[start + i, j] = acc[i, j]

    a, kernel = small_integers(128, 64, dtype="float16"), backend.compile(program)
    product = sum(half @ half for half in a.float().split(64))
    for start, end in ((3, 70), (3, 66)):
        out, expected = torch.zeros_like(a, device=backend.device), torch.zeros_like(a)
        kernel(a.to(backend.device), torch.tensor([start, end]).int().to(backend.device), out)
        expected[start : min(end, start + 64)] = product[: end - start]
        assert torch.equal(out.cpu(), expected)
    assert "stored by TMA" in notes(program, HOPPER)
    assert "C75" not in notes(program, HOPPER)


def test_a_loaded_trip_count_leaves_wgmmas_asynchronous():
    assert "C75" not in notes(ragged("masked"), HOPPER)


def summed(dtype, is_shared):
    @T.prim_func
    def program(a: T.Tensor((192, 64), "float16"), b: Half, out: T.Tensor((170, 64), dtype)):
        with T.Kernel(3) as block:
            left, right = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            acc, part = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), dtype)
            T.copy(b, right)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(a[step * 64, 0], left)
                T.gemm(left, right, acc, clear_accum=True)
                if is_shared:
                    T.copy(acc, part)
                T.atomic_add(out[step * 32 + block * 32, 0], part if is_shared else acc)

    return program


SUMMED = [("float32", False), ("float16", True)]


@pytest.mark.parametrize(("dtype", "is_shared"), SUMMED)
def test_tiles_are_added_atomically(backend, dtype, is_shared):
    a, b = small_integers(192, 64, dtype="float16"), small_integers(64, 64, dtype="float16")
    want, out = torch.ones(192, 64), torch.ones(170, 64, device=backend.device).to(T.dtype(dtype).as_torch())
    for step, product in enumerate((a.float() @ b.float()).split(64)):
        for block in range(3):
            want[32 * (step + block) :][:64] += product
    run(backend, summed(dtype, is_shared), a, b, out, out_idx=None)
    assert torch.equal(out.cpu().float(), want[:170])


@pytest.mark.parametrize(("dtype", "is_shared"), SUMMED)
def test_tiles_are_added_by_tma(dtype, is_shared):
    assert "cp.reduce.async.bulk.tensor.2d" in (code := source(summed(dtype, is_shared)))
    assert "red.global" not in code


def convolution(shape, kernel, stride, dilation, pad):
    images, height, width, channels = shape
    rows, columns = ((size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for size in (height, width))
    pixels, depth = images * rows * columns, kernel * kernel * channels

    @T.prim_func
    def program(
        x: T.Tensor(shape, "float16"),
        w: T.Tensor((kernel, kernel, channels, 16), "float16"),
        out: T.Tensor((pixels, 16)),
    ):
        with T.Kernel(T.ceildiv(pixels, 64)) as block:
            patches, weights = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 16), "float16")
            acc = T.alloc_fragment((64, 16), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(depth, 32), num_stages=2):
                T.im2col(x, patches, block, step, kernel, stride, dilation, pad)
                T.copy(T.view(w, (depth, 16))[step * 32, 0], weights)
                T.gemm(patches, weights, acc)
            T.copy(acc, out[block * 64, 0])

    return program


CONVOLUTIONS = {
    "same size": ((2, 5, 7, 32), 3, 1, 1, 1),
    "strided": ((3, 12, 13, 64), 2, 2, 3, 2),
    "whole rows": ((1, 4, 32, 32), 2, 1, 2, 1),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_patches_are_those_of_a_convolution(backend, kind):
    shape, kernel, stride, dilation, pad = CONVOLUTIONS[kind]
    x, w = small_integers(*shape), small_integers(kernel, kernel, shape[3], 16)
    want = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), None, stride, pad, dilation)
    got = run(backend, convolution(*CONVOLUTIONS[kind]), x.half(), w.half())
    assert torch.equal(got.cpu(), want.permute(0, 2, 3, 1).reshape(-1, 16))


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_patches_are_loaded_by_tma(kind):
    code = source(convolution(*CONVOLUTIONS[kind]))
    assert "cp.async.cg" not in code and (".im2col." in code) == (kind != "whole rows")


def test_a_role_that_reads_columns_agrees_with_the_one_that_wrote_rows(backend):
    @T.prim_func
    def program(x: Half, out: Half):
        with T.Kernel(1, threads=256):
            tile, ready = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(128)
            with T.ws(0):
                T.copy(x, tile)
                T.barrier_arrive(ready)
            with T.ws(1):
                T.barrier_wait(ready, 0)
                for j, i in T.Parallel(64, 64):
                    out[j, i] = tile[i, j]

    x = torch.randn(64, 64).half()
    assert torch.equal(run(backend, program, x).cpu(), x.T)


def test_a_choice_loads_its_operand_once(backend):
    @T.prim_func
    def program(x: T.Tensor((512,))):
        with T.Kernel(1):
            for i in T.Parallel(512):
                x[i] = T.if_then_else(x[i] < 0, x[i] * 0.5, x[i])

    x = small_integers(512, device=backend.device)
    want = torch.where(x < 0, x * 0.5, x)
    run(backend, program, x, out_idx=None)
    assert torch.equal(x, want)
    assert len(re.findall(r"= .*\(x \+", source(program))) == 1


def test_threads_that_read_rows_far_apart_have_no_bank_conflicts(backend):
    @T.prim_func
    def program(x: T.Tensor((64, 32)), out: T.Tensor((64, 32))):
        with T.Kernel(1, threads=64):
            thread, tile = T.get_thread_binding(), T.alloc_shared((64, 32), "float32")
            T.copy(x, tile)
            for j in T.vectorized(32):
                out[thread, j] = tile[thread % 8 * 8 + thread // 8, j]

    x = torch.randn(64, 32)
    assert torch.equal(run(backend, program, x).cpu(), x.view(8, 8, 32).transpose(0, 1).reshape(64, 32))
    if backend.name == "simulator":
        assert "bank conflicts," not in backend.compile(program, out_idx=-1).explain(x)


@pytest.mark.parametrize("way", ["loop", "T.transpose"])
def test_a_transpose_has_no_bank_conflicts(backend, way):
    @T.prim_func
    def program(x: Half, out: Half):
        with T.Kernel(1):
            tile, turned = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            T.copy(x, tile)
            if way == "loop":
                for j, i in T.Parallel(64, 64):
                    out[j, i] = tile[i, j]
            else:
                T.transpose(tile, turned)
                T.copy(turned, out)

    x = torch.randn(64, 64).half()
    assert torch.equal(run(backend, program, x).cpu(), x.T)
    if backend.name == "simulator":
        assert "bank conflicts," not in backend.compile(program, out_idx=-1).explain(x)


def mixed_product():
    @T.prim_func
    def program(x: T.Tensor((16, 16), "float16"), w: T.Tensor((16, 16), "int8"), out: T.Tensor((16, 16))):
        with T.Kernel(1):
            left, right = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 16), "float8_e4m3fn")
            acc = T.alloc_fragment((16, 16), "float32")
            T.copy(x, left)
            T.copy(w, right)
            T.gemm(left, right, acc, clear_accum=True)
            T.copy(acc, out)

    return program


@pytest.mark.parametrize(
    ("build", "message", "line"),
    [
        (mixed_product, "multiply-adds.*give both tiles one type", "T.gemm"),
        (lambda: matmul((256, 256, 32), (256, 256, 16), threads=256), "spills.*make acc smaller", "acc = "),
    ],
)
def test_a_cliff_is_reported_once_and_also_from_the_cache(empty_cache, build, message, line):
    for _ in range(2):
        with pytest.warns(ZelligeWarning, match=message) as caught:
            zellige.compile(build(), target=HOPPER).get_kernel_source()
        (warning,) = caught
        assert line in zellige.errors.Span(warning.filename, warning.lineno).text
    assert len(list(empty_cache.glob("kernels/*"))) == 1


def test_the_librarys_own_lines_have_no_cliffs(monkeypatch):
    monkeypatch.setattr("zellige.runtime.cliffs._OUR_FILES", __file__)
    with warnings.catch_warnings(action="error"):
        zellige.compile(mixed_product(), target=HOPPER)
