"""Finds roles in a plain kernel: the arms of a branch on the thread index that share no data.

In lockstep the whole block would run one arm and then the other. Side by side they mean the same.
"""

import itertools
import math
from collections.abc import Iterator

from zellige.cuda.attempts import Lowering
from zellige.cuda.crews.choosing import is_crew_work, meets_others, whole_warps
from zellige.cuda.isa import WARP
from zellige.ir import Block, Call, For, Kernel, Parallel, Role, Stmt, Store, arith, build, walk
from zellige.ir.blocks import when
from zellige.ir.passes import Declined
from zellige.passes.groups import Group, Groups, is_on_thread_index
from zellige.passes.uniformity import Uniformity


def _with_chores_on_one_warp(kernel: Kernel) -> Block:
    """The first warp takes the block's tile work that has no more than an element for each of its lanes."""

    def is_chore(stmt: Stmt) -> bool:
        inside, touched = list(walk.statements((stmt,))), walk.accesses((stmt,))
        if not all(isinstance(s, Parallel | Store | For) or walk.spec(s).level == "tile" for s in inside):
            return False
        sizes = [arith.product(s.extents).hi for s in inside if isinstance(s, Parallel)]
        sizes += (math.prod(a.extents or ()) for a in touched if a.extents or a.buffer.scope == "fragment")
        is_own = any(access.buffer.scope == "local" for access in touched)
        is_own |= any(map(uniformity.varies, walk.free_vars((stmt,))))
        return not is_own and 0 < max(sizes, default=0) <= WARP

    if not any(is_on_thread_index(stmt, kernel.thread) for stmt in walk.statements(kernel.body)):
        return kernel.body
    uniformity, first = Uniformity(kernel), build.compare("lt", kernel.thread, WARP)
    runs = itertools.groupby(kernel.body, is_chore)
    return tuple(stmt for are_chores, run in runs for stmt in (when(first, run) if are_chores else run))


def may_fork(kernel: Kernel) -> bool:
    """Whether all tile work lies with separate groups of warps. A crew would be slow at the block's own."""
    groups, body = Groups(kernel.thread), _with_chores_on_one_warp(kernel)
    placed = [(stmt, group.threads) for stmt, group in groups.statements(body, groups.everyone)]
    teams = {who for stmt, who in placed if is_crew_work(stmt)}
    are_apart = all(a.isdisjoint(b) for a, b in itertools.combinations(teams, 2))
    are_warps = len(teams) > 1 and all(team == whole_warps(team) for team in teams)
    return are_warps and are_apart and not any(itertools.starmap(meets_others, placed))


def fork(s: Lowering) -> Block:
    """Nothing orders one role before the next, so each branch follows a barrier unless it needs none."""
    groups = Groups(s.kernel.thread)

    def meet(a: Block, b: Block) -> bool:
        touched = ([each for each in walk.accesses(arm) if each.buffer.in_memory] for arm in (a, b))
        pairs = [(x.buffer, y.buffer) for x, y in itertools.product(*touched) if x.is_write or y.is_write]
        tensors = ((x, y) for x, y in pairs if x.scope == y.scope == "global")
        return any(x.root is y.root for x, y in pairs) or any(s.assumptions.may_overlap(*p) for p in tensors)

    def visit(block: Block, group: Group) -> Iterator[Stmt]:
        running: list[tuple[Group, Block]] = []
        for stmt in block:
            arms = groups.arms(stmt, group)
            if not arms or not any(map(is_crew_work, walk.statements((stmt,)))):
                running = []
                yield walk.map_serial_blocks(stmt, lambda inner: visit(inner, group))
                continue
            if walk.escaping_jumps(stmt) or (len(arms) > 1 and meet(*walk.blocks_of(stmt))):
                raise Declined("one arm of the branch depends on the other", stmt.span)
            others = ((a, b) for some, a in running for new, b in arms if some.threads != new.threads)
            if not running or any(itertools.starmap(meet, others)):
                running = []
                yield Call("barrier", span=stmt.span)
            running += arms
            yield from (Role(some.condition, tuple(visit(arm, some)), span=stmt.span) for some, arm in arms)

    body = visit(_with_chores_on_one_warp(s.current), groups.everyone)
    return tuple(itertools.dropwhile(lambda stmt: walk.is_call(stmt, "barrier"), body))
