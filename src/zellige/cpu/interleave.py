"""Stores that fill memory together, such as `x[2 * j]` and `x[2 * j + 1]`, as one store of whole vectors."""

from dataclasses import replace

from zellige.cpu import isa
from zellige.ir import Block, Call, Const, For, Let, Parallel, Stmt, Store, Var, arith, build, walk

_Group = list[tuple[int, Store]]


def join_interleaved_stores(body: Block, may_overlap: walk.Overlap) -> Block:
    def in_block(block: Block, var: Var) -> Block:
        flat = (inner for stmt in block for inner in _unrolled_if_interleaving(stmt, var))
        stmts = [walk.map_blocks(stmt, lambda inner: in_block(inner, var)) for stmt in flat]
        position = 0
        while position < len(stmts):
            if group := _group_from(stmts, position, var, may_overlap):
                _join(stmts, group)
            position += 1
        return tuple(stmts)

    def rule(loop: Parallel) -> Block | None:
        return (replace(loop, body=in_block(loop.body, loop.vars[-1])),) if loop.vars else None

    return walk.rewrite_statements(body, walk.only(Parallel, rule))


def _unrolled_if_interleaving(stmt: Stmt, var: Var) -> Block:
    """`for k in 4: x[4 * var + k] = ...` as four stores."""
    if not isinstance(stmt, For) or not isinstance(stmt.extent, Const):
        return (stmt,)
    ways, body = stmt.extent.hi, stmt.body
    if not 2 <= ways <= isa.MOST_INTERLEAVED or not all(isinstance(inner, Let | Store) for inner in body):
        return (stmt,)
    stores = [inner for inner in body if isinstance(inner, Store) and inner.buffer.scope != "local"]
    if (1, ways) not in ((isa.stride(store, stmt.var), isa.stride(store, var)) for store in stores):
        return (stmt,)
    copies: list[Stmt] = []
    for way in range(ways):
        fresh = {let.var: build.var_like(let.var, let.var.name) for let in body if isinstance(let, Let)}
        for inner in walk.substituted(body, {**fresh, stmt.var: arith.lift(way)}):
            copies.append(Let(fresh[inner.var], inner.value) if isinstance(inner, Let) else inner)
    return tuple(copies)


def _group_from(stmts: list[Stmt], start: int, var: Var, may_overlap: walk.Overlap) -> _Group:
    """The stores that fill the gaps of the one at `start`, with their positions, in the order of memory."""
    first = stmts[start]
    if not isinstance(first, Store) or first.buffer.scope == "local" or first.buffer.dtype.bits < 8:
        return []
    ways = isa.stride(first, var) or 0
    if not 2 <= ways <= isa.MOST_INTERLEAVED or any(position.buffers for position in first.indices):
        return []
    written, found = walk.own_accesses(first)[-1], {0: (start, first)}
    for position, stmt in enumerate(stmts[start + 1 :], start + 1):
        if not isinstance(stmt, Let | Store):
            break
        touching = [access for access in walk.own_accesses(stmt) if may_overlap(access, written)]
        if not touching:
            continue
        if not isinstance(stmt, Store) or stmt.buffer is not first.buffer or len(touching) > 1:
            break
        gap = arith.sub(walk.offset(stmt), walk.offset(first))
        if gap.lo != gap.hi or gap.lo in found or any(position.buffers for position in stmt.indices):
            break
        found[gap.lo] = position, stmt
        if len(found) == ways:
            return [found[gap] for gap in sorted(found)] if max(found) - min(found) < ways else []
    return []


def _join(stmts: list[Stmt], group: _Group) -> None:
    """Each value is computed where it was, and all are stored where the last one was."""
    values = [Var("part", store.buffer.dtype) for _, store in group]
    for value, (position, store) in zip(values, group, strict=True):
        stmts[position] = Let(value, store.value)
    joined = Call("store_run", (*(build.region(store.buffer, store.indices) for _, store in group), *values))
    stmts.insert(max(position for position, _ in group) + 1, joined)
