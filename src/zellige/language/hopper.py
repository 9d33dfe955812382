"""Warp specialisation that a program writes out: roles, mbarriers, and the copies that signal them.

Some of those go between the blocks of a cluster. All are traced as they stand.
`passes.legalise` emulates them for a backend that lacks them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from zellige.errors import DTypeError, ProgramError
from zellige.ir import Block, Call, Expr, Region, Stmt, Store, arith, build, walk
from zellige.ir.synchronisation import Mbarriers
from zellige.language import arrays, boxes, copies, tracer, values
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
        _signal("remote_arrive", mbarrier, what, _checked_rank(cta_id, what))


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
            _load_by_elements(source, target, signalled, alone=True)
    elif cluster_mask or signalled:
        copies.check_annotations(annotations)
        _load(src, dst, signalled, cluster_mask)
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
        _load(src, dst, None, cluster_mask)
    elif dst_block is None:
        copies.copy(src, dst, annotations=annotations)
    else:
        rank = _checked_rank(dst_block, "T.copy_cluster")
        _send(src, dst, rank)
        if remote_barrier is not None:
            _signal("remote_arrive", remote_barrier, "T.copy_cluster", rank, arrivals=1)


def _checked_rank(rank: Integer, what: str) -> Expr:
    """The rank of a block of this cluster. One that may be outside it is tested at run time."""
    now, size = tracer.current(what), tracer.open_launch(what).cluster.size
    number = values.to_index(values.pin(rank, "rank"), "a block's rank")
    message = f"{what} names a block outside its cluster of {size}"
    if number.hi < 0 or number.lo >= size:
        raise ProgramError(f"{message}: {number}", hint="check cluster_dims of T.ClusterKernel")
    now.emit_check(build.all_of(build.in_range(number, size)), message)
    return number


def _pair(src: Tile, dst: Tile, scope: str, what: str) -> tuple[boxes.Box, boxes.Box]:
    tracer.on_threads(what)
    source, target = boxes.pair(src, dst, what)
    copies.require_into_shared(source, target, scope, what)
    return source, target


def _load(src: Tile, dst: Tile, mbarrier: Region | None, mask: int | None) -> None:
    """A copy that signals `mbarrier`. The blocks in `mask` get the tile that the first of them names."""
    what = "a copy with cluster_mask" if mask else "T.copy"
    now, state = tracer.current(what), tracer.open_launch(what)
    bits, size = values.to_constant(mask or 0, "cluster_mask"), state.cluster.size
    if mask and not 0 < bits < 1 << size:
        raise ProgramError(f"cluster_mask={bits:#b} does not pick blocks of a cluster of {size}")
    source, target = _pair(src, dst, "global", what) if mask else boxes.pair(src, dst, what)
    is_bulk = (source.buffer.scope, target.buffer.scope) == ("global", "shared")
    is_bulk &= not (mbarrier and state.thread in mbarrier.starts[0].vars)

    def emit(alone: bool) -> None:
        if is_bulk and not alone and copies.are_plain(source, target):
            operands = target.region(what), source.region(what), *([mbarrier] if mbarrier else [])
            op, attrs = ("multicast", {"mask": bits}) if mask else ("bulk_copy", {})
            now.emit_call(op, *operands, **attrs)
            return
        starts = source.starts
        if mask:
            firsts, starts = state.cluster.multicast_source(starts, bits)
            tracer.on_threads(what).emit_call("cluster_uniform", *firsts, *source.extents, *target.starts)
        _load_by_elements(source._replace(starts=starts), target, mbarrier, alone)

    if all(extent.hi > 0 for extent in source.extents):
        boxes.operate("T.copy", target, [source], emit)


def _load_by_elements(source: boxes.Box, target: boxes.Box, mbarrier: Region | None, alone: bool) -> None:
    now = tracer.current()
    copies.move(source, target, per_thread=alone)
    if mbarrier and not now.in_parallel:
        size_bytes = arith.floordiv(arith.product([*target.tile_shape, target.buffer.dtype.bits]), 8)
        now.emit_call("deliver_bytes", mbarrier, size_bytes, once=not alone)


def _send(src: Tile, dst: Tile, rank: Expr) -> None:
    """Copy from this block's shared memory into that of the block with `rank`, which may be itself."""
    now, (source, target) = tracer.current(), _pair(src, dst, "shared", "a copy with dst_block")

    def as_remote(local: Store) -> Block:
        element = build.region(local.buffer, local.indices)
        return (Call("remote_store", (element, local.value, rank), span=local.span),)

    def store(at: Sequence[Expr]) -> Stmt:
        return walk.rewrite_statements((target.store(at, source.load(at)),), walk.only(Store, as_remote))[0]

    def emit(alone: bool) -> None:
        if not alone and copies.are_plain(source, target):
            now.emit_call("remote_copy", *(box.region("T.copy_cluster") for box in (target, source)), rank)
        else:
            boxes.for_each(source.tile_shape, store, alone)

    boxes.operate("T.copy_cluster", target, [source, rank], emit)
