"""`zellige demo` and `zellige bench`: our kernels, checked and timed beside the installed peers."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding

import zellige
from zellige.bench import clocks
from zellige.bench.records import OURS, Record, as_svg, duration, summary
from zellige.bench.rows import Row, rows_for
from zellige.cuda import driver
from zellige.cuda.target import version
from zellige.errors import ArgumentError
from zellige.profiler.results import as_list
from zellige.runtime.arrays import torch_with_cuda

_LIMIT = "The limit is the best of all sides and a plain copy of as many bytes, or {}."
_LIMITS = {
    "cuda": _LIMIT.format("the tensor cores' peak"),
    "cpu": _LIMIT.format("PyTorch's best matmul rate"),
}
_FLOPS_PER_MULTIPROCESSOR_CLOCK = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
"""Dense bfloat16 with float32 sums, by compute capability. Other GPUs have 1024."""


def hardware(device: str) -> str:
    if device == "cpu":
        return f"{binding.get_host_cpu_name()} CPU, {torch.get_num_threads()} of its threads"
    driver.api()
    return str(torch_with_cuda().cuda.get_device_name())


def check(got: Any, want: Any, tolerance: float = 0.02) -> float:
    """The largest relative error among the results, which must be under the tolerance."""
    pairs = zip(as_list(got), as_list(want), strict=True)
    error = torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max().item()
    if not error < tolerance:
        raise ValueError(f"its relative error is {error:.2g}")
    return error


def _floor_ms(flops: int, tensors: Sequence[torch.Tensor], device: str) -> float:
    if not flops:
        source, target = torch.ones(2, sum(x.nbytes for x in tensors) // 8, dtype=torch.int32, device=device)
        return clocks.Clocks(device).flushed(lambda: target.copy_(source))
    if device == "cpu":
        a, b, out = torch.ones(3, 1536, 1536)
        return flops / (2 * len(a) ** 3) * clocks.fastest(lambda: torch.mm(a, b, out=out))
    info = driver.device_info(0)
    width = _FLOPS_PER_MULTIPROCESSOR_CLOCK.get(version(info.arch), 1024) * info.multiprocessors
    return float(flops / (width * torch.cuda.get_device_properties(0).clock_rate))


def _race(row: Row, device: str, peers: Sequence[str]) -> Record | None:
    """None if our own result is wrong. A peer that fails is reported and left out."""
    builds: dict[str, Callable[[], Any]] = {OURS: partial(row.build, "zellige")}
    if row.peer in peers and device == "cuda" and importlib.util.find_spec(row.peer):
        builds["TileLang" if row.peer == "tilelang" else "TileKernels"] = partial(row.build, row.peer)
    if "compile" in peers and not row.flops:  # For matrices it calls the libraries that eager PyTorch does.
        builds["torch.compile"] = partial(torch.compile, row.in_torch, dynamic=False)
    if "torch" in peers:
        builds["PyTorch"] = lambda: row.in_torch
    torch.manual_seed(0)
    args, sides = row.inputs(), {}
    want = as_list(row.in_torch(*args))
    for side, build in builds.items():
        try:
            function, building_s = clocks.once(build)
            got, calling_s = clocks.once(call := partial(function, *args))
            figures = {"first_call_s": building_s + calling_s, "error": check(got, want)}
            sides[side] = figures | {"ms": clocks.Clocks(device).flushed(call)}
        except Exception as failure:
            print(f"{row.name}: {side} failed: {str(failure).strip().partition(chr(10))[0]}")
            if side == OURS:
                return None
    floor_ms = min(_floor_ms(row.flops, [*args, *want], device), *(each["ms"] for each in sides.values()))
    record = Record(row.name, sides, floor_ms)
    speed, first_s = f"speed {record.speed:.2f}, " if record.speed else "", sides[OURS]["first_call_s"]
    print(f"{row.name}: {speed}first call {first_s:.2f} s, limit {duration(record.floor_ms)}")
    for side, figures in sides.items():
        share = record.floor_ms / figures["ms"]
        print(f"  {side:14}{duration(figures['ms']):>10}{share:6.0%} {'#' * round(share * 30)}", flush=True)
    return record


def run(device: str, peers: Sequence[str], only: str, svg: Path | None, count: int | None) -> int:
    title = f"Zellige {zellige.__version__} as a share of the hardware's limit: {hardware(device)}"
    everything = list(rows_for(device))[:count]
    rows = [row for row in everything if only.lower() in row.name.lower()]
    if not rows:
        names = ", ".join(row.name for row in everything)
        raise ArgumentError(f"no row has {only!r} in its name", hint=f"the rows are {names}")
    print(f"{title}\n{_LIMITS[device]}\n", flush=True)
    records = [record for row in rows if (record := _race(row, device, peers))]
    if svg:
        svg.write_text(as_svg(title, _LIMITS[device], records))
    print(f"\nSpeed beside the fastest peer: {summary(records)}")
    print("All results match PyTorch." if len(records) == len(rows) else "Some of our results are wrong.")
    return int(len(records) < len(rows))
