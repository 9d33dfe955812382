"""The CUDA driver, through `cuda-bindings`: devices, their primary contexts, and errors."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from zellige.cuda.target import native_arch
from zellige.errors import DeviceError

INSTALL_HINT = "install Zellige with its `cuda` extra: pip install '.[cuda]' in its folder"
_LEAST_VERSION = 12, 0
_DRIVER_HINT = "install an NVIDIA driver for CUDA 12 (525 or later), or pass CPU tensors"


@functools.cache
def api() -> Any:
    """The initialised driver module."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError("running on a GPU needs the package cuda-bindings", hint=INSTALL_HINT) from error
    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # The bindings raise their own types when libcuda is missing.
        status = error
    if (found := _version(driver)) and found < _LEAST_VERSION:
        message = "the NVIDIA driver is too old: it is for CUDA {}.{}".format(*found)
        raise DeviceError(message, hint=_DRIVER_HINT)
    if status:
        cause = getattr(status, "name", "the driver library was not found")
        raise DeviceError(f"no NVIDIA GPU can be used ({cause})", hint=_DRIVER_HINT)
    return driver


def _version(driver: Any) -> tuple[int, int] | None:
    try:
        status, number = driver.cuDriverGetVersion()
    except Exception:
        return None
    return (number // 1000, number % 1000 // 10) if number and not status else None


def version() -> tuple[int, int] | None:
    """The latest CUDA that the driver knows. It loads machine code of that major version and earlier ones."""
    return _version(api())


@functools.cache
def library() -> Any:
    """The same driver through ctypes, for calls so frequent that the bindings' conversions would show."""
    api()
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def failure(status: int, action: str) -> DeviceError:
    result = api().CUresult(status)
    _, text = api().cuGetErrorString(result)
    return DeviceError(f"the CUDA driver could not {action}: {text.decode()} ({result.name})")


def checked(result: tuple[Any, ...], action: str) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0]:
        raise failure(result[0], action)
    return result[1] if len(result) > 1 else None


def device_count() -> int:
    try:
        return int(checked(api().cuDeviceGetCount(), "count the devices"))
    except DeviceError:
        return 0


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    arch: str
    multiprocessors: int
    shared_bytes_per_block: int
    shared_bytes_per_multiprocessor: int


def _device(index: int) -> Any:
    return checked(api().cuDeviceGet(index), f"open GPU {index}")


@functools.cache
def device_info(index: int) -> DeviceInfo:
    driver, device = api(), _device(index)

    def attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(key, device), f"describe GPU {index}"))

    return DeviceInfo(
        name=checked(driver.cuDeviceGetName(256, device), f"name GPU {index}").split(b"\0")[0].decode(),
        arch=native_arch(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_bytes_per_multiprocessor=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
    )


@functools.cache
def _primary_context(index: int) -> Any:
    return checked(api().cuDevicePrimaryCtxRetain(_device(index)), f"open GPU {index}")


def _current_context() -> int:
    context = ctypes.c_void_p()
    library().cuCtxGetCurrent(ctypes.byref(context))
    return context.value or 0


def is_primary(context: int, index: int) -> bool:
    return context == int(_primary_context(index))


def is_current(index: int) -> bool:
    return is_primary(_current_context(), index)


def ensure_context(index: int) -> None:
    """Give a thread that has no context yet the first GPU's, as CUDA's runtime would, if it is to use that.

    Any other context would change which device torch takes to be the current one.
    """
    if index == 0 and not _current_context():
        checked(api().cuCtxSetCurrent(_primary_context(index)), f"select GPU {index}")


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """Make the device's primary context, which torch also uses, this thread's current one."""
    checked(api().cuCtxPushCurrent(_primary_context(index)), f"select GPU {index}")
    try:
        yield
    finally:
        api().cuCtxPopCurrent()
