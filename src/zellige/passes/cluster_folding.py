"""The fallback for clusters, which takes them out of a kernel.

If no data passes between the blocks of a cluster, each runs alone. It reads multicast tiles for itself,
and makes the arrivals that its peers would send at the same point of their programs.

Otherwise the cluster is *folded*: one block holds a copy of the body and of every on-chip buffer for each
rank, and `roles.serialise` runs these copies in turns.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from zellige.errors import UnsupportedError
from zellige.ir import arith, blocks, build, walk
from zellige.ir.expr import Buffer, Expr, Var
from zellige.ir.stmt import Block, Call, For, If, Jump, Kernel, Let, Parallel, Stmt, Store, While
from zellige.ir.synchronisation import Cluster, Mbarriers, features_of
from zellige.passes import expand, roles
from zellige.passes.coroutines import Memo
from zellige.passes.uniformity import Variation

_SENDS = "remote_copy", "remote_store"
_FOREIGN = "extern", "extern_reading"


def without_clusters(kernel: Kernel) -> Kernel:
    """If one block must run a whole cluster, the result has a grid of clusters."""
    cluster, has_roles = Cluster(kernel.blocks, kernel.cluster), "roles" in features_of(kernel)
    ranks = BetweenRanks(kernel)
    body = ranks.body
    foreign = walk.calls(body, *_FOREIGN)
    for call in foreign if cluster.size > 1 else ():
        if re.search(r"(?i)cluster|\bmapa\b|multicast", call.attrs["name"] + call.attrs["source"]):
            message = f"the CUDA text of {call.attrs['name']} uses clusters, which are not launched as such"
            raise UnsupportedError(message, call.span, hint="exchange data with T.copy_cluster")
    has_exchange = walk.calls(body, *_SENDS) or any(stmt.op == "remote_arrive" for stmt in ranks.uneven_calls)
    if not has_exchange and not _orders_global_memory(body):
        # Roles may come to the cluster's barrier on their own paths, so it is a named one for all of them.
        meeting = {"id": 0, "count": kernel.threads} if has_roles else {}
        alone = walk.rewrite_statements(body, lambda stmt: _alone(stmt, cluster, meeting))
        return replace(kernel, body=alone, cluster=())
    exits = (stmt for stmt in walk.statements(body) if isinstance(stmt, Jump) and stmt.kind == "exit")
    for stmt in (*foreign, *walk.calls(body, "grid_barrier"), *exits):
        where = "where the blocks of a cluster exchange data"
        message = f"T.call_extern, T.sync_grid and T.thread_return cannot be used {where}"
        hint = "pass the data through a tensor, from one T.Kernel to the next"
        raise UnsupportedError(message, stmt.span, hint=hint)
    return _folded(replace(kernel, body=body), cluster)


def _read_by_each(cluster: Cluster, multicast: Call) -> Block:
    dst, src = multicast.region(0), multicast.region(1)
    firsts, starts = cluster.multicast_source(src.starts, multicast.attrs["mask"])
    promise = Call("cluster_uniform", (*firsts, *dst.starts), span=multicast.span)
    return promise, Call("copy", (dst, replace(src, starts=starts)), span=multicast.span)


class BetweenRanks(Variation):
    """In `body`, where each block reads multicast tiles for itself. Refuses any on which they may differ."""

    own_scopes = "shared", "fragment", "local"

    def __init__(self, kernel: Kernel) -> None:
        cluster = Cluster(kernel.blocks, kernel.cluster)
        self.body = body = walk.expand_calls(kernel.body, partial(_read_by_each, cluster), "multicast")
        rank = arith.counter("rank", cluster.size)
        indices = tuple(arith.counter("cluster", block.hi + 1) for block in cluster.blocks)
        self._by_rank = walk.substitution(cluster.block_at(indices, rank))
        self._as_first = walk.substitution(cluster.peer(0))
        # Other blocks may change these at any time.
        scopes = ("global", "shared") if walk.calls(body, *_SENDS) else ("global",)
        super().__init__(body, (rank, *(root for root in walk.written_roots(body) if root.scope in scopes)))
        for call in walk.calls(self.uneven_calls, "cluster_uniform"):
            raise UnsupportedError(
                "the blocks of the cluster may disagree on whether or where this tile is multicast",
                call.span,
                hint="let every block get here, and name the tile by block indices and values that all of "
                "them share; or give each block a plain T.copy",
            )

    def varies(self, expr: Expr) -> bool:
        return super().varies(self._by_rank(expr))

    def differs(self, stmt: Stmt) -> bool:
        if walk.is_call(stmt, "remote_arrive"):  # Each block can work out whom its peers address.
            return any(map(self.varies, (*stmt.region(0).starts, self._as_first(stmt.scalar(1)))))
        touches = any(access.buffer.root in self.differing for access in walk.own_accesses(stmt))
        return walk.is_call(stmt, *_FOREIGN) or touches or super().differs(stmt)


def _orders_global_memory(body: Block) -> bool:
    """Whether a tensor that the kernel writes is touched on both sides of a meeting of blocks."""
    written = {root for root in walk.written_roots(body) if root.scope == "global"}
    # The roles of a block do not run in source order. Only what one statement alone writes is safe.
    if walk.calls(body, "remote_arrive") and any(walk.root_uses(body)[root] > 1 for root in written):
        return True

    def in_time(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            is_repeated = isinstance(stmt, For | While) and walk.calls((stmt,), "cluster_wait")
            for _ in range(2 if is_repeated else 1):
                yield stmt
                for inner in walk.blocks_of(stmt):
                    yield from in_time(inner)

    earlier: set[Buffer] = set()
    lately: set[Buffer] = set()
    for stmt in in_time(body):
        lately.update(written.intersection(access.buffer.root for access in walk.own_accesses(stmt)))
        if earlier & lately:
            return True
        if walk.is_call(stmt, "cluster_wait"):
            earlier, lately = earlier | lately, set()
    return False


def _alone(stmt: Stmt, cluster: Cluster, meeting: dict[str, int]) -> Block | None:
    """What stands for an operation of the cluster in a block that needs nothing from its peers."""
    if walk.is_call(stmt, "cluster_wait"):
        return (Call("barrier", attrs=meeting, span=stmt.span),)
    if not walk.is_call(stmt, "remote_arrive"):
        return () if walk.is_call(stmt, "cluster_arrive", "cluster_uniform") else None
    arrival, ranks = replace(stmt, op="arrive", args=stmt.args[:1]), range(cluster.size)
    targets = [walk.substitute(stmt.scalar(1), cluster.peer(sender)) for sender in ranks]
    result: list[Stmt] = []
    for rank in ranks:
        received = (s for to in targets for s in blocks.when(build.compare("eq", to, rank), [arrival]))
        result += blocks.when(build.compare("eq", cluster.rank, rank), received)
    return tuple(result)


def _folded(kernel: Kernel, cluster: Cluster) -> Kernel:
    grid = tuple(map(arith.floordiv, kernel.grid, cluster.dims))
    indices = tuple(map(arith.counter, (block.name for block in kernel.blocks), grid))
    meeting = Mbarriers("cluster", (cluster.size * kernel.threads,))
    copies = [walk.twins(kernel.body, f"_of_rank_{rank}") for rank in range(cluster.size)]
    addressed = walk.expand_calls(kernel.body, partial(_for_each_addressee, copies), "remote_arrive", *_SENDS)
    bodies = [
        _of_rank(walk.with_buffers(addressed, own), cluster.block_at(indices, arith.lift(rank)), meeting)
        for rank, own in enumerate(copies)
    ]
    body = roles.serialise(bodies, kernel.thread)
    return replace(kernel, blocks=indices, grid=grid, body=body, cluster=()).with_automatic_barriers()


def _for_each_addressee(copies: list[dict[Buffer, Buffer]], stmt: Call) -> Block:
    # A block's threads see what other threads have written to a tensor only after a barrier.
    result: list[Stmt] = [Call("barrier", span=stmt.span)] if stmt.op == "remote_arrive" else []
    for rank, theirs in enumerate(copies):
        dst = replace(stmt.region(0), buffer=theirs[stmt.region(0).buffer])
        if stmt.op == "remote_copy":  # Not a tile copy, whose sides must be different buffers.
            made: Stmt = expand.copy_loop(dst, stmt.region(1), stmt.span)
        elif stmt.op == "remote_store":
            made = Store(dst.buffer, dst.starts, stmt.scalar(1), span=stmt.span)
        else:
            made = replace(stmt, op="arrive", args=(dst,))
        result += blocks.when(build.compare("eq", stmt.scalar(-1), rank), [made])
    return tuple(result)


def _of_rank(body: Block, block: dict[Var, Expr], meeting: Mbarriers) -> Block:
    """The copy of `body` that the block with these indices runs, with variables of its own."""
    fresh = {var: build.var_like(var, var.name) for s in walk.statements(body) for var in walk.bound_vars(s)}
    phase = Memo(arith.counter("cluster_phase", 2))

    def own_statement(stmt: Stmt) -> Block | None:
        match stmt:
            case If(condition, then, otherwise) if condition in (build.TRUE, build.FALSE):
                return then if condition == build.TRUE else otherwise
            case Let(var) | For(var):
                return (replace(stmt, var=fresh[var]),)
            case Parallel(counters):
                return (replace(stmt, vars=tuple(fresh[var] for var in counters)),)
            case Call("cluster_uniform"):
                return ()
            case Call("cluster_arrive"):
                joined = phase.store(arith.floormod(roles.open_phase(meeting, arith.ZERO), 2))
                return joined, Call("arrive", (build.whole(meeting),), span=stmt.span)
            case Call("cluster_wait"):
                wait = Call("await_phase", (build.whole(meeting), phase.value), span=stmt.span)
                return wait, Call("barrier", span=stmt.span)
            case Call(results=results):
                return (replace(stmt, results=tuple(fresh[var] for var in results)),)
        return None

    return walk.rewrite_statements(walk.substituted(body, {**fresh, **block}), own_statement)
