"""Shared tiles whose shape holds a dynamic size."""

import gc
import weakref

import pytest
import torch

import zellige
import zellige.language as T
from zellige.errors import ProgramError, ZelligeError

N = T.dynamic("n")


@T.prim_func
def mirror(x: T.Tensor((N,), T.int32), out: T.Tensor((N,), T.int32)):
    with T.Kernel(1, threads=32):
        tile = T.alloc_shared((N,), T.int32)
        T.copy(x, tile)
        for i in T.Parallel(N):
            out[i] = tile[N - 1 - i]


@zellige.jit
def row_sums(x, threshold=0):
    rows, width = T.dynamic("rows, width")
    x: T.Tensor((rows, width), T.float32)
    out = T.empty((rows,), T.float32)
    with T.Kernel(T.ceildiv(rows, 2), threads=64) as block:
        tile, sums = T.alloc_shared((2, width + 1), T.float32), T.alloc_fragment(2, T.float32)
        T.copy(x[2 * block, 0], tile)
        T.reduce_sum(tile, sums, dim=1)
        for i in T.Parallel(2):
            out[2 * block + i] = sums[i] if tile.shape[1] > threshold else 0
    return out


def test_each_call_has_a_tile_of_its_own_size(backend):
    kernel = backend.compile(mirror, out_idx=-1)
    for size in (100, 200, 100):
        x = torch.arange(size, dtype=torch.int32, device=backend.device)
        assert torch.equal(kernel(x), x.flip(0))


def test_an_eager_function_is_resized_and_keeps_no_tensor(device):
    for shape in (3, 5), (4, 40), (7, 5):
        x = torch.randint(9, shape, device=device).float()
        assert torch.equal(row_sums(x), x.sum(1))
        assert row_sums(x, 10).any() == (shape[1] > 10)
        kept = weakref.ref(x)
        del x
        gc.collect(0)
        assert kept() is None


def test_python_state_that_has_changed_is_not_traced():
    factor = 2

    @T.prim_func
    def scaled(x: T.Tensor((N,)), out: T.Tensor((N,))):
        with T.Kernel(1):
            tile = T.alloc_shared(N, T.float32)
            T.copy(x, tile)
            for i in T.Parallel(N):
                out[i] = tile[i] * factor

    kernel = zellige.compile(scaled, out_idx=-1, target="interpreter")
    assert kernel(torch.ones(3)).tolist() == [2] * 3
    factor = 3
    with pytest.raises(ProgramError, match="'factor' has changed"):
        kernel(torch.ones(4))


def test_an_export_refuses_sizes_that_it_has_no_code_for(tmp_path):
    zellige.export.save(zellige.compile(mirror, out_idx=-1, target="cpu"), tmp_path / "mirror")
    with pytest.raises(ZelligeError, match="only a kernel's call resizes"):
        zellige.export.load(tmp_path / "mirror")(torch.zeros(200, dtype=torch.int32))
