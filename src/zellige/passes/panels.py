"""An order of blocks in which those that run near each other share their operands."""

from zellige.ir import Expr, arith


def in_panels(position: Expr, along: Expr, across: Expr, panel: Expr | int) -> tuple[Expr, Expr]:
    """The coordinates, along and across, of a position on a plane that is walked in strips `panel` wide."""
    strip_size = arith.mul(along, panel)
    first = arith.mul(arith.floordiv(position, strip_size), panel)
    inside = arith.floormod(position, strip_size)
    width = arith.lift(panel)
    if arith.floormod(across, panel) != arith.ZERO:  # The last strip may be narrower.
        width = arith.maximum(arith.minimum(arith.sub(across, first), panel), 1)
    return arith.floordiv(inside, width), arith.add(first, arith.floormod(inside, width))
