"""An index that passes 64 bits wraps, and is then tested like any other."""

import pytest
import torch

import zellige
import zellige.language as T
from zellige.errors import ExecutionError

LEAST, MOST = -(2**63), 2**63 - 1
OVERFLOWS = [
    (lambda p: 7 - T.min(p, 7), LEAST),
    (lambda p: T.min(p, 9) - 2, LEAST),
    (lambda p: T.max(p, 0) + 1, MOST),
    (lambda p: T.max(p, 0) * 2 + 1, 2**62 + 1),
    (lambda p: T.min(T.max(p, 0) + 1, 7), MOST),
    (lambda p: T.max(p, 0) * T.max(p, 0), 2**32 - 1),
]


def reads(place, is_loaded, on_chip):
    @T.prim_func
    def program(x: T.Tensor((8,)), held: T.Tensor((1,), "int64"), given: T.int64, out: T.Tensor((1,))):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared((8,), T.float32)
            T.copy(x, tile)
            out[0] = (tile if on_chip else x)[place(held[0] if is_loaded else given)]

    return program


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(("place", "p"), OVERFLOWS)
def test_an_index_that_wraps_is_out_of_range(device, place, p, is_loaded):
    arguments = torch.arange(1.0, 9, device=device), torch.tensor([p], device=device), p
    assert zellige.compile(reads(place, is_loaded, False), out_idx=-1)(*arguments) == 0
    if device == "cpu":
        with pytest.raises(ExecutionError, match="tile"):
            zellige.compile(reads(place, is_loaded, True), out_idx=-1)(*arguments)


def test_a_condition_does_not_vouch_for_an_index_that_wraps(backend):
    @T.prim_func
    def program(x: T.Tensor((8,)), p: T.int64, out: T.Tensor((4,))):
        with T.Kernel(1, threads=1):
            T.clear(out)
            if p >= 0:
                for i in T.unroll(4):
                    out[i] = x[p + i]

    kernel, x = backend.compile(program, out_idx=-1), torch.arange(1.0, 9, device=backend.device)
    assert kernel(x, 6).tolist() == [7, 8, 0, 0] and not kernel(x, MOST).any()
