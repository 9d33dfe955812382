"""Starts a block's small loads first, so that they wait for memory together.

ptxas moves no load past a barrier, a branch or a store, and a short kernel would wait once for each.
"""

import itertools
import math
from dataclasses import replace

from zellige import ir
from zellige.ir import Block, Buffer, Call, Const, For, If, Let, Stmt, Store, arith, build, walk
from zellige.simt.addresses import WORD_BITS, register_array
from zellige.simt.lookahead import may_leave, may_pass
from zellige.simt.runs import plain_load
from zellige.simt.state import State

_MOST_REGISTERS = 16
_COST_IF_CACHED = 4
"""What every block reads is soon in a cache, and worth fewer registers."""


def hoist_loads(s: State) -> Block:
    """Takes and gives flat thread IR. Loads gather anew after each statement that may end a thread."""
    result: Block = ()
    for may_end, run in itertools.groupby(s.body, may_leave):
        stretch = tuple(run)
        result += stretch if may_end else _loads_first(s, stretch, result)
    return result


def drop_repeated_copies(s: State) -> Block | None:
    """Takes tile IR. Two passes over one chunk of a tensor need not both load it."""
    body = [part for stmt in s.body for part in _only_trip(stmt) or (stmt,)]
    kept, loaded = list[Stmt](), dict[object, int]()
    for stmt in body:
        if walk.is_call(stmt, "copy") and not stmt.attrs and not walk.loads(*walk.exprs_of(stmt)):
            tile, source = stmt.region(0).buffer, stmt.region(1).buffer
            since = tuple(kept[loaded.get(stmt.args, 0) :])
            is_held = stmt.args in loaded and tile.scope == "fragment"
            if is_held and tile.root not in walk.written_roots(since) and may_pass(s, source, since, s.body):
                continue
            loaded[stmt.args] = len(kept) + 1
        kept.append(stmt)
    return tuple(kept) if len(kept) < len(body) else None


def _only_trip(loop: Stmt) -> Block | None:
    if isinstance(loop, For) and loop.extent == arith.ONE and not any(map(walk.escaping_jumps, loop.body)):
        return walk.substituted(loop.body, {loop.var: arith.ZERO})
    return None


def fetched_registers(stmt: Stmt) -> float:
    """Infinite unless it only copies from memory to registers, or clears registers."""
    match stmt:
        case For(_, Const(trips), body, "unroll"):
            return trips * sum(map(fetched_registers, body))
        case If(_, then, otherwise):
            return sum(map(fetched_registers, then + otherwise))
        case Call("move") if (box := stmt.region(0)).buffer.scope == "local":
            return -(-box.extents[0] * box.dtype.bits // WORD_BITS)
        case Store(buffer, _, value) if buffer.scope == "local" and plain_load(value):
            return -(-value.dtype.bits // WORD_BITS)
        case Store(buffer, _, Const()) if buffer.scope == "local":
            return 0
    return math.inf


def _with_loads_apart(loop: For) -> Block | None:
    """A short loop that gathers what it loads, as one loop that loads and one that gathers."""
    if body := _only_trip(loop):
        return (If(build.TRUE, body, span=loop.span),)
    match loop:
        case For(var, Const(trips), (Store() as fetch, Store() as use), "serial") if plain_load(fetch.value):
            sources = {buffer.scope for buffer in fetch.value.buffers}
            if 1 < trips <= _MOST_REGISTERS and sources.isdisjoint((fetch.buffer.scope, use.buffer.scope)):
                array = register_array(fetch.buffer.name, fetch.value.dtype, int(trips))
                gather = replace(fetch, value=ir.Load(array, (var,))), use
                halves = (replace(fetch, buffer=array, indices=(var,)),), gather
                return tuple(replace(loop, body=half, kind="unroll") for half in halves)
    return None


def _loads_first(s: State, stretch: Block, earlier: Block) -> Block:
    whole = walk.rewrite_statements(stretch, walk.only(For, _with_loads_apart))
    # Registers that are only ever cleared stay where they are.
    targets = walk.written_roots(x for x in walk.statements(whole) if 0 < fetched_registers(x) < math.inf)
    passed, touched, unknown, spent = list[Stmt](), set[Buffer](), set[ir.Var](), list[float]()

    def can_pass(stmt: Stmt) -> bool:
        if walk.written_roots((stmt,)) - (targets - touched) or unknown.intersection(walk.free_vars((stmt,))):
            return False
        return all(may_pass(s, source, tuple(passed), earlier) for source in walk.roots(walk.reads((stmt,))))

    def split(block: Block) -> tuple[Block, Block]:
        early, late = list[Stmt](), list[Stmt]()
        for stmt in block:
            is_known = not any(expr.buffers or unknown & expr.vars for expr in walk.exprs_of(stmt))
            has_waited = any(root in targets or root.scope == "global" for root in touched)
            has_waited |= any(walk.is_call(other, "barrier") for other in passed)
            if (cost := fetched_registers(stmt)) < math.inf:
                is_own = set(s.kernel.blocks) & set(walk.free_vars((stmt,)))
                cost *= has_waited * (1 if is_own else _COST_IF_CACHED)
            if sum(spent) + cost <= _MOST_REGISTERS and can_pass(stmt):
                early.append(stmt)
                spent.append(cost)
            elif isinstance(stmt, Let) and is_known:
                early.append(stmt)
                late.append(stmt)
            elif isinstance(stmt, If) and is_known and (has_waited or stmt.condition == build.TRUE):
                for half, *arms in zip((early, late), split(stmt.then), split(stmt.otherwise), strict=True):
                    half.append(If(stmt.condition, *arms, span=stmt.span))
            else:
                late.append(stmt)
                passed.append(stmt)
                touched.update(walk.root_uses((stmt,)))
                unknown.update(walk.bound_vars(stmt))
        return tuple(early), tuple(late)

    early, late = split(whole)
    return (If(build.TRUE, early), *late) if sum(spent) else stretch  # Both bind the variables.
