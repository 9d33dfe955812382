"""Traversals: listing and rewriting the parts of statements and expressions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import UnionType
from typing import NamedTuple, TypeGuard, TypeVar

from zellige.ir import arith, build
from zellige.ir.expr import Buffer, Expr, Load, Op, Region, Var
from zellige.ir.ops import CALLS, LAZY, CallSpec
from zellige.ir.stmt import Block, Call, For, Func, If, Jump, Kernel, Let, Parallel, Stmt, Store, While

ExprRule = Callable[[Expr], Expr]
StmtRule = Callable[[Stmt], Iterable[Stmt] | None]
_Kind = TypeVar("_Kind", bound=Stmt)
_Node = TypeVar("_Node")
_NO_CALL = CallSpec("thread", "()")
_HasBody = For | While | Parallel | Kernel | Func


def _remembered(function: Callable[[Stmt], _Node]) -> Callable[[Stmt], _Node]:
    """Statements never change, so each keeps the answer."""
    name = function.__name__

    def ask(stmt: Stmt) -> _Node:
        known: dict[str, _Node] = stmt.__dict__
        return known[name] if name in known else known.setdefault(name, function(stmt))

    return ask


def blocks_of(stmt: Stmt) -> tuple[Block, ...]:
    if isinstance(stmt, If):
        return stmt.then, stmt.otherwise
    return (stmt.body,) if isinstance(stmt, _HasBody) else ()


def serial_blocks_of(stmt: Stmt) -> tuple[Block, ...]:
    return () if isinstance(stmt, Parallel) else blocks_of(stmt)


def map_blocks(stmt: Stmt, rule: Callable[[Block], Iterable[Stmt]]) -> Stmt:
    """`stmt` with `rule` applied to each block directly inside it."""
    if isinstance(stmt, If):
        return replace(stmt, then=tuple(rule(stmt.then)), otherwise=tuple(rule(stmt.otherwise)))
    if isinstance(stmt, _HasBody):
        return replace(stmt, body=tuple(rule(stmt.body)))
    return stmt


def map_serial_blocks(stmt: Stmt, rule: Callable[[Block], Iterable[Stmt]]) -> Stmt:
    """As `map_blocks`, but a `Parallel` stays whole, and the same object."""
    return stmt if isinstance(stmt, Parallel) else map_blocks(stmt, rule)


def statements(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement at any depth, in source order."""
    for stmt in block:
        yield stmt
        for inner in blocks_of(stmt):
            yield from statements(inner)


def is_call(stmt: Stmt, *ops: str) -> TypeGuard[Call]:
    return isinstance(stmt, Call) and stmt.op in ops


def calls(block: Iterable[Stmt], *ops: str) -> list[Call]:
    """The calls of these operations, at any depth."""
    return [stmt for stmt in statements(block) if is_call(stmt, *ops)]


def holds(block: Iterable[Stmt], kind: type | UnionType) -> bool:
    return any(isinstance(stmt, kind) for stmt in statements(block))


def spec(stmt: Stmt) -> CallSpec:
    """The entry of a call in the table of effects. Any other statement has none of those effects."""
    return CALLS[stmt.op] if isinstance(stmt, Call) else _NO_CALL


def sole_store(block: Block) -> Store | None:
    """The store that ends the block, if only bindings come before it."""
    *lets, store = block or (None,)
    return store if isinstance(store, Store) and all(isinstance(stmt, Let) for stmt in lets) else None


@_remembered
def escaping_jumps(stmt: Stmt) -> frozenset[str]:
    """The kinds of the jumps that leave `stmt`."""
    if isinstance(stmt, Jump):
        return frozenset((stmt.kind,))
    kinds = frozenset[str]().union(*(escaping_jumps(s) for block in blocks_of(stmt) for s in block))
    return kinds & {"exit"} if isinstance(stmt, For | While) else kinds


def is_shared_work(stmt: Stmt) -> bool:
    """Whether all of a block's threads take part, whichever of them reach it.

    All of them issue an asynchronous copy, so all must commit it and wait for it.
    """
    return isinstance(stmt, Parallel) or spec(stmt).level == "tile" or spec(stmt).orders == "copies"


def only(kind: type[_Kind], rule: Callable[[_Kind], Iterable[Stmt] | None]) -> StmtRule:
    """A rule that keeps the statements of any other kind."""
    return lambda stmt: rule(stmt) if isinstance(stmt, kind) else None


def rewrite_statements(block: Iterable[Stmt], rule: StmtRule, into_parallel: bool = True) -> Block:
    """Replace each statement, innermost first, by what `rule` returns; None keeps it."""
    descend = map_blocks if into_parallel else map_serial_blocks
    result: list[Stmt] = []
    for stmt in block:
        rebuilt = descend(stmt, lambda inner: rewrite_statements(inner, rule, into_parallel))
        replacement = rule(rebuilt)
        result += (rebuilt,) if replacement is None else replacement
    return tuple(result)


def rewrite_outside_parallel(block: Block, rule: StmtRule) -> Block:
    """`rule` sees each `Parallel` whole and as the original object."""
    return rewrite_statements(block, rule, into_parallel=False)


def expand_calls(block: Block, rule: Callable[[Call], Iterable[Stmt]], *ops: str) -> Block:
    """Replace each call of these operations by what `rule` makes of it."""
    return rewrite_statements(block, lambda stmt: rule(stmt) if is_call(stmt, *ops) else None)


def replaced(block: Block, new: Mapping[Stmt, Block]) -> Block:
    """`block` with each key of `new`, at any depth, giving way to its value."""
    parts = (new[s] if s in new else (map_blocks(s, lambda inner: replaced(inner, new)),) for s in block)
    return tuple(stmt for part in parts for stmt in part)


def exprs_of(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that `stmt` itself evaluates, without those of its blocks."""
    match stmt:
        case Let():
            return (stmt.value,)
        case Store():
            return (*stmt.indices, stmt.value)
        case If() | While():
            return (stmt.condition,)
        case For():
            return (stmt.extent,)
        case Parallel():
            return stmt.extents
        case Kernel():
            return stmt.grid
        case Call():
            return tuple(e for arg in stmt.args for e in (arg.starts if isinstance(arg, Region) else (arg,)))
    return ()


def map_exprs(stmt: Stmt, rule: ExprRule) -> Stmt:
    """`stmt` with `rule` applied to each of `exprs_of(stmt)`."""
    match stmt:
        case Let():
            return Let(stmt.var, rule(stmt.value), span=stmt.span)
        case Store():
            return Store(stmt.buffer, tuple(map(rule, stmt.indices)), rule(stmt.value), span=stmt.span)
        case If() | While():
            return replace(stmt, condition=rule(stmt.condition))
        case For():
            return replace(stmt, extent=rule(stmt.extent))
        case Parallel():
            return replace(stmt, extents=tuple(map(rule, stmt.extents)))
        case Kernel():
            return replace(stmt, grid=tuple(map(rule, stmt.grid)))
        case Call():
            args = (
                replace(arg, starts=tuple(map(rule, arg.starts))) if isinstance(arg, Region) else rule(arg)
                for arg in stmt.args
            )
            return replace(stmt, args=tuple(args))
    return stmt


def map_regions(call: Call, rule: Callable[[Region], Region]) -> Call:
    return replace(call, args=tuple(rule(arg) if isinstance(arg, Region) else arg for arg in call.args))


def map_all_exprs(block: Iterable[Stmt], rule: ExprRule) -> Block:
    """`map_exprs` on every statement at any depth."""
    return rewrite_statements(block, lambda stmt: (map_exprs(stmt, rule),))


def bound_vars(stmt: Stmt) -> tuple[Var, ...]:
    match stmt:
        case Let() | For():
            return (stmt.var,)
        case Parallel():
            return stmt.vars
        case Call():
            return stmt.results
        case Kernel():
            return (*stmt.blocks, stmt.thread)
    return ()


def all_bound_vars(block: Iterable[Stmt]) -> set[Var]:
    return {var for stmt in statements(block) for var in bound_vars(stmt)}


def var_uses(block: Iterable[Stmt]) -> Counter[Var]:
    """How many expressions of the block's statements mention each variable."""
    return Counter(var for stmt in statements(block) for expr in exprs_of(stmt) for var in expr.vars)


def subexprs(*roots: Expr, only_reading: bool = False) -> list[Expr]:
    """Each distinct subexpression once, operands before their users. They may nest beyond Python's stack."""
    seen: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(roots) if root.buffers or not only_reading]
    while pending:
        expr, has_operands_seen = pending.pop()
        if has_operands_seen:
            seen[expr] = None
        elif expr not in seen:
            pending.append((expr, True))
            pending += [(arg, False) for arg in reversed(expr.args) if arg.buffers or not only_reading]
    return list(seen)


def loads(*roots: Expr) -> list[Load]:
    """In the order of `subexprs`."""
    return [expr for expr in subexprs(*roots, only_reading=True) if isinstance(expr, Load)]


def inputs(stmt: Stmt) -> set[Var | Buffer]:
    """The variables and the storage that `stmt` itself reads."""
    variables = (var for expr in exprs_of(stmt) for var in expr.vars)
    return {*variables, *(access.buffer.root for access in own_accesses(stmt) if not access.is_write)}


def outputs(stmt: Stmt) -> set[Var | Buffer]:
    """The variables that `stmt` itself binds, and the storage that it writes."""
    return {*bound_vars(stmt), *(access.buffer.root for access in own_accesses(stmt) if access.is_write)}


def reached(roots: Iterable[_Node], step: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """`roots`, and all that `step` leads to from them. Each comes once, however many paths reach it."""
    found = dict.fromkeys(roots)
    for expr in (order := list(found)):
        fresh = dict.fromkeys(other for other in step(expr) if other not in found)
        found |= fresh
        order += fresh
    return order


def certain_reads(roots: Iterable[Expr]) -> list[Expr]:
    """The subexpressions with loads that no choice can skip."""
    found: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        expr = pending.pop()
        if expr.buffers and expr not in found:
            found[expr] = None
            pending += expr.args[:1] if isinstance(expr, Op) and expr.op in LAZY else expr.args[::-1]
    return list(found)


def certain_loads(stmt: Stmt) -> list[Load]:
    return [expr for expr in certain_reads(exprs_of(stmt)) if isinstance(expr, Load)]


@dataclass(slots=True)
class _Rewriting:
    """A closure that called itself would be a cycle, which keeps its memo until the collector runs."""

    rule: Callable[[Expr], Expr | None]
    skip: Callable[[Expr], bool] | None
    done: dict[Expr, Expr]

    def visit(self, expr: Expr) -> Expr:
        if self.skip is not None and self.skip(expr):
            return expr
        result = self.done.get(expr)
        if result is None:
            args = tuple(map(self.visit, expr.args))
            rebuilt = expr if args == expr.args else build.with_args(expr, args)
            result = self.done[expr] = self.rule(rebuilt) or rebuilt
        return result


def rewriter(rule: Callable[[Expr], Expr | None], skip: Callable[[Expr], bool] | None = None) -> ExprRule:
    """A memoised function that applies `rule` bottom-up; None keeps a node. `skip` prunes subtrees."""
    return _Rewriting(rule, skip, {}).visit


def substitution(values: Mapping[Var, Expr]) -> ExprRule:
    """A function that replaces variables, all at once."""
    return _Rewriting(lambda _: None, lambda expr: expr.vars.isdisjoint(values), dict(values.items())).visit


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    return substitution(values)(expr)


def substituted(block: Iterable[Stmt], values: Mapping[Var, Expr]) -> Block:
    return map_all_exprs(block, substitution(values))


def load_rewriter(rule: Callable[[Load], Expr | None]) -> ExprRule:
    return rewriter(lambda e: rule(e) if isinstance(e, Load) else None, skip=lambda e: not e.buffers)


def redirect(block: Iterable[Stmt], rule: Callable[[Load], Load | None]) -> Block:
    """Send accesses elsewhere. `rule` sees each loaded or stored element, and each region's origin."""
    on_loads = load_rewriter(rule)

    def move_region(box: Region) -> Region:
        origin = rule(box.origin)
        if origin is None:
            return box
        if len(origin.indices) == len(box.starts):
            return replace(box, buffer=origin.buffer, starts=origin.indices)
        assert not box.tile_shape, "only a region of one element can change its rank"
        return build.region(origin.buffer, origin.indices)

    def on_statement(original: Stmt) -> Block:
        stmt = map_exprs(original, on_loads)
        if isinstance(stmt, Store) and (target := rule(Load(stmt.buffer, stmt.indices))):
            return (Store(target.buffer, target.indices, stmt.value, span=stmt.span),)
        return (map_regions(stmt, move_region) if isinstance(stmt, Call) else stmt,)

    return rewrite_statements(block, on_statement)


def with_buffers(block: Iterable[Stmt], new: Mapping[Buffer, Buffer]) -> Block:
    return redirect(block, lambda at: Load(new[at.buffer], at.indices) if at.buffer in new else None)


def twins(block: Iterable[Stmt], suffix: str = "") -> dict[Buffer, Buffer]:
    """Another buffer for each on chip that the block touches. That of a view views that of its base."""
    on_chip = [buffer for buffer in buffers(block) if buffer.scope != "global"]
    new = {root: root.twin(root.name + suffix, None) for root in dict.fromkeys(b.root for b in on_chip)}
    return new | {view: view.twin(view.name + suffix, new[view.root]) for view in on_chip if view.base}


class Access(NamedTuple):
    """A read or a write of `buffer` by `stmt`: one element, or a box of `extents` from `indices`."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    is_write: bool
    stmt: Stmt
    extents: tuple[int, ...] | None = None


Overlap = Callable[[Access, Access], bool]
"""Whether two accesses may touch the same memory."""


@_remembered
def _own_loads(stmt: Stmt) -> list[Load]:
    return loads(*exprs_of(stmt))


def own_accesses(stmt: Stmt) -> list[Access]:
    """What `stmt` itself touches, reads first."""
    found = [Access(load.buffer, load.indices, False, stmt) for load in _own_loads(stmt)]
    if isinstance(stmt, Store):
        found.append(Access(stmt.buffer, stmt.indices, True, stmt))
    elif isinstance(stmt, Call):
        for is_write, positions in ((False, spec(stmt).reads), (True, spec(stmt).writes)):
            boxes = [box for n, box in enumerate(stmt.args) if n in positions and isinstance(box, Region)]
            found += [Access(box.buffer, box.starts, is_write, stmt, box.extents) for box in boxes]
    return found


def accesses(block: Iterable[Stmt]) -> list[Access]:
    return [access for stmt in statements(block) for access in own_accesses(stmt)]


def reads(block: Iterable[Stmt]) -> list[Access]:
    return [access for access in accesses(block) if not access.is_write]


def writes(block: Iterable[Stmt]) -> list[Access]:
    return [access for access in accesses(block) if access.is_write]


def roots(found: Iterable[Access]) -> list[Buffer]:
    """The storage that these accesses touch, in order of first use."""
    return list(dict.fromkeys(access.buffer.root for access in found))


def offset(element: Access | Load | Store) -> Expr:
    """In elements, from the start of the buffer."""
    return arith.dot(element.indices, element.buffer.strides)


def buffers(block: Iterable[Stmt]) -> list[Buffer]:
    """The buffers and views that a block touches, in order of first use."""
    return list(dict.fromkeys(access.buffer for access in accesses(block)))


def root_uses(block: Iterable[Stmt]) -> Counter[Buffer]:
    """How often each buffer is accessed, through its views too."""
    return Counter(access.buffer.root for access in accesses(block))


def written_roots(block: Iterable[Stmt]) -> set[Buffer]:
    return set(roots(writes(block)))


def free_vars(block: Iterable[Stmt]) -> list[Var]:
    """The variables that a block uses and does not bind, those in buffer shapes and strides included."""
    everything = list(statements(block))
    exprs = [expr for stmt in everything for expr in exprs_of(stmt)]
    for buffer in dict.fromkeys(a.buffer for stmt in everything for a in own_accesses(stmt)):
        exprs += (*buffer.shape, *buffer.strides)
    used = frozenset().union(*(expr.vars for expr in exprs))
    return sorted(used.difference(*map(bound_vars, everything)), key=lambda var: var.key)


def remove_dead_lets(block: Block) -> Block:
    """Drop bindings that nothing uses, and branches and loops that are left empty."""
    used: set[Var] = set()

    def sweep(stmts: Block) -> Block:
        kept = []
        for original in reversed(stmts):
            stmt = map_blocks(original, sweep)
            is_empty = isinstance(stmt, If | For | Parallel) and not any(blocks_of(stmt))
            if not is_empty and (not isinstance(stmt, Let) or stmt.var in used):
                used.update(*(expr.vars for expr in exprs_of(stmt)))
                kept.append(stmt)
        return tuple(reversed(kept))

    return sweep(block)
