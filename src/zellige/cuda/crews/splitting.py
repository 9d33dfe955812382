"""Gives each crew a kernel of its own.

Where several crews reach a statement, each runs its threads' part, and one of them does any tile work.
Barriers between those crews order it with everything else.
"""

from collections.abc import Callable
from dataclasses import replace

from zellige.cuda.attempts import Crew, Lowering
from zellige.cuda.crews import loads, ordering
from zellige.cuda.crews.choosing import choose_crews, fragments, is_crew_work, meets_others, whole_warps
from zellige.cuda.isa import NAMED_BARRIERS, WARP, WARPGROUP
from zellige.ir import Block, Call, If, Region, Role, Stmt, arith, build, walk
from zellige.ir.blocks import when
from zellige.ir.passes import Declined
from zellige.passes.groups import Group, Groups, Threads
from zellige.simt import arena, barriers


def split_crews(s: Lowering) -> Block:
    if s.kernel.threads % WARP:
        raise Declined(f"{s.kernel.threads} threads are no whole number of warps")
    s.viewed |= loads.tiles_in_plain_rows(s.body)
    groups = Groups(s.thread)
    s.body = groups.rewrite(s.body, groups.everyone, _simplifier(s))
    splitter = _Splitter(s, groups)
    body = groups.rewrite(splitter.ordered(s.body, groups.everyone), groups.everyone, splitter.assigned)
    s.crews = tuple(splitter.lowering(body, crew) for crew in splitter.crews)
    held = [root for crew in s.crews for root in dict.fromkeys(f for x in crew.body for f in fragments(x))]
    for fragment in (fragment for fragment in held if held.count(fragment) > 1):
        raise Declined(f"more than one role uses the fragment {fragment.name}", fragment.span)
    return body


def _may_be_among(mbarrier: Region, others: list[Region]) -> bool:
    (own,), places = mbarrier.starts, (box.starts[0] for box in others if box.buffer is mbarrier.buffer)
    return any(place.lo <= own.hi and own.lo <= place.hi for place in places)


def _simplifier(s: Lowering) -> Callable[[Stmt, Group], Block]:
    """Leaves only what the hardware does. A copy expects its own bytes, unless the program does."""
    expected = [call.region(0) for call in walk.calls(s.body, "expect_bytes")]
    delivered = [call.region(2) for call in walk.calls(s.body, "bulk_copy")]

    def simplify(stmt: Stmt, group: Group) -> Block:
        threads = group.threads
        match stmt:
            case Call("bulk_copy") if obstacle := loads.why_not_bulk(s, stmt):
                message = f"{stmt.region(0).buffer.name} is not loaded by TMA: {obstacle}"
                if _may_be_among(stmt.region(2), expected) or threads != whole_warps(threads):
                    raise Declined(message, stmt.span)
                s.note(message, stmt.span)
                return (replace(stmt, op="copy", args=stmt.args[:2]),)
            case Call("bulk_copy", (Region() as tile, _, Region() as mbarrier)):
                s.note(f"{tile.buffer.name} is loaded by TMA", stmt.span)
                size_bytes = arith.product((*tile.tile_shape, tile.dtype.bytes))
                expect = Call("expect_bytes", (mbarrier, size_bytes), span=stmt.span)
                steps = (stmt,) if _may_be_among(mbarrier, expected) else (expect, stmt)
                return when(build.compare("eq", s.thread, min(threads)), steps)
            case Call("expect_bytes" | "deliver_bytes") if not _may_be_among(stmt.region(0), delivered):
                return ()
            case Call("deliver_bytes"):
                if _may_be_among(stmt.region(0), expected):
                    raise Declined("the program counts the bytes of a copy that TMA cannot make", stmt.span)
                return ()
            case Call("barrier") if not meets_others(stmt, threads):
                return (replace(stmt, attrs={}),)
            case Call("barrier" | "named_arrive" | "await_gemms") if threads != whole_warps(threads):
                raise Declined("only a part of a warp gets to what needs all of it", stmt.span)
            case Call("arrive") if stmt.attrs:  # One arrival for them all.
                return when(build.compare("eq", s.thread, min(threads)), (replace(stmt, attrs={}),))
            case Call("block_any"):
                raise Declined("the whole block votes", stmt.span)
        return (stmt,)

    return simplify


class _Splitter:
    def __init__(self, s: Lowering, groups: Groups) -> None:
        self.s, self.groups = s, groups
        self.crews, self.holders = choose_crews(s.body, groups)
        self.placer = ordering.Placer(s, arena.apart(s.body, s.addresses))
        taken = {call.attrs.get("id") for call in walk.calls(s.body, "barrier", "named_arrive")}
        self.free_ids = [number for number in range(NAMED_BARRIERS) if number not in taken]
        self.teams: dict[Threads, int] = {}
        """The threads that meet at each named barrier of ours, with its place among the free ones."""
        self.parting: Stmt | None = None
        """A jump that only some of the threads of several crews take."""

    def _spanned(self, threads: Threads) -> list[Threads]:
        return [crew for crew in self.crews if crew & threads]

    def ordered(self, block: Block, group: Group) -> Block:
        """`block` with the barriers between the crews that run it, and so for the roles inside it."""
        if len(self._spanned(group.threads)) < 2:
            return block

        def visit(stmt: Stmt) -> Stmt:
            diverges = self.placer.uniformity.diverges(stmt)
            self.parting = stmt if diverges and walk.escaping_jumps(stmt) else self.parting
            if isinstance(stmt, Role):
                arms = self.groups.arms(stmt, group) or ()
                return replace(stmt, then=tuple(x for some, arm in arms for x in self.ordered(arm, some)))
            if diverges and any(is_crew_work(x) or barriers.is_barrier(x) for x in walk.statements((stmt,))):
                raise Declined("the threads of several roles may get to tile work apart", stmt.span)
            return walk.map_serial_blocks(stmt, lambda inner: tuple(map(visit, inner)))

        others = () if group is self.groups.everyone else (Role(build.FALSE, ()),)
        placed, _ = self.placer.block((*others, *map(visit, block), *others), ())
        if self.placer.placed_under_divergence:
            raise Declined("the threads of several roles may get to a barrier apart", block[0].span)
        return tuple(stmt for stmt in placed if stmt not in others)

    def _named_barrier(self, threads: Threads) -> dict[str, int]:
        if (position := self.teams.setdefault(threads, len(self.teams))) >= len(self.free_ids):
            raise Declined("no named barrier is left")
        return {"id": self.free_ids[position], "count": len(threads)}

    def assigned(self, stmt: Stmt, group: Group) -> Block:
        """A barrier of several crews gets its name, and their tile work goes to one of them."""
        crews, thread = self._spanned(group.threads), self.s.thread
        if len(crews) < 2 or not (barriers.is_barrier(stmt) or is_crew_work(stmt)):
            return (stmt,)
        if self.parting or sum(map(len, crews)) != len(group.threads):
            raise Declined("threads that work together may not all be there", (self.parting or stmt).span)
        if isinstance(stmt, Call) and stmt.op == "barrier":
            return (replace(stmt, attrs=self._named_barrier(group.threads)),)
        holding = (crew for fragment in fragments(stmt) for crew in crews if crew >= self.holders[fragment])
        # One with fragments has registers to work with.
        crew = next(holding, max(crews, key=lambda crew: (crew in self.holders.values(), len(crew))))
        self.holders |= dict.fromkeys(fragments(stmt), crew)
        if walk.is_call(stmt, "copy", "async_gemm"):  # The barrier that follows must find it done.
            attrs = {name: value for name, value in stmt.attrs.items() if name != "async"}
            stmt = replace(stmt, op=stmt.op.removeprefix("async_"), attrs=attrs)
        inside = build.compare("le", min(crew), thread), build.compare("le", thread, max(crew))
        return when(build.all_of(inside), (stmt,))

    def lowering(self, body: Block, threads: Threads) -> Lowering:
        s, first, budgets = self.s, min(threads), list[int]()

        def rule(stmt: Stmt, group: Group) -> Block:
            match stmt:
                case If(condition, then, otherwise) if arms := self.groups.arms(stmt, group):
                    is_decided = arms[0][0].threads == group.threads
                    return arms[0][1] if is_decided else (If(condition, then, otherwise, span=stmt.span),)
                case Role():
                    return ()
                case Call("set_registers"):
                    budgets.append(stmt.scalar(0).hi)
                    return ()
                case Call("async_gemm"):
                    return (replace(stmt, op="gemm", attrs={**stmt.attrs, "async": True}),)
            return (stmt,)

        own = arith.counter(s.thread.name, len(threads))
        body = self.groups.rewrite(body, Group(threads, build.TRUE), rule)
        body = walk.remove_dead_lets(walk.substituted(body, {s.thread: arith.add(own, first)}))
        counts_copies = bool(walk.calls(body, "async_wait"))  # Before the waits that we add ourselves.
        body = body if s.attempt.forks else tuple(loads.load_all_at_once(s, body))
        kernel = replace(s.kernel, thread=own, threads=len(threads), body=body)
        options = replace(s.options, wgmma=s.options.wgmma and first % WARPGROUP == 0)
        crew = Crew(s, first, self._named_barrier(threads), max(budgets, default=0), counts_copies)
        return replace(s, kernel=kernel, body=body, options=options, crew=crew)
