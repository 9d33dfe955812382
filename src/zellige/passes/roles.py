"""The fallback for roles, which runs them in order.

A *role* is a set of threads that conditions on the thread index pick out. Roles meet at mbarriers,
and a program without races means the same in every order that those allow. The whole block takes on
each role's tile operations, and only the statements of single threads stay under their conditions.

If no wait would block in source order, the barriers are simply dropped. Otherwise the roles become
coroutines that take turns, each running until it must wait.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from zellige import dtypes
from zellige.errors import UnsupportedError
from zellige.ir import arith, build, walk
from zellige.ir.blocks import assign
from zellige.ir.expr import Buffer, Const, Expr, Load, Var
from zellige.ir.ops import WARP
from zellige.ir.stmt import Block, Call, For, If, Jump, Kernel, Let, Parallel, Role, Stmt, Store, While
from zellige.ir.synchronisation import Mbarriers, features_of
from zellige.passes import coroutines, lockstep
from zellige.passes.groups import Group, Groups, Threads, mentions, private_state

_MOST_REHEARSED_STEPS = 20_000
_SIGNALS = "arrive", "await_phase"
_HASH_FACTOR = 0x9E3779B1
"""Odd, so that multiplying by it loses no bits."""
_APART = "only some threads jumped in a loop that roles share: give each role a loop of its own"
_STUCK = "every thread is waiting at an mbarrier"


def without_roles(kernel: Kernel) -> Kernel:
    if "roles" not in features_of(kernel):  # They were those of a cluster that has been folded.
        return kernel
    return replace(kernel, body=serialise([kernel.body], kernel.thread)).with_automatic_barriers()


def _mbarrier(signal: Call) -> tuple[Mbarriers, Expr]:
    operand = signal.region(0)
    assert isinstance(operand.buffer, Mbarriers)
    return operand.buffer, operand.starts[0]


def _count(barriers: Mbarriers, position: Expr) -> Expr:
    count = arith.lift(barriers.counts[-1])
    for number, other in enumerate(barriers.counts[:-1]):
        count = build.select(build.compare("eq", position, number), arith.lift(other), count)
    return count


def open_phase(barriers: Mbarriers, position: Expr) -> Expr:
    """The phase that an arrival would join. `serialise` turns its load into one of a tally of arrivals."""
    return arith.floordiv(build.cast(Load(barriers, (position,)), dtypes.index), _count(barriers, position))


def serialise(bodies: Sequence[Block], thread: Var) -> Block:
    """One body in place of `bodies`, which run side by side and each on a whole block's threads."""
    parts = [_Roles(Groups(thread), walk.remove_dead_lets(body)) for body in bodies]
    in_order = [part.spread(part.body, part.everyone) for part in parts]
    whole = tuple(stmt for block in in_order for stmt in block)
    signals = [call for part in parts for call in walk.calls(part.body, *_SIGNALS)]
    # Every thread keeps the same tally, modulo two phases, in a copy of its own.
    mbarriers = dict.fromkeys(signal.region(0).buffer for signal in signals)
    tallies = {each: build.buffer("arrivals", dtypes.int32, each.shape, "local") for each in mbarriers}
    if _never_blocks(whole):
        return walk.with_buffers(walk.expand_calls(whole, lambda signal: (), *_SIGNALS), tallies)
    in_turns, *others = (part.in_turns(part.body) for part in parts)
    if others and any(part.has_coroutines for part in parts):
        message = "the blocks of a cluster exchange data, and groups of their threads wait for each other"
        hint = "write the producer and the consumer as one T.Pipelined loop"
        raise UnsupportedError(message, signals[0].span, hint=hint)
    if others:
        in_turns = coroutines.interleave(in_order, _readiness, _STUCK, signals[0].span)
    zero = build.const(0, dtypes.int32)
    zeros = [Store(tally, (arith.lift(i),), zero) for tally in tallies.values() for i in range(tally.size)]
    return (*zeros, *walk.with_buffers(walk.expand_calls(in_turns, _as_arithmetic, *_SIGNALS), tallies))


def _readiness(stmt: Stmt) -> Expr | None:
    """For a wait, the condition under which it passes."""
    if not walk.is_call(stmt, "await_phase"):
        return None
    return build.compare("ne", open_phase(*_mbarrier(stmt)), stmt.scalar(1))


def _as_arithmetic(stmt: Call) -> Block:
    if (is_ready := _readiness(stmt)) is not None:
        return (Call("assert", (is_ready,), {"message": _STUCK, "terse": True}, span=stmt.span),)
    barriers, position = _mbarrier(stmt)
    tally = arith.add(build.cast(Load(barriers, (position,)), dtypes.index), stmt.attrs["arrivals"])
    wrapped = arith.floormod(tally, arith.mul(_count(barriers, position), 2))
    return (Store(barriers, (position,), build.cast(wrapped, dtypes.int32), span=stmt.span),)


def _never_blocks(body: Block) -> bool:
    """Plays the signals in source order, as far as constants decide them."""
    arrivals, steps = Counter[tuple[Buffer, int]](), itertools.count()
    signalling = {stmt for stmt in walk.statements(body) if walk.calls((stmt,), *_SIGNALS)}

    def passes(stmt: Stmt, known: dict[Var, Expr]) -> bool:
        if stmt not in signalling:
            return True
        operands = [walk.substitute(expr, known) for expr in walk.exprs_of(stmt)]
        if next(steps) >= _MOST_REHEARSED_STEPS or not all(isinstance(value, Const) for value in operands):
            return False
        first = operands[0].lo
        match stmt:
            case If(_, then, otherwise):
                return all(passes(inner, known) for inner in (then if first else otherwise))
            case For(var, _, block) if not walk.holds(block, Jump):
                return all(passes(s, known | {var: arith.lift(trip)}) for trip in range(first) for s in block)
            case Call() if 0 <= first < (barriers := _mbarrier(stmt)[0]).size:
                if stmt.op == "await_phase":
                    return arrivals[barriers, first] // barriers.counts[first] % 2 != operands[1].lo
                arrivals[barriers, first] += stmt.attrs["arrivals"]
                return True
        return False

    return all(passes(stmt, {}) for stmt in body)


def _with_plain_signals(body: Block, groups: Groups) -> Block:
    """A named barrier at which roles meet is an mbarrier whose threads wait for the phase that they join."""
    named: dict[tuple[int, int], Mbarriers] = {}

    def rule(stmt: Stmt, group: Group) -> Block:
        if walk.is_call(stmt, *_SIGNALS):
            return _for_each_group_of_warps(stmt, groups.thread)
        if not (walk.is_call(stmt, "barrier", "named_arrive") and (count := stmt.attrs.get("count"))):
            return (stmt,)
        if count <= len(group.threads) and stmt.op == "barrier":
            return (stmt,)
        barriers = named.setdefault((stmt.attrs["id"], count), Mbarriers("named", (count,)))
        arrive = Call("arrive", (build.whole(barriers),), span=stmt.span)
        if stmt.op == "named_arrive":
            return (arrive,)
        phase = arith.counter("phase", 2)
        joined = Let(phase, arith.floormod(open_phase(barriers, arith.ZERO), 2), span=stmt.span)
        return joined, arrive, Call("await_phase", (*arrive.args, phase), span=stmt.span)

    return groups.rewrite(body, groups.everyone, rule)


def _for_each_group_of_warps(signal: Call, thread: Var) -> Block:
    """Where warps pick different mbarriers, as in `full[thread // 128]`, each group becomes a role."""
    (barriers, position), lane = _mbarrier(signal), arith.counter("lane", WARP)
    if thread not in position.vars:
        return (signal,)
    warps: defaultdict[Expr, list[int]] = defaultdict(list)
    for warp in range(thread.hi // WARP + 1):
        warps[walk.substitute(position, {thread: arith.add(lane, warp * WARP)})].append(warp)
    if any(lane in own.vars for own in warps):
        return (signal,)
    branches = []
    for own, members in warps.items():
        is_member = build.any_of(build.compare("eq", arith.floordiv(thread, WARP), warp) for warp in members)
        own_signal = replace(signal, args=(build.region(barriers, (own,)), *signal.args[1:]))
        branches.append(If(is_member, (own_signal,), span=signal.span))
    return tuple(branches)


class _Roles:
    def __init__(self, groups: Groups, body: Block) -> None:
        self.arms, self.everyone = groups.arms, groups.everyone
        self.body, owned = groups.separate_variables(_with_plain_signals(body, groups))
        self.has_coroutines, self.written = False, set[Var | Buffer](walk.written_roots(self.body))
        self.private = private_state(self.body, groups.thread, owned)
        if (checked := self._checking_departures(self.body, groups.thread)) != self.body:
            self.body, self.private = checked, private_state(checked, groups.thread, owned)
        # The whole block keeps these for their role, so that they can steer its tile operations.
        self.alike = owned - self.private

    def _checking_departures(self, block: Block, thread: Var) -> Block:
        """The whole block works for each role in a loop with signals, so no thread may jump there alone."""
        result: list[Stmt] = []
        for stmt in block:
            if self.arms(stmt, self.everyone) is not None or not walk.calls((stmt,), *_SIGNALS):
                result.append(stmt)
                continue
            body = stmt.body if isinstance(stmt, For | While) else ()
            is_doubtful = any(self._private_jumps(each) & {"break", "continue"} for each in body)
            stmt = walk.map_blocks(stmt, lambda inner: self._checking_departures(inner, thread))
            result += _asserting_equal_paths(stmt, thread) if is_doubtful else [stmt]
        return tuple(result)

    def _is_private(self, stmt: Stmt) -> bool:
        if isinstance(stmt, Parallel):
            touched = (*walk.free_vars((stmt,)), *(buffer.root for buffer in walk.buffers(stmt.body)))
            return not self.private.isdisjoint(touched)
        return mentions(walk.exprs_of(stmt), self.private)

    def spread(self, block: Block, group: Group, role: Threads | None = None) -> Block:
        """`block` of `group`, written for the whole block to run. With a `role`, only its part of it."""
        result: list[Stmt] = []
        for position, stmt in enumerate(block):
            # The rest of the block would never take such a jump, so it stays out of all that the jump skips.
            if group is not self.everyone and self._private_jumps(stmt):
                return *result, _for_members(block[position:], group)
            jumps = self._jumps_within(stmt, group)
            is_left_apart = "break" in jumps or (jumps and group is self.everyone)
            result += [_for_members((stmt,), group)] if is_left_apart else self._spread(stmt, group, role)
        return tuple(result)

    def _jumps_within(self, stmt: Stmt, group: Group) -> set[str]:
        """A loop of the whole block that has signals must stay shared, since its roles take turns in it."""
        is_shared = group is self.everyone and walk.calls((stmt,), *_SIGNALS)
        body = stmt.body if isinstance(stmt, For | While) and not is_shared else ()
        return {kind for each in body for kind in self._private_jumps(each)}

    def _private_jumps(self, stmt: Stmt) -> frozenset[str]:
        """The kinds of the jumps by which threads may leave `stmt` under conditions of their own."""
        if not (kinds := walk.escaping_jumps(stmt)) or self._is_private(stmt):
            return kinds
        return kinds & {kind for arm in walk.blocks_of(stmt) for s in arm for kind in self._private_jumps(s)}

    def _spread(self, stmt: Stmt, group: Group, role: Threads | None) -> Iterator[Stmt]:
        if (arms := self.arms(stmt, group)) is not None:
            for inner, arm in arms:
                if role is None or inner.threads & role:
                    _refuse_leaving(arm)
                    yield from self.spread(arm, inner, role)
            return
        is_private, is_everyone = self._is_private(stmt), group is self.everyone
        if is_private:
            _refuse_signals((stmt,))
        match stmt:
            case Call("arrive"):
                yield replace(stmt, attrs={"arrivals": len(group.threads), **stmt.attrs})
            case Call("await_phase" | "barrier" | "grid_barrier"):
                yield replace(stmt, attrs={})
            case If() | For() | While() if not is_private:
                yield walk.map_blocks(stmt, lambda inner: self.spread(inner, group, role))
            case Let() if is_private:
                yield from lockstep.under_mask(stmt, group.condition)
            case Let() | Jump():
                yield stmt
            case Store(buffer) if buffer.root in self.alike:
                yield stmt
            case _ if is_everyone or (not is_private and walk.is_shared_work(stmt)):
                yield stmt
            case Call(results=(_,)):
                yield from lockstep.under_mask(stmt, group.condition)
            case _:
                yield If(group.condition, (stmt,), span=stmt.span)

    def _members(self, block: Block, group: Group) -> list[Threads] | None:
        """The sets of threads that work in `block`; None if they all do something together there."""
        found: list[list[Threads] | None] = []
        for stmt in block:
            if (arms := self.arms(stmt, group)) is not None:
                found += [self._members(arm, some) or [some.threads] for some, arm in arms]
            elif self._jumps_within(stmt, group) or not _is_timeless(stmt):
                return None
            elif isinstance(stmt, If | For) and not self._is_private(stmt):
                found += [self._members(nested, group) for nested in walk.blocks_of(stmt)]
            elif not isinstance(stmt, Let):
                return None
        return None if None in found else [threads for sets in found for threads in sets or ()]

    def in_turns(self, block: Block) -> Block:
        """`block`, with each stretch in which the roles go their own ways written as coroutines."""
        result: list[Stmt] = []
        stretch: list[Stmt] = []
        for stmt in block:
            # A binding moves ahead of the stretch, unless a role may write what it reads.
            stays = isinstance(stmt, Let) and mentions([stmt.value], self.written)
            if not stays and self._members((stmt,), self.everyone) is not None:
                (result if isinstance(stmt, Let) else stretch).append(stmt)
                continue
            result += self._interleaved(tuple(stretch))
            stretch.clear()
            is_apart = self._is_private(stmt) or self._jumps_within(stmt, self.everyone)
            if isinstance(stmt, If | For | While) and not is_apart:
                result.append(walk.map_blocks(stmt, self.in_turns))
            else:
                result += self.spread((stmt,), self.everyone)
        return (*result, *self._interleaved(tuple(stretch)))

    def _interleaved(self, stretch: Block) -> Block:
        roles: list[Threads] = []
        for threads in self._members(stretch, self.everyone) or ():
            joined = threads.union(*(role for role in roles if role & threads))
            roles = [*(role for role in roles if not role & threads), joined]
        if len(roles) < 2 or not walk.calls(stretch, *_SIGNALS):
            return self.spread(stretch, self.everyone)
        self.has_coroutines = True
        parts = [walk.remove_dead_lets(self.spread(stretch, self.everyone, role)) for role in roles]
        return coroutines.interleave(parts, _readiness, _STUCK, stretch[0].span)


def _asserting_equal_paths(loop: Stmt, thread: Var) -> Block:
    """Each thread hashes the trips that it begins and the jumps that it takes. They compare at the end."""
    own, numbers = build.cell("trail", dtypes.uint32), itertools.count(1)
    trails = build.buffer("trails", dtypes.uint32, (thread.hi + 1,), "shared")

    def mark() -> Stmt:
        mixed = build.op("mul", own, build.const(_HASH_FACTOR, dtypes.uint32))
        return assign(own, build.op("add", mixed, build.const(next(numbers), dtypes.uint32)))

    def marked(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            yield from [mark()] if isinstance(stmt, Jump) else []
            yield walk.map_blocks(stmt, marked) if isinstance(stmt, If) else stmt

    agree = build.compare("eq", Load(trails, (arith.ZERO,)), own)
    return (
        assign(own, build.const(0, dtypes.uint32)),
        walk.map_blocks(loop, lambda body: (mark(), *marked(body))),
        Store(trails, (thread,), own),
        Call("assert", (agree,), {"message": _APART, "terse": True}, span=loop.span),
    )


def _is_timeless(stmt: Stmt) -> bool:
    """Whether the statement's own operands are the same whenever a role gets to it."""
    return all(buffer.scope == "global" for expr in walk.exprs_of(stmt) for buffer in expr.buffers)


def _for_members(block: Block, group: Group) -> Stmt:
    _refuse_signals(block)
    plain = walk.only(Role, lambda role: (If(role.condition, role.then, span=role.span),))
    return If(group.condition, walk.rewrite_statements(block, plain), span=block[0].span)


def _refuse_signals(private: Block) -> None:
    if walk.calls(private, *_SIGNALS):
        message = "an mbarrier is used under a value that may differ between the threads of a role"
        hint = "derive its index, its parity and the conditions around it from values they share"
        raise UnsupportedError(message, private[0].span, hint=hint)


def _refuse_leaving(arm: Block) -> None:
    for stmt in filter(walk.escaping_jumps, arm):
        message = "a role leaves a loop or a kernel that it shares with other roles"
        raise UnsupportedError(message, stmt.span, hint="give each role a loop of its own")
