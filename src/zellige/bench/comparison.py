"""`zellige bench`: our kernels beside whichever peers are installed, and beside the hardware's limit."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zellige.bench import chart, measure
from zellige.bench.rows import OURS, Row, rows_for
from zellige.errors import ArgumentError
from zellige.profiler.results import as_list

_PEERS = {"tilelang": "TileLang", "tile_kernels": "TileKernels"}
_LIMITS = {
    "cuda": "The limit is a plain copy of as many bytes, or the tensor cores at their top clock.",
    "cpu": "The limit is a plain copy of as many bytes, or PyTorch's best float32 matmul rate.",
}

Build = Callable[[], Callable[..., Any]]


def _contestants(row: Row, device: str, peers: Sequence[str]) -> Iterator[tuple[str, Build]]:
    yield "Zellige", partial(row.build, OURS)
    if row.peer and row.peer in peers and device == "cuda" and importlib.util.find_spec(row.peer):
        yield _PEERS[row.peer], partial(row.build, row.peer)
    # For matrices torch.compile calls the libraries that eager PyTorch does.
    if "compile" in peers and not row.flops:
        yield "torch.compile", partial(torch.compile, row.in_torch, dynamic=False)
    if "torch" in peers:
        yield "PyTorch", lambda: row.in_torch


def _race(row: Row, device: str, peers: Sequence[str]) -> chart.Result | None:
    """None if our own result is wrong. A peer that fails is reported and left out."""
    args = row.inputs()
    want, calls = row.in_torch(*args), dict[str, Callable[[], Any]]()
    for name, build in _contestants(row, device, peers):
        try:
            function, _, error = measure.first_call(build, args, want)
            if not error < measure.MOST_ERROR:
                raise ValueError(f"its relative error is {error:.2g}")
        except Exception as failure:
            print(f"{row.name}: {name} failed: {str(failure).strip().partition(chr(10))[0]}")
            if not calls:
                return None
        else:
            calls[name] = partial(function, *args)
    if row.flops:
        limit_ms = row.flops / measure.peak_flops_per_ms(device)
        return chart.Result(row.name, limit_ms, measure.milliseconds(calls, device))
    times = measure.milliseconds({**calls, "copy": measure.plain_copy([*args, *as_list(want)])}, device)
    return chart.Result(row.name, times.pop("copy"), times)


def run(device: str, only: str, peers: Sequence[str], svg: Path | None) -> int:
    title = f"Speed as a share of the hardware's limit, on {measure.hardware(device)}"
    everything = sorted(rows_for(device), key=lambda row: bool(row.flops))
    rows = [row for row in everything if only.lower() in row.name.lower()]
    if not rows:
        names = ", ".join(row.name for row in everything)
        raise ArgumentError(f"no row has {only!r} in its name", hint=f"the rows are {names}")
    print(f"{title}\n{_LIMITS[device]}\n", flush=True)
    torch.manual_seed(0)
    results = []
    for row in rows:
        if result := _race(row, device, peers):
            results.append(result)
            print(chart.as_text(result), flush=True)
    if svg:
        svg.write_text(chart.as_svg(title, _LIMITS[device], results))
    return 0 if len(results) == len(rows) else 1
