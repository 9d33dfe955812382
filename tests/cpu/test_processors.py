"""Code for hosts that this one only pretends to be."""

import re
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from one_step_programs import elementwise, product

import zellige.language as T
from zellige.cpu import Cpu, CpuBackend, toolchain
from zellige.entry.kernel import launches
from zellige.export.processors import Processor
from zellige.runtime.backend import Caveats, Options

X86, LINUX_ARM, APPLE = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "arm64-apple-darwin23.1.0"
AVX512 = "sse4.2 avx avx2 fma f16c avx512f avx512bw avx512dq avx512vl"


@pytest.fixture
def host(monkeypatch):
    def pretend(triple, cpu, on="", off="", cpuinfo=""):
        features = dict.fromkeys(on.split(), True) | dict.fromkeys(off.split(), False)
        with monkeypatch.context() as patch:
            patch.setattr(llvm, "get_process_triple", lambda: triple)
            patch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
            patch.setattr(llvm, "get_host_cpu_features", lambda: features)
            patch.setattr(Path, "read_text", lambda path: cpuinfo)
            return Cpu.host.__wrapped__()

    return pretend


def assembly(program, target):
    binary = CpuBackend(target).compile(launches(program.func)[0], Options(), Caveats())
    return toolchain.assembly(binary.source, target)


@pytest.mark.parametrize(
    ("triple", "cpu", "on", "off", "dtype", "unwanted"),
    [
        (
            X86,
            "sapphirerapids",
            AVX512,
            "avx512fp16",
            "float16",
            r"vcvtph2psx|vcvtps2phx|v\w+ph\s.*zmm.*zmm.*zmm",
        ),
        (X86, "znver4", f"{AVX512} avx512vnni avx512bf16", "avx512f", "bfloat16", r"zmm|%k\d"),
        (X86, "alderlake", "sse4.2 avx2 fma f16c avxvnni", "avx", "float32", r"ymm|\svmov"),
        (X86, "haswell", "sse4.2 avx avx2", "bmi2 fma", "float32", r"\s(s[ah][lr]x|mulx|vfn?m)"),
        (LINUX_ARM, "neoverse-v2", "neon sve2", "sve", "float32", r"\bz\d+\."),
        (LINUX_ARM, "a64fx", "neon", "", "float32", r"\bz\d+\."),
    ],
)
def test_no_feature_is_used_that_the_host_does_not_report(host, triple, cpu, on, off, dtype, unwanted):
    assert not re.findall(unwanted, assembly(elementwise(dtype, T.exp), host(triple, cpu, on, off)))


@pytest.mark.parametrize(
    ("triple", "cpu", "cpuinfo", "expected"),
    [
        (LINUX_ARM, "generic", "Features\t: fp asimd asimddp bf16\n", {"sdot", "bfdot"}),
        (LINUX_ARM, "neoverse-v2", "Features\t: fp asimd asimddp svebf16\n", {"sdot"}),
        (LINUX_ARM, "cortex-a72", "", set()),
        (APPLE, "apple-m1", "", {"sdot"}),
        (APPLE, "apple-m2", "", {"sdot", "bfdot"}),
    ],
)
def test_aarch64_gets_the_dot_products_that_it_has(host, triple, cpu, cpuinfo, expected):
    target = host(triple, cpu, cpuinfo=cpuinfo)
    text = assembly(product("int8", "int32"), target) + assembly(product("bfloat16", "float32"), target)
    assert set(re.findall(r"sdot|bfdot", text)) == expected


def test_windows_links_without_jitlink_and_at_any_distance(monkeypatch):
    windows = Cpu("x86_64-pc-windows-msvc", "haswell", frozenset({"avx2"}))
    assert "movabsq" in assembly(elementwise("float32", T.exp), windows)
    monkeypatch.setattr("sys.platform", "win32")
    monkeypatch.setattr(llvm, "create_lljit_compiler", lambda machine, use_jit_link: use_jit_link)
    assert toolchain._linker.__wrapped__() is False


def test_an_export_does_not_mind_the_systems_vendor_or_version(monkeypatch):
    for exported, present in [(X86, "x86_64-conda-linux-gnu"), (APPLE, "arm64-apple-darwin24.0.0")]:
        monkeypatch.setattr(Cpu, "host", lambda present=present: Cpu(present, "generic", frozenset()))
        Processor("cpu", "generic", exported).require("the model")
