"""Updates whose read stands apart from their store, as in `old = x[k]; x[k] = old + 1`.

The tracer splits `x[k] += f(i)` in this way too if `f` makes statements, as a shuffle or a macro may,
since Python reads `x[k]` first. Only a whole update can become atomic.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from zellige.errors import ProgramError
from zellige.ir import Block, Buffer, Expr, If, Let, Load, Op, Stmt, Store, Var, build, walk
from zellige.passes import races
from zellige.passes.declarations import Declarations

Settle = Callable[[Block, Declarations], Block]
_LARGEST_FOLLOWED_SIZE = 200
"""As in the tracer: no walk over an expression may meet Python's recursion limit."""


def joining(settle: Settle, across_lines: bool = True) -> Settle:
    """`settle`, which makes updates atomic, on split ones too. Those that it leaves alone stay split.

    A block's threads run a program's statements in order, so for them two statements are no one update.
    """

    @functools.wraps(settle)
    def on_whole_updates(body: Block, launch: Declarations) -> Block:
        def settled(joined: dict[Stmt, Block]) -> Block:
            return settle(walk.remove_dead_lets(walk.replaced(body, joined)) if joined else body, launch)

        blocks = [body, *(block for stmt in walk.statements(body) for block in walk.blocks_of(stmt))]
        uses = functools.cache(lambda: walk.var_uses(body))
        found = [update for block in blocks for update in _whole_updates(block, uses, across_lines)]
        joined: dict[Stmt, Block] = {store: (whole,) for store, whole, _ in found}
        result = settled(joined)
        left = set(walk.statements(result)) if joined else set()
        needed = {store: whole for store, whole in joined.items() if left.isdisjoint(whole)}
        for store in (store for store, _, is_disturbed in found if is_disturbed and store in needed):
            message = f"this update of {store.buffer.name} must be atomic, but its term waits or writes there"
            raise ProgramError(message, store.span, hint="compute the term on a line of its own")
        return result if needed == joined else settled(needed)

    return on_whole_updates


def _whole_updates(
    block: Block, uses: Callable[[], Counter[Var]], across_lines: bool
) -> Iterator[tuple[Store, Store, bool]]:
    """Each split update whose read nothing else uses, the same as a whole, and whether it is *disturbed*.

    It is if the element may change between the read and the store. Only one line's update is then given.
    """
    stores = [store for store, _ in map(_unguarded, block) if isinstance(store, Store)]
    spans = {store.span for store in stores}
    stored = {store.buffer for store in stores if store.buffer.scope != "local"}
    if not any(isinstance(stmt, Let) and stored & stmt.value.buffers for stmt in block):
        return
    named: dict[Expr, Expr] = {}  # What each variable read from memory, while that is sure to be unchanged.
    carried: dict[Expr, Expr] = {}  # Likewise, for those that only lead to one store.
    readers = defaultdict[Buffer, list[Let]](list)
    disturbed: set[Var] = set()
    for stmt in block:
        if isinstance(stmt, Let):
            value = walk.rewriter(named.get)(stmt.value)
            if disturbed & stmt.value.vars:
                disturbed.add(stmt.var)
            if value.buffers and value.size <= _LARGEST_FOLLOWED_SIZE:
                named[stmt.var] = value
                for buffer in value.buffers:
                    readers[buffer.root].append(stmt)
                if stored & value.buffers and uses()[stmt.var] == 1 and (across_lines or stmt.span in spans):
                    carried[stmt.var] = walk.rewriter(carried.get)(stmt.value)
            continue
        store, condition = _unguarded(stmt)
        if isinstance(store, Store) and any(var in carried for var in store.value.vars):
            whole = _with_its_read(store, condition, named, carried)
            if races.self_update(whole) and not races.self_update(store):
                yield store, whole, any(disturbed & expr.vars for expr in walk.exprs_of(store))
        may_wait = any(map(_orders, walk.statements((stmt,))))
        changed = list(readers) if may_wait else walk.written_roots((stmt,))
        for let in (let for root in changed for let in readers.pop(root, ())):
            if let.span in spans:
                disturbed.add(let.var)
            else:
                named.pop(let.var, None)
                carried.pop(let.var, None)


def _unguarded(stmt: Stmt) -> tuple[Stmt, Expr]:
    """A statement and when it runs. A store to a named slice stands alone under a condition."""
    if isinstance(stmt, If) and len(stmt.then) == 1 and not stmt.otherwise:
        return stmt.then[0], stmt.condition
    return stmt, build.TRUE


def _with_its_read(
    store: Store, condition: Expr, named: dict[Expr, Expr], carried: dict[Expr, Expr]
) -> Store:
    element, resolved = Load(store.buffer, store.indices), walk.rewriter(named.get)
    in_range = build.bounds_checks(store.buffer, store.indices)
    holds = {resolved(test) for test in (*build.conjuncts(condition), *in_range)}

    def bare(expr: Expr) -> Expr | None:
        if isinstance(expr, Op) and expr.op == "select" and expr.args[1] == element:
            return element if holds.issuperset(build.conjuncts(resolved(expr.args[0]))) else None
        return element if isinstance(expr, Load) and resolved(expr) == resolved(element) else None

    return replace(store, value=walk.rewriter(bare)(walk.rewriter(carried.get)(store.value)))


def _orders(stmt: Stmt) -> bool:
    """Whether what other threads wrote may arrive here."""
    return bool(walk.spec(stmt).orders or (walk.is_call(stmt, "atomic") and stmt.attrs.get("ordered")))
