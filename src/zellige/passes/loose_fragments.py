"""Fragments that work in TileLang only because there they are each thread's registers, and no tile."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from zellige.ir import arith, build, walk
from zellige.ir.expr import Buffer, Var
from zellige.ir.stmt import Block, Call, Parallel, Stmt, Store
from zellige.passes.declarations import Declarations, warn
from zellige.passes.expand import nest
from zellige.passes.groups import Group, Groups, mentions, private_state


def _is_as_declared(fragment: Buffer, launch: Declarations) -> bool:
    return fragment in launch.reducers or fragment in launch.layouts


def grow_fragments(body: Block, launch: Declarations) -> Block:
    """Enlarge a fragment that a parallel loop fills past its end. TileLang sizes it by that loop."""
    grown: dict[Buffer, Buffer] = {}
    for loop in (stmt for stmt in walk.statements(body) if isinstance(stmt, Parallel) and stmt.is_static):
        for store in (stmt for stmt in loop.body if isinstance(stmt, Store) and stmt.indices == loop.vars):
            old = store.buffer
            if old.scope != "fragment" or _is_as_declared(old, launch):
                continue
            shape = tuple(map(arith.maximum, grown.get(old, old).shape, loop.extents))
            if shape != grown.get(old, old).shape and _is_used_by_element(old, body):
                grown[old] = build.buffer(old.name, old.dtype, shape, "fragment", span=old.span)
                sizes = f"the shape {old.static_shape}, but this loop fills {grown[old].static_shape}"
                warn(f"{old.name} has {sizes}; it is enlarged", store.span)
    return walk.with_buffers(body, grown) if grown else body


def clip_loops(body: Block, launch: Declarations) -> Block:
    """End a parallel loop where the fragments that it stores to end. TileLang lays it out by them."""

    def rule(loop: Stmt) -> Block | None:
        if not isinstance(loop, Parallel) or any(isinstance(s, Call) for s in walk.statements(loop.body)):
            return None
        stores = [stmt for stmt in walk.statements(loop.body) if isinstance(stmt, Store)]
        if not any(store.buffer.scope == "fragment" for store in stores):
            return None

        def reach(store: Store, var: Var) -> int:
            axes = zip(store.indices, store.buffer.shape, strict=True)
            sizes = [size.hi for index, size in axes if index is var and store.buffer.scope != "shared"]
            return min(sizes, default=var.hi + 1)

        limits = {var: max(reach(store, var) for store in stores) for var in loop.vars}
        shorter = {var: arith.counter(var.name, size) for var, size in limits.items() if size <= var.hi}
        if not (shorter and loop.is_static):
            return None
        counters = tuple(shorter.get(var, var) for var in loop.vars)
        extents = tuple(arith.lift(var.hi + 1) for var in counters)
        return (replace(loop, vars=counters, extents=extents, body=walk.substituted(loop.body, shorter)),)

    return walk.rewrite_statements(body, rule)


def localise_fragments(body: Block, launch: Declarations) -> Block:
    """Make a fragment local if threads store values of their own to one element, outside `T.Parallel`.

    TileLang gives every thread a replica of it, so `total[0] += x[thread]` works there. In one tile for the
    block that would be a race.
    """
    if not _stores_to_a_fragment(body):
        return body
    groups = Groups(launch.thread)
    while True:
        contested = _contested(body, groups, groups.everyone, private_state(body, launch.thread))
        movable = (b for b in contested if not _is_as_declared(b, launch) and _can_be_local(b, body))
        if (found := next(movable, None)) is None:
            return body
        body = _as_local(found, body)


def _stores_to_a_fragment(block: Block) -> bool:
    nested = (inner for stmt in block if not isinstance(stmt, Parallel) for inner in walk.blocks_of(stmt))
    here = any(isinstance(stmt, Store) and stmt.buffer.scope == "fragment" for stmt in block)
    return here or any(map(_stores_to_a_fragment, nested))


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


def _is_used_by_element(fragment: Buffer, body: Block) -> bool:
    """Whether no view or tile operation depends on its shape and scope."""
    uses = (access for access in walk.accesses(body) if access.buffer.root is fragment.root)
    return not any(access.buffer.base or access.extents is not None for access in uses)


def _can_be_local(fragment: Buffer, body: Block) -> bool:
    """Every thread will run the parallel loops that write it, so they must write nothing else."""
    written = (walk.written_roots(stmt.body) for stmt in walk.statements(body) if isinstance(stmt, Parallel))
    return _is_used_by_element(fragment, body) and all(w == {fragment} for w in written if fragment in w)


def _as_local(fragment: Buffer, body: Block) -> Block:
    local = build.buffer(fragment.name, fragment.dtype, fragment.shape, "local", span=fragment.span)

    def on_every_thread(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Parallel) and fragment in walk.written_roots(stmt.body):
            return nest(stmt.vars, stmt.extents, stmt.body, stmt)
        return None

    return walk.with_buffers(walk.rewrite_statements(body, on_every_thread), {fragment: local})
