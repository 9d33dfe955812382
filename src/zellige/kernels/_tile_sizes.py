"""Every tile size of the library, for GPUs, CPUs and Ascend.

A program asks for a kind of tile and says how much one GPU thread should hold. No choice depends on
the number of tokens, so a new token count never compiles anything.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from zellige.ir.target import Target
from zellige.kernels.utils import align, ceil_div, next_power_of_two

WARP = 32
VECTOR = 8
"""The bfloat16 values in one 16-byte access."""


class Tile(NamedTuple):
    """`chunks` tiles of `rows` by `cols` lie side by side across a matrix; the last may overhang."""

    rows: int
    cols: int
    chunks: int
    threads: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    def down(self, tokens: Any) -> Any:
        return ceil_div(tokens, self.rows)

    def count(self, tokens: Any) -> Any:
        return self.down(tokens) * self.chunks

    def steps(self, tokens: Any, worker: Any, workers: Any) -> Any:
        """How many rows of tiles fall to one of `workers` that take turns going down the matrix."""
        return ceil_div(self.down(tokens) - worker, workers)

    def first_row(self, step: Any, worker: Any, workers: Any) -> Any:
        return (step * workers + worker) * self.rows

    def origin(self, block: Any) -> tuple[Any, Any]:
        """The first row and column of a tile. Consecutive blocks are neighbours in memory."""
        return block // self.chunks * self.rows, block % self.chunks * self.cols


def _tile(rows: int, cols: int, width: int, threads: int) -> Tile:
    return Tile(max(rows, 1), cols, ceil_div(width, cols), threads)


def _whole_groups(group: int, unit: int) -> int:
    """A multiple of `group` that is also one of `unit`, unless that would be too wide for a tile."""
    common = math.lcm(group, unit)
    return common if common <= 1024 else group


def _floor_power_of_two(x: int) -> int:
    return 1 << max(x.bit_length() - 1, 0)


@dataclass(frozen=True, eq=False)
class GpuTiler:
    """`depth` multiplies what a thread holds; benchmarks/library.py varies both fields."""

    threads: int = 128
    depth: float = 1
    prefetches = True
    """Whether a block that walks down a matrix loads the next rows before it works on these."""

    def _area(self, per_thread: int) -> int:
        return self.threads * max(int(per_thread * self.depth), 1)

    def stream(self, width: int, per_thread: int, group: int = 1) -> Tile:
        """For one pass over a matrix. A tile holds whole groups of columns."""
        area = self._area(per_thread)
        cols = _whole_groups(group, min(8 * VECTOR, next_power_of_two(width)))
        while 2 * cols <= area and ceil_div(width, cols) % 2 == 0:
            cols *= 2
        return _tile(_floor_power_of_two(area // cols), cols, width, self.threads)

    def flat(self, per_thread: int) -> Tile:
        """For one pass over a vector of any length."""
        return Tile(1, self._area(per_thread), 1, self.threads)

    def blocks(self, width: int, block: tuple[int, int], per_thread: int) -> Tile:
        """One row of quantisation blocks."""
        rows, group = block
        if rows == 1:
            return self.stream(width, per_thread, group)
        cols = align(min(max(self._area(32) // rows, int(64 * self.depth)), next_power_of_two(width)), group)
        return _tile(rows, cols, width, self.threads * (4 if rows * cols > 8192 else 1))

    def whole_rows(self, width: int, per_thread: int, group: int = 1, threads: int = 0) -> Tile:
        """For two passes over rows, which stay in registers unless they need more than one chunk.

        A block has about `threads` threads if that is given, as when only one runs on a multiprocessor.
        """
        most = max(int(per_thread * self.depth) // VECTOR, 1)
        chunks = ceil_div(width, max(threads, 512) * most * VECTOR)
        vectors, threads = ceil_div(width, chunks * VECTOR), threads or self.threads
        if vectors <= WARP:
            cols = align(next_power_of_two(vectors) * VECTOR, group)
            return _tile(_floor_power_of_two(threads * most * VECTOR // cols), cols, width, threads)
        choices = [(ceil_div(vectors, WARP * held), held) for held in range(most, most // 2, -1)]
        warps, held = min(choices, key=math.prod)
        rows = max(threads // (warps * WARP), 1)
        return _tile(rows, align(warps * WARP * held * VECTOR, group), width, rows * warps * WARP)

    def lanes(self, width: int, threads: int) -> Tile:
        """For many sums along one row. A chunk is folded into `rows` runs of `cols`, one to a thread."""
        vectors = ceil_div(width, VECTOR)
        chunks = ceil_div(vectors, int(threads * self.depth))
        lanes = align(ceil_div(vectors, chunks), WARP)
        return Tile(lanes, VECTOR, ceil_div(vectors, lanes), lanes)

    def columns(self, width: int, height: int) -> Tile:
        """For sums down the columns of a float32 matrix, with about `height` rows in flight at once."""
        cols = min(32 if width >= 4096 else 8, next_power_of_two(width))
        threads = self.threads * (2 if height * cols > self._area(24) else 1)
        step = threads * 4 // max(cols, 4)
        return _tile(min(align(max(height, 1), step), 8 * step), cols, width, threads)

    def tokens(self, per_token: int, per_thread: int = 4) -> Tile:
        """For work on a few values of each token."""
        rows = _floor_power_of_two(self._area(per_thread) // next_power_of_two(per_token))
        return Tile(rows, per_token, 1, self.threads)

    def heads(self, count: int, size: int) -> Tile:
        """Tokens by heads, for heads of `size` channels."""
        threads = self.threads // 2
        per_block = _floor_power_of_two(self._area(16) // size)
        cols = min(per_block, count & -count if count % 4 == 0 else next_power_of_two(count))
        return _tile(per_block // cols, cols, count, threads)

    def experts(self, width: int) -> Tile:
        """A warp to each token."""
        cols = align(width, 4 * WARP) if width > 2 * WARP else align(width, WARP)
        if cols > 2048:
            return Tile(1, cols, 1, 256)
        return Tile(max(self._area(2) // (2 * WARP), 1), cols, 1, self.threads)


@dataclass(frozen=True, eq=False)
class CpuTiler:
    """The same kinds of tile, as wide as fits the first-level cache. Thread counts mean nothing here."""

    area: int = 4096
    threads: int = 128
    prefetches = False

    def _split(self, width: int, limit: int, group: int) -> int:
        """A tile width near `limit`, without an overhang if one can be found."""
        groups, least = ceil_div(width, group), ceil_div(width, limit)
        chunks = next((n for n in range(least, 2 * least + 1) if groups % n == 0), least)
        return ceil_div(groups, chunks) * group

    def stream(self, width: int, per_thread: int, group: int = 1) -> Tile:
        cols = self._split(width, self.area, _whole_groups(group, 16 if width % 16 == 0 else 2))
        return _tile(_floor_power_of_two(self.area // cols), cols, width, self.threads)

    def flat(self, per_thread: int) -> Tile:
        return Tile(1, self.area, 1, self.threads)

    def blocks(self, width: int, block: tuple[int, int], per_thread: int) -> Tile:
        rows, group = block
        if rows == 1:
            return self.stream(width, 0, group)
        return _tile(rows, self._split(width, 16 * self.area // rows, max(group, 16)), width, self.threads)

    def whole_rows(self, width: int, per_thread: int, group: int = 1, threads: int = 0) -> Tile:
        return _tile(1, self._split(width, 4 * self.area, group), width, self.threads)

    def lanes(self, width: int, threads: int) -> Tile:
        return self.whole_rows(width, 0)

    def columns(self, width: int, height: int) -> Tile:
        return _tile(2, self._split(width, self.area // 4, 16), width, self.threads)

    def tokens(self, per_token: int, per_thread: int = 4) -> Tile:
        return Tile(min(max(_floor_power_of_two(1024 // per_token), 1), 64), per_token, 1, self.threads)

    def heads(self, count: int, size: int) -> Tile:
        return _tile(4 * self.area // (count * size), count, count, self.threads)

    def experts(self, width: int) -> Tile:
        return Tile(16 if width <= 1024 else 1, align(width, 16), 1, self.threads)


Tiler = GpuTiler | CpuTiler
GPU, CPU = GpuTiler(), CpuTiler()


@functools.cache
def ascend_tiler(chip: Target) -> Tiler:
    """A vector core's buffer holds every value in flight, and a second copy of those being loaded."""
    return CpuTiler(_floor_power_of_two(chip.shared_bytes_per_block // 128))
