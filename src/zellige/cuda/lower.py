"""Tile IR to the thread IR of an NVIDIA GPU. `PASSES` has the steps in their order.

After "tile" come three stages. In "planned" each gemm has its instruction. In "partitioned" each thread has
its share of every loop and fragment. `zellige.simt` describes "thread".
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter

from zellige.cuda import cliffs, clusters, early_start, fences, peepholes
from zellige.cuda.attempts import ATTEMPTS, Attempt, Lowering
from zellige.cuda.crews import forking, joining, loads, ordering, splitting
from zellige.cuda.gemm import by_hand, plan, rotation, waits, wgmma
from zellige.cuda.isa import WARPGROUP, CudaProgram
from zellige.cuda.moves import CudaMoves
from zellige.cuda.pipeline import ahead, occupancy, residence, roles, specialize, steps, stores
from zellige.errors import Located, Span, UnsupportedError
from zellige.ir import Block, Call, For, If, Kernel, Parallel, Stmt, While, arith, build, stages, walk
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.passes import Declined, Pass, PassList
from zellige.ir.synchronisation import FEATURES, features_of
from zellige.ir.target import Target
from zellige.passes import legalise, lockstep, narrow_floats
from zellige.passes.range_checks import RangeChecker
from zellige.runtime.backend import Caveats, Options
from zellige.runtime.cliffs import places
from zellige.simt import (
    arena,
    banks,
    barriers,
    flatten,
    grid,
    hoisting,
    indirection,
    inference,
    interior,
    normalize,
    partition,
    promotion,
    short_loops,
    widening,
)
from zellige.simt.addresses import Addresses
from zellige.simt.assumptions import Assumptions
from zellige.simt.loops import Share

_BY_HAND = "roles", "scheduling", "clusters"


def _converge(s: Lowering) -> Block:
    def needs_all(stmt: Stmt) -> bool:
        is_shared = walk.is_shared_work(stmt) and not walk.is_call(stmt, "bulk_copy")
        return is_shared or barriers.is_barrier(stmt)

    s.kernel = lockstep.converge(s.kernel, needs_all)
    s.warpgroup = arith.counter("warpgroup", s.kernel.threads // WARPGROUP)
    return s.kernel.body


def _meet_across_the_grid(s: Lowering) -> Block:
    def meet(call: Call) -> Block:
        is_first, barrier = build.compare("eq", s.kernel.thread, 0), replace(call, op="barrier")
        return barrier, If(is_first, (replace(call, op="grid_meeting"),), span=call.span), replace(barrier)

    s.kernel = replace(s.kernel, body=walk.expand_calls(s.kernel.body, meet, "grid_barrier"))
    return s.kernel.body


def _promote_tiles(s: Lowering) -> Block | None:
    """Tensor cores have their own plans for registers. Multiply-adds share those that no block could use."""
    others = walk.root_uses(stmt for crew in s.whole.crews if crew is not s for stmt in crew.body)
    registers = occupancy.registers_at_launch(s.whole.kernel.threads, s.kernel.hints.get("min_blocks") or 2)
    if has_gemms := bool(walk.calls(s.kernel.body, "gemm", "sparse_gemm")):
        blocks = occupancy.blocks_that_fit(arena.peak_bytes(s.body, "shared"), s.target)
        if walk.calls(s.body, "gemm", "sparse_gemm") or not _is_plain(s) or blocks > 2:
            return None
    return promotion.promote_tiles(s, others, registers, has_gemms)


def _bind_blocks(s: Lowering) -> Block:
    body = roles.with_warpgroup(grid.bind_blocks(s, s.body), s.warpgroup, s.thread)
    return Call("await_earlier_kernels"), *body


def _waits_first(s: Lowering) -> bool:
    return "early_launch" in s.target.features and walk.is_call(s.body[0], "await_earlier_kernels")


def _verify(s: Lowering, stage: str) -> None:
    def is_lowered(stmt: Stmt) -> bool:
        if stage == "thread":
            accesses = walk.own_accesses(stmt)
            is_flat = all(len(a.indices) == 1 and a.buffer.scope != "fragment" for a in accesses)
            return is_flat and not isinstance(stmt, Parallel) and walk.spec(stmt).level != "tile"
        return stage != "partitioned" or isinstance(stmt, Share) or not isinstance(stmt, Parallel)

    for crew in s.crews:
        _verify(crew, stage)
    given = (*walk.free_vars((s.kernel,)), *walk.bound_vars(s.kernel), *s.blocks, s.thread, s.warpgroup)
    body = () if s.crews else (*s.before, *s.body, *s.after)
    unawaited = ("bulk_copy", "tma_load", "wgmma") if s.attempt.has_crews else ()  # Waits are the program's.
    stages.verify_stage(body, stage, given, is_lowered, extended=("gemm", "sparse_gemm", *unawaited))


def _pass(
    name: str,
    step: Callable[[Lowering], Iterable[Stmt] | None],
    when: Callable[[Lowering], object] | None = None,
    after: str | None = None,
    stage: str | None = None,
    whole: bool = False,
) -> Pass[Lowering]:
    """`step` returns the new body, or None to keep it. It runs on each crew, unless it is for the `whole`."""

    def parts(s: Lowering) -> list[Lowering]:
        return [crew for crew in s.crews if not when or when(crew)] if s.crews and not whole else [s]

    def run(s: Lowering) -> Lowering:
        for part in parts(s):
            if (body := step(part)) is not None:
                part.body = tuple(body)
        return s

    return Pass(name, run, when and (lambda s: any(map(when, parts(s)))), (after,) if after else (), stage)


def _calls(op: str) -> Callable[[Lowering], object]:
    return lambda s: walk.calls(s.body, op)


def _is_plain(s: Lowering) -> bool:
    return s.roles is None and s.crew is None


def _is_whole(s: Lowering) -> bool:
    return s.crew is None


def _has_no_own_roles(s: Lowering) -> bool:
    return s.crew is None or s.attempt.forks


def _follows_addresses(s: Lowering) -> bool:
    return ADDRESS_SPACE in s.assumptions.arguments


def _may_hoist(s: Lowering) -> bool:
    return (_is_plain(s) or s.attempt.forks) and ahead.only_streams(s) and not _follows_addresses(s)


def _has_pipelines(s: Lowering) -> bool:
    return s.crew is None and any(isinstance(stmt, For) and stmt.stages for stmt in walk.statements(s.body))


def _check_ranges(s: Lowering) -> Block:
    s.kernel = RangeChecker(s.kernel).checked()
    return s.kernel.body


_has_roles, _is_crew, _has_crews = attrgetter("roles"), attrgetter("crew"), attrgetter("attempt.has_crews")
_may_spend = attrgetter("attempt.spends_spare_memory")
_PASSES = (
    _pass("check_ranges", _check_ranges),
    _pass("widen", widening.widen),
    _pass("keep_own_swizzles", by_hand.keep_own_swizzles),
    _pass("meet_across_the_grid", _meet_across_the_grid, _calls("grid_barrier")),
    _pass("fork", forking.fork, lambda s: s.attempt.forks),
    _pass("split_crews", splitting.split_crews, _has_crews),
    _pass("converge", _converge, after="widen"),
    _pass("drop_repeated_copies", hoisting.drop_repeated_copies, _may_hoist),
    _pass("place_fragments", normalize.place_fragments),
    _pass("join_short_loops", short_loops.join_short_loops),
    _pass("pipeline_plain_loops", ahead.pipeline_plain_loops, _may_spend),
    _pass("prepare_fills", ahead.prepare_fills, _has_pipelines, after="place_fragments"),
    _pass("plan_gemms", plan.plan_gemms, after="place_fragments", stage="planned"),
    _pass("deepen_pipelines", ahead.deepen_pipelines, _may_spend),
    _pass("issue_by_hand", by_hand.issue, after="deepen_pipelines"),
    _pass("specialize", steps.split_roles, steps.may_specialize, after="plan_gemms"),
    _pass("load_further_ahead", ahead.load_further_ahead, ahead.has_short_trips, after="specialize"),
    _pass("widen_stores", steps.widen_stores, _may_spend, after="specialize"),
    _pass("store_by_tma", stores.store_by_tma, _has_roles),
    _pass("expand_tile_operations", normalize.expand_tile_operations),
    _pass("fix_extents", normalize.fix_extents),
    _pass("renew_tiles", arena.find_renewed_tiles, _is_plain),
    _pass("rotate_loops", rotation.rotate_loops, occupancy.may_rotate),
    _pass("split_interior", interior.split_interior),
    _pass("guard_accesses", indirection.guard_accesses, _follows_addresses),
    _pass("prefetch_loads", ahead.prefetch_loads, _has_no_own_roles),
    _pass("promote_tiles", _promote_tiles, _has_no_own_roles, after="prefetch_loads"),
    _pass("split_aligned", indirection.split_aligned, _follows_addresses),
    _pass("place_waits", lambda s: waits.place_waits(s.body), _is_whole, after="rotate_loops"),
    _pass("await_gemms", waits.await_gemms, _is_crew),
    _pass("keep_operands_alive", lambda s: waits.keep_operands_alive(s.body), after="place_waits"),
    _pass("infer_layouts", inference.infer_layouts, after="fix_extents"),
    _pass("partition", partition.partition, after="infer_layouts", stage="partitioned"),
    _pass("issue_gemms", plan.issue_gemms, after="partition"),
    _pass("share_fences", lambda s: waits.share_fences(s.body), _is_whole, after="issue_gemms"),
    _pass("let_copies_lag", loads.let_copies_lag, _calls("lagging_copy"), after="partition"),
    _pass("store_once", barriers.store_once),
    _pass("fence_asynchronous_reads", fences.fence_asynchronous_reads, _is_whole, after="issue_gemms"),
    _pass("allocate_for_crews", joining.allocate, _has_crews, whole=True),
    _pass("order_accesses", ordering.order_accesses, _is_crew, after="allocate_for_crews"),
    _pass("fence_proxies", fences.fence_proxies, _has_crews, after="order_accesses", whole=True),
    _pass("issue_signals", joining.issue_signals, _is_crew, after="fence_proxies"),
    _pass("allocate", residence.allocate, _is_plain),
    _pass("plan_residence", residence.plan_residence, _has_roles, after="fence_asynchronous_reads"),
    # Buffers that share space need barriers between them.
    _pass("insert_barriers", barriers.insert_barriers, _is_whole, after="plan_residence"),
    _pass("choose_occupancy", residence.choose_occupancy, _has_roles),
    _pass("take_turns", roles.take_turns, _has_roles, after="insert_barriers"),
    _pass("choose_grid", grid.choose_grid, after="choose_occupancy", whole=True),
    _pass("join_roles", roles.join_roles, _has_roles, after="choose_grid"),
    _pass("fit_swizzles", lambda s: banks.fit_swizzles(s, s.everything), whole=True),
    _pass("load_ahead", ahead.load_ahead, _is_plain, after="insert_barriers"),
    _pass("flatten", lambda s: flatten.flatten(s, CudaMoves(s)), stage="thread"),
    _pass("hoist_loads", hoisting.hoist_loads, _may_hoist),
    _pass("join_crews", joining.join_crews, _has_crews, after="flatten", whole=True),
    _pass("bind_blocks", _bind_blocks, _is_plain, after="choose_grid"),
    _pass("mark_streams", early_start.mark_streams, lambda s: "streamed" in s.kernel.hints, after="flatten"),
    _pass("start_early", early_start.start_early, lambda s: "settled" in s.kernel.hints, after="bind_blocks"),
    _pass("prefetch_while_waiting", early_start.prefetch_while_waiting, _waits_first, after="start_early"),
    _pass("connect_blocks", clusters.connect_blocks, lambda s: s.kernel.cluster, after="bind_blocks"),
    _pass("drop_messages", wgmma.drop_messages, _calls("wgmma")),
    _pass("check_size", lambda s: cliffs.require_compilable_size(s.kernel.name, s.body)),
    _pass("remove_dead_lets", lambda s: walk.remove_dead_lets(s.body)),
    _pass("shorten_arithmetic", peepholes.shorten_arithmetic),
    # A substitution would join the casts through float32 again.
    _pass("compute_in_float32", lambda s: narrow_floats.compute_in_float32(s.body), after="bind_blocks"),
)
PASSES = PassList("cuda", _PASSES, lambda s: tuple(c.current for c in s.crews) or s.current, _verify)


def lower(
    kernel: Kernel, target: Target, options: Options, caveats: Caveats, attempts: Sequence[Attempt] = ATTEMPTS
) -> CudaProgram:
    notes: dict[tuple[str, Span | None], None] = {}

    def run(attempt: Attempt, code: Kernel) -> CudaProgram:
        addresses, written = Addresses(), walk.roots(walk.writes(code.body))
        assumptions = Assumptions(kernel, caveats, addresses)
        own = replace(options, automatic_barriers=True) if code.hints.get("automatic_barriers") else options
        start = Lowering(target, code, code.body, written, addresses, assumptions, dict(notes), attempt, own)
        return _program(PASSES.run(start))

    used = features_of(kernel)
    try:
        code = clusters.in_hardware(kernel, target) if "clusters" in used else kernel
        if "roles" in features_of(code) and (in_order := _pipelined_anew(kernel)):
            note = "the compiler's own pipeline for T.Pipelined takes the place of the program's mbarriers"
            notes[note, None] = None
            code = in_order
        elif "roles" in features_of(code):
            return run(Attempt(attempts[0].uses_wgmma, has_crews=True), code)
        if any(call.op != "lagging_copy" for call in walk.calls(code.body, *FEATURES["scheduling"])):
            code = legalise.without(code, "scheduling")
    except Declined as declined:
        span = next((span for span in declined.args[1:] if span and span in places(kernel)), kernel.span)
        outcomes = {"roles": "the roles take turns", "clusters": "the cluster is emulated"}
        notes[f"{' and '.join(outcomes[f] for f in outcomes if f in used)}: {declined.args[0]}", span] = None
        code = legalise.without(kernel, *_BY_HAND)
    if not used.intersection((*_BY_HAND, "grid_barrier")) and forking.may_fork(code):
        attempts = Attempt(attempts[0].uses_wgmma, has_crews=True, forks=True), *attempts
    for attempt in attempts:
        with contextlib.suppress(Declined):
            program = run(attempt, code)
            is_folded = code.blocks != kernel.blocks
            return replace(program, grid=replace(program.grid, merged=kernel.cluster * is_folded))
    raise AssertionError("the last attempt must not decline")


def _pipelined_anew(kernel: Kernel) -> Kernel | None:
    """With its roles in source order, if that leaves a loop that gets a producer and more stages."""
    is_alone = not walk.calls(kernel.body, "remote_copy", "remote_store", "remote_arrive")
    if is_alone and any(isinstance(stmt, For) and stmt.stages for stmt in walk.statements(kernel.body)):
        with contextlib.suppress(UnsupportedError):
            code = legalise.without(kernel, *_BY_HAND)
            if specialize.feeds_a_gemm(code.body) and not walk.holds(code.body, While):
                return code
    return None


def _program(s: Lowering) -> CudaProgram:
    least = s.kernel.hints.get("min_blocks", int(ahead.wants_registers(s)))
    return CudaProgram(
        name=s.kernel.name,
        arguments=s.assumptions.arguments,
        grid=s.grid,
        blocks=s.blocks,
        thread=s.thread,
        threads=s.thread.hi + 1,
        body=s.body,
        shared_offsets=s.arena.offsets,
        shared_bytes=s.arena.size_bytes,
        tensor_maps=tuple(s.tensor_maps),
        min_blocks=s.occupancy.blocks if s.occupancy else least,
        cluster_size=math.prod(s.kernel.cluster),
        layouts=s.layouts,
        stages=s.addresses.stages,
        alignments=tuple(sorted(s.assumptions.alignments.items())),
        disjoint=tuple(sorted(s.assumptions.disjoint)),
        notes=tuple(Located(*note) for note in s.notes),
    )
