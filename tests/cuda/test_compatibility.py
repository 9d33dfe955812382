"""Other GPUs, drivers and NVRTCs than this machine's."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as bindings
from cuda.bindings import nvrtc as nvrtc_bindings
from one_step_programs import elementwise, product

import zellige
from zellige.cuda import driver, launch, nvrtc
from zellige.cuda.backend import CudaBackend
from zellige.entry import targets
from zellige.entry.kernel import launches
from zellige.errors import DeviceError
from zellige.export.processors import Processor
from zellige.runtime.backend import Caveats, Options

NEGATE = elementwise("float32", lambda x: -x)


def compiled(program, arch, caveats=Caveats(), options=Options()):  # noqa: B008
    kernel = launches(program.func)[0]
    return kernel, CudaBackend(arch).compile(kernel, options, caveats)


@pytest.fixture
def loaded_on(monkeypatch):
    def load(device, kernel, binary):
        monkeypatch.setattr(
            driver, "device_info", lambda _: driver.DeviceInfo("GPU", device, 40, 99000, 10**5)
        )
        monkeypatch.setattr(targets, "gpu_count", lambda: 1)
        monkeypatch.setattr(launch, "load", lambda kernel, binary, index: binary)
        return CudaBackend(binary.meta["arch"]).load(kernel, binary, 0)

    return load


@pytest.mark.parametrize(
    ("built_for", "device", "outcome"),
    [
        ("sm_80", "sm_89", "as it is"),
        ("sm_90", "sm_90a", "as it is"),
        ("sm_100f", "sm_103", "as it is"),
        ("sm_120", "sm_121", "as it is"),
        ("sm_80", "sm_87", "rebuilt"),
        ("sm_100", "sm_120", "rebuilt"),
        ("sm_89", "sm_86", "refused"),
        ("sm_90a", "sm_100", "refused"),
        ("sm_100a", "sm_103", "refused"),
        ("sm_100f", "sm_120", "refused"),
    ],
)
def test_machine_code_runs_where_cuda_says_it_does(loaded_on, built_for, device, outcome):
    kernel, binary = compiled(NEGATE, built_for)
    try:
        assert outcome == ("as it is" if loaded_on(device, kernel, binary) is binary else "rebuilt")
    except DeviceError:
        assert outcome == "refused"
    if outcome == "as it is":
        Processor("cuda", built_for).require("the model")
    else:
        with pytest.raises(DeviceError, match=f"exported for cuda:{built_for}, and the GPU here is {device}"):
            Processor("cuda", built_for).require("the model")


@pytest.mark.parametrize("device", ["sm_90a", "sm_100", "sm_120"])
def test_a_rebuilt_kernel_pads_an_fp8_mma_only_where_it_is_not_emulated(loaded_on, device):
    kernel, binary = compiled(product("float8_e5m2", "float32", depth=16), "sm_89")
    assert ".e5m2.e5m2." in binary.source
    assert (".e5m2.e5m2." in loaded_on(device, kernel, binary).source) == (device == "sm_120")


def test_a_kernel_rebuilt_for_blackwell_clears_its_registers(loaded_on):
    source = loaded_on("sm_100", *compiled(product("bfloat16", "float32"), "sm_86")).source
    assert re.search(r"\] = \{\};", source) and not re.search(r"^ *\w+ \w+\[\d+\];", source, re.MULTILINE)


def test_a_rebuilt_kernel_keeps_its_options_and_assumes_no_more(loaded_on):
    options = Options(fast_math=True, compile_flags=("--fmad=false",))
    kernel, binary = compiled(NEGATE, "sm_80", Caveats(frozenset({0})), options)
    rebuilt = loaded_on("sm_90a", kernel, binary)
    assert rebuilt.meta["options"] == binary.meta["options"]
    assert {*rebuilt.alignments} <= {*binary.alignments}


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [16, 48, 64])
def test_an_fp8_gemm_for_ada_is_right_on_a_later_gpu(depth):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("an earlier GPU")
    a, b = (torch.randint(-3, 4, (rows, depth), device="cuda").float() for rows in (32, 8))
    kernel = zellige.compile(product("float8_e4m3fn", "float32", depth), out_idx=-1, target="cuda:sm_89")
    assert torch.equal(kernel(a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)), a @ b.T)


def test_a_kernel_waits_before_it_releases_its_dependents():
    for program in (NEGATE, product("float16", "float32")):
        source = compiled(program, "sm_90a")[1].source
        assert re.findall(r"griddepcontrol\.(\w+)", source) == ["wait", "launch_dependents"]


@pytest.mark.parametrize(("version", "has_flag"), [((12, 6), False), ((12, 8), False), ((12, 9), True)])
def test_nvrtc_12_gets_only_flags_that_it_knows(monkeypatch, version, has_flag):
    monkeypatch.setattr(nvrtc_bindings, "nvrtcVersion", lambda: (0, *version))
    monkeypatch.setattr(nvrtc, "_run", lambda source, flags, kind: (" ".join(flags), ""))
    assert ("--no-cache" in nvrtc.compile_source("", "sm_80")[0]) == has_flag


def test_an_old_nvrtc_is_named(monkeypatch):
    monkeypatch.setattr(nvrtc_bindings, "nvrtcVersion", lambda: (0, 12, 1))
    with pytest.raises(DeviceError, match=r"NVRTC 12\.1 is too old.*12\.6"):
        zellige.compile(NEGATE, target="cuda:sm_80")


def test_an_old_driver_is_named(monkeypatch):
    monkeypatch.setattr(bindings, "cuInit", lambda flags: (0,))
    monkeypatch.setattr(bindings, "cuDriverGetVersion", lambda: (0, 11080))
    with pytest.raises(DeviceError, match=r"driver is too old: it is for CUDA 11\.8"):
        driver.api.__wrapped__()


def test_a_driver_that_is_older_than_nvrtc_is_named(monkeypatch):
    kernel, binary = compiled(NEGATE, "sm_80")
    monkeypatch.setattr(driver, "api", lambda: SimpleNamespace(cuDriverGetVersion=lambda: (0, 12040)))
    monkeypatch.setattr(driver, "device_info", lambda _: driver.DeviceInfo("GPU", "sm_80", 40, 99000, 10**5))
    with pytest.raises(DeviceError, match=r"for CUDA 12\.4, and NVRTC 13\.0 compiled"):
        launch.load(kernel, replace(binary, meta={**binary.meta, "nvrtc": [13, 0]}), 0)
