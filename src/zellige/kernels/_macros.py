"""Pieces of tile programs that several families use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import TOKENS, Form
from zellige.kernels._dispatch import empty
from zellige.kernels._tile_sizes import Tile
from zellige.language import tracer

Expression = Callable[..., Any]
"""Builds a value from indices."""

TOKEN_MASK: Any = Form((TOKENS,), T.bool)


def floats(*shape: Any) -> Any:
    return Form(shape, T.float32)


def halves(*shape: Any) -> Any:
    return Form(shape, T.bfloat16)


def strided(shape: Sequence[Any], dtype: Any, has_unit_stride: bool = True) -> Any:
    """The form of a tensor whose strides are free, but for the last if it `has_unit_stride`."""
    return Form(shape, dtype, (*[None for _ in shape[1:]], 1 if has_unit_stride else None))


def like(tensor: Any) -> Any:
    """A contiguous result with the shape and dtype of a tensor or a form."""
    new = calls.result("result", Form(tensor.shape, tensor.dtype))
    tracer.current().unnamed.add(new.buffer)
    return new


def flat(tensor: Any, dtype: Any) -> Any:
    """Declare a contiguous argument of any shape as a vector. None stays None."""
    vector = tensor and calls.derived(tensor.name, torch.Tensor.view, tensor, -1)
    return calls.declare(vector, Form((T.dynamic("n", "int64"),), dtype))


def shaped_like(tensor: Any, dtype: torch.dtype) -> Any:
    """A new tensor, as an argument."""
    calls.rank_of(tensor)
    return calls.derived("out", empty, tensor, calls.derived("", torch.Tensor.size, tensor), dtype)


def leading_axes(rank: int) -> tuple[Any, ...]:
    """Symbols for axes that together count the tokens."""
    return tuple(T.dynamic(f"axis{axis}", "int64") for axis in range(rank))


def by_token(buffer: Any, leading: Sequence[Any], *rest: int) -> Any:
    """A contiguous tensor with its `leading` axes merged."""
    return T.reshape(buffer, (math.prod(leading), *rest))


def sigmoid(x: Any) -> Any:
    return T.quick_div(1, 1 + T.exp(-x))


def total(terms: Sequence[Any]) -> Any:
    """The sum from left to right, with no zero in front."""
    return sum(terms[1:], terms[0])


@T.macro
def fill(fragment: Any, value: Expression) -> None:
    for i, j in T.Parallel(*fragment.shape):
        fragment[i, j] = value(i, j)


@T.macro
def for_each(tile: Tile, height: Any, visit: Callable[[Any, Any], None]) -> None:
    """A launch that calls `visit(row, col)` on each element of a matrix."""
    with T.Kernel(tile.count(height), threads=tile.threads) as block:
        row0, col0 = tile.origin(block)
        for i, j in T.Parallel(*tile.shape):
            visit(row0 + i, col0 + j)


@T.macro
def write_each(tile: Tile, matrix: Any, value: Expression) -> None:
    """A launch that sets each element to `value(row, col)`."""

    @T.macro
    def visit(row: Any, col: Any) -> None:
        matrix[row, col] = value(row, col)

    for_each(tile, matrix.shape[0], visit)


@T.macro
def zeros(*shape: int, allocate: Callable[..., Any] = T.alloc_fragment) -> Any:
    sums = allocate(shape, T.float32)
    T.clear(sums)
    return sums


@T.macro
def copy_of(fragment: Any) -> Any:
    copy = T.alloc_fragment(fragment.shape, fragment.dtype)
    T.copy(fragment, copy)
    return copy


@T.macro
def add_row_sums(sums: Any, cols: int, term: Expression) -> None:
    """`sums[i] +=` the sum of `term(i, j)` over `cols` values of `j`."""
    terms = T.alloc_fragment((sums.shape[0], cols), T.float32)
    fill(terms, term)
    T.reduce_sum(terms, sums, dim=1, clear=False)


@T.macro
def fold_rows(fragment: Any) -> Any:
    sums = T.alloc_fragment(fragment.shape[1:], T.float32)
    T.reduce_sum(fragment, sums, dim=0)
    return sums


@T.macro
def column_sums(tile: Tile, height: Any, term: Expression) -> Any:
    """A fragment of the sums of `term(row, j)` over `height` rows, in a fixed order.

    `term` must be zero past the last row, as a load is.
    """
    # One iteration adds several rows, so that a thread has many loads in flight and few accumulators.
    rows = math.gcd(tile.rows, max(4 * tile.threads // tile.cols, 1))
    sums, offsets = zeros(rows, tile.cols), list(range(0, tile.rows, rows))
    for step in T.serial(tile.down(height)):
        for i, j in T.Parallel(rows, tile.cols):
            sums[i, j] += total([term(step * tile.rows + offset + i, j) for offset in offsets])
    return fold_rows(sums)


@T.macro
def sum_along_row(tile: Tile, count: int, visit: Callable[[Any], list[Any]]) -> Any:
    """Call `visit(col)` on each column, and return a fragment with the sum of each of its results."""
    sums = [zeros(tile.rows, 1) for _ in range(count)]
    for chunk in T.serial(tile.chunks):
        terms = [T.alloc_fragment(tile.shape, T.float32) for _ in sums]
        for lane, j in T.Parallel(*tile.shape):
            for fragment, term in zip(terms, visit((chunk * tile.rows + lane) * tile.cols + j), strict=True):
                fragment[lane, j] = term
        for fragment, lanes in zip(terms, sums, strict=True):
            T.reduce_sum(fragment, lanes, dim=1, clear=False)
    together = T.alloc_shared((tile.rows, count), T.float32)
    for k, lanes in enumerate(sums):
        T.copy(lanes, together[:, k : k + 1])
    return fold_rows(together)


class PartialSums:
    """One worker's sums down the columns of the rows that it visits, which end in `partial[*at, :]`.

    The worker adds to the tile `terms`, and calls `end_chunk` after each chunk of columns.
    Rows of one chunk are summed there until `finish`; longer ones are summed in `partial`.
    """

    def __init__(self, tile: Tile, partial: Any, *at: Any, in_shared: bool = False) -> None:
        self.tile, self.partial, self.at = tile, partial, at
        self.terms = zeros(*tile.shape, allocate=T.alloc_shared if in_shared else T.alloc_fragment)
        if tile.chunks > 1:
            for chunk in T.serial(tile.chunks):
                for j in T.Parallel(tile.cols):
                    partial[*at, chunk * tile.cols + j] = 0

    @T.macro
    def end_chunk(self, col0: Any) -> None:
        if self.tile.chunks > 1:
            sums = fold_rows(self.terms)
            for j in T.Parallel(*sums.shape):
                self.partial[*self.at, col0 + j] = sums[j] + self.partial[*self.at, col0 + j]
            T.clear(self.terms)

    @T.macro
    def finish(self) -> None:
        if self.tile.chunks == 1:
            sums = fold_rows(self.terms)
            for j in T.Parallel(*sums.shape):
                self.partial[*self.at, j] = sums[j]


@T.macro
def scramble(word: Any, multiplier: int = 0x846CA68B) -> Any:
    """Hash a uint32. Another odd `multiplier` gives other random bits for the same word."""
    first = (word ^ (word >> 23)) * T.uint32(0x7FEB352D)
    second = (first ^ (first >> 16)) * T.uint32(multiplier)
    return second ^ (second >> 11)
