"""Products of fields that share words become dot instructions, and keep their values."""

import numpy as np
import pytest
from cpu.differential import AVX2, binary_of, check

import zellige.language as T


def fields_by_halves(size, shift, mask, gap=16):
    @T.prim_func
    def program(
        a: T.Tensor((size,), "int32"), b: T.Tensor((size,), "int32"), out: T.Tensor((size,), "int32")
    ):
        with T.Kernel(1):
            for i in T.Parallel(size):
                out[i] = (
                    out[i]
                    + (a[i] >> shift & mask) * T.int32(T.int16(b[i]))
                    + (a[i] >> shift + gap & mask) * (b[i] >> 16)
                )

    return program


@pytest.mark.parametrize(
    ("shift", "mask", "gap", "is_dot"),
    [
        (0, 0x7FFF, 16, True),
        (12, 15, 16, True),
        (12, 255, 16, True),
        (0, 0xFFFF, 16, False),
        (4, 15, 8, False),
    ],
)
def test_only_fields_that_fit_int16_take_the_dot_instruction(shift, mask, gap, is_dot):
    program = fields_by_halves(75, shift, mask, gap)
    check(program, *np.random.default_rng(0).integers(-(2**31), 2**31, (3, 75), np.int32))
    assert ("avx2.pmadd.wd" in binary_of(program, AVX2).source) == is_dot
