"""Arguments that overlap give the result of the statements in order, or are refused."""

import pytest
import torch
from language.harness import distinct

import zellige.language as T
from zellige.errors import ArgumentError

N = T.dynamic("n")
Square, Rows = T.Tensor((64, 64)), T.StridedTensor((8, 32), (T.dynamic("pitch"), 1))


@T.prim_func
def transposed(x: Square, out: Square):
    with T.Kernel(1):
        T.transpose(x, out)


@T.prim_func
def transposed_by_tiles(x: Square, out: Square):
    with T.Kernel(2, 2) as (i, j):
        tile, turned = T.alloc_shared((32, 32), "float32"), T.alloc_shared((32, 32), "float32")
        T.copy(x[32 * i, 32 * j], tile)
        T.transpose(tile, turned)
        T.copy(turned, out[32 * j, 32 * i])


@T.prim_func
def copied(x: T.Tensor(N), out: T.Tensor(N)):
    with T.Kernel(1):
        T.copy(x, out)


@T.prim_func
def doubled(x: T.Tensor(N), out: T.Tensor(N)):
    with T.Kernel(T.ceildiv(N, 256)) as b:
        tile = T.alloc_fragment(256, "float32")
        T.copy(x[256 * b], tile)
        for i in T.Parallel(256):
            out[256 * b + i] = 2 * tile[i]


@T.prim_func
def rows_copied(x: Rows, out: Rows):
    with T.Kernel(1):
        T.copy(x, out)


@pytest.mark.parametrize(
    ("program", "views"),
    [
        (transposed, lambda a: (a, a)),
        (transposed_by_tiles, lambda a: (a, a)),
        (copied, lambda a: (a.flatten()[:-1], a.flatten()[1:])),
        (copied, lambda a: (a.flatten()[4:], a.flatten()[:-4])),
        (doubled, lambda a: (a.flatten()[:-4], a.flatten()[4:])),
        (rows_copied, lambda a: (a[:8, :32], a[:8, 4:36])),
    ],
)
def test_an_overlap_that_makes_a_race_is_refused(backend, program, views):
    if backend.name == "interpreter":
        pytest.skip("it runs in lockstep, and assumes nothing about its arguments")
    with pytest.raises(ArgumentError, match="'out' and 'x' overlap"):
        backend.compile(program)(*views(distinct(64, 64).to(backend.device)))


def test_work_in_place_and_interleaved_views_are_no_race(backend):
    a = distinct(64, 64).to(backend.device)
    expected = 2 * a
    expected[:8, 32:] = expected[:8, :32]
    backend.compile(doubled)(a.flatten(), a.flatten())
    backend.compile(rows_copied)(a[:8, :32], a[:8, 32:])
    assert torch.equal(a, expected)
