"""Arrays of any library, seen alike and never copied, and the memory that a call allocates.

Nothing here imports torch until a call needs a torch tensor or a CUDA stream.
"""

import functools
import importlib
import math
import operator
import sys
from collections.abc import Callable, Sequence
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


def expected(name: str, problem: str, **details: Any) -> ArgumentError:
    """`problem` says what the argument should be, and then what it is."""
    return ArgumentError(f"argument {name!r}: expected {problem}", **details)


def view_of(value: Any, name: str) -> ArrayView:
    """Describe the argument called `name`."""
    if type(value) is ArrayView:
        return value
    refuse_other_meanings(value, name)
    if is_torch_tensor(value):
        return _view_of_tensor(value, name)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray):
        return _view_of_ndarray(value, name)
    if hasattr(value, "__dlpack__") and not isinstance(value, type):
        return _view_of_dlpack(value, name)
    got = "None" if value is None else type(value).__name__
    problem = f"a torch tensor, a NumPy array or a DLPack object, got {got}"
    raise expected(name, problem, hint="make one with torch.tensor or np.array")


@functools.cache
def _changes_operators(kind: type) -> bool:
    """Whether this is a subclass of an array that gives its memory a meaning of its own."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and issubclass(kind, torch.Tensor):
        plain, hooks = (torch.Tensor, torch.nn.Parameter), {"__torch_function__", "__torch_dispatch__"}
    elif numpy and issubclass(kind, numpy.ndarray):
        plain = numpy.ndarray, numpy.memmap
        hooks = {"__array_ufunc__", "__array_function__", "__array_wrap__"}
    else:
        return False
    inherited = {base for each in plain for base in each.__mro__}
    return any(hooks & vars(base).keys() for base in kind.__mro__ if base not in inherited)


def refuse_other_meanings(value: object, name: str) -> None:
    """A mask, a unit or a scale that a subclass keeps beside its memory would be ignored."""
    kind: Any = type(value)
    if _changes_operators(kind):
        plain = ".as_subclass(torch.Tensor)" if is_torch_tensor(value) else ".view(np.ndarray)"
        hint = f"if its memory holds its values, call {plain}; to trace, use torch_backend.custom_op"
        problem = f"a plain array, got a {kind.__name__}, which has operators of its own"
        raise expected(name, problem, hint=hint)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two indices give one element."""
    axes = sorted((abs(step), extent) for step, extent in zip(strides, shape, strict=True) if extent > 1)
    span, is_nested = 1, True
    for step, extent in axes:
        is_nested &= step >= span
        span += step * (extent - 1)
    if is_nested or not all(shape) or math.prod(shape) > span:
        return not is_nested and all(shape)

    import numpy as np

    offsets = functools.reduce(np.add.outer, (step * np.arange(extent) for step, extent in axes))
    return bool(np.unique(offsets).size < offsets.size)


@functools.cache
def _plain_keys(device_type: str) -> int:
    """The dispatch keys of a tensor whose values are just its memory."""
    core = sys.modules["torch"]._C
    place = DEVICE_KINDS[device_type].dispatch_key
    names = place, "ADInplaceOrView", f"Autograd{place}", f"Autocast{place}"
    keys = [core.DispatchKeySet(getattr(core.DispatchKey, name)) for name in names]
    return int(functools.reduce(operator.or_, keys).raw_repr())


def _view_of_tensor(tensor: Any, name: str) -> ArrayView:
    try:
        address, strides, shape = tensor.data_ptr(), tensor.stride(), tuple(tensor.shape)
    except RuntimeError as error:
        raise expected(name, f"a dense tensor with memory of its own, got one without ({error})") from None
    torch, kind = sys.modules["torch"], tensor.device.type
    if kind in DEVICE_KINDS and torch._C._dispatch_keys(tensor).raw_repr() & ~_plain_keys(kind):
        keys = str(torch._C._dispatch_keys(tensor)).removeprefix("DispatchKeySet")
        is_negated = tensor.is_neg()
        got = "a lazily negated view" if is_negated else f"a tensor with the dispatch keys {keys}"
        hint = "call .resolve_neg()" if is_negated else "pass a dense copy, or use torch_backend.custom_op"
        raise expected(name, f"plain memory, got {got}", hint=hint)
    device = Device(tensor.device.type, tensor.device.index or 0)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return ArrayView(address, dtype, shape, strides, device, True, True, tensor)


@functools.cache
def _numpy_dtype_name(dtype: Any) -> str:
    return str(dtype.name if dtype.isnative else f"byte-swapped {dtype.name}")


def _view_of_ndarray(array: Any, name: str) -> ArrayView:
    item_bytes = array.itemsize or 1
    if any(step % item_bytes for step, extent in zip(array.strides, array.shape, strict=True) if extent > 1):
        problem = f"strides of whole {item_bytes}-byte elements, got {array.strides} bytes"
        raise expected(name, problem, hint="pass a copy")
    strides = tuple([step // item_bytes for step in array.strides])
    dtype, is_writable = _numpy_dtype_name(array.dtype), array.flags.writeable
    return ArrayView(array.ctypes.data, dtype, array.shape, strides, HOST, is_writable, False, array)


def _view_of_dlpack(value: Any, name: str) -> ArrayView:
    try:
        device = Device(*dlpack.device_of(value))
        reader = stream_reader(device)
        stream = reader(device.ordinal) if reader else None
        address, dtype, shape, strides, is_writable, capsule = dlpack.export(value, stream)
    except (BufferError, TypeError, ValueError) as error:
        got = f"a {type(value).__name__} that refused ({error})"
        raise expected(name, f"an array that DLPack can share, got {got}") from error
    strides = strides or dense_strides(shape)
    return ArrayView(address, dtype, shape, strides, device, is_writable, False, capsule)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(extent, 1) for extent in shape[axis + 1 :]) for axis in range(len(shape)))


def torch_with_cuda() -> Any:
    import torch

    if not torch.cuda.is_available():
        raise DeviceError(
            f"PyTorch {torch.__version__} finds no GPU, so there is no CUDA stream to launch on",
            hint="install the NVIDIA driver and a CUDA build of torch, or use the target 'cpu'",
        )
    torch.cuda.init()
    return torch


def _cuda_stream_reader() -> Callable[[int], int]:
    return torch_with_cuda()._C._cuda_getCurrentRawStream


@functools.cache
def npu_count() -> int:
    """The Ascend cards that torch can use."""
    try:
        return int(importlib.import_module("torch_npu").npu.device_count())
    except ImportError:
        return 0


def torch_with_npu() -> Any:
    if not npu_count():
        hint = "install the driver, CANN and torch_npu, or use the target 'simulator:ascend950'"
        raise DeviceError("PyTorch finds no Ascend card", hint=hint)
    return sys.modules["torch"]


def _npu_stream_reader() -> Callable[[int], int]:
    npu = torch_with_npu().npu
    return lambda ordinal: npu.current_stream(ordinal).npu_stream


Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], Any]
"""`allocate(shape, strides, dtype)` gives an uninitialised array; the dtype is that library's own."""


class DeviceKind(NamedTuple):
    """What the launcher needs of the place where a backend's arguments live.

    `dispatch_key` is torch's name for it, and `present` counts them. `streams`, if it has any,
    makes its `stream_reader`. `for_large` wraps its allocator for large arrays.
    """

    dispatch_key: str
    present: Callable[[], int]
    streams: Callable[[], Callable[[int], int]] | None = None
    for_large: Callable[[Allocator], Allocator] = lambda allocate: allocate


DEVICE_KINDS = {
    "cpu": DeviceKind("CPU", lambda: 1, for_large=with_huge_pages),
    "cuda": DeviceKind("CUDA", lambda: torch_with_cuda().cuda.device_count(), _cuda_stream_reader),
    "npu": DeviceKind("PrivateUse1", npu_count, _npu_stream_reader),
}
"""By a backend's `device_type`."""


@functools.cache
def stream_reader(device: Device) -> Callable[[int], int] | None:
    """A function from an ordinal to the handle of the current stream there, if such devices have streams."""
    kind = DEVICE_KINDS.get(device.type)
    return kind.streams() if kind and kind.streams else None


@functools.cache
def torch_allocator(device: Device) -> Allocator:
    return DEVICE_KINDS[device.type].for_large(small_torch_allocator(device))


@functools.cache
def small_torch_allocator(device: Device) -> Allocator:
    """As good as `torch_allocator` below `huge_pages.LEAST_BYTES`, and quicker."""
    import torch

    # Inductor's allocators skip the dispatcher and cost less than half of torch.empty. They take
    # no device, so they are right only where there is no other of its kind.
    if DEVICE_KINDS[device.type].present() == 1:
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        if direct := getattr(guards, f"_empty_strided_{device.type}", None):
            return direct
    place = torch.device(str(device))
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=place)


def allocate_ndarray(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    import numpy as np

    last = sum((extent - 1) * step for extent, step in zip(shape, strides, strict=True))
    span = last + 1 if all(shape) else 0
    storage = np.empty(span * dtype.itemsize + ALLOCATION_ALIGN_BYTES, np.uint8)
    offset_bytes = -storage.ctypes.data % ALLOCATION_ALIGN_BYTES
    return np.ndarray(shape, dtype, storage.data, offset_bytes, [step * dtype.itemsize for step in strides])
