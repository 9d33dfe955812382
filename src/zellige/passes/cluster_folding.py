"""Takes the clusters out of a kernel, so that no backend needs them.

If no data passes between the blocks of a cluster, each runs alone. It reads multicast tiles for itself,
and makes the arrivals that its peers would send at the same point of their programs.

Otherwise the cluster is *folded*: one block holds a copy of the body and of every on-chip buffer for each
rank, and `roles.serialise` runs these copies in turns.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from zellige import dtypes
from zellige.errors import UnsupportedError
from zellige.ir import (
    Block,
    Buffer,
    Call,
    Expr,
    For,
    If,
    Jump,
    Let,
    Load,
    Parallel,
    Stmt,
    Var,
    While,
    arith,
    build,
    walk,
)
from zellige.passes.coroutines import Memo
from zellige.passes.groups import mentions
from zellige.passes.roles import Barriers

if TYPE_CHECKING:
    from zellige.language.tracer import Launch

Mark = Literal["arrive", "wait", "signal", "multicast", "send"]
"""The attribute "cluster" of a barrier. A "signal" is an arrival at an mbarrier of the rank that is its
second operand. The other two stand ahead of their copies; the operands of a "multicast" say where it goes."""


class Cluster:
    """The extents of a cluster, one for each of a kernel's block indices."""

    def __init__(self, blocks: tuple[Var, ...], dims: tuple[int, ...]) -> None:
        self.blocks, self.dims, self.size = blocks, dims, math.prod(dims)
        offsets = tuple(map(arith.floormod, blocks, dims))
        self.rank = arith.combine((offset, math.prod(dims[:axis])) for axis, offset in enumerate(offsets))
        self._buffers: dict[tuple[Buffer, int], Buffer] = {}

    def block_at(self, cluster: tuple[Expr, ...], rank: Expr) -> dict[Var, Expr]:
        """The indices of the block with `rank`, in the cluster with the given indices."""
        offsets = arith.unravel(rank, self.dims[::-1])[::-1]
        places = map(arith.add, map(arith.mul, cluster, self.dims), offsets)
        return dict(zip(self.blocks, places, strict=True))

    def peer(self, rank: int) -> dict[Var, Expr]:
        return self.block_at(tuple(map(arith.floordiv, self.blocks, self.dims)), arith.lift(rank))

    def buffer_of_rank(self, buffer: Buffer, rank: int) -> Buffer:
        """One block's copy of an on-chip buffer in a folded cluster. A copy stands for itself."""
        if (buffer, rank) not in self._buffers:
            base = buffer.base and self.buffer_of_rank(buffer.base, rank)
            copy = self._buffers[buffer, rank] = buffer.twin(f"{buffer.name}_of_rank_{rank}", base)
            self._buffers.update(((copy, other), copy) for other in range(self.size))
        return self._buffers[buffer, rank]

    def barriers_of_rank(self, barriers: Barriers, rank: int) -> Barriers:
        return barriers._replace(arrivals=self.buffer_of_rank(barriers.arrivals, rank))


def _mark_of(stmt: Stmt) -> Mark | None:
    return stmt.attrs.get("cluster") if isinstance(stmt, Call) else None


def without_clusters(body: Block, launch: Launch) -> list[Block]:
    """What one block must run side by side. If that is a whole cluster, `launch` becomes a grid of them."""
    foreign = [s for s in walk.statements(body) if isinstance(s, Call) and s.op.startswith("extern")]
    for call in foreign if launch.cluster.size > 1 else ():
        if re.search(r"(?i)cluster|\bmapa\b|multicast", call.attrs["name"] + call.attrs["source"]):
            raise UnsupportedError(
                f"the CUDA text of {call.attrs['name']} uses clusters, which are not launched as such",
                call.span,
                hint="exchange data with T.copy_cluster",
            )
    marks = [stmt for stmt in walk.statements(body) if _mark_of(stmt)]
    if not marks:
        return [body]
    uneven = _uneven_marks(body, launch.cluster)
    for stmt in uneven:
        if _mark_of(stmt) == "multicast":
            raise UnsupportedError(
                "the blocks of the cluster may disagree on whether or where this tile is multicast",
                stmt.span,
                hint="let every block get here, and name the tile by block indices and values that all of "
                "them share; or give each block a plain T.copy",
            )
    has_exchange = "send" in map(_mark_of, marks) or "signal" in map(_mark_of, uneven)
    if not has_exchange and not _orders_global_memory(body):
        return [walk.rewrite_statements(body, lambda stmt: _alone(stmt, launch))]
    exits = (stmt for stmt in walk.statements(body) if isinstance(stmt, Jump) and stmt.kind == "exit")
    for stmt in (*foreign, *launch.grid_barriers, *exits):
        raise UnsupportedError(
            "T.call_extern, T.sync_grid and T.thread_return cannot be used where the blocks of a cluster "
            "exchange data",
            stmt.span,
            hint="pass the data through a tensor, from one T.Kernel to the next",
        )
    return _folded(body, launch)


def _uneven_marks(body: Block, cluster: Cluster) -> list[Stmt]:
    """The marks that the blocks of a cluster may not all reach alike, with the same operands."""
    rank = arith.counter("rank", cluster.size)
    indices = tuple(arith.counter("cluster", block.hi + 1) for block in cluster.blocks)
    split = walk.substitution(cluster.block_at(indices, rank))
    as_first = walk.substitution(cluster.peer(0))
    is_sent = "send" in map(_mark_of, walk.statements(body))
    varying: set[Var | Buffer] = {
        rank,
        *(root for root in walk.written_roots(body) if root.scope == "global"),
    }
    varying.update(buffer.root for buffer in walk.buffers(body) if is_sent and buffer.scope == "shared")

    def uneven(block: Block, is_divergent: bool) -> Iterator[Stmt]:
        for stmt in block:
            exprs = walk.exprs_of(stmt)
            if _mark_of(stmt) == "signal":
                exprs = exprs[0], as_first(exprs[1])
            accesses = walk.own_accesses(stmt)
            varies = is_divergent or mentions(map(split, exprs), varying)
            varies |= any(access.buffer.root in varying for access in accesses)
            if varies or (isinstance(stmt, Call) and stmt.op.startswith("extern")):
                varying.update(walk.bound_vars(stmt), (a.buffer.root for a in accesses if a.is_write))
                yield stmt
            inner = [found for nested in walk.blocks_of(stmt) for found in uneven(nested, varies)]
            if any(isinstance(found, Jump) for found in inner):
                inner = [found for nested in walk.blocks_of(stmt) for found in uneven(nested, True)]
                is_divergent |= bool(walk.escaping_jumps(stmt))
            yield from inner

    while True:
        known, found = len(varying), list(uneven(body, False))
        if known == len(varying):
            return [stmt for stmt in found if _mark_of(stmt)]


def _orders_global_memory(body: Block) -> bool:
    """Whether a tensor that the kernel writes is touched on both sides of a meeting of blocks."""
    written = {root for root in walk.written_roots(body) if root.scope == "global"}
    if "signal" in map(_mark_of, walk.statements(body)):
        # The roles of a block do not run in source order. Only what one statement alone writes is safe.
        touched = [access.buffer.root for access in walk.accesses(body)]
        if any(touched.count(root) > 1 for root in written):
            return True

    def in_time(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            is_repeated = isinstance(stmt, For | While) and "wait" in map(_mark_of, walk.statements((stmt,)))
            for _ in range(1 + is_repeated):
                yield stmt
                for inner in walk.blocks_of(stmt):
                    yield from in_time(inner)

    earlier: set[Buffer] = set()
    lately: set[Buffer] = set()
    for stmt in in_time(body):
        lately.update(written.intersection(access.buffer.root for access in walk.own_accesses(stmt)))
        if earlier & lately:
            return True
        if _mark_of(stmt) == "wait":
            earlier, lately = earlier | lately, set()
    return False


def _arrival(signal: Call, barriers: Barriers) -> Call:
    attrs = {key: value for key, value in signal.attrs.items() if key != "cluster"}
    return replace(signal, args=signal.args[:1], attrs={**attrs, "mbarriers": barriers})


def _when(condition: Expr, *block: Stmt) -> Block:
    if condition == build.FALSE or not block:
        return ()
    return block if condition == build.TRUE else (If(condition, block, span=block[0].span),)


def _alone(stmt: Stmt, launch: Launch) -> Block | None:
    """What stands for a mark in a block that needs nothing from its peers."""
    cluster, mark = launch.cluster, _mark_of(stmt)
    if mark is None or not isinstance(stmt, Call):
        return None
    if mark == "wait":
        # Roles may come here on their own paths, which makes it a named barrier for all of them.
        meeting = {"id": 0, "count": launch.thread.hi + 1} if launch.has_roles else {}
        return (replace(stmt, attrs=meeting),)
    if mark != "signal":
        return ()
    arrival, ranks = _arrival(stmt, stmt.attrs["mbarriers"]), range(cluster.size)
    targets = [walk.substitute(stmt.scalar(1), cluster.peer(sender)) for sender in ranks]
    result: list[Stmt] = []
    for rank in ranks:
        received = (s for target in targets for s in _when(build.compare("eq", target, rank), arrival))
        result += _when(build.compare("eq", cluster.rank, rank), *received)
    return tuple(result)


def _folded(body: Block, launch: Launch) -> list[Block]:
    cluster = launch.cluster
    launch.has_roles = True
    launch.grid = tuple(map(arith.floordiv, launch.grid, cluster.dims))
    launch.blocks = tuple(map(arith.counter, (block.name for block in launch.blocks), launch.grid))
    tally = build.buffer("cluster_arrivals", dtypes.int32, (1,), "local")
    meeting = Barriers(tally, (cluster.size * (launch.thread.hi + 1),))
    return [_of_rank(body, launch, rank, meeting) for rank in range(cluster.size)]


def _of_rank(body: Block, launch: Launch, rank: int, meeting: Barriers) -> Block:
    """The copy of `body` that one rank runs, with variables and on-chip buffers of its own."""
    cluster = launch.cluster
    bound = (var for stmt in walk.statements(body) for var in walk.bound_vars(stmt))
    fresh = {var: Var(var.name, var.dtype, (var.lo, var.hi)) for var in bound}
    rename = walk.substitution({**fresh, **cluster.block_at(launch.blocks, arith.lift(rank))})
    phase = Memo(arith.counter("cluster_phase", 2))

    def own_element(element: Load) -> Load | None:
        is_global = element.buffer.scope == "global"
        return None if is_global else Load(cluster.buffer_of_rank(element.buffer, rank), element.indices)

    def own_statement(stmt: Stmt) -> Block | None:
        match stmt:
            case If(condition, then, otherwise) if condition in (build.TRUE, build.FALSE):
                return then if condition == build.TRUE else otherwise
            case Let(var) | For(var):
                return (replace(stmt, var=fresh[var]),)
            case Parallel(counters):
                return (replace(stmt, vars=tuple(fresh[var] for var in counters)),)
            case Call("barrier"):
                return own_barrier(stmt)
            case Call(results=results):
                return (replace(stmt, results=tuple(fresh[var] for var in results)),)
        return None

    def own_barrier(stmt: Call) -> Block:
        mark, barriers = _mark_of(stmt), stmt.attrs.get("mbarriers")
        # A block's threads see what other threads have written to a tensor only after a barrier.
        fence = Call("barrier", span=stmt.span)
        if mark == "arrive":
            joined = phase.store(arith.floormod(meeting.parity_at(arith.ZERO), 2))
            return joined, replace(stmt, args=(arith.ZERO,), attrs={"mbarriers": meeting})
        if mark == "wait":
            return replace(stmt, args=(arith.ZERO, phase.value), attrs={"mbarriers": meeting}), fence
        if barriers is None:
            return () if mark else (stmt,)
        if mark == "signal":
            arrivals = (_arrival(stmt, cluster.barriers_of_rank(barriers, to)) for to in range(cluster.size))
            tests = (build.compare("eq", stmt.scalar(1), to) for to in range(cluster.size))
            return fence, *(made for block in map(_when, tests, arrivals) for made in block)
        return (replace(stmt, attrs={**stmt.attrs, "mbarriers": cluster.barriers_of_rank(barriers, rank)}),)

    return walk.rewrite_statements(
        walk.redirect(walk.map_all_exprs(body, rename), own_element), own_statement
    )
