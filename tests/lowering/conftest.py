"""The two generations of GPU lowering, each in the simulator and on a real GPU."""

from dataclasses import dataclass

import pytest

import zellige


@dataclass(frozen=True)
class Gpu:
    kind: str
    arch: str

    @property
    def device(self):
        return "cuda" if self.kind == "cuda" else "cpu"

    @property
    def is_hopper(self):
        return self.arch == "sm_90a"

    def compile(self, prim_func, **keywords):
        return zellige.compile(prim_func, target=f"{self.kind}:{self.arch}", **keywords)


@pytest.fixture(
    params=[
        pytest.param(Gpu(kind, arch), id=f"{kind}-{arch}", marks=[pytest.mark.gpu] * (kind == "cuda"))
        for kind in ("simulator", "cuda")
        for arch in ("sm_90a", "sm_80")
    ]
)
def gpu(request):
    if request.param.kind == "cuda" and request.param.is_hopper:
        from zellige.cuda import driver

        if driver.device_info(0).arch != "sm_90a":
            pytest.skip("needs a Hopper GPU")
    return request.param
