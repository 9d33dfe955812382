"""Blocks that are launched in clusters, and reach into each other's shared memory.

`in_hardware` comes before the passes. It turns a multicast into a copy that each block could make for itself,
with the mask as a hint, and an arrival at another block into one with a rank. `connect_blocks` comes after
them, and makes one load of those that TMA was given with that hint.

The hardware's clusters lie along x, whatever the program's shape: `simt.grid` numbers the blocks so.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.cuda.crews import joining
from zellige.cuda.target import PORTABLE_CLUSTER_SIZE
from zellige.ir import Block, Buffer, Call, Expr, If, Kernel, Stmt, Var, arith, build, sampling, walk
from zellige.ir.blocks import parallel, when
from zellige.ir.passes import Declined
from zellige.ir.stmt import For, While
from zellige.ir.synchronisation import Cluster, features_of
from zellige.ir.target import Target
from zellige.passes.cluster_folding import BetweenRanks
from zellige.passes.groups import mentions, private_state
from zellige.simt.addresses import VECTOR_BITS

_NOT_MULTICAST = (
    "loaded by each block: a multicast needs sm_90a, and a producer warp or a T.tma_copy with a barrier "
    "whose targets say when they are ready"
)
_ACROSS = {"across_blocks": True}
_MEETING = Call("cluster_arrive"), Call("cluster_wait")


def _require_support(kernel: Kernel, size: int, target: Target) -> None:
    body, thread = kernel.body, kernel.thread
    private, has_roles = private_state(body, thread), "roles" in features_of(kernel)
    if size > PORTABLE_CLUSTER_SIZE and "wide_clusters" not in target.features:
        raise Declined(f"a cluster of {target.arch} has at most {PORTABLE_CLUSTER_SIZE} blocks")
    if walk.calls(body, "grid_barrier") or walk.escaping_jumps(kernel):
        raise Declined("the kernel has T.sync_grid or T.thread_return")
    if len(walk.calls(body, "cluster_arrive")) != len(walk.calls(body, "cluster_wait")):
        raise Declined("its barrier's arrivals and waits do not pair up")
    for stmt, path in sampling.paths(body):
        if walk.is_call(stmt, "remote_copy", "remote_store") and stmt.region(0).dtype.bits < 8:
            raise Declined("it sends half-bytes", stmt.span)
        if walk.spec(stmt).orders == "cluster" or (isinstance(stmt, Call) and "arrivals" in stmt.attrs):
            tests = (step if isinstance(step, Expr) else step.extent for step in path)
            if mentions((t for t in tests if not has_roles or t.buffers or t.vars != {thread}), private):
                raise Declined("threads may get to its barrier or to a copy apart", stmt.span)


def _shareable(kernel: Kernel) -> list[Call]:
    """The multicasts whose targets can be known to be ready: by the program's own signals, or by a ring."""
    body, ranks = kernel.body, BetweenRanks(kernel)
    copies, written = walk.calls(body, "multicast"), [access.buffer.root for access in walk.writes(body)]
    if "roles" not in features_of(kernel):
        return [copy for copy in copies if written.count(copy.region(0).buffer.root) == 1]
    if all(call.attrs for call in walk.calls(body, "remote_arrive")):  # Those only announce a copy.
        loops = ((s,) for s in walk.statements((kernel,)) if isinstance(s, Kernel | For | While))
        unpaced = [c for loop in loops if not walk.calls(loop, "cluster_wait") for c in walk.statements(loop)]
        copies = [copy for copy in copies if copy not in unpaced]
    return [copy for copy in copies if copy.args[2:] and not ranks.varies(*copy.region(2).starts)]


def _without_roles(kernel: Kernel) -> Kernel:
    """Mbarriers that only announce copies need no crews, so the compiler's own pipelines can serve."""

    def rule(call: Call) -> Block | None:
        if call.op == "remote_arrive" and call.attrs:
            arrival = replace(call, op="mbarrier_arrive", attrs=_ACROSS)
            return Call("barrier", span=call.span), If(build.compare("eq", kernel.thread, 0), (arrival,))
        return (replace(call, op="mbarrier_wait", attrs=_ACROSS),) if call.op == "await_phase" else None

    plain = replace(kernel, body=walk.rewrite_statements(kernel.body, walk.only(Call, rule)))
    signals_loads = any(copy.args[2:] for copy in walk.calls(kernel.body, "multicast", "bulk_copy"))
    return kernel if signals_loads or "roles" in features_of(plain) or not kernel.cluster else plain


def in_hardware(kernel: Kernel, target: Target) -> Kernel:
    cluster = Cluster(kernel.blocks, kernel.cluster)
    _require_support(kernel, cluster.size, target)
    kernel = _without_roles(kernel)
    shareable, may_share = _shareable(kernel), cluster.size > 1 and "wide_clusters" in target.features

    def rule(call: Call) -> Block | None:
        if call.op == "multicast":
            (dst, _, *mbarrier), mask = call.args, call.attrs["mask"]
            src = replace(call.region(1), starts=cluster.multicast_source(call.region(1).starts, mask)[1])
            attrs = {"mask": mask * (may_share and call in shareable)}
            return (Call("bulk_copy" if mbarrier else "copy", (dst, src, *mbarrier), attrs, span=call.span),)
        if call.op == "remote_copy":
            return (_send(call),)
        if call.op == "remote_arrive":
            return (replace(call, op="arrive"),)
        return () if call.op == "cluster_uniform" else None

    return replace(kernel, body=walk.rewrite_statements(kernel.body, walk.only(Call, rule)))


def _send(copy: Call) -> Stmt:
    """Stores of up to 16 bytes. A bulk copy would never tell the sender that its source is free again."""
    dst, src, rank = copy.region(0), copy.region(1), copy.scalar(2)
    *rows, columns = dst.tile_shape or (1,)
    elems = VECTOR_BITS // dst.dtype.bits if src.dtype == dst.dtype else 1
    for box in (dst, src):
        steps = box.starts[-1], *box.buffer.strides[:-1], box.buffer.shape[-1], arith.lift(box.extents[-1])
        is_dense = box.steps[-1] == 1 and box.buffer.strides[-1] == arith.ONE
        elems = math.gcd(elems, *map(arith.known_factor, steps)) if is_dense else 1

    def store(at: tuple[Var, ...]) -> Stmt:
        first = (*at[:-1], arith.mul(at[-1], elems))[: len(dst.tile_shape)]
        to, run = (
            build.region(box.buffer, build.element_indices(box, first), (*[1] * (len(box.starts) - 1), elems))
            for box in (dst, src)
        )
        value = run if elems > 1 else build.cast(run.origin, dst.dtype)
        return Call("remote_store", (to, value, rank), span=copy.span)

    return parallel((*rows, columns // elems), store, copy.span)


def connect_blocks(s: Lowering) -> Block:
    size, body = math.prod(s.kernel.cluster), s.body
    rank = arith.floormod(s.blocks[0], size)
    multicasts = [load for load in walk.calls(body, "tma_load") if load.attrs.get("mask")]
    for copy in (c for c in walk.calls(s.kernel.body, "copy", "bulk_copy") if "mask" in c.attrs):
        is_multicast = any(load.span == copy.span for load in multicasts)
        how = "multicast" if is_multicast else _NOT_MULTICAST
        s.note(f"{copy.region(0).buffer.name} is {how}", copy.span)

    # A stage is empty for the block that fills it once its followers' consumers have released theirs too.
    followers = defaultdict[Buffer | None, defaultdict[int, int]](lambda: defaultdict(int))
    for load, ring in itertools.product(multicasts, s.roles.rings if s.roles else ()):
        if load.region(1).buffer.root is ring.full:
            mask = load.attrs["mask"]
            followers[ring.empty][mask & -mask] |= mask & mask - 1
    # Releasing to other blocks is slow, and an arrival that only hands back a stage can do without.
    sends, uses = walk.calls(s.kernel.body, "remote_store"), walk.root_uses(s.kernel.body)
    signals = [call for call in walk.calls(s.kernel.body, "arrive") if call.args[1:]]
    announcing = [call for call in signals if call.attrs]
    passes_more = len(sends) > len(announcing) or any(b.scope == "global" and uses[b] > 1 for b in s.written)
    with_data = {call.region(0).buffer for call in (signals if passes_more else announcing)}
    read_async = walk.roots(walk.reads(walk.calls(body, "wgmma", "tma_store")))
    must_fence = not walk.written_roots(sends).isdisjoint(read_async)

    def among(mask: int) -> Expr:
        return build.any_of(build.compare("eq", rank, each) for each in range(size) if mask >> each & 1)

    def rule(stmt: Call) -> Block | None:
        mbarrier = stmt.region(0).buffer.root if walk.spec(stmt).orders == "phase" else None
        leaders = followers[mbarrier].items()
        if stmt.op == "tma_load" and (mask := stmt.attrs.get("mask")):
            alone = replace(stmt, attrs={**stmt.attrs, "mask": 0})
            return *when(among(mask & -mask), (stmt,)), *when(among(~mask), (alone,))
        if stmt.op == "mbarrier_init":
            made: Stmt = stmt
            for leader, mask in leaders:
                wider = replace(stmt, attrs={"count": stmt.attrs["count"] * (1 + mask.bit_count())})
                made = If(among(leader), (wider,), (made,))
            return (made,)
        if stmt.op == "mbarrier_arrive" and len(stmt.args) == 1:
            far = [(mask, (*stmt.args, arith.lift(leader.bit_length() - 1))) for leader, mask in leaders]
            return stmt, *(x for mask, to in far for x in when(among(mask), [replace(stmt, args=to)]))
        is_signal = mbarrier in with_data and stmt.op in ("mbarrier_arrive", "mbarrier_wait")
        if is_signal or (must_fence and stmt.op == "fence_proxy_async"):
            return (replace(stmt, attrs={**stmt.attrs, **_ACROSS}),)
        return None

    setup = [] if s.attempt.has_crews else joining.initialisations(s, s.kernel.body)
    if not (multicasts or sends or signals or setup):
        return body
    # No block may be touched before it has started and made its mbarriers, or after it has ended.
    body = walk.rewrite_statements(body, walk.only(Call, rule))
    start = next((n + 1 for n, stmt in enumerate(body) if walk.calls((stmt,), "mbarrier_init")), 0)
    return *when(build.compare("eq", s.thread, 0), setup), *body[:start], *_MEETING, *body[start:], *_MEETING
