"""Runs, checks and times candidates on private copies of the inputs."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from zellige.entry.kernel import JITKernel, signature_of
from zellige.profiler.results import as_list, assert_results_close, results_to_compare, written_arguments
from zellige.profiler.supply import TensorSupplyType, as_tensor, private_copies
from zellige.profiler.timing import Stopwatch

_MOST_DISTINCT_RESULTS = 4
_SCREENING_CALLS = 3


class WrongResult(AssertionError):
    """A candidate ran, and its results are not those of the reference or of most other candidates."""


@dataclass(frozen=True)
class Settings:
    """The keywords of `autotune`. Budgets are in milliseconds, and `timeout` in seconds."""

    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Sequence[Any]] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    early_stop_factor: float = 2.0

    @property
    def tolerances(self) -> dict[str, float]:
        return {"rtol": self.rtol, "atol": self.atol, "max_mismatched_ratio": self.max_mismatched_ratio}


class Trials:
    """One set of inputs, which stay as they are, and what the candidates made of them."""

    def __init__(self, inputs: Sequence[Any], device: torch.device, settings: Settings) -> None:
        self._originals = [as_tensor(value) for value in inputs]
        self._settings, self._stopwatch = settings, Stopwatch(device)
        self._distinct_results: list[list[Any]] = []

    def run(self, kernel: JITKernel) -> int | None:
        """Run `kernel` once, and raise if it disagrees with the reference.

        Without a reference, returns a number that it shares with the kernels that it agrees with.
        """
        settings, args = self._settings, self._arguments(kernel)
        start = time.perf_counter()
        results = kernel(*args)
        self._stopwatch.wait()
        if (seconds := time.perf_counter() - start) > settings.timeout:
            raise TimeoutError(f"one call took {seconds:.3g} s, and the timeout is {settings.timeout} s")
        if settings.skip_check:
            return None
        if settings.ref_prog is None:
            return self._classify(as_list(results) or written_arguments(kernel, args))
        got, want = results_to_compare(kernel, results, args, *self._reference)
        try:
            (settings.manual_check_prog or self._compare)(got, want)
        except AssertionError as error:
            raise WrongResult(str(error)) from None
        return None

    def time(self, kernel: JITKernel, best_ms: float) -> float:
        """The median milliseconds of a call. One that is far behind `best_ms` gets only a few calls."""
        args, signature = self._arguments(kernel), signature_of(kernel)
        pairs = zip(signature.inputs, args, self._originals, strict=True)
        updated = [
            (copy, first) for p, copy, first in pairs if p in signature.written and p in signature.read
        ]

        def restore() -> None:
            for copy, first in updated:
                copy.copy_(first)

        call, settings = functools.partial(kernel, *args), self._settings
        glance = self._stopwatch.samples(call, _SCREENING_CALLS, restore)
        if min(glance) > best_ms * settings.early_stop_factor:
            return statistics.median(glance)
        return statistics.median(
            self._stopwatch.within_budget(call, settings.warmup, settings.rep, prepare=restore)
        )

    def time_reference(self) -> float | None:
        if self._settings.ref_prog is None:
            return None
        call = functools.partial(self._settings.ref_prog, *private_copies(self._originals))
        self._stopwatch.samples(call, 1)
        return statistics.median(
            self._stopwatch.within_budget(call, self._settings.warmup, self._settings.rep)
        )

    def prepare_reference(self) -> None:
        """Run the reference now, so that an error in it is not blamed on a candidate."""
        if self._settings.ref_prog is not None and not self._settings.skip_check:
            _ = self._reference

    @functools.cached_property
    def _reference(self) -> tuple[Any, list[Any]]:
        assert self._settings.ref_prog is not None
        args = private_copies(self._originals)
        return self._settings.ref_prog(*args), args

    def _arguments(self, kernel: JITKernel) -> list[Any]:
        return private_copies(self._originals, only=written_arguments(kernel, self._originals))

    def _compare(self, got: list[Any], want: list[Any]) -> None:
        assert_results_close(got, want, **self._settings.tolerances)

    def _classify(self, results: list[Any]) -> int | None:
        for number, earlier in enumerate(self._distinct_results):
            try:
                self._compare(results, earlier)
            except AssertionError:
                continue
            return number
        if len(self._distinct_results) == _MOST_DISTINCT_RESULTS:
            return None
        self._distinct_results.append(results)
        return len(self._distinct_results) - 1
