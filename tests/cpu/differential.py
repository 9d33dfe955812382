"""Runs a program on the interpreter and on the CPU backend, and compares every array."""

from unittest import mock

import numpy as np

import zellige
from zellige import dtypes
from zellige.cpu import Cpu, CpuBackend
from zellige.entry import targets
from zellige.ir import Kernel, walk
from zellige.runtime.backend import Caveats, Options

HOST = Cpu.host()
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = frozenset({"avx", "avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni", "avx512bf16"}
SSE4 = Cpu(X86, "x86-64-v2", frozenset({"sse4.2"}))
AVX2 = Cpu(X86, "haswell", _AVX2)
AVX512 = Cpu(X86, "znver4", _AVX512)
AMX = Cpu(X86, "sapphirerapids", _AVX512 | {"amx-tile", "amx-bf16", "amx-int8"})
NEON = Cpu(ARM, "neoverse-v1", frozenset({"neon", "dotprod", "bf16"}))


class _ShapedAsAvx512(Cpu):
    """Gets the vectors and masked accesses of AVX-512, which LLVM then splits for the host."""

    has_avx512 = True

    def __str__(self):
        return f"{super().__str__()} shaped as AVX-512"


def _on_host(target):
    return Cpu(HOST.triple, target.arch, target.features)


WIDE = _ShapedAsAvx512(HOST.triple, HOST.arch, HOST.features)
OTHERS = [_on_host(target) for target in (SSE4, AVX2) if HOST.is_x86 and target.features <= HOST.features]
RUNNABLE = [HOST, *([] if HOST.has_avx512 else [WIDE]), *(t for t in OTHERS if t.lanes != HOST.lanes)]


def guarded(array):
    """A copy of `array`, and the bytes that hold it between two bands of a sentinel."""
    band = 256
    storage = np.full(array.nbytes + 2 * band, 0xA5, np.uint8)
    copy = storage[band:-band].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy, storage


def run(program, arguments, target=HOST, **keywords):
    """The arrays after a call on `target`, or on the interpreter if that is None."""
    pairs = [guarded(x) if isinstance(x, np.ndarray) else (x, None) for x in arguments]
    if target is None:
        zellige.compile(program, target="interpreter", **keywords)(*(x for x, _ in pairs))
    else:
        with mock.patch.object(targets, "backend_for", lambda *_: CpuBackend(target)):
            zellige.compile(program, target="cpu", **keywords)(*(x for x, _ in pairs))
    for _, storage in pairs:
        assert storage is None or ((storage[:256] == 0xA5).all() and (storage[-256:] == 0xA5).all())
    return [x for x, storage in pairs if storage is not None]


def comparable(array):
    with np.errstate(invalid="ignore"):
        return array if array.dtype.kind in "biu" else array.astype(np.float64)


def check(program, *arguments, on=RUNNABLE, rtol=0.0):
    expected = run(program, arguments, None)
    assert any(a.tobytes() != b.tobytes() for a, b in zip(expected, _arrays(arguments), strict=True))
    for target in on:
        for got, want in zip(run(program, arguments, target), expected, strict=True):
            if rtol:
                np.testing.assert_allclose(comparable(got), comparable(want), rtol, rtol, err_msg=str(target))
            else:
                np.testing.assert_array_equal(comparable(got), comparable(want), err_msg=str(target))


def _arrays(arguments):
    return [x for x in arguments if isinstance(x, np.ndarray)]


def small_integers(shape, dtype="float32", seed=0, reach=4):
    """Every order of summing these gives one result."""
    kind = dtypes.parse(dtype)
    values = np.random.default_rng(seed).integers(-reach * kind.is_signed, reach + 1, shape)
    return values.astype(np.float32).astype(kind.as_numpy())


def sentinel(shape, dtype="float32"):
    return np.full(shape, 3, np.float32).astype(dtypes.parse(dtype).as_numpy())


def binary_of(program, target=HOST):
    (kernel,) = (stmt for stmt in walk.statements(program.func.body) if isinstance(stmt, Kernel))
    return CpuBackend(target).compile(kernel, Options(), Caveats())
