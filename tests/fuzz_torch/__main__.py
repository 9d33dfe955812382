"""Compare random programs with eager mode. From the folder tests: `python -m fuzz_torch --seeds 0 1000`."""

import argparse
import collections
import functools
import gc
import logging
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch._dynamo
from fuzz_torch.programs import MODES, generate
from fuzz_torch.running import ACCEPTED, REFUSED_BY_TORCH, Case
from fuzz_torch.statements import KINDS

_PROGRAMS_BETWEEN_COUNTS = 250


def shrink(source, failure, device):
    """The program without the statements that its failure does not need, and that failure."""
    lines = source.splitlines(keepends=True)
    first = next(number for number, line in enumerate(lines) if line.startswith("def program")) + 2
    for number in reversed(range(first, len(lines) - 1)):
        if failure.kind == ACCEPTED and "out.append" in lines[number]:
            continue  # What nothing needs is not run, and so never raises.
        shorter = "".join(lines[:number] + lines[number + 1 :])
        found = Case(shorter, device).check()
        if found and found.kind == failure.kind and "NameError" not in found.detail:
            lines, failure = shorter.splitlines(keepends=True), found
    return "".join(lines), failure


def start_worker():
    torch.set_num_threads(1)
    torch._dynamo.config.fake_tensor_cache_enabled = False  # It is slow to fill, and never hit here.
    logging.disable()  # Torch logs each error that a fake tensor raises.
    Case(generate(0)).check()
    gc.freeze()  # Dynamo collects garbage often, and would walk all that torch has imported.


def examine(options, name):
    source = name.read_text() if isinstance(name, Path) else generate(name, options.first, options.mode)
    path = options.out / f"{getattr(name, 'stem', name)}.py"
    running = options.out / f"running_{os.getpid()}.py"  # What is left of a crash.
    running.write_text(source)
    if (failure := Case(source, options.device).check()) and failure.kind != REFUSED_BY_TORCH:
        source, failure = shrink(source, failure, options.device)
        print(f"{path}: {failure.kind}", flush=True)
    if failure:
        path.write_text(source + "".join(f"# {line}\n" for line in "\n".join(failure).splitlines()))
    running.unlink()
    return failure and failure.kind


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="programs to run again, instead of new ones")
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "END"))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--first", choices=KINDS, help="a kind of statement that every program starts with")
    parser.add_argument("--mode", choices=MODES, help="how every program is called")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    counts, start = collections.Counter(), time.monotonic()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"), start_worker) as pool:
        for kind in pool.map(functools.partial(examine, options), options.files or range(*options.seeds)):
            counts[kind] += 1
            if counts.total() % _PROGRAMS_BETWEEN_COUNTS == 0:
                print(f"{counts.total()} programs so far", flush=True)
            if time.monotonic() > start + options.seconds:
                pool.shutdown(cancel_futures=True)
                break
    total, _, refused = counts.total(), counts.pop(None, 0), counts.pop(REFUSED_BY_TORCH, 0)
    print(f"{total} programs in {time.monotonic() - start:.0f} s, {counts.total()} failures")
    print(f"{refused:6} not compared: {REFUSED_BY_TORCH}")
    for kind, count in counts.most_common():
        print(f"{count:6} {kind}")
    return bool(counts)


raise SystemExit(main())
