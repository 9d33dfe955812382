"""Long programs compile, and past a limit they are refused at the line that makes them so."""

import functools

import pytest
from language.harness import assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import ResourceError

Vector = T.Tensor((64,), "float32")


@pytest.mark.parametrize("fold", [sum, lambda terms: functools.reduce(T.max, terms)])
def test_one_expression_may_have_more_terms_than_python_has_frames(backend, fold):
    @T.prim_func
    def program(x: Vector, out: Vector):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                value = x[i]
                out[i] = fold([value + step for step in list(range(1000))])

    x = distinct(64)
    assert_same(run(backend, program, x), 1000 * x + 1000 * 999 // 2 if fold is sum else x + 999)


def test_unrolling_is_only_a_hint_for_a_long_loop():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(1, threads=64):
            for step in T.unroll(10**6):
                T.atomic_add(x[step % 64], 1)

    assert "#pragma unroll" not in zellige.compile(program, target="cuda:sm_90a").get_kernel_source()


def test_a_python_loop_without_end_is_stopped():
    with refused(ResourceError, "past 20,000 statements"):

        @T.prim_func
        def program(x: Vector):
            with T.Kernel(1, threads=1):
                for step, _ in enumerate(iter(int, 1)):
                    x[0] = step  # here


def test_too_many_gemms_are_refused_while_tracing():
    with refused(ResourceError, "a T.gemm counts as 150"):

        @T.prim_func
        def program(x: Vector):
            with T.Kernel(1):
                a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
                for _ in list(range(134)):
                    T.gemm(a, a, total)  # here


def test_a_fragment_too_large_to_unroll_is_refused_on_a_gpu():
    @T.prim_func
    def program(x: T.Tensor((4096, 4096), "float32")):
        with T.Kernel(1):
            whole = T.alloc_fragment((4096, 4096), "float32")
            T.fill(whole, 1)  # here
            T.copy(whole, x)

    with refused(ResourceError, "the limit is 100,000"):
        zellige.compile(program, target="cuda:sm_90a")


@pytest.mark.parametrize("dtype", ["float16", "tfloat32"])
def test_many_gemms_in_a_row(backend, dtype):
    @T.prim_func
    def program(x: T.Tensor((20, 64, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 64), dtype), T.alloc_fragment((64, 64), "float32")
            for step in list(range(20)):
                T.copy(x[step, :, :], a)
                T.gemm(a, a, total, transpose_B=step % 2 == 1, clear_accum=step == 0)
            T.copy(total, out)

    x = (distinct(20, 64, 64) % 7 - 3).half()
    products = [a @ (a.T if step % 2 else a) for step, a in enumerate(x.float())]
    assert_same(run(backend, program, x), sum(products))


def test_one_expression_may_load_many_elements(backend):
    @T.prim_func
    def program(x: T.Tensor((64, 64), "float32"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            for i, j in T.Parallel(64, 64):
                out[i, j] = sum(x[i, (j + step) % 64] for step in list(range(40)))

    x = distinct(64 * 64).reshape(64, 64)
    assert_same(run(backend, program, x), sum(x.roll(-step, 1) for step in range(40)))
