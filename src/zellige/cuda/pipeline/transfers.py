"""Sees copies of boxes in `Parallel` loops, so that TMA serves a program however it spells them."""

from collections.abc import Sequence
from functools import reduce

from zellige import ir
from zellige.cuda.pipeline.im2col import as_patches
from zellige.ir import arith, build, facts, walk
from zellige.layout.swizzle import PATTERN_ROWS
from zellige.simt import loops, runs

_MOST_BANDS = 8
"""The producer holds the address of each in a register, and has few."""


def without_lets(block: ir.Block) -> ir.Block:
    """For statements that write nothing which the bindings read."""
    values: dict[ir.Var, ir.Expr] = {}
    for let in (stmt for stmt in walk.statements(block) if isinstance(stmt, ir.Let)):
        values[let.var] = walk.substitute(let.value, values)
    return walk.substituted(walk.rewrite_statements(block, walk.only(ir.Let, lambda _: ())), values)


def box_along(element: ir.Load, counters: Sequence[ir.Var]) -> ir.Region | None:
    """What the element sweeps, if each counter steps along an axis of its own, in their order."""
    axes = [axis for axis, index in enumerate(element.indices) if not index.vars.isdisjoint(counters)]
    starts, extents = list(element.indices), [1] * len(element.indices)
    for axis, var in zip(axes, counters, strict=False):
        starts[axis], extents[axis] = arith.sub(starts[axis], var), var.hi + 1
    is_box = len(axes) == len(counters) and all(start.vars.isdisjoint(counters) for start in starts)
    return build.region(element.buffer, starts, extents) if is_box else None


def filling(stmt: ir.Stmt) -> ir.Store | None:
    """The store of a loop that only fills a shared tile, with elements of a tensor or with zeros."""
    if type(stmt) is not ir.Parallel or not (store := walk.sole_store(without_lets(stmt.body))):
        return None
    is_whole = store.buffer.scope == "shared" and store.buffer.base is None and loops.covers(store, stmt)
    return store if is_whole and runs.plain_load(store.value) else None


def as_copy(stmt: ir.Stmt) -> ir.Call | None:
    """The statement as a "copy" from a tensor into a shared tile.

    If that has several sources, each serves only its own band of the tile's rows, as a page of a cache does.
    Two scalars may follow them: the first row that is copied, and the one after the last. The rest get zeros.
    """
    if walk.is_call(stmt, "copy"):
        is_load = (stmt.region(0).buffer.scope, stmt.region(1).buffer.scope) == ("shared", "global")
        return stmt if is_load and not stmt.attrs.get("async") else None
    if not (store := filling(stmt)) or not (plain := runs.plain_load(store.value)):
        return None
    counters = [index for index in store.indices if isinstance(index, ir.Var) and index.hi]
    limits = () if plain[1] == build.TRUE else _row_limits(plain[1], counters)
    if limits is None:
        return None
    for count in range(1, _MOST_BANDS + 1) if 0 < len(counters) == len(walk.bound_vars(stmt)) else ():
        height, rest = divmod(counters[0].hi + 1, count)
        if count == 1 or (len(counters) == 2 and not rest and height % PATTERN_ROWS == 0):
            bands = [_band(plain[0], counters, number * height, height) for number in range(count)]
            if all(bands):
                operands = build.whole(store.buffer), *filter(None, bands), *limits
                return ir.Call("copy", operands, span=stmt.span)
    return None if limits else as_patches(stmt)


def sources_of(copy: ir.Call) -> list[ir.Region]:
    return [operand for operand in copy.args[1:] if isinstance(operand, ir.Region)]


def limits_of(copy: ir.Call) -> list[ir.Expr]:
    return [operand for operand in copy.args if isinstance(operand, ir.Expr)]


def _row_limits(mask: ir.Expr, counters: list[ir.Var]) -> tuple[ir.Expr, ir.Expr] | None:
    """The first row and the end of those where `mask` holds, if it only compares the row with bounds."""
    if len(counters) != 2 or counters[1] in mask.vars:
        return None
    row, firsts, ends = counters[0], list[ir.Expr](), list[ir.Expr]()
    for margin in map(facts.slack, build.conjuncts(mask)):
        if margin is None or (stride := arith.stride_along(margin, row)) not in (1, -1):
            return None
        at_top = walk.substitute(margin, {row: arith.ZERO})
        firsts += [arith.sub(0, at_top)] * (stride == 1)
        ends += [arith.add(at_top, 1)] * (stride == -1)
    top, bottom = arith.lift(0), arith.lift(row.hi + 1)
    first, end = reduce(arith.maximum, firsts, top), reduce(arith.minimum, ends, bottom)
    return arith.minimum(first, bottom), arith.maximum(end, top)


def _band(source: ir.Load, counters: list[ir.Var], first: int, height: int) -> ir.Region | None:
    """A box of the whole tile's size that is right for these rows."""
    row, within = counters[0], arith.counter("row", height)
    inside = map(walk.substitution({row: arith.add(first, within)}), source.indices)
    back = walk.substitution({within: arith.sub(row, first)})
    return box_along(ir.Load(source.buffer, tuple(map(back, inside))), counters)
