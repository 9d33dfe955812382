"""The groups of threads that branches on the thread index pick out, and the state that threads keep."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from zellige.ir import Block, Buffer, Call, Expr, If, Load, Parallel, Stmt, Store, Var, build, sampling, walk
from zellige.passes.uniformity import Variation

Threads = frozenset[int]


class Group(NamedTuple):
    """Some threads, and the condition that picks them."""

    threads: Threads
    condition: Expr


def is_on_thread_index(stmt: Stmt, thread: Var) -> bool:
    return isinstance(stmt, If) and stmt.condition.vars == {thread} and not stmt.condition.buffers


class Groups:
    def __init__(self, thread: Var) -> None:
        self.thread, self.everyone = thread, Group(frozenset(range(thread.hi + 1)), build.TRUE)
        self._holds_on = functools.cache(self._evaluate)

    def _evaluate(self, condition: Expr) -> Threads:
        table = sampling.tabulated(condition, self.thread)
        return frozenset(number for number in self.everyone.threads if table[number] == 1)

    def _sides(self, branch: If, group: Group) -> tuple[Group, Group]:
        chosen, test = self._holds_on(branch.condition), branch.condition
        return (
            Group(group.threads & chosen, build.all_of((group.condition, test))),
            Group(group.threads - chosen, build.all_of((group.condition, build.not_(test)))),
        )

    def arms(self, stmt: Stmt, group: Group) -> list[tuple[Group, Block]] | None:
        """For a branch on the thread index alone, who takes which arm."""
        if not (isinstance(stmt, If) and is_on_thread_index(stmt, self.thread)):
            return None
        sides = zip(self._sides(stmt, group), (stmt.then, stmt.otherwise), strict=True)
        return [(some, arm) for some, arm in sides if some.threads and arm]

    def statements(self, block: Block, group: Group) -> Iterator[tuple[Stmt, Group]]:
        """Every statement at any depth, with the threads that may get to it."""
        for stmt in block:
            yield stmt, group
            arms = self.arms(stmt, group)
            for some, inner in [(group, inner) for inner in walk.blocks_of(stmt)] if arms is None else arms:
                yield from self.statements(inner, some)

    def rewrite(self, block: Block, group: Group, rule: Callable[[Stmt, Group], Block]) -> Block:
        """Replace each statement, innermost first, by what `rule` makes of it and of its threads."""

        def with_new_blocks(stmt: Stmt) -> Stmt:
            if not (isinstance(stmt, If) and is_on_thread_index(stmt, self.thread)):
                return walk.map_blocks(stmt, lambda inner: self.rewrite(inner, group, rule))
            then, otherwise = (
                self.rewrite(arm, some, rule) if some.threads else ()
                for some, arm in zip(self._sides(stmt, group), (stmt.then, stmt.otherwise), strict=True)
            )
            return replace(stmt, then=then, otherwise=otherwise)

        return tuple(made for stmt in block for made in rule(with_new_blocks(stmt), group))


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
    return _WithinGroups(
        body, thread, (b for b in by_groups if b.scope == "local" and b not in owned)
    ).differing


def separate_variables(body: Block, groups: Groups) -> tuple[Block, set[Buffer]]:
    """Give each group its own copy of the local buffers that it keeps to itself, and list the copies.

    A counter that all threads of a role step alike is then the same on all of them, whatever the other
    roles do with theirs.
    """
    everyone = groups.everyone.threads
    uses: defaultdict[Buffer, list[tuple[walk.Access, Threads]]] = defaultdict(list)
    for stmt, group in groups.statements(body, groups.everyone):
        for access in walk.own_accesses(stmt):
            if access.buffer.scope == "local":
                uses[access.buffer.root].append((access, group.threads))
    copies = {
        root: {
            owner: build.buffer(root.name, root.dtype, root.shape, "local", span=root.span) for owner in own
        }
        for root, found in uses.items()
        if (own := _owners(found, everyone))
    }

    def rule(stmt: Stmt, group: Group) -> Block:
        if isinstance(stmt, Store) and stmt.buffer in copies and group.threads == everyone:
            return tuple(replace(stmt, buffer=copy) for copy in copies[stmt.buffer].values())

        def own_copy(element: Load) -> Load | None:
            mine = (copy for owner, copy in copies.get(element.buffer, {}).items() if group.threads <= owner)
            return next((Load(copy, element.indices) for copy in mine), None)

        return walk.redirect((stmt,), own_copy)

    separated = groups.rewrite(body, groups.everyone, rule) if copies else body
    return separated, {copy for by_owner in copies.values() for copy in by_owner.values()}


def _owners(uses: list[tuple[walk.Access, Threads]], everyone: Threads) -> list[Threads]:
    """The disjoint groups that store to a buffer and alone read it, if it has such. Anyone may initialise."""
    if any(
        access.buffer.base or (access.is_write and not isinstance(access.stmt, Store)) for access, _ in uses
    ):
        return []
    owners = list(dict.fromkeys(who for access, who in uses if access.is_write and who != everyone))
    are_disjoint = sum(map(len, owners)) == len(frozenset().union(*owners))
    reads_stay_inside = all(
        any(who <= owner for owner in owners) for access, who in uses if not access.is_write
    )
    return owners if are_disjoint and reads_stay_inside else []
