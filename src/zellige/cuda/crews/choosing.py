"""Cuts a block into crews, and says which of them holds each fragment."""

import itertools
from collections import Counter

from zellige.cuda.isa import WARP
from zellige.ir import Block, Buffer, Stmt, walk
from zellige.ir.passes import Declined
from zellige.passes.groups import Groups, Threads


def is_crew_work(stmt: Stmt) -> bool:
    """Whether threads share it out. One thread issues a bulk copy, and each counts its own groups."""
    return walk.is_shared_work(stmt) and walk.spec(stmt).orders is None and walk.spec(stmt).proxy != "async"


def whole_warps(threads: Threads) -> Threads:
    return frozenset(warp * WARP + lane for warp in {t // WARP for t in threads} for lane in range(WARP))


def fragments(stmt: Stmt) -> list[Buffer]:
    return [root for root in walk.roots(walk.accesses((stmt,))) if root.scope == "fragment"]


def choose_crews(body: Block, groups: Groups) -> tuple[list[Threads], dict[Buffer, Threads]]:
    """The crews in the order of their threads, and for each fragment the fewest threads that work on it.

    Those with the largest fragments come first, then those with other tile work, then the fewest that
    wait together. What is left between them makes up further crews.
    """
    everyone = groups.everyone.threads
    placed = [(stmt, group.threads) for stmt, group in groups.statements(body, groups.everyone)]
    work = sorted(((s, who) for s, who in placed if is_crew_work(s)), key=lambda pair: -len(pair[1]))
    holders = {fragment: who for stmt, who in work for fragment in fragments(stmt)}
    bits = Counter[Threads]()
    for fragment, who in holders.items():
        bits[who] += fragment.size * fragment.dtype.bits
    waiting = [who for stmt, who in placed if walk.is_call(stmt, "await_phase") or meets_others(stmt, who)]
    signals = [(stmt, who) for stmt, who in placed if walk.is_call(stmt, "arrive", "await_phase")]

    def inner_wait(crew: Threads) -> Stmt | None:
        """One that another part of the crew may have to end, which the crew's barriers would hold up."""
        parts = [(stmt, who & crew) for stmt, who in signals if who & crew and not who >= crew]
        arriving = {who for stmt, who in parts if stmt.op == "arrive"}
        return next((s for s, who in parts if s.op != "arrive" and any(map(who.isdisjoint, arriving))), None)

    candidates = (
        *(who for who, _ in bits.most_common() if who != everyone or not inner_wait(who)),
        *(who for _, who in work if who != everyone),
        *sorted(waiting, key=len),
    )
    crew_of: dict[int, Threads] = {}
    for who in map(whole_warps, candidates):
        if max(who) - min(who) < len(who) and who.isdisjoint(crew_of):
            crew_of |= dict.fromkeys(who, who)
    crews = [frozenset(run) for _, run in itertools.groupby(sorted(everyone), crew_of.get)]

    for wait in filter(None, map(inner_wait, crews)):
        raise Declined("threads that share a warp or a tile wait for each other", wait.span)
    return crews, holders


def meets_others(stmt: Stmt, threads: Threads) -> bool:
    return walk.is_call(stmt, "barrier") and stmt.attrs.get("count", 0) > len(threads)
