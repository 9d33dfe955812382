"""ldmatrix, stmatrix, cp.async and vector atomics, offered to the vectoriser."""

import math

from zellige import dtypes
from zellige.cuda.isa import WARP
from zellige.ir import Block, Call, Expr, Load, Region, Var, arith, blocks, build, walk
from zellige.layout.spread import digit_value
from zellige.simt.addresses import VECTOR_BITS, WORD_BITS
from zellige.simt.state import State

_MATRIX_ROWS = 8
_LANES_PER_ROW = 4
_MOST_MATRICES = 4


class CudaMoves:
    def __init__(self, s: State) -> None:
        self.s = s

    def asynchronous(self, shared: Region, source: Region, valid: Expr) -> Call | None:
        is_wide_enough = source.extents[0] * source.dtype.bits >= WORD_BITS
        return Call("cp_async", (shared, source, valid)) if is_wide_enough else None

    def atomic_add(self, target: Region, registers: Region) -> Call | None:
        is_float = target.dtype in (dtypes.float32, dtypes.float16, dtypes.bfloat16)
        is_supported = is_float and "vector_atomics" in self.s.target.features
        return Call("atomic_add_run", (target, registers)) if is_supported else None

    def by_warp(self, shared: Load, registers: Load, vector: Var, lane: Var, is_store: bool) -> Block | None:
        """Applies where each `vector` is one word a thread, and a warp's words form 8 rows of 16 bytes."""
        s, thread, lanes = self.s, self.s.kernel.thread, lane.hi + 1
        count = math.gcd(vector.hi + 1, _MOST_MATRICES)
        if lanes * shared.dtype.bits != WORD_BITS or count == 1 or (thread.hi + 1) % WARP:
            return None
        is_missing = is_store and "stmatrix" not in self.s.target.features
        if is_missing or (lanes > 1 and lane not in registers.vars):
            return None
        warp = arith.counter("warp", (thread.hi + 1) // WARP)
        group, member = arith.counter("group", _MATRIX_ROWS), arith.counter("member", _LANES_PER_ROW)
        digits = arith.combine(((warp, WARP), (group, _LANES_PER_ROW), (member, 1)))
        split = walk.substitution({thread: digits})
        offset = s.addresses.offset(shared.buffer, tuple(map(split, shared.indices)))

        # Lane l gives the address of row l % 8 of matrix l // 8.
        row = arith.floormod(thread, _MATRIX_ROWS)
        is_dense = lanes == 1 or arith.stride_along(offset, lane) == 1
        is_plain = is_dense and arith.stride_along(offset, member) == lanes
        if is_plain:
            along, across = {member: arith.ZERO, lane: arith.ZERO}, {group: row}
        elif lanes == 2 and arith.stride_along(offset, group) == 1:
            along = {group: arith.ZERO}
            across = {member: arith.floordiv(row, 2), lane: arith.floormod(row, 2)}
        else:
            return None
        row_start = walk.substitute(offset, along)
        if arith.known_factor(row_start) % (VECTOR_BITS // shared.dtype.bits):
            return None
        batch = arith.counter("batch", (vector.hi + 1) // count)
        matrix = arith.mul_add(batch, count, digit_value(thread, _MATRIX_ROWS, count))
        start = walk.substitute(row_start, {**across, warp: arith.floordiv(thread, WARP), vector: matrix})
        address = build.region(s.addresses.flat(shared.buffer), (start,))
        size = count * lanes
        words = build.region(s.addresses.flat(registers.buffer), (arith.mul(batch, size),), (size,))
        name, operands = ("stmatrix", (address, words)) if is_store else ("ldmatrix", (words, address))
        s.note(f"{shared.buffer.name} is {'written' if is_store else 'read'} by {name}", shared.buffer.span)
        return blocks.unrolled((batch,), (Call(name, operands, {"transpose": not is_plain}),))
