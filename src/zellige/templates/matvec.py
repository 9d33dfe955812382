"""A row times a matrix on a GPU. A block loads all its weights into registers before it reads anything else.

Weights seldom depend on the kernel before, so the blocks of one that starts early keep memory busy meanwhile.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import zellige.language as T
from zellige.language import tracer
from zellige.templates.grids import Grid, unravel
from zellige.templates.grouped import Routing
from zellige.templates.integers import align, ceil_div
from zellige.templates.matmul import Band, Epilogue, Factor
from zellige.templates.quantized import PANEL, Weights
from zellige.templates.sequences import natural

_WARP, _VECTOR_BYTES, _VECTORS = 32, 16, 8
"""A thread holds eight vectors of weights."""
_MOST_THREADS, _LEAST_RESIDENT = 512, 1024
_CHUNK_WORDS, _HELD_CHUNKS = 32, 2
"""Of each of a panel's columns, a warp takes so many words at a time: four vectors for each thread."""


class Held(NamedTuple):
    """A block gives `cols` results. A thread takes `runs` parts of the row, and their weights."""

    cols: int
    runs: int
    threads: int


def choose_held(k: int, element_bytes: int, bits: int) -> Held | None:
    """None if the row is too long for a block's registers, or too short for a warp. `bits` may be 0."""
    count = (
        ceil_div(k * bits, _CHUNK_WORDS * 32) * _WARP if bits else ceil_div(k * element_bytes, _VECTOR_BYTES)
    )
    for runs in (1 + (count > 128), 4, 8) if count >= _WARP and (element_bytes == 2 or not bits) else ():
        if (threads := align(ceil_div(count, runs), _WARP)) <= _MOST_THREADS:
            return Held(PANEL if bits else _VECTORS // runs, runs, threads)
    return None


def _held(length: int, dtype: Any, element: Callable[[Any], Any]) -> Any:
    """`length` neighbours in memory, in registers."""
    registers = T.alloc_local((length,), dtype)
    for i in T.vectorized(length):
        registers[i] = element(i)
    return registers


def _dense_sums(prepare: Callable[[], Any], b: Factor, batch: Any, first: Any, held: Held) -> Any:
    """A shared tile, whose rows add up to the results. `prepare()` gives the function for an input."""
    dtype, thread = b.buffer.dtype, T.get_thread_binding()
    length, partials = _VECTOR_BYTES // dtype.bytes, T.alloc_shared((held.cols, held.threads), T.float32)
    starts = [(run * held.threads + thread) * length for run in range(held.runs)]
    columns = [
        [_held(length, dtype, lambda i: b.at(batch, first + j, start + i)) for start in starts]
        for j in range(held.cols)
    ]
    row = prepare()
    inputs, sums = [_held(length, dtype, lambda i: row(start + i)) for start in starts], _zeros(held.cols)
    for j, weights in enumerate(columns):
        for x, w in zip(inputs, weights, strict=True):
            for i in T.unroll(length):
                sums[j] += T.float32(x[i]) * T.float32(w[i])
    for j in T.unroll(held.cols):
        partials[j, thread] = sums[j]
    return partials


def _packed_sums(prepare: Callable[[], Any], b: Weights, panel: Any, held: Held) -> Any:
    """As `_dense_sums`, on tensor cores. Four words of a column are a run, and a chunk has eight.

    The right operand has a column for each run's inputs. A warp's vectors hold two runs, in the rows 0 to 3
    and 4 to 7 of the left one, and meet only those two columns. So every run gets sums of its own, for its
    scale. Four bits become a float in the mantissa of a power of two, which one more product takes off again.
    """
    thread, span, dtype = T.get_thread_binding(), 128 // b.bits, str(b.dtype)
    word, half, quad, own = thread % 4, thread // 16 % 2, thread // 4 % 4 * 4, thread // 4 % 8
    firsts = [(run * held.threads + thread) // _WARP * 8 for run in range(held.runs)]
    base, is_byte = 1 << b.dtype.mantissa_bits, b.bits == 8
    powers, offsets = (base, base << 4 * is_byte), (base, 16 * base + 128) if is_byte else (base + 8,) * 2

    def both(number: int) -> Any:
        return T.int32(T.reinterpret(b.dtype(number), T.uint16)) * 0x10001

    def load(first: Any) -> list[Any]:
        scales = _held(
            4,
            b.scales.dtype,
            lambda j: b.scales[panel, (first + 2 * word + half) * span // b.group, quad + j],
        )
        starts = ((first + 2 * v + half) * 4 + word for v in range(4))
        return [scales, *(_held(4, T.int32, lambda j: b.words[panel, start, quad + j]) for start in starts)]

    def multiply(pairs: Callable[[int, int], Any], x: Any, sums: Any, at: int) -> None:
        for step in range(2):
            left, right = T.alloc_local((4,), T.int32), T.alloc_local((2,), T.int32)
            for n in range(4):
                left[n], right[n // 2] = pairs(n % 2, 2 * step + n // 2), x((2 * step + n // 2) >> is_byte)
            T.ptx_mma(
                "float32", "m16n8k16", "row", "col", dtype, dtype, "float32", left, 0, right, 0, sums, at
            )

    loaded, row, sums = [load(first) for first in firsts[:_HELD_CHUNKS]], prepare(), _zeros(4)
    for number, first in enumerate(firsts):
        (scales, *vectors), dots = loaded[number], _zeros(12)
        starts = ((first + own) * span + 2 * word + 8 * n for n in range(span // 8))
        x = [T.view(_held(2, b.dtype, lambda i: row(start + i)), (1,), T.int32)[0] for start in starts]
        multiply(lambda _, field: both(offsets[field % 2]), x.__getitem__, dots, 8)
        for (v, words), j in itertools.product(enumerate(vectors), (0, 2)):

            def pairs(column: int, field: int) -> Any:
                return words[j + column] >> 4 * field & 0x000F000F | both(powers[field % 2])

            multiply(pairs, lambda n: T.Select(own // 2 == v, x[n], 0), dots, 2 * j)
        for j in range(4):
            exact = T.Select(half == 0, dots[2 * j] - dots[8], dots[2 * j + 1] - dots[9])
            sums[j] += exact * T.float32(scales[j])
        loaded += map(load, firsts[number + _HELD_CHUNKS :][:1])
    partials = T.alloc_shared((PANEL, held.threads // 4), T.float32)
    for j in T.unroll(4):
        partials[quad + j, thread // 16 * 4 + word] = sums[j]
    return partials


def _zeros(count: int) -> Any:
    T.clear(sums := T.alloc_local((count,), T.float32))
    return sums


@T.macro
def expert_of(routing: Routing, row: Any) -> Band:
    """The band of one row. Each warp counts the experts that end before it, so no grid has to list them."""
    (experts,), lane = routing.ends.shape, T.get_thread_binding() % _WARP
    own = [first + lane for first in range(0, experts, _WARP)]
    count = T.warp_reduce_sum(sum(T.int32((e < experts) & (routing.ends[e] <= row)) for e in own))
    if T.all_of(*(block == 0 for block in T.get_block_bindings())):
        for e in T.Parallel(experts):
            routing.check(e)
    return Band(row, None, (natural(count, "expert", experts),), T.int32(count < experts))


def multiply_held(
    a: Factor,
    b: Factor | Weights,
    out: Any,
    held: Held,
    epilogue: Epilogue,
    find: Callable[..., Band],
    ahead: Callable[..., tuple[Factor, Epilogue]] | None = None,
) -> Grid:
    """`out = epilogue(a @ b)`. `find(row, batch)` gives the band of each row, whose batch is that of `b`.

    `ahead(batch, row, first column)` works while the weights arrive, and gives another `a` and `epilogue`.
    """
    (*batches, m, n), (cols, _, threads) = out.shape, held

    def body(col: Any, row: Any, plane: Any) -> None:
        batch, first = unravel(plane, batches), col * cols
        is_wide = isinstance(b, Factor) and cols * held.runs > _VECTORS
        T.annotate_min_blocks_per_sm(max((_LEAST_RESIDENT >> is_wide) // threads, 1))
        hints = tracer.open_launch("a product").hints
        hints["streamed"] = (*hints.get("streamed", ()), b[0].buffer.name)
        band = find(row, batch)
        finish = epilogue

        def prepare() -> Callable[[Any], Any]:
            nonlocal finish
            left, finish = ahead(batch, row, first) if ahead else (a, epilogue)
            return lambda k: T.if_then_else(k < a.depth, left.at(batch, row, k), 0)

        if isinstance(b, Weights):
            partials = _packed_sums(prepare, b, col + sum(band.batch) * n // PANEL, held)
        else:
            partials = _dense_sums(prepare, b, band.batch, first, held)
        total = T.alloc_fragment((cols,), T.float32)
        T.reduce_sum(partials, total, dim=1)
        for j in T.Parallel(cols):
            out[*batch, row, first + j] = finish(band.kept(total[j], 0), batch, row, first + j)

    return Grid((T.ceildiv(n, cols), m, math.prod(batches)), threads, body)
