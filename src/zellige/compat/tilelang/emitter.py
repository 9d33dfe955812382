"""TileLang's hand-driven matrix instructions, as `T.ptx_ldmatrix` and `mma.sync` for each warp.

Operands and sums lie in the local buffers as the PTX manual has them, so a program may work on them
between the steps.
"""

from dataclasses import dataclass
from typing import Any

import zellige.language as T
from zellige.errors import ShapeError, UnsupportedError
from zellige.ir import arith
from zellige.ir.ops import WARP
from zellige.language import boxes
from zellige.language.warp_matrices import multiply

_ROWS = 16
_WORD_BITS = 32
_ROW_BITS = 128


@dataclass(eq=False)
class TensorCoreIntrinEmitter:
    """Each of `block_row_warps` by `block_col_warps` warps sums `warp_row_tiles` by `warp_col_tiles`."""

    a_dtype: str = "float16"
    b_dtype: str = "float16"
    accum_dtype: str = "float16"
    a_transposed: bool = False
    b_transposed: bool = False
    block_row_warps: int = 2
    block_col_warps: int = 2
    warp_row_tiles: int = 8
    warp_col_tiles: int = 8
    chunk: int = 16
    reduce_k: int = 1
    num_elems_per_byte: int = 1
    is_m_first: bool | None = False
    thread_var: Any = None

    def __post_init__(self) -> None:
        a, b, rows, columns = self.a_dtype, self.b_dtype, self.warp_row_tiles, self.warp_col_tiles
        bits = T.dtype(a).bits
        if bits not in (8, 16, 32) or T.dtype(b).bits != bits or self.num_elems_per_byte != 1:
            raise UnsupportedError(f"the emitter cannot multiply {a} by {b}", hint="use T.gemm")
        self._word = _WORD_BITS // bits
        self.micro_size_x, self.micro_size_k = _ROWS, 8 * self._word
        self.micro_size_y = 16 if columns % 16 == 0 else 8
        if rows % _ROWS or columns % 8 or self.chunk % self.micro_size_k:
            tile, unit = f"{rows}x{columns}x{self.chunk}", f"{_ROWS}x8x{self.micro_size_k}"
            raise ShapeError(f"a warp's tile of {tile} is no multiple of {unit}")
        self.mma_num_inst_m = self.warp_rows = rows // _ROWS
        self.mma_num_inst_n = self.warp_cols = columns // self.micro_size_y
        self.local_size_a = _ROWS * self.micro_size_k // WARP
        self.local_size_b = self.micro_size_y * self.micro_size_k // WARP
        self.local_size_out = _ROWS * self.micro_size_y // WARP
        self.threads = WARP * self.block_row_warps * self.block_col_warps * self.reduce_k

    def get_thread_binding(self) -> Any:
        return T.get_thread_binding() if self.thread_var is None else self.thread_var

    def _corner(self) -> tuple[Any, Any]:
        """The first row and column of this warp's share."""
        warp, rows, columns = self.get_thread_binding() // WARP, self.block_row_warps, self.block_col_warps
        row, column = (warp // columns, warp) if self.is_m_first else (warp, warp // rows)
        return row % rows * self.warp_row_tiles, column % columns * self.warp_col_tiles

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Load this warp's rows of A at step `ki` along K."""
        self._load(A_local_buf, A_shared_buf, rk * self.chunk + ki * self.micro_size_k, is_a=True)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Load this warp's columns of B at step `ki` along K."""
        self._load(B_local_buf, B_shared_buf, rk * self.chunk + ki * self.micro_size_k, is_a=False)

    def _load(self, local: Any, source: Any, first_k: Any, is_a: bool) -> None:
        """Each register holds a part of one matrix of 8 rows or columns, by 16 bytes along K."""
        tiles, count = (self.warp_rows, 4) if is_a else (self.warp_cols, self.micro_size_y // 4)
        crosses = self.a_transposed if is_a else not self.b_transposed
        first, lane, word = self._corner()[0 if is_a else 1], self.get_thread_binding() % WARP, self._word

        def element(tile: Any, matrix: Any, across: Any, along: Any) -> Any:
            block, half = (matrix % 2, matrix // 2) if is_a else (matrix // 2, matrix % 2)
            at = first + 4 * count * tile + 8 * block + across, first_k + 4 * word * half + along
            return source[(*[0] * (len(source.shape) - 2), *at[:: -1 if crosses else 1])]

        is_a_move = source.dtype == local.dtype and local.dtype.bits * word == _WORD_BITS
        if is_a_move and _suits_ldmatrix(source, crosses):
            for tile in T.unroll(tiles):
                row = element(tile, lane // 8 % count, *((0, lane % 8) if crosses else (lane % 8, 0)))
                T.ptx_ldmatrix(crosses, count, T.access_ptr(row), T.access_ptr(local[tile * count * word]))
            return
        for slot in T.unroll(tiles * count * word):
            tile, matrix, within = T.index_to_coordinates(slot, (tiles, count, word))
            local[slot] = element(tile, matrix, lane // 4, lane % 4 * word + within)

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        """Add the product of the loaded operands to the sums."""
        self._multiply((A_local_buf, B_local_buf, C_local_buf), 0, 0, self.warp_rows, self.warp_cols)

    def mma_atom(
        self,
        A_local_buf: Any,
        B_local_buf: Any,
        C_local_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        k_inner: Any = 0,
    ) -> None:
        """`mma` for one of the warp's `mma_num_inst_m` by `mma_num_inst_n` tiles."""
        self._multiply((A_local_buf, B_local_buf, C_local_buf), inst_m_idx, inst_n_idx, 1, 1)

    def _multiply(self, buffers: tuple[Any, ...], row: Any, column: Any, rows: int, columns: int) -> None:
        tile = row * self.warp_cols + column
        offsets = row * self.local_size_a, column * self.local_size_b, tile * self.local_size_out
        operands = list(zip(buffers, offsets, (self.a_dtype, self.b_dtype, self.accum_dtype), strict=True))
        multiply("the emitter", operands, self.micro_size_k, rows, columns * self.micro_size_y // 8)

    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Store the sums in a matrix, or a matrix of tiles. `pid_m` and `pid_n` place the block's share."""
        (top, side), lane = self._corner(), self.get_thread_binding() % WARP
        if pid_m is not None and pid_n is not None:
            top += pid_m * self.block_row_warps * self.warp_row_tiles
            side += pid_n * self.block_col_warps * self.warp_col_tiles
        width, shape = self.micro_size_y, (self.warp_rows, self.warp_col_tiles // 8, 2)
        for pair in T.unroll(self.warp_rows * self.warp_col_tiles // 4):
            row_tile, column_tile, lower = T.index_to_coordinates(pair, shape)
            for odd in T.vectorized(2):
                row = top + _ROWS * row_tile + 8 * lower + lane // 4
                column = side + 8 * column_tile + lane % 4 * 2 + odd
                tiled = row // _ROWS, column // width, row % _ROWS, column % width
                C_buf[tiled if len(C_buf.shape) == 4 else (row, column)] = C_local_buf[2 * pair + odd]


def _suits_ldmatrix(source: Any, crosses: bool) -> bool:
    """Whether its rows start at multiples of 16 bytes in shared memory. Only 16 bits can be transposed."""
    box = boxes.box_of(source, "an operand of the emitter")
    buffer, bits = box.buffer, box.buffer.dtype.bits
    is_aligned = not any(arith.known_factor(x) * bits % _ROW_BITS for x in (box.starts[-1], buffer.shape[-1]))
    is_dense = box.steps[-1] == 1 and len(buffer.shape) - 1 in box.open_axes
    return buffer.scope == "shared" and is_aligned and is_dense and (bits == 16 or not crosses)
