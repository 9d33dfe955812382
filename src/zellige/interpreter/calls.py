"""The operations of `ir.ops.CALLS`. Each runs on lanes that are threads or iterations."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from zellige import dtypes
from zellige.errors import ExecutionError, UnsupportedError
from zellige.interpreter import collectives, scalars
from zellige.interpreter.lanes import Lanes, Mask, Place, Value, both, compress, differ, merge_taints
from zellige.interpreter.scalars import Array
from zellige.ir import Call, Expr, Region, Var

ABSENT_LANE = 1
"""The taint mark of a value shuffled from a lane that takes no part."""

_FOLDS: dict[str, np.ufunc] = {
    **{"add": np.add, "min": np.fmin, "max": np.fmax, "min_nan": np.minimum, "max_nan": np.maximum},
    **{"bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor},
}


def blocks_reaching(threads: Lanes, mask: Mask, rank: int) -> Mask:
    """The blocks in which any thread is active, as a mask with `rank` lane axes."""
    return True if mask is True else both(True, mask.any(axis=1).reshape(-1, *(1,) * rank))


def block_value(threads: Lanes, expr: Expr, mask: Mask, rank: int) -> Array:
    """An operand that a block has one of: that of its first active thread."""
    data = threads.defined(expr, mask, "is an offset, an extent or a flag of a tile operation")
    if data.ndim and data.shape[1] > 1:
        data = threads.spread(data)[np.arange(threads.shape[0]), np.argmax(threads.spread(mask), axis=1)]
    return with_rank(data, rank)


def with_rank(per_block: Array, rank: int) -> Array:
    return per_block.reshape(-1, *(1,) * rank) if per_block.ndim else per_block


def counters(extents: tuple[int, ...]) -> list[Array]:
    return [axis[None] for axis in np.indices(extents, np.int64, sparse=True)]


class _Tile:
    """A region, with a lane for each element."""

    def __init__(self, threads: Lanes, box: Region, mask: Mask) -> None:
        self.buffer = buffer = box.buffer
        rank = len(box.extents)
        sizes: set[Var] = set().union(*(size.vars for size in (*buffer.shape, *buffer.strides)))
        values = {var: Value(block_value(threads, var, mask, rank)) for var in sizes}
        storage, origin_bits = threads.places[buffer.root]
        places = {buffer.root: Place(storage, with_rank(origin_bits, rank))}
        self.lanes = Lanes(threads.blocks, (threads.shape[0], *box.extents), values, places)
        self.mask = blocks_reaching(threads, mask, rank)
        self.indices = [
            Value(block_value(threads, start, mask, rank) + counter * step)
            for start, counter, step in zip(box.starts, counters(box.extents), box.steps, strict=True)
        ]

    def read(self) -> Value:
        return self.lanes.load(self.buffer, self.indices, self.mask).moved(self.lanes.spread)

    def write(self, data: Array, taint: Array | None) -> None:
        value = Value(scalars.cast(data, self.buffer.dtype), taint)
        value = value.moved(lambda array: array.reshape(self.lanes.shape))
        self.lanes.store(self.buffer, self.indices, value, self.mask)


def _copy(threads: Lanes, call: Call, mask: Mask) -> None:
    _Tile(threads, call.region(0), mask).write(*_Tile(threads, call.region(1), mask).read())


def _remote(lanes: Lanes, call: Call, mask: Mask) -> None:
    dst, ranks = call.region(0), lanes.evaluate(call.scalar(2), mask).data
    for rank, places in enumerate(lanes.blocks.peers):
        if (senders := both(mask, ranks == rank)) is not False:
            theirs = {dst.buffer.root: places[dst.buffer.root]}
            if call.op == "remote_copy":
                tile = _Tile(lanes, dst, senders)
                tile.lanes.places = theirs
                tile.write(*_Tile(lanes, call.region(1), senders).read())
            else:
                *indices, value = (lanes.evaluate(e, senders) for e in (*dst.starts, call.scalar(1)))
                replace(lanes, places=theirs, writes=None).store(dst.buffer, indices, value, senders)


def _reduce(threads: Lanes, call: Call, mask: Mask) -> None:
    dst, src = (_Tile(threads, call.region(position), mask) for position in (0, 1))
    axis = 1 + call.attrs["axis"] % len(call.region(1).extents)
    dtype = dtypes.float32 if dst.buffer.dtype.is_narrow_float else dst.buffer.dtype
    data, taint = src.read()
    if call.attrs.get("abs"):
        data = scalars.operation("abs", src.buffer.dtype)(data)
        if src.buffer.dtype.is_integer:
            data = scalars.cast(data, dtypes.unsigned(src.buffer.dtype.bits))
    data = scalars.cast(data, dtype)
    if taint is not None:
        taint = taint.max(axis).reshape(dst.lanes.shape)
    if not call.attrs.get("clear", True):
        old = dst.read()
        slot = (*data.shape[:axis], 1, *data.shape[axis + 1 :])
        data = np.concatenate((data, scalars.cast(old.data, dtype).reshape(slot)), axis)
        taint = merge_taints(taint, old.taint)
    fold = _FOLDS[call.attrs["op"]]
    if dtype.is_float:
        # Multiplying quiets signalling NaNs, which fmin and fmax would not ignore.
        data = data.astype(np.float64) * 1.0
    dst.write(fold.reduce(data, axis, dtype=data.dtype), taint)


def _gemm(threads: Lanes, call: Call, mask: Mask) -> None:
    c, a, b = (_Tile(threads, call.region(position), mask) for position in range(3))
    exact_in_float64 = c.buffer.dtype.is_float or max(a.buffer.dtype.bits, b.buffer.dtype.bits) <= 16
    wide = dtypes.float64 if exact_in_float64 else dtypes.int64

    def matrix(tile: _Tile, transposed: bool = False) -> Value:
        stacked = tile.read().moved(lambda array: array.reshape(-1, *tile.lanes.shape[-2:]))
        return stacked.moved(lambda array: array.swapaxes(1, 2)) if transposed else stacked

    left = matrix(a, call.attrs.get("transpose_a", False))
    right = matrix(b, call.attrs.get("transpose_b", False))
    old = matrix(c)
    product = scalars.cast(left.data, wide) @ scalars.cast(right.data, wide)
    total = dtypes.float64 if c.buffer.dtype.is_float else dtypes.int64
    keep = ~block_value(threads, call.scalar(3), mask, 2)
    taint = merge_taints(
        None if left.taint is None else left.taint.max(2, keepdims=True),
        None if right.taint is None else right.taint.max(1, keepdims=True),
        None if old.taint is None else old.taint * keep,
    )
    result = scalars.cast(product, total) + np.where(keep, scalars.cast(old.data, total), 0)
    c.write(result, None if taint is None else np.broadcast_to(taint, result.shape))


def _show(lanes: Lanes, value: Value, lane: tuple[int, ...]) -> str:
    if value.taint is not None and lanes.spread(value.taint)[lane]:
        return "undefined"
    return scalars.format_value(lanes.spread(value.data)[lane])


def _print_tile(threads: Lanes, call: Call, mask: Mask) -> None:
    tile = _Tile(threads, call.region(0), mask)
    value, indices = tile.read(), [index.data for index in tile.indices]
    prefix = f"{message} " if (message := call.attrs.get("message")) else ""
    for lane in map(tuple, np.argwhere(tile.lanes.spread(tile.mask))):
        name = tile.lanes.element_name(tile.buffer, indices, lane)
        print(f"{prefix}{name} = {_show(tile.lanes, value, lane)}")


def _print(lanes: Lanes, call: Call, mask: Mask) -> None:
    values = [lanes.evaluate(call.scalar(position), mask) for position in range(len(call.args))]
    for lane in map(tuple, np.argwhere(lanes.spread(mask))):
        print(interleave(call.attrs["texts"], [_show(lanes, value, lane) for value in values]))


def interleave(texts: tuple[str, ...], values: list[str]) -> str:
    """The line of a "print" call."""
    return "".join(text + value for text, value in zip(texts, (*values, ""), strict=False)).removesuffix("\n")


def _check(lanes: Lanes, call: Call, mask: Mask) -> None:
    holds = lanes.defined(call.scalar(0), mask, "decides whether an assertion holds")
    if (failing := both(mask, ~holds)) is not False:
        raise ExecutionError(failure(call), call.span, notes=[f"in {lanes.describe(lanes.first(failing))}"])


def failure(check: Call) -> str:
    """What an "assert" or an "assume" says if its condition is false."""
    cause = "an assertion failed" if check.op == "assert" else "a condition given to T.assume is false"
    return f"{cause}: {text}" if (text := check.attrs.get("message")) else cause


def _atomic(lanes: Lanes, call: Call, mask: Mask) -> None:
    buffer, value = call.region(0).buffer, lanes.evaluate(call.scalar(1), mask)
    storage, op = lanes.places[buffer.root].storage, call.attrs["op"]
    indices = [lanes.evaluate(start, mask) for start in call.region(0).starts]
    offsets, mask = lanes.target(buffer, indices, value, mask)
    if lanes.blocks.touch:
        lanes.blocks.touch(lanes, buffer, offsets, mask, "updates")
        if call.attrs.get("ordered"):
            lanes.blocks.touch(lanes, buffer, offsets, mask, "orders")
    mask = lanes.spread(mask)
    expected = (lanes.defined(call.scalar(2), mask, "decides a compare-and-swap") for _ in call.args[2:])
    targets, taint, *data = compress(mask, offsets, value.taint, value.data, *expected)
    old, old_taint = np.zeros(lanes.shape, value.data.dtype), np.zeros(lanes.shape, np.uint16)
    if (marks := storage.read_taint(buffer.dtype, targets)) is not None:
        old_taint[mask] = marks
    before = storage.read(buffer.dtype, targets)
    old[mask] = collectives.apply_atomic(op, buffer.dtype, storage.elements(buffer.dtype), targets, *data)
    if differ(before, storage.read(buffer.dtype, targets)).any():
        lanes.blocks.is_idle = False
    if op == "exchange":
        storage.write_taint(buffer.dtype, targets, taint)
    elif taint is not None:
        storage.write_taint(buffer.dtype, targets[taint != 0], taint[taint != 0])
    if call.results:
        lanes.values[call.results[0]] = Value(old, old_taint if marks is not None else None)


def _block_any(threads: Lanes, call: Call, mask: Mask) -> None:
    votes = threads.defined(call.scalar(0), mask, "takes part in a vote")
    threads.values[call.results[0]] = Value(threads.spread(votes & mask).any(axis=1, keepdims=True))


def _shuffle(threads: Lanes, call: Call, mask: Mask) -> None:
    value, operand = (threads.evaluate(call.scalar(position), mask) for position in (0, 1))
    count = math.prod(threads.shape[1:])
    mode, width = call.attrs["mode"], call.attrs["width"]
    source = threads.spread(collectives.shuffle_source(mode, width, np.arange(count), operand.data))

    def fetch(array: Array) -> Array:
        return np.take_along_axis(threads.spread(array), np.minimum(source, count - 1), axis=1)

    absent = (source >= count) | ~fetch(mask)
    data, taint = value.moved(fetch)
    taint = merge_taints(operand.taint, taint, absent * np.uint16(ABSENT_LANE) if absent.any() else None)
    threads.values[call.results[0]] = Value(data, taint)


def _ballot(threads: Lanes, call: Call, mask: Mask) -> None:
    votes, members = (threads.evaluate(call.scalar(position), mask) for position in (0, 1))
    threads.require_defined(merge_taints(votes.taint, members.taint), mask, "takes part in a vote")
    word = collectives.ballot(threads.spread(votes.data & mask)) & members.data
    threads.values[call.results[0]] = Value(word)


_CALLS: dict[str, Callable[[Lanes, Call, Mask], None]] = {
    **{"copy": _copy, "reduce": _reduce, "gemm": _gemm, "print_tile": _print_tile, "print": _print},
    **{"assert": _check, "assume": _check, "atomic": _atomic},
    **{"block_any": _block_any, "shuffle": _shuffle, "ballot": _ballot},
    **{"bulk_copy": _copy, "remote_copy": _remote, "remote_store": _remote},  # For `roles` alone.
}
_WAITS = "barrier", "warp_barrier", "async_commit", "async_wait"
"""Threads in lockstep never have anything to wait for."""


def run_call(lanes: Lanes, call: Call, mask: Mask) -> None:
    if call.op in _CALLS:
        _CALLS[call.op](lanes, call, mask)
    elif call.op not in _WAITS:
        raise UnsupportedError(f"the interpreter cannot run the operation {call.op!r}", call.span)
