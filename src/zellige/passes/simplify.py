"""Small rewrites that expose index arithmetic and structure to later passes."""

from __future__ import annotations

from dataclasses import replace

from zellige.ir import Block, Const, Expr, If, Jump, Let, Stmt, Var, build, walk

_MOST_INLINED_NODES = 96


def inline_integer_lets(block: Block) -> Block:
    """Replace the names of integers and conditions that load nothing by their values."""
    values: dict[Var, Expr] = {}
    substitute = walk.substitution(values)

    def visit(stmts: Block) -> Block:
        nonlocal substitute
        result: list[Stmt] = []
        for original in stmts:
            stmt = walk.map_exprs(original, substitute) if values else original
            if isinstance(stmt, Let) and is_worth_inlining(stmt.value):
                values[stmt.var] = stmt.value
                substitute = walk.substitution(values)
            elif isinstance(stmt, If) and isinstance(stmt.condition, Const):
                result += visit(stmt.then if stmt.condition.value else stmt.otherwise)
            else:
                result.append(walk.map_blocks(stmt, visit))
        return tuple(result)

    return visit(block)


def is_worth_inlining(value: Expr) -> bool:
    return not value.dtype.is_float and not value.buffers and value.size <= _MOST_INLINED_NODES


def nest_early_jumps(block: Block, kind: str) -> Block:
    """In a block whose end is as good as a jump of `kind`, turn `if c: jump; rest` into `if not c: rest`."""
    for position, stmt in enumerate(block):
        if isinstance(stmt, Jump) and stmt.kind == kind:
            return block[:position]
        if isinstance(stmt, If) and not stmt.otherwise and stmt.then:
            last = stmt.then[-1]
            if isinstance(last, Jump) and last.kind == kind:
                before, rest = stmt.then[:-1], nest_early_jumps(block[position + 1 :], kind)
                if before:
                    return (*block[:position], replace(stmt, then=before, otherwise=rest))
                return (*block[:position], If(build.not_(stmt.condition), rest, span=stmt.span))
    return block
