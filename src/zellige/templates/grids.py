"""A template is a grid and a body for one block. It opens no launch, so several can share one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import zellige.language as T
from zellige.language import tracer


class Grid(NamedTuple):
    """`body` traces one block, given its index along each of `extents`."""

    extents: tuple[Any, ...]
    threads: int
    body: Callable[..., None]


def unravel(flat: Any, extents: Sequence[Any]) -> tuple[Any, ...]:
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(flat % extent)
        flat = flat // extent
    return (flat, *reversed(indices)) if extents else ()


def launch(*grids: Grid, **hints: Any) -> None:
    """One kernel for each grid, in order. `hints` are those of `ir.Kernel`."""
    for grid in grids:
        with T.Kernel(*grid.extents, threads=grid.threads):
            tracer.open_launch("a grid").hints.update(hints)
            grid.body(*T.get_block_bindings())


def in_turn(first: Grid, second: Grid) -> Grid:
    """One grid whose blocks do the work of both. The second may use what its own block wrote."""

    def body(*block: Any) -> None:
        first.body(*block)
        second.body(*block)

    return first._replace(body=body)


def side_by_side(first: Grid, second: Grid) -> Grid:
    """One grid with the blocks of both. They run in no order, so neither may use what the other writes."""
    assert first.threads == second.threads, f"blocks of {first.threads} and of {second.threads} threads"
    seam = math.prod(first.extents)

    @T.macro
    def body(block: Any) -> None:
        # A launch's first axis varies fastest.
        if block < seam:
            first.body(*unravel(block, first.extents[::-1])[::-1])
        else:
            second.body(*unravel(block - seam, second.extents[::-1])[::-1])

    return Grid((seam + math.prod(second.extents),), first.threads, body)
