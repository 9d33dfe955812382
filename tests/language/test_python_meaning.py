"""Random scalar programs either give what Python gives, or are refused."""

import os
import random
import runpy

import numpy as np

import zellige
import zellige.language as T
from zellige.errors import ProgramError
from zellige.language.program import trace

SIZE = 8
FOUND_FAULTS = 218, 354, 2382
SEEDS = {*FOUND_FAULTS, *range(*map(int, os.environ.get("ZELLIGE_MEANING_SEEDS", "150").split()))}


class Writer:
    """`x` and `y` are plain names, `v` is a variable, and `held` is a Python list."""

    def __init__(self, seed):
        self.rng, self.loops = random.Random(seed), 0

    def value(self, counters, depth=2):
        pick = self.rng.choice
        if depth == 0 or self.rng.random() < 0.4:
            return pick(["x", "y", "v", "held[0]", pick("0123"), f"a[{self.rng.randrange(SIZE)}]", *counters])
        left, right = self.value(counters, depth - 1), self.value(counters, depth - 1)
        lazy = f"({left} if {self.condition(counters, 0)} else {right})"
        return pick([f"({left} + {right})", f"({left} - {right})", f"a[({left}) % {SIZE}]", lazy])

    def condition(self, counters, depth=1):
        a, b, c = (self.value(counters, depth) for _ in range(3))
        return self.rng.choice(
            [f"{a} < {b}", f"{a} <= {b} < {c}", f"not {a} % 2 or {b} > {c}", f"{a} % 3 == 0 and {b}"]
        )

    def block(self, counters, depth, in_loop=False):
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            kind, value = self.rng.randrange(11 if depth else 7), self.value(counters)
            name = self.rng.choice(["x", "y", "v", "v", "held[0]"])
            if kind == 0:
                lines.append(f"{name} = {value}")
            elif kind in (1, 2):
                lines.append(f"{name} += {value}")
            elif kind == 3:
                lines.append(f"a[{self.rng.randrange(SIZE)}], v = v, {value}")
            elif kind == 4 and in_loop:
                lines += [f"if {self.condition(counters)}:", f"    {self.rng.choice(['break', 'continue'])}"]
            elif kind < 7:
                lines.append(f"a[{self.rng.randrange(SIZE)}] = {value}")
            elif kind < 9:
                lines += [f"if {self.condition(counters)}:", *self.block(counters, depth - 1, in_loop)]
                lines += ["else:", *self.block(counters, depth - 1, in_loop)] if kind == 8 else []
            else:
                self.loops += 1
                source = self.rng.choice(["range(3)", "range(1)", f"range({value} % 3)", "(1, 2)"])
                lines += [
                    f"for i{self.loops} in {source}:",
                    *self.block([*counters, f"i{self.loops}"], depth - 1, True),
                ]
        return [f"    {line}" for line in lines]

    def function(self, name):
        start = ["    x, y, v, held = 1, a[0], variable(2), [3]"]
        return "\n".join(
            [f"def {name}(a, variable):", *start, *self.block([], 2), *self.block([], 2), "    a[7] += v", ""]
        )


def test_a_program_that_is_accepted_means_what_it_means_in_python(tmp_path):
    sources = {f"program{seed}": Writer(seed).function(f"program{seed}") for seed in sorted(SEEDS)}
    (path := tmp_path / "programs.py").write_text("\n".join(sources.values()))
    functions, accepted = runpy.run_path(str(path)), 0
    for name, source in sources.items():

        def body(a, function=functions[name]):
            with T.Kernel(1, threads=1):
                T.macro(function)(a, lambda start: T.alloc_var("int32", start))

        try:
            kernel = zellige.compile(trace(name, {"a": T.Tensor(SIZE, "int32")}, body), target="interpreter")
        except ProgramError:
            continue
        accepted += 1
        for expected in ([3, 1, 4, 1, 5, 9, 2, 6], [0, -2, 7, 1, -8, 2, 8, 1]):
            got = np.array(expected, np.int32)
            kernel(got)
            functions[name](expected, int)
            assert got.tolist() == expected, source
    assert accepted > len(SEEDS) // 3
