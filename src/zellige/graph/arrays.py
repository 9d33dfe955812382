"""Arrays at run time. `NDArray` is a NumPy array or a torch tensor with the interface that TVM expects."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from zellige import dtypes
from zellige.errors import ArgumentError


class Device(NamedTuple):
    kind: str
    ordinal: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.ordinal}"

    @property
    def exist(self) -> bool:
        from zellige.entry.targets import gpu_count

        return self.kind == "cpu" or self.ordinal < gpu_count()

    def sync(self) -> None:
        if self.kind == "cuda":
            import torch

            torch.cuda.synchronize(self.ordinal)


class ShapeTuple(tuple[int, ...]):
    """A shape at run time."""

    __slots__ = ()


def is_array(value: object) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")


def map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    """The value with each array in it changed."""
    if type(value) in (tuple, list):
        return tuple(map_arrays(item, change) for item in value)
    return change(value) if is_array(value) else value


def is_torch(value: object) -> bool:
    return hasattr(value, "is_cuda")


def to_numpy(tensor: Any) -> np.ndarray:
    """A torch tensor's values, which share its memory if it is on the host."""
    tensor, dtype = tensor.detach().cpu().resolve_neg(), dtypes.parse(tensor.dtype)
    if dtype.is_narrow_float and dtype != "float16":
        return tensor.view(dtypes.unsigned(dtype.bits).as_torch()).numpy().view(dtype.as_numpy())
    return tensor.numpy()


def to_torch(array: np.ndarray) -> Any:
    """A tensor on the array's memory, or on a copy where torch cannot describe that. Do not write to it."""

    import torch

    dtype = dtypes.parse(array.dtype)
    if not array.flags.c_contiguous or not array.dtype.isnative:
        array = np.array(array, dtype.as_numpy(), order="C")
    bits = array.view(dtypes.unsigned(dtype.bits).as_numpy())
    if array.flags.writeable:
        return torch.from_numpy(bits).view(dtype.as_torch())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(bits).view(dtype.as_torch())


def as_torch(array: Any) -> Any:
    """An array of any kind as a tensor, with no copy where there need be none."""
    data = NDArray(array).data
    return data if is_torch(data) else to_torch(data)


class NDArray:
    """Wraps `data` without copying it."""

    __slots__ = ("data",)

    def __init__(self, data: Any) -> None:
        data = data.data if isinstance(data, NDArray) else data
        self.data: Any = data if is_torch(data) else np.asarray(data)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def dtype(self) -> str:
        return dtypes.parse(self.data.dtype)

    @property
    def device(self) -> Device:
        is_cuda = getattr(self.data, "is_cuda", False)
        return Device("cuda", self.data.device.index) if is_cuda else Device("cpu")

    def numpy(self, copy: bool = True) -> np.ndarray:
        array = to_numpy(self.data) if is_torch(self.data) else self.data
        return array.copy() if copy else array

    asnumpy = numpy

    def copyfrom(self, source: Any) -> Self:
        values = NDArray(source).numpy(copy=False)
        if isinstance(source, NDArray) and source.dtype != self.dtype:
            raise ArgumentError(f"copyfrom: expected an array of {self.dtype}, got {source.dtype}")
        if values.shape != self.shape:
            raise ArgumentError(f"copyfrom: expected an array of shape {self.shape}, got {values.shape}")
        if is_torch(self.data):
            self.data.copy_(to_torch(values))
        else:
            self.data[...] = values
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(copy=bool(copy)), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.data.__dlpack_device__()

    def __repr__(self) -> str:
        return f"<NDArray shape={self.shape}, {self.device}>\n{self.numpy(copy=False)!r}"
