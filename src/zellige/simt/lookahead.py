"""Starts the loads of several trips before the first one's stores, which ptxas lets no load pass.

    for k in range(7):            for k in range(7): ahead[k] = w[k]
        out[k] = f(w[k])          for k in range(7): out[k] = f(ahead[k])

Loads by the read-only path could pass them, but are undefined while an earlier kernel may still write.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from zellige.ir import (
    Block,
    Buffer,
    Call,
    Const,
    Expr,
    For,
    If,
    Load,
    Stmt,
    While,
    arith,
    blocks,
    build,
    walk,
)
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.walk import Access
from zellige.simt.footprints import Footprint, Interval
from zellige.simt.loops import Share
from zellige.simt.state import State

_MOST_TRIPS_AHEAD = 32
_WITHIN_THE_BLOCK = {"barrier", "shuffle", "warp_reduce", "move", "cp_async", "async_commit", "async_wait"}


def may_leave(stmt: Stmt) -> bool:
    return bool(walk.escaping_jumps(stmt) or walk.calls((stmt,), "assert"))


def _may_await_others(stmt: Stmt) -> bool:
    """Whether other blocks, or other kernels, may be known to have written once it has run."""
    if not isinstance(stmt, Call):
        return isinstance(stmt, While)
    if stmt.op == "atomic":
        return bool(stmt.results or stmt.attrs.get("ordered"))
    return stmt.op not in (*_WITHIN_THE_BLOCK, "assume", "assert") and walk.spec(stmt).level != "tile"


def may_pass(s: State, source: Buffer, passed: Block, earlier: Block, apart: Collection[Access] = ()) -> bool:
    """Whether a load from `source` may start before the statements `passed`, whose writes `apart` miss it.

    A barrier among them shows the load what other threads did before it. That is in `earlier`,
    unless they run other code.
    """
    barriers = walk.calls(passed, "barrier")
    are_elsewhere = s.whole is not s or any("count" in barrier.attrs for barrier in barriers)
    shown = () if not barriers else s.whole.kernel.body if are_elsewhere else earlier
    if any(map(may_leave, passed)) or any(map(_may_await_others, walk.statements((*passed, *shown)))):
        return False
    writes = *walk.writes(shown), *(write for write in walk.writes(passed) if write not in apart)
    return s.assumptions.is_constant(source, walk.roots(writes))


def can_read_ahead(s: State, element: Load | Access, reader: Stmt, loop: For) -> bool:
    """Whether the loop's statement `reader` may load an element any number of trips ahead."""

    def reach(access: Load | Access) -> Footprint:
        box = (Interval(index, 0, 0).loosened(lambda atom: atom is not loop.var) for index in access.indices)
        return Footprint(access.buffer, False, tuple(box))

    own = [w for w in walk.writes(loop.body) if w.buffer is element.buffer and not w.extents]
    earlier = set(itertools.takewhile(lambda stmt: stmt is not reader, walk.statements(loop.body)))
    past = (w for w in own if w.stmt not in earlier)
    apart = [w for w in past if reach(w).trips_ago(loop.var).is_apart_from(reach(element))]
    return may_pass(s, element.buffer, loop.body, s.body, apart)


def load_ahead(s: State, most_bits: int) -> Block:
    def rule(loop: For) -> Block | None:
        is_fixed = loop.kind in ("serial", "unroll") and isinstance(loop.extent, Const)
        stores = is_fixed and any(root.scope == "global" for root in walk.written_roots(loop.body))
        is_wanted = stores and not walk.calls(loop.body, "barrier", "async_wait")
        return _in_batches(s, loop, most_bits) if is_wanted else None

    return walk.rewrite_outside_parallel(s.body, walk.only(For, rule))


def _vector_loops(block: Block, test: Expr = build.TRUE) -> Iterator[tuple[For | Share, Expr]]:
    """Each with the condition under which it runs."""
    for stmt in block:
        if isinstance(stmt, If) and not stmt.condition.buffers:
            yield from _vector_loops(stmt.then, build.all_of((test, stmt.condition)))
        elif isinstance(stmt, Share) or (isinstance(stmt, For) and stmt.kind == "vectorized"):
            yield stmt, test


def _in_batches(s: State, loop: For, most_bits: int) -> Block | None:
    found: list[tuple[For | Share, Expr, Load, list[Stmt]]] = []
    for inner, test in _vector_loops(loop.body):
        late = walk.all_bound_vars(loop.body).difference(walk.bound_vars(inner))
        barred = {ADDRESS_SPACE, *(() if isinstance(inner, Share) else walk.written_roots(inner.body))}
        for load in dict.fromkeys(load for stmt in inner.body for load in walk.certain_loads(stmt)):
            readers = [stmt for stmt in inner.body if load in walk.certain_loads(stmt)]
            is_plain = late.isdisjoint(load.vars | test.vars) and not walk.loads(*load.indices)
            if is_plain and loop.var in load.vars and load.buffer.root not in barred:
                found += [(inner, test, load, readers)] * can_read_ahead(s, load, readers[-1], loop)
    shapes = [[var.hi + 1 for var in walk.bound_vars(inner)] for inner, *_ in found]
    bits = sum(each[2].dtype.bits * math.prod(shape) for each, shape in zip(found, shapes, strict=True))
    fitting = range(2, min(most_bits // bits, _MOST_TRIPS_AHEAD) + 1) if bits else ()
    if not (count := max((n for n in fitting if loop.extent.hi % n == 0), default=0)):
        return None
    batch, trip = arith.counter("batch", loop.extent.hi // count), arith.counter(loop.var.name, count)
    fetches, served = list[Stmt](), dict[Stmt, Block]()
    for (inner, test, load, readers), shape in zip(found, shapes, strict=True):
        array = build.buffer(load.buffer.name, load.dtype, (count, *shape), "local")
        held = Load(array, (trip, *walk.bound_vars(inner)))
        fetches += blocks.when(test, (replace(inner, body=(blocks.assign(held, load),)),))
        serve = walk.rewriter(dict[Expr, Expr]({load: held}).get)
        served |= {stmt: (walk.map_exprs(served.get(stmt, (stmt,))[0], serve),) for stmt in readers}
    halves = [blocks.counted(trip, half, "unroll") for half in (fetches, walk.replaced(loop.body, served))]
    return blocks.serial((batch,), walk.substituted(halves, {loop.var: arith.mul_add(batch, count, trip)}))
