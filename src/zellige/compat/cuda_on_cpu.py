"""Lets a script that says `cuda` run on the CPU: its tensors stay on the host, and so do its kernels.

Only the functions that take a device are wrapped. A TorchFunctionMode would be shorter, but it would
slow every tensor operation down, and hold on one thread only.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.jit._builtins
import torch.utils._device

from zellige.compat.tilelang import devices
from zellige.entry import targets

_FACTORIES = (
    *("arange", "as_tensor", "asarray", "empty_strided", "eye", "linspace", "logspace", "normal"),
    *("randperm", "scalar_tensor", "tensor", "tril_indices", "triu_indices"),
    *(f"{name}{like}" for name in ("empty", "full", "ones", "zeros") for like in ("", "_like")),
    *(f"{name}{like}" for name in ("rand", "randint", "randn") for like in ("", "_like")),
)
_METHODS = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")


@functools.cache
def _start_pretending() -> None:
    print("zellige: the device 'cuda' is mapped to the CPU", file=sys.stderr)

    def is_cuda(tensor: torch.Tensor) -> bool:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return asker.partition(".")[0] not in ("torch", "zellige") and tensor.is_cpu

    torch.Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]


def _on_host(value: Any) -> Any:
    kind = value.type if isinstance(value, torch.device) else value
    if type(value) is int or (isinstance(kind, str) and kind.startswith("cuda")):
        if not torch.compiler.is_dynamo_compiling():
            _start_pretending()
        return "cpu"
    return value


def _redirected(function: Callable[..., Any], position: int | None = None) -> Callable[..., Any]:
    """`function`, with the CPU for a CUDA device that is given by name or at `position`."""

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        named.pop("pin_memory", None)
        if "device" in named:
            named["device"] = _on_host(named["device"])
        elif position is not None and position < len(args):
            args = (*args[:position], _on_host(args[position]), *args[position + 1 :])
        return function(*args, **named)

    return call


def _stay(tensor: torch.Tensor, *args: Any, **named: Any) -> torch.Tensor:
    _start_pretending()
    return tensor


class _Queued:
    """Stands for a stream. Work on the CPU is done when its call returns, so there is nothing to wait for."""

    cuda_stream = 0

    def __init__(self, *args: Any, **named: Any) -> None: ...

    def synchronize(self, other: object = None) -> None: ...

    wait = wait_stream = wait_event = synchronize


class _Stream(_Queued, contextlib.AbstractContextManager["_Stream"]):
    def __exit__(self, *error: object) -> None: ...


class _Event(_Queued):
    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return (end._seconds - self._seconds) * 1e3


class _LikeGenerator(type):
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return torch._C.Generator(_on_host(device))

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


def _constant(value: object) -> Callable[..., Any]:
    return lambda *args, **named: value


class _CudaForScripts(type(torch)):  # type: ignore[misc]
    """The type of `torch.cuda`, which gives stand-ins to everyone but torch itself."""

    stand_ins: dict[str, Any]

    def __getattribute__(self, name: str) -> Any:
        if name in _CudaForScripts.stand_ins:
            asker = sys._getframe(1).f_globals.get("__name__", "")
            if asker.partition(".")[0] != "torch":
                return _CudaForScripts.stand_ins[name]
        return super().__getattribute__(name)


def enable() -> None:
    """Map `cuda` to `cpu` for the rest of the process.

    `torch.cuda.is_available()` keeps its answer, so a script that asks takes its own CPU path.
    """
    if targets.cuda_means_cpu:
        return
    model, (major, minor) = devices.describe(), devices.compute_capability()
    targets.cuda_means_cpu = True
    properties = SimpleNamespace(
        name=model.name,
        major=major,
        minor=minor,
        multi_processor_count=model.multiprocessors,
        shared_memory_per_multiprocessor=model.shared_bytes_per_multiprocessor,
        shared_memory_per_block_optin=model.shared_bytes_per_block,
    )
    _CudaForScripts.stand_ins = {
        **dict.fromkeys(("synchronize", "set_device", "init"), _constant(None)),
        **dict.fromkeys(("Stream", "current_stream", "default_stream", "stream", "device"), _Stream),
        "Event": _Event,
        "current_device": _constant(0),
        "get_device_name": _constant(model.name),
        "get_device_capability": _constant((major, minor)),
        "get_device_properties": _constant(properties),
    }
    torch.cuda.__class__ = _CudaForScripts

    # `with torch.device(...)` knows the factories by identity, from a set that it makes once.
    torch.utils._device._device_constructors()
    factories = {name: _redirected(getattr(torch, name)) for name in _FACTORIES}
    for name, factory in factories.items():
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")
    vars(torch).update(
        factories,
        set_default_device=_redirected(torch.set_default_device, 0),
        Generator=_LikeGenerator("Generator", (), {}),
    )
    methods = {name: _redirected(getattr(torch.Tensor, name)) for name in _METHODS}
    methods["to"] = _redirected(torch.Tensor.to, 1)
    methods.update(cuda=_stay, pin_memory=_stay, record_stream=_constant(None))
    for name, method in methods.items():
        setattr(torch.Tensor, name, method)
