"""A fragment is one logical tile, whichever threads hold its elements."""

import pytest
import torch
from language.harness import SENTINEL, assert_same, distinct, run

import zellige.language as T
from zellige.errors import ZelligeWarning


@pytest.mark.parametrize(
    ("rows", "columns", "threads"), [(48, 5, 128), (229, 3, 128), (3, 229, 96), (7, 48, 48)]
)
def test_vectors_of_any_size_broadcast_over_a_tile(backend, rows, columns, threads):
    @T.prim_func
    def program(a: T.Tensor((rows,)), b: T.Tensor((columns,)), out: T.Tensor((rows, columns))):
        with T.Kernel(1, threads=threads):
            down, across = T.alloc_fragment(rows, "float32"), T.alloc_fragment(columns, "float32")
            T.copy(a, down)
            T.copy(b, across)
            for i in T.Parallel(rows):
                down[i] += 1
            for i, j in T.Parallel(rows, columns):
                out[i, j] += down[i] * across[j]

    a, b = distinct(rows), distinct(columns)
    assert_same(run(backend, program, a, b), SENTINEL + (a + 1)[:, None] * b)


@pytest.mark.parametrize(("rows", "columns"), [(32, 32), (12, 40)])
def test_one_fragment_is_reduced_along_both_axes(backend, rows, columns):
    @T.prim_func
    def program(a: T.Tensor((rows, columns)), out: T.Tensor((rows, columns))):
        with T.Kernel(1):
            tile = T.alloc_fragment((rows, columns), "float32")
            peak, total = T.alloc_fragment(rows, "float32"), T.alloc_fragment(columns, "float32")
            T.copy(a, tile)
            T.reduce_max(tile, peak, dim=1)
            T.reduce_sum(tile, total, dim=0)
            for i, j in T.Parallel(rows, columns):
                tile[i, j] += peak[i] * total[j]
            T.copy(tile, out)

    a = distinct(rows, columns)
    assert_same(run(backend, program, a), a + a.amax(1, keepdim=True) * a.sum(0))


def test_a_group_index_reaches_its_own_scale(backend):
    @T.prim_func
    def program(a: T.Tensor((16, 448)), out: T.Tensor((16, 448))):
        with T.Kernel(1):
            tile, peaks = T.alloc_fragment((16, 448), "float32"), T.alloc_fragment((16, 14), "float32")
            T.copy(a, tile)
            T.reduce_absmax(T.reshape(tile, (16, 14, 32)), peaks, dim=2)
            for i, j in T.Parallel(16, 448):
                out[i, j] = tile[i, j] * peaks[i, j // 32]

    a = distinct(16, 448)
    assert_same(run(backend, program, a), a * a.view(16, 14, 32).abs().amax(2).repeat_interleave(32, 1))


def test_loops_of_unequal_extent_share_a_fragment(backend):
    @T.prim_func
    def program(a: T.Tensor((8, 64)), out: T.Tensor((8, 64))):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((8, 64), "float32")
            T.copy(a, tile)
            for i, j in T.Parallel(5, 24):
                tile[i, j] *= 2
            for k in T.Parallel(256):
                tile[k // 32, k % 32 + 32] += k
            for i, j in T.Parallel(8, 32):
                tile[i, 2 * j], tile[i, 2 * j + 1] = tile[i, 2 * j + 1], tile[i, 2 * j]
            T.copy(tile, out)

    expected = distinct(8, 64)
    expected[:5, :24] *= 2
    expected[:, 32:] += torch.arange(256).view(8, 32)
    assert_same(run(backend, program, distinct(8, 64)), expected.view(8, 32, 2).flip(2).view(8, 64))


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda tile, i, j: tile[j, i], lambda a: a.T),
        (
            lambda tile, i, j: tile[i, (j + 1) % 16] - tile[(i + 15) % 16, j],
            lambda a: a.roll(-1, 1) - a.roll(1, 0),
        ),
        (lambda tile, i, j: tile[i, T.int32(tile[i, j]) % 16], lambda a: a.gather(1, a.long() % 16)),
        (lambda tile, i, j: tile[i, i] + tile[3, 5], lambda a: a.diag()[:, None].expand(16, 16) + a[3, 5]),
    ],
    ids=["transposed", "stencil", "gathered", "diagonal"],
)
def test_an_iteration_reads_elements_that_other_threads_hold(backend, read, expected):
    @T.prim_func
    def program(a: T.Tensor((16, 16)), out: T.Tensor((16, 16))):
        with T.Kernel(1, threads=64):
            tile, result = T.alloc_fragment((16, 16), "float32"), T.alloc_fragment((16, 16), "float32")
            T.copy(a, tile)
            for i, j in T.Parallel(16, 16):
                result[i, j] = read(tile, i, j)
            T.copy(result, out)

    assert_same(run(backend, program, distinct(16, 16)), expected(distinct(16, 16)))


def test_a_serial_walk_sees_every_element(backend):
    @T.prim_func
    def program(a: T.Tensor((16, 16)), totals: T.Tensor((64,)), running: T.Tensor((16, 16))):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_fragment((16, 16), "float32"), T.alloc_var("float32")
            T.copy(a, tile)
            for i in T.serial(16):
                for j in T.serial(16):
                    total += tile[i, j] * (i + 1)
            totals[T.get_thread_binding()] = total
            for i in T.serial(1, 16):
                for j in T.Parallel(16):
                    tile[i, j] += tile[i - 1, j]
            T.copy(tile, running)

    a = distinct(16, 16)
    totals, running = run(backend, program, a)
    assert_same(totals, (a.sum(1) * torch.arange(1, 17)).sum().expand(64))
    assert_same(running, a.cumsum(0))


def test_a_fragment_with_constant_indices_is_the_same_on_every_thread(backend):
    @T.prim_func
    def program(a: T.Tensor((100,)), out: T.Tensor((64,))):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_fragment(100, "float32"), T.alloc_fragment(1, "float32")
            T.copy(a, tile)
            total[0] = 3
            T.reduce_sum(tile, total, dim=0, clear=False)
            total[0] = total[0] * 2
            out[T.get_thread_binding()] = total[0]

    assert_same(run(backend, program, distinct(100)), (2 * (distinct(100).sum() + 3)).expand(64))


def test_replication_does_not_repeat_side_effects(backend):
    @T.prim_func
    def program(a: T.Tensor((4, 64)), sums: T.Tensor((2, 4)), count: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            tile, total = T.alloc_fragment((4, 64), "float32"), T.alloc_fragment(4, "float32")
            T.copy(a, tile)
            T.reduce_sum(tile, total)
            for i in T.Parallel(4):
                T.atomic_add(sums[0, i], total[i])
                sums[1, i] += total[i]
            T.atomic_add(count[0], 1)

    sums, count = run(backend, program, distinct(4, 64))
    assert_same(sums, SENTINEL + distinct(4, 64).sum(1).expand(2, 4))
    assert_same(count, [SENTINEL + 128])


def test_tile_operations_under_a_thread_condition_use_those_threads(backend):
    @T.prim_func
    def program(a: T.Tensor((4, 50)), sums: T.Tensor((4,)), doubled: T.Tensor((4, 50))):
        with T.Kernel(1, threads=96):
            if T.get_thread_binding() < 32:
                tile, total = T.alloc_fragment((4, 50), "float32"), T.alloc_fragment(4, "float32")
                T.copy(a, tile)
                T.reduce_sum(tile, total)
                T.copy(total, sums)
            else:
                for i, j in T.Parallel(4, 50):
                    doubled[i, j] = 2 * a[i, j]

    sums, doubled = run(backend, program, distinct(4, 50))
    assert_same(sums, distinct(4, 50).sum(1))
    assert_same(doubled, 2 * distinct(4, 50))


@pytest.mark.parametrize(
    "owner", [lambda i, j: (i * 16 + j) // 4 % 32, lambda i, j: j * 2 + i % 2], ids=["runs", "columns"]
)
@pytest.mark.parametrize("on_loop", [False, True])
def test_a_stated_layout_decides_which_thread_runs_an_iteration(backend, owner, on_loop):
    layout = T.Fragment((10, 16), forward_thread_fn=owner)

    @T.prim_func
    def program(a: T.Tensor((10, 16)), sums: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            tile, mine = T.alloc_fragment((10, 16), "float32"), T.alloc_var("float32")
            T.annotate_layout({tile: None if on_loop else layout})
            T.copy(a, tile)
            for i, j in T.Parallel(10, 16, loop_layout=layout if on_loop else None):
                mine += tile[i, j]
            sums[T.get_thread_binding()] = mine

    a, owners = distinct(10, 16), owner(torch.arange(10)[:, None], torch.arange(16))
    assert_same(run(backend, program, a), torch.zeros(32).index_add(0, owners.flatten(), a.flatten()))


def test_with_a_stated_layout_iterations_may_update_one_element_in_turn(backend):
    @T.prim_func
    def program(a: T.Tensor((6, 32), "bfloat16"), out: T.Tensor((32,), "bfloat16")):
        with T.Kernel(1, threads=32):
            peak = T.alloc_fragment(32, "bfloat16")
            T.annotate_layout({peak: T.Fragment((32,), lambda j: (j, 0))})
            T.clear(peak)
            for i, j in T.Parallel(6, 32):
                peak[j] = T.max(peak[j], T.abs(a[i, j]))
            T.copy(peak, out)

    a = distinct(6, 32, dtype=torch.bfloat16)
    assert_same(run(backend, program, a), a.abs().amax(0))


def test_a_fragment_that_threads_fill_with_their_own_values_is_private_to_each(backend):
    @T.prim_func
    def program(a: T.Tensor((3, 64)), out: T.Tensor((2, 64))):
        with T.Kernel(1, threads=64):
            thread, total, doubled = T.get_thread_binding(), *(T.alloc_fragment(n, "float32") for n in (2, 1))
            T.clear(total)
            for row in range(3):
                total[row % 2] += a[row, thread]
            if thread >= 32:
                doubled[0] = total[1] * 2
                total[1] = doubled[0]
            out[0, thread], out[1, thread] = total[0], total[1]

    a = distinct(3, 64)
    assert_same(run(backend, program, a), torch.stack((a[0] + a[2], a[1] * (1 + torch.arange(64) // 32))))


@pytest.mark.parametrize(
    ("dtype", "meta", "is_transposed"),
    [("float16", "int16", False), ("int8", "int32", True), ("float32", "int8", False)],
)
def test_a_sparse_product_uses_the_elements_that_its_metadata_names(backend, dtype, meta, is_transposed):
    group, per_word = (2 if dtype == "float32" else 4), T.dtype(meta).bits // 4
    order = torch.rand(16, 64 // group, group, generator=torch.Generator().manual_seed(0)).argsort()
    places = order[..., : group // 2].sort().values
    kept, b = distinct(*places.shape) % 7 + 1, distinct(64, 16) % 5
    fields = places[..., 0] + 4 * places[..., 1] if group == 4 else 4 + 10 * places[..., 0]
    words = (fields.view(16, -1, per_word) << 4 * torch.arange(per_word)).sum(-1).to(getattr(torch, meta))
    a, e = (x.T if is_transposed else x for x in (kept.flatten(1).to(getattr(torch, dtype)), words))
    wide = "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def program(
        a: T.Tensor(a.shape, dtype),
        e: T.Tensor(e.shape, meta),
        b: T.Tensor((64, 16)),
        out: T.Tensor((16, 16)),
    ):
        with T.Kernel(1, threads=32):
            tiles = [T.alloc_shared(x.shape, held) for x, held in ((a, dtype), (e, meta), (b, dtype))]
            total = T.alloc_fragment((16, 16), wide)
            for tensor, tile in zip((a, e, b), tiles, strict=True):
                T.copy(tensor, tile)
            T.gemm_sp(*tiles, total, is_transposed, is_transposed, clear_accum=True)
            T.copy(total, out)

    assert_same(
        run(backend, program, a, e, b), torch.zeros(order.shape).scatter(2, places, kept).flatten(1) @ b
    )


def test_a_fragment_grows_to_the_loop_that_fills_it(backend):
    with pytest.warns(ZelligeWarning, match=r"shape \(1,\), but this loop fills \(96,\)"):

        @T.prim_func
        def program(a: T.Tensor(96), out: T.Tensor(96)):
            with T.Kernel(1, threads=32):
                doubled = T.alloc_fragment(1, "float32")
                for i in T.Parallel(96):
                    doubled[i] = 2 * a[i]
                for i in T.Parallel(96):
                    out[i] = doubled[95 - i]

    assert_same(run(backend, program, distinct(96)), 2 * distinct(96).flip(0))


def test_iterations_that_update_one_element_of_a_fragment_all_count(backend):
    @T.prim_func
    def program(a: T.Tensor((16, 32)), out: T.Tensor((2, 16))):
        with T.Kernel(1, threads=64):
            tile, folded = T.alloc_fragment((16, 32), "float32"), T.alloc_fragment((4, 4), "float32")
            peaks = T.alloc_fragment(16, "float32")
            T.copy(a, tile)
            T.clear(folded)
            T.fill(peaks, -1000)
            for i, j in T.Parallel(16, 32):
                folded[i % 4, j // 8] += tile[i, j]
                peaks[i] = T.max(peaks[i], tile[i, j])
            T.copy(T.reshape(folded, 16), out[0, :])
            T.copy(peaks, out[1, :])

    a = distinct(16, 32)
    assert_same(run(backend, program, a), torch.stack((a.view(4, 4, 4, 8).sum((0, 3)).flatten(), a.amax(1))))
