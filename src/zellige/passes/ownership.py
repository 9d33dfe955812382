"""Parallel loops whose meaning depends on the layout that the program states for them.

`T.Parallel` promises independent iterations on any thread. With a stated layout a program may lean
on more: that an iteration sees the registers of a known thread. This pass spells that out.
"""

from __future__ import annotations

import math
from typing import Any

from zellige.errors import UnsupportedError
from zellige.ir import arith, build, walk
from zellige.ir.stmt import Block, Call, If, Parallel, Stmt
from zellige.passes.declarations import Declarations
from zellige.passes.expand import nest
from zellige.passes.groups import private_state


def obey_layouts(body: Block, launch: Declarations) -> Block:
    private = private_state(body, launch.thread)
    uses = walk.root_uses(body)

    def rule(loop: Stmt) -> Block | None:
        if not isinstance(loop, Parallel) or not loop.is_static:
            return None
        inside = walk.root_uses(loop.body)
        outlives = [root for root in inside if inside[root] < uses[root]]
        if private.isdisjoint((*walk.free_vars((loop,)), *outlives)):
            return None
        layout = _layout_of(loop, launch)
        return _on_stated_threads(loop, layout, launch) if layout else None

    return walk.rewrite_statements(body, rule)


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
    if layout.replicate > 1 and any(isinstance(stmt, Call) for stmt in walk.statements(loop.body)):
        raise UnsupportedError(
            "this loop has a replicated layout, uses a thread's own values and has effects", loop.span
        )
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
