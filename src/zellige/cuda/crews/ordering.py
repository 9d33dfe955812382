"""The barriers and proxy fences of roles.

Threads that run a statement together get barriers as anywhere else, and a signal of some of them speaks
for all. So they meet before some arrive, and after some have waited. Nothing else orders two roles.
"""

from collections.abc import Collection
from dataclasses import replace

from zellige.ir import Block, Buffer, Call, For, If, Jump, Kernel, Parallel, Role, Stmt, While, walk
from zellige.ir.passes import Declined
from zellige.ir.synchronisation import Mbarriers
from zellige.passes.groups import is_on_thread_index
from zellige.simt import barriers, loops, normalize
from zellige.simt.arena import Arena
from zellige.simt.assumptions import Assumptions
from zellige.simt.barriers import Pending
from zellige.simt.footprints import Footprint, single_thread

_ARRIVALS = "arrive", "cluster_arrive"


def mbarriers_of(block: Block) -> list[Mbarriers]:
    return [buffer for buffer in walk.buffers(block) if isinstance(buffer, Mbarriers)]


class Placer(barriers.Placer):
    """For a part of `whole`. It does not look into a `Role`, which may touch anything."""

    def __init__(self, kernel: Kernel, whole: Block, arena: Arena, assumptions: Assumptions) -> None:
        self._mbarriers = mbarriers_of(whole)
        super().__init__(kernel, arena, assumptions, barriers.Hazards(self._mbarriers))
        self._written = [root for root in walk.roots(walk.writes(whole)) if self._counts(root)]
        if walk.calls(kernel.body, "lagging_copy"):  # Its stores still look like ordinary ones.
            self._in_flight = tuple(Footprint(root, True) for root in self._written)

    def block(self, block: Block, pending: Pending) -> tuple[Block, Pending]:
        result: list[Stmt] = []
        for stmt in block:
            needs, leaves = self._beyond_its_accesses(stmt)
            others = (each for each in pending if not (isinstance(stmt, Role) and each.combines == "roles"))
            if self._clash(others, needs):
                result.append(self._barrier(stmt))
                pending = ()
            if isinstance(stmt, Role) or walk.is_call(stmt, "bulk_copy"):
                result.append(stmt)
            else:
                placed, pending = super().block((normalize.with_test_inside(stmt),), pending)
                result += placed
            if walk.is_call(stmt, "barrier") and not self._divergent:
                pending = ()
            pending = tuple(dict.fromkeys((*pending, *leaves)))
        return tuple(result), pending

    def _beyond_its_accesses(self, stmt: Stmt) -> tuple[Pending, Pending]:
        """What must be over before `stmt`, and what it leaves for later statements to wait for."""
        only = self._only
        if only is None and isinstance(stmt, If) and not stmt.otherwise:
            only = single_thread(stmt.condition, self.thread)
        owner = None if only is None else ("only", only)
        if walk.is_call(stmt, "bulk_copy"):  # Its mbarrier orders what it writes.
            signalled = Footprint(stmt.region(2).buffer, False, owner=("only", only or 0))
            return self._own(stmt), (*(each for each in self._own(stmt) if not each.is_write), signalled)
        is_role = isinstance(stmt, Role)
        if not is_role and not any(map(self.uniformity.varies, walk.exprs_of(stmt))):
            # A thread that lagged behind the others' arrivals could miss the phase that it waits for.
            watched = self._mbarriers if walk.is_call(stmt, "await_phase") else []
            return (), tuple(Footprint(each, False, owner=owner) for each in watched)
        is_chosen = only is not None or is_role or is_on_thread_index(stmt, self.thread)
        if not is_chosen and walk.calls((stmt,), "bulk_copy"):
            raise Declined("the thread that starts a TMA copy may not get there", stmt.span)
        owner, kind = (None, "roles") if is_role else (owner, None)
        anything = tuple(Footprint(root, True, None, owner, kind) for root in self._written)
        arrivals = (Footprint(c.region(0).buffer, True, owner=owner) for c in walk.calls((stmt,), "arrive"))
        calls = [inner for inner in walk.statements((stmt,)) if isinstance(inner, Call)]
        meets = is_role or any(call.op == "barrier" and call.attrs for call in calls)
        releases = meets or any(call.op in ("arrive", "named_arrive") for call in calls)
        acquires = meets or any(call.op == "await_phase" for call in calls)
        return (*anything, *arrivals) if releases else (), anything if acquires else ()


def fence_proxies(body: Block, read: Collection[Buffer], filled: Collection[Buffer]) -> Block:
    """Fence ordinary accesses before the next signal or barrier, if wgmma reads or TMA fills their tile."""
    late = walk.written_roots(loops.async_loads(body))

    def needs_a_fence(stmt: Stmt) -> bool:
        if walk.is_call(stmt, "async_wait"):
            return not late.isdisjoint((*read, *filled))
        if walk.spec(stmt).proxy == "async" or walk.is_call(stmt, "wgmma_wait"):
            return False
        found = walk.accesses((stmt,)) if isinstance(stmt, Parallel) else walk.own_accesses(stmt)
        is_async = getattr(stmt, "is_async", False)
        return not is_async and any(a.buffer.root in (*filled, *(read if a.is_write else ())) for a in found)

    def visit(block: Block, is_owed: bool) -> tuple[Block, bool]:
        result: list[Stmt] = []
        for stmt in block:
            hands_over = walk.spec(stmt).orders in ("block", "named") or walk.is_call(stmt, *_ARRIVALS)
            if is_owed and (hands_over or isinstance(stmt, Jump)):
                result.append(Call("fence_proxy_async", span=stmt.span))
                is_owed = False
            is_owed = is_owed or needs_a_fence(stmt)
            if isinstance(stmt, If):
                (then, first), (otherwise, second) = (visit(arm, is_owed) for arm in walk.blocks_of(stmt))
                stmt, is_owed = replace(stmt, then=then, otherwise=otherwise), first or second
            elif isinstance(stmt, For | While):
                inner, at_end = visit(stmt.body, is_owed)
                inner = visit(stmt.body, True)[0] if at_end and not is_owed else inner
                stmt, is_owed = replace(stmt, body=inner), is_owed or at_end
            result.append(stmt)
        return tuple(result), is_owed

    return visit(body, False)[0]
