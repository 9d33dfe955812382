"""Fixtures for every test: a private disk cache, and the backends and devices to run on."""

import gc
import os
from dataclasses import dataclass

import pytest

import zellige
from zellige.entry.targets import gpu_count


def pytest_configure(config):
    # OpenMP's idle threads spin by default, and would take the cores from the other workers.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("ZELLIGE_VERIFY", "1")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")


def pytest_collection_finish():
    # The collector would spend a sixth of the run in walking torch's modules and the tests themselves.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def seeded():
    import torch  # Not before OpenMP's settings are made.

    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    # Workers of one xdist run share the parent of their temporary folders, and so one cache.
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "zellige-cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZELLIGE_CACHE_DIR", str(folder))
        patch.delenv("ZELLIGE_TARGET", raising=False)
        yield folder


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    folder = tmp_path / "empty-cache"
    folder.mkdir()
    monkeypatch.setenv("ZELLIGE_CACHE_DIR", str(folder))
    return folder


@dataclass(frozen=True)
class BackendUnderTest:
    name: str
    device: str

    def compile(self, prim_func, **keywords):
        return zellige.compile(prim_func, **{"target": self.name, **keywords})


def _compile_with_nvrtc_too(monkeypatch):
    """The simulator runs IR, so only NVRTC can see a fault in the source that is printed from it."""
    from zellige.cuda.backend import CudaBackend
    from zellige.cuda.sim import SimulatorBackend
    from zellige.runtime import cache

    simulate = SimulatorBackend.compile

    def compile_both(self, kernel, options, caveats):
        binary = simulate(self, kernel, options, caveats)
        cache.compile_kernel(CudaBackend("sm_90a"), kernel, options, caveats)
        return binary

    monkeypatch.setattr(SimulatorBackend, "compile", compile_both)


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["interpreter", "simulator", "cpu", CUDA])
def backend(request, monkeypatch):
    """Each backend in turn, which is the default target meanwhile."""
    name = request.param
    if name == "simulator":
        _compile_with_nvrtc_too(monkeypatch)
    with zellige.target(name):
        yield BackendUnderTest(name, "cuda" if name == "cuda" else "cpu")


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param
