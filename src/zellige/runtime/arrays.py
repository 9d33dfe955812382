"""Arrays of any library, seen alike and never copied, and the memory that a call allocates.

Nothing here imports torch until a call needs a torch tensor or a CUDA stream.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from zellige import dtypes
from zellige.dtypes import DType
from zellige.errors import ArgumentError, DeviceError
from zellige.runtime import dlpack
from zellige.runtime.huge_pages import with_huge_pages

ALLOCATION_ALIGN_BYTES = 64
"""Every allocator below aligns to at least this."""


class Device(NamedTuple):
    type: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.type if self.type in ("cpu", "meta") else f"{self.type}:{self.ordinal}"


HOST = Device("cpu")


class ArrayView(NamedTuple):
    """What a launch needs to know of an array. Strides count elements; `owner` keeps the memory alive."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Device
    is_writable: bool
    is_torch: bool
    owner: object


def storage_dtypes(dtype: DType) -> tuple[str, ...]:
    """The names of the array dtypes that can hold `dtype`."""
    if dtype == dtypes.float4_e2m1fn:
        return "float4_e2m1fn_x2", "uint8", "int8"
    return ("float32",) if dtype == dtypes.tfloat32 else (str(dtype),)


def numpy_storage(dtype: DType) -> Any:
    return (dtypes.uint8 if dtype.bits == 4 else dtype).as_numpy()


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def view_of(value: Any, name: str) -> ArrayView:
    """Describe the argument called `name`."""
    if type(value) is ArrayView:
        return value
    if is_torch_tensor(value):
        return _view_of_tensor(value, name)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray):
        return _view_of_ndarray(value, name)
    if hasattr(value, "__dlpack__") and not isinstance(value, type):
        return _view_of_dlpack(value, name)
    got = "None" if value is None else type(value).__name__
    raise ArgumentError(
        f"argument {name!r}: expected a torch tensor, a NumPy array or a DLPack object, got {got}",
        hint="make one with torch.tensor or np.array",
    )


def _view_of_tensor(tensor: Any, name: str) -> ArrayView:
    try:
        address, strides, shape = tensor.data_ptr(), tensor.stride(), tuple(tensor.shape)
    except RuntimeError as error:
        raise ArgumentError(
            f"argument {name!r}: expected a dense tensor with memory of its own, got one without ({error})"
        ) from None
    if tensor.is_neg():
        raise ArgumentError(
            f"argument {name!r}: expected plain memory, got a lazily negated view", hint="call .resolve_neg()"
        )
    device = Device(tensor.device.type, tensor.device.index or 0)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return ArrayView(address, dtype, shape, strides, device, True, True, tensor)


@functools.cache
def _numpy_dtype_name(dtype: Any) -> str:
    return str(dtype.name if dtype.isnative else f"byte-swapped {dtype.name}")


def _view_of_ndarray(array: Any, name: str) -> ArrayView:
    item_bytes = array.itemsize or 1
    if any(step % item_bytes for step, extent in zip(array.strides, array.shape, strict=True) if extent > 1):
        raise ArgumentError(
            f"argument {name!r}: expected strides of whole {item_bytes}-byte elements, "
            f"got {array.strides} bytes",
            hint="pass a copy",
        )
    strides = tuple([step // item_bytes for step in array.strides])
    dtype = _numpy_dtype_name(array.dtype)
    return ArrayView(
        array.ctypes.data, dtype, array.shape, strides, HOST, array.flags.writeable, False, array
    )


def _view_of_dlpack(value: Any, name: str) -> ArrayView:
    try:
        device = Device(*dlpack.device_of(value))
        stream = stream_reader(device)(device.ordinal) if device.type == "cuda" else None
        exported = dlpack.export(value, stream)
    except (BufferError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"argument {name!r}: expected an array that DLPack can share, "
            f"got a {type(value).__name__} that refused ({error})"
        ) from error
    address, dtype, shape, strides, is_writable, capsule = exported
    return ArrayView(
        address, dtype, shape, strides or dense_strides(shape), device, is_writable, False, capsule
    )


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def torch_with_cuda() -> Any:
    import torch

    if not torch.cuda.is_available():
        raise DeviceError(
            f"PyTorch {torch.__version__} finds no GPU, so there is no CUDA stream to launch on",
            hint="install the NVIDIA driver and a CUDA build of torch, or use the target 'cpu'",
        )
    torch.cuda.init()
    return torch


@functools.cache
def stream_reader(device: Device) -> Callable[[int], int]:
    """A function from the ordinal of a GPU to the handle of torch's current stream there."""
    torch = torch_with_cuda()
    direct = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return direct or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)


Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], Any]
"""`allocate(shape, strides, dtype)` gives an uninitialised array; the dtype is that library's own."""


@functools.cache
def torch_allocator(device: Device) -> Allocator:
    allocate = _plain_torch_allocator(device)
    return with_huge_pages(allocate) if device.type == "cpu" else allocate


def _plain_torch_allocator(device: Device) -> Allocator:
    import torch

    # Inductor's allocators skip the dispatcher and cost less than half of torch.empty. They take
    # no device, so the one for CUDA is right only where there is no other GPU.
    if device.type == "cpu" or torch_with_cuda().cuda.device_count() == 1:
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        if direct := getattr(guards, f"_empty_strided_{device.type}", None):
            return direct
    place = torch.device(str(device))
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=place)


def allocate_ndarray(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    import numpy as np

    span = (
        1 + sum((extent - 1) * step for extent, step in zip(shape, strides, strict=True)) if all(shape) else 0
    )
    storage = np.empty(span * dtype.itemsize + ALLOCATION_ALIGN_BYTES, np.uint8)
    offset_bytes = -storage.ctypes.data % ALLOCATION_ALIGN_BYTES
    return np.ndarray(shape, dtype, storage.data, offset_bytes, [step * dtype.itemsize for step in strides])
