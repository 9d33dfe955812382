"""Launches through ACL, CANN's runtime library, on the tensors and streams of `torch_npu`."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint32, c_void_p
from typing import Any

from zellige.ascend.emit.statements import NAME
from zellige.ascend.target import Chip
from zellige.errors import DeviceError
from zellige.runtime.arrays import torch_with_npu
from zellige.runtime.backend import Binary

_OPTION_MAGIC = 2
_MAGIC_OF_MIXED_CODE, _MAGIC_OF_VECTOR_CODE = 0x43554245, 0x41415246


class _LoadOption(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("value", c_uint32 * 4))


class _LoadOptions(ctypes.Structure):
    _fields_ = (("options", ctypes.POINTER(_LoadOption)), ("count", c_size_t))


@functools.cache
def library() -> Any:
    try:
        return ctypes.CDLL("libascendcl.so")
    except OSError as error:
        raise DeviceError(f"cannot load ACL: {error}", hint="source the set_env.sh of CANN") from None


def _call(name: str, *arguments: object) -> None:
    if code := getattr(library(), name)(*arguments):
        raise DeviceError(f"{name} failed with the ACL error {code}")


def load(binary: Binary, chip: Chip, ordinal: int) -> Callable[..., Sequence[int]]:
    torch = torch_with_npu()
    magic = _MAGIC_OF_MIXED_CODE if binary.meta["uses_cube"] else _MAGIC_OF_VECTOR_CODE
    options = _LoadOptions(ctypes.pointer(_LoadOption(_OPTION_MAGIC, (magic,))), 1)
    handle, function, signals = c_void_p(), c_void_p(), c_void_p()
    with torch.npu.device(ordinal):
        size = c_size_t(len(binary.code))
        _call("aclrtBinaryLoadFromData", binary.code, size, byref(options), byref(handle))
        _call("aclrtBinaryGetFunction", handle, NAME.encode(), byref(function))
        if "ffts" in chip.features:
            _call("aclrtGetHardwareSyncAddr", byref(signals))
    hidden = [signals.value or 0] * ("ffts" in chip.features)

    def run(stream: int, cores: int, addresses: list[int | None], scalars: list[Any], count: int) -> Any:
        with torch.npu.device(ordinal):
            # torch's allocator gives this memory only to later work on the same stream.
            size = cores * binary.meta["workspace_bytes"]
            workspace = size and torch.empty(size, dtype=torch.uint8, device="npu")
            flags: Any = count and torch.zeros(count, dtype=torch.int32, device="npu")
            if count:
                # torch queues its launches on the host. Asking for the stream hands them over first.
                stream = torch.npu.current_stream().npu_stream
            pointers = [*hidden, 0, size and workspace.data_ptr()]
            pointers += [flags.data_ptr() if address is None else address for address in addresses]
            layout = "P" * len(pointers) + "".join(scalar._type_ for scalar in scalars) + "iii0q"
            packed = struct.pack(layout, *pointers, *(scalar.value for scalar in scalars), cores, 1, 1)
            arguments = ctypes.create_string_buffer(packed, len(packed))
            launch = function, c_uint32(cores), c_void_p(stream), None, arguments, c_size_t(len(packed))
            _call("aclrtLaunchKernelWithHostArgs", *launch, None, c_size_t(0))
            return flags.tolist() if count else ()

    return run
