"""What works in TileLang only because there a fragment is each thread's registers, and no tile.

`T.Parallel` promises independent iterations on any thread. With a stated layout a program may lean
on more: that an iteration sees the registers of a known thread. `obey_layouts` spells that out.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from zellige.errors import UnsupportedError
from zellige.ir import Block, Buffer, Call, If, Parallel, Store, Var, arith, build, walk
from zellige.passes.declarations import Declarations, warn
from zellige.passes.expand import nest, serially
from zellige.passes.groups import Group, Groups, mentions, private_state


def grow_fragments(body: Block, launch: Declarations) -> Block:
    """Enlarge a fragment that a parallel loop fills past its end. TileLang sizes it by that loop."""
    grown: dict[Buffer, Buffer] = {}
    for loop in (stmt for stmt in walk.statements(body) if isinstance(stmt, Parallel) and stmt.is_static):
        for store in (stmt for stmt in loop.body if isinstance(stmt, Store) and stmt.indices == loop.vars):
            old = store.buffer
            if old.scope != "fragment" or old in launch.reducers or old in launch.layouts:
                continue
            shape = tuple(map(arith.maximum, grown.get(old, old).shape, loop.extents))
            if shape != grown.get(old, old).shape and _is_used_by_element(old, body):
                grown[old] = build.buffer(old.name, old.dtype, shape, "fragment", span=old.span)
                sizes = f"the shape {old.static_shape}, but this loop fills {grown[old].static_shape}"
                warn(f"{old.name} has {sizes}; it is enlarged", store.span)
    return walk.with_buffers(body, grown) if grown else body


def clip_loops(body: Block, launch: Declarations) -> Block:
    """End a parallel loop where the fragments that it stores to end. TileLang lays it out by them."""

    def rule(loop: Parallel) -> Block | None:
        stores = [stmt for stmt in walk.statements(loop.body) if isinstance(stmt, Store)]
        if not any(store.buffer.scope == "fragment" for store in stores) or walk.holds(loop.body, Call):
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

    return walk.rewrite_statements(body, walk.only(Parallel, rule))


def localise_fragments(body: Block, launch: Declarations) -> Block:
    """Make a fragment local if threads store values of their own to one element, outside `T.Parallel`.

    TileLang gives every thread a replica of it, so `total[0] += x[thread]` works there. In one tile for the
    block that would be a race.
    """
    if not _stores_to_a_fragment(body):
        return body
    groups, declared = Groups(launch.thread), {*launch.reducers, *launch.layouts}
    while True:
        contested = _contested(body, groups, groups.everyone, private_state(body, launch.thread))
        movable = (b for b in contested if b not in declared and _can_be_local(b, body))
        if (found := next(movable, None)) is None:
            return body
        body = _as_local(found, body)


def _stores_to_a_fragment(block: Block) -> bool:
    nested = (inner for stmt in block for inner in walk.serial_blocks_of(stmt))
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

    def on_every_thread(loop: Parallel) -> Block | None:
        return serially(loop) if fragment in walk.written_roots(loop.body) else None

    body = walk.rewrite_statements(body, walk.only(Parallel, on_every_thread))
    return walk.with_buffers(body, {fragment: local})


def obey_layouts(body: Block, launch: Declarations) -> Block:
    private = private_state(body, launch.thread)
    uses = walk.root_uses(body)

    def rule(loop: Parallel) -> Block | None:
        outlives = [root for root, count in walk.root_uses(loop.body).items() if count < uses[root]]
        if not loop.is_static or private.isdisjoint((*walk.free_vars((loop,)), *outlives)):
            return None
        layout = _layout_of(loop, launch)
        return _on_stated_threads(loop, layout, launch) if layout else None

    return walk.rewrite_statements(body, walk.only(Parallel, rule))


def _layout_of(loop: Parallel, launch: Declarations) -> Any:
    """The loop's own layout, else that of a fragment which it indexes by exactly its counters."""
    if loop.vars[0] in launch.layouts:
        return launch.layouts[loop.vars[0]]
    counters = tuple(var if var.hi else arith.ZERO for var in loop.vars)
    for access in walk.accesses(loop.body):
        if access.buffer in launch.layouts and tuple(arith.add(i) for i in access.indices) == counters:
            return launch.layouts[access.buffer]
    return None


def _on_stated_threads(loop: Parallel, layout: Any, launch: Declarations) -> Block:
    if layout.replicate > 1 and walk.holds(loop.body, Call):
        message = "this loop has a replicated layout, uses a thread's own values and has effects"
        raise UnsupportedError(message, loop.span)
    threads, shape = launch.thread.hi + 1, [extent.lo for extent in loop.extents]
    total = math.prod(shape)
    flat = arith.counter("flat", total)
    owner = layout.thread_of(arith.unravel(flat, shape), arith.ZERO)
    runs = (run for run in range(1, min(total, 64) + 1) if layout.replicate == 1)
    run = next((r for r in runs if owner == arith.floormod(arith.floordiv(flat, r), threads)), None)
    if run is not None:
        # Threads take turns of `run` iterations, so each can go straight to its own.
        extents = arith.ceildiv(total, run * threads), arith.lift(run)
        turn, step = map(arith.counter, ("turn", "step"), extents)
        number = arith.combine(((turn, run * threads), (launch.thread, run), (step, 1)))
        at = walk.substitution(dict(zip(loop.vars, arith.unravel(number, shape), strict=True)))
        guarded = If(build.compare("lt", number, total), walk.map_all_exprs(loop.body, at), span=loop.span)
        return nest((turn, step), extents, (guarded,), loop)
    replica = arith.counter("replica", layout.replicate)
    is_mine = build.compare("eq", layout.thread_of(loop.vars, replica), launch.thread)
    sizes = (*loop.extents, arith.lift(layout.replicate))
    return nest((*loop.vars, replica), sizes, (If(is_mine, loop.body, span=loop.span),), loop)
