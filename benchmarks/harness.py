"""Runs a suite's cases: many processes compile at once, and then one at a time is timed.

A suite is a file with `RULES` and `cases(options)`. This process never starts CUDA, so that its forks can,
and they need not import anything again. A suite's own top level must not start CUDA either.
"""

import collections
import contextlib
import fcntl
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from zellige.bench.clocks import Clocks
from zellige.bench.records import OURS, Record

GPU = os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
"""Asking the driver, even through NVML, would leave CUDA unusable in forks."""
DEVICE = "cuda" if GPU else "cpu"
CLOCKS = Clocks(DEVICE)
CORES = len(os.sched_getaffinity(0))
FORK = multiprocessing.get_context("fork")
_CACHES = "ZELLIGE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TILELANG_CACHE_DIR"
_TIMING_LIMIT_S = 30 if GPU else 600


class Entry(NamedTuple):
    """One side of a row, compiled and checked."""

    row: str
    side: str
    """`OURS`, a variant of ours whose name starts so, or a peer."""
    clock: Callable[[], float | dict[str, float]] | None
    """Reads one of `CLOCKS`. It gives milliseconds, or figures with `ms` among them."""
    figures: dict[str, float] | None = None
    floor_ms: float = 0
    sample: Sequence[np.ndarray] | None = None
    """Results that must agree with those of the row's other sides, which are in other processes."""


class Case(NamedTuple):
    name: str
    jobs: Sequence[Callable[[], Iterable[Entry]]]
    """Each runs in a process of its own, unless the suite is `pooled`."""
    gib: float = 3
    """The GPU memory that a job needs."""


class Rules(NamedTuple):
    packages: Sequence[str] = ()
    """The distributions whose versions go with the rows."""
    cold: bool = False
    """Whether each process starts with empty caches, as first calls need."""
    pooled: bool = False
    """Whether a process takes many jobs. Their clocks should then hold little memory."""
    per_core: float = 1
    turns: int = 2
    """The sides of a row take turns. Each job's best turn counts, and several jobs give their mean."""


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def rotation(make, most=40):
    """Sets of inputs from `make` that together exceed a GPU's L2 cache."""
    first = make()
    size = sum(x.nbytes for x in torch.utils._pytree.tree_leaves(first) if torch.is_tensor(x))
    return [first, *(make() for _ in range(min(max(200_000_000 // max(size, 1), 3), most) if GPU else 1))]


def replayed(function, make, most=40):
    """A clock that makes its inputs when it is read, so that rows which wait hold no memory."""
    return lambda: CLOCKS.replayed(function, rotation(make, most))


def floor_ms(size_bytes=0, flops=0):
    """At the rates that a plain copy and cuBLAS's bfloat16 reach on Hopper. 0 on other hardware."""
    name = torch.cuda.get_device_name() if GPU else ""
    bytes_per_ms = 4.3e9 if "H200" in name else 3.0e9 if "H100" in name else None
    return max(size_bytes / bytes_per_ms, flops / 800e9) if bytes_per_ms else 0


def scratch(name):
    """A path for a job's file, which lasts until the job has been timed."""
    return os.path.join(os.environ["ZELLIGE_BENCH_FOLDER"], name)


@contextlib.contextmanager
def alone():
    """One job at a time does this, for work that needs much memory."""
    with open(scratch("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


def _attempt(work: Callable[[], Any]) -> Any:
    """The result, or the failure as text."""
    try:
        return work()
    except Exception:
        return traceback.format_exc(-4)[-1500:]
    finally:
        with contextlib.suppress(RuntimeError):  # A fault has spoilt the context, and is reported already.
            torch.cuda.empty_cache()


def _serve(jobs, rules, folder, pipe):
    os.environ["ZELLIGE_BENCH_FOLDER"] = folder
    if rules.cold:
        own = tempfile.mkdtemp(dir=folder)
        os.environ |= {variable: os.path.join(own, variable) for variable in _CACHES}
    clocks = {}
    for _, job in jobs:
        torch.manual_seed(0)
        entries = _attempt(lambda job=job: list(job()))
        if not isinstance(entries, str):
            clocks |= {entry[:2]: entry.clock for entry in entries}
            entries = [entry._replace(clock=None) for entry in entries]
        pipe.send(entries)
    while True:
        pipe.send(_attempt(clocks[pipe.recv()]))


class _Worker:
    def __init__(self, jobs, rules, folder):
        self.jobs, (self.pipe, far) = jobs, FORK.Pipe()
        self.process = FORK.Process(target=_serve, args=(jobs, rules, folder, far))
        self.process.start()
        far.close()

    def answer(self, seconds, question=None):
        try:
            if question:
                self.pipe.send(question)
            if self.pipe.poll(max(seconds, 0)):
                return self.pipe.recv()
        except (EOFError, OSError):
            return "the process died"
        self.process.kill()
        return "out of time"


def _distance(ours, theirs):
    """Equal infinities, such as masked logits, count as equal."""
    ours, theirs = (np.where((ours == theirs) & np.isinf(ours), 0, x) for x in (ours, theirs))
    return np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), 1e-30)


def _measure(row, seats, turns):
    """A row's record, or a failure as text. `seats` are its entries, each with its worker."""
    seats, best = sorted(seats, key=lambda seat: seat[0].side != OURS), collections.defaultdict(dict)
    for entry, worker in seats * turns:
        figures = worker.answer(_TIMING_LIMIT_S, entry[:2])
        if isinstance(figures, str):
            return f"{entry.side}: {figures}"
        figures = (figures if isinstance(figures, dict) else {"ms": figures}) | (entry.figures or {})
        own = best[entry.side]
        own[worker] = min(figures, own.get(worker, figures), key=lambda each: each["ms"])
    means = {side: statistics.fmean(each["ms"] for each in own.values()) for side, own in best.items()}
    sides = {side: next(iter(own.values())) | {"ms": means[side]} for side, own in best.items()}
    samples = [entry.sample for entry, _ in seats if entry.sample is not None]
    for other in samples[1:]:
        distances = _attempt(lambda b=other: [_distance(*pair) for pair in zip(samples[0], b, strict=True)])
        if isinstance(distances, str) or not distances or not all(each < 0.01 for each in distances):
            return f"the sides' results differ: {distances}"
    return Record(row, sides, max(entry.floor_ms for entry, _ in seats))


def _waves(cases, most_processes, gib):
    wave = []
    for case in cases:
        needs = [each.gib for each in (*wave, case) for _ in each.jobs]
        if wave and (len(needs) > most_processes or sum(needs) > gib):
            yield wave
            wave = []
        wave.append(case)
    yield wave


def _run_wave(wave, rules, processes, limit_s):
    jobs = [(case.name, job) for case in wave for job in case.jobs]
    processes = min(processes, len(jobs)) if rules.pooled else len(jobs)
    rows, failures = collections.defaultdict(dict), collections.defaultdict(list)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        workers = [_Worker(jobs[first::processes], rules, folder) for first in range(processes)]
        start = time.monotonic()
        try:
            for worker in workers:
                for name, _ in worker.jobs:
                    entries = worker.answer(start + limit_s - time.monotonic())
                    if isinstance(entries, str):
                        failures[name].append(entries)
                    else:
                        for entry in entries:
                            rows[name].setdefault(entry.row, []).append((entry, worker))
            print(f"({processes} processes compiled in {time.monotonic() - start:.0f} s)", flush=True)
            for case in wave:
                results = [_measure(*row, rules.turns) for row in rows[case.name].items()]
                failures[case.name] += [result for result in results if isinstance(result, str)]
                yield case, [result for result in results if isinstance(result, Record)], failures[case.name]
        finally:
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                worker.process.join(10)


def run(cases, rules, gib, processes=None, limit_s=600):
    """Yields each case with its records and its failures. `gib` is the GPU memory that all may use."""
    processes, again = processes or int(CORES * (rules.per_core if GPU else 1)), []
    if rules.pooled:
        waves, processes = [cases], int(max(min(processes, gib / max(case.gib for case in cases)), 1))
    else:
        waves = _waves(cases, processes, gib)
    for wave in waves:
        for case, records, failures in _run_wave(wave, rules, processes, limit_s):
            signs = ["out of memory", *["CUDA error", "the process died"] * rules.pooled]
            if len(wave) > 1 and any(sign in failure for sign in signs for failure in failures):
                again.append(case._replace(gib=2 * case.gib))  # Another case may be to blame.
            else:
                yield case, records, failures
    for wave in _waves(again, processes, gib) if again else ():
        yield from _run_wave(wave, rules._replace(pooled=False), processes, limit_s)
