"""The last step to thread IR: vectors, guards on global accesses, and flat addresses."""

import math
from collections.abc import Iterator
from dataclasses import replace

from zellige import ir
from zellige.ir import blocks, build, walk
from zellige.ir.facts import Facts
from zellige.simt.state import State
from zellige.simt.vectorize import Moves, vectorize

_MOST_UNROLLED_TRIPS = 256
"""A thread has fewer registers than this, so a longer loop indexes memory anyway."""


def flatten(s: State, moves: Moves) -> ir.Block:
    facts = Facts().inside_loops(s.kernel.blocks, s.kernel.grid)
    return walk.remove_dead_lets(tuple(_Flattener(s, moves).block(s.body, facts, vectorizes=True)))


class _Flattener:
    def __init__(self, s: State, moves: Moves) -> None:
        self.s, self.addresses, self.moves, self.uses = s, s.addresses, moves, walk.root_uses(s.body)

    def block(self, block: ir.Block, facts: Facts, vectorizes: bool) -> Iterator[ir.Stmt]:
        for stmt in block:
            if vectorizes and (vectors := vectorize(self.s, self.moves, stmt, facts, self.uses)) is not None:
                yield from self.block(vectors, facts, vectorizes=False)
            elif walk.is_call(stmt, "assume"):
                facts = facts.given(stmt.scalar(0))
            else:
                yield from self._statement(stmt, facts, vectorizes)
                if isinstance(stmt, ir.If) and stmt.then and isinstance(stmt.then[-1], ir.Jump):
                    facts = facts.given(build.not_(stmt.condition))

    def _statement(self, stmt: ir.Stmt, facts: Facts, vectorizes: bool) -> ir.Block:
        def inner(block: ir.Block, known: Facts) -> ir.Block:
            return tuple(self.block(block, known, vectorizes))

        flat = walk.load_rewriter(lambda element: self._load(element, facts))
        match stmt:
            case ir.If(condition, then, otherwise):
                test = flat(build.all_of(facts.unproved(build.conjuncts(condition))))
                if isinstance(test, ir.Const):
                    return inner(then if test.value else otherwise, facts)
                then = inner(then, facts.given(condition))
                otherwise = inner(otherwise, facts.given(build.not_(condition)))
                return (ir.If(test, then, otherwise, span=stmt.span),)
            case ir.For(var, extent, body):
                body = inner(body, facts.inside_loop(var, extent))
                kind = "unroll" if _indexes_registers(stmt, body) else stmt.kind
                return (replace(stmt, extent=flat(extent), body=body, kind=kind),)
            case ir.While(condition, body):
                return (ir.While(flat(condition), inner(body, facts.given(condition)), span=stmt.span),)
            case ir.Store(buffer, indices, value):
                at = tuple(map(flat, indices))
                store = blocks.assign(self._element(buffer, at), flat(value), stmt.span)
                return blocks.when(self._guard(buffer, at, facts), (store,))
            case ir.Call("atomic", (ir.Region() as box, ir.Expr() as term)) if not box.buffer.in_memory:
                total = build.op(stmt.attrs["op"], box.origin, term)
                return inner((blocks.assign(box.origin, total, stmt.span),), facts)
        stmt = walk.map_exprs(stmt, flat)
        return self._call(stmt, facts) if isinstance(stmt, ir.Call) else (stmt,)

    def _call(self, call: ir.Call, facts: Facts) -> ir.Block:
        boxes = [arg for arg in call.args if isinstance(arg, ir.Region)]
        guard = build.all_of(self._guard(box.buffer, box.starts, facts) for box in boxes)
        call = walk.map_regions(call, self._region)
        if guard == build.TRUE or not call.results:
            return blocks.when(guard, (call,))
        (result,) = call.results
        cell = build.load(self.addresses.flat(build.cell(result.name, result.dtype).buffer), 0)
        inner = ir.Var(result.name, result.dtype)
        guarded = blocks.when(guard, (replace(call, results=(inner,)), blocks.assign(cell, inner)))
        return blocks.assign(cell, build.const(0, result.dtype)), *guarded, ir.Let(result, cell)

    def _region(self, box: ir.Region) -> ir.Region:
        first = self._element(box.buffer, box.starts)
        return build.region(first.buffer, first.indices, (math.prod(box.extents),))

    def _element(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Load:
        offset = indices[0] if self.addresses.is_flat(buffer) else self.addresses.offset(buffer, indices)
        return build.load(self.addresses.flat(buffer), offset)

    def _guard(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts) -> ir.Expr:
        if buffer.scope != "global" or self.addresses.is_flat(buffer):
            return build.TRUE
        return build.all_of(facts.unproved(build.bounds_checks(buffer, indices)))

    def _load(self, expr: ir.Load, facts: Facts) -> ir.Expr:
        guard = self._guard(expr.buffer, expr.indices, facts)
        return build.select(guard, self._element(expr.buffer, expr.indices), build.const(0, expr.dtype))


def _indexes_registers(loop: ir.For, body: ir.Block) -> bool:
    """Registers have no addresses, so such a loop is unrolled."""
    is_short = isinstance(loop.extent, ir.Const) and loop.extent.lo <= _MOST_UNROLLED_TRIPS
    if loop.kind == "unroll" or not is_short:
        return False
    derived = {loop.var}
    for stmt in walk.statements(body):
        if isinstance(stmt, ir.Let) and not derived.isdisjoint(stmt.value.vars):
            derived.add(stmt.var)
        for access in walk.own_accesses(stmt):
            if access.buffer.scope == "local" and not derived.isdisjoint(access.indices[0].vars):
                return True
    return False
