"""Tile IR to the thread IR of an NVIDIA GPU. `PASSES` has the steps in their order.

After "tile" come three stages. In "planned" each gemm has its instruction. In "partitioned" each thread has
its share of every loop and fragment. `simt.program` describes "thread".
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from zellige.cuda import clusters, code_size, early_start, peepholes
from zellige.cuda.attempts import ATTEMPTS, Attempt, Lowering
from zellige.cuda.crews import forking, instructions, joining, splitting
from zellige.cuda.fences import fence_asynchronous_reads
from zellige.cuda.gemm import by_hand, instruction, liveness, plan, rotation, sharing, waits, wgmma
from zellige.cuda.isa import WARPGROUP, CudaProgram
from zellige.cuda.moves import CudaMoves
from zellige.cuda.pipeline import (
    ahead,
    occupancy,
    residence,
    roles,
    specialize,
    steps,
    stores,
    tma,
    turns,
)
from zellige.errors import ResourceError, UnsupportedError
from zellige.ir import Block, Buffer, Call, For, If, Kernel, Parallel, Stmt, While, arith, build, stages, walk
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.facts import Facts
from zellige.ir.passes import Declined, Pass, PassList
from zellige.ir.synchronisation import FEATURES, features_of
from zellige.ir.target import Target
from zellige.layout.swizzle import BANK_ROW_BYTES, Swizzle
from zellige.passes import legalise, lockstep, narrow_floats
from zellige.passes.range_checks import RangeChecker
from zellige.passes.uniformity import Uniformity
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
from zellige.simt.ledger import Ledger, Notes
from zellige.simt.loops import Share

_BY_HAND = "roles", "scheduling", "clusters"
_AMPLE_SHARED_BYTES, _AMPLE_BYTES_PER_THREAD = 16 * 1024, 128
"""Below this, shared memory hardly limits the number of blocks, so reusing it is not worth barriers."""


def _converge(s: Lowering) -> Block:
    def needs_all(stmt: Stmt) -> bool:
        is_shared = walk.is_shared_work(stmt) and not walk.is_call(stmt, "bulk_copy")
        return is_shared or barriers.is_barrier(stmt)

    s.kernel = lockstep.converge(s.kernel, needs_all)
    s.thread, s.warpgroup = s.kernel.thread, arith.counter("warpgroup", s.kernel.threads // WARPGROUP)
    s.own_vars.append(s.warpgroup)
    return s.kernel.body


def _meet_across_the_grid(s: Lowering) -> Block:
    def meet(call: Call) -> Block:
        is_first, barrier = build.compare("eq", s.kernel.thread, 0), replace(call, op="barrier")
        return barrier, If(is_first, (replace(call, op="grid_meeting"),), span=call.span), replace(barrier)

    s.kernel = replace(s.kernel, body=walk.expand_calls(s.kernel.body, meet, "grid_barrier"))
    return s.kernel.body


def _place_fragments(s: Lowering) -> Block:
    body, s.pinned = normalize.place_fragments(s.kernel)
    return body


def _plan_gemms(s: Lowering) -> Block:
    threads, blocks = s.kernel.threads, s.kernel.hints.get("min_blocks") or 1
    # With room for a producer, or for the blocks that the program wants on each multiprocessor.
    registers = min(map(occupancy.registers_at_launch, (threads + WARPGROUP, threads), (1, blocks)))
    if s.crew:
        registers = occupancy.registers_at_launch(s.crew.whole.kernel.threads, blocks)
    viewed = s.viewed | {buffer.root for buffer in walk.buffers(s.body) if buffer.base}
    switched_off = () if s.options.wgmma and s.attempt.uses_wgmma else ("wgmma",)
    gemms = instruction.Planning(s.target, threads, registers, s.pinned, viewed, switched_off)
    gemms.panel_limits = s.panel_limits
    gemms.least_panels = wgmma.least_panels((s.crew.whole if s.crew else s).kernel.body)
    body = plan.plan_gemms(s.body, gemms, s.ledger.notes, s.attempt.avoids_exchanges)
    s.least_registers = wgmma.registers_for_wgmma(body)
    _swizzle(s, (b for b in walk.buffers(body) if b.root not in viewed), gemms.panel_limits)
    return body


def _swizzle(s: Lowering, buffers: Iterable[Buffer], limits: Mapping[Buffer, int]) -> None:
    for tile in (buffer for buffer in buffers if buffer.scope == "shared"):
        if swizzle := Swizzle.widest_for(tile, limits.get(tile, BANK_ROW_BYTES)):
            s.ledger.addresses.swizzles[tile] = swizzle


def _may_promote(s: Lowering) -> bool:
    """Gemms and roles have plans of their own for the registers."""
    return (_is_whole(s) or s.attempt.forks) and not walk.calls(s.kernel.body, "gemm", "sparse_gemm")


def _promote_tiles(s: Lowering) -> Block:
    whole = s.crew.whole if s.crew else s
    others = walk.root_uses(stmt for crew in whole.crews if crew is not s for stmt in crew.body)
    registers = occupancy.registers_at_launch(whole.kernel.threads, s.kernel.hints.get("min_blocks") or 2)
    return promotion.promote_tiles(s.body, others, s.kernel.threads, registers, s.ledger.notes)


def _infer_layouts(s: Lowering) -> Block:
    body, s.assignment = inference.infer_layouts(
        s.body, s.pinned, s.written, s.thread, s.target.lanes, s.ledger
    )
    return body


def _partition(s: Lowering) -> Block:
    lanes, notes = s.target.lanes, s.ledger.notes
    s.partitioner = partition.Partitioner(s.assignment, s.thread, lanes, notes, s.attempt.saves_scratch)
    body = s.partitioner.run(s.body)
    _swizzle(s, sorted(s.partitioner.transient, key=lambda buffer: buffer.serial), {})
    return body


def _issue_gemms(s: Lowering) -> Block:
    is_long = sum(map(waits.is_wgmma, walk.statements(s.body))) > instruction.MOST_UNROLLED_GEMMS
    held = instruction.Issuing(s.partitioner.registers, s.warpgroup, s.ledger.addresses, is_long)
    return plan.issue_gemms(s.body, held)


def _allocate(s: Lowering) -> None:
    is_automatic, allowed = s.options.automatic_barriers, s.target.shared_bytes_per_block
    ample_bytes = (
        min(_AMPLE_SHARED_BYTES, _AMPLE_BYTES_PER_THREAD * max(s.kernel.threads, 64))
        if is_automatic
        else allowed
    )
    lives = arena.Lives(s.partitioner.transient)
    s.arena, tight = (
        arena.allocate(s.body, each, s.ledger.addresses, ample_bytes)
        for each in (lives, replace(lives, renewed=s.renewed))
    )
    now, then = (occupancy.blocks_that_fit(each.size_bytes, s.target) for each in (s.arena, tight))
    if s.attempt.saves_scratch or (0 < now < then and now * s.kernel.threads < widening.BUSY_THREADS):
        s.arena = tight
    if s.arena.size_bytes > allowed and not s.attempt.saves_scratch:
        raise Declined("the shared buffers do not fit")
    if s.arena.size_bytes > allowed:
        largest = sorted(s.arena.offsets, key=lambda buffer: -buffer.size_bytes)[:6]
        raise ResourceError(
            f"{s.kernel.name} needs {s.arena.size_bytes:,} bytes of shared memory, scratch included, "
            f"and {s.target.arch} allows {allowed:,}",
            largest[0].span or s.kernel.span,
            notes=[f"{b.name}: {b.size_bytes:,} bytes, as {b.dtype}{list(b.static_shape)}" for b in largest],
            hint="use smaller tiles or fewer pipeline stages",
        )
    # A program with barriers of its own knows nothing of lowering's buffers, or of reused space.
    users_own = set() if is_automatic else {buffer.root for buffer in walk.buffers(s.kernel.body)}
    s.hazards = barriers.Hazards(ignored={root for root in users_own if not s.arena.reuses(root)})


def _insert_barriers(s: Lowering) -> Block:
    kernel = barriers.insert_barriers(s.current, s.arena, s.ledger.assumptions, s.hazards)
    s.uniformity = Uniformity(kernel)
    return kernel.body


def _choose_grid(s: Lowering) -> None:
    s.grid, s.blocks = grid.choose_grid(s.kernel, s.workers), grid.hardware_blocks()
    s.own_vars += s.blocks


def _flatten(s: Lowering) -> Block:
    facts, thread = Facts().inside_loops(s.kernel.blocks, s.kernel.grid), s.kernel.thread
    moves = CudaMoves(thread, s.target, s.ledger)
    return flatten.flatten(s.body, facts, thread, s.uniformity, s.ledger, moves)


def _bind_blocks(s: Lowering) -> Block:
    body = grid.bind_blocks(s.kernel, s.grid, s.blocks, s.body)
    return Call("await_earlier_kernels"), *roles.with_warpgroup(body, s.warpgroup, s.thread)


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
    given = (*walk.free_vars((s.kernel,)), *walk.bound_vars(s.kernel), *s.own_vars)
    body = () if s.crews else (*s.before, *s.body, *s.after)
    unawaited = ("bulk_copy", "tma_load", "wgmma") if s.attempt.has_crews else ()  # Waits are the program's.
    stages.verify_stage(body, stage, given, is_lowered, extended=("gemm", "sparse_gemm", *unawaited))


def _pass(
    name: str,
    step: Callable[[Lowering], Block | None],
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
                part.body = body
        return s

    return Pass(name, run, when and (lambda s: any(map(when, parts(s)))), (after,) if after else (), stage)


def _is_plain(s: Lowering) -> bool:
    return s.roles is None and s.crew is None


def _is_whole(s: Lowering) -> bool:
    return s.crew is None


def _follows_addresses(s: Lowering) -> bool:
    return ADDRESS_SPACE in s.ledger.assumptions.arguments


def _may_hoist(s: Lowering) -> bool:
    return (_is_plain(s) or s.attempt.forks) and ahead.only_streams(s) and not _follows_addresses(s)


def _has_pipelines(s: Lowering) -> bool:
    return s.crew is None and any(isinstance(stmt, For) and stmt.stages for stmt in walk.statements(s.body))


def _check_ranges(s: Lowering) -> Block:
    s.kernel = RangeChecker(s.kernel).checked()
    return s.kernel.body


def _widen(s: Lowering) -> None:
    s.kernel = widening.with_enough_threads(s.kernel, s.target.shared_bytes_per_multiprocessor)


_has_roles, _is_crew, _has_crews = attrgetter("roles"), attrgetter("crew"), attrgetter("attempt.has_crews")
_may_spend = attrgetter("attempt.spends_spare_memory")
_PASSES = (
    _pass("check_ranges", _check_ranges),
    _pass("widen", _widen),
    _pass("keep_own_swizzles", lambda s: s.viewed.update(by_hand.permuted_tiles(s.body))),
    _pass("meet_across_the_grid", _meet_across_the_grid, lambda s: walk.calls(s.body, "grid_barrier")),
    _pass("fork", forking.fork, lambda s: s.attempt.forks),
    _pass("split_crews", splitting.split_crews, _has_crews),
    _pass("converge", _converge, after="widen"),
    _pass("place_fragments", _place_fragments),
    _pass("join_short_loops", lambda s: short_loops.join_short_loops(s.body, s.ledger)),
    _pass("pipeline_plain_loops", ahead.pipeline_plain_loops, _may_spend),
    _pass("prepare_fills", ahead.prepare_fills, _has_pipelines, after="place_fragments"),
    _pass("plan_gemms", _plan_gemms, after="place_fragments", stage="planned"),
    _pass("deepen_pipelines", ahead.deepen_pipelines, _may_spend),
    _pass("issue_by_hand", lambda s: by_hand.issue(s.body, s.target), after="deepen_pipelines"),
    _pass("specialize", steps.split_roles, steps.may_specialize, after="plan_gemms"),
    _pass("load_further_ahead", ahead.load_further_ahead, ahead.has_short_trips, after="specialize"),
    _pass("widen_stores", steps.widen_stores, _may_spend, after="specialize"),
    _pass("store_by_tma", lambda s: stores.store_by_tma(s.current, s.ledger), _has_roles),
    _pass("expand_tile_operations", lambda s: normalize.expand_tile_operations(s.body, s.thread)),
    _pass("fix_extents", lambda s: normalize.fix_extents(s.body, s.kernel.threads)),
    _pass("renew_tiles", lambda s: s.renewed.update(arena.renewed_tiles(s.body)), _is_plain),
    _pass("rotate_loops", lambda s: rotation.rotate_loops(s.body), steps.may_rotate),
    _pass("split_interior", lambda s: interior.split_interior(s.body, Uniformity(s.current).varies)),
    _pass("guard_accesses", lambda s: indirection.guard_accesses(s.body), _follows_addresses),
    _pass("prefetch_loads", ahead.prefetch_loads, lambda s: _is_whole(s) or s.attempt.forks),
    _pass("promote_tiles", _promote_tiles, _may_promote, after="prefetch_loads"),
    _pass("split_aligned", lambda s: indirection.split_aligned(s.current), _follows_addresses),
    _pass("place_waits", lambda s: waits.place_waits(s.body), _is_whole, after="rotate_loops"),
    _pass("await_gemms", instructions.await_gemms, _is_crew),
    _pass("keep_operands_alive", lambda s: liveness.keep_operands_alive(s.body), after="place_waits"),
    _pass("infer_layouts", _infer_layouts, after="fix_extents"),
    _pass("partition", _partition, after="infer_layouts", stage="partitioned"),
    _pass("issue_gemms", _issue_gemms, after="partition"),
    _pass("share_fences", lambda s: sharing.share_fences(s.body), _is_whole, after="issue_gemms"),
    _pass(
        "let_copies_lag",
        instructions.let_copies_lag,
        lambda s: walk.calls(s.body, "lagging_copy"),
        after="partition",
    ),
    _pass("store_once", lambda s: barriers.store_once(s.current).body),
    _pass(
        "fence_asynchronous_reads", lambda s: fence_asynchronous_reads(s.body), _is_whole, after="issue_gemms"
    ),
    _pass("allocate_for_crews", joining.allocate, _has_crews, whole=True),
    _pass("order_accesses", instructions.order_accesses, _is_crew, after="allocate_for_crews"),
    _pass("fence_proxies", instructions.fence_proxies, _has_crews, after="order_accesses", whole=True),
    _pass("issue_signals", instructions.issue_signals, _is_crew, after="fence_proxies"),
    _pass("allocate", _allocate, _is_plain),
    _pass("plan_residence", residence.plan_residence, _has_roles, after="fence_asynchronous_reads"),
    # Buffers that share space need barriers between them.
    _pass("insert_barriers", _insert_barriers, _is_whole, after="plan_residence"),
    _pass("choose_occupancy", residence.choose_occupancy, _has_roles),
    _pass("take_turns", turns.take_turns, _has_roles, after="insert_barriers"),
    _pass("choose_grid", _choose_grid, after="choose_occupancy", whole=True),
    _pass("join_roles", roles.join_roles, _has_roles, after="choose_grid"),
    _pass("fit_swizzles", lambda s: banks.fit_swizzles(s.everything, s.thread, s.ledger), whole=True),
    _pass("load_ahead", ahead.load_ahead, _is_plain, after="insert_barriers"),
    _pass("flatten", _flatten, stage="thread"),
    _pass(
        "hoist_loads", lambda s: hoisting.hoist_loads(s.current, s.written, s.ledger.assumptions), _may_hoist
    ),
    _pass("join_crews", joining.join_crews, _has_crews, after="flatten", whole=True),
    _pass("bind_blocks", _bind_blocks, _is_plain, after="choose_grid"),
    _pass("mark_streams", early_start.mark_streams, lambda s: "streamed" in s.kernel.hints, after="flatten"),
    _pass("start_early", early_start.start_early, lambda s: "settled" in s.kernel.hints, after="bind_blocks"),
    _pass("prefetch_while_waiting", early_start.prefetch_while_waiting, _waits_first, after="start_early"),
    _pass("connect_blocks", clusters.connect_blocks, lambda s: s.kernel.cluster, after="bind_blocks"),
    _pass(
        "drop_messages",
        lambda s: wgmma.without_messages(s.body, s.ledger.notes),
        lambda s: walk.calls(s.body, "wgmma"),
    ),
    _pass("check_size", lambda s: code_size.require_compilable_size(s.kernel.name, s.body)),
    _pass("remove_dead_lets", lambda s: walk.remove_dead_lets(s.body)),
    _pass("shorten_arithmetic", lambda s: peepholes.shorten_arithmetic(s.body, s.options, s.ledger)),
    # A substitution would join the casts through float32 again.
    _pass("compute_in_float32", lambda s: narrow_floats.compute_in_float32(s.body), after="bind_blocks"),
)
PASSES = PassList("cuda", _PASSES, lambda s: tuple(c.current for c in s.crews) or s.current, _verify)


def lower(
    kernel: Kernel, target: Target, options: Options, caveats: Caveats, attempts: Sequence[Attempt] = ATTEMPTS
) -> CudaProgram:
    notes = Notes()

    def run(attempt: Attempt, code: Kernel) -> CudaProgram:
        ledger, written = Ledger(kernel, caveats), walk.roots(walk.writes(code.body))
        ledger.notes.update(notes)
        own = replace(options, automatic_barriers=True) if code.hints.get("automatic_barriers") else options
        start = Lowering(attempt, target, own, ledger, tma.TensorMaps(ledger), written, code, code.body)
        return _program(PASSES.run(start))

    used = features_of(kernel)
    try:
        code = clusters.in_hardware(kernel, target) if "clusters" in used else kernel
        if "roles" in features_of(code) and (in_order := _pipelined_anew(kernel)):
            notes.add(
                "the compiler's own pipeline for T.Pipelined takes the place of the program's mbarriers"
            )
            code = in_order
        elif "roles" in features_of(code):
            return run(Attempt(attempts[0].uses_wgmma, has_crews=True), code)
        if any(call.op != "lagging_copy" for call in walk.calls(code.body, *FEATURES["scheduling"])):
            code = legalise.without(code, "scheduling")
    except Declined as declined:
        span = next((span for span in declined.args[1:] if span and span in places(kernel)), kernel.span)
        outcomes = {"roles": "the roles take turns", "clusters": "the cluster is emulated"}
        notes.add(f"{' and '.join(outcomes[f] for f in outcomes if f in used)}: {declined.args[0]}", span)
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
    assumptions = s.ledger.assumptions
    least = s.kernel.hints.get("min_blocks", int(ahead.wants_registers(s)))
    return CudaProgram(
        name=s.kernel.name,
        arguments=assumptions.arguments,
        grid=s.grid,
        blocks=s.blocks,
        thread=s.thread,
        threads=s.thread.hi + 1,
        body=s.body,
        shared_offsets=s.arena.offsets,
        shared_bytes=s.arena.size_bytes,
        tensor_maps=tuple(s.maps.maps),
        min_blocks=s.occupancy.blocks if s.occupancy else least,
        cluster_size=math.prod(s.kernel.cluster),
        layouts=s.assignment.layouts,
        stages=s.ledger.addresses.stages,
        alignments=assumptions.alignments,
        disjoint=assumptions.disjoint,
        notes=s.ledger.notes.located(),
    )
