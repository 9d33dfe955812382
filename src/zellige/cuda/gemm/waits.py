"""When wgmmas are fenced and awaited.

Each is awaited as late as possible, so that other work and the next wgmma overlap it. One gemm is left in
flight, across the end of a loop's body too. The stages that it reads are handed back to the producer only
after its wait. A crew keeps the waits that the program wrote, if it can.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeGuard

from zellige import ir
from zellige.cuda.attempts import Lowering
from zellige.cuda.isa import MOST_AWAITED_OPERANDS
from zellige.cuda.pipeline.ring import Release, is_bookkeeping
from zellige.ir import Block, Buffer, Call, Expr, For, If, Let, Parallel, Region, Stmt, blocks, build, walk
from zellige.simt.loops import covered


@dataclass(frozen=True, eq=False, repr=False)
class Lookahead(If):
    """Statements that always run, and fill only stages which the gemm of the trip before does not read."""

    admitted_in = ("planned",)


def is_wgmma(stmt: Stmt) -> TypeGuard[Call]:
    return isinstance(stmt, Call) and stmt.attrs.get("instruction") == "wgmma"


def _operands(*gemms: Call) -> list[Buffer]:
    return [box.buffer for gemm in gemms for box in gemm.args if isinstance(box, Region)]


def _origins(buffers: Iterable[Buffer]) -> tuple[Region, ...]:
    """Each stands for a whole buffer, in a call that only orders its uses."""
    return tuple(build.region(buffer, (0,) * len(buffer.shape)) for buffer in buffers)


class _InFlight(NamedTuple):
    gemm: Call
    releases: Block = ()

    def wait(self, pending: int, was_issued: Expr = build.TRUE) -> Block:
        call = Call("wgmma_wait", _origins(_operands(self.gemm)), {"pending": pending}, span=self.gemm.span)
        return call, *blocks.when(was_issued, self.releases)

    def is_disturbed_by(self, stmt: Stmt) -> bool:
        c, *factors = operands = _operands(self.gemm)
        if is_wgmma(stmt):
            # wgmmas into one accumulator run in order.
            same = stmt.region(0).buffer is c and stmt.region(1).buffer is not c
            return stmt.region(0).buffer in factors or (c in walk.buffers((stmt,)) and not same)
        if walk.calls((stmt,), "arrive"):  # The program's own may hand back any operand.
            return True
        if walk.spec(stmt).is_handshake:
            return False
        if not all(map(_is_harmless, walk.statements((stmt,)))):
            return True
        # Registers that a wgmma reads may not even be read meanwhile.
        touching = (access for access in walk.accesses((stmt,)) if access.buffer.root in operands)
        return any(access.is_write or access.buffer.scope == "fragment" for access in touching)


def _is_harmless(stmt: Stmt) -> bool:
    spec, is_plain = walk.spec(stmt), isinstance(stmt, Let | ir.Store | If | For | Parallel)
    return is_plain or spec.is_hint or (spec.is_handshake and not spec.blocks)


def place_waits(block: Block) -> Block:
    if not any(map(is_wgmma, walk.statements(block))):
        return block
    body, left = _place(block, None, build.TRUE)
    return (*body, *left.wait(0)) if left else body


def _place(block: Block, flying: _InFlight | None, was_issued: Expr) -> tuple[Block, _InFlight | None]:
    """`flying` is in flight at the start if `was_issued`. Also returns what is in flight at the end."""
    result: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, Lookahead):
            result += stmt.then
            continue
        held = _operands(flying.gemm) if flying else ()
        frees = isinstance(stmt, Release) and not set(stmt.buffers).isdisjoint(held)
        if flying and frees and isinstance(stmt, Release) and stmt.can_lag and was_issued == build.TRUE:
            flying = flying._replace(releases=(*flying.releases, stmt))
            continue
        if flying and (frees or isinstance(stmt, ir.Jump) or flying.is_disturbed_by(stmt)):
            result += flying.wait(0, was_issued)
            flying = None
        if is_wgmma(stmt):
            result += (stmt, *(flying.wait(1, was_issued) if flying else ()))
            flying, was_issued = _InFlight(stmt), build.TRUE
        elif isinstance(stmt, For) and any(map(is_wgmma, stmt.body)):
            result += _in_loop(stmt)
        else:
            result.append(walk.map_serial_blocks(stmt, place_waits))
    return tuple(result), flying


def _in_loop(loop: For) -> Block:
    body, left = _place(loop.body, None, build.TRUE)
    if left is None:
        return (replace(loop, body=body),)
    c, *factors = _operands(left.gemm)
    # Registers too: ptxas (13.0 to 13.5) refills them before the wait of a wgmma from the trip before.
    is_overwritten = walk.written_roots(s for s in loop.body if not isinstance(s, Lookahead)) & {*factors}
    # ptxas serialises every wgmma if other code touches an accumulator that crosses the loop's end in flight.
    is_shared = any(access.buffer is c and not is_wgmma(access.stmt) for access in walk.accesses(loop.body))
    if is_overwritten or is_shared or loop.extent.buffers or any(map(walk.escaping_jumps, loop.body)):
        return (replace(loop, body=(*body, *left.wait(0))),)
    body, _ = _place(loop.body, left, build.compare("lt", 0, loop.var))
    # It also does so if the way round an empty loop, which may clear the accumulator, leads to the wait.
    return blocks.when(build.compare("lt", 0, loop.extent), (replace(loop, body=body), *left.wait(0)))


def await_gemms(s: Lowering) -> Block:
    """The program's own waits hold if each gemm that they count is one group of wgmmas, on its own tiles."""
    written = [gemm for gemm in walk.calls(s.kernel.body, "gemm") if gemm.attrs.get("async")]
    flying = [gemm for gemm in walk.calls(s.body, "gemm") if is_wgmma(gemm) and gemm.attrs.get("async")]
    operands, as_written = (list(dict.fromkeys(_operands(*gemms))) for gemms in (flying, written))
    is_as_written = len(flying) == len(written) and operands == as_written
    if not (flying and is_as_written and len(operands) <= MOST_AWAITED_OPERANDS):
        return place_waits(walk.expand_calls(s.body, lambda _: (), "await_gemms", "commit_gemms"))

    def wait(pending: int, buffers: list[Buffer], stmt: Stmt) -> Call:
        return Call("wgmma_wait", _origins(dict.fromkeys(buffers)), {"pending": pending}, span=stmt.span)

    def rule(stmt: Stmt) -> Block | None:
        if walk.is_call(stmt, "await_gemms"):
            return (wait(max(stmt.scalar(0).lo, 0), operands, stmt),)
        if is_wgmma(stmt) and stmt not in flying:
            return stmt, wait(0, _operands(stmt), stmt)
        if isinstance(stmt, For | ir.While) and _refills_in_flight(stmt.body):
            return (replace(stmt, body=(*stmt.body, wait(0, operands, stmt))),)
        return None

    return walk.rewrite_statements(s.body, rule)


def _refills_in_flight(body: Block) -> bool:
    """ptxas (13.0 to 13.5) refills a left operand's registers before the wait in the next trip."""
    steps, written = walk.calls(body, "gemm", "wgmma_wait"), walk.written_roots(body)
    tail = itertools.takewhile(lambda step: step.attrs.get("pending") != 0, reversed(steps))
    lefts = (step.region(1).buffer for step in tail if is_wgmma(step))
    return any(left.scope == "fragment" and left in written for left in lefts)


def keep_operands_alive(block: Block) -> Iterator[Stmt]:
    """Uses, after a loop, the registers that its wgmmas read from an earlier trip or from before it.

    ptxas 13.0 can take such registers for dead once the trip's wgmma is done, if an inner loop follows (an
    mbarrier wait is one), and the next trip then multiplies other data. The use costs the loop nothing.
    """
    owed: list[Stmt] = []
    for stmt in block:
        if not walk.is_call(stmt, "wgmma_wait"):  # What a loop leaves in flight must land first.
            yield from owed
            inherited = _inherited(stmt.body, set()) if isinstance(stmt, For | ir.While) else ()
            owed = [Call("keep_alive", (at,), span=stmt.span) for at in _origins(dict.fromkeys(inherited))]
        yield walk.map_serial_blocks(stmt, keep_operands_alive)
    yield from owed


def _inherited(block: Block, filled: set[Buffer]) -> Iterator[Buffer]:
    """The fragments that a wgmma reads before they are wholly written. `filled` are so at the start."""
    for stmt in block:
        if isinstance(stmt, Parallel):
            filled = filled | covered(stmt)
        elif is_wgmma(stmt):
            yield from (
                tile for tile in _operands(stmt)[1:] if tile.scope == "fragment" and tile not in filled
            )
        for inner in walk.serial_blocks_of(stmt):
            yield from _inherited(inner, filled)


def share_fences(block: Block) -> Block:
    """One fence serves two gemms if nothing that could touch their registers stands between them."""
    result: list[Stmt] = []
    last: Call | None = None
    for stmt in block:
        if not walk.is_call(stmt, "wgmma_fence"):
            is_issue = all(isinstance(s, For) or walk.is_call(s, "wgmma") for s in walk.statements((stmt,)))
            last = last if is_issue or walk.is_call(stmt, "wgmma_commit") or is_bookkeeping(stmt) else None
            result.append(walk.map_serial_blocks(stmt, share_fences))
        elif last and (parts := _waits_first(result[result.index(last) + 1 :])):
            fence = replace(last, args=tuple(dict.fromkeys((*last.args, *stmt.args))))
            result[result.index(last) :], last = (*parts[0], fence, *parts[1]), None
        else:
            result.append(last := stmt)
    return tuple(result)


def _waits_first(between: list[Stmt]) -> tuple[list[Stmt], list[Stmt]] | None:
    """What must move before a shared fence, and what stays behind it. None if that cannot be.

    An mbarrier wait is a loop, and after a loop ptxas 13.0 wants a new fence.
    """
    if not any(walk.is_call(stmt, "mbarrier_wait") for stmt in between):
        return [], between
    moved: list[Stmt] = [s for s in between if isinstance(s, Let) or walk.is_call(s, "mbarrier_wait")]
    rest = [stmt for stmt in between if stmt not in moved]
    hands_back = any(isinstance(stmt, Release) for stmt in rest)
    is_stuck = hands_back or not walk.written_roots(rest).isdisjoint(walk.buffers(moved))
    return None if is_stuck else (moved, rest)
