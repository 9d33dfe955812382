"""The search: compile every candidate, check it, time it, and store the choice."""

import collections
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from tqdm import tqdm

from zellige.autotuner.trials import Outcome, Settings, Trials, WrongResult
from zellige.entry import kernel as kernels
from zellige.entry import targets
from zellige.entry.kernel import JITKernel
from zellige.errors import ArgumentError, TuningError, ZelligeWarning, calling_line
from zellige.ir.printer import show
from zellige.profiler.supply import as_tensor, make_inputs
from zellige.runtime import cache
from zellige.runtime.arrays import Device

CHOICE_VERSION = 1
_FAILURES_SHOWN = 3
_QUIET_SECONDS = 1

_log = logging.getLogger("zellige.autotuner")

Config = Mapping[str, Any]


@dataclass(frozen=True)
class AutotuneResult:
    """The best configuration. Latencies are in milliseconds; `failures` are of this process's search."""

    kernel: JITKernel
    config: dict[str, Any]
    latency: float
    ref_latency: float | None
    failures: list[tuple[dict[str, Any], Exception]] = field(default_factory=list)


@dataclass(frozen=True)
class Choice:
    """What the disk cache keeps of a search. `position` counts in the list of configurations."""

    position: int
    latency: float
    ref_latency: float | None

    def write(self, key: str) -> None:
        cache.write("tuning", key, {"version": CHOICE_VERSION, **vars(self)})

    @classmethod
    def read(cls, key: str) -> Self | None:
        record, _ = cache.read("tuning", key) or ({}, b"")
        return cls(**record) if record.pop("version", None) == CHOICE_VERSION else None


@dataclass
class _Candidate:
    position: int
    config: dict[str, Any]
    kernel: JITKernel
    latency: float = math.inf
    outcome: Outcome = field(default_factory=Outcome)


def _layout(value: Any) -> object:
    if isinstance(tensor := as_tensor(value), torch.Tensor):
        return str(tensor.dtype), tuple(tensor.shape), tensor.stride()
    return value


class Search:
    """Traces the candidates when it is made, which is quick, and does the rest in `run`."""

    def __init__(
        self, name: str, configs: Iterable[Config], build: Callable[[Config], JITKernel], settings: Settings
    ) -> None:
        self._name, self._settings = name, settings
        self._failures: list[tuple[dict[str, Any], Exception]] = []
        self._candidates: list[_Candidate] = []
        for position, config in enumerate(map(dict, configs)):
            try:
                kernel = build(config)
            except Exception as error:
                self._drop(config, error)
            else:
                kernel.config = config
                self._candidates.append(_Candidate(position, config, kernel))
        if not self._candidates and not self._failures:
            raise ArgumentError(f"configs: expected at least one configuration for {name}, got none")
        self._require_a_candidate()
        self._traced, self._untraced = self._candidates, self._failures

    @property
    def sample(self) -> JITKernel:
        """One of the candidates, for its parameters."""
        return (self._candidates or self._traced)[0].kernel

    def run(self, given: Sequence[Any] | None, favourite: JITKernel | None = None) -> AutotuneResult:
        """Tune on the inputs `given`, which stay unchanged, or else on generated ones.

        The configuration of `favourite`, an earlier winner, is kept if it is right here too.
        """
        self._candidates = [replace(candidate, latency=math.inf) for candidate in self._traced]
        self._failures = [*self._untraced]
        inputs = self.generate_inputs() if given is None else given
        device = kernels.device_for(self.sample, inputs)
        key = self._key(inputs, device)
        with torch.no_grad():
            trials = Trials(inputs, torch.device(str(device)), self._settings)
            choice = (favourite and self._choice_of(favourite)) or (key and Choice.read(key))
            if not (choice and self._still_holds(choice, trials)):
                self._compile_all(device)
                best = self._measure_all(trials)
                choice = Choice(best.position, best.latency, trials.time_reference())
                if key:
                    choice.write(key)
        best = self._candidate_at(choice)
        best.kernel.latency, best.kernel.ref_latency = choice.latency, choice.ref_latency
        _log.info("%s: chose %s, at %.4g ms", self._name, best.config, choice.latency)
        return AutotuneResult(best.kernel, best.config, choice.latency, choice.ref_latency, self._failures)

    def generate_inputs(self) -> Sequence[Any]:
        kernel, settings = self.sample, self._settings
        device = kernels.usual_device(kernel)
        # Whether a search runs depends on the cache, so it must not move the caller's random numbers.
        with torch.random.fork_rng([device.ordinal] * (device.type == "cuda")):
            if settings.supply_prog:
                inputs = [p for position, p in enumerate(kernel.params) if position not in kernel.out_idx]
                return list(settings.supply_prog(inputs))
            return make_inputs(kernels.signature_of(kernel).inputs, settings.supply_type, str(device), {})

    def _key(self, inputs: Sequence[Any], device: Device) -> str | None:
        fingerprint = targets.backend_for(kernels.target_on(self.sample, device), device.ordinal).fingerprint
        if fingerprint is None:
            return None
        is_gpu = device.type == "cuda"
        machine = torch.cuda.get_device_name(device.ordinal) if is_gpu else torch.get_num_threads()
        programs = [
            (c.position, show(c.kernel.prim_func.func), c.kernel.out_idx, kernels.options_of(c.kernel))
            for c in self._candidates
        ]
        settings = self._settings
        checks = settings.ref_prog is None, settings.skip_check, settings.tolerances
        return cache.key_of(fingerprint, machine, programs, [*map(_layout, inputs)], checks)

    def _candidate_at(self, choice: Choice) -> _Candidate:
        return next(candidate for candidate in self._candidates if candidate.position == choice.position)

    def _choice_of(self, winner: JITKernel) -> Choice | None:
        same = (c.position for c in self._candidates if c.config == winner.config)
        return next((Choice(position, winner.latency or 0, winner.ref_latency) for position in same), None)

    def _still_holds(self, choice: Choice, trials: Trials) -> bool:
        """An earlier choice has met neither this reference nor these values."""
        if self._settings.skip_check:
            return True
        try:
            outcome = trials.run((chosen := self._candidate_at(choice)).kernel)
        except Exception:
            return False
        if self._settings.ref_prog is not None and not outcome.flaw:
            return True
        # Lists of configurations tend to have their extremes at their ends.
        others = [candidate for candidate in self._candidates if candidate is not chosen]
        for witnesses in (others, others[:0:-1]):
            for witness in witnesses:
                try:
                    theirs = trials.run(witness.kernel)
                except Exception:
                    continue
                if outcome.flaw and not theirs.flaw:
                    return False
                if theirs.agreement != outcome.agreement and (outcome.flaw or not theirs.flaw):
                    return False
                break
        return True

    def _attempt_all(self, verb: str, attempt: Callable[[_Candidate], object]) -> None:
        survivors = []
        label = f"{verb} {self._name}"
        for candidate in tqdm(self._candidates, label, leave=False, unit="config", delay=_QUIET_SECONDS):
            try:
                attempt(candidate)
            except Exception as error:
                self._drop(candidate.config, error)
            else:
                survivors.append(candidate)
        self._candidates = survivors
        self._require_a_candidate()

    def _compile_all(self, device: Device) -> None:
        """NVRTC and LLVM release the GIL, so threads overlap them. Nothing is timed meanwhile."""
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "zellige-tuner")
        try:
            places = {c.position: (c.kernel, kernels.target_on(c.kernel, device)) for c in self._candidates}
            jobs = {position: pool.submit(kernels.prepare, *places[position], device) for position in places}

            def wait(candidate: _Candidate) -> None:
                try:
                    jobs[candidate.position].result(self._settings.timeout)
                except TimeoutError:
                    raise TimeoutError(f"it took over {self._settings.timeout} s to compile") from None

            self._attempt_all("compiling", wait)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _measure_all(self, trials: Trials) -> _Candidate:
        def check(candidate: _Candidate) -> None:
            candidate.outcome = trials.run(candidate.kernel)

        def measure(candidate: _Candidate) -> None:
            candidate.latency = trials.time(candidate.kernel, min(c.latency for c in self._candidates))
            _log.info("%s: %s takes %.4g ms", self._name, candidate.config, candidate.latency)

        self._attempt_all("checking", check)
        self._drop_flawed(", unlike in others")
        self._require_agreement()
        if self._candidates[1:] and (varied := trials.varied(self.sample)):
            self._compare_on(varied)
        if wrong := [failure for failure in self._failures if isinstance(failure[1], WrongResult)]:
            message = self._describe("gave wrong results and were skipped", wrong)
            warnings.warn(message, ZelligeWarning, stacklevel=2)
        self._attempt_all("timing", measure)
        return min(self._candidates, key=lambda candidate: candidate.latency)

    def _compare_on(self, varied: Trials) -> None:
        """If no candidate passes, the made-up values are to blame."""
        for candidate in self._candidates:
            try:
                candidate.outcome = Outcome(None, varied.run(candidate.kernel).agreement)
            except Exception as error:
                candidate.outcome = Outcome(f"with random values for its constant inputs, {error}")
        if self._drop_flawed(""):
            self._require_agreement()

    def _require_agreement(self) -> None:
        """With no reference nothing says which results are right: most candidates may share a mistake."""
        groups = collections.Counter(candidate.outcome.agreement for candidate in self._candidates)
        if len(groups) > 1 or groups[None] > 1:
            examples = {c.outcome.agreement: c.config for c in reversed(self._candidates)}
            raise TuningError(
                f"the configurations of {self._name} give different results",
                calling_line(),
                notes=[f"{config} is one of {groups[group]}" for group, config in examples.items()],
                hint="pass ref_prog to tell which is right, or skip_check=True if they may differ",
            )

    def _drop_flawed(self, remark: str) -> bool:
        """Unless all have a flaw. Returns whether some have none."""
        if sound := [candidate for candidate in self._candidates if not candidate.outcome.flaw]:
            for candidate in filter(lambda each: each.outcome.flaw, self._candidates):
                self._drop(candidate.config, WrongResult(f"{candidate.outcome.flaw}{remark}"))
            self._candidates = sound
        return bool(sound)

    def _drop(self, config: dict[str, Any], error: Exception) -> None:
        _log.info("%s: skipped %s: %s", self._name, config, error)
        # The frames of a traceback would keep the trial's tensors alive.
        self._failures.append((config, error.with_traceback(None)))

    def _describe(self, what: str, failures: Sequence[tuple[Config, Exception]]) -> str:
        lines = [f"{config}: {type(error).__name__}: {error}" for config, error in failures[:_FAILURES_SHOWN]]
        details = "".join(f"\n{line}" for line in lines).replace("\n", "\n  ")
        return f"{len(failures)} of the configurations of {self._name} {what}{details}"

    def _require_a_candidate(self) -> None:
        if not self._candidates:
            raise TuningError(self._describe("failed, and none is left", self._failures))
