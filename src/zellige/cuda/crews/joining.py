"""Shares out a block's memory and registers among its crews, and puts their instructions into one body."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.crews import loads, ordering
from zellige.cuda.isa import WARP, WARPGROUP
from zellige.cuda.pipeline import occupancy, roles
from zellige.ir import Block, Call, If, Let, arith, build, walk
from zellige.ir.blocks import when
from zellige.ir.passes import Declined
from zellige.simt import addresses, arena, barriers

_BUDGETS = range(24, 257, 8)
"""What setmaxnreg takes."""
_LEAN_REGISTERS = 56
"""What a role needs beside its fragments and arrays, for addresses, counters and temporaries."""
_RENAMED = {
    "arrive": "mbarrier_arrive",
    "await_phase": "mbarrier_wait",
    "commit_gemms": "wgmma_commit",
    "expect_bytes": "mbarrier_expect",
    "expect_copies": "cp_async_arrive",
}


def issue_signals(s: Lowering) -> Block:
    def rule(call: Call) -> Iterable[Call] | None:
        if call.op == "bulk_copy":
            return loads.tma_loads(s, call)
        if call.op == "barrier" and s.crew and barriers.is_barrier(call):
            return (replace(call, attrs=s.crew.barrier),)
        if call.op == "named_arrive":
            number = arith.lift(call.attrs["id"])
            return (Call("barrier_arrive", (number,), {"count": call.attrs["count"]}, span=call.span),)
        return (replace(call, op=_RENAMED[call.op]),) if call.op in _RENAMED else None

    return walk.rewrite_statements(s.body, walk.only(Call, rule))


def allocate(s: Lowering) -> None:
    """Crews run at the same time, so no two buffers share space."""
    s.arena = arena.apart(s.everything, s.addresses)
    if s.arena.size_bytes > s.target.shared_bytes_per_block:
        raise Declined(f"side by side they need {s.arena.size_bytes:,} bytes of shared memory")


def _budgets(s: Lowering) -> list[int]:
    """The registers of each warpgroup's threads, or nothing if all keep theirs. Sets the occupancy."""
    threads, hinted = s.kernel.threads, s.kernel.hints.get("min_blocks")
    if s.attempt.forks:
        return []
    s.occupancy = occupancy.Occupancy(hinted or 1)
    if threads % WARPGROUP or "setmaxnreg" not in s.target.features or not s.attempt.uses_wgmma:
        return []
    stated, wanted = [0] * (threads // WARPGROUP), [0] * (threads // WARPGROUP)
    for part in s.crews:
        assert part.crew
        arrays = (b for b in walk.buffers(part.kernel.body) if b.scope == "local" and b.size > 4)
        bits = occupancy.fragment_bits(part.layouts) + sum(8 * array.size_bytes for array in arrays)
        own = _LEAN_REGISTERS + bits // addresses.WORD_BITS
        for group in {t // WARPGROUP for t in range(part.crew.first, part.crew.first + part.kernel.threads)}:
            stated[group], wanted[group] = max(stated[group], part.crew.registers), max(wanted[group], own)
    if any(stated):
        given = occupancy.registers_at_launch(threads, s.occupancy.blocks)
        counts = [count or given for count in stated]
        if sum(counts) <= given * len(counts) and set(counts) <= set(_BUDGETS):
            return counts if given < _BUDGETS[-1] else []
        s.note(f"T.set_max_nreg is ignored: {counts} is no way to share {given} registers each")
    most = min(occupancy.blocks_that_fit(s.arena.size_bytes, s.target), occupancy.MOST_THREADS // threads)
    lean = wanted.count(_LEAN_REGISTERS)
    for blocks in [hinted] if hinted else range(max(most, 1), 0, -1):
        s.occupancy, given = occupancy.Occupancy(blocks), occupancy.registers_at_launch(threads, blocks)
        if given >= min(max(wanted), _BUDGETS[-1]):
            return []
        if 0 < lean < len(wanted) and given >= max(_LEAN_REGISTERS, *(c.least_registers for c in s.crews)):
            share = (given * len(wanted) - _LEAN_REGISTERS * lean) // (len(wanted) - lean) // 8 * 8
            if share >= max(wanted) or blocks == (hinted or 1):
                return [count if count == _LEAN_REGISTERS else min(share, 240) for count in wanted]
    return []


def initialisations(s: Lowering, body: Block) -> list[Call]:
    return [
        Call("mbarrier_init", (build.region(s.addresses.flat(array), (at,)),), {"count": count})
        for array in ordering.mbarriers_of(body)
        for at, count in enumerate(array.counts)
    ]


def join_crews(s: Lowering) -> Block:
    budgets, warp = _budgets(s), arith.counter("warp", s.kernel.threads // WARP)
    firsts = [0, *itertools.accumulate(crew.kernel.threads for crew in s.crews)]

    def chain(arms: Sequence[tuple[int, Block]]) -> Block:
        """Each arm comes with the end of its threads. ptxas wants them in one `if` and its `else`."""
        (end, arm), *rest = arms
        return (If(build.compare("lt", warp, end // WARP), arm, chain(rest)),) if rest else arm

    # All the warps of a warpgroup must run one setmaxnreg, so crews that share a warpgroup part after it.
    units, arms, start = list[tuple[int, Block]](), list[tuple[int, Block]](), 0
    given = occupancy.registers_at_launch(s.kernel.threads, s.occupancy.blocks if s.occupancy else 1)
    for crew, first, end in zip(s.crews, firsts, firsts[1:], strict=False):
        own = Let(crew.thread, arith.sub(s.thread, first))
        arms.append((end, (own, *roles.with_warpgroup(crew.body, crew.warpgroup, crew.thread))))
        who = f"threads {first} to {end - 1} run side by side with the others"
        s.note(who + (f", with {budgets[first // WARPGROUP]} registers" if budgets else ""))
        if end % WARPGROUP == 0 or end == s.kernel.threads:
            count = min(budgets[start // WARPGROUP : end // WARPGROUP], default=given)
            change = Call("set_max_registers", attrs={"count": count, "increase": count > given})
            units.append((end, (*[change] * (count != given), *chain(arms))))
            arms, start = [], end

    setup = [Call("prefetch_tensor_map", attrs={"map": number}) for number in range(len(s.tensor_maps))]
    setup += initialisations(s, s.body)
    s.layouts = {tile: layout for crew in s.crews for tile, layout in crew.layouts.items()}
    # ptxas keeps descriptors that recur in registers, and spills, unless they are constants.
    ops = {stmt.op for stmt in walk.statements(s.everything) if isinstance(stmt, Call)}
    fix = [Call("fix_arena")] * ("wgmma" in ops and ops.isdisjoint(("extern", "extern_reading")))
    s.crews = ()
    ready = (*when(build.compare("eq", s.thread, 0), (*setup, Call("fence_proxy_async"))), Call("barrier"))
    bind = roles.bind_uniformly(warp, arith.floordiv(s.thread, WARP))
    return *fix, *ready * bool(setup or s.kernel.cluster), *bind, *chain(units)
