"""Gives each thread its share of every `Parallel` loop, and turns fragments into its registers."""

import itertools
import math
from dataclasses import replace

from zellige.errors import Span
from zellige.ir import Block, Buffer, Expr, Load, Parallel, Stmt, Store, Var, arith, blocks, build, walk
from zellige.ir.expr import Scope
from zellige.simt import exchange, seeding
from zellige.simt.fitting import Loop, Placement
from zellige.simt.inference import Assignment
from zellige.simt.ledger import Notes
from zellige.simt.loops import MOST_LANES, Network, Reduction, Share, covered
from zellige.simt.scans import Scan
from zellige.simt.sorts import Sort


class Partitioner:
    """Register arrays keep the scope "fragment", so that a replicated value still counts as uniform.
    Those that threads read outside `Parallel`, each its own element, become "local".

    `transient` collects the shared buffers made here, whose contents never outlast their few statements.
    """

    def __init__(
        self, assignment: Assignment, thread: Var, lanes: int, notes: Notes, saves_scratch: bool
    ) -> None:
        self._layouts, self._placements = assignment.layouts, assignment.placements
        self._thread, self._lanes, self._notes, self._saves_scratch = thread, lanes, notes, saves_scratch
        self._registers: dict[Buffer, Buffer] = {}
        self._own: set[Buffer] = set()
        self.transient: set[Buffer] = set()

    def registers(self, fragment: Buffer) -> Buffer:
        if fragment not in self._registers:
            name, shape = fragment.name, (self._layouts[fragment].slots,)
            scope: Scope = "local" if fragment in self._own else "fragment"
            self._registers[fragment] = build.buffer(name, fragment.dtype, shape, scope, span=fragment.span)
        return self._registers[fragment]

    def run(self, body: Block) -> Block:
        def rule(stmt: Stmt) -> Block | None:
            if isinstance(stmt, Parallel):
                return self._loop(self._placements[stmt])
            if any(a.buffer in self._layouts and a.extents is None for a in walk.own_accesses(stmt)):
                return (self._with_replicated_registers(stmt),)
            return None

        outside = walk.accesses(walk.rewrite_outside_parallel(body, walk.only(Parallel, lambda _: ())))
        held = {a.buffer for a in outside if a.buffer in self._layouts and a.extents is None}
        self._own = {fragment for fragment in held if self._layouts[fragment].distinct_threads > 1}
        return walk.rewrite_outside_parallel(body, rule)

    def _with_replicated_registers(self, stmt: Stmt) -> Stmt:
        def to_register(element: Expr) -> Load | None:
            if not isinstance(element, Load) or element.buffer not in self._layouts:
                return None
            slot = arith.ZERO if element.buffer in self._own else walk.offset(element)
            return build.load(self.registers(element.buffer), slot)

        stmt = walk.map_exprs(stmt, walk.rewriter(to_register))
        if isinstance(stmt, Store) and (target := to_register(Load(stmt.buffer, stmt.indices))):
            return replace(stmt, buffer=target.buffer, indices=target.indices)
        return stmt

    def _loop(self, placed: Placement) -> Block:
        loop = placed.loop
        before: list[Stmt] = []
        after: list[Stmt] = []
        staged: dict[Buffer, Buffer] = {}
        for fragment in placed.conflicts(self._layouts):
            note = f"{fragment.name} passes through shared memory: a loop needs it on other threads"
            self._notes.add(note, loop.stmt.span)
            copy = build.buffer(fragment.name, fragment.dtype, fragment.shape, "shared", span=fragment.span)
            self.transient.add(staged.setdefault(fragment, copy))
            if not _overwrites(loop, fragment):
                before += self._copy(copy, fragment, loop.stmt.span)
            if any(use.is_write and use.fragment is fragment for use in loop.uses):
                after += self._copy(fragment, copy, loop.stmt.span)
        if isinstance(loop.stmt, Network):
            tiles = walk.roots(walk.writes(loop.stmt.body))
            kind = Scan if loop.stmt.call.op == "scan" else Sort
            arrays = [*map(self.registers, tiles)]
            wiring = kind(loop.stmt, self._layouts[tiles[0]], arrays, self._thread, self._lanes)
            before += wiring.assignment(wiring.slots, wiring.mine, wiring.zeros)  # For the padding.
            wiring.run()
            after += wiring.out
            self.transient.update(wiring.scratch)
        elif isinstance(loop.stmt, Reduction):
            partial = self.registers(loop.uses[0].fragment)
            start, finish, scratch = exchange.finish_reduction(
                loop.stmt, placed.layout, partial, self._thread, self._lanes, self._saves_scratch
            )
            self.transient.update(scratch)
            before += start
            after += finish
        return (*before, self._share(placed, staged), *after)

    def _copy(self, dst: Buffer, src: Buffer, span: Span | None) -> Block:
        layout = self._layouts[dst if dst.scope == "fragment" else src]
        stmt = blocks.parallel(layout.shape, lambda at: Store(dst, at, Load(src, at), span=span), span)
        return (self._share(Placement(Loop(stmt, frozenset(), 0), layout, self._thread), {}),)

    def _share(self, placed: Placement, staged: dict[Buffer, Buffer]) -> Share:
        loop, stmt = placed.loop, placed.loop.stmt
        slots: list[Expr] = []

        def relocate(element: Load) -> Load | None:
            if element.buffer in staged:
                return Load(staged[element.buffer], element.indices)
            if element.buffer not in self._layouts:
                return None
            registers = self.registers(element.buffer)
            slot = placed.slot(element.indices, self._layouts[element.buffer])
            assert slot is not None
            slots.append(slot)
            # Iterations that are masked off still name a register.
            return build.load(registers, arith.clamp(slot, 0, registers.size - 1))

        body = walk.map_all_exprs(walk.redirect(stmt.body, relocate), placed.substitute)
        conditions = [build.compare("lt", *pair) for pair in zip(placed.coordinates, loop.shape, strict=True)]
        if placed.has_replicas:
            primary = placed.layout.is_primary(self._thread)
            if any(use.is_write and use.fragment not in staged for use in loop.uses):
                body = walk.rewrite_statements(
                    body, lambda s: blocks.when(primary, (s,)) if _has_effect(s) else None
                )
            else:
                conditions.insert(0, primary)
        counters, lanes, halved = _iteration_order(placed, slots)
        extents = tuple(arith.lift(counter.hi + 1) for counter in counters)
        body = walk.substituted(blocks.when(build.all_of(conditions), body), halved)
        return Share(counters, extents, body, lanes=lanes, is_async=stmt.is_async, span=stmt.span)


def _has_effect(stmt: Stmt) -> bool:
    if isinstance(stmt, Store) or walk.is_call(stmt, "atomic"):
        return walk.writes((stmt,))[0].buffer.in_memory
    return walk.spec(stmt).has_effect


def _overwrites(loop: Loop, fragment: Buffer) -> bool:
    """Whether the loop writes every element of the fragment and reads none."""
    is_read = any(use.fragment is fragment and not use.is_write for use in loop.uses)
    return not is_read and fragment in covered(loop.stmt)


def _iteration_order(placed: Placement, slots: list[Expr]) -> tuple[tuple[Var, ...], int, dict[Var, Expr]]:
    """The slot counters, those that step through neighbouring elements last, and the length of their run.

    A counter that does not step evenly through registers is replaced by two; the dictionary says how.
    """
    stmt = placed.loop.stmt
    access = seeding.leading_access(stmt)
    order, _ = seeding.axis_order(stmt, access)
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
