"""Gives a masked loop a second form for the tiles that the mask leaves alone.

    for i, j in Parallel(64, 64):               if 64 * k + 63 <= row0:
        s[i, j] = x if 64 * k + j <= row0 + i       for i, j in Parallel(64, 64): s[i, j] = x
                  else -inf                     else: the loop as it was

Only loops inside a serial loop are worth the larger code.
"""

from collections.abc import Callable

from zellige.ir import Block, Const, Expr, For, If, Let, Op, Parallel, Stmt, Var, While, arith, build, walk
from zellige.ir.facts import slack
from zellige.passes.uniformity import Uniformity
from zellige.simt.loops import Reduction, moving_part
from zellige.simt.state import State

_MASKED_OUT = 1e4
"""A constant this large stands for infinity, so its side of a choice is the masked one."""


def split_interior(s: State) -> Block:
    varies = Uniformity(s.current).varies

    def visit(stmt: Stmt, in_loop: bool) -> Stmt:
        if isinstance(stmt, Parallel):
            return _split(stmt, varies) if in_loop and not isinstance(stmt, Reduction) else stmt
        inside = in_loop or isinstance(stmt, For | While)
        return walk.map_blocks(stmt, lambda block: (visit(inner, inside) for inner in block))

    return tuple(visit(stmt, False) for stmt in s.body)


def _split(loop: Parallel, varies: Callable[[Expr], bool]) -> Stmt:
    if any(access.buffer.scope != "fragment" for access in walk.writes(loop.body)):
        return loop
    inner = walk.all_bound_vars(loop.body)
    names: dict[Var, Expr] = {}
    for stmt in walk.statements(loop.body):
        if isinstance(stmt, Let) and not stmt.value.buffers:
            names[stmt.var] = walk.substitute(stmt.value, names)

    def everywhere(condition: Expr) -> Expr:
        """A test, the same on all threads, that implies `condition` on every iteration."""
        match condition:
            case Op("and" | "or" as name, sides):
                return build.op(name, *map(everywhere, sides))
            case Op("not", (Op("and" | "or" as name, sides),)):
                return build.op("or" if name == "and" else "and", *(everywhere(build.not_(s)) for s in sides))
        if condition.buffers or not inner.isdisjoint(condition.vars):
            return build.FALSE
        test = condition
        if not condition.vars.isdisjoint(loop.vars):
            if (margin := slack(condition)) is None:
                return build.FALSE
            moving = moving_part(margin, loop.vars)
            test = build.compare("le", -moving.lo, arith.sub(margin, moving))
        return build.FALSE if varies(test) else test

    tests: list[Expr] = []

    def choose(expr: Expr) -> Expr | None:
        if not (isinstance(expr, Op) and expr.op == "select" and expr.dtype.is_float):
            return None
        condition, then, otherwise = expr.args
        condition = walk.substitute(condition, names)
        if isinstance(then, Const) and (abs(then.value) >= _MASKED_OUT or not isinstance(otherwise, Const)):
            condition, then = build.not_(condition), otherwise
        test = everywhere(condition)
        if condition.vars.isdisjoint(loop.vars) or test == build.FALSE:
            return None
        tests.append(test)
        return then

    (plain,) = walk.map_all_exprs((loop,), walk.rewriter(choose))
    return If(build.all_of(dict.fromkeys(tests)), (plain,), (loop,), span=loop.span) if tests else loop
