"""Runs other people's TileLang programs unchanged, each in a process of its own.

    python benchmarks/other_programs.py CHECKOUT [PROGRAMS.tsv] [--jobs 8] [--only TEXT ...]

PROGRAMS.tsv has a header and the columns `path` (within CHECKOUT) and `call`, an expression that is
evaluated in the imported file and raises if the program is wrong.
"""

import argparse
import csv
import importlib
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch  # noqa: F401  (Loaded once, before the processes fork.)


def outcome_of(path, call):
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    try:
        eval(call, vars(importlib.import_module(path.stem)))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None


def run_one(path, call, log, report):
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    report.send(outcome_of(path, call))


def run_all(rows, options):
    """Yields each row with its seconds, and None or the text of a failure."""
    waiting, running = list(rows), {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            row, (receiver, sender) = waiting.pop(0), multiprocessing.Pipe(duplex=False)
            path = (options.checkout / row["path"]).resolve()
            arguments = path, row["call"], options.logs / f"{path.stem}.log", sender
            process = multiprocessing.get_context("fork").Process(target=run_one, args=arguments)
            process.start()
            sender.close()
            running[receiver] = row, process, time.monotonic()
        ready = multiprocessing.connection.wait(list(running), timeout=0.5)
        for receiver, (row, process, start) in list(running.items()):
            seconds = time.monotonic() - start
            if receiver in ready or seconds > options.limit:
                try:
                    outcome = receiver.recv() if receiver in ready else "out of time"
                except EOFError:
                    outcome = "the process died"
                process.join(0.5)
                process.kill()
                del running[receiver]
                yield row, seconds, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("programs", type=Path, nargs="?", default=Path(__file__).with_suffix(".tsv"))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--limit", type=float, default=120, help="seconds for each program")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of paths")
    parser.add_argument("--logs", type=Path, default=Path(tempfile.gettempdir()) / "other_programs")
    parser.add_argument("--peer", action="store_true", help="use the installed tilelang, not Zellige")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    if not options.peer:
        from zellige import compat

        compat.install()
        # Asking the driver would start CUDA, which forked processes cannot use.
        if not Path("/dev/nvidiactl").exists():
            compat.map_cuda_to_cpu()
    with options.programs.open() as table:
        rows = list(csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE))
    rows = [row for row in rows if any(text in row["path"] for text in options.only)]
    passed = 0
    for row, seconds, failure in run_all(rows, options):
        passed += failure is None
        verdict = f"FAILED {failure[:260]}" if failure else "ok"
        print(f"{row['path'].removeprefix('examples/')} ({seconds:.0f} s): {verdict}", flush=True)
    print(f"{passed} of {len(rows)} passed")
    return passed < len(rows)


if __name__ == "__main__":
    sys.exit(main())
