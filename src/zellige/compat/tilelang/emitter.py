"""TileLang's hand-driven matrix instructions, as plain code for each thread.

Operands and sums lie in the local buffers as `mma.sync` has them, so a program may work on them between
the steps. The product itself is made of shuffles and multiply-adds: it runs everywhere, but only `T.gemm`
uses tensor cores.
"""

from __future__ import annotations

from typing import Any

import zellige.language as T
from zellige.errors import ShapeError, UnsupportedError
from zellige.ir.ops import WARP

_ROWS = 16
_WORD_BITS = 32


class TensorCoreIntrinEmitter:
    """Each of `block_row_warps` by `block_col_warps` warps sums `warp_row_tiles` by `warp_col_tiles`."""

    def __init__(
        self,
        a_dtype: str = "float16",
        b_dtype: str = "float16",
        accum_dtype: str = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool | None = False,
    ) -> None:
        bits = T.dtype(a_dtype).bits
        if bits not in (8, 16, 32) or T.dtype(b_dtype).bits != bits or num_elems_per_byte != 1:
            raise UnsupportedError(f"the emitter cannot multiply {a_dtype} by {b_dtype}", hint="use T.gemm")
        self._word = _WORD_BITS // bits
        self.micro_size_x, self.micro_size_k = _ROWS, 8 * self._word
        self.micro_size_y = 16 if warp_col_tiles % 16 == 0 else 8
        if warp_row_tiles % _ROWS or warp_col_tiles % 8 or chunk % self.micro_size_k:
            raise ShapeError(
                f"a warp's tile of {warp_row_tiles}x{warp_col_tiles}x{chunk} "
                f"is no multiple of {_ROWS}x8x{self.micro_size_k}"
            )
        self.a_dtype, self.b_dtype, self.accum_dtype = a_dtype, b_dtype, accum_dtype
        self.a_transposed, self.b_transposed, self.is_m_first = a_transposed, b_transposed, is_m_first
        self.block_row_warps, self.block_col_warps = block_row_warps, block_col_warps
        self.warp_row_tiles, self.warp_col_tiles, self.chunk = warp_row_tiles, warp_col_tiles, chunk
        self.warp_rows, self.warp_cols = warp_row_tiles // _ROWS, warp_col_tiles // self.micro_size_y
        self.local_size_a = _ROWS * self.micro_size_k // WARP
        self.local_size_b = self.micro_size_y * self.micro_size_k // WARP
        self.local_size_out = _ROWS * self.micro_size_y // WARP
        self.threads = WARP * block_row_warps * block_col_warps * reduce_k

    def _corner(self) -> tuple[Any, Any]:
        """The first row and column of this warp's share."""
        warp, rows, columns = T.get_thread_binding() // WARP, self.block_row_warps, self.block_col_warps
        row, column = (warp // columns, warp) if self.is_m_first else (warp, warp // rows)
        return row % rows * self.warp_row_tiles, column % columns * self.warp_col_tiles

    def _depth(self, ki: Any, rk: Any, half: Any, element: Any) -> Any:
        """Where along K an element of one of this thread's two words lies."""
        within = (4 * half + T.get_thread_binding() % 4) * self._word + element
        return rk * self.chunk + ki * self.micro_size_k + within

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Load this warp's rows of A at step `ki` along K."""
        first = self._corner()[0] + T.get_thread_binding() % WARP // 4
        for slot in T.unroll(self.warp_rows * self.local_size_a):
            tile, half, lower, element = T.index_to_coordinates(slot, (self.warp_rows, 2, 2, self._word))
            row, k = first + _ROWS * tile + 8 * lower, self._depth(ki, rk, half, element)
            A_local_buf[slot] = A_shared_buf[(k, row) if self.a_transposed else (row, k)]

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Load this warp's columns of B at step `ki` along K."""
        first = self._corner()[1] + T.get_thread_binding() % WARP // 4
        for slot in T.unroll(self.warp_cols * self.local_size_b):
            tile, half, element = T.index_to_coordinates(slot, (self.warp_col_tiles // 8, 2, self._word))
            column, k = first + 8 * tile, self._depth(ki, rk, half, element)
            B_local_buf[slot] = B_shared_buf[(column, k) if self.b_transposed else (k, column)]

    def _sum_at(self, slot: Any) -> list[Any]:
        """For one of a thread's sums: its tile of 16 rows and of 8 columns, and its place among 2 by 2."""
        return T.index_to_coordinates(slot, (self.warp_rows, self.warp_col_tiles // 8, 2, 2))

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any) -> None:
        """Add the product of the loaded operands to the sums."""
        if any(buffer.scope() != "local" for buffer in (A_local_buf, B_local_buf, C_local_buf)):
            raise UnsupportedError("the emitter works on buffers from T.alloc_local", hint="use T.gemm")
        wide = T.float32 if T.dtype(self.accum_dtype).is_float else T.int32
        rows, columns = self.warp_row_tiles // 8, self.warp_col_tiles // 4
        left, right = T.alloc_local(rows, wide), T.alloc_local(columns, wide)
        sums = C_local_buf if C_local_buf.dtype == wide else T.alloc_local(rows * columns, wide)
        if sums is not C_local_buf:
            T.copy(C_local_buf[: rows * columns], sums)
        lane, word = T.get_thread_binding() % WARP, self._word
        for holder in T.serial(4):
            for step in T.unroll(2 * word):
                half, element = step // word, step % word
                for i in T.unroll(rows):
                    own = A_local_buf[(i // 2 * 4 + 2 * half + i % 2) * word + element]
                    left[i] = T.shfl_sync(wide(own), lane // 4 * 4 + holder)
                for j in T.unroll(columns):
                    own = B_local_buf[(j // 2 * 2 + half) * word + element]
                    right[j] = T.shfl_sync(wide(own), (lane % 4 * 2 + j % 2) * 4 + holder)
                for slot in T.unroll(rows * columns):
                    row_tile, column_tile, lower, odd = self._sum_at(slot)
                    sums[slot] += left[2 * row_tile + lower] * right[2 * column_tile + odd]
        if sums is not C_local_buf:
            T.copy(sums, C_local_buf[: rows * columns])

    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Store the sums in a matrix, or a matrix of tiles. `pid_m` and `pid_n` place the block's share."""
        (top, side), lane = self._corner(), T.get_thread_binding() % WARP
        if pid_m is not None and pid_n is not None:
            top += pid_m * self.block_row_warps * self.warp_row_tiles
            side += pid_n * self.block_col_warps * self.warp_col_tiles
        width = self.micro_size_y
        for slot in T.unroll(self.warp_rows * self.warp_cols * self.local_size_out):
            row_tile, column_tile, lower, odd = self._sum_at(slot)
            row = top + _ROWS * row_tile + 8 * lower + lane // 4
            column = side + 8 * column_tile + lane % 4 * 2 + odd
            tiled = row // _ROWS, column // width, row % _ROWS, column % width
            C_buf[tiled if len(C_buf.shape) == 4 else (row, column)] = C_local_buf[slot]
