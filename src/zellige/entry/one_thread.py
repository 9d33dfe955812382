"""TileLang's targets "c" and "llvm" give a block one thread, and ours as many as any other target does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from zellige.ir import Block, Kernel, arith, walk

if TYPE_CHECKING:
    from zellige.language.program import PrimFunc


def _with_one_thread(kernel: Kernel) -> Block | None:
    work = (stmt for stmt in walk.statements(kernel.body) if not walk.is_call(stmt, "barrier"))
    if kernel.thread in walk.free_vars(kernel.body) or {"warp", "block"} & {walk.spec(s).level for s in work}:
        return None
    return (replace(kernel, thread=arith.counter(kernel.thread.name, 1), threads=1),)


def with_threads_of(target: object, program: PrimFunc) -> PrimFunc:
    """On those targets a kernel that never tells its threads apart has one, so an atomic counts once."""
    if str(target.get("kind") if isinstance(target, Mapping) else target).strip() not in ("c", "llvm"):
        return program
    body = walk.rewrite_statements(program.func.body, walk.only(Kernel, _with_one_thread))
    resized = program.resized
    again = None if resized is None else lambda sizes: with_threads_of(target, resized(sizes))
    return replace(program, func=replace(program.func, body=body), resized=again)
