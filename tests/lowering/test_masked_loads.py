"""A tile whose rows a mask limits is loaded by TMA, and uneven blocks stay only if the program says so."""

import pytest
import torch
from tile_programs import small_integers

import zellige
import zellige.language as T


def limited(width=64, are_even=None):
    blocks = T.dynamic("blocks")

    @T.prim_func
    def program(
        x: T.Tensor((192, width), "float16"),
        limits: T.Tensor((blocks, 2), "int32"),
        out: T.Tensor((blocks, width, width)),
    ):
        with T.Kernel(blocks) as block:
            if are_even is not None:
                T.annotate_even_blocks(are_even)
            rows, acc = T.alloc_shared((64, width), "float16"), T.alloc_fragment((width, width), "float32")
            first, end = limits[block, 0], limits[block, 1]
            T.clear(acc)
            for step in T.Pipelined(3, num_stages=2):
                for i, j in T.Parallel(64, width):
                    rows[i, j] = x[step * 64 + i, j] if first <= step * 64 + i < end else 0
                T.gemm(rows, rows, acc, transpose_A=True)
            for zero, i, j in T.Parallel(1, width, width):
                out[block, i, j] = acc[i, j] + zero

    return program


def test_rows_outside_the_limits_are_zeros(backend):
    x, limits = small_integers(192, 64, dtype="float16"), [(0, 192), (3, 5), (-9, 77), (72, 500), (90, 20)]
    tensors = x.to(backend.device), torch.tensor(limits, dtype=torch.int32, device=backend.device)
    got = backend.compile(limited(are_even=True), out_idx=-1)(*tensors)
    kept = [x[max(first, 0) : end].float() for first, end in limits]
    assert torch.equal(got.cpu(), torch.stack([rows.T @ rows for rows in kept]))


@pytest.mark.parametrize(
    ("width", "are_even", "by_tma", "stays"),
    [(64, None, True, False), (64, True, True, True), (32, None, False, False)],
)
def test_whole_lines_are_loaded_by_tma(width, are_even, by_tma, stays):
    notes = str(zellige.compile(limited(width, are_even)).explain(target="simulator:sm_90a"))
    assert ("rows: loaded by TMA" in notes, "takes tiles in turn" in notes) == (by_tma, stays)


def pairs_of_bytes(dtype):
    rows = T.dynamic("rows")

    @T.prim_func
    def program(x: T.Tensor((rows, 64), dtype), out: T.Tensor((16, 64))):
        with T.Kernel(1):
            for i, j in T.Parallel(16, 64, coalesced_width=2):
                out[i, j] = T.float32(x[i, j])

    return program


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_pairs_of_bytes_past_the_last_row_are_zeros(backend, dtype):
    x = small_integers(11, 64, dtype="float32").to(getattr(torch, dtype))
    got = backend.compile(pairs_of_bytes(dtype), out_idx=-1)(x.to(backend.device))
    assert torch.equal(got.cpu(), torch.cat([x.float(), torch.zeros(5, 64)]))
