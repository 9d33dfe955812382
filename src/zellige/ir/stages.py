"""Checks the IR between a backend's passes. Whatever fails here is a bug in a pass.

A stage is a form of the IR. A backend's own kind of statement or buffer lists the stages that may hold it
in `admitted_in`, and is printed with its name and its fields.
"""

from collections.abc import Callable, Collection, Iterable

from zellige.ir import Block, Call, For, Jump, Stmt, Var, While, walk
from zellige.ir.verify import check_types, scoped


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
    for stmt, visible, path in scoped(body, given):
        for node in (stmt, *(access.buffer for access in walk.own_accesses(stmt))):
            assert stage in getattr(node, "admitted_in", (stage,)), f"it cannot hold {node}"
        assert is_lowered(stmt), f"it still holds {stmt}"
        assert all(e.vars <= visible for e in walk.exprs_of(stmt)), f"a variable is unbound in {stmt}"
        if isinstance(stmt, Jump) and stmt.kind != "exit":
            assert any(isinstance(outer, For | While) for outer in path), f"no loop holds a {stmt}"
        if not walk.is_call(stmt, *extended):
            check_types(stmt)
            # A program may leave its own copies unawaited. The compiler's, on the async proxy, must not be.
            if walk.spec(stmt).proxy == "async" and not hasattr(stmt, "admitted_in"):
                assert walk.spec(stmt).completed_by in (None, *issued), f"nothing waits for {stmt}"
