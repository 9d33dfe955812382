"""Checks that a function is well-formed tile IR.

What a user can get wrong is a diagnostic with the statement's span; the rest are assertions.
"""

from collections.abc import Iterable, Iterator

from zellige.dtypes import bool_, index
from zellige.errors import ProgramError, Span
from zellige.ir import walk
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.expr import Buffer, Region, Var
from zellige.ir.ops import CALLS
from zellige.ir.stmt import Block, Call, For, Func, If, Jump, Kernel, Let, Parallel, Role, Stmt, Store, While
from zellige.ir.synchronisation import Mbarriers


def scoped(block: Block, outer: Iterable[Var], path: Block = ()) -> Iterator[tuple[Stmt, set[Var], Block]]:
    """Every statement at any depth, with the variables that it can see and the statements around it."""
    visible = set(outer)
    for stmt in block:
        yield stmt, visible, path
        for inner in walk.blocks_of(stmt):
            yield from scoped(inner, (*visible, *walk.bound_vars(stmt)), (*path, stmt))
        if not walk.blocks_of(stmt):
            visible.update(walk.bound_vars(stmt))


def verify(func: Func) -> None:
    bound, tensors = walk.all_bound_vars(func.body), (ADDRESS_SPACE, *func.params, *func.scratch)
    for tensor in tensors:
        if isinstance(tensor, Buffer) and any(e.vars & bound for e in (*tensor.shape, *tensor.strides)):
            message = f"the shape of {tensor.name} depends on a value that is computed at run time"
            raise ProgramError(message, tensor.span)
    owners: dict[Buffer, Stmt] = {tensor: func for tensor in tensors if isinstance(tensor, Buffer)}
    for stmt, visible, path in scoped(func.body, ()):
        if walk.is_call(stmt, "address"):
            continue
        kernel = next((outer for outer in path if isinstance(outer, Kernel)), None)
        touched = [stmt.buffer] if isinstance(stmt, Store) else []
        touched += [arg.buffer for arg in getattr(stmt, "args", ()) if isinstance(arg, Region)]
        for expr in walk.exprs_of(stmt):
            if lost := (expr.vars & bound) - visible:
                message = f"{min(v.name for v in lost)!r} is used after the loop or branch that defines it"
                hint = "keep the value in a T.alloc_var that is allocated before that scope"
                raise ProgramError(message, stmt.span, hint=hint)
            touched += sorted(expr.buffers, key=lambda buffer: buffer.serial)
        for buffer in touched:
            _check_owner(buffer.root, stmt.span, kernel, owners)
        if kernel is None and not (walk.is_call(stmt, "assert") or isinstance(stmt, Kernel | If | For)):
            raise ProgramError("this statement is outside any T.Kernel", stmt.span)
        check_types(stmt)
        assert walk.spec(stmt).orders != "phase" or isinstance(touched[0], Mbarriers), stmt
        _check_nesting(stmt, path)


def _check_owner(root: Buffer, span: Span | None, kernel: Stmt | None, owners: dict[Buffer, Stmt]) -> None:
    if kernel is None:
        hint = "the host cannot read tensors; move this into the kernel, or pass a scalar"
        raise ProgramError(f"{root.name} is accessed outside any T.Kernel", span, hint=hint)
    if root.scope == "global" and root not in owners:
        raise ProgramError(f"the tensor {root.name} belongs to another program", span)
    if root.scope != "global" and owners.setdefault(root, kernel) is not kernel:
        message = f"the {root.scope} buffer {root.name} is used by two kernels, but lasts for one"
        hint = "allocate it in each kernel, or pass data on through T.alloc_global"
        raise ProgramError(message, span, hint=hint)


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
            assert len(stmt.args) in spec.operands, f"the wrong number of operands in {stmt}"
            assert spec.attrs.issuperset(stmt.attrs), f"an unknown attribute in {stmt}"


def _check_nesting(stmt: Stmt, path: tuple[Stmt, ...]) -> None:
    in_parallel = any(isinstance(outer, Parallel) for outer in path)
    if isinstance(stmt, Parallel | Kernel):
        assert not in_parallel, stmt
    elif isinstance(stmt, Role):
        threads = {outer.thread for outer in path if isinstance(outer, Kernel)}
        assert stmt.condition.vars == threads and not stmt.condition.buffers, stmt
        assert not (stmt.otherwise or in_parallel), stmt
    elif isinstance(stmt, Call) and in_parallel and CALLS[stmt.op].level in ("tile", "block"):
        message = f"a {stmt.op.replace('_', ' ')} needs the whole block, so it cannot be inside T.Parallel"
        raise ProgramError(message, stmt.span, hint="end the loop before it, and start another after it")
    elif isinstance(stmt, Jump):
        loops = [outer for outer in path if isinstance(outer, For | While | Parallel | Kernel)]
        assert not in_parallel if stmt.kind == "exit" else isinstance(loops[-1], For | While), stmt


def verify_launches(host: Block) -> None:
    """Check a part of a function, whichever tensors that has."""
    tensors = {buffer.root for buffer in walk.buffers(host) if buffer.scope == "global"}
    verify(Func("", tuple(tensors), host))
