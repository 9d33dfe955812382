"""The kinds of `Parallel` that thread lowering passes between its steps."""

from dataclasses import dataclass

from zellige.ir import Block, Buffer, Call, Parallel, Stmt, Store, Var, walk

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


def covers(store: Store, loop: Parallel) -> bool:
    """Whether the loop's iterations take `store` to every element of its buffer."""
    extents = dict(zip(loop.vars, loop.extents, strict=True))
    moving = [(i, size) for i, size in zip(store.indices, store.buffer.shape, strict=True) if size.hi > 1]
    is_distinct = len({i for i, _ in moving}) == len(moving)
    return is_distinct and all(isinstance(i, Var) and extents.get(i) == size for i, size in moving)


def covered(loop: Parallel) -> set[Buffer]:
    """The buffers of which the loop writes every element."""
    return {stmt.buffer for stmt in loop.body if isinstance(stmt, Store) and covers(stmt, loop)}


def async_loads(block: Block) -> list[Share]:
    return [stmt for stmt in walk.statements(block) if isinstance(stmt, Share) and stmt.is_async]


def is_update(stmt: Stmt) -> bool:
    """Whether it is an atomic of which a thread can gather several in a register."""
    return walk.is_call(stmt, "atomic") and not stmt.results and stmt.attrs in _UPDATES
