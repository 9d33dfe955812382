"""TileLang's targets "c" and "llvm" give a block one thread, and ours as many as any other target does."""

from collections.abc import Mapping

from zellige.errors import UnsupportedError
from zellige.ir import Block, Func, Kernel, Parallel, Var, walk


def refuse_repeated_atomics(func: Func, target: object) -> None:
    def check(block: Block, thread: Var) -> None:
        for stmt in block:
            if walk.is_call(stmt, "atomic") and stmt.attrs["op"] in ("add", "bit_xor"):
                raise UnsupportedError(
                    f"every thread makes this update, but TileLang's target {target!r} has just one",
                    stmt.span,
                    hint='give T.Kernel threads=1, or name the target "cpu" to count every thread',
                )
            if not isinstance(stmt, Parallel) and all(thread not in e.vars for e in walk.exprs_of(stmt)):
                for inner in walk.blocks_of(stmt):
                    check(inner, thread)

    if str(target.get("kind") if isinstance(target, Mapping) else target).strip() in ("c", "llvm"):
        for kernel in walk.statements(func.body):
            if isinstance(kernel, Kernel) and kernel.threads > 1:
                check(kernel.body, kernel.thread)
