"""The commands that describe this machine: `doctor` and `cache`."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from argparse import Namespace
from collections.abc import Callable
from importlib import metadata
from typing import Any

import zellige
from zellige.errors import ZelligeError
from zellige.runtime import cache

_PACKAGES = ("torch", "numpy", "ml_dtypes", "llvmlite", "cuda-bindings", "nvidia-cuda-nvrtc", "ascendnpu-ir")


def _cache_summary() -> str:
    entries = cache.entries()
    size = f"{sum(entry.size_bytes for entry in entries) / 2**20:.1f} of {cache.limit_bytes() / 2**20:g} MiB"
    summary = f"{len(entries)} entries, {size}, in {cache.folder()}"
    if not cache.allows(os.R_OK):
        return f"{summary}, which cannot be read"
    return summary if cache.allows(os.W_OK) else f"{summary}, which is read-only"


def cache_command(options: Namespace) -> int:
    if options.verb == "size":
        print(_cache_summary())
        return 0
    print(f"removed {cache.clear()} entries from {cache.folder()}")
    if cache.allows(os.R_OK | os.W_OK):
        return 0
    print(f"zellige: the cache may not be empty: it has {_cache_summary()}", file=sys.stderr)
    return 1


def _version(package: str) -> str:
    for name in (package, f"{package}-cu12"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return "not installed"


def _doubling_kernel(target: str) -> zellige.JITKernel:
    import zellige.language as T

    @T.prim_func
    def double(x: T.Tensor((256,), "float32"), out: T.Tensor((256,), "float32")):  # type: ignore[no-untyped-def,valid-type]
        with T.Kernel(1):
            for i in T.Parallel(256):
                out[i] = 2 * x[i]

    return zellige.compile(double, out_idx=-1, target=target)


def _try_device(device: str, target: str = "") -> None:
    import torch

    kernel = _doubling_kernel(target or device.partition(":")[0])
    x = torch.arange(256.0, device=device)
    assert torch.equal(kernel(x), x + x), "it gave wrong values"


def _cpu() -> str:
    from llvmlite import binding

    _try_device("cpu")
    return f"runs kernels on {binding.get_host_cpu_name()}, {os.cpu_count()} threads"


def _nvrtc() -> str:
    _doubling_kernel("cuda")
    return "compiles kernels"


def _gpus() -> str:
    from zellige.cuda import driver
    from zellige.runtime.arrays import torch_with_cuda

    driver.api()
    torch_with_cuda()
    names = []
    for ordinal in range(driver.device_count()):
        _try_device(f"cuda:{ordinal}")
        names.append("{0.name} ({0.arch})".format(driver.device_info(ordinal)))
    return f"runs kernels on {', '.join(names)}"


def _ascend_simulator() -> str:
    _try_device("cpu", "simulator:ascend950")
    return "Huawei's compiler accepts kernels, and they run on this processor"


def _ascend_card() -> str:
    from zellige import kernels
    from zellige.runtime.arrays import torch_with_npu

    torch = torch_with_npu()
    _try_device("npu", "ascend")
    x = torch.randn(1, 2, 100, 128, generator=torch.Generator().manual_seed(0)).half()
    checks: dict[str, Callable[[Any], Any]] = {
        "swiglu_forward": lambda x: kernels.quant.swiglu_forward(x[0, 0].float(), "fp32"),
        "topk_gate": lambda x: kernels.moe.topk_gate(x[0, 0].float(), 4),
        "gemm": lambda x: kernels.gemm(x[0, 0], x[0, 1].T),
        "attention": lambda x: kernels.attention(x, x, x, causal=True),
    }
    for name, check in checks.items():
        agrees = torch.allclose(check(x.to("npu")).cpu().float(), check(x).float(), rtol=1e-2, atol=1e-2)
        assert agrees, f"{name} gave other values than on the CPU"
    return f"runs kernels on {torch.npu.get_device_name()}; {', '.join(checks)} agree with the CPU"


def _report(label: str, probe: Callable[[], str]) -> bool:
    try:
        text, works = probe(), True
    except (ZelligeError, ImportError, OSError, AssertionError) as error:
        text, works = f"unavailable: {error}".replace("\n", f"\n{'':18}"), False
    print(f"{label:20}{text}")
    return works


def doctor(options: Namespace) -> int:
    """Exits with 0 if some device runs kernels."""
    python = f"Python {platform.python_version()}, {platform.platform()}"
    print(f"{'zellige':20}{zellige.__version__}, on {python}")
    for package in _PACKAGES:
        print(f"{package:20}{_version(package)}")
    has_cpu = _report("CPU", _cpu)
    _report("NVRTC", _nvrtc)
    has_gpu = _report("GPU", _gpus)
    _report("Ascend simulator", _ascend_simulator)
    has_npu = _report("Ascend card", _ascend_card)
    _report("cache", _cache_summary)
    return 0 if has_cpu or has_gpu or has_npu else 1
