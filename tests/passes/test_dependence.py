"""The dependence test against enumeration."""

import itertools
import random

import pytest

from zellige.dtypes import float32
from zellige.ir import Call, arith, build, walk
from zellige.ir.walk import Access
from zellige.passes.dependence import stays_in_lane, tabulate

lane, step, fixed = arith.counter("lane", 8), arith.counter("step", 3), arith.counter("fixed", 2)
TILE = build.buffer("tile", float32, (1000, 1000), "shared")


def access(*indices):
    return Access(TILE, tuple(map(arith.lift, indices)), True, Call("barrier"))


def elements(touch, lane_value, fixed_value):
    points = ({lane: lane_value, step: k, fixed: fixed_value} for k in range(3))
    constants = ({var: arith.lift(value) for var, value in point.items()} for point in points)
    return {tuple(walk.substitute(index, values).lo for index in touch.indices) for values in constants}


def lanes_meet(a, b):
    for fixed_value in range(2):
        first, second = ([elements(touch, n, fixed_value) for n in range(8)] for touch in (a, b))
        if any(first[m] & second[n] for m, n in itertools.permutations(range(8), 2)):
            return True
    return False


def test_a_proof_of_independence_is_never_wrong():
    rng, proofs = random.Random(0), 0
    atoms = [lane, step, fixed, arith.floordiv(lane, 2), arith.floormod(lane, 2), arith.xor(lane, 1)]

    def index():
        return arith.combine(
            (atom, rng.choice([1, 1, 2, 3, 8, 16, 24, -1, -3])) for atom in rng.sample(atoms, 2)
        )

    def nearly(position):
        return rng.choice(
            [position, position, arith.add(position, rng.choice([1, -2, 8, 24, step, fixed])), index()]
        )

    for _ in range(600):
        a = access(index(), rng.choice([0, index()]))
        b = access(*map(nearly, a.indices))
        if stays_in_lane(a, b, (lane,), {step}):
            proofs += 1
            assert not lanes_meet(a, b), (a.indices, b.indices)
    assert proofs > 120


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((step, lane), (0, lane)),
        ((0, arith.add(arith.mul(step, 8), lane)), (0, lane)),
        ((0, arith.add(arith.mul(lane, 3), step)), (0, arith.mul(lane, 3))),
        ((arith.floordiv(lane, 4), arith.floormod(lane, 4)),) * 2,
        ((0, lane), (0, arith.add(lane, 8))),
        ((0, arith.mul(lane, 2)), (0, arith.add(arith.mul(lane, 2), 3))),
    ],
)
def test_usual_ways_to_share_out_a_tile_are_proved(first, second):
    assert stays_in_lane(access(*first), access(*second), (lane,), {step})


def test_only_functions_of_the_counter_are_tabulated():
    assert tabulate(arith.sub(arith.floordiv(lane, 3), arith.xor(lane, 1)), lane) == (
        -1,
        0,
        -3,
        -1,
        -4,
        -3,
        -5,
        -4,
    )
    assert tabulate(arith.add(lane, step), lane) is None
