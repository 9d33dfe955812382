"""`Parallel` loops as serial loops round whole vectors.

One axis is cut into vectors, `j = width * chunk + lane`, and index algebra then shows what each
access is: `x[i, j]` a run of elements, `scale[i, j // 128]` one element for all lanes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from zellige.cpu import isa, prefetch
from zellige.cpu.target import Cpu
from zellige.cpu.vector_plans import VectorPlan, choose_plan, step_of_total
from zellige.errors import Located
from zellige.ir import (
    Block,
    Call,
    Const,
    Expr,
    For,
    If,
    Let,
    Load,
    Op,
    Parallel,
    Stmt,
    Store,
    Var,
    arith,
    build,
    walk,
)
from zellige.ir.blocks import assign
from zellige.ir.printer import show
from zellige.passes.simplify import nest_early_jumps


def vectorize(body: Block, target: Cpu, notes: list[str]) -> Block:
    prefetches = not isa.holds_products(body)

    def lower(original: Parallel, enclosing: tuple[For, ...]) -> Block:
        # Extents are evaluated once.
        lets = [Let(build.var_like(e, "extent"), e) for e in original.extents if e.buffers]
        names = {let.value: let.var for let in lets}
        extents = tuple(names.get(extent, extent) for extent in original.extents)
        loop = Parallel(original.vars, extents, _without_early_jumps(original.body))
        plan, obstacle = choose_plan(loop, target)
        if loop.vars:
            outcome = f"{plan.width} lanes" if plan else f"scalar, as {obstacle}"
            notes.append(Located(f"loop over {' x '.join(map(show, extents))}: {outcome}", original.span))
        if plan is None:
            return (*lets, *_scalar_loops(loop))
        requests = prefetch.ahead_of_vector(plan.loop, plan.width, enclosing) if prefetches else ()
        return (*lets, _vector_loops(plan, requests))

    def visit(block: Block, enclosing: tuple[For, ...]) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, Parallel):
                yield from (stmt,) if isa.is_vector(stmt) else lower(stmt, enclosing)
            else:
                inside = (*enclosing, stmt) if isinstance(stmt, For) else enclosing
                yield walk.map_blocks(stmt, functools.partial(visit, enclosing=inside))

    return tuple(visit(body, ()))


def _without_early_jumps(body: Block) -> Block:
    def rule(stmt: Stmt) -> Block | None:
        return (
            (replace(stmt, body=nest_early_jumps(stmt.body, "continue")),) if isinstance(stmt, For) else None
        )

    return walk.rewrite_statements(nest_early_jumps(body, "exit"), rule)


def _serial_loops(variables: tuple[Var, ...], extents: tuple[Expr, ...], body: Block) -> Block:
    for var, extent in reversed(list(zip(variables, extents, strict=True))):
        body = (For(var, extent, body),)
    return body


def _in_place(accumulate: Call) -> Store:
    total = Load(accumulate.region(0).buffer, accumulate.region(0).starts)
    return assign(total, build.op(accumulate.attrs["op"], total, accumulate.scalar(1)))


def _scalar_loops(loop: Parallel) -> Block:
    body = walk.rewrite_statements(
        loop.body, lambda s: (_in_place(s),) if walk.is_call(s, "accumulate") else None
    )
    if any(map(walk.escaping_jumps, body)):
        body = (isa.Exitable(arith.counter("once", 1), arith.ONE, body),)
    return _serial_loops(loop.vars, loop.extents, body)


def _vector_loops(plan: VectorPlan, requests: Block) -> Parallel:
    loop, width = plan.loop, plan.width
    var, extent, lane = loop.vars[-1], loop.extents[-1], isa.lane_of(width)
    before: list[Stmt] = []
    after: list[Stmt] = []

    def keep_total_in_lanes(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Call) or stmt.op != "accumulate":
            return None
        if step_of_total(stmt, var) != 0:
            return (_in_place(stmt),)
        start, step, finish = _running_total(stmt)
        before.extend(start)
        after.extend(finish)
        return step

    body = walk.rewrite_statements(loop.body, keep_total_in_lanes)

    def at(first: Expr) -> Block:
        split = walk.substitution({var: arith.add(first, lane)})
        return walk.map_all_exprs(body, lambda expr: _split_xor(split(expr), lane))

    chunks, rest = arith.floordiv(extent, width), arith.floormod(extent, width)
    chunk = arith.counter("chunk", chunks)
    row: list[Stmt] = before
    if chunks.hi > 0:
        first = arith.mul(chunk, width)
        requests = walk.map_all_exprs(requests, walk.substitution({var: first}))
        row.append(For(chunk, chunks, (*requests, *at(first))))
    if rest.hi > 0:
        in_tail = build.all_of((build.compare("lt", 0, extent), build.compare("lt", lane, rest)))
        row.append(If(in_tail, at(arith.mul(chunks, width))))
    return isa.vector(width, _serial_loops(loop.vars[:-1], loop.extents[:-1], (*row, *after)))


def _split_xor(expr: Expr, lane: Var) -> Expr:
    """`(width * a + lane) ^ c` is `width * (a ^ c // width) + (lane ^ c % width)`."""
    width = lane.hi + 1

    def rule(node: Expr) -> Expr | None:
        match node:
            case Op("bit_xor", (Const(c), x)) if x.dtype == lane.dtype and x is not lane:
                high, low = arith.floordiv(x, width), arith.floormod(x, width)
                if lane not in high.vars and low is lane:
                    return arith.add(
                        arith.mul(arith.xor(high, c // width), width), arith.xor(lane, c % width)
                    )
        return None

    return walk.rewriter(rule, skip=lambda node: lane not in node.vars)(expr)


def _running_total(accumulate: Call) -> tuple[Block, Block, Block]:
    """What starts, continues and ends a total that is kept in the lanes of a vector."""
    name, value = accumulate.attrs["op"], accumulate.scalar(1)
    dtype = value.dtype

    def cell(first: Expr) -> tuple[Load, Store]:
        load = build.cell("running", dtype)
        return load, assign(load, first)

    def folded(how: str, lanes: Load) -> Call:
        return Call("fold_lanes", (lanes,), {"op": how}, (Var("folded", dtype),))

    def merged(fold: Call) -> Store:
        return _in_place(replace(accumulate, args=(accumulate.args[0], fold.results[0])))

    if not dtype.is_float or name not in ("min", "max"):
        total, start = cell(build.reduction_identity(name, dtype))
        fold = folded(name, total)
        return (start,), (replace(start, value=build.op(name, total, value)),), (fold, merged(fold))

    # A comparison passes over NaN in one instruction, but leaves the start value if it meets nothing else.
    # The opposite extreme tells that case from a row of infinities.
    def extreme(how: str) -> tuple[Store, Store, Call]:
        total, start = cell(build.reduction_identity(f"{how}_nan", dtype))
        return start, replace(start, value=isa.extreme_or_second(how, value, total)), folded(how, total)

    start, step, fold = extreme(name)
    moved = build.compare("ne", fold.results[0], start.value)
    if name == "max" and accumulate.attrs.get("abs"):
        return (start,), (step,), (fold, If(moved, (merged(fold),)))
    other_start, other_step, other_fold = extreme("max" if name == "min" else "min")
    met_any = build.compare("ne", other_fold.results[0], other_start.value)
    finish = If(moved, (merged(fold),), (other_fold, If(met_any, (merged(fold),))))
    return (start, other_start), (step, other_step), (fold, finish)
