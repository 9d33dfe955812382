"""Thread-block clusters, as programs write them. `cluster_folding` then takes them out of the kernel."""

from __future__ import annotations

from zellige.errors import ProgramError
from zellige.ir import Call, Expr, If, arith, build, walk
from zellige.language import boxes, copies, launch, scalars, tracer, values
from zellige.language.arrays import Tile
from zellige.language.values import Integer, Value
from zellige.passes import cluster_folding


def block_rank_in_cluster() -> Value:
    """This block's number within its cluster, with x counting fastest."""
    return Value(scalars.of_index(tracer.open_launch("T.block_rank_in_cluster").cluster.rank))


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


def _mark(kind: cluster_folding.Mark, what: str, *operands: Expr) -> None:
    now = tracer.in_kernel(what)
    if now.in_parallel:
        raise ProgramError(f"{what} is inside T.Parallel, whose iterations belong to no one thread")
    now.emit(Call("barrier", operands, {"cluster": kind}, span=now.span()))


def cluster_arrive() -> None:
    """The first half of `T.cluster_sync`."""
    _mark("arrive", "T.cluster_arrive")


def cluster_wait() -> None:
    """Wait until every thread of the cluster has passed its `T.cluster_arrive`."""
    _mark("wait", "T.cluster_wait")


def cluster_sync() -> None:
    """Wait for every thread of the cluster, and see what they have written."""
    _mark("arrive", "T.cluster_sync")
    _mark("wait", "T.cluster_sync")


def checked_rank(rank: Integer, what: str) -> Expr:
    """The rank of a block of this cluster. One that may be outside it is tested at run time."""
    now, size = tracer.current(what), tracer.open_launch(what).cluster.size
    number = values.to_index(values.pin(rank, "rank"), "a block's rank")
    message = f"{what} names a block outside its cluster of {size}"
    if number.hi < 0 or number.lo >= size:
        raise ProgramError(f"{message}: {number}", hint="check cluster_dims of T.ClusterKernel")
    if number.lo < 0 or number.hi >= size:
        is_inside = build.all_of((build.compare("le", 0, number), build.compare("lt", number, size)))
        now.emit(Call("assert", (is_inside,), {"message": message}, span=now.span()))
    return number


def _pair(src: Tile, dst: Tile, scope: str, what: str) -> tuple[boxes.Box, boxes.Box]:
    source, target = boxes.pair(src, dst, what)
    if (source.buffer.scope, target.buffer.scope) != (scope, "shared"):
        raise ProgramError(
            f"{what} goes from {scope} to shared memory, not from {source.buffer.scope} "
            f"to {target.buffer.scope}",
            hint="use T.copy",
        )
    return source, target


def multicast(src: Tile, dst: Tile, mask: int) -> None:
    """The blocks in `mask` get the tile that the first of them names. Each reads it for itself."""
    what = "a copy with cluster_mask"
    cluster, bits = tracer.open_launch(what).cluster, values.to_constant(mask, "cluster_mask")
    if not 0 < bits < 1 << cluster.size:
        raise ProgramError(f"cluster_mask={bits:#b} does not pick blocks of a cluster of {cluster.size}")
    source, target = _pair(src, dst, "global", what)
    members = [rank for rank in range(cluster.size) if bits >> rank & 1]
    firsts = tuple(map(walk.substitution(cluster.peer(members[0])), source.starts))
    _mark("multicast", what, *firsts, *source.extents, *target.starts)
    if len(members) < cluster.size:
        is_member = build.any_of(build.compare("eq", cluster.rank, rank) for rank in members)
        firsts = tuple(build.select(is_member, *pair) for pair in zip(firsts, source.starts, strict=True))
    copies.move(source._replace(starts=firsts), target)


def _store_each(source: boxes.Box, target: boxes.Box) -> None:
    """Not a tile copy, whose sides must be different buffers: a block may send to itself."""

    def emit(alone: bool) -> None:
        original = copies.apart_from(target, source, alone)
        boxes.for_each(source.tile_shape, lambda at: target.store(at, original.load(at)), alone)

    boxes.operate("T.copy_cluster", target, [source], emit)


def send(src: Tile, dst: Tile, rank: Expr) -> None:
    """Copy from this block's shared memory into that of the block with `rank`."""
    what = "a copy with dst_block"
    now, cluster = tracer.current(what), tracer.open_launch(what).cluster
    source, target = _pair(src, dst, "shared", what)
    _mark("send", what)
    for number in range(max(rank.lo, 0), min(rank.hi + 1, cluster.size)):
        scope = now.open("branch")
        _store_each(
            source, target._replace(array=type(target.array)(cluster.buffer_of_rank(target.buffer, number)))
        )
        now.emit(If(build.compare("eq", rank, arith.lift(number)), now.close(scope), span=scope.span))
