"""Finds what makes a kernel several times slower than it could be, or too slow to compile."""

from collections.abc import Iterator

from zellige.cuda.nvrtc import Resources
from zellige.errors import ResourceError, Span
from zellige.ir import Block, Const, For, Kernel, Stmt, walk

_HEAVY_SPILL_BYTES = 512
"""Half of a thread's registers. Fewer are often outside the loops, or cheaper than a smaller tile."""
MOST_STATEMENTS = 100_000
"""NVRTC would take many minutes over more: its time grows faster than the code does."""


def find_cliffs(kernel: Kernel, notes: tuple[str, ...], used: Resources) -> Iterator[tuple[Span | None, str]]:
    gemms = walk.calls(kernel.body, "gemm", "async_gemm")
    scalar = {getattr(note, "span", None): note for note in notes if " uses multiply-adds" in note}
    for gemm in gemms:
        if gemm.span in scalar and gemm.region(1).dtype.bits <= 16 and gemm.region(2).dtype.bits <= 16:
            remedy = "give both tiles one type (T.copy converts), and the block a multiple of 32 threads"
            yield gemm.span, f"{scalar[gemm.span]}. For tensor cores, {remedy}"
    for note in (note for note in notes if note.startswith("the roles take turns")):
        remedy = "docs/gpu.md lists what they need to overlap"
        yield getattr(note, "span", None), f"{note}. That is slow; {remedy}"
    if used.spill_bytes >= _HEAVY_SPILL_BYTES:
        held = (buffer for buffer in walk.buffers(kernel.body) if not buffer.in_memory)
        largest = max(
            held, key=lambda b: b.size_bytes * kernel.threads ** (b.scope == "local"), default=kernel
        )
        remedy = f"make {largest.name} smaller, or keep fewer fragments alive at once"
        yield largest.span, f"{kernel.name} spills many registers to memory, which is slow; {remedy}"
    elif gemms and any("serialized" in warning for warning in used.warnings):
        remedy = "use smaller fragments, or move branches and calls out from between the gemms"
        yield gemms[0].span, f"ptxas serialises the wgmmas of {kernel.name}, as explain() tells; {remedy}"


def _unrolled_size(stmt: Stmt) -> int:
    inside = sum(_unrolled_size(inner) for block in walk.blocks_of(stmt) for inner in block)
    if isinstance(stmt, For) and stmt.kind in ("unroll", "vectorized") and isinstance(stmt.extent, Const):
        return inside * max(stmt.extent.lo, 0)
    return inside + 1


def require_compilable_size(name: str, body: Block) -> None:
    if (size := sum(map(_unrolled_size, body))) > MOST_STATEMENTS:
        largest = max((stmt for stmt in walk.statements(body) if stmt.span), key=_unrolled_size, default=None)
        raise ResourceError(
            f"{name} unrolls to {size:,} statements for each thread, and the limit is {MOST_STATEMENTS:,}",
            largest.span if largest else None,
            hint="use smaller fragments or more threads, and T.serial in place of T.unroll or a Python loop",
        )
