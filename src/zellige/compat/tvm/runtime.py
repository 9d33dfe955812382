"""TVM's targets, devices and arrays, and the `VirtualMachine` that calls and times a module's functions."""

import statistics
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from zellige import dtypes
from zellige.entry import targets
from zellige.errors import DeviceError, UnsupportedError
from zellige.graph.arrays import Device, NDArray, map_arrays, to_torch


class TargetName(str):
    """A target's name. Options for the host compiler are dropped: the CPU at hand decides those."""

    def __new__(cls, target: Any, host: Any = None) -> Self:
        name = str(target["kind"] if isinstance(target, dict) else target).strip()
        kind = name.partition(" ")[0]
        plain = "cuda" if kind.startswith("nvidia/") else kind if kind == "llvm" else name
        return super().__new__(cls, plain)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass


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


class BenchmarkResult:
    """The seconds that one call took, for each repetition."""

    def __init__(self, results: list[float]) -> None:
        self.results, self.min, self.max = results, min(results), max(results)
        self.mean, self.median = statistics.mean(results), statistics.median(results)
        self.std = statistics.pstdev(results)

    def __repr__(self) -> str:
        figures = (f"{n} {getattr(self, n) * 1e3:.4f}" for n in ("mean", "median", "max", "min", "std"))
        return f"Milliseconds for a call: {', '.join(figures)}"


class VirtualMachine:
    """`vm["main"](*arrays)` runs a function on `device`."""

    def __init__(
        self, rt_mod: Any, device: Device | list[Device], memory_cfg: Any = None, profile: bool = False
    ) -> None:
        self._executable, self.module = rt_mod, self
        self._device = device[0] if isinstance(device, list) else device
        self._saved: dict[str, Callable[[], Any]] = {}
        self._inputs, self._outputs = dict[str, Any](), dict[str, Any]()

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name in self._saved:
            return self._saved[name]
        function = self._executable[name]
        return lambda *args: map_arrays(function(*map_arrays(args, self._on_device)), self._result)

    def _on_device(self, array: Any) -> Any:
        is_there = NDArray(array).device == self._device
        return (NDArray(array) if is_there else tensor(array, self._device)).data

    def _result(self, array: Any) -> NDArray:
        """A function with no arrays among its arguments has run on the default device."""
        return NDArray(self._on_device(array))

    def save_function(self, func_name: str, saved_name: str, *args: Any, include_return: bool = True) -> None:
        function, there = self[func_name], map_arrays(args, self._on_device)
        self._saved[saved_name] = lambda: function(*there)

    def set_input(self, func_name: str, *args: Any) -> None:
        self._inputs[func_name] = map_arrays(args, self._on_device)

    def invoke_stateful(self, func_name: str) -> None:
        self._outputs[func_name] = self[func_name](*self._inputs[func_name])

    def get_outputs(self, func_name: str) -> Any:
        return self._outputs[func_name]

    def time_evaluator(
        self, func_name: str, dev: Device, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0,
        cooldown_interval_ms: float = 0, repeats_to_cooldown: int = 1, f_preproc: str = "",
    ) -> Callable[..., BenchmarkResult]:  # fmt: skip
        """Each repetition is the mean of `number` calls, or of as many as fill `min_repeat_ms`."""
        import torch

        from zellige.profiler.timing import Stopwatch

        if f_preproc:
            hint = "zellige.profiler.do_bench flushes caches"
            raise UnsupportedError(f"there is no {f_preproc!r}", hint=hint)
        function = self.invoke_stateful if func_name == "invoke_stateful" else self[func_name]

        def evaluate(*args: Any) -> BenchmarkResult:
            there, stopwatch = map_arrays(args, self._on_device), Stopwatch(torch.device(str(dev)), 0)
            stopwatch.samples(lambda: function(*there), 1)  # It may compile.
            means = []
            for count in range(1, repeat + 1):
                samples = stopwatch.samples(lambda: function(*there), number)
                while sum(samples) < min_repeat_ms:
                    samples += stopwatch.samples(lambda: function(*there), len(samples))
                means.append(statistics.mean(samples) / 1e3)
                time.sleep(cooldown_interval_ms / 1e3 * (count % repeats_to_cooldown == 0))
            return BenchmarkResult(means)

        return evaluate
