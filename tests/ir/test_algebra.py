"""Index algebra, proofs and folding, against enumeration of every value."""

import itertools
import operator
import os
import random

import numpy as np
import pytest

from zellige import dtypes
from zellige.dtypes import index
from zellige.interpreter import scalars
from zellige.ir import Const, Op, Sum, Var, arith, build, walk
from zellige.ir.facts import Facts

ROUNDS = int(os.environ.get("ZELLIGE_FUZZ_ROUNDS", "1"))
RANGES = [(0, 1), (0, 3), (0, 7), (0, 11), (0, 31), (1, 5), (2, 9), (-6, 6), (-9, -1), (-1, 4), (3, 3)]
CONSTANTS = [1, 2, 2, 3, 4, 4, 6, 8, 8, 12, 16, 32, -1, -2, -3, -8, 0]
BINARY = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "bit_xor": operator.xor},
    **{"floordiv": np.floor_divide, "floormod": np.remainder, "min": np.minimum, "max": np.maximum},
}


def evaluate(expr, values):
    """By the plain meaning of each node. `values` also remembers every subexpression."""
    if expr not in values:
        operands = [evaluate(arg, values) for arg in expr.args]
        with scalars.quietly():
            if isinstance(expr, Const):
                values[expr] = scalars.constant(expr)
            elif isinstance(expr, Sum):
                values[expr] = expr.offset + sum(
                    x * c for x, (_, c) in zip(operands, expr.terms, strict=True)
                )
            else:
                values[expr] = scalars.function_of(expr)(*operands)
    return values[expr]


class Indices:
    """Random indices over three small variables, each paired with the values that it should have."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.vars = [Var(name, index, self.random.choice(RANGES)) for name in "xyz"]
        self.axes = np.meshgrid(*(np.arange(var.lo, var.hi + 1) for var in self.vars), indexing="ij")
        self.made = list(zip(self.vars, self.axes, strict=True))

    def values(self):
        return dict(zip(self.vars, self.axes, strict=True))

    def constant(self):
        number = self.random.choice(CONSTANTS)
        return arith.lift(number), np.int64(number)

    def apply(self, name, a, b):
        divides_by_zero = name.startswith("floor") and np.any(b[1] == 0)
        if divides_by_zero or np.abs(a[1]).max() * np.abs(b[1]).max() > 2**30:
            return a
        self.made.append((build.op(name, a[0], b[0]), BINARY[name](a[1], b[1])))
        return self.made[-1]

    def make(self, depth):
        choice = self.random.random()
        if depth == 0 or choice < 0.1:
            return self.random.choice(self.made if choice < 0.5 else self.made[:3])
        a = self.make(depth - 1)
        if choice < 0.45:
            return self.apply(self.random.choice(["floordiv", "floormod", "mul", "add"]), a, self.constant())
        if choice < 0.6:
            return self.apply("add", self.apply("mul", a, self.constant()), self.make(depth - 1))
        if choice < 0.7:
            return self.digits(a)
        return self.apply(self.random.choice(list(BINARY)), a, self.make(depth - 1))

    def digits(self, a):
        """Take `a` apart and put it together again, as layouts do."""
        base = self.constant() if self.random.random() < 0.8 else self.make(0)
        high = self.apply("floordiv", a, base)
        if self.random.random() < 0.5:
            high = self.apply("floormod", high, self.constant())
        return self.apply("add", self.apply("mul", high, base), self.apply("floormod", a, base))

    def condition(self, depth):
        name, a = self.random.choice(["lt", "le", "lt", "le", "eq", "ne"]), self.make(depth)
        b = self.make(depth) if self.random.random() < 0.7 else self.constant()
        holds = np.broadcast_to(getattr(operator, name)(a[1], b[1]), self.axes[0].shape)
        condition = build.compare(name, a[0], b[0])
        return (build.not_(condition), ~holds) if self.random.random() < 0.3 else (condition, holds)


def assert_means(expr, expected, values, seed):
    found = evaluate(expr, values)
    same = (found == expected) | ((found != found) & (expected != expected))
    assert np.all(same), f"seed {seed}: {expr}"
    for part in walk.subexprs(expr):
        if not part.dtype.is_float:
            low, high = int(np.min(values[part])), int(np.max(values[part]))
            assert part.lo <= low <= high <= part.hi, f"seed {seed}: the bounds of {part}"


def test_indices_keep_their_values_bounds_factors_and_strides():
    for seed in range(1500 * ROUNDS):
        indices = Indices(seed)
        expr, expected = indices.make(4)
        assert_means(expr, expected, indices.values(), seed)
        factor = arith.known_factor(expr)
        assert not np.any(expected % factor if factor else expected), f"seed {seed}: {factor} divides {expr}"
        if (stride := arith.stride_along(expr, indices.vars[0])) is not None:
            assert np.all(np.diff(np.broadcast_to(expected, indices.axes[0].shape), axis=0) == stride)


def test_substitution_keeps_values():
    for seed in range(600 * ROUNDS):
        indices = Indices(seed)
        (expr, _), (inner, inner_values), var = indices.make(3), indices.make(2), indices.vars[0]
        span = var.hi - var.lo + 1
        replacement = arith.add(arith.floormod(inner, span), var.lo)
        expected = evaluate(expr, indices.values() | {var: inner_values % span + var.lo})
        assert_means(walk.substitute(expr, {var: replacement}), expected, indices.values(), seed)


@pytest.mark.parametrize("proves, seeds", [(Facts.proves, 3000), (Facts.proves_by_cases, 600)])
def test_whatever_is_proved_holds(proves, seeds):
    proved = 0
    for seed in range(seeds * ROUNDS):
        indices, facts, possible = Indices(seed), Facts(), True
        for condition, holds in (indices.condition(1 + seed % 2) for _ in range(3)):
            assert_means(condition, holds, indices.values(), seed)
            if proves is Facts.proves_by_cases and seed % 3 == 0:
                other, also = indices.condition(1)
                condition, holds = build.not_(build.all_of((condition, other))), ~(holds & also)
            facts, possible = facts.given(condition), possible & holds
        for goal, holds in (indices.condition(1) for _ in range(4)):
            if not isinstance(goal, Const) and proves(facts, goal):
                proved += possible.any()
                assert holds[possible].all(), f"seed {seed}: {goal} does not follow from {facts}"
    assert proved > seeds // 30


def test_a_block_of_a_ragged_grid_starts_inside():
    size, block = Var("size", index, (0, 2**31)), Var("block", index, (0, 2**31))
    facts = Facts().inside_loop(block, arith.ceildiv(size, 128))
    assert facts.proves(build.compare("lt", arith.mul(block, 128), size))
    assert not facts.proves(build.compare("lt", arith.add(arith.mul(block, 128), 1), size))


def edge_values(dtype):
    if dtype.kind == "bool":
        return [False, True]
    if dtype.is_integer:
        near = [0, 1, 2, 7, 31, 32, 65, 257, 2**24 + 1, -1, -2, -7, dtype.lowest, dtype.highest]
        return sorted({dtypes.wrap(value, dtype) for value in near})
    magnitudes = [0.0, 0.25, 0.75, 1.5, 2.5, 7.0, 464.0, 65520.0, 1e-7, 1e-40, 3e9, 1e19, 1e39, np.inf]
    return [np.nan, *magnitudes, *(-value for value in magnitudes)]


INTEGERS = [dtype for dtype in dtypes.ALL.values() if dtype.is_integer]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_folded_integers_equal_computed_ones(dtype):
    names = [*BINARY, "truncdiv", "truncmod", "bit_and", "bit_or", "shl", "shr", "lt", "le", "eq", "ne"]
    constants = [build.const(value, dtype) for value in edge_values(dtype)]
    var = Var("x", dtype)
    for name, b in itertools.product(names, constants):
        if b.value == 0 and name.endswith(("div", "mod")):
            continue
        values = {var: np.array([a.value for a in constants], dtype.as_numpy())}
        expected = evaluate(Op(name, (var, b), dtype), dict(values))
        assert_means(build.op(name, var, b), expected, values, name)
        assert [build.op(name, a, b).value for a in constants] == expected.tolist(), f"{name} by {b}"


@pytest.mark.parametrize("source", dtypes.ALL.values())
def test_casts_fold_and_chain_as_they_compute(source):
    constants = [build.const(value, source) for value in edge_values(source)]
    var, data = Var("x", source), np.array([scalars.constant(node) for node in constants])
    for middle in dtypes.ALL.values():
        with scalars.quietly():
            once = scalars.cast(data, middle)
        folded = np.array([scalars.constant(build.cast(node, middle)) for node in constants])
        np.testing.assert_array_equal(folded.astype("f8"), once.astype("f8"), f"to {middle}")
        for target in dtypes.ALL.values():
            with scalars.quietly():
                twice = scalars.cast(once, target)
            assert_means(build.cast(build.cast(var, middle), target), twice, {var: data}, f"via {middle}")
