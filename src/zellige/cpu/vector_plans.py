"""Which axis of a `Parallel` loop to cut into vectors, and how wide: the choice of least estimated cost.

A body whose lanes would have to loop apart, or take turns, stays scalar.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from zellige.cpu import isa
from zellige.cpu.emit.memory import MOST_SHUFFLED_VECTORS
from zellige.cpu.target import Cpu
from zellige.ir import Block, Const, Expr, For, Jump, Op, Parallel, Stmt, Var, While, arith, walk
from zellige.ir.ops import MATH
from zellige.passes.uniformity import Variation

_MOST_OPERATIONS_TIMES_FOUR = 160
"""Four copies of a longer body would spill their registers."""
_ASSUMED_TRIPS = 256
"""For a loop whose extent is not known."""

# Costs, in issued instructions.
_MATH_COST, _ROUNDING_COST, _LANE_ACCESS_COST, _TRANSPOSED_ACCESS_COST, _FOLD_COST = 16, 8, 4, 6, 24


class VectorPlan(NamedTuple):
    """The last axis of `loop` is cut into vectors."""

    loop: Parallel
    width: int


def _between_lanes(loop: Parallel) -> Variation:
    return Variation(loop.body, (loop.vars[-1], *isa.written_locals(loop.body)))


def _why_not_vector(loop: Parallel) -> str | None:
    private, varies = isa.written_locals(loop.body), _between_lanes(loop).varies
    for stmt in walk.statements(loop.body):
        if isinstance(stmt, While | Jump) or (isinstance(stmt, For) and varies(stmt.extent)):
            return "its iterations loop or jump differently"
        if isa.counts_runs(stmt):
            return "it has an atomic or a print"
        if walk.is_call(stmt, "accumulate") and isa.stride(stmt.region(0).origin, loop.vars[-1]) is None:
            return "several lanes would update one total"
    for access in walk.accesses(loop.body):
        if access.buffer.root in private and (access.buffer.base or any(map(varies, access.indices))):
            return f"it views {access.buffer.root.name}, or indexes it by the iteration"
    return None


def _operations(exprs: list[Expr]) -> int:
    nodes = [node for node in walk.subexprs(*exprs) if isinstance(node, Op)]
    roundings = sum(node.op == "cast" and node.dtype.is_narrow_float for node in nodes)
    return sum(_MATH_COST if node.op in MATH else 1 for node in nodes) + (_ROUNDING_COST - 1) * roundings


def _weighted(block: Block, weight: int = 1) -> Iterator[tuple[Stmt, int]]:
    """Each statement, with an estimate of how often it runs."""
    for stmt in block:
        yield stmt, weight
        extents = walk.exprs_of(stmt) if isinstance(stmt, For | Parallel) else ()
        trips = _ASSUMED_TRIPS if isinstance(stmt, While) else math.prod(map(_trips, extents))
        for inner in walk.blocks_of(stmt):
            yield from _weighted(inner, weight * trips)


def _trips(extent: Expr) -> int:
    return max(extent.hi if isinstance(extent, Const) else min(extent.hi, _ASSUMED_TRIPS), 1)


def estimated_operations(block: Block) -> int:
    """Roughly how many scalar operations a block does."""
    return sum(weight * (1 + _operations(list(walk.exprs_of(stmt)))) for stmt, weight in _weighted(block))


def _arrangements(loop: Parallel) -> Iterator[Parallel]:
    """The loop with each axis last in turn, and with its last two axes as one."""
    yield loop
    axes = list(zip(loop.vars, loop.extents, strict=True))
    for position in reversed(range(len(axes) - 1)):
        variables, extents = zip(*axes[:position], *axes[position + 1 :], axes[position], strict=True)
        yield replace(loop, vars=variables, extents=extents)
    if len(axes) > 1 and isinstance(loop.extents[-1], Const):
        extent = arith.product(loop.extents[-2:])
        flat = arith.counter("flat", extent)
        digits = dict(zip(loop.vars[-2:], arith.unravel(flat, loop.extents[-2:]), strict=True))
        body = walk.substituted(loop.body, digits)
        yield Parallel((*loop.vars[:-2], flat), (*loop.extents[:-2], extent), body)


def choose_plan(loop: Parallel, target: Cpu) -> VectorPlan | str:
    """The cheapest plan, or why the loop stays scalar."""
    operations = estimated_operations(loop.body)
    accesses = sum(weight * len(walk.own_accesses(stmt)) for stmt, weight in _weighted(loop.body))
    best, least, obstacle = None, float(operations + accesses), "vectors would not be faster"
    for arranged in _arrangements(loop) if loop.vars else ():
        if reason := _why_not_vector(arranged):
            obstacle = reason
            continue
        for width in _widths(arranged, operations, target):
            cost, is_ideal = _cost_per_iteration(arranged, width, operations, target)
            if is_ideal:
                return VectorPlan(arranged, width)
            if cost < least:
                best, least = VectorPlan(arranged, width), cost
    return best or obstacle


def _widths(loop: Parallel, operations: int, target: Cpu) -> list[int]:
    """Several registers at once hide latency, and narrow results fill a whole one."""
    stmts = list(walk.statements(loop.body))
    nodes = [e for e in walk.subexprs(*(e for s in stmts for e in walk.exprs_of(s))) if isinstance(e, Op)]
    totals = sum(walk.is_call(stmt, "accumulate") for stmt in stmts)
    has_long_chain = any(node.op in MATH or (node.op == "cast" and node.dtype.bits <= 8) for node in nodes)
    is_small = totals <= 2 and operations <= _MOST_OPERATIONS_TIMES_FOUR
    widest = target.lanes * (4 if is_small and (has_long_chain or totals) else 2)
    widest = min(widest, 1 << (max(loop.extents[-1].hi, 1) - 1).bit_length())
    narrowest = min(max(widest, 2), target.lanes)
    return [width for width in (widest, widest // 2, widest // 4) if width >= narrowest]


def _cost_per_iteration(loop: Parallel, width: int, operations: int, target: Cpu) -> tuple[float, bool]:
    """Also whether all lanes are used and every access is to a run of elements or to one."""
    var, extent, lane = loop.vars[-1], loop.extents[-1], isa.lane_of(width)
    chunk = arith.counter("chunk", arith.ceildiv(extent, width))
    cut = walk.substitution({var: arith.mul_add(chunk, width, lane)})
    varying = frozenset(node for node in (*_between_lanes(loop).differing, lane) if isinstance(node, Var))
    registers = -(-width // target.lanes)
    trips = _trips(extent)
    has_tail = isinstance(extent, Const) and trips % width != 0
    cost, tail_cost, is_ideal = float(operations * registers + 4), 0, not has_tail and width >= target.lanes
    in_runs = {stmt.body[0] for stmt in walk.statements(loop.body) if isinstance(stmt, isa.Run)}
    for stmt, weight in _weighted(loop.body):
        if stmt in in_runs:
            cost += weight * _TRANSPOSED_ACCESS_COST * registers
            continue
        for access in walk.own_accesses(stmt):
            offset = cut(walk.offset(access))
            pattern = isa.lane_pattern(offset, lane, varying)
            span = max(pattern[1]) - min(pattern[1]) + 1 if pattern else math.inf
            if walk.is_call(stmt, "store_run") and access.is_write:
                ways = len(stmt.args) // 2
                is_dense = pattern is not None and pattern[1] == tuple(range(0, ways * width, ways))
                cost += weight * (2 * registers if is_dense else width * _LANE_ACCESS_COST)
                is_ideal &= is_dense
            elif span == 1:
                cost += weight * (_FOLD_COST * width / trips if access.extents else 1)
                is_ideal &= not access.extents or trips >= 4 * target.lanes
            elif pattern and span == width == len(set(pattern[1])):
                cost += weight * registers
                tail_cost += weight * width * (access.buffer.scope == "global" and not target.has_avx512)
            elif not access.is_write and span <= MOST_SHUFFLED_VECTORS * width:
                cost, is_ideal = cost + weight * 2 * -(-span // target.lanes), False
            else:
                cost, is_ideal = cost + weight * width * _LANE_ACCESS_COST, False
    return (cost * -(-trips // width) + tail_cost * has_tail) / trips, is_ideal
