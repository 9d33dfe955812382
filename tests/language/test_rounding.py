"""The rounding modes of `T.ieee_*`, against exact fractions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from language.harness import run

import zellige
import zellige.language as T

MODES = ("rz", "ru", "rd")
OPERATIONS = {
    T.ieee_add: lambda x, y: x + y,
    T.ieee_sub: lambda x, y: x - y,
    T.ieee_mul: lambda x, y: x * y,
    T.ieee_fdiv: lambda x, y: x / y,
    lambda x, y, mode: T.ieee_fmaf(x, x, y, mode): lambda x, y: x * x + y,
    lambda x, y, mode: T.ieee_fsqrt(T.abs(x), mode): lambda x, y: square_root(abs(x)),
}


def square_root(x):
    return Fraction(math.isqrt(x.numerator * x.denominator << 400), x.denominator << 200)


def towards(mode, exact, kind):
    """The neighbour of `exact` on the side that `mode` names."""
    most = Fraction(float(np.finfo(kind).max))
    near, is_up = kind(max(min(exact, most), -most)), mode == "ru" or (mode == "rz" and exact < 0)
    is_short = Fraction(float(near)) < exact if is_up else Fraction(float(near)) > exact
    with np.errstate(over="ignore"):
        return float(np.nextafter(near, kind(math.inf if is_up else -math.inf)) if is_short else near)


def every_mode(dtype, count):
    @T.prim_func
    def program(pairs: T.Tensor((count, 2), dtype), out: T.Tensor((count, 3 * len(OPERATIONS)), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(count):
                for column, (function, mode) in enumerate(itertools.product(OPERATIONS, MODES)):
                    out[i, column] = function(pairs[i, 0], pairs[i, 1], mode)

    return program


def check(backend, dtype):
    numbers = [1.0, -1.0, 3.0, 0.1, -0.7, 1e-30, -1e-45, 3e38, -2e38, 4.0]
    pairs = torch.tensor(list(itertools.product(numbers, repeat=2)), dtype=getattr(torch, dtype))
    got = run(backend, every_mode(dtype, len(pairs)), pairs)
    for (x, y), row in zip(pairs.tolist(), got.tolist(), strict=True):
        results = (operation(Fraction(x), Fraction(y)) for operation in OPERATIONS.values())
        assert row == [towards(mode, exact, getattr(np, dtype)) for exact in results for mode in MODES]
    assert got[1, :3].signbit().tolist() == [False, False, True]  # 1 + -1


def test_float32_rounds_in_each_direction(backend):
    check(backend, "float32")


@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_float64_rounds_in_each_direction_on_a_gpu(backend):
    check(backend, "float64")


def test_float64_takes_the_instructions_of_cuda():
    source = zellige.compile(every_mode("float64", 1), target="cuda:sm_90a").get_kernel_source()
    assert all(name in source for name in ("__dadd_rz", "__ddiv_ru", "__fma_rd", "__dsqrt_rz"))
