"""Statements, kernels and functions.

Tile IR means what running its statements in order means. A block's threads move in lockstep: all of
them finish one statement, reads before writes, before any starts the next. `Parallel` and the tile
operations happen once per block; every other statement happens on every thread.

Statements are frozen and compare by identity. A block of them is a flat tuple, and a `Let` is
visible to the end of its block.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from zellige.errors import Span
from zellige.ir.expr import Buffer, Const, Expr, Region, Var


@dataclass(frozen=True, eq=False)
class Stmt:
    span: Span | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        from zellige.ir.printer import show

        return show(self)


Block = tuple[Stmt, ...]
LoopKind = Literal["serial", "unroll", "vectorized", "pipelined"]


@dataclass(frozen=True, eq=False, repr=False)
class Let(Stmt):
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False, repr=False)
class Store(Stmt):
    """`value` has the buffer's dtype. In tile IR a global store that is out of range is dropped."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, eq=False, repr=False)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True, eq=False, repr=False)
class Role(If):
    """`Role(threads, body)`: those threads run the body by themselves, beside the others and not in lockstep.

    The condition uses the thread index alone, and there is no other arm. Only the role's threads take
    part in its tile operations. Roles meet at the operations of `ir.synchronisation`.
    """


@dataclass(frozen=True, eq=False, repr=False)
class For(Stmt):
    """`var` counts from 0 to `extent`, which is evaluated once and may be zero or negative.

    The tracer folds a start and a step into the uses of `var`. `kind` and `stages` change speed only.
    """

    var: Var
    extent: Expr
    body: Block
    kind: LoopKind = "serial"
    stages: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class While(Stmt):
    condition: Expr
    body: Block


@dataclass(frozen=True, eq=False, repr=False)
class Jump(Stmt):
    """`break` or `continue` in the innermost `For` or `While`, or the thread's `exit` from the kernel."""

    kind: Literal["break", "continue", "exit"]


@dataclass(frozen=True, eq=False, repr=False)
class Parallel(Stmt):
    """Independent iterations, each run once per block, in any order and on any thread.

    The body holds no tile operation and no other `Parallel`, and no jump leaves it.
    `vector_width` is the user's hint of how many neighbouring iterations one thread should take.
    If it `is_async`, its stores to shared memory need to be complete only after an `async_wait`.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    vector_width: int | None = None
    is_async: bool = False

    @property
    def is_static(self) -> bool:
        return all(isinstance(extent, Const) for extent in self.extents)


@dataclass(frozen=True, eq=False, repr=False)
class Call(Stmt):
    """An operation with effects, from the table `zellige.ir.ops.CALLS`. It binds `results`."""

    op: str
    args: tuple[Expr | Region, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    results: tuple[Var, ...] = ()

    def region(self, position: int) -> Region:
        arg = self.args[position]
        assert isinstance(arg, Region)
        return arg

    def scalar(self, position: int) -> Expr:
        arg = self.args[position]
        assert isinstance(arg, Expr)
        return arg


@dataclass(frozen=True, eq=False, repr=False)
class Kernel(Stmt):
    """One launch: a grid of one to three axes, whose blocks are independent but for their barriers.

    `thread` is the flat index of a thread among `threads`; the tracer derives x, y and z from it.
    `hints` change speed only: "swizzle" is `(panel_size, "row" | "column")`, and "min_blocks" the
    number of blocks that should fit on one multiprocessor. "automatic_barriers" overrides the option
    that turns them off: the program's own barriers assume other threads than will do the work.
    "settled" names tensors that no kernel which may still be running writes, and "streamed" those that
    are read once. With "precedes_streams", the next kernels may have many loads in flight.
    `cluster` has a cluster's extent on each axis, if it holds more than one block.
    """

    name: str
    blocks: tuple[Var, ...]
    grid: tuple[Expr, ...]
    thread: Var
    threads: int
    body: Block
    hints: Mapping[str, Any] = field(default_factory=dict)
    cluster: tuple[int, ...] = ()
    as_written: Kernel | None = None
    """The kernel whose roles and clusters this one emulates. Only the search for races reads it."""

    def with_automatic_barriers(self) -> Kernel:
        return replace(self, hints={**self.hints, "automatic_barriers": True})


@dataclass(frozen=True, eq=False, repr=False)
class Func(Stmt):
    """A traced program.

    `params` are global buffers and scalars. A signed integer scalar is an `index` variable whose
    bounds are those of its declared type. Any other free variable is a dynamic size or stride,
    bound from the arguments. `scratch` lists global buffers that live for one call.
    `body` runs on the host: kernels, `If`, `For` and "assert" calls, none of which loads there.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    body: Block
    scratch: tuple[Buffer, ...] = ()
