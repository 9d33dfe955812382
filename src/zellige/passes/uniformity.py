"""Which values and branches may differ between threads, between the blocks of a cluster, or between lanes.

A value is uniform if all those who compute it together get the same one. So a loop's counter is uniform
even where they leave the loop at different times, and so is a load from memory that they share, at a
uniform index. A buffer of which each has a copy is uniform only if every one of them writes it alike.
"""

from collections.abc import Iterable

from zellige.ir import Block, Buffer, Call, Expr, For, If, Kernel, Parallel, Stmt, Store, Var, While, walk


class Variation:
    """Spreads from a seed of variables and buffers that differ, until nothing changes."""

    own_scopes: tuple[str, ...] = ("local",)
    """The memory of which each has a copy."""

    def __init__(self, body: Block, seed: Iterable[Var | Buffer]) -> None:
        self.differing = set(seed)
        self.uneven_calls: dict[Call, None] = {}
        """Those that not all may reach alike, with the same operands."""
        known = -1
        while known != len(self.differing):
            known = len(self.differing)
            self._visit(body, divergent=False)

    def varies(self, expr: Expr) -> bool:
        return not self.differing.isdisjoint(expr.vars) or any(b.root in self.differing for b in expr.buffers)

    def differs(self, stmt: Stmt) -> bool:
        """Whether what the statement itself binds or writes may differ, even where all get to it."""
        return any(map(self.varies, walk.exprs_of(stmt)))

    def diverges(self, stmt: Stmt) -> bool:
        """Whether they may take different arms of this `If`, or different trips of this loop."""
        match stmt:
            case If(condition):
                return self.varies(condition)
            case For(_, bound, body) | While(bound, body):
                return self.varies(bound) or any(map(self._divergent_jumps, body))
        return False

    def _divergent_jumps(self, stmt: Stmt) -> frozenset[str]:
        """The kinds of the jumps by which only some of those who enter `stmt` may leave it."""
        if not walk.escaping_jumps(stmt) or not isinstance(stmt, If | For | While):
            return frozenset()
        kinds = frozenset[str]().union(*(self._divergent_jumps(s) for b in walk.blocks_of(stmt) for s in b))
        return walk.escaping_jumps(stmt) if kinds or self.varies(walk.exprs_of(stmt)[0]) else kinds

    def _visit(self, block: Block, divergent: bool) -> None:
        for stmt in block:
            differs = not isinstance(stmt, If | For | While) and self.differs(stmt)
            if differs:
                self.differing.update(walk.bound_vars(stmt))
            if (differs or divergent) and isinstance(stmt, Store | Call):
                written = (stmt.buffer,) if isinstance(stmt, Store) else walk.written_roots((stmt,))
                self.differing.update(b.root for b in written if b.scope in self.own_scopes)
                if isinstance(stmt, Call):
                    self.uneven_calls[stmt] = None
            if blocks := walk.blocks_of(stmt):
                inside = divergent or differs or self.diverges(stmt)
                for inner in blocks:
                    self._visit(inner, inside)
                divergent = divergent or bool(self._divergent_jumps(stmt))


class Uniformity(Variation):
    """Between the threads of a block."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.body, [kernel.thread] * (kernel.threads > 1))

    def differs(self, stmt: Stmt) -> bool:
        if isinstance(stmt, Call):
            return stmt.op != "block_any"
        return isinstance(stmt, Parallel) or super().differs(stmt)
