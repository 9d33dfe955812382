"""The part of tile IR that only some hardware runs natively, by the feature that a backend must claim.

`passes.legalise` emulates the rest, so a backend never meets an operation whose feature it lacks.
"""

import math

from zellige import dtypes
from zellige.errors import Span
from zellige.ir import Buffer, Call, Expr, If, Kernel, Role, Var, arith, build, walk
from zellige.ir.ops import CALLS, CallSpec

METADATA_BITS = 4
"""For each group of a sparse matrix: two fields of two bits, the positions of the quarters that are kept."""
TENSOR_CORE_FAMILIES = (
    *(("float16",), ("bfloat16",), ("tfloat32",)),
    *(("float8_e4m3fn", "float8_e5m2"), ("int8", "uint8")),
)
"""Tensor cores multiply two dtypes of one family."""


def sparse_group(dtype: dtypes.DType) -> int:
    """The length of the groups along K, of which a sparse matrix keeps half."""
    return 2 if dtype.bits == 32 else 4


class Mbarriers(Buffer):
    """An array of mbarriers, which are ready when the kernel starts. An operand is a region of one.

    A phase of mbarrier `n` ends once `counts[n]` arrivals and all expected bytes have come. What came
    before an arrival is visible after the wait for its phase.
    """

    __slots__ = ("counts",)

    def __init__(self, name: str, counts: tuple[int, ...], span: Span | None = None) -> None:
        super().__init__(name, dtypes.int64, (arith.lift(len(counts)),), (arith.ONE,), "shared", span=span)
        self.counts = counts

    def twin(self, name: str, base: Buffer | None) -> Buffer:
        return Mbarriers(name, self.counts, self.span)


class Cluster:
    """The extents of a cluster, one for each of a kernel's block indices. Ranks count along x first."""

    def __init__(self, blocks: tuple[Var, ...], dims: tuple[int, ...]) -> None:
        self.blocks, self.dims, self.size = blocks, dims or (1,) * len(blocks), math.prod(dims)
        offsets = tuple(map(arith.floormod, blocks, self.dims))
        self.rank = arith.combine((offset, math.prod(dims[:axis])) for axis, offset in enumerate(offsets))

    def block_at(self, cluster: tuple[Expr, ...], rank: Expr) -> dict[Var, Expr]:
        """The indices of the block with `rank`, in the cluster with the given indices."""
        offsets = arith.unravel(rank, self.dims[::-1])[::-1]
        places = map(arith.add, map(arith.mul, cluster, self.dims), offsets)
        return dict(zip(self.blocks, places, strict=True))

    def peer(self, rank: int) -> dict[Var, Expr]:
        return self.block_at(tuple(map(arith.floordiv, self.blocks, self.dims)), arith.lift(rank))

    def multicast_source(self, starts: tuple[Expr, ...], mask: int) -> tuple[tuple[Expr, ...], ...]:
        """Where the first block of `mask` says that a tile starts, and where this block gets it from."""
        members = [rank for rank in range(self.size) if mask >> rank & 1]
        firsts = tuple(map(walk.substitution(self.peer(members[0])), starts))
        if len(members) == self.size:
            return firsts, firsts
        is_member = build.any_of(build.compare("eq", self.rank, rank) for rank in members)
        return firsts, tuple(build.select(is_member, *pair) for pair in zip(firsts, starts, strict=True))


class Cooperative(If):
    """On the host: `then` is a kernel with grid barriers, and `otherwise` has launches that do the same.

    Those run in its place if it cannot be launched, as when the device does not hold all its blocks at once.
    """


def _on_mbarrier(meaning: str, blocks: bool = False) -> CallSpec:
    meaning = meaning.replace("(mbarrier", "(inout mbarrier")
    return CallSpec("thread", meaning, has_effect=True, blocks=blocks, orders="phase")


_ROLES = {
    "arrive": _on_mbarrier(
        "(mbarrier, rank?): one arrival for each thread, or attrs['arrivals'] for them all."
    ),
    "await_phase": _on_mbarrier("(mbarrier, parity): waits for the end of the phase of that parity.", True),
    "named_arrive": CallSpec(
        "thread",
        "(): counts as one of attrs['count'] threads at the named barrier attrs['id'], and goes on.",
        has_effect=True,
        orders="named",
    ),
}
_SCHEDULING = {
    "expect_bytes": _on_mbarrier("(mbarrier, bytes): for each thread, the phase awaits that many more."),
    "lagging_copy": CallSpec(
        "thread", "(): the next loop's stores are needed only after an async_wait or an expect_copies."
    ),
    "expect_copies": _on_mbarrier("(mbarrier): the phase also awaits this thread's asynchronous copies."),
    "deliver_bytes": _on_mbarrier(
        "(mbarrier, bytes): counts those of a copy that was made element by element: for each thread, or "
        "for them all if attrs['once']."
    ),
    "bulk_copy": CallSpec(
        "tile",
        "(out dst, in src, inout mbarrier): starts a copy from global to shared memory, which delivers its "
        "bytes there.",
        proxy="async",
        completed_by="await_phase",
    ),
    "async_gemm": CallSpec(
        "tile",
        "(inout c, in a, in b, clear): starts a gemm, with its attrs['transpose_a'], attrs['transpose_b'] "
        "and attrs['policy'].",
        completed_by="await_gemms",
    ),
    "commit_gemms": CallSpec("thread", "(): adds an empty group to those that await_gemms counts."),
    "await_gemms": CallSpec("thread", "(pending): waits until at most that many groups are unfinished."),
    "set_registers": CallSpec(
        "thread", "(count, grows): the role gives up or takes registers, to have that many.", is_hint=True
    ),
}
_CLUSTERS = {
    "cluster_arrive": CallSpec("block", "(): arrives at the cluster's barrier.", orders="cluster"),
    "cluster_wait": CallSpec(
        "block", "(): waits until all the cluster's threads have arrived.", blocks=True, orders="cluster"
    ),
    "cluster_uniform": CallSpec("thread", "(*values): every block gets here alike, with these values."),
    "multicast": CallSpec(
        "tile",
        "(out dst, in src, inout mbarrier?): as copy or bulk_copy, but the blocks whose ranks are bits of "
        "attrs['mask'] get the tile that the first of them names. Every block must get here alike.",
    ),
    "remote_arrive": _on_mbarrier("(mbarrier, rank): as arrive with attrs['arrivals'], in that block."),
    "remote_copy": CallSpec(
        "tile", "(out dst, in src, rank): copies from this block's shared memory to that block's."
    ),
    "remote_store": CallSpec(
        "thread",
        "(out element, in value, rank): stores in that block. Both may be aligned runs in shared memory.",
    ),
}
MOST_SCANNED_TILES = 16
_SCAN = CallSpec(
    "tile",
    "(out dst, in src, out *dsts, in *srcs), with equal tile shapes: folds along the axis attrs['axis'] of "
    "that shape, up to and with each element, from the end if attrs['reverse'], in any grouping. The "
    "expressions attrs['results'] join the variables attrs['operands']: each tile's earlier element, then "
    "its later.",
)
_SORT = CallSpec(
    "tile",
    "(out dst, in src, out *dsts, in *srcs), whole buffers of unsigned words: as many of the last axis's "
    "greatest as dst holds, greatest first. Further words go with the first, and decide between its equals.",
)
_SPARSE_GEMM = CallSpec(
    "tile",
    "(inout c, in a, in b, clear, in e): a gemm with attrs['transpose_a'], attrs['transpose_b'] and "
    "attrs['policy'], whose a keeps half of each row. The integers e, stored by attrs['transpose_e'], say "
    "which half.",
)
_WARP_MATRICES = {
    "load_matrices": CallSpec(
        "warp",
        "(out registers, in row): PTX's ldmatrix into 1, 2 or 4 registers of a local buffer, with "
        "attrs['transpose']. row is the element of a shared buffer at which this lane's row starts.",
    ),
    "warp_gemm": CallSpec(
        "warp",
        "(inout c, in a, in b): c += a @ b, on runs of local buffers. Each holds one operand of PTX's "
        "mma.m16n8kK after another, where K is attrs['depth'], and c has one for each of a's and b's, "
        "row-major. float32 factors are cut to tfloat32.",
    ),
}
_GRID_BARRIER = CallSpec("block", "(): waits for every block of the grid.", blocks=True, orders="grid")

FEATURES = {
    "roles": _ROLES,
    "scheduling": _SCHEDULING,
    "clusters": _CLUSTERS,
    "grid_barrier": {"grid_barrier": _GRID_BARRIER},
    "scan": {"scan": _SCAN, "sort": _SORT},
    "sparse_gemm": {"sparse_gemm": _SPARSE_GEMM},
    "warp_matrices": _WARP_MATRICES,
}
CALLS.update(entry for calls in FEATURES.values() for entry in calls.items())


def features_of(kernel: Kernel) -> frozenset[str]:
    """What a backend needs to run `kernel` as it stands."""
    everything = list(walk.statements(kernel.body))
    ops = {stmt.op for stmt in everything if isinstance(stmt, Call)}
    found = [feature for feature, calls in FEATURES.items() if not ops.isdisjoint(calls)]
    has_roles = "remote_arrive" in ops or any(isinstance(stmt, Role) for stmt in everything)
    return frozenset(found + ["roles"] * has_roles + ["clusters"] * bool(kernel.cluster))
