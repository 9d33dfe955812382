"""Pairs of neighbouring blocks that load the same tiles.

Such a pair runs as a cluster. Each block fetches half of a common tile and multicasts it to both,
which spares the L2 cache that traffic. Their producers must take the same steps in the same order.
"""

from __future__ import annotations

from zellige.ir import Block, Call, Expr, Kernel, Let, Stmt, Var, arith, walk
from zellige.simt.grid import fastest_axis

PAIR = 2


def common_copies(kernel: Kernel, producer: Block) -> tuple[set[Stmt], Expr]:
    """The copies that are the same in both blocks of a pair; and which of the two this block is."""
    axis, run = fastest_axis(kernel)
    block, member = kernel.blocks[axis], arith.counter("member", PAIR)
    common: set[Stmt] = set()
    if arith.known_factor(run) % PAIR:
        return common, arith.ZERO
    values: dict[Var, Expr] = {
        block: arith.add(arith.mul(arith.counter("pair", block.hi // PAIR + 1), PAIR), member)
    }
    for stmt in walk.statements(producer):
        exprs = [walk.substitute(expr, values) for expr in walk.exprs_of(stmt)]
        differs = any(member in expr.vars for expr in exprs)
        if isinstance(stmt, Let):
            values[stmt.var] = exprs[0]
        elif not isinstance(stmt, Call) and differs:
            return set(), arith.ZERO
        elif isinstance(stmt, Call) and not differs:
            common.add(stmt)
    return common, arith.floormod(block, PAIR)
