"""Conditions select among the points at which indices are sampled."""

import pytest

from zellige import dtypes
from zellige.ir import Var, arith
from zellige.ir.sampling import UNKNOWN, Counter, Definitions, Points

FLAG = Var("flag", dtypes.bool_)


@pytest.mark.parametrize(
    ("condition", "guess", "kept"), [(FLAG, 1, [0, 1, 2]), (FLAG, 0, []), (UNKNOWN, 0, [0, 1, 2])]
)
def test_a_guessed_flag_keeps_all_points_or_none(condition, guess, kept):
    counter = arith.counter("i", 3)
    points = Points([Counter(counter, arith.lift(3))], Definitions(()), {condition: guess})
    points.require(condition)
    assert points.columns(points.value(counter))[:, 0].tolist() == kept
    assert points.is_certain == (condition is FLAG)
