"""Runs, checks and times candidates on private copies of the inputs."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from zellige.entry.kernel import JITKernel, run_on_filled_memory, signature_of
from zellige.profiler import results as checks
from zellige.profiler.results import as_list, assert_results_close, bits_of, written_arguments
from zellige.profiler.supply import TensorSupplyType, as_tensor, private_copies
from zellige.profiler.timing import Action, Stopwatch

_MOST_DISTINCT_RESULTS = 4
_SCREENING_CALLS = 3
_ALL_ONES = 0xFF
"""In every byte of a float, it is NaN."""


class WrongResult(AssertionError):
    """A candidate ran, and its results are not those of the reference, or have a flaw that others lack."""


class Outcome(NamedTuple):
    """What a candidate that did not fail outright made of the inputs."""

    flaw: str | None = None
    """What makes it wrong if another candidate does without."""
    agreement: int | None = 0
    """Shared by the candidates that agree; None if it agrees with none that were kept."""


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
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    skip_check: bool = False
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    early_stop_factor: float = 2.0

    @property
    def tolerances(self) -> dict[str, Any]:
        return {"rtol": self.rtol, "atol": self.atol, "max_mismatched_ratio": self.max_mismatched_ratio}


def _is_constant_float(x: Any) -> bool:
    if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() > 1):
        return False
    return bool((bits_of(x) == bits_of(x)[(0,) * x.dim()]).all())


class Trials:
    """One set of inputs, which stay as they are, and what the candidates made of them."""

    def __init__(self, inputs: Sequence[Any], device: torch.device, settings: Settings) -> None:
        self._originals = [as_tensor(value) for value in inputs]
        self._settings, self._device, self._stopwatch = settings, device, Stopwatch(device)
        self._distinct_results: list[list[Any]] = []
        self._reference: tuple[Any, list[Any], list[bool]] | None = None
        # It runs now, so that an error in it is not blamed on a candidate.
        if settings.ref_prog is not None and not settings.skip_check:
            args = private_copies(self._originals)
            self._reference = settings.ref_prog(*args), args, checks.changed_arguments(self._originals, args)

    def varied(self, kernel: JITKernel) -> "Trials | None":
        """The same with random values in constant operands: a warm-up's zeros hide mistakes."""
        signature = signature_of(kernel)
        constant = [
            place
            for place, (param, x) in enumerate(zip(signature.inputs, self._originals, strict=True))
            if param in signature.read - signature.written and _is_constant_float(x)
        ]
        if not constant or self._settings.skip_check:
            return None
        inputs = private_copies(self._originals, only=[self._originals[place] for place in constant])
        generator = torch.Generator().manual_seed(0)
        try:
            for place in constant:
                inputs[place].copy_(torch.rand(inputs[place].shape, generator=generator, device="cpu"))
            return Trials(inputs, self._device, self._settings)
        except Exception:  # The tensor is expanded, or the reference does not take such values.
            return None

    def run(self, kernel: JITKernel) -> Outcome:
        """Check `kernel`, and raise if it disagrees with the reference."""
        settings, args = self._settings, self._arguments(kernel)
        start = time.perf_counter()
        results = run_on_filled_memory(kernel, args, _ALL_ONES)
        self._stopwatch.wait()
        if (seconds := time.perf_counter() - start) > settings.timeout:
            raise TimeoutError(f"one call took {seconds:.3g} s, and the timeout is {settings.timeout} s")
        if settings.skip_check:
            return Outcome()
        flaw = self._unwritten(kernel, as_list(results), args)
        if self._reference is None:
            return Outcome(flaw, self._classify([*as_list(results), *written_arguments(kernel, args)]))
        got, want = checks.results_to_compare(kernel, results, args, *self._reference)
        try:
            if settings.manual_check_prog:
                checks.apply_check(settings.manual_check_prog, got, want)
            elif not assert_results_close(got, want, **settings.tolerances):
                flaw = flaw or "a few elements miss the tolerance"
        except AssertionError as error:
            raise WrongResult(str(error)) from None
        return Outcome(flaw)

    def _unwritten(self, kernel: JITKernel, results: list[Any], args: list[Any]) -> str | None:
        """Run again with every bit of the outputs flipped beforehand. What is unwritten stays flipped."""
        signature, again = signature_of(kernel), self._arguments(kernel)
        storages = [arg.untyped_storage() for arg in again if isinstance(arg, torch.Tensor)]
        given = [
            (first, second)
            for param, first, second in zip(signature.inputs, args, again, strict=True)
            if param in signature.written - signature.read and storages.count(second.untyped_storage()) == 1
        ]
        for _, second in given:
            bits_of(second).bitwise_not_()
        pairs = (*zip(results, as_list(run_on_filled_memory(kernel, again, 0)), strict=True), *given)
        count = sum(int((bits_of(first) == ~bits_of(second)).sum()) for first, second in pairs)
        return f"it leaves {count} elements unwritten" if count else None

    def time(self, kernel: JITKernel, best_ms: float) -> float:
        """The median milliseconds of a call. One that is far behind `best_ms` gets only a few calls."""
        args, signature = self._arguments(kernel), signature_of(kernel)
        pairs = zip(signature.inputs, args, self._originals, strict=True)
        read_and_written = signature.read & signature.written
        updated = [(copy, first) for param, copy, first in pairs if param in read_and_written]

        def restore() -> None:
            for copy, first in updated:
                copy.copy_(first)

        call = functools.partial(kernel, *args)
        glance = self._stopwatch.samples(call, _SCREENING_CALLS, restore)
        if min(glance) > best_ms * self._settings.early_stop_factor:
            return statistics.median(glance)
        return self._median_ms(call, restore)

    def time_reference(self) -> float | None:
        if self._settings.ref_prog is None:
            return None
        call = functools.partial(self._settings.ref_prog, *private_copies(self._originals))
        self._stopwatch.samples(call, 1)
        return self._median_ms(call)

    def _median_ms(self, call: Action, prepare: Action | None = None) -> float:
        warmup, budget = self._settings.warmup, self._settings.rep
        return statistics.median(self._stopwatch.within_budget(call, warmup, budget, prepare=prepare))

    def _arguments(self, kernel: JITKernel) -> list[Any]:
        return private_copies(self._originals, only=written_arguments(kernel, self._originals))

    def _classify(self, results: list[Any]) -> int | None:
        for number, earlier in enumerate(self._distinct_results):
            try:
                # A workspace among the results may take its shape from the configuration.
                alike = [b if a.shape == b.shape else None for a, b in zip(results, earlier, strict=False)]
                assert_results_close(results[: len(alike)], alike, **self._settings.tolerances)
            except AssertionError:
                continue
            return number
        if len(self._distinct_results) == _MOST_DISTINCT_RESULTS:
            return None
        self._distinct_results.append(results)
        return len(self._distinct_results) - 1
