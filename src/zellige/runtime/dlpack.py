"""Reads DLPack capsules.

`numpy.from_dlpack` takes neither narrow floats nor GPU memory, and `torch.from_dlpack` drops the
read-only flag. A capsule is only read here, never consumed, so its producer still frees it.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

_DEVICE_TYPES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}  # 3 is pinned memory and 13 is managed
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu", 17: "float4_e2m1fn"}
_READ_ONLY, _COPIED = 1, 2
_LEGACY_DEFAULT_STREAM = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32), ("minor", c_uint32), ("context", c_void_p), ("deleter", c_void_p),
        ("flags", c_uint64), ("tensor", _Tensor),
    )  # fmt: skip


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(array: Any) -> tuple[str, int]:
    code, ordinal = array.__dlpack_device__()
    device_type = _DEVICE_TYPES.get(int(code), f"DLPack device type {int(code)}")
    return device_type, 0 if device_type == "cpu" else ordinal


def export(array: Any, stream: int | None) -> tuple[int, str, tuple[int, ...], Any, bool, object]:
    """Ask `array` for its memory, ready for use on the CUDA `stream` if there is one.

    Gives its address, dtype, shape, strides if any, whether it is writable, and a capsule that keeps it.
    """
    ordering = {} if stream is None else {"stream": stream or _LEGACY_DEFAULT_STREAM}
    try:
        capsule = array.__dlpack__(max_version=(1, 1), **ordering)
    except TypeError:
        capsule = array.__dlpack__(**ordering)
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        if versioned.major != 1:
            raise BufferError(f"it speaks DLPack {versioned.major}, and Zellige speaks 1")
        tensor, flags = versioned.tensor, versioned.flags
    elif name == b"dltensor":
        tensor, flags = _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    else:
        raise BufferError("its capsule is already used")
    if flags & _COPIED:
        raise BufferError("it gave a copy")
    dtype = _NAMED_TYPES.get(tensor.code) or f"{_SIZED_TYPES.get(tensor.code, 'opaque')}{tensor.bits}"
    dtype += "" if tensor.lanes == 1 else f"_x{tensor.lanes}"
    shape, strides = (tuple(each[: tensor.ndim]) if each else () for each in (tensor.shape, tensor.strides))
    return (tensor.data or 0) + tensor.byte_offset, dtype, shape, strides, not flags & _READ_ONLY, capsule
