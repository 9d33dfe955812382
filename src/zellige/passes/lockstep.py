"""Moves the statements that need every thread of a block out of divergent control flow.

All threads then walk the same path, each with a mask that says whether it is really there:

    if tx < n:               taken = tx < n
        s[tx] = a[tx]        if taken: s[tx] = a[tx]
        barrier()            barrier()
        b[tx] = s[n - tx]    if taken: b[tx] = s[n - tx]

A loop goes on while any thread is in it, and a jump clears flags that the masks read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from zellige import dtypes
from zellige.dtypes import bool_
from zellige.ir import arith, build, walk
from zellige.ir.blocks import assign, counted, when
from zellige.ir.build import FALSE, TRUE
from zellige.ir.expr import Expr, Load, Var
from zellige.ir.ops import CALLS
from zellige.ir.sampling import tabulated
from zellige.ir.stmt import Block, Call, For, If, Jump, Kernel, Let, Parallel, Stmt, Store, While
from zellige.passes.groups import is_on_thread_index
from zellige.passes.uniformity import Uniformity


def converge(kernel: Kernel, needs_all: Callable[[Stmt], bool]) -> Kernel:
    """Rewrite `kernel` so that statements for which `needs_all` holds stand under uniform control only.

    A barrier becomes one for the whole block. A `Parallel` or a tile operation runs once if any thread
    reached it, with that thread's values. A vote counts only the threads that reached it.
    `needs_all` is asked of the kernel's own statement objects, and of none inside a `Parallel`.
    """
    rewriter = _Rewriter(kernel, needs_all)
    last = max((i + 1 for i, stmt in enumerate(kernel.body) if rewriter.holds_collective(stmt)), default=0)
    if not last:
        return kernel
    # Threads may really exit once nothing needs them.
    rewriter.tail = frozenset(kernel.body[last:])
    body = rewriter.lower(kernel.body, _Place(TRUE, occupied=True))
    if rewriter.masks_exits:
        body = (assign(rewriter.alive, TRUE), *body)
    return kernel if body == kernel.body else replace(kernel, body=body)


@dataclass(frozen=True)
class _Place:
    """`mask` holds on the threads that are here, and on at least one if `occupied`.

    If threads leave the innermost loop one by one, `in_loop` and `in_trip` say which are still in it
    and in its current trip.
    """

    mask: Expr
    occupied: bool
    in_loop: Load | None = None
    in_trip: Load | None = None

    def narrowed(self, condition: Expr, thread: Var | None = None) -> _Place:
        parts = dict.fromkeys((*build.conjuncts(self.mask), condition))
        mask = build.all_of(parts)
        is_fixed = thread is not None and mask.vars == {thread} and not mask.buffers
        return replace(self, mask=mask, occupied=is_fixed and any(tabulated(mask, *mask.vars)))


def _harmless(value: Expr, mask: Expr) -> Expr:
    """`value` on the threads of `mask`. The others, whose indices mean nothing, load nothing."""
    if not value.buffers:
        return value
    if value.dtype == bool_:
        return build.all_of((mask, value))
    return build.select(mask, value, build.const(min(max(0, value.lo), value.hi), value.dtype))


def under_mask(stmt: Let | Call, mask: Expr) -> Block:
    """A statement of each thread's own, for those of `mask`. All threads get the variables that it binds."""
    if isinstance(stmt, Let):
        return (replace(stmt, value=_harmless(stmt.value, mask)),)
    results = tuple(build.var_like(var, var.name) for var in stmt.results)
    cells = [build.cell(var.name, var.dtype) for var in stmt.results]
    masked = If(mask, (replace(stmt, results=results), *map(assign, cells, results)), span=stmt.span)
    return masked, *(Let(var, _harmless(cell, mask)) for var, cell in zip(stmt.results, cells, strict=True))


class _Rewriter:
    def __init__(self, kernel: Kernel, needs_all: Callable[[Stmt], bool]) -> None:
        self.kernel, self.needs_all = kernel, functools.cache(needs_all)
        self.tail: frozenset[Stmt] = frozenset()
        self.alive = build.cell("alive", bool_)
        self.masks_exits = False
        self.holds_collective = functools.cache(self._holds_collective)

    @functools.cached_property
    def uniformity(self) -> Uniformity:
        return Uniformity(self.kernel)

    def _holds_collective(self, stmt: Stmt) -> bool:
        return self.needs_all(stmt) or any(map(self.holds_collective, sum(walk.serial_blocks_of(stmt), ())))

    def _is_shared_path(self, stmt: Stmt) -> bool:
        return stmt not in self.tail and (self.holds_collective(stmt) or bool(walk.escaping_jumps(stmt)))

    def _pieces(self, block: Block) -> list[Stmt | Block]:
        """Runs of statements that can share one masked branch, between those that stay outside it."""
        pieces: list[Stmt | Block] = []
        run: list[Stmt] = []
        used_later: set[Var] = set()
        for stmt in reversed(block):
            if self._is_shared_path(stmt) or not used_later.isdisjoint(walk.bound_vars(stmt)):
                used_later.update(walk.var_uses((stmt, *run)))
                pieces += [tuple(reversed(run)), stmt]
                run = []
            else:
                run.append(stmt)
        return [piece for piece in (tuple(reversed(run)), *reversed(pieces)) if piece != ()]

    def lower(self, block: Block, place: _Place) -> Block:
        return self._lower_pieces(self._pieces(block), place)

    def _lower_pieces(self, pieces: list[Stmt | Block], place: _Place) -> Block:
        result: list[Stmt] = []
        for position, piece in enumerate(pieces):
            if isinstance(piece, tuple):
                result += when(place.mask, piece)
                continue
            if not place.occupied and self._needs_a_thread(piece):
                anyone = Var("anyone", bool_)
                rest = self._lower_pieces(pieces[position:], replace(place, occupied=True))
                vote = Call("block_any", (place.mask,), results=(anyone,), span=piece.span)
                return (*result, vote, If(anyone, rest, span=piece.span))
            lowered = self._lower_statement(piece, place)
            result += lowered
            if jumps := walk.escaping_jumps(piece):
                if "exit" in jumps and self.alive.buffer in walk.written_roots(lowered):
                    place = place.narrowed(self.alive)
                elif place.in_trip is not None:
                    place = replace(place, occupied=False)
        return tuple(result)

    def _needs_a_thread(self, stmt: Stmt) -> bool:
        """Whether all threads would do something on behalf of those in the mask, so that it matters."""
        if isinstance(stmt, Call):
            return self.needs_all(stmt) and stmt.op not in ("barrier", "block_any")
        if isinstance(stmt, Parallel) or (isinstance(stmt, While) and not self.uniformity.diverges(stmt)):
            return True
        return any(expr.buffers and not self.uniformity.varies(expr) for expr in walk.exprs_of(stmt))

    def _lower_statement(self, stmt: Stmt, place: _Place) -> Block:
        if isinstance(stmt, If | For | While) and not self.needs_all(stmt):
            return self._lower_branch(stmt, place) if isinstance(stmt, If) else self._lower_loop(stmt, place)
        if isinstance(stmt, Jump):
            return self._lower_jump(stmt, place)
        if place.mask == TRUE:
            return (stmt,)
        match stmt:
            case Let(_, value):
                return under_mask(stmt, place.mask) if self.uniformity.varies(value) else (stmt,)
            case Call() if not self.needs_all(stmt):
                return under_mask(stmt, place.mask)
            case Call("barrier"):
                return (replace(stmt, attrs={}) if stmt.attrs else stmt,)
            case Call("block_any" | "ballot", (_, *rest)):
                return (replace(stmt, args=(build.all_of((place.mask, stmt.scalar(0))), *rest)),)
            case Call(op, args) if CALLS[op].level != "tile":
                safe = (_harmless(arg, place.mask) if isinstance(arg, Expr) else arg for arg in args)
                return (replace(stmt, args=tuple(safe)),)
        return self._with_values_of_one_thread(stmt, place.mask)

    def _lower_jump(self, jump: Jump, place: _Place) -> Block:
        flags: tuple[Load, ...] = ()
        if jump.kind == "exit" and place.mask != TRUE:
            flags, self.masks_exits = (self.alive,), True
        elif jump.kind != "exit" and place.in_loop is not None and place.in_trip is not None:
            flags = (place.in_loop, place.in_trip) if jump.kind == "break" else (place.in_trip,)
        return when(place.mask, tuple(assign(flag, FALSE) for flag in flags)) or (jump,)

    def _lower_branch(self, branch: If, place: _Place) -> Block:
        if not self.uniformity.diverges(branch):
            arms = self.lower(branch.then, place), self.lower(branch.otherwise, place)
            unchanged = arms == (branch.then, branch.otherwise)
            return (branch if unchanged else If(branch.condition, *arms, span=branch.span),)
        thread, var = self.kernel.thread, Var("taken", bool_)
        taken = branch.condition if is_on_thread_index(branch, thread) else var
        return (
            *[Let(var, _harmless(branch.condition, place.mask), span=branch.span)] * (taken is var),
            *self.lower(branch.then, place.narrowed(taken, thread)),
            *self.lower(branch.otherwise, place.narrowed(build.not_(taken), thread)),
        )

    def _lower_loop(self, loop: For | While, place: _Place) -> Block:
        exits = bool(walk.escaping_jumps(loop))
        if not self.uniformity.diverges(loop) and not (exits and place.mask != TRUE):
            body = self.lower(loop.body, _Place(place.mask, place.occupied))
            return (loop if body == loop.body else replace(loop, body=body),)
        in_loop, in_trip = build.cell("in_loop", bool_), build.cell("in_trip", bool_)
        anyone = Var("anyone", bool_)
        self.masks_exits |= exits
        alive = (self.alive,) if exits else ()
        setup: Block = (assign(in_loop, place.mask),)
        if isinstance(loop, For):
            trips = _harmless(loop.extent, place.mask) if self.uniformity.varies(loop.extent) else loop.extent
            extent = Var("trips", dtypes.index, (trips.lo, trips.hi))
            setup += (Let(extent, trips, span=loop.span),)
            goes_on = build.compare("lt", loop.var, extent)
        else:
            goes_on = loop.condition
        body = (
            assign(in_loop, build.all_of((in_loop, *alive, goes_on))),
            Call("block_any", (in_loop,), results=(anyone,), span=loop.span),
            If(build.not_(anyone), (Jump("break"),)),
            assign(in_trip, in_loop),
            *self.lower(loop.body, _Place(build.all_of((in_trip, *alive)), True, in_loop, in_trip)),
        )

        if isinstance(loop, While):
            return (*setup, While(TRUE, body, span=loop.span))
        most = arith.lift(min(loop.extent.hi, dtypes.index.highest))
        return (*setup, For(loop.var, most, body, span=loop.span))

    def _with_values_of_one_thread(self, stmt: Stmt, mask: Expr) -> Block:
        """`stmt`, reading the per-thread values of the first thread in `mask` through shared memory."""
        varies, written = self.uniformity.varies, walk.written_roots((stmt,))
        variables = [var for var in walk.free_vars((stmt,)) if varies(var)]
        only_read = (b for b in walk.buffers((stmt,)) if b.scope == "local" and b.root not in written)
        arrays = [buffer for buffer in only_read if varies(Load(buffer, ()))]
        if not variables and not arrays:
            return (stmt,)
        publish: list[Stmt] = []
        lets: dict[Var, Let] = {}
        for var in variables:
            dtype = dtypes.int64 if var.dtype == dtypes.index else var.dtype
            slot = build.cell(var.name, dtype, "shared")
            publish.append(assign(slot, build.cast(var, dtype)))
            lets[var] = Let(build.var_like(var, var.name), build.cast(slot, var.dtype))
        copies = {array: build.buffer(array.name, array.dtype, array.shape, "shared") for array in arrays}
        for array, copy in copies.items():
            at = arith.unravel(i := arith.counter("i", array.size), array.shape)
            publish.append(counted(i, (Store(copy, at, Load(array, at)),)))
        moved = walk.substituted((stmt,), {var: let.var for var, let in lets.items()})
        return *self._on_first_thread(mask, tuple(publish)), *lets.values(), *walk.with_buffers(moved, copies)

    def _on_first_thread(self, mask: Expr, block: Block) -> Block:
        thread = build.cast(self.kernel.thread, dtypes.int32)
        first = build.cell("first_thread", dtypes.int32, "shared")
        nobody = assign(first, build.const(self.kernel.threads, dtypes.int32))
        return (
            Call("barrier"),
            If(build.compare("eq", self.kernel.thread, 0), (nobody,)),
            Call("barrier"),
            If(mask, (Call("atomic", (build.region(first.buffer, (0,)), thread), {"op": "min"}),)),
            Call("barrier"),
            If(build.compare("eq", thread, first), block),
            Call("barrier"),
        )
