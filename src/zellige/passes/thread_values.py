"""Values that differ between threads, where the language expects one for the whole block.

A tile operation on such operands, as in `T.copy(x[thread, :], y[thread, :])`, is each thread's own. Whether
they differ depends on the branches around it and on later trips of its loops, so it is traced for the block
and settled when the kernel is complete. What would then depend on which thread does the work is refused.
"""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from zellige import dtypes
from zellige.errors import ProgramError, Span
from zellige.ir import arith, build, walk
from zellige.ir.expr import Buffer, Expr, Load, Sum, Var
from zellige.ir.ops import WARP
from zellige.ir.sampling import Definitions, tabulated
from zellige.ir.stmt import Block, Call, For, If, Let, Parallel, Stmt, Store, While
from zellige.passes import races
from zellige.passes.declarations import Declarations
from zellige.passes.expand import serially
from zellige.passes.groups import Threads


class _Kind(enum.IntEnum):
    """What is known of a value on the threads that compute it. Mixing two gives the greater."""

    ALIKE = 0
    CARRIED = 1
    """Within `T.Parallel`, it comes from an earlier iteration on the same thread."""
    OWN = 2
    EXCHANGED = 3
    """It has passed between threads, which may have made it alike."""


_Locals = dict[Buffer, _Kind]


class _Place(NamedTuple):
    """The state in which the threads of a group reach a statement."""

    locals: _Locals
    choice: _Kind
    """That of the conditions which decide whether a thread gets here."""
    is_thinned: bool
    """Whether some threads may have jumped past it."""

    @property
    def is_sure(self) -> bool:
        return not self.choice and not self.is_thinned


@dataclass(frozen=True, eq=False, repr=False)
class Operation(If):
    """A tile operation. `then` is its form for the block, and `alone` traces that for each thread, if any."""

    what: str = ""
    place: Sequence[Expr] = ()
    inputs: Sequence[Expr] = ()
    alone: Callable[[], Block] | None = None
    repeats: bool = False
    is_single: bool = False


class _Kernel:
    def __init__(self, body: Block, thread: Var) -> None:
        self.body, self.thread, self.definitions = body, thread, Definitions(body)
        self._sources = {thread}.union(*(s.results for s in walk.statements(body) if isinstance(s, Call)))
        self.everyone = frozenset(range(thread.hi + 1))
        self.table = functools.cache(lambda expr: tabulated(expr, thread))
        self.flow = functools.cache(lambda group: _Flow(self, group))

    def may_differ(self, exprs: Iterable[Expr]) -> bool:
        """A quick test, which spares most kernels the flow of values."""
        return any(
            not self._sources.isdisjoint(expr.vars) or any(b.scope == "local" for b in expr.buffers)
            for expr in self.definitions.behind(exprs)
        )

    def is_by_thread(self, expr: Expr) -> bool:
        return expr.vars == {self.thread} and not expr.buffers

    def count(self, exprs: Iterable[Expr], group: Threads) -> int:
        """How many values these functions of the thread index take together."""
        tables = [self.table(expr) for expr in exprs]
        rows = list(zip(*tables, strict=True))
        return len(set(map(rows.__getitem__, group))) if tables else min(len(group), 1)

    def parts(self, expr: Expr) -> Sequence[Expr]:
        """The operands of `expr`. The terms of a sum that use the thread index alone count as one."""
        if not isinstance(expr, Sum):
            return expr.args
        own = arith.from_terms(term for term in expr.terms if self.is_by_thread(term[0]))
        return own, *(atom for atom in expr.args if not self.is_by_thread(atom))

    def leaves(self, exprs: Iterable[Expr], through_names: bool = True) -> list[Expr]:
        """The functions of the thread index that `exprs` are made from."""

        def step(expr: Expr) -> Sequence[Expr]:
            if not expr.vars or self.is_by_thread(expr):
                return ()
            return self.definitions.operands(expr) if through_names and not expr.args else self.parts(expr)

        return [expr for expr in walk.reached(exprs, step) if self.is_by_thread(expr)]

    def sides(self, condition: Expr, group: Threads) -> tuple[Threads, Threads]:
        """The threads that may take each arm."""
        parts = build.conjuncts(condition)
        tables = [self.table(part) for part in parts if self.is_by_thread(part)]
        chosen = frozenset(n for n in group if all(t[n] for t in tables)) if tables else group
        return chosen, group - chosen if len(tables) == len(parts) else group

    def rewrite(self, block: Block, group: Threads, rule: Callable[[Stmt, Threads], Block | None]) -> Block:
        """Replace the outermost statements for which `rule` has something."""
        result: list[Stmt] = []
        for stmt in block:
            if (made := rule(stmt, group)) is not None:
                result += made
            elif isinstance(stmt, If):
                then, otherwise = self.sides(stmt.condition, group)
                arms = self.rewrite(stmt.then, then, rule), self.rewrite(stmt.otherwise, otherwise, rule)
                result.append(If(stmt.condition, *arms, span=stmt.span))
            else:
                result.append(walk.map_blocks(stmt, lambda inner: self.rewrite(inner, group, rule)))
        return tuple(result)


class _Flow:
    """What differs among the threads of one group, at each statement that they may reach."""

    def __init__(self, kernel: _Kernel, group: Threads) -> None:
        self.kernel, self.group = kernel, group
        self.vars: dict[Var, _Kind] = {}
        self.places: dict[Stmt, _Place] = {}
        self._is_thinned = self._in_parallel = False
        self._is_hopeful = False
        """Whether a parallel loop branches too much to tell that a variable is read before it is set."""
        if len(group) > 1:
            self._block(kernel.body, {}, _Kind.ALIKE, may_jump=False)

    def place(self, stmt: Stmt) -> _Place:
        return self.places.get(stmt) or _Place({}, _Kind.ALIKE, True)

    def kind(self, exprs: Iterable[Expr], state: _Locals, known: dict[Expr, _Kind] | None = None) -> _Kind:
        known, moving = {} if known is None else known, [expr for expr in exprs if expr.vars or expr.buffers]
        for expr in (expr for expr in moving if expr not in known):
            known[expr] = self._kind_of(expr, state, known)
        return max((known[expr] for expr in moving), default=_Kind.ALIKE)

    def _kind_of(self, expr: Expr, state: _Locals, known: dict[Expr, _Kind]) -> _Kind:
        if self.kernel.is_by_thread(expr):
            return _Kind.OWN if self.kernel.count([expr], self.group) > 1 else _Kind.ALIKE
        if isinstance(expr, Var):
            return self.vars.get(expr, _Kind.ALIKE)
        kind = self.kind(self.kernel.parts(expr), state, known)
        if isinstance(expr, Load) and expr.buffer.scope == "local":
            return max(kind, state.get(expr.buffer.root, _Kind.ALIKE))
        is_exchange = isinstance(expr, Load) and expr.buffer.scope != "global" and not self._in_parallel
        return _Kind.EXCHANGED if is_exchange and kind else kind

    def _block(self, block: Block, state: _Locals, choice: _Kind, may_jump: bool) -> _Locals:
        for stmt in block:
            self.places[stmt] = _Place(state, choice, self._is_thinned)
            kind = self.kind(walk.exprs_of(stmt), state)
            match stmt:
                case Let(var):
                    self.vars[var] = kind
                case Store(buffer) if buffer.scope == "local":
                    # A parallel loop's scratch arrays are taken to be filled before they are read.
                    replaces = self._in_parallel or (buffer.root.size == 1 and not choice and not may_jump)
                    old = _Kind.ALIKE if replaces else state.get(buffer.root, _Kind.ALIKE)
                    state = state | {buffer.root: max(kind, choice, old)}
                case Call():
                    self.vars.update(dict.fromkeys(stmt.results, self._result(stmt, kind, state)))
                    state = state | dict.fromkeys(_written_locals(stmt), _Kind.EXCHANGED)
                case If(condition, then, otherwise):
                    arms = zip(self.kernel.sides(condition, self.group), (then, otherwise), strict=True)
                    ends = [self._block(arm, state, max(choice, kind), may_jump) for who, arm in arms if who]
                    state = functools.reduce(_least if self._is_hopeful and not kind else _joined, ends)
                    self._is_thinned |= bool(kind and walk.escaping_jumps(stmt))
                case For() | While():
                    state = self._loop(stmt, state, choice)
                case Parallel() if _written_locals(stmt) or self.kernel.may_differ(_all_exprs(stmt)):
                    written, self._in_parallel = _written_locals(stmt), True
                    self._is_hopeful = sum(bool(walk.blocks_of(s)) for s in walk.statements(stmt.body)) > 1
                    self._block(stmt.body, state | dict.fromkeys(written, _Kind.CARRIED), _Kind.ALIKE, False)
                    state = state | dict.fromkeys(written, _Kind.OWN)
                    self._in_parallel = self._is_hopeful = False
        return state

    def _loop(self, loop: For | While, state: _Locals, choice: _Kind) -> _Locals:
        may_jump, was_thinned = any(map(walk.escaping_jumps, loop.body)), self._is_thinned
        while True:
            before = state, self._is_thinned
            leaves_apart = _Kind.EXCHANGED if self._is_thinned and may_jump else _Kind.ALIKE
            inside = max(choice, self.kind(walk.exprs_of(loop), state), leaves_apart)
            end = self._block(loop.body, state, inside, may_jump)
            state = end if self._in_parallel else _joined(state, end)
            if self._in_parallel or before == (state, self._is_thinned):
                self._is_thinned = was_thinned or (self._is_thinned and bool(walk.escaping_jumps(loop)))
                return state

    def _result(self, call: Call, operands: _Kind, state: _Locals) -> _Kind:
        is_one_warp = len({thread // WARP for thread in self.group}) == 1
        if call.op == "shuffle":
            is_broadcast = (call.attrs["mode"], call.attrs["width"]) == ("idx", WARP) and is_one_warp
            is_alike = not self.kind([call.scalar(1) if is_broadcast else call.scalar(0)], state)
        else:
            is_load = call.op == "atomic" and call.attrs["op"] == "load" and not operands
            is_alike = is_load or call.op == "block_any" or (call.op == "ballot" and is_one_warp)
        return _Kind.ALIKE if is_alike else _Kind.EXCHANGED


def _written_locals(stmt: Stmt) -> list[Buffer]:
    return [root for root in walk.written_roots((stmt,)) if root.scope == "local"]


def _joined(a: _Locals, b: _Locals) -> _Locals:
    return a if a is b else {root: max(a.get(root, _Kind.ALIKE), b.get(root, _Kind.ALIKE)) for root in a | b}


def _least(a: _Locals, b: _Locals) -> _Locals:
    """As `_joined`, but a variable that either arm has set counts as set."""
    carried = {root for root in a | b if {a.get(root), b.get(root)} == {_Kind.ALIKE, _Kind.CARRIED}}
    return _joined(a, b) | dict.fromkeys(carried, _Kind.ALIKE)


def settle_operations(body: Block, launch: Declarations) -> Block:
    """Give each tile operation to the block, or to each thread."""
    body = walk.rewrite_statements(body, walk.only(Parallel, on_every_thread))
    kernel = _Kernel(body, launch.thread)

    def rule(stmt: Stmt, group: Threads) -> Block | None:
        if isinstance(stmt, Parallel):
            return (stmt,)
        if not isinstance(stmt, Operation):
            return None
        for_block = walk.rewrite_statements(stmt.then, walk.only(Operation, lambda inner: inner.then))
        reads_local = any(isinstance(e, Load) and e.buffer.scope == "local" for e in stmt.inputs)
        adds_local = reads_local and stmt.repeats
        if len(group) == 1 < len(kernel.everyone) and (adds_local or (stmt.is_single and stmt.repeats)):
            return _traced_alone(stmt)
        if len(group) < 2 or not kernel.may_differ((*stmt.place, *stmt.inputs)):
            return for_block
        flow = kernel.flow(group)
        place = flow.place(stmt)
        kinds = {expr: flow.kind([expr], place.locals) for expr in (*stmt.place, *stmt.inputs)}
        differing = [expr for expr, kind in kinds.items() if kind]
        is_own, is_sure = _Kind.OWN in kinds.values(), place.is_sure
        if adds_local and (differing or not is_sure):
            return _traced_alone(stmt)
        if not differing:
            return for_block
        is_scattered = any(kinds[expr] for expr in stmt.place) and not stmt.repeats
        is_each_counted = stmt.repeats and (is_own or stmt.is_single)
        if stmt.alone and (is_scattered or (is_own and is_sure) or is_each_counted):
            is_plain = not any(b for e in kernel.definitions.behind(differing) for b in e.buffers)
            leaves = kernel.leaves(differing)
            is_partly_shared = is_plain and leaves and kernel.count(leaves, group) < len(group)
            if stmt.repeats and is_sure and is_partly_shared and not stmt.is_single:
                _refuse_operands(stmt, "has operands that some threads share and others do not")
            return _traced_alone(stmt)
        problem = "is the work of a whole block, but its operands differ between threads"
        if is_own and is_sure:
            _refuse_operands(stmt, problem)
        message = f"{stmt.what} {problem}"
        return *(check for expr in differing for check in _agreement(expr, message, stmt.span)), *for_block

    return kernel.rewrite(body, kernel.everyone, rule)


def _refuse_operands(operation: Operation, problem: str) -> NoReturn:
    hint = "put each group's operation under a condition on the thread index, or write it as a loop"
    raise ProgramError(f"{operation.what} {problem}", operation.span, hint=hint)


def _traced_alone(operation: Operation) -> Block:
    assert operation.alone is not None
    return walk.rewrite_statements(operation.alone(), lambda stmt: (replace(stmt, span=operation.span),))


def _agreement(value: Expr, message: str, span: Span | None) -> Block:
    """Stop the kernel unless all the threads that get here have the same `value`."""
    if value.dtype.is_float:
        value = build.reinterpret(build.cast(value, dtypes.float64), dtypes.int64)
    value = build.cast(value, dtypes.int64)
    slot = build.load(build.buffer("agreed", dtypes.int64, (1,), "shared", span=span), 0)
    offer = Call("atomic", (build.region(slot.buffer, slot.indices), value), {"op": "exchange"}, span=span)
    return offer, Call("assert", (build.compare("eq", slot, value),), {"message": message}, span=span)


def on_every_thread(loop: Parallel) -> Block | None:
    """A loop that only fills local arrays, element by element, must fill those of each thread."""
    touched = walk.accesses(loop.body)
    writes = [access for access in touched if access.is_write]
    if any(a.buffer.scope != "local" for a in writes) or any(a.buffer.scope == "fragment" for a in touched):
        return None
    moves = any(arith.stride_along(i, var) for access in writes for i in access.indices for var in loop.vars)
    return serially(loop) if moves else None


def settle_stores(body: Block, launch: Declarations) -> Block:
    """Count the updates of all threads, and refuse what depends on which thread does the work, or is last."""
    kernel = _Kernel(body, launch.thread)

    def rule(stmt: Stmt, group: Threads) -> Block | None:
        if len(group) > 1 and isinstance(stmt, Parallel) and kernel.may_differ(_all_exprs(stmt)):
            return *_checks_of_loop(stmt, kernel.flow(group)), stmt
        if len(group) > 1 and isinstance(stmt, Store) and stmt.buffer.scope != "local":
            return _settled_store(stmt, kernel.flow(group))
        return (stmt,) if isinstance(stmt, Parallel) else None

    return kernel.rewrite(body, kernel.everyone, rule)


def _all_exprs(loop: Parallel) -> list[Expr]:
    return [expr for stmt in walk.statements((loop,)) for expr in walk.exprs_of(stmt)]


def _checks_of_loop(loop: Parallel, flow: _Flow) -> Block:
    """Refuse a loop that is sure to depend on its threads, and test one that only may."""
    entry, is_doubtful = flow.place(loop), False
    for buffer, indices, is_write, stmt, _ in walk.accesses(loop.body):
        if not is_write or not (isinstance(stmt, Store) or walk.is_call(stmt, "atomic")):
            continue
        place, operands = flow.place(stmt), walk.exprs_of(stmt)
        # Each thread may keep a total of its own, in a place of its own.
        update = races.self_update(stmt) if isinstance(stmt, Store) else None
        is_update = isinstance(stmt, Call) or update
        if is_update and all(flow.kernel.is_by_thread(i) or not i.vars for i in indices):
            operands = (update.term,) if update else operands[-1:]
        kind = max(flow.kind(operands, place.locals), place.choice, flow.kind(loop.extents, entry.locals))
        is_doubtful |= kind >= _Kind.OWN
        if (kind == _Kind.OWN and entry.is_sure) or (kind == _Kind.CARRIED and buffer.scope != "local"):
            source = "a value that differs between threads" if kind == _Kind.OWN else "an earlier iteration"
            raise ProgramError(
                f"this write to {buffer.name} depends on {source}, but T.Parallel runs each iteration once, "
                "on any thread",
                stmt.span,
                hint="use T.serial for a thread's own work, a fragment for a value of each iteration, "
                "or state the loop's layout",
            )
    if not is_doubtful:
        return ()
    exprs, written = _all_exprs(loop), walk.written_roots(loop.body)
    inputs = dict.fromkeys(flow.kernel.leaves(exprs, through_names=False))
    inputs |= dict.fromkeys(var for var in walk.free_vars((loop,)) if var is not flow.kernel.thread)
    kept = (load for load in walk.loads(*exprs) if load.buffer.scope == "local" and not load.vars)
    inputs |= dict.fromkeys(load for load in kept if load.buffer.root not in written)
    message = "T.Parallel runs each iteration once, on any thread, but uses a value that differs between them"
    differing = [expr for expr in inputs if flow.kind([expr], entry.locals)]
    return tuple(check for expr in differing for check in _agreement(expr, message, loop.span))


def _settled_store(store: Store, flow: _Flow) -> Block | None:
    kernel, place, atomic = flow.kernel, flow.place(store), races.as_atomic(store)
    value = atomic.scalar(1) if atomic else store.value
    what, where = flow.kind([value], place.locals), flow.kind(store.indices, place.locals)
    loads = walk.loads(*kernel.definitions.behind(store.indices))
    if any(flow.kind([load], place.locals) for load in loads) or where > _Kind.OWN:
        # A variable that a thread keeps is taken for a place of its own, and a table for a scatter.
        is_scatter = any(load.buffer.scope != "local" and flow.kind([load], place.locals) for load in loads)
        has_own_axis = any(arith.stride_along(index, kernel.thread) for index in store.indices)
        may_meet = is_scatter and not has_own_axis
        return races.made_atomic(store) if may_meet and races.self_update(store) else None
    if where:
        places = kernel.leaves(store.indices)
        if kernel.count(places, flow.group) == kernel.count([*places, *kernel.leaves([value])], flow.group):
            return None
    if atomic and (what == _Kind.OWN or (place.choice and not where)):
        return races.made_atomic(store)
    if atomic and what and not where:
        message = f"threads update one element of {store.buffer.name} with different values; use an atomic"
        return *_agreement(value, message, store.span), store
    if what != _Kind.OWN or not place.is_sure:
        return None
    raise ProgramError(
        f"several threads store values of their own to one element of {store.buffer.name}",
        store.span,
        hint="code outside T.Parallel runs on every thread; index it by the thread, use a T.alloc_local, or "
        "combine the values with T.atomic_add, or in a fragment with a T.reduce_* operation",
    )
