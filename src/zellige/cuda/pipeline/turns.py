"""Makes the warpgroups of a block take turns at the tensor cores.

Left alone they fall into step: all multiply at once, then all do their other work while the tensor
cores idle. So a token goes round them, through named barriers, and a warpgroup holds it while it
issues a trip's gemms.
"""

from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.isa import WARPGROUP
from zellige.cuda.pipeline.ring import is_bookkeeping
from zellige.ir import Block, Call, Expr, For, Parallel, Stmt, arith, blocks, build, walk
from zellige.simt.barriers import is_barrier

_FIRST_BARRIER = 2
"""0 is the block's and 1 the consumers'."""


def take_turns(s: Lowering) -> Block:
    """The token starts before the body's first run, and is taken in after its last."""
    warpgroup, groups = s.warpgroup, s.warpgroup.hi + 1

    def token(op: str, holder: Expr) -> Stmt:
        return Call(op, (arith.add(holder, _FIRST_BARRIER),), {"count": 2 * WARPGROUP})

    take = token("barrier_wait", warpgroup)
    hand_on = token("barrier_arrive", arith.floormod(arith.add(warpgroup, 1), groups))

    def rule(loop: For) -> Block | None:
        if not (issue := _issuing_part(loop.body)):
            return None
        (start, stop), block = issue, loop.body
        return (replace(loop, body=(*block[:start], take, *block[start:stop], hand_on, *block[stop:])),)

    turning = walk.rewrite_outside_parallel(s.body, walk.only(For, rule))
    if groups == 1 or take not in walk.statements(turning):
        return s.body
    s.before = blocks.when(build.compare("eq", warpgroup, groups - 1), (token("barrier_arrive", arith.ZERO),))
    s.after = *blocks.when(build.compare("eq", warpgroup, 0), (token("barrier_wait", arith.ZERO),)), *s.after
    return turning


def _issuing_part(body: Block) -> tuple[int, int] | None:
    """Where a trip issues all its gemms, if they stand together and other work follows them."""
    ops = [stmt.op if isinstance(stmt, Call) else None for stmt in body]
    may_stall = any(map(walk.escaping_jumps, body)) or any(map(is_barrier, walk.statements(body)))
    if may_stall or walk.calls(body, "cluster_wait") or "wgmma_fence" not in ops:
        return None
    start, stop = ops.index("wgmma_fence"), len(ops) - ops[::-1].index("wgmma_commit")
    inside = (stmt for stmt in body[start:stop] if not is_bookkeeping(stmt))
    if walk.holds(inside, Parallel):
        return None
    return (start, stop) if any(isinstance(stmt, Parallel) for stmt in body[stop:]) else None
