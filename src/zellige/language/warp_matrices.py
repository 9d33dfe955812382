"""Matrix instructions that a program drives by hand: each warp's `ldmatrix` and `mma.sync`."""

from typing import Any

from zellige import dtypes
from zellige.dtypes import DType
from zellige.errors import DTypeError, ProgramError, ShapeError, UnsupportedError
from zellige.ir import Region, arith, build, walk
from zellige.ir.ops import WARP
from zellige.ir.synchronisation import TENSOR_CORE_FAMILIES
from zellige.language import arrays, boxes, threads, tracer, values
from zellige.language.arrays import Array, Tile
from zellige.language.foreign import Place
from zellige.language.values import Integer

_WORD_BITS = 32
_SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "tf32": "float32"}
_SHORT_NAMES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def _in_whole_warps(what: str) -> tracer.Tracer:
    now, count = tracer.in_kernel(what), tracer.open_launch(what).thread.hi + 1
    if now.in_parallel:
        raise ProgramError(f"{what} is a warp's work, so it cannot be in T.Parallel", hint="use T.serial")
    if count % WARP:
        raise ProgramError(f"{what} needs whole warps of {WARP} threads, but the block has {count}")
    return now


def _address(what: str, place: Place | Tile, scope: str) -> Region:
    box = boxes.box_of(place.tile if isinstance(place, Place) else place, f"an operand of {what}")
    if box.buffer.scope != scope:
        raise ProgramError(f"{what} needs a buffer from T.alloc_{scope}", notes=[arrays.describe(box.buffer)])
    return build.region(box.buffer, box.starts)


def _registers(what: str, place: Place | Tile, offset: Integer, count: int, dtype: DType) -> Region:
    """`count` elements of `dtype`, which start `offset` of the buffer's own elements after `place`."""
    start = _address(what, place, "local")
    buffer, size = start.buffer, start.buffer.size * start.dtype.bits // dtype.bits
    own = arith.add(walk.offset(start.origin), arrays.fixed(offset, "offset"))
    first_bit = arith.mul(own, start.dtype.bits)
    first = arith.floordiv(first_bit, dtype.bits)
    if first.hi < 0 or max(first.lo, 0) + count > size:
        message = f"{what} needs {count} elements of {dtype} from position {first} of {buffer.name}"
        raise ShapeError(message, notes=[arrays.describe(buffer)])
    is_aligned = build.compare("eq", arith.floormod(first_bit, _WORD_BITS), 0)
    tracer.current().emit_check(is_aligned, f"an operand of {what} starts inside a register of {buffer.name}")
    is_flat = (len(buffer.shape), buffer.dtype) == (1, dtype)
    flat = buffer if is_flat else arrays.alias(buffer, dtype, (arith.lift(size),)).buffer
    return build.region(flat, (first,), (count,))


def ptx_ldmatrix(trans: Any, num: int, src_access_ptr: Place, dst_access_ptr: Place) -> None:
    """The warp loads `num` matrices of 8 by 8 times 16 bits, each into one register of every lane.

    Lanes `8 * m` to `8 * m + 7` give the rows of matrix `m`, at multiples of 16 bytes in shared memory.
    Lane `4 * g + t` gets elements `2 * t` and `2 * t + 1` of row `g`, or with `trans` of column `g`.
    """
    what = "T.ptx_ldmatrix"
    now, count = _in_whole_warps(what), values.to_constant(num, f"the number of matrices of {what}")
    if count not in (1, 2, 4):
        raise ShapeError(f"{what} loads 1, 2 or 4 matrices, got {count}")
    row, dtype = _address(what, src_access_ptr, "shared"), _address(what, dst_access_ptr, "local").dtype
    # Other lanes' addresses are ignored, so they need not lie in the tile.
    is_inside = build.all_of(build.bounds_checks(row.buffer, row.starts))
    gives_row = build.compare("lt", values.to_index(threads.get_lane_idx()), 8 * count)
    is_kept = build.TRUE if is_inside == build.TRUE else gives_row
    row = build.region(row.buffer, [build.select(is_kept, start, arith.ZERO) for start in row.starts])
    dtype = dtype if 8 <= dtype.bits <= _WORD_BITS else dtypes.uint32
    registers = _registers(what, dst_access_ptr, 0, count * _WORD_BITS // dtype.bits, dtype)
    now.emit_call("load_matrices", registers, row, transpose=_flag(trans, f"the argument trans of {what}"))


def _flag(value: Any, what: str) -> bool:
    condition = values.to_condition(value)
    if condition not in (build.TRUE, build.FALSE):
        raise ProgramError(f"{what} must be known at compile time")
    return condition == build.TRUE


def multiply(
    what: str, operands: list[tuple[Array, Integer, Any]], depth: int, rows: int = 1, columns: int = 1
) -> None:
    """`rows` by `columns` instructions of K = `depth`. A, B and C each have an offset and a dtype."""
    now = _in_whole_warps(what)
    a, b, c = (dtypes.parse(_SHORT_NAMES.get(name, name)) for _, _, name in operands)
    factors = {dtypes.tfloat32 if dtype == dtypes.float32 else dtype for dtype in (a, b)}
    is_sum = c in ("float16", "bfloat16", "float32") if a.is_float else c == dtypes.int32
    if not is_sum or not any(factors.issubset(family) for family in TENSOR_CORE_FAMILIES):
        raise DTypeError(f"{what} cannot multiply {a} by {b} into {c}", hint="use T.gemm")
    if depth * a.bytes not in (16, 32):
        shapes = f"m16n8k{16 // a.bytes} or m16n8k{32 // a.bytes}"
        raise UnsupportedError(f"{what} multiplies {a} in the shape {shapes}", hint="use T.gemm")
    counts = rows * depth // 2, columns * depth // 4, rows * columns * 4
    left, right, sums = (
        _registers(what, place, offset, count, dtype)
        for (place, offset, _), count, dtype in zip(operands, counts, (a, b, c), strict=True)
    )
    now.emit_call("warp_gemm", sums, left, right, depth=depth)


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: Array,
    a_index: Integer,
    multiplicand_b: Array,
    b_index: Integer,
    accumulator: Array,
    c_index: Integer,
    saturate: Any = False,
) -> None:
    """One `mma.sync` of a `shape` such as "m16n8k16", on local buffers laid out as in the PTX manual."""
    if (A_layout, B_layout) != ("row", "col") or _flag(saturate, "the argument saturate of T.ptx_mma"):
        raise UnsupportedError('T.ptx_mma takes the layouts "row" and "col", and does not saturate')
    depth = shape.removeprefix("m16n8k")
    operands = (multiplicand_a, multiplicand_b, accumulator), (a_index, b_index, c_index)
    named = list(zip(*operands, (A_dtype, B_dtype, C_dtype), strict=True))
    multiply("T.ptx_mma", named, int(depth) if depth.isdigit() else 0)
