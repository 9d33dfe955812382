"""Layout inference: a layout for every fragment and every `Parallel` loop.

Layouts spread from pinned fragments through the loops that touch them, largest loops first. Where
they run out, one loop is seeded and they spread again. A fragment that does not fit a loop is
reached through shared memory there, so inference never fails.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from zellige.ir import Block, Buffer, Const, Expr, For, Load, Op, Parallel, Var, While, arith, walk
from zellige.layout.spread import Layout
from zellige.simt.fitting import Loop, Placement, loop_layout
from zellige.simt.loops import Network, Reduction, covered, stored_at
from zellige.simt.normalize import with_scope
from zellige.simt.runs import plain_load
from zellige.simt.seeding import leading_access, seed_layout
from zellige.simt.state import State

_MOST_SEEDS_TRIED = 4


@dataclass
class _Assignment:
    layouts: dict[Buffer, Layout]
    placements: dict[Parallel, Placement]

    def conflict_cost(self) -> int:
        return sum(f.size for placed in self.placements.values() for f in placed.conflicts(self.layouts))


def _loops(block: Block, unrollable: frozenset[Var] = frozenset(), depth: int = 0) -> Iterator[Loop]:
    for stmt in block:
        if isinstance(stmt, Parallel):
            yield Loop(stmt, unrollable, depth)
            continue
        is_constant = isinstance(stmt, For) and isinstance(stmt.extent, Const) and stmt.kind != "pipelined"
        known = unrollable.union(walk.bound_vars(stmt)) if is_constant else unrollable
        for inner in walk.blocks_of(stmt):
            yield from _loops(inner, known, depth + isinstance(stmt, For | While))


def infer_layouts(s: State) -> Block:
    """Sets the layouts and placements. Some fragments may go, or move to shared memory."""
    body = s.body
    while True:
        loops = sorted(_loops(body), key=lambda loop: -loop.size)
        solved = _Solver(s, loops).solve(_Assignment(dict(s.pinned), {}))
        s.layouts, s.placements = solved.layouts, solved.placements
        if direct := _sliced_at_source(s, body, loops):
            body = direct
        elif homeless := _better_in_shared(s, loops).difference(s.pinned):
            for fragment in sorted(homeless, key=lambda fragment: fragment.serial):
                cause = "its users need different threads to hold it"
                s.note(f"{fragment.name} is kept in shared memory: {cause}", fragment.span)
            body = with_scope("shared", body, homeless)
        else:
            return body


def _sliced_at_source(s: State, body: Block, loops: list[Loop]) -> Block | None:
    """The body without a copy of a tensor that would be staged only so that loops can take slices of it."""
    staged = {f for placed in s.placements.values() for f in placed.conflicts(s.layouts)}
    for copy in (stmt for stmt in body if isinstance(stmt, Parallel) and covered(stmt) & staged):
        if not (store := walk.sole_store(copy.body)) or {*copy.vars} & store.value.vars - {*store.indices}:
            continue
        value, sources = store.value, dict[Expr, Expr]()
        for loop in (loop for loop in loops if loop.stmt.vars and not loop.depth):
            for tile, at, _ in loop.uses:
                if tile is store.buffer and arith.stride_along(at[-1], loop.stmt.vars[-1]) == 1:
                    sources[Load(tile, at)] = stored_at(store, at)
        rest = walk.map_all_exprs((stmt for stmt in body if stmt is not copy), walk.rewriter(sources.get))
        is_copy = plain_load(value.args[0] if isinstance(value, Op) and value.op == "cast" else value)
        if is_copy and not walk.root_uses(rest)[store.buffer.root] and all(map(s.is_constant, value.buffers)):
            return rest
    return None


def _better_in_shared(s: State, loops: list[Loop]) -> set[Buffer]:
    """Fragments with no layout, and those that atomics or a serial loop would stage again and again."""
    shallowest: dict[Buffer, int] = {}
    for loop in loops:
        for use in loop.uses:
            shallowest[use.fragment] = min(shallowest.get(use.fragment, loop.depth), loop.depth)
    found = {fragment for fragment in shallowest if fragment not in s.layouts}
    for placed in s.placements.values():
        updated = walk.written_roots(walk.calls(placed.loop.stmt.body, "atomic"))
        conflicts = placed.conflicts(s.layouts)
        found.update(f for f in conflicts if placed.loop.depth > shallowest[f] or f in updated)
    return found.difference(*map(_partials, loops))


def _partials(loop: Loop) -> list[Buffer]:
    return [use.fragment for use in loop.uses if use.is_write and isinstance(loop.stmt, Reduction)]


class _Solver:
    def __init__(self, s: State, loops: list[Loop]) -> None:
        self.s, self.loops, self.thread = s, loops, s.thread
        self.producers = {partial: loop for loop in loops for partial in _partials(loop)}

    def solve(self, state: _Assignment) -> _Assignment:
        self._spread(state)
        while free := [loop for loop in self.loops if loop.stmt not in state.placements]:
            trials, old_cost = [], state.conflict_cost()
            for loop in self._seeds([loop for loop in free if not self._awaits_reduction(loop, state)]):
                trial = _Assignment(dict(state.layouts), dict(state.placements))
                layout = seed_layout(self.s, loop.stmt, self._reduced_axes(loop), self._walked_axes(loop))
                self._place(trial, Placement(loop, layout, self.thread))
                self._spread(trial)
                trials.append((trial.conflict_cost(), trial))
                if trials[-1][0] == old_cost:
                    break
            _, state = min(trials, key=lambda each: each[0])
        return state

    def _seeds(self, free: list[Loop]) -> list[Loop]:
        """The most promising of the loops that share fragments with the largest free one."""
        group, fragments = [free[0]], {use.fragment for use in free[0].uses}
        for loop in group:  # The list grows while it is walked.
            fragments.update(use.fragment for use in loop.uses)
            group += [o for o in free if o not in group and any(use.fragment in fragments for use in o.uses)]

        def promise(loop: Loop) -> tuple[int, bool, int]:
            access = leading_access(loop.stmt)
            memory = access and (access.buffer.scope == "global", access.buffer.dtype.bits)
            return loop.size, *(memory or (False, 0))

        return sorted(group, key=promise, reverse=True)[:_MOST_SEEDS_TRIED]

    def _awaits_reduction(self, loop: Loop, state: _Assignment) -> bool:
        """Only the loop that folds into a partial result may choose its layout."""
        pending = (use.fragment for use in loop.uses if use.fragment not in state.layouts)
        return any(self.producers.get(fragment, loop) is not loop for fragment in pending)

    def _reduced_axes(self, loop: Loop) -> dict[int, bool]:
        """A reduction after the serial loop that holds `loop` is too rare to shape its layout."""
        return {
            other.stmt.axis: isinstance(other.stmt, Network)
            for other in self.loops
            if isinstance(other.stmt, Reduction) and other.shape == loop.shape and other.depth >= loop.depth
        }

    def _walked_axes(self, loop: Loop) -> set[int]:
        """Those along which a serial loop steps through a fragment of the same shape."""
        return {
            axis
            for other in (self.loops if loop.uses else ())
            for use in other.uses
            for axis, index in enumerate(use.indices)
            if use.fragment.static_shape == loop.shape and index.vars and index.vars <= other.unrollable
        }

    def _spread(self, state: _Assignment) -> None:
        while placed := next(filter(None, (self._follow(loop, state) for loop in self.loops)), None):
            self._place(state, placed)

    def _follow(self, loop: Loop, state: _Assignment) -> Placement | None:
        """The best placement that a fragment of an unplaced loop suggests."""
        if loop.stmt in state.placements or self._awaits_reduction(loop, state):
            return None
        best: tuple[int, Placement] | None = None
        for use in loop.uses:
            known = state.layouts.get(use.fragment)
            layout = known and loop_layout(loop, use, known, self.thread.hi + 1)
            if layout is None or (best and best[1].layout == layout):
                continue
            placed = Placement(loop, layout, self.thread)
            conflicts = placed.conflicts(state.layouts)
            if not conflicts:
                return placed
            cost = sum(fragment.size for fragment in conflicts)
            if use.fragment not in conflicts and (best is None or cost < best[0]):
                best = cost, placed
        return best[1] if best else None

    def _place(self, state: _Assignment, placed: Placement) -> None:
        state.placements[placed.loop.stmt] = placed
        for use in placed.loop.uses:
            if use.fragment not in state.layouts and (layout := placed.fragment_layout(use)):
                state.layouts[use.fragment] = layout
