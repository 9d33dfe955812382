"""Gives a block more threads than it asks for, where its fragments would not fit their registers,
or where its shared tiles would leave too few warps for gemms of float32.

A program that never looks at its threads means the same with any number of them.
"""

from dataclasses import replace

from zellige import dtypes
from zellige.ir import Call, Kernel, Parallel, Stmt, arith, walk
from zellige.simt.addresses import WORD_BITS
from zellige.simt.arena import peak_bytes, without_clears
from zellige.simt.state import State

_MOST_FRAGMENT_REGISTERS = 208
"""Of a thread's 255, which leaves some for addresses and temporaries."""
_MOST_THREADS_WITH_ALL_REGISTERS = 256
"""More would have fewer each: a multiprocessor has 256 * 256."""
BUSY_THREADS = 512
"""With fewer, a multiprocessor has too few warps to run while others wait."""
_LEAST_SUMS, _MOST_FOR_SUMS = 16, 128
"""With fewer sums for each thread, multiply-adds mostly load operands. Four warps reach every scheduler."""


def widen(s: State) -> None:
    kernel, shared_bytes = s.kernel, s.target.shared_bytes_per_multiprocessor
    if 2 * kernel.threads > _MOST_THREADS_WITH_ALL_REGISTERS:
        return
    registers, threads = peak_bytes(without_clears(kernel.body), "fragment") * 8 // WORD_BITS, kernel.threads
    gemms = walk.calls(kernel.body, "gemm")
    are_plain = all(gemm.region(1).dtype == dtypes.float32 for gemm in gemms)
    sums = max((gemm.region(0).buffer.size for gemm in gemms if are_plain), default=0)
    blocks = sums and shared_bytes // max(peak_bytes(kernel.body, "shared"), 1)
    while 2 * threads <= _MOST_THREADS_WITH_ALL_REGISTERS and (
        registers > _MOST_FRAGMENT_REGISTERS * threads
        or (blocks * threads < BUSY_THREADS and 2 * threads <= min(sums // _LEAST_SUMS, _MOST_FOR_SUMS))
    ):
        threads *= 2
    if threads > kernel.threads and not _depends_on_threads(kernel):
        s.thread = arith.counter(kernel.thread.name, threads)
        s.kernel = replace(kernel, threads=threads, thread=s.thread)


def _depends_on_threads(kernel: Kernel) -> bool:
    def is_neutral(stmt: Stmt) -> bool:
        if not isinstance(stmt, Call) or walk.spec(stmt).level == "tile" or walk.spec(stmt).is_hint:
            return True
        return stmt.op == "assert" or (stmt.op in ("barrier", "grid_barrier") and not stmt.attrs)

    everything = set(walk.statements(kernel.body))
    inside = {s for loop in everything if isinstance(loop, Parallel) for s in walk.statements(loop.body)}
    if kernel.thread in walk.free_vars(kernel.body) or not all(map(is_neutral, everything - inside)):
        return True
    # What a thread gathers over its own iterations depends on how many it has.
    touched = {access.buffer.root for stmt in everything - inside for access in walk.own_accesses(stmt)}
    gathers = any(root.scope == "local" for root in walk.written_roots(inside) & touched)
    return gathers or any(walk.spec(stmt).level != "thread" for stmt in inside)
