"""Which values and branches may differ between the threads of a block.

A value is uniform if all the threads that compute it together get the same one. So a loop's counter
is uniform even where threads leave the loop at different times, and so is a load from shared or
global memory at a uniform index. A local buffer is uniform only if every thread writes it alike.
"""

from __future__ import annotations

from zellige.ir import (
    Block,
    Buffer,
    Call,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Parallel,
    Region,
    Stmt,
    Store,
    Var,
    While,
    walk,
)
from zellige.ir.ops import CALLS


class Uniformity:
    def __init__(self, kernel: Kernel) -> None:
        self._vars: set[Var] = {kernel.thread} if kernel.threads > 1 else set()
        self._locals: set[Buffer] = set()
        known = -1
        while known != len(self._vars) + len(self._locals):
            known = len(self._vars) + len(self._locals)
            self._visit(kernel.body, divergent=False)

    def varies(self, expr: Expr) -> bool:
        """Whether `expr` may differ between the threads of a block."""
        return not self._vars.isdisjoint(expr.vars) or any(b.root in self._locals for b in expr.buffers)

    def diverges(self, stmt: Stmt) -> bool:
        """Whether threads may take different arms of this `If`, or different trips of this loop."""
        match stmt:
            case If(condition):
                return self.varies(condition)
            case For(_, bound, body) | While(bound, body):
                return self.varies(bound) or any(map(self._divergent_jumps, body))
        return False

    def _divergent_jumps(self, stmt: Stmt) -> frozenset[str]:
        """The kinds of the jumps by which only some of the threads that enter `stmt` may leave it."""
        if not isinstance(stmt, If | For | While):
            return frozenset()
        kinds = frozenset[str]().union(*(self._divergent_jumps(s) for b in walk.blocks_of(stmt) for s in b))
        return walk.escaping_jumps(stmt) if kinds or self.varies(walk.exprs_of(stmt)[0]) else kinds

    def _visit(self, block: Block, divergent: bool) -> None:
        for stmt in block:
            match stmt:
                case Let(var, value) if self.varies(value):
                    self._vars.add(var)
                case Store(buffer) if buffer.scope == "local":
                    if divergent or any(map(self.varies, walk.exprs_of(stmt))):
                        self._locals.add(buffer.root)
                case Call(op, args, _, results):
                    if op != "block_any":
                        self._vars.update(results)
                    written = (arg for position, arg in enumerate(args) if position in CALLS[op].writes)
                    self._locals.update(
                        box.buffer.root
                        for box in written
                        if isinstance(box, Region) and box.buffer.scope == "local"
                    )
                case Parallel(variables, _, body):
                    self._vars.update(variables)
                    self._visit(body, divergent=True)
                case If() | For() | While():
                    inside = divergent or self.diverges(stmt)
                    for inner in walk.blocks_of(stmt):
                        self._visit(inner, inside)
                    divergent = divergent or bool(self._divergent_jumps(stmt))
