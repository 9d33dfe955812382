"""Gives a block more threads than it asks for, where its fragments would not fit their registers.

A program that never looks at its threads means the same with any number of them.
"""

from dataclasses import replace

from zellige.ir import Call, Kernel, Parallel, arith, walk
from zellige.simt.addresses import WORD_BITS
from zellige.simt.arena import Lives, live_ranges

_MOST_FRAGMENT_REGISTERS = 208
"""Of a thread's 255, which leaves some for addresses and temporaries."""
_MOST_THREADS_WITH_ALL_REGISTERS = 256
"""More would have fewer each: a multiprocessor has 256 * 256."""


def with_enough_threads(kernel: Kernel) -> Kernel:
    if 2 * kernel.threads > _MOST_THREADS_WITH_ALL_REGISTERS:
        return kernel
    ranges = live_ranges(kernel.body, Lives(), "fragment")
    live_bits = (
        sum(root.size * root.dtype.bits for root, (first, last) in ranges.items() if first <= moment <= last)
        for moment, _ in ranges.values()
    )
    registers, threads = max(live_bits, default=0) // WORD_BITS, kernel.threads
    while registers > _MOST_FRAGMENT_REGISTERS * threads and 2 * threads <= _MOST_THREADS_WITH_ALL_REGISTERS:
        threads *= 2
    if threads == kernel.threads or _depends_on_threads(kernel):
        return kernel
    return replace(kernel, threads=threads, thread=arith.counter(kernel.thread.name, threads))


def _depends_on_threads(kernel: Kernel) -> bool:
    if kernel.thread in walk.free_vars(kernel.body):
        return True
    everything = set(walk.statements(kernel.body))
    inside = {s for loop in everything if isinstance(loop, Parallel) for s in walk.statements(loop.body)}
    outside = everything - inside
    for stmt in outside:
        spec = walk.spec(stmt)
        is_neutral = not isinstance(stmt, Call) or spec.level == "tile" or spec.is_hint or stmt.op == "assert"
        if not is_neutral and not (walk.is_call(stmt, "barrier", "grid_barrier") and not stmt.attrs):
            return True
    # What a thread gathers over its own iterations depends on how many it has.
    if any(walk.spec(stmt).level != "thread" for stmt in inside):
        return True
    changed = {a.buffer.root for s in inside for a in walk.own_accesses(s) if a.is_write}
    touched = {access.buffer.root for stmt in outside for access in walk.own_accesses(stmt)}
    return any(root.scope == "local" for root in changed & touched)
