"""A seeded sample of random programs on every backend, and the programs that once went wrong."""

import functools
import random
from pathlib import Path

import pytest
from fuzz import roles
from fuzz.programs import NESTING, WEIGHTS, generate
from fuzz.readers import READERS
from fuzz.running import Case
from fuzz.shrinking import shrink

KINDS = [kind.__name__ for kind in WEIGHTS | NESTING]
FOUND = sorted((Path(__file__).parent / "found").glob("*.txt"))
TARGETS = ["simulator", "simulator:sm_80", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
prepared = functools.lru_cache(1)(Case)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_a_random_program_agrees_with_the_interpreter(seed, target):
    source = generate(seed, first=KINDS[seed % len(KINDS)])
    assert prepared(source).check(target) is None, source


@pytest.mark.parametrize("target", [TARGETS[0], *TARGETS[2:]])
@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_with_roles_agrees_with_the_interpreter(seed, target):
    source = roles.generate(seed)
    assert prepared(source).check(target) is None, source


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_a_fault_that_was_found_stays_fixed(path, target):
    assert prepared(path.read_text()).check(target) is None


@pytest.mark.parametrize("read", READERS)
def test_damaged_input_is_read_soundly_or_refused(read, tmp_path):
    for seed in range(200):
        read(random.Random(seed), tmp_path)


def test_shrinking_keeps_only_what_the_failure_needs():
    def still_fails(source):
        try:
            Case(source)
        except Exception:
            return False
        return "T.reduce_" in source

    source = generate(3, first="reduce")
    small = shrink(source, still_fails)
    assert still_fails(small)
    assert len(small.splitlines()) <= 12 < len(source.splitlines())
