"""Matrix products as grids, with any per-element epilogue.

A schedule (`Tiles` or `Sweep`) is right for every shape, and accurate up to its `deepest_sum`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import zellige.language as T
from zellige.templates.grids import Grid, unravel
from zellige.templates.long_sums import sum_in_runs
from zellige.templates.matmul_schedules import Schedule, Sweep, Tiles

Epilogue = Callable[[Any, tuple[Any, ...], Any, Any], Any]
"""`(sum, batch indices, row, column) -> value`. It may be asked about elements past the edges."""

_SWIZZLE_PANEL = 8
_COMBINED_COLUMNS = 512
_TF32_STEP = 1 << 13
"""The last place of a tfloat32, in the bits of a float32."""


def unchanged(total: Any, batch: tuple[Any, ...], row: Any, col: Any) -> Any:
    return total


class Factor(NamedTuple):
    """A factor, addressed by `outer` (the result's row or column) and `inner` (the summed axis).

    With `panel`, its axes are (outer // panel, inner, outer % panel). With `row_axes`, that many axes
    together are `outer`, and the others `inner`: the patches of an image, as strides into it.
    """

    buffer: Any
    is_inner_last: bool
    panel: int = 0
    row_axes: int = 0

    def ordered(self, outer: Any, inner: Any) -> tuple[Any, Any]:
        return (outer, inner) if self.is_inner_last else (inner, outer)

    def at(self, batch: tuple[Any, ...], outer: Any, inner: Any) -> Any:
        """An element. A factor with fewer batch axes than the result repeats along the first ones."""
        if self.panel:
            return self.buffer[outer // self.panel, inner, outer % self.panel]
        if axes := self.row_axes:
            shape = self.buffer.shape
            return self.buffer[(*unravel(outer, shape[:axes]), *unravel(inner, shape[axes:]))]
        own = batch[len(batch) + 2 - len(self.buffer.shape) :]
        return self.buffer[(*own, *self.ordered(outer, inner))]

    def loader(self, batch: tuple[Any, ...], outer: Any, tile: Any) -> Callable[[Any], None]:
        """The function that fills `tile` from a place on the summed axis."""
        if not self.row_axes:
            return lambda inner: T.copy(self.at(batch, outer, inner), tile)
        extents, rest = self.buffer.shape[: self.row_axes], self.buffer.shape[self.row_axes :]
        # Division by a size is too slow to repeat at every step.
        is_slow = not all(isinstance(extent, int) for extent in extents[1:])
        places = [T.alloc_shared(tile.shape[:1], T.int32) for _ in extents if is_slow]
        for axis, kept in enumerate(places):
            for i in T.Parallel(tile.shape[0]):
                kept[i] = unravel(outer + i, extents)[axis]

        def load(inner: Any) -> None:
            for i, k in T.Parallel(*tile.shape):
                row = [kept[i] for kept in places] or unravel(outer + i, extents)
                tile[i, k] = self.buffer[(*row, *unravel(inner + k, rest))]

        return load

    def tile(self, outer: int, inner: int, dtype: Any = None) -> Any:
        return T.alloc_shared(self.ordered(outer, inner), dtype or self.buffer.dtype)

    @property
    def depth(self) -> Any:
        if self.row_axes:
            return math.prod(self.buffer.shape[self.row_axes :])
        return self.buffer.shape[-1 if self.is_inner_last else -2]

    @property
    def accumulator(self) -> Any:
        dtype = self.buffer.dtype
        return T.int32 if "int" in dtype else T.float64 if dtype.bits == 64 else T.float32


class Computed(Factor):
    """A factor whose `at` does more than address, so that its tiles are filled element by element."""

    def loader(self, batch: tuple[Any, ...], outer: Any, tile: Any) -> Callable[[Any], None]:
        def load(inner: Any) -> None:
            for major, minor in T.Parallel(*tile.shape):
                j, k = self.ordered(major, minor)
                tile[major, minor] = self.at(batch, outer + j, inner + k)

        return load


class Band(NamedTuple):
    """A block's rows from `first` on. It sums `depth` terms of the factors' matrices at `batch`.

    Where tensors decide these, only `height` rows are stored, and all but `live` of them have sums of zero.
    """

    first: Any
    depth: Any
    batch: tuple[Any, ...]
    live: Any = None
    height: Any = None

    def kept(self, total: Any, i: Any) -> Any:
        return total if self.live is None else T.Select(i < self.live, total, 0)


class Bands(NamedTuple):
    """`find(number, batch)` gives each of `count` bands, for a batch of the result."""

    count: Any
    find: Callable[[Any, tuple[Any, ...]], Band]
    rests: tuple[Factor, ...] = ()
    """Two more factors, one tile deep and with the result's batches, whose product is added."""


def even_bands(m: Any, depth: Any, schedule: Schedule) -> Bands:
    def find(number: Any, batch: tuple[Any, ...]) -> Band:
        first = number * schedule.rows
        is_shifted = isinstance(schedule, Tiles) and schedule.shifted
        return Band(T.max(T.min(first, m - schedule.rows), 0) if is_shifted else first, depth, batch)

    return Bands(T.ceildiv(m, schedule.rows), find)


@T.macro
def store_tile(
    panels: list[Any],
    out: Any,
    batch: Any,
    number: Any,
    band: Band,
    col0: Any,
    tiles: Tiles,
    epilogue: Epilogue,
) -> None:
    """`panels` are fragments that lie side by side in `band`, which is the `number`th from the top."""
    row0 = band.first

    def is_own(i: Any) -> Any:
        return row0 + i >= number * tiles.rows if band.height is None else i < band.height

    out_tile = T.alloc_shared((tiles.rows, tiles.cols), out.dtype)
    for position, acc in enumerate(panels):
        first = position * tiles.cols // len(panels)
        for major, minor in T.Parallel(*acc.shape):
            i, j = (minor, first + major) if tiles.swapped else (major, first + minor)
            result = epilogue(band.kept(acc[major, minor], i), batch, row0 + i, col0 + j)
            if tiles.staged:
                out_tile[i, j] = result
            elif is_own(i):
                out[*batch, row0 + i, col0 + j] = result
    if tiles.staged and (tiles.shifted or band.height is not None):
        for i, j in T.Parallel(tiles.rows, tiles.cols):
            if is_own(i):
                out[*batch, row0 + i, col0 + j] = out_tile[i, j]
    elif tiles.staged:
        T.copy(out_tile, out[*batch, row0, col0])


def _halves(x: Any) -> tuple[Any, Any]:
    """A float32 as its nearest tfloat32 and the rest. What rounding could make infinite stays whole."""
    rounded = T.reinterpret((T.reinterpret(x, T.int32) + _TF32_STEP // 2) & -_TF32_STEP, T.float32)
    high = T.Select(T.abs(x) < 3e38, rounded, x)
    return high, x - high


@T.macro
def _add_product_of_halves(left: Factor, right: Factor, acc: Any, depth: int) -> None:
    """A float32 product from three on tensor cores. The fourth, of the low halves, is below its precision."""
    rows, cols = acc.shape
    left_high, left_low = (T.alloc_fragment((rows, depth), T.tfloat32) for _ in range(2))
    right_high, right_low = (T.alloc_shared((cols, depth), T.tfloat32) for _ in range(2))
    part = T.alloc_fragment((rows, cols), T.float32)
    for j, k in T.Parallel(cols, depth):
        value = right.at((), j, k)
        right_high[j, k], right_low[j, k] = _halves(value)
    for i, k in T.Parallel(rows, depth):
        value = left.at((), i, k)
        left_high[i, k], left_low[i, k] = _halves(value)
    # Tensor cores truncate their sums, so each step's is added here instead.
    T.gemm(left_high, right_high, part, transpose_B=True, clear_accum=True)
    for i, j in T.Parallel(rows, cols):
        acc[i, j] += part[i, j]
    T.gemm(left_high, right_low, part, transpose_B=True, clear_accum=True)
    T.gemm(left_low, right_high, part, transpose_B=True)
    for i, j in T.Parallel(rows, cols):
        # An infinite factor makes the correction NaN, and the sum is then right without it.
        acc[i, j] += T.Select(T.abs(part[i, j]) < T.infinity(T.float32), part[i, j], 0.0)


def _in_tiles(a: Factor, b: Factor, out: Any, tiles: Tiles, epilogue: Epilogue, bands: Bands) -> Grid:
    *batches, _, n = out.shape

    @T.macro
    def body(col: Any, row: Any, plane: Any) -> None:
        batch = unravel(plane, batches)
        band = bands.find(row, batch)
        steps = T.ceildiv(band.depth, tiles.depth * tiles.splits)
        first_step = batch[0] * steps if tiles.splits > 1 else 0
        row0, col0 = band.first, col * tiles.cols
        dtype = T.tfloat32 if tiles.in_tf32 else None
        a_tile, b_tile = a.tile(tiles.rows, tiles.depth, dtype), b.tile(tiles.cols, tiles.depth, dtype)
        acc = T.alloc_fragment((tiles.rows, tiles.cols)[:: -1 if tiles.swapped else 1], a.accumulator)
        factors = Factor(a_tile, a.is_inner_last), Factor(b_tile, b.is_inner_last)
        left, right = factors[::-1] if tiles.swapped else factors
        loads = a.loader(band.batch, row0, a_tile), b.loader(band.batch, col0, b_tile)
        T.use_swizzle(_SWIZZLE_PANEL, enable=tiles.splits == 1 and tiles.rows > 64)

        @T.macro
        def add(first: Any, count: Any, loads: Any = loads) -> None:
            for step in T.Pipelined(count, num_stages=tiles.stages):
                for load in loads:
                    load((first_step + first + step) * tiles.depth)
                if tiles.in_halves:
                    _add_product_of_halves(left, right, acc, tiles.depth)
                else:
                    T.gemm(left.buffer, right.buffer, acc, not left.is_inner_last, right.is_inner_last)

        sum_in_runs([acc], steps, tiles.run, add)
        if rests := bands.rests:
            add(0, 1, (rests[0].loader(batch, row0, a_tile), rests[1].loader(batch, col0, b_tile)))
        store_tile([acc], out, batch, row, band, col0, tiles, epilogue)

    return Grid((T.ceildiv(n, tiles.cols), bands.count, math.prod(batches)), tiles.threads, body)


def _in_sweeps(a: Factor, b: Factor, out: Any, sweep: Sweep, epilogue: Epilogue, bands: Bands) -> Grid:
    """For few rows: B streams through registers once, and each position in a step keeps its own sums."""
    (*batches, _, n), wide = out.shape, a.accumulator

    @T.macro
    def body(row: Any, col: Any, plane: Any) -> None:
        batch = unravel(plane, batches)
        band = bands.find(row, batch)
        steps = T.ceildiv(band.depth, sweep.depth * sweep.terms * sweep.splits)
        first_step = batch[0] * steps if sweep.splits > 1 else 0
        row0, col0, shape = band.first, col * sweep.cols, b.ordered(sweep.cols, sweep.depth)
        sums = [T.alloc_fragment(shape, wide) for _ in range(sweep.rows)]

        @T.macro
        def add(first: Any, count: Any) -> None:
            for step in T.serial(count):
                for major, minor in T.Parallel(*shape):
                    j, k = b.ordered(major, minor)
                    start = (first_step + first + step) * sweep.terms * sweep.depth + k
                    inners = [start + term * sweep.depth for term in range(sweep.terms)]
                    weights = [T.cast(b.at(band.batch, col0 + j, inner), wide) for inner in inners]
                    for i, partial in enumerate(sums):
                        values = [T.cast(a.at(band.batch, row0 + i, inner), wide) for inner in inners]
                        partial[major, minor] = sum(map(operator.mul, values, weights), partial[major, minor])

        sum_in_runs(sums, steps, sweep.run, add)
        for i, partial in enumerate(sums):
            total = T.alloc_fragment((sweep.cols,), wide)
            T.reduce_sum(partial, total, dim=int(b.is_inner_last))
            for j in T.Parallel(sweep.cols):
                if band.height is None or i < band.height:
                    at = row0 + i, col0 + j
                    out[*batch, *at] = epilogue(band.kept(total[j], i), batch, *at)

    return Grid((bands.count, T.ceildiv(n, sweep.cols), math.prod(batches)), sweep.threads, body)


def _add_splits(partials: Any, out: Any, epilogue: Epilogue) -> Grid:
    splits, *batches, m, n = partials.shape

    @T.macro
    def body(col: Any, row: Any, plane: Any) -> None:
        batch = unravel(plane, batches)
        for j in T.Parallel(_COMBINED_COLUMNS):
            column = col * _COMBINED_COLUMNS + j
            parts = [partials[split, *batch, row, column] for split in range(splits)]
            out[*batch, row, column] = epilogue(sum(parts[1:], parts[0]), batch, row, column)

    return Grid((T.ceildiv(n, _COMBINED_COLUMNS), m, math.prod(batches)), 128, body)


def multiply_factors(
    left: Factor, right: Factor, out: Any, schedule: Schedule, epilogue: Epilogue, bands: Bands | None = None
) -> list[Grid]:
    """The grids that, run in order, give `out = epilogue(left @ right)` on the last two axes."""
    bands = bands or even_bands(out.shape[-2], left.depth, schedule)
    product: Callable[..., Grid] = _in_sweeps if isinstance(schedule, Sweep) else _in_tiles
    if schedule.splits == 1:
        return [product(left, right, out, schedule, epilogue, bands)]
    # A second grid adds the splits in a fixed order, so the result is the same on every call.
    partials = T.alloc_global((schedule.splits, *out.shape), left.accumulator)
    return [product(left, right, partials, schedule, unchanged, bands), _add_splits(partials, out, epilogue)]
