"""Refuses a kernel that NVRTC would take many minutes over: its time grows faster than the code does."""

from zellige.errors import ResourceError
from zellige.ir import Block, Const, For, Stmt, walk

MOST_STATEMENTS = 100_000


def _unrolled_size(stmt: Stmt) -> int:
    inside = sum(_unrolled_size(inner) for block in walk.blocks_of(stmt) for inner in block)
    if isinstance(stmt, For) and stmt.kind in ("unroll", "vectorized") and isinstance(stmt.extent, Const):
        return inside * max(stmt.extent.lo, 0)
    return inside + 1


def require_compilable_size(name: str, body: Block) -> None:
    if (size := sum(map(_unrolled_size, body))) > MOST_STATEMENTS:
        largest = max((stmt for stmt in walk.statements(body) if stmt.span), key=_unrolled_size, default=None)
        raise ResourceError(
            f"{name} unrolls to {size:,} statements for each thread, and the limit is {MOST_STATEMENTS:,}",
            largest.span if largest else None,
            hint="use smaller fragments or more threads, and T.serial in place of T.unroll or a Python loop",
        )
