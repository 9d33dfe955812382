"""Gives a loop over tensors at run-time addresses a second form, in which the vectoriser finds runs.

    for i in Parallel(512):                  if p % 8 == 0:
        s[i] = memory[p + i if ok else -1]       for i in Parallel(512):
                                                     s[i] = memory[p // 8 * 8 + i] if ok else 0
                                             else: likewise, with p

The launcher never sees these addresses, so it cannot check their alignment as it does an argument's.
"""

from collections.abc import Callable
from dataclasses import replace

from zellige import dtypes
from zellige.ir import Block, Const, Expr, For, If, Load, Op, Parallel, Stmt, Store, arith, build, walk
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.blocks import when
from zellige.passes.uniformity import Uniformity
from zellige.simt.addresses import VECTOR_BITS
from zellige.simt.state import State


def guard_accesses(s: State) -> Block:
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

    return walk.rewrite_statements(walk.map_all_exprs(s.body, walk.rewriter(load)), store)


def split_aligned(s: State) -> Block:
    varies = Uniformity(s.current).varies

    def visit(stmt: Stmt) -> Stmt:
        if type(stmt) is Parallel or (isinstance(stmt, For) and stmt.kind == "vectorized"):
            return _split(stmt, varies)
        return walk.map_serial_blocks(stmt, lambda inner: map(visit, inner))

    return tuple(map(visit, s.body))


def _split(loop: Stmt, varies: Callable[[Expr], bool]) -> Stmt:
    inner, tests = walk.all_bound_vars((loop,)), list[Expr]()

    def aligned(element: Load) -> Load | None:
        if element.buffer.root is not ADDRESS_SPACE:
            return None
        (position,), elems = element.indices, VECTOR_BITS // element.dtype.bits
        terms = arith.linear(position)[0]
        fixed = [t for t in terms if inner.isdisjoint(t[0].vars) and not t[0].buffers and not varies(t[0])]
        base = arith.from_terms(term for term in fixed if term[1] % elems)
        moving = arith.from_terms(term for term in terms if term not in fixed)
        tests.append(build.compare("eq", arith.floormod(base, elems), 0))
        position = arith.combine(((position, 1), (base, -1), (arith.floordiv(base, elems), elems)))
        if build.fits(moving, dtypes.uint32):  # Then no element needs a test of its own for a null pointer.
            ends = (arith.add(arith.sub(position, moving), end) for end in (moving.lo, moving.hi))
            tests.extend(check for end in ends for check in build.bounds_checks(element.buffer, (end,)))
        return Load(element.buffer, (position,))

    fast, test = walk.redirect((loop,), aligned), build.all_of(dict.fromkeys(tests))
    slow = loop
    if isinstance(loop, Parallel) and loop.vars[1:] and all(each.in_memory for each in walk.buffers((loop,))):
        # A row at a time, so that the rare form does not set the kernel's count of registers.
        row = replace(loop, vars=loop.vars[1:], extents=loop.extents[1:])
        slow = For(loop.vars[0], loop.extents[0], (row,), "pipelined", span=loop.span)
    return loop if test == build.TRUE else If(test, fast, (slow,), span=loop.span)
