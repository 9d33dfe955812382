"""The kinds of `Parallel` that thread lowering passes between its steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from zellige.ir import Block, Buffer, Call, Expr, Parallel, Stmt, Store, Var, arith, walk

MOST_LANES = 32
_UPDATES = [{"op": op} for op in ("add", "min", "max", "bit_or")]


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Parallel):
    """Its one statement folds a value along `axis` into a fragment that nothing else writes."""

    admitted_in = ("planned",)
    axis: int = 0
    op: str = "add"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Network(Reduction):
    """Fills fragments that nothing else writes. `call` scans them, or sorts them into shared `results`."""

    call: Call
    results: tuple[Buffer, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Share(Parallel):
    """One thread's share of a `Parallel`: every thread runs all of these iterations, in any order.

    Each run of `lanes` iterations, in row-major order, may touch neighbouring elements.
    """

    admitted_in = ("partitioned",)
    lanes: int = 1


def extents_of(counters: Sequence[Var]) -> tuple[Expr, ...]:
    return tuple(arith.lift(counter.hi + 1) for counter in counters)


def long_axes(indices: Sequence[Expr], shape: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    return [(index, size) for index, size in zip(indices, shape, strict=True) if size.hi > 1]


def covers(store: Store, loop: Parallel) -> bool:
    """Whether the loop's iterations take `store` to every element of its buffer."""
    moving = long_axes(store.indices, store.buffer.shape)
    return len(dict(moving)) == len(moving) and set(moving) <= set(long_axes(loop.vars, loop.extents))


def covered(loop: Parallel) -> set[Buffer]:
    """The buffers of which the loop writes every element."""
    return {stmt.buffer for stmt in loop.body if isinstance(stmt, Store) and covers(stmt, loop)}


def stored_at(store: Store, indices: Sequence[Expr]) -> Expr:
    """The value that a store which covers its buffer gives to one element."""
    places = zip(store.indices, indices, strict=True)
    return walk.substitute(store.value, {var: at for var, at in places if isinstance(var, Var)})


def moving_part(index: Expr, counters: Sequence[Var]) -> Expr:
    """The sum of the terms that depend on the counters."""
    return arith.from_terms(term for term in arith.linear(index)[0] if not term[0].vars.isdisjoint(counters))


def async_loads(block: Block) -> list[Share]:
    return [stmt for stmt in walk.statements(block) if isinstance(stmt, Share) and stmt.is_async]


def is_update(stmt: Stmt) -> bool:
    """Whether it is an atomic of which a thread can gather several in a register."""
    return walk.is_call(stmt, "atomic") and not stmt.results and stmt.attrs in _UPDATES


def direct_accesses(stmt: Stmt) -> list[walk.Access]:
    """Those of a whole `Parallel`, which counts as one step, or of any other statement without its blocks."""
    return walk.accesses((stmt,)) if isinstance(stmt, Parallel) else walk.own_accesses(stmt)


def is_sum(stmt: Stmt) -> bool:
    """Whether it is an atomic that only adds."""
    return walk.is_call(stmt, "atomic") and not stmt.results and stmt.attrs == {"op": "add"}
