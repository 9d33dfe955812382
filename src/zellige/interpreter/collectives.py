"""Operations in which lanes meet: atomics and warp exchanges."""

import numpy as np

from zellige.dtypes import DType
from zellige.interpreter import scalars
from zellige.interpreter.scalars import Array
from zellige.ir.ops import WARP

RUNNING: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}


def apply_atomic(
    op: str, dtype: DType, elements: Array, offsets: Array, values: Array, *expected: Array
) -> Array:
    """Combine each value with its element, in order, and return what each one found there."""
    if op == "load":
        return elements[offsets]
    order = np.argsort(offsets, kind="stable")
    offsets, values = offsets[order], values[order]
    found = np.empty_like(values)
    waiting = np.flatnonzero(np.diff(offsets, prepend=offsets[:1] - 1))
    ends = np.append(waiting[1:], len(offsets))[: len(waiting)]
    has_nan = (values != values).any() or np.isnan(elements[offsets[waiting]]).any()
    is_plain = op in RUNNING and dtype.bits >= 16 and (op == "add" or not has_nan)
    if is_plain and len(waiting) ** 2 < len(offsets):
        # Few elements, each with a long queue.
        for start, end in zip(waiting, ends, strict=True):
            sums = np.append(elements[offsets[start]], values[start:end])
            sums = RUNNING[op].accumulate(sums, dtype=values.dtype)
            found[order[start:end]], elements[offsets[start]] = sums[:-1], sums[-1]
        return found
    while len(waiting):
        targets = offsets[waiting]
        found[order[waiting]] = old = elements[targets]
        new = values[waiting]
        if op == "cas":
            new = np.where(scalars.bits_of(old) == scalars.bits_of(expected[0][order[waiting]]), new, old)
        elements[targets] = new if op in ("exchange", "cas") else scalars.operation(op, dtype)(old, new)
        more = waiting + 1 < ends
        waiting, ends = waiting[more] + 1, ends[more]
    return found


def shuffle_source(mode: str, width: int, thread: Array, operand: Array) -> Array:
    """The thread whose value each thread receives from `shfl.sync`."""
    operand = np.asarray(operand).astype(np.int64) % WARP
    first = thread - thread % width
    if mode == "idx":
        return first + operand % width
    if mode == "up":
        return np.where(thread - operand >= first, thread - operand, thread)
    source = thread + operand if mode == "down" else thread ^ operand
    return np.where(source < first + width, source, thread)


def ballot(votes: Array) -> Array:
    """For threads along the last axis, the word with a bit for each lane of their warp that votes."""
    threads = np.arange(votes.shape[-1])
    bits = votes.astype(np.uint32) << (threads % WARP).astype(np.uint32)
    return np.bitwise_or.reduceat(bits, threads[::WARP], axis=-1)[..., threads // WARP]
