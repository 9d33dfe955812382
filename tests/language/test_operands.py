"""An operand is read as the number it is, whatever type it meets, and integers wrap alike everywhere."""

import math

import numpy as np
import pytest
import torch
from language.harness import assert_same, refused, run
from language.test_numbers import elementwise

import zellige.language as T
from zellige.errors import DTypeError
from zellige.language.program import trace

PRIME = 1103515245


def wrapped(number, bits=32):
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def check(backend, cases, *columns, dtype):
    """Each case is a function of the columns' elements, and its results."""
    got = elementwise(backend, [function for function, _ in cases], *columns, dtype=dtype)
    assert got.tolist() == [list(expected) for _, expected in cases]


def test_a_counter_wraps_once_it_is_cast(backend):
    cases = [
        (lambda i: T.abs(T.int32(i) * PRIME), lambda n: abs(wrapped(n))),
        (lambda i: T.abs(i * PRIME), lambda n: abs(wrapped(n))),
        (lambda i: i * T.int32(PRIME) % 1000, lambda n: wrapped(n) % 1000),
        (lambda i: i.astype("int32") * PRIME // 7, lambda n: wrapped(n) // 7),
        (lambda i: T.max(T.cast(i * PRIME, "int32"), 0), lambda n: max(wrapped(n), 0)),
        (lambda i: T.int32(i) * PRIME < 0, lambda n: wrapped(n) < 0),
        (lambda i: T.int64(T.int32(i * PRIME)), wrapped),
        (lambda i: T.float64(T.int32(i) * PRIME), wrapped),
        (
            lambda i: T.int64(i) * PRIME * i * i * 2**20 * i**4 % 7,
            lambda n: wrapped(n * (n // PRIME) ** 6 << 20, 64) % 7,
        ),
        (lambda i: T.int32(PRIME) * T.int32(4) // 3, lambda n: wrapped(4 * PRIME) // 3),
        # Until then it may be an offset, and is exact.
        (lambda i: i * PRIME // 7, lambda n: n // 7),
        (lambda i: i * PRIME < 0, lambda n: 0),
    ]

    @T.prim_func
    def program(out: T.Tensor((len(cases), 9), "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(9):
                for row, (function, _) in enumerate(cases):
                    out[row, i] = function(i)

    assert run(backend, program).tolist() == [[rule(i * PRIME) for i in range(9)] for _, rule in cases]


def test_a_hash_of_a_scalar_parameter_wraps_where_no_offset_could_reach(backend):
    @T.prim_func
    def program(short: T.int32, long: T.int64, out: T.Tensor((2, 4), "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                out[0, i] = (short * 1664525 + i) * 1664525 % 1000
                out[1, i] = (long * 1000003 + i) % 1000

    assert run(backend, program, PRIME, PRIME**2).tolist() == [
        [wrapped((PRIME * 1664525 + i) * 1664525) % 1000 for i in range(4)],
        [wrapped(PRIME**2 * 1000003 + i, 64) % 1000 for i in range(4)],
    ]


def test_a_product_has_wrapped_before_it_meets_a_wider_integer(backend):
    numbers = [3, -70_000, 2**31 - 1]
    squares = [wrapped(n * n) for n in numbers]
    cases = [
        (lambda x: x * x + 2**40, [n + 2**40 for n in squares]),
        (lambda x: (x * x + T.int64(1)) // 3, [(n + 1) // 3 for n in squares]),
        (lambda x: T.Select(x > 0, x * x - T.int64(0), 5) < 2, [0, 0, 1]),
    ]
    check(backend, cases, torch.tensor(numbers, dtype=torch.int32), dtype="int64")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_divisions_and_shifts_are_total(backend, dtype):
    info = np.iinfo(dtype)
    rights = [n for n in (0, 1, -1, 3, -3, info.bits - 1, info.bits, info.max, info.min) if n >= info.min]
    pairs = [(a, b) for a in (info.min, info.max, 0, 7) for b in rights]

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if a * b >= 0 else -1)

    def places(b):
        return b if 0 <= b < info.bits else info.bits

    rules = [
        (T.floordiv, lambda a, b: b and a // b),
        (T.floormod, lambda a, b: b and a % b),
        (T.truncdiv, lambda a, b: b and quotient(a, b)),
        (T.truncmod, lambda a, b: b and a - b * quotient(a, b)),
        (T.ceildiv, lambda a, b: b and -(-a // b)),
        (lambda a, b: T.ceildiv(a, 5), lambda a, b: -(-a // 5)),
        (lambda a, b: b // b > 0, lambda a, b: b != 0),
        (T.shift_left, lambda a, b: a << places(b)),
        (T.shift_right, lambda a, b: a >> places(b)),
    ]
    if info.min:
        rules.append((lambda a, b: a % -3 == -2, lambda a, b: a % -3 == -2))
    cases = [
        (function, [(rule(*pair) - info.min) % 2**info.bits + info.min for pair in pairs])
        for function, rule in rules
    ]
    check(
        backend,
        cases,
        *(torch.from_numpy(np.array(side, dtype)) for side in zip(*pairs, strict=True)),
        dtype=dtype,
    )


def test_an_index_divided_by_zero_gives_zero(backend):
    @T.prim_func
    def program(n: T.int32, out: T.Tensor((3, 4, 8), "int32")):
        with T.Kernel(1, threads=32):
            for j in T.unroll(3):
                for i in T.Parallel(8):
                    out[j, 0, i], out[j, 1, i] = i // j, i % j
                    out[j, 2, i], out[j, 3, i] = (i - 3) // n, (i - 3) % n

    expected = [[[j and i // j, j and i % j, 0, 0] for i in range(8)] for j in range(3)]
    assert_same(run(backend, program, 0).mT, expected)


@pytest.mark.parametrize(
    ("dtype", "large"),
    [(torch.float16, 1 << 17), (torch.bfloat16, 257), (torch.float8_e4m3fn, 512), (torch.float8_e5m2, 9)],
)
def test_a_narrow_float_does_not_round_the_integer_that_it_meets(backend, dtype, large):
    x, n = torch.tensor([256.0, -2, 8]), torch.full((3,), large, dtype=torch.int32)
    exact = [
        (lambda v, _: v / large, x / large),
        (lambda v, _: large - v, large - x),
        (lambda v, _: T.max(v, large), x.clamp(min=large)),
        (lambda v, _: T.clamp(v * 4.0, -large, large), (4 * x).clamp(-large, large)),
        (lambda v, _: T.if_then_else(v < 0, large, v), x.where(x > 0, large)),
        (lambda v, _: T.ieee_fmaf(v, large, 1), x * large + 1),
        (lambda v, _: T.copysign(large, v), large * x.sign()),
        (lambda v, _: v < large, x < large),
        (lambda v, m: v >= m, x >= large),
        (lambda v, m: v / m, (x / large).to(dtype)),
    ]
    check(backend, [(f, y.float().tolist()) for f, y in exact], x.to(dtype), n, dtype="float32")


def test_one_narrow_float_does_not_round_another(backend):
    half, brain = torch.tensor([2.0**-10, -3]).half(), torch.tensor([2.0**20, 2.0**-2]).bfloat16()
    cases = [
        (lambda h, b: h * b, [1024, -0.75]),
        (lambda h, b: h * T.float8_e8m0fnu(b), [1024, -0.75]),
        (lambda h, b: T.float4_e2m1fn(h) * T.float8_e8m0fnu(b), [0, -0.75]),
        (lambda h, b: T.int8(h) * T.float8_e8m0fnu(b), [0, -0.75]),
    ]
    check(backend, cases, half, brain, dtype="float32")


def test_python_floats_keep_their_digits_on_the_way_to_a_float64(backend):
    @T.prim_func
    def program(x: T.Tensor(2, "float64"), n: T.int32, out: T.Tensor((2, 9), "float64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(2):
                named = 0.1 if x[i] > 0 else 0.7
                out[i, 0] = x[i] * (0.1 if x[i] > 0 else 0.3 if i else 0.2)
                out[i, 1] = -named * 3
                out[i, 2] = x[i] * T.if_then_else(i == 0, 0.1, 2**24 + 1)
                out[i, 3] = x[i] * (1.0 / n)
                out[i, 4] = T.sqrt(2.0) * T.max(0.1, T.abs(-0.3))
                out[i, 5] = T.sigmoid(n)
                out[i, 6] = T.float32(named)
                out[i, 7] = T.float32(x[i]) * 1e300
                out[i, 8] = np.float64(0.1) * x[i]

    both = [math.sqrt(2) * 0.3, 1 / (1 + math.exp(-3))]
    expected = [
        [0.1, -0.1 * 3, 0.1, 1 / 3, *both, float(np.float32(0.1)), 1e300, 0.1],
        [-0.3, -0.7 * 3, -(2**24) - 1, -1 / 3, *both, float(np.float32(0.7)), -1e300, -0.1],
    ]
    got = run(backend, program, torch.tensor([1, -1], dtype=torch.float64), 3)
    torch.testing.assert_close(got, torch.tensor(expected, dtype=torch.float64), rtol=1e-14, atol=0)


def test_a_python_integer_keeps_its_sign_and_its_bits(backend):
    numbers = [0, 9, 2**32 - 1]
    cases = [
        (lambda u: u > -1, [1, 1, 1]),
        (lambda u: T.max(u, -1), numbers),
        (lambda u: T.clamp(u, -5, 5), [0, 5, 5]),
        (lambda u: u // -2, [n // -2 for n in numbers]),
        (lambda u: T.if_then_else(u > 0, u, -1), [-1, *numbers[1:]]),
        (lambda u: -1024 >> (u & 15), [-1024, -2, -1]),
        (lambda u: 1 << T.uint8(u & 15), [1, 512, 32768]),
        (lambda u: T.uint8(T.uint8(u) << 7), [0, 128, 128]),
        (lambda u: u + -1, [2**32 - 1, 8, 2**32 - 2]),
        (lambda u: T.shift_left(1, 40), [2**40] * 3),
        (lambda u: T.pow(10, 18), [10**18] * 3),
        (lambda u: u < 2.0**32, [1, 1, 1]),
        (lambda u: T.float32(u) <= 2**32 - 1, [1, 1, 0]),
    ]
    check(backend, cases, torch.tensor(numbers, dtype=torch.uint32), dtype="int64")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda i, u, w: u == -1, "-1 meets the type uint32"),  # here
        (lambda i, u, w: T.max(w, -1), "-1 meets the type uint64"),  # here
        (lambda i, u, w: i < 2**63, "meets the type int32"),  # here
    ],
)
def test_a_python_integer_with_two_readings_is_refused(mistake, message):
    with refused(DTypeError, message):
        trace("mistaken", {"i": T.int32, "u": T.uint32, "w": T.uint64}, mistake)


def test_a_wide_store_stays_in_its_slice_and_lanes_count_from_the_end(backend):
    @T.prim_func
    def program(x: T.Tensor(4, "uint32"), out: T.Tensor(6, "uint32")):
        with T.Kernel(1, threads=1):
            words = T.ldg128(x[0:4])
            T.stg128(out[0:3], words)
            out[5] = words[-2]

    assert_same(run(backend, program, torch.tensor([1, 2, 3, 4], dtype=torch.uint32)), [1, 2, 3, 77, 77, 3])


def test_a_signed_value_keeps_its_sign_beside_an_unsigned_one(backend):
    numbers = [-100, -1, 0, 3, 100]
    cases = [
        (lambda i: i >> T.uint32(1), [n >> 1 for n in numbers]),
        (lambda i: T.int8(i) >> T.uint8(2), [n >> 2 for n in numbers]),
        (lambda i: T.int64(i) >> T.uint64(70), [n >> 70 for n in numbers]),
        (lambda i: i << T.uint32(24) >> T.uint32(24), numbers),
        (lambda i: i < T.uint32(3), [n < 3 for n in numbers]),
        (lambda i: i >= T.uint64(3), [n >= 3 for n in numbers]),
        (lambda i: T.uint32(2**32 - 1) > i, [1] * 5),
        (lambda i: T.int8(i) == T.uint8(255), [0] * 5),
        (lambda i: T.max(T.int8(i), T.uint8(3)), [max(n, 3) for n in numbers]),
        (lambda i: T.int16(i) // T.uint16(7), [n // 7 for n in numbers]),
    ]
    check(backend, cases, torch.tensor(numbers, dtype=torch.int32), dtype="int64")
