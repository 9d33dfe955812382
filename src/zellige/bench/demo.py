"""`zellige demo`: three kernels, compiled for the best device, checked against PyTorch and timed."""

from __future__ import annotations

import itertools
from functools import partial

import torch

import zellige
import zellige.kernels  # Imported now, so that a first call's time is that of compiling.
from zellige.bench import measure
from zellige.bench.rows import OURS, rows_for


def run(device: str) -> int:
    where = measure.hardware(device)
    print(f"Zellige {zellige.__version__} on {where}, beside eager PyTorch {torch.__version__}\n")
    print(f"{'':24}{'first call':>11}{'Zellige':>12}{'PyTorch':>12}{'speed':>8}{'error':>9}")
    torch.manual_seed(0)
    wrong = []
    for row in itertools.islice(rows_for(device), 3):
        args = row.inputs()
        function, seconds, error = measure.first_call(partial(row.build, OURS), args, row.in_torch(*args))
        wrong += [] if error < measure.MOST_ERROR else [row.name]
        calls = {"ours": partial(function, *args), "theirs": partial(row.in_torch, *args)}
        ours, theirs = measure.milliseconds(calls, device).values()
        print(f"{row.name:24}{seconds:9.2f} s{ours:9.3f} ms{theirs:9.3f} ms{theirs / ours:7.2f}x{error:9.1e}")
    print(f"\nWrong results: {', '.join(wrong)}." if wrong else "\nAll results match PyTorch.")
    return 1 if wrong else 0
