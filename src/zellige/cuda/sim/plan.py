"""A program, compiled once into functions of a group.

A statement in which no lane can wait or jump out becomes one function. The others become steps,
between which the scheduler can split, merge and suspend lanes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from zellige import dtypes
from zellige.cuda.isa import CudaProgram
from zellige.cuda.sim import barriers, copies, matrices, mbarriers, threads
from zellige.cuda.sim.expressions import Evaluate, Expressions
from zellige.cuda.sim.groups import Group, varies
from zellige.cuda.sim.operands import Action, Instruction, Operands, Wait, defined
from zellige.cuda.sim.scheduler import EXIT, Step
from zellige.errors import UnsupportedError
from zellige.interpreter.execution import may_spin
from zellige.interpreter.scalars import Array
from zellige.ir import Block, Buffer, Call, Expr, For, If, Jump, Let, Stmt, Store, While, walk

_MODELS = threads, barriers, mbarriers, copies, matrices
_INSTRUCTIONS = {name: steps for model in _MODELS for name, steps in model.INSTRUCTIONS.items()}
# Enough to spread NumPy's cost for each call, while the shadow of shared memory stays at 8 MiB.
_LANES_PER_BATCH, _SHARED_UNITS_PER_BATCH = 1 << 13, 1 << 20


class _Scope(NamedTuple):
    """The slots that are bound, those that count loops, and the steps that jump in the innermost loop."""

    slots: tuple[int, ...]
    counters: tuple[int, ...]
    jumps: dict[str, list[Step]]


def _may_suspend(stmt: Stmt) -> bool:
    return isinstance(stmt, Jump | While) or walk.spec(stmt).level != "thread" or walk.spec(stmt).blocks


def _needs_block_alone(call: Call) -> bool:
    """Output comes block by block, and a batch cannot wait with only a part of each block."""
    spec = walk.spec(call)
    waits_in_part = (spec.blocks or spec.orders == "named") and spec.orders != "block"
    return waits_in_part or call.op == "print" or "id" in call.attrs


def _width_bits(access: walk.Access) -> int:
    spec, dtype = walk.spec(access.stmt), access.buffer.dtype
    if access.extents is None or spec.has_effect:  # An atomic updates each element by itself.
        return dtype.bits
    if spec.address_bits and access.buffer.scope == "shared":
        return dtype.bits if dtype == dtypes.uint64 else spec.address_bits  # An mbarrier is one element.
    return min(dtype.bits * access.extents[-1], 128)


def _instruction(call: Call) -> Instruction:
    if call.op not in _INSTRUCTIONS:
        raise UnsupportedError(f"the simulator cannot run the operation {call.op!r}", call.span)
    return _INSTRUCTIONS["barrier_wait" if call.op == "barrier" and "id" in call.attrs else call.op]


def _never(group: Group) -> bool:
    return False


class Script:
    def __init__(self, program: CudaProgram) -> None:
        self.program = program
        calls = [stmt for stmt in walk.statements(program.body) if isinstance(stmt, Call)]
        accesses = walk.accesses(program.body)
        mapped = [tensor_map.buffer for tensor_map in program.tensor_maps]
        stored = [mapped[call.attrs["map"]].root for call in calls if call.op == "tma_store"]
        roots = dict.fromkeys([*(access.buffer.root for access in accesses), *stored])
        self.numbers = {root: number for number, root in enumerate(roots, 1)}
        self.locals = [root for root in roots if root.scope == "local"]
        self.wgmma_roots = {a.buffer.root for a in accesses if walk.is_call(a.stmt, "wgmma")}
        specs = map(walk.spec, calls)
        self.has_async_proxy = any(s.proxy == "async" or s.orders in ("phase", "proxies") for s in specs)

        unit_bits = {view.root: min(v.dtype.bits for v in mapped if v.root is view.root) for view in mapped}
        for access in accesses:
            unit_bits[access.buffer.root] = min(_width_bits(access), unit_bits.get(access.buffer.root, 128))
        written = {*stored, *(access.buffer.root for access in accesses if access.is_write)}
        self.tensor_unit_bits = {root: unit_bits[root] for root in written if root.scope == "global"}
        shared_units = (bits for root, bits in unit_bits.items() if root.scope == "shared")
        self.shared_unit_bits = min(shared_units, default=128)
        self.batch = self._batch_size(calls)
        scalars = (argument for argument in program.arguments if not isinstance(argument, Buffer))
        self.expressions = Expressions([*program.blocks, program.thread, *scalars], threads.loader)
        self.steps: list[Step] = []
        self._add_block(program.body, _Scope((), (), {}))

    def _batch_size(self, calls: list[Call]) -> int:
        needs_order = self.has_async_proxy or self.program.cluster_size > 1 or may_spin(self.program.body)
        if needs_order or any(map(_needs_block_alone, calls)):
            return 1
        shared_units = max(8 * self.program.shared_bytes // self.shared_unit_bits, 1)
        return max(1, min(_LANES_PER_BATCH // self.program.threads, _SHARED_UNITS_PER_BATCH // shared_units))

    def _add(self, stmt: Stmt, action: Callable[[Group], Array], scope: _Scope) -> Step:
        self.steps.append(Step(stmt, action, scope.slots, scope.counters))
        return self.steps[-1]

    def _add_block(self, block: Block, scope: _Scope) -> None:
        for stmt in block:
            if any(map(_may_suspend, walk.statements((stmt,)))):
                self._add_suspending(stmt, scope)
            elif action := self._action(stmt):
                self._add(stmt, action, scope)
            for var in walk.bound_vars(stmt) if isinstance(stmt, Let | Call) else ():
                scope = scope._replace(slots=scope.slots + self.expressions.own_slots(var))

    def _add_suspending(self, stmt: Stmt, scope: _Scope) -> None:
        match stmt:
            case Call():
                instruction, op = _instruction(stmt), Operands(self.expressions, stmt)
                for part in instruction:
                    if isinstance(part, Wait):
                        step = self._add(stmt, partial(part.is_over, op), scope)
                        step.otherwise, step.awaited = len(self.steps) - 1, partial(part.awaited, op)
                    else:
                        self._add(stmt, partial(part, op), scope)
            case Jump("exit"):
                self._add(stmt, _never, scope).otherwise = EXIT
            case Jump(kind):
                scope.jumps[kind].append(self._add(stmt, _never, scope))
            case If(condition, then, otherwise):
                skip = self._add(stmt, self._steering(stmt, condition), scope)
                self._add_block(then, scope)
                if otherwise:
                    test, skip = skip, self._add(stmt, _never, scope)
                    test.otherwise = len(self.steps)
                    self._add_block(otherwise, scope)
                skip.otherwise = len(self.steps)
            case While(condition):
                self._add_loop(stmt, self._steering(stmt, condition), _never, scope).may_spin = True
            case For():
                self._add_for(stmt, scope)
            case _:
                raise AssertionError(f"thread IR cannot hold a {type(stmt).__name__}")

    def _add_for(self, stmt: For, scope: _Scope) -> None:
        extent, end = self._steering(stmt, stmt.extent), self.expressions.new_slot()
        (counter,) = self.expressions.bind(stmt.var)

        def enter(group: Group) -> None:
            group[end], group[counter] = extent(group), 0

        def repeat(group: Group) -> bool:
            group[counter] += 1
            return False

        self._add(stmt, enter, scope)
        inner = scope._replace(slots=(*scope.slots, end, counter), counters=(*scope.counters, counter))
        self._add_loop(stmt, lambda group: group[counter] < group[end], repeat, inner)

    def _add_loop(self, stmt: For | While, condition: Evaluate, repeat: Evaluate, scope: _Scope) -> Step:
        top, jumps = len(self.steps), {"break": [self._add(stmt, condition, scope)], "continue": []}
        self._add_block(stmt.body, scope._replace(jumps=jumps))
        back = self._add(stmt, repeat, scope)
        back.otherwise = top
        for kind, steps in jumps.items():
            for step in steps:
                step.otherwise = len(self.steps) - (kind == "continue")
        return back

    def _steering(self, stmt: Stmt, expr: Expr) -> Evaluate:
        """Padding may steer a branch that changes nothing but registers."""
        evaluate = self.expressions.compile(expr)
        if not self.expressions.may_be_undefined(expr):
            return evaluate
        if isinstance(stmt, If) and all(
            isinstance(inner, If | For | Let) or (isinstance(inner, Store) and inner.buffer.scope == "local")
            for inner in walk.statements((stmt,))
        ):
            return lambda group: (evaluate(group), group.take_undefined())[0]
        use = "decides a branch" if isinstance(stmt, If) else "decides how often a loop runs"
        return defined(evaluate, use)

    def _sequence(self, block: Block) -> Action:
        actions = [(stmt, action) for stmt in block if (action := self._action(stmt))]

        def run(group: Group) -> None:
            machine = group.machine
            for machine.stmt, action in actions:
                action(group)

        return run

    def _action(self, stmt: Stmt) -> Action | None:
        match stmt:
            case Let():
                return threads.let(self.expressions, stmt)
            case Store():
                return threads.store(self.expressions, stmt)
            case If():
                return self._branch(stmt)
            case For():
                return self._loop(stmt)
            case Call():
                if not (instruction := _instruction(stmt)):
                    return None
                (action,) = instruction
                assert not isinstance(action, Wait)
                return partial(action, Operands(self.expressions, stmt))
        raise AssertionError(f"thread IR cannot hold a {type(stmt).__name__}")

    def _branch(self, stmt: If) -> Action:
        condition = self._steering(stmt, stmt.condition)
        then, otherwise = self._sequence(stmt.then), self._sequence(stmt.otherwise)

        def run(group: Group) -> None:
            count = group.count(holds := condition(group))
            if count:
                then(group if count == group.size else group.where(holds))
            if count < group.size and stmt.otherwise:
                otherwise(group.where(~holds) if count else group)

        return run

    def _loop(self, stmt: For) -> Action:
        extent = self._steering(stmt, stmt.extent)
        (counter,) = self.expressions.bind(stmt.var)
        body = self._sequence(stmt.body)

        def run(group: Group) -> None:
            ends, start = extent(group), 0
            for end in np.unique(ends[ends > 0]).tolist() if varies(ends) else (ends,):
                inner = group.where(ends >= end) if varies(ends) and ends.min() < end else group
                for inner[counter] in range(start, end):
                    body(inner)
                start = end

        return run
