"""`T.Kernel`, and the indices of clusters, blocks and threads."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from zellige import ir
from zellige.errors import ProgramError
from zellige.ir import Expr, arith, build
from zellige.ir.synchronisation import Cluster
from zellige.language import loops, tracer, values
from zellige.language.tracer import Launch
from zellige.language.values import Integer, Value
from zellige.passes.settling import SETTLING, Draft

_DEFAULT_THREADS = 128
_MOST_THREADS = 1024
_MOST_BLOCKS_IN_A_CLUSTER = 16


class Kernel:
    """`with T.Kernel(*grid, threads=128) as indices:` launches its body on a grid of blocks.

    The grid has one to three extents. `threads` is a count, or a tuple of up to three.
    `cluster_dims` groups neighbouring blocks into clusters. `is_cpu` makes the default thread count 1,
    as in TileLang's programs for processors.
    """

    def __init__(
        self,
        *grid: Integer,
        threads: int | Sequence[int] | None = None,
        prelude: str | None = None,
        cluster_dims: int | Sequence[int] | None = None,
        is_cpu: bool = False,
    ) -> None:
        self._grid, self._prelude, self._cluster_dims = grid, prelude, cluster_dims
        self._threads = 1 if is_cpu and threads is None else threads

    def bound_to_one_index(self) -> None:
        """Read `T.Kernel(blocks, threads) as bx` as its author meant it."""
        if len(self._grid) == 2 and self._threads is None:
            tracer.warn(
                "T.Kernel(a, b) with a single index is read as a blocks of b threads; write threads=b, "
                "or unpack two indices for a 2-D grid"
            )
            self._threads = values.to_constant(self._grid[1], "the thread count")
            self._grid = self._grid[:1]

    def __iter__(self) -> NoReturn:
        raise ProgramError("T.Kernel is no loop", hint="write `with T.Kernel(...) as block:`")

    def __enter__(self) -> Any:
        now = self._tracer = tracer.current("T.Kernel")
        if now.eager is not None:
            now.eager.end_survey()
        if now.launch is not None:
            raise ProgramError("T.Kernel is inside another T.Kernel")
        if len(self._grid) > 3:
            raise ProgramError(f"a grid has one to three extents, got {len(self._grid)}")
        grid = tuple(values.to_index(extent, "a grid extent") for extent in self._grid or (1,))
        for extent in grid:
            if extent.hi < 0 or extent.buffers:
                problem = "is negative" if extent.hi < 0 else "reads a tensor, which the host cannot do"
                raise ProgramError(f"the grid extent {extent} {problem}")
        extents = _thread_extents(self._threads)
        blocks = tuple(loops.counter(f"b{axis}", extent) for axis, extent in zip("xyz", grid, strict=False))
        cluster = Cluster(blocks, _cluster_extents(self._cluster_dims, grid))
        thread = arith.counter("thread", math.prod(extents))
        now.launch = Launch(blocks, grid, thread, extents, cluster, allocated=now.allocated)
        now.launch.sources += [self._prelude] if self._prelude else []
        self._scope = now.open("kernel")
        now.emit(*(stmt for scope, stmt in now.assumed if scope.is_open))
        indices = get_block_bindings()
        return indices if len(indices) > 1 else indices[0]

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is not None:
            return
        now, launch = self._tracer, self._tracer.launch
        assert launch is not None
        name = f"{now.name}_{now.kernel_count}" if now.kernel_count else now.name
        shape = launch.blocks, launch.grid, launch.thread, math.prod(launch.thread_extents)
        cluster = launch.cluster.dims if launch.cluster.size > 1 else ()
        traced = ir.Kernel(name, *shape, now.close(self._scope), launch.hints, cluster, span=self._scope.span)
        settled = SETTLING.run(Draft(traced, launch))
        now.launch, now.kernel_count = None, now.kernel_count + 1
        now.emit(*settled.host_checks, settled.kernel)


def _cluster_extents(cluster_dims: Any, grid: tuple[Expr, ...]) -> tuple[int, ...]:
    """A cluster's extent on each axis of the grid, which must hold whole clusters."""
    given = cluster_dims if isinstance(cluster_dims, Sequence) else (cluster_dims,)
    dims = tuple(values.to_constant(extent, "cluster_dims") for extent in given if cluster_dims is not None)
    if len(dims) > 3 or min(dims, default=1) < 1 or math.prod(dims) > _MOST_BLOCKS_IN_A_CLUSTER:
        limits = f"a cluster has from 1 to {_MOST_BLOCKS_IN_A_CLUSTER} blocks, on 1-3 axes"
        raise ProgramError(f"cluster_dims={cluster_dims!r} is impossible: {limits}")
    for extent, dim in zip((*grid, arith.ONE, arith.ONE), dims, strict=False):
        is_whole = build.compare("eq", arith.floormod(extent, dim), 0)
        message = f"the grid extent {extent} is no multiple of its cluster's, {dim}"
        if is_whole == build.FALSE:
            raise ProgramError(message, hint="round the grid up; writes outside a tensor are dropped")
        tracer.current().emit_check(is_whole, message)
    return (*dims, 1, 1, 1)[: len(grid)]


def _thread_extents(threads: Any) -> tuple[int, ...]:
    given = threads if isinstance(threads, Sequence) else (_DEFAULT_THREADS if threads is None else threads,)
    extents = tuple(values.to_constant(extent, "the thread count") for extent in given)
    if not 1 <= len(extents) <= 3 or min(extents) < 1 or math.prod(extents) > _MOST_THREADS:
        limits = f"a block has from 1 to {_MOST_THREADS} threads, on 1-3 axes"
        raise ProgramError(f"threads={threads!r} is impossible: {limits}")
    return (*extents, 1, 1)[:3]


def get_thread_bindings() -> tuple[Value, ...]:
    """This thread's x, y and z within its block."""
    launch = tracer.open_launch("a thread index")
    return tuple(map(values.counting, arith.unravel(launch.thread, launch.thread_extents[::-1])))[::-1]


def get_block_bindings() -> tuple[Value, ...]:
    """This block's position in the grid."""
    return tuple(map(values.counting, tracer.open_launch("a block index").blocks))


def get_thread_extents() -> tuple[int, ...]:
    """The number of threads along x, y and z."""
    return tracer.open_launch("a thread count").thread_extents


def get_block_extents() -> tuple[Integer, ...]:
    """The extents of the grid."""
    return tuple(map(values.from_index, tracer.open_launch("a grid extent").grid))


def block_rank_in_cluster() -> Value:
    """This block's number within its cluster, with x counting fastest."""
    return values.counting(tracer.open_launch("T.block_rank_in_cluster").cluster.rank)


def get_cluster_dims() -> tuple[int, ...]:
    """The number of blocks in a cluster along x, y and z."""
    return (*tracer.open_launch("T.get_cluster_dims").cluster.dims, 1, 1)[:3]


def get_cluster_size() -> int:
    """The number of blocks in a cluster."""
    return tracer.open_launch("T.get_cluster_size").cluster.size


def get_cluster_ids() -> tuple[Integer, ...]:
    """The position of this block's cluster in the grid."""
    return tuple(map(operator.floordiv, get_block_bindings(), get_cluster_dims()))


def get_cluster_extents() -> tuple[Integer, ...]:
    """The number of clusters along x, y and z."""
    return tuple(map(operator.floordiv, (*get_block_extents(), 1, 1), get_cluster_dims()))


def _on_one_axis(on_all: Callable[[], Sequence[Any]], doc: str, beyond: int = 0) -> Callable[..., Any]:
    """The singular of `on_all`. It gives `beyond` for an axis that the grid does not have."""

    def function(dim: int = 0) -> Integer:
        if dim not in (0, 1, 2):
            raise ProgramError(f"dim must be 0, 1 or 2, got {dim!r}")
        return (*on_all(), beyond, beyond)[dim]

    return values.named(on_all.__name__.removesuffix("s"), doc, function)


get_thread_binding = _on_one_axis(get_thread_bindings, "This thread's index within its block, along `dim`.")
get_block_binding = _on_one_axis(get_block_bindings, "This block's index along one axis of the grid.")
get_cluster_id = _on_one_axis(get_cluster_ids, "This cluster's index along one axis of the grid.")
get_thread_extent = _on_one_axis(get_thread_extents, "The number of threads along one axis.")
get_block_extent = _on_one_axis(get_block_extents, "The number of blocks along one axis of the grid.", 1)
get_cluster_extent = _on_one_axis(get_cluster_extents, "The number of clusters along one axis of the grid.")
