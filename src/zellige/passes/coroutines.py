"""Runs several blocks as coroutines, in code that every thread follows alike.

Each block is cut at its waits into numbered states. One loop then offers every state its turn:

    while any block is unfinished:
        if position == 0: ...; position = 1
        if position == 1 and the wait would pass: ...; position = 2
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from zellige import dtypes
from zellige.errors import Span
from zellige.ir import Block, Call, Expr, For, If, Jump, Let, Stmt, Store, Var, While, arith, build, walk

_FINISHED = -1


class Memo:
    """A local cell that keeps the value of a variable beyond its scope."""

    def __init__(self, var: Var) -> None:
        self.cell = build.cell(var.name, build.stored_dtype(var))
        self.value = build.cast(self.cell, var.dtype)

    def store(self, value: Expr | int) -> Stmt:
        expr = arith.lift(value) if isinstance(value, int) else value
        return Store(self.cell.buffer, self.cell.indices, build.cast(expr, self.cell.dtype))


@dataclass(eq=False)
class _State:
    guard: Expr = build.TRUE
    body: list[Stmt] = field(default_factory=list)
    test: Expr = build.TRUE
    successors: tuple[_State | None, _State | None] = (None, None)
    """Where it goes on if `test` holds, and if not."""


class _Machine:
    def __init__(self, block: Block, readiness: Callable[[Stmt], Expr | None]) -> None:
        self.readiness, self.states = readiness, [_State()]
        self.memos: dict[Var, Memo] = {}
        self.position = Memo(Var("position", dtypes.index, (_FINISHED, 1 << 20)))
        self._block(block, {})

    def _enter(self, state: _State, test: Expr = build.TRUE, otherwise: _State | None = None) -> None:
        self.states[-1].test, self.states[-1].successors = test, (state, otherwise)
        self.states.append(state)

    def _jump(self, target: _State, following: _State) -> None:
        self.states[-1].successors = target, None
        self.states.append(following)

    def _keep(self, var: Var, value: Expr | int) -> None:
        self.states[-1].body.append(self.memos.setdefault(var, Memo(var)).store(value))

    def _block(self, block: Block, jumps: dict[str, _State]) -> None:
        for stmt in block:
            if (is_ready := self.readiness(stmt)) is not None:
                self._enter(_State(is_ready))
            elif walk.escaping_jumps(stmt) or any(map(self.readiness, walk.statements((stmt,)))):
                self._cut(stmt, jumps)
            else:
                self.states[-1].body.append(stmt)
                for var in walk.bound_vars(stmt) if isinstance(stmt, Let | Call) else ():
                    self._keep(var, var)

    def _cut(self, stmt: Stmt, jumps: dict[str, _State]) -> None:
        after, top = _State(), _State()
        match stmt:
            case Jump(kind):
                self._jump(jumps[kind], after)
            case If(condition, then, otherwise):
                self._enter(_State(), condition, top)
                self._block(then, jumps)
                self._jump(after, top)
                self._block(otherwise, jumps)
                self._enter(after)
            case While(condition, body):
                self._enter(top)
                self._enter(_State(), condition, after)
                self._block(body, {"break": after, "continue": top})
                self._jump(top, after)
            case For(var, extent, body):
                left = Var("trips_left", dtypes.index, (min(extent.lo, 0), max(extent.hi, 0)))
                self._keep(left, extent)
                self._keep(var, -1)
                self._enter(top)
                self._enter(_State(), build.compare("lt", 0, self.memos[left].value), after)
                self._keep(left, arith.sub(self.memos[left].value, 1))
                self._keep(var, arith.add(self.memos[var].value, 1))
                self._enter(_State())
                self._block(body, {"break": after, "continue": top})
                self._jump(top, after)

    def turn(self, has_moved: Memo) -> Iterator[Stmt]:
        numbers = {state: arith.lift(number) for number, state in enumerate(self.states)}
        for state, number in numbers.items():
            targets = (numbers[target] if target else arith.lift(_FINISHED) for target in state.successors)
            steps = *state.body, self.position.store(build.select(state.test, *targets)), has_moved.store(1)
            body = steps if state.guard == build.TRUE else (If(state.guard, steps),)
            recalled = {v: build.var_like(v, v.name) for v in walk.free_vars(body) if v in self.memos}
            lets = (Let(fresh, self.memos[var].value) for var, fresh in recalled.items())
            is_here = build.compare("eq", self.position.value, number)
            yield If(is_here, (*lets, *walk.substituted(body, recalled)))


def interleave(
    blocks: Sequence[Block], readiness: Callable[[Stmt], Expr | None], stuck: str, span: Span | None
) -> Block:
    """`readiness` gives the condition of a statement that waits. If all must, `stuck` is the error."""
    machines = [_Machine(block, readiness) for block in blocks]
    has_moved = Memo(Var("has_moved", dtypes.index, (0, 1)))
    is_unfinished = build.any_of(build.compare("ne", m.position.value, _FINISHED) for m in machines)
    turns = (stmt for machine in machines for stmt in machine.turn(has_moved))
    goes_on = build.compare("eq", has_moved.value, 1)
    check = Call("assert", (goes_on,), {"message": stuck, "terse": True}, span=span)
    loop = While(is_unfinished, (has_moved.store(0), *turns, check), span=span)
    return (*(machine.position.store(0) for machine in machines), loop)
