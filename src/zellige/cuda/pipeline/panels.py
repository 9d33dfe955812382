"""The order of a gemm's blocks that keeps the most of its operands in the L2 cache."""

from __future__ import annotations

import math
from dataclasses import replace

from zellige.ir import Block, Expr, Kernel, Let, Var, walk


def with_square_waves(kernel: Kernel, producer: Block, resident_blocks: int) -> Kernel:
    """Widen the swizzle's panels until blocks that run together load as much by rows as by columns."""
    if len(kernel.grid) < 2:
        return kernel
    values: dict[Var, Expr] = {}
    loads = {kernel.blocks[0]: 0, kernel.blocks[1]: 0}
    for stmt in walk.statements(producer):
        if isinstance(stmt, Let):
            values[stmt.var] = walk.substitute(stmt.value, values)
        elif walk.is_call(stmt, "copy"):
            used = frozenset[Var]().union(*(walk.substitute(e, values).vars for e in walk.exprs_of(stmt)))
            if len(axes := used.intersection(loads)) == 1:
                loads[next(iter(axes))] += stmt.region(0).buffer.size_bytes
    per_column, per_row = loads.values()
    if not per_column or not per_row:
        return kernel
    panel, order = kernel.hints.get("swizzle", (1, "row"))
    ratio = per_column / per_row if order == "row" else per_row / per_column
    square = 1 << max(int(math.log2(resident_blocks * ratio) / 2), 0)
    return replace(kernel, hints={**kernel.hints, "swizzle": (max(panel, square), order)})
