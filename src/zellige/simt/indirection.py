"""Gives a loop over tensors at run-time addresses a second form, in which the vectoriser finds runs.

    for i in Parallel(512):                  if p % 8 == 0:
        s[i] = memory[p + i if ok else -1]       for i in Parallel(512):
                                                     s[i] = memory[p // 8 * 8 + i] if ok else 0
                                             else: the loop as it was

The launcher never sees these addresses, so it cannot check their alignment as it does an argument's.
"""

from collections.abc import Callable

from zellige.ir import Block, Expr, For, If, Load, Op, Parallel, Stmt, Store, addresses, arith, build, walk
from zellige.ir.blocks import assign, when
from zellige.simt.addresses import VECTOR_BITS


def split_aligned(block: Block, varies: Callable[[Expr], bool]) -> Block:
    def visit(stmt: Stmt) -> Stmt:
        if type(stmt) is Parallel or (isinstance(stmt, For) and stmt.kind == "vectorized"):
            return _split(stmt, varies)
        return walk.map_serial_blocks(stmt, lambda inner: split_aligned(inner, varies))

    return tuple(map(visit, block))


def _split(loop: Stmt, varies: Callable[[Expr], bool]) -> Stmt:
    inner, tests = walk.all_bound_vars((loop,)), list[Expr]()

    def aligned(element: Load) -> tuple[Expr, Load]:
        """When the element is in its tensor, and the element."""
        inside, (position,), elems = build.all_of(()), element.indices, VECTOR_BITS // element.dtype.bits
        match position:
            case Op("select", (test, place, outside)) if outside.hi < 0:
                inside, position = test, place
        odd = (term for term in arith.linear(position)[0] if term[1] % elems and not term[0].buffers)
        base = arith.from_terms(
            term for term in odd if inner.isdisjoint(term[0].vars) and not varies(term[0])
        )
        tests.append(build.compare("eq", arith.floormod(base, elems), 0))
        position = arith.combine(((position, 1), (base, -1), (arith.floordiv(base, elems), elems)))
        return inside, Load(element.buffer, (position,))

    def load(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.buffer.root is addresses.ADDRESS_SPACE:
            return build.select(*aligned(expr), build.const(0, expr.dtype))
        return None

    def store(stmt: Store) -> Block | None:
        if stmt.buffer.root is not addresses.ADDRESS_SPACE:
            return None
        inside, element = aligned(Load(stmt.buffer, stmt.indices))
        return when(inside, (assign(element, stmt.value, stmt.span),))

    fast = walk.rewrite_statements(walk.map_all_exprs((loop,), walk.rewriter(load)), walk.only(Store, store))
    test = build.all_of(dict.fromkeys(tests))
    return loop if test == build.TRUE else If(test, fast, (loop,), span=loop.span)
