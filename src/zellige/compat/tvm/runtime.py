"""`tvm.runtime`: devices and arrays."""

from typing import Any

import numpy as np

from zellige import dtypes
from zellige.compat.aliases import missing_names
from zellige.entry import targets
from zellige.errors import DeviceError
from zellige.graph.arrays import Device, NDArray, ShapeTuple, to_torch
from zellige.graph.arrays import NDArray as Tensor


class _Mapped(Device):
    exist = False  # A script that asks for a GPU takes its own CPU path.


def cpu(dev_id: int = 0) -> Device:
    return Device("cpu", 0)


def cuda(dev_id: int = 0) -> Device:
    return _Mapped("cpu") if targets.cuda_means_cpu else Device("cuda", dev_id)


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """`dev_type` is a name such as "cuda:1", a target, or DLPack's number."""
    kind, _, ordinal = str(dev_type).partition(" ")[0].partition(":")
    if kind in ("cuda", "nvptx", "2"):
        return cuda(int(ordinal or dev_id))
    if kind not in ("cpu", "llvm", "c", "1"):
        raise DeviceError(f"Zellige has no device {dev_type!r}", hint='use "cpu" or "cuda"')
    return cpu()


def tensor(arr: Any, device: Device | None = None) -> NDArray:
    """A copy of `arr` on a device."""
    values = np.array(NDArray(arr).numpy(copy=False), order="C")
    if device is None or device.kind == "cpu":
        return NDArray(values)
    if not device.exist:
        raise DeviceError(f"there is no device {device}")
    return NDArray(to_torch(values).to(str(device)))


def empty(shape: Any, dtype: Any = "float32", device: Device | None = None) -> NDArray:
    return tensor(np.empty(shape, dtypes.parse(dtype).as_numpy()), device)


def from_dlpack(dltensor: Any) -> NDArray:
    import torch

    return NDArray(torch.from_dlpack(dltensor))


def load_module(path: Any) -> Any:
    from zellige import export

    return export.load(path)


__getattr__ = missing_names("tvm.runtime")
