"""The three matrices of a "gemm" call."""

from dataclasses import dataclass
from typing import TypeGuard

from zellige.dtypes import DType
from zellige.ir import Buffer, Call, Load, Region, Stmt, arith, build, walk
from zellige.ir.arith import Index


@dataclass(frozen=True)
class Matrix:
    """The last two axes of a region. An operand's rows run over M or N and its columns over K."""

    region: Region
    is_transposed: bool = False

    @property
    def buffer(self) -> Buffer:
        return self.region.buffer

    @property
    def dtype(self) -> DType:
        return self.region.dtype

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.region.extents[-2:]
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def is_whole_fragment(self) -> bool:
        buffer = self.buffer
        is_plain = buffer.scope == "fragment" and buffer.base is None and len(buffer.shape) == 2
        return is_plain and not self.is_transposed and self.region == build.whole(buffer)

    def at(self, row: Index, column: Index) -> Load:
        box = self.region
        stored = (column, row) if self.is_transposed else (row, column)
        last = map(arith.mul_add, stored, box.steps[-2:], box.starts[-2:])
        return Load(box.buffer, (*box.starts[:-2], *last))


def matrices(call: Call) -> tuple[Matrix, Matrix, Matrix]:
    """C as (M, N), A as (M, K) and B as (N, K)."""
    (c, a, b), given = map(call.region, range(3)), call.attrs.get
    return Matrix(c), Matrix(a, bool(given("transpose_a"))), Matrix(b, not given("transpose_b"))


def is_gemm(stmt: Stmt) -> TypeGuard[Call]:
    return walk.is_call(stmt, "gemm", "sparse_gemm")


def sparsity(call: Call) -> int:
    """How many of B's elements along K there are for each of A's."""
    return 2 if call.op == "sparse_gemm" else 1
