"""The integer code for narrow floats, evaluated on NumPy and compared with the interpreter's casts."""

import numpy as np
import pytest

from zellige import dtypes
from zellige.dtypes import float32, uint32
from zellige.interpreter import scalars
from zellige.ir import Const, Op, Var, build, walk
from zellige.passes import narrow_floats

NARROW = [dtype for dtype in dtypes.ALL.values() if dtype.is_narrow_float]


def evaluate(expr, values):
    known = dict(values)
    with scalars.quietly():
        for node in walk.subexprs(expr):
            if isinstance(node, Const):
                known[node] = scalars.constant(node)
            elif node not in known:
                known[node] = scalars.function_of(node)(*(known[arg] for arg in node.args))
    return known[expr]


def assert_same_numbers(got, want):
    with scalars.quietly():
        got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


def every_value(dtype):
    return scalars.from_bits(np.arange(1 << dtype.bits).astype(f"u{dtype.bytes}"), dtype)


def round_midpoints(dtype, wide):
    with scalars.quietly():
        exact = np.sort(every_value(dtype).astype(np.float64))
        points = np.concatenate((exact, (exact[1:] + exact[:-1]) / 2, [1e-45, 3e38, 65520, np.inf])).astype(
            wide
        )
        near = np.concatenate([points, *(np.nextafter(points, wide(end)) for end in (np.inf, -np.inf))])
    return np.concatenate((near, -near))


@pytest.mark.parametrize("dtype", NARROW)
def test_every_code_decodes(dtype):
    code, values = Var("code", uint32), every_value(dtype)
    codes = scalars.bits_of(values).astype(np.uint32)
    assert_same_numbers(evaluate(narrow_floats.decode(code, dtype), {code: codes}), values)


@pytest.mark.parametrize("dtype", NARROW)
def test_midpoints_and_their_neighbours_encode(dtype):
    x, values = Var("x", float32), round_midpoints(dtype, np.float32)
    codes = evaluate(narrow_floats.encode(x, dtype), {x: values})
    assert codes.max() < 1 << dtype.bits
    want = evaluate(build.cast(x, dtype), {x: values})
    assert_same_numbers(scalars.from_bits(codes.astype(f"u{dtype.bytes}"), dtype), want)


def check_rewritten(expr, values):
    rewritten = walk.rewriter(narrow_floats.through_float32)(expr)
    for node in walk.subexprs(rewritten):
        if isinstance(node, Op) and any(part.dtype.is_narrow_float for part in (node, *node.args)):
            assert node.op == "reinterpret" or float32 in (node.dtype, node.args[0].dtype)
    assert_same_numbers(evaluate(rewritten, values), evaluate(expr, values))


@pytest.mark.parametrize("dtype", NARROW)
def test_float64_is_rounded_once(dtype):
    x = Var("x", dtypes.float64)
    check_rewritten(build.cast(x, dtype), {x: round_midpoints(dtype, np.float64)})


@pytest.mark.parametrize("source", [dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64])
def test_large_integers_are_rounded_once(source):
    x = Var("x", source)
    ties = [257 << shift for shift in range(source.bits - 8)]
    numbers = [
        dtypes.wrap(sign * (tie + off), source) for tie in ties for off in (-1, 0, 1) for sign in (1, -1)
    ]
    check_rewritten(build.cast(x, dtypes.bfloat16), {x: np.array(numbers, str(source))})


@pytest.mark.parametrize("name", ["neg", "abs", "copysign", "add", "max", "lt"])
def test_operations_on_e5m2_keep_their_meaning(name):
    a, b = Var("a", dtypes.float8_e5m2), Var("b", dtypes.float8_e5m2)
    values = every_value(dtypes.float8_e5m2)
    expr = build.op(name, *(a, b)[: 1 if name in ("neg", "abs") else 2])
    check_rewritten(expr, {a: np.repeat(values, 256), b: np.tile(values[1:], 258)[: 256 * 256]})
