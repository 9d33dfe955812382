"""The last step to thread IR: vectors, guards on global accesses, and flat addresses."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from zellige import ir
from zellige.ir import blocks, build, walk
from zellige.ir.facts import Facts
from zellige.passes.uniformity import Uniformity
from zellige.simt.addresses import Addresses
from zellige.simt.ledger import Ledger
from zellige.simt.loops import Share
from zellige.simt.short_loops import as_share
from zellige.simt.vectorize import Moves, Surroundings, vectorize

_MOST_UNROLLED_TRIPS = 256
"""A thread has fewer registers than this, so a longer loop indexes memory anyway."""
_Expansion = Callable[[ir.Stmt, Facts], ir.Block | None]


def flatten(
    body: ir.Block, facts: Facts, thread: ir.Var, uniformity: Uniformity, ledger: Ledger, moves: Moves
) -> ir.Block:
    uses = walk.root_uses(body)

    def is_uniform(var: ir.Var) -> bool:
        return not uniformity.varies(var)

    def expand(stmt: ir.Stmt, known: Facts) -> ir.Block | None:
        if isinstance(stmt, Share):
            private = _private_locals(stmt, uses)
            if not _can_distribute(stmt, private):
                return blocks.unrolled(stmt.vars, stmt.body)
            return vectorize(stmt, Surroundings(ledger, moves, thread, known, private, is_uniform))
        if isinstance(stmt, ir.For) and (share := as_share(stmt, ledger)):
            return vectorize(share, Surroundings(ledger, moves, thread, known, (), None))
        return None

    return walk.remove_dead_lets(_Flattener(ledger.addresses, expand).block(body, facts))


def _private_locals(share: Share, uses: Counter[ir.Buffer]) -> set[ir.Buffer]:
    inside = [access for access in walk.accesses(share.body) if access.buffer.scope == "local"]
    counts = Counter(access.buffer for access in inside)
    return {buffer for buffer, count in counts.items() if count == uses[buffer]}


def _can_distribute(share: Share, private: set[ir.Buffer]) -> bool:
    """A thread's own state may change in the loop only if one statement alone deals with it."""
    accesses = [a for a in walk.accesses(share.body) if a.buffer.scope == "local" and a.buffer not in private]
    written = {access.buffer.root for access in accesses if access.is_write}
    return all(len({a.stmt for a in accesses if a.buffer.root is root}) == 1 for root in written)


class _Flattener:
    def __init__(self, addresses: Addresses, expand: _Expansion | None) -> None:
        self.addresses, self.expand = addresses, expand

    def block(self, block: ir.Block, facts: Facts) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            if self.expand and (expanded := self.expand(stmt, facts)) is not None:
                result += _Flattener(self.addresses, None).block(expanded, facts)
            elif walk.is_call(stmt, "assume"):
                facts = facts.given(stmt.scalar(0))
            else:
                result += self._statement(stmt, facts)
                if isinstance(stmt, ir.If) and stmt.then and isinstance(stmt.then[-1], ir.Jump):
                    facts = facts.given(build.not_(stmt.condition))
        return tuple(result)

    def _statement(self, stmt: ir.Stmt, facts: Facts) -> ir.Block:
        flat = self._rewriter(facts)
        match stmt:
            case ir.If(condition, then, otherwise):
                test = flat(build.all_of(facts.unproved(build.conjuncts(condition))))
                if isinstance(test, ir.Const):
                    return self.block(then if test.value else otherwise, facts)
                then = self.block(then, facts.given(condition))
                otherwise = self.block(otherwise, facts.given(build.not_(condition)))
                return (ir.If(test, then, otherwise, span=stmt.span),)
            case ir.For(var, extent, body):
                inner = self.block(body, facts.inside_loop(var, extent))
                kind = "unroll" if _indexes_registers(stmt, inner) else stmt.kind
                return (replace(stmt, extent=flat(extent), body=inner, kind=kind),)
            case ir.While(condition, body):
                return (ir.While(flat(condition), self.block(body, facts.given(condition)), span=stmt.span),)
            case ir.Store(buffer, indices, value):
                at = tuple(map(flat, indices))
                store = blocks.assign(self._element(buffer, at), flat(value), stmt.span)
                return blocks.when(self._guard(buffer, at, facts), (store,))
            case ir.Call("atomic", (ir.Region() as box, ir.Expr() as term)) if not box.buffer.in_memory:
                total = build.op(stmt.attrs["op"], box.origin, term)
                return self._statement(blocks.assign(box.origin, total, stmt.span), facts)
            case ir.Call():
                return self._call(stmt, flat, facts)
        return (walk.map_exprs(stmt, flat),)

    def _call(self, original: ir.Call, flat: walk.ExprRule, facts: Facts) -> ir.Block:
        call = walk.map_exprs(original, flat)
        assert isinstance(call, ir.Call)
        boxes = [arg for arg in call.args if isinstance(arg, ir.Region)]
        guard = build.all_of(self._guard(box.buffer, box.starts, facts) for box in boxes)
        call = walk.map_regions(call, self._region)
        if guard == build.TRUE or not call.results:
            return blocks.when(guard, (call,))
        (result,) = call.results
        cell = build.load(self.addresses.flat(build.cell(result.name, result.dtype).buffer), 0)
        inner = ir.Var(result.name, result.dtype)
        return (
            blocks.assign(cell, build.const(0, result.dtype)),
            *blocks.when(guard, (replace(call, results=(inner,)), blocks.assign(cell, inner))),
            ir.Let(result, cell),
        )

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

    def _rewriter(self, facts: Facts) -> walk.ExprRule:
        def rule(expr: ir.Expr) -> ir.Expr | None:
            if not isinstance(expr, ir.Load):
                return None
            guard = self._guard(expr.buffer, expr.indices, facts)
            return build.select(guard, self._element(expr.buffer, expr.indices), build.const(0, expr.dtype))

        return walk.rewriter(rule, skip=lambda expr: not expr.buffers)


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
