"""Copies between a global tensor and a whole shared tile by the tensor memory accelerator."""

import itertools
import math
from collections.abc import Iterator

from zellige import dtypes
from zellige.cuda.attempts import Lowering
from zellige.cuda.isa import TensorMap
from zellige.cuda.pipeline import im2col
from zellige.ir import Buffer, Const, Expr, Region, Var, addresses, arith, build
from zellige.ir.patches import Patches
from zellige.layout.swizzle import PATTERN_ROWS

ALIGN_BYTES = 16
SHARED_ALIGN_BYTES = 128
_MOST_AXES = 5
MOST_BOX_EXTENT = 256
_MOST_EXTENT = 2**31 - 1
_MOST_STRIDE_BYTES = 2**40
Place = tuple[Buffer, Expr]
"""A shared buffer, and an offset in it."""
Band = tuple[Expr, int]
"""Some of a tile's rows: the first, and their number."""


def why_not_tma(s: Lowering, far: Region, tile: Region, by_rows: bool = False) -> str | None:
    """The first obstacle to moving `tile` from or to the global region `far`."""
    tensor, shape, size = far.buffer, tile.tile_shape, far.dtype.bytes
    if far.dtype != tile.dtype and {far.dtype, tile.dtype} != {dtypes.float32, dtypes.tfloat32}:
        return f"it converts between {far.dtype} and {tile.dtype}"
    if tile != build.whole(tile.buffer) or len(shape) not in (1, 2) or tile.extents[-len(shape) :] != shape:
        return "it is no whole tile of one or two axes"
    is_indirect = tensor.root is addresses.ADDRESS_SPACE or tile.buffer.base
    if is_indirect or far.dtype.bits < 8 or len(tensor.shape) > _MOST_AXES:
        return f"it goes through a pointer, a tile's view, packed elements or more than {_MOST_AXES} axes"
    if far.extents[-1] == 1 or tensor.strides[-1] != arith.ONE or set(far.steps) != {1}:
        return f"its rows are not contiguous in {tensor.name}"
    anywhere = [arith.ZERO if extent.hi <= 1 else Var("any") for extent in tensor.shape[:-1]]
    if not s.assumptions.can_align(tensor, (*anywhere, far.starts[-1]), ALIGN_BYTES // size):
        return f"its rows may not start at multiples of {ALIGN_BYTES} bytes in {tensor.name}"
    strides = (stride.lo * size for stride in tensor.strides if isinstance(stride, Const))
    is_too_long = any(e.hi > _MOST_EXTENT and isinstance(e, Const | Var) for e in tensor.shape)
    if is_too_long or not all(0 < stride < _MOST_STRIDE_BYTES for stride in strides):
        return f"an extent or a stride of {tensor.name} is out of its range"
    rows, columns = _box(s, tile.buffer)
    box_bytes = (1 if by_rows else rows) * columns * size
    if columns > MOST_BOX_EXTENT or columns * size % ALIGN_BYTES or box_bytes % SHARED_ALIGN_BYTES:
        return f"the tile does not divide into boxes of a multiple of {SHARED_ALIGN_BYTES} bytes"
    return None


def _box(s: Lowering, tile: Buffer) -> tuple[int, int]:
    *outer, columns = tile.static_shape
    rows, swizzle = math.prod(outer[-1:]), s.addresses.swizzles.get(tile)
    unit = PATTERN_ROWS if swizzle else 1
    height = max(count for count in range(unit, MOST_BOX_EXTENT + 1, unit) if rows % count == 0)
    return height, swizzle.panel_elems(tile) if swizzle else columns


def boxes(
    s: Lowering, far: Region, tile: Buffer, at: Place, band: Band | None, patches: Patches | None = None
) -> Iterator[tuple[int, Region, tuple[Expr, ...]]]:
    """The map, the shared address and the tensor coordinates of each box of `tile`, which lies `at`."""
    swizzle, (buffer, start) = s.addresses.swizzles.get(tile), at
    s.assumptions.assume_aligned(far.buffer, ALIGN_BYTES // far.dtype.bytes)
    s.addresses.shared_alignments[buffer] = SHARED_ALIGN_BYTES
    (height, width), (rows, columns) = _box(s, tile), (1, *far.tile_shape)[-2:]
    first_row, rows = band or (arith.ZERO, rows)
    height = math.gcd(height, rows)
    sizes = iter((height, width)[-len(far.tile_shape) :])
    box = tuple(1 if extent == 1 else next(sizes) for extent in far.extents)
    tensor_map = TensorMap(far.buffer, box, swizzle.panel_bytes if swizzle else 0, patches)
    if tensor_map not in s.tensor_maps:
        s.tensor_maps.append(tensor_map)
    for column, row in itertools.product(range(0, columns, width), range(0, rows, height)):
        corner = (arith.add(first_row, row), arith.lift(column))[-len(far.tile_shape) :]
        inside = s.addresses.unpermuted_offset(tile, build.element_indices(build.whole(tile), corner))
        address = build.region(s.addresses.flat(buffer), (arith.add(start, inside),))
        place = build.element_indices(far, corner)
        place = im2col.first_patch(far.buffer, patches, place) if patches else place
        yield s.tensor_maps.index(tensor_map), address, place
