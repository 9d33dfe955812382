"""Fuzz at length, from the folder tests: `python -m fuzz_python --seeds 0 5000`."""

import argparse
import collections

from fuzz_python.programs import HEAD, generate
from fuzz_python.running import outcome

import zellige


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "END"))
    parser.add_argument("--target", default="interpreter", help="interpreter, simulator or cpu")
    options = parser.parse_args()
    zellige.disable_cache()
    counts = collections.Counter()
    for seed in range(*options.seeds):
        found = outcome(source := generate(seed), options.target)
        counts[found if found in ("right", "refused") else "failed"] += 1
        if found not in counts:
            print(f"seed {seed}: {found}\n{source.removeprefix(HEAD)}", flush=True)
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("right", "refused", "failed")))
    return bool(counts["failed"])


raise SystemExit(main())
