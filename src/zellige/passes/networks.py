"""Scans and sorts as steps in which every element meets one other, for a backend that has neither.

The steps are `Parallel` loops, except in the scope "local", where each thread runs them by itself.
"""

from collections.abc import Sequence

from zellige import ir
from zellige.dtypes import index, int32
from zellige.ir import Block, Buffer, Call, Expr, Load, Region, Scope, Var, arith, blocks, build, folds
from zellige.passes.expand import nest

_Tiles = Sequence[Buffer | Region]


def sides(call: Call) -> tuple[list[Region], list[Region]]:
    """The results and the sources of a scan or a sort."""
    regions = [call.region(position) for position in range(len(call.args))]
    return regions[::2], regions[1::2]


def workspace(call: Call, scope: Scope, shape: Sequence[int]) -> list[Buffer]:
    """A buffer for each tile, in the dtype that the operation works in."""
    pairs = zip(sources := sides(call)[1], call.attrs.get("operands", sources), strict=False)
    return [build.buffer(src.buffer.name, like.dtype, shape, scope, span=call.span) for src, like in pairs]


def elements(tiles: _Tiles, at: Sequence[Expr]) -> list[Load]:
    return [
        build.load(t, *at) if isinstance(t, Buffer) else Load(t.buffer, build.element_indices(t, at))
        for t in tiles
    ]


def stores(call: Call, places: Sequence[Load], values: Sequence[Expr]) -> Block:
    pairs = zip(places, values, strict=True)
    return tuple(blocks.assign(place, build.cast(value, place.dtype), call.span) for place, value in pairs)


def loop(call: Call, scope: Scope, at: tuple[Var, ...], body: Block) -> Block:
    extents = tuple(arith.lift(var.hi + 1) for var in at)
    if scope == "local":
        return nest(at, extents, body, call, "vectorized")
    return (ir.Parallel(at, extents, body, span=call.span),)


def copy(call: Call, scope: Scope, shape: Sequence[int], dst: _Tiles, src: _Tiles) -> Block:
    at = blocks.counters(shape)
    return loop(call, scope, at, stores(call, elements(dst, at), elements(src, at)))


def expand(call: Call, scope: Scope = "shared") -> Block:
    return (_scan if call.op == "scan" else _sort)(call, scope)


def _scan(call: Call, scope: Scope) -> Block:
    """Doubles the reach of every element at each step."""
    (results, sources), axis, shape = sides(call), call.attrs["axis"], call.region(0).tile_shape
    old, new = (workspace(call, scope, shape) for _ in range(2))
    steps = copy(call, scope, shape, old, sources)
    for reach in (1 << power for power in range((shape[axis] - 1).bit_length())):
        at = blocks.counters(shape)
        other = arith.add(at[axis], reach if call.attrs["reverse"] else -reach)
        earlier = (*at[:axis], other, *at[axis + 1 :])
        exists = build.all_of(build.bounds_checks(old[0], earlier))
        joined = folds.scanned(call, elements(old, earlier), elements(old, at), exists)
        steps += loop(call, scope, at, stores(call, elements(new, at), joined))
        old, new = new, old
    return steps + copy(call, scope, shape, results, old)


def _sort(call: Call, scope: Scope) -> Block:
    """Each row becomes a matrix whose columns are as long as the result, rounded up to a power of two.

    A bitonic network sorts all the columns side by side. Then they meet in pairs, which keep their
    greater half, until one is left.
    """
    (results, sources), (*rows, length) = sides(call), call.region(1).extents
    height = 1 << (levels := (results[0].extents[-1] - 1).bit_length())
    columns = -(-length // height)
    old, new = (workspace(call, scope, (*rows, height, columns)) for _ in range(2))

    def compare(mask: arith.Index, width: int, offset: int = 0) -> Block:
        *row, i, j = at = blocks.counters(shape := (*rows, height, width))
        other = arith.floormod(arith.xor(i, mask), height)
        mine, theirs = elements(old, at), elements(old, (*row, other, arith.add(j, offset)))
        takes = folds.takes(mine, theirs, build.FALSE if offset else build.compare("lt", other, i))
        body = stores(call, elements(new, at), folds.chosen(takes, theirs, mine))
        return loop(call, scope, at, body) + copy(call, scope, shape, old, new)

    def merge(level: arith.Index, width: int, is_bitonic: bool) -> Block:
        """Sorts runs of 2 << level. Unless they are bitonic, their sorted halves first meet mirrored."""
        step = arith.counter("step", levels)
        power = build.cast(arith.sub(level, step), int32)
        distance = build.cast(build.op("shl", build.const(1, int32), power), index)
        mirrors = build.FALSE if is_bitonic else build.compare("eq", step, 0)
        mask = build.select(mirrors, arith.mul_add(distance, 2, -1), distance)
        return blocks.serial([step], blocks.when(build.compare("le", step, level), compare(mask, width)))

    *row, i, j = at = blocks.counters((*rows, height, columns))
    place, level = arith.mul_add(i, columns, j), arith.counter("level", levels)
    zeros = [build.const(0, tile.dtype) for tile in old]
    padded = folds.chosen(build.compare("lt", place, length), elements(sources, (*row, place)), zeros)
    steps = loop(call, scope, at, stores(call, elements(old, at), padded))
    steps += blocks.serial([level], merge(level, columns, False)) * (height > 1)
    while columns > 1:
        pairs, columns = columns // 2, -(-columns // 2)
        steps += compare(height - 1, pairs, columns) + merge(levels - 1, pairs, True) * (height > 1)
    at = blocks.counters(results[0].extents)
    greatest = elements(old, (*at, arith.ZERO))
    return steps + loop(call, scope, at, stores(call, elements(results, at), greatest))
