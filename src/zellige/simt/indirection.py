"""Gives a loop over tensors at run-time addresses a second form, in which the vectoriser finds runs.

    for i in Parallel(512):                  if p % 8 == 0:
        s[i] = memory[p + i if ok else -1]       for i in Parallel(512):
                                                     s[i] = memory[p // 8 * 8 + i] if ok else 0
                                             else: likewise, with p

The launcher never sees these addresses, so it cannot check their alignment as it does an argument's.
"""

from collections.abc import Callable
from dataclasses import replace

from zellige.ir import (
    Block,
    Const,
    Expr,
    For,
    If,
    Kernel,
    Load,
    Op,
    Parallel,
    Stmt,
    Store,
    arith,
    build,
    walk,
)
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.blocks import when
from zellige.passes.uniformity import Uniformity
from zellige.simt.addresses import VECTOR_BITS


def guard_accesses(block: Block) -> Block:
    """The test of a tensor's bounds moves from the index to the access, as it is for any other tensor."""

    def load(expr: Expr) -> Expr | None:
        match expr:
            case Load(buffer, (Op("select", (test, place, Const(-1))),)) if buffer.root is ADDRESS_SPACE:
                return build.select(test, Load(buffer, (place,)), build.const(0, expr.dtype))
        return None

    def store(stmt: Stmt) -> Block | None:
        match stmt:
            case Store(buffer, (Op("select", (test, place, Const(-1))),)) if buffer.root is ADDRESS_SPACE:
                return when(test, (replace(stmt, indices=(place,)),))
        return None

    return walk.rewrite_statements(walk.map_all_exprs(block, walk.rewriter(load)), store)


def split_aligned(kernel: Kernel) -> Block:
    varies = Uniformity(kernel).varies

    def visit(stmt: Stmt) -> Stmt:
        if type(stmt) is Parallel or (isinstance(stmt, For) and stmt.kind == "vectorized"):
            return _split(stmt, varies)
        return walk.map_serial_blocks(stmt, lambda inner: map(visit, inner))

    return tuple(map(visit, kernel.body))


def _split(loop: Stmt, varies: Callable[[Expr], bool]) -> Stmt:
    inner, tests = walk.all_bound_vars((loop,)), list[Expr]()

    def aligned(element: Load) -> Load | None:
        if element.buffer.root is not ADDRESS_SPACE:
            return None
        (position,), elems = element.indices, VECTOR_BITS // element.dtype.bits
        odd = (term for term in arith.linear(position)[0] if term[1] % elems and not term[0].buffers)
        base = arith.from_terms(
            term for term in odd if inner.isdisjoint(term[0].vars) and not varies(term[0])
        )
        tests.append(build.compare("eq", arith.floormod(base, elems), 0))
        return Load(
            element.buffer,
            (arith.add(arith.sub(position, base), arith.mul(arith.floordiv(base, elems), elems)),),
        )

    fast, test = walk.redirect((loop,), aligned), build.all_of(dict.fromkeys(tests))
    return loop if test == build.TRUE else If(test, fast, (loop,), span=loop.span)
