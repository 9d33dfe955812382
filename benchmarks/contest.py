"""What gemm.py and attention.py share: inputs, checks, timing, and compiling many kernels at once."""

import argparse
import contextlib
import multiprocessing
import os
import platform
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
_PAST_THE_CACHE_BYTES = 200_000_000
_MOST_INPUT_SETS = 24


def hardware():
    return (
        torch.cuda.get_device_name()
        if GPU
        else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    )


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def rotation(make):
    """Sets of inputs from `make` that together exceed a GPU's L2 cache."""
    first = make()
    count = _PAST_THE_CACHE_BYTES // sum(tensor.nbytes for tensor in first) if GPU else 1
    return [first, *(make() for _ in range(min(max(count, 1), _MOST_INPUT_SETS)))]


def check(result, expected, tolerance=0.02):
    error = (result.float() - expected.float()).norm() / expected.float().norm()
    if not error < tolerance:
        raise ValueError(f"relative error {error:.3g}")


def microseconds(function, inputs, repeats=9):
    """On a GPU the median replay of a CUDA graph with a call for each input set; else the fastest call."""
    for arguments in inputs:
        function(*arguments)
    samples = []
    if not GPU:
        for arguments in inputs * 2:
            start = time.perf_counter()
            function(*arguments)
            samples.append((time.perf_counter() - start) * 1e6)
        return min(samples)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for arguments in inputs:
                function(*arguments)
        finally:
            graph.capture_end()
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / len(inputs))
    return statistics.median(samples)


def _compile(job):
    build, *arguments = job
    # A failure shows again, with its message, when the kernel is timed.
    with contextlib.suppress(Exception):
        build(*arguments).get_kernel_source(target=DEVICE)


def compile_all(jobs):
    """Fill the disk cache. A job is a function that returns a kernel, followed by its arguments."""
    start, jobs = time.perf_counter(), list(dict.fromkeys(jobs))
    workers = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, jobs))
    print(f"compiled {len(jobs)} kernels in {time.perf_counter() - start:.0f} s", flush=True)


def race(title, baseline_us, candidates, chosen, run):
    """Print the time that `run(candidate)` gives for each candidate, fastest first."""
    times, failures = {}, []
    for candidate in candidates:
        try:
            times[candidate] = run(candidate)
        except Exception as error:
            failures.append(f"    {candidate} failed: {str(error).splitlines()[0][:160]}")
    print(f"{title}: baseline {baseline_us:.1f} us")
    for candidate in sorted(times, key=times.get):
        mark, time_us = "*" if candidate == chosen else " ", times[candidate]
        print(f"  {mark} {time_us:8.1f} {baseline_us / time_us:.2f}x {candidate}")
    print(*failures, sep="\n", end="\n" * bool(failures), flush=True)


def main(description, compare, sweep):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sweep", action="store_true", help="time other tiles too; needs a GPU")
    wants_sweep = parser.parse_args().sweep
    if wants_sweep and not GPU:
        parser.error("--sweep needs a GPU")
    print(hardware())
    sweep() if wants_sweep else compare()
