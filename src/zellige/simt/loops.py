"""The kinds of `Parallel` that thread lowering passes between its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from zellige.ir import Block, Parallel, Stmt, Store, Var, walk

MOST_LANES = 32


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Parallel):
    """Its one statement folds a value along `axis` into a fragment that nothing else writes."""

    admitted_in = ("planned",)
    axis: int = 0
    op: str = "add"


@dataclass(frozen=True, eq=False, repr=False)
class AsyncLoad(Parallel):
    """Its stores to shared memory need to be complete only after an `async_wait`."""

    admitted_in = ("planned",)


@dataclass(frozen=True, eq=False, repr=False)
class Share(Parallel):
    """One thread's share of a `Parallel`: every thread runs all of these iterations, in any order.

    Each run of `lanes` iterations, in row-major order, may touch neighbouring elements.
    """

    admitted_in = ("partitioned",)
    lanes: int = 1
    is_async: bool = False


def covers(store: Store, loop: Parallel) -> bool:
    """Whether the loop's iterations take `store` to every element of its buffer."""
    extents = dict(zip(loop.vars, loop.extents, strict=True))
    moving = [
        (i, extent) for i, extent in zip(store.indices, store.buffer.shape, strict=True) if extent.hi > 1
    ]
    return len({i for i, _ in moving}) == len(moving) and all(
        isinstance(i, Var) and extents.get(i) == extent for i, extent in moving
    )


def outside_parallel(block: Block) -> Iterator[Stmt]:
    """As `walk.statements`, without the bodies of `Parallel` loops."""
    for stmt in block:
        yield stmt
        if not isinstance(stmt, Parallel):
            for inner in walk.blocks_of(stmt):
                yield from outside_parallel(inner)


def rewrite_outside_parallel(block: Block, rule: Callable[[Stmt], Iterable[Stmt] | None]) -> Block:
    """As `walk.rewrite_statements`, but `rule` sees each `Parallel` whole and as the original object."""
    result: list[Stmt] = []
    for stmt in block:
        stmt = walk.map_serial_blocks(stmt, lambda inner: rewrite_outside_parallel(inner, rule))
        replacement = rule(stmt)
        result += (stmt,) if replacement is None else replacement
    return tuple(result)
