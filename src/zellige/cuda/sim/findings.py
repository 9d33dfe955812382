"""The wording of races and of undefined values, in terms of the user's buffers and lines."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from zellige.cuda.sim.ordering import Conflict, Event
from zellige.errors import ExecutionError, RaceError
from zellige.interpreter.scalars import Array
from zellige.ir import Block, Buffer, Stmt, Var, walk

if TYPE_CHECKING:
    from zellige.cuda.sim.machine import Machine

_MOST_NAMED_SOURCES = 3


def _origins(body: Block, user: Stmt) -> set[Buffer | Var]:
    """The buffers and variables from which values can flow into a statement."""

    flows: dict[Buffer | Var, set[Buffer | Var]] = {}
    for stmt in walk.statements(body):
        written = (access.buffer.root for access in walk.own_accesses(stmt) if access.is_write)
        outputs: list[Buffer | Var] = [*written, *walk.bound_vars(stmt)]
        for output in outputs:
            flows.setdefault(output, set()).update(walk.inputs(stmt))
    return set(walk.reached(walk.inputs(user), lambda node: flows.get(node, ())))


def require_defined(machine: Machine, undefined: Array, lanes: Array, use: str) -> None:
    if undefined is None or not undefined.any():
        return
    lane = np.broadcast_to(lanes, undefined.shape).flat[np.argmax(undefined)]
    origins = _origins(machine.plan.program.body, machine.stmt)
    reads = [(root, stmt) for root, stmt in machine.undefined_reads.items() if root in origins]
    sources = [
        f"an uninitialised element of {root.name} was read" + (f" at {stmt.span}" if stmt.span else "")
        for root, stmt in reads[:_MOST_NAMED_SOURCES]
    ]
    raise ExecutionError(
        f"an undefined value {use}",
        machine.stmt.span,
        notes=[f"in {machine.describe(lane)}", *sources],
        hint="give it a value first (T.clear and T.fill set whole buffers), or mask it out",
    )


def _happening(machine: Machine, time: int) -> tuple[Stmt, Buffer]:
    stmt, buffer = machine.clocks.history[time - machine.clocks.start]
    return stmt, buffer


def _describe_event(machine: Machine, event: Event) -> str:
    stmt, buffer = _happening(machine, event.time)
    who = f"{machine.clocks.describe_agent(event.agent)}thread {machine.index_of[event.lane]}"
    who += f" of {machine.describe_block(event.lane)}" * (machine.ranks > 1)
    where = f" at {stmt.span}: {stmt.span.text}".rstrip(": ") if stmt.span else ""
    return f"{who} {event.verb.replace(' it', f' {buffer.name}', 1)}{where}"


def race(machine: Machine, conflict: Conflict) -> RaceError:
    events = conflict.earlier, conflict.later
    (_, first), (stmt, second) = (_happening(machine, event.time) for event in events)
    subject = first.name
    if first.root is not second.root:
        subject = f"{first.name} and {second.name}, which share memory"
    cause = "no barrier or wait lies between two accesses"
    hint = "put a barrier between them, after a wait if the first is asynchronous"
    hint += "; between blocks, one of the cluster or an arrival from the other" * (machine.ranks > 1)
    if conflict.lacks_fence:
        cause = "no proxy fence lies between an ordinary access and an asynchronous one"
        hint = "each thread needs fence_proxy_async between its access and the barrier"
    notes = [f"in {machine.describe_block(conflict.later.lane)}"]
    notes += (_describe_event(machine, event) for event in events)
    return RaceError(f"a race on {subject}: {cause}", stmt.span, notes=notes, hint=hint)


def in_flight(machine: Machine, root: Buffer, lane: int, time: int) -> RaceError:
    issuer, _ = _happening(machine, time)
    notes = [f"in {machine.describe(lane)}", *([f"it was issued at {issuer.span}"] if issuer.span else [])]
    message = f"a race on {root.name}: a wgmma that uses it is still in flight"
    return RaceError(message, machine.stmt.span, notes=notes, hint="a wgmma_wait must cover it first")


def abandoned(machine: Machine, time: int) -> RaceError:
    issuer, buffer = _happening(machine, time)
    return RaceError(
        f"a race on {buffer.name}: the block ends while a TMA copy may still use it",
        issuer.span,
        notes=[f"in {machine.describe_block(0)}"],
        hint="wait for the copy first",
    )
