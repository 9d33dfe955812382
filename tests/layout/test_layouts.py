"""The layout algebra against enumerated tables."""

import itertools
import random
from collections import Counter

import pytest

from zellige import dtypes
from zellige.cuda.gemm.layouts import WarpGrid
from zellige.ir import Parallel, arith, build, static, walk
from zellige.ir.blocks import counters
from zellige.layout.spread import Layout, ThreadDigit
from zellige.layout.swizzle import Swizzle
from zellige.simt.fitting import Loop, Placement


def placement(layout, threads):
    loop = Parallel(counters(layout.shape), tuple(map(arith.lift, layout.shape)), ())
    return Placement(Loop(loop, frozenset(), 0), layout, arith.counter("thread", threads))


def table(layout, threads):
    """(thread, slot, whether it is the primary replica, point) for everything that is held."""
    placed = placement(layout, threads)
    variables = [placed.thread, *(counter for _, _, counter in placed.slot_counters)]
    slot, primary = layout.slot_of(placed.coordinates, placed.thread), layout.is_primary(placed.thread)
    for values in itertools.product(*(range(var.hi + 1) for var in variables)):
        at = walk.substitution(dict(zip(variables, map(arith.lift, values), strict=True)))
        point = tuple(static(at(coordinate)) for coordinate in placed.coordinates)
        yield values[0], static(at(slot)), at(primary) == build.TRUE, point


@pytest.mark.parametrize("seed", range(25))
def test_each_point_has_one_primary_holder_and_a_slot_of_its_own(seed):
    rng = random.Random(seed)
    shape, digits, stride = (rng.randint(1, 9), rng.randint(1, 13)), [], 1
    for axis in rng.sample(range(2), 2):
        stride *= rng.choice((1, 1, 2))
        digits.append(ThreadDigit(axis, rng.choice((1, 2, 3)), rng.choice((1, 2, 3, 4)), stride))
        stride *= digits[-1].extent
    threads = stride + rng.choice((0, 0, 1, stride))
    layout = Layout.around(shape, digits, threads)
    rows = list(table(layout, threads))
    assert sorted(row[:2] for row in rows) == list(itertools.product(range(threads), range(layout.slots)))
    primaries = Counter(point for _, _, is_primary, point in rows if is_primary)
    assert all(primaries[point] == 1 for point in itertools.product(*map(range, shape)))


def test_digits_that_do_not_nest_give_no_layout():
    assert Layout.around((12,), [ThreadDigit(0, 1, 2, 1), ThreadDigit(0, 3, 2, 2)], 4) is None
    assert Layout.around((4, 4), [ThreadDigit(0, 1, 2, 1), ThreadDigit(1, 1, 2, 3)], 6) is None


def test_a_neighbours_element_has_no_slot():
    layout = Layout.around((64,), [ThreadDigit(0, 2, 32, 1)], 32)
    placed = placement(layout, 32)
    assert layout.slot_of([arith.add(placed.coordinates[0], 1)], placed.thread) is None


def test_the_accumulator_is_the_one_of_the_ptx_manual():
    for thread, slot, _, point in table(WarpGrid(4, 1).accumulator(64, 24), 128):
        warp, lane = divmod(thread, 32)
        assert point == (
            16 * warp + lane // 4 + 8 * (slot // 2 % 2),
            8 * (slot // 4) + 2 * (lane % 4) + slot % 2,
        )


@pytest.mark.parametrize("columns", [16, 32, 64])
def test_a_swizzle_is_the_hardwares_xor_of_address_bits(columns):
    tile = build.buffer("tile", dtypes.float16, (16, columns), "shared")
    swizzle = Swizzle.widest_for(tile)
    assert swizzle.panel_bytes == 2 * columns
    for row, column in itertools.product(range(16), range(columns)):
        address = 2 * (row * columns + column)
        permuted = address ^ (address >> 7) % (columns // 8) << 4
        assert 2 * static(swizzle.offset(tile, (arith.lift(row), arith.lift(column)))) == permuted
