"""The cache on disks that refuse: each test runs a process that the operating system really stops."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from zellige.runtime import cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's capabilities and limits")

# Root ignores permission bits only through its capabilities. Without them it still owns the checkout.
PROLOGUE = """
import ctypes, os, numpy, zellige
from small_programs import scale
from zellige import cli
from zellige.cpu import CpuBackend

header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
assert os.geteuid() or ctypes.CDLL(None).capset(header, no_capabilities) == 0

compile_for_cpu = CpuBackend.compile
CpuBackend.compile = lambda *arguments: print("compiled") or compile_for_cpu(*arguments)

def run(factor):
    assert zellige.compile(scale(100, factor), out_idx=-1)(numpy.ones(100, "float32"))[99] == factor
"""


def output_of(code):
    process = subprocess.run(
        [sys.executable, "-u", "-c", PROLOGUE + code],
        cwd=Path(__file__).parent.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    return process.stdout.splitlines()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def one_entry(empty_cache):
    """A cache that holds `run(2.0)`."""
    assert output_of("run(2.0)") == ["compiled"]
    yield empty_cache
    for folder in (empty_cache, empty_cache / "kernels"):
        os.chmod(folder, 0o700)


def test_a_read_only_cache_serves_what_it_has_and_stays_as_it_is(one_entry):
    before = contents(one_entry)
    for path in (*before, one_entry / "kernels", one_entry):
        path.chmod(0o555)
    *compiled, size, removed, refusal, status = output_of(
        "run(2.0); run(3.0); run(3.0); cli.main(['cache']); print(cli.main(['cache', 'clear']))"
    )
    assert compiled == ["compiled"] * 2
    assert size.startswith("1 entries") and size.endswith("which is read-only")
    assert removed.startswith("removed 0") and refusal.endswith(size) and status == "1"
    assert contents(one_entry) == before


@pytest.mark.parametrize("closed", ["", "kernels"])
def test_a_cache_that_cannot_be_read_costs_only_time_and_says_so(one_entry, closed):
    (one_entry / closed).chmod(0)
    compiled, size = output_of("run(2.0); cli.main(['cache'])")
    assert compiled == "compiled" and size.endswith("which cannot be read")


def test_a_disk_that_fills_midway_keeps_no_draft_and_works_once_there_is_room(one_entry):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, ({}, resource.RLIM_INFINITY))"
    while_full = f"import resource; {limit.format(100)}; run(2.0); run(3.0); run(3.0)"
    with_room = f"{limit.format('resource.RLIM_INFINITY')}; print('room'); run(3.0); run(3.0)"
    assert output_of(f"{while_full}; {with_room}") == ["compiled", "compiled", "room", "compiled"]
    assert [entry.path.suffix for entry in cache.entries()] == ["", ""]
