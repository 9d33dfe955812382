"""Compare random programs with eager mode. From the folder tests: `python -m fuzz_torch --seeds 0 1000`."""

import argparse
import collections
import gc
import logging
import multiprocessing
import time
from itertools import takewhile
from multiprocessing.connection import wait
from pathlib import Path

import torch._dynamo
from fuzz_torch.programs import MODES, generate
from fuzz_torch.running import ACCEPTED, REFUSED_BY_TORCH, Case
from fuzz_torch.statements import KINDS

_PROGRAMS_BETWEEN_COUNTS = 250
_DIED = "the worker died"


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


def examine(options, name):
    source = name.read_text() if isinstance(name, Path) else generate(name, options.first, options.mode)
    path = options.out / f"{getattr(name, 'stem', name)}.py"
    running = path.with_stem(f"running_{path.stem}")  # What is left of a crash.
    running.write_text(source)
    if (failure := Case(source, options.device).check()) and failure.kind != REFUSED_BY_TORCH:
        source, failure = shrink(source, failure, options.device)
        print(f"{path}: {failure.kind}", flush=True)
    if failure:
        path.write_text(source + "".join(f"# {line}\n" for line in "\n".join(failure).splitlines()))
    running.unlink()
    return failure and failure.kind


def serve(options, pipe):
    torch.set_num_threads(1)
    torch._dynamo.config.fake_tensor_cache_enabled = False  # It is slow to fill, and never hit here.
    logging.disable()  # Torch logs each error that a fake tensor raises.
    Case(generate(0)).check()
    gc.freeze()  # Dynamo collects garbage often, and would walk all that torch has imported.
    for name in iter(pipe.recv, None):
        pipe.send(examine(options, name))


def start_worker(options):
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        multiprocessing.get_context("fork").Process(target=serve, args=(options, theirs), daemon=True).start()
    return ours


def outcomes(options, names):
    """The kind of each program's failure, or None. A worker that dies is replaced."""
    busy = {}

    def give_next(pipe):
        name = next(names, None)
        pipe.send(name)
        if name is not None:
            busy[pipe] = name

    for _ in range(options.jobs):
        give_next(start_worker(options))
    while busy:
        for pipe in wait(list(busy)):
            name = busy.pop(pipe)
            try:
                yield pipe.recv()
            except (EOFError, ConnectionError):
                print(f"{name}: {_DIED}", flush=True)
                yield _DIED
                pipe = start_worker(options)
            give_next(pipe)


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
    names = options.files or range(*options.seeds)
    for kind in outcomes(options, takewhile(lambda _: time.monotonic() < start + options.seconds, names)):
        counts[kind] += 1
        if counts.total() % _PROGRAMS_BETWEEN_COUNTS == 0:
            print(f"{counts.total()} programs so far", flush=True)
    total, _, refused = counts.total(), counts.pop(None, 0), counts.pop(REFUSED_BY_TORCH, 0)
    print(f"{total} programs in {time.monotonic() - start:.0f} s, {counts.total()} failures")
    print(f"{refused:6} not compared: {REFUSED_BY_TORCH}")
    for kind, count in counts.most_common():
        print(f"{count:6} {kind}")
    return bool(counts)


raise SystemExit(main())
