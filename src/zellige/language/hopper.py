"""Warp specialisation that a program writes out: roles, mbarriers and asynchronous operations.

They are traced as they stand. `passes.legalise` emulates them for a backend that lacks them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from zellige.errors import DTypeError, ProgramError
from zellige.ir import Expr, Region, arith, build
from zellige.ir.synchronisation import Mbarriers
from zellige.language import arrays, boxes, clusters, copies, tracer, values
from zellige.language.arrays import Tile
from zellige.language.values import Integer, Value

_WARPGROUP = 128


class _Mbarrier:
    """The mbarriers of one `T.alloc_barrier`, or one of them."""

    def __init__(self, barriers: Mbarriers, position: Any = 0) -> None:
        self.barriers, self.position = barriers, position

    def __getitem__(self, position: Integer) -> _Mbarrier:
        position = arrays.slice_axis(position, self.barriers.size, "an array of mbarriers").start
        arrays.check_fits(self.barriers, (values.to_index(position),))
        return _Mbarrier(self.barriers, position)


def alloc_barrier(arrive_count: int | Sequence[int]) -> Any:
    """An mbarrier whose phases end after `arrive_count` arrivals, or an array of them for a list."""
    launch = tracer.open_launch("T.alloc_barrier")
    given = arrive_count if isinstance(arrive_count, Sequence) else (arrive_count,)
    counts = tuple(values.to_constant(count, "arrive_count") for count in given)
    if min(counts, default=0) < 1:
        raise ProgramError(f"an mbarrier needs at least one arrival in each phase, got {arrive_count!r}")
    launch.has_roles = True
    return _Mbarrier(Mbarriers("mbarriers", counts, tracer.current().span()))


def _operand(mbarrier: Any, what: str) -> Region:
    if not isinstance(mbarrier, _Mbarrier):
        raise DTypeError(f"{what} needs a T.alloc_barrier, got {mbarrier!r}")
    return build.region(mbarrier.barriers, (values.to_index(mbarrier.position),))


def _signal(op: str, mbarrier: Any, what: str, *operands: Expr, **attrs: Any) -> None:
    barrier = _operand(mbarrier, what)
    tracer.on_threads(what).emit_call(op, barrier, *operands, **attrs)


def mbarrier_arrive(mbarrier: Any, cta_id: Integer | None = None) -> None:
    """Each thread that gets here arrives at the barrier: its own block's, or that of the rank `cta_id`."""
    what = "T.mbarrier_arrive"
    if cta_id is None:
        _signal("arrive", mbarrier, what)
    else:
        _signal("remote_arrive", mbarrier, what, clusters.checked_rank(cta_id, what))


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Integer) -> None:
    """`T.mbarrier_arrive`, after which the phase also waits for copies to deliver `tx` bytes."""
    what = "T.mbarrier_arrive_expect_tx"
    _signal("expect_bytes", mbarrier, what, values.to_index(tx, "a count of bytes"))
    _signal("arrive", mbarrier, what)


def cp_async_barrier_noinc(mbarrier: Any, cta_id: Integer | None = None) -> None:
    """`T.mbarrier_arrive`, after which the phase also waits for this thread's `T.ptx_cp_async`s."""
    if cta_id is None:
        _signal("expect_copies", mbarrier, "T.cp_async_barrier_noinc")
    mbarrier_arrive(mbarrier, cta_id)


def mbarrier_wait_parity(mbarrier: Any, parity: Integer) -> None:
    """Wait until the phase of that parity has ended. On a new barrier, parity 1 passes."""
    phase = arith.floormod(values.to_index(parity, "a parity"), 2)
    _signal("await_phase", mbarrier, "T.mbarrier_wait_parity", phase)


def _for_hardware(op: str, operands: Callable[..., Sequence[Any]]) -> Callable[..., None]:
    def record(*args: Any, **named: Any) -> None:
        """Matters only where roles, copies and products really run side by side."""
        now = tracer.active.get()
        if now is not None and now.launch is not None and not now.in_parallel:
            given = operands(*args, **named)
            now.emit_hint(op, *(x if isinstance(x, Region) else values.to_index(x) for x in given))

    return record


mbarrier_expect_tx = _for_hardware(
    "expect_bytes", lambda mbarrier, tx: (_operand(mbarrier, "T.mbarrier_expect_tx"), tx)
)
wait_wgmma = _for_hardware("await_gemms", lambda id=0: (id,))
warpgroup_wait = _for_hardware("await_gemms", lambda num_mma=0: (num_mma,))
warpgroup_commit_batch = _for_hardware("commit_gemms", lambda: ())
set_max_nreg = _for_hardware("set_registers", lambda reg_count, is_inc=1: (reg_count, int(is_inc)))
inc_max_nreg = _for_hardware("set_registers", lambda reg_count: (reg_count, 1))
dec_max_nreg = _for_hardware("set_registers", lambda reg_count: (reg_count, 0))


@contextlib.contextmanager
def ws(*groups: int) -> Iterator[None]:
    """Limit the body to these groups of 128 threads, which run beside the others."""
    now, launch = tracer.current("T.ws"), tracer.open_launch("T.ws")
    threads = launch.thread.hi + 1
    if not groups or not all(0 <= group * _WARPGROUP < threads for group in groups):
        raise ProgramError(f"T.ws got the groups {groups}, but the block has {threads} threads")
    own = arith.floordiv(launch.thread, _WARPGROUP)
    launch.has_roles = True
    with now.only_if(build.any_of(build.compare("eq", own, group) for group in groups)):
        yield


def shuffle_elect(thread_extent: int) -> Value:
    """True on the first of every `thread_extent` threads; for 0, on the first of the block."""
    thread = values.counting(tracer.open_launch("T.shuffle_elect").thread)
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
    now = tracer.in_kernel("T.tma_copy")
    signalled = None if barrier is None else _operand(barrier, "T.tma_copy")
    if leader_scope_threads is not None and not cluster_mask:
        source, target = boxes.pair(src, dst, "T.tma_copy")
        with now.only_if(values.to_condition(shuffle_elect(leader_scope_threads))):
            clusters.load_by_elements(source, target, signalled, alone=True)
    elif cluster_mask or signalled:
        copies.check_annotations(annotations)
        clusters.load(src, dst, signalled, cluster_mask)
    else:
        copies.copy(src, dst, annotations=annotations)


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
        clusters.load(src, dst, None, cluster_mask)
    elif dst_block is None:
        copies.copy(src, dst, annotations=annotations)
    else:
        rank = clusters.checked_rank(dst_block, "T.copy_cluster")
        clusters.send(src, dst, rank)
        if remote_barrier is not None:
            _signal("remote_arrive", remote_barrier, "T.copy_cluster", rank, arrivals=1)
