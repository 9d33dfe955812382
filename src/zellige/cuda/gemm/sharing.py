"""Lets neighbouring wgmmas share one fence."""

from dataclasses import replace

from zellige.cuda.pipeline.ring import Release, is_bookkeeping
from zellige.ir import Block, Call, For, Let, Stmt, walk


def share_fences(block: Block) -> Block:
    """One fence serves two gemms if nothing that could touch their registers stands between them."""
    result: list[Stmt] = []
    open_fence: int | None = None
    for stmt in block:
        op = stmt.op if isinstance(stmt, Call) else None
        may_share = op == "wgmma_fence"
        if may_share and open_fence is not None and (parts := _waits_first(result[open_fence + 1 :])):
            first = result[open_fence]
            assert isinstance(first, Call) and isinstance(stmt, Call)
            fence = replace(first, args=tuple(dict.fromkeys((*first.args, *stmt.args))))
            result[open_fence:] = *parts[0], fence, *parts[1]
            open_fence = None
            continue
        is_issue = all(isinstance(s, For) or walk.is_call(s, "wgmma") for s in walk.statements((stmt,)))
        if may_share:
            open_fence = len(result)
        elif not (op == "wgmma_commit" or is_issue or is_bookkeeping(stmt)):
            open_fence = None
        result.append(walk.map_serial_blocks(stmt, share_fences))
    return tuple(result)


def _waits_first(between: list[Stmt]) -> tuple[list[Stmt], list[Stmt]] | None:
    """What must move before a shared fence, and what stays behind it. None if that cannot be.

    An mbarrier wait is a loop, and after a loop ptxas 13.0 wants a new fence.
    """
    if not any(walk.is_call(stmt, "mbarrier_wait") for stmt in between):
        return [], between
    moved: list[Stmt] = [s for s in between if isinstance(s, Let) or walk.is_call(s, "mbarrier_wait")]
    rest = [stmt for stmt in between if stmt not in moved]
    hands_back = any(isinstance(stmt, Release) for stmt in rest)
    is_stuck = hands_back or not walk.written_roots(rest).isdisjoint(walk.buffers(moved))
    return None if is_stuck else (moved, rest)
