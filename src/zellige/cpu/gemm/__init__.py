"""`gemm` as loops that pack its operands, and a microkernel that keeps a patch of C in registers."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from zellige import dtypes
from zellige.cpu.gemm import packing
from zellige.cpu.gemm.microkernel import Panel
from zellige.cpu.gemm.plan import GemmPlan
from zellige.cpu.target import Cpu
from zellige.cpu.tiles import drop_unit_axes
from zellige.errors import Located
from zellige.ir import Block, Expr, For, Let, Stmt, Var, arith, build, walk


def expand_gemms(body: Block, target: Cpu, notes: list[str]) -> Block:
    packs: set[Stmt] = set()

    def visit(block: Block) -> Iterator[Stmt]:
        for original in block:
            stmt = walk.map_blocks(original, visit)
            if isinstance(stmt, For):
                yield from _hoist_packing(stmt, packs)
            elif not walk.is_call(stmt, "gemm"):
                yield stmt
            elif 0 not in stmt.region(0).extents:
                plan = GemmPlan(stmt, target)
                notes.append(Located(str(plan), stmt.span))
                loops, products = _expand(plan, stmt.scalar(3))
                loops = walk.rewrite_statements(loops, drop_unit_axes)
                packs.update(loops)
                yield from (*loops, *products)

    return tuple(visit(body))


def _expand(plan: GemmPlan, clear: Expr) -> tuple[Block, Block]:
    """The loops that pack whole operands, and the rest. A transposed B is packed a panel at a time."""
    a_loops, a = packing.pack_a(plan)
    b_loops, panels = ((), None) if plan.transpose_b else packing.pack_b(plan)
    stmts: list[Stmt] = []
    if clear.buffers:
        stmts.append(Let(flag := Var("clear", dtypes.bool_), clear))
        clear = flag
    whole_panels, rest = divmod(plan.n, plan.panel)
    for first, count, columns in ((0, whole_panels, plan.panel), (whole_panels, 1, rest)):
        if count and columns:
            step = arith.counter("panel", count)
            number = arith.add(step, first)
            loops, packed = ((), panels) if panels else packing.transpose_panel(plan, number, columns)
            b = functools.partial(build.load, packed, *[number] * (packed is panels))
            panel = Panel(plan, a, b, arith.mul(number, plan.panel), columns, clear)
            stmts.append(For(step, arith.lift(count), (*loops, *panel.multiply())))
    return (*a_loops, *b_loops), tuple(stmts)


def _hoist_packing(loop: For, packs: set[Stmt]) -> Block:
    """An operand that a loop does not change, such as attention's queries, is packed once."""
    hoisted: list[Stmt] = []
    for stmt in filter(packs.__contains__, loop.body):
        others = [other for other in loop.body if other is not stmt and other not in hoisted]
        sources = {access.buffer.root for access in walk.accesses((stmt,))}
        is_safe_anywhere = all(root.scope != "global" for root in sources) and not walk.free_vars((stmt,))
        if is_safe_anywhere and sources.isdisjoint(walk.written_roots(others)):
            hoisted.append(stmt)
    return (*hoisted, replace(loop, body=tuple(stmt for stmt in loop.body if stmt not in hoisted)))
