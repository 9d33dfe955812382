"""Microkernels for every dtype, transpose and awkward size."""

import numpy as np
import pytest
from cpu.differential import (
    AMX,
    AVX2,
    AVX512,
    HOST,
    NEON,
    RUNNABLE,
    WIDE,
    binary_of,
    check,
    sentinel,
    small_integers,
)

import zellige.language as T
from zellige import dtypes
from zellige.cpu import toolchain
from zellige.cpu.emit import scalars
from zellige.cpu.emit.function import Type
from zellige.cpu.gemm import plan


def matmul(tile, dtype, total, transpose_a=False, transpose_b=False, steps=2):
    m, n, k = tile
    rows, columns, depth = m + 3, n + 5, steps * k - 1
    a_shape, a_tile = ((depth, rows), (k, m)) if transpose_a else ((rows, depth), (m, k))
    b_shape, b_tile = ((columns, depth), (n, k)) if transpose_b else ((depth, columns), (k, n))

    @T.prim_func
    def product(
        a: T.Tensor(a_shape, dtype), b: T.Tensor(b_shape, dtype), c: T.Tensor((rows, columns), total)
    ):
        with T.Kernel(T.ceildiv(columns, n), T.ceildiv(rows, m)) as (x, y):
            left, right = T.alloc_shared(a_tile, dtype), T.alloc_shared(b_tile, dtype)
            sums = T.alloc_fragment((m, n), total)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(a[step * k, y * m] if transpose_a else a[y * m, step * k], left)
                T.copy(b[x * n, step * k] if transpose_b else b[step * k, x * n], right)
                T.gemm(left, right, sums, transpose_a, transpose_b, clear_accum=step == 0)
            T.copy(sums, c[y * m, x * n])

    reach = 127 if dtype == "int8" else 3
    a, b = small_integers(a_shape, dtype, 1, reach), small_integers(b_shape, dtype, 2, reach)
    return product, a, b, sentinel((rows, columns), total)


@pytest.mark.parametrize(
    "case",
    [
        ((32, 64, 16), "float32", "float32", False, False),
        ((7, 21, 5), "float32", "float32", True, True),
        ((13, 40, 24), "float16", "float16", False, True),
        ((1, 104, 9), "bfloat16", "float32", True, False),
        ((16, 1, 32), "float8_e4m3fn", "float32", False, True),
        ((9, 19, 7), "float64", "float64", False, True),
        ((10, 33, 15), "int8", "int32", False, False),
        ((5, 20, 34), "int8", "int32", True, True),
        # Whole AMX tiles, on a host that has them.
        ((48, 80, 40), "bfloat16", "float32", False, False),
        ((16, 48, 70), "bfloat16", "float32", True, True),
        ((32, 16, 70), "int8", "int32", False, True),
    ],
    ids=str,
)
def test_products(case):
    # Integer products take an instruction, which cannot be wider than the host's.
    check(*matmul(*case), on=[target for target in RUNNABLE if target is not WIDE or case[1] != "int8"])


@pytest.mark.parametrize("transposes", [(False, False), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_several_trips_may_fill_one_deeper_pair_of_tiles(dtype, transposes, monkeypatch):
    monkeypatch.setattr(plan.GemmPlan, "best_depth", 100)
    program, *arrays = matmul((16, 32, 24), dtype, "float32", *transposes, steps=6)
    assert any(note.startswith("gemm 16 x 32 x 72") for note in binary_of(program).notes)
    check(program, *arrays, on=[HOST])


def _emulated_dot(f, target, name, total, a, b):
    """The dot instructions as their manuals define them."""
    parts = 2 if name in ("dot_bfloat16", "dot_int16") else 4
    for part in range(parts):
        factors = []
        for word, is_signed in ((a, name != "dot_uint8_int8"), (b, True)):
            fields = f.bitcast(word, Type(f"i{32 // parts}", word.lanes * parts))
            field = f.resize(f.shuffle(fields, None, range(part, fields.lanes, parts)), "i32", is_signed)
            is_float = name == "dot_bfloat16"
            factors.append(f.bitcast(f.binary("shl", field, 16), total.type) if is_float else field)
        total = f.binary("f" * is_float + "add", total, f.binary("f" * is_float + "mul", *factors))
    return total


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dot", ["dot_bfloat16", "dot_int8", "dot_uint8_int8"])
def test_operands_are_packed_as_dot_instructions_take_them(monkeypatch, dot, transposed):
    total, part = (dtypes.float32, dtypes.bfloat16) if dot == "dot_bfloat16" else (dtypes.int32, dtypes.int8)
    monkeypatch.setattr(plan, "_choose_product", lambda *_: plan.Product(total, part, dot))
    monkeypatch.setattr(scalars, "dot", _emulated_dot)
    monkeypatch.setattr("zellige.runtime.cache._is_enabled", False)
    check(*matmul((7, 35, 13), part, total, transposed, transposed), on=[WIDE])


@pytest.mark.parametrize(
    ("target", "dtype", "total", "instruction"),
    [
        (AVX2, "bfloat16", "float32", "vfmadd231ps"),
        (AVX2, "int8", "int32", "vpmaddwd"),
        (AVX512, "float32", "float32", "zmm"),
        (AVX512, "bfloat16", "float32", "vdpbf16ps"),
        (AVX512, "int8", "int32", "vpdpbusd"),
        (AMX, "bfloat16", "float32", "tmm"),
        (AMX, "int8", "int32", "tmm"),
        (NEON, "float16", "float32", "fmla"),
        (NEON, "bfloat16", "float32", "bfdot"),
        (NEON, "int8", "int32", "sdot"),
    ],
    ids=lambda value: getattr(value, "cpu", value),
)
def test_each_target_gets_its_instruction(target, dtype, total, instruction):
    binary = binary_of(matmul((32, 64, 32), dtype, total, transpose_b=True)[0], target)
    assert toolchain.assembly(binary.source, target).count(instruction) >= 8


def test_operands_may_be_slices_and_change_between_trips():
    @T.prim_func
    def powers(x: T.Tensor((2, 20, 24)), y: T.Tensor((16, 16))):
        with T.Kernel(1):
            staged, total = T.alloc_shared((2, 20, 24), "float32"), T.alloc_fragment((16, 16), "float32")
            previous = T.alloc_fragment((16, 16), "float32")
            T.copy(x, staged)
            T.gemm(staged[0, 1:17, 3:11], staged[1, 2:10, 5:21], total, clear_accum=True)
            for _ in T.serial(2):
                T.copy(total, previous)
                T.gemm(previous, staged[0, 0:16, 0:16], total)
            T.copy(total, y)

    check(powers, small_integers((2, 20, 24), reach=2), sentinel((16, 16)), on=[HOST])


def test_float32_products_keep_float32_accuracy():
    program, a, b, c = matmul((16, 32, 64), "float32", "float32")
    rng = np.random.default_rng(0)
    check(program, *(rng.random(x.shape, np.float32) for x in (a, b)), c, on=[HOST], rtol=1e-6)
