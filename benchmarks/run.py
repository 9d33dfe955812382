"""Measures suites, and prints their rows. Each suite is a file here, whose docstring gives its method.

    python benchmarks/run.py yardstick workloads --only 'matmul|train'
    python benchmarks/run.py yardstick --save && python benchmarks/tables.py    # update the manual

It uses the GPU if there is one; CUDA_VISIBLE_DEVICES= hides it. Peers are found by import.
"""

import os

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")

import argparse
import compileall
import faulthandler
import importlib.metadata
import importlib.util
import math
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import tables
import torch

from zellige.bench.comparison import hardware
from zellige.bench.records import OURS, duration, summary

HERE = Path(__file__).parent
SUITES = sorted(path.stem for path in HERE.glob("*.py") if "\nRULES = " in path.read_text("utf-8"))
COMPILERS = "zellige", "torch", "triton", "sympy", "tilelang", "tvm_ffi", "tile_kernels"


def machine():
    """Its name, and the GiB that cases may take."""
    return hardware(harness.DEVICE), 0.95 * torch.cuda.mem_get_info()[0] / 2**30 if harness.GPU else math.inf


def versions(packages):
    found = (each for name in packages for each in [*importlib.metadata.distributions(name=name)][:1])
    return [f"{each.name} {each.version.partition('+')[0]}" for each in found]


def describe(record):
    def side(name, figures):
        others = "".join(f" {key}={value:.3g}" for key, value in figures.items() if key != "ms")
        return f"{name} {duration(figures['ms'])}{others}"

    speed = f"{record.speed:5.3f}x" if record.speed else ""
    floor = [f"floor {duration(record.floor_ms)}"] * bool(record.floor_ms)
    return f"{record.name:44} {speed:8}" + " | ".join(
        [*(side(*each) for each in record.sides.items()), *floor]
    )


def run_suite(name, options, hardware_name, gib):
    """Returns the number of cases that failed. A row that lost a side to a failure is not saved."""
    start, suite = time.monotonic(), importlib.import_module(name)
    cases = [case for case in suite.cases(options) if re.search(options.only, case.name)]
    if not cases:
        print(f"{name} has no case that matches {options.only!r}")
        return 1
    setup = [hardware_name, f"{OURS} at {options.commit}", *versions(["torch", *suite.RULES.packages])]
    print(f"{name}: {', '.join(setup)}", flush=True)
    measured, failed = [], 0
    for case, records, failures in harness.run(cases, suite.RULES, gib, options.jobs, options.limit):
        for line in [*map(describe, records), *(f"{case.name} FAILED: {text}" for text in failures)]:
            print(line, flush=True)
        measured, failed = measured + records, failed + bool(failures)
        if options.save:
            whole = [record._replace(setup=setup) for record in records if record.speed or not failures]
            tables.store(options.save, name, whole)
    print(f"{name}: {summary(measured)} {failed} failed; {time.monotonic() - start:.0f} s.\n", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, stored = parser.add_argument, tables.stored("gpu" if harness.GPU else "cpu")
    add("suites", nargs="+", choices=SUITES, metavar="SUITE", help=", ".join(SUITES))
    add("--only", default="", metavar="REGEX", help="the cases whose name has a match")
    add("--save", nargs="?", const=stored, type=Path, metavar="FILE", help="by default the manual's rows")
    add("--commit", help="what to call this version of Zellige; by default git is asked")
    add("--jobs", type=int, help="the most processes at a time")
    add("--limit", type=float, default=900, help="seconds for the processes of a wave to compile")
    add(
        "--alone",
        action="store_true",
        help="leave out peers that need more than torch, and Inductor's models",
    )
    add("--vary", action="store_true", help="time our other schedules too, for tuning")
    add("--small", action="store_true", help="tiny models, to try a suite")
    add("--tilelang", type=Path, metavar="CHECKOUT", help="for TileLang's examples")
    add("--tvm", metavar="PYTHON", help="an interpreter that has apache-tvm")
    options = parser.parse_args()
    faulthandler.enable()
    if options.save == stored and (options.alone or options.vary or options.small):
        parser.error("the manual's rows are measured without --alone, --vary and --small")
    git = f"git -C {shlex.quote(str(HERE))} rev-parse --short HEAD 2>/dev/null"
    options.commit = options.commit or subprocess.getoutput(git) or "an unknown commit"
    # Without pip's bytecode, as in a checkout or after uv, a side would make it within its first calls.
    for spec in filter(None, map(importlib.util.find_spec, COMPILERS)):
        compileall.compile_dir(Path(spec.origin).parent, quiet=2, workers=0)
    # Packages ask for a GPU as they are imported, and torch must answer without the driver.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch.cuda._device_count_nvml = lambda: int(harness.GPU)
    with ProcessPoolExecutor(1, harness.FORK) as pool:
        found = pool.submit(machine).result()
    return any([run_suite(name, options, *found) for name in options.suites])


if __name__ == "__main__":
    sys.exit(main())
