"""From the first import to the first result, in a new process whose cache is full.

Both sides need torch, so it is imported, and the device started, before the clock. A first process fills
the caches of kernels and of bytecode.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from harness import DEVICE, GPU, OURS, Case, Entry, Rules

from zellige.bench.clocks import once

RULES = Rules(["tilelang", "tile-kernels"])
JOBS = {
    "tile_program": {OURS: "zellige", "TileLang": "tilelang"},
    "library_call": {OURS: "zellige.kernels", "TileKernels": "tile_kernels"},
}


def wait_for(child):
    if "ready\n" not in child.stdout:  # It reads past whatever else the packages print.
        raise RuntimeError(f"{child.args} failed")


def finish(child):
    print(file=child.stdin, flush=True)
    return once(partial(wait_for, child))[1] * 1e3


def entries(job, side):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, Path(__file__).with_name("startup_child.py"), job, JOBS[job][side], DEVICE]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen(command, text=True, **pipes) for _ in range(1 + RULES.turns)]
    for child in children:
        wait_for(child)
    finish(children.pop())
    yield Entry(job, side, lambda: finish(children.pop()))


def cases(options):
    for job, sides in JOBS.items():
        yield Case(
            job, [partial(entries, job, side) for side in (sides if GPU and not options.alone else [OURS])]
        )
