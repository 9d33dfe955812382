"""The ends of slices hold, and what is certainly negative counts from the end."""

import pytest
import torch
from language.harness import SENTINEL, Out, assert_same, blank, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import DTypeError, ExecutionError, ShapeError

ON_CHIP = {"shared": T.alloc_shared, "fragment": T.alloc_fragment, "local": T.alloc_local}


@pytest.mark.parametrize("length", [-1, 1, 5, 11])
def test_a_write_stays_in_a_slice_that_ends_at_run_time(backend, length):
    @T.prim_func
    def program(a: T.Tensor(8), n: T.int32, out: T.Tensor((8, 16))):
        with T.Kernel(1, threads=32):
            for row, allocate in enumerate(ON_CHIP.values()):
                tile = allocate(8, "float32")
                T.copy(a, tile)
                T.copy(tile, out[row, 2 : 2 + n])
            T.copy(a, out[3, 2 : 2 + n])
            T.fill(out[4, 2 : 2 + T.min(n, 8)], 0)
            T.atomic_add(out[4, 2 : 2 + n], a)
            part = out[5, 2 : 2 + n]
            for i in T.Parallel(8):
                part[i] = a[i]
            T.copy(a, out[6, 2 : 2 + n][0])
            T.copy(a, out[7, 2 : 2 + n][0:8])

    a, expected, count = distinct(8), blank((8, 16)), min(max(length, 0), 8)
    expected[:, 2 : 2 + count] = a[:count]
    assert_same(run(backend, program, a, length), expected)


def test_a_write_stays_in_a_constant_slice(backend):
    @T.prim_func
    def program(a: T.Tensor((4, 8)), out: T.Tensor((3, 6, 10))):
        with T.Kernel(1, threads=32):
            tile, staged = T.alloc_fragment((4, 8), "float32"), T.alloc_shared((6, 10), "float32")
            T.copy(a, tile)
            T.copy(tile, out[0, 1:3, 0:5])
            T.copy(tile, out[1, 1:2, 0:10:2])
            T.fill(staged, SENTINEL)
            T.copy(tile, staged[3:, 7:])
            T.copy(staged, out[2, :, :])

    a, expected = distinct(4, 8), blank((3, 6, 10))
    expected[0, 1:3, :5], expected[1, 1, ::2], expected[2, 3:, 7:] = a[:2, :5], a[0, :5], a[:3, :3]
    assert_same(run(backend, program, a), expected)


@pytest.mark.parametrize("length", [0, 3, 8])
def test_reads_past_a_slice_give_zero(backend, length):
    @T.prim_func
    def program(a: T.Tensor(16), n: T.int32, out: T.Tensor((5, 8))):
        with T.Kernel(1, threads=32):
            staged, tile = T.alloc_shared(8, "float32"), T.alloc_fragment(8, "float32")
            T.async_copy(a[4 : 4 + n], staged)
            T.ptx_wait_group(0)
            T.copy(staged, out[0, :])
            T.copy(a[4 : 4 + length], tile)
            T.copy(tile, out[1, :])
            T.copy(a[4], staged)
            T.copy(staged[:n], tile)
            T.copy(tile, out[2, :])
            part = a[4 : 4 + n]
            for i in T.Parallel(8):
                out[3, i] = part[i]
            T.copy(part[0:12][0:8], out[4, :])

    a, expected = distinct(16), torch.zeros(5, 8)
    expected[:, :length] = a[4 : 4 + length]
    assert_same(run(backend, program, a, length), expected)


def test_run_time_slices_end_as_in_python(backend):
    count = T.dynamic("count")

    @T.prim_func
    def program(a: T.Tensor(8), sized: T.Tensor(count), out: T.Tensor((3, 8))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(8, "float32")
            T.copy(a[-count:], tile)
            T.copy(tile, out[0, :])
            T.copy(a[:-count], tile)
            T.copy(tile, out[1, :])
            T.fill(tile[2 : 4 * count], sized[0])
            T.copy(tile[: 4 * count], out[2, :])

    a = distinct(8).tolist()
    expected = [a[-3:] + [0] * 5, a[:-3] + [0] * 3, a[:2] + [1] * 6]
    assert_same(run(backend, program, distinct(8), torch.ones(3)), expected)


def test_a_shorter_source_leaves_the_rest_of_an_atomic_alone(backend):
    @T.prim_func
    def program(a: T.Tensor(8), n: T.int32, out: T.Tensor(8)):
        with T.Kernel(1, threads=32):
            peaks = T.alloc_shared(8, "float32")
            T.fill(peaks, -500)
            T.atomic_max(peaks, a[0:n])
            T.copy(peaks, out)

    assert_same(run(backend, program, distinct(8), 3), [*distinct(8)[:3], *[-500] * 5])


def test_negative_indices_count_from_the_end_in_every_scope(backend):
    @T.prim_func
    def program(a: T.Tensor(T.dynamic("n")), out: T.Tensor((9, 4))):
        with T.Kernel(1, threads=32):
            for row, allocate in enumerate(ON_CHIP.values()):
                tile = allocate(6, "float32")
                T.copy(a[-6:], tile)
                for i in T.Parallel(4):
                    out[row, -i - 1] = tile[-i - 1]
            T.copy(a[-4], out[3, :])
            T.copy(a[-5:-1], out[4, :])
            for k in T.serial(2):
                T.copy(a[-4 * (k + 1) : -4 * k], out[-4 + k, :])
            T.copy(a[1:-1][-4:], out[-2, :])
            T.clear(out[-1, :])
            T.atomic_add(out[-1, -2:], a[-2:])
            if T.get_thread_binding() == 0:
                T.atomic_add(out[-1, -4], a[2:-2][-1])

    a = distinct(10)
    rows = [*[a[-4:]] * 4, a[-5:-1], a[-4:], a[-8:-4], a[-5:-1], torch.tensor([a[-3], 0, a[-2], a[-1]])]
    assert_same(run(backend, program, a), torch.stack(rows))


def test_a_tile_whose_start_counts_from_the_end_keeps_its_extent(backend):
    @T.prim_func
    def program(a: T.Tensor(10), out: T.Tensor((2, 5))):
        with T.Kernel(2, threads=32) as b:
            tile = T.alloc_shared(5, "float32")
            T.copy(a[5 * b - 8 : 5 * b - 3], tile)
            T.copy(tile, out[b, :])

    assert_same(run(backend, program, distinct(10)), torch.cat((distinct(10)[2:], torch.zeros(2))).view(2, 5))


def test_an_index_that_its_loop_or_branch_makes_negative_counts_from_the_end(backend):
    n = T.dynamic("n")

    @T.prim_func
    def program(a: T.Tensor(n), at: T.int32, out: T.Tensor((2, n))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                out[0, i - n] = a[i - n]
                if at < 0:
                    out[1, i] = a[at]

    a = distinct(5)
    assert_same(run(backend, program, a, -2, Out(blank((2, 5)))), torch.stack((a, a[-2].expand(5))))


def test_an_index_counts_from_the_end_in_a_condition_or_a_corner_too(backend):
    n = T.dynamic("n")

    @T.prim_func
    def program(x: T.Tensor(n, "int32"), out: T.Tensor((n, 4), "int32")):
        with T.Kernel(1, threads=1):
            for i in T.serial(n):
                T.fill(out[i, :], 0)
                if x[i - n] > 1:
                    out[i, 0] = 1
                while out[i, 1] < x[i - n]:
                    out[i, 1] += 1
                T.copy(x[x[i - n] : x[i - n] + 2], out[i, 2:4])

    x = torch.tensor([1, 2, 0, 2], dtype=torch.int32)
    expected = torch.tensor([[k > 1, k, x[k], x[k + 1]] for k in x.tolist()], dtype=torch.int32)
    out = torch.full_like(expected, -1, device=backend.device)
    backend.compile(program)(x.to(backend.device), out)
    assert_same(out.cpu(), expected)


def test_the_grid_or_a_jump_makes_an_index_negative_as_a_loop_does(backend):
    n = T.dynamic("n")

    @T.prim_func
    def program(a: T.Tensor(n), out: T.Tensor((2, n))):
        with T.Kernel(n, threads=1) as block:
            out[0, block] = a[block - n]
            for i in T.serial(n):
                if i >= 2:
                    break
                if i == block:
                    out[1, i] = a[i - 2]

    a, expected = distinct(5), blank((2, 5))
    expected[0], expected[1, :2] = a, a[-2:]
    assert_same(run(backend, program, a, Out(blank((2, 5)))), expected)


def test_a_conditional_expression_makes_an_index_negative_as_a_branch_does(backend):
    @T.prim_func
    def program(a: T.Tensor(8), out: T.Tensor((2, 8))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                out[0, i] = a[i - 2] if i < 2 else -a[i - 2]
                out[1, i] = a[i - 2] if i < 4 else 0

    a, expected = distinct(8), torch.zeros(2, 8)
    expected[0, :2], expected[0, 2:], expected[1, 2:4] = a[-2:], -a[:6], a[:2]
    assert_same(run(backend, program, a), expected)


def test_an_index_that_is_negative_in_each_of_its_cases_counts_from_the_end(backend):
    @T.prim_func
    def program(a: T.Tensor(8), n: T.int32, out: T.Tensor((8, 5))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(T.max(n, 0)):
                out[0, i] = a[T.max(i - 1, 0) - n]
                out[1, i] = a[T.clamp(i + 2, 0, n - 1) - n]
                out[2, i] = a[(i - 2 if i > 2 else i) - n]
                out[3, i] = a[T.max(i - 1, 0) // 2 - n]
                out[4, i] = a[(i + 1) % n - n]
                out[5, i] = a[i % 4 - n]
                out[6, i] = a[~i]
                out[7, i] = a[T.max(i, 1) - n]  # For n = 1 it is not negative.

    a = distinct(8)
    places = [[3, 3, 4, 5, 6], [5, 6, 7, 7, 7], [3, 4, 5, 4, 5], [3, 3, 3, 4, 4], [4, 5, 6, 7, 3]]
    places += [[3, 4, 5, 6, 3], [7, 6, 5, 4, 3]]
    assert_same(run(backend, program, a, 5), torch.cat((a[torch.tensor(places)], torch.zeros(1, 5))))


def test_alternatives_and_promises_make_an_index_negative_too(backend):
    @T.prim_func
    def program(a: T.Tensor(8), n: T.int32, out: T.Tensor((5, 4))):
        with T.Kernel(1, threads=32):
            T.assume(n > 0)
            for i in T.Parallel(4):
                out[0, i] = a[i - 2] if i in (0, 1) else 0
                out[1, i] = 0 if i >= 2 or n > 9 else a[i - 2]
                out[2, i] = a[-i] if i else 0
                out[3, i] = a[-n]
                out[4, i] = a[i - 2] if i == 0 or n < 9 else 0  # It only may be negative.

    expected = [[7, 8, 0, 0], [7, 8, 0, 0], [0, 8, 7, 6], [6] * 4, [0, 0, 1, 2]]
    assert_same(run(backend, program, torch.arange(1.0, 9), 3), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint32"])
def test_bounds_in_a_type_that_wraps_keep_their_meaning(backend, dtype):
    @T.prim_func
    def program(a: T.Tensor(16), counts: T.Tensor(1, dtype), out: T.Tensor((4, 4))):
        with T.Kernel(1, threads=32):
            n = counts[0]
            T.copy(a[-n:], out[0, :])
            T.copy(a[-2 * n : -n], out[1, :])
            T.cumsum(a[n * 4 : (n + 1) * 4], out[2, :])
            out[3, T.Ramp(0, 1, 4)] = a[T.Ramp(-18, 1, 4)]

    a, counts = torch.arange(1.0, 17), torch.tensor([3]).to(getattr(torch, dtype))
    expected = torch.tensor(
        [[14.0, 15, 16, SENTINEL], [11, 12, 13, SENTINEL], [13, 27, 42, 58], [0, 0, 1, 2]]
    )
    assert_same(run(backend, program, a, counts), expected)


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_halo_is_padded_however_many_blocks_there_are(backend, blocks):
    @T.prim_func
    def program(a: T.Tensor(8 * blocks), out: T.Tensor((3, blocks, 10))):
        with T.Kernel(blocks, threads=32) as b:
            tile, first = T.alloc_shared(10, "float32"), 8 * b - 2
            for row, source in enumerate((a[first], a[first : first + 10], a[first + 1 : first + 11])):
                T.copy(source, tile)
                T.copy(tile, out[row, b, :])

    padded = torch.nn.functional.pad(distinct(8 * blocks), (2, 1))
    expected = torch.stack([padded[start:].unfold(0, 10, 8) for start in (0, 0, 1)])
    assert_same(run(backend, program, distinct(8 * blocks)), expected)


@pytest.mark.parametrize("end", ["tile", "tensor", "loaded"])
def test_slices_keep_the_asynchronous_loads(end):
    rows = T.dynamic("rows")

    @T.prim_func
    def program(a: T.Tensor((rows, 256), "float16"), stop: T.int32, out: T.Tensor((rows, 64), "float32")):
        with T.Kernel(T.ceildiv(rows, 64)) as b:
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            last = b * 64 + 64 if end == "tile" else T.min(b * 64 + 64, rows if end == "tensor" else stop)
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(a[b * 64 : last, k * 64 : k * 64 + 64], tile)
                T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, out[b * 64 : last, :])

    source = zellige.compile(program).get_kernel_source(target="cuda:sm_90a")
    assert "cp.async.bulk.tensor" in source


def test_dim_of_a_row_or_a_column_is_its_one_axis(backend):
    @T.prim_func
    def program(a: T.Tensor((4, 4)), out: T.Tensor((3, 4))):
        with T.Kernel(1, threads=32):
            T.cumsum(a[1, :], out[0, :])
            T.cummax(a[:, 2], out[1, :], dim=-1)
            T.clear(out[2, :])
            T.reduce_sum(a[:, 3], out[2, 0:1])
            T.reduce_max(a[0, :], out[2, 1:2], dim=0)

    a = distinct(4, 4)
    last = torch.tensor([a[:, 3].sum(), a[0].max(), 0, 0])
    assert_same(run(backend, program, a), torch.stack((a[1].cumsum(0), a[:, 2].cummax(0).values, last)))


def test_a_named_element_is_the_number_that_was_read(backend):
    @T.prim_func
    def program(a: T.Tensor(4), out: T.Tensor((2, 4))):
        with T.Kernel(1, threads=32):
            T.clear(out)
            value = a[1]
            T.fill(a, 0)
            T.atomic_add(out[0, :], value)
            T.copy(value, out[1, 2])

    value = distinct(4)[1]
    assert_same(run(backend, program, distinct(4)), [[value] * 4, [0, 0, value, 0]])


@pytest.mark.parametrize(
    ("values", "source", "kind", "result", "expected"),
    [
        ([-128, 1, 2, 3], "int8", "absmax", "int32", 128),
        ([-32768, -32768, 2, 3], "int16", "abssum", "int64", 65541),
        ([-(2**31), 1, 2, 3], "int32", "absmax", "float32", 2**31),
        ([-200, 5, 2, 3], "int32", "max", "int8", 5),
        ([0.5, 0.75, 0.5, 0.5], "float32", "sum", "int32", 2),
    ],
)
def test_a_reduction_converts_its_result_and_not_its_terms(backend, values, source, kind, result, expected):
    @T.prim_func
    def program(a: T.Tensor(4, source), out: T.Tensor(2, result)):
        with T.Kernel(1, threads=32):
            own = T.alloc_local(4, source)
            T.copy(a, own)
            T.reduce(a, out[0:1], kind)
            T.reduce(own, out[1:2], kind)

    assert_same(run(backend, program, torch.tensor(values, dtype=getattr(torch, source))), [expected] * 2)


def test_an_operation_within_one_buffer_reads_before_it_writes(backend):
    @T.prim_func
    def program(a: T.Tensor((2, 200)), n: T.int32):
        with T.Kernel(1, threads=32):
            T.atomic_add(a[0, 1:], a[0, :-1])
            count = T.min(n, 150)
            T.copy(T.reshape(a, 400)[200 : 200 + count], a[1, 3 : 3 + count])

    a = distinct(2, 200)
    expected = a.clone()
    expected[0, 1:] += a[0, :-1]
    expected[1, 3:103] = a[1, :100]
    assert_same(run(backend, program, Out(a), 100), expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda a, tile: T.copy(tile, a[0, 0, 0:8]), "do not pair up"),  # here
        (lambda a, tile: T.copy(a[0, 0, 0:8], tile), "do not pair up"),  # here
        (lambda a, tile: a[0, 0, 0:4][4], "outside a slice of a"),  # here
        (lambda a, tile: a[0, 0, 4:8][-5], "outside a slice of a"),  # here
        (lambda a, tile: T.cumsum(a[0, :, :]), "has indexed away"),  # here
        (lambda a, tile: T.cumsum(tile[0, 0:4][2:6]), "reaches outside the slice"),  # here
    ],
)
def test_what_would_leave_a_slice_is_refused(mistake, message):
    with refused(ShapeError, message):

        @T.prim_func
        def program(a: T.Tensor((8, 8, 8))):
            with T.Kernel(1):
                tile = T.alloc_shared((8, 8), "float32")
                T.clear(tile)
                mistake(a, tile)


def test_a_reduction_that_leaves_its_slice_at_run_time_stops():
    @T.prim_func
    def program(a: T.Tensor(16), n: T.int32, out: T.Tensor(1)):
        with T.Kernel(1):
            T.reduce_sum(a[0:n][0:8], out)

    kernel = zellige.compile(program, out_idx=-1, target="cpu")
    assert kernel(torch.ones(16), 8) == 8
    with pytest.raises(ExecutionError, match="outside the slice"):
        kernel(torch.ones(16), 7)


def test_a_loop_ends_with_the_fragment_that_it_updates(backend):
    @T.prim_func
    def program(a: T.Tensor((8, 4)), out: T.Tensor((8, 4))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment((8, 4), "float32")
            T.copy(a, tile)
            for i, j in T.Parallel(16, 16):
                tile[i, j] *= 2
            T.copy(tile, out)

    assert_same(run(backend, program, distinct(8, 4)), 2 * distinct(8, 4))


def past_shared(a, tile, own):
    for i in T.Parallel(16):
        a[i] = tile[i]  # here


def past_local(a, tile, own):
    for k in T.serial(4):
        own[k + 1] = 0  # here


def by_thread(a, tile, own):
    if T.get_thread_binding() <= 16:
        tile[T.get_thread_binding() // 2] = 0  # here


def by_tiles(a, tile, own):
    for k in T.serial(3):
        T.copy(a[0:4], tile[4 * k : 4 * k + 4])  # here


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a"])
@pytest.mark.parametrize("body", [past_shared, past_local, by_thread, by_tiles])
def test_a_loop_that_is_sure_to_overrun_is_refused(body, target):
    @T.prim_func
    def program(a: T.Tensor(16)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(8, "float32")
            T.clear(tile)
            T.macro(body)(a, tile, T.alloc_local(4, "float32"))

    with refused(ShapeError, "outside axis 0"):
        zellige.compile(program).get_kernel_source(target=target)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("kind", ["parameter", "size", "loaded"])
def test_a_bound_that_is_minus_a_count_counts_from_the_end(backend, kind, count):
    def parts(n):
        starts = (
            slice(-n, None),
            slice(-n - 1, None),
            slice(-(n - 1), None),
            slice(-n, -1),
            slice(-n, None, 2),
        )
        stops = slice(None, -n), slice(2, -n), slice(-9, -n), slice(None, -(n - 1))
        return *starts, *stops, slice(-2 * n, -n), slice(-n - 3, -n)

    size = T.dynamic("size")

    @T.prim_func
    def program(a: T.Tensor(16), counts: T.Tensor(size, "int32"), n: T.int32, out: T.Tensor((11, 2, 16))):
        with T.Kernel(1, threads=32):
            for row, part in enumerate(parts({"parameter": n, "size": size, "loaded": counts[0]}[kind])):
                T.fill(out[row, 0, part], 1)
                T.copy(a[part], out[row, 1, :])

    a, expected = distinct(16), blank((11, 2, 16))
    for row, part in enumerate(parts(count)):
        expected[row, 0, part], expected[row, 1, : len(a[part])] = 1, a[part]
    assert_same(run(backend, program, a, torch.full((count,), count, dtype=torch.int32), count), expected)


def test_a_halo_or_a_remainder_of_run_time_length_does_not_count_from_the_end(backend):
    @T.prim_func
    def program(a: T.Tensor(8), n: T.int32, halo: T.Tensor(8), out: T.Tensor((3, 8))):
        with T.Kernel(1, threads=32):
            T.copy(a[-n : 8 - n], halo)
            for row in range(3):
                T.fill(out[row, : 10 - 8 * row], 1)

    halo, out = run(backend, program, distinct(8), 3)
    assert_same(halo, torch.cat((torch.zeros(3), distinct(8)[:5])))
    assert_same(out.flatten(), [1] * 10 + [SENTINEL] * 14)


@pytest.mark.parametrize("copy", [T.copy, T.async_copy])
def test_a_named_element_is_no_corner_of_a_copy(copy):
    with refused(DTypeError, "'value', the number that was read from a"):

        @T.prim_func
        def program(a: T.Tensor(8)):
            with T.Kernel(1):
                value = a[1]
                copy(value, T.alloc_shared(4, "float32"))  # here


def test_a_macro_may_be_given_a_corner(backend):
    @T.macro
    def move(source, target):
        T.copy(source, target)

    @T.prim_func
    def program(a: T.Tensor(8), out: T.Tensor(4)):
        with T.Kernel(1):
            move(a[2], out)

    assert_same(run(backend, program, distinct(8)), distinct(8)[2:6])
