"""Fuzz for Ascend, from the folder tests: `python -m fuzz.ascend --seeds 0 1000`.

A program must be accepted by Huawei's compiler and agree with the interpreter, or be refused by its line.
"""

import argparse
import collections

from fuzz.programs import generate
from fuzz.running import Case, Failure, describe

from zellige.errors import ResourceError, UnsupportedError


class AscendCase(Case):
    refusal = None

    def run(self, target):
        try:
            return super().run(target)
        except (ResourceError, UnsupportedError) as error:
            self.refusal = error
            raise

    def outcome(self, target="simulator:ascend950"):
        failure = self.check(target)
        if self.refusal and self.refusal.span:
            return Failure("refused", self.refusal.message)
        return failure or Failure("refused with no line" if self.refusal else "agrees", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "END"))
    parser.add_argument("--chip", default="950")
    options, counts = parser.parse_args(), collections.Counter()
    for seed in range(*options.seeds):
        try:
            kind, detail = AscendCase(generate(seed)).outcome(f"simulator:ascend{options.chip}")
        except Exception as error:  # In the tracer or the interpreter.
            kind, detail = describe(error)
        counts[kind] += 1
        print(seed, kind, detail, flush=True)
    print(dict(counts))
    return bool(counts.keys() - {"agrees", "refused"})


if __name__ == "__main__":
    raise SystemExit(main())
