"""Random programs either give what Python gives, or are refused."""

import collections

from fuzz_python.programs import KINDS, generate
from fuzz_python.running import outcome


def test_a_program_that_is_accepted_means_what_it_means_in_python():
    counts = collections.Counter()
    for seed in range(8 * len(KINDS)):
        found = outcome(source := generate(seed))
        assert found in ("right", "refused"), source
        counts[found] += 1
    assert counts["right"] > counts.total() // 3
