"""Fault kinds 28 and 29: cache keys, and damaged or contended caches."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from small_programs import add, scale

import zellige
from zellige.cpu import CpuBackend
from zellige.runtime import cache
from zellige.runtime.backend import Binary

FIXTURES = Path(__file__).parent / "fixtures"
KEY = "0123456789abcdef" * 4
X = np.arange(100, dtype=np.float32)


@pytest.fixture
def compilations(empty_cache, monkeypatch):
    """The names of the kernels that reached the CPU backend."""
    names, compile_for_cpu = [], CpuBackend.compile

    def counted(self, kernel, *rest):
        names.append(kernel.name)
        return compile_for_cpu(self, kernel, *rest)

    monkeypatch.setattr(CpuBackend, "compile", counted)
    return names


def run_scale(n=100, factor=2.0, **keywords):
    out = zellige.compile(scale(n, factor), out_idx=-1, **keywords)(X[:n])
    assert out.tobytes() == (X[:n] * np.float32(factor)).tobytes()


def test_an_equal_program_is_read_from_disk_whatever_came_between(compilations):
    run_scale()
    zellige.compile(add(), target="cpu")
    run_scale()
    run_scale(pass_configs={"tl.disable_vectorize_256": True})
    assert compilations == ["scale", "add"]


def test_whatever_changes_the_code_changes_the_key(compilations):
    changes = [{}, {"factor": 3.0}, {"factor": 0.0}, {"factor": -0.0}, {"factor": 2.0000002}, {"n": 99}]
    changes += [{"pass_configs": {"tl.enable_fast_math": True}}]
    for change in changes:
        run_scale(**change)
    assert len(compilations) == len(changes)


def test_a_stored_binary_serves_another_out_idx(compilations):
    assert zellige.compile(add(100), out_idx=2)(X, X).tolist() == (2 * X).tolist()
    out = np.empty_like(X)
    assert zellige.compile(add(100))(X, X, out) is None
    assert out.tolist() == (2 * X).tolist()


def test_architectures_do_not_share_entries(empty_cache):
    for arch in ("sm_80", "sm_90a", "sm_80"):
        zellige.compile(scale(100, 2.0), target=f"cuda:{arch}")
    assert len(cache.entries()) == 2


def flip_a_bit(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: flip_a_bit(data, 8),
        lambda data: flip_a_bit(data, 200),
        lambda data: flip_a_bit(data, len(data) - 40),
    ],
)
def test_a_damaged_entry_is_rebuilt(compilations, damage):
    run_scale()
    (entry,) = cache.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    run_scale()
    run_scale()
    assert len(compilations) == 2


def test_an_entry_under_another_kernels_name_is_a_miss(compilations):
    run_scale(factor=2.0)
    run_scale(factor=3.0)
    first, second = cache.entries()
    shutil.copy(first.path, second.path)
    run_scale(factor=2.0)
    run_scale(factor=3.0)
    assert len(compilations) == 3


def test_a_folder_that_cannot_be_made_costs_only_time(compilations, empty_cache, monkeypatch):
    (empty_cache / "file").touch()
    monkeypatch.setenv("ZELLIGE_CACHE_DIR", str(empty_cache / "file" / "cache"))
    run_scale()
    run_scale()
    assert len(compilations) == 2


def test_a_disabled_cache_is_neither_read_nor_written(compilations):
    run_scale()
    zellige.disable_cache()
    try:
        run_scale()
        run_scale(factor=5.0)
    finally:
        zellige.enable_cache()
    assert (len(compilations), len(cache.entries())) == (3, 1)


WORKER = """
import os, sys, numpy, zellige
from small_programs import scale

if sys.argv[1] == "dies":
    os.replace = lambda *paths: os.kill(os.getpid(), 9)
for factor in (2.0, 3.0):
    assert zellige.compile(scale(100, factor), out_idx=-1)(numpy.ones(100, "float32"))[99] == factor
assert "torch" not in sys.modules
"""


def test_processes_that_race_or_die_leave_a_cache_that_works(compilations):
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, role],
            cwd=Path(__file__).parent.parent,
            env={**os.environ, "PYTHONHASHSEED": str(seed)},
        )
        for seed, role in enumerate(["dies"] * 5 + ["lives"] * 11)
    ]
    assert [worker.wait(120) for worker in workers][5:] == [0] * 11
    assert sum(entry.path.suffix != ".part" for entry in cache.entries()) == 2
    run_scale(factor=2.0)
    run_scale(factor=3.0)
    assert compilations == []


@pytest.mark.parametrize("moment", [(CpuBackend, "compile"), (os, "replace"), (CpuBackend, "load")])
def test_ctrl_c_during_compilation_leaves_a_function_and_a_cache_that_work(empty_cache, moment):
    function = zellige.jit(out_idx=-1)(lambda factor: scale(100, factor))
    with mock.patch.object(*moment, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        function(2.0)(X)
    assert function(2.0)(X).tolist() == (2 * X).tolist()
    assert [entry.path.suffix == ".part" for entry in cache.entries()] == [False]


def test_version_1_of_the_format_is_read_and_written(empty_cache):
    binary = Binary(b"\0\n\xff", "source\né", {"threads": 128}, ((0, 16),), ((0, 1),), ("a note",))
    cache.write_binary(KEY, binary)
    stored = empty_cache / "kernels" / KEY
    assert stored.read_bytes() == (FIXTURES / "kernel-v1.entry").read_bytes()
    assert cache.read_binary(KEY) == binary


def test_the_entries_used_longest_ago_go_when_the_cache_is_full(empty_cache, monkeypatch):
    monkeypatch.setenv("ZELLIGE_CACHE_LIMIT_MIB", "0.35")
    keys = [cache.key_of(number) for number in range(4)]
    for seconds, key in enumerate(keys[:3]):
        cache.write("kernels", key, {}, bytes(100_000))
        os.utime(empty_cache / "kernels" / key, (seconds, seconds))
    cache.read("kernels", keys[0])
    cache.write("kernels", keys[3], {}, bytes(100_000))
    assert [cache.read("kernels", key) is not None for key in keys] == [True, False, True, True]


def test_clearing_removes_only_our_own_files(empty_cache):
    cache.write("tuning", KEY, {})
    foreign = empty_cache / "tuning" / "notes.txt"
    foreign.touch()
    assert cache.clear() == 1
    assert [*foreign.parent.iterdir()] == [foreign]
