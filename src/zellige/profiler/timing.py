"""Times a function: with events and a cold L2 cache on a GPU, with the wall clock on a CPU."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from zellige.entry import targets
from zellige.errors import ArgumentError, UnsupportedError

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}
_BACKENDS = ("event", "cupti", "cudagraph")
_MOST_CALLS = 10_000
_GRAPH_REPLAYS = 10

Action = Callable[[], object]


class Stopwatch:
    """Times calls on one device. `flush_mib` is how much is overwritten to empty a GPU's L2 cache."""

    def __init__(self, device: torch.device, flush_mib: int = 256) -> None:
        if device.type == "npu":  # Nothing here would wait for its kernels.
            raise UnsupportedError("the profiler cannot time an Ascend card", hint="use torch_npu's profiler")
        self._device = device
        is_gpu = device.type == "cuda"
        self._flush = torch.empty(flush_mib << 18, dtype=torch.int32, device=device) if is_gpu else None

    def wait(self) -> None:
        if self._flush is not None:
            torch.cuda.synchronize(self._device)

    def samples(self, function: Action, count: int, prepare: Action | None = None) -> list[float]:
        """The milliseconds of each of `count` calls. `prepare` runs before each, off the clock."""
        if self._flush is None:
            return [self._wall_clock(function, prepare) for _ in range(count)]
        with torch.cuda.device(self._device):
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
            for start, end in events:
                if prepare:
                    prepare()
                # The flush also lets the host run ahead, so that its launch time is not counted.
                self._flush.zero_()
                start.record()
                function()
                end.record()
        self.wait()
        return [start.elapsed_time(end) for start, end in events]

    def within_budget(
        self,
        function: Action,
        warmup_ms: float,
        budget_ms: float,
        counts: tuple[int, int] = (0, 0),
        prepare: Action | None = None,
    ) -> list[float]:
        """As many samples as fit the budget. `counts`, where not 0, fixes the warm-up and timed calls."""
        start = time.perf_counter()
        (first,) = self.samples(function, 1, prepare)
        call_ms = (time.perf_counter() - start) * 1e3
        if call_ms > warmup_ms + budget_ms and not any(counts):
            return [first]
        warmup_calls, timed_calls = (min(int(ms / call_ms), _MOST_CALLS) for ms in (warmup_ms, budget_ms))
        self.samples(function, counts[0] or warmup_calls, prepare)
        return self.samples(function, counts[1] or max(timed_calls, 1), prepare)

    def in_graph(self, function: Action, count: int) -> list[float]:
        """The mean milliseconds of `count` calls in a row, for each of some replays of a CUDA graph."""
        with torch.cuda.device(self._device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(count):
                function()
        return [total / count for total in self.samples(graph.replay, _GRAPH_REPLAYS)]

    @staticmethod
    def _wall_clock(function: Action, prepare: Action | None) -> float:
        if prepare:
            prepare()
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) * 1e3


def do_bench(
    fn: Action,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    device: Any = None,
    cache_size: int = 256,
) -> Any:
    """The milliseconds that `fn()` takes on `device`, by default the best one present.

    `warmup` and `rep` are time budgets in milliseconds, unless `_n_warmup` and `_n_repeat` count the
    calls. With `quantiles` the result is a list, or one number for one quantile. "cupti" times as
    "event" does, and "cudagraph" times calls in a row with no flush between them.
    """
    for name, value, known in (("backend", backend, _BACKENDS), ("return_mode", return_mode, _SUMMARIES)):
        if value not in known:
            raise ArgumentError(f"{name}: expected one of {', '.join(known)}, got {value!r}")
    if device is None or targets.cuda_means_cpu:
        device = str(targets.default_device())
    place = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    stopwatch = Stopwatch(place, cache_size)
    stopwatch.samples(fn, 1)  # It may compile.
    samples = stopwatch.within_budget(fn, warmup, rep, (_n_warmup, _n_repeat))
    if backend == "cudagraph" and place.type == "cuda":
        samples = stopwatch.in_graph(fn, _n_repeat or max(len(samples) // _GRAPH_REPLAYS, 1))
    if quantiles is None:
        return _SUMMARIES[return_mode](samples)
    values = np.quantile(samples, quantiles).tolist()
    return values[0] if len(values) == 1 else values
