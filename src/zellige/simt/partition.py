"""Gives each thread its share of every `Parallel` loop, and turns fragments into its registers."""

import functools
import itertools
import math

from zellige.errors import Span
from zellige.ir import Block, Buffer, Expr, Load, Parallel, Stmt, Store, Var, arith, blocks, build, walk
from zellige.ir.expr import Scope
from zellige.simt import banks, exchange, scans, seeding, sorts
from zellige.simt.fitting import Loop, Placement
from zellige.simt.loops import MOST_LANES, Network, Reduction, Share, covered, extents_of
from zellige.simt.state import State


def partition(s: State) -> Block:
    """Register arrays keep the scope "fragment", so that a replicated value still counts as uniform.

    Those that threads read outside `Parallel`, each its own element, become "local".
    """
    outside = walk.accesses(walk.rewrite_outside_parallel(s.body, walk.only(Parallel, lambda _: ())))
    held = {access.buffer for access in outside if access.buffer in s.layouts and access.extents is None}
    own = {fragment for fragment in held if s.layouts[fragment].distinct_threads > 1}

    def registers(fragment: Buffer) -> Buffer:
        scope: Scope = "local" if fragment in own else "fragment"
        shape = (s.layouts[fragment].slots,)
        return build.buffer(fragment.name, fragment.dtype, shape, scope, span=fragment.span)

    def to_register(element: Load) -> Load | None:
        if element.buffer not in held:
            return None
        return build.load(s.registers(element.buffer), 0 if element.buffer in own else walk.offset(element))

    def rule(stmt: Stmt) -> Block:
        if isinstance(stmt, Parallel):
            return _loop(s, s.placements[stmt])
        stmt = walk.map_exprs(stmt, walk.load_rewriter(to_register)) if held else stmt
        if isinstance(stmt, Store) and (target := to_register(Load(stmt.buffer, stmt.indices))):
            return (blocks.assign(target, stmt.value, stmt.span),)
        return (stmt,)

    s.registers, s.transient = functools.cache(registers), set()
    body = walk.rewrite_outside_parallel(s.body, rule)
    banks.swizzle_tiles(s, s.transient, {})
    return body


def _loop(s: State, placed: Placement) -> Block:
    loop, uses = placed.loop.stmt, placed.loop.uses
    before, after, staged = list[Stmt](), list[Stmt](), dict[Buffer, Buffer]()
    for fragment in placed.conflicts(s.layouts):
        s.note(f"{fragment.name} passes through shared memory: a loop needs it on other threads", loop.span)
        copy = build.buffer(fragment.name, fragment.dtype, fragment.shape, "shared", span=fragment.span)
        s.transient.add(staged.setdefault(fragment, copy))
        if fragment not in covered(loop) or any(u.fragment is fragment and not u.is_write for u in uses):
            before.append(_copy(s, copy, fragment, loop.span))
        if any(use.fragment is fragment and use.is_write for use in uses):
            after.append(_copy(s, fragment, copy, loop.span))
    if isinstance(loop, Network):
        wiring = scans.Scan(s, loop) if loop.call.op == "scan" else sorts.Sort(s, loop)
        before += wiring.assignment(wiring.slots, wiring.mine, wiring.zeros)  # For the padding.
        wiring.run()
        after += wiring.out
    elif isinstance(loop, Reduction):
        start, finish = exchange.finish_reduction(s, loop, s.registers(uses[0].fragment))
        before, after = [*before, *start], [*after, *finish]
    return *before, _share(s, placed, staged), *after


def _copy(s: State, dst: Buffer, src: Buffer, span: Span | None) -> Share:
    layout = s.layouts[dst if dst.scope == "fragment" else src]
    stmt = blocks.parallel(layout.shape, lambda at: Store(dst, at, Load(src, at), span=span), span)
    return _share(s, Placement(Loop(stmt, frozenset(), 0), layout, s.thread), {})


def _share(s: State, placed: Placement, staged: dict[Buffer, Buffer]) -> Share:
    loop, stmt, slots = placed.loop, placed.loop.stmt, list[Expr]()

    def relocate(element: Load) -> Load | None:
        if element.buffer in staged:
            return Load(staged[element.buffer], element.indices)
        if element.buffer not in s.layouts:
            return None
        registers, slot = s.registers(element.buffer), placed.slot(element.indices, s.layouts[element.buffer])
        assert slot is not None
        slots.append(slot)
        # Iterations that are masked off still name a register.
        return build.load(registers, arith.clamp(slot, 0, registers.size - 1))

    body = walk.map_all_exprs(walk.redirect(stmt.body, relocate), placed.substitute)
    conditions = [build.compare("lt", *pair) for pair in zip(placed.coordinates, loop.shape, strict=True)]
    primary = placed.layout.is_primary(s.thread) if placed.has_replicas else build.TRUE
    if placed.has_replicas and any(use.is_write and use.fragment not in staged for use in loop.uses):
        body = walk.rewrite_statements(body, lambda x: blocks.when(primary, (x,)) if _has_effect(x) else None)
    else:
        conditions.insert(0, primary)
    counters, lanes, halved = _iteration_order(placed, slots)
    body = walk.substituted(blocks.when(build.all_of(conditions), body), halved)
    return Share(counters, extents_of(counters), body, lanes=lanes, is_async=stmt.is_async, span=stmt.span)


def _has_effect(stmt: Stmt) -> bool:
    if isinstance(stmt, Store) or walk.is_call(stmt, "atomic"):
        return walk.writes((stmt,))[0].buffer.in_memory
    return walk.spec(stmt).has_effect


def _iteration_order(placed: Placement, slots: list[Expr]) -> tuple[tuple[Var, ...], int, dict[Var, Expr]]:
    """The slot counters, those that step through neighbouring elements last, and the length of their run.

    A counter that does not step evenly through registers is replaced by two; the dictionary says how.
    """
    access = seeding.leading_access(placed.loop.stmt)
    order, _ = seeding.axis_order(placed.loop.stmt, access)
    lowest = {axis: counter for axis, weight, counter in placed.slot_counters if weight == 1}
    run: list[Var] = []
    for axis in itertools.dropwhile(lambda axis: axis not in lowest, order):
        if axis not in lowest:
            break
        run.insert(0, lowest[axis])
        if lowest[axis].hi + 1 < placed.loop.shape[axis]:
            break
    rest = [counter for _, _, counter in placed.slot_counters if counter not in run]
    halved: dict[Var, Expr] = {}
    if slots and access and access.buffer.scope == "shared":
        for counter in [each for each in rest if each.hi % 2 and arith.stride_along(slots[0], each) is None]:
            high, low = arith.counter(counter.name, counter.hi // 2 + 1), arith.counter(counter.name, 2)
            halved[counter] = arith.mul_add(high, 2, low)
            rest[rest.index(counter) : rest.index(counter) + 1] = high, low
        slot = walk.substitute(slots[0], halved)
        # One instruction may move several vectors, to neighbouring registers.
        rest.sort(key=lambda counter: -(arith.stride_along(slot, counter) or 0))
    return (*rest, *run), math.gcd(math.prod(counter.hi + 1 for counter in run), MOST_LANES), halved
