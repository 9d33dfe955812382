"""Checks the IR between a backend's passes. Whatever fails here is a bug in a pass.

A stage is a form of the IR. A backend's own kind of statement or buffer lists the stages that may hold it
in `admitted_in`, and is printed with its name and its fields.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from zellige.ir import walk
from zellige.ir.expr import Var
from zellige.ir.stmt import Block, Call, For, Jump, Stmt, While
from zellige.ir.verify import check_types


def verify_stage(
    body: Block,
    stage: str,
    given: Iterable[Var],
    is_lowered: Callable[[Stmt], bool],
    extended: Collection[str] = (),
) -> None:
    """`given` are bound outside `body`. `is_lowered` tells whether a statement has the stage's form.

    The backend gives the calls in `extended` more operands or attributes than their entries name.
    """
    issued = {stmt.op for stmt in walk.statements(body) if isinstance(stmt, Call)}

    def check(block: Block, outer: Iterable[Var], in_loop: bool) -> None:
        visible = set(outer)
        for stmt in block:
            for node in (stmt, *(access.buffer for access in walk.own_accesses(stmt))):
                assert stage in getattr(node, "admitted_in", (stage,)), f"it cannot hold {node}"
            assert is_lowered(stmt), f"it still holds {stmt}"
            assert all(e.vars <= visible for e in walk.exprs_of(stmt)), f"a variable is unbound in {stmt}"
            assert in_loop or not isinstance(stmt, Jump) or stmt.kind == "exit", f"no loop holds a {stmt}"
            if not isinstance(stmt, Call):
                check_types(stmt)
            elif stmt.op not in extended:
                _check_call(stmt, issued)
            for inner in walk.blocks_of(stmt):
                check(inner, (*visible, *walk.bound_vars(stmt)), in_loop or isinstance(stmt, For | While))
            if not walk.blocks_of(stmt):
                visible.update(walk.bound_vars(stmt))

    check(body, given, False)


def _check_call(call: Call, issued: Collection[str]) -> None:
    spec = walk.spec(call)
    assert len(call.args) in spec.operands, f"the wrong number of operands in {call}"
    assert spec.attrs.issuperset(call.attrs), f"an unknown attribute in {call}"
    # A program may leave its own copies unawaited. The compiler's, on the async proxy, must not be.
    if spec.proxy == "async" and not hasattr(call, "admitted_in"):
        assert spec.completed_by in (None, *issued), f"nothing waits for {call}"
