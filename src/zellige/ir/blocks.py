"""Constructors of statements: assignments, conditions and nests of loops."""

from collections.abc import Callable, Iterable, Sequence

from zellige.errors import Span
from zellige.ir import arith, build, walk
from zellige.ir.expr import Expr, Load, Var
from zellige.ir.stmt import Block, For, If, Let, LoopKind, Parallel, Stmt, Store


def assign(element: Load, value: Expr, span: Span | None = None) -> Store:
    return Store(element.buffer, element.indices, value, span=span)


def when(condition: Expr, body: Iterable[Stmt]) -> Block:
    block = tuple(body)
    if condition == build.FALSE or not block:
        return ()
    return block if condition == build.TRUE else (If(condition, block, span=block[0].span),)


def with_early_reads(stmt: Stmt) -> tuple[list[Let], Stmt]:
    """Bindings of whatever `stmt` reads from memory, and `stmt` on those."""
    lets: list[Let] = []

    def bind(value: Expr) -> Expr:
        if not value.buffers:
            return value
        lets.append(Let(build.var_like(value, "value"), value, span=stmt.span))
        return lets[-1].var

    return lets, walk.map_exprs(stmt, bind)


def counters(shape: Sequence[arith.Index], names: str = "ijklmn") -> tuple[Var, ...]:
    return tuple(arith.counter(names[axis % len(names)], extent) for axis, extent in enumerate(shape))


def parallel(shape: Sequence[int], body: Callable[[tuple[Var, ...]], Stmt], span: Span | None) -> Parallel:
    variables = counters(shape)
    return Parallel(variables, tuple(map(arith.lift, shape)), (body(variables),), span=span)


def counted(var: Var, body: Iterable[Stmt], kind: LoopKind = "serial") -> For:
    """`body` for every value that the variable's bounds allow."""
    return For(var, arith.lift(var.hi + 1), tuple(body), kind)


def serial(variables: Sequence[Var], body: Iterable[Stmt]) -> Block:
    """A nest of `counted` loops; the first variable is outermost."""
    block = tuple(body)
    for var in reversed(variables):
        block = (counted(var, block),)
    return block


def unrolled(variables: Iterable[Var], body: Iterable[Stmt]) -> Block:
    """As `serial`, but unrolled, and with no loop for a variable that has one value."""
    block = tuple(body)
    for var in reversed(list(variables)):
        block = (counted(var, block, "unroll"),) if var.hi else walk.substituted(block, {var: arith.ZERO})
    return block
