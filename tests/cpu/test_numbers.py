"""Conversions, integer edge cases and the accuracy of the polynomials."""

import math

import numpy as np
import pytest
from cpu.differential import HOST, RUNNABLE, check, run, sentinel

import zellige
import zellige.language as T
from zellige import dtypes

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"]


def every_value(dtype):
    kind = dtypes.parse(dtype)
    return np.arange(1 << kind.bits).astype(f"u{kind.bytes}").view(kind.as_numpy())


@pytest.mark.parametrize("dtype", NARROW)
def test_every_code_midpoint_and_neighbour_converts_as_in_the_interpreter(dtype):
    with np.errstate(all="ignore"):
        exact = np.sort(every_value(dtype).astype(np.float64))
        points = np.concatenate((exact, (exact[1:] + exact[:-1]) / 2, [1e-45, 3e38, 65520, np.inf, np.nan]))
        bits = points.astype(np.float32).view(np.uint32)
    near = [bits + np.uint32(step) for step in (0, 1, 2**32 - 1, 1 << 12, 1 << 15)]
    x = np.concatenate([*near, *(b ^ np.uint32(1 << 31) for b in near)]).view(np.float32)
    word = dtypes.unsigned(dtypes.parse(dtype).bits)
    n, codes = len(x), 1 << dtypes.parse(dtype).bits

    @T.prim_func
    def convert(x: T.Tensor((n,)), rounded: T.Tensor((2, n)), values: T.Tensor((codes,))):
        with T.Kernel(1):
            for i in T.Parallel(n):
                narrow = T.cast(x[i], dtype)
                rounded[0, i] = narrow
                rounded[1, i] = T.if_then_else(T.isnan(x[i]), 0, T.int32(T.reinterpret(narrow, word)))
            for code in T.Parallel(codes):
                values[code] = T.reinterpret(T.cast(code, word), dtype)

    check(convert, x, sentinel((2, n)), sentinel(codes))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64"])
def test_integer_operations_on_extreme_operands(dtype):
    kind = dtypes.parse(dtype)
    edges = [kind.lowest, kind.lowest + 1, -7, -1, 0, 1, 2, 7, kind.bits - 1, kind.bits, kind.highest]
    edges = np.array([dtypes.wrap(edge, kind) for edge in edges], dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))
    floats = np.resize(
        np.array([np.nan, np.inf, -np.inf, -0.9, 2.0**31, -(2.0**31), 2.0**63, 127.9], "f4"), 121
    )

    @T.prim_func
    def integers(
        a: T.Tensor((121,), dtype),
        b: T.Tensor((121,), dtype),
        x: T.Tensor((121,)),
        y: T.Tensor((11, 121), dtype),
    ):
        with T.Kernel(1):
            for i in T.Parallel(121):
                p, q = a[i], b[i]
                results = [p << q, p >> q, T.abs(p), T.max(p, q) * p, T.clz(p), T.popcount(p), x[i]]
                for row, result in enumerate(results):
                    y[row, i] = result
                for row, result in enumerate([p // q, p % q, T.truncdiv(p, q), T.truncmod(p, q)], 7):
                    y[row, i] = T.if_then_else(q == 0, 0, result)

    check(integers, a, b, floats, sentinel((11, 121), dtype))


def apply(name, x, target=HOST, fast_math=False):
    n, function = len(x), getattr(T, name)

    @T.prim_func
    def elementwise(x: T.Tensor((n,), x.dtype), y: T.Tensor((n,), x.dtype)):
        with T.Kernel(1):
            for i in T.Parallel(n):
                y[i] = function(x[i])

    configs = {zellige.PassConfigKey.TL_ENABLE_FAST_MATH: fast_math}
    return run(elementwise, [x, np.zeros_like(x)], target, pass_configs=configs)[1]


REFERENCES = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh")},
    **{name: getattr(np, name) for name in ("sin", "cos", "atan")},
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
}


def errors_in_last_places(got, want):
    rounded = want.astype(np.float32)
    is_special = ~np.isfinite(rounded) | (want == 0)
    np.testing.assert_array_equal(got[is_special], rounded[is_special])
    return (np.abs(got - want) / np.spacing(np.abs(rounded)))[~is_special]


@pytest.mark.parametrize("name", REFERENCES)
def test_functions_are_within_three_units_in_the_last_place(name):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**32, 20_000).astype(np.uint32).view(np.float32)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 88.7, 88.8, 127.99, 128, -103.9, -149, -150]
    ranges = [rng.uniform(-reach, reach, 20_000) for reach in (2, 10, 160)]
    with np.errstate(all="ignore"):
        x = np.concatenate((special, anywhere, *ranges)).astype(np.float32)
        want = REFERENCES[name](x.astype(np.float64))
        for target in (HOST, RUNNABLE[-1]):
            got = apply(name, x, target)
            assert errors_in_last_places(got, want).max() <= 3
            assert (np.signbit(got[:2]) == np.signbit(want[:2])).all()


def test_fast_exponentials_stay_accurate_and_keep_their_limits():
    x = np.append(np.linspace(-87, 88, 50_000), [-np.inf, np.inf, np.nan]).astype(np.float32)
    with np.errstate(all="ignore"):
        assert errors_in_last_places(apply("exp", x, fast_math=True), np.exp(x.astype(np.float64))).max() <= 4


def test_powers_of_two_are_exact():
    exponents = np.arange(-149, 128, dtype=np.float32)
    powers = np.ldexp(1.0, np.arange(-149, 128)).astype(np.float32)
    np.testing.assert_array_equal(apply("exp2", exponents), powers)
    np.testing.assert_array_equal(apply("log2", powers), exponents)


@pytest.mark.parametrize("name", ["exp10", "log1p", "rsqrt"])
def test_float64_functions(name):
    x = np.linspace(0.01, 30, 37)
    np.testing.assert_allclose(apply(name, x), REFERENCES[name](x), rtol=1e-15)


def test_powers_follow_the_c_library_and_are_exact_where_they_can_be():
    edges = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 7, 10, 1e-45, 3e38, 2**24 + 2, np.inf, -np.inf, np.nan]
    rng = np.random.default_rng(0)
    random = rng.uniform(0, 4, 5000), rng.uniform(-70, 70, 5000)
    x, y = (
        np.append(*pair).astype(np.float32) for pair in zip(np.meshgrid(edges, edges), random, strict=True)
    )
    n = len(x)

    @T.prim_func
    def power(x: T.Tensor((n,)), y: T.Tensor((n,)), z: T.Tensor((n,))):
        with T.Kernel(1):
            for i in T.Parallel(n):
                z[i] = T.pow(x[i], y[i])

    got = run(power, [x, y, np.zeros_like(x)])[2]
    with np.errstate(all="ignore"):
        want = np.power(x.astype(np.float64), y.astype(np.float64))
        assert errors_in_last_places(got, want).max() <= 0.501
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()
