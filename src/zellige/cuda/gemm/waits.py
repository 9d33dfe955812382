"""Waits for each wgmma as late as possible, so that other work and the next wgmma overlap it.

One gemm is left in flight, across the end of a loop's body too. The stages that it reads are handed
back to the producer only after its wait.
"""

from dataclasses import dataclass, replace
from typing import TypeGuard

from zellige import ir
from zellige.cuda.pipeline.ring import Release
from zellige.ir import blocks, build, walk


@dataclass(frozen=True, eq=False, repr=False)
class Lookahead(ir.If):
    """Statements that always run, and fill only stages which the gemm of the trip before does not read."""

    admitted_in = ("planned",)


@dataclass(frozen=True)
class _InFlight:
    gemm: ir.Call
    releases: ir.Block = ()

    @property
    def buffers(self) -> list[ir.Buffer]:
        return [box.buffer for box in self.gemm.args if isinstance(box, ir.Region)]

    def wait(self, pending: int, was_issued: ir.Expr = build.TRUE) -> ir.Block:
        operands = tuple(map(origin, self.buffers))
        call = ir.Call("wgmma_wait", operands, {"pending": pending}, span=self.gemm.span)
        return call, *blocks.when(was_issued, self.releases)

    def is_disturbed_by(self, stmt: ir.Stmt) -> bool:
        c, *operands = self.buffers
        if is_wgmma(stmt):
            # wgmmas into one accumulator run in order.
            touched = {access.buffer for access in walk.own_accesses(stmt)}
            same = stmt.region(0).buffer is c and stmt.region(1).buffer is not c
            return stmt.region(0).buffer in operands or (c in touched and not same)
        if walk.calls((stmt,), "arrive"):  # The program's own may hand back any operand.
            return True
        if walk.spec(stmt).is_handshake:
            return False
        if not all(map(_is_harmless, walk.statements((stmt,)))):
            return True
        # Registers that a wgmma reads may not even be read meanwhile.
        touching = (access for access in walk.accesses((stmt,)) if access.buffer.root in self.buffers)
        return any(access.is_write or access.buffer.scope == "fragment" for access in touching)


def origin(buffer: ir.Buffer) -> ir.Region:
    """Stands for a whole buffer in a call that only orders its uses."""
    return build.region(buffer, (0,) * len(buffer.shape))


def is_wgmma(stmt: ir.Stmt) -> TypeGuard[ir.Call]:
    return isinstance(stmt, ir.Call) and stmt.attrs.get("instruction") == "wgmma"


def _is_harmless(stmt: ir.Stmt) -> bool:
    spec, is_plain = walk.spec(stmt), isinstance(stmt, ir.Let | ir.Store | ir.If | ir.For | ir.Parallel)
    return is_plain or spec.is_hint or (spec.is_handshake and not spec.blocks)


def place_waits(block: ir.Block) -> ir.Block:
    if not any(map(is_wgmma, walk.statements(block))):
        return block
    body, left = _place(block, None, build.TRUE)
    return (*body, *left.wait(0)) if left else body


def _place(
    block: ir.Block, flying: _InFlight | None, was_issued: ir.Expr
) -> tuple[ir.Block, _InFlight | None]:
    """`flying` is in flight at the start if `was_issued`. Also returns what is in flight at the end."""
    result: list[ir.Stmt] = []
    for stmt in block:
        if isinstance(stmt, Lookahead):
            result += stmt.then
            continue
        holds_stage = flying and isinstance(stmt, Release) and set(stmt.buffers).intersection(flying.buffers)
        if flying and holds_stage and isinstance(stmt, Release) and stmt.can_lag and was_issued == build.TRUE:
            flying = replace(flying, releases=(*flying.releases, stmt))
            continue
        if flying and (holds_stage or isinstance(stmt, ir.Jump) or flying.is_disturbed_by(stmt)):
            result += flying.wait(0, was_issued)
            flying = None
        if is_wgmma(stmt):
            result += (stmt, *(flying.wait(1, was_issued) if flying else ()))
            flying, was_issued = _InFlight(stmt), build.TRUE
        elif isinstance(stmt, ir.For) and any(map(is_wgmma, stmt.body)):
            result += _in_loop(stmt)
        else:
            result.append(walk.map_serial_blocks(stmt, place_waits))
    return tuple(result), flying


def _in_loop(loop: ir.For) -> ir.Block:
    body, left = _place(loop.body, None, build.TRUE)
    if left is None:
        return (replace(loop, body=body),)
    written = walk.written_roots(stmt for stmt in loop.body if not isinstance(stmt, Lookahead))
    # Registers too: ptxas (13.0 to 13.5) refills them before the wait of a wgmma from the trip before.
    is_overwritten = not written.isdisjoint(left.buffers[1:])
    # ptxas serialises every wgmma if other code touches an accumulator that crosses the loop's end in flight.
    is_shared = any(a.buffer is left.buffers[0] and not is_wgmma(a.stmt) for a in walk.accesses(loop.body))
    if is_overwritten or is_shared or loop.extent.buffers or any(map(walk.escaping_jumps, loop.body)):
        return (replace(loop, body=(*body, *left.wait(0))),)
    body, _ = _place(loop.body, left, build.compare("lt", 0, loop.var))
    # It also does so if the way round an empty loop, which may clear the accumulator, leads to the wait.
    return blocks.when(build.compare("lt", 0, loop.extent), (replace(loop, body=body), *left.wait(0)))
