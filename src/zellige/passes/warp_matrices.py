"""The fallback for a warp's matrix instructions: shuffles and multiply-adds.

In every operand, lane `4 * g + t` holds the t-th 32 bits of row `g` of each matrix of 8 rows by 16 bytes.
"""

from collections.abc import Callable
from dataclasses import replace

from zellige import dtypes
from zellige.dtypes import DType
from zellige.ir import Block, Buffer, Call, Expr, Kernel, Load, Region, Stmt, Var, arith, build, walk
from zellige.ir.blocks import assign, serial, unrolled
from zellige.ir.ops import WARP
from zellige.passes.uniformity import Uniformity

_TFLOAT32_BITS = build.const(0xFFFFE000, dtypes.uint32)


def element(run: Region, position: Expr) -> Load:
    return build.load(run.buffer, arith.add(run.starts[0], position))


def tile_counts(call: Call) -> tuple[int, int]:
    """How many tiles of 16 rows and of 8 columns a "warp_gemm" has."""
    depth = call.attrs["depth"]
    return call.region(1).extents[0] * 2 // depth, call.region(2).extents[0] * 4 // depth


def in_dtype(sums: Region, dtype: DType) -> tuple[Block, Region, Block]:
    """A copy of `sums` as `dtype` if they have another, between what fills it and what stores it back."""
    if sums.dtype == dtype:
        return (), sums, ()
    slot = arith.counter("slot", sums.extents[0])
    wide = build.whole(build.buffer(sums.buffer.name, dtype, sums.extents, "local"))
    there, back = (
        unrolled((slot,), (assign(element(to, slot), build.cast(element(source, slot), to.dtype)),))
        for to, source in ((wide, sums), (sums, wide))
    )
    return there, wide, back


def _place(thread: Var) -> tuple[Expr, Expr]:
    return arith.floormod(arith.floordiv(thread, 4), 8), arith.floormod(thread, 4)


def _from_lane(value: Expr, lane: Expr) -> tuple[Stmt, Var]:
    got = Var("got", value.dtype)
    args = value, build.cast(lane, dtypes.int32), build.const(2**WARP - 1, dtypes.uint32)
    return Call("shuffle", args, {"mode": "idx", "width": WARP}, (got,)), got


def _in_halves(buffer: Buffer) -> Buffer:
    dtype = buffer.dtype if buffer.dtype.bits == 16 else dtypes.uint16
    flat = build.buffer(buffer.name, dtype, (buffer.size_bytes // 2,), buffer.scope, buffer)
    return buffer if (buffer.dtype, buffer.shape) == (dtype, flat.shape) else flat


def _load_matrices(call: Call, thread: Var, varies: Callable[[Expr], bool]) -> Block:
    registers, row, (group, member) = call.region(0), call.region(1), _place(thread)
    matrix = arith.counter("matrix", registers.extents[0] * registers.dtype.bytes // 4)
    side = arith.counter("e", 2)
    across, along = (group, arith.mul_add(member, 2, side))[:: -1 if call.attrs["transpose"] else 1]
    giver, own_bits = arith.mul_add(matrix, 8, across), arith.mul(walk.offset(row.origin), row.dtype.bits)
    steps: list[Stmt] = []
    if own_bits.buffers or any(map(varies, own_bits.vars - {thread})):
        shuffle, got = _from_lane(build.cast(own_bits, dtypes.int32), giver)
        steps, bits = [shuffle], build.cast(got, dtypes.index)
    else:
        bits = walk.substitute(own_bits, {thread: arith.mul_add(arith.floordiv(thread, WARP), WARP, giver)})
    if arith.known_factor(own_bits) % 128:
        message = f"a row of T.ptx_ldmatrix starts at no multiple of 16 bytes in {row.buffer.name}"
        is_aligned = build.compare("eq", arith.floormod(bits, 128), 0)
        steps.append(Call("assert", (is_aligned,), {"message": message}))
    first = arith.floordiv(arith.mul(registers.starts[0], registers.dtype.bits), 16)
    target = build.load(_in_halves(registers.buffer), arith.add(first, arith.mul_add(matrix, 2, side)))
    value = build.load(_in_halves(row.buffer), arith.add(arith.floordiv(bits, 16), along))
    return unrolled((matrix, side), (*steps, assign(target, build.reinterpret(value, target.dtype))))


def _warp_gemm(call: Call, thread: Var) -> Block:
    """At each step along K, a lane fetches its rows' and columns' factors from the lanes that hold them."""
    a, b, (rows, columns), (group, member) = call.region(1), call.region(2), tile_counts(call), _place(thread)
    wide, word = dtypes.float32 if a.dtype.is_float else dtypes.int32, 4 // a.dtype.bytes
    before, sums, after = in_dtype(call.region(0), wide)
    extents = {"holder": 4, "half": call.attrs["depth"] // (4 * word), "e": word, "lower": 2, "odd": 2}
    holder, half, within, lower, odd = (arith.counter(*item) for item in extents.items())
    row, column = arith.counter("m", rows), arith.counter("n", columns)
    left = build.load(build.buffer("left", wide, (rows, 2), "local"), row, lower)
    right = build.load(build.buffer("right", wide, (columns, 2), "local"), column, odd)

    def fetch(cell: Load, run: Region, register: Expr, holders: Expr) -> Block:
        value: Expr = element(run, arith.mul_add(register, word, within))
        if word == 1:
            cut = build.op("bit_and", build.reinterpret(value, dtypes.uint32), _TFLOAT32_BITS)
            value = build.reinterpret(cut, wide)
        shuffle, got = _from_lane(build.cast(value, wide), arith.mul_add(holders, 4, holder))
        return shuffle, assign(cell, got)

    left_register = arith.mul_add(arith.mul_add(row, half.hi + 1, half), 2, lower)
    right_register = arith.mul_add(column, half.hi + 1, half)
    total = element(sums, arith.combine(((row, 4 * columns), (column, 4), (lower, 2), (odd, 1))))
    add = assign(total, build.op("add", total, build.op("mul", left, right)))
    step = (
        *unrolled((row, lower), fetch(left, a, left_register, group)),
        *unrolled((column, odd), fetch(right, b, right_register, arith.mul_add(member, 2, odd))),
        *unrolled((row, column, lower, odd), (add,)),
    )
    return *before, *serial((holder,), unrolled((half, within), step)), *after


def at_line_of(call: Call, block: Block) -> Block:
    return walk.rewrite_statements(block, lambda stmt: (replace(stmt, span=call.span),))


def without_warp_matrices(kernel: Kernel) -> Kernel:
    thread, varies = kernel.thread, Uniformity(kernel).varies

    def rule(call: Call) -> Block:
        made = _warp_gemm(call, thread) if call.op == "warp_gemm" else _load_matrices(call, thread, varies)
        return at_line_of(call, made)

    return replace(kernel, body=walk.expand_calls(kernel.body, rule, "load_matrices", "warp_gemm"))
