"""A running total that nothing has filled starts from its identity, where that is all that it can mean."""

import pytest
import torch

import zellige
import zellige.language as T
from zellige.errors import ProgramError, ZelligeWarning

ROWS, COLUMNS = 8, 32


def sums_in_a_fragment(x, out):
    total = T.alloc_fragment((COLUMNS,), "float32")
    for row in T.serial(ROWS):
        for j in T.Parallel(COLUMNS):
            total[j] += x[row, j]
    T.copy(total, out)


def keeps_the_least_in_shared_memory(x, out):
    least = T.alloc_shared((COLUMNS,), "float32")
    for row in T.serial(ROWS):
        for j in T.Parallel(COLUMNS):
            least[j] = T.min(least[j], -x[row, j])
    T.copy(least, out)


def sums_on_each_thread(x, out):
    total, thread = T.alloc_local((1,), "float32"), T.get_thread_binding()
    for row in T.serial(ROWS):
        total[0] += x[row, thread]
    out[thread] = total[0]


def reduces_without_clearing(x, out):
    tile, peak = T.alloc_fragment((ROWS, COLUMNS), "float32"), T.alloc_fragment((COLUMNS,), "float32")
    T.copy(x, tile)
    T.reduce_max(tile, peak, dim=0, clear=False)
    T.copy(peak, out)


def may_mean_a_total_for_each_trip(x, out):
    total = T.alloc_fragment((COLUMNS,), "float32")
    for row in T.serial(ROWS):
        for j in T.Parallel(COLUMNS):
            total[j] += x[row, j]
        T.copy(total, out)


def program(body):
    @T.prim_func
    def main(x: T.Tensor((ROWS, COLUMNS), "float32"), out: T.Tensor((COLUMNS,), "float32")):
        with T.Kernel(1, threads=COLUMNS):
            T.macro(body)(x, out)

    return main


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        (sums_in_a_fragment, lambda x: x.sum(0)),
        (keeps_the_least_in_shared_memory, lambda x: (-x).amin(0)),
        (sums_on_each_thread, lambda x: x.sum(0)),
        (reduces_without_clearing, lambda x: x.amax(0)),
    ],
)
def test_it_starts_from_the_identity(backend, body, reference):
    with pytest.warns(ZelligeWarning, match="so it starts from"):
        kernel = zellige.compile(program(body), out_idx=-1)
    x = torch.randint(-50, -1, (ROWS, COLUMNS), device=backend.device).float()
    assert torch.equal(kernel(x), reference(x))


def test_a_total_that_its_loop_also_reads_is_refused():
    with pytest.raises(ProgramError, match="total is read before anything is written"):
        program(may_mean_a_total_for_each_trip)
