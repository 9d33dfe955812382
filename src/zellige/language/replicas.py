"""Fragments that a program uses as each thread's own registers.

TileLang gives every thread a replica of a fragment that is indexed outside `T.Parallel`, and nothing
keeps the replicas alike. So `total[0] += x[thread]` works there. As one tile for the block it would
be a race, so such a fragment becomes a local buffer.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from zellige.ir import Block, Buffer, Call, Load, Parallel, Stmt, Store, Var, build, walk
from zellige.language import loops
from zellige.language.groups import Group, Groups, mentions, private_state


def localise_fragments(body: Block, thread: Var, exempt: Collection[object]) -> Block:
    if not _stores_to_a_fragment(body):
        return body
    groups = Groups(thread)
    while True:
        contested = _contested(body, groups, groups.everyone, private_state(body, thread))
        found = next((b for b in contested if b not in exempt and _can_be_local(b, body)), None)
        if found is None:
            return body
        body = _as_local(found, body)


def _stores_to_a_fragment(block: Block) -> bool:
    return any(
        stmt.buffer.scope == "fragment"
        if isinstance(stmt, Store)
        else not isinstance(stmt, Parallel) and any(map(_stores_to_a_fragment, walk.blocks_of(stmt)))
        for stmt in block
    )


def _contested(block: Block, groups: Groups, group: Group, private: set[Var | Buffer]) -> Iterator[Buffer]:
    """The fragments with an element to which several threads are sure to store values of their own."""
    for stmt in block if len(group.threads) > 1 else ():
        if (arms := groups.arms(stmt, group)) is not None:
            for some, arm in arms:
                yield from _contested(arm, groups, some, private)
        elif isinstance(stmt, Store) and stmt.buffer.scope == "fragment":
            if mentions([stmt.value], private) and not mentions(stmt.indices, private):
                yield stmt.buffer
        elif not isinstance(stmt, Parallel) and not mentions(walk.exprs_of(stmt), private):
            for inner in walk.blocks_of(stmt):
                yield from _contested(inner, groups, group, private)


def _can_be_local(fragment: Buffer, body: Block) -> bool:
    """No view or tile operation uses it, and a parallel loop that writes it does nothing else."""
    for access in walk.accesses(body):
        is_operand = isinstance(access.stmt, Call) and access.extents is not None
        if access.buffer.root is fragment.root and (access.buffer.base or is_operand):
            return False
    written = (walk.written_roots(stmt.body) for stmt in walk.statements(body) if isinstance(stmt, Parallel))
    return all(roots == {fragment} for roots in written if fragment in roots)


def _as_local(fragment: Buffer, body: Block) -> Block:
    local = build.buffer(fragment.name, fragment.dtype, fragment.shape, "local", span=fragment.span)

    def on_every_thread(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Parallel) and fragment in walk.written_roots(stmt.body):
            return loops.nest(stmt.vars, stmt.extents, stmt.body, stmt)
        return None

    body = walk.rewrite_statements(body, on_every_thread)
    return walk.redirect(body, lambda at: Load(local, at.indices) if at.buffer is fragment else None)
