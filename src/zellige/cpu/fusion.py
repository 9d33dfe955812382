"""Fewer sweeps over each tile.

Loops of one shape that pass values element by element become one loop, a tile that only stages a
tensor for one loop is read from the tensor, and stores that nothing reads any more are dropped.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from zellige import ir
from zellige.cpu.tiles import staging_store
from zellige.ir import arith, walk
from zellige.ir.walk import Access
from zellige.passes.dependence import stays_in_lane

_MOST_STATEMENTS_CROSSED = 8
_MOST_ACCESSES_IN_A_LOOP = 64
"""These limits keep compile time linear in the length of a kernel."""


def fuse(body: ir.Block, may_overlap: walk.Overlap) -> ir.Block:
    fuser = _Fuser(may_overlap, walk.accesses(body))
    return _drop_unread_stores(fuser.block(fuser.read_through_staging(body)))


class _Effects:
    def __init__(self, stmt: ir.Stmt) -> None:
        self.accesses = walk.accesses((stmt,))
        self.kinds = list({(a.buffer.root, a.is_write): a for a in self.accesses}.values())
        """One read and one write of each storage."""
        self.bound, self.used = walk.all_bound_vars((stmt,)), walk.var_uses((stmt,))
        inner = walk.statements((stmt,))
        self.is_ordered = any(isinstance(s, ir.Jump | ir.While) or walk.spec(s).has_effect for s in inner)
        """Whether it jumps, waits or reports, so that nothing may move past it."""


class _Fuser:
    def __init__(self, may_overlap: walk.Overlap, accesses: list[Access]) -> None:
        self.may_overlap, self.effects = may_overlap, functools.cache(_Effects)
        self.uses = collections.Counter(access.buffer.root for access in accesses)
        self.global_writes = [a for a in accesses if a.is_write and a.buffer.scope == "global"]

    def _clashing(self, first: list[Access], second: list[Access]) -> Iterator[tuple[Access, Access]]:
        pairs = itertools.product(first, second)
        return ((a, b) for a, b in pairs if (a.is_write or b.is_write) and self.may_overlap(a, b))

    def _commute(self, first: ir.Stmt, second: ir.Stmt) -> bool:
        a, b = self.effects(first), self.effects(second)
        is_free = not a.is_ordered and not b.is_ordered and a.bound.isdisjoint(b.used)
        return is_free and not any(self._clashing(a.kinds, b.kinds))

    def read_through_staging(self, block: ir.Block) -> ir.Block:
        stmts = [walk.map_serial_blocks(stmt, self.read_through_staging) for stmt in block]
        for position in reversed(range(len(stmts))):
            copy = stmts[position]
            if not isinstance(copy, ir.Parallel) or (store := self._staged_by(copy)) is None:
                continue
            tile, later = store.buffer, stmts[position + 1 :]
            reads = [[a for a in self.effects(stmt).accesses if a.buffer.root is tile] for stmt in later]
            readers = tuple(stmt for stmt, own in zip(later, reads, strict=True) if own)
            is_only_read_later = sum(map(len, reads)) + 1 == self.uses[tile]
            if is_only_read_later and _reads_along_rows(readers, tile) < 2 * tile.size:
                stmts[position:] = [_with_source_of(s, store) if s in readers else s for s in later]
        return tuple(stmts)

    def _staged_by(self, loop: ir.Parallel) -> ir.Store | None:
        """The store of a loop that only copies a whole tile from a tensor that the kernel never writes."""
        source = store.value if (store := staging_store(loop)) else None
        while isinstance(source, ir.Op) and source.op == "cast":
            source = source.args[0]
        is_copy = isinstance(source, ir.Load)
        return store if is_copy and not any(self._clashing(walk.reads((loop,)), self.global_writes)) else None

    def block(self, block: ir.Block) -> ir.Block:
        done: list[ir.Stmt] = []
        for stmt in block:
            done.append(walk.map_serial_blocks(stmt, self.block))
            position: int | None = len(done) - 1
            while position is not None:
                position = self._fuse_backwards(done, position)
        return tuple(_forward_stores(s) if isinstance(s, ir.Parallel) else s for s in done)

    def _fuse_backwards(self, stmts: list[ir.Stmt], position: int) -> int | None:
        """Join the loop at `position` with an earlier one, and return where the result stands."""
        second = stmts[position]
        if not isinstance(second, ir.Parallel):
            return None
        for start in reversed(range(max(position - _MOST_STATEMENTS_CROSSED, 0), position)):
            first, between = stmts[start], stmts[start + 1 : position]
            if not isinstance(first, ir.Parallel) or first.extents != second.extents:
                continue
            accesses = len(self.effects(first).accesses) + len(self.effects(second).accesses)
            if accesses > _MOST_ACCESSES_IN_A_LOOP:
                continue
            if all(self._commute(other, second) for other in between):
                place = start
            elif all(self._commute(first, other) for other in between):
                place = position - 1
            else:
                continue
            if (joined := self._join(first, second)) is not None:
                del stmts[position], stmts[start]
                stmts.insert(place, joined)
                return place
        return None

    def _join(self, first: ir.Parallel, second: ir.Parallel) -> ir.Parallel | None:
        a, b = self.effects(first), self.effects(second)
        if a.is_ordered or b.is_ordered or any(extent.buffers for extent in first.extents):
            return None
        conflicts = list(self._clashing(a.accesses, b.accesses))
        if not any(x.is_write and x.buffer.scope != "global" for x, _ in conflicts):
            return None
        rename = walk.substitution(dict(zip(second.vars, first.vars, strict=True)))
        shifting = (a.bound | b.bound).difference(first.vars)
        for x, y in conflicts:
            if not stays_in_lane(x, y._replace(indices=tuple(map(rename, y.indices))), first.vars, shifting):
                return None
        return replace(first, body=(*first.body, *walk.map_all_exprs(second.body, rename)))


def _reads_along_rows(block: ir.Block, tile: ir.Buffer, along: ir.Var | None = None) -> float:
    """How many elements of `tile` a block reads; infinity if it does anything but walk along its rows."""
    count = 0.0
    for stmt in block:
        for access in walk.own_accesses(stmt):
            if access.buffer.root is tile:
                is_load = access.buffer is tile and not access.is_write and access.extents is None
                is_along = is_load and along and arith.stride_along(access.indices[-1], along) == 1
                count += 1 if is_along else math.inf
        inner = stmt.vars[-1] if isinstance(stmt, ir.Parallel) and stmt.vars else along
        if reads := sum(_reads_along_rows(body, tile, inner) for body in walk.blocks_of(stmt)):
            extents = walk.exprs_of(stmt) if isinstance(stmt, ir.For | ir.Parallel) else ()
            trips = math.inf if isinstance(stmt, ir.While) else math.prod(max(e.hi, 1) for e in extents)
            count += reads * trips
    return count


def _with_source_of(reader: ir.Stmt, store: ir.Store) -> ir.Stmt:
    def source(element: ir.Load) -> ir.Expr | None:
        if element.buffer is not store.buffer:
            return None
        axes = zip(store.indices, element.indices, strict=True)
        return walk.substitute(store.value, {var: at for var, at in axes if isinstance(var, ir.Var)})

    return walk.map_all_exprs((reader,), walk.load_rewriter(source))[0]


def _forward_stores(loop: ir.Parallel) -> ir.Parallel:
    """Later statements of an iteration take a stored value from a variable."""
    known: dict[ir.Load, tuple[ir.Var, int]] = {}
    result: list[ir.Stmt] = []
    overwritten: set[int] = set()
    for stmt in loop.body:
        if walk.blocks_of(stmt):
            written = walk.written_roots((stmt,))
            known = {load: entry for load, entry in known.items() if load.buffer.root not in written}
        if known:
            stored = {load: var for load, (var, _) in known.items()}
            (stmt,) = walk.map_all_exprs((stmt,), walk.load_rewriter(stored.get))
        accesses = walk.accesses((stmt,))
        target = ir.Load(stmt.buffer, stmt.indices) if isinstance(stmt, ir.Store) else None
        if target in known and sum(a.buffer.root is target.buffer.root for a in accesses) == 1:
            overwritten.add(known[target][1])
        touched = {access.buffer.root for access in accesses}
        known = {load: entry for load, entry in known.items() if load.buffer.root not in touched}
        is_tile = target is not None and target.buffer.scope in ("shared", "fragment")
        if isinstance(stmt, ir.Store) and target and is_tile and not any(at.buffers for at in stmt.indices):
            value = ir.Var(stmt.buffer.name, stmt.buffer.dtype)
            result.append(ir.Let(value, stmt.value, span=stmt.span))
            known[target], stmt = (value, len(result)), replace(stmt, value=value)
        result.append(stmt)
    has_jumps = walk.holds(loop.body, ir.Jump)
    return replace(loop, body=tuple(s for n, s in enumerate(result) if has_jumps or n not in overwritten))


def _drop_unread_stores(body: ir.Block) -> ir.Block:
    body = walk.remove_dead_lets(body)
    read = {access.buffer.root for access in walk.reads(body)}
    stores = (stmt for stmt in walk.statements(body) if isinstance(stmt, ir.Store))
    unread = [store for store in stores if store.buffer.scope != "global" and store.buffer.root not in read]
    return _drop_unread_stores(walk.replaced(body, dict.fromkeys(unread, ()))) if unread else body
