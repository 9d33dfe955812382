"""Sorts, top-k and the places of extremes, beside torch's stable sort."""

import math

import pytest
import torch
from language.harness import assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import DTypeError, ProgramError, ShapeError


def awkward(shape, dtype):
    """Many ties, with both zeros, both infinities and NaN of either sign, or the integers' limits."""
    if dtype.is_floating_point:
        edges = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 2.0**-9]).to(dtype)
    else:
        limits = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
        edges = torch.tensor([limits.min, limits.max, 0]).to(dtype)
    usual = (distinct(*shape) // 8).to(dtype)
    picks = torch.randint(4 * len(edges), shape, generator=torch.Generator().manual_seed(1))
    exact = torch.float64 if dtype.is_floating_point else dtype
    chosen = edges.to(exact)[picks % len(edges)]
    return torch.where(picks < len(edges), chosen, usual.to(exact)).to(dtype)


def ranked(x, dim, descending):
    return torch.sort(
        x.double() if x.dtype.is_floating_point else x.long(), stable=True, dim=dim, descending=descending
    )


def selecting(shape, dtype, dim, k, threads, largest=True, scope=T.alloc_fragment):
    short = tuple(k if axis == dim else extent for axis, extent in enumerate(shape))

    @T.prim_func
    def program(x: T.Tensor(shape, dtype), values: T.Tensor(short, dtype), indices: T.Tensor(short, "int64")):
        with T.Kernel(1, threads=threads):
            tile, best = scope(shape, dtype), scope(short, dtype)
            T.copy(x, tile)
            if k == shape[dim]:
                T.sort(tile, best, indices, dim=dim, descending=largest)
            else:
                T.topk(tile, k, best, indices, dim=dim, largest=largest)
            T.copy(best, values)

    return program


@pytest.mark.parametrize(
    ("shape", "dtype", "dim", "k", "threads", "largest"),
    [
        ((4, 256), torch.float32, 1, 8, 128, True),
        ((200,), torch.bfloat16, 0, 200, 96, False),
        ((3, 37, 2), torch.int64, 1, 5, 48, False),
        ((300,), torch.float64, 0, 1, 160, True),
        ((6, 3), torch.uint8, 0, 6, 7, True),
    ],
)
def test_a_selection_is_the_start_of_a_stable_sort(backend, shape, dtype, dim, k, threads, largest):
    x = awkward(shape, dtype)
    values, indices = run(backend, selecting(shape, dtype, dim, k, threads, largest), x)
    expected = ranked(x, dim, largest)
    assert_same(indices, expected.indices.narrow(dim, 0, k))
    assert_same(values, wanted := expected.values.narrow(dim, 0, k))
    assert torch.equal(values[values == 0].signbit(), wanted[values == 0].signbit())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int32, torch.float16, torch.float8_e5m2])
def test_every_kind_of_number_has_its_order(dtype):
    x = awkward((2, 21), dtype)
    for largest in (False, True):
        program = selecting(x.shape, dtype, 1, 21, 32, largest, T.alloc_shared)
        values, indices = zellige.compile(program, out_idx=[1, 2], target="interpreter")(x)
        assert_same(indices, ranked(x, 1, largest).indices)
        assert_same(values, x.double().gather(1, indices).to(dtype))


def test_argmax_and_argmin_take_the_first_nan_or_else_the_first_extreme(backend):
    @T.prim_func
    def program(x: T.Tensor((4, 40)), rows: T.Tensor((4,), "int32"), columns: T.Tensor((40,), "int8")):
        with T.Kernel(1, threads=64):
            found = T.alloc_fragment((4,), "int32")
            T.argmax(x, found)
            T.copy(found, rows)
            T.argmin(x, columns, dim=0)

    x = awkward((4, 40), torch.float32)
    x[0], x[1] = -math.inf, x[1].nan_to_num(0.0, 5.0)
    rows, columns = run(backend, program, x)
    assert_same(rows, x.argmax(1))
    assert_same(columns, x.argmin(0))


def test_each_thread_or_iteration_sorts_its_own_values(backend):
    @T.prim_func
    def program(x: T.Tensor((32, 6)), ordered: T.Tensor((32, 6)), best: T.Tensor((32, 2), "int32")):
        with T.Kernel(1, threads=32):
            own, thread = T.alloc_local(6, "float32"), T.get_thread_binding()
            T.copy(x[thread, :], own)
            T.sort(own)
            T.copy(own, ordered[thread, :])
            for row in T.Parallel(32):
                T.topk(x[row, :], 2, indices=best[row, :])

    x = awkward((32, 6), torch.float32)
    ordered, best = run(backend, program, x)
    assert_same(ordered, x.sort(1).values)
    assert_same(best, ranked(x, 1, True).indices[:, :2])


def test_the_rows_of_a_product_are_ranked_where_they_lie(backend):
    @T.prim_func
    def program(
        a: T.Tensor((64, 16), "half"), b: T.Tensor((16, 24), "half"), best: T.Tensor((64, 2), "int32")
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 16), "half"), T.alloc_shared((16, 24), "half")
            scores = T.alloc_fragment((64, 24), "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.gemm(left, right, scores, clear_accum=True)
            T.topk(scores, 2, indices=best)

    a, b = distinct(64, 16, dtype=torch.half) % 4, distinct(16, 24, dtype=torch.half) % 3
    assert_same(run(backend, program, a, b), ranked(a.float() @ b.float(), 1, True).indices[:, :2])
    assert "through shared memory" not in zellige.compile(program).explain(target="simulator")


def test_rows_within_a_warp_meet_by_shuffles_alone():
    source = zellige.compile(
        selecting((4, 256), "float32", 1, 8, 128), target="simulator"
    ).get_kernel_source()
    assert "shuffle(" in source and source.count("barrier(") == 1 and " in serial(" not in source


@pytest.mark.parametrize(
    ("mistake", "kind", "pattern"),
    [
        (lambda x, i: T.topk(x, 301, indices=i), ShapeError, "301 of the 300"),  # here
        (lambda x, i: T.topk(x, 3, indices=i), ShapeError, r"gives \(2, 3\)"),  # here
        (lambda x, i: T.topk(x, 3), ProgramError, "nowhere to put"),  # here
        (lambda x, i: T.argmax(x, i), DTypeError, "up to 299"),  # here
        (lambda x, i: T.argmin(x, x[:, 0]), DTypeError, "float32"),  # here
    ],
)
def test_a_mistake_is_named(mistake, kind, pattern):
    with refused(kind, pattern):

        @T.prim_func
        def program(x: T.Tensor((2, 300)), indices: T.Tensor((2,), "uint8")):
            with T.Kernel(1):
                mistake(x, indices)
