"""A row times a matrix on a GPU. A block fills its registers with weights before it reads anything else.

Weights seldom depend on the kernel before, so the blocks of one that starts early keep memory busy meanwhile.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import zellige.language as T
from zellige import ir
from zellige.language import tracer, values
from zellige.language.scalars import Scalar
from zellige.templates.grids import Grid, unravel
from zellige.templates.grouped import Routing
from zellige.templates.integers import align, ceil_div
from zellige.templates.matmul import Band, Epilogue, Factor
from zellige.templates.quantized import PANEL, Weights
from zellige.templates.sequences import natural

_WARP, _VECTOR_BYTES, _VECTORS = 32, 16, 8
"""A thread holds eight vectors of weights, or twice as many in a wide block."""
_MOST_THREADS, _LEAST_RESIDENT = 512, 1024
_CHUNK_WORDS, _HELD_CHUNKS = 32, 2
"""Of each of a panel's columns, a warp takes so many words at a time: four vectors for each thread."""
_STEP = 2.0**-11
"""With packed weights in such steps, no run's sum overflows before it is scaled."""


class Held(NamedTuple):
    """A block gives `cols` results. A thread takes `runs` parts of the row, and their weights.

    If it `is_wide`, half as many blocks are resident, and each has twice the registers.
    """

    cols: int
    runs: int
    threads: int
    is_wide: bool = False

    def with_prologue(self) -> "Held":
        """A prologue needs registers, and a second resident block to keep memory busy meanwhile."""
        parts = ceil_div(self.threads, _MOST_THREADS // 2)
        return Held(self.cols, self.runs * parts, align(self.threads // parts, _WARP), self.runs > 1)


def choose_held(k: int, element_bytes: int, bits: int, most_threads: int = _MOST_THREADS) -> Held | None:
    """None if the row is too long for a block's registers, or too short for a warp. `bits` may be 0."""
    chunks, vectors = ceil_div(k * bits, _CHUNK_WORDS * 32), ceil_div(k * element_bytes, _VECTOR_BYTES)
    count = chunks * _WARP if bits else vectors
    for runs in (1 + (count > 128), 4, 8) if count >= _WARP and (element_bytes == 2 or not bits) else ():
        if (threads := align(ceil_div(count, runs), _WARP)) <= most_threads:
            return Held(PANEL if bits else _VECTORS // runs, runs, threads)
    return None


def widened(held: Held, n: int, k: int, element_bytes: int, multiprocessors: int) -> Held:
    """For one dense matrix. Memory idles between waves of blocks, so they are few, and load as they go."""
    if held.runs == 1:
        return held
    _, runs, threads, _ = choose_held(k, element_bytes, 0, _MOST_THREADS // 2) or held
    is_one_wave = ceil_div(n, 8) <= multiprocessors * (_LEAST_RESIDENT // 2 // threads)
    return Held(8 if is_one_wave else 16, runs, threads, is_wide=True)


def _held(shape: tuple[int, ...], dtype: Any, element: Callable[..., Any]) -> Any:
    """Elements in registers. Those along the last axis are neighbours in memory."""
    registers = T.alloc_local(shape, dtype)
    for flat in T.unroll(math.prod(shape[:-1])):
        for i in T.vectorized(shape[-1]):
            at = *unravel(flat, shape[:-1]), i
            registers[at] = element(*at)
    return registers


def _add_product(dtype: Any, *operands: Any) -> None:
    """On tensor cores. A thread has 8 and 4 factors and 4 sums: three arrays, each followed by its start."""
    T.ptx_mma("float32", "m16n8k16", "row", "col", str(dtype), str(dtype), "float32", *operands)


def _dot(inputs: Any, weights: Any, column: Any) -> Any:
    """A thread's sum of products. With 16 bits it is that of four threads, and right in one of them.

    Those hold two rows of a tensor core's left operand: their even and their odd pairs of weights. Each row
    gets a product of its own, of which only the column that the same threads hold counts.
    """
    (runs, length), sums = inputs.shape, _zeros(8)
    if inputs.dtype.bits != 16:
        for k in T.unroll(runs * length):
            at = k // length, k % length
            sums[0] += T.float32(inputs[at]) * T.float32(weights[column, *at])
        return sums[0]
    pairs, right = T.view(inputs, (runs, 4), T.uint32), T.alloc_local((2,), T.uint32)
    for step in T.unroll(2 * runs):
        run, odd = step // 2, step % 2
        right[0], right[1] = pairs[run, odd], pairs[run, odd + 2]
        _add_product(inputs.dtype, weights, (column * runs + run) * length, right, 0, sums, 4 * odd)
    return T.Select(T.get_thread_binding() // 4 % 2 == 0, sums[0] + sums[6], sums[1] + sums[7])


@T.macro
def _dense_sums(prepare: Callable[[], Any], b: Factor, batch: Any, first: Any, held: Held) -> Any:
    """A shared tile, whose rows add up to the results. `prepare()` gives the function for an input."""
    (cols, runs, threads, _), dtype, thread = held, b.buffer.dtype, T.get_thread_binding()
    length, ring = _VECTOR_BYTES // dtype.bytes, min(cols, 2 * _VECTORS // runs)
    weights, totals = T.alloc_local((ring, runs, length), dtype), T.alloc_local((cols,), T.float32)

    @T.macro
    def load(j: Any) -> None:
        for run in T.unroll(runs):
            for i in T.vectorized(length):
                weights[j % ring, run, i] = b.at(batch, first + j, (run * threads + thread) * length + i)

    for j in T.unroll(ring):
        load(j)
    row = prepare()
    inputs = _held((runs, length), dtype, lambda run, i: row((run * threads + thread) * length + i))
    for j in T.unroll(cols):
        totals[j] = _dot(inputs, weights, j % ring)
        if j + ring < cols:
            load(j + ring)
    sharing = 4 if dtype.bits == 16 else 1
    partials = T.alloc_shared((cols, threads // sharing), T.float32)
    if thread % sharing == thread // 8 % sharing:
        for j in T.unroll(cols):
            partials[j, thread // sharing] = totals[j]
    return partials


def _pair(word: Any, shift: int, b: Weights) -> Any:
    """The two weights at `shift`, exactly, in steps of `_STEP`. A float's low byte counts subnormal steps."""
    codes = T.uint32(word >> (shift & 8) & ((1 << b.bits) - 1 << shift % 8) * 0x10001)
    least = 2.0 ** (2 - (1 << b.dtype.exponent_bits - 1) - b.dtype.mantissa_bits + shift % 8)
    terms = _STEP / least, -_STEP * (1 << b.bits - 1)
    words = codes, *(T.uint32(T.reinterpret(b.dtype(each), T.uint16)) * 0x10001 for each in terms)
    operands = tuple(values.to_expr(each, T.uint32) for each in words)
    return values.Value(Scalar(ir.Op("fma_pairs", operands, T.uint32, attr=str(b.dtype)), None, True))


def _packed_sums(prepare: Callable[[], Any], b: Weights, panel: Any, held: Held) -> Any:
    """As `_dense_sums`. Four words of a column are a run, and a chunk has eight.

    The right operand has a column for each run's inputs. A warp's vectors hold two runs, in the rows 0 to 3
    and 4 to 7 of the left one, and meet only those two columns. So every run gets sums of its own, for its
    scale.
    """
    thread, span = T.get_thread_binding(), 128 // b.bits
    word, half, quad, own = thread % 4, thread // 16 % 2, thread // 4 % 4 * 4, thread // 4 % 8
    firsts = [(run * held.threads + thread) // _WARP * 8 for run in range(held.runs)]

    def load(first: Any) -> tuple[Any, Any]:
        group = (first + 2 * word + half) * span // b.group
        scales = _held((4,), b.scales.dtype, lambda j: b.scales[panel, group, quad + j])
        start = (first + half) * 4 + word
        return scales, _held((4, 4), T.int32, lambda v, j: b.words[panel, start + 8 * v, quad + j])

    loaded, row, sums = [load(first) for first in firsts[:_HELD_CHUNKS]], prepare(), _zeros(4)
    left, right, fields = T.alloc_local((4,), T.uint32), T.alloc_local((2,), T.uint32), span // 8
    for number, first in enumerate(firsts):
        (scales, words), dots = loaded[number], _zeros(8)
        inputs = _held((fields, 2), b.dtype, lambda n, i: row((first + own) * span + 2 * word + 8 * n + i))
        pairs = T.view(inputs, (fields,), T.uint32)
        for v in T.unroll(4):
            for field in range(0, fields, 2):
                right[0], right[1] = (T.Select(own // 2 == v, pairs[field + n], 0) for n in range(2))
                for j in T.unroll(2):
                    for n in range(4):
                        left[n] = _pair(words[v, 2 * j + n % 2], (field + n // 2) * b.bits, b)
                    _add_product(b.dtype, left, 0, right, 0, dots, 4 * j)
        for j in T.unroll(4):
            sums[j] += T.Select(half == 0, dots[2 * j], dots[2 * j + 1]) * T.float32(scales[j])
        loaded += map(load, firsts[number + _HELD_CHUNKS :][:1])
    partials = T.alloc_shared((PANEL, held.threads // 4), T.float32)
    for j in T.unroll(4):
        partials[quad + j, thread // 16 * 4 + word] = sums[j] / _STEP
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
    (*batches, m, n), (cols, _, threads, is_wide) = out.shape, held

    def body(col: Any, row: Any, plane: Any) -> None:
        batch, first = unravel(plane, batches), col * cols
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
