"""Sums that stay accurate at any length.

A float32 sum rounds each term to the last place of what it already holds, and past 2**24 equal terms it
stops growing. So a long sum is taken in short runs, which are added in float64.
"""

from collections.abc import Callable, Sequence
from typing import Any

import zellige.language as T


@T.macro
def sum_in_runs(sums: Sequence[Any], steps: Any, run: int, add: Callable[[Any, Any], None]) -> None:
    """Set the 2-D fragments `sums`, to which `add(first, count)` adds some steps. A `run` of 0 is all."""
    for partial in sums:
        T.clear(partial)
    if not run or sums[0].dtype != T.float32:
        add(0, steps)
    else:
        totals = [T.alloc_fragment(partial.shape, T.float64) for partial in sums]
        for total in totals:
            T.clear(total)
        for number in T.serial(T.ceildiv(steps, run)):
            add(number * run, T.min(run, steps - number * run))
            for total, partial in zip(totals, sums, strict=True):
                for i, j in T.Parallel(*total.shape):
                    total[i, j] += T.float64(partial[i, j])
                    partial[i, j] = 0
        for total, partial in zip(totals, sums, strict=True):
            T.copy(total, partial)
