"""T.copy and T.fill: regions, tails, alignment and the bounds of tensors."""

import itertools

import pytest
import torch
from language.harness import SENTINEL, Out, assert_same, blank, distinct, refused, run

import zellige.language as T
from zellige.errors import ShapeError

ON_CHIP = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}


def test_tiles_pass_between_every_two_scopes_and_convert(backend):
    routes = list(itertools.product(ON_CHIP.values(), repeat=2))

    @T.prim_func
    def program(a: T.Tensor((12, 20), "float16"), out: T.Tensor((5, 12, 20), "int32")):
        with T.Kernel(1, threads=64):
            for route, (first, second) in enumerate(routes):
                near, far = first((12, 20), "float32"), second((12, 20), "bfloat16")
                T.copy(a, near)
                T.copy(near, far)
                T.copy(far, out[route, :, :])
            T.copy(a, out[4, 0, 0])

    a = distinct(12, 20, dtype=torch.float16)
    assert_same(run(backend, program, a), a.expand(5, 12, 20))


def test_each_thread_copies_its_own_local_array(backend):
    @T.prim_func
    def program(a: T.Tensor((40, 6)), out: T.Tensor((40, 8))):
        with T.Kernel(1, threads=40):
            thread, row = T.get_thread_binding(), T.alloc_local(6, "float32")
            T.copy(a[thread, 0], row)
            T.fill(row[1:3], thread)
            T.copy(row, out[39 - thread, 0:6])
            out[39 - thread, 6:8] = row[4:6]

    expected = distinct(40, 6)
    expected[:, 1:3] = torch.arange(40)[:, None]
    assert_same(run(backend, program, distinct(40, 6)), torch.cat((expected, expected[:, 4:]), 1).flip(0))


@pytest.mark.parametrize(
    ("length", "block", "dtype", "scope"),
    [
        (1003, 256, "float16", "shared"),
        (1003, 256, "float16", "fragment"),
        (77, 24, "int8", "shared"),
        (130, 63, "float64", "fragment"),
    ],
)
def test_the_tail_arrives_and_nothing_after_it(backend, length, block, dtype, scope):
    @T.prim_func
    def program(a: T.Tensor((length,), dtype), out: T.Tensor((length,), dtype)):
        with T.Kernel(T.ceildiv(length, block), threads=32) as part:
            tile = ON_CHIP[scope](block, dtype)
            T.copy(a[part * block : (part + 1) * block], tile)
            T.copy(tile, out[part * block])

    a = distinct(length, dtype=getattr(torch, dtype))
    assert_same(run(backend, program, a), a)


@pytest.mark.parametrize(("pitch", "first", "width"), [(64, 0, 32), (64, 3, 32), (37, 0, 32), (40, 8, 13)])
@pytest.mark.parametrize("is_async", [False, True])
def test_unaligned_tiles_copy_the_same_values(backend, pitch, first, width, is_async):
    @T.prim_func
    def program(a: T.Tensor((21, pitch), "float16"), out: T.Tensor((24, width), "float16")):
        with T.Kernel(3, threads=64) as part:
            tile = T.alloc_shared((8, width), "float16")
            if is_async:
                T.async_copy(a[part * 8, first], tile)
                T.ptx_wait_group(0)
            else:
                T.copy(a[part * 8, first], tile, coalesced_width=8)
            T.copy(tile, out[part * 8, 0], coalesced_width=16)

    a = distinct(21, pitch, dtype=torch.float16)
    assert_same(run(backend, program, a), torch.cat((a[:, first : first + width], torch.zeros(3, width))))


def test_a_wait_leaves_the_latest_groups_pending(backend):
    @T.prim_func
    def program(a: T.Tensor((2, 256)), out: T.Tensor((2, 256))):
        with T.Kernel(1, threads=64):
            tiles = T.alloc_shared((2, 256), "float32")
            for row in (0, 1):
                T.async_copy(a[row, :], tiles[row, :])
            for row in (0, 1):
                T.ptx_wait_group(1 - row)
                for i in T.Parallel(256):
                    out[row, i] = tiles[row, 255 - i]

    assert_same(run(backend, program, distinct(2, 256)), distinct(2, 256).flip(1))


def test_a_thread_can_start_its_own_asynchronous_copy(backend):
    @T.prim_func
    def program(a: T.Tensor((32, 4)), out: T.Tensor((32, 4))):
        with T.Kernel(1, threads=32):
            thread, tile = T.get_thread_binding(), T.alloc_shared((32, 4), "float32")
            source = T.access_ptr(a[31 - thread, 0], "r", 4)
            T.ptx_cp_async(T.access_ptr(tile[thread, 0], "w", 4), source, 4, thread < 30)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(tile, out)

    assert_same(
        run(backend, program, distinct(32, 4)), distinct(32, 4).flip(0) * (torch.arange(32) < 30)[:, None]
    )


def test_axes_of_extent_one_are_skipped(backend):
    @T.prim_func
    def program(q: T.Tensor((2, 20, 3, 8)), out: T.Tensor((2, 3, 20, 8)), corner: T.Tensor((2, 3))):
        with T.Kernel(2, 3, 2, threads=32) as (b, h, k):
            tile = T.alloc_fragment((16, 1, 8), "float32")
            rows = q[b, k * 16 : (k + 1) * 16, h, :]
            T.copy(rows, tile)
            T.copy(tile, out[b, h, k * 16 : k * 16 + 16, :])
            if k == 1:
                T.copy(rows[2, 7], corner[b, h])

    q = distinct(2, 20, 3, 8)
    out, corner = run(backend, program, q)
    assert_same(out, q.transpose(1, 2))
    assert_same(corner, q[:, 18, :, 7])


@pytest.mark.parametrize("scope", ON_CHIP)
def test_sub_regions_honour_start_step_and_pitch(backend, scope):
    @T.prim_func
    def program(a: T.Tensor((16, 24)), out: T.Tensor((16, 24))):
        with T.Kernel(1, threads=64):
            tile = ON_CHIP[scope]((16, 24), "float32")
            T.copy(a, tile)
            T.fill(tile[2:5, 3:20], 0.5)
            T.clear(tile[7, 1::3])
            T.copy(a[0:8:2, 1:11:2], tile[10:14, 6:11])
            T.copy(tile[0:15, 20:24], tile[1:16, 19:23])
            T.copy(tile[15, 0:8], tile[0, 0:8])
            T.copy(tile, out)

    a = distinct(16, 24)
    expected = a.clone()
    expected[2:5, 3:20], expected[7, 1::3], expected[10:14, 6:11] = 0.5, 0, a[0:8:2, 1:11:2]
    expected[1:, 19:23] = expected[:15, 20:].clone()
    expected[0, :8] = expected[15, :8]
    assert_same(run(backend, program, a), expected)


def test_extents_may_be_known_only_at_run_time(backend):
    @T.prim_func
    def program(edges: T.Tensor((4,), "int32"), a: T.Tensor((100,)), out: T.Tensor((3, 80))):
        with T.Kernel(3, threads=32) as row:
            start, stop = edges[row], edges[row + 1]
            T.copy(a[start:stop], out[row, 0 : stop - start])
            T.fill(out[row, stop - start + 2 :], -1)

    edges, a, expected = [3, 3, 75, 90], distinct(100), blank((3, 80))
    for row, (start, stop) in enumerate(itertools.pairwise(edges)):
        expected[row, : stop - start], expected[row, stop - start + 2 :] = a[start:stop], -1
    assert_same(run(backend, program, torch.tensor(edges, dtype=torch.int32), a), expected)


@pytest.mark.parametrize("fallback", [None, -float("inf")])
@pytest.mark.parametrize("scope", ON_CHIP)
def test_reads_outside_a_tensor_give_zero_or_the_safe_value(backend, scope, fallback):
    @T.prim_func
    def program(a: T.Tensor((60, 60)), padded: T.Tensor((64, 64)), back: T.Tensor((60, 60))):
        with T.Kernel(1):
            if fallback is not None:
                T.annotate_safe_value({a: fallback})
            tile = ON_CHIP[scope]((64, 64), "float32")
            T.copy(a[-1, -2], tile)
            T.copy(tile, padded)
            T.copy(tile, back[-1, -2])

    a = distinct(60, 60)
    padded, back = run(backend, program, a)
    assert_same(padded, torch.nn.functional.pad(a, (2, 2, 1, 3), value=fallback or 0))
    assert_same(back, a)


def test_loaded_indices_are_guarded_on_each_axis(backend):
    @T.prim_func
    def program(
        where: T.Tensor((8,), "int32"), a: T.Tensor((3, 5)), got: T.Tensor((8, 6)), put: T.Tensor((2, 5))
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                got[i, 5] = a[1, where[i]]
                put[0, where[i]] = i
            for i in range(8):
                T.copy(a[where[i], :], got[i, 0:5])

    where, a = [-1, 0, 5, 2, 2**31 - 1, -(2**31), 4, 7], distinct(3, 5)
    got, put = run(backend, program, torch.tensor(where, dtype=torch.int32), a)
    assert_same(got[:, 5], [a[1, i] if 0 <= i < 5 else 0 for i in where])
    assert_same(got[:, :5], torch.stack([a[i] if 0 <= i < 3 else torch.zeros(5) for i in where]))
    assert_same(put, [[1, SENTINEL, 3, SENTINEL, 6], [SENTINEL] * 5])


def test_offsets_beyond_32_bits_reach_the_right_element(backend):
    stride, size = 600_000_000, 2_400_000_064

    @T.prim_func
    def program(
        flat: T.Tensor((size,), "int8"),
        rows: T.StridedTensor((5, 64), (stride, 1), "int8"),
        which: T.Tensor((1,), "int32"),
        pitch: T.int32,
        out: T.Tensor((5, 5), "int8"),
    ):
        with T.Kernel(5, threads=32) as row:
            start = row * pitch
            out[row, 0] = flat[size - 1]
            out[row, 1] = flat[start + 1] if start + 1 < size else 0
            out[row, 2] = flat[which[0] * stride + row]
            out[row, 3] = rows[row, 2]
            out[row, 4] = flat[(row * stride + 6) // 2 * 2]

    # Only the pages that are touched take up memory.
    flat = torch.empty(size, dtype=torch.int8, device=backend.device)
    rows, content = flat.as_strided((5, 64), (stride, 1)), distinct(5, 64, dtype=torch.int8)
    rows.copy_(content)
    which = torch.tensor([4], dtype=torch.int32, device=backend.device)
    out = backend.compile(program, out_idx=-1)(flat, rows, which, stride).cpu()
    columns = content[4, 63].expand(5), content[:, 1], content[4, :5], content[:, 2], content[:, 6]
    assert_same(out, torch.stack(columns, 1))


def test_views_share_storage_at_any_width(backend):
    n = T.dynamic("n")

    @T.prim_func
    def program(
        a: T.Tensor((n, 8), "int32"), halves: T.Tensor((64,), "int16"), sums: T.Tensor((8,), "int32")
    ):
        with T.Kernel(1, threads=32):
            words, tile = T.alloc_shared((4, 8), "int32"), T.alloc_fragment((4, 8), "int32")
            total = T.alloc_fragment(8, "int32")
            T.copy(T.Tensor((n * 8,), "int32", a.data)[0:32], T.reshape(words, (32,)))
            for i in T.Parallel(8):
                T.view(words, (4, 32), "uint8")[1, 4 * i] = 0
            T.copy(T.view(words, (64,), "int16"), halves)
            T.copy(words, tile)
            T.reduce_sum(T.reshape(tile, (8, 4)), total)
            T.copy(total, sums)

    a = distinct(4, 8, dtype=torch.int32) * 70_001
    halves, sums = run(backend, program, a)
    a[1] &= ~0xFF
    assert_same(halves, a.view(torch.int16).flatten())
    assert_same(sums, a.view(8, 4).sum(1))


def test_a_strided_tensor_can_be_viewed_as_bytes(backend):
    @T.prim_func
    def program(a: T.StridedTensor((3, 2), (1, T.dynamic("pitch")), "int32")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(3, 2):
                T.view(a, (3, 2, 4), "uint8")[i, j, 1] = i + 3 * j

    a = torch.zeros(2, 4, dtype=torch.int32, device=backend.device)
    backend.compile(program)(a[:, :3].T)
    assert_same(a.cpu(), [[0, 256, 512, 0], [768, 1024, 1280, 0]])


def test_a_layout_on_a_global_tensor_permutes_its_storage(backend):
    def by_columns(array):
        return T.Layout(array.shape, lambda i, j: (j // 2, i, j % 2))

    @T.prim_func
    def program(a: T.Tensor((6, 8)), stored: T.Tensor((6, 8)), back: T.Tensor((6, 8))):
        with T.Kernel(2, threads=32) as part:
            T.annotate_layout({stored: by_columns(stored)})
            tile = T.alloc_shared((4, 8), "float32")
            T.annotate_layout({tile: T.Layout((4, 8), lambda i, j: (i, j ^ i))})
            T.copy(a[part * 4, 0], tile)
            T.atomic_add(stored[part * 4, 0], tile)
        with T.Kernel(1, threads=32):
            T.annotate_layout({stored: by_columns(stored)})
            T.copy(stored, back)

    a = distinct(6, 8)
    stored, back = run(backend, program, a, Out(torch.zeros(6, 8)))
    assert_same(stored.flatten(), a.view(6, 4, 2).transpose(0, 1).flatten())
    assert_same(back, a)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_im2col_gathers_patches_with_zero_padding(backend, is_dynamic):
    settings = 3, 2, 1, 1

    @T.prim_func
    def program(image: T.Tensor((2, 7, 6, 4)), given: T.Tensor((4,), "int32"), out: T.Tensor((32, 48))):
        with T.Kernel(2, 3, threads=32) as (row, column):
            tile = T.alloc_shared((16, 16), "float32")
            T.im2col(image, tile, row, column, *([given[n] for n in range(4)] if is_dynamic else settings))
            T.copy(tile, out[row * 16, column * 16])

    image, expected = distinct(2, 7, 6, 4), torch.zeros(32, 48)
    patches = torch.nn.functional.unfold(image.permute(0, 3, 1, 2), 3, padding=1, stride=2)
    expected[:24, :36] = patches.view(2, 4, 9, 12).permute(0, 3, 2, 1).reshape(24, 36)
    assert_same(run(backend, program, image, torch.tensor(settings).int()), expected)


def test_im2col_refuses_a_stride_of_zero():
    with pytest.raises(ShapeError, match="a kernel and a stride of at least 1"):

        @T.prim_func
        def program(image: T.Tensor((1, 4, 4, 2)), out: T.Tensor((4, 6))):
            with T.Kernel(1, threads=32):
                T.im2col(image, out, 0, 0, 3, 0, 1, 1)


def test_im2col_pads_a_tile_that_lies_wholly_above_the_image(backend):
    @T.prim_func
    def program(image: T.Tensor((1, 4, 4, 2)), out: T.Tensor((4, 6))):
        with T.Kernel(1, threads=32):
            T.im2col(image, out, 0, 0, 3, 1, 1, 1)

    assert_same(run(backend, program, distinct(1, 4, 4, 2)), torch.zeros(4, 6))


def test_a_tile_can_be_transposed_in_place(backend):
    @T.prim_func
    def program(a: T.Tensor((12, 12)), out: T.Tensor((12, 12))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((12, 12), "float32")
            T.copy(a, tile)
            T.transpose(tile, tile)
            T.copy(tile, out)

    assert_same(run(backend, program, distinct(12, 12)), distinct(12, 12).T)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda a, tile: T.copy(a, tile), "whole buffers must have equal shapes"),  # here
        (lambda a, tile: T.copy(a[0:16, 0:32], tile), "too small"),  # here
        (lambda a, tile: T.copy(a[0:8, 0:8], tile[12:20, 0:8]), "index 19 is outside axis 0 of tile"),  # here
        (lambda a, tile: T.fill(tile[:, 8:17], 0), "index 16 is outside axis 1 of tile"),  # here
        (lambda a, tile: tile[16, 0], "index 16 is outside axis 0 of tile"),  # here
        (lambda a, tile: tile[-17, 0], "index -1 is outside axis 0 of tile"),  # here
        (lambda a, tile: a[0], "a has 2 axes, but 1 indices"),  # here
        (lambda a, tile: a[0, -1:-3], "ends before it starts"),  # here
        (lambda a, tile: a[0, ::-1], "must be positive"),  # here
        (lambda a, tile: T.view(tile, (16, 16), "float16"), "must keep its size"),  # here
    ],
)
def test_regions_that_do_not_fit_are_refused(mistake, message):
    with refused(ShapeError, message):

        @T.prim_func
        def program(a: T.Tensor((64, 64))):
            with T.Kernel(1):
                tile = T.alloc_shared((16, 16), "float32")
                mistake(a, tile)


def test_a_transpose_exchanges_the_last_two_axes_even_if_one_has_a_single_element(backend):
    @T.prim_func
    def program(a: T.Tensor((3, 3, 1)), out: T.Tensor((3, 1, 3))):
        with T.Kernel(1):
            T.transpose(a, out)

    assert_same(run(backend, program, distinct(3, 3, 1)), distinct(3, 3, 1).mT)


def test_a_copy_within_a_tensor_may_have_any_length(backend):
    @T.prim_func
    def slide(x: T.Tensor((1500,)), start: T.int32, to: T.int32, count: T.int32):
        with T.Kernel(1):
            T.copy(x[start : start + count], x[to : to + count])

    for start, to, count in ((0, 3, 1400), (5, 1, 1200), (0, 700, 700), (9, 8, 0)):
        want = (x := distinct(1500)).clone()
        want[to : to + count] = x[start : start + count]
        assert_same(run(backend, slide, Out(x), start, to, count), want)
