"""Fuzz at length, from the folder tests: `python -m fuzz --seeds 0 1000 --targets simulator cpu`."""

import argparse
import collections
import time
from pathlib import Path

from fuzz import roles
from fuzz.programs import generate
from fuzz.shrinking import shrink
from fuzz.workers import Worker

_SHRUNK_WRONG_RESULTS = 4
_PROGRAMS_BETWEEN_COUNTS = 250


def report(worker, source, target, failure, seconds):
    """The text of a small program that fails in the same way."""
    latest = failure

    def still_fails(candidate):
        nonlocal latest
        found = worker.check(candidate, [target]).get(target)
        if same := found is not None and found.kind == failure.kind:
            latest = found
        return same

    small = shrink(source, still_fails, seconds)
    return small + "".join(f"# {line}\n" for line in [target, *"\n".join(latest).splitlines()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="programs to run again, instead of new ones")
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "END"))
    parser.add_argument("--targets", nargs="*", default=["simulator", "simulator:sm_80", "cpu"])
    parser.add_argument("--without", nargs="*", default=(), help="kinds of statement to leave out")
    parser.add_argument("--first", help="a kind of statement that every program starts with")
    parser.add_argument("--roles", action="store_true", help="write programs with roles")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--shrink-seconds", type=float, default=15, help="for the first failure of a kind")
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    programs = [(path.stem, path.read_text()) for path in options.files] or (
        (seed, roles.generate(seed) if options.roles else generate(seed, options.without, options.first))
        for seed in range(*options.seeds)
    )
    worker, counts, deadline, total = Worker(), collections.Counter(), time.monotonic() + options.seconds, 0
    for name, source in programs:
        if time.monotonic() > deadline:
            break
        if total and total % _PROGRAMS_BETWEEN_COUNTS == 0:
            print(f"{total} programs so far", flush=True)
        total += 1
        for target, failure in worker.check(source, options.targets).items():
            if failure is None:
                continue
            counts[target, failure.kind] += 1
            wanted = _SHRUNK_WRONG_RESULTS if failure.kind == "wrong result" else 1
            shrinks = (
                counts[target, failure.kind] <= wanted and target != "interpreter" and failure.kind != "hang"
            )
            path = options.out / f"{name}_{target.replace(':', '_')}.py"
            path.write_text(report(worker, source, target, failure, options.shrink_seconds * shrinks))
            print(f"{path}: {failure.kind}", flush=True)
    print(f"{total} programs, {counts.total()} failures")
    for (target, kind), count in counts.most_common():
        print(f"{count:6} {target}: {kind}")
    return bool(counts)


raise SystemExit(main())
