"""Workers, external symbols, other processors and large sizes."""

import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cpu.differential import ARM, AVX2, AVX512, HOST, NEON, SSE4, X86, binary_of, check, run, small_integers

import zellige
import zellige.language as T
from zellige.cpu import Cpu, toolchain
from zellige.cpu.emit.entry import PYTHON_FUNCTIONS
from zellige.errors import DeviceError, ResourceError


@T.prim_func
def quantise(x: T.Tensor((64, T.dynamic("n")), "bfloat16"), y: T.Tensor((64, 1000), "float8_e4m3fn")):
    with T.Kernel(64) as row:
        values, peak = T.alloc_fragment((1000,), "float32"), T.alloc_fragment((1,), "float32")
        for j in T.Parallel(1000):
            v = T.float32(T.float16(x[row, j]))
            values[j] = T.exp(v) + T.log(v) + T.tanh(v) + T.erf(v) + T.pow(v, v) + T.rsqrt(v)
        T.reduce_absmax(values, peak, dim=0)
        for j in T.Parallel(1000):
            y[row, j] = values[j] / peak[0]


@pytest.mark.parametrize(
    ("target", "register"),
    [(SSE4, "xmm"), (AVX2, "ymm"), (AVX512, "zmm"), (NEON, ".4s")],
    ids=["sse4", "avx2", "avx512", "neon"],
)
def test_maths_and_narrow_floats_are_vector_code_that_calls_no_library(target, register):
    assembly = toolchain.assembly(binary_of(quantise, target).source, target)
    called = set(re.findall(r"^\s*(?:callq?|bl)\s+\*?([A-Za-z_]\w*)", assembly, re.MULTILINE))
    assert {"work"} < called <= {"work", *PYTHON_FUNCTIONS}
    assert assembly.count(register) > 200


def test_code_for_another_processor_is_not_loaded():
    foreign = Cpu(ARM, "generic", frozenset({"neon"})) if HOST.is_x86 else Cpu(X86, "x86-64", frozenset())
    bfloat16, float8 = T.bfloat16.as_numpy(), T.float8_e4m3fn.as_numpy()
    with pytest.raises(DeviceError, match="cannot run code for"):
        run(quantise, [np.ones((64, 1000), bfloat16), np.zeros((64, 1000), float8)], foreign)


def test_tiles_that_memory_cannot_hold_are_reported():
    @T.prim_func
    def huge(y: T.Tensor((4,), "int64")):
        with T.Kernel(1):
            tile = T.alloc_shared((1 << 30, 1 << 26), "int64")
            for i in T.Parallel(4):
                tile[y[i], i] = i
            for i in T.Parallel(4):
                y[i] = tile[y[i], 0]

    with pytest.raises(ResourceError, match=r"cannot allocate \d+ bytes"):
        run(huge, [np.zeros(4, np.int64)])


def test_offsets_beyond_32_bits():
    size, stride = (1 << 32) + 64, 600_000_000

    @T.prim_func
    def far(x: T.Tensor((size,), "int8"), at: T.Tensor((32,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(32):
                x[(1 << 32) + i] = x[at[i] * stride] + 1

    # Untouched pages of a new array take no memory.
    x, at = np.zeros(size, np.int8), np.arange(32, dtype=np.int32) % 8
    x[::stride] = np.arange(8)
    zellige.compile(far, target="cpu")(x, at)
    assert x[1 << 32 :].tolist() == [*(at + 1), *[0] * 32]


def test_python_threads_may_launch_one_kernel_at_once():
    @T.prim_func
    def double(x: T.Tensor((512, 1024))):
        with T.Kernel(512) as row:
            for j in T.Parallel(1024):
                x[row, j] *= 2

    kernel, arrays = (
        zellige.compile(double, target="cpu"),
        [np.full((512, 1024), n, np.float32) for n in range(4)],
    )
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: [kernel(x) for _ in range(10)], arrays))
    assert all((x == n * 1024).all() for n, x in enumerate(arrays))


MEETING = """
    import os, sys
    import numpy as np
    import zellige, zellige.language as T

    @T.prim_func
    def meet(arrived: T.Tensor((1,), "int32"), seen: T.Tensor((3,), "int32"), patience: T.int64):
        # Each block waits for the others, so all three see 3 only if they run at once.
        with T.Kernel(3, threads=1) as block:
            T.atomic_add(arrived[0], 1)
            for _ in T.serial(1000):
                tries = T.alloc_var("int64")
                while arrived[0] < 3 and tries < patience:
                    tries += 1
            seen[block] = arrived[0]

    kernel = zellige.compile(meet, target="cpu")

    def seen(patience):
        result = np.zeros(3, np.int32)
        kernel(np.zeros(1, np.int32), result, patience)
        return result.tolist()

    assert seen(10**7) == [3, 3, 3] and "torch" not in sys.modules
    import torch
    torch.set_num_threads(1)
    assert seen(1000) == [1, 2, 3]
    torch.set_num_threads(3)
    assert seen(10**7) == [3, 3, 3]
    if hasattr(os, "fork"):
        if (child := os.fork()) == 0:
            os._exit(seen(10**7) != [3, 3, 3])
        assert os.waitpid(child, 0)[1] == 0
"""


def test_workers_run_without_torch_follow_its_count_and_survive_a_fork(tmp_path):
    script = tmp_path / "meeting.py"
    script.write_text(textwrap.dedent(MEETING))
    subprocess.run(
        [sys.executable, script], env={**os.environ, "OMP_NUM_THREADS": "3"}, check=True, timeout=100
    )


def test_a_long_kernel_shares_functions_among_its_loops():
    @T.prim_func
    def long(x: T.Tensor((5, 40), "int32"), rounds: T.int32):
        with T.Kernel(1):
            tile, top = T.alloc_fragment((5, 40), "int32"), T.alloc_fragment((5,), "int32")
            bias = T.alloc_var("int32")
            T.copy(x, tile)
            for step in T.serial(rounds):
                for _ in list(range(12)):
                    T.reduce_max(tile, top, dim=1)
                    bias += top[step]
                    for i, j in T.Parallel(5, 40):
                        tile[i, j] = (tile[i, j] * 3 + top[i] + bias + step) % 101
            T.copy(tile, x)

    check(long, small_integers((5, 40), "int32", reach=50), 2, on=[HOST])
    source = binary_of(long).source
    assert source.count("define internal i1 @part") < 10 < source.count("call i1 @part")


def test_a_microkernel_in_a_function_of_its_own_can_prefetch():
    @T.prim_func
    def long(a: T.Tensor((9, T.dynamic("k"))), c: T.Tensor((9, 9))):
        with T.Kernel(1):
            tile, total = T.alloc_shared((9, 9), "float32"), T.alloc_fragment((9, 9), "float32")
            T.clear(total)
            for step in T.Pipelined(3):
                T.copy(a[0, 9 * step], tile)
                T.gemm(tile, tile, total)
                for _ in list(range(25)):
                    T.copy(total, c)

    check(long, small_integers((9, 27)), small_integers((9, 9)), on=[HOST])
    assert "prefetch" in binary_of(long).source.partition("@block(")[0]


def test_the_copies_of_a_product_of_few_rows_fetch_ahead():
    @T.prim_func
    def few(b: T.Tensor((T.dynamic("k"), 16)), c: T.Tensor((2, 16))):
        with T.Kernel(1):
            tile, total = T.alloc_shared((16, 16), "float32"), T.alloc_fragment((2, 16), "float32")
            T.clear(total)
            for step in T.Pipelined(3):
                T.copy(b[16 * step, 0], tile)
                T.gemm(tile[:2, :], tile, total)
            T.copy(total, c)

    check(few, small_integers((48, 16)), small_integers((2, 16)), on=[HOST])
    assert "prefetch" in binary_of(few).source
