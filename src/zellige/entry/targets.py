"""Target names and the registry of backends. A backend's module is imported when it is first used."""

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from zellige.ascend.target import CHIPS, Chip, chip
from zellige.errors import ArgumentError, DeviceError
from zellige.runtime.arrays import HOST, Device, npu_count, torch_with_npu
from zellige.runtime.backend import Backend

DEFAULT_ARCH = "sm_90a"
"""What "cuda" means on a machine without a GPU, and what the simulator models."""

cuda_means_cpu = False
"""Set by `compat.cuda_on_cpu`: a kernel that names the target "cuda" then runs where its arguments are."""


class TargetName(NamedTuple):
    kind: str
    arch: str | None = None

    @property
    def device_type(self) -> str:
        return _REGISTRY[self.kind].device_type

    def __str__(self) -> str:
        return f"{self.kind}:{self.arch}" if self.arch else self.kind


def chip_of(chosen: TargetName, ordinal: int = 0) -> Chip | None:
    """The Ascend chip that a target compiles for or simulates."""
    if chosen.kind == "ascend" or (chosen.arch or "").startswith("ascend"):
        return chip(chosen.arch and chosen.arch.removeprefix("ascend"), ordinal)
    return None


class _Registration(NamedTuple):
    device_type: str
    archs: str
    """A pattern for the suffixes that it takes."""
    install: str


_GPUS = r"sm_\d{2,3}[af]?"
_REGISTRY = {
    "interpreter": _Registration("cpu", "", "pip install numpy ml_dtypes"),
    "simulator": _Registration("cpu", f"{_GPUS}|ascend(950|910b)", "pip install numpy ml_dtypes"),
    "cpu": _Registration("cpu", "", "pip install llvmlite"),
    "cuda": _Registration("cuda", _GPUS, "pip install 'cuda-bindings[all]' (the extra [cuda])"),
    "ascend": _Registration("npu", "|".join(CHIPS), "pip install ascendnpu-ir (the extra [ascend])"),
}
_SYNONYMS = {"llvm": "cpu", "c": "cpu"}


def parse(spelling: object) -> TargetName | None:
    """The target that a string or a `{"kind": ..., "arch": ...}` names; None leaves it to the arguments."""
    if spelling is None or isinstance(spelling, TargetName):
        return spelling
    if isinstance(spelling, Mapping):
        spelling = ":".join(str(spelling[key]) for key in ("kind", "arch") if key in spelling)
    if spelling == "auto":
        return None
    match = re.fullmatch(r"\s*(\w+)(?:(?::|\s+--?arch=)(\w+))?\s*", str(spelling))
    kind, arch = (_SYNONYMS.get(match[1], match[1]), match[2]) if match else (None, None)
    if kind is None or kind not in _REGISTRY or (arch and not re.fullmatch(_REGISTRY[kind].archs, arch)):
        raise ArgumentError(
            f"{spelling!r} is not a target that Zellige knows",
            hint=f"use one of {', '.join(_REGISTRY)}; cuda and simulator take a suffix such as :sm_80",
            notes=["Ascend's are ascend:950 or :910b, and simulator:ascend950 or :ascend910b"]
            * ("ascend" in str(spelling)),
        )
    return TargetName(kind, arch)


def _new_backend(chosen: TargetName, ordinal: int) -> Backend:
    kind, arch = chosen
    if kind == "interpreter":
        from zellige.interpreter import InterpreterBackend

        return InterpreterBackend()
    if kind == "cpu":
        from zellige.cpu import CpuBackend

        return CpuBackend()
    if kind == "cuda":
        from zellige.cuda.backend import CudaBackend

        is_present = arch is None and ordinal < gpu_count()
        return CudaBackend.for_device(ordinal) if is_present else CudaBackend(arch or DEFAULT_ARCH)
    if kind == "ascend":
        from zellige.ascend.backend import AscendBackend

        return AscendBackend(chip(arch, ordinal))
    if described := chip_of(chosen):
        from zellige.ascend.simulator import AscendSimulator

        return AscendSimulator(described)
    from zellige.cuda.sim import SimulatorBackend

    return SimulatorBackend(arch or DEFAULT_ARCH)


@functools.cache
def backend_for(chosen: TargetName, ordinal: int = 0) -> Backend:
    try:
        return _new_backend(chosen, ordinal)
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("zellige"):
            raise
        message = f"the target {chosen.kind!r} needs the module {error.name!r}, which is not installed"
        raise DeviceError(message, hint=_REGISTRY[chosen.kind].install) from error


def gpu_count() -> int:
    try:
        from zellige.cuda import driver
    except ImportError:
        return 0
    return driver.device_count()


ambient: ContextVar[TargetName | None] = ContextVar("zellige.target", default=None)


@contextmanager
def target(name: object) -> Iterator[None]:
    """Within the block, kernels that name no target use this one for arguments on its kind of device."""
    token = ambient.set(parse(name))
    try:
        yield
    finally:
        ambient.reset(token)


@functools.cache
def _from_environment() -> TargetName | None:
    return parse(os.environ.get("ZELLIGE_TARGET") or None)


def set_process_default(name: str) -> None:
    """Act as if ZELLIGE_TARGET had been `name` from the start."""
    parse(name)
    os.environ["ZELLIGE_TARGET"] = name
    _from_environment.cache_clear()


def _preferred() -> TargetName | None:
    return ambient.get() or _from_environment()


def for_device(device: Device) -> TargetName:
    """The target of a kernel that names none."""
    preferred = _preferred()
    if preferred and preferred.device_type == device.type:
        return preferred
    return TargetName("ascend" if device.type == "npu" else device.type)


def default_device(named: TargetName | None = None) -> Device:
    """Where a kernel runs when no argument says: as its target needs, else on the best device present."""
    chosen = named or _preferred()
    if chosen.device_type == "npu" if chosen else npu_count():
        return Device("npu", torch_with_npu().npu.current_device() if npu_count() else 0)
    if cuda_means_cpu or (chosen.device_type == "cpu" if chosen else not gpu_count()):
        return HOST
    torch = sys.modules.get("torch")
    return Device("cuda", torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0)


def default_target(device_type: str = "cpu") -> str:
    """The target that a kernel which names none gets for arguments on that kind of device."""
    return str(for_device(Device(device_type)))
