"""Checks and times the contestants of a row, and finds what the hardware allows."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zellige.bench.rows import matrix_dtype
from zellige.cuda import driver
from zellige.cuda.target import version
from zellige.profiler.results import as_list
from zellige.profiler.timing import Stopwatch
from zellige.runtime.arrays import torch_with_cuda

MOST_ERROR = 0.02
_ROUNDS, _ROUND_MS = 3, 30
_FLOPS_PER_MULTIPROCESSOR_CLOCK = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
"""Dense bfloat16 with float32 sums, by compute capability."""
_USUAL_FLOPS_PER_MULTIPROCESSOR_CLOCK = 1024


def hardware(device: str) -> str:
    if device == "cpu":
        from llvmlite import binding

        return f"a {binding.get_host_cpu_name()} CPU, {torch.get_num_threads()} threads"
    driver.api()
    return str(torch_with_cuda().cuda.get_device_name())


def first_call(
    build: Callable[[], Callable[..., Any]], args: Sequence[Any], want: Any
) -> tuple[Any, float, float]:
    """The function, the seconds to its first result, and that result's relative error."""
    start = time.perf_counter()
    function = build()
    got = function(*args)
    seconds = time.perf_counter() - start
    pairs = zip(as_list(got), as_list(want), strict=True)
    errors = [(ours.float() - theirs.float()).norm() / theirs.float().norm() for ours, theirs in pairs]
    return function, seconds, float(torch.stack(errors).max())


def milliseconds(calls: Mapping[str, Callable[[], Any]], device: str) -> dict[str, float]:
    """The median time of each call. They take turns, so that a device that warms up favours none."""
    stopwatch = Stopwatch(torch.device(device))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            samples[name] += stopwatch.within_budget(call, 0, _ROUND_MS)
    return {name: statistics.median(times) for name, times in samples.items()}


def plain_copy(tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
    """A copy that moves as many bytes as `tensors` hold: half of them read, and half written."""
    words = sum(tensor.nbytes for tensor in tensors) // 8
    source, target = (torch.ones(words, dtype=torch.int32, device=tensors[0].device) for _ in range(2))
    return lambda: target.copy_(source)


@functools.cache
def peak_flops_per_ms(device: str) -> float:
    """A GPU's tensor cores at their highest clock. For a CPU, the best that PyTorch's matmul reaches."""
    if device == "cuda":
        info = driver.device_info(0)
        width = _FLOPS_PER_MULTIPROCESSOR_CLOCK.get(version(info.arch), _USUAL_FLOPS_PER_MULTIPROCESSOR_CLOCK)
        return float(width * info.multiprocessors * torch.cuda.get_device_properties(0).clock_rate)
    size = 1536
    a, b, out = torch.ones(3, size, size, dtype=matrix_dtype(device))
    return 2 * size**3 / min(Stopwatch(torch.device(device)).samples(lambda: torch.mm(a, b, out=out), 8))
