"""The interpreter on hand-built IR, against plain NumPy."""

import numpy as np
import pytest

from zellige import dtypes
from zellige.dtypes import float32, int32, uint32
from zellige.errors import DeadlockError, ExecutionError, RaceError, Span
from zellige.interpreter import InterpreterBackend
from zellige.ir import Call, For, If, Jump, Kernel, Parallel, Store, Var, While, arith, build
from zellige.ir.build import cast, compare, const, load, op, region, whole
from zellige.runtime.backend import Caveats, Options, kernel_arguments

THREADS = 48
block, thread = arith.counter("block", 64), arith.counter("thread", THREADS)
LINE = Span("user.py", 7)


def run(body, arrays, blocks=1):
    kernel = Kernel("test", (block,), (arith.lift(blocks),), thread, THREADS, tuple(body))
    backend = InterpreterBackend()
    launch = backend.load(kernel, backend.compile(kernel, Options(), Caveats()), 0)
    launch(0, blocks, 1, 1, *(arrays[buffer].ctypes.data for buffer in kernel_arguments(kernel)))


def tensor(name, dtype, *shape):
    return build.buffer(name, dtype, shape, "global")


def store(buffer, indices, value):
    return Store(buffer, tuple(map(arith.lift, indices)), cast(value, buffer.dtype), span=LINE)


def parallel(extents, body):
    counters = tuple(arith.counter(name, extent) for name, extent in zip("ijk", extents, strict=False))
    return Parallel(counters, tuple(map(arith.lift, extents)), tuple(body(*counters)))


def test_ragged_gemm_reads_zeros_and_drops_writes():
    a, b, c = tensor("a", dtypes.float16, 37, 21), tensor("b", float32, 9, 21), tensor("c", float32, 37, 9)
    left = build.buffer("left", float32, (16, 8), "shared")
    right = build.buffer("right", float32, (12, 8), "shared")
    total = build.buffer("total", float32, (16, 12), "fragment")
    k, row = arith.counter("k", 3), arith.mul(block, 16)
    step = (
        Call("copy", (whole(left), region(a, (row, arith.mul(k, 8)), (16, 8)))),
        Call("copy", (whole(right), region(b, (0, arith.mul(k, 8)), (12, 8)))),
        Call("gemm", (whole(total), whole(left), whole(right), compare("eq", k, 0)), {"transpose_b": True}),
    )
    rng = np.random.default_rng(0)
    x, y = rng.integers(-4, 5, (37, 21)).astype("f2"), rng.integers(-4, 5, (9, 21)).astype("f4")
    out = np.full((39, 9), 77, "f4")
    body = For(k, arith.lift(3), step), Call("copy", (region(c, (row, 0), (16, 12)), whole(total)))
    run(body, {a: x, b: y, c: out[1:]}, blocks=3)
    np.testing.assert_array_equal(out[1:-1], x @ y.T)
    assert (out[[0, -1]] == 77).all()


def test_reduction_ignores_nan_and_joins_the_old_value_once():
    a, out = tensor("a", float32, 3, 5), tensor("out", float32, 3)
    tile, best = (
        build.buffer("tile", float32, (3, 5), "fragment"),
        build.buffer("best", float32, (3,), "shared"),
    )
    x, y = np.arange(15, dtype="f4").reshape(3, 5) - 9, np.array([0, 100, 0], "f4")
    x[0, 0] = np.nan
    body = (
        Call("copy", (whole(tile), whole(a))),
        Call("copy", (whole(best), whole(out))),
        Call("reduce", (whole(best), whole(tile)), {"op": "max", "axis": 1, "abs": True, "clear": False}),
        Call("copy", (whole(out), whole(best))),
    )
    run(body, {a: x, out: y})
    assert y.tolist() == [8, 100, 5]


def test_threads_leave_loops_and_the_kernel_on_their_own():
    out, k = tensor("out", int32, 2, THREADS), arith.counter("k", 99)
    add = store(out, (block, thread), op("add", load(out, block, thread), cast(k, int32)))
    loop = (
        If(compare("eq", arith.floormod(k, 3), block), (Jump("continue"),)),
        If(compare("lt", 20, k), (Jump("break"),)),
        If(compare("eq", thread, arith.mul(k, 7)), (Jump("exit"),)),
        add,
    )
    result = np.zeros((2, THREADS), "i4")
    negate = store(out, (block, thread), op("neg", load(out, block, thread)))
    run((For(k, thread, loop), negate), {out: result}, blocks=2)

    def expected(b, t):
        total = 0
        for step in range(min(t, 21)):
            if step % 3 != b:
                if t == 7 * step:
                    return total
                total += step
        return -total

    assert result.tolist() == [[expected(b, t) for t in range(THREADS)] for b in range(2)]


def test_a_parallel_under_a_thread_condition_happens_once_if_any_thread_reaches_it():
    out = tensor("out", int32, 3, 100)
    count = parallel(
        (100,), lambda i: [Call("atomic", (region(out, (block, i)), const(1, int32)), {"op": "add"})]
    )
    result = np.zeros((3, 100), "i4")
    run((If(compare("lt", thread, arith.mul(block, 5)), (count,)),), {out: result}, blocks=3)
    np.testing.assert_array_equal(result, np.repeat([[0], [1], [1]], 100, axis=1))


def test_iterations_take_turns_on_a_local_that_outlives_the_loop():
    out, total = tensor("out", int32, THREADS), build.buffer("total", int32, (1,), "local")
    body = (
        store(total, (0,), const(0, int32)),
        parallel((10, 13), lambda i, j: [store(total, (0,), op("add", load(total, 0), cast(j, int32)))]),
        store(out, (thread,), load(total, 0)),
    )
    result = np.zeros(THREADS, "i4")
    run(body, {out: result})
    assert result.tolist() == [sum(n % 13 for n in range(t, 130, THREADS)) for t in range(THREADS)]


def test_other_locals_are_private_to_an_iteration_and_extents_may_differ_between_blocks():
    out, cell = tensor("out", int32, 3, 200), build.buffer("cell", int32, (1,), "local")
    loop = parallel(
        (arith.mul(block, 70),),
        lambda i: [store(cell, (0,), arith.add(i, thread)), store(out, (block, i), load(cell, 0))],
    )
    result = np.full((3, 200), -1, "i4")
    run((loop,), {out: result}, blocks=3)
    assert result.tolist() == [[i + i % THREADS if i < 70 * b else -1 for i in range(200)] for b in range(3)]


def test_float4_is_packed_low_half_first_and_views_alias():
    packed, out = tensor("packed", dtypes.float4_e2m1fn, 5), tensor("out", dtypes.uint8, 2)
    tile = build.buffer("tile", dtypes.float4_e2m1fn, (4,), "shared")
    body = (
        parallel((8,), lambda i: [store(packed, (i,), i)]),
        Call("copy", (whole(tile), region(packed, (1,), (4,)))),
        Call("copy", (whole(out), whole(build.buffer("bytes", dtypes.uint8, (2,), "shared", tile)))),
    )
    memory, result = np.full(4, 0xFF, "u1"), np.zeros(2, "u1")
    run(body, {packed: memory, out: result})
    assert memory.tolist() == [0x20, 0x54, 0xF6, 0xFF]
    assert result.tolist() == [0x42, 0x65]


def test_atomics_hand_out_each_ticket_once():
    counter, out, ticket = tensor("counter", int32, 2), tensor("out", int32, 3, THREADS), Var("ticket", int32)
    take = Call(
        "atomic", (region(counter, (arith.floormod(thread, 3),)), const(1, int32)), {"op": "add"}, (ticket,)
    )
    counts, result = np.zeros(2, "i4"), np.zeros((3, THREADS), "i4")
    run((take, store(out, (block, thread), ticket)), {counter: counts, out: result}, blocks=3)
    assert counts.tolist() == [48, 48]
    assert sorted(result[:, 1::3].ravel()) == list(range(48))
    assert not result[:, 2::3].any()


@pytest.mark.parametrize(
    ("mode", "source"),
    [
        ("idx", lambda t: t // 8 * 8 + 3),
        ("xor", lambda t: t ^ 3),
        ("up", lambda t: t - 3 if t % 8 >= 3 else t),
        ("down", lambda t: t + 3 if t % 8 < 5 else t),
    ],
)
def test_shuffles_stay_inside_their_segment(mode, source):
    out, got = tensor("out", int32, THREADS), Var("got", int32)
    operands = cast(thread, int32), const(3, int32), const(-1, uint32)
    result = np.zeros(THREADS, "i4")
    run(
        (Call("shuffle", operands, {"mode": mode, "width": 8}, (got,)), store(out, (thread,), got)),
        {out: result},
    )
    assert result.tolist() == [source(t) for t in range(THREADS)]


def half_written_tile():
    tile, other = (build.buffer(name, float32, (8,), "shared") for name in ("tile", "other"))
    return other, (
        parallel((4,), lambda i: [store(tile, (i,), i)]),
        Call("copy", (whole(other), whole(tile))),
    )


def test_uninitialised_values_may_be_copied_and_masked_away():
    (tile, setup), out, result = half_written_tile(), tensor("out", float32, 8), np.zeros(8, "f4")
    masked = parallel(
        (9,),
        lambda i: [store(out, (i,), build.select(compare("lt", i, 4), load(tile, i), const(9, float32)))],
    )
    run((*setup, masked), {out: result})
    assert result.tolist() == [0, 1, 2, 3, 9, 9, 9, 9]


@pytest.mark.parametrize("use", ["store", "branch"])
def test_an_uninitialised_value_is_traced_to_its_buffer(use):
    (tile, setup), out = half_written_tile(), tensor("out", float32, 8)
    value = op("add", load(tile, 5), load(tile, 0))
    last = (
        store(out, (0,), value) if use == "store" else If(compare("lt", value, load(out, 0)), (), span=LINE)
    )
    with pytest.raises(ExecutionError, match=r"(?s)user.py:7.*uninitialised element of tile"):
        run((*setup, last), {out: np.zeros(8, "f4")})


def test_an_on_chip_overrun_names_the_element():
    tile = build.buffer("tile", int32, (4, 40), "shared")
    with pytest.raises(ExecutionError, match=r"(?s)tile\[1, 40\] is out of range.*thread = 40"):
        run((store(tile, (1, thread), thread),), {})


def test_writes_conflict_only_when_their_values_differ():
    out, result = tensor("out", int32, 9), np.zeros(9, "i4")
    run((parallel((8, 5), lambda i, j: [store(out, (i,), i)]),), {out: result})
    assert result.tolist() == [*range(8), 0]
    with pytest.raises(RaceError, match="out"):
        run((parallel((8, 5), lambda i, j: [store(out, (i,), j)]),), {out: result})
    with pytest.raises(RaceError, match="out"):
        run(
            (parallel((8,), lambda i: [store(out, (i,), i), store(out, (arith.add(i, 1),), i)]),),
            {out: result},
        )


def test_a_loop_that_cannot_end_is_reported():
    flag = tensor("flag", int32, 1)
    with pytest.raises(DeadlockError, match="never ends"):
        run((While(compare("eq", load(flag, 0), const(0, int32)), ()),), {flag: np.zeros(1, "i4")})


def test_prints_and_assertions(capsys):
    tile, setup = half_written_tile()
    body = (
        *setup,
        Call("print_tile", (region(tile, (3,), (2,)),), {"message": "look"}),
        If(compare("lt", thread, 2), (Call("print", (thread,), {"texts": ("t=", "!")}),)),
        Call("assert", (compare("lt", thread, 47),), {"message": "too far"}),
    )
    with pytest.raises(ExecutionError, match=r"(?s)too far.*thread = 47"):
        run(body, {})
    assert capsys.readouterr().out == "look other[3] = 3\nlook other[4] = undefined\nt=0!\nt=1!\n"
