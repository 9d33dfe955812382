"""Products with int4 or int8 weights `(N, K)`, which lie in one layout that suits GPUs and CPUs alike.

`words` is int32 `(N / 16, words in a row, 16)`: a vector of words serves 16 results. The two halves
of a word hold the even and the odd weights, so one shift and one mask give a pair, as 16-bit floats on a GPU
or for an integer dot product. Four words in turn take the pairs, as the four threads that share a row of a
tensor core's operand do. A weight is `code - 2 ** (bits - 1)` times its scale in `(N / 16, K / group, 16)`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import zellige.language as T
from zellige.templates.grids import Grid
from zellige.templates.integers import ceil_div, next_power_of_two
from zellige.templates.machines import Machine
from zellige.templates.matmul import Epilogue, Factor, multiply_factors, unchanged
from zellige.templates.matmul_schedules import Problem, Schedule, Sweep, Tiles, cpu_tiles, cube_tiles

PANEL = 16
LEAST_GROUP = 32
_TURNS = 4
_LARGEST_INPUT = 2**15 - 1
_LONGEST_SPAN = 128
"""This many products of int16 and uint8 fit an int32."""
_MOST_SWEPT_ROWS = 64


def place(pair: Any, bits: int) -> tuple[Any, Any]:
    """The word that holds weights `2 * pair` and `2 * pair + 1`, and the lowest bit of the first."""
    fields = 16 // bits
    return pair // (_TURNS * fields) * _TURNS + pair % _TURNS, pair // _TURNS % fields * bits


def _entry(panels: Any, col: Any, number: Any) -> Any:
    """A tile of these is a box of two axes, which one bulk copy can load."""
    count, length, _ = panels.shape
    return T.view(panels, (count, length * PANEL))[col // PANEL, number * PANEL + col % PANEL]


class Weights(NamedTuple):
    """`dtype` is that of the activations."""

    words: Any
    scales: Any
    bits: int
    group: int
    dtype: Any

    def value(self, col: Any, inner: Any) -> Any:
        word, shift = place(inner // 2, self.bits)
        packed, shift = _entry(self.words, col, word), shift + inner % 2 * 16

        def field(above: int, bits: int) -> Any:
            return T.cast(packed >> shift + above & (1 << bits) - 1, self.dtype)

        # Only an integer that fits the mantissa converts without the slow instruction.
        if self.bits == 8 and self.dtype == T.bfloat16:
            whole = (field(4, 4) - 8) * 16 + field(0, 4)
        else:
            whole = field(0, self.bits) - (1 << self.bits - 1)
        scale = _entry(self.scales, col, inner // self.group)
        if (
            self.dtype == T.float16 != scale.dtype
        ):  # A scale may be too small for float16, and the weight not.
            return T.float16(T.float32(whole) * T.float32(scale))
        return whole * T.cast(scale, self.dtype)


class _Unpacked(Factor):
    """The factor of `Weights`. Its tiles are unpacked into registers."""

    def tile(self, outer: int, inner: int, dtype: Any = None) -> Any:
        return T.alloc_fragment(self.ordered(outer, inner), self.buffer.dtype)

    def loader(self, batch: tuple[Any, ...], outer: Any, tile: Any) -> Callable[[Any], None]:
        def load(inner: Any) -> None:
            for major, minor in T.Parallel(*tile.shape):
                j, k = self.ordered(major, minor)
                tile[major, minor] = self.buffer.value(outer + j, inner + k)

        return load


def _round_inputs(a: Any, inputs: Any, units: Any, wide: Any, span: int) -> Grid:
    """`a` as int16. For each `span` of a row, `units` gets the value of a step and the sum of the steps.

    A span is *wide* if over a quarter of its nonzero values would keep fewer bits than bfloat16 has, as
    beside an outlier or an infinity. It counts as zeros. A row of `wide` gets their count and numbers.
    """

    @T.macro
    def body(row: Any) -> None:
        values, votes = (T.alloc_fragment((span,), T.float32) for _ in range(2))
        peak, total, verdict = (T.alloc_fragment((1,), T.float32) for _ in range(3))
        wide[row, 0] = 0
        for number in T.serial(a.shape[1] // span):
            T.copy(a[row, number * span : (number + 1) * span], values)
            T.reduce_absmax(values, peak, dim=0)
            for k in T.Parallel(span):
                exact = T.Select(values[k] == 0, 0.0, values[k] / peak[0]) * _LARGEST_INPUT
                is_kept = T.abs(T.round(exact) - exact) < T.abs(exact) * 2**-8
                votes[k] = T.Select(values[k] == 0, 0.0, T.Select(is_kept, -1.0, 3.0))
                values[k] = T.round(exact)
                inputs[row, number * span + k] = T.int16(values[k])
            T.reduce_sum(values, total, dim=0)  # A NaN lives on in this sum.
            T.reduce_sum(votes, verdict, dim=0)
            units[row, number, 0] = T.Select(verdict[0] > 0, 0.0, peak[0] / _LARGEST_INPUT)
            units[row, number, 1] = T.Select(verdict[0] > 0, 0.0, total[0])
            if verdict[0] > 0:
                wide[row, 0] += 1
                wide[row, wide[row, 0]] = number

    return Grid((a.shape[0],), LEAST_GROUP, body)


@T.macro
def _wide_products(a: Any, b: Weights, wide: Any, row0: Any, panel0: Any, sweep: Sweep) -> Any:
    """What the wide spans add to a patch of results, in float32."""
    length, half = sweep.depth * b.bits // 32, 1 << b.bits - 1
    sums = T.alloc_fragment((sweep.rows, sweep.cols // PANEL, PANEL), T.float32)
    T.clear(sums)
    for i in T.serial(sweep.rows):
        for entry, p, offset in T.grid(wide[row0 + i, 0], sweep.cols // PANEL, length):
            word = wide[row0 + i, entry + 1] * length + offset
            first = 2 * (word // _TURNS * (_TURNS * 16 // b.bits) + word % _TURNS)
            for j in T.Parallel(PANEL):
                terms = (
                    T.float32((b.words[panel0 + p, word, j] >> shift & 2 * half - 1) - half)
                    * T.float32(a[row0 + i, first + shift % 16 // b.bits * 2 * _TURNS + shift // 16])
                    for shift in range(0, 32, b.bits)
                )
                sums[i, p, j] += sum(terms) * T.float32(b.scales[panel0 + p, first // b.group, j])
    return sums


def _dot(word: Any, pairs: Any, row: Any, first: Any, bits: int) -> Any:
    """The product of a word of weights with its inputs, whose first pair is `first`."""
    mask, terms = (1 << bits) - 1, []
    for number, shift in enumerate(range(0, 16, bits)):
        pair = pairs[row, first + number * _TURNS]
        terms.append(
            (word >> shift & mask) * T.int32(T.int16(pair)) + (word >> shift + 16 & mask) * (pair >> 16)
        )
    return sum(terms[1:], terms[0])


def _in_integers(a: Any, b: Weights, out: Any, sweep: Sweep, epilogue: Epilogue) -> list[Grid]:
    """For few rows on a CPU. 16 bits keep the activations more exactly than bfloat16 does."""
    (m, k), n, span = a.shape, out.shape[1], sweep.depth
    inputs, units = T.alloc_global((m, k), T.int16), T.alloc_global((m, k // span, 2), T.float32)
    wide = T.alloc_global((m, k // span + 1), T.int32)
    panels, length = sweep.cols // PANEL, span * b.bits // 32
    patch = [(i, p) for p in range(panels) for i in range(sweep.rows)]

    @T.macro
    def body(row: Any, col: Any) -> None:
        pairs, rows = T.view(inputs, (m, k // 2), T.int32), [row * sweep.rows + i for i in range(sweep.rows)]
        sums, dots = (T.alloc_fragment((sweep.rows, panels, PANEL), kind) for kind in (T.float32, T.int32))
        T.clear(sums)
        for number in T.serial(k // span):
            T.clear(dots)
            for word in T.serial(number * length, (number + 1) * length):
                first = word // _TURNS * (_TURNS * 16 // b.bits) + word % _TURNS
                for j in T.Parallel(PANEL):
                    for i, p in patch:
                        dots[i, p, j] += _dot(
                            b.words[col * panels + p, word, j], pairs, rows[i], first, b.bits
                        )
            for j in T.Parallel(PANEL):
                for i, p in patch:
                    scale = T.float32(b.scales[col * panels + p, number * span // b.group, j])
                    steps = T.float32(dots[i, p, j]) - units[rows[i], number, 1] * (1 << b.bits - 1)
                    sums[i, p, j] += steps * scale * units[rows[i], number, 0]
        rest = _wide_products(a, b, wide, rows[0], col * panels, sweep)
        for i, j in T.Parallel(sweep.rows, sweep.cols):
            at = row * sweep.rows + i, col * sweep.cols + j
            out[at] = epilogue(sums[i, j // PANEL, j % PANEL] + rest[i, j // PANEL, j % PANEL], (), *at)

    products = Grid((T.ceildiv(m, sweep.rows), T.ceildiv(n, sweep.cols)), sweep.threads, body)
    return [_round_inputs(a, inputs, units, wide, span), products]


def multiply_quantized(
    a: Any, b: Weights, out: Any, schedule: Schedule, epilogue: Epilogue = unchanged
) -> list[Grid]:
    """The grids that, run in order, give `out = epilogue(a @ b.T)`."""
    if isinstance(schedule, Sweep):
        return _in_integers(a, b, out, schedule, epilogue)
    return multiply_factors(Factor(a, True), _Unpacked(b, schedule.swapped), out, schedule, epilogue)


@functools.lru_cache(maxsize=4096)
def choose_quantized(
    machine: Machine, m: int, n: int, k: int, in_bytes: int, bits: int, group: int
) -> Schedule:
    m = max(m, 1)
    if machine.ascend:
        return cube_tiles(machine, Problem(m, n, k, in_bytes, in_bytes, False))
    if not machine.is_gpu:
        if m > _MOST_SWEPT_ROWS:
            return cpu_tiles(machine, Problem(m, n, k, in_bytes, in_bytes, False))
        rows = min(next_power_of_two(m), 4)
        return Sweep(rows, PANEL * (1 if m <= 4 else 2), math.gcd(group, _LONGEST_SPAN))
    rows = min(max(next_power_of_two(m), 8), 32 if in_bytes > 2 else 256 if machine.has_warpgroups else 64)
    cols, depth = (64, 1024 // (in_bytes * bits)) if rows * bits <= 256 else (128, 64)
    blocks = ceil_div(m, rows) * ceil_div(n, cols)
    enough = machine.workers * (2 if rows <= 32 else 1)  # The parts of many rows are dear to add.
    splits = max(min(next_power_of_two(ceil_div(enough, blocks)), k // (8 * depth), 8), 1)
    return Tiles(rows, cols, depth, 4, 2 * cols, splits, swapped=True, staged=rows > 16)
