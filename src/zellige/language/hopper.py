"""Warp specialisation that a program writes out: roles, mbarriers and asynchronous operations.

Each operation is traced as its synchronous twin, and `roles.serialise` then finds an order of the
roles that the barriers allow. So these programs run on every backend.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from zellige.errors import DTypeError, ProgramError
from zellige.ir import Block, Call, Expr, If, Var, arith, build, walk
from zellige.ir.ops import WARP
from zellige.language import arrays, boxes, clusters, copies, products, scalars, tracer, values
from zellige.language.arrays import Array, Tile
from zellige.language.values import Integer, Value
from zellige.passes.roles import Barriers

_WARPGROUP = 128


class _Mbarrier:
    """The mbarriers of one `T.alloc_barrier`, or one of them."""

    def __init__(self, barriers: Barriers, position: Any = None) -> None:
        self.barriers, self.position = barriers, position

    def __getitem__(self, position: Integer) -> _Mbarrier:
        arrivals = self.barriers.arrivals
        position = arrays.slice_axis(position, arrivals.size, "an array of mbarriers").start
        arrays.check_fits(arrivals, (values.to_index(position),))
        return _Mbarrier(self.barriers, position)


def alloc_barrier(arrive_count: int | Sequence[int]) -> Any:
    """An mbarrier whose phases end after `arrive_count` arrivals, or an array of them for a list."""
    launch = tracer.open_launch("T.alloc_barrier")
    given = arrive_count if isinstance(arrive_count, Sequence) else (arrive_count,)
    counts = tuple(values.to_constant(count, "arrive_count") for count in given)
    if min(counts, default=0) < 1:
        raise ProgramError(f"an mbarrier needs at least one arrival in each phase, got {arrive_count!r}")
    launch.has_roles = True
    return _Mbarrier(Barriers(arrays.on_chip("arrivals", len(counts), "int32", "local").buffer, counts))


def _signal(mbarrier: Any, what: str, *operands: Expr, **attrs: Any) -> None:
    now = tracer.in_kernel(what)
    if not isinstance(mbarrier, _Mbarrier):
        raise DTypeError(f"{what} needs a T.alloc_barrier, got {mbarrier!r}")
    if now.in_parallel:
        raise ProgramError(f"{what} is inside T.Parallel, whose iterations belong to no one thread")
    position = values.to_index(0 if mbarrier.position is None else mbarrier.position)
    attrs["mbarriers"] = mbarrier.barriers
    signal = Call("barrier", (position, *operands), attrs, span=now.span())
    now.emit(*_for_each_group_of_warps(signal, tracer.open_launch(what).thread))


def _for_each_group_of_warps(signal: Call, thread: Var) -> Block:
    """Where warps pick different mbarriers, as in `full[thread // 128]`, each group becomes a role."""
    position, lane = signal.scalar(0), arith.counter("lane", WARP)
    if thread not in position.vars:
        return (signal,)
    warps: defaultdict[Expr, list[int]] = defaultdict(list)
    for warp in range(thread.hi // WARP + 1):
        warps[walk.substitute(position, {thread: arith.add(lane, warp * WARP)})].append(warp)
    if any(lane in own.vars for own in warps):
        return (signal,)
    return tuple(
        If(
            build.any_of(build.compare("eq", arith.floordiv(thread, WARP), warp) for warp in members),
            (replace(signal, args=(own, *signal.args[1:])),),
            span=signal.span,
        )
        for own, members in warps.items()
    )


def mbarrier_arrive(mbarrier: Any, cta_id: Integer | None = None) -> None:
    """Each thread that gets here arrives at the barrier: its own block's, or that of the rank `cta_id`."""
    what = "T.mbarrier_arrive"
    if cta_id is None:
        _signal(mbarrier, what)
    else:
        _signal(mbarrier, what, clusters.checked_rank(cta_id, what), cluster="signal")


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Integer) -> None:
    """`T.mbarrier_arrive`. The bytes need no counting, since every copy is finished at once."""
    _signal(mbarrier, "T.mbarrier_arrive_expect_tx")


def mbarrier_wait_parity(mbarrier: Any, parity: Integer) -> None:
    """Wait until the phase of that parity has ended. On a new barrier, parity 1 passes."""
    _signal(mbarrier, "T.mbarrier_wait_parity", arith.floormod(values.to_index(parity, "a parity"), 2))


@contextlib.contextmanager
def ws(*groups: int) -> Iterator[None]:
    """Limit the body to these groups of 128 threads, which run beside the others."""
    now, launch = tracer.current("T.ws"), tracer.open_launch("T.ws")
    threads = launch.thread.hi + 1
    if not groups or not all(0 <= group * _WARPGROUP < threads for group in groups):
        raise ProgramError(f"T.ws got the groups {groups}, but the block has {threads} threads")
    own = arith.floordiv(launch.thread, _WARPGROUP)
    launch.has_roles, scope = True, now.open("branch")
    yield
    now.emit(
        If(
            build.any_of(build.compare("eq", own, group) for group in groups),
            now.close(scope),
            span=scope.span,
        )
    )


def shuffle_elect(thread_extent: int) -> Value:
    """True on the first of every `thread_extent` threads; for 0, on the first of the block."""
    thread = Value(scalars.of_index(tracer.open_launch("T.shuffle_elect").thread))
    return (thread % thread_extent if thread_extent else thread) == 0


def tma_copy(
    src: Tile,
    dst: Tile,
    *,
    barrier: Any = None,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """`T.copy`, for a program that arrives at `barrier` and waits for it by itself.

    With `leader_scope_threads`, each group of that many threads may name a tile of its own.
    """
    if leader_scope_threads is None or cluster_mask:
        copy_cluster(src, dst, cluster_mask=cluster_mask, annotations=annotations)
        return
    now, (source, target) = tracer.in_kernel("T.tma_copy"), boxes.pair(src, dst, "T.tma_copy")
    is_leader, scope = values.to_condition(shuffle_elect(leader_scope_threads)), now.open("branch")
    copies.move(source, target, per_thread=True)
    now.emit(If(is_leader, now.close(scope), span=scope.span))


def copy_cluster(
    src: Tile,
    dst: Tile,
    *,
    dst_block: Integer | None = None,
    cluster_mask: int | None = None,
    remote_barrier: Any = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    annotations: Mapping[str, Any] | None = None,
    loop_layout: Any = None,
) -> None:
    """`T.copy` to the blocks of `cluster_mask`, or to `dst_block`, whose `remote_barrier` gets an arrival."""
    if cluster_mask and (dst_block is not None or remote_barrier is not None):
        raise ProgramError("T.copy_cluster takes cluster_mask, or dst_block and remote_barrier, but not both")
    if cluster_mask:
        clusters.multicast(src, dst, cluster_mask)
    elif dst_block is None:
        copies.copy(src, dst, annotations=annotations)
    else:
        rank = clusters.checked_rank(dst_block, "T.copy_cluster")
        clusters.send(src, dst, rank)
        if remote_barrier is not None:
            _signal(remote_barrier, "T.copy_cluster", rank, cluster="signal", threads=1)


def wgmma_gemm(A: Tile, B: Tile, C: Array, *args: Any, **named: Any) -> None:
    """`T.gemm`, for a program that waits for it by itself."""
    products.gemm(A, B, C, *args, **named)
