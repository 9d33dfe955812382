"""A shared tile with one copy for each stage of a pipeline."""

from dataclasses import replace

from zellige.ir import Block, Buffer, Call, Expr, Load, Region, build, walk
from zellige.simt.addresses import Addresses


def staged(tile: Buffer, stages: int, addresses: Addresses) -> Buffer:
    buffer = build.buffer(tile.name, tile.dtype, (stages, *tile.shape), "shared", span=tile.span)
    if tile in addresses.swizzles:
        addresses.swizzles[buffer] = addresses.swizzles[tile]
    addresses.stages[tile] = stages
    return buffer


def in_stage(block: Block, copies: dict[Buffer, Buffer], stage: Expr) -> Block:
    """`block`, using that stage's copy of each tile."""

    def move_element(element: Load) -> Load | None:
        return Load(copies[element.buffer], (stage, *element.indices)) if element.buffer in copies else None

    def move_region(box: Region) -> Region:
        if box.buffer not in copies:
            return box
        return Region(copies[box.buffer], (stage, *box.starts), (1, *box.extents), (1, *box.steps))

    def move_regions(call: Call) -> Block:
        if call.op == "reduce" and call.region(1).buffer in copies and call.attrs["axis"] >= 0:
            call = replace(call, attrs={**call.attrs, "axis": call.attrs["axis"] + 1})
        return (walk.map_regions(call, move_region),)

    return walk.redirect(walk.rewrite_statements(block, walk.only(Call, move_regions)), move_element)
