"""A shared tile with one copy for each stage of a pipeline."""

from __future__ import annotations

from dataclasses import replace

from zellige.ir import Block, Buffer, Call, Expr, Load, Region, Stmt, Store, build, walk
from zellige.simt.addresses import Addresses


def staged(tile: Buffer, stages: int, addresses: Addresses) -> Buffer:
    buffer = build.buffer(tile.name, tile.dtype, (stages, *tile.shape), "shared", span=tile.span)
    if tile in addresses.swizzles:
        addresses.swizzles[buffer] = addresses.swizzles[tile]
    addresses.stages[tile] = stages
    return buffer


def in_stage(block: Block, copies: dict[Buffer, Buffer], stage: Expr) -> Block:
    """`block`, using that stage's copy of each tile."""

    def move_load(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.buffer in copies:
            return Load(copies[expr.buffer], (stage, *expr.indices))
        return None

    def move_region(box: Region) -> Region:
        if box.buffer not in copies:
            return box
        return Region(copies[box.buffer], (stage, *box.starts), (1, *box.extents), (1, *box.steps))

    on_loads = walk.rewriter(move_load, skip=lambda expr: expr.buffers.isdisjoint(copies))

    def rule(original: Stmt) -> Block | None:
        if all(access.buffer not in copies for access in walk.own_accesses(original)):
            return None
        stmt = walk.map_exprs(original, on_loads)
        if isinstance(stmt, Store) and stmt.buffer in copies:
            stmt = replace(stmt, buffer=copies[stmt.buffer], indices=(stage, *stmt.indices))
        elif isinstance(stmt, Call):
            if stmt.op == "reduce" and stmt.region(1).buffer in copies and stmt.attrs["axis"] >= 0:
                stmt = replace(stmt, attrs={**stmt.attrs, "axis": stmt.attrs["axis"] + 1})
            stmt = walk.map_regions(stmt, move_region)
        return (stmt,)

    return walk.rewrite_statements(block, rule)
