"""Thread-block clusters, and the copies that go between blocks or signal an mbarrier."""

from __future__ import annotations

from collections.abc import Sequence

from zellige.errors import ProgramError
from zellige.ir import Block, Call, Expr, Region, Stmt, Store, arith, build, walk
from zellige.language import boxes, copies, launch, tracer, values
from zellige.language.arrays import Tile
from zellige.language.values import Integer, Value


def block_rank_in_cluster() -> Value:
    """This block's number within its cluster, with x counting fastest."""
    return values.counting(tracer.open_launch("T.block_rank_in_cluster").cluster.rank)


def get_cluster_dims() -> tuple[int, ...]:
    """The number of blocks in a cluster along x, y and z."""
    return (*tracer.open_launch("T.get_cluster_dims").cluster.dims, 1, 1)[:3]


def get_cluster_size() -> int:
    """The number of blocks in a cluster."""
    return tracer.open_launch("T.get_cluster_size").cluster.size


def get_cluster_id(dim: int = 0) -> Integer:
    """The index of this block's cluster along one axis of the grid."""
    return launch.get_block_binding(dim) // get_cluster_dims()[dim]


def get_cluster_ids() -> tuple[Integer, ...]:
    """The position of this block's cluster in the grid."""
    return tuple(map(get_cluster_id, range(len(launch.get_block_bindings()))))


def get_cluster_extent(dim: int = 0) -> Integer:
    """The number of clusters along one axis of the grid."""
    return launch.get_block_extent(dim) // get_cluster_dims()[dim]


def get_cluster_extents() -> tuple[Integer, ...]:
    """The number of clusters along x, y and z."""
    return tuple(map(get_cluster_extent, range(3)))


def cluster_arrive() -> None:
    """The first half of `T.cluster_sync`."""
    tracer.on_threads("T.cluster_arrive").emit_call("cluster_arrive")


def cluster_wait() -> None:
    """Wait until every thread of the cluster has passed its `T.cluster_arrive`."""
    tracer.on_threads("T.cluster_wait").emit_call("cluster_wait")


def cluster_sync() -> None:
    """Wait for every thread of the cluster, and see what they have written."""
    tracer.on_threads("T.cluster_sync").emit_call("cluster_arrive")
    cluster_wait()


def checked_rank(rank: Integer, what: str) -> Expr:
    """The rank of a block of this cluster. One that may be outside it is tested at run time."""
    now, size = tracer.current(what), tracer.open_launch(what).cluster.size
    number = values.to_index(values.pin(rank, "rank"), "a block's rank")
    message = f"{what} names a block outside its cluster of {size}"
    if number.hi < 0 or number.lo >= size:
        raise ProgramError(f"{message}: {number}", hint="check cluster_dims of T.ClusterKernel")
    is_inside = build.all_of((build.compare("le", 0, number), build.compare("lt", number, size)))
    now.emit_check(is_inside, message)
    return number


def _pair(src: Tile, dst: Tile, scope: str, what: str) -> tuple[boxes.Box, boxes.Box]:
    tracer.on_threads(what)
    source, target = boxes.pair(src, dst, what)
    copies.require_into_shared(source, target, scope, what)
    return source, target


def load(src: Tile, dst: Tile, mbarrier: Region | None, mask: int | None) -> None:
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
        load_by_elements(source._replace(starts=starts), target, mbarrier, alone)

    if all(extent.hi > 0 for extent in source.extents):
        boxes.operate("T.copy", target, [source], emit)


def load_by_elements(source: boxes.Box, target: boxes.Box, mbarrier: Region | None, alone: bool) -> None:
    now = tracer.current()
    copies.move(source, target, per_thread=alone)
    if mbarrier and not now.in_parallel:
        size_bytes = arith.floordiv(arith.product([*target.tile_shape, target.buffer.dtype.bits]), 8)
        now.emit_call("deliver_bytes", mbarrier, size_bytes, once=not alone)


def send(src: Tile, dst: Tile, rank: Expr) -> None:
    """Copy from this block's shared memory into that of the block with `rank`, which may be itself."""
    now, (source, target) = tracer.current(), _pair(src, dst, "shared", "a copy with dst_block")

    def as_remote(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Store):
            return None
        element = build.region(stmt.buffer, stmt.indices)
        return (Call("remote_store", (element, stmt.value, rank), span=stmt.span),)

    def store(at: Sequence[Expr]) -> Stmt:
        return walk.rewrite_statements((target.store(at, source.load(at)),), as_remote)[0]

    def emit(alone: bool) -> None:
        if not alone and copies.are_plain(source, target):
            now.emit_call("remote_copy", *(box.region("T.copy_cluster") for box in (target, source)), rank)
        else:
            boxes.for_each(source.tile_shape, store, alone)

    boxes.operate("T.copy_cluster", target, [source, rank], emit)
