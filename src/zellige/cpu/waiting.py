"""Tells a `while` loop that only waits from one that computes.

A loop computes if a value that decides its end feeds itself, as `i` does in `i += 1`. In any other loop
those values settle within a few trips. After that only someone else can end it, by writing to a tensor.
"""

import collections
import graphlib

from zellige.ir import Block, Buffer, Const, Jump, Stmt, Var, While, walk

_State = Var | Buffer


def awaited_buffers(loop: While) -> list[Buffer] | None:
    """The buffers that decide when `loop` ends, or None if it computes."""
    sources: dict[_State, set[_State]] = collections.defaultdict(set)
    deciding = walk.inputs(loop)

    def visit(block: Block, control: set[_State]) -> None:
        for stmt in block:
            inputs = control | walk.inputs(stmt)
            if isinstance(stmt, Jump) or walk.is_call(stmt, "assert"):
                deciding.update(inputs)
            for state in walk.outputs(stmt):
                sources[state] |= inputs - {state} if _settles(stmt) else inputs
            for inner in walk.blocks_of(stmt):
                visit(inner, inputs)

    visit(loop.body, set())
    reached = {state: sources[state] for state in walk.reached(deciding, sources.__getitem__)}
    try:
        graphlib.TopologicalSorter(reached).prepare()
    except graphlib.CycleError:
        return None
    return [state for state in reached if isinstance(state, Buffer)]


def _settles(stmt: Stmt) -> bool:
    """Whether `stmt` is an atomic that changes nothing when it is repeated."""
    if not walk.is_call(stmt, "atomic"):
        return False
    target, operand = stmt.region(0), stmt.scalar(1)
    if any(b.root is target.buffer.root for expr in walk.exprs_of(stmt) for b in expr.buffers):
        return False
    return stmt.attrs["op"] not in ("add", "bit_xor") or (isinstance(operand, Const) and not operand.value)
