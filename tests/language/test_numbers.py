"""Promotion, integer arithmetic, conversions and scalar functions."""

import itertools
import math
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from language.harness import Out, assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import DTypeError
from zellige.language.program import trace


def elementwise(backend, functions, *columns, dtype, **options):
    """A row of results for each function, applied to the elements of `columns`."""
    count = len(columns[0])

    @T.prim_func
    def program(
        inputs: [T.Tensor(count, c.dtype) for c in columns], out: T.Tensor((len(functions), count), dtype)
    ):
        with T.Kernel(T.ceildiv(count, 256), threads=64) as part:
            for i in T.Parallel(256):
                for row, function in enumerate(functions):
                    out[row, part * 256 + i] = function(*[column[part * 256 + i] for column in inputs])

    return run(backend, program, *columns, **options)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("float16 * 2.0", "float32"),
        ("float16 * 2", "float16"),
        ("int32 + float16", "float16"),
        ("float16 + bfloat16", "float16"),
        ("bfloat16 + float16", "float16"),
        ("float64 * 0.1", "float64"),
        ("int32 * 0.5", "float32"),
        ("float8_e4m3fn * float32", "float32"),
        ("int8 + 1", "int32"),
        ("uint8 + 1", "int32"),
        ("int8 * int8", "int8"),
        ("uint8 & 15", "uint8"),
        ("uint8 >> 4", "uint8"),
        ("uint8 << 8 | 256", "int32"),
        ("int32 + uint32", "uint32"),
        ("int32 + int64", "int64"),
        ("int32 + 2**31", "int64"),
        ("uint32 & 0xFFFFFFFF", "uint32"),
        ("bool & (int32 > 0)", "bool"),
        ("bool * float16", "float16"),
        ("T.max(float16, 0.0)", "float32"),
        ("T.if_then_else(bool, float16, 0)", "float16"),
        ("T.exp(int32)", "float32"),
        ("T.sigmoid(bfloat16)", "bfloat16"),
    ],
)
def test_operands_promote_by_one_table(expression, expected):
    names = "bool int8 uint8 int32 uint32 int64 float8_e4m3fn float16 bfloat16 float32 float64".split()  # noqa: SIM905
    found = []

    def body(*scalars):
        found.append(eval(expression, {"T": T, **dict(zip(names, scalars, strict=True))}).dtype)

    trace("promotion", {name: name for name in names}, body)
    assert found == [expected]


def truncated(a, b):
    return int(math.copysign(abs(a) // abs(b), a * b))


DIVISIONS = {
    (lambda a, b: a // b): int.__floordiv__,
    (lambda a, b: a % b): int.__mod__,
    T.floordiv: int.__floordiv__,
    T.floormod: int.__mod__,
    T.truncdiv: truncated,
    T.truncmod: lambda a, b: a - b * truncated(a, b),
    T.ceildiv: lambda a, b: -(-a // b),
}
PAIRS = list(itertools.product((-9, -8, -1, 0, 7, 8), (-4, -3, 1, 3, 4)))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_division_rounds_as_its_name_says(backend, dtype):
    a, b = torch.tensor(PAIRS, dtype=dtype).T
    got = elementwise(backend, list(DIVISIONS), a, b, dtype=dtype)
    assert got.tolist() == [[rule(*pair) for pair in PAIRS] for rule in DIVISIONS.values()]


def test_division_folds_as_it_runs():
    for function, rule in DIVISIONS.items():
        assert [int(function(T.int32(a), T.int32(b))) for a, b in PAIRS] == [rule(*pair) for pair in PAIRS]
        assert [function(*pair) for pair in PAIRS] == [rule(*pair) for pair in PAIRS]


def test_counters_of_either_sign_divide_as_in_python(backend):
    cases = list(itertools.product(DIVISIONS, (-3, 4)))

    @T.prim_func
    def program(out: T.Tensor((len(cases), 21), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(21):
                for row, (function, divisor) in enumerate(cases):
                    out[row, i] = function(i - 10, divisor)

    assert run(backend, program).tolist() == [[DIVISIONS[f](a, b) for a in range(-10, 11)] for f, b in cases]


def random_expression(rng, depth, integer):
    if depth == 0:
        return rng.choice(["x", "y", "x", f"{integer}({rng.choice([1, 5, 31, 100, 127])})"])
    left, kind = random_expression(rng, depth - 1, integer), rng.randrange(4)
    if kind == 0:
        return f"({left} {rng.choice(['>>', '<<', '//', '%', '&'])} {integer}({rng.choice([1, 3, 4, 7])}))"
    right = random_expression(rng, rng.randrange(depth), integer)
    if kind == 1:
        return f"{rng.choice(['minimum', 'maximum'])}({left}, {right})"
    return f"({left} {rng.choice('+-**^|&')} {right})"


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_arithmetic_on_loaded_integers_wraps_as_numpy_does(backend, dtype):
    rng, info = random.Random(dtype), np.iinfo(dtype)
    x, y = (
        np.array([info.min, info.max, 0, *(rng.randint(info.min, info.max) for _ in range(29))], dtype)
        for _ in "xy"
    )
    texts = [random_expression(rng, 4, "integer") for _ in range(12)]
    ours = {"integer": T.dtype(dtype), "minimum": T.min, "maximum": T.max}
    theirs = {"integer": lambda n: np.full(32, n, dtype), "minimum": np.minimum, "maximum": np.maximum}
    functions = [eval(f"lambda x, y: {text}", ours) for text in texts]
    got = elementwise(backend, functions, torch.from_numpy(x), torch.from_numpy(y), dtype=dtype)
    for text, row in zip(texts, got.tolist(), strict=True):
        assert row == eval(text, {**theirs, "x": x, "y": y}).tolist(), text


def test_a_hash_of_a_counter_wraps_and_stays_small(backend):
    @T.prim_func
    def program(out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                h = i
                for _ in [None] * 30:
                    h = h * 1103515245 + 12345
                    h = h ^ (h >> 13)
                out[i] = h % 1000

    h = np.arange(64, dtype=np.int32)
    for _ in range(30):
        h = h * 1103515245 + 12345
        h ^= h >> 13
    assert len(program.script()) < 20_000
    assert_same(run(backend, program), h % 1000)


def test_packed_fields_decode_with_their_sign(backend):
    packed = torch.arange(-128, 128, dtype=torch.int8)
    functions = [
        *(lambda x, n=n: T.int8(x << 6 - 2 * n) >> 6 for n in range(4)),
        lambda x: T.reinterpret(x, "uint8") >> 4,
        lambda x: T.Cast("uint8", x) + 1,
        lambda x: x.astype("int16") * -1,
    ]
    wide = packed.long()
    expected = [*((((wide >> 2 * n) & 3) ^ 2) - 2 for n in range(4)), wide >> 4 & 15, (wide & 255) + 1, -wide]
    assert_same(elementwise(backend, functions, packed, dtype="int16"), torch.stack(expected))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_every_fp8_code_widens_exactly(backend, name):
    codes = torch.arange(256, dtype=torch.uint8)
    got = elementwise(backend, [T.float32], codes.view(getattr(torch, name)), dtype="float32")[0]
    expected = torch.from_numpy(codes.numpy().view(getattr(ml_dtypes, name)).astype(np.float32))
    assert_same(got, expected)
    assert torch.equal(got.signbit() & ~got.isnan(), expected.signbit() & ~expected.isnan())


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "bfloat16", "float16"])
def test_narrowing_rounds_to_even_and_small_formats_saturate(backend, name):
    narrow, bits = np.dtype(getattr(ml_dtypes, name, name)), T.dtype(name).bits
    codes = np.arange(1 << bits - 1)
    codes = codes if bits <= 8 else np.concatenate((codes[:20], codes[-1100:-1000], codes[-140:-120]))
    with np.errstate(all="ignore"):
        grid = codes.astype(f"u{narrow.itemsize}").view(narrow).astype(np.float32)
        grid = grid[np.isfinite(grid)]
        ties = grid[:-1] / 2 + grid[1:] / 2
        x = np.concatenate(
            (grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [7e4, 3.4e38, np.inf])
        )
        x = np.concatenate((x, -x)).astype(np.float32)
        highest = float(ml_dtypes.finfo(narrow).max) if bits <= 8 else np.inf
        expected = np.clip(x, -highest, highest).astype(narrow).astype(np.float32)

    @T.prim_func
    def program(x: T.Tensor(len(x)), scalar: T.Tensor(len(x)), copied: T.Tensor(len(x))):
        with T.Kernel(T.ceildiv(x.shape[0], 512), threads=32) as part:
            tile = T.alloc_shared(512, name)
            T.copy(x[part * 512], tile)
            T.copy(tile, copied[part * 512])
            for i in T.Parallel(512):
                scalar[part * 512 + i] = T.cast(x[part * 512 + i], name)

    for got in run(backend, program, torch.from_numpy(x)):
        assert_same(got.view(torch.int32), expected.view(np.int32))


def test_an_odd_count_of_fp4_values_leaves_the_last_half_byte(backend):
    @T.prim_func
    def program(x: T.Tensor(7), out: T.Tensor(7, T.float4_e2m1fn)):
        with T.Kernel(1, threads=32):
            T.copy(x, out)

    x, packed = torch.tensor([0.5, -6, 3, 1, -0.0, 100, 2]), torch.full((4,), 0xB0, dtype=torch.uint8)
    got = run(backend, program, x, Out(packed.view(torch.float4_e2m1fn_x2)))
    assert got.view(torch.uint8).tolist() == [0xF1, 0x25, 0x78, 0xB4]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_scalar_functions_take_narrow_floats(backend, dtype):
    x = torch.tensor([-6, -2.5, -1.5, -0.5, 0, 0.75, 1.25, 3.5])
    functions = [lambda v: T.max(v, -v), lambda v: T.clamp(v, -2, 1), T.round, T.floor, abs, lambda v: v + v]
    functions += [lambda v: T.min(T.max_value(v.dtype), 1e30), lambda v: T.min_value(v.dtype)]
    info = torch.finfo(dtype)
    expected = [x.abs(), x.clamp(-2, 1), x.round(), x.floor(), x.abs(), 2 * x]
    expected += [torch.full((8,), min(info.max, 1e30)), torch.full((8,), info.min)]
    assert_same(elementwise(backend, functions, x.to(dtype), dtype="float32"), torch.stack(expected))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-13), (torch.float16, 1e-3)]
)
def test_maths_functions_agree_with_torch(backend, dtype, tolerance):
    names = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid tanh sin cos erf atan ceil trunc".split()  # noqa: SIM905
    x = torch.linspace(0.01, 5, 50, dtype=torch.float64).to(dtype)
    functions = [
        *(getattr(T, name) for name in names),
        lambda v: T.pow(v, 1.5),
        lambda v: v**5,
        lambda v: T.fmod(-v, 2),
    ]
    wide = x.double()
    expected = [*(getattr(torch, name)(wide) for name in names), wide**1.5, wide**5, torch.fmod(-wide, 2)]
    got = elementwise(backend, functions, x, dtype=dtype).double()
    torch.testing.assert_close(got, torch.stack(expected), rtol=2 * tolerance, atol=tolerance / 8)


def test_special_values_are_classified_and_ignored_by_min_and_max(backend):
    x = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 2.5, -0.5])
    functions = [
        T.isnan,
        T.isinf,
        T.isfinite,
        lambda v: T.max(v, 1),
        lambda v: T.min(-T.infinity("float16"), v),
    ]
    functions += [lambda v: T.copysign(2, T.max(v, -1)), lambda v: T.round(v, "ties-away-from-zero"), T.int8]
    assert_same(
        elementwise(backend, functions, x, dtype="float32"),
        [
            [1, 0, 0, 0, 0, 0],
            [0, 1, 1, 0, 0, 0],
            [0, 0, 0, 1, 1, 1],
            [1, math.inf, 1, 1, 2.5, 1],
            [-math.inf] * 6,
            [-2, 2, -2, -2, 2, -2],
            [math.nan, math.inf, -math.inf, 0, 3, -1],
            [0, 127, -128, 0, 2, 0],
        ],
    )


def test_ieee_operations_round_exactly_where_they_are_told_to(backend):
    x = 1 + torch.arange(1, 65) * 2.0**-13
    functions = [
        lambda v: T.ieee_sub(T.ieee_mul(v, v), 1),
        lambda v: T.ieee_fmaf(v, v, -1),
        lambda v: 1 / v,
        T.sqrt,
    ]
    expected = x * x - 1, (x.double() ** 2 - 1).float(), (1 / x.double()).float(), x.double().sqrt().float()
    assert not torch.equal(*expected[:2])
    assert_same(elementwise(backend, functions, x, dtype="float32"), torch.stack(expected))


def test_dp4a_adds_four_products(backend):
    @T.prim_func
    def program(a: T.Tensor((2, 32, 4), "int8"), out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            T.dp4a(a[0, thread, 0], a[1, thread, 0], out[thread])

    a = distinct(2, 32, 4, dtype=torch.int8)
    assert_same(run(backend, program, a, Out(torch.ones(32, dtype=torch.int32))), 1 + a.long().prod(0).sum(1))


@pytest.mark.parametrize(("left", "right"), [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8")])
def test_dp4a_takes_whole_words_on_the_chip(backend, left, right):
    @T.prim_func
    def program(a: T.Tensor((32, 8), left), b: T.Tensor((32, 12), right), out: T.Tensor((32, 2), "int32")):
        with T.Kernel(1, threads=32):
            thread, own, tile = (
                T.get_thread_binding(),
                T.alloc_local(8, left),
                T.alloc_shared((32, 12), right),
            )
            T.copy(b, tile)
            for k in T.vectorized(8):
                own[k] = a[thread, k]
            for k in T.unroll(2):
                T.dp4a(own[4 * k], tile[thread, 4 * k], out[thread, 0])
            T.dp4a(own[1], tile[thread, 8], out[thread, 1])

    a, b = (torch.randint(256, (32, n)).to(getattr(torch, dtype)) for n, dtype in ((8, left), (12, right)))
    sums = (a.long() * b[:, :8]).sum(1), (a[:, 1:5].long() * b[:, 8:]).sum(1)
    assert_same(
        run(backend, program, a, b, Out(torch.ones(32, 2, dtype=torch.int32))), 1 + torch.stack(sums, 1)
    )
    assert zellige.compile(program).get_kernel_source(target="cuda").count("zl_dot_") == 2


@pytest.mark.parametrize(
    ("name", "below", "above"), [("bfloat16", 1, 1 + 2**-7), ("float8_e4m3fn", 2**-9, 2**-8)]
)
def test_stochastic_rounding_goes_up_as_often_as_the_fraction_says(backend, name, below, above):
    x, bits = below + (above - below) / 4, torch.arange(0, 1 << 16, 256, dtype=torch.int32)
    functions = [lambda r, v=v: T.cast(v, name, round="rs", rbits=r) for v in (x, -x, below)]
    up, down, exact = elementwise(backend, functions, bits, dtype="float32")
    assert_same(up, [below] * 192 + [above] * 64)
    assert_same(down, -up)
    assert_same(exact, [below] * 256)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda i, x: i / 2, "/ on two integers"),  # here
        (lambda i, x: x % 2, "% takes integers, got float16"),  # here
        (lambda i, x: x // 2, "// takes integers, got float16"),  # here
        (lambda i, x: x << 1, "<< takes integers, got float16"),  # here
        (lambda i, x: 2**i, "a power of int32"),  # here
        (lambda i, x: T.infinity("float8_e4m3fn"), "float8_e4m3fn has no infinity"),  # here
        (lambda i, x: T.infinity("int32"), "int32 has no infinity"),  # here
        (lambda i, x: T.reinterpret(x, "int32"), "16 bits of a float16 as int32"),  # here
        (lambda i, x: T.cast(x, "float17"), "'float17' is not a dtype"),  # here
        (lambda i, x: i + 2**64, "does not fit in 64 bits"),  # here
    ],
)
def test_an_operation_that_a_dtype_lacks_is_refused_by_name(mistake, message):
    with refused(DTypeError, message):
        trace("mistaken", {"i": T.int32, "x": T.float16}, mistake)


def test_a_narrow_integer_that_is_shifted_by_its_width_or_at_once_converted_widens(backend):
    @T.prim_func
    def program(halves: T.Tensor((2, 2), "int32"), out: T.Tensor((2, 3), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(2):
                high, low = T.uint16(halves[i, 0]), T.uint16(halves[i, 1])
                named = high << 15
                out[i, 0], out[i, 1] = (high << 16) + low, named
                out[i, 2] = T.cast(high << 8, T.uint32)

    halves = torch.tensor([[0xFFFF, 0xFFFE], [3, 7]], dtype=torch.int32)
    assert_same(run(backend, program, halves), [[-2, 0x8000, 0xFFFF00], [0x30007, 0x8000, 0x300]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inverse_hyperbolic_functions_are_accurate_from_tiny_to_huge(backend, dtype):
    sizes = torch.tensor([0, 1e-20, 1e-4, 0.5, 0.999, 1, 1.001, 7, 1e5, 1e9, 1e30, torch.inf], dtype=dtype)
    x = torch.cat((sizes, -sizes))
    results = elementwise(backend, [T.asinh, T.acosh, T.atanh], x, dtype=T.dtype(dtype))
    for got, function in zip(results, (torch.asinh, torch.acosh, torch.atanh), strict=True):
        torch.testing.assert_close(got, function(x), rtol=8 * torch.finfo(dtype).eps, atol=0, equal_nan=True)
