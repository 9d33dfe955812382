"""Plants one fault at a time in the compiler, and counts the programs that it takes to find it.

Run it from the folder tests: `python -m fuzz.planted`.
"""

import sys
from unittest import mock

from fuzz.programs import generate
from fuzz.workers import Worker

from zellige.ir import build
from zellige.layout.swizzle import Swizzle

MOST_PROGRAMS = 300


def always(value):
    return lambda *args: value


FAULTS = {
    "accesses never need a barrier": ("simulator", "simt.footprints.Footprint.is_apart_from", always(True)),
    "shared buffers that overlap seem apart": ("simulator", "simt.arena.Arena.overlap", always(False)),
    "every address seems aligned": ("simulator", "simt.assumptions.Assumptions.can_align", always(True)),
    "an element seems to fit any layout": ("simulator", "simt.fitting.Placement.conflicts", always([])),
    "all replicas have side effects": ("simulator", "layout.spread.Layout.is_primary", always(build.TRUE)),
    "threads ignore the swizzle": ("simulator", "layout.swizzle.Swizzle.offset", Swizzle.unpermuted_offset),
    "a guard that may hold seems proved": (
        "simulator",
        "ir.facts.Facts._is_non_negative",
        lambda facts, goal, steps: goal.hi >= 0,
    ),
    "nothing waits for a wgmma": ("simulator", "cuda.gemm.waits._InFlight.is_disturbed_by", always(False)),
    "no proxy fence": ("simulator", "cuda.fences._is_asynchronous", always(False)),
    "every reduction starts from zero": (
        "simulator",
        "ir.build.reduction_identity",
        lambda name, dtype: build.const(0, dtype),
    ),
    "any two loops may fuse": ("cpu", "cpu.fusion.stays_in_lane", always(True)),
    "threads never meet in memory": ("cpu", "cpu.hazards.insert_barriers", lambda kernel, *rest: kernel.body),
}


def first_failure(target, name, replacement):
    """The number of programs tried, and how the last one failed with the fault and not without it."""
    sound, faulty = Worker(), Worker()
    try:
        for seed in range(MOST_PROGRAMS):
            with mock.patch(f"zellige.{name}", replacement):
                failure = faulty.check(generate(seed), [target]).get(target)
            if failure and not any(sound.check(generate(seed), [target]).values()):
                return seed + 1, failure
    finally:
        sound.close()
        faulty.close()
    return MOST_PROGRAMS, None


if __name__ == "__main__":
    missed = 0
    for description, fault in FAULTS.items():
        count, failure = first_failure(*fault)
        missed += failure is None
        print(f"{description:42}{count:4} programs  {failure.kind if failure else 'MISSED'}", flush=True)
    sys.exit(missed)
