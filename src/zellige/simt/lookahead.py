"""Starts the loads of several trips before the first one's stores, which ptxas lets no load pass.

    for k in range(7):            for k in range(7): ahead[k] = w[k]
        out[k] = f(w[k])          for k in range(7): out[k] = f(ahead[k])

Loads by the read-only path could pass them, but are undefined while an earlier kernel may still write.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from zellige.ir import Block, Call, Const, Expr, For, If, Load, Stmt, While, arith, blocks, build, walk
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.simt.assumptions import Assumptions
from zellige.simt.footprints import Footprint, Interval
from zellige.simt.loops import Share

_MOST_TRIPS_AHEAD = 32


def can_read_ahead(element: Load | walk.Access, reader: Stmt, loop: For, assumptions: Assumptions) -> bool:
    """Whether nothing in the loop changes an element before its statement `reader` reads it."""

    def reach(access: Load | walk.Access) -> Footprint:
        box = (Interval(index, 0, 0).loosened(lambda atom: atom is not loop.var) for index in access.indices)
        return Footprint(access.buffer, False, tuple(box))

    everything, root = list(walk.statements(loop.body)), element.buffer.root
    ops = {s.op for s in everything if isinstance(s, Call) and walk.spec(s).level != "tile"}
    if ops - {"barrier", "shuffle", "assume"} or walk.holds(loop.body, While):
        return False  # It may wait for another block's writes.
    writes, earlier = walk.writes(loop.body), everything[: everything.index(reader)]
    own = [write for write in writes if write.buffer.root is root]
    if any(
        w.extents or w.stmt in earlier or not reach(w).trips_ago(loop.var).is_apart_from(reach(element))
        for w in own
    ):
        return False
    return assumptions.is_constant(root, [other for other in walk.roots(writes) if other is not root])


def load_ahead(block: Block, most_bits: int, assumptions: Assumptions) -> Block:
    def rule(loop: For) -> Block | None:
        is_fixed = loop.kind in ("serial", "unroll") and isinstance(loop.extent, Const)
        is_straight = is_fixed and not any(map(walk.escaping_jumps, loop.body))
        stores = is_straight and any(root.scope == "global" for root in walk.written_roots(loop.body))
        is_wanted = stores and not walk.calls(loop.body, "barrier")
        return _in_batches(loop, most_bits, assumptions) if is_wanted else None

    return walk.rewrite_outside_parallel(block, walk.only(For, rule))


def _vector_loops(block: Block, test: Expr = build.TRUE) -> Iterator[tuple[For | Share, Expr]]:
    """Each with the condition under which it runs."""
    for stmt in block:
        if isinstance(stmt, If) and not stmt.condition.buffers:
            yield from _vector_loops(stmt.then, build.all_of((test, stmt.condition)))
        elif isinstance(stmt, Share) or (isinstance(stmt, For) and stmt.kind == "vectorized"):
            yield stmt, test


def _in_batches(loop: For, most_bits: int, assumptions: Assumptions) -> Block | None:
    found: list[tuple[For | Share, Expr, Load, list[Stmt]]] = []
    for inner, test in _vector_loops(loop.body):
        late = walk.all_bound_vars(loop.body).difference(walk.bound_vars(inner))
        barred = {ADDRESS_SPACE, *(() if isinstance(inner, Share) else walk.written_roots(inner.body))}
        for load in dict.fromkeys(load for stmt in inner.body for load in walk.certain_loads(stmt)):
            readers = [stmt for stmt in inner.body if load in walk.certain_loads(stmt)]
            is_plain = late.isdisjoint(load.vars | test.vars) and not walk.loads(*load.indices)
            if is_plain and loop.var in load.vars and load.buffer.root not in barred:
                found += [(inner, test, load, readers)] * can_read_ahead(load, readers[-1], loop, assumptions)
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
