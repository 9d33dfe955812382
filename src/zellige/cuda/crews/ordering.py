"""The barriers of roles.

Threads that run a statement together get barriers as anywhere else, and a signal of some of them speaks
for all. So they meet before some arrive, and after some have waited. Nothing else orders two roles.
"""

from zellige.cuda.attempts import Lowering
from zellige.ir import Block, If, Role, Stmt, walk
from zellige.ir.passes import Declined
from zellige.ir.synchronisation import Mbarriers
from zellige.passes.groups import is_on_thread_index
from zellige.simt import barriers, normalize
from zellige.simt.arena import Arena
from zellige.simt.barriers import Pending
from zellige.simt.footprints import Footprint, single_thread


def mbarriers_of(block: Block) -> list[Mbarriers]:
    return [buffer for buffer in walk.buffers(block) if isinstance(buffer, Mbarriers)]


class Placer(barriers.Placer):
    """For a crew or the whole. It does not look into a `Role`, which may touch anything."""

    def __init__(self, s: Lowering, arena: Arena) -> None:
        super().__init__(s, arena, mbarriers_of(s.whole.body))
        self._written = [root for root in walk.roots(walk.writes(s.whole.body)) if self._counts(root)]
        if walk.calls(s.body, "lagging_copy"):  # Its stores still look like ordinary ones.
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
            watched = self.ignored if walk.is_call(stmt, "await_phase") else []
            return (), tuple(Footprint(each, False, owner=owner) for each in watched)
        is_chosen = only is not None or is_role or is_on_thread_index(stmt, self.thread)
        if not is_chosen and walk.calls((stmt,), "bulk_copy"):
            raise Declined("the thread that starts a TMA copy may not get there", stmt.span)
        owner, kind = (None, "roles") if is_role else (owner, None)
        anything = tuple(Footprint(root, True, (), owner, kind) for root in self._written)
        arrivals = (Footprint(c.region(0).buffer, True, owner=owner) for c in walk.calls((stmt,), "arrive"))
        meets = is_role or any(barrier.attrs for barrier in walk.calls((stmt,), "barrier"))
        releases = meets or walk.calls((stmt,), "arrive", "named_arrive")
        acquires = meets or walk.calls((stmt,), "await_phase")
        return (*anything, *arrivals) if releases else (), anything if acquires else ()


def order_accesses(s: Lowering) -> Block:
    placer = Placer(s, s.whole.arena)
    body = placer.converged(placer.block(s.body, ())[0])
    for vote in walk.calls(body, "block_any"):
        raise Declined("the threads of a role may get to tile work or a barrier apart", vote.span)
    return body
