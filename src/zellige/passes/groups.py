"""The groups of threads that branches on the thread index pick out, and the state that threads keep."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeGuard

from zellige.ir import Block, Buffer, Call, Expr, If, Load, Parallel, Stmt, Store, Var, build, sampling, walk
from zellige.passes.uniformity import Variation

Threads = frozenset[int]


class Group(NamedTuple):
    """Some threads, and the condition that picks them."""

    threads: Threads
    condition: Expr


def is_on_thread_index(stmt: Stmt, thread: Var) -> TypeGuard[If]:
    return isinstance(stmt, If) and stmt.condition.vars == {thread} and not stmt.condition.buffers


class Groups:
    def __init__(self, thread: Var) -> None:
        self.thread, self.everyone = thread, Group(frozenset(range(thread.hi + 1)), build.TRUE)
        self._table = functools.cache(lambda condition: sampling.tabulated(condition, thread))

    def _sides(self, branch: If, group: Group) -> Iterator[tuple[Group, Block]]:
        test, holds = branch.condition, self._table(branch.condition)
        chosen = frozenset(number for number in group.threads if holds[number] == 1)
        yield Group(chosen, build.all_of((group.condition, test))), branch.then
        others = build.all_of((group.condition, build.not_(test)))
        yield Group(group.threads - chosen, others), branch.otherwise

    def arms(self, stmt: Stmt, group: Group) -> list[tuple[Group, Block]] | None:
        """For a branch on the thread index alone, who takes which arm."""
        if not is_on_thread_index(stmt, self.thread):
            return None
        return [(some, arm) for some, arm in self._sides(stmt, group) if some.threads and arm]

    def statements(self, block: Block, group: Group) -> Iterator[tuple[Stmt, Group]]:
        """Every statement at any depth, with the threads that may get to it."""
        for stmt in block:
            yield stmt, group
            arms = self.arms(stmt, group)
            for some, inner in [(group, inner) for inner in walk.blocks_of(stmt)] if arms is None else arms:
                yield from self.statements(inner, some)

    def rewrite(self, block: Block, group: Group, rule: Callable[[Stmt, Group], Block]) -> Block:
        """Replace each statement, innermost first, by what `rule` makes of it and of its threads."""
        result: list[Stmt] = []
        for stmt in block:
            if is_on_thread_index(stmt, self.thread):
                sides = self._sides(stmt, group)
                then, otherwise = (self.rewrite(arm, who, rule) if who.threads else () for who, arm in sides)
                result += rule(replace(stmt, then=then, otherwise=otherwise), group)
            else:
                result += rule(walk.map_blocks(stmt, lambda inner: self.rewrite(inner, group, rule)), group)
        return tuple(result)

    def separate_variables(self, body: Block) -> tuple[Block, set[Buffer]]:
        """Give each group its own copy of the local buffers that it keeps to itself, and list the copies.

        A counter that all threads of a role step alike is then the same on all of them, whatever the other
        roles do with theirs.
        """
        everyone = self.everyone.threads
        uses: defaultdict[Buffer, list[tuple[walk.Access, Threads]]] = defaultdict(list)
        for stmt, group in self.statements(body, self.everyone):
            for access in walk.own_accesses(stmt):
                if access.buffer.scope == "local":
                    uses[access.buffer.root].append((access, group.threads))
        copies = {
            root: {owner: root.twin(root.name, None) for owner in own}
            for root, found in uses.items()
            if (own := _owners(found, everyone))
        }

        def rule(stmt: Stmt, group: Group) -> Block:
            if isinstance(stmt, Store) and stmt.buffer in copies and group.threads == everyone:
                return tuple(replace(stmt, buffer=copy) for copy in copies[stmt.buffer].values())

            def own_copy(element: Load) -> Load | None:
                kept = copies.get(element.buffer, {})
                return next((Load(kept[who], element.indices) for who in kept if group.threads <= who), None)

            return walk.redirect((stmt,), own_copy)

        separated = self.rewrite(body, self.everyone, rule) if copies else body
        return separated, {copy for by_owner in copies.values() for copy in by_owner.values()}


def mentions(exprs: Iterable[Expr], state: set[Var | Buffer]) -> bool:
    return any(not state.isdisjoint((*expr.vars, *(b.root for b in expr.buffers))) for expr in exprs)


class _WithinGroups(Variation):
    """Between the threads of one group, each of which takes a branch on the thread index as a whole."""

    def __init__(self, body: Block, thread: Var, seed: Iterable[Buffer]) -> None:
        self.thread = thread
        super().__init__(body, (thread, *seed))

    def differs(self, stmt: Stmt) -> bool:
        return isinstance(stmt, Parallel | Call) or super().differs(stmt)

    def diverges(self, stmt: Stmt) -> bool:
        return not is_on_thread_index(stmt, self.thread) and super().diverges(stmt)

    def _divergent_jumps(self, stmt: Stmt) -> frozenset[str]:
        """What a thread kept is of no interest once it has returned."""
        return super()._divergent_jumps(stmt) - {"exit"}


def private_state(body: Block, thread: Var, owned: Collection[Buffer] = ()) -> set[Var | Buffer]:
    """The variables and local buffers that may differ between threads.

    Only one group uses each of the `owned` buffers, so for them only that group's threads count.
    """
    by_groups = walk.written_roots(s for s in walk.statements(body) if is_on_thread_index(s, thread))
    seed = (root for root in by_groups if root.scope == "local" and root not in owned)
    return _WithinGroups(body, thread, seed).differing


def _owners(uses: list[tuple[walk.Access, Threads]], everyone: Threads) -> list[Threads]:
    """The disjoint groups that store to a buffer and alone read it, if it has such. Anyone may initialise."""
    if any(a.buffer.base or (a.is_write and not isinstance(a.stmt, Store)) for a, _ in uses):
        return []
    owners = list(dict.fromkeys(who for access, who in uses if access.is_write and who != everyone))
    are_disjoint = sum(map(len, owners)) == len(frozenset().union(*owners))
    readers = (who for access, who in uses if not access.is_write)
    reads_stay_inside = all(any(who <= owner for owner in owners) for who in readers)
    return owners if are_disjoint and reads_stay_inside else []
