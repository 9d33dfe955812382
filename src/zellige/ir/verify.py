"""Checks that a function is well-formed tile IR.

What a user can get wrong is a diagnostic with the statement's span; the rest are assertions.
"""

from __future__ import annotations

from zellige.dtypes import bool_, index
from zellige.errors import ProgramError
from zellige.ir import walk
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.expr import Buffer, Region, Var
from zellige.ir.ops import CALLS
from zellige.ir.stmt import Block, Call, For, Func, If, Jump, Kernel, Let, Parallel, Role, Stmt, Store, While
from zellige.ir.synchronisation import Mbarriers


class _Verifier:
    def __init__(self, func: Func) -> None:
        self.tensors = {ADDRESS_SPACE, *func.params, *func.scratch}
        self.bound = {var for stmt in walk.statements(func.body) for var in walk.bound_vars(stmt)}
        self.owners: dict[Buffer, Stmt] = {}
        for tensor in (*func.params, *func.scratch):
            if isinstance(tensor, Buffer) and any(
                e.vars & self.bound for e in (*tensor.shape, *tensor.strides)
            ):
                raise ProgramError(
                    f"the shape of {tensor.name} depends on a value that is computed at run time", tensor.span
                )

    def block(self, block: Block, outer: frozenset[Var], path: tuple[Stmt, ...]) -> None:
        visible = set(outer)
        for stmt in block:
            self.statement(stmt, visible, path)
            if blocks := walk.blocks_of(stmt):
                inner = frozenset((*visible, *walk.bound_vars(stmt)))
                for nested in blocks:
                    self.block(nested, inner, (*path, stmt))
            else:
                visible.update(walk.bound_vars(stmt))

    def statement(self, stmt: Stmt, visible: set[Var], path: tuple[Stmt, ...]) -> None:
        kernel = next((outer for outer in path if isinstance(outer, Kernel)), None)
        touched = [stmt.buffer] if isinstance(stmt, Store) else []
        if isinstance(stmt, Call):
            touched += [arg.buffer for arg in stmt.args if isinstance(arg, Region)]
        for expr in walk.exprs_of(stmt):
            if lost := (expr.vars & self.bound) - visible:
                raise ProgramError(
                    f"{min(var.name for var in lost)!r} is used after the loop or branch that defines it",
                    stmt.span,
                    hint="keep the value in a T.alloc_var that is allocated before that scope",
                )
            touched += sorted(expr.buffers, key=lambda buffer: buffer.serial)
        for buffer in touched:
            self.access(buffer.root, stmt, kernel)
        if kernel is None:
            is_assert = walk.is_call(stmt, "assert")
            if not (is_assert or isinstance(stmt, Kernel | If | For)):
                raise ProgramError("this statement is outside any T.Kernel", stmt.span)
        check_types(stmt)
        _check_nesting(stmt, path)

    def access(self, root: Buffer, stmt: Stmt, kernel: Stmt | None) -> None:
        if kernel is None:
            raise ProgramError(
                f"{root.name} is accessed outside any T.Kernel",
                stmt.span,
                hint="the host cannot read tensors; move this into the kernel, or pass a scalar",
            )
        if root.scope == "global":
            if root not in self.tensors:
                raise ProgramError(f"the tensor {root.name} belongs to another program", stmt.span)
        elif self.owners.setdefault(root, kernel) is not kernel:
            raise ProgramError(
                f"the {root.scope} buffer {root.name} is used by two kernels, but lasts for one",
                stmt.span,
                hint="allocate it in each kernel, or pass data on through T.alloc_global",
            )


def check_types(stmt: Stmt) -> None:
    match stmt:
        case Let(var, value):
            assert var.dtype == value.dtype, stmt
        case Store(buffer, indices, value):
            assert value.dtype == buffer.dtype and len(indices) == len(buffer.shape), stmt
            assert all(position.dtype == index for position in indices), stmt
        case If(condition) | While(condition):
            assert condition.dtype == bool_, stmt
        case For() | Parallel() | Kernel():
            assert all(extent.dtype == index for extent in walk.exprs_of(stmt)), stmt
        case Call(op):
            spec = CALLS[op]
            assert len(stmt.args) in spec.operands and spec.attrs.issuperset(stmt.attrs), stmt
            assert spec.orders != "phase" or isinstance(stmt.region(0).buffer, Mbarriers), stmt


def _check_nesting(stmt: Stmt, path: tuple[Stmt, ...]) -> None:
    in_parallel = any(isinstance(outer, Parallel) for outer in path)
    if isinstance(stmt, Parallel | Kernel):
        assert not in_parallel, stmt
    elif isinstance(stmt, Role):
        threads = {outer.thread for outer in path if isinstance(outer, Kernel)}
        assert stmt.condition.vars == threads and not (
            stmt.condition.buffers or stmt.otherwise or in_parallel
        )
    elif isinstance(stmt, Call) and in_parallel and CALLS[stmt.op].level in ("tile", "block"):
        raise ProgramError(
            f"a {stmt.op.replace('_', ' ')} needs the whole block, so it cannot be inside T.Parallel",
            stmt.span,
            hint="end the loop before it, and start another after it",
        )
    elif isinstance(stmt, Jump):
        loops = [outer for outer in path if isinstance(outer, For | While | Parallel | Kernel)]
        assert not in_parallel if stmt.kind == "exit" else isinstance(loops[-1], For | While), stmt


def verify(func: Func) -> None:
    _Verifier(func).block(func.body, frozenset(), ())


def verify_launches(host: Block) -> None:
    """Check a part of a function, whichever tensors that has."""
    tensors = {buffer.root for buffer in walk.buffers(host) if buffer.scope == "global"}
    verify(Func("", tuple(tensors), host))
