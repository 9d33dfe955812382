"""Indices that only their loop or branch shows to be negative, as in `x[i - n]` for `i` below `n`.

They count from the end, like those that are negative by themselves, which subscripts see to.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from zellige.errors import UnsupportedError
from zellige.ir import Block, Expr, For, If, Jump, Load, Op, Parallel, Stmt, arith, build, walk
from zellige.ir.facts import Facts
from zellige.ir.ops import LAZY
from zellige.passes.declarations import Declarations


def count_from_the_end(body: Block, launch: Declarations) -> Block:
    annotated = {*launch.safe_values, *launch.placements}

    def wrapped(facts: Facts, stmt: Stmt, element: Load) -> Load:
        indices = tuple(map(partial(_from_the_end, facts), element.indices, element.buffer.shape))
        if indices != element.indices and element.buffer in annotated:
            name, hint = element.buffer.name, "add the axis's extent to count from the end"
            message = f"an index of {name}, which has a safe value or a layout, is always negative here"
            raise UnsupportedError(message, stmt.span, hint=hint)
        return Load(element.buffer, indices)

    def in_arms(facts: Facts, stmt: Stmt, expr: Expr) -> Expr | None:
        """A conditional expression is a branch too. That which picks a safe value is not the program's."""

        def under(arm: Expr, condition: Expr) -> Expr:
            loads = (at for at in walk.loads(arm) if any(index.lo < 0 for index in at.indices))
            plain = (at for at in loads if at.buffer not in annotated)
            moved: dict[Expr, Expr] = {at: wrapped(facts.given(condition), stmt, at) for at in plain}
            return walk.rewriter(moved.get)(arm) if moved else arm

        if not (isinstance(expr, Op) and expr.op in LAZY):
            return None
        return build.with_args(expr, (expr.args[0], *(under(*arm) for arm in build.arms(expr, expr.args[0]))))

    def with_own_indices(stmt: Stmt, facts: Facts) -> Stmt:
        """Not those of its blocks, nor the corners of a tile operation, which may start before a tensor."""
        if all(index.lo >= 0 for access in walk.own_accesses(stmt) for index in access.indices):
            return stmt
        stmt = walk.map_exprs(stmt, walk.rewriter(partial(in_arms, facts, stmt), lambda e: not e.buffers))
        if walk.blocks_of(stmt) or walk.is_shared_work(stmt):
            return walk.map_exprs(stmt, walk.load_rewriter(partial(wrapped, facts, stmt)))
        return walk.redirect((stmt,), partial(wrapped, facts, stmt))[0]

    def visit(block: Block, facts: Facts) -> Iterator[Stmt]:
        for original in block:
            if isinstance(stmt := with_own_indices(original, facts), If):
                holds, fails = facts.given(stmt.condition), facts.given(build.not_(stmt.condition))
                then, otherwise = tuple(visit(stmt.then, holds)), tuple(visit(stmt.otherwise, fails))
                yield replace(stmt, then=then, otherwise=otherwise)
                facts = fails if then and isinstance(then[-1], Jump) else facts
            elif isinstance(stmt, For | Parallel):
                inside = facts.inside_loops(walk.bound_vars(stmt), walk.exprs_of(stmt))
                yield replace(stmt, body=tuple(visit(stmt.body, inside)))
            else:
                yield walk.map_blocks(stmt, partial(visit, facts=facts))
                facts = facts.given(stmt.scalar(0)) if walk.is_call(stmt, "assume", "assert") else facts

    return tuple(visit(body, Facts().inside_loops(launch.blocks, launch.grid)))


def _from_the_end(facts: Facts, index: Expr, size: Expr) -> Expr:
    is_open = index.lo < 0 <= index.hi and index.vars
    is_negative = is_open and facts.proves_by_cases(build.compare("lt", index, 0))
    return arith.add(index, size) if is_negative else index
