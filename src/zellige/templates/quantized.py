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
from zellige.templates.matmul import Computed, Epilogue, Factor, multiply_factors, unchanged
from zellige.templates.matmul_schedules import Problem, Schedule, Sweep, Tiles, cpu_tiles, cube_tiles

PANEL = 16
LEAST_GROUP = 32
_TURNS = 4
_LARGEST_INPUT = 2**15 - 1
_LONGEST_SPAN = 128
"""This many products of int16 and uint8 fit an int32."""
_MOST_SWEPT_ROWS = 64
_TOLERANCE = 2**-9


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
        if self.dtype == T.float16 != scale.dtype:  # Such a scale may be too small, and the weight not.
            return T.float16(T.float32(whole) * T.float32(scale))
        return whole * T.cast(scale, self.dtype)


class _Unpacked(Computed):
    """The factor of `Weights`. Its tiles are unpacked into registers."""

    def tile(self, outer: int, inner: int, dtype: Any = None) -> Any:
        return T.alloc_fragment(self.ordered(outer, inner), self.buffer.dtype)

    def at(self, batch: tuple[Any, ...], outer: Any, inner: Any) -> Any:
        return self.buffer.value(outer, inner)


class _Rounded(NamedTuple):
    """Activations as int16 `steps`, with the `rests` that those miss.

    The others have an entry for each span of a row: the value of a step, the sum of the steps, and the sum of
    what the rests have beyond `_TOLERANCE` of their activations. A last entry of `losses` has the row's.
    """

    steps: Any
    rests: Any
    units: Any
    totals: Any
    losses: Any


def _round_inputs(a: Any, rounded: _Rounded, span: int) -> Grid:
    count = a.shape[1] // span

    @T.macro
    def body(row: Any) -> None:
        values, losses = (T.alloc_fragment((span,), T.float32) for _ in range(2))
        peak, total, loss = (T.alloc_fragment((1,), T.float32) for _ in range(3))
        rounded.losses[row, count] = 0
        for number in T.serial(count):
            T.copy(a[row, number * span : (number + 1) * span], values)
            T.reduce_absmax(values, peak, dim=0)
            unit = T.Select(T.isinf(peak[0]), 0.0, peak[0] / (_LARGEST_INPUT + 1))
            for k in T.Parallel(span):
                steps = T.Select(unit > 0, T.round(values[k] / unit), 0.0)
                steps = T.clamp(steps, -_LARGEST_INPUT, _LARGEST_INPUT)
                rest = values[k] - steps * unit
                excess = T.abs(rest) - T.abs(values[k]) * _TOLERANCE
                losses[k], values[k] = T.Select(excess < 0, 0.0, excess), steps  # NaN stays.
                rounded.steps[row, number * span + k] = T.int16(steps)
                rounded.rests[row, number * span + k] = rest
            T.reduce_sum(values, total, dim=0)
            T.reduce_sum(losses, loss, dim=0)
            rounded.units[row, number], rounded.totals[row, number] = unit, total[0]
            rounded.losses[row, number] = loss[0]
            rounded.losses[row, count] += loss[0]

    return Grid((a.shape[0],), LEAST_GROUP, body)


@T.macro
def _add_floats(a: Any, b: Weights, row: Any, panel: Any, words: Any, sums: Any) -> None:
    """The products of some `words` of a panel, in float32."""
    half = 1 << b.bits - 1
    for word in T.serial(*words):
        first = 2 * (word // _TURNS * (_TURNS * 16 // b.bits) + word % _TURNS)
        for j in T.Parallel(PANEL):
            scale = T.float32(b.scales[panel, first // b.group, j])
            terms = (
                (T.float32((b.words[panel, word, j] >> shift & 2 * half - 1) - half) * scale)
                * T.float32(a[row, first + shift % 16 // b.bits * 2 * _TURNS + shift // 16])
                for shift in range(0, 32, b.bits)
            )
            sums[j] += sum(terms)


@T.macro
def _exceeds(risk: Callable[[Any], Any], size: Callable[[Any], Any]) -> Any:
    """Whether any column of a panel has more of the first than of the second, or NaN."""
    verdicts, verdict = T.alloc_fragment((PANEL,), T.int32), T.alloc_fragment((1,), T.int32)
    for j in T.Parallel(PANEL):
        verdicts[j] = T.Select(risk(j) <= size(j), 0, 1)
    T.reduce_max(verdicts, verdict, dim=0)
    return verdict[0] > 0


def _dot(word: Any, pairs: Any, row: Any, first: Any, bits: int) -> Any:
    """The product of a word of weights with its inputs, whose first pair is `first`."""
    mask, terms = (1 << bits) - 1, []
    for number, shift in enumerate(range(0, 16, bits)):
        pair = pairs[row, first + number * _TURNS]
        even, odd = T.int32(T.int16(pair)), pair >> 16
        terms.append((word >> shift & mask) * even + (word >> shift + 16 & mask) * odd)
    return sum(terms[1:], terms[0])


def _in_integers(a: Any, b: Weights, out: Any, sweep: Sweep, epilogue: Epilogue) -> list[Grid]:
    """For few rows on a CPU. No result is off by more than 2**-8 of `Σ |a · b|`, as if `a` were bfloat16.

    Half of that is each activation's tolerance. What the losses may add is a result's *risk*, and its *size*,
    the sum of its spans' magnitudes, is at most `Σ |a · b|`. Where the risk exceeds the other half, as when
    an outlier meets a small weight, the riskiest spans add their rests. A size that overflows starts again.
    """
    (m, k), n, span, half = a.shape, out.shape[1], sweep.depth, 1 << b.bits - 1
    count, panels, length = k // span, sweep.cols // PANEL, span * b.bits // 32
    widths, dtypes = (k, k, count, count, count + 1), (T.int16, T.float32, T.float32, T.int32, T.float32)
    rounded = _Rounded(*(T.alloc_global((m, w), dtype) for w, dtype in zip(widths, dtypes, strict=True)))
    steps, rests, units, totals, losses = rounded
    patch = [(i, p) for p in range(panels) for i in range(sweep.rows)]

    @T.macro
    def body(row: Any, col: Any) -> None:
        pairs, row0, panel0 = T.view(steps, (m, k // 2), T.int32), row * sweep.rows, col * panels
        dots = T.alloc_fragment((sweep.rows, panels, PANEL), T.int32)
        sums, sizes = (T.alloc_fragment(dots.shape, T.float32) for _ in range(2))
        largest = T.alloc_fragment((panels, PANEL), T.float32)

        def scale(number: Any, p: Any, j: Any) -> Any:
            return T.float32(b.scales[panel0 + p, number * span // b.group, j])

        for each in (sums, sizes, largest):
            T.clear(each)
        for number in T.serial(count):
            for j in T.Parallel(PANEL):
                for i, p in patch:
                    dots[i, p, j] = totals[row0 + i, number] * -half
            for word in T.serial(number * length, (number + 1) * length):
                first = word // _TURNS * (_TURNS * 16 // b.bits) + word % _TURNS
                for j in T.Parallel(PANEL):
                    for i, p in patch:
                        dots[i, p, j] += _dot(b.words[panel0 + p, word, j], pairs, row0 + i, first, b.bits)
            for j in T.Parallel(PANEL):
                for i, p in patch:
                    part = T.float32(dots[i, p, j]) * scale(number, p, j) * units[row0 + i, number]
                    sums[i, p, j] += part
                    sizes[i, p, j] += T.abs(part)
                for p in list(range(panels)):
                    largest[p, j] = T.max(largest[p, j], T.abs(scale(number, p, j)))
        for i, p in T.grid(sweep.rows, panels):

            def allowed(j: Any) -> Any:
                return sizes[i, p, j] * (_TOLERANCE / half)

            if _exceeds(lambda j: sizes[i, p, j], lambda j: T.max_value(T.float32)):
                T.clear(sums[i, p, :])
                _add_floats(a, b, row0 + i, panel0 + p, (0, count * length), sums[i, p, :])
            elif _exceeds(lambda j: largest[p, j] * losses[row0 + i, count], allowed):
                for number in T.serial(count):
                    if _exceeds(
                        lambda j: T.abs(scale(number, p, j)) * losses[row0 + i, number] * count, allowed
                    ):
                        words = number * length, (number + 1) * length
                        _add_floats(rests, b, row0 + i, panel0 + p, words, sums[i, p, :])
        for i, j in T.Parallel(sweep.rows, sweep.cols):
            at = row0 + i, col * sweep.cols + j
            out[at] = epilogue(sums[i, j // PANEL, j % PANEL], (), *at)

    products = Grid((T.ceildiv(m, sweep.rows), T.ceildiv(n, sweep.cols)), sweep.threads, body)
    return [_round_inputs(a, rounded, span), products]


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
