"""Reductions, scans and reducers."""

import functools
import math

import pytest
import torch
from language.harness import SENTINEL, assert_same, distinct, refused, run

import zellige.language as T
from zellige.errors import DTypeError, ProgramError, ShapeError


@pytest.mark.parametrize(
    ("shape", "dim", "threads", "allocate"),
    [
        ((1, 300), 1, 48, T.alloc_fragment),
        ((6, 50), -1, 96, T.alloc_fragment),
        ((64, 4), 1, 128, T.alloc_fragment),
        ((33, 10), 0, 64, T.alloc_shared),
        ((3, 5, 8), 1, 32, T.alloc_fragment),
        ((6, 40, 1), 2, 64, T.alloc_fragment),
        ((1, 2688), 1, 672, T.alloc_fragment),
    ],
)
def test_every_element_counts_once(backend, shape, dim, threads, allocate):
    a = distinct(*shape) - 130
    expected = a.sum(dim), a.amax(dim), a.amin(dim), a.abs().amax(dim), a.abs().sum(dim), a.sum(dim) + 5
    kept = tuple(expected[0].shape)
    added = functools.partial(T.reduce_sum, clear=False)

    @T.prim_func
    def program(a: T.Tensor(shape), out: T.Tensor((6, *kept))):
        with T.Kernel(1, threads=threads):
            tile = allocate(shape, "float32")
            T.copy(a, tile)
            for row, reduce in enumerate(
                (T.reduce_sum, T.reduce_max, T.reduce_min, T.reduce_absmax, T.reduce_abssum, added)
            ):
                result = allocate(kept, "float32")
                T.fill(result, 5)
                reduce(tile, result, dim=dim)
                T.copy(result, out[row, ...])

    assert_same(run(backend, program, a), torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.uint32])
def test_a_whole_warp_finds_extremes_of_either_sign_and_ignores_nan(backend, dtype):
    @T.prim_func
    def program(a: T.Tensor((8, 128), dtype), out: T.Tensor((2, 8), dtype)):
        with T.Kernel(1, threads=128):
            tile, result = T.alloc_fragment((8, 128), dtype), T.alloc_fragment((8,), dtype)
            T.copy(a, tile)
            for row, reduce in enumerate((T.reduce_max, T.reduce_min)):
                reduce(tile, result, dim=1)
                T.copy(result, out[row, :])

    a = (distinct(8, 128).double() - 500) * 2**21 + (2**31 if dtype is torch.uint32 else 0)
    a[0] = a[0].clamp(max=-1) if dtype.is_signed else a[0]
    if dtype.is_floating_point:
        a[1, :70], a[2], a[3, 5], a[3, 99], a[4] = math.nan, math.nan, math.inf, -math.inf, -math.inf
    expected = [functools.reduce(fold, a.unbind(1)) for fold in (torch.fmax, torch.fmin)]
    got = run(backend, program, a.to(dtype))
    torch.testing.assert_close(got.double(), torch.stack(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_shared])
def test_slices_reduce_and_scan_without_touching_the_rest(backend, allocate):
    @T.prim_func
    def program(a: T.Tensor((8, 40)), sums: T.Tensor((8, 2)), scanned: T.Tensor((8, 40))):
        with T.Kernel(1, threads=64):
            tile, result = allocate((8, 40), "float32"), allocate((8, 2), "float32")
            T.copy(a, tile)
            T.fill(result, -1)
            T.reduce_sum(tile[2:7, 3:33:2], result[1:6, 1:2], dim=1)
            T.cumsum(tile[1:4, 5:30], dim=1)
            T.copy(result, sums)
            T.copy(tile, scanned)

    a, expected = distinct(8, 40), torch.full((8, 2), -1.0)
    sums, scanned = run(backend, program, a)
    expected[1:6, 1] = a[2:7, 3:33:2].sum(1)
    a[1:4, 5:30] = a[1:4, 5:30].cumsum(1)
    assert_same(sums, expected)
    assert_same(scanned, a)


@pytest.mark.parametrize(("dim", "reverse", "threads"), [(0, False, 48), (1, True, 96)])
def test_scans_include_their_own_element(backend, dim, reverse, threads):
    @T.prim_func
    def program(
        a: T.Tensor((9, 70), "int32"), sums: T.Tensor((9, 70), "int32"), peaks: T.Tensor((9, 70), "int32")
    ):
        with T.Kernel(1, threads=threads):
            tile, result = T.alloc_fragment((9, 70), "int32"), T.alloc_shared((9, 70), "int32")
            T.copy(a, tile)
            T.cumsum(tile, result, dim=dim, reverse=reverse)
            T.cummax(tile, dim=dim, reverse=reverse)
            T.copy(result, sums)
            T.copy(tile, peaks)

    def turned(tensor):
        return tensor.flip(dim) if reverse else tensor

    a = distinct(9, 70, dtype=torch.int32)
    sums, peaks = run(backend, program, a)
    assert_same(sums, turned(turned(a).cumsum(dim)))
    assert_same(peaks, turned(turned(a).cummax(dim).values))


@pytest.mark.parametrize("dtype", ["uint32", "int64", "int8"])
def test_integer_reductions_are_exact(backend, dtype):
    info = torch.iinfo(getattr(torch, dtype))
    rows = [
        [(info.min + 1 + (i * 7 + j) * (info.max - info.min) // 97) | 4 for j in range(70)] for i in range(3)
    ]
    folds = {
        T.reduce_absmax: lambda row: max(map(abs, row)),
        T.reduce_min: min,
        T.reduce_bitand: functools.partial(functools.reduce, int.__and__),
        T.reduce_bitor: functools.partial(functools.reduce, int.__or__),
        T.reduce_bitxor: functools.partial(functools.reduce, int.__xor__),
    }

    @T.prim_func
    def program(a: T.Tensor((3, 70), dtype), out: T.Tensor((5, 3), dtype)):
        with T.Kernel(1, threads=64):
            tile, result = T.alloc_fragment((3, 70), dtype), T.alloc_fragment(3, dtype)
            T.copy(a, tile)
            for position, reduce in enumerate(folds):
                reduce(tile, result)
                T.copy(result, out[position, :])

    got = run(backend, program, torch.tensor(rows, dtype=getattr(torch, dtype)))
    assert got.tolist() == [[fold(row) for row in rows] for fold in folds.values()]


@pytest.mark.parametrize("nan_propagate", [False, True])
def test_the_nan_rule_holds_in_the_merge_with_the_old_value(backend, nan_propagate):
    @T.prim_func
    def program(
        a: T.Tensor((4, 96), "float16"), old: T.Tensor((4,), "float16"), out: T.Tensor((3, 4), "float16")
    ):
        with T.Kernel(1, threads=64):
            tile, result = T.alloc_fragment((4, 96), "float16"), T.alloc_fragment(4, "float16")
            T.copy(a, tile)
            for row, reduce in enumerate((T.reduce_max, T.reduce_min, T.reduce_absmax)):
                T.copy(old, result)
                reduce(tile, result, clear=False, nan_propagate=nan_propagate)
                T.copy(result, out[row, :])

    a = torch.tensor([2.0, -3.0, -math.inf, 4.0], dtype=torch.float16)[:, None].repeat(1, 96)
    a[0, 77] = math.nan
    old = torch.tensor([1.0, math.nan, -math.inf, 9.0], dtype=torch.float16)
    expected = torch.tensor([[2, -3, -math.inf, 9], [1, -3, -math.inf, 4], [2, 3, math.inf, 9]])
    if nan_propagate:
        expected[:, :2] = math.nan
    assert_same(run(backend, program, a, old), expected)


def test_reductions_reach_global_tensors_and_local_arrays(backend):
    @T.prim_func
    def program(a: T.Tensor((32, 6)), columns: T.Tensor((6,)), rows: T.Tensor((32, 3))):
        with T.Kernel(1, threads=32):
            T.reduce_sum(a, columns, dim=0, clear=False)
            thread, mine, peaks = (
                T.get_thread_binding(),
                T.alloc_local((2, 3), "float32"),
                T.alloc_local(3, "float32"),
            )
            T.copy(a[thread, :], T.reshape(mine, (6,)))
            T.reduce_absmax(mine, peaks, dim=0)
            T.copy(peaks, rows[thread, :])

    a = distinct(32, 6)
    columns, rows = run(backend, program, a)
    assert_same(columns, SENTINEL + a.sum(0))
    assert_same(rows, a.view(32, 2, 3).abs().amax(1))


def test_all_of_and_any_of_take_a_buffer_or_a_slice(backend):
    @T.prim_func
    def program(mask: T.Tensor((3, 4), "bool"), out: T.Tensor((3, 2), "bool")):
        with T.Kernel(3, threads=32) as row:
            out[row, 0], out[row, 1] = T.all_of(mask[row, :]), T.any_of(mask[row, 1:])

    mask = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 1, 0]], dtype=torch.bool)
    assert_same(run(backend, program, mask), [[1, 1], [0, 0], [0, 1]])


def test_a_reducer_counts_each_contribution_once(backend):
    @T.prim_func
    def program(a: T.Tensor((3, 6, 20)), out: T.Tensor((4, 6))):
        with T.Kernel(1, threads=96):
            rows, bins = T.alloc_reducer(6, "float32"), T.alloc_reducer(6, "float32")
            lowest = T.alloc_reducer((2, 3), "float32", op="min")
            older = T.alloc_reducer(6, "float32", replication="all")
            T.reducer_init(rows, 1000)
            T.reducer_init(bins)
            T.reducer_init(lowest)
            T.clear(older)
            for step in T.serial(3):
                for i, j in T.Parallel(6, 20):
                    T.reducer_update(rows[i], a[step, i, j])
                    if a[step, i, j] > 0:
                        T.reducer_update(bins[j // 4], 1)
                    older[i] += a[step, i, j]
                for j, half in T.Parallel(20, 2):
                    for k in T.unroll(3):
                        T.reducer_update(lowest[half, step], a[step, half * 3 + k, j])
            T.reducer_update(bins[5], -2)
            for row, reducer in enumerate((rows, bins, lowest)):
                result = T.alloc_fragment(reducer.shape, "float32")
                T.finalize_reducer(reducer, result)
                T.copy(T.reshape(result, (6,)), out[row, :])
            T.finalize_reducer(older)
            T.copy(older, out[3, :])

    a = distinct(3, 6, 20)
    bins = torch.cat(((a > 0).view(18, 5, 4).sum((0, 2)), torch.tensor([-2])))
    expected = 1000 + a.sum((0, 2)), bins, a.view(3, 2, 60).amin(2).T.flatten(), a.sum((0, 2))
    assert_same(run(backend, program, a), torch.stack(expected))


def test_a_reducer_cannot_be_read():
    with refused(ProgramError, "total is a reducer"):

        @T.prim_func
        def program(out: T.Tensor((1,))):
            with T.Kernel(1):
                total = T.alloc_reducer(1, "float32")
                T.reducer_init(total)
                out[0] = total[0]  # here


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda tile, out: T.reduce_sum(tile, out, dim=0), ShapeError, r"gives \(32,\), not out"),  # here
        (lambda tile, out: T.reduce_sum(tile, out, dim=2), ShapeError, "dim=2"),  # here
        (lambda tile, out: T.reduce_bitor(tile, out), DTypeError, "takes integers, got float32"),  # here
        (lambda tile, out: T.cumsum(tile, out), ShapeError, "must be alike"),  # here
    ],
)
def test_operands_that_do_not_fit_are_refused(mistake, kind, message):
    with refused(kind, message):

        @T.prim_func
        def program():
            with T.Kernel(1):
                tile, out = T.alloc_fragment((8, 32), "float32"), T.alloc_fragment(8, "float32")
                mistake(tile, out)
