"""`Parallel` loops as serial loops round whole vectors.

One axis is cut into vectors, `j = width * chunk + lane`, and index algebra then shows what each
access is: `x[i, j]` a run of elements, `scale[i, j // 128]` one element for all lanes.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from zellige import ir
from zellige.cpu import isa, prefetch
from zellige.cpu.target import Cpu
from zellige.cpu.vector_plans import VectorPlan, choose_plan
from zellige.errors import Located
from zellige.ir import arith, blocks, build, walk
from zellige.ir.printer import show
from zellige.passes.expand import nest
from zellige.passes.simplify import nest_early_jumps


def vectorize(body: ir.Block, target: Cpu, notes: list[str], prefetches: bool) -> ir.Block:
    def lower(original: ir.Parallel, enclosing: tuple[ir.For, ...]) -> ir.Block:
        lets, header = blocks.with_early_reads(original)  # Extents are evaluated once.
        loop = ir.Parallel(original.vars, walk.exprs_of(header), _without_early_jumps(original.body))
        plan = choose_plan(loop, target)
        if loop.vars:
            outcome = f"scalar, as {plan}" if isinstance(plan, str) else f"{plan.width} lanes"
            shape = " x ".join(map(show, loop.extents))
            notes.append(Located(f"loop over {shape}: {outcome}", original.span))
        if isinstance(plan, str):
            return (*lets, *_scalar_loops(loop))
        requests = prefetch.ahead_of_vector(plan.loop, plan.width, enclosing) if prefetches else ()
        return (*lets, _vector_loops(plan, requests))

    def visit(block: ir.Block, enclosing: tuple[ir.For, ...]) -> Iterator[ir.Stmt]:
        for stmt in block:
            if isinstance(stmt, ir.Parallel):
                yield from (stmt,) if isa.is_vector(stmt) else lower(stmt, enclosing)
            else:
                inside = (*enclosing, stmt) if isinstance(stmt, ir.For) else enclosing
                yield walk.map_blocks(stmt, functools.partial(visit, enclosing=inside))

    return tuple(visit(body, ()))


def _without_early_jumps(body: ir.Block) -> ir.Block:
    rule = walk.only(ir.For, lambda loop: (replace(loop, body=nest_early_jumps(loop.body, "continue")),))
    return walk.rewrite_statements(nest_early_jumps(body, "exit"), rule)


def _scalar_loops(loop: ir.Parallel) -> ir.Block:
    body = walk.expand_calls(loop.body, lambda call: (_in_place(call),), "accumulate")
    if any(map(walk.escaping_jumps, body)):
        body = (isa.Exitable(arith.counter("once", 1), arith.ONE, body),)
    return nest(loop.vars, loop.extents, body, loop)


def _in_place(accumulate: ir.Call) -> ir.Store:
    total = accumulate.region(0).origin
    return blocks.assign(total, build.op(accumulate.attrs["op"], total, accumulate.scalar(1)))


def _vector_loops(plan: VectorPlan, requests: ir.Block) -> ir.Parallel:
    loop, width = plan.loop, plan.width
    var, extent, lane = loop.vars[-1], loop.extents[-1], isa.lane_of(width)
    before: list[ir.Stmt] = []
    after: list[ir.Stmt] = []

    def keep_total_in_lanes(stmt: ir.Call) -> ir.Block:
        if isa.stride(stmt.region(0).origin, var) != 0:
            return (_in_place(stmt),)
        start, step, finish = _running_total(stmt)
        before.extend(start)
        after.extend(finish)
        return step

    body = walk.expand_calls(loop.body, keep_total_in_lanes, "accumulate")

    def at(first: ir.Expr) -> ir.Block:
        split = walk.substitution({var: arith.add(first, lane)})
        return walk.map_all_exprs(body, lambda expr: _split_xor(split(expr), lane))

    chunks, rest = arith.floordiv(extent, width), arith.floormod(extent, width)
    chunk = arith.counter("chunk", chunks)
    row: list[ir.Stmt] = before
    if chunks.hi > 0:
        first = arith.mul(chunk, width)
        requests = walk.substituted(requests, {var: first})
        row.append(ir.For(chunk, chunks, (*requests, *at(first))))
    if rest.hi > 0:
        in_tail = build.all_of((build.compare("lt", 0, extent), build.compare("lt", lane, rest)))
        row.append(ir.If(in_tail, at(arith.mul(chunks, width))))
    return isa.vector(width, nest(loop.vars[:-1], loop.extents[:-1], (*row, *after), loop))


def _split_xor(expr: ir.Expr, lane: ir.Var) -> ir.Expr:
    """`(width * a + lane) ^ c` is `width * (a ^ c // width) + (lane ^ c % width)`."""
    width = lane.hi + 1

    def rule(node: ir.Expr) -> ir.Expr | None:
        match node:
            case ir.Op("bit_xor", (ir.Const(c), x)) if x.dtype == lane.dtype and x is not lane:
                high, low = arith.floordiv(x, width), arith.floormod(x, width)
                if lane not in high.vars and low is lane:
                    return arith.mul_add(arith.xor(high, c // width), width, arith.xor(lane, c % width))
        return None

    return walk.rewriter(rule, skip=lambda node: lane not in node.vars)(expr)


def _running_total(accumulate: ir.Call) -> tuple[ir.Block, ir.Block, ir.Block]:
    """What starts, continues and ends a total that is kept in the lanes of a vector."""
    name, value = accumulate.attrs["op"], accumulate.scalar(1)
    dtype = value.dtype

    def cell(first: ir.Expr) -> tuple[ir.Load, ir.Store]:
        load = build.cell("running", dtype)
        return load, blocks.assign(load, first)

    def folded(how: str, lanes: ir.Load) -> ir.Call:
        return ir.Call("fold_lanes", (lanes,), {"op": how}, (ir.Var("folded", dtype),))

    def merged(fold: ir.Call) -> ir.Store:
        return _in_place(replace(accumulate, args=(accumulate.args[0], fold.results[0])))

    if not dtype.is_float or name not in ("min", "max"):
        total, start = cell(build.reduction_identity(name, dtype))
        fold = folded(name, total)
        return (start,), (replace(start, value=build.op(name, total, value)),), (fold, merged(fold))

    # A comparison passes over NaN in one instruction, but leaves the start value if it meets nothing else.
    # The opposite extreme tells that case from a row of infinities.
    def extreme(how: str) -> tuple[ir.Store, ir.Store, ir.Call]:
        total, start = cell(build.reduction_identity(f"{how}_nan", dtype))
        return start, replace(start, value=isa.extreme_or_second(how, value, total)), folded(how, total)

    start, step, fold = extreme(name)
    moved = build.compare("ne", fold.results[0], start.value)
    if name == "max" and accumulate.attrs.get("abs"):
        return (start,), (step,), (fold, ir.If(moved, (merged(fold),)))
    other_start, other_step, other_fold = extreme("max" if name == "min" else "min")
    met_any = build.compare("ne", other_fold.results[0], other_start.value)
    finish = ir.If(moved, (merged(fold),), (other_fold, ir.If(met_any, (merged(fold),))))
    return (start, other_start), (step, other_step), (fold, finish)
