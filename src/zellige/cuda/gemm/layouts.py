"""Which thread holds which element of the operands of mma.sync and wgmma.

Both work on 16 rows a warp, in tiles 8 columns wide and 32 bytes deep, and agree on the accumulator.
"""

from typing import NamedTuple

from zellige.cuda.isa import WARP
from zellige.dtypes import DType
from zellige.layout.spread import Digit, Layout
from zellige.simt.addresses import WORD_BITS

TILE_ROWS = 16
TILE_COLUMNS = 8
DEPTH_BYTES = 32
WARPS_PER_GROUP = 4

_GROUP_OF_LANE = Digit(8, "thread", 4)
_LANE_IN_GROUP = Digit(4, "thread", 1)


class WarpGrid(NamedTuple):
    """How many warps share the accumulator's rows and columns. Any others are replicas."""

    rows: int
    columns: int

    def row_tiles(self, m: int) -> int:
        return -(-m // (TILE_ROWS * self.rows))

    def column_tiles(self, n: int) -> int:
        return -(-n // (TILE_COLUMNS * self.columns))

    @property
    def _row_warp(self) -> Digit:
        return Digit(self.rows, "thread", WARP)

    @property
    def _column_warp(self) -> Digit:
        return Digit(self.columns, "thread", WARP * self.rows)

    def accumulator(self, m: int, n: int) -> Layout:
        tiles = self.column_tiles(n)
        tile = Digit(self.row_tiles(m), "slot", 4 * tiles)
        rows = tile, self._row_warp, Digit(2, "slot", 2), _GROUP_OF_LANE
        columns = self._column_warp, Digit(tiles, "slot", 4), _LANE_IN_GROUP, Digit(2, "slot", 1)
        return Layout.of((m, n), (rows, columns))

    def left(self, m: int, k: int, dtype: DType) -> Layout:
        word, steps = WORD_BITS // dtype.bits, k // depth(dtype)
        tile = Digit(self.row_tiles(m), "slot", 4 * word * steps)
        rows = tile, self._row_warp, Digit(2, "slot", word), _GROUP_OF_LANE
        step, half = Digit(steps, "slot", 4 * word), Digit(2, "slot", 2 * word)
        inner = step, half, _LANE_IN_GROUP, Digit(word, "slot", 1)
        return Layout.of((m, k), (rows, inner))

    def right(self, n: int, k: int, dtype: DType) -> Layout:
        """For a fragment of the shape (n, k)."""
        word, steps = WORD_BITS // dtype.bits, k // depth(dtype)
        columns = self._column_warp, Digit(self.column_tiles(n), "slot", 2 * word * steps), _GROUP_OF_LANE
        inner = Digit(2 * steps, "slot", word), _LANE_IN_GROUP, Digit(word, "slot", 1)
        return Layout.of((n, k), (columns, inner))


def depth(dtype: DType) -> int:
    """The K of one instruction."""
    return DEPTH_BYTES // dtype.bytes
