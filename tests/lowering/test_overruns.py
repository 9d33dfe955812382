"""On a GPU too, an index outside an on-chip buffer stops the kernel."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cpu.test_checks import FORMS, indexing

import zellige
import zellige.language as T
from zellige.errors import ExecutionError


@pytest.mark.parametrize(("form", "allocate"), FORMS)
def test_the_kernel_itself_tests_an_index_that_is_data(form, allocate):
    kernel = zellige.compile(indexing(form, allocate), out_idx=-1, target="simulator")
    for wrong in (64, -1):
        at = torch.arange(64, dtype=torch.int32)
        at[37] = wrong
        with pytest.raises(ExecutionError, match=r"an index of table is out of range.*\n.*test_checks.py"):
            kernel(at)


@pytest.mark.gpu
def test_an_overrun_fails_an_assertion_on_a_gpu():
    script = """
import torch, zellige; from cpu.test_checks import FORMS, indexing
kernel, at = zellige.compile(indexing(*FORMS[0]), out_idx=-1), torch.arange(64, device="cuda").int()
print(kernel(at).sum().item(), flush=True); print(kernel(at + 1))"""
    command, tests = [sys.executable, "-c", script], Path(__file__).parents[1]
    ended = subprocess.run(command, cwd=tests, capture_output=True, text=True, check=False)
    assert ended.returncode and ended.stdout.startswith("2080")
    assert "an index of table is out of range" in ended.stdout + ended.stderr


@pytest.mark.parametrize(("rounds", "is_tested"), [(4, False), (T.dynamic("rounds"), True)])
def test_an_index_that_short_loops_keep_in_range_is_not_tested(rounds, is_tested):
    @T.prim_func
    def butterflies(x: T.Tensor((rounds, 16))):
        with T.Kernel(1, threads=1):
            own = T.alloc_local(16, T.float32)
            T.copy(x[0, :], own)
            for i in T.serial(rounds):
                for j in T.serial(16 >> i):
                    own[j << i] += 1
            T.copy(own, x[0, :])

    assert (
        "out of range" in zellige.compile(butterflies).get_kernel_source(target="cuda:sm_90a")
    ) == is_tested


@pytest.mark.parametrize(
    "backend", ["simulator", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_store_that_keeps_the_old_value_may_lie_past_the_end(backend):
    @T.prim_func
    def first_two(x: T.Tensor((4,)), out: T.Tensor((2,), "uint8")):
        with T.Kernel(1, threads=32):
            places, count = T.alloc_local((2,), T.uint8), T.alloc_var(T.uint8, 0)
            T.clear(places)
            for i in T.unroll(4):
                places[count] = T.if_then_else(x[i] != 0, i, places[count])
                count = T.if_then_else(x[i] != 0, count + 1, count)
            out[0], out[1] = places[0], places[1]

    kernel = backend.compile(first_two, out_idx=-1)
    assert kernel(torch.tensor([0.0, 5, 7, 0], device=backend.device)).tolist() == [1, 2]
    if backend.name != "cuda":
        with pytest.raises(zellige.errors.ExecutionError, match="places"):
            kernel(torch.ones(4))
