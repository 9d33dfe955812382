"""From the user's grid to the hardware's, whose y and z axes are short."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from zellige.ir import Block, Expr, For, If, Jump, Kernel, Let, Var, arith, build, walk
from zellige.ir.synchronisation import Cluster
from zellige.passes.panels import in_panels
from zellige.simt.state import State

MOST_BLOCKS_X = 2**31 - 1
MOST_BLOCKS_YZ = 65535


@dataclass(frozen=True)
class GridMap:
    """How blocks are numbered.

    "direct" keeps the axes. "folded" lets a long y spill into z. "flat" numbers every block along x;
    with `workers`, at most that many blocks are launched and each runs several of the user's.
    A cluster's blocks are neighbours along x. Where one block runs them all, `merged` has its extents.
    """

    kind: Literal["direct", "folded", "flat"]
    workers: int = 0
    merged: Sequence[int] = ()

    def hardware_extents(self, x: int, y: int, z: int) -> tuple[int, int, int]:
        if self.merged:
            x, y, z = map(operator.floordiv, (x, y, z), (*self.merged, 1, 1))
        if self.kind == "flat":
            return min(x * y * z, self.workers) if self.workers else x * y * z, 1, 1
        if self.kind == "folded":
            return x, min(y, MOST_BLOCKS_YZ), -(-y // MOST_BLOCKS_YZ)
        return x, y, z


def choose_grid(s: State) -> None:
    grid, s.blocks = s.kernel.grid, hardware_blocks()
    if s.workers or s.kernel.cluster or ("swizzle" in s.kernel.hints and len(grid) > 1):
        s.grid = GridMap("flat", s.workers)
    else:
        fits = all(extent.hi <= MOST_BLOCKS_YZ for extent in grid[1:])
        s.grid = GridMap("direct" if fits else "folded" if len(grid) == 2 else "flat")


def hardware_blocks() -> tuple[Var, ...]:
    return tuple(arith.counter(f"block_{a}", MOST_BLOCKS_X if a == "x" else MOST_BLOCKS_YZ) for a in "xyz")


def _coordinates(kernel: Kernel, position: Expr) -> tuple[Expr, ...]:
    if kernel.cluster:
        cluster = Cluster(kernel.blocks, kernel.cluster)
        clusters = replace(kernel, grid=tuple(map(arith.floordiv, kernel.grid, kernel.cluster)), cluster=())
        which = _coordinates(clusters, arith.floordiv(position, cluster.size))
        return tuple(cluster.block_at(which, arith.floormod(position, cluster.size)).values())
    # Empty grids are never launched.
    extents = [arith.maximum(extent, 1) for extent in kernel.grid]
    if "swizzle" not in kernel.hints or len(extents) == 1:
        return arith.unravel(position, extents[::-1])[::-1]
    panel, order = kernel.hints["swizzle"]
    z, in_plane = arith.unravel(position, (1, arith.mul(extents[0], extents[1])))
    if order == "row":
        x, y = in_panels(in_plane, extents[0], extents[1], panel)
    else:
        y, x = in_panels(in_plane, extents[1], extents[0], panel)
    return (x, y, z)[: len(extents)]


def bind_blocks(s: State, body: Block) -> Block:
    """`body`, run for each of the user's blocks that this hardware block stands for."""
    kernel, grid, (x, y, z) = s.kernel, s.grid, s.blocks

    def bound(values: tuple[Expr, ...]) -> Block:
        return (*(Let(var, value) for var, value in zip(kernel.blocks, values, strict=False)), *body)

    if grid.kind == "direct":
        return bound(s.blocks)
    if grid.kind == "folded":
        row = arith.add(y, arith.mul(z, MOST_BLOCKS_YZ))
        return (If(build.compare("le", kernel.grid[1], row), (Jump("exit"),)), *bound((x, row)))
    if not grid.workers:
        return bound(_coordinates(kernel, x))

    # Workers take blocks forwards and backwards by turns, which evens out work that grows along the grid.
    total = arith.minimum(arith.product(kernel.grid), MOST_BLOCKS_X)
    worker, position = arith.counter("worker", grid.workers), arith.counter("position", total)
    turn = arith.counter("turn", turns := arith.ceildiv(total, grid.workers))
    forwards = build.compare("eq", arith.floormod(turn, 2), 0)
    size = math.prod(kernel.cluster)  # A block keeps its rank.
    opposite = arith.add(arith.sub(grid.workers - size, worker), arith.mul(arith.floormod(worker, size), 2))
    seat = build.select(forwards, worker, opposite)
    place = arith.mul_add(turn, grid.workers, seat)
    one_block = (Let(position, place), *bound(_coordinates(kernel, position)))
    each_turn = For(turn, turns, (If(build.compare("lt", place, total), one_block),))
    return walk.remove_dead_lets((Let(worker, x), each_turn))
