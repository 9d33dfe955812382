"""The clocks of `zellige bench` and of every script in benchmarks/. All but `once` give milliseconds."""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from zellige.profiler.timing import Action, Stopwatch


def once(call: Action, timer: Callable[[], float] = time.perf_counter) -> tuple[Any, float]:
    """The result, and the seconds that it took."""
    start = timer()
    return call(), timer() - start


def fastest(call: Action, count: int = 5) -> float:
    """For work on the CPU. One thread's own time leaves out what other processes take."""
    timer = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    return min(timeit.repeat(call, timer=timer, number=1, repeat=count)) * 1e3


class Clocks(NamedTuple):
    """On the CPU all but `host` give the fastest call."""

    device: str

    def flushed(self, call: Action, by_reading: bool = False) -> float:
        """The median call behind a flush of the L2 cache. A read leaves it no dirty lines to write back."""
        if self.device == "cpu":
            return fastest(call)
        read = torch.zeros(1 << 28, dtype=torch.int32, device=self.device).max if by_reading else None
        stopwatch = Stopwatch(torch.device(self.device), 0 if by_reading else 256)
        return statistics.median(stopwatch.samples(call, 23, read)[3:])

    def replayed(self, function: Callable[..., Any], inputs: Sequence[Sequence[Any]]) -> float:
        """A call's share of the median replay of a CUDA graph that has one for each set of inputs."""

        def each() -> None:
            for args in inputs:
                function(*args)

        each()
        if self.device == "cpu":
            return fastest(each) / len(inputs)
        stopwatch = Stopwatch(torch.device(self.device), 0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            each()
        return statistics.median(stopwatch.samples(graph.replay, 1)[0] for _ in range(15)) / len(inputs)

    def called(self, call: Action, count: int = 1) -> float:
        """A call's share of `count` in a row, until the GPU has finished: the median of seven tries."""
        return fastest(call) if self.device == "cpu" else statistics.median(self._tries(call, count, True))

    def host(self, call: Action, count: int) -> float:
        """The same until the last call returns: the least of seven tries."""
        return min(self._tries(call, count, False))

    def _tries(self, call: Action, count: int, waits: bool) -> list[float]:
        wait = getattr(torch, self.device).synchronize

        def run() -> None:
            for _ in range(count):
                call()
            if waits:
                wait()

        return [seconds * 1e3 / count for seconds in timeit.repeat(run, wait, number=1, repeat=7)]
