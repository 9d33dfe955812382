"""Indices that only their loop or branch shows to be negative, as in `x[i - n]` for `i` below `n`.

They count from the end, like those that are negative by themselves, which subscripts see to.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from zellige.errors import UnsupportedError
from zellige.ir import Block, Buffer, Expr, For, If, Load, Op, Parallel, Stmt, arith, build, walk
from zellige.ir.facts import Facts
from zellige.ir.ops import LAZY
from zellige.passes.declarations import Declarations


def count_from_the_end(body: Block, launch: Declarations) -> Block:
    def wrapped(facts: Facts, stmt: Stmt, element: Load) -> Load:
        def on_axis(index: Expr, size: Expr) -> Expr:
            is_open = index.lo < 0 <= index.hi and index.vars
            is_negative = is_open and facts.proves(build.compare("lt", index, 0))
            return arith.add(index, size) if is_negative else index

        buffer: Buffer = element.buffer
        indices = tuple(map(on_axis, element.indices, buffer.shape))
        if indices != element.indices and (buffer in launch.safe_values or buffer in launch.placements):
            raise UnsupportedError(
                f"an index of {buffer.name}, which has a safe value or a layout, is always negative here",
                stmt.span,
                hint="add the axis's extent to count from the end",
            )
        return Load(buffer, indices)

    def in_arms(facts: Facts, stmt: Stmt, expr: Expr) -> Expr | None:
        """A conditional expression is a branch too. That which picks a safe value is not the program's."""

        def under(arm: Expr, condition: Expr) -> Expr:
            loads = (at for at in walk.loads(arm) if any(index.lo < 0 for index in at.indices))
            plain = (at for at in loads if at.buffer not in (*launch.safe_values, *launch.placements))
            moved: dict[Expr, Expr] = {at: wrapped(facts.given(condition), stmt, at) for at in plain}
            return walk.rewriter(moved.get)(arm) if moved else arm

        if not (isinstance(expr, Op) and expr.op in LAZY):
            return None
        return build.with_args(expr, (expr.args[0], *(under(*arm) for arm in build.arms(expr, expr.args[0]))))

    def visit(stmt: Stmt, facts: Facts) -> Stmt:
        if isinstance(stmt, If):
            holds, fails = facts.given(stmt.condition), facts.given(build.not_(stmt.condition))
            then = tuple(visit(inner, holds) for inner in stmt.then)
            return replace(stmt, then=then, otherwise=tuple(visit(inner, fails) for inner in stmt.otherwise))
        if isinstance(stmt, For | Parallel):
            facts = facts.inside_loops(walk.bound_vars(stmt), walk.exprs_of(stmt))
        if walk.blocks_of(stmt):
            return walk.map_blocks(stmt, lambda block: (visit(inner, facts) for inner in block))
        is_tile = walk.is_shared_work(stmt)
        if is_tile or all(index.lo >= 0 for access in walk.own_accesses(stmt) for index in access.indices):
            return stmt
        choices = walk.rewriter(functools.partial(in_arms, facts, stmt), skip=lambda expr: not expr.buffers)
        stmt = walk.map_exprs(stmt, choices)
        return walk.redirect((stmt,), functools.partial(wrapped, facts, stmt))[0]

    return tuple(visit(stmt, Facts()) for stmt in body)
