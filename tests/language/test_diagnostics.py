"""A mistake in a program is reported in its author's terms, at its line."""

import math
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from language.harness import Out, assert_same, refused, run

import zellige
import zellige.language as T
from zellige.errors import (
    ArgumentError,
    DTypeError,
    ExecutionError,
    ProgramError,
    ShapeError,
    UnsupportedError,
)


def tile(*shape, dtype="float16"):
    return T.alloc_shared(shape, dtype)


def total(*shape):
    return T.alloc_fragment(shape, "float32")


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda a, i: max(i, 2), ProgramError, "use T.min and T.max"),  # here
        (lambda a, i: [1, 2][i], ProgramError, "known only at run time"),  # here
        (lambda a, i: a[i / 2.0], DTypeError, "an index of a must be an integer"),  # here
        (lambda a, i: T.exp(a), DTypeError, "expected a scalar, got a"),  # here
        (lambda a, i: a + 1, DTypeError, "expected a scalar, got a"),  # here
        (lambda a, i: a[0:2] * a[0], DTypeError, "expected a scalar, got a slice"),  # here
        (lambda a, i: a @ a, DTypeError, "use T.gemm"),  # here
        (lambda a, i: a.sum(), UnsupportedError, "no attribute 'sum'"),  # here
        (lambda a, i: torch.exp(a[i]), DTypeError, "torch's exp runs while"),  # here
        (lambda a, i: torch.ones(4, 4)[i, 0], DTypeError, "instead of capturing them"),  # here
        (lambda a, i: np.exp(a[i]), DTypeError, "NumPy runs while"),  # here
        (lambda a, i: math.exp(a[i]), ProgramError, "T.exp"),  # here
        (lambda a, i: T.Pipelined(4, stages=2), ArgumentError, "T.Pipelined got an unexpected"),  # here
        (lambda a, i: T.gemm(a, a, a, transpose_b=True), ArgumentError, "did you mean transpose_"),  # here
        (lambda a, i: T.gemm(a, a), ArgumentError, "T.gemm missing 1"),  # here
        (lambda a, i: T.alloc_shared(4, 4, "int8"), ShapeError, "a shape is one argument"),  # here
        (lambda a, i: T.copy(i, a), DTypeError, "must be a buffer"),  # here
        (lambda a, i: i // 0, ProgramError, "division by zero"),  # here
        (lambda a, i: list(T.serial(0, 4, 0)), ProgramError, "step of T.serial is zero"),  # here
        (lambda a, i: T.alloc_shared(i + 1, "int8"), ShapeError, "known at compile time"),  # here
        (lambda a, i: T.alloc_shared(4, "int8", scope="tmem"), UnsupportedError, "'tmem'"),  # here
        (lambda a, i: T.Kernel(1).__enter__(), ProgramError, "inside another T.Kernel"),  # here
        (lambda a, i: T.reduce_sun, UnsupportedError, "did you mean T.reduce_sum"),  # here
        (lambda a, i: T.tcgen05_gemm, UnsupportedError, "T.tcgen05_gemm"),  # here
        (lambda a, i: T.const("n"), ProgramError, "body of a @jit function"),  # here
        (lambda a, i: T.atomic_add(total(4)[0], 1), ProgramError, "shared or global"),  # here
        (lambda a, i: T.gemm(tile(8, 16), tile(8, 16), total(8, 8)), ShapeError, "transpose_B=True"),  # here
        (lambda a, i: T.gemm(tile(8, 16), tile(16, 8), total(8, 4)), ShapeError, "but C has"),  # here
        (lambda a, i: T.gemm(*[tile(8, 8, dtype="int8")] * 2, total(8, 8)), DTypeError, "int8"),  # here
    ],
)
def test_a_mistake_shows_its_line_and_the_line_that_called_it(mistake, kind, message):
    with refused(kind, message) as caught:

        @T.prim_func
        def program(a: T.Tensor((4,))):
            with T.Kernel(4) as block:
                mistake(a, block)

    assert caught.value.span.caller.text == "mistake(a, block)"


def stores_on_the_host(a):
    a[0] = 1  # here


def branches_on_the_host(a):
    if a[0] > 0:  # here
        with T.Kernel(1):
            a[1] = 0


def breaks_from_parallel(a):
    with T.Kernel(1):
        for i in T.Parallel(4):
            if a[i] > 0:
                break  # here


def synchronises_in_parallel(a):
    with T.Kernel(1):
        for _ in T.Parallel(4):
            T.sync_threads()  # here


def returns_at_run_time(a):
    with T.Kernel(1):
        if a[0] > 0:
            return  # here


def keeps_a_tile_between_kernels(a):
    kept = T.alloc_shared(4, "float32")
    with T.Kernel(1):
        T.copy(a, kept)
    with T.Kernel(1):
        T.clear(kept)  # here


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (stores_on_the_host, "outside any T.Kernel"),
        (branches_on_the_host, "outside any T.Kernel"),
        (breaks_from_parallel, "needs a serial loop"),
        (synchronises_in_parallel, "cannot be inside T.Parallel"),
        (returns_at_run_time, "`return` is inside a run-time loop or branch"),
        (keeps_a_tile_between_kernels, "kept is used by two kernels"),
    ],
)
def test_a_statement_in_the_wrong_place_is_refused(body, message):
    with refused(ProgramError, message):

        @T.prim_func
        def program(a: T.Tensor((4,))):
            T.macro(body)(a)


def accumulates_without_clearing(a):
    operand, result = tile(16, 16), total(16, 16)
    T.copy(a, operand)
    for _ in T.Pipelined(4):
        T.gemm(operand, operand, result)  # here
    T.copy(result, a)


def sums_in_parallel(a):
    for i, j in T.Parallel(16, 8):
        a[i, 15] *= a[i, j]  # here


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (accumulates_without_clearing, "result is read before anything is written"),
        (sums_in_parallel, "reads an element of a that others change as well"),
    ],
)
def test_certain_nonsense_is_refused(body, message):
    with refused(ProgramError, message):

        @T.prim_func
        def program(a: T.Tensor((16, 16))):
            with T.Kernel(1):
                T.macro(body)(a)


def test_code_that_waits_for_a_later_trip_or_never_runs_is_not_blamed():
    with warnings.catch_warnings(action="error"):

        @T.prim_func
        def program(a: T.Tensor((4,))):
            with T.Kernel(1, threads=1):
                last = T.alloc_local(1, "float32")
                for i in range(4):
                    if i > 0:
                        a[i] = last[0]
                    last[0] = np.float32(2) * a[i] + (last[0] if i else 0)
                for i in range(0):
                    last[2 * i + 1] = 0

    a = torch.ones(4)
    zellige.compile(program, target="interpreter")(a)
    assert a.tolist() == [1, 2, 6, 18]


def test_a_loop_gives_one_index_for_each_extent():
    with refused(ShapeError, "2 names are given 1 value"):

        @T.prim_func
        def program(a: T.Tensor((4, 4))):
            with T.Kernel(1):
                for i, j in T.Parallel(4):  # here
                    a[i, j] = 0


def test_a_parameter_needs_an_annotation():
    with pytest.raises(ProgramError, match="the parameter 'b' needs a tensor or scalar annotation"):

        @T.prim_func
        def program(a: T.Tensor((4,)), b):
            pass


def test_a_python_error_keeps_its_traceback_and_leaves_no_trace_open():
    with pytest.raises(AssertionError, match="too wide") as caught:

        @T.prim_func
        def program(a: T.Tensor((4,))):
            with T.Kernel(1):
                for _ in T.Parallel(4):
                    assert a.shape[0] < 4, "too wide"

    assert any("too wide" in str(entry.statement) and entry.name == "program" for entry in caught.traceback)
    with pytest.raises(ProgramError, match="outside a tile program"):
        T.alloc_shared(4, "float32")


@pytest.mark.parametrize("check", [T.device_assert, T.assume])
def test_the_interpreter_stops_at_a_false_claim(check):
    @T.prim_func
    def program(a: T.Tensor((4,))):
        with T.Kernel(4) as block:
            check(a[block] < 3)  # here

    kernel = zellige.compile(program, target="interpreter")
    kernel(torch.zeros(4))
    with refused(ExecutionError, "assert|assume"):
        kernel(torch.arange(4.0))


def test_a_promise_about_sizes_is_tested_at_each_call_that_launches(backend):
    n = T.dynamic("n")

    @T.prim_func
    def program(a: T.Tensor((n,))):
        with T.Kernel(n, threads=1) as i:
            T.assume(n % 4 == 1)  # here
            a[i] = i

    for size in (0, 5):
        assert_same(run(backend, program, Out(torch.zeros(size))), torch.arange(size))
    with refused(ArgumentError, "T.assume"):
        run(backend, program, torch.zeros(6))


def test_true_claims_and_hints_change_nothing(backend):
    n = T.dynamic("n")

    @T.prim_func
    def program(a: T.Tensor((n,))):
        assert n > 0
        T.assume(n % 8 == 0)
        with T.Kernel(n // 8, 3, threads=32) as (part, only):
            T.use_swizzle(2, order="column")
            T.annotate_min_blocks_per_sm(2)
            T.pdl_sync()
            for i in T.Parallel(8):
                assert only < 3 and a.shape[0] > i
                if only == 1:
                    a[part * 8 + i] = i
            T.pdl_trigger()

    assert_same(run(backend, program, Out(torch.zeros(40))), torch.arange(40) % 8)


def test_tiles_print_once_for_each_block_and_scalars_on_each_thread(capfd):
    @T.prim_func
    def program():
        with T.Kernel(2, threads=3):
            pair = T.alloc_fragment(2, "int32")
            T.fill(pair, 7)
            T.print(pair, msg="tile %d")
            T.print(T.get_thread_binding(), "thread")

    zellige.compile(program, target="interpreter")()
    one_block = ["tile %d pair[0] = 7", "tile %d pair[1] = 7", "thread 0", "thread 1", "thread 2"]
    assert capfd.readouterr().out.splitlines() == one_block * 2


def test_the_manual_names_everything_on_t_and_nothing_else():
    manual = (Path(__file__).parents[2] / "docs" / "tile-language.md").read_text()
    supported, missing = manual.split("## Not available")
    assert [name for name in re.findall(r"`(\w+)`", missing) if hasattr(T, name)] == []
    assert {name for name in T.__all__ if not re.search(rf"[`.]{name}\b", supported)} == set()
    assert {name for name in re.findall(r"\bT\.(\w+)", supported) if not hasattr(T, name)} == set()
