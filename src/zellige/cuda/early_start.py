"""Lets a kernel run beside those before it, until it needs what they may write."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from zellige.cuda.attempts import Lowering
from zellige.ir import Block, Call, Const, Expr, For, If, Jump, Let, Region, Stmt, Var, build, walk
from zellige.ir.blocks import when
from zellige.ir.sampling import Definitions

_SMALL_GRID_THREADS = 512
"""For each multiprocessor. Beside a larger grid, the blocks of one that starts early are spread unevenly."""
_MOST_PREFETCHES = 8
"""For each thread. Where no kernel is still running, each only repeats a request."""
_FEW_SHARED_BYTES = 8192


def await_earlier(s: Lowering, most_blocks: int) -> Call:
    """The wait, after which a grid of at most `most_blocks` releases the next kernel.

    Shared memory goes back to L1 only when a multiprocessor is idle, and loads in flight need L1.
    """
    is_late = "precedes_streams" in s.kernel.hints and s.arena.size_bytes > _FEW_SHARED_BYTES
    return Call("await_earlier_kernels", attrs={"most_blocks": 0 if is_late else most_blocks})


def start_early(s: Lowering) -> Block:
    """With the hint "settled", the next kernel is released at once, and the wait moves past such loads."""
    at = next(n for n, stmt in enumerate(s.body) if walk.is_call(stmt, "await_earlier_kernels"))

    def must_wait(stmt: Stmt) -> bool:
        touched = (access.buffer.root for access in walk.own_accesses(stmt))
        is_unsettled = any(b.scope == "global" and b.name not in s.kernel.hints["settled"] for b in touched)
        return is_unsettled or (isinstance(stmt, Call | Jump) and not walk.is_call(stmt, "move"))

    def with_wait(block: Block) -> Block:
        for n, stmt in enumerate(block):
            if any(map(must_wait, walk.statements((stmt,)))):
                is_inside = isinstance(stmt, If) and not must_wait(stmt)
                waiting = (walk.map_blocks(stmt, with_wait),) if is_inside else (s.body[at], stmt)
                return *block[:n], *waiting, *block[n + 1 :]
        return *block, s.body[at]

    return Call("release_next_kernel"), *s.body[:at], *with_wait(s.body[at + 1 :])


def prefetch_while_waiting(s: Lowering) -> Block:
    """L2 is coherent, so a small grid fetches its first operands there while they may still change."""
    fitting = s.target.shared_bytes_per_block // (2 * max(s.arena.size_bytes, 1))
    each = max(min(_SMALL_GRID_THREADS // s.kernel.threads, fitting), 1)
    attrs, unknown = {"most_blocks": each * s.target.multiprocessors}, set[Var]()
    definitions = Definitions(s.body)

    def is_known(*exprs: Expr) -> bool:
        return not walk.loads(*exprs) and all(unknown.isdisjoint(expr.vars) for expr in exprs)

    def ahead(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            match stmt:
                case Let(_, value) if is_known(value):
                    yield stmt
                case If(expr) | For(_, Const() as expr, _, "unroll") if is_known(expr):
                    if walk.calls((kept := walk.map_blocks(stmt, ahead),), "prefetch_to_l2"):
                        yield kept
                case Call("move", (_, Region() as source)) if source.buffer.scope == "global":
                    if is_known(*source.starts):
                        # Prefetches pass L1 by, so those of many blocks would queue for one line of L2.
                        used = {var for expr in definitions.behind(source.starts) for var in expr.vars}
                        firsts = (build.compare("eq", var, 0) for var in s.kernel.blocks if var not in used)
                        yield from when(build.all_of(firsts), (Call("prefetch_to_l2", (source,), attrs),))
                case _:
                    unknown.update(walk.bound_vars(stmt))
            if walk.escaping_jumps(stmt) or walk.calls((stmt,), "barrier", "assert"):
                return

    scoped = If(build.TRUE, s.body[1:])  # Its variables are bound a second time.
    early = tuple(ahead((scoped,)))
    early = early if _prefetches(early) <= _MOST_PREFETCHES else ()
    return *early, await_earlier(s, attrs["most_blocks"]), *s.body[1:]


def _prefetches(block: Block) -> int:
    return sum(
        isinstance(stmt, Call)
        + (stmt.extent.hi if isinstance(stmt, For) else 1) * sum(map(_prefetches, walk.blocks_of(stmt)))
        for stmt in block
    )


def mark_streams(s: Lowering) -> Block:
    """Weights that are read once should not push code, small tensors and a cache of keys out of L2."""

    def rule(call: Call) -> Block | None:
        is_streamed = call.op == "move" and call.region(1).buffer.root.name in s.kernel.hints["streamed"]
        return (replace(call, attrs={"is_last_use": True}),) if is_streamed else None

    return walk.rewrite_statements(s.body, walk.only(Call, rule))
