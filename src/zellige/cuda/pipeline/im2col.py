"""The loop of `T.im2col` as a copy in TMA's im2col mode, which walks from pixel to pixel by itself."""

import math

from zellige import ir
from zellige.ir import arith, build, walk
from zellige.ir.patches import Patches
from zellige.layout.swizzle import BANK_ROW_BYTES, PATTERN_ROWS

_LONGEST_STRIDE, _FARTHEST_CORNER = 8, 127


def as_patches(loop: ir.Stmt) -> ir.Call | None:
    """A "copy" with attrs["patches"], whose source has a pixel on its first axis and a tap on its last."""
    match loop:
        case ir.Parallel((i, j), _, (ir.Let(pixel, row), ir.Let(tap, column), ir.Store(tile, at, source))):
            if not row.dtype == column.dtype == i.dtype:
                return None
        case _:
            return None
    starts = arith.sub(row, i), arith.ZERO, arith.ZERO, arith.sub(column, j)
    is_matrix = at == (i, j) and all(start.vars.isdisjoint(at) and start.lo >= 0 for start in starts)
    if not (is_matrix and isinstance(source, ir.Load) and (patches := _guess(source, pixel, tap))):
        return None
    (rows, width), channels = tile.static_shape, source.buffer.shape[3].lo
    # No box may straddle two taps, or lie past the last.
    together = math.gcd(channels, width, arith.known_factor(starts[3]))
    is_in_one_tap = together == width or together * tile.dtype.bytes % BANK_ROW_BYTES == 0
    fits = patches.stride <= _LONGEST_STRIDE and max(map(abs, patches.corners)) <= _FARTHEST_CORNER
    if not (is_in_one_tap and fits and column.hi < patches.kernel**2 * channels and rows % PATTERN_ROWS == 0):
        return None
    matrix = build.region(source.buffer, starts, (rows, 1, 1, width))
    return ir.Call("copy", (build.whole(tile), matrix), {"patches": patches}, span=loop.span)


def _guess(element: ir.Load, pixel: ir.Var, tap: ir.Var) -> Patches | None:
    """The patches that have this element. A few of its columns in the image tell their only candidate."""
    shape = element.buffer.shape
    if len(shape) != 4 or not all(isinstance(size, ir.Const) for size in shape[1:]):
        return None

    def x(at_pixel: int, at_tap: int) -> int:
        values = {pixel: arith.lift(at_pixel), tap: arith.mul(shape[3], at_tap)}
        return walk.substitute(element.indices[2], values).lo

    kernel = next((count for count in range(1, _FARTHEST_CORNER) if x(0, count) == x(0, 0)), 1)
    guess = Patches(kernel, max(x(1, 0) - x(0, 0), 1), max(x(0, 1) - x(0, 0), 0), -x(0, 0))
    return guess if guess.indices(shape, pixel, tap) == element.indices else None


def first_patch(image: ir.Buffer, patches: Patches, place: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
    """The corner of the first pixel's window, the channel, and the tap's row and column within the window."""
    _, *offsets, channel = patches._replace(pad=0).indices(image.shape, arith.ZERO, place[3])
    return *patches.indices(image.shape, place[0], arith.ZERO)[:3], channel, *offsets
