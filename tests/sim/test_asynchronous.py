"""Tensor cores and asynchronous copies, on matmuls written by hand from the PTX manual."""

import numpy as np
import pytest
from sim.programs import (
    at,
    below,
    call,
    lane,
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
    without,
)

from zellige.cuda.isa import TensorMap
from zellige.dtypes import float16, float32, uint64
from zellige.errors import DeadlockError, ExecutionError, RaceError
from zellige.ir import Call, arith, build, walk
from zellige.ir.arith import floordiv, floormod
from zellige.ir.build import TRUE, compare, load

SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}


def small_integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype("f2")


def flat(buffer):
    return build.buffer(buffer.name, buffer.dtype, (1,), "global", buffer)


def write_accumulator(c, total, columns):
    def element(i):
        row = linear((warp, 16), (floordiv(lane, 4), 1), (floormod(floordiv(i, 2), 2), 8))
        column = linear((floordiv(i, 4), 8), (floormod(lane, 4), 2), (floormod(i, 2), 1))
        return [store(flat(c), linear((row, columns), (column, 1)), load(total, i))]

    return loop(columns // 2, element)


def ampere_matmul():
    """(32, 48) @ (48, 8) on two warps, through one stage of cp.async."""
    a, b, c = tensor("a", float16, 32, 48), tensor("b", float16, 48, 8), tensor("c", float32, 32, 8)
    a_tile, b_tile = shared("a_tile", float16, 32 * 16), shared("b_tile", float16, 16 * 8)
    left, right, total = (
        registers("left", float16, 8),
        registers("right", float16, 4),
        registers("c", float32, 4),
    )

    def step(k):
        row = arith.sub(31, floordiv(thread, 2))
        origin = linear((row, 48), (floormod(thread, 2), 8), (k, 16))
        yield call(
            "cp_async",
            at(a_tile, linear((row, 16), (floormod(thread, 2), 8)), 8),
            at(flat(a), origin, 8),
            TRUE,
        )
        part = at(flat(b), linear((k, 128), (thread, 2)), 2)
        yield call("cp_async", at(b_tile, linear((thread, 2)), 2), part, TRUE)
        yield from (call("async_commit"), call("async_wait", pending=0), call("barrier"))
        rows = linear((warp, 256), (floormod(lane, 16), 16), (floordiv(lane, 16), 8))
        yield call("ldmatrix", at(left, 0, 8), at(a_tile, rows))
        yield call("ldmatrix", at(right, 0, 4), at(b_tile, linear((lane, 8))), transpose=True)
        yield from (call("mma", at(total, 0, 4), at(left, 0, 8), at(right, 0, 4)), call("barrier"))

    body = loop(4, lambda i: [store(total, i, 0)]), loop(3, step), write_accumulator(c, total, 8)
    return body, {a: small_integers(32, 48), b: small_integers(48, 8), c: np.zeros((32, 8), "f4")}, {}


def hopper_matmul(span=128, b_is_k_major=False, a_is_k_major=True, tiles=5, rows=100):
    """(rows, K) @ (K, 64) with two consumer warpgroups, a producer and two stages. Rows overhang."""
    width, stages = (span or 16) // 2, 2
    depth = max(width, 16)
    k = tiles * depth - 8
    a = tensor("a", float16, *((rows, k) if a_is_k_major else (k, 128)))
    b, c = tensor("b", float16, *((64, k) if b_is_k_major else (k, 64))), tensor("c", float32, 128, 64)
    a_tile, b_tile = (
        shared("a_tile", float16, stages * 128 * depth),
        shared("b_tile", float16, stages * 64 * depth),
    )
    full, empty, total = (
        shared("full", uint64, stages),
        shared("empty", uint64, stages),
        registers("c", float32, 32),
    )
    operands = (a, a_tile, 128, a_is_k_major), (b, b_tile, 64, b_is_k_major)
    maps = tuple(TensorMap(x, (n if k_major else depth, width), span) for x, _, n, k_major in operands)

    def produce(i):
        slot = floormod(i, stages)
        yield call("mbarrier_wait", at(empty, slot), arith.sub(1, floormod(floordiv(i, stages), 2)))
        yield call("mbarrier_arrive", at(full, slot), expect_bytes=2 * 192 * depth)
        for number, (_, tile, n, k_major) in enumerate(operands):
            for first in range(0, depth if k_major else n, width):
                corner = (0, linear((i, depth), offset=first)) if k_major else (linear((i, depth)), first)
                start = linear((slot, n * depth), offset=first * (n if k_major else depth))
                yield call("tma_load", at(tile, start), at(full, slot), *corner, map=number)

    def describe(n, k_major, step):
        """The descriptor, the elements before K step `step`, and those before the second 64 rows."""
        panel_bytes, core_bytes = 2 * width * (n if k_major else depth), 16 * width
        leading, stride = (core_bytes, panel_bytes) if not (span or k_major) else (panel_bytes, core_bytes)
        bits = leading // 16 << 16 | stride // 16 << 32 | SWIZZLE_CODES[span] << 62
        return (bits, 16 * step, 64 * width) if k_major else (bits, 16 * step * width, 64 * depth)

    def consume(i):
        slot = floormod(i, stages)
        yield call("mbarrier_wait", at(full, slot), floormod(floordiv(i, stages), 2))
        for step in range(depth // 16):
            a_bits, a_skip, half = describe(128, a_is_k_major, step)
            b_bits, b_skip, _ = describe(64, b_is_k_major, step)
            yield call(
                "wgmma",
                at(total, 0, 32),
                at(a_tile, linear((slot, 128 * depth), (floordiv(thread, 128), half), offset=a_skip)),
                at(b_tile, linear((slot, 64 * depth), offset=b_skip)),
                below(0, arith.add(i, step)),
                **{"a_descriptor": a_bits, "transpose_a": not a_is_k_major},
                **{"b_descriptor": b_bits, "transpose_b": not b_is_k_major},
            )
        yield from (call("wgmma_commit"), call("wgmma_wait", pending=1))
        releases = build.all_of((below(0, i), compare("eq", lane, 0)))
        yield when(releases, call("mbarrier_arrive", at(empty, floormod(arith.sub(i, 1), stages))))

    def initialise(slot):
        return call("mbarrier_init", at(full, slot), count=1), call("mbarrier_init", at(empty, slot), count=8)

    body = (
        when(compare("eq", thread, 0), loop(stages, initialise), call("fence_proxy_async")),
        call("barrier"),
        when(
            below(thread, 256),
            call("set_max_registers", count=232, increase=True),
            call("wgmma_fence"),
            loop(tiles, consume),
            call("wgmma_wait", pending=0),
            write_accumulator(c, total, 64),
            otherwise=(
                call("set_max_registers", count=40, increase=False),
                when(compare("eq", thread, 256), loop(tiles, produce)),
            ),
        ),
    )
    arrays = {x: small_integers(*x.static_shape) for x in (a, b)} | {c: np.ones((128, 64), "f4")}
    return body, arrays, {"threads": 384, "tensor_maps": maps, "min_blocks": 1}


def test_cp_async_ldmatrix_and_mma_multiply():
    body, arrays, _ = ampere_matmul()
    run(body, arrays)
    a, b, c = arrays.values()
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize("span", SWIZZLE_CODES)
@pytest.mark.parametrize(("a_is_k_major", "b_is_k_major"), [(True, True), (True, False), (False, True)])
def test_tma_and_wgmma_agree_on_every_layout(span, a_is_k_major, b_is_k_major):
    body, arrays, options = hopper_matmul(span, b_is_k_major, a_is_k_major)
    run(body, arrays, seed=span or None, **options)
    a, b, c = arrays.values()
    product = (a if a_is_k_major else a.T).astype("f4") @ (b.T if b_is_k_major else b)
    np.testing.assert_array_equal(c, np.pad(product, ((0, 128 - len(product)), (0, 0))))


@pytest.mark.parametrize("make", [ampere_matmul, hopper_matmul])
def test_deleting_any_synchronisation_fails(make):
    body, arrays, options = make()
    calls = [s for s in walk.statements(body) if isinstance(s, Call)]
    needed = [s for s in calls if any(word in s.op for word in ("barrier", "wait", "commit", "fence"))]
    assert len(needed) >= 4
    for stmt in needed:
        with pytest.raises(ExecutionError):
            run(without(body, stmt), arrays, **options)


def test_a_slot_released_while_wgmma_reads_it_is_a_race():
    body, arrays, options = hopper_matmul()
    wait = next(s for s in walk.statements(body) if getattr(s, "op", "") == "wgmma_wait")
    with pytest.raises(RaceError, match=r"(?s)a wgmma of the warp of thread \d+ reads a_tile.*a TMA load"):
        run(without(body, wait), arrays, **options)


def test_registers_that_nobody_gives_up_are_a_deadlock():
    body, arrays, options = hopper_matmul()
    giving = next(s for s in walk.statements(body) if getattr(s, "attrs", {}).get("count") == 40)
    with pytest.raises(DeadlockError, match="232 registers each"):
        run(without(body, giving), arrays, **options)


def stored_by_tma():
    """Two warps write 16 by 16 tiles with stmatrix; the tensor is 3 rows short."""
    out, tile, held = (
        tensor("out", float16, 29, 16),
        shared("tile", float16, 512),
        registers("held", float16, 8),
    )
    rows = linear((warp, 256), (floormod(lane, 16), 16), (floordiv(lane, 16), 8))
    issue = call("tma_store", at(tile, 0), 0, 0, map=0), call("tma_store_commit"), call("tma_store_wait")
    body = (
        loop(8, lambda i: [store(held, i, linear((thread, 8), (i, 1)))]),
        call("stmatrix", at(tile, rows), at(held, 0, 8)),
        call("fence_proxy_async"),
        call("barrier"),
        when(compare("eq", thread, 0), *issue),
    )
    return body, {out: np.full((32, 16), -1, "f2")}, {"tensor_maps": (TensorMap(out, (32, 16), 0),)}


def test_stmatrix_and_a_clipped_tma_store():
    body, arrays, options = stored_by_tma()
    run(body, arrays, **options)
    row, column = np.indices((32, 16))
    owner = row // 16 * 32 + row % 8 * 4 + column % 8 // 2
    expected = 8 * owner + column // 8 * 4 + row % 16 // 8 * 2 + column % 2
    np.testing.assert_array_equal(*arrays.values(), np.where(row < 29, expected, -1))


@pytest.mark.parametrize(
    ("op", "message"),
    [("fence_proxy_async", "no proxy fence"), ("barrier", "no barrier"), ("tma_store_wait", "block ends")],
)
def test_a_tma_store_needs_its_fence_barrier_and_wait(op, message):
    body, arrays, options = stored_by_tma()
    stmt = next(s for s in walk.statements(body) if getattr(s, "op", "") == op)
    with pytest.raises(RaceError, match=message):
        run(without(body, stmt), arrays, **options)


def test_tma_may_overwrite_what_was_read_only_after_a_fence():
    source, tile = tensor("source", float32, 1, 64), shared("tile", float32, 64)
    full, kept, fence = shared("full", uint64, 1), registers("kept", float32, 1), call("fence_proxy_async")

    def trip(i):
        fill = (
            call("mbarrier_arrive", at(full, 0), expect_bytes=256),
            call("tma_load", at(tile, 0), at(full, 0), 0, 0, map=0),
        )
        yield when(compare("eq", thread, 0), *fill)
        yield from (
            call("mbarrier_wait", at(full, 0), i),
            store(kept, 0, load(tile, thread)),
            fence,
            call("barrier"),
        )

    start = when(
        compare("eq", thread, 0), call("mbarrier_init", at(full, 0), count=1), call("fence_proxy_async")
    )
    body, arrays = (start, call("barrier"), loop(2, trip)), {source: np.zeros(64, "f4")}
    run(body, arrays, tensor_maps=(TensorMap(source, (1, 64), 0),))
    with pytest.raises(RaceError, match=r"(?s)no proxy fence.*reads tile"):
        run(without(body, fence), arrays, tensor_maps=(TensorMap(source, (1, 64), 0),))
