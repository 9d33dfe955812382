"""Emulates what a target lacks of `ir.synchronisation.FEATURES`, and leaves the rest as it was written.

It runs for each target before the launcher is generated, since a grid barrier becomes several launches.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from zellige.ir import Block, Buffer, Call, Func, Kernel, Stmt, build, walk
from zellige.ir.passes import Pass, PassList
from zellige.ir.synchronisation import FEATURES, Cooperative, features_of
from zellige.ir.verify import verify_launches
from zellige.passes import cluster_folding, expand, grid_barriers, networks, roles, warp_matrices

_SYNCHRONISATION = frozenset({"roles", "scheduling", "clusters"})
"""Emulated all together or not at all: a tally in registers cannot hear from a real copy or another block."""
COMPUTATIONS = ("scan", "sparse_gemm", "warp_matrices")
"""The features that order nothing. The interpreter's search for races needs them emulated."""


@dataclass(frozen=True)
class _Emulation:
    kernel: Kernel
    lacking: frozenset[str]
    is_in_a_loop: bool
    launches: Block = ()
    """What stands for the kernel on the host, if it is cut."""
    scratch: tuple[Buffer, ...] = ()

    @property
    def host(self) -> Block:
        return self.launches or (self.kernel,)


def _fallback(feature: str, emulate: Callable[[Kernel], Kernel], *after: str) -> Pass[_Emulation]:
    def run(state: _Emulation) -> _Emulation:
        return replace(state, kernel=emulate(state.kernel))

    return Pass(feature, run, lambda state: feature in state.lacking, after)


def _expanding(expansion: Callable[[Call], Block], *ops: str) -> Callable[[Kernel], Kernel]:
    def run(kernel: Kernel) -> Kernel:
        return replace(kernel, body=walk.expand_calls(kernel.body, expansion, *ops)).with_automatic_barriers()

    return run


def _finished_at_once(kernel: Kernel) -> Kernel:
    """With every copy and gemm synchronous, there is nothing to count or to wait for."""

    def rule(call: Call) -> Block:
        if call.op == "bulk_copy":
            return (replace(call, op="copy", args=call.args[:2]),)
        return (replace(call, op="gemm"),) if call.op == "async_gemm" else ()

    body = walk.expand_calls(kernel.body, rule, *FEATURES["scheduling"])
    return replace(kernel, body=walk.remove_dead_lets(body))


def _cut(state: _Emulation) -> _Emulation:
    launches, scratch = grid_barriers.launches(state.kernel, state.is_in_a_loop)
    return replace(state, launches=launches, scratch=scratch)


FALLBACKS: PassList[_Emulation] = PassList(
    "legalise",
    (
        _fallback("scan", _expanding(networks.expand, "scan", "sort")),
        _fallback("sparse_gemm", _expanding(expand.expand_sparse_gemm, "sparse_gemm")),
        _fallback("warp_matrices", warp_matrices.without_warp_matrices),
        Pass(
            "keep_as_written",
            lambda s: replace(s, kernel=replace(s.kernel, as_written=without(s.kernel, *COMPUTATIONS))),
            when=lambda s: s.lacking & {"roles", "clusters"} and "grid_barrier" not in s.lacking,
            after=("scan", "sparse_gemm"),
        ),
        _fallback("scheduling", _finished_at_once, "keep_as_written"),
        _fallback("clusters", cluster_folding.without_clusters, "scheduling"),
        _fallback("roles", roles.without_roles, "scheduling", "clusters"),
        Pass("grid_barrier", _cut, lambda s: "grid_barrier" in s.lacking, after=("roles",)),
    ),
    code=lambda state: state.host,
    verify=lambda state, stage: verify_launches(state.host),
)

_legalised: WeakKeyDictionary[Func, dict[frozenset[str], Func | None]] = WeakKeyDictionary()
"""None stands for the function itself, which its own entry must not keep alive."""


def legalise(func: Func, features: Collection[str]) -> Func:
    """`func` for a target with these features: the same object, if it lacks nothing that `func` uses."""
    known, native = _legalised.setdefault(func, {}), frozenset(FEATURES).intersection(features)
    if native not in known:
        known.setdefault(native, _emulated(func, native))
    return known[native] or func


def _emulated(func: Func, native: frozenset[str]) -> Func | None:
    runs, scratch = Counter(grid_barriers.runs_of(func.body)), list(func.scratch)

    def emulate(kernel: Kernel, lacking: frozenset[str]) -> Block:
        if lacking & {*_SYNCHRONISATION, "grid_barrier"}:  # No mbarrier or cluster outlasts a launch.
            lacking |= features_of(kernel) & _SYNCHRONISATION
        state = FALLBACKS.run(_Emulation(kernel, lacking, is_in_a_loop=runs[kernel] > 1))
        scratch.extend(state.scratch)
        return state.host

    hosts: dict[Stmt, Block] = {}
    for kernel in runs:
        if "grid_barrier" in (used := features_of(kernel)) & native:
            whole, cut = emulate(kernel, used - native), emulate(kernel, used - native | {"grid_barrier"})
            hosts[kernel] = (Cooperative(build.TRUE, whole, cut, span=kernel.span),)
        elif used - native:
            hosts[kernel] = emulate(kernel, used - native)
    if not hosts:
        return None
    body = _numbered(walk.remove_dead_lets(walk.replaced(func.body, hosts)))
    return replace(func, body=body, scratch=tuple(scratch))


def without(kernel: Kernel, *features: str) -> Kernel:
    """`kernel` with these features emulated after all. Only clusters may change its grid."""
    lacking = features_of(kernel).intersection(features)
    return FALLBACKS.run(_Emulation(kernel, lacking, False)).kernel if lacking else kernel


def _numbered(host: Block) -> Block:
    """Each launch has a name of its own: that of the first, with a number."""
    stem = next(stmt.name for stmt in walk.statements(host) if isinstance(stmt, Kernel))
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
    return walk.rewrite_statements(host, walk.only(Kernel, lambda each: (replace(each, name=next(names)),)))
