"""The passes from a kernel as it was traced to tile IR. They know no target, and run as `T.Kernel` ends.

The tracer sees one statement at a time. These settle what only the whole kernel can tell: which work is a
thread's and which the block's, which updates must be atomic, and what has no meaning and is refused.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from zellige.errors import ProgramError
from zellige.ir import Block, Kernel, build, walk
from zellige.ir.passes import Pass, PassList
from zellige.ir.synchronisation import Mbarriers
from zellige.ir.verify import verify_launches
from zellige.passes import finding_roles, loose_fragments, races, reducers, signs, streams, suspects
from zellige.passes.declarations import Declarations
from zellige.passes.split_updates import joining
from zellige.passes.thread_values import settle_operations, settle_stores


class Draft(NamedTuple):
    kernel: Kernel
    declared: Declarations
    host_checks: Block = ()


def _step(
    run: Callable[[Block, Declarations], Block], *after: str, when: Callable[[Draft], object] | None = None
) -> Pass[Draft]:
    def on_draft(draft: Draft) -> Draft:
        return draft._replace(kernel=replace(draft.kernel, body=run(draft.kernel.body, draft.declared)))

    return Pass(run.__name__, on_draft, when, after)


def _runs_in_source_order(draft: Draft) -> bool:
    sends = draft.kernel.cluster and walk.calls(draft.kernel.body, "remote_copy", "remote_store")
    return not draft.declared.has_roles and not sends


def _outruns_own_barriers(draft: Draft) -> bool:
    """A program's barriers know nothing of the compiler's tiles, and assume the layouts that it states."""
    shared = {buffer.root for buffer in walk.buffers(draft.kernel.body) if buffer.scope == "shared"}
    has_unknown = any(not isinstance(root, Mbarriers) for root in shared - draft.declared.allocated)
    has_unknown |= any(tile.in_memory for tile in walk.buffers(walk.calls(draft.kernel.body, "scan")))
    return has_unknown or bool(draft.declared.layouts) or draft.declared.has_copy_layouts


def _check_on_the_host(draft: Draft) -> Draft:
    """Test the promises that need nothing from the device. An empty grid promises nothing."""
    if walk.escaping_jumps(draft.kernel):
        return draft
    inner = walk.all_bound_vars((draft.kernel,))
    is_empty = build.any_of(build.compare("le", extent, 0) for extent in draft.kernel.grid)
    checks = (
        replace(check, args=(build.any_of((check.scalar(0), is_empty)),))
        for check in draft.declared.promises
        if not check.scalar(0).buffers and inner.isdisjoint(check.scalar(0).vars)
    )
    return draft._replace(host_checks=tuple(checks))


def _verify(draft: Draft, stage: str) -> None:
    with contextlib.suppress(ProgramError):  # The user's mistakes are reported once the function is whole.
        verify_launches((draft.kernel,))


SETTLING: PassList[Draft] = PassList(
    "settle",
    (
        _step(streams.share_out_streams, when=lambda draft: draft.declared.random),
        _step(settle_operations, "share_out_streams"),
        _step(signs.count_from_the_end),
        _step(loose_fragments.grow_fragments, "settle_operations"),
        _step(loose_fragments.clip_loops, "grow_fragments"),
        _step(loose_fragments.localise_fragments, "clip_loops"),
        _step(joining(races.settle_races), "count_from_the_end"),
        _step(loose_fragments.obey_layouts, "settle_races", when=lambda draft: draft.declared.layouts),
        _step(joining(settle_stores, across_lines=False), "localise_fragments", "obey_layouts"),
        _step(joining(races.share_between_blocks), "settle_stores"),
        _step(reducers.expand_reducers, "settle_races", when=lambda draft: draft.declared.reducers),
        _step(suspects.settle_unwritten_reads, "expand_reducers", when=_runs_in_source_order),
        _step(finding_roles.find_roles, "settle_stores", when=lambda draft: draft.declared.has_roles),
        _step(finding_roles.order_last_writes, "find_roles", when=lambda draft: draft.declared.has_roles),
        Pass(
            "require_barriers",
            lambda draft: draft._replace(kernel=draft.kernel.with_automatic_barriers()),
            when=_outruns_own_barriers,
            after=("settle_stores", "settle_unwritten_reads"),
        ),
        Pass("check_on_the_host", _check_on_the_host, when=lambda draft: draft.declared.promises),
    ),
    code=lambda draft: draft.kernel,
    verify=_verify,
)
