"""Updates whose read stands apart from their store, as in `old = x[k]; x[k] = old + 1`.

The tracer splits `x[k] += f(i)` in this way too if `f` makes statements, as a shuffle or a macro may,
since Python reads `x[k]` first. Only a whole update can become atomic.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from zellige.ir import Block, Buffer, Expr, Let, Load, Stmt, Store, Var, walk
from zellige.passes import races
from zellige.passes.declarations import Declarations

Settle = Callable[[Block, Declarations], Block]
_LARGEST_FOLLOWED_SIZE = 200
"""As in the tracer: no walk over an expression may meet Python's recursion limit."""


def joining(settle: Settle) -> Settle:
    """`settle`, which makes updates atomic, on split ones too. Those that it leaves alone stay split."""

    @functools.wraps(settle)
    def on_whole_updates(body: Block, launch: Declarations) -> Block:
        def settled(joined: dict[Stmt, Block]) -> Block:
            return settle(walk.remove_dead_lets(walk.replaced(body, joined)) if joined else body, launch)

        blocks = [body, *(block for stmt in walk.statements(body) for block in walk.blocks_of(stmt))]
        uses = functools.cache(lambda: walk.var_uses(body))
        joined = dict(pair for block in blocks for pair in _whole_updates(block, uses))
        result = settled(joined)
        left = set(walk.statements(result)) if joined else set()
        needed = {store: whole for store, whole in joined.items() if left.isdisjoint(whole)}
        return result if needed == joined else settled(needed)

    return on_whole_updates


def _whole_updates(block: Block, uses: Callable[[], Counter[Var]]) -> Iterator[tuple[Stmt, Block]]:
    """Each split update, and the same with its read. Nothing else may use what was read, or change it."""
    stored = {stmt.buffer for stmt in block if isinstance(stmt, Store) and stmt.buffer.scope != "local"}
    if not any(isinstance(stmt, Let) and stored & stmt.value.buffers for stmt in block):
        return
    named: dict[Expr, Expr] = {}  # What each variable read from memory, while that is sure to be unchanged.
    carried: dict[Expr, Expr] = {}  # Likewise, for those that only lead to one store.
    readers = defaultdict[Buffer, list[Var]](list)
    for stmt in block:
        if isinstance(stmt, Let):
            value = walk.rewriter(named.get)(stmt.value)
            if value.buffers and value.size <= _LARGEST_FOLLOWED_SIZE:
                named[stmt.var] = value
                for buffer in value.buffers:
                    readers[buffer.root].append(stmt.var)
                if stored & value.buffers and uses()[stmt.var] == 1:
                    carried[stmt.var] = walk.rewriter(carried.get)(stmt.value)
            continue
        if isinstance(stmt, Store) and any(var in carried for var in stmt.value.vars):
            whole = _with_its_read(stmt, named, carried)
            if races.self_update(whole) and not races.self_update(stmt):
                yield stmt, (whole,)
        changed = (
            list(readers) if any(map(_orders, walk.statements((stmt,)))) else walk.written_roots((stmt,))
        )
        for var in (var for root in changed for var in readers.pop(root, ())):
            named.pop(var, None)
            carried.pop(var, None)


def _with_its_read(store: Store, named: dict[Expr, Expr], carried: dict[Expr, Expr]) -> Store:
    element, resolved = Load(store.buffer, store.indices), walk.rewriter(named.get)
    respelt = walk.load_rewriter(lambda load: element if resolved(load) == resolved(element) else None)
    return replace(store, value=respelt(walk.rewriter(carried.get)(store.value)))


def _orders(stmt: Stmt) -> bool:
    """Whether what other threads wrote may arrive here."""
    return bool(walk.spec(stmt).orders or (walk.is_call(stmt, "atomic") and stmt.attrs.get("ordered")))
