"""Quantised weights, a word at a time: wide loads of scattered fields, and arithmetic on pairs of halves."""

import itertools
from collections.abc import Callable

from zellige import dtypes, ir
from zellige.ir import arith, blocks, build, walk
from zellige.passes.narrow_floats import as_fma, op
from zellige.simt.addresses import VECTOR_BITS, WORD_BITS, register_array
from zellige.simt.runs import Split


def load_enclosing(shared: ir.Load, cell: ir.Load, vector: ir.Var, split: Split) -> ir.Block:
    """Fill `cell` from whole vectors around the elements, if each replaces at least four loads."""
    tile, bits, addresses = shared.buffer, shared.dtype.bits, split.addresses
    elems, field = VECTOR_BITS // bits, dtypes.unsigned(bits * split.width)
    start = addresses.offset(tile, split.first(shared))
    pairs = itertools.product(range(vector.hi + 1), range(split.part.hi + 1))
    steps = [walk.substitution({vector: arith.lift(n), split.part: arith.lift(part)}) for n, part in pairs]
    offsets = [step(start) for step in steps]
    vectors = list(dict.fromkeys(arith.floordiv(offset, elems) for offset in offsets))
    has_whole_vectors = 8 <= bits <= WORD_BITS and tile.root.size_bytes * 8 % VECTOR_BITS == 0
    if 4 * len(vectors) > len(set(offsets)) or not has_whole_vectors or start.buffers:
        return ()
    held = addresses.flat(register_array(tile.name, tile.dtype, len(vectors) * elems))
    memory = addresses.flat(tile)
    alone = ir.Load(cell.buffer, split.first(cell))
    target = split.as_word(cell, field) if split.width > 1 else alone
    body: list[ir.Stmt] = []
    for number, first in enumerate(vectors):
        near = build.region(held, (number * elems,), (elems,))
        body.append(ir.Call("move", (near, build.region(memory, (arith.mul(first, elems),), (elems,)))))
    for step, offset in zip(steps, offsets, strict=True):
        place = arith.add(vectors.index(arith.floordiv(offset, elems)) * elems, arith.floormod(offset, elems))
        bit = arith.mul(place, bits)
        # Registers have no addresses, but the place within one may differ between threads.
        if (which := arith.floordiv(bit, WORD_BITS)).vars:
            return ()
        word = build.load(addresses.flat(held, dtypes.uint32), which)
        value = build.cast(op("shr", word, build.cast(arith.floormod(bit, WORD_BITS), word.dtype)), field)
        body.append(walk.map_exprs(blocks.assign(target, build.reinterpret(value, target.dtype)), step))
    return tuple(body)


def in_pairs(value: ir.Expr, split: Split, as_pair: Callable[[ir.Expr], ir.Expr | None]) -> ir.Expr | None:
    """The word of two neighbouring 16-bit floats, by one instruction for each operation on both."""
    dtype = value.dtype

    def operand(expr: ir.Expr | float) -> ir.Expr:
        expr = expr if isinstance(expr, ir.Expr) else build.const(expr, dtype)
        halves = (build.reinterpret(split.at(element)(expr), dtypes.uint16) for element in range(2))
        return (as_pair(expr) if split.lane in expr.vars else None) or _joined(*halves)

    def fma(*words: ir.Expr) -> ir.Expr:
        return ir.Op("fma_pairs", words, dtypes.uint32, attr=str(dtype))

    # A small integer in the low bits of this power of two is added to it, with no conversion.
    base = 1 << dtype.mantissa_bits
    code, offset = _small_integer(value) or (None, 0)
    if code and build.round_float(offset - base, dtype) == offset - base:
        codes = _joined(split.at(0)(code), split.at(1)(code))
        return fma(op("bit_or", codes, operand(base)), operand(1), operand(offset - base))
    if isinstance(value, ir.Op) and value.op in ("add", "sub", "mul"):
        return fma(*map(operand, as_fma(value.op, *value.args)))
    if isinstance(value, ir.Op) and value.op in ("min", "max"):
        return ir.Op(f"{value.op}_pairs", tuple(map(operand, value.args)), dtypes.uint32, attr=str(dtype))
    is_abs = isinstance(value, ir.Op) and value.op == "abs"
    return op("bit_and", operand(value.args[0]), 0x7FFF7FFF) if is_abs else None


def _joined(low: ir.Expr, high: ir.Expr) -> ir.Expr:
    """Two values of 16 bits in a word. Fields of one number need one mask, and at most one move apart."""
    (source, first, mask), (other, second, same) = _field(low), _field(high)
    gap = arith.sub(second, first)
    reach = WORD_BITS if gap.lo == 16 else 8
    if (source, mask) == (other, same) and gap.lo == gap.hi > 0 and 0 < mask << second.hi < 1 << reach:
        number = build.cast(source, dtypes.uint32)
        spread = number if gap.lo == 16 else op("mul", op("bit_and", number, 0xFF), 1 | 1 << 16 - gap.lo)
        return op("bit_and", op("shr", spread, build.cast(first, dtypes.uint32)), mask * 0x10001)
    return op("bit_or", build.cast(low, dtypes.uint32), op("shl", build.cast(high, dtypes.uint32), 16))


def _field(code: ir.Expr) -> tuple[ir.Expr, ir.Expr, int]:
    """`(number, shift, mask)`, for `number >> shift & mask`."""
    match code:
        case ir.Op("bit_and", (ir.Op("shr", (number, by)), ir.Const(mask))) if 0 <= by.lo <= by.hi < 32:
            return number, build.cast(by, dtypes.index), mask
    return code, arith.ZERO, -1


def _plus_constant(value: ir.Expr) -> tuple[ir.Expr, int]:
    match value:
        case ir.Op("add" | "sub" as name, (rest, ir.Const(term))) if float(term).is_integer():
            return rest, int(term if name == "add" else -term)
    return value, 0


def _small_integer(value: ir.Expr) -> tuple[ir.Expr, int] | None:
    """`(code, offset)` if the float is their sum, rounded once, and the code fits its mantissa."""
    converted, after = _plus_constant(value)
    if not (isinstance(converted, ir.Op) and converted.op == "cast" and converted.args[0].dtype.is_integer):
        return None
    code, before = _plus_constant(converted.args[0])
    low, high, limit = code.lo + before, code.hi + before, 1 << value.dtype.mantissa_bits
    if low < max(code.dtype.lowest, -limit) or high > min(code.dtype.highest, limit, low + limit - 1):
        return None
    if code.lo:
        return op("sub", build.cast(code, dtypes.int32), code.lo), low + after
    return code, low + after
