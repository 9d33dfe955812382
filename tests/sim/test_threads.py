"""The simulator's threads, memories and barriers, on hand-built thread IR."""

import numpy as np
import pytest
from sim.programs import (
    ALL_LANES,
    at,
    below,
    block,
    call,
    lane,
    line,
    linear,
    loop,
    registers,
    run,
    shared,
    store,
    tensor,
    thread,
    warp,
    when,
)

from zellige import dtypes
from zellige.cuda.sim import Traffic
from zellige.dtypes import float16, float32, index, int32, uint32
from zellige.errors import DeadlockError, ExecutionError, RaceError
from zellige.ir import Jump, Let, Op, Var, While, arith, build
from zellige.ir.build import cast, compare, const, load, op

source, out = tensor("source", int32, 64), tensor("out", int32, 64)
tile = shared("tile", int32, 64)
mirrored = arith.sub(63, thread)


def result_of(body, **options):
    values = np.full(64, -7, "i4")
    run(body, {source: np.arange(64, dtype="i4") * 3, out: values}, **options)
    return values.tolist()


def test_many_blocks_reverse_vectors_through_shared_memory():
    x, y = tensor("x", float16, 300 * 384), tensor("y", float16, 300 * 384)
    staged, vector = shared("staged", float16, 384), registers("vector", float16, 8)
    mine = linear((block, 384), (thread, 8))
    body = (
        call("move", at(vector, 0, 8), at(x, mine, 8)),
        call("move", at(staged, linear((thread, 8)), 8), at(vector, 0, 8)),
        call("barrier"),
        loop(8, lambda i: [store(vector, i, load(staged, linear((thread, -8), (i, -1), offset=383)))]),
        call("move", at(y, mine, 8), at(vector, 0, 8)),
    )
    values = np.random.default_rng(0).normal(size=(300, 384)).astype("f2")
    found = np.zeros_like(values)
    run(body, {x: values, y: found}, threads=48, blocks=300)
    np.testing.assert_array_equal(found, values[:, ::-1])


def test_lanes_leave_loops_at_their_own_times_and_meet_again():
    total = registers("total", int32, 1)

    def trip(i):
        yield when(compare("eq", arith.floormod(i, 3), arith.floormod(thread, 3)), Jump("continue"))
        yield when(below(thread, arith.mul(i, 2)), Jump("break"))
        yield store(total, 0, op("add", load(total, 0), cast(i, int32)))

    body = (
        store(total, 0, 0),
        loop(arith.floormod(thread, 23), trip),
        store(tile, thread, load(total, 0)),
        call("barrier"),
        when(below(thread, 5), Jump("exit")),
        store(out, thread, load(tile, mirrored)),
    )
    totals = [sum(i for i in range(t % 23) if i % 3 != t % 3 and 2 * i <= t) for t in range(64)]
    assert result_of(body) == [-7] * 5 + totals[::-1][5:]


@pytest.mark.parametrize("memory", [tile, out], ids=["shared", "global"])
@pytest.mark.parametrize("order", ["write, read", "read, write", "write, write"])
def test_a_missing_barrier_is_a_race_with_both_lines(memory, order):
    kept = registers("kept", int32, 1)

    def access(kind, position, number):
        if kind == "read":
            return store(kept, 0, load(memory, position), line(number))
        return store(memory, position, number, line(number))

    first, second = map(access, order.split(", "), (thread, mirrored), (11, 12))
    start = store(memory, thread, 0), call("barrier")
    result_of((*start, first, call("barrier"), second))
    with pytest.raises(RaceError, match=rf"(?s)race on {memory.name}.*user.py:11.*thread \d+.*user.py:12"):
        result_of((*start, first, second))


def test_a_warp_barrier_orders_only_its_warp():
    def exchange(partner):
        fetch = store(out, thread, load(tile, arith.xor(thread, partner)))
        return store(tile, thread, thread), call("warp_barrier", ALL_LANES), fetch

    assert result_of(exchange(5)) == [t ^ 5 for t in range(64)]
    with pytest.raises(RaceError):
        result_of(exchange(32))
    with pytest.raises(RaceError):
        result_of(exchange(5)[::2])


def test_threads_may_write_one_value_together_but_not_different_ones():
    assert result_of([store(out, 3, 9)])[3] == 9
    with pytest.raises(RaceError, match="out"):
        result_of([store(out, 3, thread)])


def test_buffers_that_share_memory_race_and_do_not_inherit_values():
    other = shared("other", int32, 64)
    fill, placed = store(tile, thread, 1), {"offsets": {tile: 0, other: 0}}
    with pytest.raises(RaceError, match="tile and other, which share memory"):
        result_of((fill, store(other, mirrored, 2)), **placed)
    with pytest.raises(ExecutionError, match="uninitialised element of other"):
        result_of((fill, store(out, thread, load(other, thread))), **placed)


def test_padding_may_be_computed_with_but_not_stored():
    padded, live = registers("padded", int32, 2), below(thread, 40)
    start = (
        when(live, store(padded, 0, load(source, thread))),
        store(padded, 1, op("add", load(padded, 0), const(1, int32))),
        store(tile, thread, load(padded, 1)),
    )
    masked = store(out, thread, build.select(live, load(tile, thread), const(0, int32)))
    assert result_of((*start, masked)) == [3 * t + 1 for t in range(40)] + [0] * 24
    with pytest.raises(ExecutionError, match=r"(?s)undefined value is written to out.*thread 40.*padded"):
        result_of((*start, store(out, thread, load(tile, thread))))


@pytest.mark.parametrize(
    ("stmt", "message"),
    [
        (store(tile, arith.add(thread, 1), 0), r"write of tile\[64\] is out of range(?s:.*)thread 63"),
        (store(out, thread, load(source, arith.sub(thread, 1))), r"read of source\[-1\] is out of range"),
        (store(registers("few", int32, 3), 3, 0), r"few\[3\] is out of range"),
        (call("move", at(registers("r", int32, 2), 0, 2), at(source, 1, 2)), "not aligned to its 8 bytes"),
        (Let(arith.counter("small", 8), thread), r"small is 8, but was taken to lie in \[0, 7\]"),
        (call("assert", below(thread, 9), message="too far"), "too far(?s:.*)thread 9"),
    ],
)
def test_faults_name_the_element_and_the_thread(stmt, message):
    with pytest.raises(ExecutionError, match=message):
        result_of([stmt])


def test_shuffles_ballots_and_votes():
    got, word, anyone = Var("got", int32), Var("word", uint32), Var("anyone", dtypes.bool_)
    shuffle = call("shuffle", load(source, thread), 3, ALL_LANES, results=(got,), mode="down", width=8)
    assert result_of((shuffle, store(out, thread, got))) == [3 * (t + 3 * (t % 8 < 5)) for t in range(64)]
    ballot = call("ballot", below(thread, 35), ALL_LANES, results=(word,))
    assert result_of((ballot, store(out, thread, word))) == [-1] * 32 + [7] * 32
    vote = call("block_any", compare("eq", thread, 50), results=(anyone,))
    assert result_of((vote, store(out, thread, anyone))) == [1] * 64
    with pytest.raises(ExecutionError, match="undefined value"):
        result_of((call("shuffle", lane, 16, ALL_LANES, results=(far := Var("far"),), mode="xor", width=32),
                   store(out, thread, far)), threads=48)  # fmt: skip


def test_atomics_do_not_race_with_each_other():
    old = Var("old", int32)
    count = call("atomic", at(tile, warp), const(1, int32), results=(old,), op="add")
    start = store(tile, thread, 0), call("barrier"), count, count
    assert result_of((*start, call("barrier"), store(out, thread, load(tile, warp)))) == [64] * 64
    with pytest.raises(RaceError, match="updates tile atomically"):
        result_of((*start, store(out, thread, load(tile, warp))))


def test_a_barrier_that_part_of_a_warp_skips_is_a_deadlock():
    body = when(below(thread, 48), call("barrier", span=line(3))), call("barrier", span=line(4))
    with pytest.raises(DeadlockError, match=r"threads 32-47 wait at user.py:3 for the rest of their warp"):
        result_of(body)


def test_named_barriers_let_warps_take_turns():
    other = arith.sub(1, warp)
    body = (
        when(below(thread, 32), store(tile, lane, 1)),
        when(below(31, thread), call("barrier_arrive", 1, count=64)),
        call("barrier_wait", arith.add(warp, 1), count=64),
        store(tile, lane, op("mul", load(tile, lane), cast(arith.add(warp, 2), int32))),
        when(below(thread, 32), call("barrier_arrive", arith.add(other, 1), count=64)),
        call("barrier"),
        store(out, thread, load(tile, lane)),
    )
    assert result_of(body) == [6] * 64
    with pytest.raises(DeadlockError, match="64 threads at barrier 1"):
        result_of(body[:1] + body[2:])


def test_a_loop_that_changes_nothing_is_a_deadlock():
    with pytest.raises(DeadlockError, match="changes nothing"):
        result_of([While(below(cast(load(source, 0), index), 1), ())])


def test_float4_halves_and_packed_words():
    nibbles, words = tensor("nibbles", dtypes.float4_e2m1fn, 64), tensor("words", uint32, 64)
    value = cast(arith.floormod(thread, 4), float32)
    packed = Op("pack", (value, const(-2.0, float32)), uint32, attr="float16")
    held = registers("held", uint32, 1)
    body = store(nibbles, thread, value), store(held, 0, packed), store(words, thread, load(held, 0))
    codes, halves = np.zeros(32, "u1"), np.zeros((64, 2), "f2")
    run(body, {nibbles: codes, words: halves})
    assert codes.tolist() == [0x20, 0x54] * 16
    assert halves.tolist() == [[t % 4, -2] for t in range(64)]


@pytest.mark.parametrize(("stride", "wavefronts", "sectors"), [(0, 1, 1), (1, 1, 4), (2, 2, 8), (32, 32, 32)])
def test_traffic_counts_bank_conflicts_and_sectors(stride, wavefronts, sectors):
    wide, staged, traffic = tensor("wide", int32, 1024), shared("staged", int32, 1024), Traffic()
    position, memory = arith.mul(thread, stride), np.zeros(1032, "i4")
    aligned = memory[-memory.ctypes.data % 32 // 4 :]
    run([store(staged, position, load(wide, position))], {wide: aligned}, threads=32, traffic=traffic)
    assert (traffic.total("shared").transactions, traffic.total("global").transactions) == (
        wavefronts,
        sectors,
    )
    assert traffic.total("shared").excess == wavefronts - 1


@pytest.mark.parametrize("use", ["its sum", "its old value"])
def test_an_atomic_does_not_make_an_uninitialised_counter_defined(use):
    counters, old = shared("counters", int32, 64), Var("old", int32)
    earlier_tenant = store(tile, thread, 0), call("barrier")
    count = call("atomic", at(counters, thread), const(1, int32), results=(old,), op="add")
    report = store(out, thread, load(counters, thread) if use == "its sum" else old)
    placed = {"offsets": {tile: 0, counters: 0}}
    with pytest.raises(ExecutionError, match="uninitialised element of counters"):
        result_of((*earlier_tenant, count, report), **placed)
    cleared = store(counters, thread, 0)
    assert result_of((*earlier_tenant, cleared, count, report), **placed) == [use == "its sum"] * 64
