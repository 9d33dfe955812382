"""A seeded sample of random torch programs."""

import pytest
from fuzz_torch.programs import generate
from fuzz_torch.running import Case
from fuzz_torch.statements import KINDS


@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_a_random_program_agrees_with_eager_mode(seed, device):
    source = generate(seed, first=list(KINDS)[seed % len(KINDS)])
    assert Case(source, device).check() is None, source
