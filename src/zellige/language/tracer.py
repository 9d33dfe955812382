"""The state of one trace: the open scopes, and the statements emitted into them so far.

A load stays inside the expression that uses it for as long as nothing else has happened. A value
remembers the `Site` where it was made, so that a later use can still bind it back there, ahead of
any store or loop that came between.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

from zellige import dtypes, ir
from zellige.errors import ProgramError, ResourceError, Span, ZelligeError
from zellige.ir import Block, Buffer, Call, Expr, If, Jump, Let, Stmt, Var, build, walk
from zellige.ir.synchronisation import Cluster
from zellige.language.snapshots import Snapshot
from zellige.language.sources import is_ours
from zellige.language.watches import Watch
from zellige.passes import declarations
from zellige.passes.simplify import flattened

ScopeKind = Literal["host", "kernel", "branch", "loop", "parallel", "expression"]

_MOST_STATEMENTS = 20_000
_DEEPEST_NESTING = 128
"""Passes recurse into each loop and branch, within Python's limit of 1,000 frames."""
STATEMENTS_IN_A_GEMM = 150
"""Roughly what one costs to compile."""
_OUR_FILES = (
    *(os.path.dirname(file) + os.sep for file in (__file__, ir.__file__, declarations.__file__)),
    dtypes.__file__,
    contextlib.__file__,
)


class Retrace(BaseException):
    """`Tracer.lessons` has grown, so the trace must start again."""


@dataclass
class Lessons:
    """What earlier attempts at one trace have found out."""

    promoted: dict[Hashable, dtypes.DType] = field(default_factory=dict)
    """The assignments whose plain name needs a mutable cell, with its dtype."""
    stores: set[Hashable] = field(default_factory=set)
    """The plain assignments that must store to such a cell."""
    unrolled: set[Span | None] = field(default_factory=set)
    """The loops that change Python's own state, so that Python must run each trip."""
    sizes: dict[Var, int] = field(default_factory=dict)
    """The dynamic sizes that shape a shared tile, with the values that this trace is for."""


@dataclass(eq=False, slots=True)
class Site:
    """A place between two statements. Memory is unchanged while the tracer's `epoch` is."""

    scope: Nesting
    epoch: int
    lets: list[Let] = field(default_factory=list)

    def bind(self, expr: Expr, name: str, span: Span | None) -> Var:
        var = build.var_like(expr, name)
        self.lets.append(Let(var, expr, span=span))
        current().count_statements(1)
        return var


@dataclass(eq=False, slots=True)
class Nesting:
    """A scope of the traced program: what has been emitted into a kernel, a loop or a branch so far."""

    kind: ScopeKind
    parent: Nesting | None
    epoch: int
    span: Span | None
    parts: list[Stmt | Site] = field(default_factory=list)
    is_open: bool = True
    otherwise: Nesting | None = None
    """For the first arm of an `if`, the second."""
    branch: Any = None
    """For the first arm of a `T.If`, its `Branch`."""
    may_not_run: bool = False
    depth: int = 0
    watch: Watch | None = None
    last_jump: int = -1
    """For a loop, the epoch of its latest `break` or `continue`."""
    can_unroll: bool = False
    unrolling: int = 0
    """How many loops directly in it Python is running in place of the kernel."""

    def outwards(self, stop: Nesting | None = None) -> Iterator[Nesting]:
        """This scope and those around it, up to but without `stop`."""
        scope: Nesting | None = self
        while scope is not None and scope is not stop:
            yield scope
            scope = scope.parent


@dataclass(eq=False)
class Launch(declarations.Declarations):
    """The `T.Kernel` that is open, with what only the tracer needs of it."""

    thread_extents: tuple[int, ...]
    cluster: Cluster
    hints: dict[str, Any] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    combiner: Any = None
    streams_started_in: list[Nesting] = field(default_factory=list)
    """The kernel, and the parallel loops, that have called `T.rng_init`."""


class Tracer:
    def __init__(self, name: str, lessons: Lessons, start: Snapshot, root: FrameType) -> None:
        self.name = name
        self.lessons, self.start = lessons, start
        self.epoch = 0
        self.scope = Nesting("host", None, 0, None)
        self.launch: Launch | None = None
        self.kernel_count = 0
        self.scratch: list[Buffer] = []
        self.allocated: set[Buffer] = set()
        self.assumed: list[tuple[Nesting, Stmt]] = []
        """Assumptions made on the host, which each later kernel in their scope repeats."""
        self.unnamed: set[Buffer | Var] = set()
        self.eager: Any = None
        self.attributes: list[tuple[str, Any]] = []
        """What `T.func_attr` and its like have said."""
        self.helpers: dict[Callable[..., Any], Callable[..., Any]] = {}
        """The checked form of each plain function that has been called."""
        self.root: FrameType | None = root
        self.statement_count = 0
        self.refusal: ZelligeError | None = None
        self.uses: Counter[Any] = Counter()
        """How often run-time values were made into `str`, or used where Python could raise some exception."""
        self._ended: set[Var] = set()

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.root:
            yield frame
            frame = frame.f_back

    def release_frames(self) -> None:
        """A tracer is part of cycles, which must not keep its callers and their tensors alive."""
        self.root = self.refusal = None
        self.helpers.clear()
        for scope in self.scope.outwards():
            scope.watch = None

    def span(self) -> Span | None:
        """The user's line that is running, with the lines that called it."""
        return _users_lines((frame, frame.f_lineno) for frame in reversed([*self._frames()]))

    @property
    def site(self) -> Site:
        parts = self.scope.parts
        if parts and isinstance(last := parts[-1], Site) and last.epoch == self.epoch:
            return last
        site = Site(self.scope, self.epoch)
        parts.append(site)
        return site

    @property
    def in_parallel(self) -> bool:
        return any(scope.kind == "parallel" for scope in self.scope.outwards())

    def emit(self, *statements: Stmt) -> None:
        self.scope.parts += statements
        self._ended.update(*(walk.bound_vars(stmt) for stmt in statements if walk.blocks_of(stmt)))
        self.epoch += 1
        self.count_statements(len(statements))

    def emit_call(self, op: str, /, *operands: Expr | ir.Region, **attrs: Any) -> None:
        self.emit(Call(op, operands, attrs, span=self.span()))

    def emit_check(self, holds: Expr, message: str) -> None:
        if holds != build.TRUE:
            self.emit_call("assert", holds, message=message)

    @contextlib.contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        scope = self.open("branch")
        yield
        self.emit(If(condition, self.close(scope), span=scope.span))

    def emit_parallel(self, loop: ir.Parallel) -> None:
        if all(extent.hi > 0 for extent in loop.extents):
            self.emit(flattened(loop))

    def emit_hint(self, op: str, *operands: Expr | ir.Region) -> None:
        """Emit a call that changes no memory, so that loads need not be bound ahead of it."""
        self.scope.parts.append(Call(op, operands, span=self.span()))
        self.count_statements(1)

    def count_statements(self, count: int) -> None:
        self.statement_count += count
        if self.statement_count > _MOST_STATEMENTS:
            raise ResourceError(
                f"{self.name} has grown past {_MOST_STATEMENTS:,} statements, which is too long to compile",
                notes=[f"a T.gemm counts as {STATEMENTS_IN_A_GEMM}"],
                hint="a Python loop repeats its body in the program; use T.serial, which does not",
            )

    def open(self, kind: ScopeKind) -> Nesting:
        self.epoch += kind != "expression"
        may_not_run = self.scope.may_not_run or kind in ("branch", "expression")
        depth = self.scope.depth + 1
        self.scope = Nesting(kind, self.scope, self.epoch, self.span(), may_not_run=may_not_run, depth=depth)
        if depth > _DEEPEST_NESTING:
            raise too_deep(self.scope.span)
        theirs = (frame for frame in self._frames() if not is_ours(frame.f_code.co_filename))
        frames = [frame for frame in theirs if frame.f_code.co_flags & inspect.CO_OPTIMIZED]
        if frames and kind != "kernel":
            self.scope.watch = Watch(frames, self._has_ended)
        return self.scope

    def give_name(self, node: Buffer | Var, name: str) -> None:
        if node in self.unnamed:
            self.unnamed.remove(node)
            node.name = name

    def adopt(self, label: str, value: Any) -> None:
        """Watch an object that outlasts every open scope, though it may have been made only now."""
        snapshot = Snapshot([(label, value)], names_any_attribute=True)
        self.start.slots += snapshot.slots
        for scope in self.scope.outwards():
            if scope.watch:
                scope.watch.snapshot.slots += snapshot.slots

    def _has_ended(self, value: Any) -> bool:
        return hasattr(type(value), "_depends_on") and value._depends_on(self._ended)

    def check_python_state(self, scope: Nesting) -> None:
        """Refuse a change that Python has made once, but that `scope` should make on each run, or on none."""
        repeats = scope.kind in ("loop", "parallel")
        if scope.watch is None or (changed := scope.watch.change(repeats)) is None:
            return
        if scope.can_unroll and scope.last_jump < 0:
            self.lessons.unrolled.add(scope.span)
            raise Retrace
        raise ProgramError(
            f"{changed!r} changes in this run-time {'loop' if repeats else 'branch'}, "
            "but Python runs its body just once, while tracing",
            scope.span,
            hint="keep run-time state in a T.alloc_var or a T.alloc_local, and store with `cell[0] = x`; "
            "make anything else inside the body, or before it",
        )

    def close(self, scope: Nesting) -> Block:
        if scope is not self.scope:
            message = "Python left this loop or branch before it was traced to its end"
            hint = "decorate the function with @T.macro to use break, continue or return here"
            raise ProgramError(message, self.scope.span, hint=hint)
        self.check_python_state(scope)
        scope.is_open, scope.watch = False, None
        self.scope = scope.parent or scope
        block: list[Stmt] = []
        for part in scope.parts:
            block += part.lets if isinstance(part, Site) else (part,)
            if isinstance(part, Jump):
                break
        self._ended.update(var for stmt in block for var in walk.bound_vars(stmt))
        return tuple(block)


def too_deep(span: Span | None) -> ResourceError:
    return ResourceError(
        f"loops, branches or calls nest too deeply: the limit is {_DEEPEST_NESTING}, and each elif counts",
        span and Span(span.file, span.line),
        hint="a macro cannot recurse on a run-time value, so use `while`; "
        "split a long chain into separate `if` statements, or look its values up in a tensor",
    )


def _users_lines(outermost_first: Iterable[tuple[FrameType, int]]) -> Span | None:
    span = None
    for frame, line in outermost_first:
        file = frame.f_code.co_filename
        if not file.startswith(_OUR_FILES) and (span is None or (span.file, span.line) != (file, line)):
            span = Span(file, line, span)
    return span


def locate(error: ZelligeError) -> None:
    """Give an error that has no position the user's lines that it passed through."""
    error.span = error.span or _users_lines(traceback.walk_tb(error.__traceback__))


active: ContextVar[Tracer | None] = ContextVar("zellige_tracer", default=None)


def current(what: str = "this operation") -> Tracer:
    if (tracer := active.get()) is None:
        hint = "call it from a function under @T.prim_func, or from the body of a @jit kernel"
        raise ProgramError(f"{what} is used outside a tile program", hint=hint)
    return tracer


def open_launch(what: str) -> Launch:
    if (launch := current(what).launch) is None:
        hint = "move it into a `with T.Kernel(...)` block"
        raise ProgramError(f"{what} is outside any T.Kernel", hint=hint)
    return launch


def in_kernel(what: str) -> Tracer:
    open_launch(what)
    return current()


def on_threads(what: str) -> Tracer:
    if (tracer := in_kernel(what)).in_parallel:
        raise ProgramError(f"{what} is inside T.Parallel, whose iterations belong to no one thread")
    return tracer


def note(use: Any) -> None:
    if now := active.get():
        now.uses[use] += 1


def uncatchable(error: ZelligeError) -> ZelligeError:
    """An error that ends the trace even if a handler takes it, which would then stand in for every run."""
    if now := active.get():
        error.span = error.span or now.span()
        now.refusal = now.refusal or error
    return error


def warn(message: str) -> None:
    declarations.warn(message, current().span())
