"""The order of a gemm's blocks that keeps the most of its operands in the L2 cache."""

import math
from dataclasses import replace

from zellige.cuda.pipeline.transfers import without_lets
from zellige.ir import Block, Kernel, walk


def with_square_waves(kernel: Kernel, producer: Block, resident_blocks: int) -> Kernel:
    """Widen the swizzle's panels until blocks that run together load as much by rows as by columns."""
    if len(kernel.grid) < 2:
        return kernel
    loads = {kernel.blocks[0]: 0, kernel.blocks[1]: 0}
    for copy in walk.calls(without_lets(producer), "copy"):
        if len(axes := walk.var_uses((copy,)).keys() & loads) == 1:
            loads[axes.pop()] += copy.region(0).buffer.size_bytes
    per_column, per_row = loads.values()
    if not per_column or not per_row:
        return kernel
    panel, order = kernel.hints.get("swizzle", (1, "row"))
    ratio = per_column / per_row if order == "row" else per_row / per_column
    square = 1 << max(int(math.log2(resident_blocks * ratio) / 2), 0)
    return replace(kernel, hints={**kernel.hints, "swizzle": (max(panel, square), order)})
