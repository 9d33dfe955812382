"""The pytest marks of `tilelang.testing`. Where `cuda` is mapped to the CPU, CUDA counts as present."""

import functools
import importlib.util
import inspect
import operator
import sys
from typing import Any, NoReturn

import pytest

from zellige.compat.tilelang import devices
from zellige.entry import targets


def _has_cuda() -> bool:
    return bool(targets.gpu_count()) or targets.cuda_means_cpu


def requires_cuda(test: Any) -> Any:
    return pytest.mark.skipif(not _has_cuda(), reason="needs an NVIDIA GPU")(test)


def requires_llvm(test: Any) -> Any:
    return test


def requires_package(*packages: str) -> Any:
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    wanted = major_version, minor_version
    holds = _has_cuda() and getattr(operator, mode)(devices.compute_capability(), wanted)
    return pytest.mark.skipif(not holds, reason=f"needs compute {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
requires_cuda_or_cdna = requires_cuda
requires_rocm = requires_cdna = requires_gfx950 = pytest.mark.skip(reason="AMD GPUs are out of scope")
requires_metal = pytest.mark.skip(reason="Metal is out of scope")


def main() -> NoReturn:
    """Run the tests of the calling file."""
    sys.exit(pytest.main([inspect.stack(0)[1].filename, *sys.argv[1:]]))
